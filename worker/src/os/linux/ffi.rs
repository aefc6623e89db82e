//! The system calls for which rustix has no safe wrapper.

// Each call writes only to a local variable of the type that its manual page specifies.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use tokio::io::{Interest, unix::AsyncFd};

/// Returns the CPU time of all threads that `pid` has had, with nanosecond precision.
pub fn read_process_cpu_time(pid: u32) -> Option<Duration> {
    let (pid, mut clock, mut time) = (pid.try_into().ok()?, 0, libc::timespec::default());
    let succeeded = unsafe {
        libc::clock_getcpuclockid(pid, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    succeeded.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Returns the wait status of a process that has been reaped. It requires Linux 6.15.
pub fn read_pidfd_wait_status(pidfd: BorrowedFd<'_>) -> Option<i32> {
    let exit_mask = u64::from(libc::PIDFD_INFO_EXIT);
    let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
    info.mask = exit_mask;
    let result = unsafe { libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut info) };
    (result == 0 && info.mask & exit_mask != 0).then_some(info.exit_code)
}

/// Registers `pidfd` with the tokio runtime. An `OwnedFd` stays open, as the call requires.
pub fn register_pidfd(pidfd: OwnedFd) -> Option<AsyncFd<OwnedFd>> {
    unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }.ok()
}
