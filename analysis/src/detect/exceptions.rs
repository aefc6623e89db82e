//! Detects exception storms, by type and original throw site.

use super::{
    FindingKind::*, attribution::Site, context::Context, instance::Instance, ranking::Signal,
};
use crate::{
    format::{format_number, format_rate},
    model::Metric,
};

const MIN_SHARE: f64 = 0.2;
const MIN_COUNT: u64 = 25;
/// Against a reference, a site must throw this often each second, and `MIN_FACTOR` times more.
const MIN_RELATIVE_RATE: f64 = 3.0;
const MIN_FACTOR: f64 = 6.0;
/// Without one, it must throw this often each second, or this often for each request.
const MIN_ABSOLUTE_RATE: f64 = 50.0;
const MIN_ABSOLUTE_COUNT_PER_REQUEST: f64 = 0.5;
/// At this rate, throwing explains a process's CPU time and allocations.
const COSTLY_RATE: f64 = 100.0;

pub(super) fn detect_exception_storms<'a>(context: &Context<'a>) -> Vec<Signal<'a>> {
    let instance = context.instance;
    let attribution = instance.get_attribution(Metric::Exceptions);
    let examine_site = |site: Site<'a>, count: u64, stack| {
        let measure_rate = |peer: &Instance| peer.compute_rate(Metric::Exceptions, site);
        let rate = measure_rate(instance).filter(|_| count >= MIN_COUNT)?;
        let count_per_request =
            instance.compute_request_rate().map(|request_rate| rate / request_rate);
        let reference = context.compute_reference(("exceptions", site), measure_rate);
        let is_relative = rate >= MIN_RELATIVE_RATE
            && (context.exceeds_reference(("exceptions", site), MIN_FACTOR, measure_rate)
                || reference.is_some_and(|reference| {
                    rate >= MIN_ABSOLUTE_RATE.max(5.0 * MIN_FACTOR * reference)
                }));
        let fleet_rate = context.compute_fleet_level(("exceptions", site), measure_rate);
        let is_absolute = match count_per_request {
            Some(count) => {
                fleet_rate >= MIN_ABSOLUTE_RATE && count >= 0.1 * MIN_ABSOLUTE_COUNT_PER_REQUEST
                    || fleet_rate >= 2.0 * MIN_RELATIVE_RATE
                        && count >= MIN_ABSOLUTE_COUNT_PER_REQUEST
            }
            None => fleet_rate >= MIN_ABSOLUTE_RATE,
        };
        // Frameworks throw and catch exceptions of their own, as when they close idle connections.
        let is_internal = site.function.is_none() && rate < MIN_ABSOLUTE_RATE;
        if !is_relative && !is_absolute || is_internal {
            return None;
        }
        let stack = instance.stacks.split_type(stack).1;
        let text = format!(
            "{} throws {} about {} times per second ({} in all){}.",
            instance.stacks.format_location(stack),
            site.type_name.unwrap_or("exceptions"),
            format_rate(rate),
            format_number(count),
            context.format_reference(reference.filter(|_| is_relative), format_rate),
        );
        let impact = attribution.get_share(site)
            * count_per_request.unwrap_or(rate / COSTLY_RATE).clamp(0.2, 1.0);
        Some(Signal {
            is_relative,
            function: site.function,
            subject: site.type_name.map(str::to_owned),
            next_step: "Fix what fails: the Exceptions table has a sample message. If the failure is expected, return a result instead of throwing.".to_owned(),
            metric: Some(Metric::Exceptions),
            stack: Some(stack),
            symptoms: if rate >= COSTLY_RATE { vec![Cpu, Allocation, Gc, LockContention] } else { Vec::new() },
            local_symptoms: vec![Cpu, Allocation],
            ..Signal::new_warning(Exceptions, instance, impact, text)
        })
    };
    let sites = attribution.list_top_sites(MIN_SHARE).into_iter();
    sites.filter_map(|(site, weight)| examine_site(site, weight.weight, weight.stack)).collect()
}
