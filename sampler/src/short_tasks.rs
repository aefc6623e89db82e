//! Shortens the sampling period for threads and processes that use little CPU time.
//!
//! The kernel starts each inherited event with a full period, so a task that uses less CPU time than
//! one period is never sampled. While a thread creates such tasks, their period is shortened to a
//! fraction of their CPU time. It also varies, so that samples cover all phases of a task's life.
//! A thread has an event for each CPU, so its period is also short until it has used enough CPU time
//! to complete a few periods on each.
//!
//! Invariant: this module reads no clock.

/// A task is short if it exits after less CPU time than this many nominal periods.
pub const MAX_SHORT_TASK_PERIODS: u64 = 10;

const MIN_EXIT_COUNT: u64 = 3;
const SAMPLES_PER_TASK: u64 = 4;
/// The period is at least the nominal period divided by this, and at least `MIN_PERIOD_NS`.
const MAX_RATE_FACTOR: u64 = 25;
const INITIAL_RATE_FACTOR: u64 = 10;
const MIN_PERIOD_NS: u64 = 300_000;
/// The creating thread is also sampled at the shorter period. That cost is accepted only if short
/// tasks have this share of the CPU time in each window. Otherwise, one window is skipped.
const MIN_SHARE_PERCENT: u64 = 2;
/// A thread has the initial period until it has used this many nominal periods for each CPU.
const INITIAL_PERIODS_PER_CPU: u64 = 3;
/// Every thread starts at this rate at once, so a higher one would overflow the ring buffers.
const NEW_THREAD_RATE_FACTOR: u64 = 4;
const WINDOW_NS: u64 = 3_000_000_000;

#[derive(Clone, Copy, Default)]
struct ExitStats {
    count: u64,
    cpu_ns: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Inactive,
    Active { mean_period_ns: u64 },
    Suspended,
}

#[derive(Clone)]
pub struct PeriodController {
    nominal_period_ns: u64,
    /// The CPU time that remains to be sampled at the initial period.
    initial_cpu_ns: u64,
    state: State,
    /// The exits since the mean period was last calculated.
    recent_exits: ExitStats,
    window_start_ns: u64,
    window_short_cpu_ns: u64,
    window_total_cpu_ns: u64,
    /// A low-discrepancy sequence in `0..1`.
    jitter: f64,
}

impl PeriodController {
    pub fn new(nominal_period_ns: u64, cpu_count: u64, time_ns: u64) -> Self {
        Self {
            nominal_period_ns,
            initial_cpu_ns: INITIAL_PERIODS_PER_CPU * cpu_count * nominal_period_ns,
            state: State::Inactive,
            recent_exits: ExitStats::default(),
            window_start_ns: time_ns,
            window_short_cpu_ns: 0,
            window_total_cpu_ns: 0,
            jitter: 0.0,
        }
    }

    pub fn add_sample(&mut self, weight_ns: u64) {
        self.window_total_cpu_ns += weight_ns;
        self.initial_cpu_ns = self.initial_cpu_ns.saturating_sub(weight_ns);
    }

    pub fn add_exit(&mut self, sampled_cpu_ns: u64) {
        if sampled_cpu_ns < MAX_SHORT_TASK_PERIODS * self.nominal_period_ns {
            self.recent_exits.count += 1;
            self.recent_exits.cpu_ns += sampled_cpu_ns;
            self.window_short_cpu_ns += sampled_cpu_ns;
        }
    }

    /// Returns the period for the tasks that are created until the next call.
    pub fn calculate_period(&mut self, time_ns: u64) -> u64 {
        use std::f64::consts::GOLDEN_RATIO;
        let nominal_ns = self.nominal_period_ns;
        if self.recent_exits.count >= MIN_EXIT_COUNT {
            let exits = std::mem::take(&mut self.recent_exits);
            let target_ns = match self.state {
                State::Inactive => {
                    self.start_window(time_ns);
                    Some(nominal_ns / INITIAL_RATE_FACTOR)
                }
                State::Active { mean_period_ns } => {
                    Some((3 * mean_period_ns + exits.cpu_ns / exits.count / SAMPLES_PER_TASK) / 4)
                }
                State::Suspended => None,
            };
            if let Some(target_ns) = target_ns {
                let min_period_ns = (nominal_ns / MAX_RATE_FACTOR).max(MIN_PERIOD_NS);
                let mean_period_ns = target_ns.max(min_period_ns).min(nominal_ns);
                self.state = State::Active { mean_period_ns };
            }
        }
        if time_ns - self.window_start_ns >= WINDOW_NS {
            let is_negligible =
                self.window_short_cpu_ns * 100 < self.window_total_cpu_ns * MIN_SHARE_PERCENT;
            self.state = match self.state {
                State::Active { .. } if is_negligible => State::Suspended,
                State::Active { .. } if self.window_short_cpu_ns > 0 => self.state,
                _ => State::Inactive,
            };
            self.recent_exits = ExitStats::default();
            self.start_window(time_ns);
        }
        let State::Active { mean_period_ns } = self.state else {
            let initial_ns =
                (nominal_ns / NEW_THREAD_RATE_FACTOR).max(MIN_PERIOD_NS).min(nominal_ns);
            return if self.initial_cpu_ns > 0 { initial_ns } else { nominal_ns };
        };
        self.jitter = (self.jitter + GOLDEN_RATIO).fract();
        (mean_period_ns as f64 * (1.0 + self.jitter) / 1.5) as u64
    }

    fn start_window(&mut self, time_ns: u64) {
        (self.window_start_ns, self.window_short_cpu_ns, self.window_total_cpu_ns) =
            (time_ns, 0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND_NS: u64 = 1_000_000;
    const NOMINAL_NS: u64 = 10 * MILLISECOND_NS;

    /// Returns the period of each 50 ms interval, in which 10 tasks of `task_cpu_ns` exit and their
    /// creator uses 25 ms.
    fn simulate_periods(task_cpu_ns: u64, interval_count: u64) -> Vec<u64> {
        let mut controller = PeriodController::new(NOMINAL_NS, 1, 0);
        let run_interval = |index| {
            controller.add_sample(25 * MILLISECOND_NS + 10 * task_cpu_ns);
            (0..10).for_each(|_| controller.add_exit(task_cpu_ns));
            controller.calculate_period(index * 50 * MILLISECOND_NS)
        };
        (1..=interval_count).map(run_interval).collect()
    }

    #[test]
    fn period_converges_to_fraction_of_task_cpu_time() {
        for period_ns in &simulate_periods(12 * MILLISECOND_NS, 200)[30..] {
            assert!((1_900_000..4_100_000).contains(period_ns), "{period_ns}");
        }
    }

    #[test]
    fn period_is_short_until_thread_has_used_each_cpu() {
        let mut controller = PeriodController::new(NOMINAL_NS, 64, 0);
        controller.add_sample(64 * NOMINAL_NS);
        assert_eq!(controller.calculate_period(1), NOMINAL_NS / 4);
        controller.add_sample(2 * 64 * NOMINAL_NS);
        assert_eq!(controller.calculate_period(2), NOMINAL_NS);
    }

    #[test]
    fn period_is_nominal_for_long_tasks() {
        assert_eq!(simulate_periods(20 * NOMINAL_NS, 100), [NOMINAL_NS; 100]);
    }

    #[test]
    fn negligible_tasks_suspend_shorter_period_for_one_window() {
        let periods = simulate_periods(1000, 130);
        assert!(periods[..60].iter().all(|&period_ns| period_ns < NOMINAL_NS / 5));
        assert_eq!(periods[60..120], [NOMINAL_NS; 60]);
        assert!(periods[125] < NOMINAL_NS / 5);
    }
}
