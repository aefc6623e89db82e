//! Reads the values of the observation records: identities, CPU times and memory usage.

use std::os::windows::io::AsRawHandle;

use fleetcap_protocol::{
    model::{App, ProcessId, Timestamp},
    observations::{HostUsage, ProcessIdentity, ProcessUsage},
};
use windows_sys::Win32::{
    Foundation::FILETIME,
    System::{
        Diagnostics::ToolHelp::{
            CreateToolhelp32Snapshot, TH32CS_SNAPTHREAD, THREADENTRY32, Thread32First, Thread32Next,
        },
        Threading::{
            GetProcessHandleCount, GetThreadTimes, OpenThread, PROCESS_NAME_WIN32,
            QueryFullProcessImageNameW, THREAD_QUERY_LIMITED_INFORMATION,
        },
    },
};

use super::counters::{read_host_counters, read_memory_counters};
use crate::os::{
    ThreadTimes,
    windows::{
        ffi::{check_bool, decode_wide, filetime_to_ticks, into_owned_handle, size_of_u32},
        stat::ProcessHandle,
    },
};

const NANOSECONDS_PER_TICK: u64 = 100;

pub fn read_process_identity(app: &App) -> ProcessIdentity {
    let read_executable = || {
        let process = ProcessHandle::open(app.process, 0).ok()?;
        let (handle, mut path) = (process.handle.as_raw_handle(), [0; 1024]);
        let mut length = path.len() as u32;
        let result = unsafe {
            QueryFullProcessImageNameW(handle, PROCESS_NAME_WIN32, path.as_mut_ptr(), &mut length)
        };
        check_bool(result).ok().map(|()| decode_wide(&path))
    };
    ProcessIdentity {
        pid: app.process.pid,
        namespace_pid: app.process.pid,
        name: app.name.clone(),
        runtime: app.runtime,
        executable: read_executable(),
        listen_ports: Vec::new(),
    }
}

/// Returns `None` if the process has exited. `threads` and `handles` are left unknown.
pub fn read_process_usage(id: ProcessId) -> Option<ProcessUsage> {
    let process = ProcessHandle::open(id, 0).ok()?;
    let memory = read_memory_counters(&process).ok();
    Some(ProcessUsage {
        time_ms: Timestamp::now().0,
        pid: id.pid,
        cpu_ns: Some(process.cpu_ticks * NANOSECONDS_PER_TICK),
        rss_bytes: memory.map(|memory| memory.WorkingSetSize as u64),
        anonymous_bytes: memory.map(|memory| memory.PagefileUsage as u64),
        ..ProcessUsage::default()
    })
}

pub fn count_handles(pid: u32) -> Option<u64> {
    let (process, mut count) = (ProcessHandle::from_pid(pid, 0).ok()?, 0);
    let result = unsafe { GetProcessHandleCount(process.handle.as_raw_handle(), &mut count) };
    check_bool(result).ok().map(|()| count.into())
}

/// The times advance by the clock interrupt's period, which is 15.6 ms by default.
pub fn read_thread_times(pid: u32) -> Vec<ThreadTimes> {
    let snapshot = unsafe { into_owned_handle(CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0)) };
    let Ok(snapshot) = snapshot else { return Vec::new() };
    let entries = (0..).map_while(|index| {
        let read_entry = if index == 0 { Thread32First } else { Thread32Next };
        let mut entry =
            THREADENTRY32 { dwSize: size_of_u32::<THREADENTRY32>(), ..Default::default() };
        (unsafe { read_entry(snapshot.as_raw_handle(), &mut entry) } != 0).then_some(entry)
    });
    let read_times = |THREADENTRY32 { th32ThreadID: thread_id, .. }| {
        let rights = THREAD_QUERY_LIMITED_INFORMATION;
        let thread = unsafe { into_owned_handle(OpenThread(rights, 0, thread_id)) }.ok()?;
        let [mut created, mut exited, mut kernel, mut user] = [FILETIME::default(); 4];
        let handle = thread.as_raw_handle();
        check_bool(unsafe {
            GetThreadTimes(handle, &mut created, &mut exited, &mut kernel, &mut user)
        })
        .ok()?;
        let cpu_ns = (filetime_to_ticks(kernel) + filetime_to_ticks(user)) * NANOSECONDS_PER_TICK;
        Some(ThreadTimes { thread_id, cpu_ns, run_queue_ns: None })
    };
    entries.filter(|entry| entry.th32OwnerProcessID == pid).filter_map(read_times).collect()
}

/// Returns the thread's id, and no name: Windows Server 2016 does not export the function for that
/// from kernel32.
pub fn read_thread_identity(_pid: u32, thread_id: u32) -> (u64, Option<String>) {
    (thread_id.into(), None)
}

/// `steal_ns` and `excluded_ns` are left 0.
pub fn read_host_usage() -> Option<HostUsage> {
    Some(HostUsage {
        time_ms: Timestamp::now().0,
        cores: std::thread::available_parallelism().ok()?.get() as f64,
        busy_ns: read_host_counters().cpu?.as_nanos() as u64,
        ..HostUsage::default()
    })
}
