//! What the caller decides: which processes are sampled, their names, and access to their files.

use std::{fs::File, io, path::Path};

/// Opens the regular file at `path` in the root file system of `pid`.
pub type OpenFile = fn(pid: u32, path: &Path) -> io::Result<File>;

/// How a process that has inherited events came to run its current program.
#[derive(Clone, Debug)]
pub enum ProcessOrigin {
    /// It was listed under this name, or is a fork of a sampled process that has it.
    Fork(String),
    /// It executed a file with this name, which the kernel truncates to 15 bytes.
    Exec(String),
}

/// The methods are called on the sampler's thread. While they block, samples may be lost.
pub trait ProcessInspector: Send + Sync {
    /// Lists the pid and name of each live process to sample. It is called periodically.
    /// Processes are attached in this order, until the descriptor budget is exhausted.
    fn list_processes(&self) -> Vec<(u32, String)>;

    /// Returns the name of a process that was listed, was forked or has executed a program, and may
    /// have exited since.
    /// For `None`, its samples are dropped unread, and its events are removed.
    /// `parent_pid` is the process that forked it, or `pid` if it was listed.
    fn identify_process(&self, pid: u32, origin: &ProcessOrigin, parent_pid: u32)
    -> Option<String>;
}
