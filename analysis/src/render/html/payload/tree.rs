//! Flattens the report's stacks into a tree in pre-order, and prunes its lightest nodes.
//!
//! Invariant: the order of nodes depends only on names, so that a URL stays valid for the same files.

use super::{frames::FrameTable, write_column};
use crate::{
    model::{Metric, NameId, Profile, StackId, add_saturating, compute_ratio},
    report::Report,
};

pub(super) struct StackTree<'a> {
    profile: &'a Profile,
    /// The depth and the name of each node after the root. `None` replaces pruned callees.
    nodes: Vec<(u32, Option<NameId>)>,
    /// Indexed by `StackId`. The root is node 0.
    node_indexes: Vec<u32>,
    pub pruned_node_count: usize,
}

impl<'a> StackTree<'a> {
    /// Keeps at most `max_node_count` stacks, and gives each at most one node for pruned callees.
    pub fn new(report: &'a Report, metrics: &[Metric], max_node_count: usize) -> Self {
        let profile = &report.profile;
        let shares = compute_max_shares(report, metrics);
        let order = list_in_preorder(profile, |stack| shares[stack] > 0.0);

        // A caller has at least its callee's share, and less depth, so it is kept whenever that is.
        let mut ranking = order.clone();
        if ranking.len() > max_node_count {
            ranking.sort_by(|a, b| shares[b.0].total_cmp(&shares[a.0]).then(a.1.cmp(&b.1)));
            ranking.truncate(max_node_count);
        }
        let mut is_kept = vec![false; shares.len()];
        is_kept[Profile::ROOT] = true;
        ranking.iter().for_each(|&(stack, _)| is_kept[stack] = true);

        let stacks = profile.stacks();
        let (mut nodes, mut node_indexes) = (Vec::new(), vec![0; stacks.len()]);
        let mut placeholder_indexes = vec![None; stacks.len()];
        for &(stack, depth) in &order {
            let mut push_node = |name| {
                nodes.push((depth, name));
                nodes.len() as u32
            };
            let caller = stacks[stack].caller;
            node_indexes[stack] = match (is_kept[stack], is_kept[caller]) {
                (true, _) => push_node(Some(stacks[stack].name)),
                (_, true) => *placeholder_indexes[caller].get_or_insert_with(|| push_node(None)),
                _ => node_indexes[caller],
            };
        }
        Self { profile, nodes, node_indexes, pruned_node_count: order.len() - ranking.len() }
    }

    pub fn count_nodes(&self) -> usize {
        self.nodes.len() + 1
    }

    pub fn get_node_index(&self, stack: StackId) -> u32 {
        self.node_indexes[stack]
    }

    /// Returns the weight of the stacks that lost their innermost frames.
    pub fn compute_pruned_weight(&self, metric: Metric) -> u64 {
        let is_pruned = |stack| {
            let index = self.get_node_index(stack).checked_sub(1);
            index.is_some_and(|index| self.nodes[index as usize].1.is_none())
        };
        let stacks = self.profile.iter_weighted_stacks(metric);
        let weights = stacks.filter(|&(stack, _)| is_pruned(stack)).map(|(_, weight)| weight);
        weights.fold(0, u64::saturating_add)
    }

    /// Writes two columns: the levels between the previous node and each node's caller, and frames.
    pub fn write_columns(&self, frames: &mut FrameTable, bytes: &mut Vec<u8>) {
        let depths = || self.nodes.iter().map(|&(depth, _)| u64::from(depth));
        let previous_depths = std::iter::once(0).chain(depths());
        write_column(previous_depths.zip(depths()).map(|(from, to)| from + 1 - to), bytes);
        let get_frame = |&(_, name): &(u32, Option<NameId>)| {
            name.map_or(FrameTable::PRUNED_INDEX, |name| frames.intern_frame(name))
        };
        write_column(self.nodes.iter().map(get_frame), bytes);
    }
}

/// Returns each stack's highest share of a metric, with its callees, in the report or the baseline.
fn compute_max_shares(report: &Report, metrics: &[Metric]) -> Vec<f64> {
    let stacks = report.profile.stacks();
    let mut shares = vec![0.0_f64; stacks.len()];
    let mut add_weights = |weights: &mut dyn Iterator<Item = (StackId, u64)>| {
        let mut totals = vec![0; stacks.len()];
        weights.for_each(|(stack, weight)| add_saturating(&mut totals[stack], weight));
        for stack in (1..stacks.len()).rev() {
            let total = totals[stack];
            add_saturating(&mut totals[stacks[stack].caller], total);
        }
        for (share, &total) in shares.iter_mut().zip(&totals) {
            *share = share.max(compute_ratio(total, totals[Profile::ROOT]));
        }
    };
    for &metric in metrics {
        add_weights(&mut report.profile.iter_weighted_stacks(metric));
        if let Some(baseline) = &report.baseline {
            add_weights(&mut baseline.weights[metric as usize].iter().copied());
        }
    }
    shares
}

/// Returns the stacks for which `is_included` holds, each with its depth. Callees are in name order.
fn list_in_preorder(
    profile: &Profile,
    is_included: impl Fn(StackId) -> bool,
) -> Vec<(StackId, u32)> {
    let stacks = profile.stacks();
    let mut callees: Vec<_> = (1..stacks.len()).filter(|&stack| is_included(stack)).collect();
    callees.sort_unstable_by_key(|&id| (stacks[id].caller, profile.get_name(stacks[id].name)));
    let mut callees_by_caller: Vec<&[StackId]> = vec![&[]; stacks.len()];
    for siblings in callees.chunk_by(|&a, &b| stacks[a].caller == stacks[b].caller) {
        callees_by_caller[stacks[siblings[0]].caller] = siblings;
    }
    let (mut order, mut pending) = (Vec::new(), vec![(Profile::ROOT, 0)]);
    while let Some((stack, depth)) = pending.pop() {
        order.extend((depth > 0).then_some((stack, depth)));
        pending.extend(callees_by_caller[stack].iter().rev().map(|&callee| (callee, depth + 1)));
    }
    order
}
