//! Describes the parts of a report that the viewer shows as lists and tables.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::{Value, json};

use super::frames::FrameTable;
use crate::{
    detect::Finding,
    format::format_variant,
    model::CallStats,
    read::RuntimeStats,
    report::{
        Gauge, HostRetentionPath, ProcessCounters, ProcessSummary, Report, ThreadGroup,
        shorten_type_name,
    },
};

/// The tables with a row for each host and route or endpoint have this many times the row limit.
const HOST_ROW_FACTOR: usize = 20;

/// Returns what the viewer needs to locate each finding's evidence.
pub(super) fn describe_findings(report: &Report) -> Value {
    let describe_finding = |finding: &Finding| {
        let evidence = finding.evidence.as_ref();
        let only_host = finding.hosts.first().filter(|_| finding.hosts.len() == 1);
        json!({
            "kind": finding.kind,
            "function": finding.function,
            "subject": finding.subject,
            "host": evidence.map(|evidence| &evidence.host).or(only_host),
            "pid": evidence.and_then(|evidence| evidence.pid),
            "metric": evidence.and_then(|evidence| evidence.metric),
            "from_ms": evidence.and_then(|evidence| evidence.from_ms),
            "to_ms": evidence.and_then(|evidence| evidence.to_ms),
        })
    };
    report.findings.iter().map(describe_finding).collect()
}

/// Returns each table as its first `max_rows` rows and the number of omitted rows.
pub(super) fn build_tables(report: &Report, frames: &mut FrameTable, max_rows: usize) -> Value {
    let (runtime, requests) = (&report.runtime, &report.request_details);
    let rates = report.baseline.as_ref().map_or(&[][..], |baseline| &baseline.rates);
    let status_codes: Vec<_> = requests.status_codes.iter().collect();
    let host_routes = build_call_table(report, max_rows * HOST_ROW_FACTOR, |stats| {
        stats
            .requests
            .iter()
            .map(|(route, calls)| ((route.as_str(), String::new()), calls))
            .collect()
    });
    let host_dependencies = build_call_table(report, max_rows * HOST_ROW_FACTOR, |stats| {
        let calls = stats.outbound_calls.iter();
        calls.map(|(to, calls)| ((to.endpoint.as_str(), format_variant(to.kind)), calls)).collect()
    });
    let tables = [
        ("processes", build_table(&report.processes, max_rows, describe_process)),
        ("counters", build_table(&report.counters, max_rows, describe_counters)),
        ("thread_groups", build_thread_table(report, frames, max_rows)),
        ("exception_sites", serialize_table(&report.exception_sites, max_rows)),
        ("allocation_sites", serialize_table(&report.allocation_sites, max_rows)),
        ("retained_sites", serialize_table(&report.retained_sites, max_rows)),
        ("contention_sites", serialize_table(&report.contention_sites, max_rows)),
        ("retention", build_table(&report.retention.retention, max_rows, describe_retention_path)),
        ("heap_graphs", serialize_table(&report.retention.heap_graphs, max_rows)),
        ("heap", serialize_table(&runtime.heap, max_rows)),
        ("lifetimes", serialize_table(&runtime.lifetimes, max_rows)),
        ("gc", serialize_table(runtime.gc.as_slice(), max_rows)),
        ("routes", serialize_table(&runtime.requests, max_rows)),
        ("host_routes", host_routes),
        ("slowest_requests", serialize_table(&requests.slowest_requests, max_rows)),
        ("request_stages", serialize_table(&requests.request_stages, max_rows)),
        ("status_codes", serialize_table(&status_codes, max_rows)),
        ("dependencies", serialize_table(&runtime.dependencies, max_rows)),
        ("host_dependencies", host_dependencies),
        ("hosts", serialize_table(&report.hosts, max_rows)),
        ("rates", serialize_table(rates, max_rows)),
    ];
    tables.into_iter().collect()
}

fn build_table<T>(items: &[T], max_rows: usize, describe_item: impl FnMut(&T) -> Value) -> Value {
    let rows: Value = items.iter().take(max_rows).map(describe_item).collect();
    let omitted_count = items.len().saturating_sub(max_rows);
    [("rows", rows), ("omitted_count", omitted_count.into())].into_iter().collect()
}

fn serialize_table(items: &[impl Serialize], max_rows: usize) -> Value {
    build_table(items, max_rows, |item| json!(item))
}

fn describe_process(process: &ProcessSummary) -> Value {
    json!(ProcessSummary { threads: Vec::new(), ..process.clone() })
}

fn describe_retention_path(path: &HostRetentionPath) -> Value {
    let mut row = json!(path);
    row["short_path"] = path.path.iter().map(|name| shorten_type_name(name)).collect();
    row
}

fn describe_counters(process: &ProcessCounters) -> Value {
    let describe_gauge = |gauge: &Option<Gauge>| {
        let gauge = gauge.as_ref()?;
        let times = gauge.points.iter().map(|point| point.0);
        let intervals = times.scan(0, |previous, time_ms| {
            Some(time_ms.saturating_sub(std::mem::replace(previous, time_ms)))
        });
        let values = gauge.points.iter().map(|point| round_to_four_digits(point.1));
        Some(json!({
            "mean": gauge.mean,
            "peak": gauge.peak,
            "intervals_ms": intervals.collect::<Value>(),
            "values": values.collect::<Value>(),
        }))
    };
    json!({
        "host": process.host,
        "pid": process.pid,
        "gauges": {
            "cpu": describe_gauge(&process.cpu_cores),
            "memory": describe_gauge(&process.rss_bytes),
            "threads": describe_gauge(&process.threads),
            "handles": describe_gauge(&process.handles),
            "read": describe_gauge(&process.read_bytes_per_second),
            "written": describe_gauge(&process.written_bytes_per_second),
        },
    })
}

/// Rounds to four significant digits, which compress better and are enough for a plot.
fn round_to_four_digits(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}

fn build_thread_table(report: &Report, frames: &mut FrameTable, max_rows: usize) -> Value {
    let profile = &report.profile;
    let name_count = if report.thread_groups.is_empty() { 0 } else { profile.get_name_count() };
    let name_ids: FxHashMap<_, _> = (0..name_count).map(|id| (profile.get_name(id), id)).collect();
    let describe_group = |group: &ThreadGroup| {
        let names = group.frames.iter().filter_map(|name| name_ids.get(name.as_str()));
        let hosts: Vec<_> = group.hosts.iter().zip(&group.host_thread_counts).collect();
        json!({
            "hosts": hosts,
            "names": group.names,
            "state": group.state,
            "wait_reason": group.wait_reason,
            "function": group.function,
            "frames": names.map(|&name| frames.intern_frame(name)).collect::<Value>(),
        })
    };
    build_table(&report.thread_groups, max_rows, describe_group)
}

/// The calls of one process, each with a name and a kind.
type NamedCalls<'a> = Vec<((&'a str, String), &'a CallStats)>;

/// Sums the calls of each host by name and kind. The rows are sorted by descending total time.
fn build_call_table<'a>(
    report: &'a Report,
    max_rows: usize,
    list_calls: impl Fn(&'a RuntimeStats) -> NamedCalls<'a>,
) -> Value {
    let mut sums: BTreeMap<_, CallStats> = BTreeMap::new();
    for process in &report.process_profiles {
        for (target, calls) in list_calls(&process.stats) {
            sums.entry((target, &process.host)).or_default().merge(calls);
        }
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_by(|a, b| b.1.get_total_ms().total_cmp(&a.1.get_total_ms()));
    build_table(&sums, max_rows, |(((name, kind), host), calls)| {
        let compute_quantile =
            |quantile| round_to_four_digits(calls.finished.compute_quantile_ms(quantile));
        json!({
            "name": name,
            "kind": kind,
            "host": host,
            "finished": calls.finished.count,
            "unfinished": calls.unfinished,
            "failed": calls.failed,
            "total_ms": round_to_four_digits(calls.get_total_ms()),
            "median_ms": compute_quantile(0.5),
            "p99_ms": compute_quantile(0.99),
        })
    })
}
