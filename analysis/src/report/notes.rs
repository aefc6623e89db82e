//! Builds the notes that describe the limits of a report's accuracy and completeness.

use std::collections::{BTreeMap, BTreeSet};

use fleetcap_protocol::observations::Unavailable;

use crate::{
    format::{format_count, format_number, format_path, format_percent, format_truncated_list},
    merge::{MergedProfile, ProcessProfile, outliers},
    model::{CpuMethod, Metric, UNKNOWN_FRAME, add_saturating, compute_ratio},
    read::{Caveats, ReadError},
};

/// A smaller share of unnamed frames is normal, and comes from stubs and native code.
const MIN_REPORTED_UNNAMED_SHARE: f64 = 0.1;
const MAX_UNAVAILABLE_NOTE_COUNT: usize = 20;

pub(super) fn build_notes(
    merged: &MergedProfile,
    functions: &[super::Function],
    samples: u64,
) -> Vec<String> {
    let mut notes = describe_diagnostics(merged);
    notes.extend(describe_unavailable_measurements(merged));
    notes.extend(super::processes::describe_cpu_methods(merged));
    notes.extend(
        [
            describe_dropped_events(merged),
            describe_inferred_samples(merged),
            describe_unclassified_samples(merged),
            describe_unnamed_frames(merged),
            describe_insufficient_samples(merged),
            describe_unranked_metric(merged),
        ]
        .into_iter()
        .flatten(),
    );
    let mut caveats = Caveats::default();
    merged.hosts.values().for_each(|host| caveats.merge(&host.stats.caveats));
    notes.extend(super::dotnet_notes::build_dotnet_notes(merged, &caveats));
    notes.extend(describe_first_trace_overhead(functions, samples));
    notes.extend(super::caveats::describe_caveats(merged, &caveats));
    notes
}

fn describe_first_trace_overhead(functions: &[super::Function], samples: u64) -> Option<String> {
    let setup_function = functions
        .iter()
        .find(|function| function.name.contains("EventSource.CreateManifestAndDescriptors"))?;
    (setup_function.total * 20 >= samples).then(|| {
        format!(
            "{} of {samples} are .NET generating EventSource manifests, which happens only in the \
             first trace of a process. Capture again to exclude this overhead.",
            format_count(setup_function.total, "sample")
        )
    })
}

/// Returns one note per distinct error, which lists the affected files.
fn describe_diagnostics(merged: &MergedProfile) -> Vec<String> {
    let mut files: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for diagnostic in &merged.diagnostics {
        let parts = match &diagnostic.error {
            ReadError::Truncated => ("Truncated", "all complete events are counted".to_owned()),
            error @ ReadError::RequiresExternalViewer(_) => ("Not analyzed", error.to_string()),
            error @ (ReadError::UnsupportedFormat
            | ReadError::ForeignFormat(_)
            | ReadError::Duplicate
            | ReadError::NoTimestamps
            | ReadError::MergeLimit) => ("Skipped", error.to_string()),
            error => ("Partially read", error.to_string()),
        };
        files.entry(parts).or_default().push(format_path(&diagnostic.path));
    }
    let notes = files.into_iter();
    (notes.map(|((label, reason), files)| {
        format!("{label}: {}; {reason}.", format_truncated_list(files))
    }))
    .collect()
}

/// Returns one note per measurement and reason, which lists the affected hosts.
fn describe_unavailable_measurements(merged: &MergedProfile) -> Vec<String> {
    let mut hosts: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for (name, host) in &merged.hosts {
        for Unavailable { measurement, reason, .. } in &host.stats.unavailable {
            hosts.entry((measurement, reason)).or_default().insert(name);
        }
    }
    let notes =
        hosts.into_iter().take(MAX_UNAVAILABLE_NOTE_COUNT).map(|((measurement, reason), hosts)| {
            format!(
                "Unknown on {}: {measurement}; {}.",
                format_truncated_list(hosts),
                reason.trim_end_matches('.')
            )
        });
    notes.collect()
}

fn describe_unranked_metric(merged: &MergedProfile) -> Option<String> {
    let name = &merged.custom_metric.as_ref()?.name;
    (merged.profile.compute_totals()[Metric::ThreadTime] > 0)
        .then(|| format!("The files also measure {name}, which the metric `custom` ranks."))
}

fn describe_dropped_events(merged: &MergedProfile) -> Option<String> {
    let dropped_count = merged.sum_over_hosts(|host| host.stats.dropped_events);
    let hosts = merged.hosts.iter();
    let hosts = hosts.filter(|(_, host)| host.stats.dropped_events > 0);
    (dropped_count > 0).then(|| {
        format!(
            "The runtime dropped {} on {}, so counts are too low. Capture fewer event types, or \
             use a larger buffer.",
            format_count(dropped_count, "event"),
            format_truncated_list(hosts.map(|(name, _)| name)),
        )
    })
}

fn describe_inferred_samples(merged: &MergedProfile) -> Option<String> {
    let is_inferred = |process: &ProcessProfile| {
        process.stats.inferred_sample_count > 0
            && process.cpu.is_none_or(|cpu| cpu.method == CpuMethod::RuntimeEstimate)
    };
    merged.processes.iter().any(is_inferred).then(|| {
        "CPU time is estimated from each sample's top frame, because this .NET runtime does not \
         report thread state. Threads blocked in the app's P/Invoke calls count as on-CPU."
            .to_owned()
    })
}

fn describe_unclassified_samples(merged: &MergedProfile) -> Option<String> {
    let unclassified_count = merged.sum_over_hosts(|host| host.stats.unclassified_sample_count);
    let consequence = match merged.get_ranking_metric() {
        Metric::ThreadTime => {
            "Functions are ranked by thread time, which includes sleeping threads, and not by CPU."
        }
        _ => {
            "They are missing from the CPU ranking; report on those hosts alone to see their \
             thread time."
        }
    };
    (unclassified_count > 0).then(|| {
        format!(
            "The runtime marked nearly all of {} as waiting, as it does on Windows and since .NET \
             9 even for running threads, and the samples have no method names to classify them \
             by. {consequence}",
            format_count(unclassified_count, "sample"),
        )
    })
}

fn describe_unnamed_frames(merged: &MergedProfile) -> Option<String> {
    let profile = &merged.profile;
    let totals = profile.compute_totals();
    let metrics = [merged.get_ranking_metric(), Metric::Exceptions, Metric::Allocations];
    let metric = metrics.into_iter().find(|&metric| totals[metric] > 0)?;
    let mut unnamed_weight = 0;
    for (stack, weight) in profile.iter_weighted_stacks(metric) {
        let function = profile.iter_frames(stack).nth(metric.is_typed().into());
        if function.is_none_or(|name| profile.get_name(name) == UNKNOWN_FRAME) {
            add_saturating(&mut unnamed_weight, weight);
        }
    }
    let fraction = compute_ratio(unnamed_weight, totals[metric]);
    (fraction >= MIN_REPORTED_UNNAMED_SHARE).then(|| {
        format!(
            "{} of the stacks end in frames that have no name, shown as {UNKNOWN_FRAME}. A .NET \
             trace gets its names from the rundown at its end, which a killed process never \
             writes; native code needs symbols.",
            format_percent(fraction),
        )
    })
}

fn describe_insufficient_samples(merged: &MergedProfile) -> Option<String> {
    let totals = merged.profile.compute_totals();
    let (ranked_count, total_count) =
        (totals[merged.get_ranking_metric()], totals[Metric::ThreadTime]);
    let excluded_host_count = merged.hosts.len() - outliers::list_comparable_hosts(merged).len();
    if total_count == 0 {
        None
    } else if ranked_count == 0 {
        Some(format!(
            "No thread was running in any of the {}: the app was idle, waiting or in native code.",
            format_count(total_count, "sample"),
        ))
    } else if ranked_count < outliers::MIN_SAMPLES {
        Some(format!(
            "The ranking is based on {}, too few to be reliable. Capture for longer, or under \
             load.",
            format_count(ranked_count, "sample"),
        ))
    } else if excluded_host_count > 0 && merged.hosts.len() >= outliers::MIN_HOSTS {
        Some(format!(
            "{} of {} hosts had too few named samples to compare with the others; each needs {}.",
            format_number(excluded_host_count as u64),
            format_number(merged.hosts.len() as u64),
            outliers::MIN_SAMPLES,
        ))
    } else {
        None
    }
}
