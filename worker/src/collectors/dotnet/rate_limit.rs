//! Decides when the session of a rate-limited event group runs. It reads no clock.
//!
//! A cost is an estimate of the application's CPU time, in seconds. A session runs continuously
//! while its cost is within the budget, and otherwise in windows of a fixed length.
//!
//! Invariant: over time, the mean cost is at most the budget, at any event rate.

use std::time::Duration;

/// The time between the starts of two windows, unless the shortest window is too costly for that.
const WINDOW_PERIOD: Duration = Duration::from_secs(2);
/// The unused budget of at most this many seconds is saved for a burst.
const MAX_SAVED_SECONDS: f64 = 3.0;
/// The cost of starting and stopping a session.
const SESSION_COST: f64 = 0.0016;
/// Divides the budget if the shortest window exceeds it. Each window then has many events.
pub const MIN_BUSY_DIVISOR: f64 = 2.0;

#[derive(Clone, Copy)]
pub struct RateLimit {
    /// The allowed cost for each second.
    pub budget: f64,
    /// An operation is measured only if one window contains its start and its end.
    pub min_window: Duration,
    /// Whether the first session is a shortest window. The cost of a session is known only after
    /// 100 ms, which is too late for a provider that can double the application's CPU time.
    pub starts_with_window: bool,
    /// The divisor rises with the event rate from `MIN_BUSY_DIVISOR` to this value.
    pub max_busy_divisor: f64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SessionPlan {
    pub delay: Duration,
    /// `None` if the session runs until its budget is exhausted.
    pub window: Option<Duration>,
}

pub struct RateLimiter {
    pub limit: RateLimit,
    /// The saved budget. It is negative after an overrun.
    balance: f64,
}

impl RateLimiter {
    pub fn new(limit: RateLimit) -> Self {
        Self { limit, balance: limit.budget * MAX_SAVED_SECONDS }
    }

    pub fn plan_first_session(&self) -> SessionPlan {
        let window = self.limit.starts_with_window.then_some(self.limit.min_window);
        SessionPlan { delay: Duration::ZERO, window }
    }

    /// Records that `elapsed` has passed since the previous call, with events of the given `cost`.
    pub fn record_cost(&mut self, elapsed: Duration, cost: f64) {
        let balance = self.balance + elapsed.as_secs_f64() * self.limit.budget - cost;
        self.balance = balance.min(self.limit.budget * MAX_SAVED_SECONDS);
    }

    pub fn is_exhausted(&self) -> bool {
        self.balance < 0.0
    }

    /// Plans the session after one that ran for `duration`, at the given `cost`.
    pub fn plan_next_session(&mut self, duration: Duration, cost: f64) -> SessionPlan {
        let RateLimit { budget, min_window, max_busy_divisor, .. } = self.limit;
        self.balance -= SESSION_COST;
        let cost_rate = cost / duration.as_secs_f64().max(1e-3);
        if cost_rate <= budget && !self.is_exhausted() {
            return SessionPlan { delay: Duration::ZERO, window: None };
        }
        let affordable_cost = self.balance.max(budget * WINDOW_PERIOD.as_secs_f64()) - SESSION_COST;
        let window = (affordable_cost / cost_rate).clamp(0.0, WINDOW_PERIOD.as_secs_f64());
        let window = Duration::from_secs_f64(window);
        if window < min_window {
            let divisor =
                (MIN_BUSY_DIVISOR * min_window.div_duration_f64(window)).min(max_busy_divisor);
            self.balance -= (divisor - 1.0) * cost_rate * min_window.as_secs_f64();
        }
        let window = window.max(min_window);
        let debt_delay = Duration::from_secs_f64((-self.balance / budget).max(0.0));
        let delay = WINDOW_PERIOD.saturating_sub(window).max(debt_delay);
        SessionPlan { delay, window: Some(window) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: f64 = 0.005;
    const FLUSH_INTERVAL: Duration = Duration::from_millis(100);

    /// Returns the mean cost and the enabled share of an hour with a constant `cost_rate`.
    fn simulate_hour(
        cost_rate: f64,
        max_busy_divisor: f64,
        starts_with_window: bool,
    ) -> (f64, f64) {
        let min_window = Duration::from_millis(20);
        let mut limiter = RateLimiter::new(RateLimit {
            budget: BUDGET,
            min_window,
            starts_with_window,
            max_busy_divisor,
        });
        let mut plan = limiter.plan_first_session();
        let (mut seconds, mut enabled_seconds) = (0.0, 0.0);
        while seconds < 3600.0 {
            limiter.record_cost(plan.delay, 0.0);
            let (step, mut duration) = (plan.window.unwrap_or(FLUSH_INTERVAL), Duration::ZERO);
            loop {
                limiter.record_cost(step, cost_rate * step.as_secs_f64());
                duration += step;
                if plan.window.is_some() || limiter.is_exhausted() || duration.as_secs() >= 3600 {
                    break;
                }
            }
            seconds += (plan.delay + duration).as_secs_f64();
            enabled_seconds += duration.as_secs_f64();
            plan = limiter.plan_next_session(duration, cost_rate * duration.as_secs_f64());
        }
        (cost_rate * enabled_seconds / seconds, enabled_seconds / seconds)
    }

    #[test]
    fn session_within_budget_runs_continuously() {
        assert_eq!(simulate_hour(BUDGET * 0.9, 4.0, false).1, 1.0);
    }

    #[test]
    fn mean_cost_is_near_budget_at_a_higher_rate() {
        for cost_rate in [0.006, 0.05, 0.3] {
            let (mean_cost, _) = simulate_hour(cost_rate, 4.0, false);
            assert!((BUDGET * 0.5..BUDGET * 1.02).contains(&mean_cost), "{cost_rate}: {mean_cost}");
        }
    }

    #[test]
    fn budget_is_divided_if_shortest_window_exceeds_it() {
        for (cost_rate, max_busy_divisor, starts_with_window, expected_divisor) in [
            (1.0, 2.0, false, 2.0),
            (8.0, 2.0, false, 2.0),
            (0.63, 4.0, false, 3.0),
            (2.0, 4.0, false, 4.0),
            // At this rate, a first session without a window would cost a sixth of the hour's budget.
            (8.0, 4.0, true, 4.0),
        ] {
            let (mean_cost, _) = simulate_hour(cost_rate, max_busy_divisor, starts_with_window);
            let ratio = mean_cost * expected_divisor / BUDGET;
            assert!((0.9..1.1).contains(&ratio), "{cost_rate}: {mean_cost}");
        }
    }
}
