//! Aggregates a process's samples by thread, time bucket and stack, and weights them by CPU time.
//!
//! Invariant: samples with equal periods and no thread CPU times each have the weight 1.

use rustc_hash::FxHashMap;

use super::{
    Caveat, Recording,
    thread_cpu::{SchedulerTime, compute_increase},
};
use crate::model::{
    CpuMethod, Metric, Profile, Rounding, StackId, TimedWeight, UNKNOWN_FRAME, Weights,
    add_saturating,
};

/// The time buckets are widened when the table has this many rows.
const MAX_FINE_ROW_COUNT: usize = 1 << 20;
/// Smaller differences between periods are rounding, and get no note.
pub(super) const PERIOD_TOLERANCE: f64 = 1.01;

/// One or more samples that differ in nothing but their time within a second.
#[derive(Debug, Clone, Copy)]
pub(super) struct Sample {
    /// The operating system's id in the process's pid namespace, or 0 if unknown.
    pub thread: u64,
    /// Unix milliseconds, if the format has timestamps.
    pub time_ms: Option<i64>,
    pub stack: StackId,
    pub state: SampleState,
    pub count: u64,
    /// The thread time that all `count` samples represent, or 0 if the period is unknown.
    pub nanoseconds: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum SampleState {
    Running,
    /// In native code, where the runtime cannot tell whether the thread runs or blocks.
    Native,
    /// Blocked, or in a state that the file does not record.
    Blocked,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum SampleSource {
    Kernel,
    #[default]
    Runtime,
    RuntimeCpuTimer,
}

#[derive(Debug, Default)]
pub(super) struct SampleTable {
    /// The sample count and the nanoseconds.
    rows: FxHashMap<SampleKey, (u64, u64)>,
    /// A time bucket has `1 << bucket_shift` seconds.
    bucket_shift: u32,
    /// The row count after the buckets were last widened.
    compacted_row_count: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct SampleKey {
    thread: u64,
    /// The bucket's first Unix second.
    second: Option<i64>,
    state: SampleState,
    stack: u32,
}

/// The weighted samples of one stack in one thread.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ThreadSamples {
    /// 0 if unknown.
    pub thread: u64,
    pub stack: StackId,
    /// The weight in `Metric::Cpu`.
    pub cpu: u64,
    /// The weight in `Metric::ThreadTime`.
    pub thread_time: u64,
}

/// Relates a process's `Metric::Cpu` weights to time.
#[derive(Debug, Clone, Copy)]
pub(crate) struct CpuAccounting {
    pub method: CpuMethod,
    /// The nanoseconds that a weight of 1 represents.
    pub period_ns: Option<f64>,
    /// The CPU time that the samples represent.
    pub sampled_ns: Option<f64>,
    /// The process's CPU time while it was sampled, according to the operating system.
    pub measured_ns: Option<f64>,
}

struct WeightedRow {
    key: SampleKey,
    count: u64,
    /// In nanoseconds, or in samples if a period is unknown. So is `cpu_time`.
    thread_time: f64,
    cpu_time: f64,
}

impl SampleTable {
    #[inline]
    pub fn add(&mut self, sample: Sample) {
        let Sample { thread, time_ms, stack, state, count, nanoseconds } = sample;
        let second = time_ms.map(|time_ms| time_ms.div_euclid(1000));
        self.add_row(
            SampleKey { thread, second, state, stack: stack as u32 },
            (count, nanoseconds),
        );
        if self.rows.len() >= MAX_FINE_ROW_COUNT.max(2 * self.compacted_row_count) {
            self.bucket_shift += 2;
            std::mem::take(&mut self.rows)
                .into_iter()
                .for_each(|(key, sums)| self.add_row(key, sums));
            self.compacted_row_count = self.rows.len();
        }
    }

    #[inline]
    fn add_row(&mut self, key: SampleKey, (count, nanoseconds): (u64, u64)) {
        let shift = self.bucket_shift.min(32);
        let second = key.second.map(|second| second >> shift << shift);
        if count > 0 {
            let sums = self.rows.entry(SampleKey { second, ..key }).or_default();
            add_saturating(&mut sums.0, count);
            add_saturating(&mut sums.1, nanoseconds);
        }
    }

    /// Adds the rows of `other`, whose stacks have the ids `stack_ids` in this table's profile.
    pub fn merge(&mut self, other: SampleTable, stack_ids: &[StackId]) {
        self.bucket_shift = self.bucket_shift.max(other.bucket_shift);
        for (key, sums) in other.rows {
            self.add_row(SampleKey { stack: stack_ids[key.stack as usize] as u32, ..key }, sums);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn count_samples(&self) -> u64 {
        self.rows.values().map(|sums| sums.0).fold(0, u64::saturating_add)
    }

    pub fn get_memory_size(&self) -> usize {
        self.rows.len() * 96
    }
}

impl Recording {
    /// Moves the samples to `profile` and `timeline`, and returns their weights by thread.
    pub fn weigh_samples(&mut self) -> (Vec<ThreadSamples>, Option<CpuAccounting>) {
        add_saturating(&mut self.stats.samples, self.samples.count_samples());
        let table = std::mem::take(&mut self.samples);
        self.timed_weights.bucket_shift = table.bucket_shift;
        let has_periods = table.rows.values().all(|&(_, nanoseconds)| nanoseconds > 0);
        let build_row = |(key, (count, nanoseconds)): (SampleKey, (u64, u64))| {
            let thread_time = if has_periods { nanoseconds } else { count } as f64;
            let cpu_time = if key.state == SampleState::Running { thread_time } else { 0.0 };
            WeightedRow { key, count, thread_time, cpu_time }
        };
        let mut rows: Vec<_> = table.rows.into_iter().map(build_row).collect();
        rows.sort_unstable_by_key(|row| row.key);
        let Some(period) = self.compute_mean_period(&rows) else { return (Vec::new(), None) };
        let method = match self.sample_source {
            SampleSource::Kernel => CpuMethod::Kernel,
            SampleSource::RuntimeCpuTimer => CpuMethod::RuntimeCpuTimer,
            SampleSource::Runtime if has_periods && !self.thread_cpu.is_empty() => {
                self.apply_thread_cpu(&mut rows, 1000 << table.bucket_shift.min(32));
                CpuMethod::ThreadCpuWeighted
            }
            SampleSource::Runtime => CpuMethod::RuntimeEstimate,
        };
        let cpu_time: f64 = rows.iter().map(|row| row.cpu_time).sum();
        // Threads that share a core have more samples than periods of CPU time. Each is evidence.
        let running_rows = rows.iter().filter(|row| row.key.state == SampleState::Running);
        let running_count: f64 = running_rows.map(|row| row.count as f64).sum();
        let is_weighted = method == CpuMethod::ThreadCpuWeighted && cpu_time > 0.0;
        let period = if is_weighted { period.min(cpu_time / running_count) } else { period };
        let accounting = CpuAccounting {
            method,
            period_ns: has_periods.then_some(period),
            sampled_ns: has_periods.then_some(cpu_time),
            measured_ns: self.compute_measured_cpu_ns(),
        };
        (self.add_weighted_rows(rows, period), Some(accounting))
    }

    /// Returns the mean period of the running samples, or of all samples if none is running.
    fn compute_mean_period(&mut self, rows: &[WeightedRow]) -> Option<f64> {
        let ranked_state = rows.iter().map(|row| row.key.state).min()?;
        let ranked_rows = || rows.iter().filter(|row| row.key.state == ranked_state);
        let count = ranked_rows().map(|row| row.count).fold(0, u64::saturating_add);
        let periods = || ranked_rows().map(|row| row.thread_time / row.count as f64);
        if periods().reduce(f64::max)? > periods().reduce(f64::min)? * PERIOD_TOLERANCE
            && self.thread_cpu.is_empty()
        {
            self.stats.caveats.add(Caveat::VariablePeriod, count);
        }
        Some(ranked_rows().map(|row| row.thread_time).sum::<f64>() / count as f64)
    }

    /// Sets each row's `cpu_time` from its thread's CPU time. A bucket also gets the CPU time of
    /// the preceding buckets that have no sample to attribute it to.
    fn apply_thread_cpu(&self, rows: &mut [WeightedRow], bucket_ms: i64) {
        let intervals = self.get_sampled_intervals();
        for thread_rows in rows.chunk_by_mut(|a, b| a.key.thread == b.key.thread) {
            let mut from_ms = i64::MIN;
            for bucket in thread_rows.chunk_by_mut(|a, b| a.key.second == b.key.second) {
                let SampleKey { thread, second, state, .. } = bucket[0].key;
                let Some(second) = second.filter(|_| state != SampleState::Blocked) else {
                    continue;
                };
                let to_ms = second.saturating_mul(1000).saturating_add(bucket_ms);
                let first_index = intervals.partition_point(|interval| interval.1 <= from_ms);
                let clipped = (intervals[first_index..].iter())
                    .take_while(|interval| interval.0 < to_ms)
                    .map(|interval| (interval.0.max(from_ms), interval.1.min(to_ms)));
                if let Some(time) = self.thread_cpu.compute_time(thread, clipped) {
                    distribute_cpu_time(bucket, time);
                }
                from_ms = to_ms;
            }
        }
    }

    fn get_sampled_intervals(&self) -> &[(i64, i64)] {
        if self.intervals.is_empty() { self.stats.span_ms.as_slice() } else { &self.intervals }
    }

    fn compute_measured_cpu_ns(&self) -> Option<f64> {
        let rows = self.stats.counters.get(&self.process.pid?)?;
        let points: Vec<_> =
            rows.iter().filter_map(|(&time_ms, row)| Some((time_ms, row.cpu_seconds?))).collect();
        let intervals = self.get_sampled_intervals().iter().copied();
        (points.len() > 1).then(|| compute_increase(&points, |seconds| seconds * 1e9, intervals))
    }

    fn add_weighted_rows(&mut self, mut rows: Vec<WeightedRow>, period: f64) -> Vec<ThreadSamples> {
        let mut threads: Vec<ThreadSamples> = Vec::new();
        let (mut cpu_rounding, mut thread_time_rounding) =
            (Rounding::default(), Rounding::default());
        // Rounding errors move to the next row, which should have the same stack.
        rows.sort_by_key(|row| (row.key.stack, row.key.thread));
        for row in rows {
            let cpu =
                if row.cpu_time > 0.0 { cpu_rounding.round(row.cpu_time / period) } else { 0 };
            let thread_time = thread_time_rounding.round(row.thread_time / period);
            let mut weights = Weights::from_metric(Metric::Cpu, cpu);
            weights[Metric::ThreadTime] = thread_time;
            let (thread, mut stack) = (row.key.thread, row.key.stack as StackId);
            if stack == Profile::ROOT {
                stack = self.profile.intern_named_frame(stack, UNKNOWN_FRAME);
            }
            self.profile.add_weights(stack, weights);
            let time_ms = row.key.second.map(|second| second.saturating_mul(1000));
            if let Some(time_ms) = time_ms {
                *self.timeline.get_weights_mut(time_ms) += weights;
            }
            for metric in [Metric::Cpu, Metric::ThreadTime] {
                let row = TimedWeight::new(stack as u32, thread, time_ms, weights[metric]);
                self.timed_weights.add(metric, row);
            }
            match threads.last_mut() {
                Some(last) if (last.thread, last.stack) == (thread, stack) => {
                    add_saturating(&mut last.cpu, cpu);
                    add_saturating(&mut last.thread_time, thread_time);
                }
                _ => threads.push(ThreadSamples { thread, stack, cpu, thread_time }),
            }
        }
        threads
    }
}

/// Divides a thread's CPU time between its samples. Running samples account for the time in which
/// the thread was runnable up to their own duration, and native samples for the rest.
fn distribute_cpu_time(rows: &mut [WeightedRow], time: SchedulerTime) {
    let [running_ns, native_ns] = [SampleState::Running, SampleState::Native].map(|state| {
        rows.iter().filter(|row| row.key.state == state).map(|row| row.thread_time).sum::<f64>()
    });
    let runnable_ns = (time.cpu_ns + time.run_queue_ns).min(running_ns + native_ns);
    let running_share = if running_ns > 0.0 { (running_ns / runnable_ns).min(1.0) } else { 0.0 };
    for row in rows {
        row.cpu_time = row.thread_time
            * match row.key.state {
                SampleState::Running => time.cpu_ns * running_share / running_ns,
                SampleState::Native => time.cpu_ns * (1.0 - running_share) / native_ns,
                SampleState::Blocked => 0.0,
            };
    }
}
