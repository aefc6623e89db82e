//! A second copy of each journal, outside the capture's directory.
//!
//! The backup distinguishes a capture whose journal was deleted or damaged from one that never
//! started, and holds everything that the undo needs.
//!
//! Invariant: the backup is synced before APM is switched off.
//! Invariant: the journal is written first, and the backup is deleted first.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use fleetcap_common::setup::{create_private_dir, sync_dir, write_private_file};
use fleetcap_protocol::model::CaptureId;

use super::{
    directory::{BACKUP_DIRECTORY, CaptureDirectory},
    journal::{self, Journal, JournalContents},
};
use crate::os;

pub(super) fn create(capture_directory: &CaptureDirectory, first_lines: &[u8]) -> io::Result<()> {
    let directory = capture_directory.data_dir().join(BACKUP_DIRECTORY);
    if !directory.is_dir() {
        create_private_dir(&directory)?;
        sync_dir(capture_directory.data_dir())?;
    }
    fs::write(capture_directory.backup_path(), first_lines)
}

/// Opens the backup for appending. Returns `None` if the capture has no readable backup.
pub(super) fn open(capture_directory: &CaptureDirectory) -> Option<Journal> {
    let file = File::options().read(true).write(true).open(capture_directory.backup_path()).ok()?;
    let mut backup = Journal::from_locked(file);
    backup.read().ok().flatten().map(|_| backup)
}

pub(super) fn sync(backup: &mut Journal, capture_directory: &CaptureDirectory) -> io::Result<()> {
    backup.sync_file()?;
    sync_dir(&capture_directory.data_dir().join(BACKUP_DIRECTORY))
}

pub fn exists(capture_directory: &CaptureDirectory) -> bool {
    capture_directory.backup_path().exists()
}

pub fn remove(capture_directory: &CaptureDirectory) {
    let _ = fs::remove_file(capture_directory.backup_path());
}

/// Calls [`restore_journal`] for every backup in `data_dir`.
pub fn restore_journals(data_dir: &Path) {
    for entry in fs::read_dir(data_dir.join(BACKUP_DIRECTORY)).into_iter().flatten().flatten() {
        if let Ok(capture) = entry.file_name().to_string_lossy().parse::<CaptureId>()
            && let Err(error) = restore_journal(&CaptureDirectory::new(data_dir, capture))
        {
            tracing::error!("cannot restore the journal of capture {capture}: {error}");
        }
    }
}

/// Rewrites a journal that is missing, unreadable or truncated, from its backup. The capture
/// fails, and the next runner undoes it.
pub fn restore_journal(capture_directory: &CaptureDirectory) -> io::Result<()> {
    if read_if_journal_is_lost(capture_directory).is_none() {
        return Ok(());
    }
    // A worker and `worker recover` may both find the loss.
    let lock = File::create(capture_directory.data_dir().join(BACKUP_DIRECTORY).join("lock"))?;
    lock.lock()?;
    let Some(JournalContents { header, mut last_entry }) =
        read_if_journal_is_lost(capture_directory)
    else {
        return Ok(());
    };
    let path = capture_directory.journal_path();
    tracing::warn!("{} is missing or damaged; restoring it from its backup", path.display());
    // A surviving runner holds the lock of the old file, which excludes no other runner.
    last_entry.runner.filter(|_| last_entry.is_from_this_boot()).map(os::kill);
    last_entry.runner_state.record_journal_loss();
    create_private_dir(capture_directory.path())?;
    if path.is_dir() {
        fs::remove_dir_all(&path)?;
    }
    write_private_file(
        &path,
        &[journal::serialize_line(&header), journal::serialize_line(&last_entry)].concat(),
    )
}

fn read_if_journal_is_lost(capture_directory: &CaptureDirectory) -> Option<JournalContents> {
    let backup =
        journal::parse_journal(&fs::read(capture_directory.backup_path()).ok()?).ok()??;
    let is_intact =
        Journal::read_unlocked(capture_directory).ok().flatten().is_some_and(|journal| {
            let runner_state = &journal.last_entry.runner_state;
            runner_state.pending_undo.is_journal_synced
                || runner_state.is_closed()
                || !backup.last_entry.runner_state.pending_undo.is_journal_synced
        });
    (!is_intact).then_some(backup)
}
