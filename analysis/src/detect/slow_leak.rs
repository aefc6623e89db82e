//! Detects a .NET leak that is too slow, or spans too few collections, for its growth to be evidence.
//!
//! Invariant: a signal needs two independent measurements. The heap grows faster than the
//! reference's, and one function steadily allocates one type at about that rate, unlike on the reference.

use std::collections::BTreeSet;

use super::{
    FindingKind::MemoryLeak,
    attribution::{Attribution, Site},
    context::Context,
    instance::Instance,
    memory::{LEAK_NEXT_STEP, describe_next_step, measure_collected_growth},
    ranking::Signal,
};
use crate::{
    format::{format_bytes, format_millis},
    merge::ProcessProfile,
    model::Metric,
    read::EventKind,
};

const MIN_GROWTH_BYTES: f64 = 0.5e6;
/// The growth rate, and the function's share of allocations, must be this many times the reference's.
const MIN_FACTOR: f64 = 4.0;
/// The largest ratio between the function's allocation rate and the growth rate, in either direction.
const MAX_RATE_RATIO: f64 = 2.5;
/// Equal shares give a higher G statistic with a probability of about 1 in 10,000.
const MIN_G_STATISTIC: f64 = 15.0;
/// More references add little significance, and time would grow with the square of hosts.
const MAX_REFERENCE_COUNT: usize = 16;
/// A function with samples in fewer seconds may have loaded something once, as a cache refresh does.
const MIN_ACTIVE_SECOND_COUNT: usize = 5;
const MIN_SOURCE_SHARE: f64 = 0.001;
/// Any fault that delays requests is more urgent.
const IMPACT: f64 = 0.05;

struct AllocationSamples<'a> {
    /// By function and type.
    attribution: Attribution<'a>,
    /// The effective count: samples of unequal weights count as fewer (Kish's formula).
    count: f64,
}

pub(super) fn detect_slow_leak<'a>(context: &Context<'a>) -> Option<Signal<'a>> {
    let instance = context.instance;
    let (process, bytes, seconds) = find_largest_growth(instance)?;
    let rate = bytes / seconds;
    let measure_rate =
        |peer: &Instance| find_largest_growth(peer).map(|(_, bytes, seconds)| bytes / seconds);
    if bytes < MIN_GROWTH_BYTES || !context.exceeds_reference("slow leak", MIN_FACTOR, measure_rate)
    {
        return None;
    }
    let (samples, references) = (AllocationSamples::new(instance), list_reference_samples(context));
    let traced_seconds = instance.get_seconds(EventKind::Allocations)?;
    let sites = samples.attribution.list_top_sites(MIN_SOURCE_SHARE);
    let (site, weight) = sites.into_iter().find(|&(site, weight)| {
        let ratio = weight.weight as f64 / traced_seconds / rate;
        site.function.is_some()
            && (1.0 / MAX_RATE_RATIO..MAX_RATE_RATIO).contains(&ratio)
            && samples.exceeds_references(site, &references)
            && count_active_seconds(instance, process, site) >= MIN_ACTIVE_SECOND_COUNT
    })?;
    let stack = instance.stacks.split_type(weight.stack).1;
    let text = format!(
        "in {}, the managed heap, measured after collections, grew by {} in {}: {} per second{}. \
         The likely source is {}, which allocates about {} of {} per second. {}",
        instance.name,
        format_bytes(bytes),
        format_millis(seconds * 1000.0),
        format_bytes(rate),
        context
            .format_reference(context.compute_reference("slow leak", measure_rate), format_bytes),
        instance.stacks.format_location(stack),
        format_bytes(weight.weight as f64 / traced_seconds),
        site.type_name.unwrap_or("objects"),
        describe_next_step(instance, MemoryLeak),
    );
    Some(Signal {
        function: site.function,
        next_step: LEAK_NEXT_STEP.to_owned(),
        pid: process.info.pid,
        metric: Some(Metric::Allocations),
        stack: Some(stack),
        ..Signal::new_warning(MemoryLeak, instance, IMPACT, text)
    })
}

/// Returns a process, and the bytes and the seconds of its growth.
fn find_largest_growth<'a>(instance: &Instance<'a>) -> Option<(&'a ProcessProfile, f64, f64)> {
    let growths = instance.processes.iter().filter_map(|&process| {
        measure_collected_growth(process).map(|(bytes, seconds)| (process, bytes, seconds))
    });
    growths.max_by(|a, b| a.1.total_cmp(&b.1))
}

/// Returns the number of seconds in which `site` has an allocation sample.
fn count_active_seconds(instance: &Instance, process: &ProcessProfile, site: Site) -> usize {
    let rows = process.timed_weights.get_rows(Metric::Allocations).iter().filter(|row| {
        let (type_name, stack) = instance.stacks.split_type(row.stack as usize);
        site == Site { function: instance.stacks.find_responsible_function(stack), type_name }
    });
    rows.map(|row| row.second).collect::<BTreeSet<_>>().len()
}

/// Returns the samples of the baseline, or else of the other hosts.
fn list_reference_samples<'a>(context: &Context<'a>) -> Vec<AllocationSamples<'a>> {
    let service = context.service;
    let references = match service.baseline_instances.is_empty() {
        true => &service.instances,
        false => &service.baseline_instances,
    };
    let references = references.iter().filter(|&&peer| !std::ptr::eq(peer, context.instance));
    references.take(MAX_REFERENCE_COUNT).map(|peer| AllocationSamples::new(peer)).collect()
}

impl<'a> AllocationSamples<'a> {
    fn new(instance: &Instance<'a>) -> Self {
        let processes = instance.processes.iter();
        let square_sum: f64 =
            processes.clone().map(|process| process.stats.allocation_square_sum).sum();
        let stacks =
            processes.flat_map(|process| process.iter_weighted_stacks(Metric::Allocations));
        let attribution = instance.stacks.attribute_to_sites(Metric::Allocations, true, stacks);
        let count =
            if square_sum > 0.0 { (attribution.total as f64).powi(2) / square_sum } else { 0.0 };
        Self { attribution, count }
    }

    /// Returns whether `site` has a significantly larger share than in all `references` together.
    fn exceeds_references(&self, site: Site, references: &[Self]) -> bool {
        let count_site = |samples: &Self| samples.count * samples.attribution.get_share(site);
        let (count, reference_count) =
            (count_site(self), references.iter().map(count_site).sum::<f64>());
        let reference_total: f64 = references.iter().map(|samples| samples.count).sum();
        let pooled_share = (count + reference_count) / (self.count + reference_total);
        let compute_term = |count: f64, total: f64| {
            if count > 0.0 { 2.0 * count * (count / (pooled_share * total)).ln() } else { 0.0 }
        };
        let g_statistic =
            compute_term(count, self.count) + compute_term(reference_count, reference_total);
        count * reference_total > MIN_FACTOR * reference_count * self.count
            && g_statistic >= MIN_G_STATISTIC
    }
}
