//! Adds the samples of one profile to the recordings of their processes.

use rustc_hash::FxHashMap;

use super::{
    columns::Columns,
    cumulative::{CumulativeProfiles, ProfileKind, Snapshot},
    message::{Labels, NameCache, Tables, read_repeated_numbers},
};
use crate::{
    model::{Metric, OutboundKind, OutboundTarget, StackId, Weights, add_saturating},
    read::{
        Caveat, ReadError, Recording, invalid_data_error,
        samples::{Sample, SampleSource, SampleState},
        source::{MemoryBudget, TOTAL_MEMORY_CHECK_INTERVAL},
    },
};

/// A location can have many inlined frames, so a small file could otherwise take hours.
const MAX_FRAME_COUNT: usize = 1 << 29;
const PROFILE_HANDLER_PREFIX: &str = "net/http/pprof.";
/// A heap profile keeps only 32 frames, which may not reach the handler.
const PROFILE_WRITER_PREFIX: &str = "runtime/pprof.";

pub(super) struct SampleReader<'a> {
    tables: &'a Tables<'a>,
    columns: &'a Columns,
    /// The profile's start and end, in Unix milliseconds.
    interval: (i64, i64),
    budget: MemoryBudget,
    /// The functions with this prefix do the profiler's own work.
    excluded_prefix: Option<&'static str>,
    names: FxHashMap<Option<u32>, NameCache>,
    /// The memory of the names, threads and calls, which the recordings do not count.
    label_bytes: usize,
    heap: Snapshot,
    waits: Snapshot,
    wait_kind: ProfileKind,
    frame_count: usize,
    pub record_count: u64,
}

struct Values(Vec<u64>);

impl<'a> SampleReader<'a> {
    pub fn new(
        tables: &'a Tables<'a>,
        columns: &'a Columns,
        interval: (i64, i64),
        budget: MemoryBudget,
    ) -> Self {
        let prefix =
            if columns.has_heap() { PROFILE_WRITER_PREFIX } else { PROFILE_HANDLER_PREFIX };
        let snapshot = Snapshot { time_ns: tables.time_ns, ..Snapshot::default() };
        Self {
            tables,
            columns,
            interval,
            budget,
            excluded_prefix: tables.defines_function(PROFILE_HANDLER_PREFIX).then_some(prefix),
            names: FxHashMap::default(),
            label_bytes: 0,
            heap: snapshot.clone(),
            waits: snapshot,
            wait_kind: ProfileKind::Block,
            frame_count: 0,
            record_count: 0,
        }
    }

    pub fn count_duplicate(
        &self,
        sample: &[u8],
        recording: &mut Recording,
    ) -> Result<(), ReadError> {
        let values = Values(read_repeated_numbers(sample, 2)?);
        recording
            .stats
            .caveats
            .add(Caveat::DuplicateSamples, self.count_samples(&values).unwrap_or(1));
        Ok(())
    }

    pub fn read_sample(
        &mut self,
        sample: &[u8],
        file_recording: &mut Recording,
    ) -> Result<(), ReadError> {
        let (tables, values) = (self.tables, Values(read_repeated_numbers(sample, 2)?));
        let labels = tables.read_labels(sample)?;
        let functions = tables.list_functions(&read_repeated_numbers(sample, 1)?);
        self.frame_count += functions.len();
        if self.frame_count > MAX_FRAME_COUNT {
            return Err(invalid_data_error(format!(
                "its samples have more than {MAX_FRAME_COUNT} frames, which is the limit"
            )));
        }
        let time_ms = labels.time_ms.map(|start_ms| self.get_bucket_midpoint(start_ms));
        if time_ms.is_some_and(|time_ms| !file_recording.time_range.contains(time_ms)) {
            return Ok(());
        }
        let sample_count = self.count_samples(&values);
        let is_own_capture =
            file_recording.is_own_capture || file_recording.sample_source == SampleSource::Kernel;
        if is_own_capture
            && self.excluded_prefix.is_some_and(|prefix| tables.has_function(&functions, prefix))
        {
            file_recording.stats.caveats.add(Caveat::ProfilerSamples, sample_count.unwrap_or(0));
            return Ok(());
        }
        self.record_count += 1;
        if self.record_count.is_multiple_of(TOTAL_MEMORY_CHECK_INTERVAL) {
            file_recording.check_process_budget(self.budget)?;
        }
        // Cumulative profiles are subtracted as a whole, so they are not split by process.
        let pid = labels.pid.filter(|_| !self.columns.has_heap() && self.columns.delay.is_none());
        let recording = match pid {
            Some(pid) => file_recording.get_process_mut(pid),
            None => file_recording,
        };
        if values.0.iter().any(|&value| (value as i64) < 0) {
            recording.stats.caveats.add(Caveat::NegativeSamples, 1);
        }
        if tables.is_truncated(&functions) {
            recording.stats.caveats.add(Caveat::TruncatedStacks, sample_count.unwrap_or(1));
        }
        let stack = tables.resolve_stack(&functions, self.names.entry(pid).or_default(), recording);
        self.add_names(&labels, recording);
        self.add_time_samples(stack, &values, labels.tid, time_ms, recording)?;
        self.add_metrics(stack, &values, &labels, time_ms, recording)?;
        self.add_cumulative_values(stack, &values, recording);
        let snapshots_size = (self.heap.stacks.len() + self.waits.stacks.len()) * 256;
        let other_size = recording.samples.get_memory_size() + snapshots_size + self.label_bytes;
        self.budget.check_profile(&recording.profile, other_size)
    }

    pub fn finish(self, cumulative: &mut CumulativeProfiles) {
        let is_difference = self.tables.duration_ns > 0;
        if self.columns.has_heap() {
            cumulative.add(ProfileKind::Heap, self.heap, is_difference);
        }
        if self.columns.delay.is_some() {
            cumulative.add(self.wait_kind, self.waits, is_difference);
        }
    }

    /// A label has the start of a one-second bucket, which the profile may cover only in part.
    fn get_bucket_midpoint(&self, start_ms: i64) -> i64 {
        let (from_ms, to_ms) = self.interval;
        let end_ms = start_ms.saturating_add(999);
        start_ms.max(from_ms).midpoint(end_ms.min(to_ms)).clamp(start_ms, end_ms)
    }

    fn count_samples(&self, values: &Values) -> Option<u64> {
        Some(self.columns.samples.as_ref()?.measure(|column| values.get(column)).0)
    }

    fn add_names(&mut self, labels: &Labels, recording: &mut Recording) {
        let mut get_text = |id| {
            let text = self.tables.get_text(id).into_owned();
            self.label_bytes += text.len() + 64;
            text
        };
        if recording.process.name.is_none() {
            recording.process.name = labels.process.map(&mut get_text);
        }
        if let (tid @ 1.., Some(name)) = (labels.tid, labels.thread) {
            recording.thread_names.entry(tid).or_insert_with(|| get_text(name));
        }
    }

    fn add_time_samples(
        &self,
        stack: StackId,
        values: &Values,
        thread: u64,
        time_ms: Option<i64>,
        recording: &mut Recording,
    ) -> Result<(), ReadError> {
        let Some(columns) = &self.columns.samples else { return Ok(()) };
        let (count, time_ns) = columns.measure(|column| values.get(column));
        add_saturating(&mut recording.stats.events, count);
        if columns.state == SampleState::Blocked {
            recording.stats.caveats.add(Caveat::WallClockSamples, count);
        }
        let nanoseconds = time_ns.unwrap_or(0.0) as u64;
        recording.add_sample(Sample {
            thread,
            time_ms,
            stack,
            state: columns.state,
            count,
            nanoseconds,
        })
    }

    fn add_metrics(
        &mut self,
        stack: StackId,
        values: &Values,
        labels: &Labels,
        time_ms: Option<i64>,
        recording: &mut Recording,
    ) -> Result<(), ReadError> {
        let mut weights = Weights::default();
        for &(column, metric) in &self.columns.metrics {
            weights[metric] = values.get(Some(column));
        }
        let custom_metric = self.columns.custom_metric.as_ref();
        if weights == Weights::default()
            || custom_metric.is_some_and(|metric| !recording.select_custom_metric(metric))
        {
            return Ok(());
        }
        if let Some(time_ms) = time_ms {
            recording.record_thread_time(labels.tid, time_ms, stack, weights);
        }
        if let Some(endpoint) = labels.endpoint {
            let endpoint = self.tables.get_text(endpoint).into_owned();
            let target = OutboundTarget { kind: OutboundKind::Socket, endpoint };
            let calls = recording.stats.outbound_calls.entry(target).or_insert_with_key(|target| {
                self.label_bytes += target.endpoint.len() + 1024;
                Default::default()
            });
            let duration_ms = weights[Metric::OffCpu] as f64 / 1e6;
            if labels.call.is_some_and(|id| self.tables.get_string(id) == b"unfinished") {
                calls.unfinished += 1;
                calls.unfinished_ms += duration_ms;
            } else {
                calls.finished.record(duration_ms);
            }
            recording.stats.caveats.add(Caveat::SampledCalls, 1);
        }
        recording.add_weights(stack, weights, custom_metric.is_some().into())
    }

    fn add_cumulative_values(&mut self, stack: StackId, values: &Values, recording: &Recording) {
        let columns = self.columns;
        if columns.has_heap() {
            let sum = self.heap.stacks.entry(stack).or_default();
            sum.0 += Weights::from_metric(Metric::Allocations, values.get(columns.allocated_bytes));
            sum.0 += Weights::from_metric(Metric::Retained, values.get(columns.live_bytes));
            add_saturating(&mut sum.1, values.get(columns.live_objects));
        }
        if let Some((column, unit_ns)) = columns.delay {
            let delay_ns = values.get(Some(column)).saturating_mul(unit_ns as u64);
            self.waits.stacks.entry(stack).or_default().0 +=
                Weights::from_metric(Metric::Contention, delay_ns);
            let leaf = recording.profile.get_name(recording.profile.stacks()[stack].name);
            if leaf.ends_with("Unlock")
                || matches!(leaf, "runtime.unlock" | "runtime._LostContendedRuntimeLock")
            {
                self.wait_kind = ProfileKind::Mutex;
            }
        }
    }
}

impl Values {
    /// Returns 0 for a value that is missing or negative.
    fn get(&self, column: Option<usize>) -> u64 {
        let value = column.and_then(|column| self.0.get(column));
        value.map_or(0, |&value| (value as i64).max(0) as u64)
    }
}
