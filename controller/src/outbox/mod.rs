//! Processes the tasks in the database's outbox. Each queue has one [`TaskHandler`].
//!
//! Invariant: a task is handled at least once, by any controller, so handlers must be idempotent.

mod publisher;
mod worker;

use std::fmt::Display;

use async_trait::async_trait;
use fleetcap_protocol::{api::EventKind, model::DurationMs};

pub use self::{
    publisher::{EventPublisher, JobEvent, format_tracker_queue, format_trigger_queue},
    worker::{process_queue, register_metrics},
};
pub use crate::store::outbox::Task;

/// The consumer of one queue. Its `Display` output identifies it in messages.
///
/// Handlers are created before the database is opened, so each call receives their dependencies as
/// a `Context`.
#[async_trait]
pub trait TaskHandler<Context: Sync>: Display + Send + Sync {
    /// Returns the `kind` label of this handler's metrics.
    fn get_kind(&self) -> &'static str;

    /// Returns the name under which this handler's tasks are stored.
    fn get_queue_name(&self) -> String;

    /// Returns the kinds of event that are enqueued for this handler.
    fn list_subscribed_events(&self) -> &[EventKind] {
        &[]
    }

    /// Returns the age at which a task expires, and is no longer retried.
    fn get_retry_timeout(&self) -> DurationMs {
        DurationMs::from_secs(3 * 86_400)
    }

    /// Returns the error with which an expired task fails. With `None`, it gets one last attempt.
    fn get_expiry_error(&self) -> Option<TaskError> {
        None
    }

    async fn handle_task(&self, context: &Context, task: &Task) -> Result<(), TaskError>;

    /// Stores a failed attempt's `reason` where users can see it.
    async fn record_failure(
        &self,
        _context: &Context,
        _task: &Task,
        _reason: String,
        _is_permanent: bool,
    ) -> anyhow::Result<()> {
        Ok(())
    }
}

/// The reason why a task was not completed.
#[derive(Debug)]
pub enum TaskError {
    /// Nothing failed, but the task must wait for this duration.
    Deferred(DurationMs),
    /// A retry may succeed. The duration is the minimum delay that the remote server requested.
    Transient(String, DurationMs),
    Permanent(String),
}
