//! Tracks the processes and threads of a trace. Windows reuses ids, so each lifetime has an index.

use rustc_hash::FxHashMap;

use super::{clr::ClrState, code::CodeMap};
use crate::read::RuntimeStats;

pub(super) type ProcessIndex = u32;
pub(super) type ThreadIndex = u32;

/// Has the kernel's images, and the samples of interrupts on an idle processor.
pub(super) const IDLE_PID: u32 = 0;
const MAX_NAME_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct ProcessTable {
    pub processes: Vec<Process>,
    pub threads: Vec<Thread>,
    /// The approximate memory use in bytes. Callers add what they store in a process.
    pub memory_size: usize,
    /// The latest lifetime of each id.
    process_indexes: FxHashMap<u32, ProcessIndex>,
    thread_indexes: FxHashMap<u32, ThreadIndex>,
}

#[derive(Default)]
pub(super) struct Process {
    pub pid: u32,
    pub image_name: Option<String>,
    pub application_pool: Option<String>,
    pub images: CodeMap,
    pub methods: CodeMap,
    /// `None` if the process has neither the CLR's image nor its events.
    pub clr: Option<Box<ClrState>>,
    /// `None` until the process has a measurement other than a stack weight.
    pub stats: Option<Box<RuntimeStats>>,
}

#[derive(Default)]
pub(super) struct Thread {
    pub id: u32,
    /// Without an opening rundown, this is unknown until a later event has it.
    pub process: Option<ProcessIndex>,
    pub name: Option<String>,
    /// When the thread left a processor to wait.
    pub wait_start_ticks: Option<i64>,
    /// The thread that ended the wait, or `Some(None)` for an interrupt.
    pub readied_by: Option<Option<ThreadIndex>>,
}

impl ProcessTable {
    pub fn start_process(&mut self, pid: u32) -> ProcessIndex {
        // This includes the process's statistics and its CLR state.
        self.memory_size += 2048;
        self.processes.push(Process { pid, ..Process::default() });
        let index = self.processes.len() as ProcessIndex - 1;
        self.process_indexes.insert(pid, index);
        index
    }

    pub fn get_process_index(&mut self, pid: u32) -> ProcessIndex {
        self.process_indexes.get(&pid).copied().unwrap_or_else(|| self.start_process(pid))
    }

    pub fn get_process_mut(&mut self, pid: u32) -> &mut Process {
        let index = self.get_process_index(pid);
        &mut self.processes[index as usize]
    }

    pub fn start_thread(&mut self, id: u32) -> ThreadIndex {
        // This includes the thread's name and its entry in the weight table.
        self.memory_size += 512;
        let process = (id == 0).then(|| self.get_process_index(IDLE_PID));
        self.threads.push(Thread { id, process, ..Thread::default() });
        let index = self.threads.len() as ThreadIndex - 1;
        self.thread_indexes.insert(id, index);
        index
    }

    #[inline]
    pub fn get_thread_index(&mut self, id: u32) -> ThreadIndex {
        self.thread_indexes.get(&id).copied().unwrap_or_else(|| self.start_thread(id))
    }

    /// Also assigns the thread to `pid` if its process is unknown.
    #[inline]
    pub fn get_thread_in_process(&mut self, id: u32, pid: u32) -> ThreadIndex {
        let index = self.get_thread_index(id);
        if self.threads[index as usize].process.is_none() && pid != u32::MAX {
            self.threads[index as usize].process = Some(self.get_process_index(pid));
        }
        index
    }

    #[inline]
    pub fn get_thread_mut(&mut self, index: ThreadIndex) -> &mut Thread {
        &mut self.threads[index as usize]
    }
}

impl Process {
    pub fn get_name(&self) -> Option<&str> {
        match self.pid {
            IDLE_PID => Some("[interrupts]"),
            _ => self.application_pool.as_deref().or(self.image_name.as_deref()),
        }
    }

    pub fn get_stats_mut(&mut self) -> &mut RuntimeStats {
        self.stats.get_or_insert_default()
    }
}

/// Returns `None` for an empty name.
pub(super) fn truncate_name(name: &str) -> Option<String> {
    (!name.is_empty()).then(|| name[..name.floor_char_boundary(MAX_NAME_BYTES)].to_owned())
}
