//! Reads the values of the observation records: identities, CPU times and memory usage.

use std::{fs, io::Read};

use fleetcap_protocol::{
    model::{App, ProcessId, Timestamp},
    observations::{HostUsage, ProcessIdentity, ProcessUsage},
};
use rustix::fs::{Mode, OFlags, openat};

use super::{counters::read_host_cpu_times, root::open_handle, status::ProcTable};
use crate::os::{
    ProcessStat, ThreadTimes, is_alive, linux::ffi::read_process_cpu_time, sanitize_name,
};

pub fn read_process_identity(app: &App) -> ProcessIdentity {
    let pid = app.process.pid;
    let namespace_pid = ProcTable::read_status(pid).unwrap_or_default().get_namespace_pid();
    ProcessIdentity {
        pid,
        namespace_pid: namespace_pid.map_or(pid, |pid| pid as u32),
        name: app.name.clone(),
        runtime: app.runtime,
        executable: read_executable_path(pid),
        listen_ports: Vec::new(),
    }
}

/// Returns `None` if `process` has exited. `handles` and `run_queue_ns` are left unknown.
pub fn read_process_usage(process: ProcessId) -> Option<ProcessUsage> {
    let (time_ms, cpu) = (Timestamp::now().0, read_process_cpu_time(process.pid));
    let status = ProcTable::read_status(process.pid).ok()?;
    let swapped_bytes = status.get_size_bytes("VmSwap").unwrap_or(0);
    // The liveness check is last, to confirm that the pid was not reused during the reads.
    is_alive(process).then(|| ProcessUsage {
        time_ms,
        pid: process.pid,
        cpu_ns: cpu.map(|cpu| cpu.as_nanos() as u64),
        rss_bytes: status.get_size_bytes("VmRSS"),
        anonymous_bytes: status.get_size_bytes("RssAnon").map(|bytes| bytes + swapped_bytes),
        threads: status.get_number("Threads"),
        ..ProcessUsage::default()
    })
}

pub fn count_handles(pid: u32) -> Option<u64> {
    let path = format!("/proc/{pid}/fd");
    // Since Linux 6.2, the directory's size is the count, which avoids listing every socket.
    match fs::metadata(&path).ok()?.len() {
        0 => fs::read_dir(path).ok().map(|entries| entries.count() as u64),
        count => Some(count),
    }
}

pub fn read_thread_times(pid: u32) -> Vec<ThreadTimes> {
    let path = format!("/proc/{pid}/task");
    let (Ok(directory), Ok(entries)) = (open_handle(&path), fs::read_dir(&path)) else {
        return Vec::new();
    };
    let read_schedstat = |thread_id: u32| {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let file = openat(&directory, format!("{thread_id}/schedstat"), flags, Mode::empty());
        let mut buffer = [0; 64];
        let length = fs::File::from(file.ok()?).read(&mut buffer).ok()?;
        let mut numbers = str::from_utf8(&buffer[..length]).ok()?.split(' ').flat_map(str::parse);
        let cpu_ns = numbers.next().filter(|&cpu_ns| cpu_ns > 0)?;
        Some(ThreadTimes { thread_id, cpu_ns, run_queue_ns: numbers.next() })
    };
    // A kernel without scheduler statistics has only clock ticks.
    let read_stat = |thread_id: u32| {
        let cpu_ns = ProcessStat::read_thread(pid, thread_id)?.get_cpu_time().as_nanos() as u64;
        Some(ThreadTimes { thread_id, cpu_ns, run_queue_ns: None })
    };
    let thread_ids = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    thread_ids.filter_map(|id| read_schedstat(id).or_else(|| read_stat(id))).collect()
}

/// Returns the thread's id in the process's own pid namespace, and its name.
pub fn read_thread_identity(pid: u32, thread_id: u32) -> (u64, Option<String>) {
    let directory = format!("/proc/{pid}/task/{thread_id}");
    let status = ProcTable::read(format!("{directory}/status")).unwrap_or_default();
    let read_name = |directory: &str| {
        let name = String::from_utf8_lossy_owned(fs::read(format!("{directory}/comm")).ok()?);
        Some(name.trim_end().to_owned())
    };
    // A thread inherits the process's title, which may contain secrets.
    let replace_title = |name: String| {
        if read_name(&format!("/proc/{pid}")).is_some_and(|process_name| process_name != name) {
            return Some(name);
        }
        let path = read_executable_path(pid)?;
        let file_name = path.rsplit('/').next()?;
        Some(if file_name.starts_with(&name) { name } else { file_name.to_owned() })
    };
    let name = read_name(&directory).and_then(replace_title).map(|name| sanitize_name(&name));
    (status.get_namespace_pid().unwrap_or(thread_id.into()), name)
}

fn read_executable_path(pid: u32) -> Option<String> {
    let path = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    Some(path.to_string_lossy().trim_end_matches(" (deleted)").to_owned())
}

/// `excluded_ns` is left 0.
pub fn read_host_usage() -> Option<HostUsage> {
    let times = read_host_cpu_times()?;
    Some(HostUsage {
        time_ms: Timestamp::now().0,
        cores: times.core_count as f64,
        busy_ns: times.busy.as_nanos() as u64,
        steal_ns: times.steal.as_nanos() as u64,
        excluded_ns: 0,
    })
}
