//! Heap, mutex and block profiles, whose allocations and waits count from the start of the process.
//!
//! Invariant: of each kind, the first profile is subtracted from the last. A profile that has a
//! duration is already such a difference, and is added as it is.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::{
    model::{ManagedHeap, Metric, Profile, StackId, UNKNOWN_FRAME, Weights},
    read::{Caveat, HeapUsage, ReadError, Recording},
};

const CUMULATIVE_METRICS: [Metric; 2] = [Metric::Allocations, Metric::Contention];
/// Profiles of different kinds within this time are from one snapshot of a capture.
const SNAPSHOT_TOLERANCE_NS: i64 = 500_000_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum ProfileKind {
    Heap,
    Mutex,
    /// A block profile has the columns of a mutex profile, and also counts waits on channels.
    Block,
}

/// One file's weights and object count for each stack.
#[derive(Default, Clone)]
pub(super) struct Snapshot {
    pub time_ns: i64,
    pub stacks: FxHashMap<StackId, (Weights, u64)>,
}

#[derive(Default)]
pub(super) struct CumulativeProfiles {
    series: BTreeMap<ProfileKind, Series>,
    /// An empty mutex or block profile does not show its kind.
    first_empty_time_ns: Option<i64>,
}

#[derive(Default)]
struct Series {
    file_count: u64,
    first: Snapshot,
    last: Snapshot,
    differences: FxHashMap<StackId, Weights>,
    /// The bytes in use at each profile's time, in Unix milliseconds.
    used_bytes: BTreeMap<i64, u64>,
}

impl CumulativeProfiles {
    pub fn add(&mut self, kind: ProfileKind, mut snapshot: Snapshot, is_difference: bool) {
        if kind != ProfileKind::Heap && snapshot.stacks.is_empty() {
            let first = self.first_empty_time_ns.get_or_insert(snapshot.time_ns);
            *first = snapshot.time_ns.min(*first);
            return;
        }
        let series = self.series.entry(kind).or_default();
        if is_difference {
            for (&stack, (weights, _)) in &mut snapshot.stacks {
                for metric in CUMULATIVE_METRICS {
                    let weight = std::mem::take(&mut weights[metric]);
                    *series.differences.entry(stack).or_default() +=
                        Weights::from_metric(metric, weight);
                }
            }
        }
        if kind == ProfileKind::Heap && !is_difference && snapshot.time_ns != 0 {
            let sizes = snapshot.stacks.values().map(|(weights, _)| weights[Metric::Retained]);
            series
                .used_bytes
                .insert(snapshot.time_ns / 1_000_000, sizes.fold(0, u64::saturating_add));
        }
        series.file_count += 1;
        if series.file_count == 1 || snapshot.time_ns < series.first.time_ns {
            series.first = snapshot.clone();
        }
        if series.file_count == 1 || snapshot.time_ns >= series.last.time_ns {
            series.last = snapshot;
        }
    }

    pub fn finish(self, recording: &mut Recording) -> Result<(), ReadError> {
        let has_block_profile = self.series.contains_key(&ProfileKind::Block);
        for (kind, mut series) in self.series {
            if kind == ProfileKind::Heap {
                series.add_heap_usage(recording);
            }
            let starts_empty = kind != ProfileKind::Heap
                && self.first_empty_time_ns.is_some_and(|time_ns| {
                    series.first.time_ns.saturating_sub(time_ns) > SNAPSHOT_TOLERANCE_NS
                });
            let is_single_file = series.file_count == 1;
            if starts_empty || is_single_file {
                series.first.stacks.clear();
            }
            let has_totals =
                series.last.stacks.values().any(|(weights, _)| {
                    CUMULATIVE_METRICS.iter().any(|&metric| weights[metric] > 0)
                });
            if is_single_file && !starts_empty && has_totals {
                recording.stats.caveats.add(Caveat::CumulativeProfiles, 1);
            }
            for (stack, (mut weights, _)) in series.last.stacks {
                let (before, _) = series.first.stacks.get(&stack).copied().unwrap_or_default();
                for metric in CUMULATIVE_METRICS {
                    weights[metric] = weights[metric].saturating_sub(before[metric]);
                }
                *series.differences.entry(stack).or_default() += weights;
            }
            for (mut stack, weights) in series.differences {
                if kind == ProfileKind::Heap {
                    stack = recording.profile.intern_type_frame(stack, "");
                }
                let delay_ns = weights[Metric::Contention];
                let weights = match kind {
                    ProfileKind::Heap => weights,
                    // Its stacks are those of `Unlock`. They stand in for the waiters' if there is no
                    // block profile.
                    ProfileKind::Mutex => {
                        let mut weights =
                            if has_block_profile { Weights::default() } else { weights };
                        weights[Metric::LockHolders] = delay_ns;
                        weights
                    }
                    ProfileKind::Block if is_channel_wait(&recording.profile, stack) => {
                        Weights::from_metric(Metric::OffCpu, delay_ns)
                    }
                    ProfileKind::Block => weights,
                };
                recording.add_weights(stack, weights, 1)?;
            }
        }
        Ok(())
    }
}

/// Whether a stack of a block profile waits for something other than a lock.
fn is_channel_wait(profile: &Profile, stack: StackId) -> bool {
    const PREFIXES: [&str; 4] =
        ["runtime.chan", "runtime.select", "sync.(*Cond).", "sync.(*WaitGroup)."];
    let leaf = profile.get_name(profile.stacks()[stack].name);
    PREFIXES.iter().any(|prefix| leaf.starts_with(prefix))
}

impl Series {
    /// Go records no types, so the allocating function is used as the type name.
    fn add_heap_usage(&self, recording: &mut Recording) {
        recording.stats.heap_snapshots += self.file_count;
        // A heap profile describes the heap as of the latest collection.
        for (&time_ms, &used_bytes) in &self.used_bytes {
            let heap = ManagedHeap { used_bytes, committed_bytes: 0, is_after_collection: true };
            recording.stats.managed_heap.insert(time_ms, heap);
        }
        for (index, snapshot) in [&self.first, &self.last].into_iter().enumerate() {
            for (&stack, &(weights, objects)) in &snapshot.stacks {
                let (profile, bytes) = (&recording.profile, weights[Metric::Retained]);
                let function = profile
                    .iter_frames(stack)
                    .next()
                    .map_or(UNKNOWN_FRAME, |name| profile.get_name(name));
                if bytes > 0 {
                    let usages = recording.stats.heap.entry(format!("objects from {function}"));
                    usages.or_default()[index].merge(HeapUsage { objects, bytes });
                }
            }
        }
    }
}
