//! Measures one thread's waits, from all of its context switches and the stacks of some.
//!
//! Invariant: time in which the thread was preempted is not a wait.
//! Invariant: the weights never add up to more than the thread has waited.

use crate::frame::Frame;

#[derive(Default)]
pub struct WaitTracker {
    /// The switches since the last sampled one.
    switch_count: u64,
    /// The kernel writes a switch's sample just before its record.
    next_stack: Option<Vec<Frame>>,
    wait: Option<Wait>,
    /// The duration of the waits that no weight accounts for.
    unattributed_ns: u64,
}

struct Wait {
    start_ns: u64,
    /// The stack, and the number of switches that it represents.
    sample: Option<(Vec<Frame>, u64)>,
}

pub struct WeightedWait {
    pub frames: Vec<Frame>,
    pub weight_ns: u64,
}

impl WaitTracker {
    pub fn add_sample(&mut self, frames: Vec<Frame>) {
        self.next_stack = Some(frames);
    }

    pub fn switch_out(&mut self, time_ns: u64, is_preempted: bool) {
        self.switch_count += 1;
        let stack = self.next_stack.take();
        let sample = stack.map(|frames| (frames, std::mem::take(&mut self.switch_count)));
        self.wait = (!is_preempted).then_some(Wait { start_ns: time_ns, sample });
    }

    pub fn switch_in(&mut self, time_ns: u64) -> Option<WeightedWait> {
        let weighted_wait = self.split_wait(time_ns);
        self.wait = None;
        weighted_wait
    }

    /// Returns the part of the current wait up to `time_ns`, if it was sampled.
    pub fn split_wait(&mut self, time_ns: u64) -> Option<WeightedWait> {
        let wait = self.wait.as_mut()?;
        let duration_ns = time_ns.saturating_sub(std::mem::replace(&mut wait.start_ns, time_ns));
        self.unattributed_ns += duration_ns;
        let (frames, switch_count) = wait.sample.as_ref()?;
        let weight_ns = duration_ns.saturating_mul(*switch_count).min(self.unattributed_ns);
        self.unattributed_ns -= weight_ns;
        Some(WeightedWait { frames: frames.clone(), weight_ns })
    }
}
