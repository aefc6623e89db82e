//! Computes what a recorder is recording, and when each app is due for a new capture. The result
//! depends only on the recorder's recent jobs, so all controllers agree, even after a restart.

use std::collections::{BTreeMap, BTreeSet};

use fleetcap_protocol::{
    api::{JobRequest, Recorder, RecorderRule, SNAPSHOT_DROPPED},
    model::{App, AppGlob, DurationMs, HostName, JobId, Phase, ProcessId, Timestamp},
    wire::RingBufferSpec,
};

use super::text::format_truncated_list;
use crate::{
    error::Result,
    model::Actor,
    store::{
        Store,
        jobs::{CaptureRow, JobRow},
        recorders::{self, RecorderRow},
    },
};

/// Duration of each recorder job, unless a host's `max_duration` is shorter.
pub const RECORDER_JOB_DURATION: DurationMs = DurationMs::from_secs(3600);
pub const MAX_RETENTION: DurationMs = DurationMs::from_secs(3600);
/// Snapshots per ring buffer. The count is low, since each makes a .NET app list its methods.
const SEGMENTS_PER_RING: u64 = 5;
/// Delay after a capture that ended early. It doubles with each failure, up to `RECORDER_JOB_DURATION`.
const INITIAL_RETRY_DELAY: DurationMs = DurationMs::from_secs(10);
/// Precision of the controller's estimate of a host's deadline.
const DEADLINE_TOLERANCE: DurationMs = DurationMs::from_secs(1);
const MAX_REPORTED_ERRORS: usize = 5;

/// A host, or one process of an app on it.
type TargetKey = (HostName, Option<(String, ProcessId)>);

#[derive(Default)]
pub struct Coverage {
    schedules: BTreeMap<TargetKey, TargetSchedule>,
    active_jobs: Vec<JobId>,

    recording_count: u32,
    /// Hosts whose ring buffer holds data.
    hosts_with_data: BTreeSet<HostName>,
    /// The warnings of running captures that lost a snapshot, each with its hosts.
    dropped_snapshots: BTreeMap<String, BTreeSet<HostName>>,
}

struct TargetSchedule {
    due_at: Timestamp,
    failure_count: u32,
    /// The reason why the target is not recorded before `due_at`.
    error: Option<String>,
}

pub async fn load_coverage(
    store: &Store,
    recorder: &RecorderRow,
    now: Timestamp,
) -> Result<Coverage> {
    let creator = Actor::Recorder(recorder.rule.name.clone()).to_string();
    let since = now - RECORDER_JOB_DURATION - MAX_RETENTION;
    let history = recorders::load_job_history(store.reader_pool(), &creator, since).await?;
    let mut coverage = Coverage::default();
    for (job, captures) in history {
        coverage.active_jobs.extend(job.ended_at.is_none().then_some(job.id));
        captures.into_iter().for_each(|capture| coverage.add_capture(recorder, &job, capture, now));
    }
    Ok(coverage)
}

/// Lists the apps matching `glob` whose files may be in each host's ring buffer, newest first.
/// The apps may have exited.
pub async fn list_recorded_apps(
    store: &Store,
    glob: &AppGlob,
    now: Timestamp,
) -> Result<BTreeMap<HostName, Vec<App>>> {
    let (db, mut apps) = (store.reader_pool(), BTreeMap::<_, Vec<_>>::new());
    let since = now - RECORDER_JOB_DURATION - MAX_RETENTION;
    for creator in recorders::list_creators(db, since).await? {
        for (job, captures) in
            recorders::load_job_history(db, &creator, since).await?.into_iter().rev()
        {
            let Some(ring) = &job.spec.ring else { continue };
            for CaptureRow { host, app, status, .. } in captures {
                if status.has_recorded
                    && status.deadline.is_none_or(|end| now < end + ring.retention)
                {
                    // A `multi_process` recorder's files are stored under its `--app`.
                    let filter = job.spec.app_filter.as_ref();
                    let app =
                        app.or(filter.map(|glob| App::new(glob.to_string(), ProcessId::NONE)));
                    apps.entry(host).or_default().extend(app.filter(|app| glob.matches(app)));
                }
            }
        }
    }
    Ok(apps)
}

impl Coverage {
    /// Updates the target's schedule. Captures must be added oldest first.
    fn add_capture(
        &mut self,
        recorder: &RecorderRow,
        job: &JobRow,
        capture: CaptureRow,
        now: Timestamp,
    ) {
        let CaptureRow { host, app, status, .. } = capture;
        self.recording_count += u32::from(status.phase == Phase::Recording && !job.is_stopped);
        if status.has_recorded && status.deadline.is_none_or(|end| now < end + recorder.rule.keep())
        {
            self.hosts_with_data.insert(host.clone());
        }
        let (is_running, end) =
            (!status.state.has_ended() && !job.is_stopped, job.created_at + job.duration);
        // Setting a rule again resets its failures, and does not affect running captures.
        let is_relevant = match job.is_stopped {
            true => job.stopped_by.as_ref().is_some_and(|(actor, stopped_at)| {
                *actor != job.created_by && *stopped_at >= recorder.set_at
            }),
            false => is_running || job.created_at >= recorder.set_at,
        };
        if !is_relevant || !matches_rule(job, &recorder.rule) {
            return;
        }
        for warning in status
            .warnings
            .iter()
            .filter(|warning| is_running && warning.starts_with(SNAPSHOT_DROPPED))
        {
            self.dropped_snapshots.entry(warning.clone()).or_default().insert(host.clone());
        }
        let initial_schedule =
            TargetSchedule { due_at: job.created_at, failure_count: 0, error: None };
        let schedule =
            self.schedules.entry(build_target_key(&host, app.as_ref())).or_insert(initial_schedule);
        (schedule.due_at, schedule.error) = if job.is_stopped {
            (end, Some(format!("job {} was stopped; set the recorder again to resume now", job.id)))
        } else if is_running {
            // A paused capture is also renewed at its deadline.
            (status.deadline.unwrap_or(end + job.spec.start_timeout + job.spec.start_limit), None)
        } else if status.deadline.is_some_and(|deadline| end <= deadline + DEADLINE_TOLERANCE) {
            schedule.failure_count = 0;
            (job.created_at, None)
        } else {
            let retry_delay = (INITIAL_RETRY_DELAY * (1 << schedule.failure_count.min(10)))
                .min(RECORDER_JOB_DURATION);
            schedule.failure_count += 1;
            (
                job.created_at + retry_delay,
                Some(status.error.unwrap_or("the tool ended early".into())),
            )
        };
    }

    pub fn is_due(&self, host: &HostName, app: Option<&App>, now: Timestamp) -> bool {
        self.schedules
            .get(&build_target_key(host, app))
            .is_none_or(|schedule| schedule.due_at <= now)
    }

    pub fn get_next_due_time(&self, after: Timestamp) -> Option<Timestamp> {
        self.schedules
            .values()
            .map(|schedule| schedule.due_at)
            .filter(|&due_at| due_at > after)
            .min()
    }

    pub fn into_response(self, recorder: RecorderRow, now: Timestamp) -> Recorder {
        let mut reasons = self.dropped_snapshots;
        for ((host, _), TargetSchedule { due_at, error, .. }) in self.schedules {
            if let Some(reason) = error.filter(|_| now < due_at) {
                reasons.entry(reason).or_default().insert(host);
            }
        }
        let retry_errors = reasons
            .into_iter()
            .map(|(reason, hosts)| format!("{}: {reason}", format_truncated_list(hosts)));
        let rejection_errors = recorder.error.lines().map(str::to_owned);
        Recorder {
            errors: rejection_errors.chain(retry_errors.take(MAX_REPORTED_ERRORS)).collect(),
            rule: recorder.rule,
            created_by: recorder.set_by,
            set_at: recorder.set_at,
            jobs: self.active_jobs,
            recording: self.recording_count,
            hosts: self.hosts_with_data.into_iter().collect(),
        }
    }
}

/// Returns whether `rule` would start `job`.
pub fn matches_rule(job: &JobRow, rule: &RecorderRule) -> bool {
    let expected = build_job_request(rule);
    let (actual, ring) = (&job.request, job.spec.ring.as_ref());
    (&actual.recipe, &actual.on, &actual.app, &actual.params, ring)
        == (
            &expected.recipe,
            &expected.on,
            &expected.app,
            &expected.params,
            Some(&build_ring_spec(rule)),
        )
}

fn build_target_key(host: &HostName, app: Option<&App>) -> TargetKey {
    (host.clone(), app.map(|app| (app.name.clone(), app.process)))
}

pub fn build_job_request(rule: &RecorderRule) -> JobRequest {
    JobRequest {
        recipe: rule.recipe.clone(),
        on: Some(rule.on.clone()),
        app: rule.app.clone(),
        params: rule.params.clone(),
        snapshot_every: Some(DurationMs::from_millis(rule.keep().as_millis() / SEGMENTS_PER_RING)),

        ..JobRequest::default()
    }
}

pub fn build_ring_spec(rule: &RecorderRule) -> RingBufferSpec {
    RingBufferSpec { recorder: rule.name.clone(), retention: rule.keep() }
}
