//! Notes on the .NET events that a report excludes, or that limit its accuracy.

use crate::{
    format::{format_count, format_millis, format_truncated_list},
    merge::MergedProfile,
    model::TRUNCATED_FRAMES,
    read::{Caveat, Caveats, DotnetCaveat, MAX_STACK_DEPTH},
};

pub(super) fn build_dotnet_notes(merged: &MergedProfile, caveats: &Caveats) -> Vec<String> {
    let mut notes = Vec::from_iter(describe_forced_collections(merged));
    let (mut skipped_providers, mut skipped_event_count) = (Vec::new(), 0_u64);
    let mut rate_limited_events = Vec::new();
    for (caveat, total) in caveats.iter() {
        let Caveat::Dotnet(caveat) = caveat else { continue };
        notes.push(match caveat {
            DotnetCaveat::TracedCollections => format!(
                "Lifetime tracking lengthened the pauses of {}. Capture without it to measure GC \
                 pauses.",
                format_count(total, "collection"),
            ),
            DotnetCaveat::UntrackedObjects => format!(
                "Lifetimes exclude {} that could not be tracked across a paused capture, a \
                 missing file or dropped events.",
                format_count(total, "sampled object"),
            ),
            DotnetCaveat::Rethrows => format!(
                "Each exception counts once, at its first throw. Not counted: {}, such as by \
                 `await`.",
                format_count(total, "rethrow"),
            ),
            DotnetCaveat::DispatchedExceptions => format!(
                "An estimated {} had no recorded `throw`, as with `Task.FromException`. The site \
                 of each is its first `await`.",
                format_count(total, "exception"),
            ),
            DotnetCaveat::UnclassifiedThrows => format!(
                "The exception count may include rethrows, because the top frame of {} has no \
                 name.",
                format_count(total, "throw"),
            ),
            DotnetCaveat::TruncatedStacks => format!(
                ".NET truncated {} to the innermost {MAX_STACK_DEPTH} frames, so the totals of \
                 outer callers are too low. {TRUNCATED_FRAMES} replaces the missing frames.",
                format_count(total, "stack"),
            ),
            DotnetCaveat::FailedSamples => format!(
                "Not counted: {} that the runtime marked as failed.",
                format_count(total, "sample"),
            ),
            DotnetCaveat::IncompleteLockWaits => format!(
                "Not counted: {} whose start or end was not recorded.",
                format_count(total, "lock wait"),
            ),
            DotnetCaveat::RateLimited(description) => {
                rate_limited_events.push(*description);
                continue;
            }
            DotnetCaveat::RequestQueueTime => "Request times do not include queue time, in which \
                a request waits for a thread or a connection."
                .to_owned(),
            DotnetCaveat::RoutesFromPaths => "The trace has no route templates, so routes are \
                inferred from request paths, and can contain parameter values."
                .to_owned(),
            DotnetCaveat::SkippedEvents(provider) => {
                skipped_providers.push(provider);
                skipped_event_count = skipped_event_count.saturating_add(total);
                continue;
            }
        });
    }
    if !rate_limited_events.is_empty() {
        notes.push(format!(
            "To limit overhead, these were recorded for part of the time, and their totals are \
             estimates: {}.",
            rate_limited_events.join("; "),
        ));
    }
    if skipped_event_count > 0 {
        notes.push(format!(
            "Skipped {} of types that fleetcap does not read, from {}.",
            format_count(skipped_event_count, "event"),
            format_truncated_list(skipped_providers),
        ));
    }
    notes
}

fn describe_forced_collections(merged: &MergedProfile) -> Option<String> {
    let collection_count = merged.sum_over_hosts(|host| host.stats.forced_gc_pauses.count);
    let pause_ms = merged.hosts.values().map(|host| host.stats.forced_gc_pauses.total_ms).sum();
    (collection_count > 0).then(|| {
        format!(
            "Heap walks or other diagnostics forced {}, which suspended the app for {} in total. \
             The app's GC statistics exclude these pauses.",
            format_count(collection_count, "collection"),
            format_millis(pause_ms),
        )
    })
}
