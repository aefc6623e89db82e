//! The lifecycle of a capture, as a pure state machine from events and the time to effects.
//!
//! Check, suspend APM, set up, start, (snapshot | pause | resume)*, stop, kill remaining processes,
//! undo, restore APM, finish. One step runs at a time, concurrently with any foreground tool.
//!
//! Invariant: a step that changes the host runs only after its pending undo is in the journal.
//! Invariant: a crash leads to the same undo as any other end, through [`Lifecycle::recover`].

mod forward;
mod outcome;
mod reboot;
mod retry;
#[cfg(test)]
mod tests;
mod undo;

use fleetcap_protocol::{
    model::{ApmStatus, BootTime, DurationMs, Phase},
    wire::ControlState,
};

pub use forward::CONFIRM_OFF_TIMEOUT;
pub use outcome::WARNING_PREFIX;
pub use reboot::REBOOT_INITIATED_EXIT_CODE;

use super::{
    plan::{Plan, Signal, StepId, Switch},
    state::{PendingUndo, RunnerState},
};
pub use crate::os::{Exit, StepOutcome};

#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    Tick,
    Control(ControlState),
    /// Takes the next periodic snapshot now.
    SnapshotNow,
    /// The result of [`Effect::CommitState`].
    StateCommitted(Result<(), String>),
    /// The result of [`Effect::RunStep`], also after [`Effect::KillStep`]. A foreground tool's
    /// start step ends with `Exit::Code(0)` when the tool is ready.
    StepEnded(StepOutcome),
    /// The foreground tool has exited, after it was ready.
    ToolExited(StepOutcome),
    TargetExited,
    /// Ends the capture with the error `reason`. If `force` is set, the tool gets no time to stop.
    Interrupt {
        reason: String,
        force: bool,
    },
    /// Files could not be moved to the spool.
    FilesLost(String),
    /// This many files were moved to the spool.
    FilesSpooled(u32),
    /// The host's settings define this switch now.
    SwitchChanged(Box<Switch>),
    /// An operator has ended the retries of failed undo steps.
    AbandonUndo,
    /// A step's files did not fit in the ring buffer. The capture continues, with this warning.
    SnapshotDropped(String),
}

/// An action for the runner. Effects must be applied in order.
#[derive(Debug, Clone, PartialEq)]
pub enum Effect {
    /// Write the state to the journal, best effort. Correctness does not depend on this write.
    WriteState(Box<RunnerState>),
    /// Write the state, sync it if `sync` is set, and respond with [`Event::StateCommitted`].
    CommitState {
        state: Box<RunnerState>,
        sync: bool,
    },
    RunStep(StepId),
    /// Kill the step that is running, and its processes.
    KillStep,
    SignalTool(Signal),
    /// Kill all of the capture's processes. The foreground tool sends no `ToolExited` event.
    KillAllProcesses,
    /// Move the step's files to the spool, as `directory_name`.
    SpoolFiles {
        step: StepId,
        directory_name: String,
        is_complete: bool,
        collect: bool,
    },
    /// Delete the work directory.
    RemoveWorkDirectory,
}

#[derive(Debug, Clone)]
pub struct Lifecycle {
    plan: Plan,
    control: ControlState,
    state: RunnerState,
    activity: Activity,
    /// The foreground tool is running.
    is_tool_alive: bool,
    /// If false, the files that the tool produces from now on are marked as truncated.
    is_data_complete: bool,
    forward: forward::ForwardProgress,
    undo: undo::UndoProgress,
    retry: retry::RetryState,
    last_written_state: Option<RunnerState>,
    effects: Vec<Effect>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Activity {
    Idle,
    /// Waiting for the journal write. If it fails, `pending_undo` reverts to `previous`.
    Committing {
        step: StepId,
        previous: PendingUndo,
    },
    RunningStep {
        step: StepId,
        started_at: BootTime,
        until: BootTime,
        is_killed: bool,
    },
    Waiting {
        until: BootTime,
    },
}

impl Lifecycle {
    /// Creates the lifecycle of a new capture. The first [`Event::Tick`] starts it.
    pub fn start(plan: Plan, control: ControlState, now: BootTime) -> Self {
        let mut lifecycle = Self::new(plan, control, RunnerState::new(now), now);
        lifecycle.state.warnings = lifecycle.plan.warnings.clone();
        if now > lifecycle.plan.limits.admit_by {
            lifecycle.state.record_error("its start window had passed when the runner began");
            lifecycle.begin_undo(now);
        }
        lifecycle
    }

    /// Recovers a capture whose runner is gone. The first [`Event::Tick`] starts the undo.
    pub fn recover(plan: Plan, state: RunnerState, rebooted: bool, now: BootTime) -> Self {
        let mut lifecycle = Self::new(plan, ControlState::default(), state, now);
        if !lifecycle.state.is_closed() {
            lifecycle.begin_recovery(rebooted, now);
        } else if !lifecycle.state.is_settled() {
            (lifecycle.state.running_step, lifecycle.state.reboot_by) = (None, None);
            lifecycle.effects.push(Effect::KillAllProcesses);
            lifecycle.start_retries(now);
        }
        lifecycle
    }

    fn new(plan: Plan, control: ControlState, state: RunnerState, now: BootTime) -> Self {
        Self {
            forward: forward::ForwardProgress::new(&control, now),
            undo: undo::UndoProgress::default(),
            retry: retry::RetryState::default(),
            plan,
            control,
            state,
            activity: Activity::Idle,
            is_tool_alive: false,
            is_data_complete: true,
            last_written_state: None,
            effects: Vec::new(),
        }
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The state's `next_action_at` is the time at which the next [`Event::Tick`] is needed.
    pub fn state(&self) -> &RunnerState {
        &self.state
    }

    pub fn handle_event(&mut self, event: Event, now: BootTime) -> Vec<Effect> {
        // The last files are spooled by the same call that closes the capture.
        let is_applicable = match event {
            Event::FilesLost(_) | Event::FilesSpooled(_) | Event::SnapshotDropped(_) => true,
            Event::Tick | Event::StepEnded(_) | Event::AbandonUndo => !self.state.is_settled(),
            _ => !self.state.is_closed(),
        };
        if !is_applicable {
            return Vec::new();
        }
        match event {
            Event::Tick => {}
            Event::Control(control) => self.apply_control(control, now),
            Event::SnapshotNow => self.expedite_snapshot(now),
            Event::StateCommitted(result) => self.handle_commit_result(result, now),
            Event::StepEnded(outcome) => self.handle_step_end(&outcome, now),
            Event::ToolExited(outcome) => self.handle_tool_exit(&outcome, now),
            Event::TargetExited => self.handle_target_exit(now),
            Event::Interrupt { reason, force } => self.interrupt(&reason, force, now),
            Event::FilesLost(error) => self.state.record_error(&error),
            Event::FilesSpooled(file_count) => self.state.file_count += file_count,
            Event::SwitchChanged(switch) => {
                let is_new = self.plan.switch.as_ref() != Some(&switch);
                self.undo.corrected_switch = is_new.then_some(*switch);
            }
            Event::AbandonUndo => self.abandon_retries(),
            Event::SnapshotDropped(warning) => self.state.record_warning(&warning),
        }
        self.enforce_limits(now);
        if let Activity::Waiting { .. } = self.activity {
            self.activity = Activity::Idle;
        }
        while self.activity == Activity::Idle && !self.state.is_settled() {
            match self.state.phase {
                _ if self.state.reboot_by.is_some() => self.wait_for_reboot(now),
                Phase::Restoring => self.advance_undo(now),
                Phase::Finishing => self.advance_finish(now),
                Phase::Uploading => self.run_undo_step(self.state.failed_undos[0], now),
                _ => self.advance_forward(now),
            }
        }
        self.write_state_if_changed(now);
        std::mem::take(&mut self.effects)
    }

    fn enforce_limits(&mut self, now: BootTime) {
        let is_recording = matches!(self.state.phase, Phase::Recording | Phase::Paused);
        if is_recording && self.state.deadline.is_some_and(|deadline| deadline <= now) {
            self.state.phase = Phase::Stopping;
        }
        if self.get_step_deadline().is_some_and(|deadline| deadline <= now) {
            self.kill_step();
        }
    }

    /// Returns the time at which the running step must end.
    fn get_step_deadline(&self) -> Option<BootTime> {
        match self.activity {
            Activity::RunningStep { until, .. } if self.state.phase >= Phase::Restoring => {
                Some(until)
            }
            Activity::RunningStep { until, .. } => Some(until.min(self.state.restore_by)),
            _ => None,
        }
    }

    fn kill_step(&mut self) {
        if let Activity::RunningStep { is_killed: is_killed @ false, .. } = &mut self.activity {
            *is_killed = true;
            self.effects.push(Effect::KillStep);
        }
    }

    fn run_step(&mut self, step: StepId, now: BootTime) {
        let timeout = self.plan.get_step(step).map_or(DurationMs::ZERO, |step| step.timeout);
        self.run_step_until(step, now + timeout, now);
    }

    fn run_step_until(&mut self, step: StepId, until: BootTime, now: BootTime) {
        self.activity = Activity::RunningStep { step, started_at: now, until, is_killed: false };
        self.state.running_step = Some(step);
        self.write_state_if_changed(now);
        self.effects.push(Effect::RunStep(step));
    }

    /// Runs a step that changes the host, once the result of `add_pending_undo` is in the journal.
    fn commit_and_run_step(
        &mut self,
        step: StepId,
        add_pending_undo: impl FnOnce(&mut PendingUndo),
        now: BootTime,
    ) {
        let previous = self.state.pending_undo;
        self.state.pending_undo.is_journal_synced = true;
        add_pending_undo(&mut self.state.pending_undo);
        if self.state.pending_undo.apm {
            self.state.apm = ApmStatus::Off;
        }
        self.state.next_action_at = now;
        self.activity = Activity::Committing { step, previous };
        self.last_written_state = Some(self.state.clone());
        // One sync covers the whole plan: after a power loss, all of it is undone.
        let sync = !previous.is_journal_synced;
        self.effects.push(Effect::CommitState { state: self.state.clone().into(), sync });
    }

    fn handle_commit_result(&mut self, result: Result<(), String>, now: BootTime) {
        let Activity::Committing { step, previous } = self.activity else { return };
        self.activity = Activity::Idle;
        match result {
            Ok(()) if step == StepId::On => self.begin_undo(now),
            Ok(()) if !self.forward.is_ending_early => self.run_step(step, now),
            result => {
                self.state.pending_undo = previous;
                if !previous.apm {
                    self.state.apm = ApmStatus::Untouched;
                }
                if let Err(error) = result {
                    self.state.record_error(&format!(
                        "cannot write the journal, so {step} was not run: {error}"
                    ));
                }
                self.begin_undo(now);
            }
        }
    }

    fn handle_step_end(&mut self, outcome: &StepOutcome, now: BootTime) {
        let Activity::RunningStep { step, started_at, until, .. } = self.activity else {
            return;
        };
        let reboots = self.initiates_reboot(step, outcome);
        let outcome = &if reboots {
            StepOutcome { exit: Exit::Code(0), ..outcome.clone() }
        } else {
            outcome.clone()
        };
        outcome.parse_warnings().for_each(|warning| self.state.record_warning(warning));
        let timed_out = self.get_step_deadline().is_some_and(|deadline| deadline <= now);
        self.activity = Activity::Idle;
        self.state.running_step = None;
        let mut failure = outcome.describe_failure(step, timed_out.then(|| now.since(started_at)));
        if step == StepId::Start && timed_out && outcome.exit == Exit::Killed {
            failure =
                failure.map(|message| format!("{message} ({})", self.describe_start_timeout()));
        }
        match self.state.phase {
            Phase::Restoring | Phase::Finishing => {
                self.handle_undo_step_end(step, outcome, failure, started_at, now)
            }
            Phase::Uploading => self.handle_retry_result(step, failure.is_none(), now),
            _ => self.handle_forward_step_end(step, outcome, failure, now),
        }
        if reboots {
            self.expect_reboot(until);
        }
    }

    fn describe_start_timeout(&self) -> String {
        match self.plan.foreground.as_ref().map(|tool| &tool.ready_when) {
            Some(Some(text)) => format!("it never printed `{text}`, its `ready_when`"),
            Some(None) => "its `timeout` is too short".to_owned(),
            None => "it must exit, unless the recipe says that it `keeps_running`".to_owned(),
        }
    }

    fn spool_files(&mut self, step: StepId, is_complete: bool) {
        self.emit_spool_effect(step, is_complete, true);
    }

    fn emit_spool_effect(&mut self, step: StepId, is_complete: bool, collect: bool) {
        let directory_name = match step {
            _ if step.is_switch() => return,
            StepId::Snapshot => format!("{step}-{:03}", self.state.snapshot_count),
            StepId::Stop if self.state.stop_attempt_count > 1 => {
                format!("{step}-{}", self.state.stop_attempt_count)
            }
            // These can run many times, and no artifact may replace another.
            StepId::Pause | StepId::Resume => format!("{step}-{:03}", self.state.spool_move_count),
            _ if step.is_tool_command() => format!("{step}-{:03}", self.state.spool_move_count),
            _ => step.format_name(),
        };
        self.state.spool_move_count += 1;
        self.effects.push(Effect::SpoolFiles { step, directory_name, is_complete, collect });
    }

    fn write_state_if_changed(&mut self, now: BootTime) {
        self.state.next_action_at = match self.activity {
            Activity::Waiting { until } => until,
            Activity::RunningStep { .. } => self.get_step_deadline().unwrap_or(now),
            Activity::Idle | Activity::Committing { .. } => self.state.next_action_at,
        };
        if self.last_written_state.as_ref() != Some(&self.state) {
            self.last_written_state = Some(self.state.clone());
            self.effects.push(Effect::WriteState(self.state.clone().into()));
        }
    }
}
