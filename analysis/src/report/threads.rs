//! Groups the threads of each process's last dump by state and stack, across hosts.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use fleetcap_protocol::observations::ThreadState;
use serde::Serialize;

use super::Report;
use crate::{
    detect::StackIndex,
    format::{format_count, format_truncated_list, format_variant},
    merge::MergedProfile,
    model::Weights,
};

/// Each group copies the names of its frames, so their numbers are limited.
const MAX_GROUP_COUNT: usize = 1000;
const MAX_FRAME_COUNT: usize = 200;
const MAX_THREAD_NAME_COUNT: usize = 100;

#[derive(Debug, Clone, Serialize)]
pub struct ThreadGroup {
    pub thread_count: u64,
    pub hosts: BTreeSet<String>,
    /// Up to 100 distinct thread names.
    pub names: BTreeSet<String>,
    pub state: ThreadState,
    pub wait_reason: Option<String>,
    /// The responsible application frame.
    pub function: Option<String>,
    /// The leaf is first. Empty if the stack is unknown.
    pub frames: Vec<String>,
    /// The thread count of each of `hosts`, in order.
    #[serde(skip)]
    pub(crate) host_thread_counts: Vec<usize>,
}

/// Returns the groups in application code first, each part by descending thread count.
pub(super) fn group_threads(merged: &MergedProfile) -> Vec<ThreadGroup> {
    let mut members: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for process in &merged.processes {
        for thread in process.thread_dumps.last().into_iter().flat_map(|dump| &dump.threads) {
            let key = (thread.stack, thread.state, &thread.wait_reason);
            members.entry(key).or_default().push((&process.host, &thread.name));
        }
    }
    if members.is_empty() {
        return Vec::new();
    }
    let stacks = StackIndex::new(&merged.profile);
    let mut members: Vec<_> = members.into_iter().collect();
    members.sort_by_cached_key(|&((stack, ..), ref threads)| {
        let names: Vec<_> = stacks.iter_names(stack).take(MAX_FRAME_COUNT).collect();
        (stacks.find_responsible_function(stack).is_none(), Reverse(threads.len()), names)
    });
    let groups =
        members.into_iter().take(MAX_GROUP_COUNT).map(|((stack, state, wait_reason), threads)| {
            let names: BTreeSet<_> =
                threads.iter().map(|&(_, name)| name).filter(|name| !name.is_empty()).collect();
            ThreadGroup {
                thread_count: threads.len() as u64,
                hosts: threads.iter().map(|&(host, _)| host.clone()).collect(),
                host_thread_counts: threads.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len).collect(),
                names: names.into_iter().take(MAX_THREAD_NAME_COUNT).cloned().collect(),
                state,
                wait_reason: wait_reason.clone(),
                function: stacks.find_responsible_function(stack).map(str::to_owned),
                frames: stacks.iter_names(stack).take(MAX_FRAME_COUNT).map(str::to_owned).collect(),
            }
        });
    groups.collect()
}

impl ThreadGroup {
    pub(crate) fn format_heading(&self) -> String {
        let wait_reason = self.wait_reason.as_ref().map(|reason| format!(" ({reason})"));
        let names =
            (!self.names.is_empty()).then(|| format!(": {}", format_truncated_list(&self.names)));
        format!(
            "{} on {}, {}{}{}{}",
            format_count(self.thread_count, "thread"),
            format_truncated_list(&self.hosts),
            format_variant(self.state),
            wait_reason.unwrap_or_default(),
            if self.frames.is_empty() { ", stack unknown" } else { "" },
            names.unwrap_or_default(),
        )
    }
}

impl Report {
    /// Returns whether the stacks of the threads are the main result, as for the `threads` recipe.
    pub(crate) fn has_only_thread_dumps(&self) -> bool {
        self.profile.compute_totals() == Weights::default()
    }
}
