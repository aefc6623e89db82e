//! A private directory in a target's file system, for files that the target itself must write.
//!
//! Invariant: its location is persisted before it is created, so it can be removed after any crash.
//! Invariant: it is created, read and removed with only the permissions of the target's user.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::{fd::OwnedFd, unix::fs::DirBuilderExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use fleetcap_common::setup::{ignore_not_found, write_private_file};
use fleetcap_protocol::model::ProcessId;
use rustix::fs::{AtFlags, fstat, fstatfs, unlinkat};
use serde::{Deserialize, Serialize};

use super::{
    root::{
        ProcessRoot, find_temp_directory, format_access_error, format_handle_path,
        open_child_handle, open_handle, open_regular_file,
    },
    user::User,
};
use crate::os::{get_disk_space, is_alive};

const LOCATION_FILE_NAME: &str = "dropbox.json";

/// The directory is removed on drop, even if the target and its container no longer exist.
pub struct StagingDirectory {
    location: StagingLocation,
    parent: OwnedFd,
}

#[derive(Serialize, Deserialize)]
struct StagingLocation {
    /// The parent directory, in the target's mount namespace.
    parent: PathBuf,
    name: String,
    user: User,
}

/// The file system that contains a directory.
pub struct Volume {
    pub free_bytes: u64,
    /// Whether this is a tmpfs, whose files count toward the writer's memory usage.
    pub is_in_memory: bool,
    pub device: u64,
}

impl StagingDirectory {
    /// Chooses a location in `parent`, or by default in the target's temporary directory, and
    /// persists it in `work_directory`.
    pub fn plan_location(
        target: ProcessId,
        parent: Option<&Path>,
        name: String,
        work_directory: &Path,
    ) -> Result<()> {
        let pid = target.pid;
        let temp_directory = find_temp_directory(pid).with_context(|| format_access_error(pid))?;
        let parent = parent.map_or(temp_directory, |parent| Path::new("/").join(parent));
        let location = StagingLocation { parent, name, user: User::from_pid(pid)? };
        Ok(write_private_file(
            &work_directory.join(LOCATION_FILE_NAME),
            &serde_json::to_vec(&location)?,
        )?)
    }

    pub fn create(target: ProcessId, work_directory: &Path) -> Result<Self> {
        let location: StagingLocation =
            serde_json::from_slice(&fs::read(work_directory.join(LOCATION_FILE_NAME))?)?;
        let root =
            ProcessRoot::from_pid(target.pid).with_context(|| format_access_error(target.pid))?;
        let result = location.user.impersonate(|| {
            let parent = root.resolve_path(&location.parent)?;
            DirBuilder::new()
                .mode(0o700)
                .create(format_handle_path(&parent).join(&location.name))?;
            Ok(parent)
        });
        let parent = result.with_context(|| {
            format!(
                "the app's user cannot create a directory in {}; specify a writable directory \
                 with --set folder=PATH",
                location.parent.display()
            )
        })?;
        Ok(Self { location, parent })
    }

    /// Removes the directory whose location is persisted in `work_directory`, if it exists.
    pub fn remove(target: ProcessId, work_directory: &Path) -> Result<()> {
        let Some(json) = ignore_not_found(fs::read(work_directory.join(LOCATION_FILE_NAME)))?
        else {
            return Ok(());
        };
        let location: StagingLocation = serde_json::from_slice(&json)?;
        // An exited target's files are either on the host or were deleted with its container.
        let root = ProcessRoot::from_pid(target.pid).ok().filter(|_| is_alive(target));
        let root = root.map_or_else(
            || ProcessRoot::from_pid(1).or_else(|_| ProcessRoot::from_pid(std::process::id())),
            Ok,
        )?;
        let result =
            root.resolve_path(&location.parent).and_then(|parent| location.remove_from(&parent));
        let path = location.parent.join(&location.name);
        ignore_not_found(result)
            .map(drop)
            .with_context(|| format!("cannot remove {}", path.display()))
    }

    /// Returns the path at which the target should write `file_name`.
    pub fn get_file_path(&self, file_name: &str) -> String {
        self.location.parent.join(&self.location.name).join(file_name).display().to_string()
    }

    /// Creates `file_name` for the target to read.
    pub fn write_file(&self, file_name: &str, contents: &str) -> io::Result<()> {
        self.location.user.impersonate(|| {
            let directory = open_child_handle(&self.parent, self.location.name.as_ref())?;
            let mut file = File::create_new(format_handle_path(&directory).join(file_name))?;
            file.write_all(contents.as_bytes())
        })
    }

    pub fn read_volume(&self) -> io::Result<Volume> {
        Volume::from_handle(&self.parent)
    }

    /// Moves `file_name` into `directory`. The file is copied and unlinked, because the target
    /// could still write to the original.
    pub fn move_file_out(&self, file_name: &str, directory: &Path) -> Result<PathBuf> {
        let destination = directory.join(file_name);
        io::copy(&mut self.take_file(file_name)?, &mut File::create(&destination)?)?;
        Ok(destination)
    }

    /// Opens and unlinks `file_name`.
    pub fn take_file(&self, file_name: &str) -> Result<File> {
        let result = self.location.user.impersonate(|| {
            let directory = open_child_handle(&self.parent, self.location.name.as_ref())?;
            let source = open_regular_file(&open_child_handle(&directory, file_name.as_ref())?)?;
            unlinkat(&directory, file_name, AtFlags::empty())?;
            Ok(source)
        });
        result.with_context(|| format!("the app did not write {}", self.get_file_path(file_name)))
    }
}

impl Drop for StagingDirectory {
    fn drop(&mut self) {
        // The recipe's undo retries the removal, and reports a failure.
        let _ = self.location.remove_from(&self.parent);
    }
}

impl StagingLocation {
    fn remove_from(&self, parent: &OwnedFd) -> io::Result<()> {
        let path = format_handle_path(parent).join(&self.name);
        // Check existence first: a user without search permission cannot have created the
        // directory.
        fs::symlink_metadata(&path)?;
        self.user.impersonate(|| fs::remove_dir_all(path))
    }
}

impl Volume {
    pub fn from_path(directory: &Path) -> io::Result<Self> {
        Self::from_handle(&open_handle(directory)?)
    }

    fn from_handle(directory: &OwnedFd) -> io::Result<Self> {
        Ok(Self {
            free_bytes: get_disk_space(&format_handle_path(directory))?.free.0,
            is_in_memory: i128::from(fstatfs(directory)?.f_type) == i128::from(libc::TMPFS_MAGIC),
            device: fstat(directory)?.st_dev,
        })
    }
}
