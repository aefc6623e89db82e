//! The kernel's files of `name value` lines, such as `/proc/PID/status` and `/proc/meminfo`.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

#[derive(Default)]
pub struct ProcTable(String);

impl ProcTable {
    pub fn read(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::from_file(File::open(path)?)
    }

    pub fn from_file(file: impl Read) -> io::Result<Self> {
        const MAX_FILE_BYTES: u64 = 1 << 20;
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
        Ok(Self(String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// Parses a file that contains only one number.
    pub fn parse_single_number(&self) -> Option<u64> {
        self.0.trim().parse().ok()
    }

    pub fn read_status(pid: u32) -> io::Result<Self> {
        Self::read(format!("/proc/{pid}/status"))
    }

    pub fn get_tokens(&self, name: &str) -> impl Iterator<Item = &str> {
        let values = self.0.lines().find_map(|line| {
            let (key, values) = line.split_once([':', ' '])?;
            (key == name).then_some(values)
        });
        values.unwrap_or_default().split_whitespace()
    }

    pub fn count_lines_with_prefix(&self, prefix: &str) -> usize {
        self.0.lines().filter(|line| line.starts_with(prefix)).count()
    }

    pub fn get_numbers(&self, name: &str) -> impl Iterator<Item = u64> {
        self.get_tokens(name).map_while(|token| token.parse().ok())
    }

    pub fn get_number(&self, name: &str) -> Option<u64> {
        self.get_numbers(name).next()
    }

    /// Returns the value of the line `name`, converted from kibibytes to bytes.
    pub fn get_size_bytes(&self, name: &str) -> Option<u64> {
        self.get_number(name).map(|kibibytes| kibibytes * 1024)
    }

    /// Returns the pid in the process's own PID namespace, from a status file.
    pub fn get_namespace_pid(&self) -> Option<u64> {
        self.get_numbers("NSpid").last().or_else(|| self.get_number("Pid"))
    }

    /// Returns the effective id in the `Uid` or `Gid` line of a status file.
    pub fn get_effective_id(&self, name: &str) -> Option<u32> {
        self.get_numbers(name).nth(1).map(|id| id as u32)
    }
}
