//! Interprets the events of one chunk, from HotSpot or async-profiler.
//!
//! Invariant: where two event types measure the same quantity, only one is read.

use std::collections::BTreeMap;

use fleetcap_jfr::{Chunk, Header, Value, classify_wait, is_diagnostic_thread, strip_class_suffix};
use fleetcap_protocol::observations::ThreadState;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    JfrReader, add_event,
    allocations::AllocationSample,
    exceptions::ExceptionRecord,
    sample_rates::SampleRates,
    sockets::{HttpClientCalls, SocketEvent},
};
use crate::{
    model::{
        ManagedHeap, Metric, NameId, Profile, StackId, TRUNCATED_FRAMES, Weights, add_saturating,
    },
    read::{
        Caveat, ReadError, Recording,
        caveats::truncate_name,
        samples::{Sample, SampleSource, SampleState},
    },
};

/// The maximum stack depth that the JVM can be configured to record.
const MAX_STACK_DEPTH: usize = 2048;

pub(super) struct ChunkReader<'a, 'c> {
    chunk: &'c Chunk<'a>,
    header: Header,
    chunk_index: usize,
    process: &'c mut JfrReader,
    recording: &'c mut Recording,
    /// Resolved stacks and whether each is truncated, by constant pool key.
    stacks: FxHashMap<u64, (StackId, bool)>,
    methods: FxHashMap<u64, NameId>,
    /// The operating system's id of each thread, by constant pool key. `None` is a diagnostic thread.
    threads: FxHashMap<u64, Option<u64>>,
    waits: FxHashMap<StackId, Option<ThreadState>>,
    rates: SampleRates,
    http_client_calls: HttpClientCalls,
    /// The constant pool keys of the classes that have a `jdk.JavaErrorThrow` in this chunk.
    error_classes: FxHashSet<u64>,
    has_cpu_time_samples: bool,
    has_execution_samples: bool,
    has_allocation_samples: bool,
    has_tlab_events: bool,
}

impl<'a, 'c> ChunkReader<'a, 'c> {
    /// `header` must be the last of `process.chunks`.
    pub fn new(
        chunk: &'c Chunk<'a>,
        header: Header,
        process: &'c mut JfrReader,
        recording: &'c mut Recording,
    ) -> Self {
        Self {
            chunk,
            header,
            chunk_index: process.chunks.len() - 1,
            process,
            recording,
            stacks: FxHashMap::default(),
            methods: FxHashMap::default(),
            threads: FxHashMap::default(),
            waits: FxHashMap::default(),
            rates: SampleRates::default(),
            http_client_calls: HttpClientCalls::default(),
            error_classes: FxHashSet::default(),
            has_cpu_time_samples: false,
            has_execution_samples: false,
            has_allocation_samples: false,
            has_tlab_events: false,
        }
    }

    pub fn read(mut self) -> Result<(), ReadError> {
        let chunk = self.chunk;
        self.read_configuration();
        for event in chunk.iter_events().map_while(|event| event) {
            let Some(time_ns) = self.get_time_ns(event) else { continue };
            let is_in_time_range = self.recording.time_range.contains(time_ns / 1_000_000);
            self.recording.stats.events += u64::from(is_in_time_range);
            if !self.read_dependent_event(event, time_ns)? && is_in_time_range {
                self.read_event(event, time_ns)?;
            }
            let used_size = self.recording.timeline.get_memory_size()
                + self.process.get_memory_size()
                + self.recording.samples.get_memory_size()
                + self.recording.thread_names.len() * 160;
            self.process.budget.check_profile(&self.recording.profile, used_size)?;
        }
        self.http_client_calls.finish(self.recording);
        Ok(())
    }

    fn get_time_ns(&self, event: Value<'a>) -> Option<i64> {
        let ticks = self.chunk.get_integer(event, "startTime")? as i64;
        let offset_ns =
            ticks.wrapping_sub(self.header.start_ticks) as f64 * self.header.ns_per_tick;
        Some(self.header.start_ns.saturating_add(offset_ns as i64))
    }

    /// Returns the operating system's id of the event's thread, which is 0 for a virtual thread.
    /// Returns `None` for a thread that works for fleetcap's own recording.
    fn resolve_thread(&mut self, event: Value<'a>) -> Option<u64> {
        let chunk = self.chunk;
        let field = ["sampledThread", "eventThread"]
            .into_iter()
            .find_map(|field| Some((field, chunk.get_integer(event, field)?)));
        let Some((field, key)) = field else { return Some(0) };
        *self.threads.entry(key).or_insert_with(|| {
            let Some(thread) = chunk.get_field(event, field) else { return Some(0) };
            let mut names = ["javaName", "osName"]
                .into_iter()
                .filter_map(|field| chunk.get_string(thread, field));
            let name = names.find(|name| !name.is_empty()).unwrap_or_default();
            let id = chunk.get_integer(thread, "osThreadId").unwrap_or(0);
            if id != 0 && !name.is_empty() {
                self.recording.thread_names.insert(id, truncate_name(&name));
            }
            (!(self.recording.is_own_capture && is_diagnostic_thread(&name))).then_some(id)
        })
    }

    fn classify_stack(&mut self, stack: StackId) -> Option<ThreadState> {
        let profile = &self.recording.profile;
        let names = profile.iter_frames(stack).map(|name| profile.get_name(name));
        *self.waits.entry(stack).or_insert_with(|| classify_wait(names))
    }

    /// Reads the settings and event types in a first pass, because events are not in time order.
    fn read_configuration(&mut self) {
        let chunk = self.chunk;
        let (mut java_samples, mut native_samples) = (Vec::new(), Vec::new());
        let mut native_stacks = BTreeMap::new();
        for event in chunk.iter_events().map_while(|event| event) {
            let get_key = |field| chunk.get_integer(event, field).unwrap_or(0);
            let describe_sample = || {
                (
                    get_key("sampledThread"),
                    self.get_time_ns(event).unwrap_or(0),
                    get_key("stackTrace"),
                )
            };
            match chunk.get_class_name(event) {
                "jdk.ActiveSetting" => _ = self.process.settings.update(chunk, event),
                "jdk.CPUTimeSample" => self.has_cpu_time_samples = true,
                "jdk.ExecutionSample" => java_samples.push(describe_sample()),
                "jdk.NativeMethodSample" => {
                    native_samples.push(describe_sample());
                    native_stacks.entry(get_key("stackTrace")).or_insert(event);
                }
                "jdk.ObjectAllocationSample" => self.has_allocation_samples = true,
                "jdk.ObjectAllocationInNewTLAB" => self.has_tlab_events = true,
                // Requiring a defined class limits the set to the size of the constant pool.
                "jdk.JavaErrorThrow" if chunk.get_field(event, "thrownClass").is_some() => {
                    self.error_classes.extend(chunk.get_integer(event, "thrownClass"));
                }
                _ => {}
            }
        }
        self.has_execution_samples = !java_samples.is_empty();
        if self.has_cpu_time_samples {
            self.recording.sample_source = SampleSource::RuntimeCpuTimer;
        }
        native_stacks.retain(|_, event| {
            let is_in_budget =
                self.process.budget.check_profile(&self.recording.profile, 0).is_ok();
            let stack = is_in_budget.then(|| self.resolve_stack(*event)).flatten();
            stack.is_some_and(|(stack, _)| self.classify_stack(stack).is_some())
        });
        let is_blocking = |key| native_stacks.contains_key(&key);
        self.rates = SampleRates::estimate(
            &self.process.settings,
            java_samples,
            native_samples,
            is_blocking,
        );
        let carriers = chunk.list_constants("java.lang.Thread").filter(|&thread| {
            let group =
                chunk.get_field(thread, "group").and_then(|group| chunk.get_string(group, "name"));
            group.is_some_and(|name| name == "CarrierThreads")
        });
        self.process.allocations.update_carrier_thread_count(carriers.count());
    }

    /// Reads the events whose weight depends on other events, even outside the time range. Returns
    /// whether `event` is such an event.
    fn read_dependent_event(&mut self, event: Value<'a>, time_ns: i64) -> Result<bool, ReadError> {
        let (chunk, chunk_index) = (self.chunk, self.chunk_index);
        let get_number = |field| chunk.get_integer(event, field).unwrap_or(0);
        let record = match chunk.get_class_name(event) {
            "jdk.ThreadStart" => {
                // The main thread has no parent, and has allocated before the JVM reports its start.
                if get_number("parentThread") != 0 {
                    self.process.allocations.add_thread_start(chunk_index, get_number("thread"));
                }
                return Ok(true);
            }
            "jdk.ObjectAllocationSample" if self.resolve_thread(event).is_none() => {
                return Ok(true);
            }
            "jdk.ObjectAllocationSample" if !self.has_tlab_events => {
                let thread = chunk.get_field(event, "eventThread");
                let sample = AllocationSample {
                    time_ns,
                    stack: self.get_typed_stack(event, "objectClass"),
                    bytes: get_number("weight"),
                    is_virtual_thread: thread
                        .is_some_and(|thread| chunk.is_flag_set(thread, "virtual")),
                };
                let allocations = &mut self.process.allocations;
                let later =
                    allocations.hold_if_earliest(chunk_index, get_number("eventThread"), sample);
                return later
                    .map_or(Ok(()), |allocation| allocation.write_to_recording(self.recording))
                    .map(|()| true);
            }
            "jdk.JavaExceptionThrow" if self.error_classes.contains(&get_number("thrownClass")) => {
                return Ok(true);
            }
            "jdk.JavaExceptionThrow" => self.read_throw(event),
            "jdk.JavaErrorThrow" => {
                let stack = self.get_stack(event);
                ExceptionRecord::Error(self.add_thrown_type(event, stack))
            }
            "jdk.ExceptionStatistics" => ExceptionRecord::Counter(get_number("throwables")),
            _ => return Ok(false),
        };
        self.process.exceptions.add(chunk_index, time_ns, record);
        Ok(true)
    }

    fn read_throw(&mut self, event: Value<'a>) -> ExceptionRecord {
        let stack = self.get_stack(event);
        let profile = &self.recording.profile;
        if profile.get_name(profile.stacks()[stack].name) == "java.lang.Error.<init>"
            || self.resolve_thread(event).is_none()
        {
            return ExceptionRecord::ExcludedThrow;
        }
        ExceptionRecord::Throw(self.add_thrown_type(event, stack))
    }

    /// Returns `stack` with a frame for the thrown class, and stores the class's first message.
    fn add_thrown_type(&mut self, event: Value<'a>, stack: StackId) -> StackId {
        let Recording { profile, stats, .. } = &mut *self.recording;
        let name = format_class_name(self.chunk, event, "thrownClass");
        let stack = profile.intern_type_frame(stack, &name);
        stats.exception_messages.entry(name).or_insert_with_key(|name| {
            let message = self.chunk.get_string(event, "message").unwrap_or_default();
            self.process.messages_size += name.len() + message.len();
            message
        });
        stack
    }

    fn read_event(&mut self, event: Value<'a>, time_ns: i64) -> Result<(), ReadError> {
        let Some(thread) = self.resolve_thread(event) else {
            let is_sample = self.chunk.get_class_name(event).ends_with("Sample");
            self.recording.stats.caveats.add(Caveat::ProfilerSamples, is_sample.into());
            return Ok(());
        };
        let (chunk, stats) = (self.chunk, &mut self.recording.stats);
        let ns_per_tick = self.header.ns_per_tick;
        let get_number = |field| chunk.get_integer(event, field).unwrap_or(0);
        let duration_ns = || get_number("duration") as f64 * ns_per_tick;
        match chunk.get_class_name(event) {
            "jdk.CPUTimeSample"
            | "jdk.ExecutionSample"
            | "jdk.NativeMethodSample"
            | "profiler.WallClockSample" => {
                self.read_sample(event, thread, time_ns)?;
            }
            name @ ("jdk.ObjectAllocationInNewTLAB" | "jdk.ObjectAllocationOutsideTLAB")
                if self.has_tlab_events || !self.has_allocation_samples =>
            {
                let field = if name.ends_with("NewTLAB") { "tlabSize" } else { "allocationSize" };
                let weights = Weights::from_metric(Metric::Allocations, get_number(field));
                let stack = self.get_typed_stack(event, "objectClass");
                add_event(self.recording, time_ns, stack, weights)?;
            }
            name @ ("jdk.ObjectAllocationSample" | "jdk.ObjectAllocationOutsideTLAB") => {
                stats.caveats.add(Caveat::RedundantSamples(name.to_owned()), 1);
            }
            "jdk.JavaMonitorEnter" | "jdk.ThreadPark" | "jdk.ThreadSleep" => {
                self.read_wait(event, time_ns, duration_ns() as u64)?;
            }
            "jdk.SocketRead" | "jdk.SocketWrite" => {
                self.read_socket_event(event, time_ns, duration_ns() as u64)
            }
            "jdk.GCHeapSummary" => {
                let phase =
                    chunk.get_field(event, "when").and_then(|when| chunk.get_string(when, "when"));
                let space = chunk.get_field(event, "heapSpace");
                let committed_bytes =
                    space.and_then(|space| chunk.get_integer(space, "committedSize")).unwrap_or(0);
                if phase.as_deref() == Some("After GC") {
                    let heap = ManagedHeap {
                        used_bytes: get_number("heapUsed"),
                        committed_bytes,
                        is_after_collection: true,
                    };
                    stats.managed_heap.insert(time_ns / 1_000_000, heap);
                }
            }
            "jdk.GCHeapMemoryUsage" => {
                let heap = ManagedHeap {
                    used_bytes: get_number("used"),
                    committed_bytes: get_number("committed"),
                    is_after_collection: false,
                };
                stats.managed_heap.entry(time_ns / 1_000_000).or_insert(heap);
            }
            "jdk.GCPhasePause" => stats.gc_pauses.record(duration_ns() / 1e6),
            "jdk.YoungGarbageCollection" | "jdk.ZYoungGarbageCollection" => {
                stats.collections[0] += 1
            }
            "jdk.OldGarbageCollection" | "jdk.ZOldGarbageCollection" => stats.collections[2] += 1,
            "jdk.GarbageCollection" => {
                // The collectors without generations have no event of their own.
                let name =
                    chunk.get_field(event, "name").and_then(|name| chunk.get_string(name, "name"));
                stats.collections[2] +=
                    u64::from(matches!(name.as_deref(), Some("Z" | "Shenandoah")));
            }
            // The event has a byte count, not an event count. At least one event was lost.
            "jdk.DataLoss" => add_saturating(&mut stats.dropped_events, 1),
            "jdk.CPUTimeSamplesLost" => {
                add_saturating(&mut stats.dropped_events, get_number("lostSamples"))
            }
            "jdk.ActiveSetting" => {}
            name if get_number("stackTrace") != 0 => {
                stats.caveats.add(Caveat::skipped_samples(name), 1)
            }
            name => stats.caveats.add(Caveat::skipped_events(name), 1),
        }
        Ok(())
    }

    /// An idle thread's wait for work is not reported.
    fn read_wait(
        &mut self,
        event: Value<'a>,
        time_ns: i64,
        duration_ns: u64,
    ) -> Result<(), ReadError> {
        let stack = self.get_stack(event);
        let state = match self.chunk.get_class_name(event) {
            "jdk.JavaMonitorEnter" => Some(ThreadState::Lock),
            "jdk.ThreadSleep" => Some(ThreadState::Sleep),
            _ => self.classify_stack(stack),
        };
        let metric = match state {
            Some(ThreadState::Lock) => Metric::Contention,
            Some(ThreadState::Io | ThreadState::Join | ThreadState::Sleep) => Metric::OffCpu,
            _ => return Ok(()),
        };
        self.recording.stats.lock_waits += u64::from(metric == Metric::Contention);
        if state == Some(ThreadState::Io) {
            let thread = self.chunk.get_integer(event, "eventThread").unwrap_or(0);
            self.http_client_calls.add_wait(thread, time_ns, duration_ns);
        }
        add_event(self.recording, time_ns, stack, Weights::from_metric(metric, duration_ns))
    }

    fn read_socket_event(&mut self, event: Value<'a>, time_ns: i64, duration_ns: u64) {
        let chunk = self.chunk;
        let mut hosts =
            ["host", "address"].into_iter().filter_map(|field| chunk.get_string(event, field));
        // Before Java 22, a reverse lookup replaces a loopback address with `localhost`.
        let Some(host) = hosts.find(|host| !matches!(host.as_str(), "" | "localhost")) else {
            return;
        };
        let socket_event = SocketEvent {
            host: truncate_name(&host),
            port: chunk.get_integer(event, "port").unwrap_or(0) as u16,
            thread: chunk.get_integer(event, "eventThread").unwrap_or(0),
            stack: self.get_stack(event),
            time_ns,
            duration_ns,
        };
        let is_write = chunk.get_class_name(event) == "jdk.SocketWrite";
        let profile = &self.recording.profile;
        if is_write && self.http_client_calls.add_write(&socket_event, profile) {
            return;
        }
        self.process.sockets.add(socket_event, is_write);
    }

    fn read_sample(
        &mut self,
        event: Value<'a>,
        thread: u64,
        time_ns: i64,
    ) -> Result<(), ReadError> {
        let (chunk, settings) = (self.chunk, &self.process.settings);
        let event_type = chunk.get_class_name(event);
        let state_name =
            chunk.get_field(event, "state").and_then(|state| chunk.get_string(state, "name"));
        let is_running = event_type != "jdk.NativeMethodSample"
            && matches!(state_name.as_deref(), None | Some("STATE_RUNNABLE" | "STATE_DEFAULT"));
        // One async-profiler event represents consecutive samples of a sleeping thread.
        let sample_count = chunk.get_integer(event, "samples").unwrap_or(1);
        let caveats = &mut self.recording.stats.caveats;
        let is_redundant = match (event_type, &settings.non_time_event) {
            ("jdk.ExecutionSample", Some(name)) => {
                caveats.add(Caveat::skipped_samples(name), 1);
                return Ok(());
            }
            ("jdk.ExecutionSample", None) => self.has_cpu_time_samples,
            ("profiler.WallClockSample", None) => self.has_execution_samples && is_running,
            _ => false,
        };
        if is_redundant {
            caveats.add(Caveat::RedundantSamples(event_type.to_owned()), sample_count);
            return Ok(());
        }
        let own_period = chunk.get_integer(event, "samplingPeriod").filter(|&ticks| ticks > 0);
        let period_ns = own_period.map(|ticks| ticks as f64 * self.header.ns_per_tick);
        let is_period_known = period_ns.is_some() || settings.has_period();
        let period_ns = period_ns.unwrap_or_else(|| match event_type {
            "jdk.ExecutionSample" => self.rates.java_period_ns,
            "jdk.NativeMethodSample" => self.rates.native_period_ns,
            _ => settings.get_period_ns(event_type),
        });
        let stack =
            if chunk.is_flag_set(event, "failed") { Profile::ROOT } else { self.get_stack(event) };
        let state = match event_type {
            _ if is_running => SampleState::Running,
            "jdk.NativeMethodSample" if self.classify_stack(stack).is_none() => SampleState::Native,
            _ => SampleState::Blocked,
        };
        if state == SampleState::Native && self.has_cpu_time_samples {
            self.recording.stats.caveats.add(Caveat::RedundantSamples(event_type.to_owned()), 1);
            return Ok(());
        }
        self.recording.add_sample(Sample {
            thread,
            time_ms: Some(time_ns / 1_000_000),
            stack,
            state,
            count: sample_count,
            nanoseconds: if is_period_known { (period_ns * sample_count as f64) as u64 } else { 0 },
        })
    }

    fn get_typed_stack(&mut self, event: Value<'a>, class_field: &str) -> StackId {
        let stack = self.get_stack(event);
        self.recording
            .profile
            .intern_type_frame(stack, &format_class_name(self.chunk, event, class_field))
    }

    fn get_stack(&mut self, event: Value<'a>) -> StackId {
        let (stack, is_truncated) = self.resolve_stack(event).unwrap_or((Profile::ROOT, false));
        self.recording.stats.caveats.add(Caveat::TruncatedStacks, is_truncated.into());
        stack
    }

    fn resolve_stack(&mut self, event: Value<'a>) -> Option<(StackId, bool)> {
        let (chunk, profile) = (self.chunk, &mut self.recording.profile);
        let key = chunk.get_integer(event, "stackTrace")?;
        if let Some(&stack) = self.stacks.get(&key) {
            return Some(stack);
        }
        let trace = chunk.get_field(event, "stackTrace")?;
        let mut frames = chunk.iter_array(trace, "frames")?;
        let names = frames.by_ref().take(MAX_STACK_DEPTH).map(|frame| {
            let key = chunk.get_integer(frame, "method").unwrap_or(0);
            *self.methods.entry(key).or_insert_with(|| {
                let name = chunk.get_field(frame, "method").and_then(|method| {
                    let name = chunk.get_string(chunk.get_field(method, "name")?, "string")?;
                    // async-profiler's native frames can have no class.
                    let class = format_class_name(chunk, method, "type");
                    Some(if class.is_empty() { name } else { format!("{class}.{name}") })
                });
                profile.intern_name(&name.unwrap_or_default())
            })
        });
        let mut names: Vec<_> = names.collect();
        let is_truncated = chunk.is_flag_set(trace, "truncated") || frames.next().is_some();
        names.extend(is_truncated.then(|| profile.intern_name(TRUNCATED_FRAMES)));
        let stack = (names.into_iter())
            .rfold(Profile::ROOT, |stack, name| profile.intern_stack(stack, name));
        self.stacks.insert(key, (stack, is_truncated));
        Some((stack, is_truncated))
    }
}

/// Formats a class name in Java source syntax, without a lambda's process-specific suffix.
fn format_class_name<'a>(chunk: &Chunk<'a>, parent: Value<'a>, field: &str) -> String {
    let symbol = (chunk.get_field(parent, field)).and_then(|class| chunk.get_field(class, "name"));
    let name = symbol.and_then(|symbol| chunk.get_string(symbol, "string"));
    let name = name.unwrap_or_default().replace('/', ".");
    let name = strip_class_suffix(&name);
    let element = name.trim_start_matches('[');
    let dimensions = name.len() - element.len();
    let element = match element {
        _ if dimensions == 0 => element,
        "B" => "byte",
        "C" => "char",
        "D" => "double",
        "F" => "float",
        "I" => "int",
        "J" => "long",
        "S" => "short",
        "Z" => "boolean",
        _ => element.strip_prefix('L').unwrap_or(element).trim_end_matches(';'),
    };
    format!("{element}{}", "[]".repeat(dimensions))
}
