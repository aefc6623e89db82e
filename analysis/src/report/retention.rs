//! Summarizes what keeps each host's heap alive.

use std::cmp::Reverse;

use serde::Serialize;

use crate::merge::MergedProfile;

const MAX_DOMINATORS_PER_HOST: usize = 20;

#[derive(Debug, Clone, Serialize)]
pub struct RetentionSummary {
    /// Sorted by descending retained size.
    pub retention: Vec<HostRetentionPath>,
    pub heap_graphs: Vec<HostHeapGraph>,
}

/// The objects of one host that one reference chain from a GC root keeps alive.
#[derive(Debug, Clone, Serialize)]
pub struct HostRetentionPath {
    pub host: String,
    pub root: String,
    /// A second root that also reaches the objects, so that clearing `root` does not free them.
    pub other_root: Option<String>,
    /// The types from the root's object to `type`, inclusive.
    pub path: Vec<String>,
    /// The type in `path` whose objects retain `retained_bytes`.
    pub owner: String,
    /// The type that accumulates at the end of the path.
    #[serde(rename = "type")]
    pub type_name: String,
    pub objects: u64,
    pub retained_bytes: u64,
    /// Growth is relative to the process's first snapshot, and `None` if there is only one.
    pub objects_growth: Option<i64>,
    pub bytes_growth: Option<i64>,
}

/// The last heap graph of each of a host's processes.
#[derive(Debug, Clone, Serialize)]
pub struct HostHeapGraph {
    pub host: String,
    pub objects: u64,
    pub references: u64,
    pub bytes: u64,
    pub reachable_bytes: u64,
    /// The single objects that retain the most. One can dominate another.
    pub dominators: Vec<HeapDominator>,
}

#[derive(Debug, Clone, Serialize)]
pub struct HeapDominator {
    #[serde(rename = "type")]
    pub type_name: String,
    pub retained_bytes: u64,
    pub retained_objects: u64,
}

impl RetentionSummary {
    pub(super) fn from_merged_profile(merged: &MergedProfile) -> Self {
        let (mut retention, mut heap_graphs) = (Vec::new(), Vec::new());
        for (name, host) in &merged.hosts {
            retention.extend(host.stats.retention.iter().map(|path| HostRetentionPath {
                host: name.clone(),
                root: path.root.clone(),
                other_root: path.other_root.clone(),
                path: path.path.clone(),
                owner: path.path[path.owner_index].clone(),
                type_name: path.type_name.clone(),
                objects: path.object_count,
                retained_bytes: path.retained_bytes,
                objects_growth: path.growth_objects,
                bytes_growth: path.growth_bytes,
            }));
            let graph = &host.stats.heap_graph;
            let mut dominators: Vec<_> = graph.dominators.iter().collect();
            dominators.sort_by_key(|node| (Reverse(node.retained_bytes), &node.type_name));
            let dominators =
                dominators.into_iter().take(MAX_DOMINATORS_PER_HOST).map(|node| HeapDominator {
                    type_name: node.type_name.clone(),
                    retained_bytes: node.retained_bytes,
                    retained_objects: node.retained_object_count,
                });
            heap_graphs.extend((graph.object_count > 0).then(|| HostHeapGraph {
                host: name.clone(),
                objects: graph.object_count,
                references: graph.reference_count,
                bytes: graph.total_bytes,
                reachable_bytes: graph.reachable_bytes,
                dominators: dominators.collect(),
            }));
        }
        retention.sort_by(|a, b| {
            (b.retained_bytes, &a.host, &a.root, &a.path).cmp(&(
                a.retained_bytes,
                &b.host,
                &b.root,
                &b.path,
            ))
        });
        Self { retention, heap_graphs }
    }

    /// Returns the approximate memory use in bytes.
    pub(super) fn get_memory_size(&self) -> usize {
        let names = self.retention.iter().flat_map(|path| &path.path);
        names.map(|name| name.len() + 128).sum::<usize>() + self.heap_graphs.len() * 4000
    }
}

impl HostRetentionPath {
    /// Formats the types without their namespaces, as in `List<Order> → Order[] → Order`.
    pub fn format_path(&self) -> String {
        let types: Vec<_> = self.path.iter().map(|name| shorten_type_name(name)).collect();
        types.join(" → ")
    }
}

/// Shortens ``System.Collections.Generic.List`1[Shop.Order]`` to `List<Order>`.
pub(crate) fn shorten_type_name(name: &str) -> String {
    let (mut short_name, mut open_brackets) = (String::new(), Vec::new());
    for part in name.split_inclusive(['[', ']', '<', '>', ',', '+']) {
        let is_qualified_name = !part.contains(' ');
        let part = part.rsplit('.').next().filter(|_| is_qualified_name).unwrap_or(part);
        let (identifier, delimiter) = part.split_at(part.trim_end_matches(['[', ']', '+']).len());
        short_name += identifier.split('`').next().unwrap_or_default();
        let delimiter = match delimiter {
            "[" => {
                open_brackets.push(short_name.len());
                "["
            }
            "]" => match open_brackets.pop() {
                Some(start) if short_name[start + 1..].contains(|c| c != ',') => {
                    short_name.replace_range(start..=start, "<");
                    ">"
                }
                _ => "]",
            },
            delimiter => delimiter,
        };
        short_name += delimiter;
    }
    short_name
}
