//! Dumps the threads of a HotSpot JVM with `Thread.print`.
//!
//! Invariant: the option `-l` is not used, because it walks the heap in a pause. The owner of a
//! `java.util.concurrent` lock is therefore known only from the JVM's report of a deadlock.

use std::collections::HashMap;

use anyhow::{Result, anyhow};
use fleetcap_jfr::{classify_wait, is_diagnostic_thread, strip_class_suffix};
use fleetcap_protocol::{
    model::ProcessId,
    observations::{StackFrame, ThreadStack, ThreadState},
};

use super::virtual_threads::dump_virtual_threads;
use crate::{
    collectors::{jfr::JvmStateDirectory, observer::ObservationSink},
    os::inspect::{Task, TaskActivity, WaitClassifier, check_not_stopped, send_jvm_command},
};

pub struct JavaDumper {
    process: ProcessId,
    /// `None` after a dump of the virtual threads has failed, or was too large to repeat.
    state_directory: Option<JvmStateDirectory>,
    sink: ObservationSink,
}

impl JavaDumper {
    /// Fails if the JVM accepts no commands.
    pub fn attach(
        process: ProcessId,
        state_directory: JvmStateDirectory,
        sink: ObservationSink,
    ) -> Result<Self> {
        check_not_stopped(process.pid)?;
        state_directory.record_process()?;
        send_jvm_command(process, "VM.uptime")?;
        Ok(Self { process, state_directory: Some(state_directory), sink })
    }

    pub fn dump_threads(&mut self) -> Result<Vec<ThreadStack>> {
        let text = send_jvm_command(self.process, "Thread.print")?;
        let mut threads = parse_dump(&text);
        if let Ok(classifier) = WaitClassifier::new(self.process.pid) {
            refine_io_waits(&mut threads, Task::list_all(self.process.pid)?, classifier);
        }
        if has_virtual_thread_scheduler(&text) {
            threads.extend(self.dump_virtual_threads());
        }
        Ok(threads)
    }

    fn dump_virtual_threads(&mut self) -> Vec<ThreadStack> {
        let Some(directory) = &self.state_directory else { return Vec::new() };
        let (threads, error) = match dump_virtual_threads(self.process, directory) {
            Ok((threads, true)) => return threads,
            Ok((threads, false)) => (threads, anyhow!("the JVM has too many to dump them all")),
            Err(error) => (Vec::new(), error),
        };
        self.state_directory = None;
        self.sink.add_unavailable(Some(self.process.pid), "the stacks of virtual threads", error);
        threads
    }
}

/// From Java 19, which introduced virtual threads, a thread's `nid` is decimal.
fn has_virtual_thread_scheduler(dump: &str) -> bool {
    const THREAD_NAMES: [&str; 3] =
        ["\"VirtualThread-", "\"ForkJoinPool-1-worker-", "\"Read-Poller"];
    !dump.contains(" nid=0x") && THREAD_NAMES.iter().any(|name| dump.contains(name))
}

/// Only the kernel knows whether a read waits for a server, or for a client's next request.
fn refine_io_waits(threads: &mut [ThreadStack], tasks: Vec<Task>, mut classifier: WaitClassifier) {
    let tasks: HashMap<_, _> = tasks.into_iter().map(|task| (task.namespace_tid, task)).collect();
    for thread in threads.iter_mut().filter(|thread| thread.state == ThreadState::Io) {
        if let Some(Ok(TaskActivity::Blocked(call))) =
            tasks.get(&thread.id).map(Task::read_activity)
        {
            let wait = classifier.classify_call(&call);
            if wait.server.is_some() || wait.is_idle_read {
                (thread.state, thread.wait_reason) = (wait.state, wait.format_reason());
            }
        }
    }
}

fn parse_dump(text: &str) -> Vec<ThreadStack> {
    let (text, deadlocks) =
        text.split_once("\nFound one Java-level deadlock").unwrap_or((text, ""));
    let mut threads: Vec<_> = text.split("\n\"").filter_map(parse_thread).collect();
    let mut owners: HashMap<_, _> = (threads.iter())
        .flat_map(|thread| thread.owned_locks.iter().map(|&lock| (lock, thread.stack.id)))
        .collect();
    for entry in deadlocks.split("waiting for ownable synchronizer ").skip(1) {
        let lock = entry.split(',').next().unwrap_or_default();
        let owner_name =
            entry.split_once("held by \"").and_then(|(_, rest)| rest.split_once("\"\n"));
        let is_owner = |thread: &&ParsedThread| {
            owner_name.is_some_and(|(name, _)| name == thread.stack.name)
                && thread.awaited_lock.is_some_and(|awaited| awaited != lock)
        };
        owners.extend(threads.iter().find(is_owner).map(|owner| (lock, owner.stack.id)));
    }
    threads.retain(|thread| {
        !thread.stack.frames.is_empty() && !is_diagnostic_thread(&thread.stack.name)
    });
    let add_owner = |ParsedThread { stack, awaited_lock, .. }| {
        let owner = awaited_lock.and_then(|lock| owners.get(lock).copied());
        let blocked_by =
            owner.filter(|&owner| owner != stack.id && stack.state == ThreadState::Lock);
        ThreadStack { blocked_by, ..stack }
    };
    threads.into_iter().map(add_owner).collect()
}

/// A lock is identified by the address of its object.
struct ParsedThread<'a> {
    stack: ThreadStack,
    awaited_lock: Option<&'a str>,
    owned_locks: Vec<&'a str>,
}

/// `text` starts after the opening quote of the thread's name.
fn parse_thread(text: &str) -> Option<ParsedThread<'_>> {
    let (name_and_fields, body) = text.split_once("\n   ")?;
    let (name, fields) = name_and_fields.rsplit_once("\" ")?;
    let get_field = |prefix: &str| fields.split(' ').find_map(|field| field.strip_prefix(prefix));
    // A thread that carries a virtual thread has no `nid`. The virtual thread represents it.
    let id = get_field("nid=")?;
    let id = id
        .strip_prefix("0x")
        .map_or_else(|| id.parse(), |hex| u64::from_str_radix(hex, 16))
        .ok()?;
    let cpu_ms = get_field("cpu=")
        .and_then(|text| text.strip_suffix("ms")?.replace(',', ".").parse::<f64>().ok());
    let (mut frames, mut awaited_lock, mut owned_locks, mut released_lock) =
        (Vec::new(), None, Vec::new(), None);
    let (mut java_state, mut is_in_native_method) = ("", false);
    for line in body.lines().map(str::trim) {
        if let Some(frame) = line.strip_prefix("at ") {
            is_in_native_method = if frames.is_empty() {
                frame.ends_with("Native Method)")
            } else {
                is_in_native_method
            };
            frames.extend(parse_frame(frame));
        } else if let Some(state) = line.strip_prefix("java.lang.Thread.State: ") {
            java_state = state;
        } else if let Some((action, rest)) = line.split_once(" <") {
            let lock = rest.split('>').next();
            match action.trim_end() {
                "- locked" => owned_locks.extend(lock),
                "- waiting to lock" | "- parking to wait for" => awaited_lock = lock,
                "- waiting on" | "- waiting to re-lock in wait()" => released_lock = lock,
                _ => {}
            }
        }
    }
    // The JVM also lists the monitor that `Object.wait` has released.
    let leaf_name = frames.first().map_or("", |frame: &StackFrame| &frame.function);
    if leaf_name.starts_with("java.lang.Object.wait") {
        let released =
            released_lock.filter(|lock| lock.starts_with("0x")).or(owned_locks.first().copied());
        owned_locks.retain(|&lock| Some(lock) != released);
    }
    let wait = classify_wait(frames.iter().map(|frame| frame.function.as_str()));
    let state = match java_state.split(' ').next() {
        // After a notification, `Object.wait` has to enter the monitor again.
        Some("BLOCKED") if released_lock.is_none() => ThreadState::Lock,
        Some("RUNNABLE") => wait.filter(|_| is_in_native_method).unwrap_or(ThreadState::Running),
        _ => wait.unwrap_or(ThreadState::Wait),
    };
    let stack = ThreadStack {
        id,
        name: name.to_owned(),
        state,
        wait_reason: (state != ThreadState::Running && !java_state.starts_with("RUNNABLE"))
            .then(|| java_state.to_owned()),
        cpu_ns: cpu_ms.map(|cpu_ms| (cpu_ms * 1e6) as u64),
        frames,
        ..ThreadStack::default()
    };
    Some(ParsedThread { stack, awaited_lock, owned_locks })
}

/// Parses `com.shop.Cart$$Lambda/0x7f1c.run(Unknown Source)`. A module and `/` may precede it.
pub fn parse_frame(text: &str) -> Option<StackFrame> {
    let (class_name, method) = text.split_once('(')?.0.rsplit_once('.')?;
    let class_name = strip_class_suffix(class_name).rsplit('/').next()?;
    Some(StackFrame { function: format!("{class_name}.{method}"), module: String::new() })
}
