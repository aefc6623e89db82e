//! Alerts, and the trigger runs that they caused.

use fleetcap_protocol::{
    api::{AlertSource, TriggerRun, TriggerRunState},
    model::{AlertId, JobId, Timestamp},
};
use sqlx::{AssertSqlSafe, Row, any::AnyRow, query, query_as};

use super::{Db, Result, RowExt, fetch_readable_rows, to_bigint, to_json};
use crate::model::{AdmittedRun, AlertPayload};

#[derive(Debug, Clone)]
pub struct AlertRow {
    pub id: AlertId,
    pub identity: String,
    pub source: AlertSource,
    pub payload: AlertPayload,
    pub created_at: Timestamp,
    pub last_received_at: Timestamp,
    pub resolved_at: Option<Timestamp>,
    pub receive_count: u64,
}

impl AlertRow {
    fn from_row(row: AnyRow) -> sqlx::Result<Self> {
        Ok(Self {
            id: row.get_parsed("id")?,
            identity: row.try_get("identity")?,
            source: row.get_parsed("source")?,
            payload: row.get_json("content")?,
            created_at: row.get_time("created_at")?,
            last_received_at: row.get_time("last_heard_at")?,
            resolved_at: row.get_optional_time("resolved_at")?,
            receive_count: row.get_u64("heard")?,
        })
    }
}

pub async fn upsert_alert(db: impl Db<'_>, alert: &AlertRow) -> Result<()> {
    query(
        "INSERT INTO alerts (id, identity, source, content, created_at, last_heard_at, \
         resolved_at,
                             heard)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
         ON CONFLICT (id) DO UPDATE SET identity = $2, content = $4, last_heard_at = $6,
                                        resolved_at = $7, heard = $8",
    )
    .bind(alert.id.to_string())
    .bind(&alert.identity)
    .bind(alert.source.as_str())
    .bind(to_json(&alert.payload))
    .bind(alert.created_at.0)
    .bind(alert.last_received_at.0)
    .bind(alert.resolved_at.map(|time| time.0))
    .bind(to_bigint(alert.receive_count))
    .execute(db)
    .await?;
    Ok(())
}

pub async fn find_by_identity(db: impl Db<'_>, identity: &str) -> Result<Option<AlertRow>> {
    let select = query("SELECT * FROM alerts WHERE identity = $1").bind(identity);
    Ok(select.try_map(AlertRow::from_row).fetch_optional(db).await?)
}

/// Lists the unresolved alerts from `source` whose identity starts with `prefix`.
pub async fn list_firing_alerts(
    db: impl Db<'_>,
    source: AlertSource,
    prefix: &str,
) -> Result<Vec<AlertRow>> {
    let select = query(
        "SELECT * FROM alerts WHERE source = $1 AND resolved_at IS NULL
           AND substr(identity, 1, length($2)) = $2",
    );
    fetch_readable_rows(db, select.bind(source.as_str()).bind(prefix), "id", AlertRow::from_row)
        .await
}

pub async fn find_alert(db: impl Db<'_>, alert: AlertId) -> Result<Option<AlertRow>> {
    let select = query("SELECT * FROM alerts WHERE id = $1").bind(alert.to_string());
    Ok(select.try_map(AlertRow::from_row).fetch_optional(db).await?)
}

/// Returns at most two alerts whose ID starts with `prefix`, which is enough to detect ambiguity.
/// `prefix` must be alphanumeric.
pub async fn find_by_prefix(db: impl Db<'_>, prefix: &str) -> Result<Vec<AlertRow>> {
    let select = query("SELECT * FROM alerts WHERE id >= $1 AND id <= $2 LIMIT 2");
    let select = select.bind(prefix).bind(format!("{prefix:z<12}"));
    Ok(select.try_map(AlertRow::from_row).fetch_all(db).await?)
}

/// Lists up to `limit` alerts that are older than the cursor `before`, newest first.
pub async fn list_alert_page(
    db: impl Db<'_>,
    only_firing: bool,
    before: Option<(Timestamp, AlertId)>,
    limit: u32,
) -> Result<Vec<AlertRow>> {
    let firing_condition = if only_firing { "AND resolved_at IS NULL" } else { "" };
    let select = query(AssertSqlSafe(format!(
        "SELECT * FROM alerts WHERE (created_at, id) < ($1, $2) {firing_condition}
         ORDER BY created_at DESC, id DESC LIMIT $3"
    )))
    .bind(before.map_or(i64::MAX, |(time, _)| time.0))
    .bind(before.map(|(_, id)| id.to_string()).unwrap_or_default())
    .bind(i64::from(limit));
    fetch_readable_rows(db, select, "id", AlertRow::from_row).await
}

/// Lists the jobs of `alert`, oldest first.
pub async fn list_job_ids(db: impl Db<'_>, alert: AlertId) -> Result<Vec<JobId>> {
    let select = query("SELECT id FROM jobs WHERE alert = $1 ORDER BY created_at, id");
    Ok(select
        .bind(alert.to_string())
        .try_map(|row: AnyRow| row.get_parsed("id"))
        .fetch_all(db)
        .await?)
}

/// Deletes the alerts that were last received before `cutoff` and have no job or work item.
pub async fn delete_stale_alerts(db: impl Db<'_>, cutoff: Timestamp) -> Result<()> {
    let delete = query(
        "DELETE FROM alerts WHERE last_heard_at < $1
           AND NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.alert = alerts.id)
           AND NOT EXISTS (SELECT 1 FROM work_items WHERE subject = alerts.id)",
    );
    delete.bind(cutoff.0).execute(db).await?;
    Ok(())
}

pub async fn list_trigger_runs(db: impl Db<'_>, alert: AlertId) -> Result<Vec<TriggerRun>> {
    Ok(query("SELECT * FROM firings WHERE alert = $1 ORDER BY rule")
        .bind(alert.to_string())
        .try_map(|row: AnyRow| {
            Ok(TriggerRun {
                trigger: row.try_get("rule")?,
                state: row.get_parsed("state")?,
                job: row.try_get::<Option<&str>, _>("job")?.and_then(|job| job.parse().ok()),
                reason: row.try_get("why")?,
            })
        })
        .fetch_all(db)
        .await?)
}

/// Saves `run`. Unless it is waiting or started, it stops counting toward its trigger's limits.
pub async fn upsert_trigger_run(db: impl Db<'_>, alert: AlertId, run: &TriggerRun) -> Result<()> {
    let counts_toward_limits =
        matches!(run.state, TriggerRunState::Waiting | TriggerRunState::Started);
    query(
        "INSERT INTO firings (alert, rule, state, job, why) VALUES ($1, $2, $3, $4, $5)
         ON CONFLICT (alert, rule) DO UPDATE SET state = $3, job = $4, why = $5,
             admitted_at = CASE WHEN $6 = 1 THEN firings.admitted_at END",
    )
    .bind(alert.to_string())
    .bind(&run.trigger)
    .bind(run.state.as_str())
    .bind(run.job.map(|job| job.to_string()))
    .bind(&run.reason)
    .bind(i64::from(counts_toward_limits))
    .execute(db)
    .await?;
    Ok(())
}

pub async fn list_admitted_runs(
    db: impl Db<'_>,
    trigger: &str,
    since: Timestamp,
) -> Result<Vec<AdmittedRun>> {
    let select = query_as(
        "SELECT alert, target, admitted_at FROM firings WHERE rule = $1 AND admitted_at >= $2",
    );
    let rows = select.bind(trigger).bind(since.0).fetch_all(db).await?;
    Ok(rows
        .into_iter()
        .map(|(alert, target, at)| AdmittedRun { alert, target, admitted_at: Timestamp(at) })
        .collect())
}

pub async fn admit_trigger_run(db: impl Db<'_>, trigger: &str, run: &AdmittedRun) -> Result<()> {
    let update =
        query("UPDATE firings SET admitted_at = $3, target = $4 WHERE alert = $1 AND rule = $2");
    let update = update.bind(&run.alert).bind(trigger).bind(run.admitted_at.0).bind(&run.target);
    update.execute(db).await?;
    Ok(())
}

/// Lists the jobs that `trigger` started and that still run although their alert has resolved.
pub async fn list_jobs_of_resolved_alerts(db: impl Db<'_>, trigger: &str) -> Result<Vec<JobId>> {
    let select = query(
        "SELECT jobs.id FROM jobs
             JOIN alerts ON alerts.id = jobs.alert
             JOIN firings ON firings.alert = jobs.alert AND firings.job = jobs.id
         WHERE ended_at IS NULL AND stopped = 0 AND rule = $1 AND resolved_at IS NOT NULL",
    );
    Ok(select.bind(trigger).try_map(|row: AnyRow| row.get_parsed("id")).fetch_all(db).await?)
}
