//! Ingests reports, and handles missing heartbeats and captures that a heartbeat does not list.
//!
//! Invariant: a host reports only on its own captures. An incarnation reports only on the captures
//! that were sent to it, unless their original incarnation is no longer live.

use std::collections::BTreeSet;

use fleetcap_protocol::{
    model::{
        ApmStatus, CaptureId, CaptureState, DurationMs, HostName, Phase, SwitchState, SwitchStatus,
    },
    wire::{ApmReport, HEARTBEAT_INTERVAL, HEARTBEAT_TIMEOUT, ObservedState, StatusReport},
};

use super::{
    CommitUrgency, Engine,
    capture::{Capture, ReportSource, describe_missing_journal},
    host::Reachability,
    time::{Now, Tick, Timer},
};
use crate::model::engine::LastReport;

/// The maximum number of untracked captures to look up in the database, per report and in total.
const MAX_UNTRACKED_PER_REPORT: usize = 32;
const MAX_UNTRACKED_CAPTURES: usize = 1000;
/// The driver's canary message passes through a working queue several times within this timeout.
const QUEUE_IDLE_TIMEOUT: DurationMs = DurationMs::from_secs(8);

/// Whether a probe younger than `max_age` saw the switch of `capture` on.
fn is_probed_on(capture: &Capture, apm: Option<&ApmReport>, max_age: DurationMs) -> bool {
    let Some(apm) = apm else {
        return !capture
            .progress
            .dispatch_state
            .and_then(|dispatch_state| dispatch_state.last_report)
            .is_some_and(LastReport::has_changed_apm);
    };
    find_switch(capture, apm)
        .is_some_and(|switch| switch.state == SwitchState::On && switch.age < max_age)
}

fn find_switch<'a>(capture: &Capture, apm: &'a ApmReport) -> Option<&'a SwitchStatus> {
    let app = capture.app.as_ref().map(|app| app.name.as_str());
    apm.switches.iter().find(|switch| !apm.per_app || switch.app.as_deref() == app)
}

/// The current period of uninterrupted message delivery through the queue.
#[derive(Clone, Copy)]
pub(super) struct QueueActivity {
    active_since: Tick,
    last_message_at: Tick,
}

impl Engine {
    /// Records that a message arrived through the queue, or that the subscription was established.
    pub fn record_queue_activity(&mut self, now: Now) {
        self.now = now;
        let active_since = self.get_queue_activity().map(|activity| activity.active_since);
        self.queue_activity = Some(QueueActivity {
            active_since: active_since.unwrap_or(now.tick),
            last_message_at: now.tick,
        });
        if active_since.is_none() {
            for name in self.hosts.keys().cloned().collect::<Vec<_>>() {
                self.check_host_timeouts(&name);
                self.schedule_ping(name);
            }
        }
    }

    /// Call it when reading from the queue fails.
    pub fn record_queue_failure(&mut self) {
        self.queue_activity = None;
    }

    /// Ingests a report that was verified with the host's key.
    pub fn ingest_report(&mut self, name: &HostName, report: StatusReport, now: Now) {
        self.record_queue_activity(now);
        let Some(host) = self.hosts.get_mut(name) else { return };
        let StatusReport { incarnation, clock, heartbeat, captures } = report;
        let was_unknown = matches!(host.get_reachability(now.tick), Reachability::Unknown);
        let created_at = host.estimate_report_time(incarnation, clock, now.tick);
        let heartbeat_result = heartbeat.zip(created_at).and_then(|(heartbeat, created_at)| {
            Some((
                host.apply_heartbeat(incarnation, clock, created_at, &heartbeat, now)?,
                heartbeat.apm,
            ))
        });
        let time_since_save = now.tick.since(host.saved_at);
        match heartbeat_result {
            Some((true, _)) => self.schedule_host_save(name, CommitUrgency::Soon),
            Some(_) if time_since_save >= self.compute_host_save_interval() => {
                self.schedule_host_save(name, CommitUrgency::Lazy)
            }
            _ => {}
        }
        self.needs_dispatch |= was_unknown;

        let source =
            ReportSource { incarnation, clock, created_at: created_at.unwrap_or(now.tick) };
        let listed_ids: BTreeSet<CaptureId> = captures.iter().map(|state| state.capture).collect();
        let max_untracked =
            MAX_UNTRACKED_CAPTURES.min(self.untracked_captures.len() + MAX_UNTRACKED_PER_REPORT);
        for observed in captures {
            if self.captures.contains_key(&observed.capture) {
                self.ingest_observed_state(name, observed, source);
            } else if self.untracked_captures.len() < max_untracked {
                self.untracked_captures.push((name.clone(), observed, source));
            }
        }
        let Some((has_changed, apm)) = heartbeat_result else { return };
        for id in self.list_host_captures(name) {
            self.confirm_untouched(id, source, apm.as_ref());
            if !listed_ids.contains(&id) {
                self.handle_absent_capture(id, source, apm.as_ref());
            }
            self.update_capture(id, |_, _| {});
        }
        if has_changed {
            self.check_host_timeouts(name);
        }
    }

    /// Lists the reported captures that are not in memory. Load those that are in the database, and
    /// then call [`Engine::ingest_untracked_captures`].
    pub fn list_untracked_captures(&self) -> BTreeSet<CaptureId> {
        self.untracked_captures.iter().map(|(_, observed, _)| observed.capture).collect()
    }

    pub fn ingest_untracked_captures(&mut self, now: Now) {
        self.now = now;
        for (host, observed, source) in std::mem::take(&mut self.untracked_captures) {
            self.ingest_observed_state(&host, observed, source);
        }
    }

    fn ingest_observed_state(
        &mut self,
        name: &HostName,
        observed: ObservedState,
        source: ReportSource,
    ) {
        let (id, is_done, now) = (observed.capture, observed.phase == Phase::Done, self.now);
        let own_capture = self.captures.get(&id).filter(|capture| capture.host == *name);
        let mut is_final = own_capture.is_none_or(|capture| capture.progress.has_ended());
        if let Some(dispatch_state) =
            own_capture.and_then(|capture| capture.progress.dispatch_state)
        {
            if self
                .hosts
                .get(name)
                .is_some_and(|host| host.can_report_for(source.incarnation, &dispatch_state))
            {
                let has_failed = observed.state == CaptureState::Failed;
                self.update_capture(id, |capture, job| {
                    capture.apply_observed_state(observed, source, job, now)
                });
                if has_failed {
                    self.halt_rolling_job(id);
                }
                self.resend_if_ended_by_engine(id);
            }
            is_final = self.captures[&id].progress.is_ended_by_host();
        }
        if is_done && is_final {
            self.pending.releases.insert((name.clone(), id));
            self.pending.schedule_commit(CommitUrgency::Immediate, now.tick);
        }
    }

    /// No timer resends the state of an ended capture, since its host may be permanently offline.
    fn resend_if_ended_by_engine(&mut self, id: CaptureId) {
        let capture = &self.captures[&id];
        let progress = &capture.progress;
        let is_due = capture.resend_at <= self.now.tick;
        if is_due && progress.has_ended() && progress.is_unconfirmed(&self.jobs[&id.job]) {
            self.schedule_send(id);
        }
    }

    /// The host has reported "untouched" for a capture whose APM was off or unknown. A probe that
    /// began after the capture was sent, and saw APM on, replaces that status.
    fn confirm_untouched(&mut self, id: CaptureId, source: ReportSource, apm: Option<&ApmReport>) {
        let capture = &self.captures[&id];
        let Some(dispatch_state) = capture.progress.dispatch_state else { return };
        let is_untouched = dispatch_state.last_report.is_some_and(|last_report| {
            last_report.apm == ApmStatus::Untouched
                // A host can still disable APM after the engine has ended its capture on timeout.
                && (!capture.progress.has_ended() || last_report.phase >= Phase::Finishing)
                && last_report.incarnation == source.incarnation
                && last_report.clock <= source.clock
        });
        // A host probes every switch that it has changed, and may never probe any other.
        let was_never_changed = apm
            .is_some_and(|apm| find_switch(capture, apm).is_none() && apm.per_app)
            && !dispatch_state.last_report.is_some_and(LastReport::has_changed_apm);
        if is_untouched
            && capture.progress.status.apm.may_be_off()
            && (was_never_changed
                || is_probed_on(
                    capture,
                    apm,
                    source.created_at.since(dispatch_state.timestamps.sent_at),
                ))
        {
            self.update_capture(id, |capture, _| capture.progress.confirm_apm_on());
        }
    }

    /// Handles a capture that a new heartbeat does not list, which is evidence once the start has
    /// expired.
    fn handle_absent_capture(
        &mut self,
        id: CaptureId,
        source: ReportSource,
        apm: Option<&ApmReport>,
    ) {
        let (capture, now) = (&self.captures[&id], self.now.tick);
        let (Some(dispatch_state), Some(host)) =
            (capture.progress.dispatch_state, self.hosts.get(&capture.host))
        else {
            return;
        };
        let last_listed_at = dispatch_state
            .last_report
            .filter(|last_report| last_report.incarnation == source.incarnation)
            .map(|last_report| last_report.clock);
        let absence_duration = if source.incarnation == dispatch_state.incarnation {
            source.clock.since(dispatch_state.admission_deadline)
        } else if host.can_confirm_absence(source.incarnation, dispatch_state.incarnation) {
            source
                .created_at
                .since(dispatch_state.timestamps.sent_at + self.jobs[&id.job].spec.start_timeout)
        } else {
            DurationMs::ZERO
        };
        let absence_duration = last_listed_at.map_or(absence_duration, |listed_at| {
            absence_duration.min(source.clock.since(listed_at))
        });
        if absence_duration == DurationMs::ZERO {
            return;
        }

        let is_on = is_probed_on(capture, apm, absence_duration);
        let reason = match dispatch_state.last_report {
            None => format!(
                "{} did not receive the job within its start window, and will not start late; it \
                 may have rebooted or lost its connection to Redis. Run the job again",
                capture.host
            ),
            Some(_) => describe_missing_journal(&capture.host),
        };
        self.update_capture(id, |capture, _| {
            let progress = &mut capture.progress;
            progress.end_without_report(CaptureState::Failed, Some(reason), now);
            match (progress.has_obligation, is_on) {
                (true, true) => progress.confirm_apm_on(),
                (true, false) => progress.status.apm = ApmStatus::Unknown,
                (false, _) => {}
            }
        });
        // A host that never received the start reports that, which sets the capture's final error.
        if dispatch_state.last_report.is_none() && !self.captures[&id].progress.is_settled() {
            self.resend_if_ended_by_engine(id);
        }
    }

    /// Marks a host offline or removes it after its timeout, but only while the queue works.
    pub(super) fn check_host_timeouts(&mut self, name: &HostName) {
        let Some(activity) = self.get_queue_activity() else { return };
        // A large fleet needs time to reconnect, and that load may disconnect a host again.
        let reconnect_deadline = activity.active_since
            + HEARTBEAT_TIMEOUT
            + DurationMs::from_millis(4) * self.hosts.len() as u64;
        let get_expiry =
            |last_report_at: Tick| reconnect_deadline.max(last_report_at + HEARTBEAT_TIMEOUT);
        let now = self.now.tick;
        if self.hosts.get_mut(name).is_some_and(|host| host.expire_incarnations(get_expiry, now)) {
            self.schedule_host_save(name, CommitUrgency::Soon);
            self.list_host_captures(name)
                .into_iter()
                .for_each(|id| self.update_capture(id, |_, _| {}));
        }
        let Some(host) = self.hosts.get(name) else { return };
        let mut next_check_at = match host.get_oldest_report_time() {
            Some(last_report_at) => get_expiry(last_report_at),
            None => host.get_removal_time().max(reconnect_deadline),
        };
        if next_check_at <= now {
            next_check_at = now + HEARTBEAT_INTERVAL;
            if !self.captures_by_host.contains_key(name) {
                self.pending.expired_hosts.insert(name.clone());
                self.pending.schedule_commit(CommitUrgency::Soon, now);
            }
        }
        self.timers.schedule_no_later_than(Timer::Host(name.clone()), next_check_at);
    }

    pub(super) fn get_queue_activity(&self) -> Option<QueueActivity> {
        self.queue_activity
            .filter(|activity| self.now.tick.since(activity.last_message_at) < QUEUE_IDLE_TIMEOUT)
    }

    fn schedule_host_save(&mut self, name: &HostName, urgency: CommitUrgency) {
        self.needs_dispatch |= urgency == CommitUrgency::Soon;
        self.pending.expired_hosts.remove(name);
        self.pending.hosts.insert(name.clone());
        self.pending.schedule_commit(urgency, self.now.tick);
    }

    /// Returns the maximum staleness of `last_seen` and the probe ages in the database.
    fn compute_host_save_interval(&self) -> DurationMs {
        DurationMs::from_secs(15).max(DurationMs::from_millis(6) * self.hosts.len() as u64)
    }
}
