//! The processes and threads that have events, maintained from the kernel's records.
//!
//! Invariant: a thread's samples are accepted from one attachment. A thread that starts while its
//! creator is being attached can have both inherited events and its own.

use std::{collections::hash_map::Entry, sync::Arc};

use linux_perf_event_reader::{CommOrExecRecord, ForkOrExitRecord, Mmap2FileId, Mmap2Record};
use rustc_hash::FxHashMap;

use crate::{
    address_space::{AddressSpace, Mapping},
    attachments::AttachmentId,
    inspector::{ProcessInspector, ProcessOrigin},
    module::{ModuleCache, ModuleSource},
    off_cpu::WaitTracker,
    proc_files,
    recording::ThreadLabel,
};

#[derive(Clone)]
pub enum Admission {
    /// The inspector is asked at the first sample, which most short-lived processes never have.
    Pending(ProcessOrigin),
    Allowed {
        name: String,
    },
    Denied,
}

impl Admission {
    /// Returns an admission that is allowed only after the inspector has been asked again.
    pub fn to_unverified(&self) -> Self {
        match self {
            Self::Allowed { name } => Self::Pending(ProcessOrigin::Fork(name.clone())),
            admission => admission.clone(),
        }
    }
}

pub struct Process {
    pub admission: Admission,
    /// Shared with the parent until either maps more code.
    pub address_space: Arc<AddressSpace>,
    /// The process that the inspector listed: this one, or an ancestor.
    pub listed_pid: u32,
    /// The process that forked this one, or this one if it was listed.
    pub parent_pid: u32,
    pub threads: FxHashMap<u32, Thread>,
}

impl Process {
    pub fn resolve_admission(&mut self, pid: u32, inspector: &dyn ProcessInspector) {
        if let Admission::Pending(origin) = &self.admission {
            self.admission = match inspector.identify_process(pid, origin, self.parent_pid) {
                Some(name) => Admission::Allowed { name },
                None => Admission::Denied,
            };
        }
    }
}

pub struct Thread {
    pub attachment: AttachmentId,
    pub name: Option<String>,
    /// Created at the first sample, and again after the thread is renamed.
    pub label: Option<Arc<ThreadLabel>>,
    pub sampled_cpu_ns: u64,
    /// The CPUs whose event has produced a sample since its period was set.
    pub sampled_cpus: Vec<u32>,
    pub waits: WaitTracker,
}

impl Thread {
    pub fn new(attachment: AttachmentId, name: Option<String>) -> Self {
        Self {
            attachment,
            name,
            label: None,
            sampled_cpu_ns: 0,
            sampled_cpus: Vec::new(),
            waits: WaitTracker::default(),
        }
    }

    pub fn resolve_label(&mut self, pid: u32, tid: u32, process_name: &str) -> Arc<ThreadLabel> {
        let create_label = || {
            // The first thread's name may be a process title, which can contain secrets.
            let thread_name = self.name.as_deref().filter(|_| tid != pid).unwrap_or(process_name);
            Arc::new(ThreadLabel {
                pid,
                tid: proc_files::read_namespace_id(tid).unwrap_or(tid),
                process_name: process_name.to_owned(),
                thread_name: thread_name.to_owned(),
            })
        };
        self.label.get_or_insert_with(create_label).clone()
    }
}

#[derive(Default)]
pub struct ProcessTable {
    pub processes: FxHashMap<u32, Process>,
    pub modules: ModuleCache,
}

impl ProcessTable {
    pub fn get_thread_mut(&mut self, pid: u32, tid: u32) -> Option<&mut Thread> {
        self.processes.get_mut(&pid)?.threads.get_mut(&tid)
    }

    pub fn handle_fork(&mut self, record: &ForkOrExitRecord) {
        let [pid, tid, parent_pid, parent_tid] =
            [record.pid, record.tid, record.ppid, record.ptid].map(i32::cast_unsigned);
        let Some(parent) = self.processes.get(&parent_pid) else { return };
        let Some(creator) = parent.threads.get(&parent_tid) else { return };
        // The name of a first thread is not inherited, because it may be a process title.
        let name = creator.name.clone().filter(|_| parent_tid != parent_pid);
        let thread = Thread::new(creator.attachment, name);
        let child = Process {
            admission: parent.admission.to_unverified(),
            address_space: parent.address_space.clone(),
            listed_pid: parent.listed_pid,
            parent_pid,
            threads: FxHashMap::default(),
        };
        self.processes.entry(pid).or_insert(child).threads.entry(tid).or_insert(thread);
    }

    pub fn handle_exit(&mut self, record: &ForkOrExitRecord) -> Option<Thread> {
        let Entry::Occupied(mut process) = self.processes.entry(record.pid.cast_unsigned()) else {
            return None;
        };
        let thread = process.get_mut().threads.remove(&record.tid.cast_unsigned());
        if process.get().threads.is_empty() {
            process.remove();
        }
        thread
    }

    pub fn handle_name_change(&mut self, record: &CommOrExecRecord) {
        let (pid, tid) = (record.pid.cast_unsigned(), record.tid.cast_unsigned());
        let Some(process) = self.processes.get_mut(&pid) else { return };
        let name = String::from_utf8_lossy(&record.name.as_slice()).into_owned();
        if record.is_execve {
            // The calling thread is the only one left, and its tid has become the pid.
            let caller = process
                .threads
                .remove(&pid)
                .or_else(|| std::mem::take(&mut process.threads).into_values().next());
            let caller = caller.map(|thread| Thread { name: None, label: None, ..thread });
            process.threads = caller.map(|thread| (pid, thread)).into_iter().collect();
            process.address_space = Arc::default();
            process.admission = Admission::Pending(ProcessOrigin::Exec(name));
        } else if let Some(thread) = process.threads.get_mut(&tid) {
            (thread.name, thread.label) = (Some(name), None);
        }
    }

    pub fn handle_mapping(&mut self, record: &Mmap2Record) {
        let Some(process) = self.processes.get_mut(&record.pid.cast_unsigned()) else { return };
        let Mmap2FileId::InodeAndVersion(file) = &record.file_id else { return };
        let source = ModuleSource::from_mapping(
            &String::from_utf8_lossy(&record.path.as_slice()),
            (file.major, file.minor),
            file.inode,
        );
        Arc::make_mut(&mut process.address_space).insert_mapping(Mapping {
            range: record.address..record.address.saturating_add(record.length),
            file_offset: record.page_offset,
            module: self.modules.intern_module(source),
        });
    }
}
