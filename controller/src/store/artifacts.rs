//! Artifact metadata. An artifact is *listed* once it is visible to users.
//!
//! Invariant: a listed artifact's file is in the file store. A row is listed after its file is
//! durable, and is deleted before its file.
//! Invariant: a name is permanently claimed for one size and checksum before any bytes are
//! accepted. No upload, on any controller, can therefore replace a file with different content.

use fleetcap_protocol::model::{
    App, Artifact, ArtifactName, CaptureId, HostName, JobId, Timestamp,
};
use sqlx::{AssertSqlSafe, Row, any::AnyRow, query, query_scalar};

use super::{Connection, Db, Result, RowExt, to_bigint};

fn decode_artifact(row: &AnyRow) -> sqlx::Result<Artifact> {
    Ok(Artifact {
        name: row.get_parsed("name")?,
        size: row.get_u64("size")?,
        sha256: row.get_parsed("sha256")?,
        truncated: row.get_bool("truncated")?,
    })
}

/// The fields that determine whether a capture accepts an upload, and under which name.
#[derive(Debug)]
pub struct UploadTarget {
    pub app: Option<App>,
    pub is_purged: bool,
}

/// Returns `None` unless `capture` belongs to `host`.
pub async fn find_upload_target(
    db: impl Db<'_>,
    capture: CaptureId,
    host: &HostName,
) -> Result<Option<UploadTarget>> {
    Ok(query(
        "SELECT app, purged FROM captures JOIN jobs ON id = job
         WHERE job = $1 AND number = $2 AND host = $3",
    )
    .bind(capture.job.to_string())
    .bind(i64::from(capture.index))
    .bind(host.as_str())
    .try_map(|row: AnyRow| {
        Ok(UploadTarget { app: row.get_json("app")?, is_purged: row.get_bool("purged")? })
    })
    .fetch_optional(db)
    .await?)
}

pub async fn find_artifact(
    db: impl Db<'_>,
    job: JobId,
    host: &HostName,
    name: &ArtifactName,
) -> Result<Option<Artifact>> {
    Ok(query("SELECT * FROM artifacts WHERE job = $1 AND host = $2 AND name = $3 AND listed = 1")
        .bind(job.to_string())
        .bind(host.as_str())
        .bind(name.as_str())
        .try_map(|row: AnyRow| decode_artifact(&row))
        .fetch_optional(db)
        .await?)
}

/// Lists the artifacts of the captures that changed after the job version `since_version`, each
/// with its capture index.
pub async fn list_for_changed_captures(
    db: impl Db<'_>,
    job: JobId,
    since_version: u64,
) -> Result<Vec<(u32, Artifact)>> {
    Ok(query(
        "SELECT * FROM artifacts
         WHERE job = $1 AND listed = 1
           AND number IN (SELECT number FROM captures WHERE job = $1 AND version > $2)",
    )
    .bind(job.to_string())
    .bind(to_bigint(since_version))
    .try_map(|row: AnyRow| Ok((row.get_u64("number")? as u32, decode_artifact(&row)?)))
    .fetch_all(db)
    .await?)
}

/// Returns the artifacts listed after the job version `since_version`, with their capture indexes.
pub async fn list_newer(
    db: impl Db<'_>,
    job: JobId,
    since_version: u64,
) -> Result<Vec<(u32, Artifact)>> {
    Ok(query("SELECT * FROM artifacts WHERE job = $1 AND version > $2 AND listed = 1")
        .bind(job.to_string())
        .bind(to_bigint(since_version))
        .try_map(|row: AnyRow| Ok((row.get_u64("number")? as u32, decode_artifact(&row)?)))
        .fetch_all(db)
        .await?)
}

/// Lists up to `limit` artifacts of the captures in `numbers`, each with its capture index.
pub async fn list_for_captures(
    db: impl Db<'_>,
    job: JobId,
    numbers: &[u32],
    limit: u32,
) -> Result<Vec<(u32, Artifact)>> {
    let numbers: String = numbers.iter().map(|number| format!(", {number}")).collect();
    Ok(query(AssertSqlSafe(format!(
        "SELECT * FROM artifacts WHERE job = $1 AND number IN (-1{numbers}) AND listed = 1
         ORDER BY number, name LIMIT $2"
    )))
    .bind(job.to_string())
    .bind(i64::from(limit))
    .try_map(|row: AnyRow| Ok((row.get_u64("number")? as u32, decode_artifact(&row)?)))
    .fetch_all(db)
    .await?)
}

/// Lists the first `limit` artifacts by capture and name, each with its capture index and host.
pub async fn list_first_artifacts(
    db: impl Db<'_>,
    job: JobId,
    limit: u32,
) -> Result<Vec<(u32, HostName, Artifact)>> {
    Ok(query(
        "SELECT * FROM artifacts WHERE job = $1 AND listed = 1 ORDER BY number, name LIMIT $2",
    )
    .bind(job.to_string())
    .bind(i64::from(limit))
    .try_map(|row: AnyRow| {
        Ok((row.get_u64("number")? as u32, row.get_parsed("host")?, decode_artifact(&row)?))
    })
    .fetch_all(db)
    .await?)
}

/// Returns the number of files of `job`, and their total size in bytes.
pub async fn get_count_and_size(db: impl Db<'_>, job: JobId) -> Result<(u64, u64)> {
    let select = query(
        "SELECT (SELECT COUNT(*) FROM artifacts WHERE job = $1 AND listed = 1) AS files, bytes
         FROM jobs WHERE id = $1",
    );
    let row = select.bind(job.to_string()).fetch_one(db).await?;
    Ok((row.get_u64("files")?, row.get_u64("bytes")?))
}

pub async fn list_for_job(db: impl Db<'_>, job: JobId) -> Result<Vec<(HostName, Artifact)>> {
    let select =
        query("SELECT * FROM artifacts WHERE job = $1 AND listed = 1").bind(job.to_string());
    Ok(select
        .try_map(|row: AnyRow| Ok((row.get_parsed("host")?, decode_artifact(&row)?)))
        .fetch_all(db)
        .await?)
}

#[derive(Debug, PartialEq)]
pub enum ClaimResult {
    /// The name is claimed for this content, and the upload may proceed.
    Granted,
    AlreadyListed,
    /// The name is claimed for different content.
    NameConflict,
    TooManyFiles,
}

pub const MAX_FILES_PER_CAPTURE: i64 = 100_000;

pub async fn claim_name(
    db: &mut Connection,
    capture: CaptureId,
    host: &HostName,
    artifact: &Artifact,
) -> Result<ClaimResult> {
    let job = capture.job.to_string();
    let insert = query(
        "INSERT INTO artifacts (job, number, host, name, size, sha256, truncated)
         SELECT $1, $2, $3, $4, $5, $6, $7
         WHERE (SELECT COUNT(*) FROM artifacts WHERE job = $1 AND number = $2) < $8
         ON CONFLICT DO NOTHING",
    )
    .bind(&job)
    .bind(i64::from(capture.index))
    .bind(host.as_str())
    .bind(artifact.name.as_str())
    .bind(to_bigint(artifact.size))
    .bind(artifact.sha256.to_string())
    .bind(i64::from(artifact.truncated))
    .bind(MAX_FILES_PER_CAPTURE);
    if insert.execute(&mut *db).await?.rows_affected() > 0 {
        return Ok(ClaimResult::Granted);
    }
    let existing = query("SELECT * FROM artifacts WHERE job = $1 AND host = $2 AND name = $3");
    let existing = existing.bind(&job).bind(host.as_str()).bind(artifact.name.as_str());
    let Some(row) = existing.fetch_optional(db).await? else {
        return Ok(ClaimResult::TooManyFiles);
    };
    let existing = decode_artifact(&row)?;
    Ok(match row.get_bool("listed")? {
        _ if (existing.size, existing.sha256) != (artifact.size, artifact.sha256) => {
            ClaimResult::NameConflict
        }
        true => ClaimResult::AlreadyListed,
        false => ClaimResult::Granted,
    })
}

/// Marks a claimed artifact as listed, unless it already is. Returns `false` if the job was
/// purged; the job is then marked for another sweep, which deletes this file too.
pub async fn mark_listed(
    db: &mut Connection,
    capture: CaptureId,
    artifact: &Artifact,
) -> Result<bool> {
    let (job, number) = (capture.job.to_string(), i64::from(capture.index));
    let result = query(
        "UPDATE artifacts SET listed = 1, truncated = $4
         WHERE job = $1 AND number = $2 AND name = $3 AND listed = 0
           AND EXISTS (SELECT 1 FROM jobs WHERE id = $1 AND purged = 0)",
    )
    .bind(&job)
    .bind(number)
    .bind(artifact.name.as_str())
    .bind(i64::from(artifact.truncated))
    .execute(&mut *db)
    .await?;
    let row = query(
        "UPDATE jobs SET version = version + 1, stored = 1, bytes = bytes + $2 WHERE id = $1
         RETURNING version, purged",
    )
    .bind(&job)
    .bind(to_bigint(artifact.size * result.rows_affected()))
    .fetch_one(&mut *db)
    .await?;
    let update_capture = query("UPDATE captures SET version = $3 WHERE job = $1 AND number = $2");
    let version: i64 = row.try_get("version")?;
    update_capture.bind(&job).bind(number).bind(version).execute(&mut *db).await?;
    let update_artifact =
        query("UPDATE artifacts SET version = $4 WHERE job = $1 AND number = $2 AND name = $3");
    update_artifact
        .bind(&job)
        .bind(number)
        .bind(artifact.name.as_str())
        .bind(version)
        .execute(db)
        .await?;
    Ok(!row.get_bool("purged")?)
}

/// Deletes a job's artifact rows. The job stays marked as `stored` until its files are deleted.
pub async fn purge_job(db: &mut Connection, job: JobId) -> Result<()> {
    for sql in [
        "UPDATE jobs SET purged = 1, stored = 1, bytes = 0, version = version + 1 WHERE id = $1",
        "UPDATE captures SET version = (SELECT version FROM jobs WHERE id = $1) WHERE job = $1",
        "DELETE FROM artifacts WHERE job = $1",
    ] {
        query(sql).bind(job.to_string()).execute(&mut *db).await?;
    }
    Ok(())
}

/// Lists the purged jobs whose files may still be in the file store, each with its version.
pub async fn list_unswept_jobs(db: impl Db<'_>) -> Result<Vec<(JobId, u64)>> {
    let select = query("SELECT id, version FROM jobs WHERE stored = 1 AND purged = 1");
    Ok(select
        .try_map(|row: AnyRow| Ok((row.get_parsed("id")?, row.get_u64("version")?)))
        .fetch_all(db)
        .await?)
}

/// Clears `stored`, unless a late upload has incremented `version` since the sweep began.
pub async fn mark_swept(db: &mut Connection, job: JobId, version: u64) -> Result<()> {
    let update = query("UPDATE jobs SET stored = 0 WHERE id = $1 AND version = $2");
    update.bind(job.to_string()).bind(to_bigint(version)).execute(db).await?;
    Ok(())
}

pub async fn get_total_bytes(db: impl Db<'_>) -> Result<u64> {
    let sql = "SELECT CAST(COALESCE(SUM(bytes), 0) AS BIGINT) FROM jobs WHERE stored = 1";
    Ok(query_scalar::<_, i64>(sql).fetch_one(db).await? as u64)
}

pub async fn list_jobs_with_files(db: impl Db<'_>) -> Result<Vec<JobId>> {
    let select = query("SELECT id FROM jobs WHERE stored = 1 AND purged = 0");
    Ok(select.try_map(|row: AnyRow| row.get_parsed("id")).fetch_all(db).await?)
}

/// Returns the ID, end time and total file size of the job that retention would purge first.
pub async fn find_oldest_evictable_job(db: impl Db<'_>) -> Result<Option<(JobId, Timestamp, u64)>> {
    Ok(query(
        "SELECT id, ended_at, bytes FROM jobs
         WHERE stored = 1 AND purged = 0 AND kept = 0 AND ended_at IS NOT NULL
         ORDER BY ended_at LIMIT 1",
    )
    .try_map(|row: AnyRow| {
        Ok((row.get_parsed("id")?, row.get_time("ended_at")?, row.get_u64("bytes")?))
    })
    .fetch_optional(db)
    .await?)
}
