//! What a sampler records.

use std::num::NonZeroU32;

use crate::{access::Access, event::EventKind};

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Samples per second of each thread's CPU time.
    pub rate_hz: NonZeroU32,
    /// Also record the time that threads wait, with their stacks. Requires `Access::kernel_frames`.
    pub off_cpu: bool,
    /// Also record the stacks that touch pages for the first time.
    pub page_faults: bool,
}

impl Config {
    pub(crate) fn get_period_ns(self) -> u64 {
        (1_000_000_000 / u64::from(self.rate_hz.get())).max(1)
    }

    pub(crate) fn list_event_kinds(self, access: Access) -> Vec<EventKind> {
        let kinds = [
            Some(EventKind::Cpu),
            (self.off_cpu && access.kernel_frames).then_some(EventKind::OffCpu),
            self.page_faults.then_some(EventKind::PageFault),
        ];
        kinds.into_iter().flatten().collect()
    }
}
