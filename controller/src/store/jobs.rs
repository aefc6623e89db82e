//! Queries with which users create, update and read jobs and their captures.

use fleetcap_protocol::{
    api::{CaptureCounts, CaptureLog, JobRequest, Mark},
    model::{
        ApmStatus, App, AppGlob, CaptureId, DurationMs, HostName, JobId, JobState, Labels,
        Timestamp,
    },
    wire::ToolCommandLog,
};
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, Row, any::AnyRow, query, query_scalar};

use super::{Connection, Db, Result, RowExt, StoreError, fetch_readable_rows, to_bigint, to_json};
use crate::model::{CaptureStatus, JobSpec};

/// The data for authorizing access to a job: its recipe, its app, and its hosts, grouped by their labels at
/// the time of the job.
#[derive(Debug, Serialize, Deserialize)]
pub struct JobScope {
    pub recipe: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub app: Option<AppGlob>,
    pub hosts: Vec<(Labels, Vec<HostName>)>,
    /// Whether some hosts are not enrolled. No selector can authorize access to such hosts.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[serde(rename = "has_strangers")]
    pub has_unenrolled_hosts: bool,
}

/// A job's position in the job list: its creation time and ID.
pub type PageCursor = (Timestamp, JobId);

#[derive(Debug, Clone)]
pub struct JobRow {
    pub id: JobId,
    pub created_at: Timestamp,
    pub created_by: String,
    /// The creator's `Principal::owner_id`.
    pub owner_id: String,
    pub request: JobRequest,
    pub spec: JobSpec,
    pub warnings: Vec<String>,
    pub is_retained: bool,
    pub is_purged: bool,
    pub revision: u64,
    pub duration: DurationMs,
    pub is_paused: bool,
    pub tool_commands: ToolCommandLog,
    pub snapshot_count: u64,
    pub is_stopped: bool,
    /// The actor that stopped the job, and when. `None` if a database restore stopped it.
    pub stopped_by: Option<(String, Timestamp)>,
    pub state: JobState,
    pub counts: CaptureCounts,
    pub ended_at: Option<Timestamp>,
    pub version: u64,
}

impl JobRow {
    pub(super) fn from_row(row: AnyRow) -> sqlx::Result<Self> {
        Ok(Self {
            id: row.get_parsed("id")?,
            created_at: row.get_time("created_at")?,
            created_by: row.try_get("created_by")?,
            owner_id: row.get_text_or("owner_id", "created_by")?,
            request: row.get_json("request")?,
            spec: row.get_json("spec")?,
            warnings: row.get_json("warnings")?,
            is_retained: row.get_bool("kept")?,
            is_purged: row.get_bool("purged")?,
            revision: row.get_u64("revision")?,
            duration: row.get_duration("duration")?,
            is_paused: row.get_bool("paused")?,
            tool_commands: row.get_json("cues")?,
            snapshot_count: row.get_u64("snapshots")?,
            is_stopped: row.get_bool("stopped")?,
            stopped_by: row
                .try_get::<Option<String>, _>("stopped_by")?
                .zip(row.get_optional_time("stopped_at")?),
            state: row.get_parsed("state")?,
            counts: row.get_json("counts").unwrap_or_default(),
            ended_at: row.get_optional_time("ended_at")?,
            version: row.get_u64("version")?,
        })
    }

    pub fn new(
        id: JobId,
        created_at: Timestamp,
        created_by: &str,
        request: JobRequest,
        spec: JobSpec,
        duration: DurationMs,
        counts: CaptureCounts,
    ) -> Self {
        Self {
            id,
            created_at,
            created_by: created_by.to_owned(),
            owner_id: created_by.to_owned(),
            request,
            spec,
            warnings: Vec::new(),
            is_retained: false,
            is_purged: false,
            revision: 1,
            duration,
            is_paused: false,
            tool_commands: ToolCommandLog::default(),
            snapshot_count: 0,
            is_stopped: false,
            stopped_by: None,
            state: JobState::Pending,
            counts,
            ended_at: None,
            version: 1,
        }
    }
}

#[derive(Debug, Clone)]
pub struct CaptureRow {
    pub number: u32,
    pub host: HostName,
    pub app: Option<App>,
    pub status: CaptureStatus,
}

impl CaptureRow {
    pub(super) fn from_row(row: AnyRow) -> sqlx::Result<Self> {
        Ok(Self {
            number: row.get_u64("number")? as u32,
            host: row.get_parsed("host")?,
            app: row.get_json("app").unwrap_or_default(),
            status: decode_capture_status(&row),
        })
    }
}

/// An unreadable `status` column is reported as a failure with APM unknown.
pub(super) fn decode_capture_status(row: &AnyRow) -> CaptureStatus {
    row.get_json("status").unwrap_or_else(|_| CaptureStatus {
        apm: ApmStatus::Unknown,
        ..CaptureStatus::new_rejected("the database row of this capture cannot be decoded".into())
    })
}

pub async fn insert_job(
    db: &mut Connection,
    job: &JobRow,
    scope: &JobScope,
    captures: &[CaptureRow],
) -> Result<()> {
    const INSERT_BATCH_SIZE: usize = 200;
    const VALUES_PER_ROW: usize = 5;
    let id = job.id.to_string();
    query(
        "INSERT INTO jobs (id, created_at, created_by, reference, request, spec, warnings,
                           duration, state, counts, ended_at, alert, owner_id)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)",
    )
    .bind(&id)
    .bind(job.created_at.0)
    .bind(&job.created_by)
    .bind(&job.request.reference)
    .bind(to_json(&job.request))
    .bind(to_json(&job.spec))
    .bind(to_json(&job.warnings))
    .bind(to_bigint(job.duration.as_millis()))
    .bind(job.state.as_str())
    .bind(to_json(&job.counts))
    .bind(job.ended_at.map(|time| time.0))
    .bind(job.request.alert.map(|alert| alert.to_string()))
    .bind(&job.owner_id)
    .execute(&mut *db)
    .await?;
    let insert_scope =
        query("INSERT INTO scopes (job, began_at, words, scope) VALUES ($1, $2, $3, $4)");
    let insert_scope =
        insert_scope.bind(&id).bind(job.created_at.0).bind(super::search::build_search_text(job));
    insert_scope.bind(to_json(scope)).execute(&mut *db).await?;

    for chunk in captures.chunks(INSERT_BATCH_SIZE) {
        let format_row = |row_index: usize| {
            let first_index = 2 + VALUES_PER_ROW * row_index;
            let placeholders: String = (first_index..first_index + VALUES_PER_ROW)
                .map(|index| format!(", ${index}"))
                .collect();
            format!("($1{placeholders})")
        };
        let rows: Vec<String> = (0..chunk.len()).map(format_row).collect();
        let mut insert = query(AssertSqlSafe(format!(
            "INSERT INTO captures (job, number, host, app, status, obligation) VALUES {}",
            rows.join(", ")
        )))
        .bind(&id);
        for capture in chunk {
            insert = insert
                .bind(i64::from(capture.number))
                .bind(capture.host.as_str())
                .bind(capture.app.as_ref().map(to_json))
                .bind(to_json(&capture.status))
                .bind(i64::from(job.spec.suspends_apm && !capture.status.state.has_ended()));
        }
        insert.execute(&mut *db).await?;
    }
    Ok(())
}

/// Saves the fields of `job` that users may change.
pub async fn update_job(db: &mut Connection, job: &JobRow) -> Result<()> {
    query(
        "UPDATE jobs SET kept = $2, revision = $3, duration = $4, paused = $5, snapshots = $6,
                         stopped = $7, version = $8, cues = $9, stopped_by = $10, stopped_at = $11
         WHERE id = $1",
    )
    .bind(job.id.to_string())
    .bind(i64::from(job.is_retained))
    .bind(to_bigint(job.revision))
    .bind(to_bigint(job.duration.as_millis()))
    .bind(i64::from(job.is_paused))
    .bind(to_bigint(job.snapshot_count))
    .bind(i64::from(job.is_stopped))
    .bind(to_bigint(job.version))
    .bind(to_json(&job.tool_commands))
    .bind(job.stopped_by.as_ref().map(|(actor, _)| actor.as_str()))
    .bind(job.stopped_by.as_ref().map(|(_, time)| time.0))
    .execute(db)
    .await?;
    Ok(())
}

/// Returns `false` if the job has no row, or its row does not deserialize.
pub async fn is_readable(db: impl Db<'_>, id: JobId) -> Result<bool> {
    match get_job(db, id).await {
        Err(StoreError::Corrupt(_)) => Ok(false),
        result => result.map(|_| true),
    }
}

/// Returns the job, which must exist. Job rows are never deleted.
pub async fn get_job(db: impl Db<'_>, job: JobId) -> Result<JobRow> {
    find_job(db, job).await?.ok_or_else(|| StoreError::new_corrupt(format!("job {job} has no row")))
}

pub async fn find_job(db: impl Db<'_>, job: JobId) -> Result<Option<JobRow>> {
    let select = query("SELECT * FROM jobs WHERE id = $1").bind(job.to_string());
    Ok(select.try_map(JobRow::from_row).fetch_optional(db).await?)
}

/// Returns at most two jobs whose ID starts with `prefix`, which is enough to detect ambiguity.
/// `prefix` must be alphanumeric.
pub async fn find_by_prefix(db: impl Db<'_>, prefix: &str) -> Result<Vec<JobRow>> {
    Ok(query("SELECT * FROM jobs WHERE id >= $1 AND id <= $2 LIMIT 2")
        .bind(prefix)
        .bind(format!("{prefix:z<12}"))
        .try_map(JobRow::from_row)
        .fetch_all(db)
        .await?)
}

pub async fn find_latest_by_creator(
    db: impl Db<'_>,
    creator: &str,
    owner_id: &str,
) -> Result<Option<JobRow>> {
    let select = query(
        "SELECT * FROM jobs WHERE created_by = $1 AND COALESCE(owner_id, created_by) = $2
         ORDER BY created_at DESC LIMIT 1",
    );
    Ok(select.bind(creator).bind(owner_id).try_map(JobRow::from_row).fetch_optional(db).await?)
}

pub async fn count_active_jobs(db: impl Db<'_>) -> Result<i64> {
    Ok(query_scalar("SELECT COUNT(*) FROM jobs WHERE ended_at IS NULL").fetch_one(db).await?)
}

pub async fn get_scope(db: impl Db<'_>, job: JobId) -> Result<JobScope> {
    let select = query("SELECT scope FROM scopes WHERE job = $1").bind(job.to_string());
    Ok(select.try_map(|row: AnyRow| row.get_json("scope")).fetch_one(db).await?)
}

/// Lists the captures that changed after the job version `since_version`, sorted by index.
pub async fn list_changed_captures(
    db: impl Db<'_>,
    job: JobId,
    since_version: u64,
) -> Result<Vec<CaptureRow>> {
    let mut captures =
        query("SELECT number, host, app, status FROM captures WHERE job = $1 AND version > $2")
            .bind(job.to_string())
            .bind(to_bigint(since_version))
            .try_map(CaptureRow::from_row)
            .fetch_all(db)
            .await?;
    // With ORDER BY, the query planner might scan all of the job's captures.
    captures.sort_unstable_by_key(|capture| capture.number);
    Ok(captures)
}

/// Lists up to `limit` capture logs, starting at the capture `first_index`.
pub async fn list_logs(
    db: impl Db<'_>,
    job: JobId,
    host: Option<&HostName>,
    first_index: u32,
    limit: u32,
) -> Result<Vec<CaptureLog>> {
    Ok(query(
        "SELECT number, host, app, log FROM captures
         WHERE job = $1 AND number >= $2 AND ($3 = '' OR host = $3) ORDER BY number LIMIT $4",
    )
    .bind(job.to_string())
    .bind(i64::from(first_index))
    .bind(host.map_or("", HostName::as_str))
    .bind(i64::from(limit))
    .try_map(|row: AnyRow| {
        Ok(CaptureLog {
            capture: CaptureId { job, index: row.get_u64("number")? as u32 },
            host: row.get_parsed("host")?,
            app: row.get_json::<Option<App>>("app")?.map(|app| app.name),
            log: row.try_get("log")?,
        })
    })
    .fetch_all(db)
    .await?)
}

pub async fn list_marks(db: impl Db<'_>, job: JobId) -> Result<Vec<Mark>> {
    let select =
        query("SELECT job, mark FROM marks WHERE job = $1 ORDER BY number").bind(job.to_string());
    fetch_readable_rows(db, select, "job", |row| row.get_json("mark")).await
}

pub async fn add_mark(db: &mut Connection, job: JobId, number: usize, mark: &Mark) -> Result<()> {
    let insert = query("INSERT INTO marks (job, number, mark) VALUES ($1, $2, $3)");
    insert.bind(job.to_string()).bind(number as i64).bind(to_json(mark)).execute(db).await?;
    Ok(())
}
