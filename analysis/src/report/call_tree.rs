//! Extracts the heaviest callers or callees of one function.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
};

use fleetcap_protocol::{
    api::{CallDirection, CallTree, CallTreeNode},
    model::ValidationError,
    text::{format_list, format_suggestion, truncate_text},
};

use super::{Report, ranking::iter_function_stacks};
use crate::{
    format::format_variant,
    model::{Metric, NameId, Profile, add_saturating},
};

#[derive(Debug, Clone, Copy)]
pub struct CallTreeOptions<'a> {
    /// With `None`, the roots are the outermost frames for callees, and the leaves for callers.
    pub function: Option<&'a str>,
    pub direction: CallDirection,
    pub metric: Metric,
    pub max_depth: usize,
    pub max_node_count: usize,
}

#[derive(Default)]
struct Node {
    name: NameId,
    total: u64,
    self_weight: u64,
    children: BTreeMap<NameId, usize>,
    is_selected: bool,
}

impl Report {
    pub fn build_call_tree(&self, options: CallTreeOptions) -> Result<CallTree, ValidationError> {
        let CallTreeOptions { function, direction, metric, max_depth, max_node_count } = options;
        let profile = &self.profile;
        let root_name = function.map(|text| find_function(profile, metric, text)).transpose()?;
        let (mut nodes, mut frames) = (vec![Node::default()], Vec::new());
        for (stack, weight) in iter_function_stacks(profile, metric) {
            frames.clear();
            frames.extend(profile.iter_frames(stack));
            if direction == CallDirection::Callees {
                frames.reverse();
            }
            // A recursive function counts once for each stack.
            let is_root = |name: &NameId| root_name.is_none_or(|root_name| *name == root_name);
            let Some(start) = frames.iter().position(is_root) else { continue };
            let leaf_index = if direction == CallDirection::Callees { frames.len() - 1 } else { 0 };
            let mut parent = 0;
            for (index, &name) in frames.iter().enumerate().skip(start).take(max_depth) {
                let node_count = nodes.len();
                parent = *nodes[parent].children.entry(name).or_insert(node_count);
                nodes.extend((parent == node_count).then(|| Node { name, ..Node::default() }));
                add_saturating(&mut nodes[parent].total, weight);
                if index == leaf_index {
                    add_saturating(&mut nodes[parent].self_weight, weight);
                }
            }
        }
        select_heaviest(&mut nodes, max_node_count);
        let listed_nodes = list_selected(&nodes, profile);
        Ok(CallTree {
            metric: metric.name(),
            unit: self.get_unit(metric).to_owned(),
            total: self.get_total(metric),
            omitted: nodes.len() - 1 - listed_nodes.len(),
            nodes: listed_nodes,
        })
    }
}

/// Finds the function named `text`, or else the only one whose name contains it.
fn find_function(profile: &Profile, metric: Metric, text: &str) -> Result<NameId, ValidationError> {
    let costs = profile.compute_costs_of_stacks(iter_function_stacks(profile, metric));
    let mut functions: Vec<_> = costs.keys().map(|&id| (profile.get_name(id), id)).collect();
    functions.sort_by_key(|&(name, id)| (Reverse(costs[&id].total), name));
    let lowercase_text = text.trim().to_lowercase();
    let is_match = |(name, _): &&(&str, NameId)| name.to_lowercase().contains(&lowercase_text);
    let matches: Vec<_> = functions.iter().filter(is_match).collect();
    let exact_match = matches.iter().find(|(name, _)| *name == text.trim());
    let text = truncate_text(text, 200);
    match (exact_match, &matches[..]) {
        (Some((_, id)), _) | (None, [(_, id)]) => Ok(*id),
        (None, []) => Err(ValidationError(format!(
            "no function with {} matches `{text}`; {}",
            metric.display_name(),
            truncate_text(&format_suggestion(&text, functions.iter().map(|(name, _)| *name)), 500)
        ))),
        (None, _) => Err(ValidationError(format!(
            "`{text}` matches several functions; choose from {}",
            format_list(matches.iter().map(|(name, _)| truncate_text(name, 200)), 8)
        ))),
    }
}

/// Selects nodes by descending total. A parent is always selected before its children.
fn select_heaviest(nodes: &mut [Node], max_node_count: usize) {
    let mut candidates = BinaryHeap::from([(0, Reverse(0))]);
    for _ in 0..=max_node_count {
        let Some((_, Reverse(index))) = candidates.pop() else { return };
        nodes[index].is_selected = true;
        let children = nodes[index].children.values();
        candidates.extend(children.map(|&child| (nodes[child].total, Reverse(child))));
    }
}

fn list_selected(nodes: &[Node], profile: &Profile) -> Vec<CallTreeNode> {
    let (mut listed_nodes, mut pending) = (Vec::new(), vec![(&nodes[0], 0_u32)]);
    while let Some((node, level)) = pending.pop() {
        listed_nodes.extend(level.checked_sub(1).map(|depth| CallTreeNode {
            depth,
            function: profile.get_name(node.name).to_owned(),
            category: format_variant(profile.get_category(node.name)),
            total: node.total,
            self_weight: node.self_weight,
        }));
        let children = node.children.values().map(|&child| &nodes[child]);
        let mut children: Vec<_> = children.filter(|child| child.is_selected).collect();
        children.sort_by_key(|child| (child.total, Reverse(profile.get_name(child.name))));
        pending.extend(children.into_iter().map(|child| (child, level + 1)));
    }
    listed_nodes
}
