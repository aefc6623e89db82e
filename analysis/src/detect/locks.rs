//! Detects lock convoys, from the runtime's wait events and from thread dumps.

use std::collections::BTreeSet;

use fleetcap_protocol::model::Runtime;

use super::{
    FindingKind::*,
    attribution::Site,
    context::Context,
    instance::Instance,
    ranking::Signal,
    waits::{WaitGroup, WaitKind},
};
use crate::{format::format_percent, model::Metric};

/// The thresholds are mean numbers of waiting threads. Against a reference, a function must have
/// `MIN_RELATIVE_THREAD_COUNT`, and `MIN_FACTOR` times more.
const MIN_RELATIVE_THREAD_COUNT: f64 = 0.2;
const MIN_FACTOR: f64 = 6.0;
const MIN_ABSOLUTE_THREAD_COUNT: f64 = 1.0;
/// For waits that have no application frame.
const MIN_UNATTRIBUTED_THREAD_COUNT: f64 = 8.0;
/// The smallest share of request time, where requests are known.
const MIN_TIME_SHARE: f64 = 0.2;
/// Against a reference, a lock that has a waiter for this share of the time needs no such share.
const MIN_QUEUED_TIME_SHARE: f64 = 0.5;
/// Dumps are evidence only if they show this many waiting threads in all.
const MIN_OBSERVATION_COUNT: usize = 4;

pub(super) fn detect_contention<'a>(context: &Context<'a>) -> Vec<Signal<'a>> {
    let instance = context.instance;
    let traced = instance.get_attribution(Metric::Contention).list_top_sites(0.1).into_iter();
    let dumped = instance.waits.keys().filter(|key| key.0 == WaitKind::Lock).map(|key| key.1);
    let functions: BTreeSet<_> = traced.map(|(site, _)| site.function).chain(dumped).collect();
    functions.into_iter().filter_map(|function| examine_function(context, function)).collect()
}

fn count_contending_threads<'a>(instance: &Instance<'a>, function: Option<&'a str>) -> Option<f64> {
    let group = instance.waits.get(&(WaitKind::Lock, function));
    if group.is_some_and(|group| is_waiting_for_work(instance, group)) {
        return Some(0.0);
    }
    let traced = instance.compute_rate(Metric::Contention, Site::from_function(function));
    // Threads that never get the lock are a deadlock, or idle.
    let group = group.filter(|group| {
        group.observation_count >= MIN_OBSERVATION_COUNT && group.stuck_thread_count == 0
    });
    let dumped = instance.count_waiting_threads(WaitKind::Lock, function);
    let dumped = dumped.map(|thread_count| group.map_or(0.0, |_| thread_count));
    traced.map(|nanoseconds| nanoseconds / 1e9).into_iter().chain(dumped).reduce(f64::max)
}

/// Outside requests, workers wait on a semaphore until there is work. A pool thread may be
/// continuing a request, unless far more of them wait than there are requests.
fn is_waiting_for_work(instance: &Instance, group: &WaitGroup) -> bool {
    let exceeds_requests = (instance.compute_request_concurrency())
        .is_some_and(|concurrency| group.mean_thread_count > 4.0 * concurrency);
    group.is_semaphore && !group.is_in_request && (!group.is_in_work_item || exceeds_requests)
}

fn examine_function<'a>(context: &Context<'a>, function: Option<&'a str>) -> Option<Signal<'a>> {
    let instance = context.instance;
    let measure = |peer: &Instance<'a>| count_contending_threads(peer, function);
    let thread_count = measure(instance)?;
    let time_share = instance.compute_time_share(thread_count);
    // A runtime's own locks are also contended briefly whenever the host is short of CPU.
    let min_thread_count =
        if function.is_some() { MIN_RELATIVE_THREAD_COUNT } else { MIN_UNATTRIBUTED_THREAD_COUNT };
    let is_relative = thread_count >= min_thread_count
        && context.exceeds_reference(("lock", function), MIN_FACTOR, measure);
    let has_requests = instance.compute_request_rate().is_some();
    let fleet_thread_count = context.compute_fleet_level(("lock", function), measure);
    let is_absolute = function.is_some()
        && thread_count >= MIN_RELATIVE_THREAD_COUNT
        && (fleet_thread_count >= MIN_ABSOLUTE_THREAD_COUNT
            || has_requests
                && fleet_thread_count >= MIN_RELATIVE_THREAD_COUNT
                && time_share >= 2.0 * MIN_TIME_SHARE);
    // Requests that queue behind blocked pool threads lower the share, but are part of the convoy.
    let blocks_pool = thread_count >= MIN_ABSOLUTE_THREAD_COUNT;
    // Waits that outlast a recording window count as one waiter at most, whatever the queue's length.
    let is_queue_persistent = blocks_pool || is_relative && thread_count >= MIN_QUEUED_TIME_SHARE;
    if !is_relative && !is_absolute || time_share < MIN_TIME_SHARE && !is_queue_persistent {
        return None;
    }
    // On a host that is short of CPU, a holder that waits for a core delays a few other threads.
    let is_short_of_cpu = instance.run_queue_length > thread_count;
    if is_short_of_cpu && !blocks_pool {
        return None;
    }
    let group = instance.waits.get(&(WaitKind::Lock, function));
    let traced =
        instance.get_attribution(Metric::Contention).sites.get(&Site::from_function(function));
    let stack = traced.map(|weight| weight.stack).or(group.map(|group| group.stack))?;
    let traced_holder =
        instance.get_attribution(Metric::LockHolders).list_top_sites(0.5).into_iter().next();
    let holder_stack = group
        .and_then(|group| group.holder_stack)
        .or(traced_holder.map(|(_, weight)| weight.stack));
    let holder = holder_stack
        .map(|stack| format!(" The lock is held in {}.", instance.stacks.format_location(stack)));
    let reference = context.compute_reference(("lock", function), measure).filter(|_| is_relative);
    let request_share = (has_requests && time_share >= MIN_TIME_SHARE)
        .then(|| format!(" That is {} of request time.", format_percent(time_share)));
    let text = format!(
        "on average {thread_count:.1} threads of {} wait for a lock in {}{}.{}{}",
        instance.name,
        instance.stacks.format_location(stack),
        context.format_reference(reference, |count| format!("{count:.1}")),
        request_share.unwrap_or_default(),
        holder.unwrap_or_default(),
    );
    // The holder's own work or sleep is part of the convoy if most of the time is spent waiting.
    let is_convoy = thread_count >= instance.cores.unwrap_or(0.0);
    // In .NET, an outbound call completes only when a pool thread is free.
    let delays_calls = blocks_pool && instance.runtime == Some(Runtime::Dotnet);
    Some(Signal {
        is_relative,
        function,
        next_step: "Shorten the code that runs under the lock, or use one lock for each key."
            .to_owned(),
        metric: traced.map(|_| Metric::Contention),
        stack: Some(stack),
        is_symptom: is_short_of_cpu,
        symptoms: [Blocking, MemoryLeak, NativeMemory]
            .into_iter()
            .chain(is_convoy.then_some(Cpu))
            .chain(delays_calls.then_some(Dependency))
            .collect(),
        ..Signal::new_warning(LockContention, instance, time_share, text)
    })
}
