//! Reads the resource usage of a process or of the host.

use std::{fs, time::Duration};

use fleetcap_protocol::model::ProcessId;

use super::{status::ProcTable, usage::count_handles};
use crate::os::{ProcessStat, ResourceCounters, linux::stat::ticks_to_duration};

/// Returns `None` if `process` has exited. The I/O counters cover only storage.
pub fn read_process_counters(process: ProcessId) -> Option<ResourceCounters> {
    let pid = process.pid;
    let status = ProcTable::read_status(pid).unwrap_or_default();
    let io = ProcTable::read(format!("/proc/{pid}/io")).unwrap_or_default();
    let handles = count_handles(pid);
    // Read last, to confirm that the pid was not reused during the reads above.
    let stat = ProcessStat::read(pid).filter(|stat| stat.id == process)?;
    Some(ResourceCounters {
        cpu: Some(stat.get_cpu_time()),
        resident_bytes: status.get_size_bytes("VmRSS"),
        threads: Some(stat.thread_count),
        handles,
        read_bytes: io.get_number("read_bytes"),
        written_bytes: io.get_number("write_bytes"),
    })
}

pub fn read_host_counters() -> ResourceCounters {
    let read_table = |path| ProcTable::read(path).unwrap_or_default();
    let (memory, paging) = (read_table("/proc/meminfo"), read_table("/proc/vmstat"));
    let read_field = |path, index| {
        fs::read_to_string(path).ok()?.split([' ', '\t', '/']).nth(index)?.parse().ok()
    };
    let total_and_available =
        memory.get_size_bytes("MemTotal").zip(memory.get_size_bytes("MemAvailable"));
    ResourceCounters {
        cpu: read_host_cpu_times().map(|times| times.busy),
        resident_bytes: total_and_available.map(|(total, free)| total.saturating_sub(free)),
        threads: read_field("/proc/loadavg", 4),
        handles: read_field("/proc/sys/fs/file-nr", 0),
        read_bytes: paging.get_size_bytes("pgpgin"),
        written_bytes: paging.get_size_bytes("pgpgout"),
    }
}

/// The times since boot, summed over cores.
pub(super) struct HostCpuTimes {
    pub core_count: usize,
    pub busy: Duration,
    pub steal: Duration,
}

pub(super) fn read_host_cpu_times() -> Option<HostCpuTimes> {
    let table = ProcTable::read("/proc/stat").ok()?;
    let [user, nice, system, _idle, _iowait, irq, softirq, steal, ..] =
        table.get_numbers("cpu").collect::<Vec<_>>()[..]
    else {
        return None;
    };
    Some(HostCpuTimes {
        // The first such line is the total.
        core_count: table.count_lines_with_prefix("cpu") - 1,
        busy: ticks_to_duration(user + nice + system + irq + softirq),
        steal: ticks_to_duration(steal),
    })
}
