//! Resolves paths in the root file system of another process.
//!
//! Invariant: no symlink or `..` escapes the process's root. The kernel would resolve a symlink
//! under `/proc/PID/root` against the worker's root, so each path component is opened separately.
//! `openat2` could do that, but the 4.18 kernels still in service lack it.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::ffi::{OsStrExt, OsStringExt},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{FileType, Mode, OFlags, fstat, open, openat, readlinkat},
    io::Errno,
};

pub struct ProcessRoot(OwnedFd);

impl ProcessRoot {
    pub fn from_pid(pid: u32) -> io::Result<Self> {
        Ok(Self(open_handle(format!("/proc/{pid}/root"))?))
    }

    /// Returns an `O_PATH` handle to `path`, which does not open the file for reading or writing.
    pub fn resolve_path(&self, path: &Path) -> io::Result<OwnedFd> {
        const MAX_SYMLINKS: usize = 40;
        let reverse_components =
            |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut pending_components, mut resolved_handles, mut symlink_count) =
            (reverse_components(path), Vec::<OwnedFd>::new(), 0);
        while let Some(component) = pending_components.pop() {
            match component.as_bytes() {
                b"/" => resolved_handles.clear(),
                b"." => {}
                b".." => drop(resolved_handles.pop()),
                _ => {
                    let next =
                        open_child_handle(resolved_handles.last().unwrap_or(&self.0), &component)?;
                    if FileType::from_raw_mode(fstat(&next)?.st_mode) != FileType::Symlink {
                        resolved_handles.push(next);
                        continue;
                    }
                    symlink_count += 1;
                    if symlink_count > MAX_SYMLINKS {
                        return Err(Errno::LOOP.into());
                    }
                    let link = OsString::from_vec(readlinkat(&next, "", Vec::new())?.into_bytes());
                    pending_components.extend(reverse_components(link.as_ref()));
                }
            }
        }
        resolved_handles.pop().map_or_else(|| self.0.try_clone(), Ok)
    }
}

/// Opens the regular file at `path` in the root file system of `pid`.
pub fn open_process_file(pid: u32, path: &Path) -> io::Result<File> {
    open_regular_file(&ProcessRoot::from_pid(pid)?.resolve_path(path)?)
}

pub fn format_access_error(pid: u32) -> String {
    format!(
        "cannot access /proc/{pid}; run the worker as root or as the app's user. In a container \
         it needs the host's PID namespace and CAP_SYS_PTRACE"
    )
}

/// Opens `handle` if it is a regular file. Opening a device or a pipe could have side effects.
pub fn open_regular_file(handle: &OwnedFd) -> io::Result<File> {
    if FileType::from_raw_mode(fstat(handle)?.st_mode) != FileType::RegularFile {
        return Err(io::Error::other("not a regular file"));
    }
    File::open(format_handle_path(handle))
}

/// Returns an `O_PATH` handle to `name` in `directory`, without following a symlink.
pub fn open_child_handle(directory: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
    Ok(openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
}

pub fn open_handle(path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    Ok(open(path.as_ref(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// Returns a short path to the file of `handle`, valid while `handle` is open.
pub fn format_handle_path(handle: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
}

/// Returns the process's temporary directory, as a path under its root.
pub fn find_temp_directory(pid: u32) -> io::Result<PathBuf> {
    let environment = fs::read(format!("/proc/{pid}/environ"))?;
    let configured =
        environment.split(|&byte| byte == 0).find_map(|entry| entry.strip_prefix(b"TMPDIR="));
    let directory = Path::new(OsStr::from_bytes(
        configured.filter(|value| !value.is_empty()).unwrap_or(b"/tmp"),
    ));
    if directory.is_absolute() {
        return Ok(directory.to_owned());
    }
    Ok(fs::read_link(format!("/proc/{pid}/cwd"))?.join(directory))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_and_parents_stay_inside_the_root() {
        let outside = tempfile::tempdir().unwrap();
        let inside = outside.path().join("root");
        fs::create_dir_all(inside.join("var/tmp")).unwrap();
        fs::write(inside.join("var/tmp/file"), "inside").unwrap();
        fs::write(outside.path().join("file"), "outside").unwrap();
        symlink("/var/tmp", inside.join("absolute")).unwrap();
        symlink("../../../var/./tmp", inside.join("var/relative")).unwrap();
        symlink(outside.path(), inside.join("escape")).unwrap();
        symlink("loop", inside.join("loop")).unwrap();
        let root = ProcessRoot(open_handle(&inside).unwrap());
        let read_file =
            |path: &str| fs::read_to_string(format_handle_path(&root.resolve_path(path.as_ref())?));

        assert_eq!(read_file("/absolute/file").unwrap(), "inside");
        assert_eq!(read_file("/var/relative/file").unwrap(), "inside");
        for path in ["/../file", "/escape/file", "/loop"] {
            assert!(read_file(path).is_err(), "{path}");
        }
    }
}
