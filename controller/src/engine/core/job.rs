//! The state of one job, with running totals, so that no report requires a scan of its captures.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use fleetcap_protocol::{
    api::CaptureCounts,
    model::{CaptureState, DurationMs, HostName, JobId, JobState, Phase, Timestamp},
    wire::StartCondition,
};

use super::{
    capture::CaptureProgress,
    time::{Now, Tick},
};
use crate::model::{
    JobSpec,
    engine::{JobChange, JobControl, JobDispatchState, JobProgress, JobRow},
};

pub(super) struct Job {
    pub id: JobId,
    pub created_at: Timestamp,
    pub accepted_at: Tick,
    pub spec: JobSpec,
    pub control: JobControl,
    state: JobState,
    counts: CaptureCounts,
    pub ended_at: Option<Timestamp>,
    pub hosts_sent: u32,
    pub throttled_at: Option<Tick>,
    pub halted_by: Option<HostName>,
    /// Hosts with captures that have not been sent, in dispatch order.
    pub waiting_hosts: HostMultiset,
    /// The number of captures at the start barrier, and the number of those that are not ready.
    pub deferred_count: usize,
    pub unready_count: usize,
    pub first_ready_at: Option<Tick>,
    /// If the job has a rolling limit: the hosts that may be restarting or pausing an app.
    pub busy_hosts: HostMultiset,
    /// If the job has a rolling limit: the recording captures, ordered by their hosts' deadlines.
    pub recording: BTreeSet<RecordingCapture>,
    pub max_start_duration: DurationMs,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RecordingCapture {
    /// `started_at` plus `deadline_offset`. The host stops at this time plus the job's duration.
    pub offset_started_at: Tick,
    pub started_at: Tick,
    pub index: u32,
}

/// Whether a capture's state is added to the totals or subtracted from them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sign {
    Plus = 1,
    Minus = -1,
}

impl Job {
    pub fn new(row: JobRow, accepted_at: Tick, now: Now) -> Self {
        let JobProgress { state, counts, ended_at, dispatch_state } = row.progress;
        Self {
            id: row.id,
            created_at: row.created_at,
            accepted_at,
            spec: row.spec,
            control: row.control,
            state,
            counts,
            ended_at,
            hosts_sent: dispatch_state.hosts_sent,
            throttled_at: dispatch_state.throttled_at.map(|time| now.to_past_tick(time)),
            halted_by: dispatch_state.halted_by,
            waiting_hosts: HostMultiset::default(),
            deferred_count: 0,
            unready_count: 0,
            first_ready_at: None,
            busy_hosts: HostMultiset::default(),
            recording: BTreeSet::new(),
            max_start_duration: DurationMs::ZERO,
        }
    }

    /// Returns the duration that a host enforces. `deadline_offset` never extends it past
    /// `max_duration`.
    pub fn compute_host_duration(&self, deadline_offset: DurationMs) -> DurationMs {
        let requested = self.control.duration;
        (requested + deadline_offset).min(self.spec.max_duration).max(requested)
    }

    /// Updates the capture counts, which are also stored in the database.
    pub fn update_counts(&mut self, capture: &CaptureProgress, sign: Sign) {
        let counts = &mut self.counts;
        let state_count = match capture.status.state {
            CaptureState::Pending => &mut counts.pending,
            CaptureState::Running => &mut counts.running,
            CaptureState::Succeeded => &mut counts.succeeded,
            CaptureState::Failed => &mut counts.failed,
            CaptureState::Cancelled => &mut counts.cancelled,
        };
        *state_count = state_count.saturating_add_signed(sign as i32);
        if capture.status.apm.may_be_off() {
            counts.apm_unrestored_count =
                counts.apm_unrestored_count.saturating_add_signed(sign as i32);
        }
        if counts.running > 0 && self.state == JobState::Pending {
            self.state = JobState::Running;
        }
    }

    /// Updates the in-memory totals that dispatch uses.
    pub fn update_dispatch_totals(
        &mut self,
        index: u32,
        host: &HostName,
        capture: &CaptureProgress,
        sign: Sign,
        now: Tick,
    ) {
        if capture.has_ended() {
            return;
        }
        let Some(dispatch_state) = capture.dispatch_state else {
            return self.waiting_hosts.update_count(host, sign);
        };
        let (phase, is_stopped) =
            (capture.status.phase, dispatch_state.timestamps.stop_requested_at.is_some());
        if dispatch_state.start_condition == StartCondition::Deferred
            && phase <= Phase::Ready
            && !is_stopped
        {
            self.deferred_count = self.deferred_count.saturating_add_signed(sign as isize);
            match phase {
                Phase::Ready => _ = self.first_ready_at.get_or_insert(now),
                _ => self.unready_count = self.unready_count.saturating_add_signed(sign as isize),
            }
        }
        if self.spec.get_rolling_limit().is_none() {
            return;
        }
        // A failed start holds its slot until its failure is known, which is from `Uploading` on.
        let release_phase =
            if capture.status.has_recorded { Phase::Finishing } else { Phase::Uploading };
        match dispatch_state
            .timestamps
            .recording_started_at
            .filter(|_| self.spec.has_rolling_stop())
        {
            Some(started_at)
                if matches!(phase, Phase::Recording | Phase::Paused) && !is_stopped =>
            {
                self.max_start_duration = self
                    .max_start_duration
                    .max(started_at.since(dispatch_state.timestamps.sent_at));
                let recording = RecordingCapture {
                    offset_started_at: started_at + dispatch_state.deadline_offset,
                    started_at,
                    index,
                };
                match sign {
                    Sign::Plus => self.recording.insert(recording),
                    Sign::Minus => self.recording.remove(&recording),
                };
                if dispatch_state.snapshots.active_revision.is_some() {
                    self.busy_hosts.update_count(host, sign);
                }
            }
            _ if phase < release_phase => self.busy_hosts.update_count(host, sign),
            _ => {}
        }
    }

    pub fn has_ended(&self) -> bool {
        self.counts.pending == 0 && self.counts.running == 0
    }

    pub fn to_change(&self, now: Now) -> JobChange {
        let is_ending = self.has_ended() && self.ended_at.is_none();
        let progress = JobProgress {
            state: if self.has_ended() { self.compute_final_state() } else { self.state },
            counts: self.counts,
            ended_at: if is_ending {
                Some(now.wall_time.max(self.created_at))
            } else {
                self.ended_at
            },
            dispatch_state: JobDispatchState {
                hosts_sent: self.hosts_sent,
                throttled_at: self.throttled_at.map(|tick| now.to_wall_time(tick)),
                halted_by: self.halted_by.clone(),
            },
        };
        JobChange {
            id: self.id,
            progress,
            final_duration: is_ending.then(|| now.tick.since(self.accepted_at)),
        }
    }

    fn compute_final_state(&self) -> JobState {
        let CaptureCounts { succeeded, failed, cancelled, .. } = self.counts;
        let has_no_failures = failed == 0 && (cancelled == 0 || self.control.stopped);
        match (succeeded > 0, has_no_failures) {
            (true, true) => JobState::Succeeded,
            (true, false) => JobState::Partial,
            (false, true) => JobState::Cancelled,
            (false, false) => JobState::Failed,
        }
    }
}

/// A multiset of hosts: each host maps to its number of captures of some kind.
#[derive(Default)]
pub(super) struct HostMultiset(BTreeMap<HostName, usize>);

impl HostMultiset {
    pub fn update_count(&mut self, host: &HostName, sign: Sign) {
        match (self.0.entry(host.clone()), sign) {
            (entry, Sign::Plus) => *entry.or_default() += 1,
            (Entry::Occupied(entry), Sign::Minus) if *entry.get() == 1 => _ = entry.remove(),
            (entry, Sign::Minus) => _ = entry.and_modify(|capture_count| *capture_count -= 1),
        }
    }

    pub fn contains(&self, host: &HostName) -> bool {
        self.0.contains_key(host)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter_hosts(&self) -> impl Iterator<Item = &HostName> {
        self.0.keys()
    }
}
