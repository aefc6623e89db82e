//! Computes the dominator tree of a heap graph, with the Lengauer-Tarjan algorithm.
//!
//! Semi-NCA is quadratic on a linked list whose values have a second owner, as in an LRU cache.

use super::graph::{HeapGraph, NONE};
use crate::model::add_saturating;

/// The reachable nodes, in a preorder of the dominator tree. All vectors have that order.
pub(super) struct DominatorTree {
    pub nodes: Vec<u32>,
    /// The node id of the immediate dominator. The root is its own.
    pub dominators: Vec<u32>,
    /// The node at `index` dominates the range `index..index + subtree_sizes[index]`.
    pub subtree_sizes: Vec<u32>,
    pub retained_bytes: Vec<u64>,
}

impl DominatorTree {
    pub fn compute(graph: &HeapGraph) -> Self {
        let search = DepthFirstSearch::run(graph);
        let predecessors = Predecessors::compute(graph, &search);
        let DepthFirstSearch { nodes, numbers, parents } = search;
        drop(numbers);
        let dominators = compute_immediate_dominators(predecessors, parents);

        // A dominator has a lower number than the nodes that it dominates.
        let mut subtree_sizes = vec![1_u32; nodes.len()];
        for number in (1..nodes.len()).rev() {
            subtree_sizes[dominators[number] as usize] += subtree_sizes[number];
        }
        let mut tree = Self {
            nodes: vec![graph.root; nodes.len()],
            dominators: vec![graph.root; nodes.len()],
            subtree_sizes: vec![nodes.len() as u32; nodes.len()],
            retained_bytes: Vec::new(),
        };
        let mut next_child_indexes = vec![1_u32; nodes.len()];
        for number in 1..nodes.len() {
            let dominator = dominators[number] as usize;
            let index = next_child_indexes[dominator];
            next_child_indexes[dominator] += subtree_sizes[number];
            next_child_indexes[number] = index + 1;
            tree.nodes[index as usize] = nodes[number];
            tree.dominators[index as usize] = nodes[dominator];
            tree.subtree_sizes[index as usize] = subtree_sizes[number];
        }
        drop((nodes, dominators, subtree_sizes, next_child_indexes));
        tree.retained_bytes = tree.sum_subtrees(graph);
        tree
    }

    fn sum_subtrees(&self, graph: &HeapGraph) -> Vec<u64> {
        let mut sums: Vec<_> = self.nodes.iter().map(|&node| graph.sizes[node as usize]).collect();
        for index in (0..sums.len()).rev() {
            let (mut child, end) = (index + 1, index + self.subtree_sizes[index] as usize);
            while child < end {
                let child_bytes = sums[child];
                add_saturating(&mut sums[index], child_bytes);
                child += self.subtree_sizes[child] as usize;
            }
        }
        sums
    }
}

/// Numbers the reachable nodes in depth-first preorder.
struct DepthFirstSearch {
    /// By number.
    nodes: Vec<u32>,
    /// By node.
    numbers: Vec<u32>,
    /// By number, the number of the parent in the search tree.
    parents: Vec<u32>,
}

impl DepthFirstSearch {
    fn run(graph: &HeapGraph) -> Self {
        let mut numbers = vec![NONE; graph.get_node_count()];
        numbers[graph.root as usize] = 0;
        let (mut nodes, mut parents) = (vec![graph.root], vec![0]);
        // Each entry has a node and the count of its visited references.
        let mut stack = vec![(graph.root, 0_u32)];
        while let Some((node, visited_count)) = stack.last_mut() {
            let Some(&target) = graph.get_targets(*node).get(*visited_count as usize) else {
                stack.pop();
                continue;
            };
            *visited_count += 1;
            if numbers[target as usize] == NONE {
                numbers[target as usize] = nodes.len() as u32;
                nodes.push(target);
                parents.push(numbers[*node as usize]);
                stack.push((target, 0));
            }
        }
        Self { nodes, numbers, parents }
    }
}

/// The reversed references between reachable nodes, by depth-first number.
struct Predecessors {
    offsets: Vec<u32>,
    sources: Vec<u32>,
}

impl Predecessors {
    fn compute(graph: &HeapGraph, search: &DepthFirstSearch) -> Self {
        let iter_references = || {
            let sources = (0..).zip(&search.numbers).filter(|&(_, &number)| number != NONE);
            sources.flat_map(|(node, &source)| {
                let targets = graph.get_targets(node).iter();
                targets.map(move |&target| (source, search.numbers[target as usize] as usize))
            })
        };
        let mut offsets = vec![0_u32; search.nodes.len() + 1];
        iter_references().for_each(|(_, target)| offsets[target] += 1);
        let mut end = 0;
        for offset in &mut offsets {
            end += *offset;
            *offset = end;
        }
        let mut sources = vec![0; end as usize];
        iter_references().for_each(|(source, target)| {
            offsets[target] -= 1;
            sources[offsets[target] as usize] = source;
        });
        Self { offsets, sources }
    }
}

/// The state of one node in the link-eval forest. The fields are adjacent for cache locality.
#[derive(Clone, Copy)]
struct ForestNode {
    ancestor: u32,
    /// The node with the lowest semidominator on the compressed path to `ancestor`.
    label: u32,
    label_semidominator: u32,
}

/// Returns the number of each node's immediate dominator, by depth-first number.
fn compute_immediate_dominators(predecessors: Predecessors, parents: Vec<u32>) -> Vec<u32> {
    let count = parents.len();
    let create_node =
        |(label, ancestor)| ForestNode { ancestor, label, label_semidominator: label };
    let mut forest: Vec<_> = (0..).zip(parents).map(create_node).collect();
    let mut semidominators = vec![0_u32; count];
    // Until a node's dominator is known, its element links the nodes of one bucket.
    let mut dominators = vec![0_u32; count];
    let mut bucket_heads = vec![NONE; count];
    let mut path = Vec::new();
    for number in (0..count).rev() {
        let mut member = bucket_heads[number];
        while member != NONE {
            let minimum = evaluate_path(&mut forest, member, number as u32, &mut path);
            let is_dominator = minimum.label_semidominator as usize >= number;
            let dominator = if is_dominator { number as u32 } else { minimum.label };
            member = std::mem::replace(&mut dominators[member as usize], dominator);
        }
        if number == 0 {
            break;
        }
        let range =
            predecessors.offsets[number] as usize..predecessors.offsets[number + 1] as usize;
        let mut semidominator = forest[number].ancestor;
        for &source in &predecessors.sources[range] {
            semidominator = semidominator.min(match source as usize <= number {
                true => source,
                false => {
                    evaluate_path(&mut forest, source, number as u32, &mut path).label_semidominator
                }
            });
        }
        semidominators[number] = semidominator;
        forest[number].label_semidominator = semidominator;
        dominators[number] =
            std::mem::replace(&mut bucket_heads[semidominator as usize], number as u32);
    }
    for number in 1..count {
        if dominators[number] != semidominators[number] {
            dominators[number] = dominators[dominators[number] as usize];
        }
    }
    dominators
}

/// Compresses the forest path from `start` through the nodes above `current`, which are linked.
#[inline]
fn evaluate_path(
    forest: &mut [ForestNode],
    start: u32,
    current: u32,
    path: &mut Vec<u32>,
) -> ForestNode {
    let mut number = start;
    while forest[number as usize].ancestor > current {
        path.push(number);
        number = forest[number as usize].ancestor;
    }
    let mut minimum = forest[number as usize];
    while let Some(number) = path.pop() {
        let node = &mut forest[number as usize];
        if node.label_semidominator <= minimum.label_semidominator {
            minimum = ForestNode { ancestor: minimum.ancestor, ..*node };
        }
        *node = minimum;
    }
    minimum
}
