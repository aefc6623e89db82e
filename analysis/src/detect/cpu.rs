//! Detects a function that uses too much CPU time, and a process that takes it from the others.

use super::{
    FindingKind::*,
    attribution::{Site, SiteWeight},
    context::Context,
    instance::Instance,
    ranking::Signal,
    services::{get_method_name, is_entry_point},
};
use crate::{
    format::{format_count, format_millis, format_percent},
    merge::outliers::apply_arcsine_transform,
    model::Metric,
};

/// The fewest samples in a function that are evidence of anything.
const MIN_FUNCTION_SAMPLE_COUNT: u64 = 25;
/// A function's share must exceed the reference by this much, and by `MIN_SIGMAS` standard errors.
const MIN_EXCESS_SHARE: f64 = 0.1;
const MIN_SIGMAS: f64 = 4.5;
/// The smallest factor by which a function's cost must exceed the reference, relative to the load.
const MIN_COST_FACTOR: f64 = 3.0;
const MIN_EXCESS_CORES: f64 = 0.02;
/// Without a reference, a function must have this share, and either use `MIN_DOMINANT_CORES` or
/// cost `MIN_DOMINANT_MS_PER_REQUEST`.
const MIN_DOMINANT_SHARE: f64 = 0.55;
const MIN_DOMINANT_CORES: f64 = 0.4;
const MIN_DOMINANT_MS_PER_REQUEST: f64 = 8.0;
/// A process competes with its neighbors only if it demands this many cores.
const MIN_COMPETING_CORES: f64 = 0.6;
/// Neighbors that demand fewer cores in total are idle, and lose nothing to a busy process.
const MIN_NEIGHBOR_DEMAND_CORES: f64 = 0.002;
/// Above this demand, threads queue for a core, which slows down everything that they measure.
const SATURATION_CORES: f64 = 0.8;
/// Middleware is the responsible frame of the framework code below it, which it does not cause.
const MIDDLEWARE_METHODS: [&str; 5] =
    ["Invoke", "InvokeAsync", "ServeHTTP", "doFilter", "__call__"];

pub(super) fn detect_cpu_usage<'a>(context: &Context<'a>) -> Vec<Signal<'a>> {
    let sites = context.instance.get_attribution(Metric::Cpu).list_top_sites(MIN_EXCESS_SHARE);
    let sites = sites.into_iter().filter(|(site, weight)| {
        site.function.is_some() && weight.weight >= MIN_FUNCTION_SAMPLE_COUNT
    });
    let mut signals: Vec<_> =
        sites.filter_map(|(site, weight)| examine_function(context, site, weight)).collect();
    if !signals.iter().any(|signal| signal.is_relative)
        && let Some(signal) = detect_competing_process(context)
    {
        signals = vec![signal];
    }
    signals
}

fn examine_function<'a>(
    context: &Context<'a>,
    site: Site<'a>,
    weight: SiteWeight,
) -> Option<Signal<'a>> {
    let instance = context.instance;
    let attribution = instance.get_attribution(Metric::Cpu);
    let share = attribution.get_share(site);
    // An entry point is responsible for all framework code, and its name can differ between hosts.
    if site.function.is_some_and(is_entry_point) && share < MIN_DOMINANT_SHARE {
        return None;
    }
    let reference_share =
        context.compute_reference(("cpu share", site), |peer| get_share(peer, site));
    let is_relative =
        reference_share.is_some_and(|reference| exceeds_reference(context, site, share, reference));
    if !is_relative && !is_dominant(context, site, share) {
        return None;
    }
    let reference_share = reference_share.filter(|_| is_relative);
    let usage = instance.cores.map(|cores| format!("{cores:.2} cores, "));
    let request_cost = compute_ms_per_request(instance, site)
        .map(|cost_ms| format!(" That is {} per request.", format_millis(cost_ms)));
    let text = format!(
        "{} uses {} of the CPU time of {} ({}{}){}.{}",
        instance.stacks.format_location(weight.stack),
        format_percent(share),
        instance.name,
        usage.unwrap_or_default(),
        format_count(attribution.total, "sample"),
        context.format_reference(reference_share, format_percent),
        request_cost.unwrap_or_default(),
    );
    // The share of the instance's CPU time that would go away with the excess.
    let reference = reference_share.unwrap_or(0.0);
    let impact = (share - reference) / (1.0 - reference);
    let busy_share =
        instance.cores.map_or(1.0, |cores| instance.compute_time_share(cores).max(0.5));
    let is_saturated = instance.get_cpu_demand().max(instance.run_queue_length) >= SATURATION_CORES;
    Some(Signal {
        is_relative,
        function: site.function,
        next_step: format!(
            "Check what changed in {} or in its input. The flame graph has its callers and callees.",
            site.function?
        ),
        metric: Some(Metric::Cpu),
        stack: Some(weight.stack),
        // Requests that queue up take memory.
        symptoms: [MemoryLeak, NativeMemory]
            .into_iter()
            .chain([Dependency, Blocking].into_iter().filter(|_| is_saturated))
            .collect(),
        local_symptoms: vec![Allocation]
            .into_iter()
            .filter(|_| !super::allocation::is_allocation_bound(instance, site))
            .collect(),
        ..Signal::new_warning(Cpu, instance, impact * busy_share, text)
    })
}

fn get_share(instance: &Instance, site: Site) -> Option<f64> {
    let attribution = instance.get_attribution(Metric::Cpu);
    // An idle instance that was sampled spends no time in the function.
    (attribution.total > 0 || instance.processes[0].cpu.is_some())
        .then(|| attribution.get_share(site))
}

fn compute_ms_per_request(instance: &Instance, site: Site) -> Option<f64> {
    Some(1000.0 * instance.compute_cores(site)? / instance.compute_request_rate()?)
}

fn exceeds_reference<'a>(
    context: &Context<'a>,
    site: Site<'a>,
    share: f64,
    reference_share: f64,
) -> bool {
    let instance = context.instance;
    let count_samples = |instance: &Instance| instance.get_attribution(Metric::Cpu).total as f64;
    let reference_count =
        context.compute_reference("cpu samples", |peer| Some(count_samples(peer)));
    let peer_count =
        context.service.baseline_instances.len().max(context.service.instances.len() - 1);
    let reference_count = (reference_count.unwrap_or(0.0) * peer_count as f64).max(1.0);
    let standard_error = (0.25 / count_samples(instance) + 0.25 / reference_count).sqrt();
    let is_significant = share - reference_share >= MIN_EXCESS_SHARE
        && apply_arcsine_transform(share) - apply_arcsine_transform(reference_share)
            >= MIN_SIGMAS * standard_error;
    let reference_cores =
        context.compute_reference(("cores", site), |peer| peer.compute_cores(site));
    // On an idle host, background work has a large share without costing more than elsewhere.
    let uses_more_cores =
        instance.compute_cores(site).zip(reference_cores).is_none_or(|(cores, reference)| {
            cores >= (1.5 * reference).max(reference + MIN_EXCESS_CORES)
        });
    let measure_cost = |peer: &Instance| compute_ms_per_request(peer, site);
    let reference_cost_ms = context.compute_reference(("ms per request", site), measure_cost);
    match measure_cost(instance).zip(reference_cost_ms) {
        Some((cost_ms, reference_ms)) => {
            uses_more_cores
                && cost_ms >= MIN_COST_FACTOR * reference_ms
                // With requests as the measure of load, a function can regress at a constant share.
                && (is_significant || cost_ms >= 2.0 * MIN_COST_FACTOR * reference_ms && share >= MIN_DOMINANT_SHARE)
        }
        // The rest of the CPU time is the measure of load.
        None => {
            uses_more_cores
                && is_significant
                && share * (1.0 - reference_share)
                    >= (MIN_COST_FACTOR + 1.0) * reference_share * (1.0 - share)
        }
    }
}

fn is_dominant<'a>(context: &Context<'a>, site: Site<'a>, share: f64) -> bool {
    let function = site.function.unwrap_or_default();
    if is_entry_point(function)
        || MIDDLEWARE_METHODS.contains(&get_method_name(function))
        || share < MIN_DOMINANT_SHARE / 2.0
    {
        return false;
    }
    let measure_demand = |peer: &Instance| Some(peer.get_cpu_demand() * get_share(peer, site)?);
    let measure_cost = |peer: &Instance| compute_ms_per_request(peer, site);
    let fleet_demand = context.compute_fleet_level(("demand", site), measure_demand);
    context.compute_fleet_level(("cpu share", site), |peer| get_share(peer, site))
        >= MIN_DOMINANT_SHARE
        && (fleet_demand >= MIN_DOMINANT_CORES
            || context.compute_fleet_level(("ms per request", site), measure_cost)
                >= MIN_DOMINANT_MS_PER_REQUEST)
}

/// Detects a busy process that serves no requests, beside others that have to wait for a core.
fn detect_competing_process<'a>(context: &Context<'a>) -> Option<Signal<'a>> {
    let instance = context.instance;
    let (cores, demand) = (instance.cores?, instance.get_cpu_demand());
    let neighbor_cores: f64 = context.neighbors.iter().filter_map(|neighbor| neighbor.cores).sum();
    let delayed_instance = (context.neighbors.iter())
        .max_by(|a, b| a.run_queue_length.total_cmp(&b.run_queue_length))?;
    let host_usage = instance.processes[0].host_usage;
    let is_host_saturated = host_usage.is_some_and(|usage| usage.busy_cores >= 0.8 * usage.cores);
    let has_run_queue_delay =
        delayed_instance.run_queue_length >= delayed_instance.cores.unwrap_or(0.0).max(0.02) / 4.0;
    let is_large = host_usage.is_none_or(|usage| cores >= 0.2 * usage.cores);
    // A service that runs on several hosts is compared with its peers instead.
    let is_replicated = context.service.instances.len() > 1 && !is_host_saturated;
    // Not every runtime reports its requests.
    let has_listener =
        instance.processes.iter().any(|process| !process.info.listen_ports.is_empty());
    let is_server = instance.compute_request_rate().is_some()
        || instance.waits.values().any(|group| group.is_in_request)
        || has_listener && cores < SATURATION_CORES;
    if demand < MIN_COMPETING_CORES
        || cores < 1.5 * neighbor_cores
        || neighbor_cores + delayed_instance.run_queue_length < MIN_NEIGHBOR_DEMAND_CORES
        || is_server
        || is_replicated
        || !(is_host_saturated || is_large && has_run_queue_delay)
    {
        return None;
    }
    let top_site = instance.get_attribution(Metric::Cpu).list_top_sites(0.3).into_iter().next();
    let location = top_site.map(|(_, weight)| {
        format!(", mostly in {}", instance.stacks.format_location(weight.stack))
    });
    let pid = instance.processes[0].info.pid.map(|pid| format!(" (pid {pid})"));
    let capacity = host_usage.map(|usage| format!(" of the host's {}", usage.cores));
    let text = format!(
        "the process {}{} uses {cores:.2}{} cores{}. {} uses {:.2}, and waits {} per second for a core.",
        instance.name,
        pid.unwrap_or_default(),
        capacity.unwrap_or_default(),
        location.unwrap_or_default(),
        delayed_instance.name,
        delayed_instance.cores.unwrap_or(0.0),
        format_millis(delayed_instance.run_queue_length * 1000.0),
    );
    Some(Signal {
        function: top_site.and_then(|(site, _)| site.function),
        subject: Some(instance.name.to_owned()),
        next_step: format!(
            "Find out why {} runs on this host, and stop it or limit its CPU usage.",
            instance.name
        ),
        metric: Some(Metric::Cpu),
        stack: top_site.map(|(_, weight)| weight.stack),
        ..Signal::new_warning(Cpu, instance, cores / (cores + neighbor_cores), text)
    })
}
