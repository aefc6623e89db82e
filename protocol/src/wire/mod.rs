//! The messages that are sent through the queue.
//!
//! Messages carry state, not commands. The controller resends a capture's [`DesiredState`] until a
//! report acknowledges its revision. The worker resends every capture's [`ObservedState`] with each
//! heartbeat until it receives [`ControllerMessage::Release`]. The protocol therefore tolerates
//! lost, duplicated and reordered messages.
//!
//! Invariant: changes are additive. A new field has a default, and is omitted while it has it.

mod envelope;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use envelope::{Envelope, HostKey, Message, VerifyError};

use crate::model::{
    ApmStatus, App, AppGlob, BootTime, CaptureId, CaptureState, Digest, DurationMs, Labels, Params,
    Phase, SwitchStatus,
};

pub const HEARTBEAT_INTERVAL: DurationMs = DurationMs::from_secs(5);
/// A host that has sent no heartbeat for this long is offline.
pub const HEARTBEAT_TIMEOUT: DurationMs = DurationMs::from_secs(20);
/// The maximum time that a prepared capture of a `--together` job waits for its start time.
pub const START_BARRIER_TIMEOUT: DurationMs = DurationMs::from_secs(60);
/// The maximum time that the undo steps may take before APM counts as overdue.
pub const UNDO_ALLOWANCE: DurationMs = DurationMs::from_secs(30);
/// The maximum size of [`ObservedState::log`].
pub const MAX_LOG_BYTES: usize = 32 << 10;
/// The maximum size of an error or a warning in an [`ObservedState`].
pub const MAX_ERROR_BYTES: usize = 2 << 10;

/// The error of a start that a host receives after its window, and has no journal of.
pub const START_EXPIRED_ERROR: &str =
    "the start reached the host after its start window, so nothing was run";

/// A message from the controller to one host.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControllerMessage {
    Capture(Box<DesiredState>),
    /// The capture's result is committed. The host may delete its state once its start has expired.
    Release(CaptureId),
    /// Send a heartbeat now.
    Ping,
    #[serde(rename = "ask")]
    Query(HostQuery),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DesiredState {
    pub capture: CaptureId,
    /// Only this incarnation may admit the capture. Another one ignores it, unless it has the
    /// capture's journal.
    pub incarnation: u64,
    /// The deadline on that incarnation's clock. It is fixed when the capture is first sent.
    #[serde(rename = "admit_by")]
    pub admission_deadline: BootTime,
    pub start: CaptureSpec,
    /// The user consented to pausing the app. The field is outside [`CaptureSpec`], because a
    /// 0.1.0 worker rejects unknown fields there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_pause_app: bool,
    pub control: ControlState,
}

/// The immutable part of a capture.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CaptureSpec {
    pub recipe: String,
    pub params: Params,
    pub app: Option<App>,
    /// The job's `--app`, for a `multi_process` recipe. `app` is then `None`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub app_filter: Option<AppGlob>,
    pub stop_timeout: DurationMs,
    pub snapshot_every: Option<DurationMs>,
    /// The user's consent. The host rejects a recipe that now has a greater impact.
    pub may_suspend_apm: bool,
    pub may_restart_app: bool,
    /// One of the accounts in the host's configuration.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_as: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ring: Option<RingBufferSpec>,
    /// Fields from a newer controller. The host rejects a spec that has any.
    #[serde(flatten)]
    pub unknown_fields: BTreeMap<String, serde_json::Value>,
}

/// Marks a flight recorder's capture. Its files stay on the host for `retention`, and are not
/// uploaded.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RingBufferSpec {
    pub recorder: String,
    #[serde(rename = "keep")]
    pub retention: DurationMs,
}

/// The part of a capture that users change while it runs. The highest revision wins.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ControlState {
    /// Starts at 1.
    pub revision: u64,
    /// The recording duration, measured from the end of the start step.
    pub duration: DurationMs,
    pub paused: bool,
    /// The total number of snapshots requested.
    pub snapshots: u32,
    /// Once set, it stays set.
    pub stop: bool,
    #[serde(rename = "go")]
    pub start_condition: StartCondition,
    #[serde(default, skip_serializing_if = "ToolCommandLog::is_empty")]
    #[serde(rename = "cues")]
    pub tool_commands: ToolCommandLog,
}

/// The commands that users have sent to a running tool, in order. Only the latest are transmitted.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ToolCommandLog {
    pub count: usize,
    #[serde(rename = "newest")]
    pub recent: Vec<ToolCommand>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolCommand {
    Mark(String),
    PauseProcess(u32),
    ResumeProcess(u32),
}

impl ToolCommandLog {
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn push(&mut self, command: ToolCommand) {
        const MAX_RECENT_COMMANDS: usize = 16;
        self.count += 1;
        self.recent.push(command);
        self.recent.drain(..self.recent.len().saturating_sub(MAX_RECENT_COMMANDS));
    }

    /// Returns the command at the zero-based `index`, or `None` if it is not in `recent`.
    pub fn get(&self, index: usize) -> Option<&ToolCommand> {
        self.recent.get((index + self.recent.len()).checked_sub(self.count)?)
    }
}

/// When to run the start step, once the capture is prepared.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StartCondition {
    #[default]
    #[serde(rename = "at_once")]
    Immediately,
    /// Other hosts are still preparing. The host waits for at most [`START_BARRIER_TIMEOUT`].
    #[serde(rename = "hold")]
    Deferred,
    At(BootTime),
}

/// One boot of one copy of a worker's data directory. It persists across worker restarts, like the
/// journal and the boot clock. A reboot or a copy of the directory creates a new incarnation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Incarnation {
    /// The number of the directory's previous incarnation, plus one.
    pub number: u32,
    /// Random, and below 2^53.
    pub id: u64,
}

/// A message from a host to the engine.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StatusReport {
    pub incarnation: Incarnation,
    /// The creation time of the report. It never decreases within an incarnation.
    pub clock: BootTime,
    pub heartbeat: Option<Heartbeat>,
    /// With a heartbeat, every capture that has not been released. Otherwise, those that changed.
    pub captures: Vec<ObservedState>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    #[serde(rename = "profile")]
    pub host_info: HostInfo,
    /// `None` if the host has no APM switch.
    pub apm: Option<ApmReport>,
    /// The worker is shutting down. Its runners continue.
    #[serde(rename = "leaving")]
    pub is_shutting_down: bool,
}

/// A host's self-reported metadata, which rarely changes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HostInfo {
    pub version: String,
    pub os: String,
    pub labels: Labels,
    /// The host's fully qualified name and IP addresses, which `--hosts-from` also matches.
    pub addresses: Vec<String>,
    /// The digest of the JSON text of the host's [`Catalog`](crate::model::Catalog).
    pub catalog: Digest,
    /// The captures with an undo step that fails and is being retried.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_undos: Vec<CaptureId>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ApmReport {
    /// Whether each app has its own switch. Then `switches` lists the apps that are watched.
    pub per_app: bool,
    pub switches: Vec<SwitchStatus>,
    /// The reason for an operator's hold, which keeps APM off on the host.
    pub hold: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ObservedState {
    pub capture: CaptureId,
    /// The highest value wins. It increases across restarts and reboots, and is below 2^63.
    pub sequence: u64,
    /// The newest revision that the host has received.
    pub revision: u64,
    /// The newest revision that the host has applied, including the upload of any snapshot.
    pub applied: u64,
    /// From `Preparing` to `Done`, which comes only once every file is confirmed.
    pub phase: Phase,
    /// The capture's result from `Uploading` on, and `Running` before that.
    pub state: CaptureState,
    /// Never `Unknown`: a host that cannot determine the state reports `Off`.
    pub apm: ApmStatus,
    /// APM was left off because an operator on the host put a hold on it.
    pub held: bool,
    /// Whether the start step succeeded.
    pub recorded: bool,
    /// When recording ends or ended, on the report's clock.
    pub deadline: Option<BootTime>,
    pub snapshots: u32,
    /// How many files the capture has produced for upload.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub file_count: u32,
    pub error: Option<String>,
    pub warnings: Vec<String>,
    /// The capture's complete log, truncated to [`MAX_LOG_BYTES`]. `None` means unchanged.
    pub log: Option<String>,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

/// An idempotent request to a host, for whose response a user is waiting.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HostQuery {
    /// Random, and below 2^53.
    pub id: u64,
    #[serde(rename = "topic")]
    pub kind: QueryKind,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QueryKind {
    Apps {
        matching: Option<AppGlob>,
        /// Omit each matching process that descends from another one.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        roots_only: bool,
        /// Also measure each app's CPU and memory usage, which delays the response.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        with_usage: bool,
    },
    /// Probe the APM switches now.
    Apm,
    /// Stop these captures, and list the open ones.
    Stop { captures: Vec<CaptureId> },
    /// Reload the recipes.
    Catalog { known: Option<Digest> },
}

/// A host's response to the controller that sent a [`HostQuery`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct QueryResponse {
    #[serde(rename = "question")]
    pub query_id: u64,
    pub incarnation: Incarnation,
    #[serde(rename = "reply")]
    pub result: QueryResult,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QueryResult {
    /// At most 1,000 apps, and how many were left out.
    Apps {
        apps: Vec<App>,
        omitted: usize,
    },
    Apm(Option<ApmReport>),
    OpenCaptures(Vec<CaptureId>),
    /// The exact JSON text that `digest` covers. It is omitted if `digest` equals `known`.
    Catalog {
        digest: Digest,
        json: Option<String>,
    },
}
