//! Interprets the events of the CLR, from .NET Framework 4 and from .NET.

use fleetcap_etl::Event;
use rustc_hash::FxHashMap;

use super::{
    Trace,
    code::{CodeRange, Lifetime},
    processes::{ThreadIndex, truncate_name},
    stacks::RawStack,
    weights::{Measurement, PendingEvent},
};
use crate::{
    model::{ManagedHeap, get_file_name},
    read::{
        bytes::{ByteCursor, decode_utf16},
        nettrace::{GC_SUSPEND_REASONS, GcPauseTracker, STARVATION_REASONS},
    },
};

const GC_START: u16 = 1;
const RESTART_EE_END: u16 = 3;
const HEAP_STATISTICS: u16 = 4;
const SUSPEND_EE_BEGIN: u16 = 9;
const ALLOCATION_TICK: u16 = 10;
const THREAD_POOL_ADJUSTMENT: u16 = 55;
const EXCEPTION: u16 = 80;
const CONTENTION_START: u16 = 81;
const STACK: u16 = 82;
const CONTENTION_STOP: u16 = 91;
/// In the rundown provider, these two are the opening and the closing rundown.
const METHOD_LOAD: u16 = 143;
const METHOD_UNLOAD: u16 = 144;
const MODULE_LOAD: u16 = 152;
const MODULE_UNLOAD: u16 = 153;
const MODULE_OPENING_RUNDOWN: u16 = 153;
const MODULE_CLOSING_RUNDOWN: u16 = 154;

const RETHROWN_FLAG: u16 = 4;
/// The other kind of contention is on the runtime's own locks.
const MANAGED_CONTENTION: u8 = 0;

#[derive(Default)]
pub(super) struct ClrState {
    pub pauses: GcPauseTracker,
    /// Assembly file names by module id.
    pub modules: FxHashMap<u64, String>,
    /// One message for each exception type's id.
    pub exception_messages: FxHashMap<u32, String>,
    /// Whether the process has events other than a rundown.
    pub is_traced: bool,
    last_collection_number: Option<u32>,
}

impl Trace {
    pub(super) fn add_clr_event(&mut self, event: &Event, mut payload: ByteCursor) -> Option<()> {
        let pid = event.process_id?;
        let thread = self.processes.get_thread_in_process(event.thread_id?, pid);
        if event.id == STACK {
            let _runtime_and_count = payload.take(8)?;
            let stack = self.weights.stacks.intern(payload.0, event.pointer_size);
            let last_event = self.weights.get_thread_mut(thread).clr_event.as_mut()?;
            // A stack from the kernel is preferred, because it also has native frames.
            if last_event.user_stack == RawStack::EMPTY {
                last_event.user_stack = stack;
            }
        }
        self.weights.complete_clr_event(thread);
        self.record_activity(event.ticks);
        self.get_clr_state(pid).is_traced = true;
        let (measurement, weight) = match event.id {
            METHOD_LOAD => return self.add_method(pid, Lifetime::from_load(event.ticks), payload),
            METHOD_UNLOAD => {
                return self.add_method(pid, Lifetime::from_unload(event.ticks), payload);
            }
            MODULE_LOAD | MODULE_UNLOAD => return self.add_module(pid, payload),
            CONTENTION_START if payload.read_u8()? == MANAGED_CONTENTION => {
                (Measurement::LockWait, 0)
            }
            CONTENTION_STOP if payload.read_u8()? == MANAGED_CONTENTION => {
                return self.end_lock_wait(pid, thread, event.ticks);
            }
            ALLOCATION_TICK if self.count_event("allocation_ticks", event.ticks) => {
                self.parse_allocation(event, payload)?
            }
            EXCEPTION if self.count_event("exceptions", event.ticks) => {
                (self.parse_exception(pid, event, payload), 1)
            }
            _ => return self.add_runtime_statistic(pid, event, payload),
        };
        let mut pending = PendingEvent::new(event.ticks, measurement, weight);
        if let Some((pointer_size, frames)) = event.stack {
            pending.user_stack = self.weights.stacks.intern(frames, pointer_size);
        }
        self.weights.get_thread_mut(thread).clr_event = Some(pending);
        Some(())
    }

    pub(super) fn add_clr_rundown_event(
        &mut self,
        event: &Event,
        payload: ByteCursor,
    ) -> Option<()> {
        match event.id {
            METHOD_LOAD | METHOD_UNLOAD => {
                self.add_method(event.process_id?, Lifetime::UNKNOWN, payload)
            }
            MODULE_OPENING_RUNDOWN | MODULE_CLOSING_RUNDOWN => {
                self.add_module(event.process_id?, payload)
            }
            _ => None,
        }
    }

    fn get_clr_state(&mut self, pid: u32) -> &mut ClrState {
        self.processes.get_process_mut(pid).clr.get_or_insert_default()
    }

    fn add_method(&mut self, pid: u32, lifetime: Lifetime, mut payload: ByteCursor) -> Option<()> {
        let (_method_id, module) = (payload.read_u64()?, payload.read_u64()?);
        let (start, size) = (payload.read_u64()?, payload.read_u32()?.into());
        let _token_and_flags = payload.take(8)?;
        let mut names = payload;
        let length = payload.read_utf16z()?.len() + payload.read_utf16z()?.len() + 4;
        let name = self.weights.strings.intern(names.take(length)?);
        self.processes.memory_size += 2 * size_of::<CodeRange>();
        let process = self.processes.get_process_mut(pid);
        process.clr.get_or_insert_default();
        process.methods.add(CodeRange { start, size, lifetime, name, module });
        Some(())
    }

    fn add_module(&mut self, pid: u32, mut payload: ByteCursor) -> Option<()> {
        let (id, _assembly_and_flags) = (payload.read_u64()?, payload.take(16)?);
        let file_name = truncate_name(get_file_name(&decode_utf16(payload.read_utf16z()?)))?;
        self.processes.memory_size += file_name.len() + 64;
        self.get_clr_state(pid).modules.insert(id, file_name);
        Some(())
    }

    fn end_lock_wait(&mut self, pid: u32, thread: ThreadIndex, ticks: i64) -> Option<()> {
        let start = self.weights.get_thread_mut(thread).lock_wait.take()?;
        if self.count_event("lock_waits", ticks) {
            let weight = self.clock.compute_selected_ns(start.ticks, ticks);
            self.weights.add_row(thread, PendingEvent { ticks, weight, ..start });
            self.processes.get_process_mut(pid).get_stats_mut().lock_waits += 1;
        }
        Some(())
    }

    fn parse_allocation(
        &mut self,
        event: &Event,
        mut payload: ByteCursor,
    ) -> Option<(Measurement, u64)> {
        let short_amount = payload.read_u32()?;
        // Before .NET Framework 4.5, the event has no type.
        if event.version < 2 {
            return Some((Measurement::Allocation(0), short_amount.into()));
        }
        let (_kind_and_runtime, bytes) = (payload.take(6)?, payload.read_u64()?);
        let _type_id = payload.take(event.pointer_size)?;
        Some((Measurement::Allocation(self.weights.strings.intern(payload.read_utf16z()?)), bytes))
    }

    fn parse_exception(&mut self, pid: u32, event: &Event, mut payload: ByteCursor) -> Measurement {
        let type_id = self.weights.strings.intern(payload.read_utf16z().unwrap_or_default());
        let message = payload.read_utf16z().unwrap_or_default();
        if !self.get_clr_state(pid).exception_messages.contains_key(&type_id) {
            let message = truncate_name(&decode_utf16(message)).unwrap_or_default();
            self.processes.memory_size +=
                message.len() + 2 * self.weights.strings.get(type_id).len() + 64;
            self.get_clr_state(pid).exception_messages.insert(type_id, message);
        }
        let flags =
            payload.take(event.pointer_size + 4).and_then(|_address_and_result| payload.read_u16());
        match flags.unwrap_or(0) & RETHROWN_FLAG {
            0 => Measurement::Exception(type_id),
            _ => Measurement::Rethrow(type_id),
        }
    }

    fn add_runtime_statistic(
        &mut self,
        pid: u32,
        event: &Event,
        mut payload: ByteCursor,
    ) -> Option<()> {
        let is_known = matches!(
            event.id,
            GC_START | RESTART_EE_END | HEAP_STATISTICS | SUSPEND_EE_BEGIN | THREAD_POOL_ADJUSTMENT
        );
        (is_known && self.clock.is_selected(event.ticks)).then_some(())?;
        let ms = self.clock.compute_elapsed_ms(self.clock.start_ticks, event.ticks);
        self.processes.memory_size += 64 * usize::from(event.id == HEAP_STATISTICS);
        let process = self.processes.get_process_mut(pid);
        let (clr, stats) = (process.clr.as_mut()?, process.stats.get_or_insert_default());
        match event.id {
            SUSPEND_EE_BEGIN if GC_SUSPEND_REASONS.contains(&payload.read_u16()?.into()) => {
                clr.pauses.record_suspension(ms);
            }
            RESTART_EE_END => clr.pauses.record_resumption(ms, stats),
            GC_START => {
                let (number, generation) = (payload.read_u32()?, payload.read_u32()?);
                // .NET Framework can write the event twice, in two versions.
                if clr.last_collection_number.replace(number) != Some(number) {
                    clr.pauses.record_collection(generation.min(2) as usize, false);
                }
            }
            HEAP_STATISTICS => {
                // Each generation has its size and then its promoted bytes.
                let sizes = payload.take(64)?.as_chunks().0.iter().step_by(2);
                let used_bytes =
                    sizes.map(|&size| u64::from_le_bytes(size)).fold(0, u64::saturating_add);
                let heap =
                    ManagedHeap { used_bytes, committed_bytes: 0, is_after_collection: true };
                stats.managed_heap.insert(self.clock.to_unix_ms(event.ticks), heap);
            }
            THREAD_POOL_ADJUSTMENT => {
                let (_throughput, thread_count) = (payload.read_u64()?, payload.read_u32()?);
                stats.peak_pool_threads = stats.peak_pool_threads.max(thread_count.into());
                stats.starvation_count +=
                    u64::from(STARVATION_REASONS.contains(&payload.read_u32()?));
            }
            _ => {}
        }
        Some(())
    }
}
