//! What keeps the objects of a managed heap alive.

use std::collections::BTreeMap;

use super::add_saturating;

/// The objects that one reference chain from a GC root keeps alive.
#[derive(Debug, Clone)]
pub(crate) struct RetentionPath {
    /// As in `static OrderPlaced` or `[local variables]`.
    pub root: String,
    /// A second root that also reaches the objects, so that clearing `root` does not free them.
    pub other_root: Option<String>,
    /// The types from the root's object to `type_name`, inclusive.
    pub path: Vec<String>,
    /// The element of `path` whose objects retain `retained_bytes`.
    pub owner_index: usize,
    /// The type that accumulates at the end of the path.
    pub type_name: String,
    pub retained_bytes: u64,
    /// The objects of `type_name` that have this path.
    pub object_count: u64,
    /// Relative to the first snapshot. `None` if there is only one.
    pub growth_bytes: Option<i64>,
    pub growth_objects: Option<i64>,
}

/// A single node, and the bytes that are reachable only through it.
#[derive(Debug, Clone)]
pub(crate) struct Dominator {
    pub type_name: String,
    pub retained_bytes: u64,
    pub retained_object_count: u64,
}

/// Describes the last complete heap graph of each process.
#[derive(Debug, Default, Clone)]
pub(crate) struct HeapGraphStats {
    pub object_count: u64,
    pub reference_count: u64,
    pub total_bytes: u64,
    pub reachable_bytes: u64,
    /// Largest first.
    pub dominators: Vec<Dominator>,
    pub retained_bytes_by_type: BTreeMap<String, u64>,
}

impl HeapGraphStats {
    pub fn merge(&mut self, other: HeapGraphStats) {
        self.object_count += other.object_count;
        self.reference_count += other.reference_count;
        add_saturating(&mut self.total_bytes, other.total_bytes);
        add_saturating(&mut self.reachable_bytes, other.reachable_bytes);
        self.dominators.extend(other.dominators);
        for (name, bytes) in other.retained_bytes_by_type {
            add_saturating(self.retained_bytes_by_type.entry(name).or_default(), bytes);
        }
    }
}
