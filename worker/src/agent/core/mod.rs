//! The worker's decision logic: which captures to admit, what to report, and when to remove one.
//!
//! This module reads no clock and does no I/O. All effects go through [`HostIo`].
//!
//! Invariant: a capture stays on disk for as long as a duplicate of its start could be admitted.
//! Invariant: a capture is `done` only when its journal is closed and its spool is empty.

mod admission;
mod reports;
mod restore;

use std::collections::{BTreeMap, BTreeSet};

use fleetcap_protocol::{
    model::{ApmStatus, BootTime, CaptureId, DurationMs, Phase, SwitchState},
    wire::{
        ApmReport, ControlState, ControllerMessage, DesiredState, HostInfo, Incarnation,
        ObservedState, StatusReport,
    },
};

use self::admission::PendingStart;
use crate::{
    agent::{
        reconcile::{get_paired_id, is_local},
        switches::SwitchTracker,
    },
    capture::{plan::Plan, state::RunnerState, switch_store::LateOff},
    host::apm::Probe,
};

/// Non-urgent changes are coalesced for this long, so a short capture causes only one report.
const REPORT_COALESCE_DELAY: DurationMs = DurationMs::from_millis(250);

/// The agent's interface to the host. No call blocks: a slow operation ends with an [`Event`].
pub trait HostIo {
    /// Resolves a capture's plan without side effects, and then sends [`Event::Planned`].
    fn start_planning(&mut self, desired: &DesiredState);
    /// Resolves a plan that only switches APM on for `app`.
    fn plan_restore(&mut self, app: Option<&str>) -> Result<Plan, String>;
    fn remove_late_off(&mut self, capture: CaptureId);
    /// Writes the journal and starts a runner, which sends [`Event::Progress`] until it is closed.
    fn start_capture(
        &mut self,
        capture: CaptureId,
        plan: &Plan,
        control: &ControlState,
    ) -> Result<(), String>;
    /// Persists that a capture will never start, and returns whether that succeeded.
    fn persist_rejection(
        &mut self,
        capture: CaptureId,
        admit_by: BootTime,
        runner_state: &RunnerState,
    ) -> bool;
    fn send_control(&mut self, capture: CaptureId, control: &ControlState);
    /// Uploads the capture's spool, and then sends [`Event::Uploaded`].
    fn start_upload(&mut self, capture: CaptureId);
    /// Returns the capture's log if it has changed since the last call, or `include_unchanged`.
    fn read_log(&mut self, capture: CaptureId, include_unchanged: bool) -> Option<String>;
    fn remove_capture(&mut self, capture: CaptureId);
    fn get_host_info(&mut self) -> HostInfo;
    /// Returns the report with an empty `switches`, or `None` if the host has no APM switch.
    fn get_apm_report(&mut self) -> Option<ApmReport>;
    fn send_report(&mut self, report: StatusReport);
}

#[derive(Debug, Clone)]
pub enum Event {
    Message(ControllerMessage),
    /// `Err` is the reason for rejecting the capture.
    Planned(CaptureId, Result<Box<Plan>, String>),
    Progress(CaptureId, Box<RunnerState>),
    /// The spool is empty. `error` explains why some files did not reach the controller.
    Uploaded {
        capture: CaptureId,
        error: Option<String>,
    },
    /// The warning for uploads that keep failing, or `None` once they make progress again.
    UploadBlocked {
        capture: CaptureId,
        warning: Option<String>,
    },
    /// One round of probes, and the late `off` records that exist at its end.
    ProbesCompleted {
        probes: Vec<Probe>,
        late_offs: Vec<LateOff>,
    },
}

/// A capture that an earlier worker process left in the data directory.
#[derive(Debug, Clone)]
pub struct RecoveredCapture {
    pub capture: CaptureId,
    /// `limits.admit_by` must be on this boot's clock, or zero.
    pub plan: Plan,
    pub runner_state: RunnerState,
}

#[derive(Debug, Clone)]
pub struct Agent {
    incarnation: Incarnation,
    captures: BTreeMap<CaptureId, CaptureEntry>,
    /// In order of arrival.
    pending_starts: Vec<PendingStart>,
    switches: SwitchTracker,
    report_at: Option<BootTime>,
    heartbeat_at: BootTime,
}

#[derive(Debug, Clone)]
struct CaptureEntry {
    admit_by: BootTime,
    exclusive_resources: Vec<String>,
    ring_source: Option<crate::capture::ring::SegmentSource>,
    /// The app of the switch that it uses, if it uses one.
    switch_app: Option<Option<String>>,
    runner_state: RunnerState,
    revision: u64,
    uploading: Option<SpoolPosition>,
    uploaded: SpoolPosition,
    upload_error: Option<String>,
    upload_warning: Option<String>,
    /// The rejection is not on disk, so it is not reported while a restarted worker could still
    /// admit the capture.
    is_report_suppressed: bool,
    is_stopped: bool,
    is_released: bool,
    last_reported: Option<ObservedState>,
    must_report: bool,
    /// Logs are sent in order of this time, oldest first.
    log_sent_at: Option<BootTime>,
    /// The capture is done, but its log did not fit in the last report, which showed `Uploading`.
    is_log_deferred: bool,
}

/// The fields of a [`RunnerState`] whose change requires an upload pass.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct SpoolPosition {
    spool_move_count: u32,
    applied_revision: u64,
    is_closed: bool,
}

impl Agent {
    /// `host_io` must already be supervising each open capture in `recovered_captures`.
    pub fn new(
        incarnation: Incarnation,
        recovered_captures: Vec<RecoveredCapture>,
        host_io: &mut impl HostIo,
        now: BootTime,
    ) -> Self {
        let (captures, switches) = (BTreeMap::new(), SwitchTracker::default());
        let mut agent = Self {
            incarnation,
            captures,
            pending_starts: Vec::new(),
            switches,
            report_at: None,
            heartbeat_at: now,
        };
        for RecoveredCapture { capture, plan, runner_state } in recovered_captures {
            let mut entry = CaptureEntry::new(&plan, runner_state);
            entry.upload_if_due(capture, host_io);
            agent.captures.insert(capture, entry);
        }
        agent
    }

    /// Call [`Agent::tick`] afterwards, once for any number of events.
    pub fn handle_event(&mut self, event: Event, host_io: &mut impl HostIo, now: BootTime) {
        match event {
            Event::Message(ControllerMessage::Capture(desired)) => {
                self.apply_desired_state(&desired, host_io, now)
            }
            Event::Message(ControllerMessage::Release(capture)) => {
                if let Some(entry) = self.captures.get_mut(&capture) {
                    entry.is_released |= entry.uploaded.is_closed;
                }
                self.schedule_deferred_logs(now);
            }
            Event::Message(ControllerMessage::Ping) => self.heartbeat_at = now,
            // A query changes no state, so the driver handles it.
            Event::Message(ControllerMessage::Query(_)) => {}
            Event::Planned(capture, plan) => self.handle_plan(capture, plan, host_io, now),
            Event::Progress(capture, runner_state) => {
                self.handle_progress(capture, *runner_state, host_io, now)
            }
            Event::Uploaded { capture, error } => {
                let Some(entry) = self.captures.get_mut(&capture) else { return };
                let previous = entry.uploaded;
                entry.uploaded = entry.uploading.take().unwrap_or(previous);
                entry.upload_error = entry.upload_error.take().or(error);
                entry.upload_if_due(capture, host_io);
                let is_urgent = entry.uploaded.is_closed
                    || (entry.revision > 1
                        && entry.uploaded.applied_revision > previous.applied_revision);
                self.schedule_report(if is_urgent { now } else { now + REPORT_COALESCE_DELAY });
            }
            Event::UploadBlocked { capture, warning } => {
                let Some(entry) = self.captures.get_mut(&capture) else { return };
                entry.upload_warning = warning;
                self.schedule_report(now + REPORT_COALESCE_DELAY);
            }
            Event::ProbesCompleted { probes, mut late_offs } => {
                late_offs.sort_by_key(|late_off| late_off.expires_at);
                for probe in probes {
                    self.record_probe(probe.clone(), now);
                    self.reconcile_late_offs(&probe, &late_offs, host_io, now);
                }
            }
        }
    }

    /// Sends the reports and removes the captures that are due. Returns the time of the next tick.
    pub fn tick(&mut self, host_io: &mut impl HostIo, now: BootTime) -> BootTime {
        self.advance_pending_starts(host_io, now);
        if self.heartbeat_at <= now || self.report_at.is_some_and(|at| at <= now) {
            // A switch's new state then reaches the controller no later than the capture's end.
            let with_heartbeat = self.heartbeat_at <= now + REPORT_COALESCE_DELAY;
            self.send_report(with_heartbeat.then_some(false), host_io, now);
        }
        self.report_at.map_or(self.heartbeat_at, |at| at.min(self.heartbeat_at))
    }

    /// Sends the final heartbeat of a worker that is shutting down.
    pub fn send_shutdown_heartbeat(&mut self, host_io: &mut impl HostIo, now: BootTime) {
        self.send_report(Some(true), host_io, now);
    }

    pub fn build_apm_report(&self, host_io: &mut impl HostIo, now: BootTime) -> Option<ApmReport> {
        let find_holder =
            |app: &Option<String>| self.find_switch_holder(app).map(|capture| capture.job);
        host_io
            .get_apm_report()
            .map(|apm| ApmReport { switches: self.switches.list_statuses(now, find_holder), ..apm })
    }

    /// The switches of the tracked captures.
    pub fn list_used_switches(&self) -> Vec<Option<String>> {
        self.captures.values().filter_map(|entry| entry.switch_app.clone()).collect()
    }

    pub fn retain_switches(&mut self, is_watched: impl Fn(&Option<String>) -> bool) {
        self.switches.retain(is_watched);
    }

    /// The captures with an undo step that fails.
    pub fn list_failed_undos(&self) -> Vec<CaptureId> {
        let has_failed_undo =
            |runner_state: &RunnerState| runner_state.is_closed() && !runner_state.is_settled();
        let failed = self.captures.iter().filter(|(_, entry)| has_failed_undo(&entry.runner_state));
        failed.map(|(&capture, _)| capture).collect()
    }

    /// Stops `captures`, and returns every capture of a job that has not closed.
    pub fn stop_captures(
        &mut self,
        captures: &[CaptureId],
        host_io: &mut impl HostIo,
    ) -> Vec<CaptureId> {
        let open = self.captures.iter().filter(|(_, entry)| !entry.runner_state.is_closed());
        let pending = self.pending_starts.iter().map(|start| start.desired.capture);
        let open = BTreeSet::from_iter(open.map(|(&capture, _)| capture).chain(pending));
        let open: Vec<_> = open.into_iter().filter(|&capture| !is_local(capture)).collect();
        for &capture in open.iter().filter(|capture| captures.contains(capture)) {
            self.stop_capture(capture, host_io);
        }
        open
    }

    fn stop_capture(&mut self, capture: CaptureId, host_io: &mut impl HostIo) {
        if let Some(start) = self.find_pending_start(capture) {
            start.control.stop = true;
            return;
        }
        // With the maximum revision, no later control state from the controller overrides it.
        let control = ControlState { revision: u64::MAX, stop: true, ..ControlState::default() };
        self.send_control(capture, &control, host_io);
    }

    fn send_control(
        &mut self,
        capture: CaptureId,
        control: &ControlState,
        host_io: &mut impl HostIo,
    ) {
        if let Some(start) = self.find_pending_start(capture) {
            start.update_control(control);
        } else if let Some(entry) = self.captures.get_mut(&capture)
            && !entry.is_stopped
        {
            entry.is_stopped = control.stop;
            host_io.send_control(capture, control);
        }
    }

    fn find_switch_holder(&self, app: &Option<String>) -> Option<CaptureId> {
        self.iter_switch_holders(app).next()
    }

    /// After a restart, a capture that could not journal its end holds its switch again, beside the
    /// capture that has taken it since.
    fn iter_switch_holders(&self, app: &Option<String>) -> impl Iterator<Item = CaptureId> {
        let holds_switch = move |entry: &CaptureEntry| {
            entry.runner_state.holds_resources() && entry.switch_app.as_ref() == Some(app)
        };
        self.captures
            .iter()
            .filter(move |(_, entry)| holds_switch(entry))
            .map(|(&capture, _)| capture)
    }

    /// Returns the captures that have not reached `done`, with their runner states.
    pub fn list_unfinished_captures(&self) -> impl Iterator<Item = (CaptureId, &RunnerState)> {
        let unfinished = self.captures.iter().filter(|(_, entry)| !entry.uploaded.is_closed);
        unfinished.map(|(capture, entry)| (*capture, &entry.runner_state))
    }

    fn apply_desired_state(
        &mut self,
        desired: &DesiredState,
        host_io: &mut impl HostIo,
        now: BootTime,
    ) {
        let capture = desired.capture;
        if let Some(entry) = self.captures.get_mut(&capture) {
            entry.must_report = true;
            if desired.control.revision > entry.revision {
                entry.revision = desired.control.revision;
                self.send_control(capture, &desired.control, host_io);
            }
        } else if let Some(start) = self.find_pending_start(capture) {
            start.update_control(&desired.control);
        } else if desired.incarnation == self.incarnation.id {
            self.pending_starts.push(PendingStart::new(desired.clone()));
        }
        self.schedule_report(now + REPORT_COALESCE_DELAY);
    }

    fn handle_progress(
        &mut self,
        capture: CaptureId,
        runner_state: RunnerState,
        host_io: &mut impl HostIo,
        now: BootTime,
    ) {
        let Some(entry) = self.captures.get_mut(&capture) else { return };
        let previous = std::mem::replace(&mut entry.runner_state, runner_state);
        entry.upload_if_due(capture, host_io);
        let runner_state = &entry.runner_state;
        if is_local(capture) && runner_state.apm == ApmStatus::Restored {
            host_io.remove_late_off(get_paired_id(capture));
        }
        if runner_state.is_closed()
            && runner_state.failed_undos.len() + previous.failed_undos.len() > 0
        {
            self.heartbeat_at = now;
        }
        // The other hosts of a `--together` job wait for `Ready`, and users wait for a deadline.
        let is_urgent = runner_state.phase != previous.phase
            && (runner_state.phase == Phase::Ready
                || runner_state
                    .deadline
                    .is_some_and(|deadline| deadline > now + REPORT_COALESCE_DELAY));
        let switch_state = match runner_state.apm {
            ApmStatus::Off => Some(SwitchState::Off),
            ApmStatus::Restored => Some(SwitchState::On),
            _ => None,
        };
        // A probe can see APM on just before `off` takes effect, and a hold then leaves it off.
        let has_apm_changed =
            (runner_state.apm, runner_state.is_apm_held) != (previous.apm, previous.is_apm_held);
        if let Some((app, state)) =
            entry.switch_app.clone().zip(switch_state).filter(|_| has_apm_changed)
        {
            self.record_probe(Probe { app, state, started_at: now, detail: None }, now);
        }
        self.schedule_report(if is_urgent { now } else { now + REPORT_COALESCE_DELAY });
    }

    fn record_probe(&mut self, probe: Probe, now: BootTime) {
        if self.switches.record_probe(probe) {
            self.heartbeat_at = self.heartbeat_at.min(now + REPORT_COALESCE_DELAY);
        }
    }
}

impl CaptureEntry {
    fn new(plan: &Plan, runner_state: RunnerState) -> Self {
        Self {
            admit_by: plan.limits.admit_by,
            exclusive_resources: plan.exclusive_resources.clone(),
            ring_source: plan.ring.as_ref().map(|target| target.source.clone()),
            switch_app: plan.switch.as_ref().map(|switch| switch.app.clone()),
            runner_state,
            is_stopped: false,
            revision: 0,
            uploading: None,
            uploaded: SpoolPosition::default(),
            upload_error: None,
            upload_warning: None,
            is_report_suppressed: false,
            is_released: false,
            last_reported: None,
            must_report: false,
            log_sent_at: None,
            is_log_deferred: false,
        }
    }

    fn upload_if_due(&mut self, capture: CaptureId, host_io: &mut impl HostIo) {
        let position = SpoolPosition::from_runner_state(&self.runner_state);
        if self.uploading.is_none() && position != self.uploaded {
            self.uploading = Some(position);
            host_io.start_upload(capture);
        }
    }

    /// The result has the sequence number of the last report, and no log.
    fn to_observed_state(&self, capture: CaptureId) -> ObservedState {
        let mut runner_state = self.runner_state.clone();
        if let Some(error) = &self.upload_error {
            runner_state.record_error(error);
        }
        // Inserted first, because the controller stores a limited number of warnings.
        runner_state.warnings.splice(0..0, self.upload_warning.clone());
        let is_done = self.uploaded.is_closed;
        ObservedState {
            capture,
            sequence: self.last_reported.as_ref().map_or(0, |reported| reported.sequence),
            revision: self.revision,
            applied: if is_done { self.revision } else { self.uploaded.applied_revision },
            phase: if is_done { Phase::Done } else { runner_state.phase },
            state: runner_state.to_capture_state(),
            apm: runner_state.apm,
            held: runner_state.is_apm_held,
            recorded: runner_state.has_recorded,
            deadline: runner_state.deadline,
            snapshots: runner_state.snapshot_count,
            file_count: runner_state.file_count,
            error: runner_state.error,
            warnings: runner_state.warnings,
            log: None,
        }
    }
}

impl SpoolPosition {
    fn from_runner_state(runner_state: &RunnerState) -> Self {
        Self {
            spool_move_count: runner_state.spool_move_count,
            applied_revision: runner_state.applied_revision,
            is_closed: runner_state.is_closed(),
        }
    }
}
