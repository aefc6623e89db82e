//! The production [`SupervisorIo`]: the journal file, runner processes and their sockets.

use std::io;

use fleetcap_protocol::{
    model::{BootTime, DurationMs, ProcessId},
    wire::ControlState,
};
use tokio::{sync::watch, time::sleep};

use super::{
    backup,
    channel::JsonChannel,
    directory::CaptureDirectory,
    journal::{Journal, JournalEntry},
    runner::{self, RunnerMode},
    state::RunnerState,
    supervisor::{ConnectionEvent, JournalStatus, Supervisor, SupervisorIo},
};
use crate::os;

/// Before a timeout is reported, the runtime gets this long to notice unread entries.
const MIN_SLEEP: DurationMs = DurationMs::from_millis(10);
/// Sleeping does not count time that the host spends suspended, so no sleep is longer than this.
const MAX_SLEEP: DurationMs = DurationMs::from_millis(250);

/// Supervises the capture in `directory` until it is settled. `launched` is the runner of a new
/// capture. Each runner that connects is sent the latest value of `controls`.
pub async fn supervise_capture(
    directory: CaptureDirectory,
    last_state: RunnerState,
    launched: Option<os::LaunchedRunner>,
    controls: watch::Receiver<ControlState>,
    on_progress: impl FnMut(&RunnerState),
) -> RunnerState {
    let mut supervisor = Supervisor::new(last_state);
    let mut io = SystemSupervisorIo {
        directory,
        runner: None,
        killed_runner: None,
        channel: None,
        controls,
        on_progress,
    };
    if let Some(launched) = launched {
        io.register_runner(launched);
        supervisor.record_connection(os::now());
    }
    supervisor.run_until_settled(&mut io).await
}

struct SystemSupervisorIo<F> {
    directory: CaptureDirectory,
    /// The process that was launched last, or that wrote the latest entry of this boot.
    runner: Option<ProcessId>,
    /// A killed runner holds the lock until it has exited, and must not count as frozen again.
    killed_runner: Option<ProcessId>,
    channel: Option<JsonChannel>,
    controls: watch::Receiver<ControlState>,
    on_progress: F,
}

impl<F> SystemSupervisorIo<F> {
    fn register_runner(&mut self, launched: os::LaunchedRunner) {
        self.runner = launched.process;
        self.open_channel(launched.stream);
    }

    fn open_channel(&mut self, stream: os::IpcStream) {
        self.channel = Some(JsonChannel::new(stream));
        self.controls.mark_changed();
    }

    fn lock_and_read_journal(&self) -> io::Result<(Option<Journal>, JournalEntry)> {
        backup::restore_journal(&self.directory)?;
        let lock = Journal::try_lock(&self.directory)?;
        let contents = Journal::read_unlocked(&self.directory)?
            .ok_or_else(|| io::Error::other("its journal is empty"))?;
        Ok((lock, contents.last_entry))
    }

    fn log_error(&self, error: &io::Error) {
        tracing::error!("cannot undo {}: {error}", self.directory.path().display());
    }
}

impl<F: FnMut(&RunnerState)> SupervisorIo for SystemSupervisorIo<F> {
    type JournalLock = Journal;

    fn read_clock(&self) -> BootTime {
        os::now()
    }

    fn open_journal(&mut self) -> Option<JournalStatus<Journal>> {
        self.channel = None;
        let (lock, entry) =
            self.lock_and_read_journal().inspect_err(|error| self.log_error(error)).ok()?;
        let is_from_this_boot = entry.is_from_this_boot();
        self.runner = entry.runner.filter(|_| is_from_this_boot);
        Some(JournalStatus { lock, last_state: entry.runner_state, is_from_this_boot })
    }

    fn start_runner(&mut self, lock: Journal) -> bool {
        let path = self.directory.path().display();
        tracing::warn!("{path} has no runner; starting one to undo it");
        runner::spawn(&self.directory, lock, RunnerMode::Recover)
            .map(|launched| self.register_runner(launched))
            .inspect_err(|error| self.log_error(error))
            .is_ok()
    }

    async fn connect(&mut self) -> bool {
        os::connect(self.directory.path()).await.map(|stream| self.open_channel(stream)).is_ok()
    }

    fn kill_runner(&mut self) -> bool {
        let is_killed = self.runner != self.killed_runner && self.runner.is_some_and(os::kill);
        if is_killed {
            self.killed_runner = self.runner;
            let path = self.directory.path().display();
            tracing::warn!("the runner of {path} froze, and was killed");
        }
        is_killed
    }

    async fn send_control(&mut self) {
        let control = self.controls.borrow_and_update().clone();
        if let Some(channel) = &mut self.channel {
            // If the runner has exited, its final entries must still be read.
            let _ = channel.write_message(&control).await;
        }
    }

    async fn wait_for_event(&mut self, deadline: BootTime) -> ConnectionEvent {
        let Some(channel) = &mut self.channel else { return ConnectionEvent::Closed };
        loop {
            let remaining_time = deadline.since(os::now());
            tokio::select! {
                biased;
                entry = channel.read_message::<JournalEntry>() => {
                    let Ok(Some(entry)) = entry else { return ConnectionEvent::Closed };
                    self.runner = entry.runner;
                    return ConnectionEvent::StateReceived(entry.runner_state);
                }
                Ok(()) = self.controls.changed() => return ConnectionEvent::ControlChanged,
                () = sleep(remaining_time.clamp(MIN_SLEEP, MAX_SLEEP).into()) => {
                    if remaining_time == DurationMs::ZERO {
                        return ConnectionEvent::TimedOut;
                    }
                }
            }
        }
    }

    async fn sleep_until(&mut self, deadline: BootTime) {
        let remaining_time = deadline.since(os::now());
        if remaining_time > DurationMs::ZERO {
            sleep(remaining_time.into()).await;
        }
    }

    fn report_progress(&mut self, runner_state: &RunnerState) {
        (self.on_progress)(runner_state);
    }
}
