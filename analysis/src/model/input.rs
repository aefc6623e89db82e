//! The input files and the options of an analysis.

use std::path::PathBuf;

use serde::Serialize;

/// An input file. Files with the same `host` and `capture` are snapshots of one capture.
#[derive(Debug, Clone)]
pub struct Input {
    pub path: PathBuf,
    /// If `None`, the host name is derived from the file's directory or name.
    pub host: Option<String>,
    pub capture: Option<String>,
    /// Whether the writer was interrupted. A line-based format does not always reveal truncation.
    pub truncated: bool,
}

#[derive(Debug, Clone)]
pub struct Options {
    pub scope: Scope,
    pub marks: Vec<Mark>,
    /// Globs over function and module names. If any is given, only matching frames are application
    /// code. A glob that starts with `!` excludes frames.
    pub app_code: Vec<String>,
    /// Has the PDB files that name the frames of ETL traces.
    pub symbol_directory: Option<PathBuf>,
    /// Holds the content of an archive while it is read.
    pub temporary_directory: PathBuf,
    /// Approximate memory limit of the merged profile. Processes beyond the limit are skipped.
    pub max_merged_bytes: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            scope: Scope::default(),
            marks: Vec::new(),
            app_code: Vec::new(),
            symbol_directory: None,
            temporary_directory: std::env::temp_dir(),
            max_merged_bytes: 512 << 20,
        }
    }
}

/// Filters the inputs by host and time range. The default selects everything.
#[derive(Debug, Clone, Default)]
pub struct Scope {
    /// Case-insensitive host names or globs. An empty list selects every host.
    pub hosts: Vec<String>,
    pub from: Option<TimeBound>,
    pub to: Option<TimeBound>,
}

/// The limit on the marks that a report takes from files.
pub(crate) const MAX_MARK_COUNT: usize = 1000;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Mark {
    /// Unix milliseconds.
    pub time_ms: i64,
    pub text: String,
}

#[derive(Debug, Clone, PartialEq)]
pub enum TimeBound {
    UnixMs(i64),
    /// An offset from the start of the earliest recording.
    AfterStart(std::time::Duration),
    /// The earliest mark with this text, among those in the files.
    Mark(String),
}

impl TimeBound {
    /// Parses a duration after the start, a timestamp, or a mark's text. `marks` take precedence.
    pub fn parse(text: &str, marks: &[Mark]) -> TimeBound {
        let text = text.trim();
        let offset = text.parse::<jiff::SignedDuration>().ok();
        if let Some(mark) = marks.iter().find(|mark| mark.text == text) {
            TimeBound::UnixMs(mark.time_ms)
        } else if let Some(offset) = offset.and_then(|offset| offset.try_into().ok()) {
            TimeBound::AfterStart(offset)
        } else if let Ok(time) = text.parse::<jiff::Timestamp>() {
            TimeBound::UnixMs(time.as_millisecond())
        } else {
            TimeBound::Mark(text.to_owned())
        }
    }
}
