//! Tests of the lifecycle against a fake host, in virtual time.

use std::collections::{BTreeSet, HashMap, VecDeque};

use fleetcap_protocol::{model::CaptureState, wire::StartCondition};

use super::*;
use crate::capture::plan::{Foreground, Limits, Setup, Step, Switch};

const fn secs(seconds: u64) -> DurationMs {
    DurationMs::from_secs(seconds)
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Hangs,
    Fails,
    /// Exits 0.
    DoesNothing,
}

/// What a capture may change.
#[derive(Debug, Clone, Default, PartialEq)]
struct HostState {
    is_apm_on: bool,
    applied_setups: BTreeSet<usize>,
    is_tracing: bool,
}

#[derive(Default)]
struct FakeHost {
    plan: Plan,
    state: HostState,
    now: BootTime,
    lifecycle: Option<Lifecycle>,
    faults: HashMap<String, Fault>,
    is_disk_full: bool,
    written_state: Option<RunnerState>,
    synced_state: Option<RunnerState>,
    effect_count: usize,
    crash_after: Option<usize>,
    executed_steps: Vec<String>,
    spooled_steps: Vec<(String, bool)>,
}

impl FakeHost {
    fn with_apm(is_apm_on: bool) -> Self {
        let step = Step { command: vec!["tool".into()], timeout: secs(60), ..Step::default() };
        let setup = Setup { run: step.clone(), undo: Some(step.clone()) };
        let switch = Switch {
            is_on: step.clone(),
            off: step.clone(),
            on: step.clone(),
            settle_period: secs(15),
            ..Switch::default()
        };
        let plan = Plan {
            switch: Some(switch),
            checks: vec![step.clone()],
            setups: vec![setup.clone(), setup],
            start: Some(step.clone()),
            snapshot: Some(Step { timeout: secs(600), ..step.clone() }),
            pause: Some(step.clone()),
            resume: Some(step.clone()),
            stop: step.clone(),
            finish: vec![step],
            limits: Limits {
                stop_timeout: secs(30),
                max_duration: secs(3600),
                ..Limits::default()
            },
            ..Plan::default()
        };
        Self { plan, state: HostState { is_apm_on, ..HostState::default() }, ..Self::default() }
    }

    fn with_fault(mut self, step: StepId, fault: Fault) -> Self {
        self.faults.insert(step.to_string(), fault);
        self
    }

    fn start(mut self) -> Self {
        self.written_state = Some(RunnerState::new(self.now));
        self.lifecycle = Some(Lifecycle::start(self.plan.clone(), build_control(1), self.now));
        self.send_event(Event::Tick);
        self
    }

    fn recover(&mut self, lost_power: bool) {
        let surviving_state =
            if lost_power { self.synced_state.clone() } else { self.written_state.clone() };
        let runner_state = surviving_state.unwrap_or(RunnerState::new(self.now));
        self.crash_after = None;
        self.lifecycle =
            Some(Lifecycle::recover(self.plan.clone(), runner_state, lost_power, self.now));
        self.send_event(Event::Tick);
    }

    fn advance_time(&mut self, duration: DurationMs) {
        let end = self.now + duration;
        while let Some(next_action_at) = self
            .lifecycle
            .as_ref()
            .map(Lifecycle::state)
            .filter(|runner_state| !runner_state.is_closed())
            .map(|runner_state| runner_state.next_action_at)
            && next_action_at <= end
        {
            self.now = self.now.max(next_action_at);
            self.send_event(Event::Tick);
        }
        self.now = end;
    }

    fn send_event(&mut self, event: Event) {
        let mut events = VecDeque::from([event]);
        while let (Some(event), Some(lifecycle)) = (events.pop_front(), &mut self.lifecycle) {
            for effect in lifecycle.handle_event(event, self.now) {
                if self.crash_after == Some(self.effect_count) {
                    self.lifecycle = None;
                    return;
                }
                self.effect_count += 1;
                events.extend(self.apply_effect(effect));
            }
        }
    }

    fn apply_effect(&mut self, effect: Effect) -> Option<Event> {
        match effect {
            Effect::WriteState(runner_state) if !self.is_disk_full => {
                self.written_state = Some(*runner_state)
            }
            Effect::CommitState { .. } if self.is_disk_full => {
                return Some(Event::StateCommitted(Err("full".into())));
            }
            Effect::CommitState { state, sync } => {
                self.synced_state = sync.then(|| *state.clone()).or(self.synced_state.take());
                self.written_state = Some(*state);
                return Some(Event::StateCommitted(Ok(())));
            }
            Effect::RunStep(step) => {
                return self.run_step(step).map(|code| Event::StepEnded(Exit::Code(code).into()));
            }
            Effect::KillStep => return Some(Event::StepEnded(Exit::Killed.into())),
            Effect::SpoolFiles { directory_name, is_complete, .. } => {
                self.spooled_steps.push((directory_name, is_complete))
            }
            _ => {}
        }
        None
    }

    fn run_step(&mut self, step: StepId) -> Option<i32> {
        self.executed_steps.push(step.to_string());
        match self.faults.get(&step.to_string()) {
            Some(Fault::Hangs) => return None,
            Some(Fault::Fails) => return Some(7),
            Some(Fault::DoesNothing) => return Some(0),
            None => {}
        }
        match step {
            StepId::Probe => return Some((!self.state.is_apm_on).into()),
            StepId::Off | StepId::On => self.state.is_apm_on = step == StepId::On,
            StepId::Setup(index) => drop(self.state.applied_setups.insert(index)),
            StepId::Undo(index) => drop(self.state.applied_setups.remove(&index)),
            StepId::Start | StepId::Stop => self.state.is_tracing = step == StepId::Start,
            _ => {}
        }
        Some(0)
    }

    fn runner_state(&self) -> &RunnerState {
        self.lifecycle.as_ref().unwrap().state()
    }

    fn get_outcome(&self) -> (CaptureState, ApmStatus) {
        (self.runner_state().to_capture_state(), self.runner_state().apm)
    }

    fn count_runs(&self, step: StepId) -> usize {
        self.executed_steps.iter().filter(|name| **name == step.to_string()).count()
    }
}

fn build_control(revision: u64) -> ControlState {
    ControlState { revision, duration: secs(60), ..ControlState::default() }
}

#[test]
fn steps_run_in_order_and_are_undone_in_reverse() {
    let mut host = FakeHost::with_apm(true).start();
    host.advance_time(secs(60));
    assert_eq!(
        host.executed_steps.join(" "),
        "check apm.is_on apm.off apm.is_on setup setup-2 start snapshot stop undo-2 undo apm.on \
         apm.is_on finish"
    );
    assert_eq!(host.get_outcome(), (CaptureState::Succeeded, ApmStatus::Restored));
}

#[test]
fn a_crash_after_any_effect_leaves_the_host_as_it_was_found() {
    for (apm_on, lost_power) in [(true, false), (true, true), (false, false), (false, true)] {
        let mut reference_host = FakeHost::with_apm(apm_on).start();
        reference_host.advance_time(secs(60));
        for effect in 0..reference_host.effect_count {
            let mut host =
                FakeHost { crash_after: Some(effect), ..FakeHost::with_apm(apm_on) }.start();
            host.advance_time(secs(60));
            host.recover(lost_power);
            host.advance_time(secs(60));
            assert_eq!(
                host.state,
                FakeHost::with_apm(apm_on).state,
                "APM on: {apm_on}, effect {effect}"
            );
            assert!(host.runner_state().is_closed() && host.count_runs(StepId::Start) <= 1);
        }
    }
}

#[test]
fn any_failed_or_hung_step_restores_apm_and_fails_the_capture() {
    use StepId::*;
    for step in
        [Check(0), Off, Setup(0), Setup(1), Start, Snapshot, Stop, Undo(1), Undo(0), Finish(0)]
    {
        for fault in [Fault::Fails, Fault::Hangs] {
            let mut host = FakeHost::with_apm(true).with_fault(step, fault).start();
            host.advance_time(secs(200));
            assert!(host.state.is_apm_on, "{step}");
            assert_eq!(host.runner_state().to_capture_state(), CaptureState::Failed, "{step}");
            assert!(
                host.runner_state().error.as_ref().unwrap().contains(&step.to_string()),
                "{step}"
            );
        }
    }
}

#[test]
fn a_hung_stop_is_ended_at_the_stop_timeout_and_its_files_are_truncated() {
    let mut host = FakeHost::with_apm(true).with_fault(StepId::Stop, Fault::Hangs).start();
    host.advance_time(secs(89));
    assert!(!host.state.is_apm_on);
    host.advance_time(secs(1));
    assert!(host.state.is_apm_on);
    assert!(
        host.spooled_steps.contains(&("snapshot-001".into(), true))
            && host.spooled_steps.contains(&("stop".into(), false))
    );
}

#[test]
fn a_stop_delayed_by_a_hung_snapshot_is_retried_after_apm_is_restored() {
    let mut host = FakeHost::with_apm(true)
        .with_fault(StepId::Snapshot, Fault::Hangs)
        .with_fault(StepId::Stop, Fault::Hangs)
        .start();
    host.advance_time(DurationMs::from_millis(90_499));
    host.faults.clear();
    host.advance_time(DurationMs::from_millis(1));
    assert!(host.executed_steps.join(" ").contains("stop undo-2 undo apm.on apm.is_on stop"));
    assert_eq!(host.state, FakeHost::with_apm(true).state);
}

#[test]
fn only_a_probe_makes_apm_restored_and_on_is_repeated_until_then() {
    let mut host = FakeHost::with_apm(true).with_fault(StepId::On, Fault::DoesNothing).start();
    host.advance_time(secs(3600));
    assert_eq!(host.get_outcome(), (CaptureState::Running, ApmStatus::Off));
    assert!(host.runner_state().holds_resources());
    host.faults.clear();
    host.advance_time(secs(30));
    assert_eq!(host.get_outcome(), (CaptureState::Succeeded, ApmStatus::Restored));
}

#[test]
fn an_unknown_probe_rejects_a_capture_but_never_prevents_on() {
    let rejected = FakeHost::with_apm(true).with_fault(StepId::Probe, Fault::Fails).start();
    assert_eq!(rejected.get_outcome(), (CaptureState::Failed, ApmStatus::Untouched));
    assert_eq!(rejected.count_runs(StepId::Off), 0);

    let mut host = FakeHost::with_apm(true).start().with_fault(StepId::Probe, Fault::Hangs);
    host.advance_time(secs(60));
    assert!(host.state.is_apm_on);
    assert_eq!(host.runner_state().apm, ApmStatus::Off);
}

#[test]
fn an_off_that_takes_effect_after_on_is_undone_again() {
    let mut host = FakeHost::with_apm(true).with_fault(StepId::Off, Fault::Hangs).start();
    host.advance_time(secs(70));
    host.state.is_apm_on = false;
    host.advance_time(secs(1));
    assert!(host.state.is_apm_on);
    host.advance_time(secs(5));
    assert_eq!(host.get_outcome(), (CaptureState::Failed, ApmStatus::Restored));
}

#[test]
fn a_probe_from_before_a_freeze_does_not_end_the_settle_period() {
    let mut host = FakeHost::with_apm(true).with_fault(StepId::Off, Fault::Hangs).start();
    host.advance_time(secs(70));
    host = host.with_fault(StepId::Probe, Fault::Hangs);
    host.advance_time(secs(1));
    host.faults.clear();
    (host.now, host.state.is_apm_on) = (host.now + secs(30), false);
    host.send_event(Event::StepEnded(Exit::Code(0).into()));
    host.advance_time(secs(5));
    assert!(host.state.is_apm_on);
}

#[test]
fn a_full_disk_prevents_every_change_and_no_undo() {
    let rejected = FakeHost { is_disk_full: true, ..FakeHost::with_apm(true) }.start();
    assert_eq!(rejected.executed_steps, ["check", "apm.is_on"]);
    assert_eq!(rejected.get_outcome(), (CaptureState::Failed, ApmStatus::Untouched));

    let mut host = FakeHost { is_disk_full: true, ..FakeHost::with_apm(true).start() };
    host.advance_time(secs(60));
    assert_eq!(host.state, FakeHost::with_apm(true).state);
}

#[test]
fn an_extension_is_capped_and_an_older_revision_is_ignored() {
    let mut host = FakeHost::with_apm(true).start();
    host.send_event(Event::Control(ControlState { duration: secs(7200), ..build_control(3) }));
    host.send_event(Event::Control(ControlState { stop: true, ..build_control(2) }));
    host.advance_time(secs(3599));
    assert!(host.state.is_tracing);
    host.advance_time(secs(1));
    assert_eq!(host.get_outcome(), (CaptureState::Succeeded, ApmStatus::Restored));
}

#[test]
fn periodic_snapshots_skip_a_pause_and_the_deadline() {
    let mut host = FakeHost::with_apm(true);
    host.plan.limits.snapshot_interval = Some(secs(10));
    let mut host = host.start();
    host.advance_time(secs(15));
    host.send_event(Event::Control(ControlState { paused: true, ..build_control(2) }));
    host.advance_time(secs(30));
    assert_eq!(
        (
            host.runner_state().phase,
            host.runner_state().snapshot_count,
            host.runner_state().applied_revision
        ),
        (Phase::Paused, 1, 2)
    );
    host.send_event(Event::Control(build_control(3)));
    host.advance_time(secs(15));
    // At 10 s, on resuming, at 50 s, and the last one.
    assert_eq!(host.runner_state().snapshot_count, 4);
}

#[test]
fn a_prepared_capture_times_out_at_the_start_barrier() {
    let mut host = FakeHost::with_apm(true);
    host.lifecycle = Some(Lifecycle::start(
        host.plan.clone(),
        ControlState { start_condition: StartCondition::Deferred, ..build_control(1) },
        host.now,
    ));
    host.advance_time(secs(59));
    assert_eq!((host.runner_state().phase, host.state.is_apm_on), (Phase::Ready, false));
    host.advance_time(secs(1));
    assert_eq!(
        (host.state.clone(), host.count_runs(StepId::Start)),
        (FakeHost::with_apm(true).state, 0)
    );
}

#[test]
fn a_foreground_tool_must_exit_when_it_is_signalled() {
    for (exit, state) in [
        (Some(Exit::Interrupted), CaptureState::Succeeded),
        (Some(Exit::Code(1)), CaptureState::Failed),
        (None, CaptureState::Failed),
    ] {
        let mut host = FakeHost::with_apm(true);
        host.plan.foreground =
            Some(Foreground { ready_when: None, stop_signal: Some(Signal::Interrupt) });
        host.plan.stop = Step::default();
        let mut host = host.start();
        host.advance_time(secs(61));
        assert_eq!(host.runner_state().phase, Phase::Stopping);
        exit.into_iter().for_each(|exit| host.send_event(Event::ToolExited(exit.into())));
        host.advance_time(secs(29));
        assert_eq!(host.get_outcome(), (state, ApmStatus::Restored));
        assert!(host.spooled_steps.contains(&("stop".into(), state == CaptureState::Succeeded)));
    }
}
