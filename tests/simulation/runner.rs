//! Runs the production capture lifecycle with a fake runner and fake tools that inject faults.

use std::collections::VecDeque;

use fleetcap_protocol::{
    model::{CaptureId, DurationMs, Phase, RESTORE_APM},
    wire::DesiredState,
};
use fleetcap_worker::capture::{
    lifecycle::{Effect, Event, Exit, Lifecycle},
    plan::{Foreground, Limits, Plan, Setup, Signal, Step, StepId, Switch},
    state::RunnerState,
    switch_store::{LATE_OFF_WINDOW, LateOff},
};

use crate::{
    checks::Guarantee,
    host::{Host, OffCause},
    log_trace,
    script::FAULTS_END_AT,
    simulation::{InjectedBug, NEVER, SharedState},
};

pub const STEP_TIMEOUT: DurationMs = DurationMs::from_secs(3);
/// The `max_duration` policy of every host. Some jobs request a longer duration.
pub const MAX_DURATION: DurationMs = DurationMs::from_secs(30);
pub const SETTLE_PERIOD: DurationMs = DurationMs::from_secs(10);
/// The maximum delay of a late `apm.off`, which often takes effect after its capture has ended.
const MAX_OFF_DELAY: DurationMs = DurationMs::from_secs(60);
const BROKEN_COMMAND: &str = "broken";

pub struct Runner {
    pub lifecycle: Lifecycle,
    pub inbox: VecDeque<Event>,
    /// Effects that have not been applied yet. A freeze can occur between two of them.
    effects: VecDeque<Effect>,
    has_unconfirmed_off: bool,
    /// The state that the runner last sent to its supervisors.
    pub published_state: Option<RunnerState>,
    pub frozen_since: u64,
    pub frozen_until: u64,
}

pub struct Process {
    pub capture: CaptureId,
    step: StepId,
    pub ends_at: u64,
    exit: Exit,
    /// Whether the step's side effect is applied when the process exits.
    takes_effect: bool,
    /// Whether this is a foreground tool that has become ready.
    is_tool: bool,
    is_orphan: bool,
}

fn build_step(command: &str) -> Step {
    Step { command: vec![command.to_owned()], timeout: STEP_TIMEOUT, ..Step::default() }
}

pub fn build_switch(is_on_command_broken: bool) -> Switch {
    let on = build_step(if is_on_command_broken { BROKEN_COMMAND } else { "" });
    Switch {
        is_on: build_step(""),
        off: build_step(""),
        on,
        settle_period: SETTLE_PERIOD,
        ..Switch::default()
    }
}

pub fn build_plan(desired: &DesiredState, switch: Switch) -> Plan {
    let start = &desired.start;
    let build_empty_step = || build_step("");
    let limits = Limits {
        admit_by: desired.admission_deadline,
        stop_timeout: start.stop_timeout,
        max_duration: MAX_DURATION,
        snapshot_interval: start.snapshot_every,
        ..Limits::default()
    };
    let switch = (start.may_suspend_apm || start.recipe == RESTORE_APM).then_some(switch);
    let exclusive_resources = switch.iter().map(|_| "the switch".to_owned()).collect();
    let plan = Plan { switch, exclusive_resources, limits, ..Plan::default() };
    match start.recipe.as_str() {
        RESTORE_APM => plan,
        "foreground" => Plan {
            start: Some(build_empty_step()),
            foreground: Some(Foreground { ready_when: None, stop_signal: Some(Signal::Interrupt) }),
            finish: vec![build_empty_step()],
            ..plan
        },
        _ => Plan {
            checks: vec![build_empty_step()],
            setups: vec![Setup { run: build_empty_step(), undo: Some(build_empty_step()) }],
            start: Some(build_empty_step()),
            snapshot: Some(build_empty_step()),
            pause: Some(build_empty_step()),
            resume: Some(build_empty_step()),
            stop: Step { timeout: start.stop_timeout, ..build_empty_step() },
            abort: Some(build_empty_step()),
            ..plan
        },
    }
}

impl Runner {
    pub fn new(lifecycle: Lifecycle) -> Self {
        let (inbox, effects) = ([Event::Tick].into(), VecDeque::new());
        let has_unconfirmed_off = lifecycle.state().pending_undo.is_off_unconfirmed;
        Self {
            lifecycle,
            inbox,
            effects,
            has_unconfirmed_off,
            published_state: None,
            frozen_since: 0,
            frozen_until: 0,
        }
    }

    pub fn freeze(&mut self, now: u64, until: u64) {
        if self.frozen_until <= now {
            self.frozen_since = now;
        }
        self.frozen_until = self.frozen_until.max(until);
    }

    pub fn get_next_wake_time(&self, host: &Host) -> u64 {
        let is_idle = self.inbox.is_empty() && self.effects.is_empty();
        self.frozen_until.max(if is_idle {
            host.to_simulation_time(self.lifecycle.state().next_action_at)
        } else {
            0
        })
    }
}

impl Host {
    pub fn run_runners(&mut self, shared: &mut SharedState) {
        let now = shared.now;
        while let Some((&capture, _)) =
            self.runners.iter().find(|(_, runner)| runner.get_next_wake_time(self) <= now)
        {
            let clock = self.read_clock(now);
            let runner = self.runners.get_mut(&capture).unwrap();
            if let Some(effect) = runner.effects.pop_front() {
                self.apply_effect(capture, effect, shared);
                if let Some((remaining_effects, fault)) =
                    self.pending_fault.take().filter(|_| now < FAULTS_END_AT)
                {
                    match remaining_effects.checked_sub(1) {
                        Some(remaining) => self.pending_fault = Some((remaining, fault)),
                        None => self.inject_fault(fault, shared),
                    }
                }
            } else {
                let event = runner.inbox.pop_front().unwrap_or(Event::Tick);
                let is_corrected = self
                    .capture_directories
                    .get(&capture)
                    .is_some_and(|directory| directory.is_switch_corrected);
                if is_corrected
                    && event == Event::Tick
                    && runner.lifecycle.state().is_restoring_apm()
                {
                    runner.inbox.push_back(Event::SwitchChanged(build_switch(false).into()));
                }
                runner.effects = runner.lifecycle.handle_event(event, clock).into();
            }
            let Some(runner) = self.runners.get_mut(&capture) else { continue };
            let is_settled = runner.lifecycle.state().is_settled();
            if runner.effects.is_empty()
                && (is_settled || runner.inbox.is_empty())
                && runner.frozen_until <= now
            {
                let state = runner.lifecycle.state();
                shared.get_ground_truth(capture).run.is_deadline_reported |= state.has_recorded;
                if runner.published_state.as_ref() != Some(state) {
                    let state = runner.published_state.insert(state.clone()).clone();
                    if let Some(supervisor) = self.find_supervisor(capture) {
                        supervisor.receive_state(state, now, clock);
                    }
                }
                if is_settled {
                    if self.processes.iter().any(|process| process.capture == capture) {
                        shared.record_violation(
                            Guarantee::HostRestored,
                            format!("a process of {capture} outlives its runner"),
                        );
                    }
                    self.remove_runner(capture);
                }
            }
            if !shared.consume_step() {
                return;
            }
        }
    }

    pub fn remove_runner(&mut self, capture: CaptureId) {
        self.runners.remove(&capture);
        self.processes
            .iter_mut()
            .for_each(|process| process.is_orphan |= process.capture == capture);
        if let Some(supervisor) = self.find_supervisor(capture) {
            supervisor.close_connection();
        }
    }

    fn apply_effect(&mut self, capture: CaptureId, effect: Effect, shared: &mut SharedState) {
        match effect {
            Effect::WriteState(runner_state) => {
                _ = self.append_to_journal(capture, runner_state, false, shared)
            }
            Effect::CommitState { state, sync } => {
                let sync = sync && shared.injected_bug != Some(InjectedBug::NeverSync);
                let is_written = shared.injected_bug == Some(InjectedBug::SkipJournalCommit)
                    || self.append_to_journal(capture, state, sync, shared);
                self.send_to_runner(
                    capture,
                    Event::StateCommitted(if is_written {
                        Ok(())
                    } else {
                        Err("the disk is full".into())
                    }),
                );
            }
            Effect::RunStep(step) => self.spawn_step(capture, step, shared),
            Effect::KillStep => {
                let is_step = |process: &Process| {
                    process.capture == capture && !process.is_tool && !process.is_orphan
                };
                if let Some(index) = self.processes.iter().position(is_step) {
                    let killed = Process {
                        exit: Exit::Killed,
                        takes_effect: false,
                        ..self.processes.remove(index)
                    };
                    self.handle_process_exit(killed, shared);
                }
            }
            Effect::SignalTool(_) => {
                let delay =
                    if shared.should_inject_step_fault() { NEVER } else { shared.rng.u64(1..2000) };
                for tool in self
                    .processes
                    .iter_mut()
                    .filter(|process| process.capture == capture && process.is_tool)
                {
                    (tool.ends_at, tool.exit) =
                        (shared.now.saturating_add(delay), Exit::Interrupted);
                }
            }
            Effect::KillAllProcesses => {
                log_trace!(shared, "{}: all processes of {capture} are killed", self.name);
                shared.record_undo_start(capture);
                if shared.injected_bug != Some(InjectedBug::SkipKillAllProcesses) {
                    self.processes.retain(|process| process.capture != capture);
                }
            }
            Effect::SpoolFiles { step: StepId::Snapshot | StepId::Stop, .. } => {
                self.capture_directories
                    .entry(capture)
                    .and_modify(|directory| directory.spooled_file_count += 1);
            }
            Effect::SpoolFiles { .. } | Effect::RemoveWorkDirectory => {}
        }
    }

    fn append_to_journal(
        &mut self,
        capture: CaptureId,
        runner_state: Box<RunnerState>,
        sync: bool,
        shared: &SharedState,
    ) -> bool {
        let had_unconfirmed_off = self.runners.get_mut(&capture).is_some_and(|runner| {
            std::mem::replace(
                &mut runner.has_unconfirmed_off,
                runner_state.pending_undo.is_off_unconfirmed,
            )
        });
        if had_unconfirmed_off && !runner_state.pending_undo.is_off_unconfirmed {
            self.late_off_records.retain(|record| record.capture != capture);
        }
        let expires_at = self.read_clock(shared.now) + LATE_OFF_WINDOW;
        let directory = self
            .capture_directories
            .get_mut(&capture)
            .filter(|_| shared.now >= self.disk_full_until);
        let Some(directory) = directory else { return false };
        if !had_unconfirmed_off
            && runner_state.pending_undo.is_off_unconfirmed
            && shared.injected_bug != Some(InjectedBug::SkipLateOffRecords)
        {
            self.late_off_records.push(LateOff { capture, app: None, expires_at });
        }
        directory.journal.push((self.boot_id, runner_state));
        if sync {
            directory.synced_entry_count = directory.journal.len();
        }
        true
    }

    fn send_to_runner(&mut self, capture: CaptureId, event: Event) {
        self.runners.entry(capture).and_modify(|runner| runner.inbox.push_back(event));
    }

    fn spawn_step(&mut self, capture: CaptureId, step: StepId, shared: &mut SharedState) {
        log_trace!(shared, "{}: {capture} runs {step}", self.name);
        let checks_hold = step == StepId::On
            || step == StepId::Off && shared.injected_bug != Some(InjectedBug::IgnoreHoldBeforeOff);
        if checks_hold && self.apm.is_held {
            return self
                .send_to_runner(capture, Event::StepEnded(Exit::Held("by hand".into()).into()));
        }
        shared.check_step_start(self, capture, step);
        let now = shared.now;
        let (ends_at, exit) = (now + shared.rng.u64(1..30), Exit::Code(0));
        let mut process = Process {
            capture,
            step,
            ends_at,
            exit,
            takes_effect: true,
            is_tool: false,
            is_orphan: false,
        };
        let command =
            self.runners[&capture].lifecycle.plan().get_step(step).map(|step| &step.command[0]);
        if command.is_some_and(|command| command == BROKEN_COMMAND) {
            shared.get_ground_truth(capture).has_switch_fault = true;
            (process.exit, process.takes_effect) = (Exit::Code(5), false);
        } else if shared.should_inject_step_fault() {
            shared.get_ground_truth(capture).has_switch_fault |= step.is_switch();
            match (shared.rng.u8(..5), step) {
                (0, _) => process.ends_at = NEVER,
                (1, _) => (process.exit, process.takes_effect) = (Exit::Code(2), shared.rng.bool()),
                (2, _) => {
                    return self.handle_process_exit(
                        Process {
                            exit: Exit::NotStarted("missing".into()),
                            takes_effect: false,
                            ..process
                        },
                        shared,
                    );
                }
                (3, StepId::On) => process.takes_effect = false,
                (3, StepId::Off) => {
                    let delay = shared.rng.u64(1..MAX_OFF_DELAY.as_millis());
                    self.apm.late_offs.insert((now + delay, capture));
                    shared.get_ground_truth(capture).record_queued_off(now);
                    process.takes_effect = false;
                    process.ends_at = shared.rng.choice([ends_at, NEVER]).unwrap();
                }
                _ => process.ends_at = now + shared.rng.u64(100..STEP_TIMEOUT.as_millis()),
            }
        }
        // An interrupted step may already have applied its side effect.
        match step {
            StepId::Setup(_) => _ = self.pending_changes.insert((capture, "its setup")),
            StepId::Start if self.runners[&capture].lifecycle.plan().foreground.is_none() => {
                self.pending_changes.insert((capture, "its trace"));
            }
            StepId::Off if process.takes_effect && shared.rng.bool() => {
                self.switch_off(OffCause::Capture(capture), shared)
            }
            _ => {}
        }
        self.processes.push(process);
    }

    pub fn reap_processes(&mut self, shared: &mut SharedState) {
        while let Some(index) =
            self.processes.iter().position(|process| process.ends_at <= shared.now)
        {
            let process = self.processes.remove(index);
            self.handle_process_exit(process, shared);
        }
    }

    fn handle_process_exit(&mut self, mut process: Process, shared: &mut SharedState) {
        let (capture, now) = (process.capture, shared.now);
        let runner = self.runners.get(&capture).filter(|_| !process.is_orphan);
        let is_success = process.exit == Exit::Code(0);
        match process.step {
            StepId::Off if process.takes_effect => {
                self.switch_off(OffCause::Capture(capture), shared)
            }
            StepId::On if process.takes_effect => self.switch_on(shared),
            StepId::Probe if is_success => {
                let is_restoring =
                    runner.is_some_and(|runner| runner.lifecycle.state().phase == Phase::Restoring);
                let skips_probe =
                    is_restoring && shared.injected_bug == Some(InjectedBug::SkipRestoreProbe);
                let is_on = self.apm.is_on();
                process.exit = Exit::Code(i32::from(!is_on && !skips_probe));
                let ground_truth = shared.get_ground_truth(capture);
                ground_truth.probe_saw_on |= is_restoring && is_on;
                ground_truth.any_probe_saw_on |= is_on;
                if !is_on && self.apm.late_offs.iter().any(|(_, queued_by)| *queued_by == capture) {
                    ground_truth.record_false_off_confirmation();
                }
                shared.record_probe(&self.name, is_on);
            }
            StepId::Undo(_) if process.takes_effect => {
                _ = self.pending_changes.remove(&(capture, "its setup"))
            }
            StepId::Stop | StepId::Abort if process.takes_effect => {
                _ = self.pending_changes.remove(&(capture, "its trace"))
            }
            _ => {}
        }
        log_trace!(
            shared,
            "{}: {capture} {} exits with {:?}",
            self.name,
            process.step,
            process.exit
        );
        let outcome = process.exit.clone().into();
        let event =
            if process.is_tool { Event::ToolExited(outcome) } else { Event::StepEnded(outcome) };
        let is_orphan = process.is_orphan;
        if process.step == StepId::Start && is_success && !process.is_tool {
            // A frozen runner sees the exit only when it resumes.
            let observed_at =
                self.runners.get(&capture).map_or(now, |runner| runner.frozen_until.max(now));
            let ground_truth = shared.get_ground_truth(capture);
            (ground_truth.has_recorded, ground_truth.run.recording_started_at) =
                (true, Some(observed_at));
            if self
                .capture_directories
                .get(&capture)
                .is_some_and(|directory| directory.plan.foreground.is_some())
            {
                let ends_at = if shared.should_inject_step_fault() {
                    now + shared.rng.u64(1..10_000)
                } else {
                    NEVER
                };
                self.processes.push(Process {
                    is_tool: true,
                    ends_at,
                    exit: Exit::Crashed(11),
                    ..process
                });
            }
        }
        if !is_orphan {
            self.send_to_runner(capture, event);
        }
    }
}
