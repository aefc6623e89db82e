//! Alerts, and work items for jobs and alerts.
//!
//! An alert in a path is an ID or a unique ID prefix. The `alert` field of a job request attaches
//! the job to an alert.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Job;
use crate::{
    invalid,
    model::{AlertId, Artifact, HostName, JobId, Labels, Timestamp, ValidationError, string_enum},
    text::{format_suggestion, truncate_text},
};

/// The `alertname` of every exception group, and the recipe and directory name of its snapshots.
pub const APM_EXCEPTION: &str = "APMException";
/// The `alertname` of every alert that a host raises itself.
pub const OVER_THRESHOLD: &str = "AppOverThreshold";

/// The `alertname` of the exit of an app that a host's threshold watches.
pub const APP_EXITED: &str = "AppExited";

string_enum! {
    AlertSource {
        Alertmanager = "alertmanager",
        /// An exception group that an APM agent reported.
        Exception = "exception",
        /// An app exceeded a threshold in its host's configuration.
        Threshold = "threshold",
    }
}

string_enum! {
    AlertState { Firing = "firing", Resolved = "resolved" }
}

/// One firing period of an alert. An alert that resolves and fires again gets a new ID.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Alert {
    pub id: AlertId,
    /// The value of the label `alertname`.
    pub name: String,
    pub source: AlertSource,
    pub state: AlertState,
    /// Set by the sender, like the annotations.
    pub labels: Labels,
    pub annotations: Labels,
    /// The `http` or `https` page of the rule that fired.
    pub link: Option<String>,
    /// The name of the token that sent the alert.
    #[serde(rename = "by")]
    pub created_by: String,
    pub started_at: Timestamp,
    #[serde(rename = "last_heard_at")]
    pub last_received_at: Timestamp,
    pub resolved_at: Option<Timestamp>,
    /// How many times the alert was received, or the exception was thrown.
    pub count: u64,
    #[serde(rename = "firings")]
    pub trigger_runs: Vec<TriggerRun>,
    /// The attached jobs, oldest first, without their captures.
    pub jobs: Vec<Job>,
    pub work_item: Option<WorkItem>,
}

/// The result of one trigger for an alert.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TriggerRun {
    pub trigger: String,
    pub state: TriggerRunState,
    pub job: Option<JobId>,
    /// The reason that no job was started.
    #[serde(rename = "why")]
    pub reason: Option<String>,
}

string_enum! {
    TriggerRunState {
        Waiting = "waiting",
        Started = "started",
        /// Suppressed by the trigger's cooldown or its cap.
        Throttled = "held",
        Rejected = "refused",
    }
}

/// A file of one of an alert's jobs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Attachment {
    pub job: JobId,
    pub host: HostName,
    #[serde(flatten)]
    pub artifact: Artifact,
    /// The download URL in the API.
    pub url: String,
    /// The location in the file store: a path on the controller, or an `s3://` URL.
    pub location: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct AlertFilter {
    /// Only unresolved alerts.
    #[serde(default)]
    pub firing: bool,
    /// Pagination cursor: the last alert of the previous page.
    pub before: Option<AlertId>,
    /// The page size. Default: 100. Maximum: 1,000.
    pub limit: Option<u32>,
}

/// Confirms that the alerts of a notification are stored.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct AlertReceipt {
    /// The alert IDs, in request order.
    pub alerts: Vec<AlertId>,
}

/// Creates a work item. A repeated request returns the same item, and retries a failed creation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WorkItemRequest {
    /// The tracker's name. Optional if only one tracker is configured.
    pub to: Option<String>,
    pub title: Option<String>,
    /// A note to include in the work item.
    pub note: Option<String>,
}

/// A work item in Azure DevOps or TFS, or an issue on GitHub.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct WorkItem {
    pub tracker: String,
    pub state: WorkItemState,
    /// The item's number in the tracker.
    pub number: Option<u64>,
    pub url: Option<String>,
    /// The error of the last attempt to create or update the item.
    pub error: Option<String>,
    #[serde(rename = "by")]
    pub created_by: String,
    pub created_at: Timestamp,
}

string_enum! {
    WorkItemState {
        /// Stored in the database. The controller retries until the tracker has created it.
        Pending = "pending",
        Filed = "filed",
        Failed = "failed",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TrackerInfo {
    pub name: String,
    pub kind: TrackerKind,
}

/// Resolves [`WorkItemRequest::to`] to one of `tracker_names`.
pub fn select_tracker<'a>(
    tracker_names: &[&'a str],
    requested: Option<&str>,
) -> Result<&'a str, ValidationError> {
    match (tracker_names, requested.map(str::trim).filter(|requested| !requested.is_empty())) {
        ([], _) => invalid!("the controller has no tracker; add `[[trackers]]` to controller.toml"),
        ([only], None) => Ok(only),
        (_, None) => invalid!("name the tracker; choose from {}", tracker_names.join(", ")),
        (_, Some(requested)) => {
            match tracker_names.iter().find(|name| name.eq_ignore_ascii_case(requested)) {
                Some(name) => Ok(name),
                None => {
                    let hint = format_suggestion(requested, tracker_names.iter().copied());
                    invalid!("there is no tracker `{}`; {hint}", truncate_text(requested, 100))
                }
            }
        }
    }
}

string_enum! {
    TrackerKind { AzureDevops = "azure-devops", Github = "github" }
}

string_enum! {
    /// The `type` of a webhook's message.
    EventKind {
        JobStarted = "job.started",
        JobMarked = "job.marked",
        JobFinished = "job.finished",
        SnapshotUploaded = "snapshot.uploaded",
        ApmOverdue = "apm.overdue",
        ApmCleared = "apm.cleared",
        AlertFiring = "alert.firing",
        AlertResolved = "alert.resolved",
        WorkItemFiled = "work_item.filed",
    }
}
