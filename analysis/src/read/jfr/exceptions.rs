//! Scales `jdk.JavaExceptionThrow` events, which can be rate-limited or disabled, to the JVM's
//! counter in `jdk.ExceptionStatistics`. `jdk.JavaErrorThrow` events are complete and not scaled.
//!
//! Invariant: the JVM records and counts an `Error` twice, and it is reported once.

use super::add_event;
use crate::{
    model::{Metric, Profile, Rounding, StackId, Weights},
    read::{Caveat, ReadError, Recording},
};

/// Without a rate limit, the counter and the events differ only by throws during a reading.
const COUNTER_TOLERANCE_RATIO: f64 = 1.02;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ExceptionRecord {
    Throw(StackId),
    /// The second `jdk.JavaExceptionThrow` of an `Error` that has no `jdk.JavaErrorThrow`, or a
    /// throw in a diagnostic thread.
    ExcludedThrow,
    /// A `jdk.JavaErrorThrow`, which has no rate limit.
    Error(StackId),
    /// The number of throwables that the JVM has created.
    Counter(u64),
}

#[derive(Default)]
pub(super) struct Exceptions {
    /// Each record with its chunk index and its time in nanoseconds.
    records: Vec<(usize, i64, ExceptionRecord)>,
}

impl Exceptions {
    pub fn add(&mut self, chunk: usize, time_ns: i64, record: ExceptionRecord) {
        self.records.push((chunk, time_ns, record));
    }

    pub fn get_memory_size(&self) -> usize {
        self.records.len() * 64
    }

    /// `segments` has the segment index of each chunk. `rate_limit` is the event's setting.
    pub fn finish(
        mut self,
        segments: &[usize],
        rate_limit: Option<&str>,
        recording: &mut Recording,
    ) -> Result<(), ReadError> {
        self.records.iter_mut().for_each(|(index, ..)| *index = segments[*index]);
        self.records.sort_unstable();
        let mut segments = self.records.chunk_by(|a, b| a.0 == b.0);
        segments.try_for_each(|records| add_segment(records, rate_limit, recording))
    }
}

fn add_segment(
    records: &[(usize, i64, ExceptionRecord)],
    rate_limit: Option<&str>,
    recording: &mut Recording,
) -> Result<(), ReadError> {
    for &(_, time_ns, record) in records {
        if let ExceptionRecord::Error(stack) = record {
            add_event(recording, time_ns, stack, Weights::from_metric(Metric::Exceptions, 1))?;
        }
    }
    let readings = records.iter().enumerate().filter_map(|(index, record)| match record.2 {
        ExceptionRecord::Counter(total) => Some((index, total)),
        _ => None,
    });
    let readings: Vec<_> = readings.collect();
    if readings.len() < 2 {
        let event_count = add_throws(records, 1.0, recording)?.0;
        if let Some(limit) = rate_limit {
            recording
                .stats
                .caveats
                .add(Caveat::RateLimitedExceptions(limit.to_owned()), event_count);
        }
        return Ok(());
    }
    let count_throws_and_events =
        |(start, start_total): (usize, u64), (end, end_total): (usize, u64)| {
            let count_records = |is_match: fn(ExceptionRecord) -> bool| {
                records[start..end].iter().filter(|record| is_match(record.2)).count() as u64
            };
            // Each `Error` record was added above, and accounts for two counter increments.
            let excluded_count =
                2 * count_records(|record| matches!(record, ExceptionRecord::Error(_)))
                    + count_records(|record| record == ExceptionRecord::ExcludedThrow);
            let throw_count = end_total.saturating_sub(start_total).saturating_sub(excluded_count);
            (throw_count, count_records(|record| matches!(record, ExceptionRecord::Throw(_))))
        };
    let (throw_count, event_count) =
        count_throws_and_events(readings[0], readings[readings.len() - 1]);
    if throw_count as f64 <= event_count as f64 * COUNTER_TOLERANCE_RATIO {
        return add_throws(records, 1.0, recording).map(drop);
    }
    let mut unsampled_count = 0_u64;
    for (index, &[start, end]) in readings.array_windows().enumerate() {
        let (throw_count, event_count) = count_throws_and_events(start, end);
        let time_ns = records[start.0].1.midpoint(records[end.0].1);
        if event_count == 0 && throw_count > 0 && recording.time_range.contains(time_ns / 1_000_000)
        {
            let profile = &mut recording.profile;
            let stack = profile.intern_named_frame(Profile::ROOT, "");
            let stack = profile.intern_type_frame(stack, "");
            add_event(
                recording,
                time_ns,
                stack,
                Weights::from_metric(Metric::Exceptions, throw_count),
            )?;
            unsampled_count = unsampled_count.saturating_add(throw_count);
        }
        // Events outside the readings take the scale of the nearest interval.
        let start_index = if index == 0 { 0 } else { start.0 };
        let end_index = if index + 2 == readings.len() { records.len() } else { end.0 };
        let scale = if event_count == 0 { 1.0 } else { throw_count as f64 / event_count as f64 };
        let (added_events, added_weight) =
            add_throws(&records[start_index..end_index], scale.max(1.0), recording)?;
        unsampled_count = unsampled_count.saturating_add(added_weight.saturating_sub(added_events));
    }
    recording.stats.caveats.add(Caveat::UnsampledExceptions, unsampled_count);
    Ok(())
}

/// Adds each throw in the time range with weight `scale`. Returns their count and total weight.
fn add_throws(
    records: &[(usize, i64, ExceptionRecord)],
    scale: f64,
    recording: &mut Recording,
) -> Result<(u64, u64), ReadError> {
    let (mut rounding, mut event_count, mut total_weight) = (Rounding::default(), 0, 0_u64);
    for &(_, time_ns, record) in records {
        if let ExceptionRecord::Throw(stack) = record
            && recording.time_range.contains(time_ns / 1_000_000)
        {
            let weight = rounding.round(scale);
            add_event(recording, time_ns, stack, Weights::from_metric(Metric::Exceptions, weight))?;
            (event_count, total_weight) = (event_count + 1, total_weight.saturating_add(weight));
        }
    }
    Ok((event_count, total_weight))
}
