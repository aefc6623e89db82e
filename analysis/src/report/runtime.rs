//! Summarizes managed runtime events: garbage collection, the heap, the thread pool and requests.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use crate::{
    merge::MergedProfile,
    model::{CallStats, DurationHistogram, OutboundKind},
    read::{Coverage, EventKind, HeapUsage, LifetimeStats},
};

#[derive(Debug, Clone, Serialize)]
pub struct RuntimeSummary {
    /// Excludes the collections that a diagnostics tool forced.
    pub gc: Option<GcSummary>,
    /// `None` if no file recorded contention.
    pub lock_waits: Option<u64>,
    pub starvation: Option<ThreadPoolStarvation>,
    /// Sorted by descending 99th percentile latency.
    pub requests: Vec<RouteLatency>,
    /// Outbound calls, sorted by descending total time.
    pub dependencies: Vec<Dependency>,
    /// Sorted by descending number of surviving objects.
    pub lifetimes: Vec<TypeLifetime>,
    /// The maximum snapshot count of any one process.
    pub heap_snapshots: u64,
    /// Types in each process's last snapshot, sorted by descending size.
    pub heap: Vec<HeapType>,
    /// For ETL traces, the counts of events such as `context_switches` and `allocation_ticks`.
    pub event_counts: BTreeMap<&'static str, u64>,
}

#[derive(Debug, Clone, Serialize)]
pub struct GcSummary {
    /// Collection counts by generation.
    pub collections: [u64; 3],
    pub pauses: u64,
    pub total_pause_ms: f64,
    pub median_pause_ms: f64,
    pub p99_pause_ms: f64,
    pub longest_pause_ms: f64,
    pub longest_pause_host: String,
    /// The fraction of the recorded time in which the app was suspended, from 0 to 1.
    pub paused_share: f64,
}

#[derive(Debug, Clone, Serialize)]
pub struct ThreadPoolStarvation {
    /// The number of threads that a thread pool injected because its work items were blocked.
    pub injections: u64,
    pub peak_threads: u64,
    pub hosts: Vec<String>,
}

#[derive(Debug, Clone, Serialize)]
pub struct RouteLatency {
    /// The method and path, with ids replaced by `{id}`.
    pub route: String,
    pub finished: u64,
    /// Requests that were still in progress when the recording ended.
    pub unfinished: u64,
    pub median_ms: f64,
    pub p99_ms: f64,
    pub slowest_ms: f64,
    pub slowest_host: String,
}

#[derive(Debug, Clone, Serialize)]
pub struct Dependency {
    pub kind: OutboundKind,
    /// `host:port`, or the host name of a DNS lookup.
    pub endpoint: String,
    pub finished: u64,
    pub unfinished: u64,
    pub failed: u64,
    pub total_ms: f64,
    pub median_ms: f64,
    pub p99_ms: f64,
    /// The host with the highest mean latency.
    pub slowest_host: String,
}

/// Counts of sampled objects that were subject to at least one collection.
#[derive(Debug, Clone, Serialize)]
pub struct TypeLifetime {
    #[serde(rename = "type")]
    pub type_name: String,
    pub died_young: u64,
    pub died_later: u64,
    pub alive: u64,
    /// The mean time from allocation to the collection that reclaimed the object.
    pub mean_life_ms: Option<f64>,
}

#[derive(Debug, Clone, Serialize)]
pub struct HeapType {
    #[serde(rename = "type")]
    pub type_name: String,
    pub objects: u64,
    pub bytes: u64,
    /// The bytes that are reachable only through an object of this type. `None` without a graph.
    pub retained_bytes: Option<u64>,
    /// Growth is relative to each process's first snapshot.
    pub objects_growth: i64,
    pub bytes_growth: i64,
}

impl RuntimeSummary {
    pub(super) fn from_merged_profile(
        merged: &MergedProfile,
        coverage: &Coverage,
    ) -> RuntimeSummary {
        let snapshots = merged.hosts.values().map(|host| host.stats.heap_snapshots);
        RuntimeSummary {
            gc: summarize_gc(merged, coverage),
            lock_waits: coverage.filter_recorded(
                EventKind::Contention,
                merged.sum_over_hosts(|host| host.stats.lock_waits),
            ),
            starvation: summarize_starvation(merged),
            requests: summarize_requests(merged),
            dependencies: summarize_dependencies(merged),
            lifetimes: summarize_lifetimes(merged),
            heap_snapshots: snapshots.max().unwrap_or(0),
            heap: summarize_heap(merged),
            event_counts: sum_event_counts(merged),
        }
    }
}

fn sum_event_counts(merged: &MergedProfile) -> BTreeMap<&'static str, u64> {
    let mut sums = BTreeMap::new();
    for (&name, count) in merged.hosts.values().flat_map(|host| &host.stats.event_counts) {
        *sums.entry(name).or_default() += count;
    }
    sums
}

fn summarize_gc(merged: &MergedProfile, coverage: &Coverage) -> Option<GcSummary> {
    let hosts = merged.hosts.iter().map(|(name, host)| (name, &host.stats));
    let hosts: Vec<_> = hosts.filter(|(_, stats)| stats.gc_pauses.count > 0).collect();
    let (longest_pause_host, _) = (hosts.iter())
        .max_by(|(_, a), (_, b)| a.gc_pauses.max_ms.total_cmp(&b.gc_pauses.max_ms))?;
    let mut pauses = DurationHistogram::default();
    (hosts.iter()).for_each(|(_, stats)| pauses.merge(&stats.gc_pauses));
    let seconds = coverage.get_seconds(EventKind::Gc)?;
    Some(GcSummary {
        collections: [0, 1, 2]
            .map(|generation| merged.sum_over_hosts(|host| host.stats.collections[generation])),
        pauses: pauses.count,
        total_pause_ms: pauses.total_ms,
        median_pause_ms: pauses.compute_quantile_ms(0.5),
        p99_pause_ms: pauses.compute_quantile_ms(0.99),
        longest_pause_ms: pauses.max_ms,
        longest_pause_host: longest_pause_host.to_string(),
        paused_share: (pauses.total_ms / 1000.0 / seconds).min(1.0),
    })
}

fn summarize_starvation(merged: &MergedProfile) -> Option<ThreadPoolStarvation> {
    let iter_starved_hosts =
        || (merged.hosts.iter()).filter(|(_, host)| host.stats.starvation_count > 0);
    Some(ThreadPoolStarvation {
        peak_threads: iter_starved_hosts().map(|(_, host)| host.stats.peak_pool_threads).max()?,
        injections: merged.sum_over_hosts(|host| host.stats.starvation_count),
        hosts: iter_starved_hosts().map(|(name, _)| name.clone()).collect(),
    })
}

fn summarize_requests(merged: &MergedProfile) -> Vec<RouteLatency> {
    let mut routes: BTreeMap<_, (CallStats, &str)> = BTreeMap::new();
    for (name, host) in &merged.hosts {
        for (route, requests) in &host.stats.requests {
            let (sum, slowest_host) = routes.entry(route).or_default();
            if requests.finished.max_ms >= sum.finished.max_ms {
                *slowest_host = name;
            }
            sum.merge(requests);
        }
    }
    let routes = routes.into_iter().map(|(route, (requests, host))| RouteLatency {
        route: route.clone(),
        finished: requests.finished.count,
        unfinished: requests.unfinished,
        median_ms: requests.finished.compute_quantile_ms(0.5),
        p99_ms: requests.finished.compute_quantile_ms(0.99),
        slowest_ms: requests.finished.max_ms,
        slowest_host: host.to_owned(),
    });
    let mut routes: Vec<_> = routes.collect();
    routes.sort_by(|a, b| b.p99_ms.total_cmp(&a.p99_ms));
    routes
}

fn summarize_dependencies(merged: &MergedProfile) -> Vec<Dependency> {
    let mut targets: BTreeMap<_, (CallStats, (f64, &str))> = BTreeMap::new();
    for (name, host) in &merged.hosts {
        for (target, calls) in &host.stats.outbound_calls {
            let (sum, slowest) = targets.entry(target).or_default();
            if calls.compute_mean_ms() >= slowest.0 {
                *slowest = (calls.compute_mean_ms(), name);
            }
            sum.merge(calls);
        }
    }
    let dependencies = targets.into_iter().map(|(target, (calls, (_, host)))| Dependency {
        kind: target.kind,
        endpoint: target.endpoint.clone(),
        finished: calls.finished.count,
        unfinished: calls.unfinished,
        failed: calls.failed,
        total_ms: calls.get_total_ms(),
        median_ms: calls.finished.compute_quantile_ms(0.5),
        p99_ms: calls.finished.compute_quantile_ms(0.99),
        slowest_host: host.to_owned(),
    });
    let mut dependencies: Vec<_> = dependencies.collect();
    dependencies.sort_by(|a, b| b.total_ms.total_cmp(&a.total_ms));
    dependencies
}

fn summarize_lifetimes(merged: &MergedProfile) -> Vec<TypeLifetime> {
    let mut types: BTreeMap<_, LifetimeStats> = BTreeMap::new();
    for (name, counts) in merged.hosts.values().flat_map(|host| &host.stats.lifetimes) {
        types.entry(name).or_default().merge(counts);
    }
    let types = types.into_iter().map(|(name, counts)| {
        let dead_count = counts.died_young + counts.died_later;
        TypeLifetime {
            type_name: name.clone(),
            died_young: counts.died_young,
            died_later: counts.died_later,
            alive: counts.alive,
            mean_life_ms: (dead_count > 0).then(|| counts.total_lifetime_ms / dead_count as f64),
        }
    });
    let mut types: Vec<_> = types.collect();
    types.sort_by_key(|counts| Reverse((counts.alive, counts.died_later, counts.died_young)));
    types
}

fn summarize_heap(merged: &MergedProfile) -> Vec<HeapType> {
    let mut types: BTreeMap<_, [HeapUsage; 2]> = BTreeMap::new();
    for (name, [first, last]) in merged.hosts.values().flat_map(|host| &host.stats.heap) {
        let sums = types.entry(name).or_default();
        sums[0].merge(*first);
        sums[1].merge(*last);
    }
    let types = types.into_iter().map(|(name, [first, last])| HeapType {
        type_name: name.clone(),
        objects: last.objects,
        bytes: last.bytes,
        retained_bytes: (merged.hosts.values())
            .filter_map(|host| host.stats.heap_graph.retained_bytes_by_type.get(name).copied())
            .reduce(u64::saturating_add),
        objects_growth: last.objects.wrapping_sub(first.objects) as i64,
        bytes_growth: last.bytes.wrapping_sub(first.bytes) as i64,
    });
    let mut types: Vec<_> = types.collect();
    types.sort_by_key(|heap| Reverse(heap.bytes));
    types
}
