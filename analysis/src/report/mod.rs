//! The analysis results as plain data: the input of every renderer and of the JSON output.
//!
//! Invariant: the same inputs give the same report, whatever order they were read in.

mod baseline;
mod call_tree;
mod caveats;
mod counters;
mod dotnet_notes;
mod notes;
mod processes;
mod ranking;
mod requests;
mod retention;
mod runtime;
mod sites;
mod summaries;
mod threads;
mod timeline;

use serde::Serialize;

pub use self::{
    baseline::*, call_tree::CallTreeOptions, counters::*, processes::*, ranking::Function,
    requests::*, retention::*, runtime::*, sites::CallSite, threads::ThreadGroup, timeline::*,
};
use crate::{
    detect::{self, Finding, Severity},
    merge::{
        HostProfile, MergedProfile, ProcessProfile,
        outliers::{self, Outlier},
    },
    model::{CustomMetric, Metric, Profile},
    read::{Coverage, EventKind},
};

#[derive(Debug, Clone, Serialize)]
pub struct Report {
    pub events: u64,
    /// All samples, including those of waiting threads.
    pub samples: u64,
    /// `None` if no file recorded exceptions.
    pub exceptions: Option<u64>,
    /// Whether any file was truncated or corrupt. Its complete events are still counted.
    pub truncated: bool,
    pub dropped_events: u64,
    /// Sorted by descending severity and impact.
    pub findings: Vec<Finding>,
    /// Limitations of the report, such as corrupt files, dropped events and missing symbols.
    pub notes: Vec<String>,
    /// `Cpu`, or `ThreadTime` if the runtime does not report thread state. For files without
    /// samples, their own metric.
    #[serde(skip)]
    pub ranked_by: Metric,
    /// The name of `ranked_by`, or the files' name for `Metric::Custom`.
    #[serde(rename = "ranked_by")]
    pub ranked_by_name: String,
    /// `samples`, `count`, `bytes`, `nanoseconds`, or the files' own unit.
    pub ranked_unit: String,
    /// The sum of the self weights in `functions`.
    pub ranked_samples: u64,
    /// Sorted by descending self weight.
    pub functions: Vec<Function>,
    /// Sorted by descending excess over the median host.
    pub outliers: Vec<Outlier>,
    pub hosts: Vec<HostSummary>,
    /// The busiest process is first.
    pub processes: Vec<ProcessSummary>,
    /// The threads of each process's last dump, grouped by stack.
    pub thread_groups: Vec<ThreadGroup>,
    /// Amounts are exception counts.
    pub exception_sites: Vec<CallSite>,
    /// Amounts are bytes, estimated from samples.
    pub allocation_sites: Vec<CallSite>,
    /// Amounts are bytes that survived a collection and were live at the end.
    pub retained_sites: Vec<CallSite>,
    /// Amounts are nanoseconds.
    pub contention_sites: Vec<CallSite>,
    #[serde(flatten)]
    pub runtime: RuntimeSummary,
    #[serde(flatten)]
    pub retention: RetentionSummary,
    #[serde(flatten)]
    pub request_details: RequestSummary,
    pub counters: Vec<ProcessCounters>,
    pub timeline: Timeline,
    /// Set by [`Report::compare_with_baseline`].
    pub baseline: Option<Comparison>,
    #[serde(skip)]
    pub(crate) profile: Profile,
    #[serde(skip)]
    pub(crate) coverage: Coverage,
    #[serde(skip)]
    pub(crate) custom_metric: Option<CustomMetric>,
    /// The stacks of each process and thread, as ids in `profile`.
    #[serde(skip)]
    pub(crate) process_profiles: Vec<ProcessProfile>,
}

#[derive(Debug, Clone, Serialize)]
pub struct HostSummary {
    pub name: String,
    pub seconds: f64,
    pub samples: u64,
    pub ranked_samples: u64,
    /// `exceptions`, `allocated_bytes` and `gc_pause_ms` are `None` if not recorded on the host.
    pub exceptions: Option<u64>,
    pub allocated_bytes: Option<u64>,
    pub gc_pause_ms: Option<f64>,
    pub hottest: Option<String>,
}

impl Report {
    pub(crate) fn new(merged: MergedProfile) -> Report {
        let ranked_by = merged.get_ranking_metric();
        let totals = merged.profile.compute_totals();
        let hosts = merged.hosts.iter();
        let functions = ranking::list_functions(&merged.profile, ranked_by);
        let mut coverage = Coverage::default();
        merged.hosts.values().for_each(|host| coverage.merge(&host.stats.coverage));
        let mut report = Report {
            events: merged.sum_over_hosts(|host| host.stats.events),
            samples: merged.sum_over_hosts(|host| host.stats.samples),
            exceptions: coverage.filter_recorded(EventKind::Exceptions, totals[Metric::Exceptions]),
            truncated: merged.diagnostics.iter().any(|diagnostic| diagnostic.is_truncation()),
            dropped_events: merged.sum_over_hosts(|host| host.stats.dropped_events),
            findings: Vec::new(),
            notes: notes::build_notes(&merged, &functions, totals[ranked_by]),
            ranked_by,
            ranked_by_name: ranked_by.name(),
            ranked_unit: "samples".to_owned(),
            ranked_samples: totals[ranked_by],
            functions,
            outliers: outliers::find_outliers(&merged),
            hosts: (hosts.map(|(name, host)| summarize_host(name, host, &merged, ranked_by)))
                .collect(),
            processes: processes::summarize_processes(&merged),
            thread_groups: threads::group_threads(&merged),
            exception_sites: sites::list_call_sites(&merged, Metric::Exceptions),
            allocation_sites: sites::list_call_sites(&merged, Metric::Allocations),
            retained_sites: sites::list_call_sites(&merged, Metric::Retained),
            contention_sites: sites::list_call_sites(&merged, Metric::Contention),
            runtime: RuntimeSummary::from_merged_profile(&merged, &coverage),
            retention: RetentionSummary::from_merged_profile(&merged),
            request_details: RequestSummary::from_merged_profile(&merged),
            counters: counters::summarize_counters(&merged),
            timeline: Timeline::from_merged_profile(&merged, &coverage),
            baseline: None,
            profile: Profile::default(),
            coverage,
            custom_metric: merged.custom_metric.clone(),
            process_profiles: Vec::new(),
        };
        report.findings = detect::detect_faults((&merged.profile, &merged.processes), None);
        let compared_host_count = outliers::list_comparable_hosts(&merged).len();
        report.profile = merged.profile;
        report.process_profiles = merged.processes;
        if totals[Metric::ThreadTime] == 0
            && let Some(metric) = report.find_own_metric()
        {
            report.rank_by(metric);
        }
        report.findings.extend(summaries::build_summaries(&report, compared_host_count));
        report
    }

    /// Returns whether any finding is above `info`.
    pub fn has_faults(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity > Severity::Info)
    }

    /// Returns the metric that the capture most likely targeted, preferring `ranked_by`.
    pub fn get_main_metric(&self) -> Metric {
        use Metric::*;
        let metrics = [self.ranked_by, Allocations, Exceptions, Contention, Retained, ThreadTime];
        let found = metrics.into_iter().find(|&metric| self.get_total(metric) > 0);
        found.unwrap_or(self.ranked_by)
    }

    /// Returns the approximate memory use in bytes.
    pub fn get_memory_size(&self) -> usize {
        let names: usize = self.functions.iter().map(|function| function.name.len() + 64).sum();
        let sites = [&self.exception_sites, &self.allocation_sites, &self.retained_sites];
        let rows = self.hosts.len() + sites.map(Vec::len).iter().sum::<usize>();
        let processes = self.process_profiles.iter().map(ProcessProfile::get_memory_size);
        self.profile.get_memory_size()
            + self.retention.get_memory_size()
            + processes.sum::<usize>()
            + names
            + rows * 400
            + self.counters.len() * 12_000
    }

    /// Returns the sum of `metric` over all stacks.
    pub fn get_total(&self, metric: Metric) -> u64 {
        self.profile.compute_totals()[metric]
    }
}

fn summarize_host(
    name: &str,
    host: &HostProfile,
    merged: &MergedProfile,
    ranked_by: Metric,
) -> HostSummary {
    let costs = host.get_costs(ranked_by).iter();
    let hottest =
        costs.map(|(&name, cost)| (ranking::get_rank_key(*cost), merged.profile.get_name(name)));
    let coverage = &host.stats.coverage;
    HostSummary {
        name: name.to_owned(),
        seconds: host.stats.seconds,
        samples: host.stats.samples,
        ranked_samples: host.totals[ranked_by],
        exceptions: coverage
            .filter_recorded(EventKind::Exceptions, host.totals[Metric::Exceptions]),
        allocated_bytes: coverage
            .filter_recorded(EventKind::Allocations, host.totals[Metric::Allocations]),
        gc_pause_ms: coverage.filter_recorded(EventKind::Gc, host.stats.gc_pauses.total_ms),
        hottest: hottest.min().map(|(_, name)| name.to_owned()),
    }
}
