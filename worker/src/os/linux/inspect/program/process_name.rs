//! Distinguishes the name that a process was started under from a title that it gave itself.
//!
//! A title replaces `comm`, `argv` or both, and often repeats the command line.
//!
//! Invariant: a name is the name of a file that was executed, and never part of a title.

use std::{
    env,
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::super::root::ProcessRoot;

/// The length in bytes to which the kernel truncates `comm`.
const COMM_LENGTH: usize = 15;
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Returns the full file name of the executable, link or script of which `comm` is the prefix.
pub fn find_process_name<'a>(
    comm: &str,
    executable: Option<&'a str>,
    arguments: &'a [String],
    is_title: bool,
) -> Option<&'a str> {
    let prefix = comm.trim_end_matches(char::REPLACEMENT_CHARACTER);
    let matches_comm =
        |name: &&str| *name == comm || comm.len() >= COMM_LENGTH && name.starts_with(prefix);
    // A script's path follows its interpreter and at most one option.
    let paths = arguments.iter().take(3).enumerate();
    let paths = paths.filter(|(index, path)| !is_title && (*index == 0 || path.contains('/')));
    let file_names = paths.filter_map(|(_, path)| path.rsplit('/').next());
    executable.into_iter().chain(file_names).find(matches_comm)
}

/// Whether `argv0` is a title, and not the path or command that started the process.
pub fn is_title(pid: u32, argv0: &str, executable_path: Option<&Path>) -> bool {
    let path = Path::new(argv0);
    // A link such as `venv/bin/python` leads to `python3.13`.
    let has_executable_name = (path.file_name().zip(executable_path.and_then(Path::file_name)))
        .is_some_and(|(name, executable_name)| {
            executable_name.as_bytes().starts_with(name.as_bytes())
        });
    if executable_path == Some(path) {
        return false;
    }
    // The file may be gone after a deployment, so a plain path is accepted without a lookup.
    let is_plain = !argv0.contains([' ', ':', '=']);
    if is_plain && (has_executable_name || argv0.starts_with(['/', '.'])) {
        return false;
    }
    let root = ProcessRoot::from_pid(pid).or_else(|_| ProcessRoot::from_pid(std::process::id()));
    let exists = |path: PathBuf| root.as_ref().is_ok_and(|root| root.resolve_path(&path).is_ok());
    if argv0.contains('/') {
        let directory = fs::read_link(format!("/proc/{pid}/cwd")).unwrap_or_default();
        return !exists(directory.join(path));
    }
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let path_variable =
        environment.split(|&byte| byte == 0).find_map(|entry| entry.strip_prefix(b"PATH="));
    let mut directories = env::split_paths(OsStr::from_bytes(path_variable.unwrap_or_default()))
        .chain(env::split_paths(DEFAULT_PATH))
        .chain(executable_path.and_then(Path::parent).map(Path::to_owned));
    !directories.any(|directory| exists(directory.join(path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_truncated_comm_is_completed_and_a_title_is_not_a_name() {
        for (comm, executable, command_line, is_title, expected_name) in [
            ("checkout-servic", "checkout-service", "", false, Some("checkout-service")),
            (
                "nightly-reports",
                "bash",
                "bash|/opt/nightly-reports.sh",
                false,
                Some("nightly-reports.sh"),
            ),
            ("sh", "dash", "sh|shop", false, Some("sh")),
            ("checkout-servic", "node", "checkout-service --key=secret", true, None),
            ("secret", "node", "secret", true, None),
            ("secret", "python3.11", "python3|web.py|secret", false, None),
        ] {
            let arguments: Vec<String> = command_line.split('|').map(String::from).collect();
            let name = find_process_name(comm, Some(executable), &arguments, is_title);
            assert_eq!(name, expected_name, "{command_line}");
        }
    }
}
