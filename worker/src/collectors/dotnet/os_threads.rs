//! Reads the names and scheduling states of a .NET process's threads from the operating system.

use std::collections::BTreeMap;

#[cfg(target_os = "linux")]
use crate::os::inspect::{Task, TaskActivity};
#[cfg(windows)]
use crate::os::{
    ThreadTimes,
    inspect::{read_thread_identity, read_thread_times},
};

#[derive(Default)]
pub struct OsThread {
    pub name: String,
    pub cpu_ns: Option<u64>,
    pub is_runnable: Option<bool>,
    pub is_in_futex_wait: bool,
}

/// Returns the threads by their id in the process's own namespace.
#[cfg(target_os = "linux")]
pub fn read_os_threads(pid: u32) -> BTreeMap<u64, OsThread> {
    let read_thread = |task: Task| {
        let activity = task.read_activity().ok();
        let thread = OsThread {
            cpu_ns: task.read_scheduler_stats().map(|stats| stats.cpu_ns),
            is_runnable: activity.as_ref().map(|activity| *activity == TaskActivity::Running),
            is_in_futex_wait: matches!(
                activity,
                Some(TaskActivity::Blocked(call)) if call.number == Some(libc::SYS_futex)
            ),
            name: task.name,
        };
        (task.namespace_tid, thread)
    };
    Task::list_all(pid).unwrap_or_default().into_iter().map(read_thread).collect()
}

/// On Windows, only a thread's frames determine its state.
#[cfg(windows)]
pub fn read_os_threads(pid: u32) -> BTreeMap<u64, OsThread> {
    let read_thread = |times: ThreadTimes| {
        let (id, name) = read_thread_identity(pid, times.thread_id);
        let (name, cpu_ns) = (name.unwrap_or_default(), Some(times.cpu_ns));
        (id, OsThread { name, cpu_ns, ..OsThread::default() })
    };
    read_thread_times(pid).into_iter().map(read_thread).collect()
}
