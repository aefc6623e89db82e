//! A capture's progress and pending undo steps. This is the only state that survives a crash.

use fleetcap_protocol::{
    model::{ApmStatus, BootTime, CaptureState, DurationMs, Phase},
    text::truncate_text,
    wire::MAX_ERROR_BYTES,
};
use serde::{Deserialize, Serialize};

use super::plan::StepId;

/// The interval between the states that show a supervisor that the runner is not frozen.
pub const KEEPALIVE_INTERVAL: DurationMs = DurationMs::from_secs(1);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunnerState {
    /// `Uploading` once the runner has nothing more to do.
    pub phase: Phase,
    #[serde(rename = "running")]
    pub running_step: Option<StepId>,
    #[serde(rename = "owes")]
    pub pending_undo: PendingUndo,
    /// Undo steps that failed, in the order of their retries, which continue after the capture ends.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_undos: Vec<StepId>,
    /// The latest time at which the runner will next act.
    #[serde(rename = "due")]
    pub next_action_at: BootTime,
    /// The time at which the undo must start, whatever the tool is doing.
    pub restore_by: BootTime,
    pub deadline: Option<BootTime>,
    /// The deadline of a reboot that a step has started.
    #[serde(default)]
    pub reboot_by: Option<BootTime>,
    pub apm: ApmStatus,
    /// An operator's hold kept APM off.
    #[serde(rename = "held")]
    pub is_apm_held: bool,
    #[serde(rename = "recorded")]
    pub has_recorded: bool,
    #[serde(rename = "snapshots")]
    pub snapshot_count: u32,
    /// How many times the stop step was started.
    #[serde(rename = "stops")]
    pub stop_attempt_count: u32,
    /// How many times a step's files were moved to the spool.
    #[serde(rename = "kept")]
    pub spool_move_count: u32,
    /// How many files were moved to the spool in total.
    #[serde(default)]
    pub file_count: u32,
    #[serde(rename = "applied")]
    pub applied_revision: u64,
    pub error: Option<String>,
    pub warnings: Vec<String>,
}

/// The undo actions that remain. Each is journaled before the change that it undoes is made.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct PendingUndo {
    /// The journal is synced, and the host may have been changed since.
    #[serde(rename = "armed")]
    pub is_journal_synced: bool,
    pub stop: bool,
    pub abort: bool,
    /// The set-up steps before this index must be undone.
    #[serde(rename = "setups")]
    pub setup_count: usize,
    pub apm: bool,
    /// No probe has confirmed `apm.off`, so it may still take effect after `apm.on` has run.
    #[serde(rename = "settle")]
    pub is_off_unconfirmed: bool,
}

impl RunnerState {
    pub fn new(now: BootTime) -> Self {
        Self {
            phase: Phase::Preparing,
            running_step: None,
            pending_undo: PendingUndo::default(),
            failed_undos: Vec::new(),
            file_count: 0,
            next_action_at: now,
            restore_by: BootTime(u64::MAX),
            deadline: None,
            reboot_by: None,
            apm: ApmStatus::Untouched,
            is_apm_held: false,
            has_recorded: false,
            snapshot_count: 0,
            stop_attempt_count: 0,
            spool_move_count: 0,
            applied_revision: 0,
            error: None,
            warnings: Vec::new(),
        }
    }

    /// Returns the state of a capture that never started: rejected with `error`, or else cancelled.
    pub fn new_unstarted(error: Option<&str>, now: BootTime) -> Self {
        let error = error.map(|error| truncate_text(error, MAX_ERROR_BYTES));
        Self { phase: Phase::Uploading, error, ..Self::new(now) }
    }

    pub fn is_closed(&self) -> bool {
        self.phase >= Phase::Uploading
    }

    /// Whether the result is final and no undo step is left to retry, so it needs no runner.
    pub fn is_settled(&self) -> bool {
        self.is_closed() && self.failed_undos.is_empty()
    }

    /// Whether only `apm.on`, or a stop that waits for it, is left to undo.
    pub fn is_restoring_apm(&self) -> bool {
        let PendingUndo { apm, abort, setup_count, .. } = self.pending_undo;
        self.phase == Phase::Restoring && apm && !abort && setup_count == 0
    }

    pub fn record_journal_loss(&mut self) {
        self.record_error(
            "the capture's journal on the host was deleted or damaged, so the capture was undone \
             from the backup and files may be missing; keep other programs out of `data_dir`",
        );
    }

    /// Whether the capture still holds its APM switch and its exclusive tool.
    pub fn holds_resources(&self) -> bool {
        self.phase < Phase::Finishing
    }

    pub fn to_capture_state(&self) -> CaptureState {
        match (self.is_closed(), &self.error, self.has_recorded) {
            (false, _, _) => CaptureState::Running,
            (true, Some(_), _) => CaptureState::Failed,
            (true, None, true) => CaptureState::Succeeded,
            (true, None, false) => CaptureState::Cancelled,
        }
    }

    /// Returns the time at which a runner that has sent no newer state counts as frozen.
    ///
    /// A busy host gets a long grace period, except where that would break the guarantee that the
    /// undo starts within a second of `restore_by`. The short grace period doubles with
    /// `replacement_count`, so that an overloaded host can still finish.
    pub fn compute_liveness_deadline(&self, replacement_count: u32) -> BootTime {
        const SHORT_GRACE_PERIOD: DurationMs = DurationMs::from_millis(700);
        const LONG_GRACE_PERIOD: DurationMs = DurationMs::from_secs(10);
        let earliest = self.next_action_at + SHORT_GRACE_PERIOD * (1 << replacement_count.min(7));
        let guaranteed_deadline = if self.holds_resources() {
            self.restore_by + SHORT_GRACE_PERIOD
        } else {
            self.next_action_at + LONG_GRACE_PERIOD
        };
        guaranteed_deadline.min(self.next_action_at + LONG_GRACE_PERIOD).max(earliest)
    }

    /// The first error is the cause. Later ones are kept as warnings.
    pub fn record_error(&mut self, error: &str) {
        match self.error {
            None => self.error = Some(truncate_text(error, MAX_ERROR_BYTES)),
            Some(_) => self.record_warning(error),
        }
    }

    pub fn record_warning(&mut self, warning: &str) {
        const MAX_WARNING_COUNT: usize = 8;
        let warning = truncate_text(warning, MAX_ERROR_BYTES);
        let is_duplicate =
            self.warnings.contains(&warning) || self.error.as_ref() == Some(&warning);
        if !is_duplicate && self.warnings.len() < MAX_WARNING_COUNT {
            self.warnings.push(warning);
        }
    }
}
