//! Tracks which event kinds were recorded, and for how long.
//!
//! Invariant: a value is reported only for a kind that was recorded, so 0 is always a measurement.

use super::Recording;
use crate::model::Metric;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum EventKind {
    Samples,
    Exceptions,
    Allocations,
    Contention,
    Gc,
    Requests,
}

/// Recorded seconds by `EventKind`, summed over processes. Formats without timestamps have 0.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Coverage([Option<f64>; EventKind::ALL.len()]);

impl EventKind {
    pub const ALL: [Self; 6] = [
        Self::Samples,
        Self::Exceptions,
        Self::Allocations,
        Self::Contention,
        Self::Gc,
        Self::Requests,
    ];
}

impl Coverage {
    pub fn add(&mut self, kind: EventKind, seconds: f64) {
        *self.0[kind as usize].get_or_insert(0.0) += seconds;
    }

    pub fn merge(&mut self, other: &Coverage) {
        for kind in EventKind::ALL {
            if let Some(seconds) = other.get_seconds(kind) {
                self.add(kind, seconds);
            }
        }
    }

    /// Combines the coverage of two files that were recorded concurrently.
    pub fn merge_concurrent(&mut self, other: &Coverage) {
        for (seconds, other_seconds) in self.0.iter_mut().zip(other.0) {
            *seconds = seconds.iter().copied().chain(other_seconds).reduce(f64::max);
        }
    }

    pub fn get_seconds(&self, kind: EventKind) -> Option<f64> {
        self.0[kind as usize]
    }

    /// Returns `value` if `kind` was recorded.
    pub fn filter_recorded<T>(&self, kind: EventKind, value: T) -> Option<T> {
        self.get_seconds(kind).map(|_| value)
    }
}

impl Recording {
    /// Unless the reader has set its coverage, a kind is recorded if the process has such an event.
    pub(super) fn infer_coverage(&mut self) {
        let (totals, stats) = (self.profile.compute_totals(), &mut self.stats);
        for kind in EventKind::ALL {
            let has_events = match kind {
                EventKind::Samples => totals[Metric::ThreadTime] > 0 || !self.samples.is_empty(),
                EventKind::Exceptions => totals[Metric::Exceptions] > 0,
                EventKind::Allocations => totals[Metric::Allocations] > 0,
                EventKind::Contention => totals[Metric::Contention] > 0 || stats.lock_waits > 0,
                EventKind::Gc => stats.gc_pauses.count > 0,
                EventKind::Requests => !stats.requests.is_empty(),
            };
            if has_events && stats.coverage.get_seconds(kind).is_none() {
                stats.coverage.add(kind, stats.seconds);
            }
        }
    }
}
