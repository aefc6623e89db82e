//! Joins the recordings that different formats have of the same process.
//!
//! Invariant: a process's CPU samples come from one sampler, so that no time is counted twice.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
};

use fleetcap_protocol::model::Runtime;

use super::{
    Caveat, EventKind, Recording, RuntimeStats,
    nettrace::{POSTGRESQL, POSTGRESQL_PORT_SUFFIX},
    samples::SampleSource,
};
use crate::model::{CallStats, OutboundKind, OutboundTarget};

/// Returns `recording`, followed by the recordings in its `processes`.
pub(super) fn split_by_process(mut recording: Recording) -> Vec<Recording> {
    let mut processes: Vec<_> = take(&mut recording.processes).into_values().collect();
    for process in &mut processes {
        if process.intervals.is_empty() {
            recording.intervals.iter().for_each(|&(from, to)| process.record_interval(from, to));
        }
        process.stats.coverage.merge_concurrent(&recording.stats.coverage);
    }
    if !processes.is_empty() && recording.profile.stacks().len() == 1 {
        // Recorded time is summed over processes, and this recording is not one.
        recording.stats.seconds = 0.0;
        recording.stats.coverage = Default::default();
        recording.intervals.clear();
    }
    processes.insert(0, recording);
    processes.iter_mut().for_each(Recording::infer_coverage);
    processes
}

/// Joins the recordings of one capture on one host. One whose pid is unknown stays separate.
pub(crate) fn join_by_process(recordings: Vec<Recording>) -> Vec<Recording> {
    let identities = recordings.iter().map(|recording| &recording.process);
    let namespace_pids: BTreeMap<_, _> =
        identities.filter_map(|process| process.pid.zip(process.namespace_pid)).collect();
    let find_host_pid = |namespace_pid: Option<u32>| {
        let mut candidates = (namespace_pids.iter())
            .filter(|&(_, &candidate)| namespace_pid.is_none_or(|pid| pid == candidate));
        candidates.next().filter(|_| candidates.next().is_none()).map(|(&pid, _)| pid)
    };
    let (mut joined, mut recordings_by_pid) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for recording in recordings {
        // In an ETW trace, a process without a pid is not the observed one.
        let infer_pid =
            || find_host_pid(recording.process.namespace_pid).filter(|_| !recording.is_from_etw);
        match recording.process.pid.or_else(infer_pid) {
            Some(pid) => recordings_by_pid.entry(pid).or_default().push(recording),
            None => joined.push(recording),
        }
    }
    for mut recordings in recordings_by_pid.into_values() {
        discard_duplicate_etw_events(&mut recordings);
        discard_superseded_samples(&mut recordings);
        name_polled_servers(&mut recordings);
        discard_duplicate_polled_calls(&mut recordings);
        name_postgresql_server(&mut recordings);
        discard_stale_heap_sizes(&mut recordings);
        // An observations file, which is read last, has the name that `--app` matches.
        joined.extend(recordings.into_iter().rev().reduce(join_recordings));
    }
    joined
}

/// Discards the calls that were polled from TCP statistics, if the runtime's events explain them.
/// Only the port identifies a server in both, since the runtime may use a host name.
fn discard_duplicate_polled_calls(recordings: &mut [Recording]) {
    let mut traced_ms = BTreeMap::<_, f64>::new();
    for recording in recordings.iter().filter(|recording| !recording.is_from_observations) {
        for (target, calls) in &recording.stats.outbound_calls {
            *traced_ms.entry(get_port(target)).or_default() += calls.get_total_ms();
        }
    }
    for recording in recordings.iter_mut().filter(|recording| recording.is_from_observations) {
        recording.stats.outbound_calls.retain(|target, calls| {
            traced_ms.get(&get_port(target)).is_none_or(|&ms| ms < calls.get_total_ms() / 4.0)
        });
    }
}

/// Gives a polled address the runtime's name for it, if each source has one server on that port.
fn name_polled_servers(recordings: &mut [Recording]) {
    let mut servers = BTreeMap::<_, [BTreeSet<String>; 2]>::new();
    for recording in &*recordings {
        let targets = recording.stats.outbound_calls.keys();
        for target in targets.filter(|target| target.kind != OutboundKind::Connect) {
            let source_index = usize::from(recording.is_from_observations);
            servers.entry(get_port(target)).or_default()[source_index]
                .insert(target.endpoint.clone());
        }
    }
    for recording in recordings.iter_mut().filter(|recording| recording.is_from_observations) {
        for (mut target, calls) in take(&mut recording.stats.outbound_calls) {
            if let Some([names, addresses]) = servers.get(&get_port(&target))
                && let (Some(name), 1, 1) = (names.first(), names.len(), addresses.len())
            {
                target.endpoint.clone_from(name);
            }
            recording.stats.outbound_calls.insert(target, calls);
        }
    }
}

fn get_port(target: &OutboundTarget) -> Option<u16> {
    target.endpoint.rsplit(':').next()?.parse().ok()
}

/// Names the server of Npgsql's commands, if the polled calls of exactly one server match them: by
/// PostgreSQL's port, or else by their mean and total duration. Those calls are then discarded.
fn name_postgresql_server(recordings: &mut [Recording]) -> Option<()> {
    const MAX_DURATION_RATIO: f64 = 3.0;
    let unnamed = OutboundTarget { kind: OutboundKind::Database, endpoint: POSTGRESQL.to_owned() };
    let commands = recordings.iter().find_map(|other| other.stats.outbound_calls.get(&unnamed))?;
    let has_similar_durations = |calls: &CallStats| {
        [CallStats::compute_mean_ms, CallStats::get_total_ms].iter().all(|measure| {
            (1.0 / MAX_DURATION_RATIO..MAX_DURATION_RATIO)
                .contains(&(measure(calls) / measure(commands)))
        })
    };
    let polled_calls = (recordings.iter().filter(|recording| recording.is_from_observations))
        .flat_map(|recording| &recording.stats.outbound_calls);
    let (mut servers, mut other_servers): (Vec<_>, Vec<_>) =
        polled_calls.partition(|(target, _)| target.endpoint.ends_with(POSTGRESQL_PORT_SUFFIX));
    if servers.is_empty() {
        servers.extend(other_servers.extract_if(.., |(_, calls)| has_similar_durations(calls)));
    }
    let [(server, _)] = servers[..] else { return None };
    let server = server.clone();
    for calls in recordings.iter_mut().map(|recording| &mut recording.stats.outbound_calls) {
        calls.remove(&server);
        if let Some(commands) = calls.remove(&unnamed) {
            let target = OutboundTarget { kind: OutboundKind::Database, ..server.clone() };
            calls.entry(target).or_default().merge(&commands);
        }
    }
    Some(())
}

/// Prefers the polled sizes of a Go heap to those of its profiles, which lag by up to two collections.
fn discard_stale_heap_sizes(recordings: &mut [Recording]) {
    let has_polled_sizes = (recordings.iter()).any(|recording| {
        recording.is_from_observations && !recording.stats.managed_heap.is_empty()
    });
    for recording in recordings.iter_mut().filter(|recording| !recording.is_from_observations) {
        recording.stats.managed_heap.retain(|_, _| !has_polled_sizes);
    }
}

/// Keeps only the CPU samples of an ETW trace, if EventPipe recorded the runtime's events too.
fn discard_duplicate_etw_events(recordings: &mut [Recording]) {
    let has_runtime_events = recordings.iter().any(|recording| {
        !recording.is_from_etw && recording.stats.coverage.get_seconds(EventKind::Gc).is_some()
    });
    for recording in recordings.iter_mut().filter(|other| has_runtime_events && other.is_from_etw) {
        // Only ETW has the IIS stages and status codes of requests.
        let RuntimeStats { seconds, span_ms, request_details, .. } = take(&mut recording.stats);
        recording.stats = RuntimeStats { seconds, span_ms, request_details, ..Default::default() };
        recording.timeline = Default::default();
        recording.timed_weights = Default::default();
        recording.profile.clear_weights();
        recording.infer_coverage();
    }
}

/// Prefers the kernel's samples, unless only the runtime's own sampler can name the frames.
fn discard_superseded_samples(recordings: &mut [Recording]) {
    let needs_runtime_names = (recordings.iter()).any(|recording| {
        matches!(recording.process.runtime, Some(Runtime::Java | Runtime::Python))
    });
    let get_priority = |recording: &Recording| match recording.sample_source {
        SampleSource::Kernel if needs_runtime_names => 0,
        SampleSource::Runtime => 1,
        SampleSource::RuntimeCpuTimer => 2,
        SampleSource::Kernel => 3,
    };
    let sampled = recordings.iter().filter(|recording| !recording.samples.is_empty());
    let best_priority = sampled.map(get_priority).max();
    for recording in recordings {
        if Some(get_priority(recording)) < best_priority {
            let sample_count = take(&mut recording.samples).count_samples();
            recording.stats.caveats.add(Caveat::SupersededSamples, sample_count);
            recording.stats.inferred_sample_count = 0;
            recording.stats.unclassified_sample_count = 0;
        }
    }
}

fn join_recordings(mut joined: Recording, other: Recording) -> Recording {
    let stack_ids = joined.profile.merge(&other.profile);
    if !other.samples.is_empty() {
        joined.sample_source = other.sample_source;
        joined.intervals = other.intervals;
        joined.samples.merge(other.samples, &stack_ids);
    }
    if joined.thread_cpu.is_empty() {
        joined.thread_cpu = other.thread_cpu;
    }
    joined.process.merge(other.process);
    // A runtime's thread names are not truncated, as the operating system's are.
    joined.thread_names.extend(other.thread_names);
    for mut dump in other.thread_dumps {
        dump.threads.iter_mut().for_each(|thread| thread.stack = stack_ids[thread.stack]);
        joined.thread_dumps.push(dump);
    }
    if let (None, Some(mut error)) = (&joined.fatal_error, other.fatal_error) {
        error.stack = stack_ids[error.stack];
        joined.fatal_error = Some(error);
    }
    let get_stack = |_, stack: u32| Some(stack_ids[stack as usize] as u32);
    joined.timed_weights.import(other.timed_weights, get_stack);
    for (second, weights) in other.timeline.into_seconds() {
        *joined.timeline.get_weights_mut(second.saturating_mul(1000)) += weights;
    }
    let (seconds, mut coverage) =
        (joined.stats.seconds.max(other.stats.seconds), joined.stats.coverage);
    coverage.merge_concurrent(&other.stats.coverage);
    joined.stats.merge(other.stats);
    (joined.stats.seconds, joined.stats.coverage) = (seconds, coverage);
    joined.marks.extend(other.marks);
    joined.files_read += other.files_read;
    joined.diagnostics.extend(other.diagnostics);
    joined
}
