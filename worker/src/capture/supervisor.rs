//! Supervises a capture's runner from another process, until the capture is settled.
//!
//! The worker and `recover` use this for both new and abandoned captures. If the journal is
//! unlocked, it starts a runner. Otherwise it connects to the runner, and kills it if it freezes.
//!
//! Invariant: all I/O and clock reads go through [`SupervisorIo`], so the simulation runs this loop.

use fleetcap_protocol::model::{BootTime, DurationMs};

use super::state::{KEEPALIVE_INTERVAL, RunnerState};

const MIN_RETRY_DELAY: DurationMs = DurationMs::from_millis(10);
const MAX_RETRY_DELAY: DurationMs = DurationMs::from_millis(500);

/// A supervisor's interface to one capture's journal and runner.
pub trait SupervisorIo {
    type JournalLock;

    fn read_clock(&self) -> BootTime;
    /// Returns `None` if the journal is unreadable.
    fn open_journal(&mut self) -> Option<JournalStatus<Self::JournalLock>>;
    /// Starts a runner that undoes the capture, and returns whether it is now connected.
    fn start_runner(&mut self, lock: Self::JournalLock) -> bool;
    /// Returns whether the runner that holds the journal's lock is now connected.
    fn connect(&mut self) -> impl Future<Output = bool>;
    /// Kills the runner of the latest entry, and returns whether it was alive and not yet killed.
    fn kill_runner(&mut self) -> bool;
    /// Sends the latest control state to the connected runner.
    fn send_control(&mut self) -> impl Future<Output = ()>;
    /// Returns unread states before a timeout, because this process may be the one that was frozen.
    fn wait_for_event(&mut self, deadline: BootTime) -> impl Future<Output = ConnectionEvent>;
    fn sleep_until(&mut self, deadline: BootTime) -> impl Future<Output = ()>;
    fn report_progress(&mut self, runner_state: &RunnerState);
}

pub struct JournalStatus<Lock> {
    /// `None` if a runner holds the lock.
    pub lock: Option<Lock>,
    pub last_state: RunnerState,
    pub is_from_this_boot: bool,
}

pub enum ConnectionEvent {
    StateReceived(RunnerState),
    /// The connection is new, or the control state has changed since it was sent.
    ControlChanged,
    Closed,
    TimedOut,
}

pub struct Supervisor {
    last_state: RunnerState,
    is_connected: bool,
    /// The time at which the runner counts as frozen, unless it sends a state before.
    liveness_deadline: BootTime,
    /// The number of runners that were killed as frozen.
    replacement_count: u32,
    /// The earliest time of the next attempt to start, connect to or kill a runner.
    retry_at: BootTime,
    retry_delay: DurationMs,
}

impl Supervisor {
    /// Creates a supervisor that first has to connect to a runner, or start one.
    pub fn new(last_state: RunnerState) -> Self {
        Self {
            last_state,
            is_connected: false,
            liveness_deadline: BootTime(u64::MAX),
            replacement_count: 0,
            retry_at: BootTime(0),
            retry_delay: MIN_RETRY_DELAY,
        }
    }

    /// Records a connection to a runner. From `now` on, it must send keepalives.
    pub fn record_connection(&mut self, now: BootTime) {
        let first_keepalive = RunnerState::new(now + KEEPALIVE_INTERVAL);
        let deadline = first_keepalive.compute_liveness_deadline(self.replacement_count);
        self.liveness_deadline = self.liveness_deadline.min(deadline);
        self.is_connected = true;
    }

    /// Returns the capture's state once it is settled. This method is cancel-safe if `io` is.
    pub async fn run_until_settled(&mut self, io: &mut impl SupervisorIo) -> RunnerState {
        while !self.last_state.is_settled() {
            if self.is_connected {
                self.monitor_runner(io).await;
            } else {
                io.sleep_until(self.retry_at).await;
                self.connect_or_start_runner(io).await;
            }
        }
        self.last_state.clone()
    }

    async fn monitor_runner(&mut self, io: &mut impl SupervisorIo) {
        match io.wait_for_event(self.liveness_deadline.max(self.retry_at)).await {
            ConnectionEvent::StateReceived(state) => self.record_state(state, true, io),
            ConnectionEvent::ControlChanged => io.send_control().await,
            ConnectionEvent::Closed => self.is_connected = false,
            ConnectionEvent::TimedOut => {
                self.schedule_retry(io.read_clock());
                self.try_kill_runner(io);
            }
        }
    }

    async fn connect_or_start_runner(&mut self, io: &mut impl SupervisorIo) {
        let now = io.read_clock();
        self.schedule_retry(now);
        let Some(journal) = io.open_journal() else { return };
        self.record_state(journal.last_state, journal.is_from_this_boot, io);
        match journal.lock {
            _ if self.last_state.is_settled() => {}
            Some(lock) => {
                self.liveness_deadline = BootTime(u64::MAX);
                if io.start_runner(lock) {
                    self.record_connection(io.read_clock());
                }
            }
            None => {
                if self.liveness_deadline > now {
                    // A runner without a socket is supervised by polling its journal.
                    self.retry_at = self.retry_at.min(self.liveness_deadline);
                } else if self.try_kill_runner(io) {
                    return;
                }
                if io.connect().await {
                    self.record_connection(io.read_clock());
                }
            }
        }
    }

    /// A state from an earlier boot has no deadline, because its times are from another clock.
    fn record_state(
        &mut self,
        state: RunnerState,
        is_from_this_boot: bool,
        io: &mut impl SupervisorIo,
    ) {
        self.liveness_deadline = match is_from_this_boot {
            true => state.compute_liveness_deadline(self.replacement_count),
            false => BootTime(u64::MAX),
        };
        io.report_progress(&state);
        self.last_state = state;
    }

    /// Returns whether a runner was killed. Its replacement gets a longer grace period.
    fn try_kill_runner(&mut self, io: &mut impl SupervisorIo) -> bool {
        let is_killed = io.kill_runner();
        if is_killed {
            self.replacement_count += 1;
            self.is_connected = false;
            (self.retry_at, self.retry_delay) = (io.read_clock(), MIN_RETRY_DELAY);
        }
        is_killed
    }

    fn schedule_retry(&mut self, now: BootTime) {
        self.retry_at = now + self.retry_delay;
        self.retry_delay = (self.retry_delay * 2).min(MAX_RETRY_DELAY);
    }
}
