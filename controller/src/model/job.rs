//! A job's specification and a capture's status, which both the service and the engine read.

use fleetcap_protocol::{
    api::SAVE_RING_RECIPE,
    model::{ApmStatus, AppGlob, CaptureState, DurationMs, Params, Phase, RESTORE_APM, Timestamp},
    wire::RingBufferSpec,
};
use serde::{Deserialize, Serialize};

/// An accepted job's immutable specification, with every default resolved.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub recipe: String,
    pub params: Params,
    /// The job's `--app`, if the recipe is `multi_process`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub app_filter: Option<AppGlob>,
    pub run_as: Option<String>,
    pub stop_timeout: DurationMs,
    #[serde(rename = "snapshot_every")]
    pub snapshot_interval: Option<DurationMs>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ring: Option<RingBufferSpec>,
    #[serde(rename = "start_within")]
    pub start_timeout: DurationMs,
    #[serde(rename = "together")]
    pub has_start_barrier: bool,
    pub suspends_apm: bool,
    /// If the job restarts apps, the maximum number of hosts that may start or stop concurrently.
    #[serde(rename = "restart_at_once")]
    pub max_concurrent_restarts: Option<u32>,
    #[serde(default)]
    pub pauses_app: bool,
    /// The rolling limit, if the job pauses apps on more hosts than that limit.
    #[serde(default)]
    #[serde(rename = "pause_at_once")]
    pub max_concurrent_pauses: Option<u32>,
    pub can_snapshot: bool,
    pub can_pause: bool,
    /// The maximum of the hosts' limits. See `RecipeSpec`.
    pub start_limit: DurationMs,
    pub end_limit: DurationMs,
    /// The minimum of the hosts' `max_duration`.
    pub max_duration: DurationMs,
}

/// The purpose of a job. It is derived from the job's specification, and is not stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobKind {
    Capture,
    /// Records into a flight recorder's ring buffer.
    Recorder,
    /// Uploads the contents of a ring buffer.
    SaveRing,
    RestoreApm,
}

impl JobKind {
    pub fn new(recipe: &str, ring: Option<&RingBufferSpec>) -> Self {
        match recipe {
            _ if ring.is_some() => Self::Recorder,
            SAVE_RING_RECIPE => Self::SaveRing,
            RESTORE_APM => Self::RestoreApm,
            _ => Self::Capture,
        }
    }
}

impl JobSpec {
    pub fn get_kind(&self) -> JobKind {
        JobKind::new(&self.recipe, self.ring.as_ref())
    }

    /// Returns the maximum number of hosts that may restart or pause an app concurrently.
    pub fn get_rolling_limit(&self) -> Option<u32> {
        self.max_concurrent_restarts.or(self.max_concurrent_pauses)
    }

    /// Whether a capture releases its slot of the rolling limit while it records, and needs one
    /// again to stop. A pausing recipe without snapshots, such as a dump, may pause the app at any
    /// time, so it holds one slot from start to end.
    pub fn has_rolling_stop(&self) -> bool {
        self.get_rolling_limit().is_some()
            && (self.max_concurrent_pauses.is_none() || self.can_snapshot)
    }

    /// Returns the verb that messages use for this job's impact on apps.
    pub fn get_impact_verb(&self) -> &'static str {
        if self.max_concurrent_restarts.is_some() { "restart" } else { "pause" }
    }
}

/// The user-visible status of a capture.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CaptureStatus {
    pub state: CaptureState,
    pub phase: Phase,
    pub apm: ApmStatus,
    pub error: Option<String>,
    pub warnings: Vec<String>,
    #[serde(rename = "recorded")]
    pub has_recorded: bool,
    pub deadline: Option<Timestamp>,
    #[serde(rename = "snapshots")]
    pub snapshot_count: u32,
    /// The latest job revision that the host has applied.
    #[serde(rename = "applied")]
    pub applied_revision: u64,
}

impl CaptureStatus {
    pub fn new_waiting() -> Self {
        Self {
            state: CaptureState::Pending,
            phase: Phase::Waiting,
            apm: ApmStatus::Untouched,
            error: None,
            warnings: Vec::new(),
            has_recorded: false,
            deadline: None,
            snapshot_count: 0,
            applied_revision: 0,
        }
    }

    /// Creates the status of a capture that fails with `error` and is never sent to its host.
    pub fn new_rejected(error: String) -> Self {
        Self {
            state: CaptureState::Failed,
            phase: Phase::Done,
            error: Some(error),
            ..Self::new_waiting()
        }
    }
}
