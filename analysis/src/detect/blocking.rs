//! Detects threads that block on tasks, timers or I/O, and the thread pool starvation that follows.

use fleetcap_protocol::model::Runtime;

use super::{
    FindingKind::*, attribution::Site, context::Context, instance::Instance, ranking::Signal,
    services::is_entry_point, waits::WaitKind,
};
use crate::{format::format_count, model::Metric};

/// The thresholds are mean numbers of blocked threads. Against a reference, a function must have
/// `MIN_RELATIVE_THREAD_COUNT`, and `MIN_FACTOR` times more.
const MIN_RELATIVE_THREAD_COUNT: f64 = 0.8;
const MIN_FACTOR: f64 = 6.0;
const MIN_ABSOLUTE_TASK_THREAD_COUNT: f64 = 1.5;
/// Thread-per-request servers normally have several threads in I/O.
const MIN_ABSOLUTE_OTHER_THREAD_COUNT: f64 = 8.0;
/// Their number follows the clients', so each wait must also be far longer than a request's CPU time.
const MIN_WAIT_TO_CPU_RATIO: f64 = 500.0;
/// Dumps are evidence only if they show this many blocked threads in all.
const MIN_OBSERVATION_COUNT: usize = 6;
/// A pool also adds a few threads while a healthy application warms up.
const MIN_INJECTION_COUNT: u64 = 10;

pub(super) fn detect_blocked_threads<'a>(context: &Context<'a>) -> Vec<Signal<'a>> {
    let instance = context.instance;
    let keys = instance.waits.keys().filter(|key| key.0 != WaitKind::Lock);
    let mut signals: Vec<_> =
        keys.filter_map(|&(kind, function)| examine_function(context, kind, function?)).collect();
    if signals.is_empty() {
        signals.extend(detect_starvation(instance));
    }
    signals
}

fn examine_function<'a>(
    context: &Context<'a>,
    kind: WaitKind,
    function: &'a str,
) -> Option<Signal<'a>> {
    let instance = context.instance;
    let group = &instance.waits[&(kind, Some(function))];
    let is_task_wait = kind == WaitKind::Join;
    // Outside a request, a thread that waits for I/O or an event is idle.
    let is_work = group.is_in_request || group.is_in_work_item;
    let is_request_or_task_wait = is_work || is_task_wait && !is_entry_point(function);
    // Elsewhere, waiting for a task is how a thread or goroutine normally divides its work.
    let starves_pool = is_task_wait && is_work && instance.runtime == Some(Runtime::Dotnet);
    if group.observation_count < MIN_OBSERVATION_COUNT
        || group.stuck_thread_count > 0
        || !is_request_or_task_wait
    {
        return None;
    }
    let (key, thread_count) = (("blocking", kind, function), group.mean_thread_count);
    let measure = |peer: &Instance<'a>| peer.count_waiting_threads(kind, Some(function));
    // A few dumps can all miss the normal I/O of a host that has less load.
    let measure_upper_bound = |peer: &Instance<'a>| {
        let dump_count = peer.processes.iter().map(|process| process.thread_dumps.len()).max()?;
        Some(measure(peer)?.max(if starves_pool { 0.0 } else { 1.5 / dump_count as f64 }))
    };
    let is_relative = thread_count >= MIN_RELATIVE_THREAD_COUNT
        && context.exceeds_reference(("upper bound", key), MIN_FACTOR, measure_upper_bound);
    let min_thread_count =
        if starves_pool { MIN_ABSOLUTE_TASK_THREAD_COUNT } else { MIN_ABSOLUTE_OTHER_THREAD_COUNT };
    let has_long_waits = instance.runtime == Some(Runtime::Dotnet)
        || instance.cores.is_none_or(|cores| thread_count >= MIN_WAIT_TO_CPU_RATIO * cores);
    let is_absolute = has_long_waits
        && thread_count >= min_thread_count / 2.0
        && context.compute_fleet_level(key, measure) >= min_thread_count;
    if !is_relative && !is_absolute {
        return None;
    }
    let reference = context.compute_reference(key, measure);
    let text = format!(
        "on average {thread_count:.1} threads of {} block {}in {}{}.{}",
        instance.name,
        if is_task_wait { "on a task " } else { "" },
        instance.stacks.format_location(group.stack),
        context.format_reference(reference.filter(|_| is_relative), |count| format!("{count:.1}")),
        describe_starvation(instance).map(|text| format!(" The {text}")).unwrap_or_default(),
    );
    let next_step = match starves_pool {
        true => format!("Await the task in {function} instead of blocking a thread on it."),
        false => format!("Find out what {function} waits for, and give the wait a timeout."),
    };
    // A starved pool delays the completion of outbound calls. If the reference blocks in the same
    // function, the code is as before, and the dependency is the cause.
    let mut callees = instance.stacks.iter_names(group.stack).take_while(|&name| name != function);
    let is_network_wait = callees.any(|name| name.starts_with("System.Net."));
    let has_starved_pool = starves_pool || !is_network_wait && count_injections(instance) > 0;
    let delays_calls = has_starved_pool && (!is_relative || reference == Some(0.0));
    let is_traced =
        instance.get_attribution(Metric::OffCpu).get_weight(Site::from_function(Some(function)))
            > 0;
    Some(Signal {
        is_relative,
        function: Some(function),
        next_step,
        pid: group.pid,
        metric: is_traced.then_some(Metric::OffCpu),
        stack: Some(group.stack),
        symptoms: [MemoryLeak, NativeMemory]
            .into_iter()
            .chain(delays_calls.then_some(Dependency))
            .collect(),
        local_symptoms: is_task_wait.then_some(Cpu).into_iter().collect(),
        ..Signal::new_warning(Blocking, instance, instance.compute_time_share(thread_count), text)
    })
}

fn count_injections(instance: &Instance) -> u64 {
    instance.processes.iter().map(|process| process.stats.starvation_count).sum()
}

fn describe_starvation(instance: &Instance) -> Option<String> {
    let peak_thread_count =
        instance.processes.iter().map(|process| process.stats.peak_pool_threads).max()?;
    let injections = Some(count_injections(instance)).filter(|&count| count > 0)?;
    Some(format!(
        "thread pool is starved: blocked work items caused {}, up to {peak_thread_count} threads.",
        format_count(injections, "thread injection"),
    ))
}

/// Without dumps, the function that blocks is the one with the most traced blocked time.
fn detect_starvation<'a>(instance: &'a Instance<'a>) -> Option<Signal<'a>> {
    let starvation = describe_starvation(instance)?;
    let is_task_wait = |stack| {
        instance
            .stacks
            .iter_names(stack)
            .any(|name| name.starts_with("System.Threading.Tasks.Task.InternalWait"))
    };
    let site = [Metric::OffCpu, Metric::ThreadTime].into_iter().find_map(|metric| {
        let mut sites = instance.get_attribution(metric).list_top_sites(0.05).into_iter();
        sites.find(|(site, weight)| {
            site.function.is_some_and(|name| !is_entry_point(name)) && is_task_wait(weight.stack)
        })
    });
    let location = site.map(|(_, weight)| {
        format!(" Threads block in {}.", instance.stacks.format_location(weight.stack))
    });
    let text = format!("the {starvation}{}", location.unwrap_or_default());
    let is_warning = count_injections(instance) >= MIN_INJECTION_COUNT;
    Some(Signal {
        severity: if is_warning { super::Severity::Warning } else { super::Severity::Info },
        function: site.and_then(|(site, _)| site.function),
        next_step: format!(
            "See where its threads block: {}.",
            instance.format_capture_command("threads")
        ),
        stack: site.map(|(_, weight)| weight.stack),
        ..Signal::new_warning(Blocking, instance, if site.is_some() { 0.6 } else { 0.2 }, text)
    })
}
