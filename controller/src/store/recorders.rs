//! Flight recorder rules, and the history of their jobs.

use std::collections::HashMap;

use fleetcap_protocol::{
    api::{RECORDER_ACTOR_PREFIX, RecorderRule, Role},
    model::{JobId, Timestamp},
};
use sqlx::{Row, any::AnyRow, query, query_scalar};

use super::{
    Db, Pool, Result, RowExt, fetch_readable_rows,
    jobs::{CaptureRow, JobRow},
    to_json,
};
use crate::model::Permissions;

#[derive(Debug, Clone)]
pub struct RecorderRow {
    pub rule: RecorderRule,
    pub set_by: String,
    /// The role and the scope of `set_by`, which also limit the recorder's jobs.
    pub permissions: Permissions,
    pub set_at: Timestamp,
    pub error: String,
}

/// Lists all recorders, sorted by name.
pub async fn list_recorders(db: impl Db<'_>) -> Result<Vec<RecorderRow>> {
    let decode_row = |row: AnyRow| {
        Ok(RecorderRow {
            rule: row.get_json("rule")?,
            set_by: row.try_get("set_by")?,
            permissions: (row.get_json::<Option<_>>("permissions")?)
                .unwrap_or_else(|| Permissions::new_unscoped(Role::Admin)),
            set_at: row.get_time("set_at")?,
            error: row.try_get("trouble")?,
        })
    };
    let mut recorders =
        fetch_readable_rows(db, query("SELECT * FROM recorders"), "name", decode_row).await?;
    recorders.sort_unstable_by(|a, b| a.rule.name.cmp(&b.rule.name));
    Ok(recorders)
}

pub async fn upsert_recorder(db: impl Db<'_>, recorder: &RecorderRow) -> Result<()> {
    query(
        "INSERT INTO recorders (name, rule, set_by, set_at, permissions) VALUES ($1, $2, $3, $4, $5)
         ON CONFLICT (name) DO UPDATE
         SET rule = $2, set_by = $3, set_at = $4, permissions = $5, trouble = ''",
    )
    .bind(&recorder.rule.name)
    .bind(to_json(&recorder.rule))
    .bind(&recorder.set_by)
    .bind(recorder.set_at.0)
    .bind(to_json(&recorder.permissions))
    .execute(db)
    .await?;
    Ok(())
}

/// Saves `recorder.error`, unless the rule was replaced after `recorder` was read.
pub async fn save_error(db: impl Db<'_>, recorder: &RecorderRow) -> Result<()> {
    query("UPDATE recorders SET trouble = $3 WHERE name = $1 AND set_at = $2")
        .bind(&recorder.rule.name)
        .bind(recorder.set_at.0)
        .bind(recorder.error.replace('\0', "\u{fffd}"))
        .execute(db)
        .await?;
    Ok(())
}

pub async fn delete_recorder(db: impl Db<'_>, name: &str) -> Result<()> {
    query("DELETE FROM recorders WHERE name = $1").bind(name).execute(db).await?;
    Ok(())
}

/// Lists the running jobs of all recorders, including removed recorders.
pub async fn list_running_jobs(db: impl Db<'_>) -> Result<Vec<JobRow>> {
    let select =
        query("SELECT * FROM jobs WHERE ended_at IS NULL AND stopped = 0 AND created_by LIKE $1")
            .bind(format!("{RECORDER_ACTOR_PREFIX}%"));
    fetch_readable_rows(db, select, "id", JobRow::from_row).await
}

pub async fn count_jobs(db: impl Db<'_>, creator: &str) -> Result<i64> {
    let count = query_scalar("SELECT COUNT(*) FROM jobs WHERE created_by = $1");
    Ok(count.bind(creator).fetch_one(db).await?)
}

/// Lists the `created_by` values of recorders, even removed ones, that started a job after `since`.
pub async fn list_creators(db: impl Db<'_>, since: Timestamp) -> Result<Vec<String>> {
    Ok(query_scalar(
        "SELECT DISTINCT created_by FROM jobs WHERE created_at > $1 AND created_by LIKE $2",
    )
    .bind(since.0)
    .bind(format!("{RECORDER_ACTOR_PREFIX}%"))
    .fetch_all(db)
    .await?)
}

/// Loads the jobs that `creator` created after `since`, oldest first, each with its captures.
pub async fn load_job_history(
    db: &Pool,
    creator: &str,
    since: Timestamp,
) -> Result<Vec<(JobRow, Vec<CaptureRow>)>> {
    let jobs =
        query("SELECT * FROM jobs WHERE created_by = $1 AND created_at > $2 ORDER BY created_at");
    let jobs =
        fetch_readable_rows(db, jobs.bind(creator).bind(since.0), "id", JobRow::from_row).await?;
    let select = query(
        "SELECT job, number, host, app, status FROM jobs JOIN captures ON job = id
         WHERE created_by = $1 AND created_at > $2",
    );
    let decode_row =
        |row: AnyRow| Ok((row.get_parsed::<JobId>("job")?, CaptureRow::from_row(row)?));
    let mut captures: HashMap<_, Vec<_>> = HashMap::new();
    for (job, capture) in
        select.bind(creator).bind(since.0).try_map(decode_row).fetch_all(db).await?
    {
        captures.entry(job).or_default().push(capture);
    }
    let attach_captures = |job: JobRow| {
        let captures = captures.remove(&job.id).unwrap_or_default();
        (job, captures)
    };
    Ok(jobs.into_iter().map(attach_captures).collect())
}
