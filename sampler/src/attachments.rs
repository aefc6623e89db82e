//! The events that are open on threads. New threads and child processes inherit them.
//!
//! An inherited event needs a ring buffer for each CPU, so an attachment has one event for each CPU
//! and kind.
//!
//! Invariant: attachments never use the descriptors that are reserved for ELF files and the output.

use std::{f64::consts::GOLDEN_RATIO, fs, io};

use rustc_hash::FxHashMap;
use rustix::process::{Resource, getrlimit};

use crate::{
    event::{EventKind, build_dummy_attributes},
    ring_buffers::RingBuffers,
    short_tasks::PeriodController,
    syscall::PerfEvent,
};

/// Bounds the kernel memory of one session's events.
const MAX_DESCRIPTOR_COUNT: u64 = 65_536;
/// A session uses at most the host's free file handles divided by this, so apps can open files.
const FREE_HANDLE_DIVISOR: u64 = 4;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AttachmentId(u64);

pub struct Attachment {
    pub pid: u32,
    /// The thread on which the events were opened.
    pub tid: u32,
    pub has_exited: bool,
    /// The current period of the CPU events of `tid`. Inherited events keep their initial period.
    pub period_ns: u64,
    pub controller: PeriodController,
    /// Sampled CPU time that has not yet amounted to a nominal period. It starts at a different
    /// fraction of one for each thread, so that the rounding errors of many threads cancel.
    pub remainder_ns: u64,
    /// Whether to replace the attachment, which is the only way to remove inherited events.
    pub is_stale: bool,
    events: Vec<(u64, EventKind, PerfEvent)>,
    /// If all of a thread's events are inherited, the kernel may swap them with a child's at a
    /// context switch. After that child's exit, `set_period` would have no effect.
    _uninherited_event: PerfEvent,
}

impl Attachment {
    pub fn set_period(&mut self, period_ns: u64) {
        for (_, _, event) in self.events.iter().filter(|(_, kind, _)| *kind == EventKind::Cpu) {
            // It fails only for an invalid period.
            let _ = event.set_period(period_ns);
        }
        self.period_ns = period_ns;
    }
}

#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    #[error(
        "the limit of {limit} open files is too low for {descriptor_count} descriptors per thread; \
         raise the worker's LimitNOFILE or `ulimit -n`"
    )]
    DescriptorLimit { limit: u64, descriptor_count: usize },
    #[error(
        "the sampler's budget of {budget} descriptors (at most {MAX_DESCRIPTOR_COUNT}, and 1/\
         {FREE_HANDLE_DIVISOR} of the free handles in fs.file-nr) is exhausted at \
         {descriptor_count} per thread; select fewer processes with --app"
    )]
    HostBudget { budget: usize, descriptor_count: usize },
    #[error(
        "perf_event_open is not permitted for the process; run the worker as root, as the app's \
         user, or with CAP_PERFMON and CAP_SYS_PTRACE"
    )]
    PermissionDenied,
    #[error("the thread has exited")]
    Exited,
    #[error("perf_event_open failed: {0}")]
    Other(io::Error),
}

impl From<io::Error> for AttachError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::PermissionDenied => Self::PermissionDenied,
            _ if error.raw_os_error() == Some(rustix::io::Errno::SRCH.raw_os_error()) => {
                Self::Exited
            }
            _ => Self::Other(error),
        }
    }
}

pub struct Attachments {
    kinds: Vec<EventKind>,
    nominal_period_ns: u64,
    includes_kernel: bool,
    descriptor_limit: u64,
    /// The descriptors that `descriptor_limit` leaves for events.
    process_budget: usize,
    host_budget: usize,
    attachments: FxHashMap<AttachmentId, Attachment>,
    /// The keys are the kernel's event ids.
    event_owners: FxHashMap<u64, (AttachmentId, EventKind)>,
}

impl Attachments {
    pub fn new(
        kinds: Vec<EventKind>,
        nominal_period_ns: u64,
        includes_kernel: bool,
    ) -> io::Result<Self> {
        let descriptor_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let reserved_count =
            fs::read_dir("/proc/self/fd")?.count() as u64 + (descriptor_limit / 4).clamp(16, 2048);
        Ok(Self {
            kinds,
            nominal_period_ns,
            includes_kernel,
            descriptor_limit,
            process_budget: descriptor_limit.saturating_sub(reserved_count) as usize,
            host_budget: calculate_host_budget(
                &fs::read_to_string("/proc/sys/fs/file-nr").unwrap_or_default(),
            ),
            attachments: FxHashMap::default(),
            event_owners: FxHashMap::default(),
        })
    }

    pub fn attach_thread(
        &mut self,
        pid: u32,
        tid: u32,
        ring_buffers: &RingBuffers,
        controller: PeriodController,
    ) -> Result<AttachmentId, AttachError> {
        let descriptor_count = 1 + self.kinds.len() * ring_buffers.iter().count();
        let total_count = (self.attachments.len() + 1) * descriptor_count;
        if total_count > self.host_budget {
            return Err(AttachError::HostBudget { budget: self.host_budget, descriptor_count });
        }
        if total_count > self.process_budget {
            let limit = self.descriptor_limit;
            return Err(AttachError::DescriptorLimit { limit, descriptor_count });
        }
        let mut uninherited_attributes = build_dummy_attributes();
        uninherited_attributes.set_disabled(1);
        let uninherited_event = PerfEvent::open(uninherited_attributes, tid, None)?;
        let id = AttachmentId(uninherited_event.read_id()?);
        let mut events = Vec::with_capacity(descriptor_count);
        for &kind in &self.kinds {
            let attributes = kind.build_attributes(self.nominal_period_ns, self.includes_kernel);
            for (cpu, ring) in ring_buffers.iter() {
                let event = PerfEvent::open(attributes, tid, Some(*cpu))?;
                event.set_output(ring)?;
                events.push((event.read_id()?, kind, event));
            }
        }
        self.event_owners.extend(events.iter().map(|&(event_id, kind, _)| (event_id, (id, kind))));
        let attachment = Attachment {
            pid,
            tid,
            has_exited: false,
            period_ns: self.nominal_period_ns,
            controller,
            remainder_ns: ((f64::from(tid) * GOLDEN_RATIO).fract() * self.nominal_period_ns as f64)
                as u64,
            is_stale: false,
            events,
            _uninherited_event: uninherited_event,
        };
        self.attachments.insert(id, attachment);
        Ok(id)
    }

    pub fn find_owner(&self, event_id: u64) -> Option<(AttachmentId, EventKind)> {
        self.event_owners.get(&event_id).copied()
    }

    pub fn get_mut(&mut self, id: AttachmentId) -> Option<&mut Attachment> {
        self.attachments.get_mut(&id)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Attachment> {
        self.attachments.values_mut()
    }

    /// Closes the attachments that are stale or not `is_used`, and returns their controllers by tid.
    pub fn close_obsolete(
        &mut self,
        is_used: impl Fn(AttachmentId) -> bool,
    ) -> FxHashMap<u32, PeriodController> {
        let obsolete =
            self.attachments.extract_if(|&id, attachment| attachment.is_stale || !is_used(id));
        let controllers =
            obsolete.map(|(_, attachment)| (attachment.tid, attachment.controller)).collect();
        self.event_owners.retain(|_, (id, _)| self.attachments.contains_key(id));
        controllers
    }
}

/// `file_nr` is the text of `fs.file-nr`: the allocated, unused and maximum numbers of file handles.
fn calculate_host_budget(file_nr: &str) -> usize {
    let counts: Vec<u64> = file_nr.split_whitespace().flat_map(str::parse).collect();
    let free_count = match counts[..] {
        [allocated_count, _, max_count] => max_count.saturating_sub(allocated_count),
        _ => u64::MAX,
    };
    (free_count / FREE_HANDLE_DIVISOR).min(MAX_DESCRIPTOR_COUNT) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_budget_is_capped_by_constant_and_free_handles() {
        assert_eq!(calculate_host_budget("2000\t0\t10000\n"), 2000);
        assert_eq!(calculate_host_budget("10001\t0\t10000\n"), 0);
        assert_eq!(calculate_host_budget("2000\t0\t9223372036854775807\n"), 65_536);
        assert_eq!(calculate_host_budget(""), 65_536);
    }
}
