//! The records of an observations file: what a collector reads from the operating system and from
//! thread dumps, beside the traces. The file has one JSON object on each line.
//!
//! Invariant: `pid` is the id on the host, also for a process in a container.
//! Invariant: a record contains no command line, environment variable or local variable.
//! Invariant: a reader skips record types and fields that it does not know.

use serde::{Deserialize, Serialize};

use crate::model::Runtime;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Observation {
    Process(ProcessIdentity),
    Usage(ProcessUsage),
    ThreadCpu(ThreadCpu),
    HostUsage(HostUsage),
    Heap(HeapCounters),
    OutboundCalls(OutboundCalls),
    ThreadDump(ThreadDump),
    Exit(ProcessExit),
    Unavailable(Unavailable),
    #[serde(other)]
    Unknown,
}

/// Precedes the other records of its process in each file.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessIdentity {
    pub pid: u32,
    /// The id in the process's own pid namespace, which its runtime writes into traces.
    pub namespace_pid: u32,
    /// The app name that `--app` matches.
    pub name: String,
    pub runtime: Option<Runtime>,
    /// The path of the main executable, as in the process's memory map.
    pub executable: Option<String>,
    /// The TCP ports on which it listens, if it is a selected process on Linux.
    pub listen_ports: Vec<u16>,
}

/// The resource usage of a process at one time. `None` is unknown.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessUsage {
    pub time_ms: i64,
    pub pid: u32,
    /// CPU time since the process started, including that of threads that have exited.
    pub cpu_ns: Option<u64>,
    /// Time that its threads were runnable but not running, cumulative.
    pub run_queue_ns: Option<u64>,
    pub rss_bytes: Option<u64>,
    /// Private memory that no file backs, resident or swapped.
    pub anonymous_bytes: Option<u64>,
    pub threads: Option<u64>,
    pub handles: Option<u64>,
}

/// The cumulative CPU time of each thread whose value changed since the file's previous record.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ThreadCpu {
    pub time_ms: i64,
    pub pid: u32,
    pub threads: Vec<ThreadCpuTime>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ThreadCpuTime {
    /// The id in the process's own pid namespace.
    pub id: u64,
    /// Present in the thread's first record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub cpu_ns: u64,
    /// Time that the thread was runnable but not running. 0 if the system does not report it.
    pub run_queue_ns: u64,
}

/// The CPU usage of the host at one time. The times are cumulative, and summed over cores.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostUsage {
    pub time_ms: i64,
    pub cores: f64,
    pub busy_ns: u64,
    /// Time in which the hypervisor ran another machine.
    pub steal_ns: u64,
    /// CPU time of the processes that the host's `apps` policy excludes.
    pub excluded_ns: u64,
}

/// A runtime's own counters of its garbage-collected heap, at one time.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HeapCounters {
    pub time_ms: i64,
    pub pid: u32,
    /// Includes the garbage that has not been collected yet.
    pub used_bytes: u64,
    pub committed_bytes: u64,
    /// The size at which the next collection starts, or 0 if it is unknown.
    pub goal_bytes: u64,
    /// The collections since the file's previous record.
    pub collection_count: u64,
    /// The pauses of those collections. The runtime may have kept only the latest ones.
    pub pauses_ns: Vec<u64>,
}

/// A sample of a process's waits for one server, since the previous record.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OutboundCalls {
    pub time_ms: i64,
    pub pid: u32,
    /// `address:port`.
    pub endpoint: String,
    pub finished_ms: Vec<u64>,
    /// The calls that were in progress at the end of the file.
    pub unfinished_ms: Vec<u64>,
}

/// The stacks of all threads of a process at one time.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ThreadDump {
    pub time_ms: i64,
    pub pid: u32,
    pub threads: Vec<ThreadStack>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ThreadStack {
    /// Identifies the thread or goroutine in all dumps of its process.
    pub id: u64,
    pub name: String,
    pub state: ThreadState,
    /// The runtime's or the kernel's own term, such as `sync.Mutex.Lock` or `futex_wait`.
    pub wait_reason: Option<String>,
    /// How long the thread has been waiting, if the runtime reports it.
    pub waited_ms: Option<u64>,
    /// The id of the thread that holds the lock for which this thread waits.
    pub blocked_by: Option<u64>,
    /// The thread's cumulative CPU time. An unchanged value shows that the thread has not run.
    pub cpu_ns: Option<u64>,
    /// For a goroutine, which has no CPU time, a value that changes with each request it serves.
    pub request_hash: Option<u32>,
    /// The leaf is first. Empty if the stack is unknown.
    pub frames: Vec<StackFrame>,
}

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum ThreadState {
    Running,
    /// Waits to acquire a monitor, mutex, semaphore or reader-writer lock.
    Lock,
    /// Blocks until a task, future or thread has finished.
    Join,
    /// Waits for a socket, pipe or disk.
    Io,
    Sleep,
    /// Waits for an event, condition variable, channel or queue, as an idle thread does.
    Wait,
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StackFrame {
    pub function: String,
    /// The binary or assembly. For Go and Python, the path of the source file.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub module: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessExit {
    pub time_ms: i64,
    pub pid: u32,
    /// `code` and `signal` are both `None` if the status is unknown.
    pub code: Option<i32>,
    pub signal: Option<i32>,
    pub is_oom_kill: bool,
    pub fatal_error: Option<FatalError>,
}

impl ProcessExit {
    /// A runtime that handles such a signal exits with the code that a shell gives to it.
    pub fn is_termination_request(&self) -> bool {
        /// SIGHUP, SIGINT and SIGTERM.
        const TERMINATION_SIGNALS: [i32; 3] = [1, 2, 15];
        let signal = self.signal.or(self.code.and_then(|code| code.checked_sub(128)));
        signal.is_some_and(|signal| TERMINATION_SIGNALS.contains(&signal))
    }
}

/// The unhandled exception or panic that ended a process.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FatalError {
    pub type_name: String,
    pub message: String,
    /// The leaf is first.
    pub frames: Vec<StackFrame>,
}

/// A measurement that the collector could not make. Each becomes a note in the report.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Unavailable {
    /// `None` if it applies to the host.
    pub pid: Option<u32>,
    /// What is missing, as a noun phrase: `kernel CPU samples`.
    pub measurement: String,
    /// The cause and the remedy, as a clause.
    pub reason: String,
}
