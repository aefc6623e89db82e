//! A capture's log: what the runner did, and what the tools printed. Its size is capped, and a
//! write that fails is dropped.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
};

use fleetcap_protocol::{model::Timestamp, wire::MAX_LOG_BYTES};

use super::directory::CaptureDirectory;

const MAX_LOG_FILE_BYTES: u64 = 512 << 10;
/// The head of the log shows how the capture started, so truncation preserves it.
const HEAD_BYTES: usize = 4 << 10;
const TRUNCATION_MARKER: &str = "\n[… the log was truncated here …]\n";

#[derive(Debug)]
pub struct CaptureLog(Option<File>, PathBuf);

impl CaptureLog {
    pub fn open(directory: &CaptureDirectory) -> Self {
        Self(
            File::options().append(true).create(true).open(directory.log_path()).ok(),
            directory.log_path(),
        )
    }

    pub fn into_file(self) -> Option<File> {
        self.0
    }

    pub fn write_line(&self, text: &str) {
        if let Some(file) = &self.0
            && file.metadata().is_ok_and(|metadata| metadata.len() > MAX_LOG_FILE_BYTES)
        {
            // Windows cannot truncate a file through a handle that is open for appending.
            let _ = File::options()
                .write(true)
                .open(&self.1)
                .and_then(|file| file.set_len(HEAD_BYTES as u64));
            self.write(TRUNCATION_MARKER.as_bytes());
        }
        self.write(format!("{} {text}\n", Timestamp::now()).as_bytes());
    }

    pub fn write(&self, bytes: &[u8]) {
        if let Some(mut file) = self.0.as_ref() {
            let _ = file.write_all(bytes);
        }
    }
}

impl CaptureDirectory {
    /// Returns the log, with its middle removed if it exceeds the size limit of a report.
    pub fn read_log(&self) -> String {
        let bytes = fs::read(self.log_path()).unwrap_or_default();
        let text = fleetcap_protocol::text::sanitize_text(&String::from_utf8_lossy(&bytes));
        if text.len() <= MAX_LOG_BYTES {
            return text;
        }
        let head = &text[..text.floor_char_boundary(HEAD_BYTES)];
        let tail_start = text.ceil_char_boundary(
            text.len() - (MAX_LOG_BYTES - HEAD_BYTES - TRUNCATION_MARKER.len()),
        );
        [head, TRUNCATION_MARKER, &text[tail_start..]].concat()
    }
}
