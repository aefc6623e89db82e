//! Runs the production `Supervisor` loop with a fake journal, fake runners and a fake connection.

use std::{collections::VecDeque, future::pending};

use fleetcap_protocol::{
    model::{BootTime, CaptureId},
    wire::ControlState,
};
use fleetcap_worker::{
    agent::Event,
    capture::{
        lifecycle::{self, Lifecycle},
        state::{KEEPALIVE_INTERVAL, RunnerState},
        supervisor::{ConnectionEvent, JournalStatus, Supervisor, SupervisorIo},
    },
};
use futures_util::FutureExt;

use crate::{
    host::Host,
    log_trace,
    runner::Runner,
    simulation::{InjectedBug, SharedState},
};

pub struct SupervisorTask {
    supervisor: Supervisor,
    pub io_state: IoState,
}

#[derive(Default)]
pub struct IoState {
    pub wake_at: u64,
    control: ControlState,
    is_control_changed: bool,
    is_connected: bool,
    unread_states: VecDeque<RunnerState>,
    /// Keepalives are generated on demand. One is unread if the runner has run since this time.
    next_keepalive_at: u64,
}

impl SupervisorTask {
    pub fn new(last_state: RunnerState) -> Self {
        Self { supervisor: Supervisor::new(last_state), io_state: IoState::default() }
    }

    /// Creates the task of a capture whose runner was launched at simulation time `now`.
    pub fn with_runner(control: ControlState, now: u64, clock: BootTime) -> Self {
        let mut task = Self::new(RunnerState::new(clock));
        task.supervisor.record_connection(clock);
        task.io_state.control = control;
        task.io_state.open_connection(now);
        task
    }

    /// Runs the loop until it waits, and returns whether the capture is settled.
    pub fn poll(&mut self, capture: CaptureId, host: &mut Host, shared: &mut SharedState) -> bool {
        let mut io = FakeSupervisorIo { capture, state: &mut self.io_state, host, shared };
        self.supervisor.run_until_settled(&mut io).now_or_never().is_some()
    }
}

impl IoState {
    pub fn set_control(&mut self, control: ControlState) {
        (self.control, self.is_control_changed, self.wake_at) = (control, true, 0);
    }

    /// Receives `state`, which the runner sent at simulation time `sent_at` and host time `clock`.
    pub fn receive_state(&mut self, mut state: RunnerState, sent_at: u64, clock: BootTime) {
        if self.is_connected {
            state.next_action_at = state.next_action_at.min(clock + KEEPALIVE_INTERVAL);
            self.unread_states.push_back(state);
            (self.next_keepalive_at, self.wake_at) = (sent_at + 1, 0);
        }
    }

    pub fn close_connection(&mut self) {
        (self.is_connected, self.wake_at) = (false, 0);
    }

    fn open_connection(&mut self, now: u64) {
        self.unread_states.clear();
        (self.is_connected, self.is_control_changed, self.next_keepalive_at) = (true, true, now);
    }
}

struct FakeSupervisorIo<'a> {
    capture: CaptureId,
    state: &'a mut IoState,
    host: &'a mut Host,
    shared: &'a mut SharedState,
}

impl FakeSupervisorIo<'_> {
    fn receive_keepalive(&mut self) {
        let Some(runner) = self.host.runners.get(&self.capture) else { return };
        let now = self.shared.now;
        let last_ran_at = if now < runner.frozen_until { runner.frozen_since } else { now };
        if self.state.next_keepalive_at <= last_ran_at
            && let Some(state) = runner.published_state.clone()
        {
            self.state.receive_state(state, last_ran_at, self.host.read_clock(last_ran_at));
        }
    }
}

impl SupervisorIo for FakeSupervisorIo<'_> {
    type JournalLock = ();

    fn read_clock(&self) -> BootTime {
        self.host.read_clock(self.shared.now)
    }

    fn open_journal(&mut self) -> Option<JournalStatus<()>> {
        let (boot_id, state) = self.host.capture_directories[&self.capture].journal.last()?;
        Some(JournalStatus {
            lock: (!self.host.runners.contains_key(&self.capture)).then_some(()),
            last_state: (**state).clone(),
            is_from_this_boot: *boot_id == self.host.boot_id,
        })
    }

    fn start_runner(&mut self, (): ()) -> bool {
        log_trace!(self.shared, "{}: a new runner takes over {}", self.host.name, self.capture);
        let JournalStatus { last_state, is_from_this_boot, .. } = self.open_journal().unwrap();
        let plan = self.host.capture_directories[&self.capture].plan.clone();
        let lifecycle = Lifecycle::recover(plan, last_state, !is_from_this_boot, self.read_clock());
        self.host.runners.insert(self.capture, Runner::new(lifecycle));
        self.state.open_connection(self.shared.now);
        true
    }

    async fn connect(&mut self) -> bool {
        self.state.open_connection(self.shared.now);
        true
    }

    fn kill_runner(&mut self) -> bool {
        if self.shared.injected_bug == Some(InjectedBug::NeverKillFrozenRunners) {
            return false;
        }
        log_trace!(self.shared, "{}: kills the runner of {}", self.host.name, self.capture);
        self.host.remove_runner(self.capture);
        self.state.close_connection();
        true
    }

    async fn send_control(&mut self) {
        if let Some(runner) = self.host.runners.get_mut(&self.capture) {
            runner.inbox.push_back(lifecycle::Event::Control(self.state.control.clone()));
        }
    }

    async fn wait_for_event(&mut self, deadline: BootTime) -> ConnectionEvent {
        self.receive_keepalive();
        if let Some(state) = self.state.unread_states.pop_front() {
            return ConnectionEvent::StateReceived(state);
        }
        if !self.state.is_connected {
            return ConnectionEvent::Closed;
        }
        if std::mem::take(&mut self.state.is_control_changed) {
            return ConnectionEvent::ControlChanged;
        }
        // A frozen runner sends a keepalive when it resumes.
        let resumes_at = self.host.read_clock(self.host.runners[&self.capture].frozen_until);
        if self.read_clock() < resumes_at {
            self.sleep_until(deadline.min(resumes_at)).await;
        }
        self.sleep_until(deadline).await;
        ConnectionEvent::TimedOut
    }

    async fn sleep_until(&mut self, deadline: BootTime) {
        if self.read_clock() < deadline {
            self.state.wake_at = self.host.to_simulation_time(deadline);
            pending().await
        }
    }

    fn report_progress(&mut self, runner_state: &RunnerState) {
        let event = Event::Progress(self.capture, runner_state.clone().into());
        self.host.worker_mut().inbox.push_back(event);
    }
}
