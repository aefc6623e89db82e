//! Holds the samples of one event until the reader knows which event is ranked.
//!
//! Invariant: the running samples' weights add up to their count.

use std::collections::BTreeMap;

use crate::{
    model::{Rounding, StackId},
    read::{
        Caveat, ReadError, Recording,
        samples::{PERIOD_TOLERANCE, Sample, SampleState},
    },
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ThreadKey {
    /// `None` if the file has no `pid` field.
    pub pid: Option<u32>,
    pub tid: u64,
}

/// The number of samples, and the sum of their periods.
#[derive(Default)]
pub(super) struct EventSamples(BTreeMap<(SampleState, StackId, ThreadKey), (u64, f64)>);

impl ThreadKey {
    pub fn get_recording(self, file_recording: &mut Recording) -> &mut Recording {
        match self.pid {
            Some(pid) => file_recording.get_process_mut(pid),
            None => file_recording,
        }
    }
}

impl EventSamples {
    /// `stack` is in the profile of the process of `thread`.
    pub fn add(&mut self, thread: ThreadKey, state: SampleState, stack: StackId, period: u64) {
        let sums = self.0.entry((state, stack, thread)).or_default();
        *sums = (sums.0 + 1, sums.1 + period as f64);
    }

    pub fn merge(&mut self, other: EventSamples) {
        for (key, (count, period_sum)) in other.0 {
            let sums = self.0.entry(key).or_default();
            *sums = (sums.0 + count, sums.1 + period_sum);
        }
    }

    pub fn get_memory_size(&self) -> usize {
        self.0.len() * 128
    }

    pub fn get_sample_count(&self) -> u64 {
        self.0.values().map(|sums| sums.0).sum()
    }

    /// Periods in another unit than nanoseconds, such as cycles, become counts of the mean period.
    pub fn finish(self, is_nanoseconds: bool, recording: &mut Recording) -> Result<(), ReadError> {
        let running = self.0.iter().filter(|((state, ..), _)| *state == SampleState::Running);
        let running = running.map(|(_, &(count, period_sum))| (count as f64, period_sum));
        let (count, period_sum) = running.clone().fold((0.0, 0.0), |a, b| (a.0 + b.0, a.1 + b.1));
        let periods = running.map(|(count, period_sum)| period_sum / count);
        let is_variable = periods.clone().fold(0.0, f64::max)
            > periods.fold(f64::MAX, f64::min) * PERIOD_TOLERANCE;
        if is_variable && !is_nanoseconds {
            recording.stats.caveats.add(Caveat::VariablePeriod, count as u64);
        }
        let (mean_period, mut rounding) = (period_sum / count, Rounding::default());
        for ((state, stack, thread), (count, period_sum)) in self.0 {
            let (count, nanoseconds) = match state {
                _ if is_nanoseconds => (count, period_sum as u64),
                SampleState::Running => (rounding.round(period_sum / mean_period), 0),
                _ => (count, 0),
            };
            let sample =
                Sample { thread: thread.tid, time_ms: None, stack, state, count, nanoseconds };
            thread.get_recording(recording).add_sample(sample)?;
        }
        Ok(())
    }
}
