//! The recipe metadata that a host publishes. The commands never leave the host.
//!
//! The controller validates a job against this metadata to reject it early. The host validates it
//! again with the same code, because the host is authoritative.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{ByteSize, Digest, DurationMs, Runtime, ValidationError, string_enum};
use crate::{invalid, text::format_suggestion};

/// The recipe that `fleetcap apm restore` runs. It records nothing, and only enables APM.
pub const RESTORE_APM: &str = "apm-restore";

/// The parameter that a job must set for a recipe that reboots the host.
pub const ALLOW_REBOOT: &str = "allow_reboot";

/// The parameter of the recipe `diagnose` that lets it run the recipe of the same name.
pub const PERFVIEW_PARAM: &str = "perfview";

const MAX_VALUE_BYTES: usize = 4096;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    pub recipes: BTreeMap<String, RecipeSpec>,
    /// Recipes that the host has but will not run, each with the reason and the remedy.
    pub unavailable: BTreeMap<String, String>,
    pub max_duration: DurationMs,
}

impl Catalog {
    pub fn get_recipe(&self, name: &str) -> Result<&RecipeSpec, ValidationError> {
        if let Some(reason) = self.unavailable.get(name) {
            invalid!("{reason}");
        }
        self.recipes.get(name).ok_or_else(|| {
            let hint = format_suggestion(name, self.recipes.keys().map(String::as_str));
            ValidationError(format!("there is no recipe `{name}`; {hint}"))
        })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RecipeSpec {
    pub name: String,
    pub description: String,
    pub built_in: bool,
    /// The digest of the recipe's source text, which identifies hosts whose copies differ.
    pub digest: Digest,
    pub app: AppRequirement,
    /// Only apps with this runtime can be traced.
    pub runtime: Option<Runtime>,
    /// One capture covers a process and its descendants, which get no captures of their own.
    #[serde(default)]
    pub process_tree: bool,
    /// Each host runs one capture without a target, whose steps select the processes.
    #[serde(default)]
    pub multi_process: bool,
    pub suspends_apm: bool,
    /// The recipe restarts the app, or suspends APM on a host whose switch restarts it.
    pub restarts_app: bool,
    /// The recipe pauses the app for a time that grows with the heap: a forced GC or a dump.
    #[serde(default)]
    pub pauses_app: bool,
    #[serde(default)]
    pub overhead: Overhead,
    pub can_snapshot: bool,
    pub can_pause: bool,
    /// The maximum total duration of all steps before recording.
    #[serde(rename = "start_limit")]
    pub start_timeout: DurationMs,
    /// The maximum total duration of the undo steps, one attempt to restore APM, and finishing.
    #[serde(rename = "end_limit")]
    pub cleanup_timeout: DurationMs,
    /// The default stop timeout of a job.
    pub stop_timeout: DurationMs,
    /// A warning to show before use, such as that the recipe is untested with the real tool.
    pub caveat: Option<String>,
    pub params: BTreeMap<String, ParamSpec>,
}

string_enum! {
    /// Whether a job must specify an app.
    AppRequirement { Required = "required", Optional = "optional" }
}

string_enum! {
    /// The extra CPU time of the traced app while recording, with the default parameters.
    #[derive(Default)]
    Overhead {
        /// Under 10%.
        Low = "low",
        /// From 10% to 30%.
        Medium = "medium",
        /// Over 30%.
        High = "high",
        /// The recipe does not declare it.
        #[default]
        Unknown = "unknown",
    }
}

impl RecipeSpec {
    /// Returns the typed value of every parameter: the job's value, or else the default.
    pub fn resolve_params(
        &self,
        job_params: &Params,
    ) -> Result<BTreeMap<String, ParamValue>, ValidationError> {
        let recipe = &self.name;
        if let Some(name) = job_params.keys().find(|name| !self.params.contains_key(*name)) {
            let hint = format_suggestion(name, self.params.keys().map(String::as_str));
            invalid!("the recipe {recipe} has no parameter `{name}`; {hint}");
        }
        let resolve_param = |(name, spec): (&String, &ParamSpec)| {
            let Some(value) = job_params.get(name).or(spec.default.as_ref()) else {
                if name == ALLOW_REBOOT {
                    invalid!(
                        "the recipe {recipe} reboots each host; allow that with `params` {name}=yes"
                    );
                }
                invalid!(
                    "the recipe {recipe} needs the parameter `{name}`; add `params` {name}=VALUE"
                );
            };
            match spec.validate_value(value) {
                Ok(value) => Ok((name.clone(), value)),
                Err(reason) => invalid!("the parameter `{name}` of {recipe}: {reason}"),
            }
        };
        self.params.iter().map(resolve_param).collect()
    }
}

pub type Params = BTreeMap<String, ParamValue>;

/// A parameter value in JSON or TOML. A string is accepted for every type, as `--set` passes it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, an integer, a boolean or a list of strings")]
pub enum ParamValue {
    Boolean(bool),
    Integer(i64),
    Text(String),
    List(Vec<String>),
}

impl fmt::Display for ParamValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Boolean(value) => value.fmt(f),
            Self::Integer(value) => value.fmt(f),
            Self::Text(value) => value.fmt(f),
            Self::List(values) => values.join(",").fmt(f),
        }
    }
}

string_enum! {
    ParamKind {
        String = "string",
        Integer = "integer",
        Boolean = "boolean",
        Duration = "duration",
        Size = "size",
        Choice = "choice",
        List = "list",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ParamSpec {
    #[serde(rename = "type")]
    pub kind: ParamKind,
    pub description: String,
    /// A parameter without a default is required.
    pub default: Option<ParamValue>,
    /// The allowed values of a choice, or of each item of a list. An empty list allows any item.
    pub choices: Vec<String>,
    pub min: Option<ParamValue>,
    pub max: Option<ParamValue>,
}

impl ParamSpec {
    /// Validates and normalizes `value`. A duration becomes milliseconds, and a size bytes.
    pub fn validate_value(&self, value: &ParamValue) -> Result<ParamValue, ValidationError> {
        let text = value.to_string();
        if text.len() > MAX_VALUE_BYTES || text.contains('\0') {
            invalid!("the value must have at most {MAX_VALUE_BYTES} bytes, and no NUL");
        }
        match self.kind {
            ParamKind::String => Ok(ParamValue::Text(text)),
            ParamKind::Choice => self.parse_choice(&text).map(ParamValue::Text),
            ParamKind::Boolean => match text.trim().to_ascii_lowercase().as_str() {
                "true" | "yes" | "on" | "1" => Ok(ParamValue::Boolean(true)),
                "false" | "no" | "off" | "0" => Ok(ParamValue::Boolean(false)),
                _ => invalid!("`{text}` is not a boolean; use true or false"),
            },
            ParamKind::List => {
                let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
                let validate_item = |item: &str| match self.choices.is_empty() {
                    true => Ok(item.to_owned()),
                    false => self.parse_choice(item),
                };
                items.map(validate_item).collect::<Result<_, _>>().map(ParamValue::List)
            }
            ParamKind::Integer | ParamKind::Duration | ParamKind::Size => {
                let number = self.parse_number(value)?;
                if let Some(min) = &self.min
                    && number < self.parse_number(min)?
                {
                    invalid!("must be at least {min}, got {text}");
                }
                if let Some(max) = &self.max
                    && number > self.parse_number(max)?
                {
                    invalid!("must be at most {max}, got {text}");
                }
                Ok(ParamValue::Integer(number))
            }
        }
    }

    fn parse_choice(&self, text: &str) -> Result<String, ValidationError> {
        let exact_match = self.choices.iter().find(|choice| *choice == text);
        let find_ignoring_case =
            || self.choices.iter().find(|choice| choice.eq_ignore_ascii_case(text.trim()));
        exact_match.or_else(find_ignoring_case).cloned().ok_or_else(|| {
            ValidationError(format!(
                "`{text}` is not one of the choices: {}",
                self.choices.join(", ")
            ))
        })
    }

    fn parse_number(&self, value: &ParamValue) -> Result<i64, ValidationError> {
        let text = value.to_string();
        let number = match self.kind {
            ParamKind::Duration => text.parse::<DurationMs>()?.as_millis().try_into().ok(),
            ParamKind::Size => text.parse::<ByteSize>()?.0.try_into().ok(),
            _ => text.trim().parse().ok(),
        };
        number.ok_or_else(|| {
            ValidationError(format!("`{text}` is not an integer that fits in 64 bits"))
        })
    }
}
