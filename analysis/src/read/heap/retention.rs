//! Divides a heap among the root paths that retain it, and compares it with the first snapshot.
//!
//! Invariant: no object is counted in two paths.

use std::{cmp::Reverse, collections::BTreeMap};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    dominators::DominatorTree,
    graph::{HeapGraph, NONE, NodeType},
    path_tree::{PathGroup, PathTree},
};
use crate::{
    model::{Dominator, HeapGraphStats, RetentionPath, add_saturating},
    read::RuntimeStats,
};

/// For each process: this many of the largest paths, and of the paths that grew most.
const MAX_PATH_COUNT: usize = 50;
const MAX_DOMINATOR_COUNT: usize = 20;
/// Objects of one owner have paths of their own if each retains this fraction of the heap.
const SPLIT_DIVISOR: u64 = 100;
/// A path continues into a type that has at least this fraction of the remaining bytes.
const DESCENT_DIVISOR: u64 = 4;
const FRAMEWORK_PREFIXES: [&str; 2] = ["System.", "Microsoft."];

/// Analyzes the snapshots of one process, in time order.
#[derive(Default)]
pub(in crate::read) struct RetentionTracker {
    first: Option<FirstSnapshot>,
    last: Option<(Vec<RetentionPath>, HeapGraphStats)>,
}

struct FirstSnapshot {
    /// Keyed by `PathGroup::key`.
    groups: FxHashMap<u64, PathGroup>,
    retained_bytes_by_type: BTreeMap<String, u64>,
}

impl RetentionTracker {
    /// The counts are those of the file, without the nodes that its reader added for roots.
    pub fn add_snapshot(&mut self, graph: HeapGraph, object_count: usize, reference_count: usize) {
        let dominator_tree = DominatorTree::compute(&graph);
        let PathTree { groups, retained_bytes_by_type } =
            PathTree::compute(&graph, &dominator_tree);
        let types = graph.types.iter().zip(retained_bytes_by_type).filter(|&(_, bytes)| bytes > 0);
        let stats = HeapGraphStats {
            object_count: object_count as u64,
            reference_count: reference_count as u64,
            total_bytes: graph.sizes.iter().copied().fold(0, u64::saturating_add),
            reachable_bytes: dominator_tree.retained_bytes[0],
            dominators: list_largest_dominators(&graph, &dominator_tree),
            retained_bytes_by_type: types
                .map(|(name, bytes)| (name.format_name(), bytes))
                .collect(),
        };
        let selector = PathSelector {
            types: &graph.types,
            groups: &groups,
            stats: &stats,
            first: &self.first,
        };
        let paths = selector.select_paths();
        self.first.get_or_insert_with(|| FirstSnapshot {
            groups: groups.into_iter().map(|group| (group.path_hash, group)).collect(),
            retained_bytes_by_type: stats.retained_bytes_by_type.clone(),
        });
        self.last = Some((paths, stats));
    }

    pub fn write_stats(self, stats: &mut RuntimeStats) {
        if let Some((paths, graph_stats)) = self.last {
            (stats.retention, stats.heap_graph) = (paths, graph_stats);
        }
    }
}

fn list_largest_dominators(graph: &HeapGraph, tree: &DominatorTree) -> Vec<Dominator> {
    let mut largest: Vec<usize> = Vec::new();
    for (index, &bytes) in tree.retained_bytes.iter().enumerate().skip(1) {
        let rank = largest.partition_point(|&other| tree.retained_bytes[other] >= bytes);
        if rank < MAX_DOMINATOR_COUNT && bytes > 0 {
            largest.insert(rank, index);
            largest.truncate(MAX_DOMINATOR_COUNT);
        }
    }
    let dominators = largest.into_iter().map(|index| Dominator {
        type_name: graph.get_type(tree.nodes[index]).format_name(),
        retained_bytes: tree.retained_bytes[index],
        retained_object_count: tree.subtree_sizes[index].into(),
    });
    dominators.collect()
}

struct PathSelector<'a> {
    types: &'a [NodeType],
    groups: &'a [PathGroup],
    stats: &'a HeapGraphStats,
    first: &'a Option<FirstSnapshot>,
}

/// A group for which a path is reported.
#[derive(Clone, Copy)]
struct Owner {
    bytes: u64,
    growth: i64,
}

impl PathSelector<'_> {
    fn select_paths(&self) -> Vec<RetentionPath> {
        let owners = self.find_owners();
        let largest_children = self.find_largest_children(&owners);
        let mut owners: Vec<_> = owners.into_iter().filter(|(_, owner)| owner.bytes > 0).collect();
        owners.sort_by_key(|&(_, owner)| Reverse(owner.bytes));
        let mut smaller = owners.split_off(owners.len().min(MAX_PATH_COUNT));
        smaller.retain(|(_, owner)| self.first.is_some() && owner.growth > 0);
        smaller.sort_by_key(|&(_, owner)| Reverse(owner.growth));
        owners.extend(smaller.into_iter().take(MAX_PATH_COUNT));
        owners.sort_by_key(|&(_, owner)| Reverse(owner.bytes));
        let paths = owners.into_iter();
        paths.map(|(index, owner)| self.build_path(index, owner, &largest_children)).collect()
    }

    /// The owners are the groups that no object dominates, and the large objects into which a
    /// single object's bytes divide, such as the services of a container.
    fn find_owners(&self) -> BTreeMap<u32, Owner> {
        let iter_groups = || (0_u32..).zip(self.groups);
        let top_level = iter_groups().filter(|(_, group)| group.top_level_bytes > 0);
        let mut owners: BTreeMap<_, _> = top_level
            .map(|(index, group)| (index, self.create_owner(group, group.top_level_bytes)))
            .collect();
        let mut branches: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
        for (index, group) in iter_groups() {
            let is_large = group.retained_bytes > self.stats.reachable_bytes / SPLIT_DIVISOR;
            // The arrays of a collection are parts of it.
            if is_large && group.top_level_bytes == 0 && self.is_single_instance(group) {
                branches.entry(group.dominator_group).or_default().push(index);
            }
        }
        let branches = branches.into_values().filter(|siblings| siblings.len() > 1);
        let mut branches: Vec<_> = branches.flatten().collect();
        branches.sort_unstable();
        for index in branches {
            let group = &self.groups[index as usize];
            let Some(outer_index) = self.find_outer_owner(index, &owners) else { continue };
            let owner = self.create_owner(group, group.retained_bytes);
            owners.entry(outer_index).and_modify(|outer| {
                outer.bytes = outer.bytes.saturating_sub(owner.bytes);
                outer.growth = outer.growth.saturating_sub(owner.growth);
            });
            owners.insert(index, owner);
        }
        owners
    }

    fn is_single_instance(&self, group: &PathGroup) -> bool {
        group.object_count == 1 && !is_array(&self.get_name(group.type_id))
    }

    /// Returns the nearest owner that dominates the group, if only single objects are in between.
    fn find_outer_owner(&self, mut index: u32, owners: &BTreeMap<u32, Owner>) -> Option<u32> {
        loop {
            index =
                Some(self.groups[index as usize].dominator_group).filter(|&outer| outer < index)?;
            if self.groups[index as usize].object_count != 1 {
                return None;
            }
            if owners.contains_key(&index) {
                return Some(index);
            }
        }
    }

    fn create_owner(&self, group: &PathGroup, bytes: u64) -> Owner {
        let Some(first) = self.first else { return Owner { bytes, growth: 0 } };
        let first_bytes = match first.groups.get(&group.path_hash) {
            Some(first_group) if bytes == group.retained_bytes => first_group.retained_bytes,
            Some(first_group) => first_group.top_level_bytes,
            // The objects may be old ones with a new shortest path, so their type limits the growth.
            None => {
                let name = self.get_name(group.type_id);
                let [first_type_bytes, type_bytes] =
                    [&first.retained_bytes_by_type, &self.stats.retained_bytes_by_type]
                        .map(|types| types.get(&name).copied().unwrap_or(0));
                bytes.saturating_sub(type_bytes.saturating_sub(first_type_bytes))
            }
        };
        Owner { bytes, growth: bytes.wrapping_sub(first_bytes) as i64 }
    }

    /// Returns each group's largest child, or `NONE`. The bytes of other owners are excluded.
    fn find_largest_children(&self, owners: &BTreeMap<u32, Owner>) -> Vec<u32> {
        let mut subtree_bytes: Vec<_> =
            self.groups.iter().map(|group| group.shallow_bytes).collect();
        let mut largest = vec![(0, NONE); self.groups.len()];
        for (index, group) in self.groups.iter().enumerate().rev() {
            if largest[index].0 < subtree_bytes[index] / DESCENT_DIVISOR {
                largest[index].1 = NONE;
            }
            let owned_bytes = owners.get(&(index as u32)).map_or(0, |owner| owner.bytes);
            let bytes = subtree_bytes[index].saturating_sub(owned_bytes);
            if group.parent != NONE && bytes > 0 {
                let parent = group.parent as usize;
                add_saturating(&mut subtree_bytes[parent], bytes);
                if bytes >= largest[parent].0 {
                    largest[parent] = (bytes, index as u32);
                }
            }
        }
        largest.into_iter().map(|(_, child)| child).collect()
    }

    fn build_path(&self, index: u32, owner: Owner, largest_children: &[u32]) -> RetentionPath {
        let get_group = |index: u32| self.groups.get(index as usize);
        let owner_group = &self.groups[index as usize];
        let ancestors = std::iter::successors(Some(owner_group), |group| get_group(group.parent));
        let mut path: Vec<_> = ancestors
            .filter(|group| group.parent != NONE || group.path_hash == owner_group.path_hash)
            .collect();
        path.reverse();
        let owner_index = path.len() - 1;

        let (mut last_index, mut type_pairs) = (index, FxHashSet::default());
        loop {
            let last = &self.groups[last_index as usize];
            if last.object_count > 1 && is_application_type(&self.get_name(last.type_id)) {
                break;
            }
            last_index = largest_children[last_index as usize];
            match get_group(last_index) {
                // A repeated pair of types is the next element of a linked structure.
                Some(child) if type_pairs.insert((last.type_id, child.type_id)) => path.push(child),
                _ => break,
            }
        }
        let last = path[path.len() - 1];
        let first_count = |first: &FirstSnapshot| match first.groups.get(&last.path_hash) {
            Some(group) => group.object_count,
            None if owner.growth > 0 => 0,
            None => last.object_count,
        };
        RetentionPath {
            root: self.get_name(owner_group.root_type_id),
            other_root: owner_group.other_root_type_id.map(|id| self.get_name(id)),
            path: path.iter().map(|group| self.get_name(group.type_id)).collect(),
            owner_index,
            type_name: self.get_name(last.type_id),
            retained_bytes: owner.bytes,
            object_count: last.object_count,
            growth_bytes: self.first.as_ref().map(|_| owner.growth),
            growth_objects: (self.first.as_ref())
                .map(|first| last.object_count.wrapping_sub(first_count(first)) as i64),
        }
    }

    fn get_name(&self, type_id: u32) -> String {
        self.types[type_id as usize].format_name()
    }
}

fn is_array(type_name: &str) -> bool {
    type_name.strip_suffix(']').is_some_and(|name| name.trim_end_matches(',').ends_with('['))
}

fn is_application_type(type_name: &str) -> bool {
    !is_array(type_name) && !FRAMEWORK_PREFIXES.iter().any(|prefix| type_name.starts_with(prefix))
}
