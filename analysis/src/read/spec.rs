//! The interface between a reader and the format registry.

use std::{collections::BTreeMap, io::Read, path::PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::{FileDiagnostic, Reader};
use crate::model::Input;

const DETECTION_LINE_COUNT: usize = 20;

/// Describes how the files of one format are recognized, grouped and read.
pub(super) struct FormatSpec {
    /// The usual file name suffix. It is unique, and messages use it to identify the format.
    pub name: &'static str,
    /// Tests a file name in lowercase.
    pub matches_name: fn(&str) -> bool,
    /// Tests the content of a standalone file, which takes precedence over its name.
    pub matches_content: fn(&FilePrefix) -> bool,
    /// The suffixes to remove from a file stem to derive a host name.
    pub stem_suffixes: &'static [&'static str],
    /// Groups files by process, and adds a diagnostic for each file that it omits.
    pub group_files: fn(Vec<ResolvedInput>, &mut Vec<FileDiagnostic>) -> Vec<ProcessFiles>,
    /// Creates the reader for one group, given the group's file count.
    pub create_reader: fn(usize) -> Box<dyn Reader>,
}

/// The start of a file's decompressed content.
pub(super) struct FilePrefix<'a> {
    pub bytes: &'a [u8],
    /// The first lines that are neither blank nor comments.
    pub lines: &'a [&'a str],
    text: &'a str,
}

impl FilePrefix<'_> {
    pub fn inspect<T>(bytes: &[u8], inspect: impl FnOnce(&FilePrefix) -> T) -> T {
        let mut decoded_bytes = Vec::new();
        // Reading from memory cannot fail.
        let _ = DecodeReaderBytesBuilder::new()
            .strip_bom(true)
            .build(bytes)
            .read_to_end(&mut decoded_bytes);
        let text = String::from_utf8_lossy(&decoded_bytes);
        let lines = text.lines().map(str::trim_end);
        let lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
        let mut lines: Vec<_> = lines.take(DETECTION_LINE_COUNT + 1).collect();
        // The prefix can end within a line.
        if lines.len() > DETECTION_LINE_COUNT || lines.len() > 1 && !text.ends_with('\n') {
            lines.pop();
        }
        inspect(&FilePrefix { bytes, lines: &lines, text: &text })
    }

    /// Returns whether the content starts like a JSON document, and has all of `keys`.
    pub fn has_json_keys(&self, keys: &[&str]) -> bool {
        let has_key = |key: &&str| {
            let quoted_key = format!("\"{key}\"");
            self.text.split(&quoted_key).skip(1).any(|rest| rest.trim_start().starts_with(':'))
        };
        self.text.trim_start().starts_with(['{', '[']) && keys.iter().all(has_key)
    }
}

pub(super) struct ResolvedInput<'a> {
    pub input: &'a Input,
    pub host: String,
    pub size: u64,
    pub format: Option<&'static FormatSpec>,
}

/// The files of one process, in the order in which to read them.
pub(super) struct ProcessFiles {
    pub host: String,
    pub files: Vec<PathBuf>,
}

/// Returns whether `name` ends with one of `suffixes`, optionally followed by `.gz` or `.zip`.
pub(super) fn has_suffix(name: &str, suffixes: &[&str]) -> bool {
    let name = name.strip_suffix(".gz").or(name.strip_suffix(".zip")).unwrap_or(name);
    suffixes.iter().any(|suffix| name.ends_with(suffix))
}

/// Groups files by host and capture, for formats whose content does not identify the process.
pub(super) fn group_by_capture(sources: Vec<ResolvedInput>) -> Vec<ProcessFiles> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for ResolvedInput { input, host, .. } in sources {
        groups.entry((host, &input.capture)).or_default().push(input.path.clone());
    }
    let groups = groups.into_iter().map(|((host, _), mut files)| {
        // Where samples overlap, the first file in path order takes precedence.
        files.sort();
        ProcessFiles { host, files }
    });
    groups.collect()
}
