//! Drops the `jdk.ObjectAllocationSample` events that include bytes from before the recording.
//!
//! A sample's weight is the bytes that its thread allocated since the thread's previous sample,
//! however long ago that was. For a virtual thread, it is those of the carrier thread.

use std::{cmp::Reverse, collections::hash_map::Entry};

use rustc_hash::{FxHashMap, FxHashSet};

use super::add_event;
use crate::{
    model::{Metric, StackId, Weights},
    read::{Caveat, ReadError, Recording},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AllocationSample {
    pub time_ns: i64,
    pub stack: StackId,
    pub bytes: u64,
    pub is_virtual_thread: bool,
}

#[derive(Default)]
pub(super) struct FirstSampleFilter {
    /// The earliest sample, by chunk index and thread id.
    earliest_samples: FxHashMap<(usize, u64), AllocationSample>,
    /// The chunk index and id of each thread that started during the recording.
    started_threads: FxHashSet<(usize, u64)>,
    carrier_thread_count: usize,
}

impl AllocationSample {
    pub fn write_to_recording(self, recording: &mut Recording) -> Result<(), ReadError> {
        add_event(
            recording,
            self.time_ns,
            self.stack,
            Weights::from_metric(Metric::Allocations, self.bytes),
        )
    }
}

impl FirstSampleFilter {
    /// Holds the earliest sample of each thread in each chunk. Returns any other sample.
    pub fn hold_if_earliest(
        &mut self,
        chunk_index: usize,
        thread_id: u64,
        sample: AllocationSample,
    ) -> Option<AllocationSample> {
        match self.earliest_samples.entry((chunk_index, thread_id)) {
            Entry::Occupied(mut entry) if sample.time_ns < entry.get().time_ns => {
                Some(entry.insert(sample))
            }
            Entry::Occupied(_) => Some(sample),
            Entry::Vacant(entry) => {
                entry.insert(sample);
                None
            }
        }
    }

    pub fn add_thread_start(&mut self, chunk_index: usize, thread_id: u64) {
        self.started_threads.insert((chunk_index, thread_id));
    }

    pub fn update_carrier_thread_count(&mut self, count: usize) {
        self.carrier_thread_count = self.carrier_thread_count.max(count);
    }

    pub fn get_memory_size(&self) -> usize {
        self.earliest_samples.len() * 160 + self.started_threads.len() * 64
    }

    /// `segment_indexes` has the segment index of each chunk.
    pub fn finish(
        self,
        segment_indexes: &[usize],
        recording: &mut Recording,
    ) -> Result<(), ReadError> {
        let to_thread_key =
            |(chunk_index, thread_id): (usize, u64)| (segment_indexes[chunk_index], thread_id);
        let mut threads_with_known_interval: FxHashSet<_> =
            self.started_threads.into_iter().map(to_thread_key).collect();
        let mut samples: Vec<_> = self
            .earliest_samples
            .into_iter()
            .map(|(key, allocation)| (to_thread_key(key), allocation))
            .collect();
        // The carrier is not recorded, so the largest samples stand for the carriers' first ones.
        samples.sort_by_key(|&(_, sample)| {
            (Reverse(sample.is_virtual_thread.then_some(sample.bytes)), sample)
        });
        let mut dropped_virtual_counts = FxHashMap::<usize, usize>::default();
        for (thread_key @ (segment_index, _), sample) in samples {
            let has_earlier_bytes = if sample.is_virtual_thread {
                let dropped_count = dropped_virtual_counts.entry(segment_index).or_default();
                *dropped_count += 1;
                *dropped_count <= self.carrier_thread_count.max(1)
            } else {
                threads_with_known_interval.insert(thread_key)
            };
            if !has_earlier_bytes {
                sample.write_to_recording(recording)?;
            } else if recording.time_range.contains(sample.time_ns / 1_000_000) {
                recording.stats.caveats.add(Caveat::FirstAllocationSamples, 1);
            }
        }
        Ok(())
    }
}
