//! A directory that a target process owns. It stays accessible after the target's container is gone.
//!
//! Invariant: it is accessed with only the permissions of the target's user.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File},
    io,
    os::fd::OwnedFd,
    path::Path,
};

use super::{
    root::{ProcessRoot, format_handle_path, open_child_handle, open_regular_file},
    user::User,
};

pub struct ForeignDirectory {
    parent: OwnedFd,
    name: OsString,
    user: User,
}

impl ForeignDirectory {
    /// `path` is in the root file system of `pid`.
    pub fn open(pid: u32, path: &Path) -> io::Result<Self> {
        let (parent, name) =
            path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidFilename)?;
        let parent = ProcessRoot::from_pid(pid)?.resolve_path(parent)?;
        Ok(Self { parent, name: name.to_owned(), user: User::from_pid(pid)? })
    }

    pub fn list_file_names(&self) -> io::Result<Vec<OsString>> {
        self.access(|directory| {
            let entries = fs::read_dir(format_handle_path(directory))?;
            entries.map(|entry| Ok(entry?.file_name())).collect()
        })
    }

    pub fn open_file(&self, name: &OsStr) -> io::Result<File> {
        self.access(|directory| open_regular_file(&open_child_handle(directory, name)?))
    }

    pub fn remove_file(&self, name: &OsStr) -> io::Result<()> {
        self.access(|directory| fs::remove_file(format_handle_path(directory).join(name)))
    }

    /// Fails unless the directory is empty.
    pub fn remove(&self) -> io::Result<()> {
        self.user.impersonate(|| fs::remove_dir(format_handle_path(&self.parent).join(&self.name)))
    }

    fn access<T: Send>(
        &self,
        operation: impl FnOnce(&OwnedFd) -> io::Result<T> + Send,
    ) -> io::Result<T> {
        self.user.impersonate(|| operation(&open_child_handle(&self.parent, &self.name)?))
    }
}
