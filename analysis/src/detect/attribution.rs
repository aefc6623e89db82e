//! Attributes stacks to their responsible frame: the application frame that is nearest to the leaf.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::model::{
    Category, Metric, Profile, StackId, UNKNOWN_FRAME, UNKNOWN_TYPE, add_saturating,
};

/// Prefixes of frames that say nothing about what the responsible frame was doing.
const UNINFORMATIVE_LEAVES: [&str; 4] =
    [UNKNOWN_FRAME, "[stub]", "System.Runtime.EH.", "System.ThrowHelper."];

/// A profile, with the responsible frame of each stack.
pub(crate) struct StackIndex<'a> {
    pub profile: &'a Profile,
    /// For each stack, its longest prefix that ends in an application frame, or the root.
    responsible_stacks: Vec<StackId>,
}

/// A responsible function, and for exceptions or leaked objects their type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Site<'a> {
    pub function: Option<&'a str>,
    pub type_name: Option<&'a str>,
}

/// The weights of one metric, by site.
#[derive(Debug, Default)]
pub(crate) struct Attribution<'a> {
    pub total: u64,
    pub sites: BTreeMap<Site<'a>, SiteWeight>,
}

#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct SiteWeight {
    pub weight: u64,
    /// The stack that contributes most.
    pub stack: StackId,
    stack_weight: u64,
}

impl<'a> StackIndex<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let mut responsible_stacks = vec![Profile::ROOT];
        for (id, stack) in profile.stacks().iter().enumerate().skip(1) {
            let caller = responsible_stacks[stack.caller];
            let name = profile.get_name(stack.name);
            // A stripped part of the application is responsible only if no caller has a name.
            let is_responsible = profile.get_category(stack.name) == Category::Application
                && (!name.starts_with('[') || caller == Profile::ROOT)
                && !is_exception_constructor(name);
            responsible_stacks.push(if is_responsible { id } else { caller });
        }
        Self { profile, responsible_stacks }
    }

    pub fn find_responsible_function(&self, stack: StackId) -> Option<&'a str> {
        self.iter_names(self.responsible_stacks[stack]).next()
    }

    /// Iterates over the function names of `stack`, from the leaf to the root.
    pub fn iter_names(&self, stack: StackId) -> impl Iterator<Item = &'a str> + use<'a> {
        let profile = self.profile;
        profile.iter_frames(stack).map(|name| profile.get_name(name))
    }

    /// Iterates over the callers of the responsible frame of `stack`.
    pub fn iter_responsible_callers(&self, stack: StackId) -> impl Iterator<Item = &'a str> {
        self.iter_names(self.responsible_stacks[stack]).skip(1)
    }

    /// Returns the innermost named user-space frame, if it is not the responsible one.
    pub fn find_leaf(&self, stack: StackId) -> Option<&'a str> {
        let profile = self.profile;
        let function = self.find_responsible_function(stack);
        (profile.iter_frames(stack))
            .filter(|&name| profile.get_category(name) != Category::Kernel)
            .map(|name| profile.get_name(name))
            .filter(|&name| !is_exception_constructor(name))
            .find(|&name| !UNINFORMATIVE_LEAVES.iter().any(|prefix| name.starts_with(prefix)))
            .filter(|&name| Some(name) != function)
    }

    /// Formats a stack as `function (in leaf)`.
    pub fn format_location(&self, stack: StackId) -> String {
        match (self.find_responsible_function(stack), self.find_leaf(stack)) {
            (Some(function), Some(leaf)) => format!("{function} (in {leaf})"),
            (function, leaf) => function.or(leaf).unwrap_or("code with no known stack").to_owned(),
        }
    }

    /// Splits a stack of a typed metric into the type name and the stack of functions.
    pub fn split_type(&self, stack: StackId) -> (Option<&'a str>, StackId) {
        let type_name = self.iter_names(stack).next().filter(|&name| name != UNKNOWN_TYPE);
        (type_name, self.profile.stacks()[stack].caller)
    }

    pub fn attribute(
        &self,
        metric: Metric,
        stacks: impl Iterator<Item = (StackId, u64)>,
    ) -> Attribution<'a> {
        self.attribute_to_sites(metric, metric == Metric::Exceptions, stacks)
    }

    /// If `splits_types`, each type of a typed `metric` has its own sites.
    pub fn attribute_to_sites(
        &self,
        metric: Metric,
        splits_types: bool,
        stacks: impl Iterator<Item = (StackId, u64)>,
    ) -> Attribution<'a> {
        let mut attribution = Attribution::default();
        for (stack, weight) in stacks {
            let (type_name, function_stack) =
                if metric.is_typed() { self.split_type(stack) } else { (None, stack) };
            let site = Site {
                function: self.find_responsible_function(function_stack),
                type_name: type_name.filter(|_| splits_types),
            };
            let sum = attribution.sites.entry(site).or_default();
            add_saturating(&mut attribution.total, weight);
            add_saturating(&mut sum.weight, weight);
            if weight > sum.stack_weight {
                (sum.stack, sum.stack_weight) = (stack, weight);
            }
        }
        attribution
    }
}

/// A JVM records a throw from within the exception's constructors.
pub(crate) fn is_exception_constructor(name: &str) -> bool {
    name.starts_with("java.lang.Throwable.")
        || ["Exception.<init>", "Error.<init>"].iter().any(|suffix| name.ends_with(suffix))
}

impl<'a> Site<'a> {
    pub fn from_function(function: Option<&'a str>) -> Self {
        Self { function, type_name: None }
    }
}

impl<'a> Attribution<'a> {
    pub fn get_weight(&self, site: Site) -> u64 {
        self.sites.get(&site).map_or(0, |site| site.weight)
    }

    pub fn get_share(&self, site: Site) -> f64 {
        crate::model::compute_ratio(self.get_weight(site), self.total)
    }

    /// Returns the sites that have at least `min_share` of the weight, the heaviest first.
    pub fn list_top_sites(&self, min_share: f64) -> Vec<(Site<'a>, SiteWeight)> {
        let sites = self.sites.iter().map(|(&site, &weight)| (site, weight));
        let mut sites: Vec<_> =
            sites.filter(|&(site, _)| self.get_share(site) >= min_share).collect();
        sites.sort_by_key(|(_, site)| Reverse(site.weight));
        sites
    }
}
