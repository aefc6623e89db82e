//! The state of each exception group, in addition to its alert.
//!
//! A group's snapshots are the files of a synthetic job, with one capture for each host that threw
//! the exception. They are therefore listed, downloaded, retained and backed up like any artifact.

use std::collections::VecDeque;

use fleetcap_protocol::{
    api::{AlertSource, CaptureCounts},
    model::{AlertId, ArtifactName, CaptureId, HostName, JobId, Labels, Timestamp},
};
use serde::{Deserialize, Serialize};
use sqlx::{any::AnyRow, query, query_scalar};

use super::{Connection, Db, Result, RowExt, jobs, to_json};
use crate::model::CaptureStatus;

#[derive(Debug, Serialize, Deserialize)]
pub struct ExceptionGroupState {
    pub job: JobId,
    /// The hosts, in the order of the job's captures.
    pub hosts: Vec<HostName>,
    /// The IDs of the latest exception events, used to count a duplicate report only once.
    #[serde(rename = "recent")]
    pub recent_event_ids: VecDeque<String>,
}

pub async fn get_group_state(
    db: impl Db<'_>,
    alert: AlertId,
) -> Result<Option<ExceptionGroupState>> {
    let select = query("SELECT memory FROM alerts WHERE id = $1").bind(alert.to_string());
    Ok(select.try_map(|row: AnyRow| row.get_json("memory")).fetch_one(db).await?)
}

pub async fn save_group_state(
    db: impl Db<'_>,
    alert: AlertId,
    state: &ExceptionGroupState,
) -> Result<()> {
    let update = query("UPDATE alerts SET memory = $2 WHERE id = $1").bind(alert.to_string());
    update.bind(to_json(state)).execute(db).await?;
    Ok(())
}

pub async fn clear_group_state(db: impl Db<'_>, alert: AlertId) -> Result<()> {
    let update = query("UPDATE alerts SET memory = NULL WHERE id = $1");
    update.bind(alert.to_string()).execute(db).await?;
    Ok(())
}

pub async fn count_firing_groups(db: impl Db<'_>) -> Result<i64> {
    let count =
        query_scalar("SELECT COUNT(*) FROM alerts WHERE source = $1 AND resolved_at IS NULL");
    Ok(count.bind(AlertSource::Exception.as_str()).fetch_one(db).await?)
}

/// Lists the identities of the firing groups that have had no exception since `cutoff`.
pub async fn list_idle_groups(db: impl Db<'_>, cutoff: Timestamp) -> Result<Vec<String>> {
    let select = query_scalar(
        "SELECT identity FROM alerts WHERE source = $1 AND resolved_at IS NULL AND last_heard_at \
         < $2",
    );
    Ok(select.bind(AlertSource::Exception.as_str()).bind(cutoff.0).fetch_all(db).await?)
}

/// Appends a capture to the job. `status` must be a final status.
pub async fn add_capture(
    db: &mut Connection,
    capture: CaptureId,
    (host, labels): (&HostName, Option<Labels>),
    status: &CaptureStatus,
) -> Result<()> {
    let job = capture.job.to_string();
    let mut scope = jobs::get_scope(&mut *db, capture.job).await?;
    scope.has_unenrolled_hosts |= labels.is_none();
    scope.hosts.push((labels.unwrap_or_default(), vec![host.clone()]));
    let counts = CaptureCounts { succeeded: capture.index + 1, ..CaptureCounts::default() };
    for (sql, value) in [
        ("UPDATE scopes SET scope = $2 WHERE job = $1", to_json(&scope)),
        ("UPDATE jobs SET counts = $2, version = version + 1 WHERE id = $1", to_json(&counts)),
    ] {
        query(sql).bind(&job).bind(value).execute(&mut *db).await?;
    }
    let insert = query(
        "INSERT INTO captures (job, number, host, status, obligation)
         VALUES ($1, $2, $3, $4, 0)",
    );
    let insert = insert.bind(&job).bind(i64::from(capture.index)).bind(host.as_str());
    insert.bind(to_json(status)).execute(db).await?;
    Ok(())
}

/// Lists the names that the capture's snapshots have claimed, whether or not they are stored yet.
pub async fn list_claimed_names(db: impl Db<'_>, capture: CaptureId) -> Result<Vec<ArtifactName>> {
    let select = query("SELECT name FROM artifacts WHERE job = $1 AND number = $2");
    let select = select.bind(capture.job.to_string()).bind(i64::from(capture.index));
    Ok(select.try_map(|row: AnyRow| row.get_parsed("name")).fetch_all(db).await?)
}
