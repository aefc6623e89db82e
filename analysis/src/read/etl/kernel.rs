//! Interprets the kernel's events: processes, threads, images, samples, context switches and stacks.

use fleetcap_etl::{Event, Guid};
use rustc_hash::FxHashMap;

use super::{
    Trace,
    code::{CodeRange, Lifetime},
    processes::{ThreadIndex, truncate_name},
    symbols::PdbIdentity,
    weights::{Measurement, PendingEvent, StackPart},
};
use crate::{
    model::get_file_name,
    read::bytes::{ByteCursor, decode_utf16},
};

const PROCESS_GROUP: u8 = 0x03;
const THREAD_GROUP: u8 = 0x05;
const PROFILE_GROUP: u8 = 0x0f;
const IMAGE_GROUP: u8 = 0x14;
const STACK_GROUP: u8 = 0x18;

const START: u16 = 1;
const END: u16 = 2;
const OPENING_RUNDOWN: u16 = 3;
const CLOSING_RUNDOWN: u16 = 4;
const IMAGE_LOAD: u16 = 10;
const STACK: u16 = 32;
const MARK: u16 = 34;
const KEY_DELETE: u16 = 35;
const KEY_RUNDOWN: u16 = 36;
const KERNEL_KEY: u16 = 37;
const USER_KEY: u16 = 38;
const CONTEXT_SWITCH: u16 = 36;
const PDB_IDENTITY: u16 = 36;
const PROCESS_DEFUNCT: u16 = 39;
const SAMPLE: u16 = 46;
const READY_THREAD: u16 = 50;
const THREAD_NAME: u16 = 72;
const SET_INTERVAL: u16 = 72;
const COLLECTION_END: u16 = 74;

const WAITING_STATE: u8 = 5;

#[derive(Default)]
pub(super) struct KernelState {
    pub sample_period_ns: Option<u64>,
    /// The ticks of the first sample or context switch.
    pub first_ticks: Option<i64>,
    pub has_opening_rundown: bool,
    pub has_closing_rundown: bool,
    pub pdbs: Vec<PdbIdentity>,
    pdb_indexes: FxHashMap<PdbIdentity, usize>,
    /// By pid and image base: the latest identity, which precedes the image's event.
    image_pdbs: FxHashMap<(u32, u64), usize>,
    /// By processor.
    running_threads: FxHashMap<u16, ThreadIndex>,
}

impl Trace {
    #[inline]
    pub(super) fn add_kernel_event(
        &mut self,
        group: u8,
        event: &Event,
        mut payload: ByteCursor,
    ) -> Option<()> {
        match (group, event.id) {
            (PROFILE_GROUP, SAMPLE) => self.add_sample(event, payload),
            (STACK_GROUP, STACK | KERNEL_KEY | USER_KEY) => self.add_stack(event, payload),
            (STACK_GROUP, KEY_DELETE | KEY_RUNDOWN) => {
                let key = payload.read_pointer(event.pointer_size)?;
                self.weights.stacks.define_key(key, payload.0, event.pointer_size);
                Some(())
            }
            (THREAD_GROUP, CONTEXT_SWITCH) => self.add_context_switch(event, payload),
            (THREAD_GROUP, READY_THREAD) => self.add_ready_thread(event, payload),
            (THREAD_GROUP, START..=CLOSING_RUNDOWN | THREAD_NAME) => {
                self.add_thread(event, payload)
            }
            (PROCESS_GROUP, START..=CLOSING_RUNDOWN | PROCESS_DEFUNCT) => {
                self.add_process(event, payload)
            }
            (PROCESS_GROUP | IMAGE_GROUP, IMAGE_LOAD) | (IMAGE_GROUP, END..=CLOSING_RUNDOWN) => {
                self.add_image(event, payload)
            }
            (PROFILE_GROUP, MARK) => self.add_kernel_mark(event, payload),
            (PROFILE_GROUP, SET_INTERVAL..=COLLECTION_END) => {
                // Other sources are processor counters.
                let (is_timer, interval) = (payload.read_u32()? == 0, payload.read_u32()?);
                (is_timer && interval > 0)
                    .then(|| self.kernel.sample_period_ns = Some(u64::from(interval) * 100))
            }
            _ => None,
        }
    }

    #[inline]
    fn record_kernel_activity(&mut self, ticks: i64) {
        self.record_activity(ticks);
        self.kernel.first_ticks.get_or_insert(ticks);
    }

    fn add_sample(&mut self, event: &Event, mut payload: ByteCursor) -> Option<()> {
        let (address, thread_id) = (payload.read_pointer(event.pointer_size)?, payload.read_u32()?);
        let (_count, is_interrupt) = (payload.read_u16()?, payload.read_u8()? & 3 != 0);
        self.record_kernel_activity(event.ticks);
        if (thread_id != 0 || is_interrupt) && self.count_event("cpu_samples", event.ticks) {
            let thread = self.processes.get_thread_index(thread_id);
            let sample = PendingEvent::new(event.ticks, Measurement::Sample, 1);
            self.weights.add_kernel_event(thread, PendingEvent { address, ..sample });
        }
        Some(())
    }

    #[inline]
    fn add_stack(&mut self, event: &Event, mut payload: ByteCursor) -> Option<()> {
        let (ticks, pid, thread_id) =
            (payload.read_u64()?, payload.read_u32()?, payload.read_u32()?);
        let thread = self.processes.get_thread_in_process(thread_id, pid);
        let (frames, size) = (payload.0, event.pointer_size);
        let first_value = payload.read_pointer(size)?;
        // The top bit of a kernel address is set.
        let is_kernel_frame = |end: usize| frames[end - 1] >= 0x80;
        let part = match event.id {
            KERNEL_KEY => StackPart::Kernel,
            USER_KEY => StackPart::User,
            _ if is_kernel_frame(frames.len()) => StackPart::Kernel,
            _ if is_kernel_frame(size) => StackPart::Whole,
            _ => StackPart::User,
        };
        self.weights.add_stack(thread, ticks as i64, part, |stacks| match event.id {
            STACK => stacks.intern(frames, size),
            _ => stacks.use_key(first_value),
        });
        Some(())
    }

    /// The event's stack is that of the new thread, which resumes where it blocked.
    fn add_context_switch(&mut self, event: &Event, mut payload: ByteCursor) -> Option<()> {
        let [new_thread_id, old_thread_id] = [payload.read_u32()?, payload.read_u32()?];
        let [.., old_state] = payload.read_array::<7>()?;
        self.record_kernel_activity(event.ticks);
        let is_selected = self.count_event("context_switches", event.ticks);
        if old_thread_id != 0 {
            let old_thread = self.processes.get_thread_index(old_thread_id);
            let old_thread = self.processes.get_thread_mut(old_thread);
            old_thread.wait_start_ticks = (old_state == WAITING_STATE).then_some(event.ticks);
        }
        let index = self.processes.get_thread_index(new_thread_id);
        self.kernel.running_threads.insert(event.processor, index);
        let thread = self.processes.get_thread_mut(index);
        let measurement = match thread.readied_by.take() {
            Some(Some(other_thread)) => Measurement::WaitForThread(other_thread),
            Some(None) => Measurement::WaitForInterrupt,
            None => Measurement::Wait,
        };
        let waited_ns =
            self.clock.compute_selected_ns(thread.wait_start_ticks.take()?, event.ticks);
        (is_selected || waited_ns > 0).then_some(())?;
        self.weights
            .add_kernel_event(index, PendingEvent::new(event.ticks, measurement, waited_ns));
        Some(())
    }

    /// The event's stack is that of the thread that runs on its processor.
    fn add_ready_thread(&mut self, event: &Event, mut payload: ByteCursor) -> Option<()> {
        let readied = self.processes.get_thread_index(payload.read_u32()?);
        let [_reason, _increment, flags] = payload.read_array()?;
        let running = match event.thread_id {
            Some(id) => self.processes.get_thread_index(id),
            None => *self.kernel.running_threads.get(&event.processor)?,
        };
        let is_interrupt = flags & 1 != 0 || self.processes.get_thread_mut(running).id == 0;
        let thread = self.processes.get_thread_mut(readied);
        thread.readied_by = Some((!is_interrupt).then_some(running));

        let start_ticks = thread.wait_start_ticks.filter(|_| !is_interrupt)?;
        let events = self.weights.get_thread_mut(readied);
        let last_event = events.clr_event.or(events.lock_wait)?;
        if last_event.measurement == Measurement::LockWait && self.clock.is_selected(event.ticks) {
            let waited_ns = self.clock.compute_selected_ns(start_ticks, event.ticks);
            let release = PendingEvent::new(event.ticks, Measurement::LockRelease, waited_ns);
            self.weights.add_kernel_event(running, release);
        }
        Some(())
    }

    fn add_thread(&mut self, event: &Event, mut payload: ByteCursor) -> Option<()> {
        let (pid, id) = (payload.read_u32()?, payload.read_u32()?);
        self.kernel.has_opening_rundown |= event.id == OPENING_RUNDOWN;
        self.kernel.has_closing_rundown |= event.id == CLOSING_RUNDOWN;
        let process = self.processes.get_process_index(pid);
        let index = match event.id {
            START => self.processes.start_thread(id),
            _ => self.processes.get_thread_index(id),
        };
        let thread = self.processes.get_thread_mut(index);
        thread.process = Some(process);
        if event.id != THREAD_NAME {
            let _stacks_and_priorities = payload.take(7 * event.pointer_size + 8)?;
        }
        thread.name = Some(truncate_name(&decode_utf16(payload.read_utf16z()?))?);
        Some(())
    }

    fn add_process(&mut self, event: &Event, mut payload: ByteCursor) -> Option<()> {
        let size = event.pointer_size;
        let (_key, pid) = (payload.take(size)?, payload.read_u32()?);
        let _parent_session_and_status = payload.take(12)?;
        let _page_directory_and_flags = payload.take(match event.version {
            ..=2 => 0,
            3 => size,
            _ => size + 4,
        })?;
        // The user is a null value, or two pointers and a SID with a count of 4-byte parts.
        if payload.read_u32()? != 0 {
            let part_count = payload.take(2 * size + 4)?[2 * size - 3];
            payload.take(4 * usize::from(part_count))?;
        }
        let name = String::from_utf8_lossy(payload.read_null_terminated()?);
        let index = match event.id {
            START => self.processes.start_process(pid),
            _ => self.processes.get_process_index(pid),
        };
        let process = &mut self.processes.processes[index as usize];
        // A process that has ended stays in rundowns, and may share its id with a running one.
        if event.id != PROCESS_DEFUNCT || process.image_name.is_none() {
            process.image_name = truncate_name(get_file_name(&name));
        }
        if name.eq_ignore_ascii_case("w3wp.exe") {
            let command_line = decode_utf16(payload.read_utf16z()?);
            let (pool, _) = command_line.split_once(" -ap \"")?.1.split_once('"')?;
            process.application_pool = truncate_name(pool);
        }
        Some(())
    }

    fn add_image(&mut self, event: &Event, mut payload: ByteCursor) -> Option<()> {
        let pointer_size = event.pointer_size;
        let (start, size) =
            (payload.read_pointer(pointer_size)?, payload.read_pointer(pointer_size)?);
        let (pid, _checksum_and_default_base) =
            (payload.read_u32()?, payload.take(pointer_size + 28)?);
        let (path, _) = payload.read_utf16z()?.as_chunks();
        let file_name = path.rsplit(|&unit| unit == [b'\\', 0]).next()?.as_flattened();
        let range = CodeRange {
            start,
            size,
            lifetime: match event.id {
                IMAGE_LOAD => Lifetime::from_load(event.ticks),
                END => Lifetime::from_unload(event.ticks),
                _ => Lifetime::UNKNOWN,
            },
            name: self.weights.strings.intern(file_name),
            module: self
                .kernel
                .image_pdbs
                .remove(&(pid, start))
                .map_or(0, |index| index as u64 + 1),
        };
        self.processes.memory_size += 2 * size_of::<CodeRange>();
        let process = self.processes.get_process_mut(pid);
        process.images.add(range);
        if matches!(&*decode_utf16(file_name).to_ascii_lowercase(), "clr.dll" | "coreclr.dll") {
            process.clr.get_or_insert_default();
        }
        Some(())
    }

    pub(super) fn add_image_identity(
        &mut self,
        event: &Event,
        mut payload: ByteCursor,
    ) -> Option<()> {
        (event.id == PDB_IDENTITY).then_some(())?;
        let (base, pid) = (payload.read_pointer(event.pointer_size)?, payload.read_u32()?);
        let (guid, age) = (Guid::from_bytes(payload.read_array()?), payload.read_u32()?);
        let path = String::from_utf8_lossy(payload.read_null_terminated()?);
        let identity = PdbIdentity { file_name: truncate_name(get_file_name(&path))?, guid, age };
        let index = self.kernel.pdb_indexes.entry(identity).or_insert_with_key(|identity| {
            self.processes.memory_size += 2 * (size_of_val(identity) + identity.file_name.len());
            self.kernel.pdbs.push(identity.clone());
            self.kernel.pdbs.len() - 1
        });
        self.processes.memory_size += 32;
        self.kernel.image_pdbs.insert((pid, base), *index);
        Some(())
    }
}
