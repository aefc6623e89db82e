//! Compares a report with a baseline, such as an earlier capture or a set of healthy hosts.
//!
//! Invariant: functions are compared by their share of each report, and other values per second
//! per process, so the capture duration and the host count do not affect the comparison.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::{Gauge, ProcessCounters, Report, ranking::iter_function_stacks};
use crate::{
    detect::{self, Finding, FindingKind, Severity},
    format::{format_bytes, format_millis, format_number, format_percent},
    merge::outliers::apply_arcsine_transform,
    model::{Metric, StackId, UNKNOWN_FRAME, compute_ratio},
    read::EventKind,
};

/// A share must change by `MIN_CHANGE`, and by `MIN_SIGMAS` standard errors, to be reported.
const MIN_CHANGE: f64 = 0.01;
const MIN_SIGMAS: f64 = 4.0;
/// A rate becomes a finding if it increased or decreased by at least this factor.
const MIN_REPORTED_RATIO: f64 = 1.5;
const MAX_COMPARED_ROUTES: usize = 5;

#[derive(Debug, Clone, Serialize)]
pub struct Comparison {
    /// The metric of the shares in `functions`.
    pub metric: Metric,
    /// Functions whose share changed significantly, sorted by descending growth.
    pub functions: Vec<FunctionChange>,
    pub rates: Vec<Rate>,
    /// The baseline's non-zero weights, indexed by `Metric`, on the stacks of the report.
    #[serde(skip)]
    pub(crate) weights: [Vec<(StackId, u64)>; Metric::ALL.len()],
}

/// Shares range from 0 to 1.
#[derive(Debug, Clone, Serialize)]
pub struct FunctionChange {
    pub name: String,
    pub self_share: f64,
    pub baseline_self_share: f64,
    pub total_share: f64,
    pub baseline_total_share: f64,
    /// The changes of the self and total shares. One that is within the noise is 0.
    #[serde(skip)]
    significant_changes: [f64; 2],
}

/// A per-process measurement in the report and in the baseline.
#[derive(Debug, Clone, Serialize)]
pub struct Rate {
    pub name: String,
    pub unit: Unit,
    pub value: f64,
    pub baseline: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Count,
    Bytes,
    Milliseconds,
}

impl Report {
    /// Adds the differences from `baseline`, which also becomes the detectors' reference.
    pub fn compare_with_baseline(mut self, baseline: &Report) -> Report {
        let metric = self.get_main_metric();
        let mut functions = Vec::new();
        let mut findings = Vec::new();
        if self.get_total(metric) > 0 && baseline.get_total(metric) > 0 {
            functions = list_function_changes(&self, baseline, metric);
            findings.push(describe_function_growth(&functions, metric));
        } else if self.get_total(metric) > 0 {
            let noun = self.get_metric_name(metric).to_owned();
            (self.notes)
                .push(format!("The baseline has no {noun}, so functions are not compared."));
        }
        let rates = compare_rates(&self, baseline);
        findings.extend(rates.iter().filter_map(Rate::describe_change).take(3));
        findings.extend(describe_new_exception(&self, baseline));
        let mut faults = detect::detect_faults(
            (&self.profile, &self.process_profiles),
            Some((&baseline.profile, &baseline.process_profiles)),
        );
        faults.retain(|finding| finding.severity > Severity::Info);
        // A fault that the baseline has too is still a fault.
        let is_repeated = |old: &Finding| {
            let get_key = |finding: &Finding| {
                (finding.kind, finding.function.clone(), finding.subject.clone())
            };
            faults.iter().any(|fault| get_key(fault) == get_key(old))
        };
        let (old_faults, mut summaries): (Vec<_>, Vec<_>) = (self
            .findings
            .drain(..)
            .filter(|old| old.severity == Severity::Info || !is_repeated(old)))
        .partition(|finding| finding.severity > Severity::Info);
        faults.extend(old_faults);
        faults.sort_by(|a, b| b.severity.cmp(&a.severity).then(b.impact.total_cmp(&a.impact)));
        summaries.retain(|summary| summary.kind != FindingKind::Comparison || faults.is_empty());
        let changes =
            findings.into_iter().map(|text| Finding::from_text(FindingKind::Comparison, text));
        self.findings = faults.into_iter().chain(changes).chain(summaries).collect();
        let notes = baseline.notes.iter().filter(|note| !self.notes.contains(note));
        let notes: Vec<_> = notes.map(|note| format!("In the baseline: {note}")).collect();
        self.notes.extend(notes);

        let ids = self.profile.import_stacks(&baseline.profile);
        let weights = Metric::ALL.map(|metric| {
            let stacks = baseline.profile.iter_weighted_stacks(metric);
            stacks.map(|(stack, weight)| (ids[stack], weight)).collect()
        });
        self.baseline = Some(Comparison { metric, functions, rates, weights });
        self
    }
}

fn list_function_changes(
    report: &Report,
    baseline: &Report,
    metric: Metric,
) -> Vec<FunctionChange> {
    let mut shares: FxHashMap<&str, [[f64; 2]; 2]> = FxHashMap::default();
    let mut variance = 0.0;
    for (side, report) in [report, baseline].into_iter().enumerate() {
        let total = report.get_total(metric);
        variance += 0.25 / metric.estimate_sample_count(total);
        for (name, cost) in
            report.profile.compute_costs_of_stacks(iter_function_stacks(&report.profile, metric))
        {
            let sides = shares.entry(report.profile.get_name(name)).or_default();
            sides[side] = [cost.self_weight, cost.total].map(|part| compute_ratio(part, total));
        }
    }
    let is_significant = |current: f64, before: f64| {
        let sigmas = (apply_arcsine_transform(current) - apply_arcsine_transform(before)).abs()
            / variance.sqrt();
        (current - before).abs() >= MIN_CHANGE && sigmas >= MIN_SIGMAS
    };
    let mut changes: Vec<_> = (shares.into_iter())
        .map(|(name, [current, before])| FunctionChange {
            name: name.to_owned(),
            self_share: current[0],
            baseline_self_share: before[0],
            total_share: current[1],
            baseline_total_share: before[1],
            significant_changes: [0, 1].map(|index| {
                match is_significant(current[index], before[index]) {
                    true => current[index] - before[index],
                    false => 0.0,
                }
            }),
        })
        .filter(|change| change.name != UNKNOWN_FRAME && change.significant_changes != [0.0; 2])
        .collect();
    changes.sort_by(|a, b| {
        b.compute_growth().total_cmp(&a.compute_growth()).then(a.name.cmp(&b.name))
    });
    changes
}

impl FunctionChange {
    /// Adds both changes, so that a function with new self time ranks above its callers.
    fn compute_growth(&self) -> f64 {
        self.significant_changes.iter().sum()
    }
}

fn describe_function_growth(changes: &[FunctionChange], metric: Metric) -> String {
    let noun = metric.display_name();
    let Some(change) = changes.first().filter(|change| change.compute_growth() > 0.0) else {
        return format!(
            "No function's share of {noun} grew by more than noise against the baseline."
        );
    };
    let (before, current) = match change.significant_changes[1] > 0.0 {
        true => (change.baseline_total_share, change.total_share),
        false => (change.baseline_self_share, change.self_share),
    };
    format!(
        "Against the baseline, {} grew most: from {} to {} of {noun}.",
        change.name,
        format_percent(before),
        format_percent(current),
    )
}

fn compare_rates(report: &Report, baseline: &Report) -> Vec<Rate> {
    let mut rates = Vec::new();
    let mut add_rate = |name: &str, unit, get_value: &dyn Fn(&Report) -> Option<f64>| {
        let values = get_value(report).zip(get_value(baseline));
        let values = values.filter(|&(value, baseline)| value > 0.0 || baseline > 0.0);
        rates.extend(values.map(|(value, baseline)| Rate {
            name: name.to_owned(),
            unit,
            value,
            baseline,
        }));
    };
    for (name, unit, kind, metric, scale) in [
        ("exceptions per second", Unit::Count, EventKind::Exceptions, Metric::Exceptions, 1.0),
        (
            "lock waits per second",
            Unit::Milliseconds,
            EventKind::Contention,
            Metric::Contention,
            1e-6,
        ),
        ("allocations per second", Unit::Bytes, EventKind::Allocations, Metric::Allocations, 1.0),
    ] {
        add_rate(name, unit, &|side| {
            compute_rate(side, kind, side.get_total(metric) as f64 * scale)
        });
    }
    // The sampling rates can differ, so sample counts are not comparable.
    add_rate("CPU time per second", Unit::Milliseconds, &|side| {
        let sampled_ns = side.process_profiles.iter().filter_map(|process| process.cpu?.sampled_ns);
        compute_rate(side, EventKind::Samples, sampled_ns.reduce(|a, b| a + b)? / 1e6)
    });
    add_rate("GC pauses per second", Unit::Milliseconds, &|side| {
        compute_rate(
            side,
            EventKind::Gc,
            side.runtime.gc.as_ref().map_or(0.0, |gc| gc.total_pause_ms),
        )
    });
    add_rate("requests per second", Unit::Count, &|side| {
        let requests = side.runtime.requests.iter().map(|route| route.finished);
        compute_rate(side, EventKind::Requests, requests.sum::<u64>() as f64)
    });
    for route in report.runtime.requests.iter().take(MAX_COMPARED_ROUTES) {
        add_rate(&format!("the median of {}", route.route), Unit::Milliseconds, &|side| {
            let mut routes = side.runtime.requests.iter();
            Some(
                routes
                    .find(|candidate| candidate.route == route.route && candidate.finished > 0)?
                    .median_ms,
            )
        });
    }
    add_rate("cores per process", Unit::Count, &|side| {
        compute_gauge_mean(side, |process| &process.cpu_cores)
    });
    add_rate("memory per process", Unit::Bytes, &|side| {
        compute_gauge_mean(side, |process| &process.rss_bytes)
    });
    rates
}

fn compute_rate(report: &Report, kind: EventKind, amount: f64) -> Option<f64> {
    let seconds = report.coverage.get_seconds(kind)?;
    (seconds > 0.0).then(|| amount / seconds)
}

fn compute_gauge_mean(
    report: &Report,
    get_gauge: fn(&ProcessCounters) -> &Option<Gauge>,
) -> Option<f64> {
    let processes = report.counters.iter().filter(|process| process.pid != 0);
    let means: Vec<_> = processes.flat_map(get_gauge).map(|gauge| gauge.mean).collect();
    (!means.is_empty()).then(|| means.iter().sum::<f64>() / means.len() as f64)
}

fn describe_new_exception(report: &Report, baseline: &Report) -> Option<String> {
    baseline.exceptions?;
    let is_known = |name: &_| baseline.exception_sites.iter().any(|site| site.type_name == *name);
    let site = report.exception_sites.iter().find(|site| !is_known(&site.type_name))?;
    Some(format!(
        "The baseline has no {}; here {} threw {}.",
        site.type_name.as_ref()?,
        site.function,
        Metric::Exceptions.format_weight(site.amount),
    ))
}

impl Rate {
    fn describe_change(&self) -> Option<String> {
        let factor = self.value.max(self.baseline) / self.value.min(self.baseline);
        let direction = if self.value > self.baseline { "rose" } else { "fell" };
        // One event against none has an infinite factor, and is not significant.
        (factor >= MIN_REPORTED_RATIO && factor.is_finite()).then(|| {
            let [before, current] =
                [self.baseline, self.value].map(|value| self.unit.format_value(value));
            format!("Against the baseline, {} {direction} from {before} to {current}.", self.name)
        })
    }
}

impl Unit {
    pub(crate) fn format_value(self, value: f64) -> String {
        match self {
            Unit::Count if value < 100.0 && value.fract() != 0.0 => format!("{value:.2}"),
            Unit::Count => format_number(value.round() as u64),
            Unit::Bytes => format_bytes(value),
            Unit::Milliseconds => format_millis(value),
        }
    }
}

impl Metric {
    /// Estimates the number of independent observations that `weight` represents.
    fn estimate_sample_count(self, weight: u64) -> f64 {
        let weight_per_sample = match self {
            Metric::Cpu | Metric::ThreadTime | Metric::Exceptions | Metric::Custom => 1.0,
            Metric::Allocations | Metric::Retained | Metric::PageFaults => 1e5,
            Metric::Contention | Metric::LockHolders | Metric::OffCpu => 1e6,
        };
        weight as f64 / weight_per_sample
    }
}
