//! Combines each Python thread's stack with what the kernel says that the thread waits for.

use std::{collections::HashMap, net::SocketAddr, sync::Arc};

use anyhow::Result;
use fleetcap_protocol::observations::{StackFrame, ThreadState};

use super::interpreter::{Interpreter, PythonThread};
use crate::os::inspect::{
    BlockedCall, SchedulerStats, Task, TaskActivity, WaitClassifier, copy_stack, name_stacks,
};

/// The `wait_reason` of a thread that is ready to run, but does not have the interpreter's lock.
pub const GIL_WAIT_REASON: &str = "GIL";

pub struct ThreadReader {
    pid: u32,
    interpreter: Interpreter,
    classifier: WaitClassifier,
    /// By the id in the process's own PID namespace.
    tasks: HashMap<u64, Task>,
    previous_samples: HashMap<u64, Arc<ThreadSample>>,
    /// Whether each function that has blocked on a lock did so in `SimpleQueue.get`.
    queue_waits: HashMap<String, bool>,
}

pub struct ThreadSample {
    pub tid: u64,
    pub name: String,
    pub state: ThreadState,
    pub wait_reason: Option<String>,
    /// The server whose response the thread waits for.
    pub server: Option<SocketAddr>,
    pub scheduler_stats: Option<SchedulerStats>,
    /// The leaf is first.
    pub frames: Vec<Arc<StackFrame>>,
}

impl ThreadReader {
    pub fn attach(pid: u32) -> Result<Self> {
        Ok(Self {
            pid,
            interpreter: Interpreter::attach(pid)?,
            classifier: WaitClassifier::new(pid)?,
            tasks: HashMap::new(),
            previous_samples: HashMap::new(),
            queue_waits: HashMap::new(),
        })
    }

    /// Samples each thread. One that has not run since the previous call has the same `Arc` again.
    pub fn sample_threads(&mut self) -> Result<Vec<Arc<ThreadSample>>> {
        let mut known: HashMap<_, _> =
            self.tasks.drain().map(|(_, task)| (task.tid, task)).collect();
        let tasks = Task::list_ids(self.pid)?.into_iter();
        let tasks =
            tasks.filter_map(|tid| known.remove(&tid).or_else(|| Task::read(self.pid, tid)));
        self.tasks = tasks.map(|task| (task.namespace_tid, task)).collect();
        let threads = self.interpreter.list_threads(|tid| self.tasks.contains_key(&tid));
        let samples: Vec<_> =
            threads.into_iter().filter_map(|thread| self.sample_thread(thread)).collect();
        self.previous_samples = samples.iter().map(|sample| (sample.tid, sample.clone())).collect();
        Ok(samples)
    }

    fn sample_thread(&mut self, thread: PythonThread) -> Option<Arc<ThreadSample>> {
        let task = self.tasks.get(&thread.tid)?;
        let scheduler_stats = task.read_scheduler_stats();
        if let Some(previous) = self.previous_samples.get(&thread.tid)
            && previous.state != ThreadState::Running
            && scheduler_stats.is_some_and(|stats| Some(stats) == previous.scheduler_stats)
        {
            return Some(previous.clone());
        }
        let activity = task.read_activity().ok()?;
        let frames = self.interpreter.read_stack(thread).filter(|frames| !frames.is_empty())?;
        // Otherwise the stack may be that of the code before or after the state that was read.
        if task.read_activity().ok()? != activity {
            return None;
        }
        let mut sample = ThreadSample {
            tid: thread.tid,
            name: task.name.clone(),
            state: ThreadState::Running,
            wait_reason: None,
            server: None,
            scheduler_stats,
            frames,
        };
        if let TaskActivity::Blocked(call) = activity {
            self.classify_call(&call, &mut sample);
        }
        Some(Arc::new(sample))
    }

    fn classify_call(&mut self, call: &BlockedCall, sample: &mut ThreadSample) {
        let wait = self.classifier.classify_call(call);
        (sample.wait_reason, sample.server) = (wait.format_reason(), wait.server);
        sample.state = match wait.futex_address {
            Some(address) if self.interpreter.runtime_addresses.contains(&address) => {
                sample.wait_reason = Some(GIL_WAIT_REASON.to_owned());
                ThreadState::Running
            }
            Some(_) => match classify_lock_wait(&sample.frames) {
                ThreadState::Lock if self.is_queue_wait(call, &sample.frames[0]) => {
                    ThreadState::Wait
                }
                state => state,
            },
            None => wait.state,
        };
    }

    /// `SimpleQueue.get` has no Python frame, so only the native stack distinguishes it from a lock.
    /// Unwinding is slow, and is therefore done once for each function.
    fn is_queue_wait(&mut self, call: &BlockedCall, leaf: &StackFrame) -> bool {
        const MAX_UNWOUND_FUNCTIONS: usize = 32;
        const MAX_NATIVE_FRAMES: usize = 8;
        if !self.queue_waits.contains_key(&leaf.function)
            && self.queue_waits.len() < MAX_UNWOUND_FUNCTIONS
        {
            let stacks = name_stacks(self.pid, vec![copy_stack(&self.classifier.memory, call)]);
            let is_queue_frame = |frame: &StackFrame| {
                frame.module.contains("/_queue.") || frame.function.contains("_SimpleQueue_")
            };
            let is_queue_wait = stacks.iter().flatten().take(MAX_NATIVE_FRAMES).any(is_queue_frame);
            self.queue_waits.insert(leaf.function.clone(), is_queue_wait);
        }
        self.queue_waits.get(&leaf.function) == Some(&true)
    }
}

/// Every synchronization object of the standard library blocks on a lock, so the callers decide.
fn classify_lock_wait(frames: &[Arc<StackFrame>]) -> ThreadState {
    /// These wait in `SimpleQueue.get`, which has no frame.
    const QUEUE_CONSUMERS: [&str; 3] =
        ["_worker (thread.py)", "worker (pool.py)", "dequeue (handlers.py)"];
    let get_name = |frame: &StackFrame| {
        let (qualified_name, file) = frame.function.rsplit_once(" (").unwrap_or_default();
        format!("{} ({file}", qualified_name.rsplit('.').next().unwrap_or_default())
    };
    let mut names = frames.iter().map(|frame| get_name(frame));
    match names.next().unwrap_or_default().as_str() {
        "join (threading.py)" | "_wait_for_tstate_lock (threading.py)" => {
            // The main thread waits for all others when it has nothing left to run.
            let is_shutdown = names.any(|name| name == "_shutdown (threading.py)");
            if is_shutdown { ThreadState::Wait } else { ThreadState::Join }
        }
        "wait (threading.py)" => {
            match names.find(|name| name != "wait (threading.py)").unwrap_or_default().as_str() {
                "acquire (threading.py)" => ThreadState::Lock,
                name if name.ends_with(" (_base.py)") || name == "wait (pool.py)" => {
                    ThreadState::Join
                }
                _ => ThreadState::Wait,
            }
        }
        // All idle workers of `multiprocessing` but one wait for their queue's lock.
        "_shutdown (threading.py)" | "get (queues.py)" => ThreadState::Wait,
        "__enter__ (synchronize.py)" if names.next().as_deref() == Some("get (queues.py)") => {
            ThreadState::Wait
        }
        name if QUEUE_CONSUMERS.contains(&name) => ThreadState::Wait,
        _ => ThreadState::Lock,
    }
}
