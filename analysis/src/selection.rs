//! Resolves the hosts, the time range and the baseline that a user selects for a report.

use std::collections::BTreeSet;

use fleetcap_protocol::{
    invalid,
    model::{Selector, ValidationError},
    text::{format_list, truncate_text},
};

use crate::model::{Mark, Scope, TimeBound};

const MAX_LISTED_HOSTS: usize = 12;

/// The part of the input that a report covers, as the user wrote it. The default is everything.
#[derive(Debug, Default, Clone, Copy)]
pub struct Selection<'a> {
    pub on: Option<&'a Selector>,
    pub from: Option<&'a str>,
    pub to: Option<&'a str>,
}

impl Selection<'_> {
    /// Returns the effective selection of the baseline, or `None` if no comparison is requested.
    /// Unless `has_own_input`, it reads this selection's input, and defaults to its hosts.
    pub fn resolve_baseline(self, baseline: Self, has_own_input: bool) -> Option<Self> {
        match baseline {
            _ if has_own_input => Some(baseline),
            Self { on: None, from: None, to: None } => None,
            _ => Some(Self { on: baseline.on.or(self.on), ..baseline }),
        }
    }

    /// Returns the `input_hosts` for which `is_match` holds, and fails if there is none. Without
    /// `on`, returns an empty list, which selects every host.
    pub fn select_hosts(
        self,
        input_hosts: BTreeSet<String>,
        is_match: impl Fn(&str) -> bool,
    ) -> Result<Vec<String>, ValidationError> {
        let Some(selector) = self.on else { return Ok(Vec::new()) };
        let hosts: Vec<_> = input_hosts.iter().filter(|host| is_match(host)).cloned().collect();
        if hosts.is_empty() {
            invalid!(
                "`{}` matches no host; the files are from {}",
                truncate_text(&selector.to_string(), 200),
                format_list(input_hosts, MAX_LISTED_HOSTS)
            );
        }
        Ok(hosts)
    }

    /// Parses the time range, whose bounds may name `marks`.
    pub fn build_scope(self, hosts: Vec<String>, marks: &[Mark]) -> Scope {
        let parse_bound = |bound: Option<&str>| bound.map(|text| TimeBound::parse(text, marks));
        Scope { hosts, from: parse_bound(self.from), to: parse_bound(self.to) }
    }
}
