//! Counts samples, and classifies each as running, in native code or blocked.
//!
//! The runtime samples all threads, and flags those in managed code. On Windows, and on all systems
//! in .NET 9 and 10, it flags almost none (dotnet/runtime#45179, #123996). In that case the top
//! frame determines the state, so classification is deferred until the method names are known.

use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Header, events::Event, methods::StackResolver};
use crate::{
    model::{Profile, StackId, UNKNOWN_FRAME},
    read::{
        Caveat, ReadError, Recording,
        bytes::ByteCursor,
        samples::{Sample, SampleState},
    },
};

const NOMINAL_PERIOD_MS: f64 = 1.0;
/// A longer time between two samples of a thread is a gap between sessions.
const MAX_PERIOD_MS: f64 = 200.0;
const MANAGED_SAMPLE_TYPE: u32 = 2;

/// Top frames in native code that can run or block.
const NATIVE_FRAME_PREFIXES: &[&str] =
    &["Interop+", "Interop.", "System.IO.RandomAccess.", "System.Net.Sockets.SocketPal."];
const NATIVE_FRAME_SUBSTRINGS: &[&str] = &["IL_STUB_PInvoke", "NativeMethods"];
/// Top frames that block.
const WAITING_FRAME_PREFIXES: &[&str] = &[
    "Interop+Sys.LowLevelMonitor_",
    "Interop+Sys.Poll",
    "Interop+Sys.Wait",
    "System.ConsolePal.",
    "System.Diagnostics.Tracing.EventPipeInternal.",
    "System.IO.FileSystemWatcher+RunningInstance.",
    "System.IO.StdInReader.",
    "System.Net.NameResolutionPal.",
    "System.Net.Sockets.SocketAsyncEngine.EventLoop",
    "System.Threading.LowLevel",
    "System.Threading.Monitor.",
    "System.Threading.PortableThreadPool+GateThread.",
    "System.Threading.PortableThreadPool+IOCompletionPoller.Poll",
    "System.Threading.PortableThreadPool+WaitThread.",
    "System.Threading.Thread.Join",
    "System.Threading.Thread.Yield",
    "System.Threading.TimerQueue.TimerThread",
    "System.Threading.WaitHandle.",
];

#[derive(Default)]
pub(super) struct Samples {
    buckets: Vec<SampleBucket>,
    threads: FxHashMap<u64, ThreadCursor>,
    /// The sum and the number of the times between consecutive samples of a thread. The sampler
    /// sleeps for 1 ms after each round, so the real period is longer.
    periods: (f64, u64),
    /// The runtime's major version, which comes with the rundown.
    version: Option<u16>,
}

/// The samples of one raw stack in one thread and one second.
struct SampleBucket {
    thread: u64,
    second: i64,
    stack: u32,
    /// The number of samples that each one represents.
    weight: f32,
    total_count: u64,
    managed_count: u64,
}

#[derive(Default)]
struct ThreadCursor {
    latest_ticks: Option<i64>,
    /// The second and the weight of the buckets in `bucket_indexes`.
    period: (i64, f32),
    /// Keyed by raw stack.
    bucket_indexes: FxHashMap<u32, usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum TopFrameKind {
    Running,
    Native,
    Waiting,
    Unnamed,
}

impl Samples {
    #[inline]
    pub fn add(&mut self, event: &Event, ms: i64, weight: f64, header: &Header) {
        let (thread, stack, second, weight) =
            (event.thread, event.stack, ms.div_euclid(1000), weight as f32);
        let cursor = self.threads.entry(thread).or_default();
        let period_ms = (cursor.latest_ticks.replace(event.ticks))
            .map(|ticks| header.compute_elapsed_ms(ticks, event.ticks));
        if let Some(period_ms) = period_ms.filter(|ms| (0.0..=MAX_PERIOD_MS).contains(ms)) {
            self.periods = (self.periods.0 + period_ms, self.periods.1 + 1);
        }
        if std::mem::replace(&mut cursor.period, (second, weight)) != (second, weight) {
            cursor.bucket_indexes.clear();
        }
        let index = *cursor.bucket_indexes.entry(stack).or_insert_with(|| {
            let (total_count, managed_count) = (0, 0);
            let bucket = SampleBucket { thread, second, stack, weight, total_count, managed_count };
            self.buckets.push(bucket);
            self.buckets.len() - 1
        });
        let is_managed = { event.payload }.read_u32() == Some(MANAGED_SAMPLE_TYPE);
        self.buckets[index].total_count += 1;
        self.buckets[index].managed_count += u64::from(is_managed);
    }

    pub fn parse_runtime_version(&mut self, mut runtime_information: ByteCursor) -> Option<()> {
        let _instance_edition_and_library_version = runtime_information.take(12)?;
        self.version = runtime_information.read_u16();
        Some(())
    }

    /// `lock_stacks` are the raw stacks of lock waits. Before .NET 10 a wait has no frame of its
    /// own, so only its address distinguishes it from the running method.
    pub fn finish(
        self,
        header: &Header,
        lock_stacks: impl Iterator<Item = u32>,
        resolver: &mut StackResolver,
        recording: &mut Recording,
    ) -> Result<(), ReadError> {
        let lock_addresses: FxHashSet<_> =
            lock_stacks.filter_map(|stack| resolver.get_leaf_address(stack)).collect();
        // `None` for a stack that runs only because of the trace.
        let mut stacks = FxHashMap::default();
        for raw_stack in self.buckets.iter().map(|bucket| bucket.stack) {
            if let Entry::Vacant(entry) = stacks.entry(raw_stack) {
                let leaf_address = resolver.get_leaf_address(raw_stack);
                let is_lock_wait = leaf_address.is_some_and(|leaf| lock_addresses.contains(&leaf));
                let sampled = resolver.resolve(raw_stack, &mut recording.profile)?;
                let sampled = resolver.remove_stub_frame(sampled, &recording.profile);
                let is_included = !resolver.is_own_activity(sampled, &recording.profile);
                entry.insert(is_included.then(|| classify_stack(sampled, is_lock_wait, recording)));
            }
        }
        for bucket in self.buckets.iter().filter(|bucket| stacks[&bucket.stack].is_none()) {
            recording.stats.caveats.add(Caveat::ProfilerSamples, bucket.total_count);
        }
        let iter_buckets =
            || self.buckets.iter().filter_map(|bucket| Some((bucket, stacks[&bucket.stack]?)));
        let (mut total_count, mut unnamed_count, mut maybe_running, mut managed_count) =
            (0, 0, 0, 0);
        for (bucket, (_, top_frame)) in iter_buckets() {
            total_count += bucket.total_count;
            unnamed_count += u64::from(top_frame == TopFrameKind::Unnamed) * bucket.total_count;
            if matches!(top_frame, TopFrameKind::Running | TopFrameKind::Unnamed) {
                maybe_running += bucket.total_count;
                managed_count += bucket.managed_count;
            }
        }
        // The tick counter uses nanoseconds on every system except Windows.
        let is_windows = header.ticks_per_second != 1_000_000_000;
        let is_flag_reliable = match self.version {
            Some(..=8) if !is_windows => true,
            Some(_) => managed_count > maybe_running / 20,
            None => managed_count > maybe_running / 100,
        };
        let stats = &mut recording.stats;
        if !is_flag_reliable && self.version.is_none() && unnamed_count > total_count / 2 {
            stats.unclassified_sample_count = total_count;
        } else if !is_flag_reliable {
            stats.inferred_sample_count = total_count;
        }

        let period_ms = (self.periods.0 / self.periods.1.max(1) as f64).max(NOMINAL_PERIOD_MS);
        let period_ns = (period_ms * 1e6).round();
        for (bucket, (stack, top_frame)) in iter_buckets() {
            let running_count = match top_frame {
                _ if is_flag_reliable => bucket.managed_count,
                TopFrameKind::Running => bucket.total_count,
                _ => 0,
            };
            let other_state = match top_frame {
                TopFrameKind::Waiting => SampleState::Blocked,
                _ => SampleState::Native,
            };
            let other_count = bucket.total_count - running_count;
            for (state, count) in
                [(SampleState::Running, running_count), (other_state, other_count)]
            {
                let nanoseconds = (count as f64 * period_ns * f64::from(bucket.weight)) as u64;
                let (thread, time_ms) = (bucket.thread, Some(bucket.second.saturating_mul(1000)));
                recording.add_sample(Sample {
                    thread,
                    time_ms,
                    stack,
                    state,
                    count,
                    nanoseconds,
                })?;
            }
        }
        Ok(())
    }

    pub fn get_memory_size(&self) -> usize {
        size_of_val(&self.buckets[..]) * 2 + self.threads.len() * 128
    }
}

fn classify_stack(
    sampled: StackId,
    is_lock_wait: bool,
    recording: &mut Recording,
) -> (StackId, TopFrameKind) {
    let profile = &recording.profile;
    let stack = strip_gc_poll_frames(sampled, profile);
    let name = profile.get_name(profile.stacks()[stack].name);
    let is_in_gc_poll = stack != sampled;
    if is_in_gc_poll && name.starts_with("System.") {
        recording.stats.safepoint_functions.insert(name.to_owned());
    }
    let top_frame = match (is_in_gc_poll, is_lock_wait) {
        (true, _) => TopFrameKind::Running,
        (false, true) => TopFrameKind::Waiting,
        (false, false) => TopFrameKind::from_function_name(name),
    };
    (stack, top_frame)
}

/// .NET 10 suspends a running thread in a GC poll for sampling. The time belongs to the caller.
fn strip_gc_poll_frames(mut stack: StackId, profile: &Profile) -> StackId {
    loop {
        let top_frame = &profile.stacks()[stack];
        let method = profile.get_name(top_frame.name).strip_prefix("System.Threading.Thread.");
        if !method.is_some_and(|method| method.contains("PollGC")) {
            return stack;
        }
        stack = top_frame.caller;
    }
}

impl TopFrameKind {
    fn from_function_name(function: &str) -> TopFrameKind {
        let (class, method) = function.rsplit_once('.').unwrap_or_default();
        let in_framework = class.starts_with("System.") || class.starts_with("Microsoft.");
        if function == UNKNOWN_FRAME || function.is_empty() {
            TopFrameKind::Unnamed
        } else if (in_framework && (method.starts_with("Wait") || method.contains("Sleep")))
            || WAITING_FRAME_PREFIXES.iter().any(|prefix| function.starts_with(prefix))
        {
            TopFrameKind::Waiting
        } else if NATIVE_FRAME_PREFIXES.iter().any(|prefix| function.starts_with(prefix))
            || NATIVE_FRAME_SUBSTRINGS.iter().any(|substring| function.contains(substring))
        {
            TopFrameKind::Native
        } else {
            TopFrameKind::Running
        }
    }
}
