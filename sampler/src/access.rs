//! Determines whether the kernel permits this process to sample, and explains a denial.

use std::{fs, io};

use rustix::{io::Errno, thread::CapabilitySet};

use crate::{event::EventKind, proc_files, syscall::PerfEvent};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// Whether time in the kernel can be sampled. Off-CPU stacks also require this.
    pub kernel_frames: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AccessError {
    #[error(
        "perf_event_open is denied, because kernel.perf_event_paranoid is {level} and the worker \
         lacks CAP_SYS_ADMIN; set kernel.perf_event_paranoid to 2, or grant that capability"
    )]
    Paranoid { level: i32 },
    #[error(
        "perf_event_open is denied by a seccomp filter; in a container, add the capability \
         PERFMON, and in a systemd unit, add perf_event_open to SystemCallFilter"
    )]
    Seccomp,
    #[error(
        "perf_event_open is not available, because the kernel lacks CONFIG_PERF_EVENTS or a \
         sandbox does not implement it"
    )]
    Unsupported,
    #[error(
        "perf_event_open failed: {reason}; check that no SELinux or AppArmor policy denies it to \
         the worker"
    )]
    Other { reason: String },
}

/// Opens and closes a sampling event on the calling thread.
pub fn check_access() -> Result<Access, AccessError> {
    const PERIOD_NS: u64 = 1_000_000_000;
    let open_event = |includes_kernel| {
        PerfEvent::open(EventKind::Cpu.build_attributes(PERIOD_NS, includes_kernel), 0, None)
    };
    if open_event(true).is_ok() {
        return Ok(Access { kernel_frames: true });
    }
    match open_event(false) {
        Ok(_) => Ok(Access { kernel_frames: false }),
        Err(error) => Err(Restrictions::read().explain_error(&error)),
    }
}

struct Restrictions {
    /// `None` if the kernel has no perf events.
    paranoid_level: Option<i32>,
    has_seccomp_filter: bool,
    has_admin_capability: bool,
}

impl Restrictions {
    fn read() -> Self {
        let level = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").ok();
        let seccomp_mode = proc_files::read_status_field(std::process::id(), "Seccomp");
        Self {
            paranoid_level: level.and_then(|level| level.trim().parse().ok()),
            has_seccomp_filter: seccomp_mode.as_deref() == Some("2"),
            has_admin_capability: rustix::thread::capabilities(None)
                .is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN)),
        }
    }

    /// The kernel's own checks return `EACCES`. Seccomp filters return `EPERM` or `ENOSYS`.
    fn explain_error(&self, error: &io::Error) -> AccessError {
        match (Errno::from_io_error(error), self.paranoid_level) {
            (_, None) => AccessError::Unsupported,
            (Some(Errno::ACCESS), Some(level @ 3..)) if !self.has_admin_capability => {
                AccessError::Paranoid { level }
            }
            (Some(Errno::PERM | Errno::NOSYS), _) if self.has_seccomp_filter => {
                AccessError::Seccomp
            }
            (Some(Errno::NOSYS | Errno::NODEV | Errno::NOENT), _) => AccessError::Unsupported,
            _ => AccessError::Other { reason: error.to_string() },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn denial_is_attributed_to_its_cause() {
        let other = AccessError::Other { reason: io::Error::from(Errno::ACCESS).to_string() };
        for (errno, paranoid_level, has_seccomp_filter, expected_error) in [
            (Errno::ACCESS, Some(4), true, AccessError::Paranoid { level: 4 }),
            (Errno::PERM, Some(4), true, AccessError::Seccomp),
            (Errno::NOSYS, Some(2), true, AccessError::Seccomp),
            (Errno::NOSYS, None, true, AccessError::Unsupported),
            (Errno::ACCESS, Some(2), true, other),
        ] {
            let restrictions =
                Restrictions { paranoid_level, has_seccomp_filter, has_admin_capability: false };
            assert_eq!(restrictions.explain_error(&errno.into()), expected_error);
        }
    }
}
