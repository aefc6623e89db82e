//! Decides which captures start or stop now: `apm_off_cap`, rolling limits and `--together`.

use std::collections::BTreeSet;

use fleetcap_protocol::{
    model::{CaptureId, CaptureState, DurationMs, HostName, JobId, Phase},
    text::format_count,
    wire::{START_BARRIER_TIMEOUT, StartCondition},
};

use super::{
    CommitUrgency, Engine,
    host::Reachability,
    job::Job,
    time::{Tick, Timer},
};
use crate::model::engine::{DispatchState, RollingSnapshots, Timestamps};

/// The maximum wait of a throttled job for a slot, in addition to the run time of its own captures.
const DISPATCH_TIMEOUT: DurationMs = DurationMs::from_secs(600);
/// The engine has at least this long to find a new job, however short its start window.
const MIN_DISCOVERY_TIME: DurationMs = DurationMs::from_secs(5);
/// The barrier is released without stragglers this long before the ready hosts would time out.
const START_BARRIER_MARGIN: DurationMs = DurationMs::from_secs(10);

impl Engine {
    /// Processes the jobs that have changed since the last call.
    pub(super) fn dispatch(&mut self) {
        while !self.dirty_jobs.is_empty() || self.needs_dispatch {
            let mut advanced_jobs = BTreeSet::new();
            while let Some(id) = self.dirty_jobs.pop_first() {
                self.advance_job(id);
                advanced_jobs.insert(id);
            }
            self.needs_dispatch = false;
            let mut is_cap_reached = false;
            for (_, id) in self.dispatch_queue.clone() {
                is_cap_reached |= self.dispatch_waiting_hosts(id, is_cap_reached);
            }
            // Last, so that periodic snapshots cannot starve stops and starts.
            advanced_jobs.into_iter().for_each(|id| self.dispatch_snapshots(id));
        }
    }

    fn advance_job(&mut self, id: JobId) {
        if !self.jobs.contains_key(&id) {
            return;
        }
        self.needs_dispatch = true;
        let next_check_at = self
            .end_undispatchable_captures(id)
            .min(self.release_start_barrier(id))
            .min(self.stop_next_batch(id));
        self.timers.schedule_no_later_than(Timer::Job(id), next_check_at);
        let job = &self.jobs[&id];
        match job.waiting_hosts.is_empty() {
            true => self.dispatch_queue.remove(&(job.created_at, id)),
            false => self.dispatch_queue.insert((job.created_at, id)),
        };
    }

    /// Ends the waiting captures that will never be sent. Returns the time of the next check.
    fn end_undispatchable_captures(&mut self, id: JobId) -> Tick {
        let job = &self.jobs[&id];
        if job.waiting_hosts.is_empty() {
            return Tick::NEVER;
        }
        let Some((state, error)) = self.find_dispatch_failure(job) else {
            return compute_dispatch_deadline(job);
        };
        let now = self.now.tick;
        for capture in self.list_job_captures(id) {
            if self.captures[&capture].progress.is_waiting() {
                self.update_capture(capture, |capture, _| {
                    capture.progress.end_without_report(state, error.clone(), now)
                });
            }
        }
        Tick::NEVER
    }

    fn find_dispatch_failure(&self, job: &Job) -> Option<(CaptureState, Option<String>)> {
        let (spec, host_count, cap) = (&job.spec, job.waiting_hosts.len(), self.get_apm_off_cap());
        let verb = spec.get_impact_verb();
        if job.control.stopped {
            return Some((CaptureState::Cancelled, None));
        }
        if let Some(host) = &job.halted_by {
            let reason =
                format!("not started: the job {verb}s apps, and halted after {host} failed");
            return Some((CaptureState::Cancelled, Some(reason)));
        }
        let concurrent_hosts = if spec.has_start_barrier { host_count } else { 1 };
        let reason = if spec.suspends_apm && concurrent_hosts > cap {
            format!(
                "not started: the job needs APM off on {} concurrently, and `apm_off_cap` is \
                 {cap}; select fewer hosts, or raise `apm_off_cap`",
                format_count(concurrent_hosts, "host")
            )
        } else if let Some(limit) =
            spec.get_rolling_limit().filter(|&limit| concurrent_hosts > limit as usize)
        {
            format!(
                "not started: the job would {verb} apps on {} concurrently, and its limit is \
                 {limit}; omit `together`, or raise `restart_at_once`",
                format_count(concurrent_hosts, "host")
            )
        } else if self.now.tick < compute_dispatch_deadline(job) {
            return None;
        } else if job.throttled_at.is_some()
            && spec.suspends_apm
            && self.apm_off_hosts.len() + concurrent_hosts > cap
        {
            format!(
                "not started: queued for more than {DISPATCH_TIMEOUT} because APM may be off on \
                 {} and `apm_off_cap` is {cap}; run `fleetcap apm status` to list them",
                format_count(self.apm_off_hosts.len(), "host")
            )
        } else {
            "not started: the controller or its queue was down until the start window expired; run \
             the job again"
                .to_owned()
        };
        Some((CaptureState::Failed, Some(reason)))
    }

    /// Starts as many of a job's waiting hosts as the limits allow. Returns whether `apm_off_cap`
    /// blocked any, in which case later jobs must not overtake this one.
    fn dispatch_waiting_hosts(&mut self, id: JobId, is_cap_reached: bool) -> bool {
        let job = &self.jobs[&id];
        let mut free_slots = match (job.spec.suspends_apm, is_cap_reached) {
            (false, _) => usize::MAX,
            (true, true) => 0,
            (true, false) => self.get_apm_off_cap().saturating_sub(self.apm_off_hosts.len()),
        };
        let mut free_start_slots = count_free_start_slots(job, self.now.tick);
        let (mut hosts_to_start, mut hosts_to_fail) = (Vec::new(), Vec::new());
        let (mut is_capped, mut is_rolling_limited) = (false, false);
        for host in job.waiting_hosts.iter_hosts() {
            let required_slots = usize::from(!self.apm_off_hosts.contains(host));
            (is_rolling_limited, is_capped) =
                (free_start_slots == 0, free_start_slots > 0 && required_slots > free_slots);
            if is_rolling_limited || is_capped {
                break;
            }
            match self
                .hosts
                .get(host)
                .map_or(Reachability::Offline, |host| host.get_reachability(self.now.tick))
            {
                Reachability::Unknown => {}
                Reachability::Offline => {
                    hosts_to_fail.push((host.clone(), "went offline; check its worker"))
                }
                Reachability::Conflict => hosts_to_fail.push((
                    host.clone(),
                    "began to share its identity with another machine; remove it with `fleetcap \
                     hosts remove`, and enroll each machine under its own name",
                )),
                Reachability::Reachable(incarnation, clock) => {
                    (free_slots, free_start_slots) =
                        (free_slots - required_slots, free_start_slots - 1);
                    hosts_to_start.push((host.clone(), incarnation, clock));
                }
            }
        }
        if job.spec.has_start_barrier
            && hosts_to_start.len() + hosts_to_fail.len() < job.waiting_hosts.len()
        {
            hosts_to_start.clear();
        }

        let now = self.now.tick;
        let job = self.jobs.get_mut(&id).expect("a queued job is loaded");
        if if job.throttled_at.is_some() {
            !hosts_to_start.is_empty()
        } else {
            is_capped || is_rolling_limited
        } {
            job.throttled_at = Some(now);
            self.pending.jobs.insert(id);
            self.pending.schedule_commit(CommitUrgency::Soon, now);
        }
        for (host, reason) in hosts_to_fail {
            let error = format!("not started: while queued, {host} {reason}");
            for capture in self.list_waiting_captures(&host, id) {
                let error = Some(error.clone());
                self.update_capture(capture, |capture, _| {
                    capture.progress.end_without_report(CaptureState::Failed, error, now)
                });
            }
        }
        for (host, incarnation, clock) in hosts_to_start {
            let job = self.jobs.get_mut(&id).expect("a queued job is loaded");
            let stop_limit = job.spec.get_rolling_limit().filter(|_| job.spec.has_rolling_stop());
            let wave = stop_limit.map_or(0, |limit| job.hosts_sent / limit.max(1));
            job.hosts_sent += 1;
            let dispatch_state = DispatchState {
                incarnation,
                admission_deadline: clock.to_host_time(now + job.spec.start_timeout),
                deadline_offset: job.spec.stop_timeout * wave.into(),
                start_condition: if job.spec.has_start_barrier {
                    StartCondition::Deferred
                } else {
                    StartCondition::Immediately
                },
                last_report: None,
                is_ended_by_engine: false,
                timestamps: Timestamps {
                    sent_at: now,
                    recording_started_at: None,
                    stop_requested_at: None,
                    stopping_started_at: None,
                },
                snapshots: RollingSnapshots {
                    served_request_count: job.control.snapshots,
                    ..RollingSnapshots::default()
                },
            };
            for capture in self.list_waiting_captures(&host, id) {
                self.update_capture(capture, |capture, job| {
                    let progress = &mut capture.progress;
                    (progress.dispatch_state, progress.status.phase) =
                        (Some(dispatch_state), Phase::Sent);
                    (progress.has_obligation, progress.is_waived) = (job.spec.suspends_apm, false);
                });
            }
        }
        is_capped
    }

    fn list_waiting_captures(&self, host: &HostName, job: JobId) -> Vec<CaptureId> {
        let mut captures = self.list_host_captures(host);
        captures.retain(|id| id.job == job && self.captures[id].progress.is_waiting());
        captures
    }

    /// Sets the start time of a `--together` job once its hosts are ready. Returns the time of the
    /// next check.
    fn release_start_barrier(&mut self, id: JobId) -> Tick {
        let (job, now) = (&self.jobs[&id], self.now.tick);
        let barrier_deadline = job.first_ready_at.unwrap_or(Tick::NEVER)
            + (START_BARRIER_TIMEOUT - START_BARRIER_MARGIN);
        if job.deferred_count == 0 {
            return Tick::NEVER;
        } else if job.unready_count > 0 && now < barrier_deadline {
            return barrier_deadline;
        }
        // The delay covers the commit and the delivery of a message to every host.
        let start_at = now
            + (DurationMs::from_millis(100)
                + DurationMs::from_millis(2) * job.deferred_count as u64)
                .min(DurationMs::from_secs(3));
        for id in self.list_job_captures(id) {
            let capture = &self.captures[&id];
            let Some(dispatch_state) = capture.progress.dispatch_state.filter(|dispatch_state| {
                dispatch_state.start_condition == StartCondition::Deferred
            }) else {
                continue;
            };
            let clock = self
                .hosts
                .get(&capture.host)
                .and_then(|host| host.get_clock_bound(dispatch_state.incarnation));
            let start_condition = clock.map_or(StartCondition::Immediately, |clock| {
                StartCondition::At(clock.to_host_time(start_at))
            });
            self.update_capture(id, |capture, _| {
                capture.progress.dispatch_state =
                    Some(DispatchState { start_condition, ..dispatch_state })
            });
        }
        Tick::NEVER
    }

    /// Stops the captures of a job with a rolling limit, as slots become free. They stop in order
    /// of their hosts' own deadlines, so that none expires while a later host holds the slot.
    fn stop_next_batch(&mut self, id: JobId) -> Tick {
        let now = self.now.tick;
        loop {
            let job = &self.jobs[&id];
            let Some(next) = job.recording.first() else { return Tick::NEVER };
            let stop_at = next.started_at + job.control.duration;
            if now < stop_at && !job.control.stopped {
                return stop_at;
            }
            let capture = CaptureId { job: id, index: next.index };
            if count_free_rolling_slots(job) == 0
                && !job.busy_hosts.contains(&self.captures[&capture].host)
            {
                return Tick::NEVER;
            }
            self.update_capture(capture, |capture, _| capture.progress.request_stop(now));
        }
    }

    fn get_apm_off_cap(&self) -> usize {
        self.settings.compute_apm_off_cap(self.hosts.len())
    }
}

/// Returns the time after which a waiting capture fails, because its start would be too late.
fn compute_dispatch_deadline(job: &Job) -> Tick {
    let spec = &job.spec;
    let Some(throttled_at) = job.throttled_at else {
        return job.accepted_at + spec.start_timeout.max(MIN_DISCOVERY_TIME);
    };
    let max_run_duration = spec.start_timeout
        + spec.start_limit
        + job.control.duration
        + spec.stop_timeout
        + spec.end_limit;
    throttled_at
        + DISPATCH_TIMEOUT
        + if job.hosts_sent > 0 { max_run_duration } else { DurationMs::ZERO }
}

fn count_free_rolling_slots(job: &Job) -> usize {
    let limit = job.spec.get_rolling_limit().map_or(usize::MAX, |limit| limit as usize);
    limit.saturating_sub(job.busy_hosts.len())
}

/// Counts the hosts that may start or take a snapshot now. A host stops at its own deadline without
/// a slot, so the count is 0 if such a deadline would probably expire during a start.
pub(super) fn count_free_start_slots(job: &Job, now: Tick) -> usize {
    let expected_start_end = now + job.max_start_duration * 2 + DurationMs::from_secs(1);
    match job.recording.first() {
        Some(next) if next.offset_started_at + job.control.duration <= expected_start_end => 0,
        _ => count_free_rolling_slots(job),
    }
}
