//! Builds the `info` findings that summarize a report: one sentence and measurement each.

use std::collections::BTreeSet;

use super::{CallSite, Gauge, ProcessCounters, Report};
use crate::{
    detect::{Finding, FindingKind::*, Severity, StackIndex},
    format::{
        format_bytes, format_count, format_millis, format_number, format_percent,
        format_truncated_list,
    },
    merge::{HostCpuUsage, ProcessProfile, outliers::MIN_HOSTS},
    model::{Category, Metric, UNKNOWN_FRAME, compute_ratio},
};

const MAX_DETAILED_OUTLIERS: usize = 3;
/// Growth below 10%, or below these thresholds, is treated as warm-up and is not reported.
const MIN_MEMORY_GROWTH_BYTES: f64 = 20e6;
const MIN_HANDLE_GROWTH: f64 = 100.0;
const MIN_REPORTED_CORES: f64 = 0.1;
/// The hottest function's hosts have at least this fraction of its weight on the busiest host.
const MIN_RELATIVE_HOST_WEIGHT: f64 = 0.1;

type Describer = fn(&Report) -> Option<String>;

/// Returns the summaries that follow the detectors' findings, which `report` must already have.
pub(super) fn build_summaries(report: &Report, compared_host_count: usize) -> Vec<Finding> {
    let mut findings = describe_outliers(report);
    findings.extend(describe_hottest_function(report));
    if !report.has_faults() && report.outliers.is_empty() && compared_host_count >= MIN_HOSTS {
        let text = format!("None of the {compared_host_count} hosts stands out from the others.");
        findings.push(Finding::from_text(Comparison, text));
    }
    let describers: [(_, Describer); _] = [
        (Exceptions, describe_exceptions),
        (Latency, describe_slowest_route),
        (LockContention, describe_contention),
        (Gc, describe_gc),
        (Memory, describe_heap),
        (Memory, describe_retained_memory),
        (Allocation, describe_allocations),
        (Cpu, describe_busiest_process),
        (Cpu, describe_most_sampled_process),
        (Cpu, describe_excluded_cpu),
        (Cpu, describe_stolen_cpu),
        (Memory, describe_memory_growth),
        (Handles, describe_handle_growth),
    ];
    let summaries =
        describers.into_iter().filter_map(|(kind, describe)| Some((kind, describe(report)?)));
    findings.extend(summaries.map(|(kind, text)| Finding::from_text(kind, text)));
    findings
}

/// Describes the outliers whose difference no detector has explained.
fn describe_outliers(report: &Report) -> Vec<Finding> {
    let faults = report.findings.iter().filter(|finding| finding.severity > Severity::Info);
    let faulty_hosts: BTreeSet<_> = faults.flat_map(|finding| &finding.hosts).collect();
    let mut outliers =
        report.outliers.iter().filter(|outlier| !faulty_hosts.contains(&outlier.host));
    let detailed = outliers.by_ref().take(MAX_DETAILED_OUTLIERS).map(|outlier| {
        let text = format!(
            "{} differs from the other hosts: it spends {} of its {} in {} (fleet median: {}).",
            outlier.host,
            format_percent(outlier.share),
            report.ranked_by.display_name(),
            outlier.function,
            format_percent(outlier.typical_share),
        );
        let function = report.functions.iter().find(|function| function.name == outlier.function);
        let function = function.filter(|function| function.category == Category::Application);
        Finding {
            hosts: vec![outlier.host.clone()],
            function: function.map(|function| function.name.clone()),
            ..Finding::from_text(Cpu, text)
        }
    });
    let mut findings: Vec<_> = detailed.collect();
    let hosts: Vec<_> = outliers.map(|outlier| outlier.host.clone()).collect();
    if !hosts.is_empty() {
        let text = format!("Other outlier hosts: {}.", format_truncated_list(&hosts));
        findings.push(Finding { hosts, ..Finding::from_text(Cpu, text) });
    }
    findings
}

fn describe_hottest_function(report: &Report) -> Option<Finding> {
    let mut functions = report.functions.iter().filter(|_| !report.has_sites_for_ranking());
    let hottest = functions.find(|function| function.name != UNKNOWN_FRAME)?;
    let format_share = |weight| format_percent(compute_ratio(weight, report.ranked_samples));
    let mut text = format!(
        "The hottest function is {}, with {} of {} ({} of {}).",
        hottest.name,
        format_share(hottest.self_weight),
        report.get_metric_name(report.ranked_by),
        report.format_ranked_weight(hottest.self_weight),
        match &*report.ranked_unit {
            "samples" => format_count(report.ranked_samples, "sample"),
            _ => report.format_ranked_weight(report.ranked_samples),
        },
    );
    let stacks = StackIndex::new(&report.profile);
    let attribute = |processes: &[ProcessProfile]| {
        let processes = processes.iter().filter(|process| !process.info.is_trace_recorder());
        let weights = processes.flat_map(|process| process.iter_weighted_stacks(report.ranked_by));
        stacks.attribute(report.ranked_by, weights)
    };
    let top_sites = attribute(&report.process_profiles).list_top_sites(0.01);
    let top_site = top_sites.into_iter().find(|(site, _)| site.function.is_some());
    let responsible = top_site.and_then(|(site, weight)| Some((site.function?, weight.weight)));
    if let Some((function, weight)) = responsible.filter(|&(function, _)| function != hottest.name)
    {
        text += &format!(" In application code, it is {function}, with {}.", format_share(weight));
    }
    let weigh_host = |processes: &[ProcessProfile]| {
        let attribution = attribute(processes);
        let weight = top_site.map_or(attribution.total, |(site, _)| attribution.get_weight(site));
        (processes[0].host.clone(), weight)
    };
    let host_weights: Vec<_> =
        report.process_profiles.chunk_by(|a, b| a.host == b.host).map(weigh_host).collect();
    let max_weight = host_weights.iter().map(|&(_, weight)| weight).max()?;
    let busy_hosts = host_weights
        .into_iter()
        .filter(|&(_, weight)| compute_ratio(weight, max_weight) >= MIN_RELATIVE_HOST_WEIGHT);
    Some(Finding {
        hosts: busy_hosts.map(|(host, _)| host).collect(),
        function: responsible.map(|(function, _)| function.to_owned()),
        ..Finding::from_text(Cpu, text)
    })
}

fn describe_excluded_cpu(report: &Report) -> Option<String> {
    let (host, cores) = find_highest_host_usage(report, |usage| usage.excluded_cores)?;
    Some(format!("Processes outside the `apps` policy use up to {cores:.2} cores, on {host}."))
}

fn describe_stolen_cpu(report: &Report) -> Option<String> {
    let (host, cores) = find_highest_host_usage(report, |usage| usage.stolen_cores)?;
    Some(format!("The hypervisor takes up to {cores:.2} cores for other machines, on {host}."))
}

fn find_highest_host_usage(
    report: &Report,
    get_cores: fn(HostCpuUsage) -> f64,
) -> Option<(&str, f64)> {
    let processes = report.process_profiles.iter();
    let usages = processes
        .filter_map(|process| Some((process.host.as_str(), get_cores(process.host_usage?))));
    usages.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|&(_, cores)| cores >= MIN_REPORTED_CORES)
}

fn describe_exceptions(report: &Report) -> Option<String> {
    let top = report.exception_sites.first()?;
    let top_host = report.hosts.iter().max_by_key(|host| host.exceptions)?;
    let total = report.exceptions?;
    let fraction = compute_ratio(top_host.exceptions?, total);
    let is_concentrated =
        report.hosts.iter().flat_map(|host| host.exceptions).count() >= MIN_HOSTS && fraction > 0.6;
    let host_clause = is_concentrated
        .then(|| format!(" {} threw {} of the total.", top_host.name, format_percent(fraction)));
    if top.type_name.is_none() && top.function == UNKNOWN_FRAME {
        let (total, host_clause) =
            (format_count(total, "exception"), host_clause.unwrap_or_default());
        return Some(format!("{total} thrown; most have no recorded type or stack.{host_clause}"));
    }
    Some(format!(
        "{} thrown; {} {}.{}",
        format_count(total, "exception"),
        format_percent(compute_ratio(top.amount, total)),
        format_call_site(top),
        host_clause.unwrap_or_default(),
    ))
}

fn describe_allocations(report: &Report) -> Option<String> {
    let (top, total) = (report.allocation_sites.first()?, report.get_total(Metric::Allocations));
    let fraction = format_percent(compute_ratio(top.amount, total));
    Some(format!(
        "About {} allocated; {fraction} {}.",
        format_bytes(total as f64),
        format_call_site(top)
    ))
}

fn describe_retained_memory(report: &Report) -> Option<String> {
    let (top, total) = (report.retained_sites.first()?, report.get_total(Metric::Retained));
    Some(format!(
        "About {} survived collection and was still alive at the end; {} {}.",
        format_bytes(total as f64),
        format_percent(compute_ratio(top.amount, total)),
        format_call_site(top),
    ))
}

fn format_call_site(site: &CallSite) -> String {
    let type_clause = site.type_name.as_ref().map(|name| format!("were {name}"));
    let function_clause =
        (site.function != UNKNOWN_FRAME).then(|| format!(" from {}", site.function));
    format!("{}{}", type_clause.as_deref().unwrap_or("came"), function_clause.unwrap_or_default())
}

fn describe_contention(report: &Report) -> Option<String> {
    let (top, total) = (report.contention_sites.first()?, report.get_total(Metric::Contention));
    (total >= 10_000_000).then(|| {
        format!(
            "Threads waited {} for locks, {} of it in {}.",
            format_millis(total as f64 / 1e6),
            format_percent(compute_ratio(top.amount, total)),
            top.function,
        )
    })
}

fn describe_gc(report: &Report) -> Option<String> {
    let gc = report.runtime.gc.as_ref()?;
    (gc.paused_share >= 0.01 || gc.longest_pause_ms >= 50.0).then(|| {
        format!(
            "Garbage collection paused the app for {} of the time; the longest of {} took {}, on \
             {}.",
            format_percent(gc.paused_share),
            format_count(gc.pauses, "pause"),
            format_millis(gc.longest_pause_ms),
            gc.longest_pause_host,
        )
    })
}

fn describe_slowest_route(report: &Report) -> Option<String> {
    let slowest = (report.runtime.requests.first()).filter(|route| route.finished > 0)?;
    Some(format!(
        "The slowest route is {}: a median of {} over {}, and up to {} on {}.",
        slowest.route,
        format_millis(slowest.median_ms),
        format_count(slowest.finished, "request"),
        format_millis(slowest.slowest_ms),
        slowest.slowest_host,
    ))
}

fn describe_heap(report: &Report) -> Option<String> {
    let heap = &report.runtime.heap;
    let largest = heap.first()?;
    let total: f64 = heap.iter().map(|heap| heap.bytes as f64).sum();
    let size = format!(
        "The heap holds {}, {} of it in {}.",
        format_bytes(total),
        format_percent(largest.bytes as f64 / total.max(1.0)),
        largest.type_name,
    );
    let grown = heap.iter().max_by_key(|heap| heap.bytes_growth)?;
    let objects = format_count(grown.objects_growth.unsigned_abs(), "object");
    let objects_clause = match grown.objects_growth {
        ..0 => format!(", although it has {objects} fewer"),
        _ => format!(" and {objects}"),
    };
    Some(match grown.bytes_growth as f64 > total / 100.0 {
        false => size,
        true => format!(
            "{size} Between snapshots, {} grew most: by {}{objects_clause}.",
            grown.type_name,
            format_bytes(grown.bytes_growth as f64),
        ),
    })
}

fn describe_busiest_process(report: &Report) -> Option<String> {
    let process = report.counters.first()?;
    let cpu = process.cpu_cores.as_ref()?;
    Some(format!(
        "Highest CPU usage: {}, with a mean of {:.2} cores and a peak of {:.2}.",
        process.format_label(),
        cpu.mean,
        cpu.peak,
    ))
}

/// For a trace of a whole host that has no counters.
fn describe_most_sampled_process(report: &Report) -> Option<String> {
    let [busiest, _, ..] = &report.processes[..] else { return None };
    let has_cpu_samples = report.ranked_by == Metric::Cpu && busiest.samples > 0;
    (report.counters.is_empty() && has_cpu_samples).then_some(())?;
    Some(format!(
        "Highest CPU usage: {} on {}, with {} of the samples.",
        busiest.name.as_ref()?,
        busiest.host,
        format_percent(compute_ratio(busiest.samples, report.count_process_samples())),
    ))
}

fn describe_memory_growth(report: &Report) -> Option<String> {
    let (process, memory) =
        find_largest_growth(report, |process| &process.rss_bytes, MIN_MEMORY_GROWTH_BYTES)?;
    Some(format!(
        "The memory of {} grew from {} to {} in {}.",
        process.format_label(),
        format_bytes(memory.first),
        format_bytes(memory.last),
        format_millis(process.seconds * 1000.0),
    ))
}

fn describe_handle_growth(report: &Report) -> Option<String> {
    let (process, handles) =
        find_largest_growth(report, |process| &process.handles, MIN_HANDLE_GROWTH)?;
    Some(format!(
        "The open handles of {} grew from {} to {} in {}.",
        process.format_label(),
        format_number(handles.first as u64),
        format_number(handles.last as u64),
        format_millis(process.seconds * 1000.0),
    ))
}

fn find_largest_growth(
    report: &Report,
    gauge: fn(&ProcessCounters) -> &Option<Gauge>,
    min_growth: f64,
) -> Option<(&ProcessCounters, &Gauge)> {
    let compute_growth = |gauge: &Gauge| gauge.last - gauge.first;
    (report.counters.iter())
        .filter(|process| process.pid != 0)
        .filter_map(|process| Some((process, gauge(process).as_ref()?)))
        .filter(|(_, gauge)| compute_growth(gauge) >= min_growth.max(gauge.first / 10.0))
        .max_by(|a, b| compute_growth(a.1).total_cmp(&compute_growth(b.1)))
}
