//! Builds each metric's rows: a weight for each node of the tree, thread and time bucket.

use std::{collections::BTreeMap, mem::take};

use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::{tree::StackTree, write_column};
use crate::{
    merge::ProcessProfile,
    model::{Metric, TimedWeight, TimedWeights, add_saturating},
    report::Report,
};

const MAX_BUCKET_COUNT: u32 = 320;

/// The time buckets, numbered from 1. Bucket 0 has the weights without a time.
pub(super) struct TimeAxis {
    pub start_second: u32,
    pub step_seconds: u32,
    pub bucket_count: u32,
}

pub(super) struct SampleTable<'a> {
    report: &'a Report,
    tree: &'a StackTree<'a>,
    /// In each row, `stack` is a node, `thread` is an index in `threads`, and `second` is a bucket.
    weights: TimedWeights,
    /// The index of each thread's process, and the thread's id.
    threads: Vec<(usize, u64)>,
}

impl TimeAxis {
    pub fn new(report: &Report) -> Self {
        let tables = || report.process_profiles.iter().map(|process| &process.timed_weights);
        let rows = tables().flat_map(|table| Metric::ALL.map(|metric| table.get_rows(metric)));
        let span =
            [report.timeline.start_ms, report.timeline.end_ms.map(|ms| ms.saturating_sub(1))];
        let span = span.into_iter().flatten().filter_map(|ms| u32::try_from(ms / 1000).ok());
        let seconds = rows.flatten().map(|row| row.second).chain(span).filter(|&second| second > 0);
        let bounds = seconds.map(|second| (second, second));
        let Some((first, last)) = bounds.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))) else {
            return Self { start_second: 0, step_seconds: 1, bucket_count: 0 };
        };
        let bucket_shift = tables().map(|table| table.bucket_shift).max().unwrap_or(0);
        let step_seconds = ((last - first) / MAX_BUCKET_COUNT + 1).next_power_of_two();
        let step_seconds = step_seconds.max(1 << bucket_shift.min(31));
        let start_second = first - first % step_seconds;
        Self { start_second, step_seconds, bucket_count: (last - start_second) / step_seconds + 1 }
    }

    fn get_bucket(&self, second: u32) -> u32 {
        if second == 0 { 0 } else { (second - self.start_second) / self.step_seconds + 1 }
    }
}

impl<'a> SampleTable<'a> {
    pub fn new(
        report: &'a Report,
        metrics: &[Metric],
        tree: &'a StackTree<'a>,
        axis: &TimeAxis,
        extra_row_limit: usize,
    ) -> Self {
        let (mut weights, mut threads) = (TimedWeights::default(), Vec::new());
        let mut remaining_weights = vec![0; report.profile.stacks().len()];
        for (process_index, process) in report.process_profiles.iter().enumerate() {
            weights.merged_row_count += process.timed_weights.merged_row_count;
            let mut thread_indexes = FxHashMap::default();
            for &metric in metrics {
                let mut rows = list_rows(process, metric, &mut remaining_weights);
                // Threads are numbered in the order of their ids, whatever the order of stacks.
                rows.sort_unstable_by_key(|row| row.thread);
                for row in &mut rows {
                    row.stack = tree.get_node_index(row.stack as usize);
                    row.second = axis.get_bucket(row.second);
                    row.thread = *thread_indexes.entry(row.thread).or_insert_with_key(|&id| {
                        threads.push((process_index, id));
                        threads.len() as u64 - 1
                    });
                }
                weights.get_rows_mut(metric).append(&mut rows);
            }
        }
        weights.compact(extra_row_limit);
        let mut table = Self { report, tree, weights, threads };
        table.remove_unused_threads();
        table
    }

    fn remove_unused_threads(&mut self) {
        let mut is_used = vec![false; self.threads.len()];
        let rows = Metric::ALL.into_iter().flat_map(|metric| self.weights.get_rows(metric));
        rows.for_each(|row| is_used[row.thread as usize] = true);
        let mut new_indexes = Vec::new();
        for (thread, is_used) in take(&mut self.threads).into_iter().zip(is_used) {
            new_indexes.push(self.threads.len() as u64);
            self.threads.extend(is_used.then_some(thread));
        }
        for metric in Metric::ALL {
            for row in self.weights.get_rows_mut(metric) {
                row.thread = new_indexes[row.thread as usize];
            }
        }
    }

    pub fn count_merged_rows(&self) -> usize {
        self.weights.merged_row_count
    }

    /// Returns each process's host index, name and pid.
    pub fn describe_processes(&self) -> Value {
        let describe_process = |process: &ProcessProfile| {
            let host = self.report.hosts.partition_point(|host| host.name < process.host);
            json!([host, process.info.name, process.info.pid.or(process.info.namespace_pid)])
        };
        self.report.process_profiles.iter().map(describe_process).collect()
    }

    /// Returns each thread's process index, id and name. An id is text, since it can exceed 2^53.
    pub fn describe_threads(&self) -> Value {
        let describe_thread = |&(process, id): &(usize, u64)| {
            let name = self.report.process_profiles[process].thread_names.get(&id);
            json!([process, (id != 0).then(|| id.to_string()), name])
        };
        self.threads.iter().map(describe_thread).collect()
    }

    /// Writes the nodes, threads, buckets and weights of `metric`, then the baseline's nodes and
    /// weights, and returns both row counts. A node is the difference from the previous row's, and
    /// so is a thread if that row has the same node.
    pub fn write_columns(&self, metric: Metric, bytes: &mut Vec<u8>) -> (usize, usize) {
        let rows = self.weights.get_rows(metric);
        write_column(compute_differences(rows.iter().map(|row| row.stack.into())), bytes);
        for node_rows in rows.chunk_by(|a, b| a.stack == b.stack) {
            write_column(compute_differences(node_rows.iter().map(|row| row.thread)), bytes);
        }
        write_column(rows.iter().map(|row| row.second.into()), bytes);
        write_column(rows.iter().map(|row| row.weight), bytes);

        let mut baseline_weights = BTreeMap::new();
        let comparison = self.report.baseline.iter();
        for &(stack, weight) in comparison.flat_map(|baseline| &baseline.weights[metric as usize]) {
            let node = u64::from(self.tree.get_node_index(stack));
            add_saturating(baseline_weights.entry(node).or_default(), weight);
        }
        write_column(compute_differences(baseline_weights.keys().copied()), bytes);
        write_column(baseline_weights.values().copied(), bytes);
        (rows.len(), baseline_weights.len())
    }
}

/// Returns rows whose sum for each stack is the process's weight: the timed rows, then the rest.
/// `remaining_weights` is indexed by `StackId`, and contains only zeros before and after the call.
fn list_rows(
    process: &ProcessProfile,
    metric: Metric,
    remaining_weights: &mut [u64],
) -> Vec<TimedWeight> {
    for (stack, weight) in process.iter_weighted_stacks(metric) {
        add_saturating(&mut remaining_weights[stack], weight);
    }
    let mut rows = process.timed_weights.get_rows(metric).to_vec();
    for row in &mut rows {
        let remaining_weight = &mut remaining_weights[row.stack as usize];
        row.weight = row.weight.min(*remaining_weight);
        *remaining_weight -= row.weight;
    }
    rows.extend(process.iter_weighted_stacks(metric).map(|(stack, _)| {
        TimedWeight::new(stack as u32, 0, None, take(&mut remaining_weights[stack]))
    }));
    rows.retain(|row| row.weight > 0);
    rows
}

/// `values` must be sorted.
fn compute_differences(values: impl Iterator<Item = u64>) -> impl Iterator<Item = u64> {
    values.scan(0, |previous, value| Some(value - std::mem::replace(previous, value)))
}
