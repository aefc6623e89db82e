//! Applies the user actions and faults of a history's script to the simulation.

use fleetcap_protocol::{
    model::{ApmStatus, CaptureState, JobId, Phase},
    wire::{ObservedState, StatusReport},
};

use super::{FORGED_REPORT_ERROR, InjectedBug, Message, ScheduledEvent, Simulation};
use crate::{
    host::Host,
    log_trace,
    script::{Fault, ScriptEvent, UserAction},
};

const TAKEOVER_DELAY_MS: u64 = 6000;

impl Simulation {
    pub(super) fn apply_script_event(&mut self, event: ScriptEvent) {
        log_trace!(self.shared, "{event:?}");
        let now = self.shared.now;
        match event {
            ScriptEvent::SubmitJob(spec, duration) => {
                let eligible_hosts = self
                    .database
                    .hosts
                    .values()
                    .filter(|row| row.status.online && !row.status.conflict);
                let hosts: Vec<_> = eligible_hosts.map(|row| row.name.clone()).collect();
                if !hosts.is_empty() && !self.database.is_full {
                    let job = self.database.insert_job(
                        *spec,
                        duration,
                        &hosts,
                        self.read_clocks(0).wall_time,
                    );
                    self.database
                        .list_captures(job)
                        .for_each(|row| self.shared.record_acceptance(row));
                    self.jobs.push(job);
                    self.notify_job_changed(job);
                }
            }
            ScriptEvent::ControlJob(index, action) => {
                let Some(&job) = self.jobs.get(index).filter(|_| !self.database.is_full) else {
                    return;
                };
                self.database.update_job_control(job, |control| match action {
                    UserAction::Stop => control.stopped = true,
                    UserAction::Snapshot => control.snapshots += 1,
                    UserAction::PauseOrResume => control.paused ^= true,
                    UserAction::Extend(delta) => control.duration = control.duration + delta,
                });
                self.notify_job_changed(job);
            }
            ScriptEvent::WaiveObligations(host) => {
                self.database.waive_obligations(&self.hosts[host].name)
            }
            ScriptEvent::SetHold(host) => self.hosts[host].apm.is_held = true,
            ScriptEvent::InjectFault(host, fault) => {
                self.hosts[host].inject_fault(fault, &mut self.shared)
            }
            ScriptEvent::InjectFaultAfterEffects(host, effect_count, fault) => {
                self.hosts[host].pending_fault = Some((effect_count, fault))
            }
            ScriptEvent::FillDisk(host, duration_ms) => {
                self.hosts[host].disk_full_until = now + duration_ms
            }
            ScriptEvent::DisconnectHost(host, duration_ms) => {
                self.hosts[host].disconnected_until = now + duration_ms
            }
            ScriptEvent::CloneHost(host) => {
                let mut clone = Host::new(self.hosts[host].name.clone(), &mut self.shared);
                (clone.is_clone, clone.boot_id) = (true, u32::MAX / 2);
                clone.incarnation = self.hosts[host].incarnation;
                self.hosts.push(clone);
            }
            ScriptEvent::LoseJournals { host, loses_backups, downtime } => {
                self.hosts[host].inject_fault(Fault::KillBoth(downtime), &mut self.shared);
                self.hosts[host].lose_journals(loses_backups, &mut self.shared);
            }
            ScriptEvent::SwitchOffManually(host) => {
                self.hosts[host].switch_off_manually(&mut self.shared)
            }
            ScriptEvent::BreakSwitch(host, duration) => {
                self.hosts[host].apm.is_on_command_broken = true;
                self.schedule_event(
                    now + duration,
                    ScheduledEvent::Script(ScriptEvent::CorrectSwitch(host)),
                );
            }
            ScriptEvent::CorrectSwitch(host) => {
                self.hosts[host].apm.is_on_command_broken = false;
                self.hosts[host].inject_fault(Fault::RestartWorker(100), &mut self.shared);
            }
            ScriptEvent::BackUpDatabase(duration) => {
                self.database_backup = Some(self.database.clone());
                self.schedule_event(
                    now + duration,
                    ScheduledEvent::Script(ScriptEvent::RestoreDatabase),
                );
            }
            ScriptEvent::RestoreDatabase => {
                let Some(backup) = self.database_backup.take() else { return };
                self.database.restore(backup);
                self.record_database_restore();
                self.apply_script_event(ScriptEvent::KillController(1000));
            }
            ScriptEvent::ForgeReports(host) => self.send_forged_reports(host),
            ScriptEvent::KillController(duration_ms) => {
                self.controllers.clear();
                self.schedule_event(now + duration_ms, ScheduledEvent::ElectLeader);
            }
            ScriptEvent::FreezeController(duration_ms) => {
                self.controllers
                    .iter_mut()
                    .for_each(|controller| controller.runnable_from = now + duration_ms);
                if duration_ms > TAKEOVER_DELAY_MS && self.shared.rng.bool() {
                    self.schedule_event(now + TAKEOVER_DELAY_MS, ScheduledEvent::ElectLeader);
                }
            }
            ScriptEvent::FillDatabase(duration_ms) => {
                self.database_full_until = self.database_full_until.max(now + duration_ms)
            }
            ScriptEvent::StepWallClock(delta) => {
                (self.wall_clock_origin.0, self.has_wall_clock_stepped) =
                    (self.wall_clock_origin.0 + delta, true)
            }
            ScriptEvent::QueueDown { duration_ms, is_silent } => {
                self.queue_down_until = now + duration_ms;
                let notified_controllers = self.controllers.iter_mut().filter(|_| !is_silent);
                notified_controllers
                    .for_each(|controller| controller.leader.stepper.engine.record_queue_failure());
            }
            ScriptEvent::FlushQueue => {
                self.event_queue.retain(|_, scheduled_event| {
                    !matches!(scheduled_event, ScheduledEvent::Deliver(_))
                });
                for host in &mut self.hosts {
                    host.stream.clear();
                    host.reporting_since = now;
                }
            }
            ScriptEvent::ReplayMessages => {
                for message in self.replayable_messages.clone() {
                    let at = now + self.shared.rng.u64(..40_000);
                    self.schedule_event(at, ScheduledEvent::Deliver(message));
                }
            }
        }
    }

    fn notify_job_changed(&mut self, job: JobId) {
        if self.is_fault_free || self.shared.rng.u8(..5) > 0 {
            self.controllers.iter_mut().for_each(|controller| controller.notified_job = Some(job));
        }
    }

    /// Forges a success report for each dispatched capture of the other hosts. `forger` knows
    /// everything except those hosts' keys.
    fn send_forged_reports(&mut self, forger: usize) {
        let forger = self.hosts[forger].name.clone();
        let other_captures = self.database.captures.values().filter(|row| row.host != forger);
        let forged_reports = other_captures.filter_map(|row| {
            let dispatch = row.dispatch_state?;
            let observed = ObservedState {
                capture: row.id,
                sequence: 1 << 62,
                revision: 1,
                applied: 1,
                phase: Phase::Done,
                state: CaptureState::Succeeded,
                apm: ApmStatus::Restored,
                held: false,
                recorded: true,
                deadline: None,
                snapshots: 0,
                file_count: 0,
                error: Some(FORGED_REPORT_ERROR.into()),
                warnings: Vec::new(),
                log: None,
            };
            let report = StatusReport {
                incarnation: dispatch.incarnation,
                clock: Default::default(),
                heartbeat: None,
                captures: vec![observed],
            };
            let skips_sender_check = self.shared.injected_bug == Some(InjectedBug::SkipSenderCheck);
            Some(Message::ToController(
                if skips_sender_check { row.host.clone() } else { forger.clone() },
                report.into(),
            ))
        });
        forged_reports
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|forged_report| self.send_message(forged_report));
    }
}
