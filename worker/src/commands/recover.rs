//! `fleetcap worker recover`: undoes every abandoned capture, with no network and no worker.

use std::{io, path::Path};

use fleetcap_protocol::{
    model::{CaptureId, DurationMs, Phase},
    wire::ControlState,
};
use futures_util::future::join_all;
use tokio::sync::watch;

use crate::{
    capture::{
        backup,
        directory::CaptureDirectory,
        journal::{Journal, JournalEntry},
        state::RunnerState,
        supervisor_io::supervise_capture,
    },
    os,
};

pub enum RecoveryOutcome {
    /// The capture's runner is alive and on schedule.
    LeftRunning,
    Undone(Box<RunnerState>),
    /// A runner is still undoing the capture, and continues after this process has exited.
    Unfinished(Box<RunnerState>),
    Unreadable(io::Error),
}

/// With `include_healthy`, running captures are ended too. Returns within `timeout`.
pub async fn recover_captures(
    data_dir: &Path,
    include_healthy: bool,
    timeout: DurationMs,
) -> io::Result<Vec<(CaptureId, RecoveryOutcome)>> {
    backup::restore_journals(data_dir);
    let recover_one =
        async |(capture, directory): (CaptureId, CaptureDirectory)| match Journal::read_unlocked(
            &directory,
        ) {
            Ok(Some(contents)) if !contents.last_entry.runner_state.is_settled() => Some((
                capture,
                recover_capture(directory, contents.last_entry, include_healthy, timeout).await,
            )),
            Ok(_) => None,
            Err(error) => Some((capture, RecoveryOutcome::Unreadable(error))),
        };
    Ok(join_all(CaptureDirectory::list(data_dir)?.into_iter().map(recover_one))
        .await
        .into_iter()
        .flatten()
        .collect())
}

/// Whether any capture in `data_dir` may still have to be undone.
pub fn has_open_journal(data_dir: &Path) -> bool {
    backup::restore_journals(data_dir);
    let is_open =
        |(_, directory): &(CaptureId, CaptureDirectory)| match Journal::read_unlocked(directory) {
            Ok(contents) => {
                contents.is_some_and(|contents| !contents.last_entry.runner_state.is_settled())
            }
            Err(_) => true,
        };
    CaptureDirectory::list(data_dir).map_or(true, |directories| directories.iter().any(is_open))
}

async fn recover_capture(
    directory: CaptureDirectory,
    last_entry: JournalEntry,
    include_healthy: bool,
    timeout: DurationMs,
) -> RecoveryOutcome {
    let is_on_schedule = |runner_state: &RunnerState| {
        runner_state.phase < Phase::Restoring && os::now() < runner_state.next_action_at
    };
    let has_runner = || Journal::try_lock(&directory).is_ok_and(|lock| lock.is_none());
    let may_keep_running = !include_healthy && (has_runner() || last_entry.is_rebooting());
    if !include_healthy && has_runner() && is_on_schedule(&last_entry.runner_state) {
        return RecoveryOutcome::LeftRunning;
    }
    let is_retrying_undo = last_entry.runner_state.is_closed() && has_runner();
    if include_healthy {
        last_entry.terminate_runner();
    }
    if is_retrying_undo {
        return RecoveryOutcome::Unfinished(last_entry.runner_state.into());
    }
    let (progress, mut progress_receiver) = watch::channel(last_entry.runner_state.clone());
    // Without a stop, a capture would resume after the reboot that it requested.
    let stop = ControlState { revision: u64::MAX, stop: true, ..ControlState::default() };
    let (_control_sender, controls) =
        watch::channel(if include_healthy && last_entry.is_rebooting() {
            stop
        } else {
            ControlState::default()
        });
    let on_progress =
        |runner_state: &RunnerState| drop(progress.send_replace(runner_state.clone()));
    let settled =
        supervise_capture(directory, last_entry.runner_state, None, controls, on_progress);
    let back_on_schedule = async { progress_receiver.wait_for(is_on_schedule).await.is_ok() };
    tokio::select! {
        runner_state = settled => RecoveryOutcome::Undone(runner_state.into()),
        true = back_on_schedule, if may_keep_running => RecoveryOutcome::LeftRunning,
        () = tokio::time::sleep(timeout.max(DurationMs::from_millis(100)).into()) => {
            RecoveryOutcome::Unfinished(progress.borrow().clone().into())
        }
    }
}
