//! Hosts, their apps, recipes and APM.
//!
//! `apm restore` is a job, with the recipe [`RESTORE_APM`](crate::model::RESTORE_APM).

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::model::{
    App, AppGlob, CaptureId, HostName, JobId, Labels, RecipeSpec, Selector, SwitchStatus,
    Timestamp, string_enum,
};

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct HostFilter {
    /// Default: every host. A selector that matches no host is rejected, unless it is `all`.
    pub on: Option<Selector>,
    /// Filters the apps. Only `/apps` uses it.
    pub app: Option<AppGlob>,
    /// Makes `/apm` probe the hosts now. A host that does not respond is `unknown`.
    #[serde(default)]
    pub fresh: bool,
    /// Pagination cursor: the last host of the previous page.
    pub after: Option<HostName>,
    /// The maximum number of hosts, in name order. Default: no limit.
    #[param(minimum = 1)]
    pub limit: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Host {
    pub name: HostName,
    pub online: bool,
    pub labels: Labels,
    /// The host accepts no new jobs.
    pub draining: bool,
    /// Two live workers share the host's identity, so it accepts no jobs.
    pub conflict: bool,
    pub version: Option<String>,
    pub os: Option<String>,
    pub last_seen: Option<Timestamp>,
    /// Recipes whose text on this host is not the one that most of the listed hosts have.
    pub differing_recipes: Vec<String>,
    /// Captures with an undo step that fails. The host retries it.
    #[serde(default)]
    pub failed_undos: Vec<CaptureId>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"action": "drain", "on": "name=web-3", "reason": "kernel update"})))]
pub struct HostAction {
    pub action: HostChange,
    pub on: Selector,
    /// Required to remove a host whose APM may be off, and to clear an obligation.
    pub reason: Option<String>,
}

/// An orphan is a capture that runs on a host, and whose job is not in the database. While the
/// database rejects writes, every capture counts as one.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StopOrphansRequest {
    /// Default: every job.
    pub job: Option<JobId>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Orphans {
    /// The orphans that were sent a stop. Repeat the request until the list is empty.
    pub captures: Vec<Orphan>,
    /// Online hosts that did not list their captures.
    pub unresponsive_hosts: Vec<HostName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Orphan {
    pub host: HostName,
    pub capture: CaptureId,
}

/// The result of stopping every job.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct StopAllResult {
    /// The jobs that were sent a stop. They end after their hosts have cleaned up.
    pub stopped: Vec<JobId>,
    pub orphans: Orphans,
    pub unconfirmed: Vec<UnconfirmedStop>,
    /// The reasons that other jobs may still be running.
    pub errors: Vec<String>,
}

/// A job that is not in the database, and has APM off on a host that is unreachable.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct UnconfirmedStop {
    pub job: JobId,
    pub host: HostName,
}

string_enum! {
    HostChange {
        Drain = "drain",
        Undrain = "undrain",
        Remove = "remove",
        /// Waives the host's obligations: an operator becomes responsible for restoring APM.
        ClearObligations = "clear_obligations",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HostApps {
    pub host: HostName,
    pub apps: Vec<App>,
    /// The reason that the list is missing or truncated.
    pub error: Option<String>,
}

/// One version of a recipe, and the hosts that have it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Recipe {
    #[serde(flatten)]
    pub spec: RecipeSpec,
    pub hosts: Vec<HostName>,
}

string_enum! {
    /// The worst state among a host's switches.
    ApmState { On = "on", Off = "off", Unknown = "unknown", NotConfigured = "not configured" }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HostApm {
    pub host: HostName,
    pub online: bool,
    pub state: ApmState,
    /// The last reported probes. Their ages are relative to the time of this response.
    pub switches: Vec<SwitchStatus>,
    /// The reason for an operator's hold, which keeps APM off on the host.
    pub hold: Option<String>,
    pub obligations: Vec<Obligation>,
}

/// A capture that may have disabled APM, and has not confirmed that APM is restored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Obligation {
    pub job: JobId,
    pub app: Option<String>,
    pub due: Option<Timestamp>,
    pub overdue: bool,
}
