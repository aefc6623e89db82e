//! What a detector sees: one instance, its reference instances, and the rest of its host.

use std::{cell::RefCell, collections::BTreeMap};

use super::instance::Instance;
use crate::read::EventKind;

pub(super) struct Context<'a> {
    pub instance: &'a Instance<'a>,
    /// The other instances on the same host.
    pub neighbors: Vec<&'a Instance<'a>>,
    pub service: &'a ServiceContext<'a>,
}

/// The instances of one service.
pub(super) struct ServiceContext<'a> {
    pub instances: Vec<&'a Instance<'a>>,
    pub baseline_instances: Vec<&'a Instance<'a>>,
    /// Medians by the name of the measurement. Without it, time would grow with the square of hosts.
    cache: RefCell<BTreeMap<(bool, String), Option<f64>>>,
}

impl<'a> ServiceContext<'a> {
    pub fn new(
        instances: Vec<&'a Instance<'a>>,
        baseline_instances: Vec<&'a Instance<'a>>,
    ) -> Self {
        Self { instances, baseline_instances, cache: RefCell::default() }
    }
}

impl<'a> Context<'a> {
    /// Returns the typical value of `measure` in the baseline, or else on the other hosts.
    /// `key` must identify `measure`. The result is `None` if no reference instance has a value.
    pub fn compute_reference(
        &self,
        key: impl std::fmt::Debug,
        measure: impl Fn(&Instance<'a>) -> Option<f64>,
    ) -> Option<f64> {
        let baseline = &self.service.baseline_instances;
        // A standby host does none of the work, so its zeros say nothing about a host that serves.
        let has_requests = self.instance.compute_request_rate().is_some();
        let measure = |peer: &Instance<'a>| {
            let is_standby = peer.get_seconds(EventKind::Requests).is_some()
                && peer.compute_request_rate().is_none();
            measure(peer).filter(|_| !(has_requests && is_standby))
        };
        let compute = || match baseline.is_empty() {
            // A detector looks for high values, so the highest stands for the instance itself.
            true => compute_lower_median(&self.service.instances, measure, 1),
            false => compute_lower_median(baseline, measure, 0),
        };
        self.get_cached((true, format!("{key:?} {has_requests}")), compute)
    }

    /// Returns the value of `measure` that most instances of the service reach, this one included.
    /// An absolute rule uses it, so that it reports a fault of the whole fleet and not one busy host.
    pub fn compute_fleet_level(
        &self,
        key: impl std::fmt::Debug,
        measure: impl Fn(&Instance<'a>) -> Option<f64>,
    ) -> f64 {
        let compute = || compute_lower_median(&self.service.instances, &measure, 0);
        self.get_cached((false, format!("{key:?}")), compute).unwrap_or(0.0)
    }

    fn get_cached(
        &self,
        key: (bool, String),
        compute: impl FnOnce() -> Option<f64>,
    ) -> Option<f64> {
        let cached = self.service.cache.borrow().get(&key).copied();
        cached.unwrap_or_else(|| *self.service.cache.borrow_mut().entry(key).or_insert(compute()))
    }

    /// Returns whether the instance's value is at least `factor` times the reference, also after
    /// both are divided by their instance's load. A busier host therefore does not stand out.
    pub fn exceeds_reference(
        &self,
        key: impl std::fmt::Debug,
        factor: f64,
        measure: impl Fn(&Instance<'a>) -> Option<f64>,
    ) -> bool {
        let has_requests = self.instance.compute_request_rate().is_some();
        let get_load = |instance: &Instance| match has_requests {
            true => instance.compute_request_rate(),
            false => instance.cores.filter(|&cores| cores > 0.0),
        };
        let measure_per_load =
            |instance: &Instance<'a>| Some(measure(instance)? / get_load(instance)?);
        let compare = |value: Option<f64>, reference: Option<f64>, factor: f64| {
            value.zip(reference).map(|(value, reference)| value > factor * reference)
        };
        let (value, reference) = (measure(self.instance), self.compute_reference(&key, &measure));
        let reference_per_load = self.compute_reference((&key, has_requests), measure_per_load);
        // CPU usage is a poor measure of load, since the fault may use CPU time itself.
        let load_factor = if has_requests { factor } else { factor / 2.0 };
        match compare(measure_per_load(self.instance), reference_per_load, load_factor) {
            Some(exceeds) => exceeds && compare(value, reference, factor / 2.0) == Some(true),
            None => compare(value, reference, factor) == Some(true),
        }
    }

    /// Formats a reference value as a clause that follows the instance's own value.
    pub fn format_reference(
        &self,
        reference: Option<f64>,
        format: impl Fn(f64) -> String,
    ) -> String {
        let source = match self.service.baseline_instances.is_empty() {
            true => "on the other hosts",
            false => "in the baseline",
        };
        reference.map(|value| format!(", against {} {source}", format(value))).unwrap_or_default()
    }
}

fn compute_lower_median<'a>(
    instances: &[&Instance<'a>],
    measure: impl Fn(&Instance<'a>) -> Option<f64>,
    excluded_count: usize,
) -> Option<f64> {
    let mut values: Vec<_> = instances.iter().filter_map(|instance| measure(instance)).collect();
    values.sort_by(f64::total_cmp);
    Some(values[values.len().checked_sub(1 + excluded_count)? / 2])
}
