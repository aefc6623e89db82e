//! Finds the `hs_err` file that a JVM writes when it crashes.

use std::{
    ffi::OsString,
    fs,
    io::Read,
    os::fd::OwnedFd,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use super::{
    root::{ProcessRoot, open_child_handle, open_handle, open_regular_file},
    status::ProcTable,
};

/// The header and the crashed thread's stack come first.
const MAX_READ_BYTES: u64 = 256 << 10;
/// A container's JVM has the same pid after each restart, so an older file is from another process.
const MAX_FILE_AGE: Duration = Duration::from_secs(120);

/// The directories and file names that the JVM tries, in order. The directories are opened in
/// advance, because a container's mounts cannot be resolved after its last process has exited.
pub struct JvmCrashLog(Vec<(OwnedFd, OsString)>);

impl JvmCrashLog {
    pub fn locate(pid: u32) -> Self {
        let namespace_pid = ProcTable::read_status(pid).unwrap_or_default().get_namespace_pid();
        let command_line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let command_line = String::from_utf8_lossy(&command_line);
        let configured_path =
            command_line.rsplit('\0').find_map(|argument| argument.strip_prefix("-XX:ErrorFile="));
        let open_directory = |template: &str| {
            let path = PathBuf::from(template.replace("%p", &namespace_pid?.to_string()));
            let working_directory = format!("/proc/{pid}/cwd");
            let directory = match path.parent()? {
                parent if parent.as_os_str().is_empty() => open_handle(working_directory),
                parent => {
                    let parent = fs::read_link(working_directory).ok()?.join(parent);
                    ProcessRoot::from_pid(pid).ok()?.resolve_path(&parent)
                }
            };
            Some((directory.ok()?, path.file_name()?.to_owned()))
        };
        let templates =
            configured_path.into_iter().chain(["hs_err_pid%p.log", "/tmp/hs_err_pid%p.log"]);
        Self(templates.filter_map(open_directory).collect())
    }

    pub fn read(&self) -> Option<String> {
        self.0.iter().find_map(|(directory, name)| {
            let file = open_regular_file(&open_child_handle(directory, name).ok()?).ok()?;
            let modified_at = file.metadata().ok()?.modified().ok()?;
            let mut bytes = Vec::new();
            file.take(MAX_READ_BYTES).read_to_end(&mut bytes).ok()?;
            (modified_at + MAX_FILE_AGE > SystemTime::now())
                .then(|| String::from_utf8_lossy_owned(bytes))
        })
    }
}
