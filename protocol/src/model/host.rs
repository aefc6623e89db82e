//! Hosts, their labels, their apps and their APM switches.

use std::{collections::BTreeMap, fmt, str::FromStr, sync::Arc};

use arrayvec::ArrayString;
use serde::{Deserialize, Deserializer, Serialize, de::IntoDeserializer};
use utoipa::ToSchema;
use wildmatch::WildMatch;

use super::{JobId, ValidationError, impl_string_serde, string_enum};
use crate::invalid;

/// A lowercase host name that is safe as a directory name and inside a Redis key pattern.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostName(Arc<str>);

impl HostName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl FromStr for HostName {
    type Err = ValidationError;

    fn from_str(text: &str) -> Result<Self, ValidationError> {
        let name = text.trim().to_lowercase();
        let is_valid = name.len() <= 253
            && name.starts_with(char::is_alphanumeric)
            && !name.ends_with('.')
            && name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
            // A download writes this file next to the host directories.
            && name != "manifest.json";
        if !is_valid {
            invalid!(
                "`{}` is not a host name; use up to 253 letters, digits, `-`, `_` and `.`, and \
                 begin with a letter or digit",
                text.escape_debug()
            );
        }
        Ok(Self(name.into()))
    }
}

impl_string_serde!(HostName);

pub type Labels = BTreeMap<String, String>;

/// Validates the label count, and that a selector can match every key and value.
pub fn validate_labels(labels: &Labels) -> Result<(), ValidationError> {
    const MAX_LABELS: usize = 64;
    const MAX_LABEL_BYTES: usize = 253;
    if labels.len() > MAX_LABELS {
        invalid!("a host may have at most {MAX_LABELS} labels, got {}", labels.len());
    }
    for (key, value) in labels {
        if key.eq_ignore_ascii_case("name") {
            invalid!("the label `name` is built in: it is the host's name");
        }
        let is_valid =
            |text: &str| text.len() <= MAX_LABEL_BYTES && text.chars().all(is_label_character);
        if key.is_empty() || !is_valid(key) || !is_valid(value) {
            invalid!(
                "invalid label {key:?} = {value:?}; use up to {MAX_LABEL_BYTES} letters, digits \
                 and `-_./:@+`"
            );
        }
    }
    Ok(())
}

pub(super) fn is_label_character(character: char) -> bool {
    character.is_alphanumeric() || "-_./:@+".contains(character)
}

/// Identifies a process. The start time distinguishes it from a later process with the same pid.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct ProcessId {
    pub pid: u32,
    /// The start time, in an OS-specific unit. It is only used in comparisons.
    pub started: u64,
}

impl ProcessId {
    /// The ID of an app that is not running, such as an idle IIS pool.
    pub const NONE: Self = Self { pid: 0, started: 0 };
}

/// The managed runtime of an app.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Runtime {
    Dotnet,
    Java,
    Python,
    Go,
    /// A runtime that a later release added. It keeps that release's catalogs and apps readable.
    #[serde(untagged)]
    Other(ArrayString<32>),
}

impl Runtime {
    const KNOWN_NAMES: &[&str] = &["dotnet", "java", "python", "go"];

    pub fn as_str(&self) -> &str {
        match self {
            Self::Dotnet => "dotnet",
            Self::Java => "java",
            Self::Python => "python",
            Self::Go => "go",
            Self::Other(name) => name,
        }
    }

    /// Deserializes the `runtime` key of a recipe file, where an unknown name is a mistake.
    pub fn deserialize_known<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<Self>, D::Error> {
        let name = String::deserialize(deserializer)?;
        if !Self::KNOWN_NAMES.contains(&name.as_str()) {
            return Err(serde::de::Error::unknown_variant(&name, Self::KNOWN_NAMES));
        }
        Self::deserialize(name.into_deserializer()).map(Some)
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl ToSchema for Runtime {}

impl utoipa::PartialSchema for Runtime {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        <String as utoipa::PartialSchema>::schema()
    }
}

/// An application that can be traced on a host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct App {
    /// The .NET entry assembly if there is one, or else the process's name.
    pub name: String,
    #[serde(flatten)]
    pub process: ProcessId,
    /// Other names that `--app` matches: the program, the script, the unit, the container, the pod.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    /// Titles that the process set for itself. `--app` matches them, but they never leave the host.
    #[serde(skip)]
    pub titles: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Runtime>,
    /// Metadata for display, such as `user`, `container`, `pod` and `namespace`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub details: BTreeMap<String, String>,
    /// The current CPU usage, as a percentage of one core. Only a listing of apps has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_percent: Option<u32>,
    /// The resident memory. Only a listing of apps has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
}

impl App {
    pub fn new(name: String, process: ProcessId) -> Self {
        Self {
            name,
            process,
            aliases: Vec::new(),
            titles: Vec::new(),
            runtime: None,
            details: BTreeMap::new(),
            cpu_percent: None,
            memory_bytes: None,
        }
    }
}

/// The value of `--app`: a case-insensitive glob over an app's names, or a pid.
#[derive(Debug, Clone, PartialEq)]
pub struct AppGlob {
    text: String,
    pattern: WildMatch,
}

impl AppGlob {
    pub fn matches(&self, app: &App) -> bool {
        let mut names = std::iter::once(&app.name).chain(&app.aliases).chain(&app.titles);
        names.any(|name| self.matches_name(name)) || self.text.parse() == Ok(app.process.pid)
    }

    pub fn matches_name(&self, name: &str) -> bool {
        self.pattern.matches(&name.to_lowercase())
    }

    /// Returns whether every app that `other` can match also matches this glob.
    pub fn contains_glob(&self, other: &Self) -> bool {
        // A pid can belong to any app, and a `?` in this glob would match a `*` in `other`.
        let is_comparable =
            !other.is_pid() && !(self.text.contains('?') && other.text.contains('*'));
        self == other || is_comparable && self.matches_name(&other.text)
    }

    pub fn is_pid(&self) -> bool {
        self.text.parse::<u32>().is_ok()
    }
}

impl fmt::Display for AppGlob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl FromStr for AppGlob {
    type Err = ValidationError;

    fn from_str(text: &str) -> Result<Self, ValidationError> {
        let text = text.trim();
        if text.is_empty() || text.len() > 256 || text.contains(char::is_control) {
            invalid!(
                "an app is a name, a glob or a pid of 1 to 256 characters; `fleetcap apps` lists \
                 them"
            );
        }
        Ok(Self { text: text.to_owned(), pattern: WildMatch::new(&text.to_lowercase()) })
    }
}

impl_string_serde!(AppGlob);

string_enum! {
    /// The state of an APM switch, as reported by a probe.
    SwitchState { On = "on", Off = "off", Unknown = "unknown" }
}

/// The last probe of one APM switch.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct SwitchStatus {
    /// `None` identifies the host-wide switch.
    pub app: Option<String>,
    pub state: SwitchState,
    /// The time from the start of the probe until this status was sent.
    pub age: super::DurationMs,
    /// The job that holds the switch.
    pub job: Option<JobId>,
    /// The reason that the state is unknown.
    pub detail: Option<String>,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn unknown_runtime_round_trips_in_messages_and_is_rejected_in_recipe_files() {
        let app = json!({ "name": "shop", "pid": 1, "started": 2, "runtime": "ruby" });
        assert_eq!(json!(App::deserialize(&app).unwrap()), app);
        assert!(Runtime::deserialize_known(json!("ruby")).is_err());
        for name in Runtime::KNOWN_NAMES {
            let runtime = Runtime::deserialize_known(json!(name)).unwrap().unwrap();
            assert!(!matches!(runtime, Runtime::Other(_)) && runtime.as_str() == *name);
        }
    }
}
