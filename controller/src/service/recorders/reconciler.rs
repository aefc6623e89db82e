//! Reconciles jobs with the recorders' rules: starts a job for the targets that are not being
//! recorded, and stops the jobs of rules that have changed.
//!
//! Invariant: controllers may reconcile concurrently. A job's idempotency key is its index among
//! the recorder's jobs, so of two jobs planned from the same database state only one commits.

use std::sync::Arc;

use fleetcap_protocol::{
    api::{Action, JobRequest, Role},
    model::{DurationMs, Timestamp},
};
use futures_util::future::join_all;

use super::RecorderService;
use crate::{
    auth::Principal,
    error::{Error, ErrorKind, Result},
    model::{Actor, JobKind, JobRef, Permissions},
    service::{
        SubmitOptions,
        coverage::{build_job_request, build_ring_spec, load_coverage, matches_rule},
        hosts::is_queryable,
        jobs::targets::{format_failures, retain_due_targets},
    },
    store::{
        hosts,
        recorders::{self, RecorderRow},
    },
};

/// Each iteration queries every host for its apps, so the interval grows with the fleet.
const RECONCILE_INTERVAL: DurationMs = DurationMs::from_secs(5);
const EXTRA_INTERVAL_PER_HOST: DurationMs = DurationMs::from_millis(5);
/// Captures whose deadlines are within this window are renewed by one job.
const RENEWAL_BATCH_WINDOW: DurationMs = DurationMs::from_millis(200);

impl RecorderService {
    pub async fn run_recorder_reconciler(self: Arc<Self>) -> anyhow::Result<()> {
        let reconcile_loop = async {
            loop {
                let next_run_at = self.reconcile_recorders().await.unwrap_or_else(|error| {
                    tracing::warn!("cannot reconcile the recorders, and will retry: {error}");
                    self.clock.now() + RECONCILE_INTERVAL
                });
                tokio::time::sleep(
                    (next_run_at.since(self.clock.now()) + RENEWAL_BATCH_WINDOW).into(),
                )
                .await;
            }
        };
        self.shutdown.run_until_cancelled(reconcile_loop).await;
        Ok(())
    }

    /// Reconciles every recorder, and returns the time of the next iteration.
    pub(in crate::service) async fn reconcile_recorders(&self) -> Result<Timestamp> {
        self.stop_outdated_recorder_jobs().await?;
        let mut recorder_rows = recorders::list_recorders(self.store.reader_pool()).await?;
        let mut next_run_at = None;
        for due_at in
            join_all(recorder_rows.iter_mut().map(|recorder| self.reconcile_recorder(recorder)))
                .await
        {
            next_run_at = next_run_at.into_iter().chain([due_at?]).min();
        }
        Ok(next_run_at.unwrap_or(self.clock.now() + RECONCILE_INTERVAL))
    }

    pub(super) async fn stop_outdated_recorder_jobs(&self) -> Result<()> {
        // Read the jobs before the rules, so that no job is newer than the rules.
        let jobs = recorders::list_running_jobs(self.store.reader_pool()).await?;
        let recorder_rows = recorders::list_recorders(self.store.reader_pool()).await?;
        for job in jobs {
            if !recorder_rows.iter().any(|recorder| matches_rule(&job, &recorder.rule)) {
                let Ok(actor) = job.created_by.parse::<Actor>();
                let principal =
                    Principal::new_internal(actor, Permissions::new_unscoped(Role::Operator));
                self.jobs.apply_action(&principal, &JobRef::Id(job.id), Action::Stop, None).await?;
            }
        }
        Ok(())
    }

    /// Starts missing captures, and stores any errors. Returns the time of the next iteration.
    pub(super) async fn reconcile_recorder(&self, recorder: &mut RecorderRow) -> Result<Timestamp> {
        let (started_at, fleet) =
            (self.clock.now(), hosts::list_hosts(self.store.reader_pool()).await?);
        let interval = RECONCILE_INTERVAL + EXTRA_INTERVAL_PER_HOST * fleet.len() as u64;
        let error_message = match self.start_missing_captures(recorder, fleet).await {
            Ok(error_message) => error_message.unwrap_or_default(),
            Err(Error::Rejected(ErrorKind::Invalid | ErrorKind::Forbidden, problem)) => {
                problem.error
            }
            // Another controller submitted the job first.
            Err(Error::Rejected(ErrorKind::Conflict, _)) => recorder.error.clone(),
            Err(error) => return Err(error),
        };
        if std::mem::replace(&mut recorder.error, error_message) != recorder.error {
            let mut transaction = self.store.begin_write().await?;
            recorders::save_error(&mut *transaction, recorder).await?;
            transaction.commit().await?;
        }
        let (due_at, next_interval_at) = (
            load_coverage(&self.store, recorder, self.clock.now())
                .await?
                .get_next_due_time(started_at),
            self.clock.now() + interval,
        );
        Ok(due_at.map_or(next_interval_at, |due_at| due_at.min(next_interval_at)))
    }

    /// Returns the reasons why some hosts cannot record. Checks before it submits, because most
    /// iterations have nothing to start, and each rejected job is written to the audit trail.
    async fn start_missing_captures(
        &self,
        recorder: &RecorderRow,
        fleet: Vec<hosts::HostRow>,
    ) -> Result<Option<String>> {
        let permissions = Permissions { role: Role::Operator, ..recorder.permissions.clone() };
        let principal =
            Principal::new_internal(Actor::Recorder(recorder.rule.name.clone()), permissions);
        let request = build_job_request(&recorder.rule);
        let ring = build_ring_spec(&recorder.rule);
        let mut targets = self
            .jobs
            .resolve_targets(&principal, &request, JobKind::Recorder, fleet, "", &mut Vec::new())
            .await?;
        // An unresponsive host is reported separately, so it is not a recorder error.
        targets.retain(|target| {
            target.eligibility.is_ok() || is_queryable(&target.host, self.clock.now())
        });
        let error_message = format_failures(&targets);
        let coverage = load_coverage(&self.store, recorder, self.clock.now()).await?;
        retain_due_targets(&mut targets, &coverage, self.clock.now());
        if !targets.is_empty() {
            let job_count =
                recorders::count_jobs(self.store.reader_pool(), &principal.actor.to_string())
                    .await?;
            let hosts = targets.iter().map(|target| target.host.name.to_string()).collect();
            let options =
                SubmitOptions { idempotency_key: Some(&job_count.to_string()), ring: Some(&ring) };
            self.jobs.submit_job(&principal, JobRequest { hosts, ..request }, options).await?;
        }
        Ok(error_message)
    }
}
