//! Records in which thread and second each stack gained its weight, in bounded memory.
//!
//! Invariant: compaction never changes the total of a stack. Beyond a row limit it merges a stack's
//! light rows, so that the totals of a thread or a time range become unbiased estimates.

use super::{Metric, add_saturating};

/// `add` compacts the rows when there are this many.
const MAX_ROW_COUNT: usize = 1 << 20;

/// `S` identifies a stack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TimedWeight<S = u32> {
    pub stack: S,
    /// 0 if unknown.
    pub thread: u64,
    /// The Unix second, or 0 if unknown.
    pub second: u32,
    pub weight: u64,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct TimedWeights<S = u32> {
    /// Indexed by `Metric`.
    rows: [Vec<TimedWeight<S>>; Metric::ALL.len()],
    compacted_row_count: usize,
    /// The number of rows that were merged into a row of another thread or second.
    pub merged_row_count: usize,
    /// Some seconds were rounded down to a multiple of `1 << bucket_shift`.
    pub bucket_shift: u32,
}

impl<S> TimedWeight<S> {
    pub fn new(stack: S, thread: u64, time_ms: Option<i64>, weight: u64) -> Self {
        let second = time_ms.and_then(|time_ms| (time_ms / 1000).try_into().ok());
        Self { stack, thread, second: second.unwrap_or(0), weight }
    }
}

impl<S: Copy + Ord + Default> TimedWeights<S> {
    pub fn add(&mut self, metric: Metric, row: TimedWeight<S>) {
        if row.weight > 0 && (row.thread, row.second) != (0, 0) {
            self.rows[metric as usize].push(row);
            if self.count_rows() >= MAX_ROW_COUNT.max(2 * self.compacted_row_count) {
                self.compact(MAX_ROW_COUNT / 2);
            }
        }
    }

    /// Adds the rows of `other` for which `map_stack` returns a stack, in order and uncompacted.
    pub fn import<T>(
        &mut self,
        other: TimedWeights<T>,
        map_stack: impl Fn(Metric, T) -> Option<S>,
    ) {
        self.merged_row_count += other.merged_row_count;
        self.bucket_shift = self.bucket_shift.max(other.bucket_shift);
        for (metric, rows) in Metric::ALL.into_iter().zip(other.rows) {
            let target = self.get_rows_mut(metric);
            target.reserve_exact(rows.len());
            target.extend(rows.into_iter().filter_map(|row| {
                let TimedWeight { stack, thread, second, weight } = row;
                Some(TimedWeight { stack: map_stack(metric, stack)?, thread, second, weight })
            }));
        }
    }

    pub fn get_rows(&self, metric: Metric) -> &[TimedWeight<S>] {
        &self.rows[metric as usize]
    }

    pub fn get_rows_mut(&mut self, metric: Metric) -> &mut Vec<TimedWeight<S>> {
        &mut self.rows[metric as usize]
    }

    pub fn count_rows(&self) -> usize {
        self.rows.iter().map(Vec::len).sum()
    }

    pub fn get_memory_size(&self) -> usize {
        self.count_rows() * size_of::<TimedWeight<S>>()
    }

    /// Sorts the rows, and keeps one for each stack of a metric and at most `extra_row_limit` more.
    pub fn compact(&mut self, mut extra_row_limit: usize) {
        let mut tables: Vec<_> = self.rows.iter_mut().filter(|rows| !rows.is_empty()).collect();
        tables.iter_mut().for_each(|rows| sum_equal_rows(rows));
        // A metric that needs less than an equal part of the limit leaves the rest to larger ones.
        tables.sort_by_cached_key(|rows| count_extra_rows(rows));
        for (remaining_count, rows) in (1..=tables.len()).rev().zip(tables) {
            let (limit, row_count) = (extra_row_limit / remaining_count, rows.len());
            if count_extra_rows(rows) > limit {
                *rows = merge_light_rows(rows, compute_threshold(rows, limit));
                self.merged_row_count += row_count - rows.len();
            }
            extra_row_limit = extra_row_limit.saturating_sub(count_extra_rows(rows));
        }
        self.compacted_row_count = self.count_rows();
    }
}

fn sum_equal_rows<S: Copy + Ord>(rows: &mut Vec<TimedWeight<S>>) {
    rows.sort_unstable();
    rows.dedup_by(|row, previous| {
        let is_equal = TimedWeight { weight: previous.weight, ..*row } == *previous;
        is_equal.then(|| add_saturating(&mut previous.weight, row.weight)).is_some()
    });
}

fn count_extra_rows<S: Ord>(rows: &[TimedWeight<S>]) -> usize {
    rows.array_windows().filter(|[a, b]| a.stack == b.stack).count()
}

/// Returns a weight such that the heavier rows, and the groups of lighter rows that reach it,
/// number at most `limit`.
fn compute_threshold<S>(rows: &[TimedWeight<S>], limit: usize) -> f64 {
    const ITERATION_COUNT: usize = 4;
    (0..ITERATION_COUNT).fold(f64::INFINITY, |threshold, _| {
        let weights = rows.iter().map(|row| row.weight as f64);
        let (light_count, light_sum) = (weights.filter(|&weight| weight < threshold))
            .fold((0, 0.0), |(count, sum), weight| (count + 1, sum + weight));
        threshold.min(light_sum / limit.saturating_sub(rows.len() - light_count) as f64)
    })
}

/// Merges consecutive rows of a stack until they reach `threshold`. The result has the thread and
/// the second of one of them, selected with a probability proportional to its weight.
fn merge_light_rows<S: Copy + Ord>(rows: &[TimedWeight<S>], threshold: f64) -> Vec<TimedWeight<S>> {
    let mut random = fastrand::Rng::with_seed(rows.len() as u64);
    let mut merged_rows = Vec::new();
    for stack_rows in rows.chunk_by(|a, b| a.stack == b.stack) {
        let mut group: Option<TimedWeight<S>> = None;
        for &row in stack_rows {
            if row.weight as f64 >= threshold {
                merged_rows.push(row);
                continue;
            }
            let weight = group.map_or(0, |group| group.weight).saturating_add(row.weight);
            let is_kept = random.f64() * weight as f64 >= row.weight as f64;
            group = Some(TimedWeight { weight, ..group.filter(|_| is_kept).unwrap_or(row) });
            merged_rows.extend(group.take_if(|_| weight as f64 >= threshold));
        }
        merged_rows.extend(group);
    }
    merged_rows.sort();
    merged_rows
}
