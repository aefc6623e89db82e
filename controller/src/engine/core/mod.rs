//! The engine's state machine. Its inputs are rows, reports and the time, and its outputs are
//! database changes and messages.
//!
//! A driver loads rows and ingests reports. It calls [`Engine::poll_changes`] after that and at
//! [`Engine::get_next_wake_time`]. It commits the changes, and only then calls
//! [`Engine::confirm_commit`] to get the messages. If the commit fails, the driver continues: the
//! next poll returns the same changes, with any newer ones.
//!
//! Invariant: no message is sent before the state that it depends on is committed.
//! Invariant: no clock is read, no I/O is done, and the same input gives the same output.
//! Invariant: the cost of a report depends only on that host's captures.

mod capture;
mod dispatch;
mod host;
mod ingest;
mod job;
mod load;
mod partial_commit;
mod snapshots;
mod time;

use std::collections::{BTreeMap, BTreeSet};

use fleetcap_protocol::{
    model::{CaptureId, CaptureState, DurationMs, HostName, JobId, Timestamp},
    wire::{ControllerMessage, HEARTBEAT_INTERVAL, HostKey, ObservedState},
};

pub use self::time::{Now, Tick};
use self::{
    capture::{Capture, ReportSource},
    host::{Host, Liveness},
    ingest::QueueActivity,
    job::{HostMultiset, Job, Sign},
    time::{Timer, Timers},
};
use super::Settings;
use crate::model::engine::{Changes, DispatchState};

/// After a start or a stall, the engine waits this long for reports before it times out a capture.
const GRACE_PERIOD: DurationMs = DurationMs::from_secs(10);
/// A timer that fires this late indicates that the engine was stalled.
const STALL_THRESHOLD: DurationMs = DurationMs::from_secs(5);
/// A larger difference between the wall clock and the monotonic clock counts as a clock step.
const CLOCK_STEP_THRESHOLD: DurationMs = DurationMs::from_secs(2);
const MIN_RESEND_DELAY: DurationMs = DurationMs::from_millis(500);

/// The queue operations that may run now that the state they depend on is committed.
#[derive(Debug, Default)]
pub struct OutgoingMessages {
    /// Hosts whose streams must be removed before `messages` are sent.
    pub retired_hosts: Vec<HostName>,
    pub messages: Vec<(HostName, ControllerMessage)>,
}

pub struct Engine {
    settings: Settings,
    now: Now,
    /// When the wall-clock times in the database were last aligned with the monotonic clock.
    clock_anchor: Now,
    hosts: BTreeMap<HostName, Host>,
    /// Jobs that are active, or that have an entry in `captures`.
    jobs: BTreeMap<JobId, Job>,
    /// Captures that are open or have an obligation. The others are evicted after their commit.
    captures: BTreeMap<CaptureId, Capture>,
    captures_by_host: BTreeMap<HostName, BTreeSet<CaptureId>>,
    /// The hosts that count against the fleet's cap.
    apm_off_hosts: HostMultiset,
    /// Jobs with waiting captures, in dispatch order.
    dispatch_queue: BTreeSet<(Timestamp, JobId)>,
    needs_dispatch: bool,
    /// Jobs in which something has changed since the last dispatch.
    dirty_jobs: BTreeSet<JobId>,
    /// Captures that can possibly be evicted from memory.
    eviction_candidates: BTreeSet<CaptureId>,
    untracked_captures: Vec<(HostName, ObservedState, ReportSource)>,
    queue_activity: Option<QueueActivity>,
    grace_period_end: Tick,
    /// Every job that was in the database at this time has been loaded.
    last_resync_at: Option<Tick>,
    timers: Timers,
    pending: PendingCommit,
}

/// The changes and messages that wait for the next commit.
#[derive(Default)]
struct PendingCommit {
    commit_deadline: Option<Tick>,
    hosts: BTreeSet<HostName>,
    expired_hosts: BTreeSet<HostName>,
    jobs: BTreeSet<JobId>,
    captures: BTreeSet<CaptureId>,
    retired_hosts: BTreeSet<HostName>,
    pings: BTreeSet<HostName>,
    desired: BTreeSet<CaptureId>,
    releases: BTreeSet<(HostName, CaptureId)>,
}

/// The maximum delay of a change in milliseconds, during which it is batched with others.
#[derive(Clone, Copy, PartialEq)]
enum CommitUrgency {
    /// The change blocks a job's progress.
    Immediate = 0,
    /// The change only affects the displayed status.
    Soon = 25,
    Lazy = 5000,
}

impl PendingCommit {
    fn schedule_commit(&mut self, urgency: CommitUrgency, now: Tick) {
        let deadline = now + DurationMs::from_millis(urgency as u64);
        self.commit_deadline = Some(deadline.min(self.commit_deadline.unwrap_or(Tick::NEVER)));
    }
}

impl Engine {
    pub fn new(settings: Settings, now: Now) -> Self {
        Self {
            settings,
            now,
            clock_anchor: now,
            hosts: BTreeMap::new(),
            jobs: BTreeMap::new(),
            captures: BTreeMap::new(),
            captures_by_host: BTreeMap::new(),
            apm_off_hosts: HostMultiset::default(),
            dispatch_queue: BTreeSet::new(),
            needs_dispatch: false,
            dirty_jobs: BTreeSet::new(),
            eviction_candidates: BTreeSet::new(),
            untracked_captures: Vec::new(),
            queue_activity: None,
            grace_period_end: now.tick + GRACE_PERIOD,
            last_resync_at: None,
            timers: Timers::default(),
            pending: PendingCommit::default(),
        }
    }

    /// Processes expired timers and dispatches. Returns the (possibly empty) changes if a commit
    /// is due.
    pub fn poll_changes(&mut self, now: Now) -> Option<Changes> {
        self.now = now;
        if now.tick.since(self.timers.get_next_deadline()) > STALL_THRESHOLD {
            self.grace_period_end = now.tick + GRACE_PERIOD;
        }
        self.detect_clock_step();
        while let Some(timer) = self.timers.pop_due(now.tick) {
            match timer {
                Timer::Host(name) => self.check_host_timeouts(&name),
                Timer::Job(id) => _ = self.dirty_jobs.insert(id),
                Timer::Capture(id) => self.update_capture(id, |_, _| {}),
            }
        }
        self.dispatch();
        self.evict_settled_captures();

        let pending = &self.pending;
        let to_host_changes = |names: &BTreeSet<HostName>| {
            names.iter().filter_map(|name| self.hosts.get(name)).map(Host::to_change).collect()
        };
        let to_capture_change =
            |id: &CaptureId| self.captures[id].to_change(&self.jobs[&id.job], now);
        (pending.commit_deadline? <= now.tick).then(|| Changes {
            hosts: to_host_changes(&pending.hosts),
            expired_hosts: to_host_changes(&pending.expired_hosts),
            jobs: pending.jobs.iter().map(|id| self.jobs[id].to_change(now)).collect(),
            captures: pending.captures.iter().map(to_capture_change).collect(),
        })
    }

    /// Confirms that the result of [`Engine::poll_changes`] is committed, and returns the messages
    /// to send. No other method may be called between the two.
    pub fn confirm_commit(&mut self) -> OutgoingMessages {
        let pending = std::mem::take(&mut self.pending);
        let desired = pending.desired.iter().filter_map(|id| {
            let capture = &self.captures[id];
            let desired = capture.build_desired_state(&self.jobs[&id.job])?;
            Some((capture.host.clone(), ControllerMessage::Capture(desired.into())))
        });
        let releases =
            pending.releases.into_iter().map(|(host, id)| (host, ControllerMessage::Release(id)));
        let pings = pending.pings.into_iter().map(|host| (host, ControllerMessage::Ping));
        let mut messages: Vec<_> = desired.chain(releases).chain(pings).collect();
        messages.retain(|(host, _)| self.hosts.contains_key(host));

        for name in &pending.hosts {
            if let Some(host) = self.hosts.get_mut(name) {
                host.saved_at = self.now.tick;
            }
        }
        for id in &pending.captures {
            let capture = self.captures.get_mut(id).expect("pending captures are not evicted");
            (capture.log, capture.is_end_committed) = (None, capture.progress.has_ended());
        }
        for id in &pending.jobs {
            let job = self.jobs.get_mut(id).expect("pending jobs are not evicted");
            job.ended_at = job.to_change(self.now).progress.ended_at;
        }
        self.evict_settled_captures();
        pending.jobs.iter().for_each(|&id| self.evict_job_if_empty(id));
        OutgoingMessages { retired_hosts: pending.retired_hosts.into_iter().collect(), messages }
    }

    pub fn get_next_wake_time(&self) -> Tick {
        self.timers.get_next_deadline().min(self.pending.commit_deadline.unwrap_or(Tick::NEVER))
    }

    pub fn get_host_key(&self, host: &HostName) -> Option<&HostKey> {
        self.hosts.get(host).map(|host| &host.key)
    }

    /// Counts the queued hosts of all jobs.
    pub fn count_waiting_hosts(&self) -> usize {
        self.dispatch_queue.iter().map(|(_, id)| self.jobs[id].waiting_hosts.len()).sum()
    }

    /// Rewrites the stored times after a wall-clock step. APM deadlines are stored as wall-clock
    /// times, so a step would otherwise raise or suppress overdue events.
    fn detect_clock_step(&mut self) {
        let (expected, wall_time) =
            (self.clock_anchor.to_wall_time(self.now.tick), self.now.wall_time);
        if expected.since(wall_time).max(wall_time.since(expected)) > CLOCK_STEP_THRESHOLD {
            self.clock_anchor = self.now;
            self.pending.captures.extend(self.captures.keys());
            self.pending.jobs.extend(self.captures.keys().map(|id| id.job));
            self.pending.schedule_commit(CommitUrgency::Immediate, self.now.tick);
        }
    }

    /// Applies `change` to a capture, and updates the totals, timers and pending messages. Every
    /// change to a capture must use this method.
    fn update_capture(&mut self, id: CaptureId, change: impl FnOnce(&mut Capture, &Job)) {
        let now = self.now.tick;
        let (Some(capture), Some(job)) = (self.captures.get_mut(&id), self.jobs.get_mut(&id.job))
        else {
            return;
        };
        let before = capture.progress.clone();
        change(capture, job);
        let liveness = capture.progress.dispatch_state.map_or(
            (Liveness::Unresponsive, now),
            |dispatch_state| {
                let host = self.hosts.get(&capture.host);
                let liveness = host.and_then(|host| {
                    host.get_liveness(dispatch_state.get_reporting_incarnation(), now)
                });
                liveness.unwrap_or((Liveness::Unresponsive, dispatch_state.timestamps.sent_at))
            },
        );
        let next_check_at = capture.check_timeouts(job, liveness, self.grace_period_end, now);

        let after = &capture.progress;
        if after.differs_from(&before) || capture.log.is_some() {
            for (progress, sign) in [(&before, Sign::Minus), (after, Sign::Plus)] {
                job.update_counts(progress, sign);
                job.update_dispatch_totals(id.index, &capture.host, progress, sign, now);
                if progress.may_have_apm_off() {
                    self.apm_off_hosts.update_count(&capture.host, sign);
                }
            }
            self.dirty_jobs.insert(id.job);
            self.pending.jobs.insert(id.job);
            self.pending.captures.insert(id);
            let ends_job = job.has_ended() && !before.has_ended();
            self.pending.schedule_commit(
                if ends_job { CommitUrgency::Immediate } else { CommitUrgency::Soon },
                now,
            );
        }
        if after.is_settled() {
            self.eviction_candidates.insert(id);
        }

        let get_control = |dispatch_state: Option<DispatchState<Tick>>| {
            dispatch_state.map(|dispatch_state| dispatch_state.build_control_state(job))
        };
        let needs_resend = !after.has_ended() && after.is_unconfirmed(job);
        let should_send = needs_resend
            && (capture.resend_at <= now
                || get_control(after.dispatch_state) != get_control(before.dispatch_state));
        let has_failed =
            after.dispatch_state.is_some() && after.status.state == CaptureState::Failed;
        if should_send {
            self.schedule_send(id);
        }
        if has_failed {
            self.halt_rolling_job(id);
        }
        let resend_at = if needs_resend { self.captures[&id].resend_at } else { Tick::NEVER };
        self.timers.schedule_no_later_than(Timer::Capture(id), next_check_at.min(resend_at));
    }

    /// Sends a capture's desired state after the next commit.
    fn schedule_send(&mut self, id: CaptureId) {
        // A busy fleet responds more slowly, and resends would only add to its load.
        let base_delay = MIN_RESEND_DELAY + DurationMs::from_millis(self.captures.len() as u64);
        let (now, capture) =
            (self.now.tick, self.captures.get_mut(&id).expect("capture is loaded"));
        let elapsed = capture.progress.dispatch_state.map_or(DurationMs::ZERO, |dispatch_state| {
            now.since(dispatch_state.timestamps.sent_at)
        });
        capture.resend_at =
            now + base_delay.max(elapsed.min(MIN_RESEND_DELAY * 4)).min(HEARTBEAT_INTERVAL);
        self.pending.desired.insert(id);
        self.pending.schedule_commit(CommitUrgency::Immediate, now);
    }

    fn schedule_ping(&mut self, host: HostName) {
        self.pending.pings.insert(host);
        self.pending.schedule_commit(CommitUrgency::Immediate, self.now.tick);
    }

    /// Handles the failure of a sent capture: a job that restarts or pauses apps starts no more.
    fn halt_rolling_job(&mut self, failed_id: CaptureId) {
        let job = self.jobs.get_mut(&failed_id.job).expect("a loaded capture's job is loaded");
        if job.spec.get_rolling_limit().is_some() && !job.waiting_hosts.is_empty() {
            job.halted_by.get_or_insert_with(|| self.captures[&failed_id].host.clone());
            self.dirty_jobs.insert(failed_id.job);
        }
    }

    fn list_job_captures(&self, job: JobId) -> Vec<CaptureId> {
        self.captures.range(get_capture_id_range(job)).map(|(id, _)| *id).collect()
    }

    fn list_host_captures(&self, host: &HostName) -> Vec<CaptureId> {
        self.captures_by_host.get(host).into_iter().flatten().copied().collect()
    }
}

fn get_capture_id_range(job: JobId) -> std::ops::RangeInclusive<CaptureId> {
    CaptureId { job, index: 0 }..=CaptureId { job, index: u32::MAX }
}
