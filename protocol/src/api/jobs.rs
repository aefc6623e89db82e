//! Jobs.
//!
//! A job in a path is an ID, a unique ID prefix, or `last` for the caller's newest job.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::model::{
    AlertId, ApmStatus, AppGlob, Artifact, CaptureId, CaptureState, DurationMs, HostName, JobId,
    JobState, Overhead, Params, Phase, Selector, Timestamp,
};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"recipe": "diagnose", "on": "role=web", "for": "15s", "ref": "INC-1042"})))]
pub struct JobRequest {
    pub recipe: String,
    /// A host selector. At least one of `on` and `hosts` is required. A host must match both if
    /// both are set.
    pub on: Option<Selector>,
    /// Host names or addresses, with or without a port.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<String>,
    /// Select this many of the eligible hosts at random.
    pub sample: Option<u32>,
    pub app: Option<AppGlob>,
    /// The recording duration. Default: 30 s.
    #[serde(rename = "for")]
    pub duration: Option<DurationMs>,
    /// Default: the recipe's stop timeout.
    pub stop_timeout: Option<DurationMs>,
    pub snapshot_every: Option<DurationMs>,
    /// The time in which a host must start after the job is sent to it. Default: 30 s.
    pub start_within: Option<DurationMs>,
    #[serde(default)]
    pub params: Params,
    #[serde(default)]
    pub together: bool,
    /// How many hosts may restart or pause an app concurrently. Default: a quarter of the hosts.
    pub restart_at_once: Option<u32>,
    /// The account that runs the recipe's steps, by its name in each host's configuration.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_as: Option<String>,
    /// Confirms that the job may suspend APM, and restart or pause apps.
    #[serde(default)]
    pub consent: bool,
    #[serde(rename = "ref")]
    pub reference: Option<String>,
    pub reason: Option<String>,

    /// Attaches the job to this alert. Without `on` and `hosts`, it runs on the alert's host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alert: Option<AlertId>,
}

/// The result of a dry run of a job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobPlan {
    pub recipe: String,
    #[serde(rename = "for")]
    pub duration: DurationMs,
    pub stop_timeout: DurationMs,
    pub suspends_apm: bool,
    pub restarts_app: bool,
    /// The job pauses apps for a time that grows with the heap: a forced GC or a dump.
    #[serde(default)]
    pub pauses_app: bool,
    /// The highest overhead that the hosts' recipes declare.
    #[serde(default)]
    pub overhead: Overhead,
    /// The maximum time from disabling APM on a host until cleanup starts there.
    #[serde(rename = "apm_off_at_most")]
    pub max_apm_off_duration: Option<DurationMs>,
    /// How many hosts in the fleet may have APM off concurrently.
    pub apm_off_cap: Option<u32>,
    /// How many hosts may restart or pause an app concurrently.
    pub restart_at_once: Option<u32>,
    pub captures: Vec<PlannedCapture>,
    pub warnings: Vec<String>,
}

impl JobPlan {
    pub fn needs_consent(&self) -> bool {
        self.suspends_apm || self.restarts_app || self.pauses_app
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PlannedCapture {
    pub host: HostName,
    pub app: Option<String>,
    pub pid: Option<u32>,
    /// The apps that lose APM besides the one that is traced. `*` is every app on the host.
    pub also_loses_apm: Vec<String>,
    pub restarts_app: bool,
    #[serde(default)]
    pub pauses_app: bool,
    /// The reason that the capture will fail, such as that the host is offline.
    pub error: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Job {
    pub id: JobId,
    pub state: JobState,
    pub recipe: String,
    pub on: Option<Selector>,
    pub app: Option<AppGlob>,
    pub params: Params,
    /// The recording duration, including all extensions.
    #[serde(rename = "for")]
    pub duration: DurationMs,
    pub stop_timeout: DurationMs,
    pub suspends_apm: bool,
    pub paused: bool,
    pub stopped: bool,
    /// The name of the token that created the job.
    #[serde(rename = "by")]
    pub created_by: String,
    #[serde(rename = "ref")]
    pub reference: Option<String>,
    pub reason: Option<String>,
    /// The alert that the job is attached to.
    pub alert: Option<AlertId>,
    pub created_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// Exempt from retention.
    #[serde(rename = "kept")]
    pub is_retained: bool,
    /// Incremented by each [`Action`] that hosts must apply.
    pub revision: u64,
    /// Increases with every change to the job or its captures.
    pub version: u64,
    pub counts: CaptureCounts,
    pub marks: Vec<Mark>,
    pub warnings: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub captures: Option<Vec<Capture>>,
}

impl Job {
    /// Returns an empty slice if the response omitted the captures.
    pub fn captures(&self) -> &[Capture] {
        self.captures.as_deref().unwrap_or_default()
    }
}

/// How many of a job's captures are in each state.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct CaptureCounts {
    pub pending: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub cancelled: u32,
    /// The number of captures, in any state, whose APM status is off or unknown.
    #[serde(rename = "apm_not_back")]
    pub apm_unrestored_count: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Capture {
    pub id: CaptureId,
    pub host: HostName,
    pub app: Option<String>,
    pub pid: Option<u32>,
    pub state: CaptureState,
    pub phase: Phase,
    pub apm: ApmStatus,
    pub error: Option<String>,
    pub warnings: Vec<String>,
    /// Whether the capture ever reached `recording`.
    pub recorded: bool,
    /// When recording ends or ended, by the controller's clock.
    pub deadline: Option<Timestamp>,
    pub snapshots: u32,
    /// The latest job revision that the host has applied, including the upload of any snapshot.
    pub applied: u64,
    pub artifacts: Vec<Artifact>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Mark {
    pub at: Timestamp,
    pub text: String,
    #[serde(rename = "by")]
    pub created_by: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
#[schema(examples(json!({"action": "extend", "by": "30s"})))]
pub enum Action {
    Snapshot,
    Pause,
    Resume,
    /// Pauses one process of a multi-process recipe. Hosts that do not trace `pid` are unaffected.
    PauseProcess {
        pid: u32,
    },
    ResumeProcess {
        pid: u32,
    },
    /// Stopping a job that has ended is not an error.
    Stop,
    Extend {
        by: DurationMs,
    },
    Mark {
        text: String,
    },
    /// Sets whether the job's files are exempt from retention.
    Keep {
        kept: bool,
    },
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct JobFilter {
    #[serde(default)]
    pub active: bool,
    #[serde(rename = "ref")]
    pub reference: Option<String>,
    /// Up to 8 search terms. Each must be a substring of the ID, recipe, selector, app, ticket,
    /// reason, creator or a host name.
    pub search: Option<String>,
    /// Only jobs that ran on this host.
    pub host: Option<HostName>,
    pub state: Option<JobState>,
    #[serde(default)]
    pub with_files: bool,
    /// Pagination cursor: the last job of the previous page.
    pub before: Option<JobId>,
    /// The page size. Default: 100. Maximum: 1,000.
    pub limit: Option<u32>,
}

/// Long-polling parameters for following a job.
#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct LongPollParams {
    /// Wait up to 20 s for a newer version than this, and list only the captures that changed.
    pub since: Option<u64>,
    /// Omit the artifacts that were listed by the version `since`. The client merges lists by name.
    #[serde(default)]
    pub new_artifacts: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct LogFilter {
    pub host: Option<HostName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CaptureLog {
    pub capture: CaptureId,
    pub host: HostName,
    pub app: Option<String>,
    pub log: String,
}
