//! Reads the memory of a running process. Values can change between two reads.

use std::{fs::File, os::unix::fs::FileExt};

use anyhow::{Context, Result};

pub struct ProcessMemory(File);

impl ProcessMemory {
    pub fn open(pid: u32) -> Result<Self> {
        File::open(format!("/proc/{pid}/mem")).map(Self).with_context(|| {
            format!(
                "the worker may not read the memory of process {pid}; run it as root or with \
                 CAP_SYS_PTRACE"
            )
        })
    }

    /// Returns at most `max_size` bytes, and fewer if the mapped memory ends before.
    pub fn read_bytes(&self, address: u64, max_size: usize) -> Vec<u8> {
        let mut bytes = vec![0; max_size];
        let size = self.0.read_at(&mut bytes, address).unwrap_or(0);
        bytes.truncate(size);
        bytes
    }

    pub fn read_u32(&self, address: u64) -> Option<u32> {
        self.read_array(address).map(u32::from_ne_bytes)
    }

    pub fn read_u64(&self, address: u64) -> Option<u64> {
        self.read_array(address).map(u64::from_ne_bytes)
    }

    fn read_array<const SIZE: usize>(&self, address: u64) -> Option<[u8; SIZE]> {
        let mut bytes = [0; SIZE];
        self.0.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    }
}
