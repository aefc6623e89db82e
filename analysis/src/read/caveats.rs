//! Counts the data that a reader skipped, estimated or reweighted. Each kind becomes a report note.

use std::collections::BTreeMap;

use crate::model::add_saturating;

/// Event names come from files, so their number and length are limited.
const MAX_NAME_COUNT: usize = 1000;
const MAX_EVENT_NAME_BYTES: usize = 100;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Caveat {
    /// Events of the named type, which have stacks and contribute to no metric.
    SkippedSamples(String),
    /// Events of the named type, which have no stacks and contribute to no metric.
    SkippedEvents(String),
    /// Events of the named type, which measure the same quantity as a type that was read.
    RedundantSamples(String),
    /// Samples of a process for which another sampler gave more accurate ones.
    SupersededSamples,
    /// Samples that another file of the process already has.
    DuplicateSamples,
    /// Samples whose stack has no outermost frames.
    TruncatedStacks,
    /// Samples of all threads that do not record whether the thread was running.
    WallClockSamples,
    /// Samples with unequal periods, which were weighted by them.
    VariablePeriod,
    /// Samples of the threads and handlers that produce the recording.
    ProfilerSamples,
    /// Calls to a server whose durations were estimated from samples.
    SampledCalls,
    /// Allocation samples that were dropped because they include bytes from before the recording.
    FirstAllocationSamples,
    /// Throws that a counter of the runtime saw, and that have no event.
    UnsampledExceptions,
    /// Exception events under this rate limit, with no counter to scale them to.
    RateLimitedExceptions(String),
    /// Lock waits that were recorded only because they exceeded this duration.
    LockWaitThreshold(String),
    /// Servers whose socket reads were recorded only if they exceeded this duration.
    SocketThreshold(String),
    /// Profiles that count from the start of the process, and have no earlier one to subtract.
    CumulativeProfiles,
    /// Samples with a negative value.
    NegativeSamples,
    /// Heap walks with missing events.
    IncompleteHeapGraphs,
    /// Heap walks beyond the limit on objects or references.
    OversizedHeapGraphs,
    /// Heap dumps that have only this percentage of the heap's bytes.
    SampledHeapGraphs(u8),
    /// ETL traces whose circular buffer overwrote the oldest events.
    WrappedTraces,
    /// Buffers that an ETW session could not write.
    LostBuffers,
    /// CPU samples in the named image, which has no symbols.
    ImageWithoutSymbols(String),
    /// Rethrows that an ETL trace counts as exceptions.
    CountedRethrows,
    Dotnet(DotnetCaveat),
}

/// The caveats of `.nettrace` files, in the order of their notes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DotnetCaveat {
    /// Collections in which the runtime listed the surviving objects, which lengthens the pause.
    TracedCollections,
    /// Sampled objects whose address is unknown after missing events.
    UntrackedObjects,
    Rethrows,
    /// Exceptions that were first thrown by `ExceptionDispatchInfo`, as from a faulted task.
    DispatchedExceptions,
    /// Throws whose top frame has no name, so that a rethrow cannot be recognized.
    UnclassifiedThrows,
    /// Events whose stack has the runtime's maximum depth.
    TruncatedStacks,
    /// Samples of the type `Error`.
    FailedSamples,
    /// Lock waits without a start event or without a stop event.
    IncompleteLockWaits,
    /// Processes in which the described events were recorded only in windows, and scaled.
    RateLimited(&'static str),
    /// Routes whose durations start when the server begins to process a request.
    RequestQueueTime,
    /// Distinct paths in a trace that has no route templates.
    RoutesFromPaths,
    /// Events of the named provider, which contribute to no metric.
    SkippedEvents(String),
}

/// The number of occurrences of each caveat.
#[derive(Debug, Default, Clone)]
pub(crate) struct Caveats(BTreeMap<Caveat, u64>);

impl Caveat {
    pub fn skipped_samples(event_type: &str) -> Self {
        Self::SkippedSamples(truncate_name(event_type))
    }

    pub fn skipped_events(event_type: &str) -> Self {
        Self::SkippedEvents(truncate_name(event_type))
    }
}

impl From<DotnetCaveat> for Caveat {
    fn from(caveat: DotnetCaveat) -> Self {
        Self::Dotnet(caveat)
    }
}

impl Caveats {
    pub fn add(&mut self, caveat: impl Into<Caveat>, count: u64) {
        if count == 0 {
            return;
        }
        let caveat = caveat.into();
        let is_over_limit = self.0.len() >= MAX_NAME_COUNT && !self.0.contains_key(&caveat);
        let caveat = match caveat {
            Caveat::SkippedSamples(_) | Caveat::SkippedEvents(_) if is_over_limit => {
                Caveat::skipped_events("other types")
            }
            Caveat::ImageWithoutSymbols(_) if is_over_limit => {
                Caveat::ImageWithoutSymbols("others".into())
            }
            caveat => caveat,
        };
        add_saturating(self.0.entry(caveat).or_default(), count);
    }

    pub fn merge(&mut self, other: &Caveats) {
        other.iter().for_each(|(caveat, count)| self.add(caveat.clone(), count));
    }

    pub fn get_count(&self, caveat: &Caveat) -> u64 {
        self.0.get(caveat).copied().unwrap_or(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Caveat, u64)> {
        self.0.iter().map(|(caveat, &count)| (caveat, count))
    }
}

pub(super) fn truncate_name(name: &str) -> String {
    name[..name.floor_char_boundary(MAX_EVENT_NAME_BYTES)].to_owned()
}
