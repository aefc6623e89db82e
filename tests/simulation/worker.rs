//! Runs the production agent with a fake `HostIo`.

use std::collections::{BTreeMap, VecDeque};

use fleetcap_protocol::{
    model::{BootTime, CaptureId, DurationMs, Phase, SwitchState},
    wire::{
        ApmReport, ControlState, ControllerMessage, DesiredState, HostInfo, Incarnation,
        StatusReport,
    },
};
use fleetcap_worker::{
    agent::{Agent, Event, HostIo, RecoveredCapture},
    capture::{
        lifecycle::Lifecycle,
        plan::{Limits, Plan},
        state::RunnerState,
    },
    host::apm::Probe,
};

use crate::{
    checks::Guarantee,
    harness::build_host_info,
    host::{CaptureDirectory, Host},
    log_trace,
    runner::{self, Runner},
    simulation::{InjectedBug, SharedState},
    supervisor::{IoState, SupervisorTask},
};

pub const PROBE_INTERVAL_MS: u64 = 15_000;
/// How long a capture directory with an empty journal is retained. Production uses one day.
const MAX_START_WINDOW: DurationMs = DurationMs::from_secs(30);

pub struct Worker {
    /// `None` only during a call into the agent.
    agent: Option<Agent>,
    pub inbox: VecDeque<Event>,
    supervisors: BTreeMap<CaptureId, SupervisorTask>,
    /// The plans that are being resolved, each with the time at which it is ready.
    plans: Vec<(u64, Event)>,
    /// The time at which each upload in progress next tries to complete.
    uploads: BTreeMap<CaptureId, u64>,
    wake_at: u64,
    probe_at: u64,
    pub frozen_until: u64,
}

impl Worker {
    pub fn get_next_wake_time(&self) -> u64 {
        let own_wake_time = if self.inbox.is_empty() { self.wake_at.min(self.probe_at) } else { 0 };
        (self.supervisors.values().map(|task| task.io_state.wake_at))
            .chain(self.plans.iter().map(|(ready_at, _)| *ready_at))
            .chain(self.uploads.values().copied())
            .fold(own_wake_time, u64::min)
            .max(self.frozen_until)
    }

    pub fn receive_controller_message(
        &mut self,
        mut message: ControllerMessage,
        shared: &SharedState,
    ) {
        if let (ControllerMessage::Capture(desired), Some(InjectedBug::IgnoreStartExpiry)) =
            (&mut message, shared.injected_bug)
        {
            desired.admission_deadline = desired.admission_deadline + DurationMs::from_secs(100);
        }
        self.inbox.push_back(Event::Message(message));
    }
}

impl Host {
    pub fn run_worker(&mut self, shared: &mut SharedState) {
        let (now, clock) = (shared.now, self.read_clock(shared.now));
        if self.worker.is_none() && self.worker_starts_at <= now {
            self.start_worker(shared);
        }
        let Some(worker) = self.worker.as_mut().filter(|worker| worker.get_next_wake_time() <= now)
        else {
            return;
        };
        let due_tasks = worker.supervisors.extract_if(.., |_, task| task.io_state.wake_at <= now);
        for (capture, mut task) in due_tasks.collect::<Vec<_>>() {
            if !task.poll(capture, self, shared) {
                self.worker_mut().supervisors.insert(capture, task);
            }
        }

        let worker = self.worker.as_mut().unwrap();
        let ready_plans = worker.plans.extract_if(.., |(ready_at, _)| *ready_at <= now);
        worker.inbox.extend(ready_plans.map(|(_, event)| event));
        let is_reachable = shared.accepts_uploads && self.disconnected_until <= now;
        for (capture, _) in worker.uploads.extract_if(.., |_, at| {
            let is_complete = *at <= now && is_reachable;
            *at = if *at <= now { now + 4000 } else { *at };
            is_complete
        }) {
            self.capture_directories
                .entry(capture)
                .and_modify(|directory| directory.spooled_file_count = 0);
            worker.inbox.push_back(Event::Uploaded { capture, error: None });
        }

        let mut agent = worker.agent.take().unwrap();
        while let Some(event) = self.worker_mut().inbox.pop_front() {
            agent.handle_event(event, &mut FakeHostIo(self, shared), clock);
        }
        if self.worker_mut().probe_at <= now {
            let event = self.run_probe(shared);
            agent.handle_event(event, &mut FakeHostIo(self, shared), clock);
        }
        let wake_at = agent.tick(&mut FakeHostIo(self, shared), clock);
        self.worker_mut().wake_at = self.to_simulation_time(wake_at);
        self.worker_mut().agent = Some(agent);
    }

    pub fn send_shutdown_heartbeat(&mut self, shared: &mut SharedState) {
        let running_worker =
            self.worker.as_mut().filter(|worker| worker.frozen_until <= shared.now);
        if let Some(mut agent) = running_worker.and_then(|worker| worker.agent.take()) {
            let clock = self.read_clock(shared.now);
            agent.send_shutdown_heartbeat(&mut FakeHostIo(self, shared), clock);
        }
    }

    fn run_probe(&mut self, shared: &mut SharedState) -> Event {
        self.worker_mut().probe_at = shared.now + PROBE_INTERVAL_MS;
        shared.record_probe(&self.name, self.apm.is_on());
        let state = if self.apm.is_on() { SwitchState::On } else { SwitchState::Off };
        let probe =
            Probe { app: None, state, started_at: self.read_clock(shared.now), detail: None };
        Event::ProbesCompleted { probes: vec![probe], late_offs: self.late_off_records.clone() }
    }

    pub fn find_supervisor(&mut self, capture: CaptureId) -> Option<&mut IoState> {
        Some(&mut self.worker.as_mut()?.supervisors.get_mut(&capture)?.io_state)
    }

    pub fn worker_mut(&mut self) -> &mut Worker {
        self.worker.as_mut().unwrap()
    }

    fn start_worker(&mut self, shared: &mut SharedState) {
        let (now, clock) = (shared.now, self.read_clock(shared.now));
        let incarnation = match self.incarnation {
            Some((boot_id, incarnation)) if boot_id == self.boot_id => incarnation,
            saved => Incarnation {
                number: saved.map_or(0, |(_, saved)| saved.number) + 1,
                id: shared.rng.u64(..1 << 53),
            },
        };
        if self.disk_full_until <= now {
            self.incarnation = Some((self.boot_id, incarnation));
        }
        log_trace!(shared, "{}: worker starts with {incarnation:?} at {clock:?}", self.name);
        if shared.injected_bug == Some(InjectedBug::DropClosedJournalsOnRestart) {
            self.capture_directories.retain(|_, directory| {
                directory.journal.last().is_some_and(|(_, last_state)| !last_state.is_closed())
            });
        }

        for (capture, mut backup) in std::mem::take(&mut self.journal_backups) {
            if let Some((_, last_state)) = backup.journal.last_mut()
                && shared.injected_bug != Some(InjectedBug::IgnoreJournalBackups)
            {
                last_state.record_journal_loss();
                (backup.synced_entry_count, backup.spooled_file_count) = (backup.journal.len(), 0);
                self.capture_directories.insert(capture, backup);
            }
        }
        if !self.apm.is_on_command_broken
            && shared.injected_bug != Some(InjectedBug::IgnoreCorrectedSwitch)
        {
            self.capture_directories
                .values_mut()
                .for_each(|directory| directory.is_switch_corrected = true);
        }

        let (mut recovered_captures, mut supervisors) = (Vec::new(), BTreeMap::new());
        for (&capture, directory) in &self.capture_directories {
            let Some((boot_id, last_state)) = directory.journal.last() else {
                let runner_state =
                    RunnerState::new_unstarted(Some("the capture never began"), clock);
                recovered_captures.push(RecoveredCapture {
                    capture,
                    plan: build_rejected_plan(clock + MAX_START_WINDOW),
                    runner_state,
                });
                continue;
            };
            let (mut plan, mut runner_state) = (directory.plan.clone(), (**last_state).clone());
            if directory.boot_id != self.boot_id {
                plan.limits.admit_by = BootTime(0);
            }
            runner_state.deadline = runner_state.deadline.filter(|_| *boot_id == self.boot_id);
            let frozen_runner =
                self.runners.get(&capture).filter(|runner| runner.frozen_until > now);
            if !runner_state.has_recorded
                && frozen_runner.is_some_and(|runner| runner.lifecycle.state().has_recorded)
            {
                shared.get_ground_truth(capture).record_deadline_loss(now);
            }
            if !runner_state.is_settled() {
                supervisors.insert(capture, SupervisorTask::new(runner_state.clone()));
            }
            recovered_captures.push(RecoveredCapture { capture, plan, runner_state });
        }
        let (inbox, plans, uploads) = Default::default();
        let mut worker = Worker {
            agent: None,
            inbox,
            supervisors,
            plans,
            uploads,
            wake_at: now,
            probe_at: now,
            frozen_until: 0,
        };
        if self.disconnected_until <= now {
            self.stream
                .iter()
                .for_each(|message| worker.receive_controller_message(message.clone(), shared));
        }
        self.worker = Some(worker);
        self.worker_mut().agent =
            Some(Agent::new(incarnation, recovered_captures, &mut FakeHostIo(self, shared), clock));
    }
}

fn build_rejected_plan(admit_by: BootTime) -> Plan {
    Plan { limits: Limits { admit_by, ..Limits::default() }, ..Plan::default() }
}

struct FakeHostIo<'a>(&'a mut Host, &'a mut SharedState);

impl FakeHostIo<'_> {
    fn create_journal(
        &mut self,
        capture: CaptureId,
        plan: Plan,
        initial_state: RunnerState,
    ) -> bool {
        let Self(host, shared) = self;
        let has_free_space = host.disk_full_until <= shared.now;
        if has_free_space {
            let journal = vec![(host.boot_id, initial_state.into())];
            host.capture_directories.insert(
                capture,
                CaptureDirectory {
                    plan,
                    boot_id: host.boot_id,
                    journal,
                    synced_entry_count: 0,
                    spooled_file_count: 0,
                    is_switch_corrected: false,
                },
            );
        }
        has_free_space
    }
}

impl HostIo for FakeHostIo<'_> {
    fn start_planning(&mut self, desired: &DesiredState) {
        let Self(host, shared) = self;
        let mut switch = runner::build_switch(host.apm.is_on_command_broken);
        if shared.injected_bug == Some(InjectedBug::SkipSettlePeriod) {
            switch.settle_period = DurationMs::ZERO;
        }
        let event = Event::Planned(desired.capture, Ok(runner::build_plan(desired, switch).into()));
        let max_delay_ms = if shared.should_inject_step_fault() { 4000 } else { 5 };
        host.worker_mut().plans.push((shared.now + shared.rng.u64(..max_delay_ms), event));
    }

    fn plan_restore(&mut self, _: Option<&str>) -> Result<Plan, String> {
        let switch = Some(runner::build_switch(self.0.apm.is_on_command_broken));
        Ok(Plan { switch, exclusive_resources: vec!["the switch".to_owned()], ..Plan::default() })
    }

    fn remove_late_off(&mut self, capture: CaptureId) {
        self.0.late_off_records.retain(|record| record.capture != capture);
    }

    fn start_capture(
        &mut self,
        capture: CaptureId,
        plan: &Plan,
        control: &ControlState,
    ) -> Result<(), String> {
        let clock = self.0.read_clock(self.1.now);
        if !self.create_journal(capture, plan.clone(), RunnerState::new(clock)) {
            return Err("the disk is full".into());
        }
        let Self(host, shared) = self;
        log_trace!(shared, "{}: admits {capture}", host.name);
        shared.check_admission(host, capture, control);
        host.runners
            .insert(capture, Runner::new(Lifecycle::start(plan.clone(), control.clone(), clock)));
        let task = SupervisorTask::with_runner(control.clone(), shared.now, clock);
        host.worker_mut().supervisors.insert(capture, task);
        Ok(())
    }

    fn persist_rejection(
        &mut self,
        capture: CaptureId,
        admit_by: BootTime,
        runner_state: &RunnerState,
    ) -> bool {
        log_trace!(self.1, "{}: rejects {capture}: {:?}", self.0.name, runner_state.error);
        let (now, ground_truth) = (self.1.now, self.1.get_ground_truth(capture));
        ground_truth.has_waited_for_switch |= ground_truth.admit_by >= Some(now)
            && runner_state.error.as_ref().is_some_and(|error| error.contains("was waiting"));
        self.create_journal(capture, build_rejected_plan(admit_by), runner_state.clone())
    }

    fn send_control(&mut self, capture: CaptureId, control: &ControlState) {
        let Self(host, shared) = self;
        let ground_truth = shared.get_ground_truth(capture);
        ground_truth.duration = ground_truth.duration.max(control.duration);
        if let Some(supervisor) = host.find_supervisor(capture) {
            supervisor.set_control(control.clone());
        }
    }

    fn start_upload(&mut self, capture: CaptureId) {
        let Self(host, shared) = self;
        if host
            .capture_directories
            .get(&capture)
            .is_some_and(|directory| directory.spooled_file_count > 0)
        {
            host.worker_mut().uploads.insert(capture, shared.now + shared.rng.u64(1..200));
        } else {
            host.worker_mut().inbox.push_back(Event::Uploaded { capture, error: None });
        }
    }

    fn read_log(&mut self, _: CaptureId, _: bool) -> Option<String> {
        None
    }

    fn remove_capture(&mut self, capture: CaptureId) {
        let Self(host, shared) = self;
        log_trace!(shared, "{}: removes {capture}", host.name);
        if host
            .capture_directories
            .remove(&capture)
            .is_some_and(|directory| directory.spooled_file_count > 0)
        {
            shared.record_violation(
                Guarantee::NoDataLoss,
                format!("{capture} was deleted with files not uploaded"),
            );
        }
    }

    fn get_host_info(&mut self) -> HostInfo {
        build_host_info()
    }

    fn get_apm_report(&mut self) -> Option<ApmReport> {
        Some(ApmReport {
            per_app: false,
            switches: Vec::new(),
            hold: self.0.apm.is_held.then(String::new),
        })
    }

    fn send_report(&mut self, mut report: StatusReport) {
        let Self(host, shared) = self;
        if shared.injected_bug == Some(InjectedBug::OmitOffSwitches)
            && let Some(apm) =
                report.heartbeat.as_mut().and_then(|heartbeat| heartbeat.apm.as_mut())
        {
            apm.switches.retain(|switch| switch.state != SwitchState::Off);
        }
        for observed in report.captures.iter().filter(|observed| observed.phase == Phase::Done) {
            let capture = observed.capture;
            if host
                .capture_directories
                .get(&capture)
                .is_some_and(|directory| directory.spooled_file_count > 0)
            {
                shared.record_violation(
                    Guarantee::AccurateStatus,
                    format!("{capture} is reported as done with files left to upload"),
                );
            }
        }
        if host.disconnected_until <= shared.now {
            shared.reports.push((host.name.clone(), report));
        }
    }
}
