//! Ranks functions by one metric, and labels each metric with its name and unit.

use std::{cmp::Reverse, iter::successors};

use serde::Serialize;

use super::Report;
use crate::{
    format::{format_bytes, format_millis, format_number},
    model::{Category, Error, FunctionCost, Metric, Profile, StackId},
};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Function {
    pub name: String,
    /// The weight in the function itself, in `Report::ranked_unit`.
    #[serde(rename = "self")]
    pub self_weight: u64,
    /// The weight in the function or its callees. Recursive calls count once.
    pub total: u64,
    pub category: Category,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub module: String,
}

impl Report {
    /// Ranks `functions` by `metric`, which also becomes the main metric. Fails if the files lack it.
    pub fn select_metric(&mut self, metric: Metric) -> Result<(), Error> {
        (self.get_total(metric) > 0).ok_or(Error::NothingToExport(metric))?;
        self.rank_by(metric);
        Ok(())
    }

    /// Replaces `functions` and the fields that describe its metric.
    pub(super) fn rank_by(&mut self, metric: Metric) {
        self.functions = list_functions(&self.profile, metric);
        let weights = self.functions.iter().map(|function| function.self_weight);
        self.ranked_samples = weights.fold(0, u64::saturating_add);
        self.ranked_by = metric;
        self.ranked_by_name = match &self.custom_metric {
            Some(custom) if metric == Metric::Custom => custom.name.clone(),
            _ => metric.name(),
        };
        self.ranked_unit = self.get_unit(metric).to_owned();
    }

    /// Returns the first metric that has functions, for files without samples.
    pub(super) fn find_own_metric(&self) -> Option<Metric> {
        use Metric::*;
        let metrics = [Custom, Allocations, Exceptions, Contention, Retained, OffCpu, PageFaults];
        metrics
            .into_iter()
            .find(|&metric| iter_function_stacks(&self.profile, metric).next().is_some())
    }

    /// Returns whether the ranking repeats what the call sites of its metric show.
    pub(crate) fn has_sites_for_ranking(&self) -> bool {
        self.ranked_by.is_typed() || self.ranked_by == Metric::Contention
    }

    /// Like [`Metric::display_name`], but with the name that the files give their own metric.
    pub fn get_metric_name(&self, metric: Metric) -> &str {
        let custom = self.custom_metric.as_ref().filter(|_| metric == Metric::Custom);
        custom.map_or(metric.display_name(), |custom| &custom.name)
    }

    pub fn get_unit(&self, metric: Metric) -> &str {
        match metric {
            Metric::Cpu | Metric::ThreadTime => "samples",
            Metric::Exceptions => "count",
            Metric::Allocations | Metric::Retained | Metric::PageFaults => "bytes",
            Metric::Contention | Metric::LockHolders | Metric::OffCpu => "nanoseconds",
            Metric::Custom => self.custom_metric.as_ref().map_or("count", |custom| &custom.unit),
        }
    }

    /// Formats a weight of `ranked_by`. A count has no unit.
    pub(crate) fn format_ranked_weight(&self, weight: u64) -> String {
        match &*self.ranked_unit {
            "samples" | "count" => format_number(weight),
            "bytes" => format_bytes(weight as f64),
            "nanoseconds" => format_millis(weight as f64 / 1e6),
            unit => format!("{} {unit}", format_number(weight)),
        }
    }
}

/// Removes the type that is the leaf of a typed metric, and the frames in which every thread waits.
pub(super) fn iter_function_stacks(
    profile: &Profile,
    metric: Metric,
) -> impl Iterator<Item = (StackId, u64)> {
    let stacks = profile.iter_weighted_stacks(metric).map(move |(stack, weight)| {
        let mut frames = successors(Some(stack), |&id| {
            (id != Profile::ROOT).then(|| profile.stacks()[id].caller)
        });
        let is_waiting_function = |&id: &StackId| {
            let category = profile.get_category(profile.stacks()[id].name);
            id != Profile::ROOT && !matches!(category, Category::Kernel | Category::Runtime)
        };
        let function_stack = match metric {
            Metric::OffCpu => frames.find(is_waiting_function),
            _ => frames.nth(metric.is_typed().into()),
        };
        (function_stack.unwrap_or(stack), weight)
    });
    stacks.filter(|&(stack, _)| stack != Profile::ROOT)
}

pub(super) fn list_functions(profile: &Profile, metric: Metric) -> Vec<Function> {
    let costs = profile.compute_costs_of_stacks(iter_function_stacks(profile, metric));
    let mut costs: Vec<_> = costs.into_iter().collect();
    costs.sort_by_key(|&(name, cost)| (get_rank_key(cost), profile.get_name(name)));
    let functions = costs.into_iter().map(|(name, cost)| Function {
        name: profile.get_name(name).to_owned(),
        self_weight: cost.self_weight,
        total: cost.total,
        category: profile.get_category(name),
        module: profile.get_module(name).to_owned(),
    });
    functions.collect()
}

/// Of two functions with the same self weight, the one with less in its callees is more specific.
/// Functions without a self weight are sorted by descending total.
pub(super) fn get_rank_key(cost: FunctionCost) -> impl Ord + use<> {
    (
        Reverse(cost.self_weight),
        if cost.self_weight > 0 { cost.total } else { u64::MAX - cost.total },
    )
}
