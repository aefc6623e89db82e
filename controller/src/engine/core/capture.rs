//! The state of one capture: its desired state, its host's reports, and its timeouts.
//!
//! Invariant: an ended capture never runs again. A report with `Phase::Done` overwrites a result
//! that the engine set on timeout. Later reports are ignored.

use fleetcap_protocol::{
    api::UPLOAD_BLOCKED,
    model::{
        ALLOW_REBOOT, ApmStatus, App, BootTime, CaptureId, CaptureState, DurationMs, HostName,
        Phase,
    },
    text::{sanitize_text, truncate_text},
    wire::{
        CaptureSpec, ControlState, DesiredState, HEARTBEAT_TIMEOUT, Incarnation, MAX_ERROR_BYTES,
        MAX_LOG_BYTES, ObservedState, START_BARRIER_TIMEOUT, START_EXPIRED_ERROR, StartCondition,
        UNDO_ALLOWANCE,
    },
};

use super::{
    host::Liveness,
    job::Job,
    time::{Now, Tick},
};
use crate::model::{
    CaptureStatus,
    engine::{CaptureChange, CaptureRow, DispatchState, LastReport},
};

/// The allowance for the delivery of a report to the engine.
const REPORT_LATENCY_ALLOWANCE: DurationMs = DurationMs::from_secs(5);
/// The minimum wait for an unresponsive host, which may only be restarting.
const LOST_HOST_TIMEOUT: DurationMs = DurationMs::from_secs(40);
/// The maximum time that a job waits for files from a live host. Later uploads are still accepted.
const UPLOAD_TIMEOUT: DurationMs = DurationMs::from_secs(3600);
/// A new engine waits this much longer for a host to retry an upload that failed during the outage.
const UPLOAD_RETRY_ALLOWANCE: DurationMs = DurationMs::from_secs(10);
const MAX_WARNINGS: usize = 16;
/// Each job revision advances a capture's revision by this much, which leaves values for the
/// engine's own two changes: releasing the start barrier, and stopping.
const REVISION_STEP: u64 = 3;

pub(super) struct Capture {
    pub id: CaptureId,
    pub host: HostName,
    pub app: Option<App>,
    pub progress: CaptureProgress,
    /// A log that is not committed yet.
    pub log: Option<String>,
    pub is_end_committed: bool,
    /// It was already sent when the engine loaded it, so the database may be older than the host.
    was_loaded_after_send: bool,
    pub resend_at: Tick,
}

#[derive(Clone)]
pub(super) struct CaptureProgress {
    pub status: CaptureStatus,
    pub dispatch_state: Option<DispatchState<Tick>>,
    pub has_obligation: bool,
    pub is_waived: bool,
}

/// The origin of an [`ObservedState`].
#[derive(Clone, Copy)]
pub(super) struct ReportSource {
    pub incarnation: Incarnation,
    pub clock: BootTime,
    /// An upper bound on the report's creation time.
    pub created_at: Tick,
}

impl Capture {
    pub fn new(row: CaptureRow, now: Now) -> Self {
        let CaptureRow {
            id,
            host,
            app,
            status,
            dispatch_state,
            obligation: has_obligation,
            is_waived,
        } = row;
        let dispatch_state = dispatch_state
            .map(|dispatch_state| dispatch_state.map_timestamps(|time| now.to_past_tick(time)));
        let is_end_committed = status.state.has_ended();
        let progress = CaptureProgress { status, dispatch_state, has_obligation, is_waived };
        Self {
            id,
            host,
            app,
            progress,
            log: None,
            is_end_committed,
            was_loaded_after_send: dispatch_state.is_some(),
            resend_at: now.tick,
        }
    }

    pub fn build_desired_state(&self, job: &Job) -> Option<DesiredState> {
        let (dispatch_state, spec) = (self.progress.dispatch_state?, &job.spec);
        let capture_spec = CaptureSpec {
            recipe: spec.recipe.clone(),
            params: spec.params.clone(),
            app: self.app.clone(),
            app_filter: spec.app_filter.clone().filter(|_| self.app.is_none()),
            stop_timeout: spec.stop_timeout,
            snapshot_every: spec.snapshot_interval.filter(|_| spec.max_concurrent_pauses.is_none()),
            may_suspend_apm: spec.suspends_apm,
            may_restart_app: spec.max_concurrent_restarts.is_some(),
            run_as: spec.run_as.clone(),
            ring: spec.ring.clone(),
            unknown_fields: Default::default(),
        };
        let (incarnation, admission_deadline) =
            (dispatch_state.incarnation.id, dispatch_state.admission_deadline);
        let (control, may_pause_app) = (dispatch_state.build_control_state(job), spec.pauses_app);
        Some(DesiredState {
            capture: self.id,
            incarnation,
            admission_deadline,
            start: capture_spec,
            may_pause_app,
            control,
        })
    }

    pub fn apply_observed_state(
        &mut self,
        mut observed: ObservedState,
        source: ReportSource,
        job: &Job,
        now: Now,
    ) {
        let is_ended_by_host = self.progress.is_ended_by_host();
        let CaptureProgress {
            status,
            dispatch_state: Some(dispatch_state),
            has_obligation,
            is_waived,
        } = &mut self.progress
        else {
            return;
        };
        let is_stale = |last_report: LastReport| {
            last_report.incarnation == source.incarnation
                && observed.sequence < last_report.sequence
        };
        if is_ended_by_host || dispatch_state.last_report.is_some_and(is_stale) {
            return;
        }
        if let Some(log) = observed.log.take() {
            self.log = Some(truncate_text(&sanitize_text(&log), MAX_LOG_BYTES));
        }
        // A host that has already reported this capture must have received its start before.
        if observed.error.as_deref() == Some(START_EXPIRED_ERROR)
            && dispatch_state.last_report.is_some()
        {
            observed.error = Some(describe_missing_journal(&self.host));
            observed.snapshots = status.snapshot_count;
        }
        let control = dispatch_state.build_control_state(job);
        dispatch_state.update_timestamps(&observed, source, &control);

        let ObservedState { sequence, revision, phase, apm, file_count, deadline, .. } = observed;
        let phase = phase.max(Phase::Preparing);
        if dispatch_state.last_report.and_then(|last_report| last_report.deadline) != deadline {
            let to_tick = |deadline: BootTime| {
                let remaining = deadline.since(source.clock).min(control.duration);
                (source.created_at + remaining - source.clock.since(deadline))
                    .max(dispatch_state.timestamps.sent_at)
            };
            status.deadline = deadline.map(|deadline| now.to_wall_time(to_tick(deadline)));
        }
        let ReportSource { incarnation, clock, .. } = source;
        let was_off = dispatch_state.last_report.is_some_and(LastReport::has_changed_apm);
        dispatch_state.last_report = Some(LastReport {
            incarnation,
            clock,
            sequence,
            revision,
            phase,
            apm,
            was_off,
            file_count,
            deadline,
        });

        // A host that has lost its journal also reports `Untouched`, so a probe must confirm that.
        let needs_probe = apm == ApmStatus::Untouched && status.apm != ApmStatus::Untouched;
        let apm = if needs_probe { status.apm } else { apm };
        let is_settled = phase >= Phase::Finishing && (!apm.may_be_off() || observed.held);
        *has_obligation = job.spec.suspends_apm && !is_settled && !*is_waived;
        let sanitize_message = |text: &String| truncate_text(&sanitize_text(text), MAX_ERROR_BYTES);
        status.apm = apm;
        status.warnings =
            observed.warnings.iter().take(MAX_WARNINGS).map(sanitize_message).collect();
        status.has_recorded |= observed.recorded;
        status.snapshot_count = observed.snapshots;
        status.applied_revision = status.applied_revision.max(dispatch_state.get_job_revision(
            observed.applied,
            phase,
            job,
        ));
        dispatch_state.snapshots.active_revision.take_if(|revision| *revision <= observed.applied);
        if dispatch_state.is_ended_by_engine && phase != Phase::Done {
            return;
        }
        dispatch_state.is_ended_by_engine = false;
        status.phase = phase;
        status.error = observed.error.as_ref().map(sanitize_message);
        status.state = match phase {
            Phase::Done if observed.state.has_ended() => observed.state,
            Phase::Done => CaptureState::Failed,
            _ => CaptureState::Running,
        };
    }

    /// Applies the capture's timeout and its host's liveness. Returns the time of the next check.
    pub fn check_timeouts(
        &mut self,
        job: &Job,
        liveness: (Liveness, Tick),
        grace_period_end: Tick,
        now: Tick,
    ) -> Tick {
        let ((liveness, last_report_at), progress) = (liveness, &mut self.progress);
        let Some(dispatch_state) = progress.dispatch_state else { return Tick::NEVER };
        // `stop` ends the wait for uploads that keep failing. The host keeps their files.
        let abandons_upload = job.control.stopped && progress.is_upload_blocked();
        let timeout_at = match abandons_upload {
            true => grace_period_end + UPLOAD_RETRY_ALLOWANCE,
            false => {
                dispatch_state.compute_timeout_deadline(job, last_report_at).max(grace_period_end)
            }
        };
        if !progress.has_ended() && now >= timeout_at {
            let reason = match abandons_upload {
                true => "the job was stopped while its uploads were failing. The host keeps the \
                         files and retries, and this result is corrected when they arrive"
                    .to_owned(),
                false => dispatch_state.describe_timeout(&self.host, job, liveness),
            };
            progress.end_without_report(CaptureState::Failed, Some(reason), now);
        }
        // An offline host must not block the snapshots and stops of the other hosts.
        if let Some(dispatch_state) =
            progress.dispatch_state.as_mut().filter(|_| liveness == Liveness::Unresponsive)
        {
            dispatch_state.snapshots.active_revision = None;
        }
        let is_unresponsive =
            liveness == Liveness::Unresponsive && dispatch_state.may_change_apm(job);
        let ended_early = progress.has_ended() && !progress.status.apm.may_be_off();
        if is_unresponsive && (progress.has_obligation || progress.is_waived)
            || ended_early && progress.has_obligation
        {
            progress.status.apm = ApmStatus::Unknown;
        }
        let unresponsive_at = match progress.has_obligation && liveness != Liveness::Unresponsive {
            true => last_report_at + HEARTBEAT_TIMEOUT,
            false => Tick::NEVER,
        };
        unresponsive_at.min(if progress.has_ended() { Tick::NEVER } else { timeout_at })
    }

    pub fn to_change(&self, job: &Job, now: Now) -> CaptureChange {
        let CaptureProgress { status, dispatch_state, has_obligation, .. } = self.progress.clone();
        let compute_apm_deadline = |dispatch_state: DispatchState<Tick>| {
            let deadline =
                dispatch_state.compute_undo_deadline(job) + job.spec.end_limit.min(UNDO_ALLOWANCE);
            now.to_wall_time(if status.state.has_ended() {
                deadline.min(now.tick)
            } else {
                deadline
            })
        };
        CaptureChange {
            id: self.id,
            log: self.log.clone(),
            dispatch_state: dispatch_state
                .map(|dispatch_state| dispatch_state.map_timestamps(|tick| now.to_wall_time(tick))),
            obligation: has_obligation,
            apm_deadline: dispatch_state.filter(|_| has_obligation).map(compute_apm_deadline),
            expected_file_count: dispatch_state
                .and_then(|dispatch_state| dispatch_state.last_report)
                .map(|last_report| last_report.file_count)
                .filter(|_| self.was_loaded_after_send && status.state == CaptureState::Succeeded),
            is_ending: status.state.has_ended() && !self.is_end_committed,
            status,
        }
    }
}

pub(super) fn describe_missing_journal(host: &HostName) -> String {
    format!(
        "{host} no longer has its journal of this capture, so the result is lost. Either the \
         database was restored from an older backup, or the worker's `data_dir` lost files"
    )
}

impl LastReport {
    pub(super) fn has_changed_apm(self) -> bool {
        self.was_off || self.apm != ApmStatus::Untouched
    }
}

impl CaptureProgress {
    /// Records that a probe saw APM on, although the host has not reported such a result.
    pub fn confirm_apm_on(&mut self) {
        let last_report = self.dispatch_state.and_then(|dispatch_state| dispatch_state.last_report);
        let was_off = last_report.is_some_and(LastReport::has_changed_apm);
        self.status.apm = if was_off { ApmStatus::Restored } else { ApmStatus::Untouched };
        self.has_obligation &= !(self.has_ended()
            || last_report.is_some_and(|report| report.phase >= Phase::Finishing));
    }

    pub fn has_ended(&self) -> bool {
        self.status.state.has_ended()
    }

    /// Whether there is a change to commit. A report with only a new sequence and clock is none.
    pub fn differs_from(&self, before: &Self) -> bool {
        let without_sequence = |dispatch_state: DispatchState<Tick>| {
            let last_report = dispatch_state.last_report.map(|last_report| LastReport {
                sequence: 0,
                clock: BootTime(0),
                ..last_report
            });
            DispatchState { last_report, ..dispatch_state }
        };
        (&self.status, self.has_obligation, self.is_waived)
            != (&before.status, before.has_obligation, before.is_waived)
            || self.dispatch_state.map(without_sequence)
                != before.dispatch_state.map(without_sequence)
    }

    fn is_upload_blocked(&self) -> bool {
        self.status.phase == Phase::Uploading
            && self.status.warnings.iter().any(|warning| warning.starts_with(UPLOAD_BLOCKED))
    }

    pub fn is_waiting(&self) -> bool {
        self.dispatch_state.is_none() && !self.has_ended()
    }

    pub fn is_ended_by_host(&self) -> bool {
        self.has_ended()
            && self.dispatch_state.is_some_and(|dispatch_state| !dispatch_state.is_ended_by_engine)
    }

    /// Whether the capture has ended without an obligation. Only a late report can then change it.
    pub fn is_settled(&self) -> bool {
        self.has_ended() && !self.has_obligation
    }

    /// Whether the capture's host counts against `apm_off_cap`.
    pub fn may_have_apm_off(&self) -> bool {
        self.has_obligation && self.dispatch_state.is_some()
    }

    /// Whether the host has not yet acknowledged the desired state.
    pub fn is_unconfirmed(&self, job: &Job) -> bool {
        let is_behind = |dispatch_state: DispatchState<Tick>| {
            dispatch_state.last_report.is_none_or(|last_report| {
                last_report.revision < dispatch_state.build_control_state(job).revision
                    && last_report.phase < Phase::Finishing
            })
        };
        self.dispatch_state.is_some_and(is_behind)
    }

    pub fn request_stop(&mut self, now: Tick) {
        if let Some(dispatch_state) = &mut self.dispatch_state {
            dispatch_state.timestamps.stop_requested_at.get_or_insert(now);
        }
    }

    /// Ends the capture without a final report. A host that is still running it is sent a stop.
    pub fn end_without_report(&mut self, state: CaptureState, error: Option<String>, now: Tick) {
        if self.has_ended() {
            return;
        }
        (self.status.state, self.status.phase, self.status.error) = (state, Phase::Done, error);
        self.request_stop(now);
        match &mut self.dispatch_state {
            Some(dispatch_state) => dispatch_state.is_ended_by_engine = true,
            None => self.has_obligation = false,
        }
    }
}

impl DispatchState<Tick> {
    /// The result depends only on committed rows, so a revision has one meaning across leaders.
    pub(super) fn build_control_state(&self, job: &Job) -> ControlState {
        let (job_control, stop) = (&job.control, self.timestamps.stop_requested_at.is_some());
        let engine_change_count = u64::from(
            job.spec.has_start_barrier && self.start_condition != StartCondition::Deferred,
        ) + u64::from(stop)
            + u64::from(self.snapshots.granted_count);
        ControlState {
            revision: job_control.revision.saturating_sub(1) * REVISION_STEP
                + 1
                + engine_change_count,
            duration: job.compute_host_duration(self.deadline_offset),
            paused: job_control.paused,
            snapshots: match job.spec.max_concurrent_pauses {
                Some(_) => self.snapshots.granted_count,
                None => job_control.snapshots,
            },
            stop,
            start_condition: self.start_condition,
            tool_commands: job_control.tool_commands.clone(),
        }
    }

    /// Maps the capture's revision `applied` to the job revision that the host has applied. Returns
    /// 0 if that is unknown.
    fn get_job_revision(&self, applied: u64, phase: Phase, job: &Job) -> u64 {
        let revision = self.build_control_state(job).revision;
        if job.spec.max_concurrent_pauses.is_none() {
            return applied.min(revision).div_ceil(REVISION_STEP);
        }
        // Grants also raise the capture's revision, so only the newest maps to one of the job's.
        let is_snapshot_queued =
            self.snapshots.served_request_count < job.control.snapshots && phase != Phase::Done;
        if applied >= revision && !is_snapshot_queued { job.control.revision } else { 0 }
    }

    /// Returns the incarnation whose heartbeat timeout applies to the capture.
    pub(super) fn get_reporting_incarnation(&self) -> Incarnation {
        self.last_report.map_or(self.incarnation, |last_report| last_report.incarnation)
    }

    /// Whether the host may still change APM, according to its latest report.
    fn may_change_apm(&self, job: &Job) -> bool {
        job.spec.suspends_apm
            && self.last_report.is_none_or(|last_report| last_report.phase < Phase::Finishing)
    }

    fn update_timestamps(
        &mut self,
        observed: &ObservedState,
        source: ReportSource,
        control: &ControlState,
    ) {
        let timestamps = &mut self.timestamps;
        let is_recording = matches!(observed.phase, Phase::Recording | Phase::Paused);
        match observed.deadline {
            // This also corrects a time that was loaded from the database as wall-clock time.
            Some(deadline) if is_recording && observed.applied == control.revision => {
                let started_at =
                    source.created_at - (control.duration - deadline.since(source.clock));
                let differs = |stored_time: Tick| {
                    stored_time.since(started_at).max(started_at.since(stored_time))
                        > REPORT_LATENCY_ALLOWANCE
                };
                if timestamps.recording_started_at.is_none_or(differs) {
                    timestamps.recording_started_at = Some(started_at);
                }
            }
            _ if observed.recorded => {
                _ = timestamps.recording_started_at.get_or_insert(source.created_at)
            }
            _ => {}
        }
        if observed.phase >= Phase::Stopping {
            timestamps.stopping_started_at.get_or_insert(source.created_at);
        }
    }

    /// Returns the latest time at which the host starts to undo, even without further messages.
    fn compute_undo_deadline(&self, job: &Job) -> Tick {
        let spec = &job.spec;
        let barrier_wait =
            if spec.has_start_barrier { START_BARRIER_TIMEOUT } else { DurationMs::ZERO };
        let latest_start =
            self.timestamps.sent_at + spec.start_timeout + spec.start_limit + barrier_wait;
        let deadline = self.timestamps.recording_started_at.unwrap_or(latest_start)
            + job.compute_host_duration(self.deadline_offset);
        deadline.min(self.timestamps.stopping_started_at.unwrap_or(Tick::NEVER)) + spec.stop_timeout
    }

    fn compute_timeout_deadline(&self, job: &Job, last_report_at: Tick) -> Tick {
        let spec = &job.spec;
        let Some(last_report) = self.last_report else {
            return self.timestamps.sent_at + spec.start_timeout + REPORT_LATENCY_ALLOWANCE;
        };
        let start_allowance =
            if last_report.phase < Phase::Recording { spec.start_limit } else { DurationMs::ZERO };
        let stop_deadline = self.timestamps.stop_requested_at.unwrap_or(Tick::NEVER)
            + start_allowance
            + spec.stop_timeout;
        let undo_deadline =
            self.compute_undo_deadline(job).min(stop_deadline) + REPORT_LATENCY_ALLOWANCE;
        let upload_allowance =
            if last_report.phase >= Phase::Uploading { UPLOAD_TIMEOUT } else { DurationMs::ZERO };
        // Do not wait for undo and finish steps on a lost host, unless the job reboots it.
        let reboot_allowance =
            if spec.params.contains_key(ALLOW_REBOOT) { spec.end_limit } else { DurationMs::ZERO };
        (undo_deadline + spec.end_limit + upload_allowance)
            .min(undo_deadline.max(last_report_at + LOST_HOST_TIMEOUT + reboot_allowance))
    }

    fn describe_timeout(&self, host: &HostName, job: &Job, liveness: Liveness) -> String {
        let id = job.id;
        match self.last_report.map(|last_report| last_report.phase) {
            None => format!(
                "{host} did not respond within the start window of {}, and will not start late; \
                 check its worker and its connection to Redis",
                job.spec.start_timeout
            ),
            Some(phase) if liveness != Liveness::Confirmed => format!(
                "{host} stopped sending heartbeats while {phase}. It ends the capture by itself, \
                 and this result is corrected when it reports again; check its connection to \
                 Redis. If its worker is dead, start it, or run `fleetcap worker recover` there"
            ),
            Some(Phase::Uploading) => format!(
                "{host} has not uploaded its files after {UPLOAD_TIMEOUT}. It keeps them and \
                 retries; if uploads fail, `fleetcap status {id}` shows the cause"
            ),
            Some(phase) => format!(
                "{host} is still {phase}, long after the capture should have ended. It keeps \
                 retrying; see `fleetcap logs {id}`"
            ),
        }
    }
}
