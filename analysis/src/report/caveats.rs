//! The notes on what the readers skipped, estimated or reweighted.

use std::cmp::Reverse;

use crate::{
    format::{format_count, format_number, format_truncated_list},
    merge::MergedProfile,
    model::{Metric, TRUNCATED_FRAMES},
    read::{Caveat, Caveats, MAX_HEAP_OBJECTS, MAX_HEAP_REFERENCES},
};

const MAX_LISTED_SAMPLE_TYPES: usize = 20;
const MAX_LISTED_EVENT_TYPES: usize = 3;

pub(super) fn describe_caveats(merged: &MergedProfile, caveats: &Caveats) -> Vec<String> {
    let mut notes = Vec::new();
    let (mut skipped_samples, mut skipped_events) = (vec![], vec![]);
    let mut unnamed_images = Vec::new();
    for (caveat, total) in caveats.iter() {
        let samples = format_count(total, "sample");
        notes.push(match caveat {
            Caveat::SkippedSamples(name) => {
                skipped_samples.push((Reverse(total), name));
                continue;
            }
            Caveat::SkippedEvents(name) => {
                skipped_events.push((Reverse(total), name));
                continue;
            }
            // `build_dotnet_notes` describes these.
            Caveat::Dotnet(_) => continue,
            // Each process's `cpu_method` says which samples were used.
            Caveat::SupersededSamples => continue,
            Caveat::RedundantSamples(name) => format!(
                "Skipped {samples} of {name}, because another event type in the file measures the \
                 same quantity."
            ),
            Caveat::DuplicateSamples => format!(
                "Skipped {samples} from a time that another file of the same process also covers."
            ),
            Caveat::TruncatedStacks => format!(
                "The stacks of {samples} exceed the recorder's depth limit and start at \
                 {TRUNCATED_FRAMES}, so the totals of outer callers are too low."
            ),
            Caveat::WallClockSamples if merged.get_ranking_metric() == Metric::ThreadTime => {
                format!(
                    "Functions are ranked by thread time, which includes waiting threads: the \
                     files have {} with no thread state.",
                    format_count(total, "wall-clock sample"),
                )
            }
            Caveat::WallClockSamples => format!(
                "The ranking excludes {} with no thread state; report on those files alone to see \
                 their thread time.",
                format_count(total, "wall-clock sample"),
            ),
            Caveat::VariablePeriod => format!(
                "The periods of {samples} differ. Each is weighted by its period, so a function's \
                 count is in samples of the mean period."
            ),
            Caveat::FirstAllocationSamples => format!(
                "Allocations exclude {samples}: the first one of a thread includes bytes from \
                 before the recording."
            ),
            Caveat::UnsampledExceptions => format!(
                "Exception counts are estimates from the JVM's counter: {} had no event, because \
                 jdk.JavaExceptionThrow was rate-limited or disabled. Recorded sites are scaled \
                 to the counter.",
                format_count(total, "throw"),
            ),
            Caveat::RateLimitedExceptions(limit) => format!(
                "Exception counts are lower bounds: {} had a rate limit of {limit}, and the \
                 recording has fewer than two jdk.ExceptionStatistics events.",
                format_count(total, "event"),
            ),
            Caveat::LockWaitThreshold(threshold) => {
                format!("Lock waits shorter than {threshold} were not recorded.")
            }
            Caveat::CumulativeProfiles => format!(
                "The allocations or lock waits of {} count from the start of the process, because \
                 there is no earlier profile to subtract.",
                format_count(total, "profile"),
            ),
            Caveat::ProfilerSamples => format!("Skipped {samples} of the profiler's own work."),
            Caveat::SampledCalls => format!(
                "The durations of {} are estimates from samples, which miss most calls that are \
                 shorter than their period.",
                format_count(total, "outbound call"),
            ),
            Caveat::SocketThreshold(threshold) => {
                format!("Socket reads shorter than {threshold} were not recorded.")
            }
            Caveat::IncompleteHeapGraphs => format!(
                "Retention excludes {} with missing events. If events were dropped, capture again \
                 with a larger `buffer`.",
                format_count(total, "heap snapshot"),
            ),
            Caveat::OversizedHeapGraphs => format!(
                "Retention excludes {} beyond the limit of {} objects or {} references.",
                format_count(total, "heap snapshot"),
                format_number(MAX_HEAP_OBJECTS as u64),
                format_number(MAX_HEAP_REFERENCES as u64),
            ),
            Caveat::SampledHeapGraphs(percent) => format!(
                "The sizes and counts of {} are too low: each is a sample of about {percent}% of \
                 the heap.",
                format_count(total, "heap snapshot"),
            ),
            Caveat::WrappedTraces => format!(
                "The circular buffer of {} wrapped, so the oldest events are missing. Capture for \
                 a shorter time, or with a larger `circular_mb`.",
                format_count(total, "trace"),
            ),
            Caveat::LostBuffers => {
                format!(
                    "ETW lost {} of events, so counts are too low.",
                    format_count(total, "buffer")
                )
            }
            Caveat::ImageWithoutSymbols(name) => {
                unnamed_images.push((Reverse(total), name));
                continue;
            }
            Caveat::CountedRethrows => format!(
                "The exception count includes {}, each attributed to the most frequent original \
                 site of its type.",
                format_count(total, "rethrow"),
            ),
            Caveat::NegativeSamples => format!(
                "Skipped the negative values of {samples}, which come from subtracting profiles."
            ),
        });
    }
    notes.extend(describe_unnamed_images(unnamed_images));
    notes.extend(describe_skipped(skipped_samples, "sample", MAX_LISTED_SAMPLE_TYPES));
    notes.extend(describe_skipped(skipped_events, "event", MAX_LISTED_EVENT_TYPES));
    notes
}

fn describe_unnamed_images(mut images: Vec<(Reverse<u64>, &String)>) -> Option<String> {
    images.sort();
    let total = images.iter().map(|(Reverse(total), _)| *total).reduce(u64::saturating_add)?;
    Some(format!(
        "Only the module is known for {}, in {}. To name their functions, pass a directory of \
         PDB files as --symbols.",
        format_count(total, "sample"),
        format_truncated_list(images.iter().map(|(_, name)| name)),
    ))
}

fn describe_skipped(
    mut types: Vec<(Reverse<u64>, &String)>,
    noun: &str,
    listed_count: usize,
) -> Option<String> {
    types.sort();
    let total = types.iter().map(|(Reverse(total), _)| *total).reduce(u64::saturating_add)?;
    let listed = types.iter().take(listed_count);
    let mut parts: Vec<_> = listed
        .map(|(Reverse(total), name)| format!("{name} ({})", format_number(*total)))
        .collect();
    if types.len() > listed_count {
        parts.push(format!(
            "and {}",
            format_count((types.len() - listed_count) as u64, "more type")
        ));
    }
    Some(format!(
        "Skipped {} that no metric uses: {}.",
        format_count(total, noun),
        parts.join(", ")
    ))
}
