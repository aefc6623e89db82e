//! Enqueues webhook, tracker and trigger tasks in the transaction of the change that causes them.

use std::collections::HashMap;

use async_trait::async_trait;
use fleetcap_protocol::{
    api::{EventKind, Mark},
    model::{Artifact, Digest, HostName, JobId},
};
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::{
    clock::Clock,
    store::{Connection, Result, engine::JobEndPublisher, jobs, outbox, work_items},
};

/// Has the queues that this controller processes. If there are none, a change has no overhead.
pub struct EventPublisher {
    clock: Clock,
    notifiers: HashMap<String, Notify>,
    subscribers: HashMap<EventKind, Vec<String>>,
    has_trackers: bool,
}

impl EventPublisher {
    pub fn new(clock: Clock) -> Self {
        Self { clock, notifiers: HashMap::new(), subscribers: HashMap::new(), has_trackers: false }
    }

    pub fn register_queue(&mut self, queue: String, events: &[EventKind]) {
        for &kind in events {
            self.subscribers.entry(kind).or_default().push(queue.clone());
        }
        self.has_trackers |= queue.starts_with(&format_tracker_queue(""));
        self.notifiers.insert(queue, Notify::new());
    }

    pub fn has_subscribers(&self, kind: EventKind) -> bool {
        self.subscribers.contains_key(&kind)
    }

    /// Enqueues a task. If `id` is already in `queue`, the task runs at most once more.
    pub async fn enqueue_task(
        &self,
        db: &mut Connection,
        queue: &str,
        id: &str,
        body: &str,
    ) -> Result<()> {
        outbox::upsert_task(db, queue, id, body, self.clock.now()).await?;
        // Notifying before the commit is safe, because a claim waits for the write lock.
        self.notifiers.get(queue).map(Notify::notify_one);
        Ok(())
    }

    /// Waits until this controller enqueues a task in `queue`, which must be registered.
    pub(super) async fn wait_for_task(&self, queue: &str) {
        self.notifiers[queue].notified().await;
    }

    pub async fn publish_job_event(
        &self,
        db: &mut Connection,
        id: JobId,
        event: JobEvent<'_>,
    ) -> Result<()> {
        if self.has_trackers {
            for (subject, tracker) in work_items::list_for_job(&mut *db, id).await? {
                self.enqueue_task(db, &format_tracker_queue(&tracker), &subject, "").await?;
            }
        }
        if !self.has_subscribers(event.kind()) {
            return Ok(());
        }
        let (job, mut data) = (jobs::get_job(&mut *db, id).await?, event.get_details());
        let deduplication_key = format!("{id} {data}");
        for (key, value) in [
            ("id", json!(id)),
            ("state", json!(job.state)),
            ("recipe", json!(job.spec.recipe)),
            ("counts", json!(job.counts)),
            ("by", json!(job.created_by)),
            ("ref", json!(job.request.reference)),
            ("alert", json!(job.request.alert)),
        ] {
            data[key] = value;
        }
        self.publish_event(db, event.kind(), &deduplication_key, data).await
    }

    /// Enqueues an event for each subscribed webhook. The message ID is derived from
    /// `deduplication_key`, so that a receiver can detect duplicates.
    pub async fn publish_event(
        &self,
        db: &mut Connection,
        kind: EventKind,
        deduplication_key: &str,
        data: Value,
    ) -> Result<()> {
        let Some(queues) = self.subscribers.get(&kind) else { return Ok(()) };
        let id = format!(
            "msg_{:.32}",
            Digest::from_content(format!("{kind} {deduplication_key}").as_bytes())
        );
        let body = json!({ "type": kind, "timestamp": self.clock.now(), "data": data }).to_string();
        for queue in queues {
            self.enqueue_task(db, queue, &id, &body).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl JobEndPublisher for EventPublisher {
    async fn publish_job_end(&self, db: &mut Connection, job: JobId) -> Result<()> {
        self.publish_job_event(db, job, JobEvent::Finished).await
    }
}

/// An event in a job's lifecycle.
pub enum JobEvent<'a> {
    Started,
    Marked(&'a Mark),
    Uploaded(&'a HostName, &'a Artifact),
    Finished,
    ApmOverdue(&'a HostName),
    ApmCleared(&'a HostName),
}

impl JobEvent<'_> {
    fn kind(&self) -> EventKind {
        match self {
            Self::Started => EventKind::JobStarted,
            Self::Marked(_) => EventKind::JobMarked,
            Self::Uploaded(..) => EventKind::SnapshotUploaded,
            Self::Finished => EventKind::JobFinished,
            Self::ApmOverdue(_) => EventKind::ApmOverdue,
            Self::ApmCleared(_) => EventKind::ApmCleared,
        }
    }

    fn get_details(&self) -> Value {
        match self {
            Self::Started | Self::Finished => json!({}),
            Self::Marked(mark) => json!({ "mark": mark }),
            Self::Uploaded(host, artifact) => json!({ "host": host, "artifact": artifact }),
            Self::ApmOverdue(host) | Self::ApmCleared(host) => json!({ "host": host }),
        }
    }
}

pub fn format_trigger_queue(name: &str) -> String {
    format!("trigger {name}")
}

pub fn format_tracker_queue(name: &str) -> String {
    format!("tracker {name}")
}
