//! Processes one outbox queue: claims a task, handles it, and completes or reschedules it.

use std::time::Duration;

use fleetcap_common::backoff::Backoff;
use fleetcap_protocol::model::{DurationMs, Timestamp};
use metrics::{counter, describe_counter};
use tokio::time::{sleep, timeout};

use super::{EventPublisher, Task, TaskError, TaskHandler};
use crate::store::{self, Store, outbox};

/// The time after which the task of a crashed controller can be claimed again.
const LEASE_DURATION: DurationMs = DurationMs::from_secs(10);
const LEASE_RENEWAL_INTERVAL: Duration = Duration::from_secs(3);
/// Polling finds due retries, and tasks that another controller enqueued but did not process.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: DurationMs = DurationMs::from_secs(3600);
/// The maximum backoff of a queue that keeps failing, regardless of its number of tasks.
const MAX_QUEUE_BACKOFF: DurationMs = DurationMs::from_secs(30);
const ATTEMPTS_METRIC: &str = "fleetcap_outbox_attempts_total";

/// Processes the tasks of `handler` until this future is dropped.
pub async fn process_queue<Context: Sync>(
    handler: &dyn TaskHandler<Context>,
    context: &Context,
    store: &Store,
    publisher: &EventPublisher,
) {
    let queue = handler.get_queue_name();
    let mut consecutive_failures = 0;
    loop {
        match process_next_task(handler, context, store, &queue).await {
            Ok(PollOutcome::Processed) => consecutive_failures = 0,
            Ok(PollOutcome::Failed(retry_after)) => {
                sleep(
                    compute_backoff(consecutive_failures, MAX_QUEUE_BACKOFF)
                        .max(retry_after)
                        .into(),
                )
                .await;
                consecutive_failures += 1;
            }
            Ok(PollOutcome::Idle) => {
                while timeout(POLL_INTERVAL, publisher.wait_for_task(&queue)).await.is_err()
                    && !has_due_task(store, &queue).await.unwrap_or(false)
                {}
            }
            Err(error) => {
                tracing::error!("{handler} cannot access the database; retrying: {error}");
                sleep(POLL_INTERVAL).await;
            }
        }
    }
}

async fn process_next_task<Context: Sync>(
    handler: &dyn TaskHandler<Context>,
    context: &Context,
    store: &Store,
    queue: &str,
) -> anyhow::Result<PollOutcome> {
    let now = store.get_database_time().await?;
    let mut transaction = store.begin_write().await?;
    let claimed = outbox::claim_task(&mut transaction, queue, now, LEASE_DURATION).await?;
    transaction.commit().await?;
    let Some(task) = claimed else { return Ok(PollOutcome::Idle) };

    let is_expired = Timestamp::now().since(task.created_at) > handler.get_retry_timeout();
    let outcome = if is_expired && let Some(error) = handler.get_expiry_error() {
        Err(error)
    } else {
        tokio::select! {
            outcome = handler.handle_task(context, &task) => outcome,
            () = keep_lease_alive(store, &task) => return Ok(PollOutcome::Processed),
        }
    };
    let get_counter =
        |outcome| counter!(ATTEMPTS_METRIC, "kind" => handler.get_kind(), "outcome" => outcome);
    let poll_outcome = match outcome {
        Ok(()) => {
            get_counter("done").increment(1);
            PollOutcome::Processed
        }
        Err(TaskError::Deferred(wait_duration)) => {
            reschedule_task(store, &task, wait_duration, false).await?;
            return Ok(PollOutcome::Processed);
        }
        Err(TaskError::Transient(reason, retry_after)) if !is_expired => {
            tracing::warn!("{handler} failed; retrying: {reason}");
            get_counter("retried").increment(1);
            handler.record_failure(context, &task, reason, false).await?;
            let retry_after = retry_after.min(MAX_RETRY_DELAY);
            reschedule_task(
                store,
                &task,
                compute_backoff(task.failure_count, MAX_RETRY_DELAY).max(retry_after),
                true,
            )
            .await?;
            return Ok(PollOutcome::Failed(retry_after));
        }
        Err(TaskError::Transient(reason, _) | TaskError::Permanent(reason)) => {
            tracing::warn!("{handler} failed permanently on task {}: {reason}", task.id);
            get_counter("failed").increment(1);
            handler.record_failure(context, &task, reason, true).await?;
            PollOutcome::Processed
        }
    };
    let mut transaction = store.begin_write().await?;
    outbox::complete_task(&mut transaction, &task, Timestamp::now()).await?;
    transaction.commit().await?;
    Ok(poll_outcome)
}

enum PollOutcome {
    Idle,
    Processed,
    /// The task failed. The duration is the retry delay that the remote server requested.
    Failed(DurationMs),
}

async fn has_due_task(store: &Store, queue: &str) -> store::Result<bool> {
    outbox::has_due_task(store.reader_pool(), queue, store.get_database_time().await?).await
}

/// Renews the lease, and returns only if another controller has taken the task over.
async fn keep_lease_alive(store: &Store, task: &Task) {
    loop {
        sleep(LEASE_RENEWAL_INTERVAL).await;
        if let Ok(false) = reschedule_task(store, task, LEASE_DURATION, false).await {
            return;
        }
    }
}

async fn reschedule_task(
    store: &Store,
    task: &Task,
    delay_duration: DurationMs,
    has_failed: bool,
) -> store::Result<bool> {
    let due_at = store.get_database_time().await? + delay_duration;
    let mut transaction = store.begin_write().await?;
    let is_held = outbox::reschedule_task(&mut transaction, task, due_at, has_failed).await?;
    transaction.commit().await.map(|()| is_held)
}

/// Returns an exponential backoff with jitter, starting at one second.
fn compute_backoff(failure_count: u64, max_delay: DurationMs) -> DurationMs {
    Backoff::new(Duration::from_secs(1), max_delay.into()).compute_delay(failure_count).into()
}

/// Describes the metrics, and initializes them to zero for each of `kinds`.
pub fn register_metrics(kinds: &[&'static str]) {
    describe_counter!(
        ATTEMPTS_METRIC,
        "Attempts to fire a trigger, send a webhook or update a tracker."
    );
    for &kind in kinds {
        for outcome in ["done", "retried", "failed"] {
            counter!(ATTEMPTS_METRIC, "kind" => kind, "outcome" => outcome).increment(0);
        }
    }
}
