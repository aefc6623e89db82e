//! The undo: kill remaining processes, undo steps in reverse order, restore APM, settle, finish.
//!
//! Every step has a timeout, and one that fails never blocks the next. Restoring APM is repeated
//! until a probe confirms it, and [`retry`](super::retry) repeats the undo steps.

use fleetcap_protocol::model::{ApmStatus, BootTime, DurationMs, Phase, SwitchState};

use super::{Activity, Effect, Exit, Lifecycle, StepOutcome};
use crate::capture::plan::{StepId, Switch};

/// The timeout of a stop step that starts at or after `restore_by`. A step that exceeds it
/// runs again with the full stop timeout after APM is restored.
const LATE_STOP_TIMEOUT: DurationMs = DurationMs::from_millis(500);
/// A recovery later than this after `restore_by` gains nothing by shortening the stop's timeout.
const GUARANTEED_GRACE_PERIOD: DurationMs = DurationMs::from_secs(1);
const INITIAL_PROBE_INTERVAL: DurationMs = DurationMs::from_millis(100);
const MAX_PROBE_INTERVAL: DurationMs = DurationMs::from_secs(2);
const SETTLE_PROBE_INTERVAL: DurationMs = DurationMs::from_millis(500);

/// In-memory state of the undo, which is not journaled.
#[derive(Debug, Clone, Default)]
pub(super) struct UndoProgress {
    pub skip_finish: bool,
    /// The stop step exceeded its shortened timeout, and runs again after APM is restored.
    is_stop_deferred: bool,
    /// How many times `on` has run since a probe last reported APM on.
    on_attempt_count: u32,
    next_on_at: BootTime,
    next_probe_at: BootTime,
    probe_interval: DurationMs,
    /// `on` has just run, or the last probe reported on. `on` runs again only after another probe.
    must_probe_first: bool,
    settled_at: BootTime,
    finish_step_count: usize,
    /// The switch in the host's current settings, if it differs from the plan's.
    pub corrected_switch: Option<Switch>,
}

impl Lifecycle {
    pub(super) fn begin_recovery(&mut self, rebooted: bool, now: BootTime) {
        let state = &mut self.state;
        state.reboot_by = None;
        // Only the first entry was synced, so any later step may have run without a journal entry.
        if rebooted
            && state.pending_undo.is_journal_synced
            && state.phase < Phase::Starting
            && self.plan.start.is_some()
        {
            state.pending_undo.setup_count = self.plan.setups.len();
            (state.pending_undo.stop, state.pending_undo.abort) = (true, true);
        }
        if rebooted {
            state.deadline = None;
        }
        if rebooted || state.restore_by + GUARANTEED_GRACE_PERIOD < now {
            state.restore_by = BootTime(u64::MAX);
        }
        let cause = if rebooted { "the host restarted" } else { "the runner died or froze" };
        let phase = state.phase;
        let is_recording_complete =
            phase >= Phase::Restoring && state.has_recorded && !state.pending_undo.stop;
        match state.running_step {
            Some(StepId::Finish(_)) => {
                state.record_error(&format!("{cause} while finishing the files"))
            }
            _ if is_recording_complete => {
                state.record_warning(&format!("{cause} while {phase}, and another took over"))
            }
            _ => state.record_error(&format!("{cause} while {phase}, so the capture was undone")),
        }
        self.is_data_complete = false;
        self.undo.skip_finish = phase == Phase::Finishing;
        if self.undo.skip_finish && !self.plan.finish.is_empty() {
            self.state.record_error("the recipe's finishing steps may not all have run");
        }
        let interrupted_step = self.state.running_step.take();
        self.begin_undo(now);
        if let Some(step) = interrupted_step {
            self.emit_spool_effect(step, false, step != StepId::Stop);
        }
    }

    pub(super) fn begin_undo(&mut self, now: BootTime) {
        let was_undoing = self.state.phase >= Phase::Restoring;
        self.state.phase = Phase::Restoring;
        self.state.restore_by = self.state.restore_by.min(now + self.plan.limits.stop_timeout);
        self.state.deadline = self.state.deadline.map(|deadline| deadline.min(now));
        self.undo.settled_at =
            now + self.plan.switch.as_ref().map_or(DurationMs::ZERO, |switch| switch.settle_period);
        self.is_tool_alive = false;
        self.effects.push(Effect::KillAllProcesses);
        if self.plan.foreground.is_some() {
            self.spool_files(StepId::Start, self.is_data_complete);
        }
        if !was_undoing && !self.state.pending_undo.stop && self.state.stop_attempt_count > 0 {
            self.spool_files(StepId::Stop, self.is_data_complete);
        }
    }

    pub(super) fn advance_undo(&mut self, now: BootTime) {
        let pending_undo = self.state.pending_undo;
        if pending_undo.stop && !self.undo.is_stop_deferred {
            self.retry_stop(self.state.restore_by.max(now + LATE_STOP_TIMEOUT), now);
        } else if pending_undo.abort {
            match self.plan.get_step(StepId::Abort) {
                Some(_) => self.run_undo_step(StepId::Abort, now),
                None => self.state.pending_undo.abort = false,
            }
        } else if let Some(last_index) = pending_undo.setup_count.checked_sub(1) {
            match self.plan.get_step(StepId::Undo(last_index)) {
                Some(_) => self.run_undo_step(StepId::Undo(last_index), now),
                None => self.state.pending_undo.setup_count = last_index,
            }
        } else if pending_undo.apm {
            self.advance_apm_restore(now);
        } else if pending_undo.stop {
            self.retry_stop(now + self.plan.limits.stop_timeout, now);
        } else {
            self.state.phase = Phase::Finishing;
        }
    }

    /// A trace session can outlive its tool's processes, so the stop runs after they are killed.
    fn retry_stop(&mut self, until: BootTime, now: BootTime) {
        if self.plan.get_step(StepId::Stop).is_some() {
            self.state.stop_attempt_count += 1;
            self.run_step_until(StepId::Stop, until, now);
        } else {
            self.state.pending_undo.stop = false;
            self.spool_files(StepId::Stop, false);
        }
    }

    fn advance_apm_restore(&mut self, now: BootTime) {
        let undo = &mut self.undo;
        // The plan's `on` runs first, because it matches the `off` that ran.
        let is_unconfirmed = undo.on_attempt_count > 0 && !undo.must_probe_first;
        if let Some(switch) = undo.corrected_switch.take_if(|_| is_unconfirmed) {
            self.plan.switch = Some(switch);
            (undo.on_attempt_count, undo.next_on_at, undo.next_probe_at, undo.must_probe_first) =
                (0, now, now, true);
            self.state
                .record_warning("`[apm]` in worker.toml has changed, so its new commands are used");
        }
        let next_on_at = if undo.must_probe_first { BootTime(u64::MAX) } else { undo.next_on_at };
        if next_on_at <= now {
            self.run_step(StepId::On, now);
        } else if undo.next_probe_at <= now {
            self.run_step(StepId::Probe, now);
        } else {
            self.activity = Activity::Waiting { until: next_on_at.min(undo.next_probe_at) };
        }
    }

    pub(super) fn advance_finish(&mut self, now: BootTime) {
        let index = self.undo.finish_step_count;
        if self.state.has_recorded && !self.undo.skip_finish && index < self.plan.finish.len() {
            self.run_step(StepId::Finish(index), now);
        } else {
            self.effects.push(Effect::KillAllProcesses);
            if self.state.has_recorded && self.undo.skip_finish {
                // The unprocessed inputs of the skipped steps are the only files to upload.
                (index..self.plan.finish.len())
                    .for_each(|step_index| self.spool_files(StepId::Finish(step_index), false));
            }
            self.start_retries(now);
            self.state.phase = Phase::Uploading;
        }
    }

    pub(super) fn handle_undo_step_end(
        &mut self,
        step: StepId,
        outcome: &StepOutcome,
        failure: Option<String>,
        started_at: BootTime,
        now: BootTime,
    ) {
        let succeeded = failure.is_none();
        match step {
            StepId::On => return self.handle_apm_on_result(outcome, failure, now),
            StepId::Probe => {
                return self.handle_restore_probe(outcome.to_switch_state(), started_at, now);
            }
            StepId::Stop => return self.handle_stop_retry_result(outcome, failure),
            StepId::Abort | StepId::Undo(_)
                if self.schedule_retry(step, outcome, failure.as_deref(), now) =>
            {
                return;
            }
            StepId::Abort => self.state.pending_undo.abort = false,
            StepId::Undo(index) => self.state.pending_undo.setup_count = index,
            _ => self.undo.finish_step_count += 1,
        }
        let is_finishing = self.state.phase == Phase::Finishing;
        self.spool_files(step, succeeded && (self.is_data_complete || !is_finishing));
        if let Some(failure) = failure.filter(|_| is_finishing) {
            self.state.record_error(&failure);
            // Later steps still run, and may collect partial files.
            self.is_data_complete = false;
        }
    }

    fn handle_stop_retry_result(&mut self, outcome: &StepOutcome, failure: Option<String>) {
        let must_defer =
            outcome.exit == Exit::Killed && self.state.has_recorded && !self.undo.is_stop_deferred;
        self.undo.is_stop_deferred = must_defer;
        self.state.pending_undo.stop = must_defer;
        // `KillAllProcesses` has ended a foreground tool. Any other tool still had its data.
        let is_complete =
            failure.is_none() && self.plan.foreground.is_none() && self.state.has_recorded;
        self.emit_spool_effect(StepId::Stop, is_complete, !must_defer);
        match failure {
            None => self.state.pending_undo.abort = false,
            Some(failure) => self.state.record_warning(&format!("while undoing, {failure}")),
        }
    }

    fn handle_apm_on_result(
        &mut self,
        outcome: &StepOutcome,
        failure: Option<String>,
        now: BootTime,
    ) {
        if let Exit::Held(reason) = &outcome.exit {
            let message = format!("APM was left off, because of a hold on this host: {reason}");
            match self.plan.start {
                Some(_) => self.state.record_warning(&message),
                None => self.state.record_error(&message),
            }
            (self.state.is_apm_held, self.state.apm, self.state.pending_undo.apm) =
                (true, ApmStatus::Off, false);
            return;
        }
        let Some(switch) = &self.plan.switch else { return };
        let (initial_delay, max_delay) = match failure {
            Some(_) => (DurationMs::from_millis(500), DurationMs::from_secs(5)),
            // Give a restarted app time to start, or every attempt would restart it again.
            None if switch.restarts_app => (switch.on.timeout, DurationMs::from_secs(300)),
            None => (DurationMs::from_secs(2), DurationMs::from_secs(30)),
        };
        let undo = &mut self.undo;
        undo.next_on_at =
            now + (initial_delay * (1 << undo.on_attempt_count.min(10))).min(max_delay);
        undo.on_attempt_count += 1;
        (undo.next_probe_at, undo.probe_interval, undo.must_probe_first) =
            (now, INITIAL_PROBE_INTERVAL, true);
        match failure {
            Some(_) if undo.on_attempt_count > 1 => {}
            Some(failure) => self
                .state
                .record_warning(&format!("{failure}; it is tried until a probe sees APM on")),
            None if undo.on_attempt_count == 2 => {
                self.state.record_warning(
                    "apm.on had to be repeated, because the probe did not see APM on",
                );
            }
            None => {}
        }
    }

    /// Only a probe confirms the restore, not the exit code of `on`. Its result is valid only as of
    /// `started_at`, because the runner may have been frozen since.
    fn handle_restore_probe(
        &mut self,
        switch_state: SwitchState,
        started_at: BootTime,
        now: BootTime,
    ) {
        let undo = &mut self.undo;
        undo.must_probe_first = switch_state == SwitchState::On;
        if switch_state == SwitchState::On {
            self.state.apm = ApmStatus::Restored;
            self.state.pending_undo.apm =
                self.state.pending_undo.is_off_unconfirmed && started_at < undo.settled_at;
            (undo.on_attempt_count, undo.next_on_at, undo.next_probe_at) =
                (0, now, now + SETTLE_PROBE_INTERVAL);
        } else {
            self.state.apm = ApmStatus::Off;
            self.state.pending_undo.is_off_unconfirmed &= switch_state != SwitchState::Off;
            undo.next_probe_at = now + undo.probe_interval;
            undo.probe_interval = (undo.probe_interval * 2).min(MAX_PROBE_INTERVAL);
        }
    }
}
