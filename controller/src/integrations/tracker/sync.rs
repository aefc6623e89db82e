//! Syncs a work item to its tracker: creates the item, and then appends new sections.
//!
//! Invariant: a create request is recorded before it is sent. No tracker supports idempotency keys,
//! so while its outcome is unknown, the tracker is searched before another item is created.

use std::fmt;

use anyhow::ensure;
use async_trait::async_trait;
use fleetcap_protocol::model::{DurationMs, Timestamp};

use super::{
    AttachmentSource, MAX_BATCH_BYTES, Tracker,
    content::{Section, SectionBody, WorkItemContent},
    create_tracker,
};
use crate::{
    integrations::{TaskContext, http_client},
    outbox::{Task, TaskError, TaskHandler, format_tracker_queue},
    settings::{TrackerSettings, validate_name},
    store::work_items,
};

pub struct TrackerHandler {
    name: String,
    update_interval: DurationMs,
    tracker: Box<dyn Tracker>,
}

impl TrackerHandler {
    pub fn new(settings: &TrackerSettings) -> anyhow::Result<Self> {
        validate_name(settings.name())?;
        let url = http_client::parse_http_url(&settings.url)?;
        let has_user = !url.username().is_empty() || url.password().is_some();
        ensure!(!has_user, "`url` must not contain a user or password; use `token`");
        let token = http_client::load_secret(
            "token",
            settings.token.as_ref(),
            settings.token_file.as_deref(),
        )?;
        let is_printable = token.expose().bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            is_printable && !token.expose().is_empty(),
            "the token must be non-empty printable ASCII without spaces; copy it again"
        );
        let client = http_client::build_client(settings.ca_file.as_deref())?;
        settings.validate_kind_specific_keys()?;
        let tracker = create_tracker(settings, url, token, client)?;
        let update_interval = settings.update_every.unwrap_or(DurationMs::from_secs(60));
        Ok(Self { name: settings.name().to_owned(), update_interval, tracker })
    }

    async fn sync_work_item(&self, context: &TaskContext, subject: &str) -> Result<(), TaskError> {
        let services = &*context.services;
        let row = work_items::find_work_item(context.store.reader_pool(), subject).await?;
        let Some(mut row) = row.filter(|row| row.is_synced_by(&self.name)) else { return Ok(()) };
        if let Some(wait) = row
            .synced_at
            .map(|synced_at| (synced_at + self.update_interval).since(Timestamp::now()))
            && wait > DurationMs::ZERO
        {
            return Err(TaskError::Deferred(wait));
        }
        let marker = format!("[fleetcap {subject}]");
        if let Some(sent_keys) = row.unconfirmed_keys.clone()
            && let Some(remote_item) = self.tracker.find_item(&marker, row.item.created_at).await?
        {
            row = services
                .work_items
                .record_synced_sections(subject, sent_keys, Some(remote_item), false)
                .await?;
        }

        let principal = services.authenticator.get_assigner(&row).await?;
        let source = AttachmentSource { services, principal: &principal };
        let WorkItemContent { title, sections: all_sections } =
            WorkItemContent::load_unsynced(source, &row).await?;
        let (title, mut sections) = (format!("{title} {marker}"), all_sections.as_slice());
        while !sections.is_empty() {
            // Revalidate the token, because the analysis and earlier batches may take minutes.
            services.authenticator.get_assigner(&row).await?;
            let batch;
            (batch, sections) = sections.split_at(self.compute_batch_length(sections));
            let keys: Vec<String> = batch.iter().map(|section| section.key.clone()).collect();
            let remote_item = match row.item.number {
                Some(number) => {
                    self.tracker.append_sections(source, number, batch).await.map(|()| None)
                }
                None => {
                    services.work_items.record_pending_create(subject, keys.clone()).await?;
                    self.tracker.create_item(source, &title, batch).await.map(Some)
                }
            };
            row = services
                .work_items
                .record_synced_sections(subject, keys, remote_item?, sections.is_empty())
                .await?;
        }
        Ok(())
    }

    /// Returns how many leading `sections` fit in one request, and at least 1.
    fn compute_batch_length(&self, sections: &[Section]) -> usize {
        let estimate_bytes = |section: &Section| match &section.body {
            SectionBody::Text(text) => text.len() + 100,
            SectionBody::File(file) => self.tracker.estimate_file_bytes(file),
        };
        let totals = sections.iter().scan(0, |total, section| {
            *total += estimate_bytes(section);
            Some(*total)
        });
        totals.take_while(|&total| total <= MAX_BATCH_BYTES).count().max(1)
    }
}

#[async_trait]
impl TaskHandler<TaskContext> for TrackerHandler {
    fn get_kind(&self) -> &'static str {
        "tracker"
    }

    fn get_queue_name(&self) -> String {
        format_tracker_queue(&self.name)
    }

    async fn handle_task(&self, context: &TaskContext, task: &Task) -> Result<(), TaskError> {
        self.sync_work_item(context, &task.id).await
    }

    async fn record_failure(
        &self,
        context: &TaskContext,
        task: &Task,
        reason: String,
        is_permanent: bool,
    ) -> anyhow::Result<()> {
        Ok(context.services.work_items.record_sync_failure(&task.id, reason, is_permanent).await?)
    }
}

impl fmt::Display for TrackerHandler {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the tracker `{}`", self.name)
    }
}
