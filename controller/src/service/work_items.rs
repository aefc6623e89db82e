//! Files a work item for a job or an alert in a tracker, and stores its state.
//!
//! Invariant: there is one work item for a job or an alert. A job whose alert has one shares it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use fleetcap_common::backoff::Backoff;
use fleetcap_protocol::{
    api::{EventKind, Role, TrackerInfo, WorkItem, WorkItemRequest, WorkItemState},
    text::sanitize_text,
};
use serde_json::json;

use super::{dependencies::Dependencies, operation::Operation, validation::validate_single_line};
use crate::{
    auth::{AuditLog, Authorizer, Principal, Requirement, find_assigner},
    clock::Clock,
    error::{Result, bail_with},
    model::{AlertRef, JobRef},
    outbox::{EventPublisher, format_tracker_queue},
    settings::TrackerSettings,
    store::{
        Db, Store, StoreError,
        audit::AuditEvent,
        work_items::{self, Subject, WorkItemRow},
    },
};

/// Maximum time that a caller waits for the tracker. Filing continues in the background.
const FILING_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_NOTE_BYTES: usize = 8000;

/// A user-supplied reference to a job or an alert.
#[derive(Clone, Copy)]
pub enum SubjectRef<'a> {
    Job(&'a JobRef),
    Alert(&'a AlertRef),
}

pub struct WorkItemService {
    store: Store,
    publisher: Arc<EventPublisher>,
    clock: Clock,
    trackers: Vec<TrackerSettings>,
    audit_log: Arc<AuditLog>,
    authorizer: Arc<Authorizer>,
}

impl WorkItemService {
    pub(super) fn new(
        dependencies: &Dependencies,
        audit_log: Arc<AuditLog>,
        authorizer: Arc<Authorizer>,
    ) -> Self {
        Self {
            store: dependencies.store.clone(),
            publisher: dependencies.publisher.clone(),
            clock: dependencies.clock.clone(),
            trackers: dependencies.settings.trackers.clone(),
            audit_log,
            authorizer,
        }
    }

    pub async fn list_trackers(&self, principal: &Principal) -> Result<Vec<TrackerInfo>> {
        self.audit_log.require_viewer(principal).await?;
        let to_tracker_info = |settings: &TrackerSettings| TrackerInfo {
            name: settings.name().to_owned(),
            kind: settings.kind,
        };
        Ok(self.trackers.iter().map(to_tracker_info).collect())
    }

    /// Returns when the first filing attempt has finished, or after `FILING_TIMEOUT`.
    pub async fn assign_work_item(
        &self,
        principal: &Principal,
        subject_ref: SubjectRef<'_>,
        assignment: WorkItemRequest,
    ) -> Result<WorkItem> {
        let mut item = self.enqueue_assignment(principal, subject_ref, assignment).await?;
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));
        let deadline = Instant::now() + FILING_TIMEOUT;
        while item.state == WorkItemState::Pending
            && item.error.is_none()
            && Instant::now() < deadline
        {
            backoff.wait().await;
            item = self.get_work_item(principal, subject_ref).await?;
        }
        Ok(item)
    }

    pub(super) async fn enqueue_assignment(
        &self,
        principal: &Principal,
        subject_ref: SubjectRef<'_>,
        mut assignment: WorkItemRequest,
    ) -> Result<WorkItem> {
        let (subjects, audit_event) =
            self.resolve_subjects(principal, subject_ref, Role::Operator).await?;
        let operation = Operation::new(principal, Requirement::Role(Role::Operator), audit_event);
        operation
            .run(&self.store, &self.audit_log, |operation| async move {
                let tracker = self.resolve_tracker(assignment.to.as_deref())?;
                assignment.title =
                    validate_single_line("a title", assignment.title.as_deref(), 200)?;
                assignment.note = assignment.note.as_deref().map(|note| sanitize_text(note.trim()));
                if assignment.note.as_ref().is_some_and(|note| note.len() > MAX_NOTE_BYTES) {
                    bail_with!(Invalid, "a note has at most {MAX_NOTE_BYTES} bytes");
                }
                let mut transaction = operation.begin_write().await?;
                let mut existing_row = None;
                for subject in &subjects {
                    existing_row = existing_row.or(work_items::find_work_item(
                        &mut *transaction,
                        &subject.to_string(),
                    )
                    .await?);
                }
                if let Some(row) =
                    existing_row.as_ref().filter(|row| row.item.state != WorkItemState::Failed)
                {
                    let (WorkItemRequest { to, title, note }, original) =
                        (&assignment, &row.assignment);
                    let is_changed = |requested: &Option<String>, stored| {
                        requested.is_some() && requested != stored
                    };
                    if (to.is_some() && tracker != row.item.tracker)
                        || is_changed(title, &original.title)
                        || is_changed(note, &original.note)
                    {
                        let location = row.item.url.as_ref().unwrap_or(&row.item.tracker);
                        bail_with!(
                            Conflict,
                            "the job or alert has a work item already, at {location}; edit that \
                             one"
                        );
                    }
                    let mut row = row.clone();
                    let has_valid_assigner =
                        find_assigner(&mut *transaction, &row, self.clock.now()).await?.is_ok();
                    // The job that is assigned now may be outside the first assigner's scope.
                    if !principal.is_scoped()
                        || (!has_valid_assigner && principal.token_digest.is_some())
                    {
                        row.permissions = principal.permissions.clone();
                        if principal.token_digest.is_some() {
                            row.token_digest = principal.token_digest;
                            row.item.error.take_if(|_| !has_valid_assigner);
                        }
                        work_items::upsert_work_item(&mut *transaction, &row).await?;
                    }
                    // Retry the sync, since the cause of its last failure may have been fixed.
                    let (queue, subject) =
                        (format_tracker_queue(&row.item.tracker), row.subject.to_string());
                    self.publisher.enqueue_task(&mut transaction, &queue, &subject, "").await?;
                    operation.commit_unaudited(transaction).await?;
                    return Ok(row.item);
                }
                let existing_row = existing_row.filter(|row| row.subject == subjects[0]);
                let row = WorkItemRow {
                    subject: subjects[0],
                    item: WorkItem {
                        tracker: tracker.to_owned(),
                        state: WorkItemState::Pending,
                        number: None,
                        url: None,
                        error: None,
                        created_by: principal.actor.to_string(),
                        created_at: existing_row
                            .as_ref()
                            .map_or(self.clock.now(), |row| row.item.created_at),
                    },
                    assignment: assignment.clone(),
                    permissions: principal.permissions.clone(),
                    token_digest: principal.token_digest,
                    unconfirmed_keys: existing_row.and_then(|row| row.unconfirmed_keys),
                    synced_keys: Default::default(),
                    synced_at: None,
                };
                work_items::upsert_work_item(&mut *transaction, &row).await?;
                let (queue, subject) = (format_tracker_queue(tracker), row.subject.to_string());
                self.publisher.enqueue_task(&mut transaction, &queue, &subject, "").await?;
                operation
                    .with_audit_detail(&format!("to {tracker}"))
                    .commit(transaction, &())
                    .await?;
                Ok(row.item)
            })
            .await
    }

    pub async fn get_work_item(
        &self,
        principal: &Principal,
        subject_ref: SubjectRef<'_>,
    ) -> Result<WorkItem> {
        let subjects = self.resolve_subjects(principal, subject_ref, Role::Viewer).await?.0;
        for subject in &subjects {
            if let Some(row) =
                work_items::find_work_item(self.store.reader_pool(), &subject.to_string()).await?
            {
                return Ok(row.item);
            }
        }
        bail_with!(NotFound, code = WorkItemNotFound, "{} has no work item", subjects[0])
    }

    /// Authorizes `subject_ref`. Returns the job followed by its alert, or only the alert.
    async fn resolve_subjects(
        &self,
        principal: &Principal,
        subject_ref: SubjectRef<'_>,
        role: Role,
    ) -> Result<(Vec<Subject>, AuditEvent)> {
        Ok(match subject_ref {
            SubjectRef::Job(job) => {
                let (job, audit_event) = self
                    .authorizer
                    .authorize_job(
                        principal,
                        job,
                        role,
                        principal.new_audit_event("job.assign", ""),
                    )
                    .await?;
                let alert = job.request.alert.map(Subject::Alert);
                ([Subject::Job(job.id)].into_iter().chain(alert).collect(), audit_event)
            }
            SubjectRef::Alert(alert) => {
                // The role is checked first, so that its denial takes precedence over "not found".
                let existing_alert = self.authorizer.find_alert(alert).await;
                let detail = existing_alert.map(|alert| alert.id.to_string()).unwrap_or_default();
                let audit_event = principal.new_audit_event("alert.assign", detail);
                self.audit_log.audit_if_denied(&audit_event, principal.require_role(role)).await?;
                let id = self.authorizer.authorize_alert(principal, alert).await?.0.id;
                (vec![Subject::Alert(id)], audit_event)
            }
        })
    }

    fn resolve_tracker(&self, requested_name: Option<&str>) -> Result<&str> {
        let names: Vec<&str> = self.trackers.iter().map(TrackerSettings::name).collect();
        Ok(fleetcap_protocol::api::select_tracker(&names, requested_name)?)
    }

    /// Stores the section `keys` of a create request before it is sent, in case the reply is lost.
    pub async fn record_pending_create(&self, subject: &str, keys: Vec<String>) -> Result<()> {
        let mut transaction = self.store.begin_write().await?;
        let row = get_work_item_row(&mut *transaction, subject).await?;
        work_items::upsert_work_item(
            &mut *transaction,
            &WorkItemRow { unconfirmed_keys: Some(keys), ..row },
        )
        .await?;
        Ok(transaction.commit().await?)
    }

    /// Marks the sections in `keys` as synced. `created_item` is a new item's number and URL.
    pub async fn record_synced_sections(
        &self,
        subject: &str,
        keys: Vec<String>,
        created_item: Option<(u64, String)>,
        is_fully_synced: bool,
    ) -> Result<WorkItemRow> {
        let mut transaction = self.store.begin_write().await?;
        let mut row = get_work_item_row(&mut *transaction, subject).await?;
        row.synced_keys.extend(keys);
        (row.unconfirmed_keys, row.item.error, row.synced_at) =
            (None, None, is_fully_synced.then(|| self.clock.now()));
        if let Some((number, url)) = created_item {
            let kind = if let Subject::Job(_) = row.subject { "job" } else { "alert" };
            let data =
                json!({ kind: subject, "tracker": row.item.tracker, "number": number, "url": url });
            self.publisher
                .publish_event(&mut transaction, EventKind::WorkItemFiled, subject, data)
                .await?;
            row.item = WorkItem {
                state: WorkItemState::Filed,
                number: Some(number),
                url: Some(url),
                ..row.item
            };
        }
        work_items::upsert_work_item(&mut *transaction, &row).await?;
        transaction.commit().await?;
        Ok(row)
    }

    pub async fn record_sync_failure(
        &self,
        subject: &str,
        message: String,
        is_permanent: bool,
    ) -> Result<()> {
        let mut transaction = self.store.begin_write().await?;
        let mut row = get_work_item_row(&mut *transaction, subject).await?;
        row.item.error = Some(message);
        if is_permanent && row.item.state == WorkItemState::Pending {
            row.item.state = WorkItemState::Failed;
        }
        work_items::upsert_work_item(&mut *transaction, &row).await?;
        Ok(transaction.commit().await?)
    }
}

/// Reads a row that must exist, since work items are never deleted.
async fn get_work_item_row(db: impl Db<'_>, subject: &str) -> Result<WorkItemRow> {
    let row = work_items::find_work_item(db, subject).await?;
    Ok(row.ok_or_else(|| StoreError::new_corrupt(format!("{subject} has no work item")))?)
}
