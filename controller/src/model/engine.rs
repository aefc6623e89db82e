//! The rows that the engine reads from the database, and the changes that it commits.

use std::collections::BTreeSet;

use fleetcap_protocol::{
    api::CaptureCounts,
    model::{
        ApmStatus, App, BootTime, CaptureId, DurationMs, HostName, JobId, JobState, Phase, Secret,
        Timestamp,
    },
    wire::{ApmReport, HostInfo, Incarnation, StartCondition},
};
use serde::{Deserialize, Serialize};

use super::{CaptureStatus, JobSpec};

#[derive(Debug, Clone)]
pub struct HostRow {
    pub name: HostName,
    pub secret: Secret,
    pub enrolled_at: Timestamp,
    pub remove_after: Option<DurationMs>,
    pub status: HostStatus,
}

/// The columns of a host that the engine writes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct HostStatus {
    pub online: bool,
    pub conflict: bool,
    pub last_seen: Option<Timestamp>,
    pub host_info: Option<HostInfo>,
    pub apm: Option<ApmReport>,
    pub incarnations: Vec<KnownIncarnation>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct KnownIncarnation {
    pub incarnation: Incarnation,
    /// The highest clock reading so far. A report that does not exceed it may be a replay.
    pub clock: BootTime,
    pub live: bool,
    /// The incarnation has been in a long conflict, so it is a separate machine and not a reboot.
    #[serde(rename = "rival")]
    pub is_duplicate: bool,
}

#[derive(Debug, Clone)]
pub struct JobRow {
    pub id: JobId,
    pub created_at: Timestamp,
    pub spec: JobSpec,
    pub control: JobControl,
    pub progress: JobProgress,
}

/// The columns of a job that the service writes: the cumulative result of user actions.
#[derive(Debug, Clone, PartialEq)]
pub struct JobControl {
    pub revision: u64,
    pub duration: DurationMs,
    pub paused: bool,
    pub tool_commands: fleetcap_protocol::wire::ToolCommandLog,
    pub snapshots: u32,
    pub stopped: bool,
}

/// The columns of a job that the engine writes.
#[derive(Debug, Clone, PartialEq)]
pub struct JobProgress {
    pub state: JobState,
    pub counts: CaptureCounts,
    pub ended_at: Option<Timestamp>,
    pub dispatch_state: JobDispatchState,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobDispatchState {
    pub hosts_sent: u32,
    /// When a concurrency limit first delayed the job, or the latest dispatch of a host since then.
    #[serde(rename = "held_at")]
    pub throttled_at: Option<Timestamp>,
    /// The host whose failure halted a job that restarts or pauses apps.
    pub halted_by: Option<HostName>,
}

#[derive(Debug, Clone)]
pub struct CaptureRow {
    pub id: CaptureId,
    pub host: HostName,
    pub app: Option<App>,
    pub status: CaptureStatus,
    pub dispatch_state: Option<DispatchState<Timestamp>>,
    pub obligation: bool,
    pub is_waived: bool,
}

/// The engine's state of a capture that may have been sent. `When` is wall-clock time in the
/// database, and monotonic time in the core.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct DispatchState<When> {
    #[serde(rename = "to")]
    pub incarnation: Incarnation,
    #[serde(rename = "admit_by")]
    pub admission_deadline: BootTime,
    /// The time added to the host's own deadline, so that hosts end in waves.
    #[serde(rename = "lag")]
    pub deadline_offset: DurationMs,
    #[serde(rename = "go")]
    pub start_condition: StartCondition,
    #[serde(rename = "heard")]
    pub last_report: Option<LastReport>,
    /// The engine ended the capture, so the host may still correct it.
    #[serde(rename = "given_up")]
    pub is_ended_by_engine: bool,
    #[serde(rename = "when")]
    pub timestamps: Timestamps<When>,
    #[serde(default)]
    pub snapshots: RollingSnapshots,
}

/// The snapshots that the engine has granted to a capture of a job with `pause_at_once`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct RollingSnapshots {
    pub granted_count: u32,
    /// The job's count of snapshot requests at the last grant.
    pub served_request_count: u32,
    /// How many `snapshot_every` intervals had elapsed at the last grant.
    pub served_interval_count: u64,
    /// The capture holds a slot of the rolling limit until its host has applied this revision.
    pub active_revision: Option<u64>,
}

/// The host's latest report about a capture.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LastReport {
    #[serde(rename = "from")]
    pub incarnation: Incarnation,
    pub clock: BootTime,
    pub sequence: u64,
    pub revision: u64,
    pub phase: Phase,
    pub apm: ApmStatus,
    /// An earlier report showed that the capture had disabled APM.
    #[serde(default)]
    pub was_off: bool,
    #[serde(default)]
    pub file_count: u32,
    pub deadline: Option<BootTime>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Timestamps<When> {
    #[serde(rename = "sent")]
    pub sent_at: When,
    #[serde(rename = "began_recording")]
    pub recording_started_at: Option<When>,
    #[serde(rename = "told_to_stop")]
    pub stop_requested_at: Option<When>,
    #[serde(rename = "began_ending")]
    pub stopping_started_at: Option<When>,
}

impl<When> DispatchState<When> {
    pub(crate) fn map_timestamps<Other>(
        self,
        convert: impl Fn(When) -> Other,
    ) -> DispatchState<Other> {
        let timestamps = Timestamps {
            sent_at: convert(self.timestamps.sent_at),
            recording_started_at: self.timestamps.recording_started_at.map(&convert),
            stop_requested_at: self.timestamps.stop_requested_at.map(&convert),
            stopping_started_at: self.timestamps.stopping_started_at.map(&convert),
        };
        DispatchState {
            incarnation: self.incarnation,
            admission_deadline: self.admission_deadline,
            deadline_offset: self.deadline_offset,
            start_condition: self.start_condition,
            last_report: self.last_report,
            is_ended_by_engine: self.is_ended_by_engine,
            timestamps,
            snapshots: self.snapshots,
        }
    }
}

/// One transaction. Every change contains a row's complete state, so the commit is idempotent.
#[derive(Debug, Default)]
pub struct Changes {
    pub hosts: Vec<HostChange>,
    /// Hosts to delete, unless the database shows an obligation. Reload them after the commit.
    pub expired_hosts: Vec<HostChange>,
    /// Includes the job of every entry in `captures`.
    pub jobs: Vec<JobChange>,
    pub captures: Vec<CaptureChange>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.hosts.is_empty() && self.expired_hosts.is_empty() && self.jobs.is_empty()
    }
}

#[derive(Debug)]
pub struct HostChange {
    pub name: HostName,
    /// Prevents the change from applying to a later host with the same name.
    pub enrolled_at: Timestamp,
    pub status: HostStatus,
}

#[derive(Debug)]
pub struct JobChange {
    pub id: JobId,
    pub progress: JobProgress,
    /// The job's total duration, if this change ends it.
    pub final_duration: Option<DurationMs>,
}

#[derive(Debug)]
pub struct CaptureChange {
    pub id: CaptureId,
    pub status: CaptureStatus,
    /// `None` means unchanged.
    pub log: Option<String>,
    pub dispatch_state: Option<DispatchState<Timestamp>>,
    /// An operator's waiver overrides this value, unless it was issued before the capture was sent.
    pub obligation: bool,
    pub apm_deadline: Option<Timestamp>,
    /// How many artifacts the database must have, if it may have been restored during the capture.
    pub expected_file_count: Option<u32>,
    /// Whether this change ends the capture.
    pub is_ending: bool,
}

/// The rows of a commit that the database rejected.
#[derive(Debug, Default, PartialEq)]
pub struct RejectedRows {
    pub hosts: BTreeSet<HostName>,
    pub jobs: BTreeSet<JobId>,
    /// Includes every changed capture of the jobs in `jobs`.
    pub captures: BTreeSet<CaptureId>,
}

impl RejectedRows {
    pub fn is_empty(&self) -> bool {
        self.hosts.is_empty() && self.jobs.is_empty() && self.captures.is_empty()
    }
}

/// Totals that are cheap to compare with the database's, to detect lost change notifications.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct StateChecksum {
    pub host_count: i64,
    pub sum_of_enrollment_times: i64,
    pub obligation_count: i64,
}
