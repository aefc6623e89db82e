//! Parses files into recordings. This module runs the readers and defines their errors.
//!
//! Invariant: a reader retains the data that it parsed before an error, and reports the error too.

mod archive;
mod bytes;
mod caveats;
mod counters;
mod coverage;
mod cpuprofile;
mod etl;
mod folded;
mod foreign;
mod gcdump;
mod groups;
mod heap;
mod jfr;
mod join;
mod json;
mod lines;
mod nettrace;
mod observations;
mod perf;
mod pprof;
mod recording;
mod registry;
mod samples;
mod source;
mod spec;
mod speedscope;
mod thread_cpu;

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

pub(crate) use caveats::{Caveat, Caveats, DotnetCaveat};
pub(crate) use counters::CounterRow;
pub(crate) use coverage::{Coverage, EventKind};
pub(crate) use groups::{group_inputs, is_trace, list_hosts};
pub(crate) use heap::{MAX_HEAP_OBJECTS, MAX_HEAP_REFERENCES};
pub(crate) use join::join_by_process;
pub(crate) use nettrace::MAX_STACK_DEPTH;
pub(crate) use recording::*;
pub(crate) use registry::{get_external_viewer, is_supported_file, list_format_names};
pub(crate) use samples::{CpuAccounting, ThreadSamples};
use spec::FormatSpec;

use crate::model::Options;

/// The memory limit for reading the files of one process.
const MAX_READER_MEMORY_BYTES: usize = 512 << 20;

/// Files that one reader parses in order, because their contents can overlap.
pub(crate) struct FileGroup {
    pub host: String,
    pub capture: Option<String>,
    /// The host pid, if the file names have it.
    pid: Option<u32>,
    format: &'static FormatSpec,
    files: Vec<PathBuf>,
}

/// A half-open time range in Unix milliseconds: `to_ms` is excluded.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct TimeRange {
    pub from_ms: i64,
    pub to_ms: i64,
}

#[derive(Debug)]
pub(crate) struct FileDiagnostic {
    pub path: PathBuf,
    pub error: ReadError,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    #[error("the file is truncated")]
    Truncated,
    #[error("{0}")]
    Invalid(String),
    #[error("reading it exceeds the memory limit of {} MB per process; capture for a shorter time", MAX_READER_MEMORY_BYTES >> 20)]
    MemoryLimit,
    #[error(
        "the merged profile has reached its memory limit; report on fewer hosts or a shorter time"
    )]
    MergeLimit,
    #[error("malformed lines: {count}, starting at line {first}; expected {expected}")]
    MalformedLines { count: u64, first: u64, expected: &'static str },
    #[error("the file's events have no wall-clock timestamps, so a time range cannot be applied")]
    NoTimestamps,
    #[error("unsupported file format; expected {}", registry::format_supported_names())]
    UnsupportedFormat,
    #[error("it is {}, which fleetcap does not read; {}", .0.name, .0.remedy)]
    ForeignFormat(&'static foreign::ForeignFormat),
    #[error("another file contains all of its events, so both are from one recording")]
    Duplicate,
    #[error("open it with {0}")]
    RequiresExternalViewer(&'static str),
    #[error("{0}")]
    Io(io::Error),
}

trait Reader {
    /// If true, `read` gets decompressed content. Otherwise the reader decompresses gzip itself.
    fn needs_seek(&self) -> bool {
        false
    }

    /// Called before each `read`. `path` is the input file, which may be an archive with symbols.
    fn set_symbol_sources(&mut self, _path: &Path, _symbol_directory: Option<&Path>) {}

    /// Parses `file` and adds its data to `recording`.
    fn read(&mut self, file: File, recording: &mut Recording) -> Result<(), ReadError>;

    fn finish(self: Box<Self>, _recording: &mut Recording) -> Result<(), ReadError> {
        Ok(())
    }
}

impl FileGroup {
    pub fn can_have_marks(&self) -> bool {
        self.format.name == etl::FORMAT.name
    }

    pub fn list_merge_limit_diagnostics(&self) -> impl Iterator<Item = FileDiagnostic> {
        self.files
            .iter()
            .map(|path| FileDiagnostic { path: path.clone(), error: ReadError::MergeLimit })
    }

    /// Returns one recording for the files as a whole, then one for each process if they name many.
    pub fn read(&self, time_range: &TimeRange, options: &Options) -> Vec<Recording> {
        let mut reader = (self.format.create_reader)(self.files.len());
        let mut recording = Recording::new(*time_range);
        recording.is_own_capture = self.capture.is_some() || self.pid.is_some();
        for path in &self.files {
            let previous_record_count = recording.count_parsed_records();
            reader.set_symbol_sources(path, options.symbol_directory.as_deref());
            let content = source::open_content(
                path,
                self.format,
                reader.needs_seek(),
                &options.temporary_directory,
            );
            let result = content.and_then(|(file, extraction_result)| {
                let result = reader.read(file, &mut recording);
                extraction_result.and(result)
            });
            if result.is_ok() || recording.count_parsed_records() > previous_record_count {
                recording.files_read += 1;
            }
            recording.record_error(path, result);
        }
        let result = reader.finish(&mut recording);
        recording.record_error(&self.files[0], result);
        recording.process.pid = self.pid.or(recording.process.pid);
        join::split_by_process(recording)
    }
}

impl TimeRange {
    pub const ALL: TimeRange = TimeRange { from_ms: i64::MIN, to_ms: i64::MAX };

    fn contains(&self, ms: i64) -> bool {
        self.from_ms <= ms && (ms < self.to_ms || self.to_ms == i64::MAX)
    }
}

impl FileDiagnostic {
    pub fn requires_external_viewer(&self) -> bool {
        matches!(self.error, ReadError::RequiresExternalViewer(_))
    }

    /// Returns whether the error means that some of the file's data is missing from the report.
    pub fn is_truncation(&self) -> bool {
        use ReadError::*;
        matches!(self.error, Truncated | Invalid(_) | MemoryLimit | MergeLimit | Io(_))
    }
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => ReadError::Truncated,
            _ => ReadError::Io(error),
        }
    }
}

fn invalid_data_error(reason: impl Into<String>) -> ReadError {
    ReadError::Invalid(reason.into())
}

fn check_memory_limit(bytes: usize) -> Result<(), ReadError> {
    match bytes {
        0..=MAX_READER_MEMORY_BYTES => Ok(()),
        _ => Err(ReadError::MemoryLimit),
    }
}
