//! What actually happened to each capture, recorded independently of the product.

use fleetcap_controller::model::{CaptureStatus, engine::CaptureRow};
use fleetcap_protocol::model::{BootTime, CaptureId, DurationMs, HostName};

use crate::{
    runner::{MAX_DURATION, SETTLE_PERIOD},
    simulation::{SharedState, Simulation},
};

/// The grace period for a replacement runner, or for a runner that froze before it reported its
/// deadline. The supervisor uses a longer timeout for both.
const LONG_GRACE_PERIOD_MS: u64 = 12_000;

#[derive(Default)]
pub struct GroundTruth {
    /// `None` for a capture that the worker started itself.
    pub host: Option<HostName>,
    pub accepted_at: u64,
    /// The end of the start window, measured from the commit that first marked it as dispatched.
    pub admit_by: Option<u64>,
    /// Whether it is an `apm restore` that began to wait for its switch within its start window.
    pub has_waited_for_switch: bool,
    /// The maximum recording duration that the host has received.
    pub duration: DurationMs,
    pub has_started: bool,
    pub has_recorded: bool,
    /// The state of the current run. Only the loss of a journal and its backup begins another.
    pub run: RunState,
    pub has_switch_fault: bool,
    pub probe_saw_on: bool,
    /// Whether any probe of the host saw APM on after `apm.off`. That is all that a database from
    /// an older backup can learn about a capture that the host has removed.
    pub any_probe_saw_on: bool,
    /// The host's clock at the start of the current run.
    pub admitted_at: Option<BootTime>,
    /// Whether the engine treated a clone as a reboot, since it never saw both hosts concurrently.
    pub is_clone_mistaken_for_reboot: bool,
    /// Whether the journal and its backup were both deleted at some time.
    pub has_lost_journal: bool,
    /// Whether the host admitted it again after that loss, which no concurrency limit can prevent.
    pub has_run_again: bool,
    /// Whether the database was restored at any time after the capture was accepted.
    pub is_database_restored: bool,
    /// Whether the database was restored to a state before the capture's dispatch.
    pub is_unknown_to_database: bool,
    /// Whether a restore erased every report of the capture, which only the job's warning covers.
    pub are_reports_lost: bool,
    pub was_reported_running: bool,
    pub was_off_in_database: bool,
    pub last_committed_status: Option<(CaptureStatus, bool)>,
}

#[derive(Default)]
pub struct RunState {
    pub has_started: bool,
    /// The end of the settle period of an `apm.off` that is queued. `None` once another capture's
    /// `off` has confirmed it, because no probe can tell the two apart.
    settles_at: Option<u64>,
    pub recording_started_at: Option<u64>,
    pub is_deadline_reported: bool,
    pub has_undo_started: bool,
    /// Undo may be delayed until this time, because no fleetcap process could run.
    pub blocked_until: u64,
    runner_fault_count: u32,
}

impl GroundTruth {
    pub fn record_runner_fault(&mut self, now: u64, is_frozen: bool) {
        self.run.runner_fault_count += 1;
        if self.run.runner_fault_count > 1 || is_frozen && !self.run.is_deadline_reported {
            self.record_deadline_loss(now);
        }
    }

    /// Delays `recording_started_at` if the runner is still frozen and has not seen `start` exit.
    pub fn record_runner_freeze(&mut self, now: u64, frozen_until: u64) {
        if let Some(observed_at) = self.run.recording_started_at.as_mut().filter(|at| **at > now) {
            *observed_at = frozen_until.max(*observed_at);
        }
    }

    /// Extends the grace period, because the supervisor does not know the runner's deadline.
    pub fn record_deadline_loss(&mut self, now: u64) {
        self.run.blocked_until = self.run.blocked_until.max(now + LONG_GRACE_PERIOD_MS);
    }

    pub fn record_journal_loss(&mut self) {
        (self.has_lost_journal, self.run) = (true, RunState::default());
    }

    pub fn record_queued_off(&mut self, now: u64) {
        self.run.settles_at = Some(now + SETTLE_PERIOD.as_millis());
    }

    pub fn record_false_off_confirmation(&mut self) {
        self.run.settles_at = None;
    }

    /// Whether the capture must still hold its switch, to wait for its queued `apm.off`.
    pub fn is_settling(&self, now: u64) -> bool {
        self.run.settles_at.is_some_and(|settles_at| now < settles_at)
    }

    pub fn compute_deadline(&self) -> Option<u64> {
        Some(self.run.recording_started_at? + self.duration.min(MAX_DURATION).as_millis())
    }
}

impl SharedState {
    pub fn get_ground_truth(&mut self, capture: CaptureId) -> &mut GroundTruth {
        self.ground_truth.entry(capture).or_default()
    }

    pub fn record_acceptance(&mut self, row: &CaptureRow) {
        self.ground_truth.insert(
            row.id,
            GroundTruth {
                host: Some(row.host.clone()),
                accepted_at: self.now,
                ..GroundTruth::default()
            },
        );
    }

    /// Records a probe on `host`. Any probe can confirm APM for a capture whose journal is lost.
    pub fn record_probe(&mut self, host: &HostName, is_on: bool) {
        for ground_truth in self
            .ground_truth
            .values_mut()
            .filter(|ground_truth| ground_truth.host.as_ref() == Some(host))
        {
            ground_truth.probe_saw_on |= ground_truth.has_lost_journal && is_on;
            ground_truth.any_probe_saw_on |= is_on;
        }
    }

    pub fn record_undo_start(&mut self, capture: CaptureId) {
        let (now, ground_truth) = (self.now, self.get_ground_truth(capture));
        if !std::mem::replace(&mut ground_truth.run.has_undo_started, true)
            && let Some(deadline) =
                ground_truth.compute_deadline().filter(|_| ground_truth.run.blocked_until == 0)
        {
            self.stats.max_undo_delay_ms =
                self.stats.max_undo_delay_ms.max(now.saturating_sub(deadline));
        }
    }

    pub fn record_apm_restore(&mut self, disabled_by: CaptureId) {
        let ground_truth = &self.ground_truth[&disabled_by];
        let (stats, delay_ms) = (
            &mut self.stats,
            self.now.saturating_sub(ground_truth.compute_deadline().unwrap_or(self.now)),
        );
        stats.apm_restore_count += 1;
        stats.max_restore_delay_ms = stats.max_restore_delay_ms.max(delay_ms);
        if ground_truth.run.blocked_until == 0 && !ground_truth.has_switch_fault {
            stats.max_unblocked_restore_delay_ms =
                stats.max_unblocked_restore_delay_ms.max(delay_ms);
        }
    }
}

impl Simulation {
    /// Records which hosts cannot reliably report to the database from now until `next`.
    pub fn record_report_outages(&mut self, next: u64) {
        let now = self.shared.now;
        let is_controller_reachable = self.is_queue_reliable()
            && self.database_full_until <= now
            && self.controllers.last().is_some_and(|leader| leader.runnable_from <= now);
        for host in &mut self.hosts {
            if !is_controller_reachable
                || !host.is_worker_running(now)
                || now < host.disconnected_until
            {
                host.reporting_since = next;
            }
        }
    }

    pub fn record_database_restore(&mut self) {
        for (id, ground_truth) in &mut self.shared.ground_truth {
            let dispatch = self.database.captures.get(id).and_then(|row| row.dispatch_state);
            ground_truth.is_database_restored = true;
            ground_truth.is_unknown_to_database |= dispatch.is_none();
            ground_truth.are_reports_lost |=
                dispatch.is_none_or(|dispatch| dispatch.last_report.is_none());
            (ground_truth.last_committed_status, ground_truth.was_off_in_database) = (None, false);
        }
    }
}
