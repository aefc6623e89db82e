//! A per-caller rate limiter (generic cell rate algorithm).

use parking_lot::Mutex;
use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

/// Callers are tokens and hosts that exist in the database, so the size of `callers` is bounded.
pub struct RateLimit {
    interval: Duration,
    burst_duration: Duration,
    callers: Mutex<HashMap<String, CallerState>>,
}

struct CallerState {
    /// The time at which the full burst is available again.
    refilled_at: Instant,
    rejected_count: u64,
}

impl RateLimit {
    /// Allows an initial burst of `burst_size` calls, and then one call per `interval`.
    pub fn new(interval: Duration, burst_size: u32) -> Self {
        Self { interval, burst_duration: interval * burst_size, callers: Mutex::default() }
    }

    /// Returns `None` if `caller` is over the limit, or else its rejections since its last success.
    pub fn try_acquire(&self, caller: &str, now: Instant) -> Option<u64> {
        let mut callers = self.callers.lock();
        let initial_state = CallerState { refilled_at: now, rejected_count: 0 };
        let state = callers.entry(caller.to_owned()).or_insert(initial_state);
        let refilled_at = state.refilled_at.max(now) + self.interval;
        if refilled_at > now + self.burst_duration {
            state.rejected_count += 1;
            return None;
        }
        state.refilled_at = refilled_at;
        Some(std::mem::take(&mut state.rejected_count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn burst_and_steady_rate_are_tracked_per_caller() {
        let (second, start) = (Duration::from_secs(1), Instant::now());
        let limit = RateLimit::new(second, 2);
        let burst = [(); 4].map(|()| limit.try_acquire("a", start));
        assert_eq!(burst, [Some(0), Some(0), None, None]);
        assert_eq!(limit.try_acquire("b", start), Some(0));
        assert_eq!(limit.try_acquire("a", start + second), Some(2));
        assert_eq!(limit.try_acquire("a", start + second), None);
    }
}
