//! The engine's clocks and timers, and its estimate of a host's clock.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Add, Sub},
};

use fleetcap_protocol::{
    model::{BootTime, CaptureId, DurationMs, HostName, JobId, Timestamp},
    wire::HEARTBEAT_TIMEOUT,
};

/// Milliseconds on the controller's monotonic clock, from any origin.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tick(pub i64);

impl Tick {
    pub const NEVER: Self = Self(i64::MAX);

    /// Returns the time elapsed since `earlier`, saturating at zero.
    pub fn since(self, earlier: Self) -> DurationMs {
        DurationMs::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

impl Add<DurationMs> for Tick {
    type Output = Self;

    fn add(self, duration: DurationMs) -> Self {
        Self(self.0.saturating_add_unsigned(duration.as_millis()))
    }
}

impl Sub<DurationMs> for Tick {
    type Output = Self;

    fn sub(self, duration: DurationMs) -> Self {
        Self(self.0.saturating_sub_unsigned(duration.as_millis()))
    }
}

/// One instant on both of the controller's clocks.
#[derive(Debug, Clone, Copy)]
pub struct Now {
    pub wall_time: Timestamp,
    pub tick: Tick,
}

impl Now {
    pub(super) fn to_wall_time(self, tick: Tick) -> Timestamp {
        self.wall_time + tick.since(self.tick) - self.tick.since(tick)
    }

    /// Converts a stored time to a tick that is never in the future, even after a wall-clock step.
    pub(super) fn to_past_tick(self, stored_time: Timestamp) -> Tick {
        self.tick - self.wall_time.since(stored_time)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Host(HostName),
    Job(JobId),
    Capture(CaptureId),
}

/// At most one deadline per owner. A timer only makes its owner re-check the time, so an early one
/// is harmless. A deadline is therefore never postponed, which saves work on each heartbeat.
#[derive(Default)]
pub(super) struct Timers {
    by_time: BTreeSet<(Tick, Timer)>,
    by_owner: BTreeMap<Timer, Tick>,
}

impl Timers {
    pub fn schedule_no_later_than(&mut self, timer: Timer, deadline: Tick) {
        if deadline < self.by_owner.get(&timer).copied().unwrap_or(Tick::NEVER) {
            self.cancel(timer.clone());
            self.by_owner.insert(timer.clone(), deadline);
            self.by_time.insert((deadline, timer));
        }
    }

    pub fn cancel(&mut self, timer: Timer) {
        if let Some(deadline) = self.by_owner.remove(&timer) {
            self.by_time.remove(&(deadline, timer));
        }
    }

    pub fn get_next_deadline(&self) -> Tick {
        self.by_time.first().map_or(Tick::NEVER, |(deadline, _)| *deadline)
    }

    pub fn pop_due(&mut self, now: Tick) -> Option<Timer> {
        let (_, timer) = (self.get_next_deadline() <= now).then(|| self.by_time.pop_first())??;
        self.by_owner.remove(&timer);
        Some(timer)
    }
}

/// A lower bound on a host's clock, based on the fact that a report is created before it arrives.
///
/// The host's clock may also fall behind, by drift or while a virtual machine is paused. The bound
/// is therefore lowered if all readings of a continuous `HEARTBEAT_TIMEOUT` window are below it.
#[derive(Debug, Clone, Copy)]
pub(super) struct ClockBound {
    /// The host's clock is at least this far ahead of the engine's.
    offset: i64,
    /// The highest offset in the current window of uninterrupted readings.
    window_offset: i64,
    window_started_at: Tick,
    last_arrival: Tick,
}

impl ClockBound {
    pub fn new(reading: BootTime, now: Tick) -> Self {
        let offset = compute_offset(reading, now);
        Self { offset, window_offset: offset, window_started_at: now, last_arrival: now }
    }

    /// Updates the bound with a reading that is higher than all previous ones.
    pub fn advance(&mut self, reading: BootTime, now: Tick) {
        let sample = Self::new(reading, now);
        let max_offset = self.window_offset.max(sample.offset);
        *self = if now.since(self.last_arrival) * 2 > HEARTBEAT_TIMEOUT {
            Self { offset: self.offset.max(sample.offset), ..sample }
        } else if now.since(self.window_started_at) >= HEARTBEAT_TIMEOUT {
            Self { offset: max_offset, ..sample }
        } else {
            Self {
                offset: self.offset.max(max_offset),
                window_offset: max_offset,
                last_arrival: now,
                ..*self
            }
        };
    }

    /// Returns a lower bound on the host's clock at `tick`.
    pub fn to_host_time(self, tick: Tick) -> BootTime {
        BootTime(tick.0.saturating_add(self.offset).try_into().unwrap_or(0))
    }

    /// Returns an upper bound on the tick at which the host's clock showed `reading`.
    pub fn to_tick(self, reading: BootTime) -> Tick {
        Tick(to_signed(reading).saturating_sub(self.offset))
    }
}

fn compute_offset(reading: BootTime, now: Tick) -> i64 {
    to_signed(reading).saturating_sub(now.0)
}

fn to_signed(reading: BootTime) -> i64 {
    reading.0.try_into().unwrap_or(i64::MAX)
}
