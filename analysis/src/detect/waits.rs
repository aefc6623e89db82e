//! Summarizes a process's thread dumps: where threads wait, and whether they make progress.

use std::collections::BTreeMap;

use fleetcap_protocol::observations::ThreadState;
use rustc_hash::FxHashMap;

use super::attribution::StackIndex;
use crate::{
    merge::ProcessProfile,
    model::{StackId, ThreadRecord, ThreadSnapshot},
};

/// A thread that used less CPU time between two dumps only woke up to wait again.
const MAX_IDLE_CPU_NS: u64 = 150_000;
/// Threads are stuck only if they have not moved for this long.
const MIN_STUCK_MS: i64 = 2000;
/// Each group has a list for each dump, so only the latest dumps are examined.
const MAX_DUMP_COUNT: usize = 64;

/// Frames through which web and RPC frameworks call request handlers.
const REQUEST_DISPATCHERS: &[&str] = &[
    "Microsoft.AspNetCore.Mvc.",
    "Microsoft.AspNetCore.Routing.",
    "Microsoft.AspNetCore.Server.",
    "Microsoft.AspNetCore.Http.",
    "System.Web.",
    "Grpc.",
    "net/http.(*conn).serve",
    "net/http.HandlerFunc.",
    "google.golang.org/grpc.(*Server).",
    "HttpServlet.",
    "sun.net.httpserver.",
    "io.netty.channel.",
    "io.undertow.",
    "io.grpc.",
    "handle_one_request",
    "handle_request",
    "wsgi_app",
    "get_response",
];

const WORK_ITEM_DISPATCHER: &str = "ThreadPoolWorkQueue.Dispatch";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum WaitKind {
    Lock,
    /// For a task, future or thread.
    Join,
    /// For I/O, a timer or an event.
    Other,
}

/// The threads that wait in one way, in one responsible function.
#[derive(Debug, Default, Clone)]
pub(super) struct WaitGroup {
    /// The number of threads in the group, summed over all dumps.
    pub observation_count: usize,
    /// The mean number of threads in a dump.
    pub mean_thread_count: f64,
    /// The number of threads in the last dump, if no thread left the group or ran since the first.
    pub stuck_thread_count: usize,
    /// How many more threads are stuck in the last dump than in the first.
    pub stuck_thread_growth: usize,
    /// The time for which the threads are known to be stuck.
    pub stuck_ms: i64,
    pub is_in_request: bool,
    /// Whether the threads belong to the .NET thread pool, as those of a request after an `await` do.
    pub is_in_work_item: bool,
    /// A semaphore can be a lock, or a signal for which idle workers wait.
    pub is_semaphore: bool,
    pub stack: StackId,
    /// The stack of a thread that held the lock.
    pub holder_stack: Option<StackId>,
    pub pid: Option<u32>,
}

pub(super) fn group_waiting_threads<'a>(
    processes: &[&ProcessProfile],
    stacks: &StackIndex<'a>,
) -> BTreeMap<(WaitKind, Option<&'a str>), WaitGroup> {
    let mut groups: BTreeMap<_, WaitGroup> = BTreeMap::new();
    for process in processes {
        let dumps =
            &process.thread_dumps[process.thread_dumps.len().saturating_sub(MAX_DUMP_COUNT)..];
        let mut members: BTreeMap<_, Vec<Vec<&ThreadRecord>>> = BTreeMap::new();
        for (index, dump) in dumps.iter().enumerate() {
            for thread in &dump.threads {
                let Some(kind) = get_wait_kind(thread) else { continue };
                let key = (kind, stacks.find_responsible_function(thread.stack));
                members.entry(key).or_insert_with(|| vec![Vec::new(); dumps.len()])[index]
                    .push(thread);
            }
        }
        for (key, threads_by_dump) in members {
            let group = groups.entry(key).or_default();
            let iter_threads = || threads_by_dump.iter().flatten();
            group.observation_count += iter_threads().count();
            group.mean_thread_count += iter_threads().count() as f64 / dumps.len() as f64;
            let request_thread = iter_threads().find(|thread| is_in_request(thread.stack, stacks));
            group.is_in_request |= request_thread.is_some();
            group.stack = request_thread.or(iter_threads().last()).map_or(0, |thread| thread.stack);
            group.holder_stack = group.holder_stack.or(find_holder_stack(dumps, &threads_by_dump));
            group.is_in_work_item =
                stacks.iter_names(group.stack).any(|name| name.contains(WORK_ITEM_DISPATCHER));
            group.pid = process.info.pid;
            group.is_semaphore =
                stacks.iter_names(group.stack).take(12).any(|name| name.contains("Semaphore"));
            if let Some((first_index, stuck_ms)) = find_stuck_period(dumps, &threads_by_dump) {
                let last_count = threads_by_dump[dumps.len() - 1].len();
                group.stuck_thread_count += last_count;
                group.stuck_thread_growth +=
                    last_count.saturating_sub(threads_by_dump[first_index].len());
                group.stuck_ms = group.stuck_ms.max(stuck_ms);
            }
        }
    }
    groups
}

fn get_wait_kind(thread: &ThreadRecord) -> Option<WaitKind> {
    match thread.state {
        ThreadState::Running | ThreadState::Unknown => None,
        ThreadState::Lock => Some(WaitKind::Lock),
        ThreadState::Join => Some(WaitKind::Join),
        ThreadState::Io | ThreadState::Sleep | ThreadState::Wait => Some(WaitKind::Other),
    }
}

fn is_in_request(stack: StackId, stacks: &StackIndex) -> bool {
    let mut callers = stacks.iter_responsible_callers(stack);
    callers.any(|caller| REQUEST_DISPATCHERS.iter().any(|dispatcher| caller.contains(dispatcher)))
}

fn find_holder_stack(
    dumps: &[ThreadSnapshot],
    threads_by_dump: &[Vec<&ThreadRecord>],
) -> Option<StackId> {
    dumps.iter().zip(threads_by_dump).find_map(|(dump, threads)| {
        let holder_id = threads.iter().find_map(|thread| thread.blocked_by)?;
        Some(dump.threads.iter().find(|thread| thread.id == holder_id)?.stack)
    })
}

/// Returns the index of the first dump in which the group has threads, and the time since then, if
/// each of them stays in the same stack without running. In a convoy, some thread always moves on.
fn find_stuck_period(
    dumps: &[ThreadSnapshot],
    threads_by_dump: &[Vec<&ThreadRecord>],
) -> Option<(usize, i64)> {
    let first_index = threads_by_dump.iter().position(|threads| !threads.is_empty())?;
    let (mut interval_count, mut active_interval_count) = (0, 0);
    for [earlier, later] in threads_by_dump[first_index..].array_windows() {
        let later: FxHashMap<_, _> = later.iter().map(|thread| (thread.id, thread)).collect();
        for before in earlier {
            let after = later.get(&before.id)?;
            let cpu_ns =
                after.cpu_ns.zip(before.cpu_ns).map(|(after, before)| after.abs_diff(before));
            interval_count += 1;
            active_interval_count += usize::from(
                (after.stack, after.request_hash) != (before.stack, before.request_hash)
                    || cpu_ns > Some(MAX_IDLE_CPU_NS),
            );
        }
    }
    // A thread can spin just after it begins to wait, or be woken by a signal.
    let has_no_progress = 10 * active_interval_count <= interval_count;
    let reported_ms =
        threads_by_dump[first_index].iter().filter_map(|thread| thread.waited_ms).max();
    let observed_ms = dumps.last()?.time_ms.saturating_sub(dumps[first_index].time_ms);
    let stuck_ms = observed_ms.saturating_add_unsigned(reported_ms.unwrap_or(0));
    // Two dumps can show the same thread in the same stack by chance.
    let has_enough_dumps = dumps.len() - first_index >= dumps.len().min(3);
    (has_no_progress && has_enough_dumps && stuck_ms >= MIN_STUCK_MS)
        .then_some((first_index, stuck_ms))
}

/// Returns the threads of a cycle in which each waits for a lock that the next one holds.
pub(super) fn find_lock_cycle(dump: &ThreadSnapshot) -> Vec<&ThreadRecord> {
    let threads: FxHashMap<_, _> = dump.threads.iter().map(|thread| (thread.id, thread)).collect();
    // Each thread is labeled with the start of the first walk that reaches it.
    let mut walk_starts = FxHashMap::default();
    for start in &dump.threads {
        let (mut path, mut next) = (Vec::<&ThreadRecord>::new(), Some(start));
        while let Some(thread) = next {
            if let Some(&walk_start) = walk_starts.get(&thread.id) {
                match path.iter().position(|visited| visited.id == thread.id) {
                    Some(position) if walk_start == start.id => return path.split_off(position),
                    _ => break,
                }
            }
            walk_starts.insert(thread.id, start.id);
            path.push(thread);
            next = thread.blocked_by.and_then(|id| threads.get(&id).copied());
        }
    }
    Vec::new()
}
