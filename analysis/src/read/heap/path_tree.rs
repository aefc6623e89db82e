//! Groups the reachable objects by their root and the types on their shortest path from it.
//!
//! Invariant: a group has a higher index than its parent.
//! Invariant: a static field takes precedence over other roots, which are often transient.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{
    dominators::DominatorTree,
    graph::{HeapGraph, NONE, NodeType},
};
use crate::model::add_saturating;

/// An object beyond either limit joins the group of the object that references it.
const MAX_PATH_LENGTH: u32 = 64;
const MAX_GROUP_COUNT: usize = 400_000;

pub(super) struct PathTree {
    pub groups: Vec<PathGroup>,
    /// By type id. An object that another object of its type dominates counts once.
    pub retained_bytes_by_type: Vec<u64>,
}

/// The objects that have one path. Consecutive objects of one type are one element of a path.
#[derive(Default)]
pub(super) struct PathGroup {
    /// `NONE` for the group of a root.
    pub parent: u32,
    pub type_id: u32,
    pub root_type_id: u32,
    /// A hash of the names on the path, which is the same in every snapshot.
    pub path_hash: u64,
    pub object_count: u64,
    pub shallow_bytes: u64,
    pub retained_bytes: u64,
    /// The part of `retained_bytes` from members that no object dominates.
    pub top_level_bytes: u64,
    /// The group of the immediate dominator of one member.
    pub dominator_group: u32,
    /// The type id of a second root that reaches the members that no object dominates.
    pub other_root_type_id: Option<u32>,
    depth: u32,
}

impl PathTree {
    pub fn compute(graph: &HeapGraph, dominator_tree: &DominatorTree) -> Self {
        let mut search = PathSearch::new(graph);
        search.assign_groups();
        let PathSearch { mut groups, group_indexes, .. } = search;

        let mut retained_bytes_by_type = vec![0; graph.types.len()];
        // The end of the last counted dominator subtree, so that nested members count once.
        let mut group_subtree_ends = vec![0; groups.len()];
        let mut type_subtree_ends = vec![0; graph.types.len()];
        let mut is_top_level = vec![false; graph.get_node_count()];
        let mut top_level_subtree_end = 0;
        for (preorder_index, &node) in
            (0_u32..).zip(&dominator_tree.nodes).filter(|&(_, &node)| graph.is_object(node))
        {
            let retained_bytes = dominator_tree.retained_bytes[preorder_index as usize];
            let count_outermost_bytes = |subtree_end: &mut u32| {
                let is_outermost = preorder_index >= *subtree_end;
                *subtree_end = (preorder_index
                    + dominator_tree.subtree_sizes[preorder_index as usize])
                    .max(*subtree_end);
                if is_outermost { retained_bytes } else { 0 }
            };
            let type_id = graph.type_ids[node as usize] as usize;
            let type_bytes = count_outermost_bytes(&mut type_subtree_ends[type_id]);
            add_saturating(&mut retained_bytes_by_type[type_id], type_bytes);

            let group_index = group_indexes[node as usize] as usize;
            let group = &mut groups[group_index];
            group.object_count += u64::from(group.type_id as usize == type_id);
            group.dominator_group =
                group_indexes[dominator_tree.dominators[preorder_index as usize] as usize];
            add_saturating(&mut group.shallow_bytes, graph.sizes[node as usize]);
            add_saturating(
                &mut group.retained_bytes,
                count_outermost_bytes(&mut group_subtree_ends[group_index]),
            );
            is_top_level[node as usize] = preorder_index >= top_level_subtree_end;
            add_saturating(
                &mut group.top_level_bytes,
                count_outermost_bytes(&mut top_level_subtree_end),
            );
        }
        find_other_roots(graph, &group_indexes, &is_top_level, &mut groups);
        Self { groups, retained_bytes_by_type }
    }
}

fn find_other_roots(
    graph: &HeapGraph,
    group_indexes: &[u32],
    is_top_level: &[bool],
    groups: &mut [PathGroup],
) {
    for (source, &source_group) in (0..).zip(group_indexes).filter(|&(_, &group)| group != NONE) {
        for &target in graph.get_targets(source).iter().filter(|&&node| is_top_level[node as usize])
        {
            let source_root_type_id = groups[source_group as usize].root_type_id;
            let group = &mut groups[group_indexes[target as usize] as usize];
            let is_static = |id: u32| matches!(graph.types[id as usize], NodeType::StaticField(_));
            // The runtime also references the value of each static field from a handle's array.
            let is_static_storage = group.depth == 1
                && is_static(group.root_type_id)
                && !is_static(source_root_type_id);
            let is_preferred = group.other_root_type_id.is_none_or(|other_type_id| {
                is_static(source_root_type_id) && !is_static(other_type_id)
            });
            if source_root_type_id != group.root_type_id && !is_static_storage && is_preferred {
                group.other_root_type_id = Some(source_root_type_id);
            }
        }
    }
}

/// A breadth-first search from the static fields, and then from the other roots.
struct PathSearch<'a> {
    graph: &'a HeapGraph,
    groups: Vec<PathGroup>,
    /// By node. `NONE` until the node is visited.
    group_indexes: Vec<u32>,
    /// Keyed by parent group and type id.
    child_groups: FxHashMap<(u32, u32), u32>,
}

impl<'a> PathSearch<'a> {
    fn new(graph: &'a HeapGraph) -> Self {
        let group_indexes = vec![NONE; graph.get_node_count()];
        Self { graph, groups: Vec::new(), group_indexes, child_groups: FxHashMap::default() }
    }

    fn assign_groups(&mut self) {
        let graph = self.graph;
        let mut roots = Vec::new();
        self.group_indexes[graph.root as usize] = self.intern_group(NONE, graph.root);
        let mut pending_roots = vec![graph.root];
        while let Some(root) = pending_roots.pop() {
            roots.push(root);
            for &target in graph.get_targets(root) {
                if !graph.is_object(target) && self.group_indexes[target as usize] == NONE {
                    self.group_indexes[target as usize] = self.intern_group(NONE, target);
                    pending_roots.push(target);
                }
            }
        }
        // The order by name makes the choice between equally short paths the same in each snapshot.
        roots.sort_by_key(|&root| graph.get_type(root));
        let static_field_count =
            roots.partition_point(|&root| matches!(graph.get_type(root), NodeType::StaticField(_)));
        let (static_fields, other_roots) = roots.split_at(static_field_count);
        self.visit_reachable_objects(static_fields);
        self.visit_reachable_objects(other_roots);
    }

    fn visit_reachable_objects(&mut self, roots: &[u32]) {
        let mut queue = std::collections::VecDeque::from(roots.to_vec());
        while let Some(node) = queue.pop_front() {
            let parent = self.group_indexes[node as usize];
            for &target in self.graph.get_targets(node) {
                if self.group_indexes[target as usize] == NONE {
                    self.group_indexes[target as usize] = self.intern_group(parent, target);
                    queue.push_back(target);
                }
            }
        }
    }

    fn intern_group(&mut self, parent: u32, node: u32) -> u32 {
        let type_id = self.graph.type_ids[node as usize];
        let parent_group = self.groups.get(parent as usize);
        if parent_group.is_some_and(|group| group.type_id == type_id && group.depth > 0) {
            return parent;
        }
        if let Some(&index) = self.child_groups.get(&(parent, type_id)) {
            return index;
        }
        let is_at_group_limit = self.groups.len() >= MAX_GROUP_COUNT;
        if parent_group.is_some_and(|group| is_at_group_limit || group.depth >= MAX_PATH_LENGTH) {
            return parent;
        }
        let parent_hash = parent_group.map(|group| group.path_hash);
        let group = PathGroup {
            parent,
            type_id,
            root_type_id: parent_group.map_or(type_id, |group| group.root_type_id),
            path_hash: FxBuildHasher.hash_one((parent_hash, self.graph.get_type(node))),
            depth: parent_group.map_or(0, |group| group.depth + 1),
            dominator_group: NONE,
            ..PathGroup::default()
        };
        self.child_groups.insert((parent, type_id), self.groups.len() as u32);
        self.groups.push(group);
        self.groups.len() as u32 - 1
    }
}
