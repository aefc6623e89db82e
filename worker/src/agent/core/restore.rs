//! Starts the captures that only switch APM on: for a late `off`, and for `apm restore`.

use fleetcap_protocol::{
    model::{ApmStatus, BootTime, CaptureId, DurationMs},
    wire::ControlState,
};

use super::{Agent, CaptureEntry, HostIo, admission::Rejection};
use crate::{
    agent::reconcile::{Decision, SwitchObservation, get_paired_id, reconcile},
    capture::{plan::Plan, state::RunnerState, switch_store::LateOff},
    host::apm::Probe,
};

/// How long `apm restore` waits for a capture that is retrying `apm.on` itself.
const RESTORE_WAIT_TIMEOUT: DurationMs = DurationMs::from_secs(20);
/// How long the runner of a capture that has no start window of its own may take to start.
const RUNNER_START_TIMEOUT: DurationMs = DurationMs::from_secs(30);

#[derive(Debug, Clone)]
pub(super) struct WaitingRestore {
    plan: Plan,
    /// When the restore was admitted, or last saw its switch's holder not yet running `apm.on`.
    waiting_since: BootTime,
    /// A closed journal exists, which tells the next worker why the restore never started.
    has_journal: bool,
}

impl WaitingRestore {
    pub fn new(plan: Plan, now: BootTime) -> Self {
        Self { plan, waiting_since: now, has_journal: false }
    }

    fn create_journal(&mut self, capture: CaptureId, host_io: &mut impl HostIo, now: BootTime) {
        if !std::mem::replace(&mut self.has_journal, true) {
            let error = "the worker restarted while the restore was waiting; run it again";
            let runner_state = RunnerState::new_unstarted(Some(error), now);
            host_io.persist_rejection(capture, self.plan.limits.admit_by, &runner_state);
        }
    }
}

impl Agent {
    pub(super) fn reconcile_late_offs(
        &mut self,
        probe: &Probe,
        late_offs: &[LateOff],
        host_io: &mut impl HostIo,
        now: BootTime,
    ) {
        let Some(since) = self.switches.get_changed_at(probe) else { return };
        for late_off in late_offs.iter().filter(|late_off| late_off.app == probe.app) {
            let observation = SwitchObservation {
                state: probe.state,
                since,
                // If another capture holds the switch too, that one may have disabled APM.
                holder: self
                    .iter_switch_holders(&probe.app)
                    .min_by_key(|&holder| holder == late_off.capture),
                has_operator_hold: host_io.get_apm_report().is_some_and(|apm| apm.hold.is_some()),
            };
            match reconcile(late_off, &observation, now) {
                Decision::Wait => {}
                Decision::Discard => host_io.remove_late_off(late_off.capture),
                Decision::Restore => self.undo_late_off(late_off, host_io, now),
            }
        }
    }

    /// If this fails, the next probe that reports off tries again.
    fn undo_late_off(&mut self, late_off: &LateOff, host_io: &mut impl HostIo, now: BootTime) {
        let capture = get_paired_id(late_off.capture);
        if self.captures.contains_key(&capture) {
            return;
        }
        let Ok(mut plan) = host_io.plan_restore(late_off.app.as_deref()) else { return };
        plan.limits.admit_by = now + RUNNER_START_TIMEOUT;
        match host_io.start_capture(capture, &plan, &ControlState::default()) {
            Ok(()) => {
                _ = self.captures.insert(capture, CaptureEntry::new(&plan, RunnerState::new(now)))
            }
            Err(_) => host_io.remove_capture(capture),
        }
    }

    /// Stops the capture that holds the switch of `restore`, even one that the controller does not
    /// track. Returns the plan to run once that capture's undo has restored APM or ended.
    pub(super) fn acquire_switch(
        &mut self,
        capture: CaptureId,
        restore: &mut WaitingRestore,
        host_io: &mut impl HostIo,
        now: BootTime,
    ) -> Result<Option<Plan>, Rejection> {
        let holder = (restore.plan.switch.as_ref())
            .and_then(|switch| self.find_switch_holder(&switch.app))
            .map(|holder| (holder, &self.captures[&holder].runner_state))
            .filter(|(_, holder_state)| holder_state.apm != ApmStatus::Restored);
        let Some((holder, holder_state)) = holder else {
            if restore.has_journal {
                host_io.remove_capture(capture);
            }
            let mut plan = std::mem::take(&mut restore.plan);
            plan.limits.admit_by = plan.limits.admit_by.max(now + RUNNER_START_TIMEOUT);
            return Ok(Some(plan));
        };
        restore.create_journal(capture, host_io, now);
        if !(holder_state.is_restoring_apm() && holder_state.apm.may_be_off()) {
            self.stop_capture(holder, host_io);
            restore.waiting_since = now;
        } else if restore.waiting_since + RESTORE_WAIT_TIMEOUT <= now {
            return Err(Rejection::Failed(format!(
                "job {0} is already retrying `apm.on`, and no probe reports on; see `fleetcap logs \
                 {0}`. If `[apm]` in worker.toml is wrong, correct it and restart the worker",
                holder.job
            )));
        }
        Ok(None)
    }
}
