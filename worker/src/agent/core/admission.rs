//! The queue of starts that have arrived and have no runner yet, and their admission or rejection.
//!
//! Invariant: one plan is resolved at a time, so each sees the disk reservations of earlier ones.
//! Invariant: the start window is checked again when the plan arrives.

use fleetcap_protocol::{
    model::{BootTime, CaptureId, Phase},
    wire::{ControlState, DesiredState, START_EXPIRED_ERROR},
};

use super::{
    Agent, CaptureEntry, HostIo, REPORT_COALESCE_DELAY, SpoolPosition, restore::WaitingRestore,
};
use crate::capture::{plan::Plan, state::RunnerState};

#[derive(Debug, Clone)]
pub(super) struct PendingStart {
    /// The first message of the capture.
    pub desired: DesiredState,
    /// The latest control state.
    pub control: ControlState,
    stage: StartStage,
}

#[derive(Debug, Clone)]
enum StartStage {
    /// Waits for another start's plan, or for the previous capture of its recorder to stop.
    Queued,
    Planning,
    /// An `apm restore` that is admitted and reported, and waits for its switch.
    WaitingForSwitch(Box<WaitingRestore>),
}

/// Why a capture never starts.
pub(super) enum Rejection {
    Cancelled,
    Expired,
    Failed(String),
}

impl PendingStart {
    pub fn new(desired: DesiredState) -> Self {
        Self { control: desired.control.clone(), desired, stage: StartStage::Queued }
    }

    /// A stop is final, so no later revision replaces it.
    pub fn update_control(&mut self, control: &ControlState) {
        if control.revision > self.control.revision && !self.control.stop {
            self.control = control.clone();
        }
    }

    fn validate(&self, now: BootTime) -> Result<(), Rejection> {
        if self.desired.admission_deadline < now {
            return Err(Rejection::Expired);
        }
        if self.control.stop {
            return Err(Rejection::Cancelled);
        }
        self.desired.start.unknown_fields.keys().next().map_or(Ok(()), |field| {
            Err(Rejection::Failed(format!(
                "this worker does not support the job's field `{field}`; upgrade the worker"
            )))
        })
    }

    /// Starts the runner. It ignores snapshots and tool commands in its initial control state, so
    /// those that were requested in the meantime are sent separately.
    pub fn start_runner(&self, plan: &Plan, host_io: &mut impl HostIo) -> Result<(), Rejection> {
        let DesiredState { capture, control: initial_control, .. } = &self.desired;
        host_io.start_capture(*capture, plan, initial_control).map_err(Rejection::Failed)?;
        if self.control.revision > initial_control.revision {
            host_io.send_control(*capture, &self.control);
        }
        Ok(())
    }
}

impl Agent {
    pub(super) fn find_pending_start(&mut self, capture: CaptureId) -> Option<&mut PendingStart> {
        self.pending_starts.iter_mut().find(|start| start.desired.capture == capture)
    }

    pub(super) fn advance_pending_starts(&mut self, host_io: &mut impl HostIo, now: BootTime) {
        for mut start in std::mem::take(&mut self.pending_starts) {
            let result = match &mut start.stage {
                StartStage::Queued | StartStage::Planning => start.validate(now),
                StartStage::WaitingForSwitch(_) if start.control.stop => Err(Rejection::Cancelled),
                StartStage::WaitingForSwitch(restore) => {
                    match self.acquire_switch(start.desired.capture, restore, host_io, now) {
                        Ok(Some(plan)) => {
                            self.start_or_reject(&start, &plan, host_io, now);
                            continue;
                        }
                        result => result.map(drop),
                    }
                }
            };
            match result {
                Ok(()) => self.pending_starts.push(start),
                Err(rejection) => self.reject_start(&start, rejection, host_io, now),
            }
        }
        self.plan_next_start(host_io);
    }

    fn plan_next_start(&mut self, host_io: &mut impl HostIo) {
        let is_ready = |start: &PendingStart| {
            matches!(start.stage, StartStage::Queued) && !self.has_predecessor(&start.desired)
        };
        if !self.pending_starts.iter().any(|start| matches!(start.stage, StartStage::Planning))
            && let Some(index) = self.pending_starts.iter().position(is_ready)
        {
            self.pending_starts[index].stage = StartStage::Planning;
            host_io.start_planning(&self.pending_starts[index].desired);
        }
    }

    /// A recorder's renewal arrives at the deadline of its previous capture, which still has to stop.
    fn has_predecessor(&self, desired: &DesiredState) -> bool {
        let Some(ring) = &desired.start.ring else { return false };
        let app = desired.start.app.as_ref().map(|app| (app.name.clone(), app.process.pid));
        let is_predecessor = |entry: &CaptureEntry| {
            let is_stopping = entry.runner_state.phase >= Phase::Stopping;
            entry.ring_source.as_ref().is_some_and(|source| {
                source.recorder == ring.recorder && (source.app == app || is_stopping)
            })
        };
        let holds_tool = |entry: &&CaptureEntry| {
            entry.runner_state.holds_resources() && !entry.exclusive_resources.is_empty()
        };
        self.captures.values().filter(holds_tool).any(is_predecessor)
    }

    /// Ignores the plan of a start that expired or was stopped while it was being resolved.
    pub(super) fn handle_plan(
        &mut self,
        capture: CaptureId,
        plan: Result<Box<Plan>, String>,
        host_io: &mut impl HostIo,
        now: BootTime,
    ) {
        let is_planned = |start: &mut PendingStart| {
            start.desired.capture == capture && matches!(start.stage, StartStage::Planning)
        };
        let Some(mut start) = self.pending_starts.extract_if(.., is_planned).next() else { return };
        match start.validate(now).and(plan.map_err(Rejection::Failed)) {
            Err(rejection) => self.reject_start(&start, rejection, host_io, now),
            Ok(plan) if plan.is_restore() => {
                // The entry blocks later captures, but does not hold the switch yet.
                let entry = CaptureEntry::new(&plan, RunnerState::new(now));
                self.insert_entry(&start, CaptureEntry { switch_app: None, ..entry }, now);
                start.stage = StartStage::WaitingForSwitch(WaitingRestore::new(*plan, now).into());
                self.pending_starts.push(start);
            }
            Ok(plan) => match self.describe_conflict(capture, &plan) {
                Some(reason) => self.reject_start(&start, Rejection::Failed(reason), host_io, now),
                None => self.start_or_reject(&start, &plan, host_io, now),
            },
        }
    }

    /// Returns an error message if another capture holds one of the exclusive resources of `plan`.
    fn describe_conflict(&self, capture: CaptureId, plan: &Plan) -> Option<String> {
        let (holder, state, resource) = self.captures.iter().find_map(|(holder, entry)| {
            let state = &entry.runner_state;
            // A retry of an undo step would also undo a later capture's set-up.
            let has_locks = state.holds_resources() || !state.failed_undos.is_empty();
            let mut resources = entry.exclusive_resources.iter().filter(|_| has_locks);
            Some((holder, state, resources.find(|name| plan.exclusive_resources.contains(name))?))
        })?;
        let job = holder.job;
        Some(if state.is_closed() {
            format!(
                "busy: capture {holder} holds {resource} until its failed undo step succeeds; fix \
                 the cause, or clean up and run `fleetcap worker abandon {holder}` on the host"
            )
        } else if job == capture.job {
            format!("busy: another capture of job {job} holds {resource}; narrow --app to one app")
        } else {
            format!("busy: job {job} holds {resource}; wait for it, or run `fleetcap stop {job}`")
        })
    }

    fn start_or_reject(
        &mut self,
        start: &PendingStart,
        plan: &Plan,
        host_io: &mut impl HostIo,
        now: BootTime,
    ) {
        match start.start_runner(plan, host_io) {
            Ok(()) => self.insert_entry(start, CaptureEntry::new(plan, RunnerState::new(now)), now),
            Err(rejection) => self.reject_start(start, rejection, host_io, now),
        }
    }

    fn reject_start(
        &mut self,
        start: &PendingStart,
        rejection: Rejection,
        host_io: &mut impl HostIo,
        now: BootTime,
    ) {
        let DesiredState { capture, admission_deadline, .. } = start.desired;
        let error = match &rejection {
            Rejection::Cancelled => None,
            Rejection::Expired => Some(START_EXPIRED_ERROR),
            Rejection::Failed(reason) => Some(reason.as_str()),
        };
        let runner_state = RunnerState::new_unstarted(error, now);
        let is_report_suppressed = !matches!(rejection, Rejection::Expired)
            && !host_io.persist_rejection(capture, admission_deadline, &runner_state);
        let uploaded = SpoolPosition::from_runner_state(&runner_state);
        let entry = CaptureEntry::new(&Plan::default(), runner_state);
        self.insert_entry(start, CaptureEntry { is_report_suppressed, uploaded, ..entry }, now);
    }

    /// Replaces the entry of a waiting restore, and continues its report sequence.
    fn insert_entry(&mut self, start: &PendingStart, mut entry: CaptureEntry, now: BootTime) {
        let DesiredState { capture, admission_deadline, .. } = start.desired;
        (entry.revision, entry.admit_by) = (start.control.revision, admission_deadline);
        entry.last_reported = self.captures.remove(&capture).and_then(|entry| entry.last_reported);
        self.captures.insert(capture, entry);
        self.schedule_report(now + REPORT_COALESCE_DELAY);
    }
}
