//! Checks for the six guarantees and the concurrency limits. Each check compares with the ground
//! truth on the simulated hosts, never with the state that the product reports.

use std::{collections::BTreeSet, fmt};

use fleetcap_controller::model::engine::CaptureRow;
use fleetcap_protocol::{
    api::CaptureCounts,
    model::{
        ApmStatus, CaptureId, CaptureState, DurationMs, HostName, JobState, Phase, RESTORE_APM,
        SwitchState,
    },
    wire::{ControlState, ControllerMessage, HEARTBEAT_INTERVAL, HEARTBEAT_TIMEOUT},
};
use fleetcap_worker::capture::plan::StepId;

use crate::{
    host::{Host, OffCause},
    log_trace,
    script::STOP_TIMEOUT,
    simulation::{FORGED_REPORT_ERROR, SharedState, Simulation},
    worker::PROBE_INTERVAL_MS,
};

/// Undo must start within this time after the stop timeout expires, or after a fleetcap process
/// can run again.
pub const GRACE_PERIOD_MS: u64 = 1000;
/// The maximum time from a change on a connected host until the database has its heartbeat.
const MAX_REPORT_DELAY_MS: u64 = HEARTBEAT_INTERVAL.as_millis() + 2 * GRACE_PERIOD_MS;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Guarantee {
    ApmRestored,
    HostRestored,
    AccurateStatus,
    AtMostOnceStart,
    NoDataLoss,
    HostAuthority,
    ConcurrencyLimits,
}

#[derive(Debug)]
pub struct Violation {
    pub seed: u64,
    pub at: u64,
    pub guarantee: Guarantee,
    pub message: String,
}

impl SharedState {
    pub fn record_violation(&mut self, guarantee: Guarantee, message: String) {
        self.violation.get_or_insert((guarantee, message));
    }

    pub fn check_admission(&mut self, host: &Host, capture: CaptureId, control: &ControlState) {
        let (now, ground_truth) = (self.now, self.get_ground_truth(capture));
        ground_truth.duration = ground_truth.duration.max(control.duration);
        ground_truth.has_run_again |= ground_truth.has_lost_journal;
        ground_truth.admitted_at = Some(host.read_clock(now));
        let is_in_window = ground_truth.admit_by.is_some_and(|admit_by| now <= admit_by);
        let (guarantee, message) = match &ground_truth.host {
            None if host.late_off_records.is_empty() => {
                (Guarantee::HostAuthority, "has neither a job nor a late `off` to undo")
            }
            Some(name) if *name != host.name => (Guarantee::HostAuthority, "is another host's"),
            Some(_) if !is_in_window && !ground_truth.has_waited_for_switch => {
                (Guarantee::AtMostOnceStart, "is outside its start window")
            }
            _ => return,
        };
        let message = format!("{} admitted {capture}, which {message}", host.name);
        self.record_violation(guarantee, message);
    }

    pub fn check_step_start(&mut self, host: &Host, capture: CaptureId, step: StepId) {
        let is_switch_settling = (host.apm.late_offs.iter())
            .any(|(_, earlier)| self.ground_truth[earlier].is_settling(self.now));
        let ground_truth = self.get_ground_truth(capture);
        let is_requested_restore =
            ground_truth.host.is_some() && host.runners[&capture].lifecycle.plan().is_restore();
        ground_truth.has_started |= step == StepId::Start;
        ground_truth.any_probe_saw_on &= step != StepId::Off;
        // The database's state may be that of the run before the loss.
        ground_truth.was_off_in_database &= step != StepId::Off || !ground_truth.has_lost_journal;
        let (guarantee, message) = match step {
            StepId::Start if std::mem::replace(&mut ground_truth.run.has_started, true) => {
                (Guarantee::AtMostOnceStart, "starts a second time")
            }
            StepId::On
                if host.apm.off_cause == Some(OffCause::Operator) && !is_requested_restore =>
            {
                (Guarantee::HostRestored, "enables APM, which an operator had disabled")
            }
            StepId::Off if host.apm.is_held => {
                (Guarantee::ApmRestored, "disables APM during a hold")
            }
            StepId::Off if is_switch_settling => {
                (Guarantee::HostRestored, "takes a switch in the settle period of a pending `off`")
            }
            _ => return,
        };
        self.record_violation(guarantee, format!("{capture} {message}"));
    }

    /// After the settle period, another capture may take the switch. Each record causes one restore,
    /// so every pending `off` needs one.
    fn check_late_off_records(&mut self, host: &Host) {
        let (pending_count, record_count) = (host.apm.late_offs.len(), host.late_off_records.len());
        if record_count < pending_count && !host.apm.has_lost_off {
            let name = &host.name;
            let message =
                format!("{name} has {record_count} records for {pending_count} late offs");
            self.record_violation(Guarantee::ApmRestored, message);
        }
    }
}

impl Simulation {
    /// Checks the time limits over the interval from now to `next`, in which no event occurs.
    pub fn check_idle_interval(&mut self, next: u64) {
        let now = self.shared.now;
        self.check_off_reports();
        self.record_report_outages(next);
        for host in &self.hosts {
            for &capture in host.capture_directories.keys().chain(host.journal_backups.keys()) {
                let is_runner_running =
                    host.runners.get(&capture).is_some_and(|runner| runner.frozen_until <= now);
                let ground_truth = self.shared.get_ground_truth(capture);
                let run = &mut ground_truth.run;
                if !host.is_worker_running(now) && !is_runner_running {
                    run.blocked_until = run.blocked_until.max(next + GRACE_PERIOD_MS);
                }
                let Some(deadline) =
                    ground_truth.compute_deadline().filter(|_| !ground_truth.run.has_undo_started)
                else {
                    continue;
                };
                if next
                    > (deadline + STOP_TIMEOUT.as_millis() + GRACE_PERIOD_MS)
                        .max(ground_truth.run.blocked_until)
                {
                    self.shared.record_violation(
                        Guarantee::ApmRestored,
                        format!("undo of {capture} did not start within the grace period"),
                    );
                }
            }
        }

        let Some(controller) = self.controllers.last() else { return };
        let available_from = controller.runnable_from.max(self.database_full_until);
        for row in self.database.captures.values().filter(|row| row.obligation) {
            let is_open = row.dispatch_state.is_some_and(|dispatch| {
                dispatch.last_report.is_none_or(|last_report| last_report.phase < Phase::Finishing)
            });
            if is_open && row.status.apm != ApmStatus::Unknown {
                let last_report = self
                    .last_report_at
                    .get(&row.host)
                    .map_or(available_from, |&last_report| last_report.max(available_from));
                if now > last_report + HEARTBEAT_TIMEOUT.as_millis() + 2 * GRACE_PERIOD_MS {
                    let message = format!(
                        "the host of {} exceeded the heartbeat timeout, but the APM status is \
                         still {}",
                        row.id, row.status.apm
                    );
                    self.shared.record_violation(Guarantee::AccurateStatus, message);
                }
            }
        }
    }

    /// Checks the source of the host-level alert, which covers every off state, including those
    /// that no capture's row shows.
    fn check_off_reports(&mut self) {
        for index in 0..self.hosts.len() {
            let host = &self.hosts[index];
            let Some(off_since) = host.apm.unreported_since else { continue };
            let due_at =
                off_since.max(host.reporting_since) + PROBE_INTERVAL_MS + MAX_REPORT_DELAY_MS;
            if !self.has_unreported_off(host) {
                self.hosts[index].apm.unreported_since = None;
            } else if due_at < self.shared.now {
                let message = format!("APM is off on {}, but its row does not show it", host.name);
                self.shared.record_violation(Guarantee::AccurateStatus, message);
            }
        }
    }

    /// The row of a cloned host shows the switch of only one copy.
    fn has_unreported_off(&self, host: &Host) -> bool {
        let report = self.database.hosts[&host.name].status.apm.iter();
        let mut switches = report.flat_map(|report| &report.switches);
        !host.apm.is_on()
            && !self.is_cloned(host)
            && !switches.any(|switch| switch.state == SwitchState::Off)
    }

    fn is_cloned(&self, host: &Host) -> bool {
        self.hosts.iter().any(|other| other.is_clone && other.name == host.name)
    }

    /// Checks the state of the hosts. Runs after every step.
    pub fn check_hosts(&mut self) {
        let mut apm_off_names = BTreeSet::new();
        for host in self.hosts.iter().filter(|host| !host.apm.is_held) {
            let shared = &mut self.shared;
            shared.check_late_off_records(host);
            let Some(OffCause::Capture(capture) | OffCause::LostJournal(capture)) =
                host.apm.off_cause
            else {
                continue;
            };
            let synced_entry =
                (host.capture_directories.get(&capture).or(host.journal_backups.get(&capture)))
                    .and_then(|directory| {
                        directory.journal.get(directory.synced_entry_count.checked_sub(1)?)
                    });
            if !synced_entry
                .is_some_and(|(_, runner_state)| runner_state.pending_undo.is_journal_synced)
                && shared.injected_bug.is_none()
                && host.apm.off_cause == Some(OffCause::Capture(capture))
            {
                shared.record_violation(
                    Guarantee::ApmRestored,
                    format!("{capture} disabled APM without a synced journal entry"),
                );
            }
            // `check_off_reports` covers an `apm.off` that neither journal nor database has.
            let ground_truth = shared.get_ground_truth(capture);
            if ground_truth.is_unknown_to_database
                || ground_truth.has_lost_journal && !ground_truth.was_off_in_database
            {
                continue;
            }
            let row = &self.database.captures[&capture];
            // A delayed report of the run before the loss can be the row's final one.
            let is_from_earlier_run = ground_truth.has_run_again
                && row.dispatch_state.is_some_and(|dispatch| {
                    dispatch.last_report.is_some_and(|report| {
                        report.incarnation == dispatch.incarnation
                            && report.phase >= Phase::Finishing
                            && Some(report.clock) < ground_truth.admitted_at
                    })
                });
            if row.is_waived || ground_truth.is_clone_mistaken_for_reboot || is_from_earlier_run {
                continue;
            }
            apm_off_names.extend((!ground_truth.has_run_again).then_some(&host.name));
            if !row.obligation || row.status.state.has_ended() && !row.status.apm.may_be_off() {
                shared.record_violation(
                    Guarantee::AccurateStatus,
                    format!("{capture} has APM off, but the database does not report it"),
                );
            }
        }
        let apm_off_count = apm_off_names.len();
        if apm_off_count > self.settings.compute_apm_off_cap(self.database.hosts.len()) {
            self.shared.record_violation(
                Guarantee::ConcurrencyLimits,
                format!("{apm_off_count} hosts have APM off"),
            );
        }
        for job in self.database.jobs.values() {
            let Some(max_concurrent_restarts) = job.spec.max_concurrent_restarts else { continue };
            let runners = self.hosts.iter().flat_map(|host| &host.runners);
            let starting = runners.filter(|(id, runner)| {
                // The restore of a late `off` has the job's id, and never waits for its limit.
                id.job == job.id
                    && self.database.captures.contains_key(id)
                    && !self.shared.ground_truth[id].has_run_again
                    && runner.lifecycle.state().phase < Phase::Recording
            });
            if starting.count() > max_concurrent_restarts as usize {
                self.shared.record_violation(
                    Guarantee::ConcurrencyLimits,
                    format!(
                        "job {} exceeds its limit of {max_concurrent_restarts} concurrent restarts",
                        job.id
                    ),
                );
            }
        }
    }

    /// Checks the database against the ground truth. Runs after every commit.
    pub fn check_database(&mut self) {
        let shared = &mut self.shared;
        for job in self.database.jobs.values() {
            let mut counts = CaptureCounts::default();
            for row in self.database.list_captures(job.id) {
                *match row.status.state {
                    CaptureState::Pending => &mut counts.pending,
                    CaptureState::Running => &mut counts.running,
                    CaptureState::Succeeded => &mut counts.succeeded,
                    CaptureState::Failed => &mut counts.failed,
                    CaptureState::Cancelled => &mut counts.cancelled,
                } += 1;
                counts.apm_unrestored_count += u32::from(row.status.apm.may_be_off());
            }
            let (progress, has_ended) = (&job.progress, counts.pending + counts.running == 0);
            if progress.counts != counts
                || progress.state.has_ended() != has_ended
                || progress.ended_at.is_some() != has_ended
            {
                shared.record_violation(
                    Guarantee::AccurateStatus,
                    format!("job {} has {progress:?}, but its captures have {counts:?}", job.id),
                );
            }
        }

        for row in self.database.captures.values() {
            let (id, status, job, now) =
                (row.id, &row.status, &self.database.jobs[&row.id.job], shared.now);
            let ground_truth = shared.get_ground_truth(id);
            let previous = ground_truth
                .last_committed_status
                .as_ref()
                .map(|(status, obligation)| (status, *obligation));
            if previous == Some((status, row.obligation)) {
                continue;
            }
            ground_truth.was_reported_running |= status.state == CaptureState::Running;
            ground_truth.was_off_in_database |= status.apm.may_be_off();
            let had_ended = previous.is_some_and(|(previous, _)| previous.state.has_ended());
            ground_truth.last_committed_status = Some((status.clone(), row.obligation));
            let (start_window_ms, is_newly_dispatched) = (
                job.spec.start_timeout.as_millis(),
                row.dispatch_state.is_some() && ground_truth.admit_by.is_none(),
            );
            if is_newly_dispatched {
                ground_truth.admit_by = Some(now + start_window_ms);
            }
            if let Some(dispatch) = row.dispatch_state.filter(|dispatch| {
                (dispatch.is_ended_by_engine || ground_truth.has_lost_journal) && !row.obligation
            }) {
                let known = &self.database.hosts[&row.host].status.incarnations;
                let is_duplicate = |incarnation| {
                    known.iter().any(|known| known.incarnation == incarnation && known.is_duplicate)
                };
                let same_name_hosts = self.hosts.iter().filter(|host| host.name == row.host);
                let mut others = same_name_hosts
                    .clone()
                    .filter(|host| !host.capture_directories.contains_key(&id));
                // The engine must tell two copies apart while both report to it.
                let are_all_reporting = (same_name_hosts.clone())
                    .all(|host| host.reporting_since + MAX_REPORT_DELAY_MS < now);
                ground_truth.is_clone_mistaken_for_reboot |= same_name_hosts.count() > 1
                    && !are_all_reporting
                    && others.any(|other| {
                        !is_duplicate(dispatch.incarnation)
                            || other.incarnation.is_none_or(|(_, other)| !is_duplicate(other))
                    });
            }
            // A full database can delay the engine's commit after it has decided to dispatch.
            let may_wait = job.progress.dispatch_state.throttled_at.is_some()
                || self.has_wall_clock_stepped
                || self.database_full_until > 0;
            let has_recorded = ground_truth.has_recorded || job.spec.recipe == RESTORE_APM;
            let error = status.error.as_deref().unwrap_or_default();
            let violation = if error.contains("nothing was run")
                && ground_truth.has_started
                && ground_truth.was_reported_running
                && !ground_truth.are_reports_lost
            {
                Some((Guarantee::AccurateStatus, "ran, and is recorded as never run"))
            } else if error.contains("busy") && job.spec.recipe == RESTORE_APM {
                Some((Guarantee::ApmRestored, "restores APM, but was rejected as busy"))
            } else if error == FORGED_REPORT_ERROR {
                Some((Guarantee::HostAuthority, "was updated from another host's forged report"))
            } else if is_newly_dispatched
                && !may_wait
                && now > ground_truth.accepted_at + start_window_ms.max(5000)
            {
                Some((Guarantee::AtMostOnceStart, "was sent long after it was accepted"))
            } else if status.apm == ApmStatus::Restored
                && !ground_truth.probe_saw_on
                && !(ground_truth.is_database_restored
                    && ground_truth.any_probe_saw_on
                    && error.contains("no longer has its journal"))
                && !ground_truth.is_clone_mistaken_for_reboot
            {
                Some((Guarantee::AccurateStatus, "is marked as restored, but no probe saw APM on"))
            } else if status.state == CaptureState::Succeeded && !has_recorded {
                Some((Guarantee::AccurateStatus, "is marked as succeeded, but never recorded"))
            } else if had_ended && !status.state.has_ended() {
                Some((
                    Guarantee::AccurateStatus,
                    "returned from a terminal state to an active state",
                ))
            } else {
                None
            };
            log_trace!(
                shared,
                "database: {id} {} {}, APM {}, obligation {}, {:?}",
                status.phase,
                status.state,
                status.apm,
                row.obligation,
                status.error
            );
            if let Some((guarantee, message)) = violation {
                shared.record_violation(guarantee, format!("{id} {message}"));
            }
        }
    }

    pub fn check_controller_message(&mut self, host: &HostName, message: &ControllerMessage) {
        let find_row = |id| self.database.captures.get(id).filter(|row| row.host == *host);
        let is_committed = match message {
            ControllerMessage::Capture(desired) => find_row(&desired.capture)
                .and_then(|row| row.dispatch_state)
                .is_some_and(|dispatch| {
                    (dispatch.incarnation.id, dispatch.admission_deadline)
                        == (desired.incarnation, desired.admission_deadline)
                }),
            ControllerMessage::Release(id) => find_row(id).is_none_or(|row| {
                row.status.state.has_ended()
                    && row.dispatch_state.is_none_or(|dispatch| !dispatch.is_ended_by_engine)
            }),
            ControllerMessage::Ping | ControllerMessage::Query(_) => true,
        };
        if !is_committed {
            self.shared.record_violation(
                Guarantee::NoDataLoss,
                format!("{message:?} was sent before its commit"),
            );
        }
    }

    pub fn is_quiescent(&self) -> bool {
        self.hosts.iter().all(|host| {
            host.capture_directories.is_empty()
                && host.worker.is_some()
                && host.apm.late_offs.is_empty()
                && !host.apm.must_be_restored()
                && !self.has_unreported_off(host)
        }) && self.database.jobs.values().all(|job| job.progress.state.has_ended())
            && !self.database.captures.values().any(|row| self.has_clearable_obligation(row))
    }

    /// Returns whether `row` has an obligation that must clear automatically. Only an operator can
    /// clear one on a host that has a clone, or where no probe will see APM on.
    fn has_clearable_obligation(&self, row: &CaptureRow) -> bool {
        let mut same_name_hosts = self.hosts.iter().filter(|host| host.name == row.host);
        row.obligation
            && same_name_hosts
                .all(|host| !host.is_clone && (host.apm.is_on() || host.apm.must_be_restored()))
    }

    pub fn check_final_state(&mut self) {
        for host in &self.hosts {
            let name = &host.name;
            if host.apm.must_be_restored() {
                self.shared
                    .record_violation(Guarantee::ApmRestored, format!("APM is left off on {name}"));
            }
            if self.has_unreported_off(host) {
                let message =
                    format!("APM is off on {name} at the end, but its row does not show it");
                self.shared.record_violation(Guarantee::AccurateStatus, message);
            }
            if let Some((capture, change)) = host.pending_changes.first() {
                self.shared.record_violation(
                    Guarantee::HostRestored,
                    format!("{capture} left {change} on {name}"),
                );
            }
            let is_cloned = self.is_cloned(host);
            if let Some(capture) = host.capture_directories.keys().next().filter(|_| !is_cloned) {
                self.shared.record_violation(
                    Guarantee::HostRestored,
                    format!("{capture} left its directory on {name}"),
                );
            }
        }
        if let Some(row) =
            self.database.captures.values().find(|row| self.has_clearable_obligation(row))
        {
            self.shared.record_violation(
                Guarantee::AccurateStatus,
                format!("the obligation of {} never clears", row.id),
            );
        }
        for job in self.database.jobs.values() {
            let state = job.progress.state;
            let exceeds_cap = job.spec.has_start_barrier
                && job.spec.suspends_apm
                && self.hosts.len() > self.settings.compute_apm_off_cap(0);
            let must_succeed =
                self.is_fault_free && self.jobs.len() == 1 && !exceeds_cap && !job.control.stopped;
            if !state.has_ended() || must_succeed && state != JobState::Succeeded {
                self.shared.record_violation(
                    Guarantee::AccurateStatus,
                    format!("job {} is {state} at the end", job.id),
                );
            }
        }
        let stats = &mut self.shared.stats;
        stats.history_count = 1;
        stats.capture_count = self.database.captures.len() as u64;
        stats.success_count = self
            .database
            .captures
            .values()
            .filter(|row| row.status.state == CaptureState::Succeeded)
            .count() as u64;
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, at, guarantee, message } = self;
        write!(
            f,
            "seed {seed} violates {guarantee:?} at {}: {message}",
            DurationMs::from_millis(*at)
        )
    }
}
