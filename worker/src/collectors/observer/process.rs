//! Samples the usage of one process, and the CPU time of its threads.

use std::{collections::HashMap, io};

use fleetcap_protocol::{
    model::{App, ProcessId},
    observations::{Observation, ProcessIdentity, ProcessUsage, ThreadCpu, ThreadCpuTime},
};

use super::writer::ObservationWriter;
use crate::{
    capture::app_policy::AppPolicy,
    collectors::processes::find_allowed_app,
    os::{
        ProcessStat,
        inspect::{
            count_handles, read_process_identity, read_process_usage, read_thread_identity,
            read_thread_times,
        },
        is_alive,
    },
};

#[derive(Clone, Copy, PartialEq)]
pub enum ProcessRole {
    /// The target, or a process that the recipe selected.
    Root,
    Descendant,
}

pub struct ObservedProcess {
    pub id: ProcessId,
    pub role: ProcessRole,
    pub identity: ProcessIdentity,
    /// The status at the time that the policy was last applied.
    allowed_stat: Option<ProcessStat>,
    /// The threads at the last scan, by their id on the host.
    threads: HashMap<u32, ThreadCpuTime>,
    /// The process's CPU time at the last scan.
    scanned_cpu_ns: Option<u64>,
    run_queue_ns: Option<u64>,
}

impl ObservedProcess {
    pub fn new(app: &App, role: ProcessRole) -> Self {
        // Finding the ports takes milliseconds, which is too long for hundreds of descendants.
        let listen_ports = match role {
            #[cfg(target_os = "linux")]
            ProcessRole::Root => {
                let addresses = crate::os::inspect::list_listen_addresses(app.process.pid);
                addresses.iter().flatten().map(|address| address.port()).collect()
            }
            _ => Vec::new(),
        };
        Self {
            id: app.process,
            role,
            identity: ProcessIdentity { listen_ports, ..read_process_identity(app) },
            allowed_stat: ProcessStat::read(app.process.pid),
            threads: HashMap::new(),
            scanned_cpu_ns: None,
            run_queue_ns: None,
        }
    }

    /// Returns `false` if the process has executed a program that `policy` excludes.
    pub fn check_allowed(&mut self, policy: &AppPolicy) -> bool {
        let Some(stat) = ProcessStat::read(self.id.pid) else { return true };
        if self.allowed_stat.as_ref().is_none_or(|allowed| allowed.is_same_program(&stat)) {
            return true;
        }
        self.allowed_stat = Some(stat);
        find_allowed_app(policy, self.id.pid).is_some() || !is_alive(self.id)
    }

    /// Writes the values that are cheap to read. It writes nothing if the process has exited.
    pub fn write_usage(&self, writer: &mut ObservationWriter) -> io::Result<()> {
        let Some(usage) = read_process_usage(self.id) else { return Ok(()) };
        writer.write_identity(&self.identity)?;
        writer.write_record(&Observation::Usage(usage))
    }

    /// Also writes the values whose cost grows with the number of threads and handles. An idle
    /// descendant is written only at a segment's boundary.
    pub fn write_details(
        &mut self,
        writer: &mut ObservationWriter,
        is_boundary: bool,
    ) -> io::Result<()> {
        let Some(usage) = read_process_usage(self.id) else { return Ok(()) };
        let pid = self.id.pid;
        if usage.cpu_ns.is_none() || usage.cpu_ns != self.scanned_cpu_ns {
            self.scanned_cpu_ns = usage.cpu_ns;
            self.scan_threads();
        } else if self.role == ProcessRole::Descendant && !is_boundary {
            return Ok(());
        }
        let usage = ProcessUsage {
            threads: usage.threads.or(Some(self.threads.len() as u64)),
            handles: count_handles(pid),
            run_queue_ns: self.run_queue_ns,
            ..usage
        };
        writer.write_identity(&self.identity)?;
        writer.write_record(&Observation::Usage(usage))?;
        let threads = self.threads.values().cloned().collect();
        writer.write_thread_cpu(ThreadCpu { time_ms: usage.time_ms, pid, threads })
    }

    fn scan_threads(&mut self) {
        let pid = self.id.pid;
        let mut previous_threads = std::mem::take(&mut self.threads);
        for times in read_thread_times(pid) {
            let mut thread = previous_threads.remove(&times.thread_id).unwrap_or_else(|| {
                let (id, name) = read_thread_identity(pid, times.thread_id);
                ThreadCpuTime { id, name, ..ThreadCpuTime::default() }
            });
            thread.cpu_ns = times.cpu_ns;
            if let Some(run_queue_ns) = times.run_queue_ns {
                *self.run_queue_ns.get_or_insert(0) +=
                    run_queue_ns.saturating_sub(thread.run_queue_ns);
                thread.run_queue_ns = run_queue_ns;
            }
            self.threads.insert(times.thread_id, thread);
        }
    }
}
