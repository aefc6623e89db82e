//! Removes the secrets from a recording.
//!
//! Invariant: a file gets the name that the recipe collects only after its redaction.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use fleetcap_jfr::{HEADER_SIZE, Header, MAX_CHUNK_SIZE, Redactor};

/// Redacts the recording at `path` in place, and returns its new path.
pub fn redact_recording(path: &Path, mut redactor: Redactor) -> Result<PathBuf> {
    let file = File::options().read(true).write(true).open(path)?;
    let mut offset = 0;
    while offset < file.metadata()?.len() {
        let describe_failure = || {
            format!(
                "cannot remove the command lines from the recording, so it is discarded: the \
                 chunk at offset {offset} is damaged or larger than {} MB",
                MAX_CHUNK_SIZE >> 20
            )
        };
        let mut header = [0; HEADER_SIZE];
        file.read_exact_at(&mut header, offset).with_context(describe_failure)?;
        let header = Header::parse(&header)
            .filter(|header| (HEADER_SIZE as u64..=MAX_CHUNK_SIZE).contains(&header.size));
        let header = header.with_context(describe_failure)?;
        let (mut body, body_offset) =
            (vec![0; header.size as usize - HEADER_SIZE], offset + HEADER_SIZE as u64);
        file.read_exact_at(&mut body, body_offset).with_context(describe_failure)?;
        redactor.redact_chunk(&header, &mut body).with_context(describe_failure)?;
        file.write_all_at(&body, body_offset)?;
        offset += header.size;
    }
    let redacted_path = path.with_extension("jfr");
    fs::rename(path, &redacted_path)?;
    Ok(redacted_path)
}
