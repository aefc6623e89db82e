//! The object graph of one heap snapshot, in compressed sparse row form.
//!
//! Invariant: `root`, every target and every type id is a valid index.

use rustc_hash::FxHashMap;

use crate::model::{MAX_NAME_BYTES, UNKNOWN_FRAME};

pub(crate) const MAX_HEAP_OBJECTS: usize = 50_000_000;
pub(crate) const MAX_HEAP_REFERENCES: usize = 200_000_000;
/// The absence of a node, a type or a path.
pub(super) const NONE: u32 = u32::MAX;

pub(in crate::read) struct HeapGraph {
    pub root: u32,
    pub types: Vec<NodeType>,
    /// By node.
    pub type_ids: Vec<u32>,
    /// By node, in bytes.
    pub sizes: Vec<u64>,
    /// The references of node `n` are `targets[offsets[n]..offsets[n + 1]]`.
    pub offsets: Vec<u32>,
    pub targets: Vec<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::read) enum NodeType {
    /// A synthetic node that references the value of the named static field.
    StaticField(String),
    /// A synthetic node for the named kind of root, such as strong handles.
    Root(String),
    Object(String),
}

/// Assigns one id to each distinct type.
#[derive(Default)]
pub(in crate::read) struct TypeTable {
    pub types: Vec<NodeType>,
    ids: FxHashMap<NodeType, u32>,
}

impl HeapGraph {
    pub fn get_node_count(&self) -> usize {
        self.sizes.len()
    }

    #[inline]
    pub fn get_targets(&self, node: u32) -> &[u32] {
        let node = node as usize;
        &self.targets[self.offsets[node] as usize..self.offsets[node + 1] as usize]
    }

    #[inline]
    pub fn get_type(&self, node: u32) -> &NodeType {
        &self.types[self.type_ids[node as usize] as usize]
    }

    #[inline]
    pub fn is_object(&self, node: u32) -> bool {
        node != self.root && matches!(self.get_type(node), NodeType::Object(_))
    }
}

impl NodeType {
    pub fn format_name(&self) -> String {
        match self {
            Self::StaticField(name) => format!("static {name}"),
            Self::Root(name) | Self::Object(name) => name.clone(),
        }
    }
}

impl TypeTable {
    pub fn intern(&mut self, create_type: fn(String) -> NodeType, name: &str) -> u32 {
        let name = if name.is_empty() { UNKNOWN_FRAME } else { name };
        let node_type = create_type(name[..name.floor_char_boundary(MAX_NAME_BYTES)].to_owned());
        *self.ids.entry(node_type).or_insert_with_key(|node_type| {
            self.types.push(node_type.clone());
            self.types.len() as u32 - 1
        })
    }
}
