//! Stores stacks of addresses, and binds the kernel's stack keys to their definitions.
//!
//! Invariant: a key is defined after its uses and is then reused, so each use has the next definition.

use std::hash::BuildHasher;

use hashbrown::HashTable;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::read::bytes::ByteCursor;

const FRAMES_PER_SEGMENT: usize = 8;
const KEY_FLAG: u32 = 1 << 31;

/// Identifies a stack's innermost segment, or a key that may be undefined yet.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct RawStack(u32);

/// Stacks share their outer segments, and interning one needs a look-up only for each segment.
#[derive(Default)]
pub(super) struct StackTable {
    segments: Vec<Segment>,
    ids: HashTable<RawStack>,
    /// The keys that have been used since their last definition, as indexes into `definitions`.
    open_keys: FxHashMap<u64, u32>,
    definitions: Vec<Option<RawStack>>,
}

#[derive(Default, PartialEq, Hash)]
pub(super) struct Segment {
    pub caller: RawStack,
    length: u32,
    addresses: [u64; FRAMES_PER_SEGMENT],
}

impl RawStack {
    pub const EMPTY: Self = Self(0);
}

impl StackTable {
    /// `frames` has the leaf first.
    pub fn intern(&mut self, frames: &[u8], pointer_size: usize) -> RawStack {
        let frames = &frames[..frames.len() - frames.len() % pointer_size];
        frames.rchunks(FRAMES_PER_SEGMENT * pointer_size).fold(RawStack::EMPTY, |caller, frames| {
            let length = (frames.len() / pointer_size) as u32;
            let mut segment = Segment { caller, length, ..Segment::default() };
            let mut frames = ByteCursor(frames);
            for address in &mut segment.addresses[..length as usize] {
                *address = frames.read_pointer(pointer_size).unwrap_or(0);
            }
            self.intern_segment(segment)
        })
    }

    fn intern_segment(&mut self, segment: Segment) -> RawStack {
        let (hash, segments) = (FxBuildHasher.hash_one(&segment), &mut self.segments);
        if let Some(&id) = self.ids.find(hash, |id| segments[id.0 as usize - 1] == segment) {
            return id;
        }
        segments.push(segment);
        let id = RawStack(segments.len() as u32);
        self.ids.insert_unique(hash, id, |id| FxBuildHasher.hash_one(&segments[id.0 as usize - 1]));
        id
    }

    pub fn use_key(&mut self, key: u64) -> RawStack {
        let index = self.open_keys.entry(key).or_insert_with(|| {
            self.definitions.push(None);
            self.definitions.len() as u32 - 1
        });
        RawStack(*index | KEY_FLAG)
    }

    pub fn define_key(&mut self, key: u64, frames: &[u8], pointer_size: usize) {
        if let Some(index) = self.open_keys.remove(&key) {
            self.definitions[index as usize] = Some(self.intern(frames, pointer_size));
        }
    }

    /// Replaces a key with its definition, if it has one.
    pub fn resolve_key(&self, stack: RawStack) -> RawStack {
        match stack.0 & KEY_FLAG {
            0 => stack,
            _ => self.definitions[(stack.0 ^ KEY_FLAG) as usize].unwrap_or(stack),
        }
    }

    /// Returns `None` for an empty stack and for a key.
    pub fn get_segment(&self, stack: RawStack) -> Option<&Segment> {
        self.segments.get((stack.0 as usize).checked_sub(1)?)
    }

    pub fn get_memory_size(&self) -> usize {
        self.segments.len() * (size_of::<Segment>() + 10)
            + self.open_keys.len() * 32
            + size_of_val(&self.definitions[..])
    }
}

impl Segment {
    /// The innermost frame is first.
    pub fn get_addresses(&self) -> &[u64] {
        &self.addresses[..self.length as usize]
    }
}
