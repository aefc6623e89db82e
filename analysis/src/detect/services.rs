//! Groups processes into services, so that each is compared only with the same code elsewhere.
//!
//! A name alone is not enough: `java` can be any service, and replicas can have numbered names.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashSet;

use super::attribution::StackIndex;
use crate::{
    merge::ProcessProfile,
    model::{Category, Metric},
};

/// The share of the smaller set of application functions that two processes of a service share.
const MIN_OVERLAP: f64 = 0.3;
/// With fewer application functions, a process is identified by its name alone.
const MIN_FUNCTION_COUNT: usize = 4;
/// Only this many services are compared by their functions, which bounds the time for large fleets.
const MAX_COMPARED_SERVICE_COUNT: usize = 200;
/// The letters of the names of interpreters and hosts, such as `w3wp`, that run any application.
const GENERIC_NAMES: &[&str] = &[
    "wwp", "javaw", "uwsgi", "uvicorn", "celery", "phpfpm", "java", "python", "node", "ruby",
    "dotnet", "php", "gunicorn",
];

#[derive(Default)]
pub(super) struct ServiceMatcher<'a> {
    services: Vec<Service<'a>>,
    services_by_name: BTreeMap<String, Vec<usize>>,
}

struct Service<'a> {
    first_process: &'a ProcessProfile,
    functions: FxHashSet<&'a str>,
}

impl<'a> ServiceMatcher<'a> {
    /// Returns the index of the service of `process`, which is a new one if none matches.
    pub fn find_or_add_service(
        &mut self,
        process: &'a ProcessProfile,
        stacks: &StackIndex<'a>,
    ) -> usize {
        let functions = list_application_functions(process, stacks);
        let name = process.info.name.as_deref().unwrap_or_default();
        let name: String = name.chars().filter(|c| c.is_alphabetic()).collect();
        let compute_overlap = |&index: &usize| {
            let other = &self.services[index].functions;
            let shared_count =
                functions.iter().filter(|function| other.contains(*function)).count();
            (shared_count, functions.len().min(other.len()))
        };
        let has_same_code = |index: &usize| {
            let (shared_count, smaller_count) = compute_overlap(index);
            self.services[*index].first_process.info.runtime == process.info.runtime
                && shared_count >= 2
                && shared_count as f64 >= MIN_OVERLAP * smaller_count as f64
        };
        let has_other_code = |index: &usize| {
            let (shared_count, smaller_count) = compute_overlap(index);
            GENERIC_NAMES.contains(&name.as_str())
                && shared_count == 0
                && smaller_count >= MIN_FUNCTION_COUNT
        };
        let named = self.services_by_name.get(&name).map_or(&[][..], Vec::as_slice);
        let index = (named.iter().copied().find(has_same_code))
            .or_else(|| named.iter().copied().find(|index| !has_other_code(index)))
            .or_else(|| {
                (0..self.services.len().min(MAX_COMPARED_SERVICE_COUNT)).find(has_same_code)
            })
            .unwrap_or(self.services.len());
        if index == self.services.len() {
            self.services.push(Service { first_process: process, functions: FxHashSet::default() });
        }
        self.services[index].functions.extend(functions);
        let named = self.services_by_name.entry(name).or_default();
        if !named.contains(&index) {
            named.push(index);
        }
        index
    }
}

fn list_application_functions<'a>(
    process: &ProcessProfile,
    stacks: &StackIndex<'a>,
) -> BTreeSet<&'a str> {
    let profile = stacks.profile;
    let weighted = Metric::ALL.into_iter().flat_map(|metric| process.iter_weighted_stacks(metric));
    let dumped =
        process.thread_dumps.iter().flat_map(|dump| &dump.threads).map(|thread| thread.stack);
    let (mut visited, mut functions) = (FxHashSet::default(), BTreeSet::new());
    for mut stack in weighted.map(|(stack, _)| stack).chain(dumped) {
        while visited.insert(stack) {
            let frame = &profile.stacks()[stack];
            let name = profile.get_name(frame.name);
            if profile.get_category(frame.name) == Category::Application && !is_entry_point(name) {
                functions.insert(name);
            }
            stack = frame.caller;
        }
    }
    functions
}

/// Returns whether `function` has a name that unrelated programs share.
pub(super) fn is_entry_point(function: &str) -> bool {
    matches!(get_method_name(function), "main" | "Main" | "<Main>$" | "<module>")
}

/// Returns `function` without its type, parameters and source file.
pub(super) fn get_method_name(function: &str) -> &str {
    // In Go, parentheses after a dot enclose the receiver's type.
    let function = function.rsplit_once(").").map_or(function, |(_, method)| method);
    let qualified_name = function.split([' ', '(']).next().unwrap_or_default();
    qualified_name.rsplit(['.', ':']).next().unwrap_or_default()
}
