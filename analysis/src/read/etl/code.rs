//! Maps an address and a time to the image or the compiled method that was loaded there.

use std::cmp::Reverse;

/// A look-up examines this many ranges at most.
const MAX_CANDIDATE_COUNT: usize = 256;

/// Each event adds a range, and the latest start or the earliest end decides between overlaps.
#[derive(Default)]
pub(super) struct CodeMap {
    ranges: Vec<CodeRange>,
    /// The highest end among the ranges up to each index.
    max_ends: Vec<u64>,
}

pub(super) struct CodeRange {
    pub start: u64,
    pub size: u64,
    pub lifetime: Lifetime,
    /// The id of the image's file name or the method's name in the trace's strings.
    pub name: u32,
    /// For a method, the runtime's id of its module. For an image, 1 + the index of its PDB, or 0.
    pub module: u64,
}

/// The ticks at which code was loaded and unloaded, as far as one event tells.
#[derive(Clone, Copy)]
pub(super) struct Lifetime(i64, i64);

impl Lifetime {
    pub const UNKNOWN: Self = Self(i64::MIN, i64::MAX);

    pub fn from_load(ticks: i64) -> Self {
        Self(ticks, i64::MAX)
    }

    pub fn from_unload(ticks: i64) -> Self {
        Self(i64::MIN, ticks)
    }
}

impl CodeMap {
    pub fn add(&mut self, range: CodeRange) {
        self.ranges.push(range);
    }

    /// Must be called before [`Self::find`].
    pub fn sort(&mut self) {
        self.ranges.sort_by_key(|range| range.start);
        let ends = self.ranges.iter().scan(0, |max_end, range| {
            *max_end = range.start.saturating_add(range.size).max(*max_end);
            Some(*max_end)
        });
        self.max_ends = ends.collect();
    }

    /// Sets `depends_on_time` if different code was at `address` at another time.
    pub fn find(&self, address: u64, ticks: i64, depends_on_time: &mut bool) -> Option<&CodeRange> {
        let end = self.ranges.partition_point(|range| range.start <= address);
        let indexes = (0..end).rev().take_while(|&index| self.max_ends[index] > address);
        let candidates = indexes.take(MAX_CANDIDATE_COUNT).map(|index| &self.ranges[index]);
        let candidates = candidates.filter(|range| address - range.start < range.size);
        let best = candidates.clone().min_by_key(|range| {
            let Lifetime(load, unload) = range.lifetime;
            (!(load..=unload).contains(&ticks), unload, Reverse(load), range.module == 0)
        })?;
        let mut candidates = candidates;
        *depends_on_time |=
            candidates.any(|range| (range.start, range.name) != (best.start, best.name));
        Some(best)
    }
}
