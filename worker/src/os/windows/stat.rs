//! Identifies processes by pid and creation time.

use std::{
    io,
    os::windows::io::{AsRawHandle, OwnedHandle},
    time::Duration,
};

use fleetcap_protocol::model::ProcessId;
use windows_sys::Win32::{
    Foundation::{FILETIME, WAIT_TIMEOUT},
    System::{
        Diagnostics::ToolHelp::{
            CreateToolhelp32Snapshot, PROCESSENTRY32W, Process32FirstW, Process32NextW,
            TH32CS_SNAPPROCESS,
        },
        Threading::{
            GetProcessTimes, OpenProcess, PROCESS_QUERY_LIMITED_INFORMATION, PROCESS_SYNCHRONIZE,
            WaitForSingleObject,
        },
    },
};

use super::ffi::{
    check_bool, decode_wide, filetime_to_ticks, into_owned_handle, size_of_u32, ticks_to_duration,
};

#[derive(Debug, Clone)]
pub struct ProcessStat {
    pub id: ProcessId,
    /// The executable's file name, without `.exe`.
    pub name: String,
    /// The parent may have exited, and another process may have its pid.
    pub parent_pid: u32,
    pub thread_count: u64,
    cpu_ticks: u64,
}

impl ProcessStat {
    /// Lists all accessible live processes except the kernel's.
    pub fn list_all() -> impl Iterator<Item = Self> {
        const SYSTEM_PID: u32 = 4;
        list_process_entries()
            .filter(|entry| entry.th32ProcessID > SYSTEM_PID)
            .filter_map(Self::from_entry)
    }

    pub fn read(pid: u32) -> Option<Self> {
        list_process_entries().find(|entry| entry.th32ProcessID == pid).and_then(Self::from_entry)
    }

    pub fn get_cpu_time(&self) -> Duration {
        ticks_to_duration(self.cpu_ticks)
    }

    /// A Windows process cannot execute another program.
    pub fn is_same_program(&self, other: &Self) -> bool {
        self.id == other.id
    }

    fn from_entry(entry: PROCESSENTRY32W) -> Option<Self> {
        let mut name = decode_wide(&entry.szExeFile);
        if name.to_ascii_lowercase().ends_with(".exe") {
            name.truncate(name.len() - ".exe".len());
        }
        let process = ProcessHandle::from_pid(entry.th32ProcessID, 0).ok()?;
        Some(Self {
            id: process.id,
            name,
            parent_pid: entry.th32ParentProcessID,
            cpu_ticks: process.cpu_ticks,
            thread_count: entry.cntThreads.into(),
        })
    }
}

fn list_process_entries() -> impl Iterator<Item = PROCESSENTRY32W> {
    let snapshot =
        unsafe { into_owned_handle(CreateToolhelp32Snapshot(TH32CS_SNAPPROCESS, 0)) }.ok();
    let mut is_first = true;
    std::iter::from_fn(move || {
        let read_entry =
            if std::mem::take(&mut is_first) { Process32FirstW } else { Process32NextW };
        let mut entry =
            PROCESSENTRY32W { dwSize: size_of_u32::<PROCESSENTRY32W>(), ..Default::default() };
        (unsafe { read_entry(snapshot.as_ref()?.as_raw_handle(), &mut entry) } != 0)
            .then_some(entry)
    })
}

pub fn find_process_id(pid: u32) -> Option<ProcessId> {
    ProcessHandle::from_pid(pid, 0).ok().map(|process| process.id)
}

pub fn is_alive(process: ProcessId) -> bool {
    find_process_id(process.pid) == Some(process)
}

/// An open process. Its pid cannot be reused while the handle is open.
pub(super) struct ProcessHandle {
    pub handle: OwnedHandle,
    pub id: ProcessId,
    /// User and kernel CPU time, in units of 100 ns.
    pub cpu_ticks: u64,
}

impl ProcessHandle {
    /// Fails unless the process with the pid and creation time in `id` is alive.
    pub fn open(id: ProcessId, rights: u32) -> io::Result<Self> {
        let process = Self::from_pid(id.pid, rights)?;
        if process.id == id { Ok(process) } else { Err(io::ErrorKind::NotFound.into()) }
    }

    pub fn from_pid(pid: u32, rights: u32) -> io::Result<Self> {
        let rights = rights | PROCESS_QUERY_LIMITED_INFORMATION | PROCESS_SYNCHRONIZE;
        let handle = unsafe { into_owned_handle(OpenProcess(rights, 0, pid)) }?;
        let [mut created, mut exited, mut kernel, mut user] = [FILETIME::default(); 4];
        let raw = handle.as_raw_handle();
        check_bool(unsafe {
            GetProcessTimes(raw, &mut created, &mut exited, &mut kernel, &mut user)
        })?;
        let id = ProcessId { pid, started: filetime_to_ticks(created) };
        let process =
            Self { handle, id, cpu_ticks: filetime_to_ticks(kernel) + filetime_to_ticks(user) };
        if process.wait_for_exit(0) { Err(io::ErrorKind::NotFound.into()) } else { Ok(process) }
    }

    pub fn wait_for_exit(&self, timeout_ms: u32) -> bool {
        unsafe { WaitForSingleObject(self.handle.as_raw_handle(), timeout_ms) != WAIT_TIMEOUT }
    }
}
