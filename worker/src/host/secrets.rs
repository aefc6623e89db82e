//! The values in a process's arguments and environment that must not leave the host.

use std::io;

use fleetcap_protocol::model::ProcessId;

use crate::os::{
    ProcessStat,
    inspect::{ProgramInfo, read_environment},
};

/// Shorter values, such as `1` or `true`, occur in unrelated text.
pub const MIN_VALUE_CHARACTERS: usize = 6;

pub struct SecretValues(Vec<String>);

impl SecretValues {
    pub fn read(process: ProcessId) -> io::Result<Self> {
        let stat = ProcessStat::read(process.pid).ok_or(io::ErrorKind::NotFound)?;
        let variables = read_environment(process)?.into_iter().map(|(_, value)| value);
        let texts: Vec<String> = variables.chain(ProgramInfo::from_stat(&stat).arguments).collect();
        Ok(Self(texts.iter().flat_map(|text| split_values(text)).map(String::from).collect()))
    }

    /// Replaces each character of each occurrence with `*`. Occurrences may overlap.
    pub fn mask_text(&self, text: &str) -> String {
        let mut is_masked = vec![false; text.len()];
        for (offset, value) in self.0.iter().flat_map(|value| text.match_indices(value.as_str())) {
            is_masked[offset..offset + value.len()].fill(true);
        }
        text.char_indices().map(|(offset, c)| if is_masked[offset] { '*' } else { c }).collect()
    }
}

/// Returns `text`, and each value of `--name=value` and of `name=value;name=value` in it.
pub fn split_values(text: &str) -> impl Iterator<Item = &str> {
    let assignments = text.split(';').chain([text]).filter_map(|part| part.split_once('='));
    let values = assignments.map(|(_, value)| value).chain([text]);
    values.filter(|value| value.encode_utf16().count() >= MIN_VALUE_CHARACTERS)
}
