//! The runner: one process per capture, which holds the journal's lock and applies the effects of
//! the lifecycle. It does not depend on the worker process, and can outlive it.

use std::{collections::VecDeque, io, process::Stdio, sync::Arc, time::Duration};

use fleetcap_protocol::{
    api::SNAPSHOT_DROPPED,
    model::{ApmStatus, BootTime, DurationMs, Phase, Timestamp},
};
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;
use walkdir::WalkDir;

use super::{
    backup,
    channel::JsonChannel,
    directory::CaptureDirectory,
    disk_monitor::DiskMonitor,
    journal::{Journal, JournalEntry},
    lifecycle::{Effect, Event, Lifecycle},
    log::CaptureLog,
    overrides,
    plan::StepId,
    ring::{InsertOutcome, RingBuffer},
    state::{KEEPALIVE_INTERVAL, RunnerState},
    steps::StepExecutor,
    switch_store,
};
use crate::os;

/// The interval between checks of the disk and the target. It also bounds how late a timer can be
/// after the host was suspended, because a sleep does not count suspended time.
const POLL_INTERVAL: DurationMs = DurationMs::from_millis(200);
const RECOVER_FLAG: &str = "--recover";
/// The only line that a supervisor may send other than a serialized control state.
pub const SNAPSHOT_NOW: &str = "snapshot";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RunnerMode {
    /// Run a journal that has just been created.
    Start,
    /// Finish a journal whose runner is gone.
    Recover,
}

/// Starts a runner and passes it the locked journal, so that the lock is never released in between.
pub fn spawn(
    directory: &CaptureDirectory,
    journal: Journal,
    mode: RunnerMode,
) -> io::Result<os::LaunchedRunner> {
    let mut command = os::build_self_command();
    command
        .args(["internal", "run"])
        .arg(directory.path())
        .args((mode == RunnerMode::Recover).then_some(RECOVER_FLAG));
    command.stderr(CaptureLog::open(directory).into_file().map_or_else(Stdio::null, Stdio::from));
    os::launch_runner(command, journal.into_file())
}

/// `args` is what follows `internal run`.
pub fn main(args: &[std::ffi::OsString]) -> io::Result<()> {
    let (directory, mode) = match args {
        [directory] => (directory, RunnerMode::Start),
        [directory, flag] if flag == RECOVER_FLAG => (directory, RunnerMode::Recover),
        _ => return Err(io::Error::other("only a worker starts a runner")),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(run(CaptureDirectory::from_path(directory.into()), mode))
}

async fn run(directory: CaptureDirectory, mode: RunnerMode) -> io::Result<()> {
    let mut termination_signals = os::TerminationSignals::listen()?;
    let (file, stream) = os::initialize_runner()?;
    let mut journal = Journal::from_locked(file);
    let contents = journal.read()?.ok_or_else(|| io::Error::other("the journal is empty"))?;
    let rebooted = !contents.last_entry.is_from_this_boot();
    let is_rebooting = contents.last_entry.is_rebooting();
    let (plan, last_entry, now) = (contents.header.plan, contents.last_entry, os::now());
    let log = Arc::new(CaptureLog::open(&directory));
    let own_process = os::find_process_id(std::process::id())
        .ok_or_else(|| io::Error::other("cannot identify its own process"))?;
    let previous_runner =
        last_entry.runner.filter(|_| !rebooted).map(|runner| (runner, last_entry.groups));
    let process_tree = os::ProcessTree::new(
        directory.path().to_string_lossy().into_owned(),
        own_process,
        previous_runner,
    )?;
    let lifecycle = match mode {
        RunnerMode::Start => Lifecycle::start(plan, contents.header.control, now),
        RunnerMode::Recover if is_rebooting => {
            log.write_line("a new runner resumes the capture after the reboot");
            Lifecycle::resume(plan, contents.header.control, last_entry.runner_state, rebooted, now)
        }
        RunnerMode::Recover => {
            log.write_line("a new runner is undoing the capture");
            Lifecycle::recover(plan, last_entry.runner_state, rebooted, now)
        }
    };
    let entry = JournalEntry {
        runner: Some(own_process),
        ..JournalEntry::without_runner(lifecycle.state().clone())
    };
    let (supervisors, mut controls) =
        SupervisorConnections::serve(&directory, stream, entry.clone());
    let mut runner = Runner {
        steps: StepExecutor::new(directory.clone(), log.clone(), process_tree),
        disk_monitor: DiskMonitor::new(&directory, &lifecycle.plan().limits),
        was_target_alive: false,
        backup: backup::open(&directory),
        directory,
        journal,
        lifecycle,
        entry,
        log,
        supervisors,
    };
    let mut events = vec![Event::Tick];
    let mut poll_at = now + POLL_INTERVAL;
    loop {
        runner.handle_events(events.into());
        if runner.lifecycle.state().is_settled() {
            runner.supervisors.flush_and_close().await;
            return Ok(());
        }
        let wake_at = runner.lifecycle.state().next_action_at.min(poll_at);
        events = tokio::select! {
            step_events = runner.steps.wait_for_events() => step_events,
            Some(event) = controls.recv() => vec![event],
            () = termination_signals.recv() => {
                // The next runner continues the retries of a failed undo step.
                if runner.lifecycle.state().is_closed() {
                    return Ok(());
                }
                vec![Event::Interrupt { reason: "it was ended on the host, by a signal to its runner".into(), force: false }]
            }
            () = sleep(wake_at.since(os::now()).into()) => vec![Event::Tick],
        };
        // The target's exit comes first, because it is why the tool exits.
        if poll_at <= os::now() || matches!(events[0], Event::ToolExited(_)) {
            events.splice(0..0, runner.poll_target_and_disk());
            events.extend(runner.read_overrides());
            poll_at = os::now() + POLL_INTERVAL;
        }
    }
}

struct Runner {
    directory: CaptureDirectory,
    journal: Journal,
    backup: Option<Journal>,
    lifecycle: Lifecycle,
    entry: JournalEntry,
    steps: StepExecutor,
    disk_monitor: DiskMonitor,
    /// The target was alive when recording began. A capture may have restarted it before that.
    was_target_alive: bool,
    log: Arc<CaptureLog>,
    supervisors: SupervisorConnections,
}

impl Runner {
    fn handle_events(&mut self, mut events: VecDeque<Event>) {
        while let Some(event) = events.pop_front() {
            for effect in self.lifecycle.handle_event(event, os::now()) {
                events.extend(self.apply_effect(effect));
            }
        }
        self.supervisors.publish_entry(&self.entry, os::now());
    }

    fn apply_effect(&mut self, effect: Effect) -> Option<Event> {
        let plan = self.lifecycle.plan();
        match effect {
            Effect::WriteState(runner_state) => drop(self.write_state(*runner_state)),
            Effect::CommitState { state, sync } => {
                let write_result = self.write_intent(*state, sync);
                return Some(Event::StateCommitted(
                    write_result.map_err(|error| error.to_string()),
                ));
            }
            Effect::RunStep(step) => {
                let start_failure =
                    self.steps.start_step(plan, step, self.lifecycle.command_argument());
                // Write the entry again, to record the step's process group.
                let _ = self.write_state(self.entry.runner_state.clone());
                return start_failure;
            }
            Effect::KillStep => return self.steps.kill_step(),
            Effect::SignalTool(signal) => self.steps.signal_tool(signal),
            Effect::KillAllProcesses => self.steps.kill_all(),
            Effect::SpoolFiles { step, directory_name, is_complete, collect } => {
                let patterns = if collect { plan.get_collect_patterns(step) } else { &[] };
                return self
                    .spool_step_files(step, patterns, &directory_name, is_complete)
                    .unwrap_or_else(|error| {
                        Some(Event::FilesLost(format!("cannot spool the files of {step}: {error}")))
                    });
            }
            Effect::RemoveWorkDirectory => self.directory.remove_scratch_directories(),
        }
        None
    }

    fn spool_step_files(
        &self,
        step: StepId,
        patterns: &[String],
        name: &str,
        is_complete: bool,
    ) -> io::Result<Option<Event>> {
        let Some(files) = self.directory.collect_step_files(step, patterns)? else {
            if !patterns.is_empty() {
                let (globs, work_files) = (patterns.join(", "), self.directory.sample_work_files());
                self.log.write_line(&format!(
                    "{step}: `collect` found no {globs} in {{work}}, which has {work_files:?}"
                ));
            }
            return Ok(None);
        };
        let Some(target) = &self.lifecycle.plan().ring else {
            let entries = WalkDir::new(&files).follow_root_links(false).into_iter().flatten();
            let file_count = entries.filter(|entry| entry.file_type().is_file()).count() as u32;
            self.directory.move_to_spool(&files, name, is_complete)?;
            return Ok(Some(Event::FilesSpooled(file_count)));
        };
        match RingBuffer::add_segment(target, &self.directory, &files, name, is_complete)? {
            InsertOutcome::Stored => {}
            InsertOutcome::Evicted => self.log.write_line(&format!(
                "the ring is full (max_ring), so it holds less than {}",
                target.retention
            )),
            InsertOutcome::Dropped(size) => {
                self.log.write_line(&format!(
                    "{name} was dropped: it has {}",
                    size.to_rounded_string()
                ));
                return Ok(Some(Event::SnapshotDropped(format!(
                    "{SNAPSHOT_DROPPED}: it does not fit in max_ring ({}); raise max_ring in \
                     worker.toml, or shorten --keep",
                    target.max_size.to_rounded_string()
                ))));
            }
        }
        Ok(None)
    }

    /// Persists everything that undoing the next step needs, even without the journal.
    fn write_intent(&mut self, runner_state: RunnerState, sync: bool) -> io::Result<()> {
        let (pending_undo, previous_pending_undo) =
            (runner_state.pending_undo, self.entry.runner_state.pending_undo);
        self.write_state(runner_state)?;
        if let Some(switch) = self
            .lifecycle
            .plan()
            .switch
            .as_ref()
            .filter(|_| pending_undo.apm && !previous_pending_undo.apm)
        {
            if let Some(app) = &switch.app {
                switch_store::add_app(self.directory.data_dir(), app)?;
            }
            if pending_undo.is_off_unconfirmed {
                switch_store::add_late_off(&self.directory, switch.app.clone())?;
            }
        }
        if sync {
            self.journal.sync(&self.directory)?;
            if let Some(journal_backup) = self.backup.as_mut().filter(|_| pending_undo.apm) {
                backup::sync(journal_backup, &self.directory)?;
            }
        }
        Ok(())
    }

    fn write_state(&mut self, runner_state: RunnerState) -> io::Result<()> {
        let previous = std::mem::replace(&mut self.entry.runner_state, runner_state);
        let runner_state = &self.entry.runner_state;
        if previous.pending_undo.is_off_unconfirmed && !runner_state.pending_undo.is_off_unconfirmed
        {
            switch_store::remove_late_off(&self.directory);
        } else if previous.pending_undo.apm
            && !runner_state.pending_undo.apm
            && runner_state.pending_undo.is_off_unconfirmed
        {
            let _ = switch_store::sync_late_off(&self.directory);
        }
        if runner_state.has_recorded && !previous.has_recorded {
            self.was_target_alive = self.lifecycle.plan().target.is_some_and(os::is_alive);
        }
        if let Some(error) = runner_state.error.as_ref().filter(|_| previous.error.is_none()) {
            self.log.write_line(&format!("failed: {error}"));
        }
        if runner_state.apm != previous.apm {
            self.log.write_line(&match runner_state.apm {
                ApmStatus::Off => "APM is now treated as off".to_owned(),
                other => format!("APM is {other}"),
            });
        }
        self.entry.reboot_deadline =
            runner_state.reboot_by.map(|deadline| Timestamp::now() + deadline.since(os::now()));
        self.entry.groups = self.steps.list_process_groups();
        self.journal.append(&self.entry)?;
        self.backup.as_mut().map_or(Ok(()), |backup| backup.append(&self.entry))
    }

    fn read_overrides(&self) -> Option<Event> {
        let runner_state = self.lifecycle.state();
        if runner_state.is_restoring_apm() {
            overrides::read_switch(&self.directory)
                .map(|switch| Event::SwitchChanged(switch.into()))
        } else {
            (runner_state.is_closed() && overrides::is_undo_abandoned(&self.directory))
                .then_some(Event::AbandonUndo)
        }
    }

    fn poll_target_and_disk(&mut self) -> Vec<Event> {
        let phase = self.lifecycle.state().phase;
        let has_exited =
            self.was_target_alive && !self.lifecycle.plan().target.is_some_and(os::is_alive);
        self.was_target_alive &= !has_exited;
        let pressure =
            if phase == Phase::Restoring { None } else { self.disk_monitor.check_pressure() };
        let pressure = pressure.map(|pressure| Event::Interrupt {
            reason: pressure.reason,
            force: pressure.is_urgent,
        });
        has_exited.then_some(Event::TargetExited).into_iter().chain(pressure).collect()
    }
}

/// Connections to the runner's supervisors: its parent process, and any that connects later. Each
/// receives the latest entry, and may send control states. A frozen supervisor blocks nothing.
struct SupervisorConnections {
    entries: watch::Sender<JournalEntry>,
    tasks: TaskTracker,
}

impl SupervisorConnections {
    fn serve(
        directory: &CaptureDirectory,
        initial_stream: os::IpcStream,
        entry: JournalEntry,
    ) -> (Self, mpsc::UnboundedReceiver<Event>) {
        let (controls, control_receiver) = mpsc::unbounded_channel();
        let (entries, entry_receiver) = watch::channel(entry);
        let tasks = TaskTracker::new();
        tasks.spawn(serve_connection(initial_stream, entry_receiver.clone(), controls.clone()));
        // Without a socket, as on a full disk, a later supervisor reads the journal.
        if let Ok(listener) = os::IpcListener::bind(directory.path()) {
            let tasks = tasks.clone();
            tokio::spawn(async move {
                while let Ok(stream) = listener.accept().await {
                    tasks.spawn(serve_connection(stream, entry_receiver.clone(), controls.clone()));
                }
            });
        }
        (Self { entries, tasks }, control_receiver)
    }

    fn publish_entry(&self, entry: &JournalEntry, now: BootTime) {
        self.entries.send_if_modified(|published| {
            let mut entry = entry.clone();
            let next_action_at = std::mem::replace(
                &mut entry.runner_state.next_action_at,
                published.runner_state.next_action_at,
            );
            let has_changed = entry != *published
                || published.runner_state.next_action_at <= now + POLL_INTERVAL
                || next_action_at < published.runner_state.next_action_at;
            if has_changed {
                entry.runner_state.next_action_at = next_action_at.min(now + KEEPALIVE_INTERVAL);
                *published = entry;
            }
            has_changed
        });
    }

    /// Waits briefly for the last entry to be sent, because its journal write may have failed.
    async fn flush_and_close(self) {
        drop(self.entries);
        self.tasks.close();
        let _ = timeout(Duration::from_millis(200), self.tasks.wait()).await;
    }
}

async fn serve_connection(
    stream: os::IpcStream,
    mut entries: watch::Receiver<JournalEntry>,
    controls: mpsc::UnboundedSender<Event>,
) -> io::Result<()> {
    let mut channel = JsonChannel::new(stream);
    entries.mark_changed();
    loop {
        tokio::select! {
            changed = entries.changed() => {
                changed.map_err(io::Error::other)?;
                let entry = entries.borrow_and_update().clone();
                channel.write_message(&entry).await?;
            }
            line = channel.read_line() => {
                let Some(line) = line? else { return Ok(()) };
                let _ = controls.send(match line.as_str() {
                    SNAPSHOT_NOW => Event::SnapshotNow,
                    control => Event::Control(serde_json::from_str(control)?),
                });
            }
        }
    }
}
