//! V8's `.cpuprofile`, from Node.js or Chrome: a call tree, and the node of each sample.

use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::{
    ReadError, Recording, invalid_data_error,
    json::JsonProfile,
    samples::SampleState,
    source::MemoryBudget,
    spec::{FormatSpec, group_by_capture, has_suffix},
};
use crate::model::{NameId, Profile, get_file_name, remove_query};

pub(super) const FORMAT: FormatSpec = FormatSpec {
    name: ".cpuprofile",
    matches_name: |name| has_suffix(name, &[".cpuprofile"]),
    matches_content: |prefix| {
        let has_tree = prefix.has_json_keys(&["nodes", "callFrame"])
            || prefix.has_json_keys(&["head", "hitCount"]);
        // A Chrome trace has profiles inside its events.
        has_tree && !prefix.has_json_keys(&["ph"])
    },
    stem_suffixes: &[".cpuprofile"],
    group_files: |sources, _| group_by_capture(sources),
    create_reader: |_| Document::create_reader(),
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    #[serde(default)]
    nodes: Vec<Node>,
    /// Older versions have nested nodes, and times in seconds.
    head: Option<NestedNode>,
    #[serde(default)]
    samples: Vec<u64>,
    #[serde(default)]
    start_time: f64,
    #[serde(default)]
    end_time: f64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    id: u64,
    call_frame: CallFrame,
    #[serde(default)]
    hit_count: u64,
    #[serde(default)]
    children: Vec<u64>,
    /// Some writers link nodes to their parent instead.
    parent: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NestedNode {
    #[serde(default)]
    id: u64,
    #[serde(default)]
    function_name: String,
    #[serde(default)]
    url: String,
    #[serde(default)]
    line_number: i64,
    #[serde(default)]
    hit_count: u64,
    #[serde(default)]
    children: Vec<NestedNode>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CallFrame {
    function_name: String,
    url: String,
    /// The first line is 0.
    line_number: i64,
}

impl JsonProfile for Document {
    const DESCRIPTION: &str = "a V8 CPU profile";

    fn write_recording(
        self,
        is_complete: bool,
        budget: MemoryBudget,
        recording: &mut Recording,
    ) -> Result<(), ReadError> {
        let Document { mut nodes, head, samples, start_time, end_time } = self;
        let duration_ns = (end_time - start_time) * if head.is_some() { 1e9 } else { 1e3 };
        head.into_iter().for_each(|head| flatten_tree(head, None, &mut nodes));
        if nodes.is_empty() && is_complete {
            return Err(invalid_data_error("expected a V8 CPU profile: it has no nodes"));
        }
        let indexes: FxHashMap<_, _> =
            nodes.iter().enumerate().map(|(index, node)| (node.id, index)).collect();
        let mut counts: Vec<_> =
            nodes.iter().map(|node| if samples.is_empty() { node.hit_count } else { 0 }).collect();
        for id in &samples {
            let index = indexes.get(id).ok_or_else(|| {
                invalid_data_error(format!("a sample has the undefined node {id}"))
            })?;
            counts[*index] += 1;
        }
        let total_count = counts.iter().copied().fold(0, u64::saturating_add);
        let period_ns = if is_complete { (duration_ns / total_count as f64) as u64 } else { 0 };

        let mut children: Vec<Vec<usize>> = vec![Vec::new(); nodes.len()];
        let mut has_parent = vec![false; nodes.len()];
        for (index, node) in nodes.iter().enumerate() {
            let child_links =
                node.children.iter().filter_map(|id| Some((index, *indexes.get(id)?)));
            let parent_link = node.parent.and_then(|id| Some((*indexes.get(&id)?, index)));
            for (parent, child) in child_links.chain(parent_link) {
                // Only the first link counts, so the traversal cannot enter a cycle.
                if !std::mem::replace(&mut has_parent[child], true) {
                    children[parent].push(child);
                }
            }
        }
        let roots = (0..nodes.len()).filter(|&index| !has_parent[index]);
        let mut pending: Vec<_> = roots.map(|index| (index, Profile::ROOT)).collect();
        while let Some((index, caller)) = pending.pop() {
            let (frame, count) = (&nodes[index].call_frame, counts[index]);
            let name = frame.intern(&mut recording.profile);
            let stack = name.map_or(caller, |name| recording.profile.intern_stack(caller, name));
            budget.check_profile(&recording.profile, 0)?;
            pending.extend(children[index].iter().map(|&child| (child, stack)));
            let state = if frame.function_name == "(idle)" {
                SampleState::Blocked
            } else {
                SampleState::Running
            };
            recording.add_untimed_samples(
                0,
                stack,
                state,
                count,
                count.saturating_mul(period_ns),
            )?;
        }
        Ok(())
    }
}

/// The JSON parser limits the depth of the recursion.
fn flatten_tree(node: NestedNode, parent: Option<u64>, nodes: &mut Vec<Node>) {
    let NestedNode { id, function_name, url, line_number, hit_count, children } = node;
    // The oldest profiles have no ids, and no samples that refer to them.
    let id = if id == 0 { !(nodes.len() as u64) } else { id };
    let call_frame = CallFrame { function_name, url, line_number: line_number.saturating_sub(1) };
    nodes.push(Node { id, call_frame, hit_count, children: Vec::new(), parent });
    children.into_iter().for_each(|child| flatten_tree(child, Some(id), nodes));
}

impl CallFrame {
    /// Returns `None` for the root of the tree.
    fn intern(&self, profile: &mut Profile) -> Option<NameId> {
        let url = remove_query(&self.url);
        Some(match (&*self.function_name, get_file_name(url)) {
            ("(root)", _) => return None,
            (name @ ("(idle)" | "(program)" | "(garbage collector)"), _) => {
                profile.intern_frame(name, "[v8]")
            }
            ("", "") => profile.intern_name("(anonymous)"),
            ("", file_name) => {
                let name =
                    format!("(anonymous) {file_name}:{}", self.line_number.saturating_add(1));
                profile.intern_frame(&name, url)
            }
            (name, _) => profile.intern_frame(name, url),
        })
    }
}
