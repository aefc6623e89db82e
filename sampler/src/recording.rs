//! The samples of one time range, aggregated by thread, time bucket and stack.
//!
//! Invariant: memory depends on the distinct stacks, and not on the duration. Time
//! buckets are widened when there are too many entries, and stacks are truncated when there are
//! too many nodes.

use std::{
    collections::BTreeMap,
    fs::File,
    ops::Range,
    os::unix::fs::FileExt,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::{
    access::Access,
    config::Config,
    event::{EventKind, read_clock_ns},
    frame::Frame,
    inspector::OpenFile,
    module::ModuleSource,
    unwind::is_prologue,
};

const INITIAL_BUCKET_MS: u64 = 1000;
const MAX_ENTRY_COUNT: usize = 200_000;
const MAX_THREAD_COUNT: usize = 20_000;
/// Beyond this, a new stack keeps only its leaf frame.
const MAX_FULL_STACK_NODE_COUNT: usize = 1_000_000;
/// Beyond this, a new stack keeps no frame.
const MAX_STACK_NODE_COUNT: usize = 1_100_000;

type Interner<T> = IndexSet<T, FxBuildHasher>;

/// Compiled code of a managed runtime.
#[derive(Clone, Debug)]
pub struct JitMethod {
    pub address: u64,
    pub size: u64,
    pub name: String,
    pub module: String,
}

/// Something that a recording lacks.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gap {
    /// `None` if it can concern any process.
    pub pid: Option<u32>,
    pub measurement: &'static str,
    pub reason: String,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct ThreadLabel {
    pub pid: u32,
    /// The id in the process's own PID namespace.
    pub tid: u32,
    pub process_name: String,
    pub thread_name: String,
}

/// A frame, below the stack of its caller.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct StackNode {
    caller_index: Option<u32>,
    frame_index: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SampleKey {
    pub thread_index: u32,
    pub stack_index: u32,
    /// The Unix time at which the bucket starts.
    pub time_ms: u64,
    pub kind: EventKind,
}

pub struct Recording {
    pub(crate) config: Config,
    pub(crate) access: Access,
    pub(crate) open_file: OpenFile,
    /// On the clock of the kernel's records.
    pub(crate) time_range_ns: Range<u64>,
    /// Converts that clock to Unix time.
    pub(crate) unix_offset_ns: u64,
    pub(crate) frames: Interner<Frame>,
    stacks: Interner<StackNode>,
    pub(crate) threads: Interner<Arc<ThreadLabel>>,
    pids: FxHashSet<u32>,
    /// Periods for `Cpu`, nanoseconds for `OffCpu`, and faults for `PageFault`.
    pub(crate) samples: FxHashMap<SampleKey, u64>,
    bucket_ms: u64,
    entry_limit: usize,
    /// Has an entry for the pid and address of each `Frame::Jit`.
    pub(crate) jit_methods: BTreeMap<(u32, u64), Option<Arc<JitMethod>>>,
    /// The pid and start address of each method that never uses the stack.
    frameless_methods: FxHashSet<(u32, u64)>,
    pub(crate) lost_sample_count: u64,
    process_gaps: BTreeMap<u32, String>,
    pub(crate) comments: Vec<String>,
}

impl Recording {
    /// Names the code of process `pid`. A later method replaces an earlier one at the same address.
    /// Only methods that contain a sampled address are kept. While the process is alive, this also
    /// recovers the callers of leaf methods that have no stack frame.
    pub fn add_jit_methods(&mut self, pid: u32, methods: impl IntoIterator<Item = JitMethod>) {
        let memory = File::open(format!("/proc/{pid}/mem")).ok();
        for method in methods {
            let (address, mut code) = (method.address, [0; 4]);
            if self.name_jit_frames(pid, method)
                && memory
                    .as_ref()
                    .is_some_and(|memory| memory.read_exact_at(&mut code, address).is_ok())
                && !is_prologue(code)
            {
                self.frameless_methods.insert((pid, address));
            }
        }
    }

    /// Returns the pid, the tid in the process's own PID namespace, and the name of each thread.
    pub fn list_threads(&self) -> Vec<(u32, u32, String)> {
        let threads = self.threads.iter();
        threads.map(|thread| (thread.pid, thread.tid, thread.thread_name.clone())).collect()
    }

    /// Removes the samples of a thread that `list_threads` returned.
    pub fn exclude_thread(&mut self, pid: u32, tid: u32) {
        self.samples.retain(|key, _| {
            let thread = &self.threads[key.thread_index as usize];
            (thread.pid, thread.tid) != (pid, tid)
        });
    }

    /// Removes the samples of process `pid` whose stack has a method whose name matches. Call it
    /// after `add_jit_methods`.
    pub fn exclude_methods(&mut self, pid: u32, is_match: impl Fn(&str) -> bool) {
        let mut is_excluded = Vec::with_capacity(self.stacks.len());
        // A stack's index is greater than its caller's.
        for node in &self.stacks {
            let method = match self.frames[node.frame_index as usize] {
                Frame::Jit { pid: frame_pid, address, .. } if frame_pid == pid => {
                    self.jit_methods[&(pid, address)].as_ref()
                }
                _ => None,
            };
            let has_excluded_caller = node.caller_index.is_some_and(|i| is_excluded[i as usize]);
            is_excluded.push(has_excluded_caller || method.is_some_and(|m| is_match(&m.name)));
        }
        self.samples.retain(|key, _| !is_excluded[key.stack_index as usize]);
    }

    pub fn add_comment(&mut self, text: String) {
        self.comments.push(text);
    }

    /// Returns whether time in the kernel was sampled.
    pub fn has_kernel_frames(&self) -> bool {
        self.access.kernel_frames
    }

    pub fn get_lost_sample_count(&self) -> u64 {
        self.lost_sample_count
    }

    /// Lists what is missing, except for lost samples and time in the kernel.
    pub fn list_gaps(&self) -> Vec<Gap> {
        let process_gaps = self.process_gaps.iter().map(|(&pid, reason)| Gap {
            pid: Some(pid),
            measurement: "CPU samples",
            reason: reason.clone(),
        });
        let module_gaps = self.frames.iter().filter_map(|frame| {
            let Frame::Jit { module, pid, .. } = frame else { return None };
            let ModuleSource::File { path, .. } = &module.source else { return None };
            let reason = format!("cannot read {path}: {}", module.get_load_error()?);
            Some(Gap { pid: Some(*pid), measurement: "function names", reason })
        });
        let off_cpu_gap = (self.config.off_cpu && !self.access.kernel_frames).then(|| Gap {
            pid: None,
            measurement: "off-CPU time",
            reason:
                "off-CPU stacks require CAP_PERFMON, or kernel.perf_event_paranoid of at most 1"
                    .into(),
        });
        let stack_gap = (self.stacks.len() >= MAX_FULL_STACK_NODE_COUNT).then(|| Gap {
            pid: None,
            measurement: "call stacks",
            reason: format!(
                "new stacks were truncated after {MAX_FULL_STACK_NODE_COUNT} call tree nodes; \
                 capture for a shorter time, or fewer processes"
            ),
        });
        let mut gaps: Vec<_> =
            process_gaps.chain(module_gaps).chain(off_cpu_gap).chain(stack_gap).collect();
        gaps.sort();
        gaps.dedup();
        gaps
    }

    pub(crate) fn new(config: Config, access: Access, open_file: OpenFile) -> Self {
        let unix_time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let time_ns = read_clock_ns();
        Self {
            config,
            access,
            open_file,
            time_range_ns: time_ns..time_ns,
            unix_offset_ns: (unix_time.as_nanos() as u64).saturating_sub(time_ns),
            frames: Interner::default(),
            stacks: Interner::default(),
            threads: Interner::default(),
            pids: FxHashSet::default(),
            samples: FxHashMap::default(),
            bucket_ms: INITIAL_BUCKET_MS,
            entry_limit: MAX_ENTRY_COUNT,
            jit_methods: BTreeMap::new(),
            frameless_methods: FxHashSet::default(),
            lost_sample_count: 0,
            process_gaps: BTreeMap::new(),
            comments: Vec::new(),
        }
    }

    /// Returns the contents, and leaves a recording that starts at `time_ns`.
    pub(crate) fn split_off(&mut self, time_ns: u64) -> Self {
        let mut next = Self::new(self.config, self.access, self.open_file);
        next.time_range_ns = time_ns..time_ns;
        self.time_range_ns.end = time_ns;
        std::mem::replace(self, next)
    }

    /// `frames` starts at the leaf.
    pub(crate) fn add_sample(
        &mut self,
        kind: EventKind,
        thread: &Arc<ThreadLabel>,
        time_ns: u64,
        mut frames: Vec<Frame>,
        value: u64,
    ) {
        if self.stacks.len() >= MAX_FULL_STACK_NODE_COUNT && !self.contains_stack(&frames) {
            frames.truncate(usize::from(self.stacks.len() < MAX_STACK_NODE_COUNT));
            frames.push(Frame::Truncated);
        }
        let mut caller_index = None;
        for frame in frames.into_iter().rev() {
            let (frame_index, is_new) = self.frames.insert_full(frame);
            if is_new && let Frame::Jit { pid, address, .. } = self.frames[frame_index] {
                self.jit_methods.insert((pid, address), None);
            }
            let node = StackNode { caller_index, frame_index: frame_index as u32 };
            caller_index = Some(self.stacks.insert_full(node).0 as u32);
        }
        let Some(stack_index) = caller_index else { return };
        let thread_index = self.intern_thread(thread) as u32;
        let time_ms = self.round_to_bucket((time_ns + self.unix_offset_ns) / 1_000_000);
        let key = SampleKey { thread_index, stack_index, time_ms, kind };
        *self.samples.entry(key).or_default() += value;
        if self.samples.len() > self.entry_limit {
            self.widen_buckets();
        }
    }

    /// Returns whether `method` contains a sampled address.
    pub(crate) fn name_jit_frames(&mut self, pid: u32, method: JitMethod) -> bool {
        let range = (pid, method.address)..(pid, method.address.saturating_add(method.size));
        let method = Arc::new(method);
        self.jit_methods.range_mut(range).for_each(|(_, entry)| *entry = Some(method.clone()));
        Arc::strong_count(&method) > 1
    }

    pub(crate) fn add_lost_samples(&mut self, count: u64) {
        self.lost_sample_count += count;
    }

    pub(crate) fn set_process_gap(&mut self, pid: u32, reason: String) {
        self.process_gaps.insert(pid, reason);
    }

    pub(crate) fn get_first_process_gap(&self) -> Option<&str> {
        self.process_gaps.values().next().map(String::as_str)
    }

    /// Returns the indexes into `frames` of a stack, from the leaf to the root.
    pub(crate) fn list_stack_frames(&self, stack_index: u32) -> Vec<usize> {
        let get_node = |index: u32| self.stacks[index as usize];
        let nodes = std::iter::successors(Some(get_node(stack_index)), |node| {
            node.caller_index.map(get_node)
        });
        let mut indexes: Vec<_> = nodes.map(|node| node.frame_index as usize).collect();
        if let Some(position) =
            indexes.iter().position(|&index| self.frames[index] == Frame::PossibleCaller)
        {
            let is_caller = self.is_frameless(&self.frames[indexes[position - 1]]);
            indexes.drain(position..position + if is_caller { 1 } else { 2 });
        }
        indexes
    }

    /// `frames` starts at the leaf.
    fn contains_stack(&self, frames: &[Frame]) -> bool {
        let find_node = |caller_index: Option<u32>, frame: &Frame| {
            let frame_index = self.frames.get_index_of(frame)? as u32;
            let node_index = self.stacks.get_index_of(&StackNode { caller_index, frame_index })?;
            Some(Some(node_index as u32))
        };
        frames.iter().rev().try_fold(None, find_node).is_some()
    }

    fn is_frameless(&self, frame: &Frame) -> bool {
        let &Frame::Jit { pid, address, .. } = frame else { return false };
        self.jit_methods[&(pid, address)].as_ref().is_some_and(|method| {
            address == method.address || self.frameless_methods.contains(&(pid, method.address))
        })
    }

    /// Beyond `MAX_THREAD_COUNT`, new threads have the tid 0, and new processes the pid 0.
    fn intern_thread(&mut self, thread: &Arc<ThreadLabel>) -> usize {
        if let Some(index) = self.threads.get_index_of(thread) {
            return index;
        }
        if self.threads.len() < MAX_THREAD_COUNT {
            self.pids.insert(thread.pid);
            return self.threads.insert_full(thread.clone()).0;
        }
        let pid = if self.pids.contains(&thread.pid) { thread.pid } else { 0 };
        self.threads.insert_full(Arc::new(ThreadLabel { pid, tid: 0, ..(**thread).clone() })).0
    }

    /// Buckets are counted from the second in which the recording starts.
    fn round_to_bucket(&self, time_ms: u64) -> u64 {
        let start_ms = (self.time_range_ns.start + self.unix_offset_ns) / 1_000_000_000 * 1000;
        time_ms - time_ms.saturating_sub(start_ms) % self.bucket_ms
    }

    fn widen_buckets(&mut self) {
        self.bucket_ms = self.bucket_ms.saturating_mul(4);
        for (key, value) in std::mem::take(&mut self.samples) {
            let key = SampleKey { time_ms: self.round_to_bucket(key.time_ms), ..key };
            *self.samples.entry(key).or_default() += value;
        }
        // Entries with distinct stacks cannot be merged.
        self.entry_limit = MAX_ENTRY_COUNT.max(2 * self.samples.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_recording_with_many_threads_is_bounded_and_keeps_its_total() {
        const SAMPLE_COUNT: u64 = 250_000;
        let config =
            Config { rate_hz: std::num::NonZeroU32::MIN, off_cpu: false, page_faults: false };
        let mut recording =
            Recording::new(config, Access { kernel_frames: true }, |_, path| File::open(path));
        for index in 0..SAMPLE_COUNT {
            let (process_name, thread_name) = Default::default();
            let thread =
                Arc::new(ThreadLabel { pid: 1, tid: index as u32, process_name, thread_name });
            let time_ns = recording.time_range_ns.start + index * 1_000_000_000;
            recording.add_sample(EventKind::Cpu, &thread, time_ns, vec![Frame::Truncated], 1);
        }
        assert_eq!(recording.threads.len(), MAX_THREAD_COUNT);
        assert!(recording.samples.len() < MAX_ENTRY_COUNT / 2);
        assert_eq!(recording.samples.values().sum::<u64>(), SAMPLE_COUNT);
    }
}
