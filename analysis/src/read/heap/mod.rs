//! Finds what keeps the objects of a managed heap alive: dominators, retained sizes and root paths.
//!
//! Invariant: nothing recurses over the graph, because a linked list can be millions of objects deep.

mod dominators;
mod graph;
mod path_tree;
mod retention;
mod walk;

pub(crate) use self::graph::{MAX_HEAP_OBJECTS, MAX_HEAP_REFERENCES};
pub(super) use self::{
    graph::{HeapGraph, NodeType, TypeTable},
    retention::RetentionTracker,
    walk::HeapWalkReader,
};
