//! The CPU time that the operating system reported for each thread, over time.

use fleetcap_protocol::observations::ThreadCpu;
use rustc_hash::FxHashMap;

/// A thread's latest rate is its mean over this time.
const RATE_WINDOW_MS: i64 = 1000;

#[derive(Debug, Default)]
pub(super) struct ThreadCpuSeries {
    threads: FxHashMap<u64, Vec<(i64, SchedulerTime)>>,
    previous_record_ms: Option<i64>,
}

/// Nanoseconds that a thread ran, and that it waited for a core.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct SchedulerTime {
    pub cpu_ns: f64,
    pub run_queue_ns: f64,
}

impl ThreadCpuSeries {
    /// Ignores a record that is not newer than the previous one, such as a duplicate.
    pub fn add(&mut self, record: &ThreadCpu) {
        if self.previous_record_ms >= Some(record.time_ms) {
            return;
        }
        for thread in &record.threads {
            let points = self.threads.entry(thread.id).or_default();
            // A record omits unchanged threads, so the last value held until the previous record.
            let last_point = points.last().copied();
            if let Some(previous_ms) = self.previous_record_ms
                && last_point.is_none_or(|(time_ms, _)| time_ms < previous_ms)
            {
                points.push((previous_ms, last_point.unwrap_or_default().1));
            }
            let (cpu_ns, run_queue_ns) = (thread.cpu_ns as f64, thread.run_queue_ns as f64);
            points.push((record.time_ms, SchedulerTime { cpu_ns, run_queue_ns }));
        }
        self.previous_record_ms = Some(record.time_ms);
    }

    pub fn is_empty(&self) -> bool {
        self.threads.is_empty()
    }

    /// Returns the time that `thread` used within `intervals`, or `None` if that is unknown. After
    /// the last record, as before a crash, the thread is assumed to continue at its latest rate.
    pub fn compute_time(
        &self,
        thread: u64,
        intervals: impl Iterator<Item = (i64, i64)> + Clone,
    ) -> Option<SchedulerTime> {
        let (points, last_ms) = (self.threads.get(&thread)?, self.previous_record_ms?);
        let rate_from_ms = last_ms.saturating_sub(RATE_WINDOW_MS).max(points.first()?.0);
        let rate_window_ms = Some(last_ms.abs_diff(rate_from_ms) as f64).filter(|&ms| ms > 0.0)?;
        let unrecorded_ms: f64 = (intervals.clone())
            .map(|(from_ms, to_ms)| (to_ms as f64 - from_ms.max(last_ms) as f64).max(0.0))
            .sum();
        let compute_total = |get_value: fn(&SchedulerTime) -> f64| {
            let latest_ns =
                compute_increase(points, get_value, [(rate_from_ms, last_ms)].into_iter());
            compute_increase(points, get_value, intervals.clone())
                + latest_ns * unrecorded_ms / rate_window_ms
        };
        Some(SchedulerTime {
            cpu_ns: compute_total(|time| time.cpu_ns),
            run_queue_ns: compute_total(|time| time.run_queue_ns),
        })
    }
}

/// Sums the increase of a cumulative value over `intervals`, interpolating between sorted `points`.
pub(super) fn compute_increase<T>(
    points: &[(i64, T)],
    get_value: impl Fn(&T) -> f64,
    intervals: impl Iterator<Item = (i64, i64)>,
) -> f64 {
    let interpolate = |time_ms: i64| {
        let index = points.partition_point(|point| point.0 <= time_ms);
        match (points[..index].last(), points.get(index)) {
            (Some((from_ms, from)), Some((to_ms, to))) => {
                let fraction = time_ms.abs_diff(*from_ms) as f64 / to_ms.abs_diff(*from_ms) as f64;
                get_value(from) + (get_value(to) - get_value(from)) * fraction
            }
            (before, after) => before.or(after).map_or(0.0, |(_, point)| get_value(point)),
        }
    };
    intervals.map(|(from_ms, to_ms)| (interpolate(to_ms) - interpolate(from_ms)).max(0.0)).sum()
}
