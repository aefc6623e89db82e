//! Detects a function that allocates heavily, and the collection pauses that follow from it.

use fleetcap_protocol::model::Runtime;

use super::{
    FindingKind::*,
    attribution::{Site, SiteWeight},
    context::Context,
    instance::Instance,
    ranking::Signal,
};
use crate::{
    format::{format_bytes, format_count, format_millis, format_percent},
    model::Metric,
};

const MIN_SHARE: f64 = 0.4;
/// Against a reference, a function must allocate this many bytes a second, and `MIN_FACTOR` times more.
const MIN_RELATIVE_RATE: f64 = 10e6;
const MIN_FACTOR: f64 = 5.0;
/// Without one, it must allocate this much a second and, if requests are known, for each request.
const MIN_ABSOLUTE_RATE: f64 = 50e6;
const MIN_BYTES_PER_REQUEST: f64 = 1e6;
const MIN_ABSOLUTE_RATE_WITHOUT_REQUESTS: f64 = 120e6;
/// Shares of time in collection pauses: one that is always reported, and one against a reference.
const MIN_ABSOLUTE_PAUSE_SHARE: f64 = 0.1;
const MIN_RELATIVE_PAUSE_SHARE: f64 = 0.04;
const MIN_PAUSE_COUNT: u64 = 3;
/// Code that allocates this many bytes in each second of CPU time does little else.
const ALLOCATION_BOUND_BYTES_PER_CPU_SECOND: f64 = 500e6;

pub(super) fn detect_heavy_allocation<'a>(context: &Context<'a>) -> Vec<Signal<'a>> {
    let sites = context.instance.get_attribution(Metric::Allocations).list_top_sites(MIN_SHARE);
    sites.into_iter().filter_map(|(site, weight)| examine_function(context, site, weight)).collect()
}

fn examine_function<'a>(
    context: &Context<'a>,
    site: Site<'a>,
    weight: SiteWeight,
) -> Option<Signal<'a>> {
    let (instance, function) = (context.instance, site.function?);
    let measure_rate = |peer: &Instance| peer.compute_rate(Metric::Allocations, site);
    let measure_share = |peer: &Instance| {
        measure_rate(peer).map(|_| peer.get_attribution(Metric::Allocations).get_share(site))
    };
    let (rate, share) = (measure_rate(instance)?, measure_share(instance)?);
    let reference_rate = context.compute_reference(("allocation", site), measure_rate);
    // The function's own CPU time grows with its allocations, so the other allocations stand for load.
    let has_larger_share = (context.compute_reference(("allocation share", site), measure_share))
        .is_some_and(|reference| {
            share * (1.0 - reference) >= MIN_FACTOR * reference * (1.0 - share)
        });
    let is_relative = rate >= MIN_RELATIVE_RATE
        && (context.exceeds_reference(("allocation", site), MIN_FACTOR, measure_rate)
            || has_larger_share
                && reference_rate.is_some_and(|reference| rate >= MIN_FACTOR * reference));
    let fleet_rate = context.compute_fleet_level(("allocation", site), measure_rate);
    let is_absolute = match instance.compute_request_rate() {
        _ if context.compute_fleet_level("gc", Instance::compute_gc_pause_share)
            >= MIN_ABSOLUTE_PAUSE_SHARE =>
        {
            fleet_rate >= MIN_RELATIVE_RATE
        }
        Some(request_rate) => {
            fleet_rate >= MIN_ABSOLUTE_RATE && rate / request_rate >= MIN_BYTES_PER_REQUEST
        }
        None => fleet_rate >= MIN_ABSOLUTE_RATE_WITHOUT_REQUESTS,
    };
    if !is_relative && !is_absolute || rate < MIN_RELATIVE_RATE {
        return None;
    }
    let (type_name, stack) = instance.stacks.split_type(weight.stack);
    let pause_share = instance.compute_gc_pause_share();
    let pauses = pause_share
        .map(|share| format!(" Collections pause it for {} of the time.", format_percent(share)));
    let text = format!(
        "{} allocates about {} per second{}. That is {} of the allocations of {}{}.{}",
        instance.stacks.format_location(stack),
        format_bytes(rate),
        context.format_reference(reference_rate.filter(|_| is_relative), format_bytes),
        format_percent(share),
        instance.name,
        type_name.map(|name| format!(", and most often {name}")).unwrap_or_default(),
        pauses.unwrap_or_default(),
    );
    let cpu_share = instance.get_attribution(Metric::Cpu).get_share(site);
    let impact = (cpu_share + pause_share.unwrap_or(0.0)).max(share / 2.0).min(share);
    let is_bound = is_allocation_bound(instance, site);
    Some(Signal {
        is_relative,
        function: site.function,
        next_step: format!(
            "Reduce the allocations in {function}, for example by reusing buffers or streaming."
        ),
        metric: Some(Metric::Allocations),
        stack: Some(stack),
        symptoms: [Gc, NativeMemory]
            .into_iter()
            .chain([Cpu, Dependency, Blocking].into_iter().filter(|_| is_bound))
            .collect(),
        ..Signal::new_warning(Allocation, instance, impact, text)
    })
}

/// Returns whether allocating and collecting, and not computing, is what makes `site` expensive.
pub(super) fn is_allocation_bound(instance: &Instance, site: Site) -> bool {
    let rate = instance.compute_rate(Metric::Allocations, site).unwrap_or(0.0);
    rate >= ALLOCATION_BOUND_BYTES_PER_CPU_SECOND * instance.compute_cores(site).unwrap_or(0.0)
        || instance.compute_gc_pause_share() >= Some(MIN_ABSOLUTE_PAUSE_SHARE)
}

pub(super) fn detect_gc_pauses<'a>(context: &Context<'a>) -> Vec<Signal<'a>> {
    let instance = context.instance;
    let pauses = instance.processes.iter().map(|process| &process.stats.gc_pauses);
    let pauses = pauses.max_by(|a, b| a.total_ms.total_cmp(&b.total_ms));
    let Some((share, pauses)) = instance.compute_gc_pause_share().zip(pauses) else {
        return Vec::new();
    };
    let is_relative = share >= MIN_RELATIVE_PAUSE_SHARE
        && context.exceeds_reference("gc", MIN_FACTOR, Instance::compute_gc_pause_share);
    if !is_relative && share < MIN_ABSOLUTE_PAUSE_SHARE
        || pauses.count < MIN_PAUSE_COUNT && share < 0.2
    {
        return Vec::new();
    }
    let reference = context.compute_reference("gc", Instance::compute_gc_pause_share);
    let text = format!(
        "garbage collection pauses {} for {} of the time{}. The longest of {} took {}.",
        instance.name,
        format_percent(share),
        context.format_reference(reference.filter(|_| is_relative), format_percent),
        format_count(pauses.count, "pause"),
        format_millis(pauses.max_ms),
    );
    let recipe = if instance.runtime == Some(Runtime::Java) { "jfr" } else { "dotnet-alloc" };
    vec![Signal {
        is_relative,
        next_step: format!(
            "Check the heap limit, and find what allocates: {}.",
            instance.format_capture_command(recipe)
        ),
        metric: Some(Metric::Allocations),
        ..Signal::new_warning(Gc, instance, share, text)
    }]
}
