//! Loads rows into memory, and evicts them once no further changes are expected.

use std::collections::{BTreeMap, BTreeSet};

use fleetcap_protocol::{
    model::{CaptureId, CaptureState, HostName, JobId, Timestamp},
    wire::HostKey,
};

use super::{
    CommitUrgency, Engine,
    capture::Capture,
    get_capture_id_range,
    host::Host,
    job::{Job, Sign},
    time::{Now, Tick, Timer},
};
use crate::model::engine::{CaptureRow, HostRow, JobControl, JobRow, StateChecksum};

impl Engine {
    /// Loads a host's current row. `None` means that the host was removed.
    pub fn load_host(&mut self, name: &HostName, row: Option<HostRow>, now: Now) {
        self.now = now;
        if let Some(host) = self.hosts.get(name) {
            let is_same_enrollment = |row: &HostRow| {
                let key = HostKey::new(name.clone(), row.secret.clone());
                row.enrolled_at == host.enrolled_at
                    && key.derive_bearer_token() == host.key.derive_bearer_token()
            };
            if row.as_ref().is_some_and(is_same_enrollment) {
                return;
            }
            self.remove_host(name);
        }
        if let Some(row) = row {
            self.hosts.insert(name.clone(), Host::new(row, now));
            self.needs_dispatch = true;
            self.check_host_timeouts(name);
            // Otherwise every host is pinged once the queue works.
            if self.get_queue_activity().is_some() {
                self.schedule_ping(name.clone());
            }
        }
    }

    /// Loads a job's current row. Load its hosts first. If the job is not in memory yet, `captures`
    /// must include all that are open or have an obligation.
    pub fn load_job(&mut self, row: JobRow, captures: Vec<CaptureRow>, now: Now) {
        self.now = now;
        let (id, control) = (row.id, row.control.clone());
        // Another controller's wall clock may be wrong, but the job is newer than the last resync.
        let accepted_at =
            now.to_past_tick(row.created_at).max(self.last_resync_at.unwrap_or(Tick(i64::MIN)));
        let job = self.jobs.entry(id).or_insert_with(|| Job::new(row, accepted_at, now));
        let mut changed_captures = Vec::new();
        if control.revision > job.control.revision || control.stopped && !job.control.stopped {
            let is_extended = control.duration != job.control.duration;
            job.control = control.clone();
            changed_captures = self.list_job_captures(id);
            if is_extended {
                // The APM restore deadline has changed.
                self.pending.captures.extend(&changed_captures);
                self.pending.jobs.insert(id);
                self.pending.schedule_commit(CommitUrgency::Soon, now.tick);
            }
        }
        let untracked_ids = self.list_untracked_captures();
        for row in captures {
            let capture = Capture::new(row, now);
            let should_track =
                !capture.progress.is_settled() || untracked_ids.contains(&capture.id);
            if should_track && !self.captures.contains_key(&capture.id) {
                changed_captures.push(capture.id);
                self.track_capture(capture);
            }
        }
        changed_captures.into_iter().for_each(|id| self.apply_job_control(id, &control));

        self.dirty_jobs.insert(id);
        let job = &self.jobs[&id];
        if job.has_ended() && job.ended_at.is_none() {
            self.pending.jobs.insert(id);
            self.pending.schedule_commit(CommitUrgency::Immediate, now.tick);
        }
        self.evict_job_if_empty(id);
    }

    /// Returns the job's revision, if the job is in memory.
    pub fn get_job_revision(&self, job: JobId) -> Option<u64> {
        self.jobs.get(&job).map(|job| job.control.revision)
    }

    /// Records that every job that was active in the database at `started_at` has been loaded.
    pub fn record_resync(&mut self, started_at: Now) {
        self.last_resync_at = Some(started_at.tick);
    }

    pub fn compute_checksum(&self) -> StateChecksum {
        let obligations = self.captures.values().filter(|capture| capture.progress.has_obligation);
        StateChecksum {
            host_count: self.hosts.len() as i64,
            sum_of_enrollment_times: self.hosts.values().map(|host| host.enrolled_at.0).sum(),
            obligation_count: obligations.count() as i64,
        }
    }

    /// Lists the hosts to reload, given the enrollment time of each host in the database.
    pub fn list_differing_hosts(
        &self,
        stored: &BTreeMap<HostName, Timestamp>,
    ) -> BTreeSet<HostName> {
        let differs = |name: &&HostName| {
            self.hosts.get(*name).map(|host| host.enrolled_at) != stored.get(*name).copied()
        };
        stored.keys().chain(self.hosts.keys()).filter(differs).cloned().collect()
    }

    /// Clears the obligations that an operator has waived.
    pub fn load_waived_obligations(&mut self, waived_ids: &[CaptureId], now: Now) {
        self.now = now;
        for &id in waived_ids {
            // A capture that is about to be sent for the first time gets a new obligation.
            if !self.pending.captures.contains(&id) {
                self.update_capture(id, |capture, _| {
                    (capture.progress.has_obligation, capture.progress.is_waived) = (false, true);
                });
            }
        }
    }

    fn track_capture(&mut self, capture: Capture) {
        let (id, host) = (capture.id, &capture.host);
        let job = self.jobs.get_mut(&id.job).expect("its job was just loaded");
        job.update_dispatch_totals(id.index, host, &capture.progress, Sign::Plus, self.now.tick);
        if capture.progress.may_have_apm_off() {
            self.apm_off_hosts.update_count(host, Sign::Plus);
        }
        self.captures_by_host.entry(host.clone()).or_default().insert(id);
        self.captures.insert(id, capture);
    }

    /// Applies the job's `control` to a capture, or ends the capture if its host was removed.
    fn apply_job_control(&mut self, id: CaptureId, control: &JobControl) {
        let now = self.now.tick;
        let is_enrolled = self.hosts.contains_key(&self.captures[&id].host);
        self.update_capture(id, |capture, job| {
            capture.resend_at = now;
            // Stopping a trace may restart or pause the app, so such a stop waits for a slot.
            let must_wait = job.spec.has_rolling_stop() && capture.progress.status.has_recorded;
            if !is_enrolled {
                end_as_removed(capture, now);
            } else if control.stopped && !must_wait && !capture.progress.has_ended() {
                capture.progress.request_stop(now);
            }
        });
    }

    fn remove_host(&mut self, name: &HostName) {
        let now = self.now.tick;
        self.hosts.remove(name);
        self.timers.cancel(Timer::Host(name.clone()));
        self.pending.expired_hosts.remove(name);
        self.pending.retired_hosts.insert(name.clone());
        self.pending.schedule_commit(CommitUrgency::Immediate, now);
        for id in self.list_host_captures(name) {
            self.update_capture(id, |capture, _| end_as_removed(capture, now));
        }
    }

    pub(super) fn evict_settled_captures(&mut self) {
        for id in std::mem::take(&mut self.eviction_candidates) {
            if self.pending.captures.contains(&id) || self.pending.desired.contains(&id) {
                self.eviction_candidates.insert(id);
            } else {
                self.evict_if_settled(id);
            }
        }
    }

    fn evict_if_settled(&mut self, id: CaptureId) {
        if !self.captures.get(&id).is_some_and(|capture| capture.progress.is_settled()) {
            return;
        }
        let host = self.captures.remove(&id).expect("capture is loaded").host;
        let host_captures =
            self.captures_by_host.get_mut(&host).expect("loaded captures are indexed by host");
        host_captures.remove(&id);
        if host_captures.is_empty() {
            self.captures_by_host.remove(&host);
        }
        self.timers.cancel(Timer::Capture(id));
        self.evict_job_if_empty(id.job);
    }

    pub(super) fn evict_job_if_empty(&mut self, id: JobId) {
        if self.captures.range(get_capture_id_range(id)).next().is_none()
            && !self.pending.jobs.contains(&id)
            && let Some(job) = self.jobs.remove(&id)
        {
            self.dispatch_queue.remove(&(job.created_at, id));
            self.timers.cancel(Timer::Job(id));
        }
    }
}

fn end_as_removed(capture: &mut Capture, now: Tick) {
    let reason = format!("{} was removed from the fleet before the capture ended", capture.host);
    capture.progress.end_without_report(CaptureState::Failed, Some(reason), now);
}
