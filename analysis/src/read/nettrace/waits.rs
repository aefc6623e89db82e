//! Measures waits for locks, wait handles and tasks.
//!
//! What a thread or task waited for is known only from method names, which are at the end of a
//! trace. Waits are therefore summed by raw stack, and classified last.

use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    events::{Event, Provider},
    methods::StackResolver,
    windows::Group,
};
use crate::{
    model::{Metric, NameId, Profile, Rounding, StackId, Weights, add_saturating},
    read::{DotnetCaveat, ReadError, Recording, RuntimeStats},
};

pub(super) const CONTENTION_START: u32 = 81;
pub(super) const CONTENTION_STOP: u32 = 91;
pub(super) const WAIT_HANDLE_START: u32 = 301;
pub(super) const WAIT_HANDLE_STOP: u32 = 302;
const TASK_WAIT_BEGIN: u32 = 10;
const TASK_COMPLETION: u32 = 17;
const SYNCHRONOUS_WAIT: u32 = 1;
const COMPLETION_NOTIFICATION: u32 = 0;
const SEMAPHORE: &str = "System.Threading.SemaphoreSlim";
const SEMAPHORE_RELEASE: &str = "System.Threading.SemaphoreSlim.Release";

pub(super) struct WaitEvent {
    step: WaitStep,
    /// A thread id or a task id.
    id: u64,
    stack: u32,
    weight: f64,
    unix_second: i64,
}

#[derive(Clone, Copy)]
enum WaitStep {
    LockStart { lock: u64, owner: u64 },
    LockStop,
    HandleStart,
    HandleStop,
    TaskStart { is_synchronous: bool },
    TaskCompletion,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum WaitKind {
    Lock,
    Handle,
    SynchronousTask,
    AsynchronousTask,
    /// The completion of a task for which no wait began in the window.
    EarlierTask,
}

/// A stack is 0 if it is unknown.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct WaitKey {
    kind: WaitKind,
    stack: u32,
    /// The stack at which the lock's owner acquired it, or at which the task was completed.
    other_stack: u32,
    unix_second: i64,
}

struct OpenWait {
    key: WaitKey,
    start_ms: f64,
    weight: f64,
    lock: u64,
}

#[derive(Default)]
pub(super) struct WaitTracker {
    thread_waits: FxHashMap<u64, OpenWait>,
    task_waits: FxHashMap<u64, OpenWait>,
    /// The lock and the stack of each thread's latest contended acquisition.
    acquisitions: FxHashMap<u64, (u64, u32)>,
    task_window_start_ms: Option<f64>,
    /// The estimated nanoseconds and number of waits.
    totals: FxHashMap<WaitKey, (f64, f64)>,
}

impl WaitEvent {
    pub fn parse(event: &Event, pointer_size: usize, weight: f64, unix_ms: i64) -> Option<Self> {
        let (mut payload, mut id) = (event.payload, event.thread);
        let step = match (event.kind.provider, event.kind.id) {
            (Provider::Runtime, CONTENTION_START) => {
                // .NET 8 added the lock, its object and its owner after the flags and the runtime.
                let lock = payload.take(3).and_then(|_| payload.read_pointer(pointer_size));
                let owner = payload.take(pointer_size).and_then(|_| payload.read_u64());
                WaitStep::LockStart { lock: lock.unwrap_or(0), owner: owner.unwrap_or(0) }
            }
            (Provider::Runtime, CONTENTION_STOP) => WaitStep::LockStop,
            (Provider::Runtime, WAIT_HANDLE_START) => WaitStep::HandleStart,
            (Provider::Runtime, WAIT_HANDLE_STOP) => WaitStep::HandleStop,
            (Provider::Tasks, TASK_WAIT_BEGIN) => {
                let _originating_scheduler_and_task = payload.take(8)?;
                id = payload.read_u32()?.into();
                WaitStep::TaskStart { is_synchronous: payload.read_u32()? == SYNCHRONOUS_WAIT }
            }
            (Provider::Tasks, TASK_COMPLETION) => {
                id = payload.read_u32()?.into();
                (payload.read_u32()? == COMPLETION_NOTIFICATION)
                    .then_some(WaitStep::TaskCompletion)?
            }
            _ => return None,
        };
        Some(Self { step, id, stack: event.stack, weight, unix_second: unix_ms.div_euclid(1000) })
    }
}

impl WaitTracker {
    pub fn record_event(&mut self, ms: f64, event: WaitEvent, stats: &mut RuntimeStats) {
        let WaitEvent { step, id, stack, weight, unix_second } = event;
        let open_wait = |kind, other_stack, lock| {
            let key = WaitKey { kind, stack, other_stack, unix_second };
            OpenWait { key, start_ms: ms, weight, lock }
        };
        let open_kind = self.thread_waits.get(&id).map(|wait| wait.key.kind);
        let is_in_lock_wait = open_kind == Some(WaitKind::Lock);
        match step {
            WaitStep::LockStart { lock, owner } => {
                let acquisition = self.acquisitions.get(&owner).filter(|entry| entry.0 == lock);
                let holder_stack = acquisition.filter(|_| owner != 0).map_or(0, |entry| entry.1);
                self.thread_waits.insert(id, open_wait(WaitKind::Lock, holder_stack, lock));
                stats.caveats.add(DotnetCaveat::IncompleteLockWaits, is_in_lock_wait.into());
            }
            WaitStep::LockStop if !is_in_lock_wait => {
                stats.caveats.add(DotnetCaveat::IncompleteLockWaits, 1);
            }
            // A lock can wait on a wait handle.
            WaitStep::HandleStart | WaitStep::HandleStop if is_in_lock_wait => {}
            WaitStep::HandleStart => {
                self.thread_waits.insert(id, open_wait(WaitKind::Handle, 0, 0));
            }
            WaitStep::LockStop | WaitStep::HandleStop => {
                let Some(wait) = self.thread_waits.remove(&id) else { return };
                if is_in_lock_wait {
                    self.acquisitions.insert(id, (wait.lock, wait.key.stack));
                }
                self.add_wait(wait, ms);
            }
            // Without this group, a trace has no completions.
            WaitStep::TaskStart { .. } if self.task_window_start_ms.is_none() => {}
            WaitStep::TaskStart { is_synchronous: true } => {
                self.task_waits.insert(id, open_wait(WaitKind::SynchronousTask, 0, 0));
            }
            WaitStep::TaskStart { is_synchronous: false } => {
                self.task_waits.entry(id).or_insert(open_wait(WaitKind::AsynchronousTask, 0, 0));
            }
            WaitStep::TaskCompletion => {
                let Some(start_ms) = self.task_window_start_ms else { return };
                let earlier_wait =
                    || OpenWait { start_ms, ..open_wait(WaitKind::EarlierTask, 0, 0) };
                let mut wait = self.task_waits.remove(&id).unwrap_or_else(earlier_wait);
                wait.key.other_stack = stack;
                self.add_wait(wait, ms);
            }
        }
    }

    pub fn start_task_window(&mut self, ms: f64) {
        self.task_window_start_ms = Some(ms);
    }

    /// Counts the open waits of `group` up to `end_ms`.
    pub fn close_open_waits(&mut self, group: Group, end_ms: f64) {
        let waits = match group {
            Group::Tasks => &mut self.task_waits,
            _ => &mut self.thread_waits,
        };
        std::mem::take(waits).into_values().for_each(|wait| self.add_wait(wait, end_ms));
    }

    /// Forgets the open waits. Called when their end events may be missing.
    pub fn discard_open_waits(&mut self, stats: &mut RuntimeStats) {
        let waits = self.thread_waits.drain().filter(|(_, wait)| wait.key.kind == WaitKind::Lock);
        stats.caveats.add(DotnetCaveat::IncompleteLockWaits, waits.count() as u64);
        self.task_waits.clear();
    }

    pub fn list_lock_stacks(&self) -> impl Iterator<Item = u32> {
        self.totals.keys().filter(|key| key.kind == WaitKind::Lock).map(|key| key.stack)
    }

    pub fn finish(
        self,
        resolver: &mut StackResolver,
        recording: &mut Recording,
    ) -> Result<(), ReadError> {
        let mut totals: Vec<_> = self.totals.into_iter().collect();
        totals.sort_unstable_by_key(|(key, _)| *key);
        let mut stacks = FxHashMap::default();
        for raw_stack in totals.iter().flat_map(|(key, _)| [key.stack, key.other_stack]) {
            if let Entry::Vacant(entry) = stacks.entry(raw_stack) {
                let stack = resolver.resolve(raw_stack, &mut recording.profile)?;
                entry.insert(WaitStack::new(stack, resolver, &recording.profile));
            }
        }
        let classifier = WaitClassifier::new(totals.iter().map(|(key, _)| key), &stacks);
        let mut rounding = Rounding::default();
        for (key, (nanoseconds, count)) in totals {
            let Some(metric) = classifier.classify_wait(key) else { continue };
            let (nanoseconds, other) = (nanoseconds as u64, &stacks[&key.other_stack]);
            let weights = Weights::from_metric(metric, nanoseconds);
            let (stack, time_ms) = (stacks[&key.stack].stack, key.unix_second.saturating_mul(1000));
            recording.profile.add_weights(stack, weights);
            recording.record_time(time_ms, stack, weights);
            if metric == Metric::Contention {
                add_saturating(&mut recording.stats.lock_waits, rounding.round(count));
                if other.is_release || (key.kind == WaitKind::Lock && key.other_stack != 0) {
                    let weights = Weights::from_metric(Metric::LockHolders, nanoseconds);
                    recording.profile.add_weights(other.stack, weights);
                    recording.record_time(time_ms, other.stack, weights);
                }
            }
        }
        Ok(())
    }

    pub fn get_memory_size(&self) -> usize {
        let open_count = self.thread_waits.len() + self.task_waits.len();
        (open_count + self.acquisitions.len() + self.totals.len()) * 96
    }

    fn add_wait(&mut self, wait: OpenWait, end_ms: f64) {
        let (nanoseconds, count) = self.totals.entry(wait.key).or_default();
        *nanoseconds += (end_ms - wait.start_ms).max(0.0) * 1e6 * wait.weight;
        *count += wait.weight;
    }
}

/// The facts about a stack that classify a wait.
struct WaitStack {
    /// Excludes the frames that write the event, and the internal frames of a semaphore.
    stack: StackId,
    is_diagnostics: bool,
    is_semaphore_wait: bool,
    is_reader_writer_lock: bool,
    is_release: bool,
    /// The innermost few methods outside the `System` and `Microsoft` namespaces.
    callers: Vec<NameId>,
}

impl WaitStack {
    fn new(mut stack: StackId, resolver: &StackResolver, profile: &Profile) -> Self {
        const CALLER_COUNT: usize = 3;
        const EVENT_FRAME_PREFIXES: [&str; 3] = [
            "System.Diagnostics.Tracing.",
            "System.Threading.Tasks.TplEventSource.",
            "System.Runtime.CompilerServices.",
        ];
        let is_diagnostics = resolver.is_own_activity(stack, profile);
        while stack != Profile::ROOT {
            let frame = &profile.stacks()[stack];
            let name = profile.get_name(frame.name);
            if !EVENT_FRAME_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
                break;
            }
            stack = frame.caller;
        }
        let is_framework = |&name: &NameId| profile.get_name(name).starts_with("System.");
        let has_top_frame = |prefix: &str| {
            let mut top_frames = profile.iter_frames(stack).take_while(is_framework);
            top_frames.any(|name| profile.get_name(name).starts_with(prefix))
        };
        let is_release = has_top_frame(SEMAPHORE_RELEASE);
        let is_semaphore_operation = has_top_frame(SEMAPHORE)
            && !has_top_frame("System.Collections.Concurrent.BlockingCollection");
        let callers = profile.iter_frames(stack).filter(|name| {
            !is_framework(name) && !profile.get_name(*name).starts_with("Microsoft.")
        });
        let is_entry = |&stack: &StackId| {
            let caller = profile.stacks()[stack].caller;
            caller == Profile::ROOT || !is_framework(&profile.stacks()[caller].name)
        };
        let mut frames =
            std::iter::successors(Some(stack), |&id| Some(profile.stacks()[id].caller));
        Self {
            stack: if is_semaphore_operation {
                frames.find(is_entry).unwrap_or(stack)
            } else {
                stack
            },
            is_diagnostics,
            is_semaphore_wait: is_semaphore_operation && !is_release,
            is_reader_writer_lock: has_top_frame("System.Threading.ReaderWriterLock"),
            is_release,
            callers: callers.take(CALLER_COUNT).collect(),
        }
    }
}

struct WaitClassifier<'a> {
    stacks: &'a FxHashMap<u32, WaitStack>,
    /// The methods that release a semaphore. One that also waits for it uses it as a lock, and any
    /// other waits for a signal.
    releasing_methods: FxHashSet<NameId>,
    /// The raw stacks whose awaits are known to be for a semaphore.
    semaphore_stacks: FxHashSet<u32>,
    has_handle_waits: bool,
}

impl<'a> WaitClassifier<'a> {
    fn new<'k>(
        keys: impl Iterator<Item = &'k WaitKey>,
        stacks: &'a FxHashMap<u32, WaitStack>,
    ) -> Self {
        let releases = stacks.values().filter(|stack| stack.is_release);
        let mut classifier = Self {
            stacks,
            releasing_methods: releases.flat_map(|stack| stack.callers.iter().copied()).collect(),
            semaphore_stacks: FxHashSet::default(),
            has_handle_waits: false,
        };
        for key in keys {
            classifier.has_handle_waits |= key.kind == WaitKind::Handle;
            if matches!(key.kind, WaitKind::AsynchronousTask | WaitKind::SynchronousTask)
                && (stacks[&key.other_stack].is_release || stacks[&key.stack].is_semaphore_wait)
            {
                classifier.semaphore_stacks.insert(key.stack);
            }
        }
        classifier
    }

    /// Returns `None` for a wait that no metric includes.
    fn classify_wait(&self, key: WaitKey) -> Option<Metric> {
        let stack = &self.stacks[&key.stack];
        let is_lock = stack.callers.iter().any(|name| self.releasing_methods.contains(name));
        let is_semaphore = self.semaphore_stacks.contains(&key.stack);
        match key.kind {
            _ if stack.is_diagnostics => None,
            WaitKind::Lock => Some(Metric::Contention),
            WaitKind::Handle if stack.is_semaphore_wait || stack.is_reader_writer_lock => {
                Some(Metric::Contention)
            }
            WaitKind::Handle => Some(Metric::OffCpu),
            // The thread's wait on a wait handle is the same time.
            WaitKind::SynchronousTask if self.has_handle_waits => None,
            WaitKind::SynchronousTask if !is_semaphore => Some(Metric::OffCpu),
            WaitKind::SynchronousTask | WaitKind::AsynchronousTask => {
                (is_semaphore && is_lock).then_some(Metric::Contention)
            }
            // If every wait is longer than a window, only the releases are in the trace.
            WaitKind::EarlierTask => {
                (stack.is_release && self.semaphore_stacks.is_empty()).then_some(Metric::Contention)
            }
        }
    }
}
