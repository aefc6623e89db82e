//! Derives the recorded kinds of event from the providers that each session enabled.
//!
//! The format does not state them. fleetcap's collector adds one metadata row for each provider.

use super::{events::Provider, windows::WindowTracker};
use crate::read::{EventKind, Recording};

/// The provider of those rows. A row's event name is the enabled provider.
pub(super) const ENABLED_PROVIDERS: &str = "Fleetcap-EnabledProviders";

pub(super) struct EnabledProvider {
    pub provider: Provider,
    pub keywords: u64,
}

pub(super) struct Session {
    pub start_ms: i64,
    pub end_ms: i64,
    /// Empty if the file does not state them.
    pub providers: Vec<EnabledProvider>,
}

impl EnabledProvider {
    pub fn is_heap_walk(&self) -> bool {
        const HEAP_DUMP: u64 = 0x10_0000;
        self.provider == Provider::Runtime && self.keywords & HEAP_DUMP != 0
    }

    fn is_source_of(&self, kind: EventKind) -> bool {
        const GC: u64 = 0x1;
        const CONTENTION: u64 = 0x4000;
        const EXCEPTION: u64 = 0x8000;
        let has_keyword =
            |keyword| self.provider == Provider::Runtime && self.keywords & keyword != 0;
        match kind {
            EventKind::Samples => self.provider == Provider::Sampler,
            EventKind::Requests => self.provider == Provider::AspNet,
            EventKind::Exceptions => has_keyword(EXCEPTION),
            EventKind::Contention => has_keyword(CONTENTION),
            // The app is suspended for most of a heap walk's session.
            EventKind::Gc | EventKind::Allocations => has_keyword(GC) && !self.is_heap_walk(),
        }
    }
}

/// `sessions` are in order of their start, and can overlap.
pub(super) fn record_coverage(
    sessions: &[Session],
    windows: &WindowTracker,
    recording: &mut Recording,
) {
    if sessions.iter().any(|session| session.providers.is_empty()) {
        return;
    }
    for kind in EventKind::ALL {
        let mut covered_until_ms = recording.time_range.from_ms;
        let has_kind = |session: &&Session| {
            session.providers.iter().any(|provider| provider.is_source_of(kind))
        };
        let session_periods =
            || sessions.iter().filter(has_kind).map(|s| (s.start_ms, s.end_ms)).collect();
        for (start_ms, end_ms) in windows.get_periods(kind).map_or_else(session_periods, Vec::from)
        {
            let start_ms = start_ms.max(covered_until_ms);
            let end_ms = end_ms.min(recording.time_range.to_ms);
            if start_ms <= end_ms {
                recording.stats.coverage.add(kind, end_ms.abs_diff(start_ms) as f64 / 1000.0);
                covered_until_ms = end_ms;
            }
        }
    }
}
