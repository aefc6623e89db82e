//! Separates the app's garbage collections from those that a diagnostics tool forces.

use crate::{model::DurationHistogram, read::RuntimeStats};

#[derive(Default)]
pub(in crate::read) struct GcPauseTracker {
    suspended_at_ms: Option<f64>,
    /// The next collection was induced by a thread that has no managed frames.
    is_trigger_external: bool,
    is_collection_induced: bool,
    is_pause_forced: bool,
    current_file: FileStatistics,
}

#[derive(Default)]
struct FileStatistics {
    pauses: DurationHistogram,
    /// Collection counts by generation.
    collections: [u64; 3],
    has_heap_walk: bool,
}

impl GcPauseTracker {
    pub fn record_suspension(&mut self, ms: f64) {
        self.suspended_at_ms = Some(ms);
    }

    pub fn record_trigger(&mut self, is_external: bool) {
        self.is_trigger_external = is_external;
    }

    pub fn record_collection(&mut self, generation: usize, is_induced: bool) {
        self.is_collection_induced = is_induced;
        self.is_pause_forced = std::mem::take(&mut self.is_trigger_external) && is_induced;
        self.current_file.collections[generation] += u64::from(!self.is_pause_forced);
    }

    pub fn record_heap_objects(&mut self) {
        self.is_pause_forced |= self.is_collection_induced;
        self.current_file.has_heap_walk |= self.is_collection_induced;
    }

    pub fn record_resumption(&mut self, ms: f64, stats: &mut RuntimeStats) {
        let pauses = match std::mem::take(&mut self.is_pause_forced) {
            true => &mut stats.forced_gc_pauses,
            false => &mut self.current_file.pauses,
        };
        if let Some(start_ms) = self.suspended_at_ms.take() {
            pauses.record(ms - start_ms);
        }
    }

    /// Forgets the current pause. Called when its end event may be missing.
    pub fn discard_open_pause(&mut self) {
        self.suspended_at_ms = None;
    }

    /// The session of a heap walk lasts little longer than the walk, so any other collection in it
    /// is no measurement of the app's share of paused time.
    pub fn finish_file(&mut self, stats: &mut RuntimeStats) {
        let file = std::mem::take(&mut self.current_file);
        if !file.has_heap_walk {
            stats.gc_pauses.merge(&file.pauses);
            for (sum, count) in stats.collections.iter_mut().zip(file.collections) {
                *sum += count;
            }
        }
    }
}
