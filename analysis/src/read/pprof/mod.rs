//! pprof's `profile.proto`, gzipped or not: CPU, wall-clock, heap, mutex and block profiles, and
//! the files of fleetcap's samplers, whose labels name the process, the thread and the time.
//!
//! Invariant: CPU and wall-clock profiles add up, and two copies of one profile count once.

mod columns;
mod cumulative;
mod message;
mod samples;

use std::{
    fs::File,
    hash::{DefaultHasher, Hasher},
    io::Read,
};

use fleetcap_protocol::model::Runtime;
use rustc_hash::FxHashSet;

use self::{
    columns::Columns,
    cumulative::CumulativeProfiles,
    message::{Field, Tables, iter_fields},
    samples::SampleReader,
};
use super::{
    Caveat, EventKind, ReadError, Reader, Recording, invalid_data_error,
    samples::{SampleSource, SampleState},
    source::{MemoryBudget, decompress},
    spec::{FormatSpec, group_by_capture, has_suffix},
};
use crate::model::add_saturating;

pub(super) const FORMAT: FormatSpec = FormatSpec {
    name: ".pprof",
    matches_name: |name| has_suffix(name, &[".pprof", ".prof"]) || name.ends_with(".pb.gz"),
    matches_content: |prefix| has_sample_type(prefix.bytes),
    stem_suffixes: &[".pb", ".pprof"],
    group_files: |sources, _| group_by_capture(sources),
    create_reader: |_| Box::new(PprofReader::default()),
};

const MAX_DECOMPRESSED_BYTES: u64 = 128 << 20;

#[derive(Default)]
struct PprofReader {
    budget: MemoryBudget,
    /// Content hashes of the profiles that have a start time, to detect duplicates.
    content_hashes: FxHashSet<u64>,
    /// The start and the end of each profile, in Unix milliseconds.
    intervals: Vec<(i64, i64)>,
    has_python_samples: bool,
    cumulative: CumulativeProfiles,
}

impl Reader for PprofReader {
    fn read(&mut self, file: File, recording: &mut Recording) -> Result<(), ReadError> {
        let mut message = Vec::new();
        // Profiles are usually compressed already when a user compresses them.
        if decompress(self.budget.open(file)?)?
            .take(MAX_DECOMPRESSED_BYTES)
            .read_to_end(&mut message)? as u64
            == MAX_DECOMPRESSED_BYTES
        {
            return Err(invalid_data_error(format!(
                "the file decompresses to more than {} MB",
                MAX_DECOMPRESSED_BYTES >> 20
            )));
        }
        let tables = Tables::read(&message, self.budget)?;
        let columns = Columns::from_tables(&tables)?;
        if tables.time_ns == 0 {
            recording.reject_time_range()?;
        }
        let (from_ms, length_ms) = (tables.time_ns / 1_000_000, tables.duration_ns / 1_000_000);
        let interval = (from_ms, from_ms + length_ms.max(0));
        let has_time_labels = match iter_samples(&message).next() {
            Some(sample) => tables.read_labels(sample?)?.time_ms.is_some(),
            None => false,
        };
        if !has_time_labels {
            // Such a profile cannot be divided, so nearly all of it must be on one side of each bound.
            let range = recording.time_range;
            let (early_ms, late_ms) = (from_ms + length_ms / 10, from_ms + length_ms / 10 * 9);
            if late_ms < range.from_ms || early_ms >= range.to_ms {
                return Ok(());
            }
            (range.contains(early_ms) && range.contains(late_ms)).ok_or(ReadError::NoTimestamps)?;
        }
        let mut hasher = DefaultHasher::new();
        hasher.write(&message);
        let mut samples = SampleReader::new(&tables, &columns, interval, self.budget);
        if tables.time_ns != 0 {
            if !self.content_hashes.insert(hasher.finish()) {
                return iter_samples(&message)
                    .try_for_each(|sample| samples.count_duplicate(sample?, recording));
            }
            self.intervals.push(interval);
        }
        self.read_comments(&tables, &columns, recording);
        iter_samples(&message).try_for_each(|sample| samples.read_sample(sample?, recording))?;
        for name in columns.list_unused(&tables) {
            recording.stats.caveats.add(Caveat::skipped_samples(&name), samples.record_count);
        }
        samples.finish(&mut self.cumulative);
        recording.check_total_memory_limit()
    }

    fn finish(mut self: Box<Self>, recording: &mut Recording) -> Result<(), ReadError> {
        self.intervals.sort_unstable();
        // The differences between point-in-time profiles cover the time between them.
        if let [(start_ms, _), .., (_, end_ms)] = self.intervals[..]
            && self.intervals.iter().all(|(from_ms, to_ms)| from_ms == to_ms)
        {
            self.intervals = vec![(start_ms, end_ms)];
        }
        self.intervals
            .iter()
            .for_each(|&(from_ms, to_ms)| recording.record_interval(from_ms, to_ms));
        if self.has_python_samples {
            recording.stats.coverage.add(EventKind::Contention, recording.stats.seconds);
        }
        self.cumulative.finish(recording)
    }
}

impl PprofReader {
    fn read_comments(&mut self, tables: &Tables, columns: &Columns, recording: &mut Recording) {
        let lost_count = tables.find_comment("lost_samples").and_then(|count| count.parse().ok());
        add_saturating(&mut recording.stats.dropped_events, lost_count.unwrap_or(0));
        let is_cpu = columns.samples.as_ref().is_some_and(|samples| {
            samples.state == SampleState::Running && samples.period_ns.is_some()
        });
        match tables.find_comment("sampler") {
            Some("kernel") => recording.sample_source = SampleSource::Kernel,
            Some("python") => {
                self.has_python_samples = true;
                recording.process.runtime = Some(Runtime::Python);
            }
            _ if is_cpu => recording.sample_source = SampleSource::RuntimeCpuTimer,
            _ => {}
        }
    }
}

fn iter_samples(message: &[u8]) -> impl Iterator<Item = Result<&[u8], ReadError>> {
    iter_fields(message).filter_map(|field| match field {
        Ok((2, Field::Bytes(sample))) => Some(Ok(sample)),
        other => other.err().map(Err),
    })
}

/// Whether `start`, the first bytes of a file, has a `sample_type` after only valid fields.
fn has_sample_type(start: &[u8]) -> bool {
    let fields = iter_fields(start).map_while(Result::ok);
    fields.take_while(|(number, _)| (1..=15).contains(number)).any(|field| {
        matches!(
            field,
            (
                1,
                Field::Bytes(
                    [0x08, .., 0x10, _]
                        | [0x08, .., 0x10, 0x80..=0xff, _]
                        | [0x08, .., 0x10, 0x80..=0xff, 0x80..=0xff, _]
                )
            )
        )
    })
}
