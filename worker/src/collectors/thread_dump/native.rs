//! Dumps the threads of any process from `/proc`. A running thread has no stack there.

use anyhow::Result;
use fleetcap_protocol::observations::{StackFrame, ThreadStack, ThreadState};

use crate::os::inspect::{Task, TaskActivity, WaitClassifier, copy_stack, name_stacks};

/// The first rule with a substring of one of a futex wait's first functions decides.
const FUTEX_RULES: [(ThreadState, &[&str]); 3] = [
    (ThreadState::Wait, &["pthread_cond_", "Condvar", "condvar", "runtime.notesleep"]),
    (ThreadState::Join, &["pthread_join", "pthread_clockjoin", "thread::join", "Thread::join"]),
    (
        ThreadState::Lock,
        &["pthread_mutex_", "pthread_rwlock_", "_contended", "lock_slow", "LWLockAcquire"],
    ),
];
const MAX_FUTEX_FRAMES: usize = 6;
/// Limits the copied stacks in memory to 16 MiB.
const THREADS_PER_BATCH: usize = 256;

pub fn dump_threads(pid: u32) -> Result<Vec<ThreadStack>> {
    let tasks = Task::list_all(pid)?;
    // Without access to the process's memory, only the kernel's view of a thread is known.
    let mut classifier = WaitClassifier::new(pid).ok();
    let batches = tasks.chunks(THREADS_PER_BATCH);
    let mut threads: Vec<_> =
        batches.flat_map(|batch| dump_batch(pid, batch, &tasks, &mut classifier)).collect();
    // Idle workers can queue for the lock of the one that waits for a connection.
    let is_accepting = |thread: &&ThreadStack| {
        thread.wait_reason.as_deref().is_some_and(|reason| reason.starts_with("accept"))
    };
    let acceptor_ids: Vec<_> =
        threads.iter().filter(is_accepting).map(|thread| thread.id).collect();
    for thread in &mut threads {
        if thread.blocked_by.is_some_and(|id| acceptor_ids.contains(&id)) {
            thread.state = ThreadState::Wait;
        }
    }
    Ok(threads)
}

/// `tasks` has all threads of the process, including `batch`.
fn dump_batch(
    pid: u32,
    batch: &[Task],
    tasks: &[Task],
    classifier: &mut Option<WaitClassifier>,
) -> Vec<ThreadStack> {
    let (mut threads, mut waits, mut stacks) = (Vec::new(), Vec::new(), Vec::new());
    for task in batch {
        let mut thread = read_kernel_state(task);
        if let (Some(classifier), Ok(TaskActivity::Blocked(call))) =
            (classifier.as_mut(), task.read_activity())
        {
            let (wait, stack) =
                (classifier.classify_call(&call), copy_stack(&classifier.memory, &call));
            // A thread that has run since then has overwritten its stack.
            if thread.state == ThreadState::Running
                || task.read_activity().ok() != Some(TaskActivity::Blocked(call))
            {
                thread = ThreadStack {
                    state: ThreadState::Running,
                    wait_reason: None,
                    frames: Vec::new(),
                    ..thread
                };
            } else {
                waits.push((threads.len(), wait));
                stacks.push(stack);
            }
        }
        threads.push(thread);
    }
    let mut user_stacks = name_stacks(pid, stacks).into_iter();
    for (index, wait) in waits {
        let (thread, frames) = (&mut threads[index], user_stacks.next().unwrap_or_default());
        // The futex is not glibc's mutex if its owner field is no thread's id.
        thread.blocked_by =
            wait.mutex_owner.filter(|&id| tasks.iter().any(|task| task.namespace_tid == id));
        if thread.state == ThreadState::Unknown {
            let is_other_futex = wait.futex_address.is_some() && thread.blocked_by.is_none();
            thread.state =
                classify_futex_wait(&frames).filter(|_| is_other_futex).unwrap_or(wait.state);
        }
        thread.wait_reason = wait.format_reason().or(thread.wait_reason.take());
        thread.frames.extend(frames);
    }
    threads
}

/// The state is `Unknown` if the thread sleeps interruptibly.
fn read_kernel_state(task: &Task) -> ThreadStack {
    let thread = ThreadStack {
        id: task.namespace_tid,
        name: task.name.clone(),
        cpu_ns: task.read_scheduler_stats().map(|stats| stats.cpu_ns),
        ..ThreadStack::default()
    };
    let state = match task.read_state() {
        Some('R') => return ThreadStack { state: ThreadState::Running, ..thread },
        Some('D') => ThreadState::Io,
        _ => ThreadState::Unknown,
    };
    let build_frame = |function| StackFrame { function, module: "[kernel]".to_owned() };
    let frames = task.read_kernel_stack().into_iter().map(build_frame).collect();
    ThreadStack { state, wait_reason: task.read_wait_channel(), frames, ..thread }
}

fn classify_futex_wait(frames: &[StackFrame]) -> Option<ThreadState> {
    let has_function = |text: &str| {
        frames.iter().take(MAX_FUTEX_FRAMES).any(|frame| frame.function.contains(text))
    };
    let rule = FUTEX_RULES.iter().find(|(_, texts)| texts.iter().copied().any(has_function));
    rule.map(|&(state, _)| state)
}
