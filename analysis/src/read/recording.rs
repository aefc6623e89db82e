//! The data that a reader extracts from the files of one process.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use fleetcap_protocol::observations::{
    FatalError, HostUsage, ProcessExit, StackFrame, ThreadDump, Unavailable,
};
use rustc_hash::FxHashMap;

use super::{
    Caveat, Caveats, CounterRow, Coverage, FileDiagnostic, ReadError, TimeRange,
    check_memory_limit,
    samples::{Sample, SampleSource, SampleState, SampleTable},
    thread_cpu::ThreadCpuSeries,
};
use crate::model::{
    CallStats, CustomMetric, DurationHistogram, FatalErrorRecord, HeapGraphStats, ManagedHeap,
    Mark, Metric, OutboundTarget, ProcessInfo, Profile, RequestDetails, RetentionPath, StackId,
    ThreadRecord, ThreadSnapshot, TimedWeight, TimedWeights, UNKNOWN_FRAME, Weights,
    add_saturating,
};

#[derive(Debug)]
pub(crate) struct Recording {
    pub process: ProcessInfo,
    pub profile: Profile,
    pub thread_names: FxHashMap<u64, String>,
    pub thread_dumps: Vec<ThreadSnapshot>,
    pub fatal_error: Option<FatalErrorRecord>,
    pub timeline: WeightsBySecond,
    /// The marks in the files, also those outside the time range.
    pub marks: Vec<Mark>,
    /// The weights of `profile` whose thread or time is known.
    pub timed_weights: TimedWeights,
    pub stats: RuntimeStats,
    pub files_read: usize,
    pub diagnostics: Vec<FileDiagnostic>,
    pub(super) sample_source: SampleSource,
    pub(super) samples: SampleTable,
    pub(super) thread_cpu: ThreadCpuSeries,
    /// The recorded intervals in Unix milliseconds, in order and without overlap.
    pub(super) intervals: Vec<(i64, i64)>,
    /// The recordings by pid, if the files cover several processes.
    pub(super) processes: BTreeMap<u32, Recording>,
    pub(super) time_range: TimeRange,
    /// Whether fleetcap made the files, so that the profiler's work in them is its own.
    pub(super) is_own_capture: bool,
    /// Whether the data is from an ETW trace, which repeats the events of an EventPipe session.
    pub(super) is_from_etw: bool,
    /// Whether the data is from an observations file, whose calls and heap sizes were polled.
    pub(super) is_from_observations: bool,
    /// Includes records outside `time_range`. A file that adds none before an error is unreadable.
    pub(super) parsed_record_count: u64,
}

/// All measurements other than stacks. A host's stats are the sum of its processes' stats.
#[derive(Debug, Default, Clone)]
pub(crate) struct RuntimeStats {
    pub events: u64,
    pub samples: u64,
    pub dropped_events: u64,
    /// Samples from a runtime that marks running threads as waiting, classified by their stacks.
    pub inferred_sample_count: u64,
    /// Samples from such a runtime that cannot be classified, because their frames have no names.
    pub unclassified_sample_count: u64,
    /// Framework helpers in which the sampler suspends threads that were running other code.
    pub safepoint_functions: BTreeSet<String>,
    pub span_ms: Option<(i64, i64)>,
    /// Time recorded, summed over processes.
    pub seconds: f64,
    pub coverage: Coverage,
    pub caveats: Caveats,
    /// One message for each type of exception.
    pub exception_messages: BTreeMap<String, String>,
    pub gc_pauses: DurationHistogram,
    /// Pauses for collections that a diagnostics tool forced. `gc_pauses` omits them.
    pub forced_gc_pauses: DurationHistogram,
    /// Collection counts by generation.
    pub collections: [u64; 3],
    /// The sum of the squared weights of .NET allocation samples, which gives their effective count.
    pub allocation_square_sum: f64,
    pub lock_waits: u64,
    /// The number of threads that the thread pool injected because its work items were blocked.
    pub starvation_count: u64,
    pub peak_pool_threads: u64,
    /// Keyed by HTTP method and route.
    pub requests: BTreeMap<String, CallStats>,
    pub outbound_calls: BTreeMap<OutboundTarget, CallStats>,
    /// Keyed by Unix milliseconds.
    pub managed_heap: BTreeMap<i64, ManagedHeap>,
    /// Sorted by descending retained size.
    pub retention: Vec<RetentionPath>,
    pub heap_graph: HeapGraphStats,
    pub request_details: RequestDetails,
    /// Counts of the events that no other field counts, such as `context_switches`.
    pub event_counts: BTreeMap<&'static str, u64>,
    /// What the weights of `Metric::Custom` measure.
    pub custom_metric: Option<CustomMetric>,
    /// Its `fatal_error` is moved to the recording.
    pub exit: Option<ProcessExit>,
    /// Keyed by Unix milliseconds.
    pub host_usage: BTreeMap<i64, HostUsage>,
    pub unavailable: Vec<Unavailable>,
    /// Keyed by type name.
    pub lifetimes: BTreeMap<String, LifetimeStats>,
    /// Usage in the first and the last heap snapshot, keyed by type name.
    pub heap: BTreeMap<String, [HeapUsage; 2]>,
    pub heap_snapshots: u64,
    /// Keyed by pid, then by Unix milliseconds.
    pub counters: BTreeMap<u32, BTreeMap<i64, CounterRow>>,
}

/// Counts of sampled objects that were subject to at least one collection.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct LifetimeStats {
    pub died_young: u64,
    pub died_later: u64,
    pub alive: u64,
    /// The sum of the lifetimes of the reclaimed objects.
    pub total_lifetime_ms: f64,
}

#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct HeapUsage {
    pub objects: u64,
    pub bytes: u64,
}

/// Weights by Unix second. Consecutive events of one second are summed before the map look-up.
#[derive(Debug, Default)]
pub(crate) struct WeightsBySecond {
    seconds: FxHashMap<i64, Weights>,
    current: (i64, Weights),
}

impl Recording {
    pub(super) fn new(time_range: TimeRange) -> Self {
        Self {
            process: ProcessInfo::default(),
            profile: Profile::default(),
            thread_names: FxHashMap::default(),
            thread_dumps: Vec::new(),
            fatal_error: None,
            sample_source: SampleSource::default(),
            samples: SampleTable::default(),
            thread_cpu: ThreadCpuSeries::default(),
            intervals: Vec::new(),
            processes: BTreeMap::new(),
            timeline: WeightsBySecond::default(),
            marks: Vec::new(),
            timed_weights: TimedWeights::default(),
            stats: RuntimeStats::default(),
            files_read: 0,
            diagnostics: Vec::new(),
            time_range,
            is_own_capture: false,
            is_from_etw: false,
            is_from_observations: false,
            parsed_record_count: 0,
        }
    }

    pub(super) fn record_error(&mut self, path: &Path, result: Result<(), ReadError>) {
        self.diagnostics
            .extend(result.err().map(|error| FileDiagnostic { path: path.to_owned(), error }));
    }

    /// Fails if a time range is set. Readers call this for formats without wall-clock timestamps.
    pub(super) fn reject_time_range(&self) -> Result<(), ReadError> {
        match self.time_range {
            TimeRange::ALL => Ok(()),
            _ => Err(ReadError::NoTimestamps),
        }
    }

    pub(super) fn add_weights(
        &mut self,
        stack: StackId,
        weights: Weights,
        event_count: u64,
    ) -> Result<(), ReadError> {
        self.parsed_record_count += 1;
        add_saturating(&mut self.stats.events, event_count);
        add_saturating(&mut self.stats.samples, weights[Metric::ThreadTime]);
        self.profile.add_weights(stack, weights);
        check_memory_limit(self.get_memory_size())
    }

    /// Records the time of `weights`, which the caller also adds to `stack` in `profile`.
    pub(super) fn record_time(&mut self, time_ms: i64, stack: StackId, weights: Weights) {
        self.record_thread_time(0, time_ms, stack, weights);
    }

    /// Like `record_time`, for a known `thread`.
    pub(super) fn record_thread_time(
        &mut self,
        thread: u64,
        time_ms: i64,
        mut stack: StackId,
        weights: Weights,
    ) {
        *self.timeline.get_weights_mut(time_ms) += weights;
        if stack == Profile::ROOT {
            stack = self.profile.intern_named_frame(stack, UNKNOWN_FRAME);
        }
        for metric in Metric::ALL {
            let row = TimedWeight::new(stack as u32, thread, Some(time_ms), weights[metric]);
            self.timed_weights.add(metric, row);
        }
    }

    /// Returns whether `Metric::Custom` measures `metric`. Otherwise counts one skipped sample.
    pub(super) fn select_custom_metric(&mut self, metric: &CustomMetric) -> bool {
        let is_selected = self.stats.custom_metric.get_or_insert_with(|| metric.clone()) == metric;
        if !is_selected {
            self.stats.caveats.add(Caveat::skipped_samples(&metric.name), 1);
        }
        is_selected
    }

    /// Adds CPU or thread-time samples. They reach `profile`, `timeline` and `stats.samples` after
    /// all files of the process have been read, when their weights are known.
    #[inline]
    pub(super) fn add_sample(&mut self, sample: Sample) -> Result<(), ReadError> {
        self.parsed_record_count += 1;
        self.samples.add(sample);
        check_memory_limit(self.get_memory_size())
    }

    /// Adds `count` events, which are samples without a timestamp.
    pub(super) fn add_untimed_samples(
        &mut self,
        thread: u64,
        stack: StackId,
        state: SampleState,
        count: u64,
        nanoseconds: u64,
    ) -> Result<(), ReadError> {
        add_saturating(&mut self.stats.events, count);
        self.add_sample(Sample { thread, time_ms: None, stack, state, count, nanoseconds })
    }

    /// Returns the recording of the process with the host pid `pid`, in a file that covers several.
    /// It inherits the intervals and the coverage of `self`, unless it has its own.
    pub(super) fn get_process_mut(&mut self, pid: u32) -> &mut Recording {
        self.processes.entry(pid).or_insert_with(|| {
            let mut recording = Recording::new(self.time_range);
            recording.process.pid = Some(pid);
            recording.sample_source = self.sample_source;
            recording
        })
    }

    /// Checks the memory use of all processes together. Its cost grows with their number.
    pub(super) fn check_total_memory_limit(&self) -> Result<(), ReadError> {
        let process_bytes: usize = self.processes.values().map(Self::get_memory_size).sum();
        check_memory_limit(self.get_memory_size() + process_bytes)
    }

    fn get_memory_size(&self) -> usize {
        size_of::<Self>()
            + self.profile.get_memory_size()
            + self.timeline.get_memory_size()
            + self.samples.get_memory_size()
            + self.timed_weights.get_memory_size()
    }

    /// Includes the records of each process in `processes`.
    pub(super) fn count_parsed_records(&self) -> u64 {
        let counts = self.processes.values().map(|process| process.parsed_record_count);
        self.parsed_record_count + counts.sum::<u64>()
    }

    pub(super) fn add_thread_dump(&mut self, dump: ThreadDump) {
        let threads = dump.threads.into_iter().map(|thread| ThreadRecord {
            stack: self.intern_frames(&thread.frames),
            id: thread.id,
            name: thread.name,
            state: thread.state,
            wait_reason: thread.wait_reason,
            waited_ms: thread.waited_ms,
            blocked_by: thread.blocked_by,
            cpu_ns: thread.cpu_ns,
            request_hash: thread.request_hash,
        });
        let snapshot = ThreadSnapshot { time_ms: dump.time_ms, threads: threads.collect() };
        self.thread_dumps.push(snapshot);
    }

    pub(super) fn set_fatal_error(&mut self, error: FatalError) {
        let FatalError { type_name, message, frames } = error;
        let stack = self.intern_frames(&frames);
        self.fatal_error = Some(FatalErrorRecord { type_name, message, stack });
    }

    /// Interns a stack whose leaf is first.
    fn intern_frames(&mut self, frames: &[StackFrame]) -> StackId {
        frames.iter().rfold(Profile::ROOT, |caller, frame| {
            let name = self.profile.intern_frame(&frame.function, &frame.module);
            self.profile.intern_stack(caller, name)
        })
    }

    /// Adds an interval in which the process was recorded. Calls must be ordered by `from_ms`.
    pub(super) fn record_interval(&mut self, from_ms: i64, to_ms: i64) {
        let covered_to = self.stats.span_ms.map_or(i64::MIN, |(_, end)| end);
        let from_ms = from_ms.max(self.time_range.from_ms);
        let to_ms = to_ms.min(self.time_range.to_ms);
        if from_ms <= to_ms {
            let new_ms = to_ms.saturating_sub(from_ms.max(covered_to)).max(0);
            self.stats.seconds += new_ms as f64 / 1000.0;
            self.stats.extend_span((from_ms, to_ms));
            if new_ms > 0 {
                self.intervals.push((from_ms.max(covered_to), to_ms));
            }
        }
    }
}

impl RuntimeStats {
    pub fn merge(&mut self, other: RuntimeStats) {
        add_saturating(&mut self.events, other.events);
        add_saturating(&mut self.samples, other.samples);
        add_saturating(&mut self.dropped_events, other.dropped_events);
        self.inferred_sample_count += other.inferred_sample_count;
        self.unclassified_sample_count += other.unclassified_sample_count;
        self.safepoint_functions.extend(other.safepoint_functions);
        other.span_ms.into_iter().for_each(|span| self.extend_span(span));
        self.seconds += other.seconds;
        self.caveats.merge(&other.caveats);
        self.coverage.merge(&other.coverage);
        for (name, message) in other.exception_messages {
            let retained = self.exception_messages.entry(name).or_insert_with(|| message.clone());
            *retained = message.min(std::mem::take(retained));
        }
        self.gc_pauses.merge(&other.gc_pauses);
        self.forced_gc_pauses.merge(&other.forced_gc_pauses);
        for (sum, count) in self.collections.iter_mut().zip(other.collections) {
            *sum += count;
        }
        self.allocation_square_sum += other.allocation_square_sum;
        self.lock_waits += other.lock_waits;
        self.starvation_count += other.starvation_count;
        self.peak_pool_threads = self.peak_pool_threads.max(other.peak_pool_threads);
        for (route, requests) in other.requests {
            self.requests.entry(route).or_default().merge(&requests);
        }
        for (target, calls) in other.outbound_calls {
            self.outbound_calls.entry(target).or_default().merge(&calls);
        }
        self.managed_heap.extend(other.managed_heap);
        self.retention.extend(other.retention);
        self.heap_graph.merge(other.heap_graph);
        self.request_details.merge(other.request_details);
        for (name, count) in other.event_counts {
            *self.event_counts.entry(name).or_default() += count;
        }
        self.custom_metric = self.custom_metric.take().or(other.custom_metric);
        self.exit = self.exit.take().or(other.exit);
        self.host_usage.extend(other.host_usage);
        self.unavailable.extend(other.unavailable);
        for (name, lifetimes) in other.lifetimes {
            self.lifetimes.entry(name).or_default().merge(&lifetimes);
        }
        for (name, usages) in other.heap {
            for (sum, heap) in self.heap.entry(name).or_default().iter_mut().zip(usages) {
                sum.merge(heap);
            }
        }
        self.heap_snapshots = self.heap_snapshots.max(other.heap_snapshots);
        for (pid, rows) in other.counters {
            self.counters.entry(pid).or_default().extend(rows);
        }
    }

    pub(super) fn extend_span(&mut self, (from_ms, to_ms): (i64, i64)) {
        let (start, end) = self.span_ms.unwrap_or((from_ms, to_ms));
        self.span_ms = Some((start.min(from_ms), end.max(to_ms)));
    }
}

impl LifetimeStats {
    pub fn merge(&mut self, other: &LifetimeStats) {
        self.died_young += other.died_young;
        self.died_later += other.died_later;
        self.alive += other.alive;
        self.total_lifetime_ms += other.total_lifetime_ms;
    }
}

impl HeapUsage {
    pub fn merge(&mut self, other: HeapUsage) {
        add_saturating(&mut self.objects, other.objects);
        add_saturating(&mut self.bytes, other.bytes);
    }
}

impl WeightsBySecond {
    #[inline]
    pub(super) fn get_weights_mut(&mut self, ms: i64) -> &mut Weights {
        let second = ms.div_euclid(1000);
        if second != self.current.0 {
            self.switch_to_second(second);
        }
        &mut self.current.1
    }

    fn switch_to_second(&mut self, second: i64) {
        let (previous_second, weights) =
            std::mem::replace(&mut self.current, (second, Weights::default()));
        if weights != Weights::default() {
            *self.seconds.entry(previous_second).or_default() += weights;
        }
    }

    pub(super) fn get_memory_size(&self) -> usize {
        self.seconds.len() * 128
    }

    pub fn into_seconds(mut self) -> impl Iterator<Item = (i64, Weights)> {
        self.switch_to_second(0);
        self.seconds.into_iter()
    }
}
