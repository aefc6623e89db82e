//! The transactional outbox: tasks that commit with the change that causes them. Each task belongs
//! to a named queue, which is stored in the column `lane`.
//!
//! Invariant: a task is stored until it is completed. A claim only advances its due time, so any
//! controller retries a task whose controller has crashed.

use fleetcap_protocol::model::{DurationMs, Timestamp};
use sqlx::{Row, any::AnyRow, query, query_scalar};

use super::{Connection, Db, Result, RowExt, to_bigint};

/// Inserts a task, or increments the revision of the task `id` in `queue`.
pub async fn upsert_task(
    db: &mut Connection,
    queue: &str,
    id: &str,
    body: &str,
    now: Timestamp,
) -> Result<()> {
    let upsert = query(
        "INSERT INTO outbox (lane, id, body, created_at) VALUES ($1, $2, $3, $4)
         ON CONFLICT (lane, id) DO UPDATE SET revision = outbox.revision + 1",
    );
    upsert.bind(queue).bind(id).bind(body).bind(now.0).execute(db).await?;
    Ok(())
}

#[derive(Debug)]
pub struct Task {
    queue: String,
    pub id: String,
    pub body: String,
    pub created_at: Timestamp,
    pub failure_count: u64,
    lease_id: i64,
    revision: u64,
}

pub async fn has_due_task(db: impl Db<'_>, queue: &str, now: Timestamp) -> Result<bool> {
    let select = query("SELECT 1 FROM outbox WHERE lane = $1 AND due_at <= $2 LIMIT 1");
    Ok(select.bind(queue).bind(now.0).fetch_optional(db).await?.is_some())
}

/// Claims a due task for `lease_duration`. New tasks have priority, oldest first.
pub async fn claim_task(
    db: &mut Connection,
    queue: &str,
    now: Timestamp,
    lease_duration: DurationMs,
) -> Result<Option<Task>> {
    Ok(query(
        "UPDATE outbox SET due_at = $3, holder = $4 WHERE lane = $1 AND id =
             (SELECT id FROM outbox WHERE lane = $1 AND due_at <= $2
              ORDER BY due_at, created_at LIMIT 1)
         RETURNING *",
    )
    .bind(queue)
    .bind(now.0)
    .bind((now + lease_duration).0)
    .bind(fastrand::i64(1..))
    .try_map(|row: AnyRow| {
        Ok(Task {
            queue: row.try_get("lane")?,
            id: row.try_get("id")?,
            body: row.try_get("body")?,
            created_at: row.get_time("created_at")?,
            failure_count: row.get_u64("failures")?,
            lease_id: row.try_get("holder")?,
            revision: row.get_u64("revision")?,
        })
    })
    .fetch_optional(db)
    .await?)
}

/// Renews a lease or schedules a retry. Returns `false` if another claim has taken the task.
pub async fn reschedule_task(
    db: &mut Connection,
    task: &Task,
    due_at: Timestamp,
    has_failed: bool,
) -> Result<bool> {
    let update = query(
        "UPDATE outbox SET due_at = $4, failures = failures + $5
         WHERE lane = $1 AND id = $2 AND holder = $3",
    );
    let update = update.bind(&task.queue).bind(&task.id).bind(task.lease_id);
    Ok(update.bind(due_at.0).bind(i64::from(has_failed)).execute(db).await?.rows_affected() > 0)
}

pub async fn replace_body(db: &mut Connection, task: &Task, body: &str) -> Result<()> {
    let update = query("UPDATE outbox SET body = $4 WHERE lane = $1 AND id = $2 AND holder = $3");
    update.bind(&task.queue).bind(&task.id).bind(task.lease_id).bind(body).execute(db).await?;
    Ok(())
}

/// Deletes `task`, or resets it if it was enqueued again after it was claimed.
pub async fn complete_task(db: &mut Connection, task: &Task, now: Timestamp) -> Result<()> {
    for (statement, value) in [
        (
            "DELETE FROM outbox WHERE lane = $1 AND id = $2 AND holder = $3 AND revision = $4",
            to_bigint(task.revision),
        ),
        (
            "UPDATE outbox SET due_at = 0, failures = 0, created_at = $4
             WHERE lane = $1 AND id = $2 AND holder = $3",
            now.0,
        ),
    ] {
        let statement = query(statement).bind(&task.queue).bind(&task.id).bind(task.lease_id);
        statement.bind(value).execute(&mut *db).await?;
    }
    Ok(())
}

pub async fn count_tasks(db: impl Db<'_>) -> Result<u64> {
    Ok(query_scalar::<_, i64>("SELECT COUNT(*) FROM outbox").fetch_one(db).await? as u64)
}

/// Deletes tasks created before `cutoff`, to clean up queues that no controller processes.
pub async fn delete_stale_tasks(db: impl Db<'_>, cutoff: Timestamp) -> Result<()> {
    query("DELETE FROM outbox WHERE created_at < $1").bind(cutoff.0).execute(db).await?;
    Ok(())
}

/// Returns whether [`super::Store::get_or_insert_shared_value`] has stored a value for `name`.
pub async fn has_shared_value(db: impl Db<'_>, name: &str) -> Result<bool> {
    let select = query("SELECT 1 FROM shared WHERE name = $1").bind(name);
    Ok(select.fetch_optional(db).await?.is_some())
}
