//! Finds faults in the merged profile, and ranks them.
//!
//! A detector is a pure function from one instance and its references to signals. It has a relative
//! rule, an absolute rule for one host or a fault on all hosts, and a minimum of evidence. To add
//! one, write its module and list it in [`DETECTORS`].

mod allocation;
mod attribution;
mod blocking;
mod context;
mod cpu;
mod crash;
mod deadlock;
mod dependency;
mod exceptions;
mod finding;
mod instance;
mod latency;
mod locks;
mod memory;
mod ranking;
mod retention;
mod services;
mod slow_leak;
mod waits;

use std::collections::BTreeMap;

use rayon::prelude::*;

pub(crate) use self::attribution::{StackIndex, is_exception_constructor};
pub use self::finding::{Evidence, Finding, FindingKind, Severity};
use self::{
    context::{Context, ServiceContext},
    instance::Instance,
    ranking::Signal,
    services::ServiceMatcher,
};
use crate::{merge::ProcessProfile, model::Profile};

type Detector = for<'a> fn(&Context<'a>) -> Vec<Signal<'a>>;

const DETECTORS: &[Detector] = &[
    crash::detect_exits,
    deadlock::detect_stuck_threads,
    locks::detect_contention,
    blocking::detect_blocked_threads,
    dependency::detect_slow_dependencies,
    exceptions::detect_exception_storms,
    allocation::detect_heavy_allocation,
    allocation::detect_gc_pauses,
    cpu::detect_cpu_usage,
    memory::detect_memory_growth,
    retention::detect_retained_memory,
    latency::detect_slow_routes,
];

/// Returns the findings of all detectors, the most important first.
pub(crate) fn detect_faults(
    (profile, processes): (&Profile, &[ProcessProfile]),
    baseline: Option<(&Profile, &[ProcessProfile])>,
) -> Vec<Finding> {
    let stacks = StackIndex::new(profile);
    let baseline = baseline.map(|(profile, processes)| (processes, StackIndex::new(profile)));
    let mut matcher = ServiceMatcher::default();
    let instances = build_instances(processes, &stacks, &mut matcher);
    let baseline_instances = (baseline.as_ref())
        .map(|(baseline, stacks)| build_instances(baseline, stacks, &mut matcher))
        .unwrap_or_default();

    let mut members: BTreeMap<_, [Vec<_>; 2]> = BTreeMap::new();
    for (side, instances) in [&instances, &baseline_instances].into_iter().enumerate() {
        for (service, instance) in instances {
            members.entry(*service).or_default()[side].push(instance);
        }
    }
    let services: BTreeMap<_, _> = (members.into_iter())
        .map(|(service, [current, baseline])| (service, ServiceContext::new(current, baseline)))
        .collect();
    let mut signals = Vec::new();
    for host_instances in instances.chunk_by(|a, b| a.1.host == b.1.host) {
        for (service, instance) in host_instances {
            let neighbors = host_instances.iter().filter(|neighbor| neighbor.0 != *service);
            let neighbors = neighbors.map(|(_, neighbor)| neighbor).collect();
            let context = Context { instance, neighbors, service: &services[service] };
            signals.extend(DETECTORS.iter().flat_map(|detect| detect(&context)));
        }
    }
    ranking::rank_signals(signals)
}

/// Returns each instance with the index of its service, sorted by host.
fn build_instances<'a>(
    processes: &'a [ProcessProfile],
    stacks: &'a StackIndex<'a>,
    matcher: &mut ServiceMatcher<'a>,
) -> Vec<(usize, Instance<'a>)> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for process in processes.iter().filter(|process| !process.info.is_trace_recorder()) {
        let service = matcher.find_or_add_service(process, stacks);
        groups.entry((&process.host, service)).or_default().push(process);
    }
    let build_instance = |((_, service), processes)| (service, Instance::new(processes, stacks));
    groups.into_par_iter().map(build_instance).collect()
}
