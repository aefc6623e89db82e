//! Flight recorders.
//!
//! A job with the recipe [`SAVE_RING_RECIPE`] saves the buffered data.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::{AppGlob, DurationMs, HostName, JobId, Params, Selector, Timestamp};

/// The built-in recipe that uploads the contents of a host's ring buffers.
pub const SAVE_RING_RECIPE: &str = "flight-recorder";
/// The prefix of a capture's warning that a snapshot did not fit in the host's ring buffer.
pub const SNAPSHOT_DROPPED: &str = "a snapshot was dropped";
/// The creator of a recorder's jobs is this prefix followed by the recorder's name.
pub const RECORDER_ACTOR_PREFIX: &str = "recorder:";

/// Runs a recipe continuously into a ring buffer, on every current or future host that matches.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"name": "web", "recipe": "dotnet-cpu", "on": "role=web", "app": "shop", "keep": "5m"})))]
pub struct RecorderRule {
    pub name: String,
    pub recipe: String,
    pub on: Selector,
    pub app: Option<AppGlob>,
    /// The retention period of the ring buffer. Default: 5 minutes.
    pub keep: Option<DurationMs>,
    #[serde(default)]
    pub params: Params,
}

impl RecorderRule {
    pub fn keep(&self) -> DurationMs {
        self.keep.unwrap_or(DurationMs::from_secs(300))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Recorder {
    pub rule: RecorderRule,
    /// The name of the token that set the rule.
    #[serde(rename = "by")]
    pub created_by: String,
    pub set_at: Timestamp,
    /// The recorder's active jobs.
    pub jobs: Vec<JobId>,
    /// How many captures are recording now.
    pub recording: u32,
    /// The hosts that have recorded within the retention period, and so have data to save.
    pub hosts: Vec<HostName>,
    /// The reasons that matching hosts or apps are not being recorded.
    #[serde(rename = "troubles")]
    pub errors: Vec<String>,
}
