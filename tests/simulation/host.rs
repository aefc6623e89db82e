//! A simulated host: its clock, APM state and disk, and fault injection.

use std::collections::{BTreeMap, BTreeSet};

use fleetcap_protocol::{
    model::{BootTime, CaptureId, HostName},
    wire::{ControllerMessage, Incarnation},
};
use fleetcap_worker::capture::{
    lifecycle::Event,
    plan::Plan,
    state::RunnerState,
    switch_store::{LATE_OFF_WINDOW, LateOff},
};

use crate::{
    log_trace,
    runner::{Process, Runner},
    script::Fault,
    simulation::{NEVER, SharedState},
    worker::Worker,
};

pub struct Host {
    pub name: HostName,
    pub is_clone: bool,
    pub boot_id: u32,
    /// The boot time, in simulation time. In the future while the host is powered off.
    booted_at: i64,
    pub apm: Apm,
    /// Setups and traces that have been applied and not yet undone.
    pub pending_changes: BTreeSet<(CaptureId, &'static str)>,
    pub disk_full_until: u64,
    pub disconnected_until: u64,
    /// Since this time, nothing has kept the worker's reports from reaching the database.
    pub reporting_since: u64,
    /// The content of the incarnation file, with the ID of the boot that wrote it.
    pub incarnation: Option<(u32, Incarnation)>,
    pub capture_directories: BTreeMap<CaptureId, CaptureDirectory>,
    /// Backups of deleted journals, until a worker restores them.
    pub journal_backups: BTreeMap<CaptureId, CaptureDirectory>,
    pub late_off_records: Vec<LateOff>,
    pub runners: BTreeMap<CaptureId, Runner>,
    pub processes: Vec<Process>,
    pub worker: Option<Worker>,
    pub worker_starts_at: u64,
    /// The host's stream in the queue. Each new worker reads it from the beginning.
    pub stream: Vec<ControllerMessage>,
    /// A fault to inject after this number of further runner effects.
    pub pending_fault: Option<(u32, Fault)>,
}

#[derive(Default)]
pub struct Apm {
    /// `None` while APM is on.
    pub off_cause: Option<OffCause>,
    /// When APM went off, until the host's row in the database has shown that.
    pub unreported_since: Option<u64>,
    /// Whether a journal and its backup were lost while their `off` was pending or in effect. That
    /// `off` can use up the record of another capture's late `off`.
    pub has_lost_off: bool,
    pub is_held: bool,
    pub is_on_command_broken: bool,
    /// Each `apm.off` that a service manager has queued, with the time at which it takes effect.
    /// Killing the capture's processes does not cancel it.
    pub late_offs: BTreeSet<(u64, CaptureId)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum OffCause {
    Operator,
    /// An `apm.off` that its capture must report and undo.
    Capture(CaptureId),
    /// An `apm.off` that took effect after its settle period. The host must report and undo it.
    LateOff(CaptureId),
    /// An `apm.off` whose journal and backup are lost. APM may stay off, but must be reported.
    LostJournal(CaptureId),
    /// A late `off` on a host with `has_lost_off`. APM may stay off, but must be reported.
    UnrecordedLateOff,
}

impl Apm {
    pub fn is_on(&self) -> bool {
        self.off_cause.is_none()
    }

    pub fn must_be_restored(&self) -> bool {
        !self.is_held && matches!(self.off_cause, Some(OffCause::Capture(_) | OffCause::LateOff(_)))
    }
}

pub struct CaptureDirectory {
    pub plan: Plan,
    pub boot_id: u32,
    /// The journal entries, each with the ID of the boot that wrote it.
    pub journal: Vec<(u32, Box<RunnerState>)>,
    /// The number of entries that are guaranteed to survive a power loss.
    pub synced_entry_count: usize,
    pub spooled_file_count: u32,
    /// Whether a worker has published a configuration with a working `apm.on`.
    pub is_switch_corrected: bool,
}

impl Host {
    pub fn new(name: HostName, shared: &mut SharedState) -> Self {
        let off_cause = (shared.rng.u8(..12) == 0).then_some(OffCause::Operator);
        Self {
            name,
            is_clone: false,
            boot_id: 0,
            booted_at: -shared.rng.i64(1000..1_000_000_000),
            apm: Apm {
                off_cause,
                unreported_since: off_cause.map(|_| shared.now),
                ..Apm::default()
            },
            pending_changes: BTreeSet::new(),
            disk_full_until: 0,
            disconnected_until: 0,
            reporting_since: shared.now,
            incarnation: None,
            capture_directories: BTreeMap::new(),
            journal_backups: BTreeMap::new(),
            late_off_records: Vec::new(),
            runners: BTreeMap::new(),
            processes: Vec::new(),
            worker: None,
            worker_starts_at: shared.now + shared.rng.u64(..500),
            stream: Vec::new(),
            pending_fault: None,
        }
    }

    pub fn read_clock(&self, now: u64) -> BootTime {
        BootTime((now as i64 - self.booted_at).max(0) as u64)
    }

    /// Returns the simulation time at which the host's clock reads `time`.
    pub fn to_simulation_time(&self, time: BootTime) -> u64 {
        time.0.saturating_add_signed(self.booted_at)
    }

    pub fn is_worker_running(&self, now: u64) -> bool {
        self.worker.as_ref().is_some_and(|worker| worker.frozen_until <= now)
    }

    pub fn get_next_wake_time(&self) -> u64 {
        let runners = self.runners.values().map(|runner| runner.get_next_wake_time(self));
        let processes = self.processes.iter().map(|process| process.ends_at);
        let worker = self.worker.as_ref().map_or(self.worker_starts_at, Worker::get_next_wake_time);
        runners
            .chain(processes)
            .fold(worker.min(self.apm.late_offs.first().map_or(NEVER, |(at, _)| *at)), u64::min)
    }

    pub fn run(&mut self, shared: &mut SharedState) {
        while let Some(&(at, capture)) = self.apm.late_offs.first()
            && at <= shared.now
        {
            self.apm.late_offs.pop_first();
            let cause = match shared.ground_truth[&capture].is_settling(at) {
                true => OffCause::Capture(capture),
                false if self.apm.has_lost_off => OffCause::UnrecordedLateOff,
                false => OffCause::LateOff(capture),
            };
            if self.apm.is_on() {
                self.switch_off(cause, shared);
            }
        }
        self.reap_processes(shared);
        self.run_runners(shared);
        self.run_worker(shared);
    }

    pub fn switch_off(&mut self, cause: OffCause, shared: &mut SharedState) {
        log_trace!(shared, "{}: APM is disabled by {cause:?}", self.name);
        if let OffCause::Capture(capture) = cause {
            shared.get_ground_truth(capture).any_probe_saw_on = false;
        }
        if self.apm.off_cause.replace(cause).is_none() {
            self.apm.unreported_since = Some(shared.now);
        }
    }

    pub fn switch_on(&mut self, shared: &mut SharedState) {
        self.apm.unreported_since = None;
        if let Some(OffCause::Capture(capture) | OffCause::LateOff(capture)) =
            self.apm.off_cause.take()
        {
            shared.record_apm_restore(capture);
        }
    }

    pub fn switch_off_manually(&mut self, shared: &mut SharedState) {
        let is_settled = |directory: &CaptureDirectory| {
            directory.journal.last().is_none_or(|(_, state)| state.is_settled())
        };
        if self.apm.is_on()
            && self.apm.late_offs.is_empty()
            && self.late_off_records.is_empty()
            && self.journal_backups.is_empty()
            && self.processes.is_empty()
            && self.capture_directories.values().all(is_settled)
        {
            // Assume that the kernel has flushed the journals by now.
            self.capture_directories
                .values_mut()
                .for_each(|directory| directory.synced_entry_count = directory.journal.len());
            self.switch_off(OffCause::Operator, shared);
        }
    }

    pub fn lose_journals(&mut self, loses_backups: bool, shared: &mut SharedState) {
        self.journal_backups.append(&mut self.capture_directories);
        if loses_backups {
            for capture in std::mem::take(&mut self.journal_backups).into_keys() {
                shared.get_ground_truth(capture).record_journal_loss();
                let apm = &mut self.apm;
                apm.has_lost_off |=
                    apm.late_offs.iter().any(|(_, queued_by)| *queued_by == capture);
                if apm.off_cause == Some(OffCause::Capture(capture)) {
                    (apm.off_cause, apm.has_lost_off) =
                        (Some(OffCause::LostJournal(capture)), true);
                } else if apm.off_cause == Some(OffCause::LateOff(capture)) {
                    (apm.off_cause, apm.has_lost_off) = (Some(OffCause::UnrecordedLateOff), true);
                }
                self.pending_changes.retain(|(changed_by, _)| *changed_by != capture);
                self.processes.retain(|process| process.capture != capture);
            }
        }
    }

    pub fn inject_fault(&mut self, fault: Fault, shared: &mut SharedState) {
        log_trace!(shared, "{}: {fault:?}", self.name);
        let now = shared.now;
        match fault {
            Fault::KillRunners | Fault::KillBoth(_) | Fault::PowerLoss(_) => {
                while let Some(&capture) = self.runners.keys().next() {
                    shared.get_ground_truth(capture).record_runner_fault(now, false);
                    self.remove_runner(capture);
                }
            }
            Fault::FreezeRunners(duration_ms) | Fault::FreezeBoth(duration_ms) => {
                for (&capture, runner) in &mut self.runners {
                    shared.get_ground_truth(capture).record_runner_fault(now, true);
                    shared.get_ground_truth(capture).record_runner_freeze(now, now + duration_ms);
                    runner.freeze(now, now + duration_ms);
                }
            }
            Fault::TerminateRunners => {
                self.send_to_runners(Event::Interrupt { reason: "a signal".into(), force: false })
            }
            Fault::TargetExits => self.send_to_runners(Event::TargetExited),
            _ => {}
        }
        match fault {
            Fault::KillWorker(duration_ms)
            | Fault::KillBoth(duration_ms)
            | Fault::PowerLoss(duration_ms)
            | Fault::RestartWorker(duration_ms) => {
                if let Fault::RestartWorker(_) = fault {
                    self.send_shutdown_heartbeat(shared);
                }
                self.worker = None;
                self.worker_starts_at = self.worker_starts_at.max(now + duration_ms);
            }
            Fault::FreezeWorker(duration_ms) | Fault::FreezeBoth(duration_ms) => {
                self.worker.iter_mut().for_each(|worker| worker.frozen_until = now + duration_ms);
            }
            _ => {}
        }
        if let Fault::PowerLoss(_) = fault {
            self.simulate_power_loss(shared);
        }
    }

    fn send_to_runners(&mut self, event: Event) {
        self.runners.values_mut().for_each(|runner| runner.inbox.push_back(event.clone()));
    }

    fn simulate_power_loss(&mut self, shared: &mut SharedState) {
        self.boot_id += 1;
        self.booted_at = self.worker_starts_at as i64 - shared.rng.i64(1..20_000);
        self.processes.clear();
        self.apm.late_offs.clear();
        let boot_time = self.read_clock(self.worker_starts_at);
        self.late_off_records
            .iter_mut()
            .for_each(|record| record.expires_at = boot_time + LATE_OFF_WINDOW);
        self.capture_directories.retain(|_, directory| {
            let surviving_count =
                shared.rng.usize(directory.synced_entry_count..=directory.journal.len());
            directory.synced_entry_count =
                if shared.rng.bool() { directory.synced_entry_count } else { surviving_count };
            directory.journal.truncate(directory.synced_entry_count);
            directory.synced_entry_count > 0 || shared.rng.bool()
        });
    }
}
