//! Host information: the boot clock, boot id, host name and disk space.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path, sync::LazyLock};

use fleetcap_protocol::model::{BootTime, ByteSize};
use rustix::time::{ClockId, clock_gettime};

pub fn now() -> BootTime {
    let time = clock_gettime(ClockId::Boottime);
    BootTime(time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000)
}

pub fn get_boot_id() -> &'static str {
    static BOOT_ID: LazyLock<String> = LazyLock::new(|| {
        let id = fs::read_to_string("/proc/sys/kernel/random/boot_id");
        id.expect("fleetcap needs /proc to be mounted").trim().to_owned()
    });
    &BOOT_ID
}

pub fn get_host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Raises this process's soft limit on open files to the hard limit.
pub fn raise_open_file_limit() {
    use rustix::process::{Resource::Nofile, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Nofile).maximum;
    let _ = setrlimit(Nofile, Rlimit { current: maximum, maximum });
}

/// Returns whether only the owner can read or write `path`.
pub fn is_private(path: &Path) -> io::Result<bool> {
    Ok(fs::metadata(path)?.mode() & 0o066 == 0)
}

/// Returns an identifier that differs between a directory and any copy of it.
pub fn get_directory_identity(path: &Path) -> io::Result<String> {
    let metadata = fs::metadata(path)?;
    Ok(format!("{}:{}", metadata.dev(), metadata.ino()))
}

#[derive(Debug, Clone, Copy)]
pub struct DiskSpace {
    pub free: ByteSize,
    pub total: ByteSize,
}

pub fn get_disk_space(path: &Path) -> io::Result<DiskSpace> {
    let disk = rustix::fs::statvfs(path)?;
    Ok(DiskSpace {
        free: ByteSize(disk.f_bavail * disk.f_frsize),
        total: ByteSize(disk.f_blocks * disk.f_frsize),
    })
}

/// Returns the CPU time that the calling thread has used.
pub fn read_thread_cpu_time() -> std::time::Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
