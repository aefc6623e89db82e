//! Waits for the exit of a process that is not a child of this one, and reads its exit status.
//!
//! Invariant: the process is never traced, so its parent observes no difference.

use std::{
    fs::{self, File},
    io::Seek,
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::ExitStatusExt,
    },
    process::ExitStatus,
    time::Duration,
};

use fleetcap_protocol::{
    model::{ProcessId, Timestamp},
    observations::ProcessExit,
};
use rustix::process::{PidfdFlags, pidfd_open};
use tokio::{
    io::unix::AsyncFd,
    time::{sleep, timeout},
};

use super::{memory::open_oom_events, status::ProcTable};
use crate::os::{
    is_alive,
    linux::{
        ffi::{read_pidfd_wait_status, register_pidfd},
        process::to_pid,
        stat::read_zombie_wait_status,
    },
};

/// An OOM kill is attributed to a process that dies of SIGKILL within one to two such intervals.
const OOM_SAMPLE_INTERVAL: Duration = Duration::from_secs(5);
/// The interval between liveness checks without a pidfd, which requires Linux 5.3.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct ExitMonitor {
    process: ProcessId,
    pidfd: Option<AsyncFd<OwnedFd>>,
    /// Without ptrace read access, `/proc/PID/stat` shows 0 as every exit status.
    has_ptrace_access: bool,
    oom_events: Option<File>,
    oom_counts: OomKillCounts,
}

#[derive(Clone, Copy)]
struct OomKillCounts {
    cgroup: Option<u64>,
    host: Option<u64>,
}

impl ExitMonitor {
    /// Requires a tokio runtime.
    pub fn new(process: ProcessId) -> Self {
        let pidfd = to_pid(process.pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        // The pidfd is opened before the liveness check, so it cannot refer to a reused pid.
        let pidfd = pidfd.filter(|_| is_alive(process));
        let oom_events = open_oom_events(process.pid);
        Self {
            process,
            pidfd: pidfd.and_then(register_pidfd),
            has_ptrace_access: fs::read_link(format!("/proc/{}/exe", process.pid)).is_ok(),
            oom_counts: OomKillCounts::read(oom_events.as_ref()),
            oom_events,
        }
    }

    pub async fn wait_for_exit(mut self) -> ProcessExit {
        let mut oom_baseline = self.oom_counts;
        while timeout(OOM_SAMPLE_INTERVAL, self.wait_until_exited()).await.is_err() {
            let counts = OomKillCounts::read(self.oom_events.as_ref());
            oom_baseline = std::mem::replace(&mut self.oom_counts, counts);
        }
        // The status is in `/proc` until the parent reaps the process, and in the pidfd after that.
        let status = read_zombie_wait_status(self.process).filter(|_| self.has_ptrace_access);
        let status = status.or_else(|| read_pidfd_wait_status(self.pidfd.as_ref()?.as_fd()));
        let status = status.map(ExitStatus::from_raw);
        let counts = OomKillCounts::read(self.oom_events.as_ref());
        let has_cgroup_kill = counts.cgroup.zip(oom_baseline.cgroup).map(|(new, old)| new > old);
        ProcessExit {
            time_ms: Timestamp::now().0,
            pid: self.process.pid,
            code: status.and_then(|status| status.code()),
            signal: status.and_then(|status| status.signal()),
            // A container's cgroup may already have been removed, which leaves the host's counter.
            is_oom_kill: status.is_none_or(|status| status.signal() == Some(libc::SIGKILL))
                && has_cgroup_kill.unwrap_or(counts.host > oom_baseline.host),
            fatal_error: None,
        }
    }

    async fn wait_until_exited(&self) {
        if let Some(pidfd) = &self.pidfd
            && pidfd.readable().await.is_ok()
        {
            return;
        }
        while is_alive(self.process) {
            sleep(POLL_INTERVAL).await;
        }
    }
}

impl OomKillCounts {
    fn read(cgroup_events: Option<&File>) -> Self {
        let read_cgroup_count = |mut file: &File| {
            file.rewind().ok()?;
            ProcTable::from_file(file).ok()?.get_number("oom_kill")
        };
        Self {
            cgroup: cgroup_events.and_then(read_cgroup_count),
            host: ProcTable::read("/proc/vmstat").unwrap_or_default().get_number("oom_kill"),
        }
    }
}
