//! An operator's hold, which prevents fleetcap from switching APM on or off. It is a file in the
//! data directory, so that a runner can read it with no worker, settings or network.

use std::{fs, io, path::Path};

use fleetcap_common::setup::{ignore_not_found, write_private_file};
use fleetcap_protocol::text::truncate_text;

const HOLD_FILE: &str = "apm.hold";

pub fn read_reason(data_dir: &Path) -> Option<String> {
    let reason = fs::read(data_dir.join(HOLD_FILE)).ok()?;
    Some(truncate_text(String::from_utf8_lossy(&reason).trim(), 200))
}

pub fn create(data_dir: &Path, reason: &str) -> io::Result<()> {
    write_private_file(&data_dir.join(HOLD_FILE), reason.as_bytes())
}

/// Returns whether there was a hold.
pub fn release(data_dir: &Path) -> io::Result<bool> {
    Ok(ignore_not_found(fs::remove_file(data_dir.join(HOLD_FILE)))?.is_some())
}
