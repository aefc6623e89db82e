//! What is kept of one process after its recording has been merged.

use std::collections::BTreeMap;

use fleetcap_protocol::observations::HostUsage;
use rustc_hash::FxHashMap;

use crate::{
    model::{
        FatalErrorRecord, Metric, ProcessInfo, Rounding, StackId, ThreadSnapshot, TimedWeights,
        Weights,
    },
    read::{CounterRow, CpuAccounting, Recording, RuntimeStats, ThreadSamples},
};

/// Processes whose sample periods differ by less than this factor keep their sample counts.
const PERIOD_TOLERANCE: f64 = 1.01;

/// Each `StackId` refers to the merged profile.
#[derive(Debug, Clone)]
pub(crate) struct ProcessProfile {
    pub host: String,
    /// Identifies the capture among those of all hosts, in the order of host names.
    pub capture_index: usize,
    pub info: ProcessInfo,
    pub totals: Weights,
    /// Without `counters`, `heap` and `lifetimes`, which are in the host's stats.
    pub stats: RuntimeStats,
    /// Keyed by Unix milliseconds.
    pub usage: BTreeMap<i64, CounterRow>,
    pub host_usage: Option<HostCpuUsage>,
    pub cpu: Option<CpuAccounting>,
    /// The `Cpu` and `ThreadTime` weights, by thread. Empty if the reader does not track threads.
    pub threads: Vec<ThreadSamples>,
    /// The weights whose thread or time is known.
    pub timed_weights: TimedWeights,
    pub thread_names: FxHashMap<u64, String>,
    /// Sorted by time.
    pub thread_dumps: Vec<ThreadSnapshot>,
    pub fatal_error: Option<FatalErrorRecord>,
    /// The non-zero weights, indexed by `Metric`. A stack can occur more than once.
    stacks: [Vec<(StackId, u64)>; Metric::ALL.len()],
}

/// A host's mean CPU usage, in cores.
#[derive(Debug, Clone, Copy)]
pub(crate) struct HostCpuUsage {
    pub cores: f64,
    pub busy_cores: f64,
    pub stolen_cores: f64,
    /// The usage of the processes that the host's `apps` policy excludes.
    pub excluded_cores: f64,
}

impl HostCpuUsage {
    pub fn from_records(records: &BTreeMap<i64, HostUsage>) -> Option<Self> {
        let (first, last) = (records.values().next()?, records.values().next_back()?);
        let elapsed_ns = last.time_ms.abs_diff(first.time_ms) as f64 * 1e6;
        let compute_cores = |get_ns: fn(&HostUsage) -> u64| {
            get_ns(last).saturating_sub(get_ns(first)) as f64 / elapsed_ns
        };
        (elapsed_ns > 0.0).then(|| Self {
            cores: last.cores,
            busy_cores: compute_cores(|usage| usage.busy_ns),
            stolen_cores: compute_cores(|usage| usage.steal_ns),
            excluded_cores: compute_cores(|usage| usage.excluded_ns),
        })
    }
}

impl ProcessProfile {
    /// `stack_ids` maps the stacks of `recording` to those of the merged profile.
    pub(super) fn new(
        host: &str,
        capture_index: usize,
        recording: Recording,
        (mut threads, cpu): (Vec<ThreadSamples>, Option<CpuAccounting>),
        stack_ids: &[StackId],
    ) -> Self {
        let Recording {
            process,
            profile,
            stats,
            thread_names,
            mut thread_dumps,
            mut fatal_error,
            timed_weights: recorded_weights,
            ..
        } = recording;
        let dumped_threads = thread_dumps.iter_mut().flat_map(|dump| &mut dump.threads);
        (threads.iter_mut().map(|samples| &mut samples.stack))
            .chain(dumped_threads.map(|thread| &mut thread.stack))
            .chain(fatal_error.iter_mut().map(|error| &mut error.stack))
            .for_each(|stack| *stack = stack_ids[*stack]);
        thread_dumps.sort_by_key(|dump| dump.time_ms);
        thread_dumps.dedup_by_key(|dump| dump.time_ms);
        let stacks = Metric::ALL.map(|metric| {
            let stacks = profile.iter_weighted_stacks(metric);
            stacks.map(|(stack, weight)| (stack_ids[stack], weight)).collect()
        });
        let mut timed_weights = TimedWeights::default();
        timed_weights.import(recorded_weights, |_, stack| Some(stack_ids[stack as usize] as u32));
        Self {
            host: host.to_owned(),
            capture_index,
            info: process,
            totals: profile.compute_totals(),
            stats,
            usage: BTreeMap::new(),
            host_usage: None,
            cpu,
            threads,
            timed_weights,
            thread_names,
            thread_dumps,
            fatal_error,
            stacks,
        }
    }

    /// Returns whether this is only the part of a file that belongs to none of its processes.
    pub(super) fn is_empty(&self) -> bool {
        self.info.pid.or(self.info.namespace_pid).is_none()
            && self.totals == Weights::default()
            && self.stats.seconds == 0.0
            && self.stats.retention.is_empty()
            && self.thread_dumps.is_empty()
    }

    pub fn iter_weighted_stacks(&self, metric: Metric) -> impl Iterator<Item = (StackId, u64)> {
        self.stacks[metric as usize].iter().copied()
    }

    /// Returns the increase of a cumulative time in `usage` and the elapsed time, both in seconds.
    pub fn compute_usage(&self, get_seconds: fn(&CounterRow) -> Option<f64>) -> Option<(f64, f64)> {
        let points =
            || self.usage.iter().filter_map(|(&time_ms, row)| Some((time_ms, get_seconds(row)?)));
        let (first, last) = (points().next()?, points().next_back()?);
        (last.0 > first.0)
            .then(|| ((last.1 - first.1).max(0.0), last.0.abs_diff(first.0) as f64 / 1000.0))
    }

    /// Returns the CPU usage in cores that the samples represent.
    pub fn compute_sampled_cores(&self) -> Option<f64> {
        let sampled_ns = self.cpu?.sampled_ns?;
        (self.stats.seconds > 0.0).then(|| sampled_ns / 1e9 / self.stats.seconds)
    }

    /// Returns the count of the stacks that had a weight.
    pub(super) fn discard_weights(&mut self, metric: Metric) -> u64 {
        self.totals[metric] = 0;
        std::mem::take(&mut self.stacks[metric as usize]).len() as u64
    }

    pub fn get_memory_size(&self) -> usize {
        let dumped_threads = self.thread_dumps.iter().map(|dump| dump.threads.len());
        let call_count = self.stats.requests.len() + self.stats.outbound_calls.len();
        size_of::<Self>()
            + self.stacks.iter().map(|stacks| size_of_val(&stacks[..])).sum::<usize>()
            + size_of_val(&self.threads[..])
            + self.timed_weights.get_memory_size()
            + self.thread_names.len() * 64
            + dumped_threads.sum::<usize>() * 160
            + call_count * 1024
            + self.usage.len() * 160
    }

    fn scale_samples(&mut self, factor: f64) {
        let scale_weights = |weights: &mut dyn Iterator<Item = &mut u64>| {
            let mut rounding = Rounding::default();
            weights.fold(0, |sum: u64, weight| {
                *weight = rounding.round(*weight as f64 * factor);
                sum.saturating_add(*weight)
            })
        };
        for metric in [Metric::Cpu, Metric::ThreadTime] {
            let stacks = &mut self.stacks[metric as usize];
            self.totals[metric] = scale_weights(&mut stacks.iter_mut().map(|(_, weight)| weight));
            stacks.retain(|&(_, weight)| weight > 0);
            let rows = self.timed_weights.get_rows_mut(metric);
            scale_weights(&mut rows.iter_mut().map(|row| &mut row.weight));
        }
        scale_weights(&mut self.threads.iter_mut().map(|samples| &mut samples.cpu));
        scale_weights(&mut self.threads.iter_mut().map(|samples| &mut samples.thread_time));
    }
}

/// Converts all sample weights to the mean period, so that merged shares are shares of time.
pub(super) fn equalize_sample_periods(processes: &mut [ProcessProfile]) {
    let iter_periods = || {
        let processes = processes.iter().filter(|process| process.totals[Metric::Cpu] > 0);
        processes.filter_map(|process| {
            Some((process.cpu?.period_ns?, process.totals[Metric::Cpu] as f64))
        })
    };
    let mean_period_ns = iter_periods().map(|(period_ns, count)| period_ns * count).sum::<f64>()
        / iter_periods().map(|(_, count)| count).sum::<f64>();
    for process in processes {
        if let Some(CpuAccounting { period_ns: Some(period_ns), .. }) = &mut process.cpu {
            let factor = *period_ns / mean_period_ns;
            if factor.max(factor.recip()) > PERIOD_TOLERANCE {
                *period_ns = mean_period_ns;
                process.scale_samples(factor);
            }
        }
    }
}
