//! Reads the resource usage of a process or of the host.

use std::{io, os::windows::io::AsRawHandle};

use fleetcap_protocol::model::ProcessId;
use windows_sys::Win32::{
    Foundation::FILETIME,
    System::{
        ProcessStatus::{
            K32GetPerformanceInfo, K32GetProcessMemoryInfo, PERFORMANCE_INFORMATION,
            PROCESS_MEMORY_COUNTERS,
        },
        Threading::{GetProcessIoCounters, GetSystemTimes, IO_COUNTERS},
    },
};

use super::usage::count_handles;
use crate::os::{
    ProcessStat, ResourceCounters,
    windows::{
        ffi::{check_bool, filetime_to_ticks, size_of_u32, ticks_to_duration},
        stat::ProcessHandle,
    },
};

/// Returns `None` if the process has exited. The I/O counters include pipes and devices.
pub fn read_process_counters(id: ProcessId) -> Option<ResourceCounters> {
    let process = ProcessHandle::open(id, 0).ok()?;
    let (handle, mut io) = (process.handle.as_raw_handle(), IO_COUNTERS::default());
    let io = check_bool(unsafe { GetProcessIoCounters(handle, &mut io) }).ok().map(|()| io);
    Some(ResourceCounters {
        cpu: Some(ticks_to_duration(process.cpu_ticks)),
        resident_bytes: read_memory_counters(&process)
            .ok()
            .map(|memory| memory.WorkingSetSize as u64),
        threads: ProcessStat::read(id.pid).map(|stat| stat.thread_count),
        handles: count_handles(id.pid),
        read_bytes: io.map(|io| io.ReadTransferCount),
        written_bytes: io.map(|io| io.WriteTransferCount),
    })
}

pub fn read_host_counters() -> ResourceCounters {
    let [mut idle, mut kernel, mut user] = [FILETIME::default(); 3];
    let times_result = check_bool(unsafe { GetSystemTimes(&mut idle, &mut kernel, &mut user) });
    // The kernel's time includes the idle time.
    let busy = (filetime_to_ticks(kernel) + filetime_to_ticks(user))
        .saturating_sub(filetime_to_ticks(idle));
    let host = read_performance_info().ok();
    let count_used_pages =
        |host: PERFORMANCE_INFORMATION| host.PhysicalTotal - host.PhysicalAvailable;
    ResourceCounters {
        cpu: times_result.ok().map(|()| ticks_to_duration(busy)),
        resident_bytes: host.map(|host| (count_used_pages(host) * host.PageSize) as u64),
        threads: host.map(|host| host.ThreadCount.into()),
        handles: host.map(|host| host.HandleCount.into()),
        read_bytes: None,
        written_bytes: None,
    }
}

pub struct MemoryUsage {
    /// Committed memory, resident or in the page file.
    pub used_bytes: u64,
    /// The host's remaining commit capacity. A limit on the process's job object is ignored.
    pub headroom_bytes: u64,
}

impl MemoryUsage {
    pub fn from_pid(pid: u32) -> io::Result<Self> {
        let (process_memory, host) =
            (read_memory_counters(&ProcessHandle::from_pid(pid, 0)?)?, read_performance_info()?);
        let pages = host.CommitLimit.saturating_sub(host.CommitTotal);
        Ok(Self {
            used_bytes: process_memory.PagefileUsage as u64,
            headroom_bytes: (pages * host.PageSize) as u64,
        })
    }
}

pub(super) fn read_memory_counters(process: &ProcessHandle) -> io::Result<PROCESS_MEMORY_COUNTERS> {
    let (mut memory, length) = (Default::default(), size_of_u32::<PROCESS_MEMORY_COUNTERS>());
    check_bool(unsafe {
        K32GetProcessMemoryInfo(process.handle.as_raw_handle(), &mut memory, length)
    })?;
    Ok(memory)
}

fn read_performance_info() -> io::Result<PERFORMANCE_INFORMATION> {
    let mut host = PERFORMANCE_INFORMATION::default();
    check_bool(unsafe {
        K32GetPerformanceInfo(&mut host, size_of_u32::<PERFORMANCE_INFORMATION>())
    })?;
    Ok(host)
}
