//! Ingests alerts, and returns them with their jobs, files and work items.
//!
//! Invariant: an alert, its trigger tasks and its webhook messages commit together.

mod exceptions;
mod thresholds;
pub(super) mod trigger_tasks;

use std::{sync::Arc, time::Duration};

use fleetcap_protocol::{
    api::{Alert, AlertFilter, AlertReceipt, AlertSource, AlertState, Attachment, EventKind},
    model::{AlertId, JobId, ValidationError},
};
use serde_json::json;

use super::{
    artifacts::ArtifactService, dependencies::Dependencies, jobs::JobService, operation::Operation,
    validation::validate_page_size,
};
use crate::{
    auth::{AuditLog, Authorizer, Principal, Requirement},
    blob_store::FileStore,
    clock::Clock,
    error::Result,
    model::{AlertRef, IncomingAlert},
    outbox::EventPublisher,
    rate_limit::RateLimit,
    settings::Trigger,
    store::{
        Connection, Store,
        alerts::{self, AlertRow},
        jobs, work_items,
    },
};

/// Bounds each transaction, so that an alert storm does not starve the engine of the write lock.
const ALERTS_PER_COMMIT: usize = 50;

pub struct AlertService {
    store: Store,
    publisher: Arc<EventPublisher>,
    clock: Clock,
    files: FileStore,
    trigger_settings: Vec<Trigger>,
    threshold_rate_limit: RateLimit,
    audit_log: Arc<AuditLog>,
    authorizer: Arc<Authorizer>,
    jobs: Arc<JobService>,
    artifacts: Arc<ArtifactService>,
}

impl AlertService {
    pub(super) fn new(
        dependencies: &Dependencies,
        audit_log: Arc<AuditLog>,
        authorizer: Arc<Authorizer>,
        jobs: Arc<JobService>,
        artifacts: Arc<ArtifactService>,
    ) -> Self {
        Self {
            store: dependencies.store.clone(),
            publisher: dependencies.publisher.clone(),
            clock: dependencies.clock.clone(),
            files: dependencies.files.clone(),
            trigger_settings: dependencies.settings.triggers.clone(),
            threshold_rate_limit: RateLimit::new(Duration::from_secs(10), 10),
            audit_log,
            authorizer,
            jobs,
            artifacts,
        }
    }

    /// Idempotent: resending all or part of the alerts starts no additional jobs. An error in
    /// `parsed_alerts` is returned only if `principal` is authorized.
    pub async fn ingest_alerts(
        &self,
        principal: &Principal,
        parsed_alerts: std::result::Result<Vec<IncomingAlert>, ValidationError>,
    ) -> Result<AlertReceipt> {
        new_send_operation(principal)
            .run(&self.store, &self.audit_log, |operation| async move {
                let (mut incoming_alerts, mut receipt) =
                    (parsed_alerts?.into_iter(), AlertReceipt::default());
                while incoming_alerts.len() > 0 {
                    let mut transaction = operation.begin_write().await?;
                    for alert in incoming_alerts.by_ref().take(ALERTS_PER_COMMIT) {
                        let alert = IncomingAlert {
                            identity: principal.qualify_alert_identity(alert.identity),
                            ..alert
                        };
                        let source = AlertSource::Alertmanager;
                        receipt.alerts.push(
                            self.upsert_alert(&mut transaction, principal, source, alert, 1)
                                .await?
                                .id,
                        );
                    }
                    operation.commit_unaudited(transaction).await?;
                }
                Ok(receipt)
            })
            .await
    }

    /// Creates or updates the alert, and adds `increment` to its receive count.
    pub(super) async fn upsert_alert(
        &self,
        db: &mut Connection,
        principal: &Principal,
        source: AlertSource,
        IncomingAlert { identity, payload, resolved_at }: IncomingAlert,
        increment: u64,
    ) -> Result<AlertRow> {
        let (now, existing_alert) =
            (self.clock.now(), alerts::find_by_identity(&mut *db, &identity).await?);
        let was_firing =
            existing_alert.as_ref().map(|existing_alert| existing_alert.resolved_at.is_none());
        let (id, created_at, receive_count) = existing_alert
            .map_or((AlertId::random(), now, 0), |row| (row.id, row.created_at, row.receive_count));
        let (last_received_at, receive_count) = (now, receive_count + increment);
        let alert = AlertRow {
            id,
            identity,
            source,
            payload,
            created_at,
            last_received_at,
            resolved_at,
            receive_count,
        };
        alerts::upsert_alert(&mut *db, &alert).await?;
        if was_firing != Some(resolved_at.is_none()) {
            self.publish_alert_event(db, &alert).await?;
        }
        if was_firing.is_none() && resolved_at.is_none() {
            self.enqueue_triggers(db, principal, &alert).await?;
        }
        Ok(alert)
    }

    pub(super) async fn publish_alert_event(
        &self,
        db: &mut Connection,
        alert: &AlertRow,
    ) -> Result<()> {
        let kind = alert.resolved_at.map_or(EventKind::AlertFiring, |_| EventKind::AlertResolved);
        let AlertRow { id, source, payload, .. } = alert;
        let data = json!({ "id": id, "name": payload.get_name(), "source": source, "labels": payload.labels });
        Ok(self
            .publisher
            .publish_event(db, kind, &format!("{id} {}", alert.receive_count), data)
            .await?)
    }

    pub async fn list_alerts(
        &self,
        principal: &Principal,
        filter: AlertFilter,
    ) -> Result<Vec<Alert>> {
        self.audit_log.require_viewer(principal).await?;
        let (limit, mut results) = (validate_page_size(filter.limit)?, Vec::new());
        let mut before = match filter.before {
            Some(id) => Some((self.authorizer.find_alert(&AlertRef::Id(id)).await?.created_at, id)),
            None => None,
        };
        let batch_size = if principal.is_scoped() { limit.max(200) } else { limit };
        loop {
            let page = alerts::list_alert_page(
                self.store.reader_pool(),
                filter.firing,
                before,
                batch_size,
            )
            .await?;
            let Some(last) = page.last() else { return Ok(results) };
            before = Some((last.created_at, last.id));
            for alert in page {
                if let Some(jobs) = self.authorizer.list_visible_jobs(principal, &alert).await? {
                    results.push(self.build_alert_response(alert, jobs).await?);
                }
                if results.len() == limit as usize {
                    return Ok(results);
                }
            }
        }
    }

    pub async fn get_alert(&self, principal: &Principal, reference: &AlertRef) -> Result<Alert> {
        let (alert, jobs) = self.authorizer.authorize_alert(principal, reference).await?;
        self.build_alert_response(alert, jobs).await
    }

    /// Lists the files of all the alert's jobs, oldest job first.
    pub async fn list_alert_attachments(
        &self,
        principal: &Principal,
        reference: &AlertRef,
    ) -> Result<Vec<Attachment>> {
        let mut attachments = Vec::new();
        for id in self.authorizer.authorize_alert(principal, reference).await?.1 {
            let job = self
                .jobs
                .load_job_with_captures(jobs::get_job(self.store.reader_pool(), id).await?, 0)
                .await?;
            attachments.extend(self.artifacts.list_job_attachments(&job));
        }
        Ok(attachments)
    }

    async fn build_alert_response(
        &self,
        alert: AlertRow,
        visible_jobs: Vec<JobId>,
    ) -> Result<Alert> {
        let (db, mut jobs) = (self.store.reader_pool(), Vec::new());
        for id in visible_jobs {
            jobs.push(self.jobs.build_job_summary(jobs::get_job(db, id).await?).await?);
        }
        let AlertRow { id, source, payload, last_received_at, resolved_at, receive_count, .. } =
            alert;
        Ok(Alert {
            id,
            name: payload.get_name().to_owned(),
            source,
            state: resolved_at.map_or(AlertState::Firing, |_| AlertState::Resolved),
            labels: payload.labels,
            annotations: payload.annotations,
            link: payload.link,
            created_by: payload.sender,
            started_at: payload.started_at,
            last_received_at,
            resolved_at,
            count: receive_count,
            trigger_runs: alerts::list_trigger_runs(db, id).await?,
            jobs,
            work_item: work_items::find_work_item(db, &id.to_string()).await?.map(|row| row.item),
        })
    }
}

fn new_send_operation(principal: &Principal) -> Operation<'_> {
    Operation::new(principal, Requirement::Sender, principal.new_audit_event("alert.send", ""))
}
