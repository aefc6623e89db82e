//! The inner layer of a `.nettrace` file: interprets and aggregates the runtime's events.
//!
//! Invariant: a payload that is too short is skipped, and extra bytes are ignored: runtimes only
//! ever add fields at the end.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Header,
    calls::CallEvent,
    events::{Decoder, Event, EventType, Provider},
    exceptions::Throws,
    heap_size::HeapSizeSeries,
    interner::Interner,
    memory::SampledObject,
    methods::{MethodResolver, StackResolver},
    reorder::{GC_REASON_INDUCED, OrderedEvent, ReorderBuffer},
    samples::Samples,
    waits::{CONTENTION_START, CONTENTION_STOP, WAIT_HANDLE_START, WAIT_HANDLE_STOP, WaitEvent},
    windows::{Group, WINDOW_END, WindowTracker},
};
use crate::{
    model::{Metric, Rounding, TimedWeight, TimedWeights, Weights, add_saturating},
    read::{
        DotnetCaveat, ReadError, Recording, RuntimeStats,
        bytes::{ByteCursor, decode_utf16},
        heap::HeapWalkReader,
    },
};

const GC_START: u32 = 1;
const GC_END: u32 = 2;
const RESTART_EE_END: u32 = 3;
const HEAP_STATISTICS: u32 = 4;
const SUSPEND_EE_BEGIN: u32 = 9;
const ALLOCATION_TICK: u32 = 10;
const BULK_TYPE: u32 = 15;
const HEAP_OBJECTS: u32 = 18;
const SURVIVING_RANGES: u32 = 21;
const MOVED_RANGES: u32 = 22;
const GENERATION_RANGE: u32 = 23;
const GC_TRIGGERED: u32 = 35;
const THREAD_POOL_ADJUSTMENT: u32 = 55;
const EXCEPTION: u32 = 80;
const METHOD_LOADED: u32 = 143;
const METHOD_RUNDOWN: u32 = 144;
const MODULE_LOADED: u32 = 152;
const MODULE_RUNDOWN_START: u32 = 153;
const MODULE_RUNDOWN: u32 = 154;
const RUNTIME_INFORMATION: u32 = 187;
const CATCH_START: u32 = 250;
const ALLOCATION_SAMPLE: u32 = 303;
/// Sampled object allocations, which no report uses.
const UNSUPPORTED_EVENTS: [u32; 2] = [20, 32];
const FAILED_SAMPLE: u32 = 0;

/// Reasons for a suspension: a collection, and the end of a background one.
pub(in crate::read) const GC_SUSPEND_REASONS: [u32; 2] = [1, 6];
/// Reasons for a new pool thread: starvation, and a thread that blocks on a task.
pub(in crate::read) const STARVATION_REASONS: [u32; 2] = [6, 8];
/// The mean distance between the runtime's randomised allocation samples.
const ALLOCATION_SAMPLE_INTERVAL_BYTES: f64 = 102_400.0;
const MAX_MESSAGE_BYTES: usize = 400;

/// Accumulates event weights by unresolved stack and type.
#[derive(Default)]
pub(super) struct EventAggregator {
    pub reorder_buffer: ReorderBuffer,
    /// Whether the current file is a heap walk, whose allocations come from the forced collection.
    pub is_heap_walk: bool,
    pub windows: WindowTracker,
    heap_sizes: HeapSizeSeries,
    heap_walks: HeapWalkReader,
    methods: MethodResolver,
    types: Interner,
    type_handles: FxHashMap<u64, u32>,
    samples: Samples,
    /// Keyed by metric, raw stack id and type id.
    weights: FxHashMap<(Metric, u32, u32), u64>,
    /// A stack is a raw stack id and a type id.
    timed_weights: TimedWeights<(u32, u32)>,
    throws: Throws,
    /// Counts for the current file, by `EventType::key`.
    skipped_events: FxHashMap<u64, u64>,
    messages: FxHashMap<u32, String>,
    /// Threads whose latest suspension of the runtime is not for a collection. The sampler suspends
    /// it a thousand times a second, with the same events.
    non_gc_suspenders: FxHashSet<u64>,
    /// Randomised samples and ticks describe the same bytes.
    has_allocation_samples: bool,
    is_own_trace: bool,
}

impl EventAggregator {
    /// Records method names, type names and the version, even from duplicate or filtered events.
    #[inline]
    pub fn record_metadata(&mut self, event: &Event) {
        match (event.kind.provider, event.kind.id) {
            (Provider::Runtime, METHOD_LOADED)
            | (Provider::Rundown, METHOD_LOADED | METHOD_RUNDOWN) => {
                self.methods.add_method(event.payload)
            }
            (Provider::Runtime, MODULE_LOADED)
            | (Provider::Rundown, MODULE_RUNDOWN_START | MODULE_RUNDOWN) => {
                self.methods.add_module(event.payload)
            }
            (Provider::Rundown, RUNTIME_INFORMATION) => {
                self.samples.parse_runtime_version(event.payload)
            }
            (Provider::Runtime, BULK_TYPE) => self.record_types(event.payload),
            _ => None,
        };
    }

    fn record_types(&mut self, mut payload: ByteCursor) -> Option<()> {
        let (count, _runtime) = (payload.read_u32()?, payload.read_u16()?);
        for _ in 0..count {
            let handle = payload.read_u64()?;
            let _module_token_flags_and_kind = payload.take(17)?;
            let name = self.types.intern(payload.read_utf16z()?);
            self.type_handles.insert(handle, name);
            let parameter_count = payload.read_u32()? as usize;
            payload.take(parameter_count.checked_mul(8)?)?;
        }
        Some(())
    }

    #[inline]
    pub fn add_event(&mut self, event: Event, ms: i64, header: &Header, recording: &mut Recording) {
        self.reorder_buffer.has_stacks |= event.stack != 0;
        let ordered_event = match (event.kind.provider, event.kind.id) {
            (Provider::Sampler, _) if { event.payload }.read_u32() == Some(FAILED_SAMPLE) => {
                recording.stats.caveats.add(DotnetCaveat::FailedSamples, 1);
                None
            }
            (Provider::Sampler, _) => {
                self.samples.add(&event, ms, self.windows.get_weight(Group::Samples), header);
                None
            }
            (provider, id)
                if provider == Provider::Other
                    || (provider == Provider::Runtime && UNSUPPORTED_EVENTS.contains(&id)) =>
            {
                *self.skipped_events.entry(event.kind.key).or_default() += 1;
                None
            }
            (Provider::Runtime, _) => self.add_runtime_event(&event, ms, header, recording),
            (Provider::Tasks, _) => self.parse_wait(&event, Group::Tasks, ms, header),
            (Provider::Counters, _) => {
                self.heap_sizes.add_counter(event.payload, ms, &mut recording.stats);
                None
            }
            (Provider::Rundown | Provider::EventPipe, _) => None,
            _ => {
                let weight = self.windows.get_weight(Group::Calls);
                CallEvent::parse(&event, weight).map(OrderedEvent::Call)
            }
        };
        if let Some(ordered_event) = ordered_event {
            self.reorder_buffer.push(header.compute_elapsed_ms(0, event.ticks), ordered_event);
        }
    }

    pub fn add_window_annotation(&mut self, event: &Event, header: &Header) {
        let time = (event.ticks, header.ticks_to_unix_ms(event.ticks));
        if event.kind.id == WINDOW_END {
            return self.windows.end_window(event.payload, time);
        }
        let Some((group, end_ticks)) = self.windows.start_window(event.payload, time) else {
            return;
        };
        let start_ms = header.compute_elapsed_ms(0, event.ticks);
        if let Some(end_ticks) = end_ticks {
            // A session's events can lie slightly outside its window.
            let end_ms = header.compute_elapsed_ms(0, end_ticks);
            self.reorder_buffer
                .push(end_ms.midpoint(start_ms), OrderedEvent::WindowEnded(group, end_ms));
        }
        if group == Group::Tasks {
            self.reorder_buffer.push(start_ms, OrderedEvent::TaskWindowStarted);
        }
    }

    fn parse_wait(
        &self,
        event: &Event,
        group: Group,
        ms: i64,
        header: &Header,
    ) -> Option<OrderedEvent> {
        let weight = self.windows.get_weight(group);
        WaitEvent::parse(event, header.pointer_size, weight, ms).map(OrderedEvent::Wait)
    }

    pub fn uses_stack(kind: EventType) -> bool {
        matches!(
            (kind.provider, kind.id),
            (Provider::Sampler, _)
                | (
                    Provider::Runtime,
                    EXCEPTION | CONTENTION_START | ALLOCATION_TICK | ALLOCATION_SAMPLE
                )
        )
    }

    pub fn finish_file(&mut self, decoder: &Decoder, stats: &mut RuntimeStats) {
        self.reorder_buffer.finish_file(stats);
        self.heap_walks
            .finish_walk(|handle| find_type_name(&self.type_handles, &self.types, handle));
        // In fleetcap's own sessions, the other providers only keep the stream active and assign
        // activity ids.
        let is_external_session = decoder.enabled_providers.is_empty();
        self.is_own_trace |= !is_external_session;
        for (key, event_count) in self.skipped_events.drain().filter(|_| is_external_session) {
            let provider = decoder.provider_names.get(&key).cloned().unwrap_or_default();
            stats.caveats.add(DotnetCaveat::SkippedEvents(provider), event_count);
        }
    }

    /// Aggregates `event`, or returns an `OrderedEvent` if it must be processed in time order.
    fn add_runtime_event(
        &mut self,
        event: &Event,
        ms: i64,
        header: &Header,
        recording: &mut Recording,
    ) -> Option<OrderedEvent> {
        let mut payload = event.payload;
        let pointer_size = header.pointer_size;
        self.heap_walks.add_event((event.kind.id, event.ticks), payload, pointer_size, |handle| {
            find_type_name(&self.type_handles, &self.types, handle)
        });
        match event.kind.id {
            SUSPEND_EE_BEGIN if GC_SUSPEND_REASONS.contains(&payload.read_u32()?) => {
                self.non_gc_suspenders.remove(&event.thread);
                return Some(OrderedEvent::Suspend);
            }
            SUSPEND_EE_BEGIN => _ = self.non_gc_suspenders.insert(event.thread),
            RESTART_EE_END if !self.non_gc_suspenders.remove(&event.thread) => {
                return Some(OrderedEvent::Resume);
            }
            GC_TRIGGERED => {
                return Some(OrderedEvent::GcTriggered {
                    is_induced_natively: payload.read_u32()? == GC_REASON_INDUCED
                        && event.stack == 0,
                });
            }
            GC_START => return OrderedEvent::parse_gc_start(payload),
            GC_END => return payload.read_u32().map(OrderedEvent::GcEnded),
            HEAP_STATISTICS if !self.is_heap_walk => {
                self.heap_sizes.add_heap_statistics(payload, ms, &mut recording.stats);
            }
            SURVIVING_RANGES => return OrderedEvent::parse_survivors(payload, pointer_size, false),
            MOVED_RANGES => return OrderedEvent::parse_survivors(payload, pointer_size, true),
            GENERATION_RANGE => return OrderedEvent::parse_generation_range(payload, pointer_size),
            HEAP_OBJECTS => return OrderedEvent::parse_heap_objects(payload, pointer_size),
            ALLOCATION_TICK | ALLOCATION_SAMPLE if self.is_heap_walk => {}
            ALLOCATION_TICK | ALLOCATION_SAMPLE => {
                return self.add_allocation(event, ms, pointer_size, recording);
            }
            EXCEPTION => {
                let name = self.types.intern(payload.read_utf16z().unwrap_or_default());
                let message = payload.read_utf16z().unwrap_or_default();
                let flags = payload.take(pointer_size + 4).and_then(|_| payload.read_u16());
                let weight = self.windows.get_weight(Group::Exceptions);
                self.throws.push(event, ms, (name, message), flags.unwrap_or(0), weight);
                let message = &message[..message.len().min(MAX_MESSAGE_BYTES)];
                self.messages.entry(name).or_insert_with(|| decode_utf16(message));
            }
            CATCH_START => self.throws.record_catch(event.thread),
            CONTENTION_START | CONTENTION_STOP | WAIT_HANDLE_START | WAIT_HANDLE_STOP => {
                return self.parse_wait(event, Group::Waits, ms, header);
            }
            THREAD_POOL_ADJUSTMENT => {
                let (_throughput, threads) = (payload.read_u64()?, payload.read_u32()?);
                recording.stats.peak_pool_threads =
                    recording.stats.peak_pool_threads.max(threads.into());
                recording.stats.starvation_count +=
                    u64::from(STARVATION_REASONS.contains(&payload.read_u32()?));
            }
            _ => {}
        }
        None
    }

    fn add_allocation(
        &mut self,
        event: &Event,
        ms: i64,
        pointer_size: usize,
        recording: &mut Recording,
    ) -> Option<OrderedEvent> {
        let mut payload = event.payload;
        let (kind, name, address, bytes);
        if event.kind.id == ALLOCATION_SAMPLE {
            self.has_allocation_samples = true;
            kind = payload.read_u32()?;
            let _runtime_and_type = payload.take(2 + pointer_size)?;
            name = self.types.intern(payload.read_utf16z()?);
            address = payload.read_pointer(pointer_size);
            // A sample's weight is its size divided by its probability of being sampled.
            let size = payload.read_u64()? as f64;
            bytes = (size / -(-size / ALLOCATION_SAMPLE_INTERVAL_BYTES).exp_m1()) as u64;
        } else if self.has_allocation_samples {
            return None;
        } else {
            let _short_amount = payload.read_u32()?;
            kind = payload.read_u32()?;
            let _runtime = payload.read_u16()?;
            bytes = payload.read_u64()?;
            let _type = payload.take(pointer_size)?;
            name = self.types.intern(payload.read_utf16z()?);
            address = payload.read_u32().and_then(|_heap| payload.read_pointer(pointer_size));
        }
        let bytes = (bytes as f64 * self.windows.get_weight(Group::Allocations)) as u64;
        recording.stats.allocation_square_sum += (bytes as f64).powi(2);
        self.add_weight((Metric::Allocations, event.stack, name), bytes, ms, recording);
        Some(OrderedEvent::Allocated(SampledObject::new(
            address?,
            kind != 0,
            event.stack,
            name,
            bytes,
        )))
    }

    fn add_weight(
        &mut self,
        key: (Metric, u32, u32),
        weight: u64,
        ms: i64,
        recording: &mut Recording,
    ) {
        add_saturating(self.weights.entry(key).or_default(), weight);
        add_saturating(&mut recording.timeline.get_weights_mut(ms)[key.0], weight);
        self.timed_weights.add(key.0, TimedWeight::new((key.1, key.2), 0, Some(ms), weight));
    }

    pub fn get_memory_size(&self) -> usize {
        let entry_count =
            self.weights.len() + self.type_handles.len() + self.non_gc_suspenders.len();
        let counts = self.samples.get_memory_size()
            + entry_count * 48
            + self.messages.len() * MAX_MESSAGE_BYTES;
        self.methods.get_memory_size()
            + self.types.memory_size
            + self.reorder_buffer.get_memory_size()
            + self.throws.get_memory_size()
            + self.windows.get_memory_size()
            + self.heap_sizes.get_memory_size()
            + counts
    }

    pub fn finish(
        mut self,
        stacks: &Interner,
        header: &Header,
        end_ticks: i64,
        is_truncated: bool,
        recording: &mut Recording,
    ) -> Result<(), ReadError> {
        let stats = &mut recording.stats;
        let get_end_ms = |group| {
            header.compute_elapsed_ms(0, self.windows.get_end_ticks(group).unwrap_or(end_ticks))
        };
        let mut calls = std::mem::take(&mut self.reorder_buffer.calls);
        calls.close_open_calls(get_end_ms(Group::Calls), true);
        calls.finish(stats);
        let mut waits = std::mem::take(&mut self.reorder_buffer.waits);
        for group in [Group::Waits, Group::Tasks] {
            waits.close_open_waits(group, get_end_ms(group));
        }
        for description in self.windows.list_scaled_groups() {
            stats.caveats.add(DotnetCaveat::RateLimited(description), 1);
        }
        let get_type_name = |id| decode_utf16(self.types.get(id));
        let heap_tracker = self.reorder_buffer.finish();
        heap_tracker.write_heap_stats(stats, |handle| {
            find_type_name(&self.type_handles, &self.types, handle)
        });
        self.heap_walks.write_stats(stats);
        for object in heap_tracker.write_lifetime_stats(stats, get_type_name) {
            let key = (Metric::Retained, object.stack, object.type_id);
            add_saturating(self.weights.entry(key).or_default(), object.bytes);
        }
        let messages = self.messages.into_iter();
        (stats.exception_messages)
            .extend(messages.map(|(id, message)| (get_type_name(id), message)));

        let (pointer_size, is_own_trace) = (header.pointer_size, self.is_own_trace);
        let mut resolver =
            StackResolver { methods: self.methods, stacks, pointer_size, is_own_trace };
        self.samples.finish(header, waits.list_lock_stacks(), &mut resolver, recording)?;
        waits.finish(&mut resolver, recording)?;
        let unhandled = self.throws.find_unhandled(header.ticks_to_unix_ms(end_ticks));
        let throws = self.throws.remove_rethrows(
            &mut recording.profile,
            &mut recording.stats.caveats,
            &mut resolver,
        )?;
        if let Some(unhandled) = unhandled.filter(|_| is_truncated) {
            let type_name = get_type_name(unhandled.type_id);
            recording.fatal_error = Some(unhandled.into_record(
                type_name,
                &throws,
                &mut resolver,
                &mut recording.profile,
            )?);
        }
        let mut rounding = Rounding::default();
        for throw in throws {
            let count = rounding.round(throw.weight.into());
            add_saturating(
                self.weights.entry((Metric::Exceptions, throw.stack, throw.type_id)).or_default(),
                count,
            );
            add_saturating(
                &mut recording.timeline.get_weights_mut(throw.unix_ms)[Metric::Exceptions],
                count,
            );
            let row = TimedWeight::new((throw.stack, throw.type_id), 0, Some(throw.unix_ms), count);
            self.timed_weights.add(Metric::Exceptions, row);
        }
        let mut resolved_stacks = FxHashMap::default();
        for ((metric, raw_stack, name), weight) in self.weights {
            let mut stack = resolver.resolve(raw_stack, &mut recording.profile)?;
            if resolver.is_own_activity(stack, &recording.profile) {
                continue;
            }
            if metric.is_typed() {
                stack = recording.profile.intern_type_frame(stack, &get_type_name(name));
            }
            recording.profile.add_weights(stack, Weights::from_metric(metric, weight));
            resolved_stacks.insert((metric, (raw_stack, name)), stack as u32);
        }
        let get_stack = |metric, stack| resolved_stacks.get(&(metric, stack)).copied();
        recording.timed_weights.import(self.timed_weights, get_stack);
        Ok(())
    }
}

fn find_type_name(handles: &FxHashMap<u64, u32>, types: &Interner, handle: u64) -> Option<String> {
    handles.get(&handle).map(|&id| decode_utf16(types.get(id)))
}
