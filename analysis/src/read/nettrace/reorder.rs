//! Sorts the events that are correlated across threads: pauses, collections, calls and waits.
//!
//! Between sequence points, a file is ordered only per thread, so events are buffered until one.

use rustc_hash::FxHashMap;

use super::{
    calls::{CallEvent, CallTracker},
    memory::{GenerationRange, HeapTracker, SampledObject, SurvivorRange},
    pauses::GcPauseTracker,
    waits::{WaitEvent, WaitTracker},
    windows::Group,
};
use crate::read::{HeapUsage, RuntimeStats, bytes::ByteCursor};

/// The buffer is flushed without a sequence point when it exceeds this size.
const MAX_PENDING_BYTES: usize = 64 << 20;
/// The reason of a collection that `GC.Collect` or a diagnostics tool requested.
pub(super) const GC_REASON_INDUCED: u32 = 1;

#[derive(Default)]
pub(super) struct ReorderBuffer {
    /// Buffered events, with their times in milliseconds on the trace's clock.
    pending: Vec<(f64, OrderedEvent)>,
    pending_bytes: usize,
    /// Whether the runtime dropped events in the period that `pending` covers.
    pub has_dropped_events: bool,
    /// A session can disable stacks. An empty stack then does not imply a native thread.
    pub has_stacks: bool,
    last_collection_number: Option<u32>,
    pauses: GcPauseTracker,
    pub calls: CallTracker,
    pub waits: WaitTracker,
    heap_tracker: HeapTracker,
}

pub(super) enum OrderedEvent {
    Suspend,
    Resume,
    GcTriggered {
        is_induced_natively: bool,
    },
    GcStarted {
        number: u32,
        generation: usize,
        is_background: bool,
        is_induced: bool,
    },
    GcEnded(u32),
    Allocated(SampledObject),
    Survivors(Vec<SurvivorRange>),
    Generation(GenerationRange),
    /// Heap usage by type handle.
    HeapObjects(FxHashMap<u64, HeapUsage>),
    Call(CallEvent),
    Wait(WaitEvent),
    /// The group's events are missing from this time until its next window.
    WindowEnded(Group, f64),
    TaskWindowStarted,
}

impl ReorderBuffer {
    pub fn push(&mut self, ms: f64, event: OrderedEvent) {
        self.pending_bytes += size_of::<(f64, OrderedEvent)>();
        self.pending_bytes += match &event {
            OrderedEvent::Survivors(ranges) => size_of_val(&ranges[..]),
            OrderedEvent::HeapObjects(types) => types.len() * 48,
            OrderedEvent::Call(event) => event.get_heap_size(),
            _ => 0,
        };
        self.pending.push((ms, event));
    }

    pub fn is_full(&self) -> bool {
        self.pending_bytes > MAX_PENDING_BYTES
    }

    pub fn flush(&mut self, stats: &mut RuntimeStats) {
        let mut events = std::mem::take(&mut self.pending);
        self.pending_bytes = 0;
        events.sort_by(|a, b| a.0.total_cmp(&b.0));
        let has_dropped_events = std::mem::take(&mut self.has_dropped_events);
        for (ms, event) in events {
            // A dropped range of survivors would count as deaths, and its time is unknown.
            if has_dropped_events && matches!(event, OrderedEvent::GcEnded(_)) {
                self.heap_tracker.stop_tracking();
            }
            match event {
                OrderedEvent::Suspend => self.pauses.record_suspension(ms),
                OrderedEvent::Resume => {
                    self.pauses.record_resumption(ms, stats);
                    self.heap_tracker.detach_background_collection();
                }
                OrderedEvent::GcTriggered { is_induced_natively } => {
                    self.pauses.record_trigger(is_induced_natively && self.has_stacks);
                }
                // Overlapping sessions can both have the event.
                OrderedEvent::GcStarted { number, .. }
                    if self.last_collection_number == Some(number) => {}
                OrderedEvent::GcStarted { number, generation, is_background, is_induced } => {
                    let previous = self.last_collection_number.replace(number);
                    if previous.is_some_and(|previous| previous.wrapping_add(1) != number) {
                        self.heap_tracker.stop_tracking();
                    }
                    self.pauses.record_collection(generation, is_induced);
                    self.heap_tracker.record_gc_start(number, generation, is_background, ms);
                }
                OrderedEvent::GcEnded(number) => self.heap_tracker.record_gc_end(number, ms),
                OrderedEvent::Allocated(object) => self.heap_tracker.record_allocation(object, ms),
                OrderedEvent::Survivors(ranges) => self.heap_tracker.record_survivors(ranges),
                OrderedEvent::Generation(range) => self.heap_tracker.record_generation_range(range),
                OrderedEvent::HeapObjects(types) => {
                    self.pauses.record_heap_objects();
                    self.heap_tracker.record_heap_objects(types);
                }
                OrderedEvent::Call(event) => self.calls.record_event(ms, event),
                OrderedEvent::Wait(event) => self.waits.record_event(ms, event, stats),
                OrderedEvent::WindowEnded(Group::Calls, end_ms) => {
                    self.calls.close_open_calls(end_ms, false);
                }
                OrderedEvent::WindowEnded(group @ (Group::Waits | Group::Tasks), end_ms) => {
                    self.waits.close_open_waits(group, end_ms);
                }
                OrderedEvent::WindowEnded(..) => {}
                OrderedEvent::TaskWindowStarted => self.waits.start_task_window(ms),
            }
        }
        if has_dropped_events {
            self.waits.discard_open_waits(stats);
        }
    }

    /// `end_ms` is the end of the recording before the gap.
    pub fn record_gap(&mut self, end_ms: f64, stats: &mut RuntimeStats) {
        self.calls.close_open_calls(end_ms, false);
        self.waits.discard_open_waits(stats);
        self.pauses.discard_open_pause();
        self.heap_tracker.discard_open_collections();
    }

    pub fn finish_file(&mut self, stats: &mut RuntimeStats) {
        self.flush(stats);
        self.pauses.finish_file(stats);
    }

    pub fn finish(self) -> HeapTracker {
        self.heap_tracker
    }

    pub fn get_memory_size(&self) -> usize {
        self.pending_bytes
            + self.calls.get_memory_size()
            + self.waits.get_memory_size()
            + self.heap_tracker.get_memory_size()
    }
}

impl OrderedEvent {
    pub fn parse_gc_start(mut payload: ByteCursor) -> Option<OrderedEvent> {
        let (number, depth, reason) =
            (payload.read_u32()?, payload.read_u32()?, payload.read_u32()?);
        Some(OrderedEvent::GcStarted {
            number,
            generation: depth.min(2) as usize,
            is_background: payload.read_u32()? == 1,
            is_induced: reason == GC_REASON_INDUCED,
        })
    }

    pub fn parse_survivors(
        mut payload: ByteCursor,
        pointer_size: usize,
        is_moved: bool,
    ) -> Option<OrderedEvent> {
        let ranges = (0..read_bulk_count(&mut payload)?).map(|_| {
            let from = payload.read_pointer(pointer_size)?;
            let to = if is_moved { payload.read_pointer(pointer_size)? } else { from };
            let length = payload.read_u64()?;
            Some(SurvivorRange { from, to, length })
        });
        ranges.collect::<Option<_>>().map(OrderedEvent::Survivors)
    }

    pub fn parse_generation_range(
        mut payload: ByteCursor,
        pointer_size: usize,
    ) -> Option<OrderedEvent> {
        Some(OrderedEvent::Generation(GenerationRange {
            // The large and pinned object heaps (3 and 4) are collected with generation 2.
            number: payload.read_u8()?.min(2).into(),
            start: payload.read_pointer(pointer_size)?,
            length: payload.read_u64()?,
        }))
    }

    pub fn parse_heap_objects(
        mut payload: ByteCursor,
        pointer_size: usize,
    ) -> Option<OrderedEvent> {
        let mut types: FxHashMap<_, HeapUsage> = FxHashMap::default();
        for _ in 0..read_bulk_count(&mut payload)? {
            let (_address, bytes) = (payload.take(pointer_size)?, payload.read_u64()?);
            let (handle, _references) = (payload.read_u64()?, payload.read_u64()?);
            (types.entry(handle).or_default()).merge(HeapUsage { objects: 1, bytes });
        }
        Some(OrderedEvent::HeapObjects(types))
    }
}

fn read_bulk_count(payload: &mut ByteCursor) -> Option<u32> {
    let (_index, count, _runtime) = (payload.read_u32()?, payload.read_u32()?, payload.read_u16()?);
    Some(count)
}
