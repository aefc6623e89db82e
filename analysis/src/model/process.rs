//! The measurements of one process, other than stack weights.

use fleetcap_protocol::{model::Runtime, observations::ThreadState};
use serde::Serialize;

use super::{DurationHistogram, StackId};

/// Each field is `None` if the files do not have it.
#[derive(Debug, Clone, Default)]
pub(crate) struct ProcessInfo {
    /// The id on the host.
    pub pid: Option<u32>,
    /// The id in the process's own pid namespace, which is all that a runtime's trace has.
    pub namespace_pid: Option<u32>,
    pub name: Option<String>,
    pub runtime: Option<Runtime>,
    /// The path of the main executable.
    pub executable: Option<String>,
    pub listen_ports: Vec<u16>,
}

/// How a process's CPU time was attributed to its stacks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CpuMethod {
    /// The kernel sampled threads while they ran.
    Kernel,
    /// The runtime sampled threads on a CPU-time timer.
    RuntimeCpuTimer,
    /// The runtime's samples were weighted by the CPU time of each thread.
    ThreadCpuWeighted,
    /// The runtime's samples were classified by the thread state that it reports.
    RuntimeEstimate,
}

/// The durations of the requests to one route, or of the calls to one dependency.
#[derive(Debug, Default, Clone)]
pub(crate) struct CallStats {
    pub finished: DurationHistogram,
    /// Calls that were still in progress when the recording ended.
    pub unfinished: u64,
    /// The sum of the times for which the unfinished calls had been running.
    pub unfinished_ms: f64,
    pub failed: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OutboundTarget {
    pub kind: OutboundKind,
    /// `host:port`, or the host name for `Dns`.
    pub endpoint: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum OutboundKind {
    Dns,
    Connect,
    Http,
    Database,
    /// A blocking read or write, of an unknown protocol.
    Socket,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct ManagedHeap {
    pub used_bytes: u64,
    /// 0 if unknown.
    pub committed_bytes: u64,
    /// Whether a collection had just ended, so that `used_bytes` excludes the newest garbage.
    pub is_after_collection: bool,
}

/// All threads of a process at one time.
#[derive(Debug, Clone)]
pub(crate) struct ThreadSnapshot {
    pub time_ms: i64,
    pub threads: Vec<ThreadRecord>,
}

/// A [`fleetcap_protocol::observations::ThreadStack`] whose frames are interned.
#[derive(Debug, Clone)]
pub(crate) struct ThreadRecord {
    pub id: u64,
    pub name: String,
    pub state: ThreadState,
    pub wait_reason: Option<String>,
    pub waited_ms: Option<u64>,
    pub blocked_by: Option<u64>,
    pub cpu_ns: Option<u64>,
    pub request_hash: Option<u32>,
    pub stack: StackId,
}

#[derive(Debug, Clone)]
pub(crate) struct FatalErrorRecord {
    pub type_name: String,
    pub message: String,
    pub stack: StackId,
}

impl ProcessInfo {
    /// Returns whether the process is a tool that records ETW traces, which include the tool itself.
    pub fn is_trace_recorder(&self) -> bool {
        const PROGRAMS: [&str; 5] =
            ["PerfView.exe", "PerfView64.exe", "xperf.exe", "wpr.exe", "fleetcap-worker.exe"];
        let executable = self.executable.as_deref().unwrap_or_default();
        PROGRAMS.iter().any(|program| program.eq_ignore_ascii_case(executable))
    }

    /// Fills each unknown field from `other`.
    pub fn merge(&mut self, other: ProcessInfo) {
        self.pid = self.pid.or(other.pid);
        self.namespace_pid = self.namespace_pid.or(other.namespace_pid);
        self.name = self.name.take().or(other.name);
        self.runtime = self.runtime.take().or(other.runtime);
        self.executable = self.executable.take().or(other.executable);
        if self.listen_ports.is_empty() {
            self.listen_ports = other.listen_ports;
        }
    }
}

impl CallStats {
    pub fn count_calls(&self) -> u64 {
        self.finished.count + self.unfinished
    }

    pub fn get_total_ms(&self) -> f64 {
        self.finished.total_ms + self.unfinished_ms
    }

    pub fn compute_mean_ms(&self) -> f64 {
        self.get_total_ms() / self.count_calls().max(1) as f64
    }

    pub fn merge(&mut self, other: &CallStats) {
        self.finished.merge(&other.finished);
        self.unfinished += other.unfinished;
        self.unfinished_ms += other.unfinished_ms;
        self.failed += other.failed;
    }
}
