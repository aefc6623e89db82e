//! Reads the size of the managed heap, after each collection and from the runtime's counters.

use crate::{
    model::ManagedHeap,
    read::{
        RuntimeStats,
        bytes::{ByteCursor, decode_utf16},
    },
};

#[derive(Default)]
pub(super) struct HeapSizeSeries {
    /// The latest value of the counter, or 0.
    committed_bytes: u64,
    point_count: usize,
}

impl HeapSizeSeries {
    /// Parses the payload of `GCHeapStats`. A generation's size includes its free space.
    pub fn add_heap_statistics(
        &mut self,
        mut payload: ByteCursor,
        unix_ms: i64,
        stats: &mut RuntimeStats,
    ) -> Option<()> {
        /// The finalization statistics, three counts and the runtime's id.
        const OTHER_FIELDS_SIZE: usize = 30;
        let mut used_bytes = 0_u64;
        for _generation_or_large_object_heap in 0..4 {
            let (size, _promoted_size) = (payload.read_u64()?, payload.read_u64()?);
            used_bytes = used_bytes.saturating_add(size);
        }
        let pinned_object_bytes = payload.take(OTHER_FIELDS_SIZE).and_then(|_| payload.read_u64());
        let used_bytes = used_bytes.saturating_add(pinned_object_bytes.unwrap_or(0));
        stats.managed_heap.insert(unix_ms, self.build_point(used_bytes, true));
        Some(())
    }

    /// Parses the payload of `EventCounters`: a name, a display name, and the mean in megabytes.
    pub fn add_counter(
        &mut self,
        mut payload: ByteCursor,
        unix_ms: i64,
        stats: &mut RuntimeStats,
    ) -> Option<()> {
        let (name, _display_name) = (payload.read_utf16z()?, payload.read_utf16z()?);
        let bytes = (f64::from_bits(payload.read_u64()?) * 1e6) as u64;
        match decode_utf16(name).as_str() {
            "gc-committed" => self.committed_bytes = bytes,
            "gc-heap-size" => {
                let point = self.build_point(bytes, false);
                stats.managed_heap.entry(unix_ms).or_insert(point);
            }
            _ => {}
        }
        Some(())
    }

    pub fn get_memory_size(&self) -> usize {
        self.point_count * 64
    }

    fn build_point(&mut self, used_bytes: u64, is_after_collection: bool) -> ManagedHeap {
        self.point_count += 1;
        ManagedHeap { used_bytes, committed_bytes: self.committed_bytes, is_after_collection }
    }
}
