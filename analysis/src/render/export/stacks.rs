//! Lists the weighted stacks of one metric by thread, in an order that depends only on their names.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::{
    merge::ProcessProfile,
    model::{Metric, NameId, Profile, StackId, add_saturating},
    report::Report,
};

pub(super) struct ExportedStacks<'a> {
    pub report: &'a Report,
    pub metric: Metric,
    /// The functions that have a weight, sorted by name.
    pub names: Vec<NameId>,
    name_indexes: FxHashMap<NameId, usize>,
    /// The position of each stack in a depth-first traversal that is ordered by name.
    ranks: Vec<u32>,
}

/// The stacks of one thread, or of a whole process if the metric is not recorded by thread.
pub(super) struct ThreadStacks<'a> {
    pub process: &'a ProcessProfile,
    /// 0 if unknown.
    pub tid: u64,
    pub stacks: Vec<(StackId, u64)>,
}

impl<'a> ExportedStacks<'a> {
    pub fn new(report: &'a Report, metric: Metric) -> Self {
        let profile = &report.profile;
        let thread_stacks =
            report.process_profiles.iter().flat_map(|process| list_thread_weights(process, metric));
        let stacks = thread_stacks.map(|(_, stack, weight)| (stack, weight));
        let mut names: Vec<_> = profile
            .compute_costs_of_stacks(stacks.chain(profile.iter_weighted_stacks(metric)))
            .into_keys()
            .collect();
        names.sort_by_key(|&name| profile.get_name(name));
        let name_indexes: FxHashMap<_, _> = names.iter().copied().zip(0..).collect();
        Self { report, metric, names, ranks: rank_stacks(profile, &name_indexes), name_indexes }
    }

    pub fn iter_threads(&self) -> impl Iterator<Item = ThreadStacks<'a>> {
        self.report.process_profiles.iter().flat_map(move |process| {
            let mut threads = BTreeMap::<_, Vec<_>>::new();
            for (tid, stack, weight) in list_thread_weights(process, self.metric) {
                threads.entry(tid).or_default().push((stack, weight));
            }
            threads.into_iter().map(move |(tid, stacks)| ThreadStacks {
                process,
                tid,
                stacks: self.sort_stacks(stacks),
            })
        })
    }

    /// Sorts `stacks` by name, and sums the weights of equal ones.
    pub fn sort_stacks(
        &self,
        stacks: impl IntoIterator<Item = (StackId, u64)>,
    ) -> Vec<(StackId, u64)> {
        let mut stacks: Vec<_> = stacks.into_iter().collect();
        stacks.sort_unstable_by_key(|&(stack, _)| self.ranks[stack]);
        stacks.dedup_by(|(stack, weight), (previous_stack, sum)| {
            (stack == previous_stack).then(|| add_saturating(sum, *weight)).is_some()
        });
        stacks
    }

    /// Returns indexes into `names`, the outermost first.
    pub fn list_frames(&self, stack: StackId) -> Vec<usize> {
        let mut frames: Vec<_> =
            self.report.profile.iter_frames(stack).map(|name| self.name_indexes[&name]).collect();
        frames.reverse();
        frames
    }

    /// Returns the mean nanoseconds of a sample. `None` if the metric does not count samples, or if
    /// a process has no known period.
    pub fn get_period_ns(&self) -> Option<f64> {
        if !matches!(self.metric, Metric::Cpu | Metric::ThreadTime) {
            return None;
        }
        let (mut count, mut nanoseconds) = (0.0, 0.0);
        for process in &self.report.process_profiles {
            if let weight @ 1.. = process.totals[self.metric] {
                count += weight as f64;
                nanoseconds += weight as f64 * process.cpu?.period_ns?;
            }
        }
        (count > 0.0).then(|| nanoseconds / count)
    }

    /// Returns the name and the unit of a weight, as Go's profiles spell them where they exist.
    pub fn get_value_type(&self) -> (&'a str, &'a str) {
        match self.metric {
            Metric::Cpu | Metric::ThreadTime => ("samples", "count"),
            Metric::Exceptions => ("exceptions", "count"),
            Metric::Allocations => ("alloc_space", "bytes"),
            Metric::Retained => ("inuse_space", "bytes"),
            Metric::Contention => ("delay", "nanoseconds"),
            Metric::LockHolders => ("lock-holders", "nanoseconds"),
            Metric::OffCpu => ("off-cpu", "nanoseconds"),
            Metric::PageFaults => ("page-faults", "bytes"),
            Metric::Custom => {
                (self.report.get_metric_name(self.metric), self.report.get_unit(self.metric))
            }
        }
    }
}

impl ThreadStacks<'_> {
    pub fn get_pid(&self) -> Option<u32> {
        self.process.info.pid.or(self.process.info.namespace_pid)
    }

    pub fn get_thread_name(&self) -> Option<&str> {
        self.process.thread_names.get(&self.tid).map(String::as_str)
    }

    /// Converts a number of this process's samples to time.
    pub fn to_nanoseconds(&self, sample_count: u64) -> u64 {
        let period_ns = self.process.cpu.and_then(|cpu| cpu.period_ns).unwrap_or(0.0);
        (sample_count as f64 * period_ns).round() as u64
    }
}

/// Lists the thread id, the stack and the weight of each non-zero weight of `process`.
fn list_thread_weights(process: &ProcessProfile, metric: Metric) -> Vec<(u64, StackId, u64)> {
    let mut rows = Vec::new();
    if matches!(metric, Metric::Cpu | Metric::ThreadTime) && !process.threads.is_empty() {
        rows.extend(process.threads.iter().map(|samples| {
            let weight = if metric == Metric::Cpu { samples.cpu } else { samples.thread_time };
            (samples.thread, samples.stack, weight)
        }));
    } else {
        let mut unassigned_weights = FxHashMap::<StackId, u64>::default();
        for (stack, weight) in process.iter_weighted_stacks(metric) {
            add_saturating(unassigned_weights.entry(stack).or_default(), weight);
        }
        for row in process.timed_weights.get_rows(metric) {
            let stack = row.stack as StackId;
            let Some(unassigned_weight) = unassigned_weights.get_mut(&stack) else { continue };
            let weight = row.weight.min(*unassigned_weight);
            *unassigned_weight -= weight;
            rows.push((row.thread, stack, weight));
        }
        rows.extend(unassigned_weights.into_iter().map(|(stack, weight)| (0, stack, weight)));
    }
    rows.retain(|&(_, _, weight)| weight > 0);
    rows
}

fn rank_stacks(profile: &Profile, name_indexes: &FxHashMap<NameId, usize>) -> Vec<u32> {
    let stacks = profile.stacks();
    let mut callees: Vec<_> =
        (1..stacks.len()).filter(|&id| name_indexes.contains_key(&stacks[id].name)).collect();
    callees.sort_unstable_by_key(|&id| (stacks[id].caller, name_indexes[&stacks[id].name]));
    let (mut ranks, mut pending) = (vec![0; stacks.len()], vec![Profile::ROOT]);
    for rank in 0.. {
        let Some(caller) = pending.pop() else { break };
        ranks[caller] = rank;
        let start = callees.partition_point(|&id| stacks[id].caller < caller);
        let end = callees.partition_point(|&id| stacks[id].caller <= caller);
        pending.extend(callees[start..end].iter().rev());
    }
    ranks
}
