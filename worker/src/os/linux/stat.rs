//! Identifies processes from `/proc/PID/stat`.

use std::{fs, time::Duration};

use fleetcap_protocol::model::ProcessId;

#[derive(Debug, Clone)]
pub struct ProcessStat {
    pub id: ProcessId,
    /// The `comm` value, which the kernel truncates to 15 bytes.
    pub name: String,
    pub parent_pid: u32,
    pub group_id: u32,
    pub session_id: u32,
    pub is_kernel_thread: bool,
    /// User and system CPU time, in clock ticks.
    pub cpu_ticks: u64,
    pub thread_count: u64,
    pub resident_pages: u64,
    /// `startcode`, `endcode` and `startstack`, which change when the process executes a program.
    image_addresses: [Option<u64>; 3],
}

impl ProcessStat {
    /// Lists all live processes except kernel threads.
    pub fn list_all() -> impl Iterator<Item = Self> {
        list_pids().filter_map(Self::read).filter(|stat| !stat.is_kernel_thread)
    }

    /// Returns `None` if `pid` does not exist or is a zombie.
    pub fn read(pid: u32) -> Option<Self> {
        Self::read_file(pid, &format!("/proc/{pid}/stat"))
    }

    /// Like [`Self::read`], but the name and the CPU time are those of one thread.
    pub fn read_thread(pid: u32, thread_id: u32) -> Option<Self> {
        Self::read_file(thread_id, &format!("/proc/{pid}/task/{thread_id}/stat"))
    }

    pub fn get_cpu_time(&self) -> Duration {
        ticks_to_duration(self.cpu_ticks)
    }

    /// Returns whether both describe one process, which executed no program in between.
    pub fn is_same_program(&self, other: &Self) -> bool {
        let has_same_image = self.image_addresses == other.image_addresses
            || self.is_exiting()
            || other.is_exiting();
        self.id == other.id && self.name == other.name && has_same_image
    }

    /// The addresses are 0 once the first thread has released the process's memory.
    fn is_exiting(&self) -> bool {
        self.image_addresses == [Some(0); 3]
    }

    fn read_file(pid: u32, path: &str) -> Option<Self> {
        const KERNEL_THREAD_FLAG: u64 = 0x0020_0000;
        let text = String::from_utf8_lossy_owned(fs::read(path).ok()?);
        let fields = StatFields::parse(&text)?;
        let parse_field = |number| fields.parse_field(number);
        let thread_count = parse_field(20)?;
        // A process whose first thread has exited looks like a zombie while the others run.
        if fields.is_zombie() && thread_count <= 1 {
            return None;
        }
        Some(Self {
            id: ProcessId { pid, started: parse_field(22)? },
            name: fields.name.to_owned(),
            parent_pid: parse_field(4)? as u32,
            group_id: parse_field(5)? as u32,
            session_id: parse_field(6)? as u32,
            is_kernel_thread: parse_field(9)? & KERNEL_THREAD_FLAG != 0,
            cpu_ticks: parse_field(14)? + parse_field(15)?,
            thread_count,
            resident_pages: parse_field(24)?,
            image_addresses: [26, 27, 28].map(parse_field),
        })
    }
}

struct StatFields<'a> {
    name: &'a str,
    /// The fields after the name, of which the first is the state.
    values: Vec<&'a str>,
}

impl<'a> StatFields<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        // The name may itself contain spaces and parentheses.
        let (name, rest) = text.split_once('(')?.1.rsplit_once(") ")?;
        Some(Self { name, values: rest.trim_end().split(' ').collect() })
    }

    /// Fields are numbered as in proc(5).
    fn parse_field(&self, number: usize) -> Option<u64> {
        self.values.get(number - 3)?.parse().ok()
    }

    fn is_zombie(&self) -> bool {
        matches!(self.values[0], "Z" | "X")
    }
}

/// Returns the wait status of `process` if it has exited, and its parent has not reaped it yet.
pub(super) fn read_zombie_wait_status(process: ProcessId) -> Option<i32> {
    let text = String::from_utf8_lossy_owned(fs::read(format!("/proc/{}/stat", process.pid)).ok()?);
    let fields = StatFields::parse(&text)?;
    let is_same_process = fields.parse_field(22) == Some(process.started);
    fields.parse_field(52).filter(|_| is_same_process && fields.is_zombie())?.try_into().ok()
}

/// `/proc` counts hundredths of a second on every architecture that Rust builds for.
pub(super) fn ticks_to_duration(ticks: u64) -> Duration {
    Duration::from_millis(ticks * 10)
}

pub fn find_process_id(pid: u32) -> Option<ProcessId> {
    ProcessStat::read(pid).map(|stat| stat.id)
}

pub fn is_alive(process: ProcessId) -> bool {
    find_process_id(process.pid) == Some(process)
}

pub fn list_pids() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}
