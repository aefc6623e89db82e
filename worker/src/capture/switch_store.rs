//! APM switch state that persists after the captures that used the switches are deleted.
//!
//! ```text
//! switches/DIGEST    the name of an app whose switch a capture has changed, or found off
//! late-offs/ID       an `apm.off` of capture ID that no probe has seen take effect
//! ```
//!
//! Invariant: both are written before `apm.off` runs. Every later update is a deletion, which
//! also works on a full disk.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use fleetcap_common::setup::{create_private_dir, sync_dir, write_private_file};
use fleetcap_protocol::model::{BootTime, CaptureId, Digest, DurationMs, Timestamp};
use serde::{Deserialize, Serialize};

use super::directory::{CaptureDirectory, LATE_OFF_DIRECTORY};
use crate::os;

/// How long an `apm.off` that no probe saw take effect may still be the cause of an off state.
pub const LATE_OFF_WINDOW: DurationMs = DurationMs::from_secs(600);

#[derive(Debug, Clone, PartialEq)]
pub struct LateOff {
    pub capture: CaptureId,
    /// `None` is the switch of the whole host.
    pub app: Option<String>,
    pub expires_at: BootTime,
}

#[derive(Serialize, Deserialize)]
struct StoredLateOff {
    app: Option<String>,
    #[serde(rename = "boot")]
    boot_id: String,
    expires_at: BootTime,
    /// `expires_at` as wall-clock time, because the boot clock resets on a reboot.
    calendar_expires_at: Timestamp,
}

fn get_switch_path(data_dir: &Path, app: &str) -> PathBuf {
    data_dir.join("switches").join(Digest::from_content(app.as_bytes()).to_string())
}

fn list_paths(directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn add_app(data_dir: &Path, app: &str) -> io::Result<()> {
    let path = get_switch_path(data_dir, app);
    if path.exists() {
        return Ok(());
    }
    create_private_dir(&data_dir.join("switches"))?;
    write_private_file(&path, app.as_bytes())
}

/// The apps whose switches a capture has ever changed, or found off.
pub fn list_apps(data_dir: &Path) -> Vec<String> {
    let read_app = |path: PathBuf| {
        fs::read_to_string(&path).ok().filter(|app| get_switch_path(data_dir, app) == path)
    };
    list_paths(data_dir.join("switches")).filter_map(read_app).collect()
}

pub fn remove_app(data_dir: &Path, app: &str) -> io::Result<()> {
    fs::remove_file(get_switch_path(data_dir, app))
}

pub(super) fn add_late_off(
    capture_directory: &CaptureDirectory,
    app: Option<String>,
) -> io::Result<()> {
    let late_off = StoredLateOff {
        app,
        boot_id: os::get_boot_id().to_owned(),
        expires_at: os::now() + LATE_OFF_WINDOW,
        calendar_expires_at: Timestamp::now() + LATE_OFF_WINDOW,
    };
    create_private_dir(&capture_directory.data_dir().join(LATE_OFF_DIRECTORY))?;
    fs::write(capture_directory.late_off_path(), serde_json::to_vec(&late_off)?)
}

/// Makes the record durable, for when the journal no longer covers the `off`.
pub(super) fn sync_late_off(capture_directory: &CaptureDirectory) -> io::Result<()> {
    let path = capture_directory.late_off_path();
    fs::File::options().write(true).open(&path)?.sync_all()?;
    path.ancestors().skip(1).take(2).try_for_each(sync_dir)
}

pub fn remove_late_off(capture_directory: &CaptureDirectory) {
    let _ = fs::remove_file(capture_directory.late_off_path());
}

pub fn list_late_offs(data_dir: &Path) -> Vec<LateOff> {
    let read_late_off = |path: PathBuf| {
        let stored: StoredLateOff = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
        let remaining = stored.calendar_expires_at.since(Timestamp::now()).min(LATE_OFF_WINDOW);
        let expires_at = match stored.boot_id == os::get_boot_id() {
            true => stored.expires_at,
            false if remaining > DurationMs::ZERO => os::now() + remaining,
            false => BootTime(0),
        };
        let capture = path.file_name()?.to_str()?.parse().ok()?;
        Some(LateOff { capture, app: stored.app, expires_at })
    };
    list_paths(data_dir.join(LATE_OFF_DIRECTORY)).filter_map(read_late_off).collect()
}
