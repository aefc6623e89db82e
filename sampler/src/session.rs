//! Attaches to the listed processes, and adds the kernel's records to the current recording.
//!
//! Invariant: the stack of a process that the inspector denies is never read.
//! Invariant: every recorded CPU sample represents one nominal period.

use std::{collections::hash_map::Entry, io, sync::Arc};

use linux_perf_event_reader::{
    ContextSwitchRecord, EventRecord, ForkOrExitRecord, RawEventRecord, SampleRecord,
    TaskWasPreempted,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    access::Access,
    address_space::AddressSpace,
    attachments::{AttachError, Attachment, Attachments},
    config::Config,
    event::{EventKind, read_clock_ns},
    inspector::{OpenFile, ProcessInspector, ProcessOrigin},
    module::FileAccess,
    proc_files,
    processes::{Admission, Process, ProcessTable, Thread},
    recording::Recording,
    ring_buffers::RingBuffers,
    short_tasks::{MAX_SHORT_TASK_PERIODS, PeriodController},
    unwind::{ProcessView, Unwinder},
};

/// The interval between scans for processes and threads that have no events.
const SCAN_INTERVAL_NS: u64 = 2_000_000_000;
/// The interval when an attachment is stale.
const URGENT_SCAN_INTERVAL_NS: u64 = 500_000_000;
/// A thread that starts between the listing and the attachment of its creator needs another scan.
const STARTUP_SCAN_DELAY_NS: u64 = 50_000_000;

pub struct Session {
    ring_buffers: RingBuffers,
    tracker: Tracker,
    last_scan_ns: u64,
    next_scan_ns: u64,
}

/// The state that records change.
struct Tracker {
    inspector: Arc<dyn ProcessInspector>,
    period_ns: u64,
    attachments: Attachments,
    table: ProcessTable,
    unwinder: Unwinder,
    recording: Recording,
    /// Whether the next scan must rebuild `table` from `/proc`.
    has_lost_records: bool,
}

impl Session {
    /// Creates a session without attachments. `scan_processes` adds them.
    pub fn new(
        config: Config,
        access: Access,
        inspector: Arc<dyn ProcessInspector>,
        open_file: OpenFile,
        ring_buffers: RingBuffers,
    ) -> io::Result<Self> {
        let period_ns = config.get_period_ns();
        let kinds = config.list_event_kinds(access);
        let tracker = Tracker {
            recording: Recording::new(config, access, open_file),
            inspector,
            period_ns,
            attachments: Attachments::new(kinds, period_ns, access.kernel_frames)?,
            table: ProcessTable::default(),
            unwinder: Unwinder::default(),
            has_lost_records: false,
        };
        Ok(Self { ring_buffers, tracker, last_scan_ns: 0, next_scan_ns: 0 })
    }

    pub fn has_processes(&self) -> bool {
        let mut processes = self.tracker.table.processes.values();
        processes.any(|process| !matches!(process.admission, Admission::Denied))
    }

    pub fn get_recording(&self) -> &Recording {
        &self.tracker.recording
    }

    /// Handles the pending records, and does the periodic work that is due.
    pub fn poll_records(&mut self) {
        let time_ns = self.drain_records();
        let is_urgent = self.tracker.update_periods(time_ns);
        if time_ns >= self.next_scan_ns
            || (is_urgent && time_ns - self.last_scan_ns >= URGENT_SCAN_INTERVAL_NS)
        {
            self.scan_processes();
        }
    }

    /// Ends the current recording, and starts the next without a gap.
    pub fn take_recording(&mut self) -> Recording {
        let time_ns = self.drain_records();
        let Tracker { table, recording, .. } = &mut self.tracker;
        for thread in table.processes.values_mut().flat_map(|process| process.threads.values_mut())
        {
            if let (Some(wait), Some(label)) = (thread.waits.split_wait(time_ns), &thread.label) {
                recording.add_sample(
                    EventKind::OffCpu,
                    label,
                    time_ns,
                    wait.frames,
                    wait.weight_ns,
                );
            }
        }
        table.modules.remove_unused_modules();
        recording.split_off(time_ns)
    }

    /// Returns the time up to which records were handled.
    fn drain_records(&mut self) -> u64 {
        let time_ns = read_clock_ns();
        self.ring_buffers
            .drain_records(time_ns, |cpu, record| self.tracker.handle_record(cpu, record));
        time_ns
    }

    /// Replaces stale attachments, and attaches to each thread of a listed process that has none.
    pub fn scan_processes(&mut self) {
        let listed = self.tracker.inspector.list_processes();
        let mut listed: Vec<_> = listed
            .into_iter()
            .map(|(pid, name)| (pid, name, proc_files::list_threads(pid)))
            .collect();
        // After this, each listed thread that inherited events is in the table.
        let time_ns = self.drain_records();
        // The listing may predate an exec, and closing an attachment discards the admission.
        listed.retain(|(pid, ..)| !self.tracker.is_process_denied(*pid));
        let mut controllers = self.tracker.close_obsolete_attachments();
        for (pid, name, tids) in listed {
            self.attach_threads(pid, name, &tids, &mut controllers, time_ns);
            // Attaching to many threads takes longer than a ring buffer lasts.
            self.drain_records();
        }
        self.tracker.table.processes.retain(|_, process| !process.threads.is_empty());
        // New attachments have the nominal period.
        self.tracker.update_periods(time_ns);
        let is_first_scan = self.last_scan_ns == 0;
        self.last_scan_ns = read_clock_ns();
        self.next_scan_ns = self.last_scan_ns
            + if is_first_scan { STARTUP_SCAN_DELAY_NS } else { SCAN_INTERVAL_NS };
    }

    fn attach_threads(
        &mut self,
        pid: u32,
        name: String,
        tids: &[u32],
        controllers: &mut FxHashMap<u32, PeriodController>,
        time_ns: u64,
    ) {
        let Tracker { table, attachments, recording, period_ns, .. } = &mut self.tracker;
        let mut needs_mappings = false;
        let process = table.processes.entry(pid).or_insert_with(|| {
            needs_mappings = true;
            Process {
                // An exec between the listing and the attachment has no record.
                admission: Admission::Pending(ProcessOrigin::Fork(name.clone())),
                address_space: Arc::default(),
                listed_pid: pid,
                parent_pid: pid,
                threads: FxHashMap::default(),
            }
        });
        let (mut failure_count, mut last_error) = (0, None);
        for &tid in tids {
            let Entry::Vacant(entry) = process.threads.entry(tid) else { continue };
            let controller = controllers.remove(&tid);
            let cpu_count = self.ring_buffers.iter().count() as u64;
            let controller =
                controller.unwrap_or_else(|| PeriodController::new(*period_ns, cpu_count, time_ns));
            match attachments.attach_thread(pid, tid, &self.ring_buffers, controller) {
                Ok(id) => _ = entry.insert(Thread::new(id, proc_files::read_thread_name(pid, tid))),
                Err(AttachError::Exited) => {}
                Err(error) => (failure_count, last_error) = (failure_count + 1, Some(error)),
            }
        }
        if let Some(error) = last_error {
            let thread_count = tids.len();
            let reason = format!(
                "{failure_count} of {thread_count} threads of {name} (pid {pid}) were not sampled: \
                 {error}"
            );
            recording.set_process_gap(pid, reason);
        }
        // The mappings are read after the events are open, so that none is missed.
        if needs_mappings && !process.threads.is_empty() {
            match AddressSpace::read(pid, &mut table.modules) {
                Ok(address_space) => process.address_space = Arc::new(address_space),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    let reason = format!(
                        "the stacks of {name} (pid {pid}) are unknown, because /proc/{pid}/maps is \
                         not readable; grant the worker CAP_SYS_PTRACE"
                    );
                    recording.set_process_gap(pid, reason);
                }
                Err(_) => {}
            }
        }
    }
}

impl Tracker {
    /// Resolves the admission of `pid` if it is pending.
    fn is_process_denied(&mut self, pid: u32) -> bool {
        let Some(process) = self.table.processes.get_mut(&pid) else { return false };
        process.resolve_admission(pid, &*self.inspector);
        matches!(process.admission, Admission::Denied)
    }

    /// Returns whether any attachment is stale.
    fn update_periods(&mut self, time_ns: u64) -> bool {
        let (mut changed_tids, mut has_stale_attachment) = (FxHashSet::default(), false);
        for attachment in self.attachments.iter_mut() {
            let period_ns = attachment.controller.calculate_period(time_ns);
            if period_ns != attachment.period_ns {
                attachment.set_period(period_ns);
                // The period of an exited thread's events is fixed, so the threads that inherited
                // them need their own.
                attachment.is_stale |= attachment.has_exited;
                changed_tids.insert((attachment.pid, attachment.tid));
            }
            has_stale_attachment |= attachment.is_stale;
        }
        for (pid, tid) in changed_tids {
            if let Some(thread) = self.table.get_thread_mut(pid, tid) {
                thread.sampled_cpus.clear();
            }
        }
        has_stale_attachment
    }

    /// Also removes the threads that lose their events, and returns the controllers by tid.
    fn close_obsolete_attachments(&mut self) -> FxHashMap<u32, PeriodController> {
        let (table, attachments) = (&mut self.table, &mut self.attachments);
        if std::mem::take(&mut self.has_lost_records) {
            // Forks, execs, exits and mappings may be among the lost records.
            attachments.iter_mut().for_each(|attachment| attachment.is_stale = true);
            table.processes.clear();
        }
        let threads = table.processes.values().flat_map(|process| process.threads.values());
        let used_ids: FxHashSet<_> = threads.map(|thread| thread.attachment).collect();
        let controllers = attachments.close_obsolete(|id| used_ids.contains(&id));
        table.processes.retain(|_, process| {
            process.threads.retain(|_, thread| attachments.get_mut(thread.attachment).is_some());
            !process.threads.is_empty()
        });
        controllers
    }

    fn handle_record(&mut self, cpu: u32, raw_record: &RawEventRecord) {
        match raw_record.parse() {
            Ok(EventRecord::Sample(sample)) => _ = self.handle_sample(cpu, &sample),
            Ok(EventRecord::ContextSwitch(switch)) => _ = self.handle_switch(raw_record, switch),
            Ok(EventRecord::Fork(fork)) => self.table.handle_fork(&fork),
            Ok(EventRecord::Exit(exit)) => self.handle_exit(&exit),
            Ok(EventRecord::Comm(name_change)) => self.table.handle_name_change(&name_change),
            Ok(EventRecord::Mmap2(mapping)) => self.table.handle_mapping(&mapping),
            Ok(EventRecord::Lost(lost)) => {
                self.recording.add_lost_samples(lost.count);
                self.has_lost_records = true;
                for process in self.table.processes.values_mut() {
                    process.admission = process.admission.to_unverified();
                }
            }
            _ => {}
        }
    }

    fn handle_exit(&mut self, exit: &ForkOrExitRecord) {
        if let Some(thread) = self.table.handle_exit(exit)
            && let Some(attachment) = self.attachments.get_mut(thread.attachment)
        {
            match attachment.tid == exit.tid.cast_unsigned() {
                true => attachment.has_exited = true,
                false => attachment.controller.add_exit(thread.sampled_cpu_ns),
            }
        }
    }

    fn handle_sample(&mut self, cpu: u32, sample: &SampleRecord) -> Option<()> {
        let (pid, tid) = (sample.pid?.cast_unsigned(), sample.tid?.cast_unsigned());
        let (attachment_id, kind) = self.attachments.find_owner(sample.id?)?;
        let attachment = self.attachments.get_mut(attachment_id)?;
        let process = self.table.processes.get_mut(&pid)?;
        process.resolve_admission(pid, &*self.inspector);
        let Admission::Allowed { name } = &process.admission else {
            attachment.is_stale = true;
            return None;
        };
        let thread = process.threads.get_mut(&tid)?;
        if thread.attachment != attachment_id {
            return None;
        }
        let value = match kind {
            EventKind::Cpu => {
                // After `set_period`, an event still reports its initial period.
                let is_inherited = tid != attachment.tid;
                let period_ns = if is_inherited { sample.period? } else { attachment.period_ns };
                weigh_cpu_sample(thread, attachment, cpu, period_ns, self.period_ns, is_inherited)?
            }
            EventKind::OffCpu | EventKind::PageFault => sample.period?,
        };
        let label = thread.resolve_label(pid, tid, name);
        let file_access = FileAccess {
            open_file: self.recording.open_file,
            pid,
            ancestor_pid: process.listed_pid,
        };
        let view = ProcessView { address_space: &process.address_space, file_access };
        let frames = self.unwinder.unwind_sample(sample, &view);
        match kind {
            EventKind::OffCpu => thread.waits.add_sample(frames),
            _ => self.recording.add_sample(kind, &label, sample.timestamp?, frames, value),
        }
        Some(())
    }

    fn handle_switch(
        &mut self,
        record: &RawEventRecord,
        switch: ContextSwitchRecord,
    ) -> Option<()> {
        let data = record.common_data().ok()?;
        let (attachment_id, _) = self.attachments.find_owner(data.id?)?;
        let thread =
            self.table.get_thread_mut(data.pid?.cast_unsigned(), data.tid?.cast_unsigned())?;
        if thread.attachment != attachment_id {
            return None;
        }
        let time_ns = data.timestamp?;
        match switch {
            ContextSwitchRecord::Out { preempted, .. } => {
                thread.waits.switch_out(time_ns, preempted == TaskWasPreempted::Yes);
            }
            ContextSwitchRecord::In { .. } => {
                let wait = thread.waits.switch_in(time_ns)?;
                let label = thread.label.as_ref()?;
                self.recording.add_sample(
                    EventKind::OffCpu,
                    label,
                    time_ns,
                    wait.frames,
                    wait.weight_ns,
                );
            }
        }
        Some(())
    }
}

/// Returns the number of nominal periods that a sample of `period_ns` completes, unless that is 0.
fn weigh_cpu_sample(
    thread: &mut Thread,
    attachment: &mut Attachment,
    cpu: u32,
    period_ns: u64,
    nominal_period_ns: u64,
    is_inherited: bool,
) -> Option<u64> {
    // An event counts half a period on average after its last sample. Its first makes up for that.
    let mut weight_ns = period_ns;
    if !thread.sampled_cpus.contains(&cpu) {
        thread.sampled_cpus.push(cpu);
        weight_ns += period_ns / 2;
    }
    thread.sampled_cpu_ns += weight_ns;
    attachment.controller.add_sample(weight_ns);
    // A long-lived task must not keep the period that it inherited for short-lived ones.
    attachment.is_stale |= is_inherited
        && period_ns < nominal_period_ns / 2
        && thread.sampled_cpu_ns > MAX_SHORT_TASK_PERIODS * nominal_period_ns;
    attachment.remainder_ns += weight_ns;
    let period_count = attachment.remainder_ns / nominal_period_ns;
    attachment.remainder_ns %= nominal_period_ns;
    (period_count > 0).then_some(period_count)
}
