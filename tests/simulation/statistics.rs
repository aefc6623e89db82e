//! Counts and maximum delays over many histories.

use std::fmt;

use fleetcap_protocol::model::DurationMs;

use crate::{checks::GRACE_PERIOD_MS, script::STOP_TIMEOUT};

#[derive(Debug, Default)]
pub struct SimulationStats {
    pub history_count: u64,
    pub fault_count: u64,
    pub capture_count: u64,
    pub success_count: u64,
    pub apm_restore_count: u64,
    /// This delay and the following two are measured from the capture's deadline.
    pub max_undo_delay_ms: u64,
    pub max_unblocked_restore_delay_ms: u64,
    pub max_restore_delay_ms: u64,
}

impl SimulationStats {
    pub fn merge(&mut self, other: &Self) {
        self.history_count += other.history_count;
        self.fault_count += other.fault_count;
        self.capture_count += other.capture_count;
        self.success_count += other.success_count;
        self.apm_restore_count += other.apm_restore_count;
        self.max_undo_delay_ms = self.max_undo_delay_ms.max(other.max_undo_delay_ms);
        self.max_unblocked_restore_delay_ms =
            self.max_unblocked_restore_delay_ms.max(other.max_unblocked_restore_delay_ms);
        self.max_restore_delay_ms = self.max_restore_delay_ms.max(other.max_restore_delay_ms);
    }

    /// Asserts that the guarantees did not hold vacuously: APM was restored in many histories, and
    /// some captures did not succeed.
    pub fn assert_coverage(&self) {
        assert!(
            self.apm_restore_count * 2 > self.history_count
                && self.success_count < self.capture_count,
            "{self}"
        );
    }

    /// Asserts that the reported maximum agrees with the bound that each history is checked against.
    pub fn assert_undo_delay_bound(&self) {
        assert!(self.max_undo_delay_ms <= STOP_TIMEOUT.as_millis() + GRACE_PERIOD_MS, "{self}");
    }
}

impl fmt::Display for SimulationStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            history_count,
            fault_count,
            capture_count,
            success_count,
            apm_restore_count,
            ..
        } = self;
        writeln!(
            f,
            "{history_count} histories satisfied every guarantee with {fault_count} faults, \
             excluding message faults."
        )?;
        writeln!(
            f,
            "{success_count} of {capture_count} captures succeeded, and APM was restored \
             {apm_restore_count} times."
        )?;
        writeln!(f, "Maximum delay after a deadline, with a stop timeout of {STOP_TIMEOUT}:")?;
        for (millis, milestone) in [
            (self.max_undo_delay_ms, "undo started, if the worker or the runner could run"),
            (self.max_unblocked_restore_delay_ms, "APM was on, if the switch also worked"),
            (self.max_restore_delay_ms, "APM was on, under any faults"),
        ] {
            writeln!(f, "  {:>12} until {milestone}", DurationMs::from_millis(millis))?;
        }
        Ok(())
    }
}
