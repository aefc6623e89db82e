//! Detects deadlocks and hangs: threads that stay in the same application code in every dump.

use std::cmp::Reverse;

use super::{
    FindingKind::*,
    Severity,
    context::Context,
    instance::Instance,
    ranking::Signal,
    services::is_entry_point,
    waits::{WaitGroup, WaitKind, find_lock_cycle},
};
use crate::{
    format::{format_count, format_millis},
    model::StackId,
};

const MAX_LISTED_LOCATION_COUNT: usize = 4;
/// Outside requests, this many more threads than on the reference must be stuck, or must pile up.
const MIN_EXCESS_THREAD_COUNT: usize = 3;
/// Two threads that wait for semaphores or tasks can be waiting for each other.
const MIN_DEADLOCK_THREAD_COUNT: usize = 2;
/// A server that uses fewer cores is not serving requests.
const MAX_IDLE_CORES: f64 = 0.01;

pub(super) fn detect_stuck_threads<'a>(context: &Context<'a>) -> Vec<Signal<'a>> {
    let instance = context.instance;
    let groups = instance.waits.iter().filter_map(|(&(kind, function), group)| {
        is_hung(context, kind, function?, group).then_some((kind, group))
    });
    let mut groups: Vec<_> = groups.collect();
    groups.sort_by_key(|&(kind, group)| (kind, Reverse(group.stuck_thread_count)));
    let cycle = find_cycle_stacks(instance);
    let Some(stack) = cycle.first().copied().or(groups.first().map(|(_, group)| group.stack))
    else {
        return Vec::new();
    };
    let format_location = |stack| instance.stacks.format_location(stack);
    let mut sentences = Vec::new();
    if !cycle.is_empty() {
        let locations =
            cycle.iter().take(MAX_LISTED_LOCATION_COUNT).map(|&stack| format_location(stack));
        sentences.push(format!(
            "{} is deadlocked: each of {} holds a lock that another one waits for, in {}.",
            instance.name,
            format_count(cycle.len() as u64, "thread"),
            locations.collect::<Vec<_>>().join(" and "),
        ));
    }
    if let Some(stuck_ms) = groups.iter().map(|(_, group)| group.stuck_ms).max() {
        let locations = groups.iter().take(MAX_LISTED_LOCATION_COUNT).map(|(kind, group)| {
            let reason = if *kind == WaitKind::Lock { " on a lock" } else { "" };
            format!(
                "{}{reason} in {}",
                format_count(group.stuck_thread_count as u64, "thread"),
                format_location(group.stack)
            )
        });
        sentences.push(format!(
            "{} has threads that are stuck, for at least {}: {}.",
            instance.name,
            format_millis(stuck_ms as f64),
            locations.collect::<Vec<_>>().join("; "),
        ));
    }
    // A hung lock holder is the cause, and the threads that wait for it are the symptom.
    let holder_stack =
        groups.first().and_then(|(_, group)| group.holder_stack).filter(|_| cycle.is_empty());
    sentences.extend(
        holder_stack.map(|stack| format!("The lock is held in {}.", format_location(stack))),
    );
    vec![Signal {
        severity: Severity::Critical,
        function: instance.stacks.find_responsible_function(stack),
        next_step: format!(
            "Save every thread's stack with {}, then restart the app.",
            instance.format_capture_command("threads")
        ),
        pid: groups.first().map_or(instance.processes[0].info.pid, |(_, group)| group.pid),
        stack: Some(stack),
        ..Signal::new_warning(Deadlock, instance, 1.0, sentences.join(" "))
    }]
}

/// Returns the stacks of the threads in a lock cycle, sorted by function so that hosts agree.
fn find_cycle_stacks(instance: &Instance) -> Vec<StackId> {
    let last_dumps = instance.processes.iter().filter_map(|process| process.thread_dumps.last());
    let cycle = last_dumps.map(find_lock_cycle).find(|cycle| !cycle.is_empty()).unwrap_or_default();
    let mut stacks: Vec<_> = cycle.iter().map(|thread| thread.stack).collect();
    stacks.sort_by_key(|&stack| instance.stacks.find_responsible_function(stack).ok_or(()));
    stacks
}

/// Idle threads never move either, so a stuck group needs further evidence.
fn is_hung<'a>(
    context: &Context<'a>,
    kind: WaitKind,
    function: &'a str,
    group: &WaitGroup,
) -> bool {
    let instance = context.instance;
    let thread_count = group.stuck_thread_count;
    if thread_count == 0 {
        return false;
    }
    let measure = |peer: &Instance<'a>| peer.count_waiting_threads(kind, Some(function));
    let reference = context.compute_reference(("stuck", kind, function), measure);
    let exceeds_reference = |min_excess: usize| {
        reference
            .is_some_and(|reference| thread_count as f64 >= 4.0 * reference + min_excess as f64)
    };
    let is_thread_count_growing = group.stuck_thread_growth >= MIN_EXCESS_THREAD_COUNT;

    match kind {
        WaitKind::Lock if !group.is_semaphore && !is_entry_point(function) => true,
        WaitKind::Lock | WaitKind::Join if group.is_in_request => true,
        // After an `await`, a request's stack has no frame of the web framework.
        WaitKind::Join if group.is_in_work_item && thread_count >= MIN_EXCESS_THREAD_COUNT => true,
        // A request that streams or polls waits for as long.
        WaitKind::Other if group.is_in_request => {
            let is_idle = instance.cores.is_some_and(|cores| cores < MAX_IDLE_CORES);
            is_thread_count_growing
                || exceeds_reference(MIN_EXCESS_THREAD_COUNT)
                || is_idle && thread_count >= MIN_EXCESS_THREAD_COUNT
        }
        // Outside a request, a hang differs from an idle pool in that threads pile up, or in that
        // the process does far less work than the reference, where no thread waits there.
        WaitKind::Other => {
            let reference_cores = context.compute_reference("cores", |peer| peer.cores);
            let has_stopped_working = (instance.cores.zip(reference_cores))
                .is_some_and(|(cores, reference)| 4.0 * cores < reference);
            (is_thread_count_growing || has_stopped_working)
                && exceeds_reference(MIN_EXCESS_THREAD_COUNT)
                && reference == Some(0.0)
        }
        _ => {
            is_thread_count_growing
                || exceeds_reference(MIN_DEADLOCK_THREAD_COUNT) && reference == Some(0.0)
        }
    }
}
