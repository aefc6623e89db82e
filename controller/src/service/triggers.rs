//! Runs the triggers that match an alert.
//!
//! Invariant: a trigger run reserves its slot under the cool-down and the cap in a write
//! transaction, and its job has an idempotency key, so neither a restart nor a second controller
//! starts a duplicate.
//! Invariant: a trigger has no wider scope than the token that sent its alert.

use std::sync::Arc;

use fleetcap_protocol::{
    api::{Action, JobRequest, Role, TriggerRunState, WorkItemRequest},
    model::{AlertId, Digest},
    text::{sanitize_text, truncate_text},
};

use super::{
    alerts::trigger_tasks::{TriggerTaskBody, build_trigger_run},
    dependencies::Dependencies,
    jobs::{JobService, submit::SubmitOptions, targets::select_job_hosts},
    work_items::{SubjectRef, WorkItemService},
};
use crate::{
    auth::{Authenticator, Authorizer, Principal},
    clock::Clock,
    error::Result,
    model::{Actor, AdmittedRun, AlertRef, JobRef, Permissions},
    settings::Trigger,
    store::{
        Store, StoreError,
        alerts::{self, AlertRow},
        hosts, jobs,
        outbox::Task,
        to_json,
    },
};

pub struct TriggerService {
    store: Store,
    clock: Clock,
    trigger_settings: Vec<Trigger>,
    authenticator: Arc<Authenticator>,
    authorizer: Arc<Authorizer>,
    jobs: Arc<JobService>,
    work_items: Arc<WorkItemService>,
}

impl TriggerService {
    pub(super) fn new(
        dependencies: &Dependencies,
        authenticator: Arc<Authenticator>,
        authorizer: Arc<Authorizer>,
        jobs: Arc<JobService>,
        work_items: Arc<WorkItemService>,
    ) -> Self {
        Self {
            store: dependencies.store.clone(),
            clock: dependencies.clock.clone(),
            trigger_settings: dependencies.settings.triggers.clone(),
            authenticator,
            authorizer,
            jobs,
            work_items,
        }
    }

    /// Starts the trigger's job for the task's alert, unless the cool-down or the cap prevents it.
    pub async fn run_trigger(&self, trigger: &Trigger, task: &Task) -> Result<()> {
        let TriggerTaskBody { permissions, token_digest } =
            serde_json::from_str(&task.body).map_err(StoreError::new_corrupt)?;
        self.authenticator.require_valid_token(token_digest).await?;
        let (principal, alert) = (
            build_trigger_principal(trigger, permissions),
            self.authorizer.find_alert(&AlertRef::Id(parse_alert_id(task)?)).await?,
        );
        let request = trigger.build_request(alert.id, &alert.payload)?;
        if !self.reserve_trigger_slot(&principal, trigger, &alert, &request).await? {
            return Ok(());
        }
        let job = self
            .jobs
            .submit_job(&principal, request, SubmitOptions::from_key(Some(&task.id)))
            .await?;
        let started_run = build_trigger_run(trigger, TriggerRunState::Started, Some(job.id), None);
        let mut transaction = self.store.begin_write().await?;
        alerts::upsert_trigger_run(&mut *transaction, alert.id, &started_run).await?;
        transaction.commit().await?;
        tracing::info!(
            "the trigger `{}` started job {} for alert {}",
            trigger.name,
            job.id,
            alert.id
        );
        if trigger.assign.is_some() {
            let assignment =
                WorkItemRequest { to: trigger.assign.clone(), ..WorkItemRequest::default() };
            self.work_items
                .enqueue_assignment(
                    &principal,
                    SubjectRef::Alert(&AlertRef::Id(alert.id)),
                    assignment,
                )
                .await?;
        }
        Ok(())
    }

    /// Reserves a slot under the trigger's cool-down and cap. Returns false if none is available.
    async fn reserve_trigger_slot(
        &self,
        principal: &Principal,
        trigger: &Trigger,
        alert: &AlertRow,
        request: &JobRequest,
    ) -> Result<bool> {
        // Identify the target by the resolved hosts, since alerts name one host in many ways.
        let fleet = hosts::list_hosts(self.store.reader_pool()).await?;
        let selected_hosts = select_job_hosts(principal, request, fleet, &mut Vec::new())?;
        let names: Vec<_> = selected_hosts.iter().map(|host| &host.name).collect();
        let target = to_json(&(names, &request.app)).to_lowercase();
        let target = Digest::from_content(target.as_bytes()).to_string();
        let mut transaction = self.store.begin_write().await?;
        let db = &mut *transaction;
        let reservation =
            AdmittedRun { alert: alert.id.to_string(), target, admitted_at: self.clock.now() };
        let earlier_reservations = alerts::list_admitted_runs(
            &mut *db,
            &trigger.name,
            reservation.admitted_at - trigger.get_history_window(),
        )
        .await?;
        if earlier_reservations
            .iter()
            .any(|earlier_reservation| earlier_reservation.alert == reservation.alert)
        {
            return Ok(true);
        }
        let reason = trigger.get_throttle_reason(&reservation, &earlier_reservations);
        let is_reserved = reason.is_none();
        match reason {
            None => alerts::admit_trigger_run(db, &trigger.name, &reservation).await?,
            reason => {
                alerts::upsert_trigger_run(
                    db,
                    alert.id,
                    &build_trigger_run(trigger, TriggerRunState::Throttled, None, reason),
                )
                .await?
            }
        }
        transaction.commit().await?;
        Ok(is_reserved)
    }

    /// Stores on the alert the `reason` why the trigger failed permanently, unless its job started.
    pub async fn record_trigger_failure(
        &self,
        trigger: &Trigger,
        task: &Task,
        reason: String,
    ) -> Result<()> {
        let alert = parse_alert_id(task)?;
        let mut transaction = self.store.begin_write().await?;
        let runs = alerts::list_trigger_runs(&mut *transaction, alert).await?;
        if runs
            .iter()
            .any(|run| run.trigger == trigger.name && run.state == TriggerRunState::Waiting)
        {
            let reason = Some(sanitize_text(&truncate_text(&reason, 2000)));
            let rejected_run = build_trigger_run(trigger, TriggerRunState::Rejected, None, reason);
            alerts::upsert_trigger_run(&mut *transaction, alert, &rejected_run).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// Skips jobs that suspend APM, since the suspension may be the only reason the alert resolved.
    pub async fn stop_jobs_of_resolved_alerts(&self) -> Result<()> {
        let db = self.store.reader_pool();
        for trigger in &self.trigger_settings {
            if !trigger.until_resolved {
                continue;
            }
            let principal =
                build_trigger_principal(trigger, Permissions::new_unscoped(Role::Operator));
            for id in alerts::list_jobs_of_resolved_alerts(db, &trigger.name).await? {
                if !jobs::get_job(db, id).await?.spec.suspends_apm {
                    self.jobs.apply_action(&principal, &JobRef::Id(id), Action::Stop, None).await?;
                }
            }
        }
        Ok(())
    }
}

fn build_trigger_principal(trigger: &Trigger, sender_permissions: Permissions) -> Principal {
    let permissions = Permissions { role: Role::Operator, ..sender_permissions };
    Principal::new_internal(Actor::Trigger(trigger.name.clone()), permissions)
}

fn parse_alert_id(task: &Task) -> Result<AlertId> {
    Ok(task.id.parse().map_err(StoreError::new_corrupt)?)
}
