//! Reads observations files: resource usage, thread CPU times, thread dumps and exits.

use std::fs::File;

use fleetcap_protocol::observations::{
    HeapCounters, Observation, OutboundCalls, ProcessUsage, ThreadCpu,
};

use super::{
    Caveat, CounterRow, EventKind, ReadError, Reader, Recording, check_memory_limit,
    lines::{self, LineStatus},
    source::decompress,
    spec::{FormatSpec, group_by_capture, has_suffix},
};
use crate::model::{ManagedHeap, OutboundKind, OutboundTarget, ProcessInfo};

pub(super) const FORMAT: FormatSpec = FormatSpec {
    name: "observations.jsonl",
    matches_name: |name| has_suffix(name, &[".jsonl"]) && name.contains("observations"),
    matches_content: |prefix| {
        let types: [&[u8]; 2] = [br#"{"type":"process","pid":"#, br#"{"type":"host_usage","#];
        types.iter().any(|start| prefix.bytes.starts_with(start))
    },
    stem_suffixes: &[],
    group_files: |sources, _| group_by_capture(sources),
    create_reader: |_| Box::new(ObservationsReader::default()),
};

const MAX_HEAP_RECORD_INTERVAL_MS: i64 = 5000;

#[derive(Default)]
struct ObservationsReader {
    /// A record takes less memory than twice its line, apart from the recording of a new process.
    line_bytes: usize,
}

impl Reader for ObservationsReader {
    fn read(&mut self, file: File, recording: &mut Recording) -> Result<(), ReadError> {
        lines::read_data_lines(decompress(file)?, "a JSON object with a `type`", |line| {
            let Ok(observation) = serde_json::from_str(line) else {
                return Ok(LineStatus::Malformed);
            };
            recording.parsed_record_count += 1;
            add_observation(recording, observation);
            self.line_bytes += line.len();
            check_memory_limit(2 * self.line_bytes + recording.processes.len() * 4096)?;
            Ok(LineStatus::Parsed)
        })
    }
}

fn add_observation(recording: &mut Recording, observation: Observation) {
    let time_range = recording.time_range;
    match observation {
        Observation::Process(identity) => {
            recording.get_process_mut(identity.pid).process = ProcessInfo {
                pid: Some(identity.pid),
                namespace_pid: Some(identity.namespace_pid),
                name: Some(identity.name),
                runtime: identity.runtime,
                executable: identity.executable,
                listen_ports: identity.listen_ports,
            };
        }
        Observation::Usage(usage) if time_range.contains(usage.time_ms) => {
            add_usage(recording.get_process_mut(usage.pid), usage);
        }
        Observation::ThreadCpu(record) => {
            add_thread_cpu(recording.get_process_mut(record.pid), record)
        }
        Observation::HostUsage(usage) if time_range.contains(usage.time_ms) => {
            recording.stats.host_usage.insert(usage.time_ms, usage);
        }
        Observation::Heap(counters) if time_range.contains(counters.time_ms) => {
            add_heap_counters(recording.get_process_mut(counters.pid), counters);
        }
        Observation::OutboundCalls(calls) if time_range.contains(calls.time_ms) => {
            add_outbound_calls(recording.get_process_mut(calls.pid), calls);
        }
        Observation::ThreadDump(dump) if time_range.contains(dump.time_ms) => {
            let process = recording.get_process_mut(dump.pid);
            process.stats.extend_span((dump.time_ms, dump.time_ms));
            process.stats.events += 1;
            process.add_thread_dump(dump);
        }
        Observation::Exit(mut exit) if time_range.contains(exit.time_ms) => {
            let process = recording.get_process_mut(exit.pid);
            exit.fatal_error.take().into_iter().for_each(|error| process.set_fatal_error(error));
            process.stats.exit = Some(exit);
        }
        Observation::Unavailable(unavailable) => recording.stats.unavailable.push(unavailable),
        _ => {}
    }
}

fn add_usage(process: &mut Recording, usage: ProcessUsage) {
    let to_float = |value: Option<u64>| value.map(|value| value as f64);
    let to_seconds = |nanoseconds| to_float(nanoseconds).map(|nanoseconds| nanoseconds / 1e9);
    let row = CounterRow {
        cpu_seconds: to_seconds(usage.cpu_ns),
        run_queue_seconds: to_seconds(usage.run_queue_ns),
        rss_bytes: to_float(usage.rss_bytes),
        anonymous_bytes: to_float(usage.anonymous_bytes),
        threads: to_float(usage.threads),
        handles: to_float(usage.handles),
        ..CounterRow::default()
    };
    process.stats.counters.entry(usage.pid).or_default().insert(usage.time_ms, row);
    process.stats.extend_span((usage.time_ms, usage.time_ms));
}

fn add_heap_counters(process: &mut Recording, counters: HeapCounters) {
    let HeapCounters { time_ms, used_bytes, committed_bytes, .. } = counters;
    process.is_from_observations = true;
    let stats = &mut process.stats;
    // The pauses cover the time since the previous record, unless the capture was paused.
    let previous_ms = stats.managed_heap.keys().next_back().copied().unwrap_or(time_ms);
    let covered_ms = time_ms.saturating_sub(previous_ms).clamp(0, MAX_HEAP_RECORD_INTERVAL_MS);
    stats.coverage.add(EventKind::Gc, covered_ms as f64 / 1000.0);
    stats
        .managed_heap
        .insert(time_ms, ManagedHeap { used_bytes, committed_bytes, is_after_collection: false });
    if counters.collection_count > 0 && counters.goal_bytes > 0 {
        // With Go's default GOGC, the goal is twice what the last collection left.
        let used_bytes = used_bytes.min(counters.goal_bytes / 2);
        let heap = ManagedHeap { used_bytes, committed_bytes, is_after_collection: true };
        stats.managed_heap.insert(time_ms.saturating_sub(1), heap);
    }
    // The count is capped, because the sums over processes do not saturate.
    stats.collections[2] += counters.collection_count.min(u32::MAX.into());
    counters.pauses_ns.iter().for_each(|&pause_ns| stats.gc_pauses.record(pause_ns as f64 / 1e6));
}

fn add_outbound_calls(process: &mut Recording, calls: OutboundCalls) {
    let OutboundCalls { endpoint, finished_ms, unfinished_ms, .. } = calls;
    process.stats.caveats.add(Caveat::SampledCalls, finished_ms.len() as u64);
    process.is_from_observations = true;
    let target = OutboundTarget { kind: OutboundKind::Socket, endpoint };
    let stats = process.stats.outbound_calls.entry(target).or_default();
    finished_ms.into_iter().for_each(|duration_ms| stats.finished.record(duration_ms as f64));
    stats.unfinished += unfinished_ms.len() as u64;
    stats.unfinished_ms +=
        unfinished_ms.into_iter().map(|duration_ms| duration_ms as f64).sum::<f64>();
}

fn add_thread_cpu(process: &mut Recording, record: ThreadCpu) {
    process.thread_cpu.add(&record);
    let names = record.threads.into_iter().filter_map(|thread| Some((thread.id, thread.name?)));
    process.thread_names.extend(names);
}
