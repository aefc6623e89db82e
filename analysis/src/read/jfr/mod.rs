//! Java Flight Recorder files: samples, allocations, throws, waits, socket calls and collections.
//!
//! Invariant: each dump of a recording repeats the chunks so far, and a chunk counts once.

mod allocations;
mod events;
mod exceptions;
mod groups;
mod sample_rates;
mod segments;
mod settings;
mod sockets;

use std::{fs::File, io::Read};

use fleetcap_jfr::{Chunk, HEADER_SIZE, Header, MAX_CHUNK_SIZE};
use fleetcap_protocol::model::Runtime;
use rustc_hash::FxHashSet;

use self::{
    allocations::FirstSampleFilter, events::ChunkReader, exceptions::Exceptions,
    settings::Settings, sockets::SocketCalls,
};
use super::{
    Caveat, ReadError, Reader, Recording, invalid_data_error,
    source::MemoryBudget,
    spec::{FormatSpec, has_suffix},
};
use crate::model::{StackId, Weights};

pub(super) const FORMAT: FormatSpec = FormatSpec {
    name: ".jfr",
    matches_name: |name| has_suffix(name, &[".jfr"]),
    matches_content: |prefix| prefix.bytes.starts_with(b"FLR\0"),
    stem_suffixes: &[".jfr"],
    group_files: |sources, _| groups::group_by_jvm(sources),
    create_reader: |_| Box::new(JfrReader::default()),
};

#[derive(Default)]
struct JfrReader {
    budget: MemoryBudget,
    chunk_starts: FxHashSet<i64>,
    /// The chunk headers, in the order in which they were read.
    chunks: Vec<Header>,
    settings: Settings,
    sockets: SocketCalls,
    allocations: FirstSampleFilter,
    exceptions: Exceptions,
    messages_size: usize,
}

impl Reader for JfrReader {
    fn read(&mut self, file: File, recording: &mut Recording) -> Result<(), ReadError> {
        let mut file = self.budget.open(file)?;
        let chunk_count_before = self.chunks.len();
        let mut bytes = Vec::new();
        let mut read_into = |bytes: &mut Vec<u8>, size| {
            bytes.clear();
            (&mut file).take(size).read_to_end(bytes).map(|read| read as u64)
        };
        for index in 0.. {
            match read_into(&mut bytes, HEADER_SIZE as u64)? as usize {
                0 if index > 0 => break,
                ..HEADER_SIZE if bytes.iter().zip(b"FLR\0").all(|(a, b)| a == b) => {
                    return Err(ReadError::Truncated);
                }
                _ => {}
            }
            let header = Header::parse(&bytes).ok_or_else(|| {
                invalid_data_error("invalid chunk header: expected JFR format version 2")
            })?;
            if header.size > MAX_CHUNK_SIZE {
                return Err(invalid_data_error(format!(
                    "the file has a chunk of over {} MB",
                    MAX_CHUNK_SIZE >> 20
                )));
            }
            let size = header.size.saturating_sub(HEADER_SIZE as u64);
            self.budget.check(size as usize)?;
            // A chunk's constant pools are at its end, so a truncated chunk is unusable.
            if read_into(&mut bytes, size)? < size {
                return Err(ReadError::Truncated);
            }
            if !self.chunk_starts.contains(&header.start_ns) {
                let chunk = Chunk::parse(&header, &bytes);
                let chunk =
                    chunk.ok_or_else(|| invalid_data_error(format!("chunk {index} is corrupt")))?;
                self.chunk_starts.insert(header.start_ns);
                self.chunks.push(header);
                recording.parsed_record_count += 1;
                ChunkReader::new(&chunk, header, self, recording).read()?;
            }
            recording.parsed_record_count += 1;
        }
        if self.chunks.len() == chunk_count_before { Err(ReadError::Duplicate) } else { Ok(()) }
    }

    fn finish(mut self: Box<Self>, recording: &mut Recording) -> Result<(), ReadError> {
        let segments = segments::assign_segments(&self.chunks);
        self.chunks.sort_by_key(|header| header.start_ns);
        for header in &self.chunks {
            let end_ns = header.start_ns.saturating_add(header.duration_ns);
            recording.record_interval(header.start_ns / 1_000_000, end_ns / 1_000_000);
        }
        for &kind in &self.settings.enabled_kinds {
            recording.stats.coverage.add(kind, recording.stats.seconds);
        }
        recording.process.runtime = Some(Runtime::Java);
        self.sockets.finish(recording)?;
        if let Some(threshold) = self.settings.lock_wait_threshold {
            let stats = &mut recording.stats;
            stats.caveats.add(Caveat::LockWaitThreshold(threshold), stats.lock_waits);
        }
        if let Some(threshold) = self.settings.socket_threshold {
            let call_count = recording.stats.outbound_calls.len() as u64;
            recording.stats.caveats.add(Caveat::SocketThreshold(threshold), call_count);
        }
        self.allocations.finish(&segments, recording)?;
        self.exceptions.finish(&segments, self.settings.exception_rate_limit.as_deref(), recording)
    }
}

impl JfrReader {
    fn get_memory_size(&self) -> usize {
        self.chunks.len() * 128
            + self.messages_size
            + self.sockets.get_memory_size()
            + self.allocations.get_memory_size()
            + self.exceptions.get_memory_size()
    }
}

/// Adds `weights` to the profile and the timeline, if `time_ns` is in the time range.
fn add_event(
    recording: &mut Recording,
    time_ns: i64,
    stack: StackId,
    weights: Weights,
) -> Result<(), ReadError> {
    let time_ms = time_ns / 1_000_000;
    if !recording.time_range.contains(time_ms) {
        return Ok(());
    }
    recording.record_time(time_ms, stack, weights);
    recording.add_weights(stack, weights, 0)
}
