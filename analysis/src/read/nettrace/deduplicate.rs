//! Detects events that are also in an earlier file of the same process.
//!
//! Two concurrent sessions both receive each event, but their timestamps differ by microseconds. A
//! thread's events of one type are ordered, so all events up to the earlier file's last timestamp
//! are duplicates. The duplicate of that last event can have a slightly later timestamp, so it is
//! identified as the event that is nearest in time.

use rustc_hash::FxHashMap;

use super::{container::Header, events::Event};

/// Half the sampling interval, so that the next sample is never mistaken for a duplicate.
const DUPLICATE_TOLERANCE_MS: f64 = 0.5;

#[derive(Default)]
pub(super) struct Deduplicator {
    cursors: FxHashMap<(u64, u64), StreamCursor>,
    /// Whether the current file continues the previous file's sessions, and so repeats no event.
    pub is_continuation: bool,
}

/// The position in the stream of one event type on one thread.
#[derive(Default)]
struct StreamCursor {
    /// The time of the earlier files' last event. Cleared when the current file passes that time.
    previous_files_end_ticks: Option<i64>,
    /// The time of the current file's latest event.
    latest_ticks: Option<i64>,
}

impl Deduplicator {
    pub fn begin_file(&mut self) {
        for cursor in self.cursors.values_mut() {
            cursor.previous_files_end_ticks =
                cursor.previous_files_end_ticks.max(cursor.latest_ticks.take());
        }
    }

    #[inline]
    pub fn is_duplicate(&mut self, event: &Event, header: &Header) -> bool {
        let cursor = self.cursors.entry((event.kind.key, event.thread)).or_default();
        let previous = cursor.latest_ticks.replace(event.ticks);
        let Some(end_ticks) = cursor.previous_files_end_ticks else {
            return false;
        };
        if event.ticks <= end_ticks {
            return true;
        }
        cursor.previous_files_end_ticks = None;
        let gap_before_ms = previous.map_or(DUPLICATE_TOLERANCE_MS, |previous| {
            header.compute_elapsed_ms(previous, end_ticks)
        });
        !self.is_continuation
            && end_ticks >= header.start_ticks
            && header.compute_elapsed_ms(end_ticks, event.ticks)
                < gap_before_ms.min(DUPLICATE_TOLERANCE_MS)
    }

    pub fn get_memory_size(&self) -> usize {
        self.cursors.len() * 96
    }
}
