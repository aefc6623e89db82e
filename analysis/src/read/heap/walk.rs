//! Builds heap graphs from the events of the .NET runtime's heap walks.
//!
//! Invariant: a walk with a missing event gives no graph, because one lost event misaligns the
//! references of all later objects.

use std::{collections::BTreeSet, hash::BuildHasher};

use hashbrown::HashTable;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{
    graph::{HeapGraph, MAX_HEAP_OBJECTS, MAX_HEAP_REFERENCES, NodeType, TypeTable},
    retention::RetentionTracker,
};
use crate::read::{
    Caveat, RuntimeStats,
    bytes::{ByteCursor, decode_utf16},
};

const GC_END: u32 = 2;
const ROOTS: u32 = 16;
const DEPENDENT_HANDLES: u32 = 17;
const OBJECTS: u32 = 18;
const REFERENCES: u32 = 19;
const STATIC_FIELDS: u32 = 38;

const MAX_GC_END_COUNT: usize = 1024;
/// The limit for each of types, static fields and kinds of root.
const MAX_TYPE_COUNT: usize = 1_000_000;

/// Reads the walks of one process. The events of a walk are in order, because one thread writes them.
#[derive(Default)]
pub(in crate::read) struct HeapWalkReader {
    walk: Option<Walk>,
    /// Another thread can write the end of the collection, so it can precede the walk in the file.
    gc_end_ticks: BTreeSet<i64>,
    tracker: RetentionTracker,
    incomplete_walk_count: u64,
    oversized_walk_count: u64,
}

#[derive(Default)]
struct Walk {
    last_ticks: i64,
    /// The index that the next event must have, for the ids from `ROOTS` to `REFERENCES`.
    next_event_indexes: [u32; 4],
    is_incomplete: bool,
    is_oversized: bool,
    addresses: Vec<u64>,
    sizes: Vec<u64>,
    /// Indexes into `type_handles`.
    type_indexes: Vec<u32>,
    reference_counts: Vec<u32>,
    target_addresses: Vec<u64>,
    type_handles: FxHashMap<u64, u32>,
    /// Contains only the types of roots until the graph is built.
    types: TypeTable,
    /// The type id of each root, and the address that it references.
    roots: Vec<(u32, u64)>,
    /// The addresses of each dependent handle's key and value.
    dependent_handles: Vec<(u64, u64)>,
}

impl HeapWalkReader {
    /// Processes an event of the runtime provider. Ignores events that are not part of a walk.
    #[inline]
    pub fn add_event(
        &mut self,
        (id, ticks): (u32, i64),
        payload: ByteCursor,
        pointer_size: usize,
        get_type_name: impl Fn(u64) -> Option<String>,
    ) {
        match id {
            GC_END => {
                self.gc_end_ticks.insert(ticks);
                if self.gc_end_ticks.len() > MAX_GC_END_COUNT {
                    self.gc_end_ticks.pop_first();
                    self.finish_walk_before(ticks, get_type_name);
                }
            }
            ROOTS..=REFERENCES | STATIC_FIELDS => {
                self.finish_walk_before(ticks, get_type_name);
                let walk = self.walk.get_or_insert_default();
                walk.last_ticks = ticks;
                if !walk.is_incomplete && !walk.is_oversized {
                    walk.is_incomplete = walk.add_records(id, payload, pointer_size).is_none();
                    walk.is_oversized = walk.exceeds_limits();
                }
            }
            _ => {}
        }
    }

    /// Called at the end of each file.
    pub fn finish_walk(&mut self, get_type_name: impl Fn(u64) -> Option<String>) {
        let Some(walk) = self.walk.take() else { return };
        if walk.is_oversized {
            self.oversized_walk_count += 1;
        } else if self.find_gc_end(&walk).is_some() && walk.is_consistent() {
            let (object_count, reference_count) = (walk.sizes.len(), walk.target_addresses.len());
            self.tracker.add_snapshot(
                walk.build_graph(get_type_name),
                object_count,
                reference_count,
            );
        } else {
            self.incomplete_walk_count += 1;
        }
    }

    pub fn write_stats(self, stats: &mut RuntimeStats) {
        stats.caveats.add(Caveat::IncompleteHeapGraphs, self.incomplete_walk_count);
        stats.caveats.add(Caveat::OversizedHeapGraphs, self.oversized_walk_count);
        self.tracker.write_stats(stats);
    }

    fn finish_walk_before(&mut self, ticks: i64, get_type_name: impl Fn(u64) -> Option<String>) {
        let end_ticks = self.walk.as_ref().and_then(|walk| self.find_gc_end(walk));
        if end_ticks.is_some_and(|end_ticks| end_ticks < ticks) {
            self.finish_walk(get_type_name);
        }
    }

    fn find_gc_end(&self, walk: &Walk) -> Option<i64> {
        self.gc_end_ticks.range(walk.last_ticks..).next().copied()
    }
}

impl Walk {
    /// Returns `None` if the event is malformed, or if the previous one is missing.
    fn add_records(&mut self, id: u32, mut payload: ByteCursor, pointer_size: usize) -> Option<()> {
        if id == STATIC_FIELDS {
            let (count, _domain_and_runtime) = (payload.read_u32()?, payload.take(10)?);
            return (0..count).try_for_each(|_| self.add_static_field(&mut payload));
        }
        let (index, count, _runtime) = (payload.read_u32()?, payload.read_u32()?, payload.take(2)?);
        let expected_index = &mut self.next_event_indexes[(id - ROOTS) as usize];
        (index == std::mem::replace(expected_index, index.wrapping_add(1))).then_some(())?;
        for _ in 0..count {
            let address = payload.read_pointer(pointer_size)?;
            match id {
                ROOTS => {
                    let (kind, flags) = (payload.read_u8()?, payload.read_u32()?);
                    let _root_id = payload.take(pointer_size)?;
                    if let Some(name) = get_root_name(kind, flags) {
                        self.roots.push((self.types.intern(NodeType::Root, name), address));
                    }
                }
                DEPENDENT_HANDLES => {
                    self.dependent_handles.push((address, payload.read_pointer(pointer_size)?));
                    let _handle = payload.take(pointer_size)?;
                }
                OBJECTS => {
                    let (size, handle) = (payload.read_u64()?, payload.read_u64()?);
                    self.reference_counts.push(payload.read_u64()?.try_into().ok()?);
                    let next_index = self.type_handles.len() as u32;
                    self.type_indexes.push(*self.type_handles.entry(handle).or_insert(next_index));
                    self.addresses.push(address);
                    self.sizes.push(size);
                }
                _ => {
                    self.target_addresses.push(address);
                    let _field_id = payload.take(4)?;
                }
            }
        }
        Some(())
    }

    /// The event has the field's name, but not the class that declares it.
    fn add_static_field(&mut self, payload: &mut ByteCursor) -> Option<()> {
        let (_root_id, address) = (payload.read_u64()?, payload.read_u64()?);
        let _value_type_and_flags = payload.take(12)?;
        let name = decode_utf16(payload.read_utf16z()?);
        let property =
            name.strip_prefix('<').and_then(|name| name.strip_suffix(">k__BackingField"));
        let type_id = self.types.intern(NodeType::StaticField, property.unwrap_or(&name));
        self.roots.push((type_id, address));
        Some(())
    }

    fn exceeds_limits(&self) -> bool {
        self.sizes.len() > MAX_HEAP_OBJECTS
            || self.target_addresses.len() + self.roots.len() + self.dependent_handles.len()
                > MAX_HEAP_REFERENCES
            || self.type_handles.len().max(self.types.types.len()) > MAX_TYPE_COUNT
    }

    fn is_consistent(&self) -> bool {
        let expected_count: u64 = self.reference_counts.iter().copied().map(u64::from).sum();
        !self.is_incomplete
            && !self.roots.is_empty()
            && !self.sizes.is_empty()
            && expected_count == self.target_addresses.len() as u64
    }

    /// A reference to an address that has no object, such as a frozen string, is omitted.
    fn build_graph(mut self, get_type_name: impl Fn(u64) -> Option<String>) -> HeapGraph {
        let addresses = self.addresses;
        let hash_node = |node: &u32| hash_address(addresses[*node as usize]);
        let mut nodes = HashTable::with_capacity(addresses.len());
        for (node, address) in (0_u32..).zip(&addresses) {
            let has_address = |other: &u32| addresses[*other as usize] == *address;
            nodes.entry(hash_node(&node), has_address, hash_node).or_insert(node);
        }
        let find_node = |address: u64| {
            let has_address = |node: &u32| addresses[*node as usize] == address;
            nodes.find(hash_address(address), has_address).copied()
        };

        // A dependent handle keeps its value alive for as long as its key is.
        let handles = self.dependent_handles.iter();
        let handles = handles.filter_map(|&(key, value)| find_node(key).zip(find_node(value)));
        let mut handles: Vec<_> = handles.collect();
        handles.sort_unstable();
        let mut handles = handles.into_iter().peekable();
        let mut targets = Vec::with_capacity(self.target_addresses.len() + self.roots.len());
        let mut target_addresses = self.target_addresses.into_iter();
        let mut offsets = self.reference_counts;
        for (node, offset) in (0..).zip(&mut offsets) {
            let count = std::mem::replace(offset, targets.len() as u32);
            targets.extend(target_addresses.by_ref().take(count as usize).filter_map(find_node));
            while let Some((_, value)) = handles.next_if(|&(key, _)| key == node) {
                targets.push(value);
            }
        }

        let mut type_ids_by_index = vec![0; self.type_handles.len()];
        for (handle, index) in self.type_handles {
            let name = get_type_name(handle).unwrap_or_default();
            type_ids_by_index[index as usize] = self.types.intern(NodeType::Object, &name);
        }
        let mut type_ids = self.type_indexes;
        type_ids.iter_mut().for_each(|id| *id = type_ids_by_index[*id as usize]);

        self.roots.sort_unstable();
        for roots in self.roots.chunk_by(|a, b| a.0 == b.0) {
            offsets.push(targets.len() as u32);
            type_ids.push(roots[0].0);
            targets.extend(roots.iter().filter_map(|&(_, address)| find_node(address)));
        }
        let root = type_ids.len() as u32;
        offsets.push(targets.len() as u32);
        targets.extend(addresses.len() as u32..root);
        offsets.push(targets.len() as u32);
        type_ids.push(self.types.intern(NodeType::Root, "[roots]"));
        self.sizes.resize(type_ids.len(), 0);
        HeapGraph { root, types: self.types.types, type_ids, sizes: self.sizes, offsets, targets }
    }
}

/// Keeps the objects of one page in adjacent buckets, because most references are to nearby objects
/// and a cache miss costs more than the look-up. The table takes its tags from the top 7 bits.
#[inline]
fn hash_address(address: u64) -> u64 {
    const TAG_MASK: u64 = 0x7f << 57;
    let bucket = FxBuildHasher.hash_one(address >> 12).wrapping_add(address >> 3 & 0x1ff);
    bucket & !TAG_MASK | FxBuildHasher.hash_one(address) & TAG_MASK
}

/// Returns `None` for a weak reference, which keeps nothing alive.
fn get_root_name(kind: u8, flags: u32) -> Option<&'static str> {
    const PINNING: u32 = 1;
    const WEAK: u32 = 2;
    const REFERENCE_COUNTED: u32 = 8;
    Some(match kind {
        _ if flags & WEAK != 0 => return None,
        0 => "[local variables]",
        1 => "[finalizer queue]",
        2 if flags & REFERENCE_COUNTED != 0 => "[COM references]",
        2 if flags & PINNING != 0 => "[pinned handles]",
        2 => "[strong handles]",
        _ => "[other roots]",
    })
}
