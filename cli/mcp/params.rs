//! The tools' arguments. The doc comments are the descriptions that an agent reads.

use std::{collections::BTreeMap, fmt::Display, str::FromStr};

use anyhow::{Result, anyhow};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use crate::client::JobRef;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostParams {
    /// A host's name, or a selector such as `role=web,zone!=b` or `name=web-*`. Default: all.
    #[serde(alias = "selector")]
    pub on: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AlertParams {
    /// Only alerts that have not resolved.
    #[serde(default)]
    pub firing: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TargetParams {
    /// A host's name, `all`, or a selector such as `role=web`. Include healthy hosts to compare with.
    #[serde(alias = "selector")]
    pub on: String,
    /// An app's name, glob or pid. By default, `diagnose` finds the processes that matter.
    pub app: Option<String>,
    /// How long to record, such as `30s`. Default: 15s. Maximum: 5m.
    #[serde(alias = "for")]
    pub duration: Option<String>,
    /// Select this many of the matching hosts at random.
    pub sample: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CaptureParams {
    /// A name from `list_recipes`.
    pub recipe: String,
    #[serde(flatten)]
    pub target: TargetParams,
    /// The recipe's parameters.
    #[serde(default)]
    pub params: BTreeMap<String, String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReportParams {
    /// A job's id, or `last` for the user's newest job.
    pub job: String,
    /// Only these hosts: a name or a selector.
    pub on: Option<String>,
    /// An earlier job to compare with.
    pub baseline: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CallTreeParams {
    /// A job's id, or `last` for the user's newest job.
    pub job: String,
    /// A function's name, or a part that only one name has. Without it, `callers` starts at the
    /// hottest functions, and `callees` at the threads' entry points.
    pub function: Option<String>,
    /// `callers` or `callees`. Default: `callees`.
    pub direction: Option<String>,
    /// Only these hosts: a name or a selector.
    pub on: Option<String>,
    /// A finding's `metric`, such as `cpu`, `allocations`, `exceptions` or `contention`.
    pub metric: Option<String>,
    /// The maximum number of levels. Default: 8.
    pub depth: Option<u32>,
}

pub fn parse_field<T: FromStr<Err: Display>>(
    name: &str,
    text: &Option<String>,
) -> Result<Option<T>> {
    let text = text.as_deref().filter(|text| !text.trim().is_empty());
    text.map(|text| text.parse().map_err(|error| anyhow!("in `{name}`: {error}"))).transpose()
}

pub fn parse_job(text: &str) -> Result<JobRef> {
    text.parse().map_err(|error| anyhow!("in `job`: {error}"))
}
