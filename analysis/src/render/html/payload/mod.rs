//! Builds the data that `viewer/payload.js` decodes, pruned to fit a size limit.
//!
//! The payload is a zlib stream of: the JSON header's length as 4 bytes in little-endian order, the
//! header, and then columns of LEB128 integers, first the tree's and then each metric's.
//!
//! Invariant: pruning never changes a metric's total, and the header states what was pruned.

mod details;
mod frames;
mod samples;
mod tree;

use std::io::Write;

use flate2::{Compression, write::ZlibEncoder};
use serde_json::json;

use self::{
    frames::FrameTable,
    samples::{SampleTable, TimeAxis},
    tree::StackTree,
};
use crate::{format::sanitize_line, model::Metric, report::Report};

/// The viewer scans every node and row after a change of filter, which these limits keep fast.
const MAX_NODE_COUNT: usize = 750_000;
const MAX_EXTRA_ROW_COUNT: usize = 800_000;
const MAX_TABLE_ROW_COUNT: usize = 1000;
/// Each attempt halves the limits.
const MAX_ATTEMPT_COUNT: u32 = 8;

pub(super) fn build_payload(report: &Report, max_bytes: usize) -> Vec<u8> {
    let mut payload = Vec::new();
    for attempt in 0..MAX_ATTEMPT_COUNT {
        payload = encode_report(report, attempt);
        if payload.len() <= max_bytes {
            break;
        }
    }
    payload
}

/// Divides each limit by `1 << limit_shift`.
fn encode_report(report: &Report, limit_shift: u32) -> Vec<u8> {
    let metrics = list_metrics(report);
    let axis = TimeAxis::new(report);
    let mut frames = FrameTable::new(&report.profile);
    let max_node_count = MAX_NODE_COUNT.min(report.profile.stacks().len()) >> limit_shift;
    let tree = StackTree::new(report, &metrics, max_node_count);
    let samples =
        SampleTable::new(report, &metrics, &tree, &axis, MAX_EXTRA_ROW_COUNT >> limit_shift);

    let mut columns = Vec::new();
    tree.write_columns(&mut frames, &mut columns);
    let describe_metric = |&metric: &Metric| {
        let (row_count, baseline_row_count) = samples.write_columns(metric, &mut columns);
        json!({
            "id": metric,
            "name": report.get_metric_name(metric),
            "unit": report.get_unit(metric),
            "row_count": row_count,
            "baseline_row_count": baseline_row_count,
            "pruned_weight": tree.compute_pruned_weight(metric),
        })
    };
    let metrics: Vec<_> = metrics.iter().map(describe_metric).collect();
    let mut header = json!({
        "hosts": report.hosts.iter().map(|host| &host.name).collect::<Vec<_>>(),
        "processes": samples.describe_processes(),
        "threads": samples.describe_threads(),
        "time": {
            "start_ms": i64::from(axis.start_second) * 1000,
            "step_ms": u64::from(axis.step_seconds) * 1000,
            "bucket_count": axis.bucket_count,
        },
        "marks": report.timeline.marks,
        "metrics": metrics,
        "node_count": tree.count_nodes(),
        "pruned_node_count": tree.pruned_node_count,
        "merged_row_count": samples.count_merged_rows(),
    });
    header["findings"] = details::describe_findings(report);
    header["tables"] =
        details::build_tables(report, &mut frames, MAX_TABLE_ROW_COUNT >> limit_shift);
    header["frames"] = frames.into_json();

    let header = sanitize_line(&header.to_string());
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    for part in [&(header.len() as u32).to_le_bytes()[..], header.as_bytes(), &columns] {
        encoder.write_all(part).expect("writing to memory cannot fail");
    }
    encoder.finish().expect("writing to memory cannot fail")
}

/// Returns the metrics that have a weight, with the main one first.
fn list_metrics(report: &Report) -> Vec<Metric> {
    let (totals, main_metric) = (report.profile.compute_totals(), report.get_main_metric());
    let is_redundant = |metric| {
        metric == Metric::ThreadTime
            && metric != main_metric
            && totals[metric] == totals[Metric::Cpu]
    };
    let mut metrics = Vec::from(Metric::ALL);
    metrics.retain(|&metric| totals[metric] > 0 && !is_redundant(metric));
    metrics.sort_by_key(|&metric| metric != main_metric);
    metrics
}

fn write_column(values: impl IntoIterator<Item = u64>, bytes: &mut Vec<u8>) {
    for mut value in values {
        while value >= 0x80 {
            bytes.push(value as u8 | 0x80);
            value >>= 7;
        }
        bytes.push(value as u8);
    }
}
