//! Names the addresses of a trace's rows, and writes one recording for each process.

use fleetcap_etl::TraceHeader;
use fleetcap_protocol::model::Runtime;
use rustc_hash::FxHashMap;

use super::{
    Trace,
    processes::{IDLE_PID, Process, ThreadIndex},
    stacks::RawStack,
    symbols::SymbolStore,
    weights::{Measurement, Row, RowKey},
};
use crate::{
    model::{Metric, NameId, Profile, StackId, UNKNOWN_FRAME, Weights},
    read::{
        Caveat, DotnetCaveat, EventKind, ReadError, Recording,
        bytes::decode_utf16,
        check_memory_limit,
        nettrace::collapse_routes,
        samples::{Sample, SampleState},
    },
};

/// The kernel's default, for a trace that does not state its period.
const DEFAULT_SAMPLE_PERIOD_NS: u64 = 1_000_000;
/// Stands for the pid of the threads that no event assigns to a process.
const UNKNOWN_PID: u32 = u32::MAX;
/// A rethrow by `await` is in this method, within a few frames of the leaf.
const DISPATCH_METHOD: &str = "ExceptionDispatchInfo.Throw";
const MAX_DISPATCH_DEPTH: usize = 12;

impl Trace {
    pub(super) fn write_recording(
        mut self,
        header: &TraceHeader,
        has_wrapped: bool,
        mut symbols: SymbolStore,
        recording: &mut Recording,
    ) -> Result<(), ReadError> {
        let (first_ticks, last_ticks) =
            self.activity_ticks.unwrap_or((header.start_ticks, header.start_ticks));
        self.record_open_requests(last_ticks);
        recording.marks.append(&mut self.marks);
        let (mut rows, open_lock_wait_count) = self.weights.take_rows();
        // Merging replaces the header, but a wrapped kernel buffer has also lost its opening rundown.
        let has_wrapped =
            has_wrapped || self.kernel.has_closing_rundown && !self.kernel.has_opening_rundown;
        let caveats = &mut recording.stats.caveats;
        caveats.add(Caveat::WrappedTraces, has_wrapped.into());
        caveats.add(Caveat::LostBuffers, header.lost_buffer_count.into());
        caveats.add(DotnetCaveat::IncompleteLockWaits, open_lock_wait_count);
        for (&name, &count) in &self.event_counts {
            *recording.stats.event_counts.entry(name).or_default() += count;
        }
        // The kernel's buffer wraps long before that of the other providers.
        let kernel_start_ticks = self.kernel.first_ticks.filter(|_| has_wrapped);
        let [start_ms, kernel_start_ms, end_ms] =
            [first_ticks, kernel_start_ticks.unwrap_or(first_ticks), last_ticks]
                .map(|ticks| self.clock.to_unix_ms(ticks));
        recording.intervals.push((kernel_start_ms, end_ms));
        let range = recording.time_range;
        let seconds = end_ms.min(range.to_ms).saturating_sub(start_ms.max(range.from_ms)).max(0)
            as f64
            / 1000.0;

        let [unknown_process, kernel_process] =
            [UNKNOWN_PID, IDLE_PID].map(|pid| self.processes.get_process_index(pid));
        for process in &mut self.processes.processes {
            process.images.sort();
            process.methods.sort();
        }
        let threads = &self.processes.threads;
        let process_indexes: Vec<_> =
            threads.iter().map(|thread| thread.process.unwrap_or(unknown_process)).collect();
        rows.sort_unstable_by_key(|(key, _)| {
            (process_indexes[key.thread as usize], key.user_stack, key.kernel_stack, *key)
        });
        let (mut rows, mut used_bytes) = (&rows[..], 0);
        for index in 0..self.processes.processes.len() {
            let row_count = rows
                .partition_point(|(key, _)| process_indexes[key.thread as usize] as usize == index);
            let process_rows = rows.split_off(..row_count).unwrap_or_default();
            if process_rows.is_empty() && self.processes.processes[index].stats.is_none() {
                continue;
            }
            let process_recording = find_recording(&self.processes.processes[index], recording);
            self.write_statistics(index, seconds, process_recording);
            let mut writer = ProcessWriter {
                trace: &self,
                process: &self.processes.processes[index],
                kernel: &self.processes.processes[kernel_process as usize],
                symbols: &mut symbols,
                recording: process_recording,
                used_bytes,
                frames: FxHashMap::default(),
                stacks: FxHashMap::default(),
                readier_frames: FxHashMap::default(),
            };
            writer.write_rows(process_rows)?;
            used_bytes += process_recording.profile.get_memory_size();
        }
        recording.check_total_memory_limit()
    }

    /// `seconds` is the recorded time of the providers other than the kernel.
    fn write_statistics(&mut self, index: usize, seconds: f64, recording: &mut Recording) {
        let process = &mut self.processes.processes[index];
        let stats = &mut recording.stats;
        if let Some(mut process_stats) = process.stats.take() {
            process_stats.requests = collapse_routes(process_stats.requests);
            // PerfView starves its own thread pool while it starts and stops the trace.
            if recording.process.is_trace_recorder() {
                process_stats.starvation_count = 0;
            }
            if !process_stats.requests.is_empty() {
                stats.coverage.add(EventKind::Requests, seconds);
            }
            stats.merge(*process_stats);
        }
        let Some(clr) = &mut process.clr else { return };
        recording.process.runtime = Some(Runtime::Dotnet);
        clr.pauses.finish_file(stats);
        let messages = clr.exception_messages.drain();
        let strings = &self.weights.strings;
        (stats.exception_messages)
            .extend(messages.map(|(id, message)| (decode_utf16(strings.get(id)), message)));
        // A trace does not state its keywords. Every profile of PerfView includes the first two.
        let kinds = [
            (EventKind::Exceptions, true),
            (EventKind::Gc, true),
            (EventKind::Allocations, self.event_counts.contains_key("allocation_ticks")),
            (EventKind::Contention, self.event_counts.contains_key("lock_waits")),
        ];
        for (kind, _) in kinds.into_iter().filter(|&(_, is_recorded)| is_recorded && clr.is_traced)
        {
            stats.coverage.add(kind, seconds);
        }
    }
}

/// A process that has the pid of an earlier one with another name gets a recording without a pid.
fn find_recording<'a>(process: &Process, recording: &'a mut Recording) -> &'a mut Recording {
    let name = process.get_name().or((process.pid == UNKNOWN_PID).then_some("[unknown process]"));
    let has_other_name = |existing: &Recording| {
        existing.process.name.as_deref().zip(name).is_some_and(|(old, new)| old != new)
    };
    let is_reused = recording.processes.get(&process.pid).is_some_and(has_other_name);
    // Windows has no odd pids.
    let key = if is_reused { recording.processes.len() as u32 * 2 + 1 } else { process.pid };
    let recording = recording.get_process_mut(key);
    recording.is_from_etw = true;
    recording.process.pid = Some(process.pid).filter(|&pid| pid != UNKNOWN_PID && !is_reused);
    if let Some(name) = name {
        recording.process.name = Some(name.to_owned());
        recording.process.executable = process.image_name.clone();
    }
    recording
}

struct ProcessWriter<'a, 's> {
    trace: &'a Trace,
    process: &'a Process,
    kernel: &'a Process,
    symbols: &'a mut SymbolStore<'s>,
    recording: &'a mut Recording,
    /// The memory of the other processes' profiles.
    used_bytes: usize,
    /// By address, for addresses that had the same code throughout the trace.
    frames: FxHashMap<u64, NameId>,
    /// By the stack to which the raw stack is appended.
    stacks: FxHashMap<(u32, RawStack), u32>,
    readier_frames: FxHashMap<ThreadIndex, NameId>,
}

impl ProcessWriter<'_, '_> {
    fn write_rows(&mut self, rows: &[(RowKey, Row)]) -> Result<(), ReadError> {
        let mut throws = Vec::new();
        for &(key, Row { weight, first_ticks }) in rows {
            let user_stack = self.resolve_stack(Profile::ROOT, key.user_stack, first_ticks);
            let stack = self.resolve_stack(user_stack, key.kernel_stack, first_ticks);
            // A wait can end after the time range.
            let time_ms = self
                .trace
                .clock
                .to_unix_ms(first_ticks)
                .min(self.recording.time_range.to_ms.saturating_sub(1));
            let profile = &mut self.recording.profile;
            check_memory_limit(
                self.used_bytes + profile.get_memory_size() + self.stacks.len() * 24,
            )?;
            let (metric, stack) = match key.measurement {
                Measurement::Sample => {
                    self.write_samples(key.thread, stack, time_ms, weight)?;
                    continue;
                }
                Measurement::Exception(type_id) | Measurement::Rethrow(type_id) => {
                    let mut frames = profile.iter_frames(stack).take(MAX_DISPATCH_DEPTH);
                    let is_rethrow = key.measurement == Measurement::Rethrow(type_id)
                        || frames.any(|name| profile.get_name(name).ends_with(DISPATCH_METHOD));
                    throws.push((type_id, is_rethrow, stack, weight, time_ms));
                    continue;
                }
                Measurement::Allocation(type_id) => {
                    (Metric::Allocations, self.append_type(stack, type_id))
                }
                Measurement::LockWait => (Metric::Contention, stack),
                Measurement::LockRelease => (Metric::LockHolders, stack),
                Measurement::Wait => (Metric::OffCpu, stack),
                Measurement::WaitForInterrupt => (
                    Metric::OffCpu,
                    profile.intern_named_frame(stack, "[readied by a timer or I/O]"),
                ),
                Measurement::WaitForThread(thread) => {
                    (Metric::OffCpu, self.append_readier(stack, thread))
                }
            };
            let weights = Weights::from_metric(metric, weight);
            self.recording.profile.add_weights(stack, weights);
            let thread_id = self.trace.processes.threads[key.thread as usize].id;
            self.recording.record_thread_time(thread_id.into(), time_ms, stack, weights);
        }
        self.write_throws(throws);
        Ok(())
    }

    fn write_samples(
        &mut self,
        thread: ThreadIndex,
        stack: StackId,
        time_ms: i64,
        count: u64,
    ) -> Result<(), ReadError> {
        let thread = &self.trace.processes.threads[thread as usize];
        let recording = &mut *self.recording;
        if let Some(name) = &thread.name {
            recording.thread_names.entry(thread.id.into()).or_insert_with(|| name.clone());
        }
        let leaf = recording.profile.stacks()[stack].name;
        if recording.profile.get_name(leaf).starts_with('[')
            && !recording.profile.get_module(leaf).is_empty()
        {
            let module = recording.profile.get_module(leaf).to_owned();
            recording.stats.caveats.add(Caveat::ImageWithoutSymbols(module), count);
        }
        let period_ns = self.trace.kernel.sample_period_ns.unwrap_or(DEFAULT_SAMPLE_PERIOD_NS);
        recording.add_sample(Sample {
            thread: thread.id.into(),
            time_ms: Some(time_ms),
            stack,
            state: SampleState::Running,
            count,
            nanoseconds: count.saturating_mul(period_ns),
        })
    }

    /// Attributes each rethrow to the most frequent original site of its type, if there is one.
    fn write_throws(&mut self, mut throws: Vec<(u32, bool, StackId, u64, i64)>) {
        throws.sort_unstable();
        for throws in throws.chunk_by(|a, b| a.0 == b.0) {
            let sites = throws.chunk_by(|a, b| (a.1, a.2) == (b.1, b.2)).filter(|site| !site[0].1);
            let main_site = sites.max_by_key(|site| site.iter().map(|throw| throw.3).sum::<u64>());
            for &(type_id, is_rethrow, stack, count, time_ms) in throws {
                let stack = main_site.filter(|_| is_rethrow).map_or(stack, |site| site[0].2);
                let stack = self.append_type(stack, type_id);
                let weights = Weights::from_metric(Metric::Exceptions, count);
                self.recording.profile.add_weights(stack, weights);
                self.recording.record_time(time_ms, stack, weights);
                self.recording
                    .stats
                    .caveats
                    .add(Caveat::CountedRethrows, if is_rethrow { count } else { 0 });
            }
        }
    }

    fn append_type(&mut self, stack: StackId, type_id: u32) -> StackId {
        let name = decode_utf16(self.trace.weights.strings.get(type_id));
        self.recording.profile.intern_type_frame(stack, &name)
    }

    fn append_readier(&mut self, stack: StackId, index: ThreadIndex) -> StackId {
        let (table, profile) = (&self.trace.processes, &mut self.recording.profile);
        let name = *self.readier_frames.entry(index).or_insert_with(|| {
            let thread = &table.threads[index as usize];
            let process =
                thread.process.and_then(|process| table.processes[process as usize].get_name());
            profile.intern_name(&format!(
                "[readied by thread {} of {}]",
                thread.id,
                process.unwrap_or(UNKNOWN_FRAME)
            ))
        });
        profile.intern_stack(stack, name)
    }

    /// Appends the frames of `raw_stack` to `base`.
    fn resolve_stack(&mut self, base: StackId, raw_stack: RawStack, ticks: i64) -> StackId {
        let (mut segments, mut stack, mut next) = (Vec::new(), base, raw_stack);
        while let Some(segment) = self.trace.weights.stacks.get_segment(next) {
            if let Some(&resolved) = self.stacks.get(&(base as u32, next)) {
                stack = resolved as StackId;
                break;
            }
            segments.push((next, segment));
            next = segment.caller;
        }
        let mut depends_on_time = false;
        for (id, segment) in segments.into_iter().rev() {
            for &address in segment.get_addresses().iter().rev() {
                let name = self.resolve_address(address, ticks, &mut depends_on_time);
                let profile = &mut self.recording.profile;
                // Consecutive unnamed frames of one image are one frame.
                if profile.stacks()[stack].name != name || !profile.get_name(name).starts_with('[')
                {
                    stack = profile.intern_stack(stack, name);
                }
            }
            if !depends_on_time {
                self.stacks.insert((base as u32, id), stack as u32);
            }
        }
        stack
    }

    fn resolve_address(
        &mut self,
        address: u64,
        ticks: i64,
        stack_depends_on_time: &mut bool,
    ) -> NameId {
        if let Some(&name) = self.frames.get(&address) {
            return name;
        }
        let (profile, mut depends_on_time) = (&mut self.recording.profile, false);
        let get_string = |id| decode_utf16(self.trace.weights.strings.get(id));
        let name = if let Some(method) =
            self.process.methods.find(address, ticks, &mut depends_on_time)
        {
            let module = self.process.clr.as_ref().and_then(|clr| clr.modules.get(&method.module));
            let name = get_string(method.name).replace('\0', ".");
            profile.intern_frame(name.trim_matches('.'), module.map_or("", String::as_str))
        } else if let Some(image) = [self.process, self.kernel]
            .iter()
            .find_map(|process| process.images.find(address, ticks, &mut depends_on_time))
        {
            let pdb = self.trace.kernel.pdbs.get((image.module as usize).wrapping_sub(1));
            let function =
                pdb.and_then(|pdb| self.symbols.find_function(pdb, address - image.start));
            profile.intern_frame(&function.unwrap_or_default(), &get_string(image.name))
        } else {
            profile.intern_name(UNKNOWN_FRAME)
        };
        if !depends_on_time {
            self.frames.insert(address, name);
        }
        *stack_depends_on_time |= depends_on_time;
        name
    }
}
