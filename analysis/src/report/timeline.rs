//! Activity over time, with the marks that users added during the job.

use serde::Serialize;

use crate::{
    merge::MergedProfile,
    model::{Mark, Metric, Weights},
    read::{Coverage, EventKind},
};

const MAX_BUCKET_COUNT: u64 = 300;

#[derive(Debug, Clone, Serialize)]
pub struct Timeline {
    /// Unix milliseconds. `None` if no input has wall-clock timestamps.
    pub start_ms: Option<i64>,
    pub end_ms: Option<i64>,
    pub step_seconds: u64,
    /// Contiguous buckets, from the first with any activity to the last.
    pub steps: Vec<TimelineBucket>,
    pub marks: Vec<Mark>,
}

#[derive(Debug, Clone, Serialize)]
pub struct TimelineBucket {
    pub time_ms: i64,
    pub ranked_samples: u64,
    /// `exceptions`, `allocated_bytes` and `lock_wait_ns` are `None` if no file recorded them.
    pub exceptions: Option<u64>,
    pub allocated_bytes: Option<u64>,
    pub lock_wait_ns: Option<u64>,
}

impl Timeline {
    pub(super) fn from_merged_profile(merged: &MergedProfile, coverage: &Coverage) -> Timeline {
        let first = merged.timeline.keys().next().copied().unwrap_or(0);
        let last = merged.timeline.keys().next_back().copied().unwrap_or(0);
        let step_seconds = last.abs_diff(first) / MAX_BUCKET_COUNT + 1;
        let mut sums = Vec::new();
        for (second, &weights) in &merged.timeline {
            let index = (second.abs_diff(first) / step_seconds) as usize;
            sums.resize(index + 1, Weights::default());
            sums[index] += weights;
        }
        let ranking = merged.get_ranking_metric();
        let steps = (0..).zip(sums).map(|(index, weights)| TimelineBucket {
            time_ms: (first + index * step_seconds as i64).saturating_mul(1000),
            ranked_samples: weights[ranking],
            exceptions: coverage
                .filter_recorded(EventKind::Exceptions, weights[Metric::Exceptions]),
            allocated_bytes: coverage
                .filter_recorded(EventKind::Allocations, weights[Metric::Allocations]),
            lock_wait_ns: coverage
                .filter_recorded(EventKind::Contention, weights[Metric::Contention]),
        });
        let marks = merged.marks.clone();
        let (start_ms, end_ms) = merged.get_span_ms().unzip();
        Timeline { start_ms, end_ms, step_seconds, steps: steps.collect(), marks }
    }
}
