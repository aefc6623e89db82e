//! The engine's reads and writes, and the lock that elects the one controller that runs it.
//!
//! Invariant: a commit carries its leader's term, and fails once a later term has begun. A leader
//! that has lost the lock without noticing therefore cannot write.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use async_trait::async_trait;
use fleetcap_protocol::{
    api::CaptureCounts,
    model::{CaptureId, CaptureState, DurationMs, HostName, JobId, Secret, Timestamp},
};
use sqlx::{
    Any, AnyConnection, AssertSqlSafe, Row,
    any::{AnyArguments, AnyRow},
    query, query_scalar,
};
use tokio::time::sleep;

use super::{
    ADVISORY_LOCK_NAMESPACE, Connection, Result, Store, StoreError, Transaction,
    audit::{self, AuditEvent},
    columns::{RowExt, to_json},
    connection::run_with_timeout,
    fetch_readable_rows,
    rejected_rows::{Commit, save_accepted_rows, save_all_rows},
    skip_unreadable_row,
};
use crate::model::{
    Actor,
    engine::{
        CaptureChange, CaptureRow, Changes, HostChange, HostRow, HostStatus, JobChange, JobControl,
        JobDispatchState, JobProgress, JobRow, RejectedRows, StateChecksum,
    },
};

type Query = sqlx::query::Query<'static, Any, AnyArguments>;

const SELECT_HOSTS_SQL: &str = "SELECT name, secret, enrolled_at, forget_after, online, conflict, \
                                last_seen, profile, apm, memory FROM hosts";
const SELECT_CAPTURES_SQL: &str =
    "SELECT job, number, host, app, status, memory, obligation, excused FROM captures";

/// Postgres closes the leader's session after this idle time, which releases the lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const LOCK_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// The lock that permits running the engine. Dropping it releases the lock immediately.
pub struct LeaderLock(Option<AnyConnection>);

impl LeaderLock {
    /// Waits for the lock. SQLite has only one controller, so the call returns immediately there.
    pub async fn acquire(store: &Store) -> Result<Self> {
        if !store.is_postgres() {
            return Ok(Self(None));
        }
        let mut session = store.reader_pool().acquire_detached().await?;
        let set_idle_timeout = query("SELECT set_config('idle_session_timeout', $1, false)");
        with_lock_timeout(
            set_idle_timeout.bind(LOCK_TIMEOUT.as_millis().to_string()).execute(&mut session),
        )
        .await?;
        let build_lock_query =
            || query_scalar("SELECT pg_try_advisory_lock($1, 2)").bind(ADVISORY_LOCK_NAMESPACE);
        while !with_lock_timeout::<bool>(build_lock_query().fetch_one(&mut session)).await? {
            sleep(LOCK_CHECK_INTERVAL).await;
        }
        Ok(Self(Some(session)))
    }

    /// Pings the lock's session, and returns an error when the lock may have been lost.
    pub async fn keep_alive(&mut self) -> Result<!> {
        let Some(session) = &mut self.0 else { return std::future::pending().await };
        loop {
            sleep(LOCK_CHECK_INTERVAL).await;
            with_lock_timeout(query("SELECT 1").execute(&mut *session)).await?;
        }
    }
}

/// Applies `LOCK_TIMEOUT`, so that an unresponsive connection is not mistaken for a held lock.
async fn with_lock_timeout<T>(query: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    Ok(run_with_timeout(LOCK_TIMEOUT, query).await?)
}

/// A leader's fencing token. Reads after the term begins include every earlier commit.
#[derive(Clone, Copy)]
pub struct LeaderTerm(i64);

#[derive(Debug, thiserror::Error)]
pub enum CommitError {
    #[error("another controller has taken over the engine")]
    LeadershipLost,
    #[error(transparent)]
    Database(#[from] StoreError),
}

impl From<sqlx::Error> for CommitError {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error.into())
    }
}

/// Enqueues the events of a job's end, in the transaction that ends the job.
#[async_trait]
pub trait JobEndPublisher: Sync {
    async fn publish_job_end(&self, db: &mut Connection, job: JobId) -> Result<()>;
}

impl LeaderTerm {
    pub async fn begin(store: &Store) -> Result<Self> {
        let mut transaction = store.begin_write().await?;
        let increment = query_scalar("UPDATE leader SET term = term + 1 RETURNING term");
        let term = increment.fetch_one(&mut *transaction).await?;
        transaction.commit().await?;
        Ok(Self(term))
    }

    /// Commits every row that the database accepts, and returns the others.
    pub async fn commit(
        self,
        store: &Store,
        changes: &Changes,
        publisher: &dyn JobEndPublisher,
        now: Timestamp,
    ) -> Result<RejectedRows, CommitError> {
        let commit = Commit { changes, publisher, now };
        let mut transaction = self.begin_transaction(store).await?;
        let rejected = match save_all_rows(&mut transaction, commit).await {
            Ok(()) => RejectedRows::default(),
            Err(error) if error.is_row_error() => {
                drop(transaction);
                transaction = self.begin_transaction(store).await?;
                save_accepted_rows(&mut transaction, commit).await?
            }
            Err(error) => return Err(error.into()),
        };
        transaction.commit().await?;
        Ok(rejected)
    }

    async fn begin_transaction(self, store: &Store) -> Result<Transaction, CommitError> {
        let mut transaction = store.begin_write().await?;
        let term: i64 =
            query_scalar("SELECT term FROM leader").fetch_one(&mut *transaction).await?;
        if term == self.0 { Ok(transaction) } else { Err(CommitError::LeadershipLost) }
    }
}

pub(super) async fn save_hosts(db: &mut Connection, hosts: &[HostChange]) -> Result<()> {
    let columns =
        ["name", "enrolled_at", "online", "conflict", "last_seen", "profile", "apm", "memory"];
    let update = "UPDATE hosts SET online = given.online, conflict = given.conflict,
            last_seen = given.last_seen, profile = given.profile, apm = given.apm,
            memory = given.memory
        FROM given WHERE hosts.name = given.name AND hosts.enrolled_at = given.enrolled_at";
    let bind_row = |query: Query, HostChange { name, enrolled_at, status }: &HostChange| {
        query
            .bind(name.to_string())
            .bind(enrolled_at.0)
            .bind(i64::from(status.online))
            .bind(i64::from(status.conflict))
            .bind(status.last_seen.map(|time| time.0))
            .bind(status.host_info.as_ref().map(to_json))
            .bind(status.apm.as_ref().map(to_json))
            .bind(to_json(&status.incarnations))
    };
    update_in_batches(db, &columns, update, hosts, bind_row).await
}

pub(super) async fn delete_expired_host(
    db: &mut Connection,
    host: &HostChange,
    now: Timestamp,
) -> Result<()> {
    let delete = query(
        "DELETE FROM hosts WHERE name = $1 AND enrolled_at = $2
         AND NOT EXISTS (SELECT 1 FROM captures WHERE host = $1 AND obligation = 1)",
    );
    let deleted =
        delete.bind(host.name.as_str()).bind(host.enrolled_at.0).execute(&mut *db).await?;
    if deleted.rows_affected() > 0 {
        let since = host.status.last_seen.unwrap_or(host.enrolled_at);
        let detail = format!("{}; silent since {since}", host.name);
        audit::append_event(db, &AuditEvent::new(Actor::Controller, "host.forget", detail), now)
            .await?;
    }
    Ok(())
}

pub(super) async fn save_jobs(db: &mut Connection, jobs: &[JobChange]) -> Result<()> {
    let columns = ["id", "state", "counts", "ended_at", "memory"];
    let update = "UPDATE jobs SET state = given.state, counts = given.counts,
            ended_at = given.ended_at, memory = given.memory, version = version + 1
        FROM given WHERE jobs.id = given.id";
    let bind_row = |query: Query, JobChange { id, progress, .. }: &JobChange| {
        query
            .bind(id.to_string())
            .bind(progress.state.as_str())
            .bind(to_json(&progress.counts))
            .bind(progress.ended_at.map(|time| time.0))
            .bind(to_json(&progress.dispatch_state))
    };
    update_in_batches(db, &columns, update, jobs, bind_row).await
}

/// Saves `captures`. If `include_logs` is false, `LOG_NOTICE` replaces each new log.
pub(super) async fn save_captures(
    db: &mut Connection,
    captures: &[&CaptureChange],
    include_logs: bool,
) -> Result<()> {
    const LOG_NOTICE: &str = "the database rejected this log; see the controller's log\n";
    // Postgres cannot store NUL in TEXT. JSON columns have it escaped.
    let encode_log = |log: &String| match include_logs {
        true => log.replace('\0', "\u{fffd}"),
        false => LOG_NOTICE.to_owned(),
    };
    let columns = ["job", "number", "status", "log", "memory", "obligation", "apm_due"];
    // `memory` is NULL until the capture is dispatched. A waiver from before then does not apply.
    let update = "UPDATE captures SET status = given.status, memory = given.memory,
            log = COALESCE(given.log, captures.log), apm_due = given.apm_due,
            excused = CASE WHEN captures.memory IS NULL THEN 0 ELSE excused END,
            obligation = CASE WHEN captures.memory IS NULL OR excused = 0
                THEN given.obligation ELSE 0 END,
            version = (SELECT jobs.version FROM jobs WHERE jobs.id = given.job)
        FROM given WHERE captures.job = given.job AND captures.number = given.number";
    let mut rows = Vec::with_capacity(captures.len());
    for &capture in captures {
        rows.push((capture, serialize_status(db, capture).await?));
    }
    let bind_row = |query: Query, (capture, status): &(&CaptureChange, String)| {
        query
            .bind(capture.id.job.to_string())
            .bind(i64::from(capture.id.index))
            .bind(status.clone())
            .bind(capture.log.as_ref().map(encode_log))
            .bind(capture.dispatch_state.as_ref().map(to_json))
            .bind(i64::from(capture.obligation))
            .bind(capture.apm_deadline.map(|time| time.0))
    };
    update_in_batches(db, &columns, update, &rows, bind_row).await
}

/// Adds a warning if the database has fewer artifacts than the host uploaded.
async fn serialize_status(db: &mut Connection, capture: &CaptureChange) -> Result<String> {
    let Some(expected_count) = capture.expected_file_count else {
        return Ok(to_json(&capture.status));
    };
    let count = query_scalar::<_, i64>(
        "SELECT COUNT(*) FROM artifacts WHERE job = $1 AND number = $2 AND listed = 1",
    );
    let count = count.bind(capture.id.job.to_string()).bind(i64::from(capture.id.index));
    let (stored_count, mut status) = (count.fetch_one(db).await?, capture.status.clone());
    if stored_count < expected_count.into() {
        status.warnings.push(format!(
            "the database has {stored_count} of the {expected_count} files that the host \
             uploaded; the others are lost, as after a restore from an older backup"
        ));
    }
    Ok(to_json(&status))
}

/// Runs `update` with `rows` as the table `given`. Rows are batched to save round trips, in only
/// three batch sizes so that the prepared statements stay cached.
async fn update_in_batches<T>(
    db: &mut Connection,
    columns: &[&str],
    update: &str,
    mut rows: &[T],
    bind_row: impl Fn(Query, &T) -> Query,
) -> Result<()> {
    while let Some(batch_size) = [32, 8, 1].into_iter().find(|&batch_size| batch_size <= rows.len())
    {
        let placeholders: Vec<String> =
            (1..=batch_size * columns.len()).map(|index| format!("${index}")).collect();
        let values: Vec<String> =
            placeholders.chunks(columns.len()).map(|row| row.join(",")).collect();
        let (columns, values) = (columns.join(","), values.join("),("));
        let sql = format!("WITH given ({columns}) AS (VALUES ({values})) {update}");
        let (batch, rest) = rows.split_at(batch_size);
        batch.iter().fold(query(AssertSqlSafe(sql)), &bind_row).execute(&mut *db).await?;
        rows = rest;
    }
    Ok(())
}

pub async fn load_hosts(store: &Store) -> Result<Vec<HostRow>> {
    fetch_readable_rows(store.reader_pool(), query(SELECT_HOSTS_SQL), "name", decode_host_row).await
}

pub async fn load_host(store: &Store, name: &HostName) -> Result<Option<HostRow>> {
    let select =
        query(AssertSqlSafe(format!("{SELECT_HOSTS_SQL} WHERE name = $1"))).bind(name.as_str());
    Ok(select.try_map(decode_host_row).fetch_optional(store.reader_pool()).await?)
}

fn decode_host_row(row: AnyRow) -> sqlx::Result<HostRow> {
    let remove_after: Option<i64> = row.try_get("forget_after")?;
    // Unreadable JSON falls back to defaults, because the next heartbeat resends all of it.
    let status = HostStatus {
        online: row.get_bool("online")?,
        conflict: row.get_bool("conflict")?,
        last_seen: row.get_optional_time("last_seen")?,
        host_info: row.get_json("profile").unwrap_or_default(),
        apm: row.get_json("apm").unwrap_or_default(),
        incarnations: row.get_json("memory").unwrap_or_default(),
    };
    Ok(HostRow {
        name: row.get_parsed("name")?,
        secret: Secret::new(row.try_get::<String, _>("secret")?),
        enrolled_at: row.get_time("enrolled_at")?,
        remove_after: remove_after.map(|millis| DurationMs::from_millis(millis.unsigned_abs())),
        status,
    })
}

pub async fn load_enrollment_times(store: &Store) -> Result<BTreeMap<HostName, Timestamp>> {
    let select = query("SELECT name, enrolled_at FROM hosts");
    let decode = |row: AnyRow| Ok((row.get_parsed("name")?, row.get_time("enrolled_at")?));
    Ok(fetch_readable_rows(store.reader_pool(), select, "name", decode)
        .await?
        .into_iter()
        .collect())
}

pub async fn load_state_checksum(store: &Store) -> Result<StateChecksum> {
    let (host_count, sum_of_enrollment_times, obligation_count) = sqlx::query_as(
        "SELECT COUNT(*), CAST(COALESCE(SUM(enrolled_at), 0) AS BIGINT),
             (SELECT COUNT(*) FROM captures WHERE obligation = 1)
         FROM hosts",
    )
    .fetch_one(store.reader_pool())
    .await?;
    Ok(StateChecksum { host_count, sum_of_enrollment_times, obligation_count })
}

pub async fn list_waived_captures(store: &Store) -> Result<Vec<CaptureId>> {
    let select = query("SELECT job, number FROM captures WHERE excused = 1");
    fetch_readable_rows(store.reader_pool(), select, "job", |row| decode_capture_id(&row)).await
}

/// Lists the jobs that have not ended, each with its revision.
pub async fn list_active_jobs(store: &Store) -> Result<Vec<(JobId, u64)>> {
    let select = query("SELECT id, revision FROM jobs WHERE ended_at IS NULL");
    let decode = |row: AnyRow| Ok((row.get_parsed("id")?, row.get_u64("revision")?));
    fetch_readable_rows(store.reader_pool(), select, "id", decode).await
}

pub async fn list_jobs_with_obligations(store: &Store) -> Result<BTreeSet<JobId>> {
    // With DISTINCT, SQLite would scan the whole `captures` table.
    let select = query("SELECT job FROM captures WHERE obligation = 1");
    let jobs = fetch_readable_rows(store.reader_pool(), select, "job", |row| row.get_parsed("job"))
        .await?;
    Ok(jobs.into_iter().collect())
}

pub async fn load_job(store: &Store, id: JobId) -> Result<Option<JobRow>> {
    let decode_job_row = |row: AnyRow| {
        let control = JobControl {
            revision: row.get_u64("revision")?,
            duration: row.get_duration("duration")?,
            paused: row.get_bool("paused")?,
            tool_commands: row.get_json("cues")?,
            snapshots: row.get_u64("snapshots")?.try_into().unwrap_or(u32::MAX),
            stopped: row.get_bool("stopped")?,
        };
        let progress = JobProgress {
            state: row.get_parsed("state")?,
            counts: row.get_json("counts").unwrap_or_default(),
            ended_at: row.get_optional_time("ended_at")?,
            dispatch_state: row.get_json::<Option<JobDispatchState>>("memory")?.unwrap_or_default(),
        };
        Ok(JobRow {
            id,
            created_at: row.get_time("created_at")?,
            spec: row.get_json("spec")?,
            control,
            progress,
        })
    };
    let select = query(
        "SELECT created_at, spec, revision, duration, paused, cues, snapshots, stopped, state,
             counts, ended_at, memory
         FROM jobs WHERE id = $1",
    );
    Ok(select
        .bind(id.to_string())
        .try_map(decode_job_row)
        .fetch_optional(store.reader_pool())
        .await?)
}

/// Loads at least those captures of `job` that have not ended or have an open obligation.
pub async fn load_unsettled_captures(store: &Store, job: &JobRow) -> Result<Vec<CaptureRow>> {
    let condition = match job.progress.ended_at {
        None => "",
        Some(_) => "AND obligation = 1",
    };
    let select = query(AssertSqlSafe(format!("{SELECT_CAPTURES_SQL} WHERE job = $1 {condition}")));
    fetch_readable_rows(
        store.reader_pool(),
        select.bind(job.id.to_string()),
        "job",
        decode_capture_row,
    )
    .await
}

/// Derives an active job's counts from `captures`, its readable rows, because the stored counts
/// may include a change whose row was rejected. An unreadable row counts as failed, so that the
/// job can end.
pub async fn recount_captures(
    store: &Store,
    job: &mut JobRow,
    captures: &[CaptureRow],
) -> Result<()> {
    let row_count = query_scalar("SELECT COUNT(*) FROM captures WHERE job = $1");
    let row_count: i64 = row_count.bind(job.id.to_string()).fetch_one(store.reader_pool()).await?;
    let unreadable_count = (row_count as u32).saturating_sub(captures.len() as u32);
    let statuses = || captures.iter().map(|capture| &capture.status);
    let count_in_state = |state| statuses().filter(|status| status.state == state).count() as u32;
    let unreadable_apm_count = if job.spec.suspends_apm { unreadable_count } else { 0 };
    job.progress.counts = CaptureCounts {
        pending: count_in_state(CaptureState::Pending),
        running: count_in_state(CaptureState::Running),
        succeeded: count_in_state(CaptureState::Succeeded),
        failed: count_in_state(CaptureState::Failed) + unreadable_count,
        cancelled: count_in_state(CaptureState::Cancelled),
        apm_unrestored_count: statuses().filter(|status| status.apm.may_be_off()).count() as u32
            + unreadable_apm_count,
    };
    Ok(())
}

pub async fn load_capture(store: &Store, id: CaptureId) -> Result<Option<CaptureRow>> {
    let select =
        query(AssertSqlSafe(format!("{SELECT_CAPTURES_SQL} WHERE job = $1 AND number = $2")));
    let select = select.bind(id.job.to_string()).bind(i64::from(id.index));
    let row = select.try_map(decode_capture_row).fetch_optional(store.reader_pool()).await;
    Ok(skip_unreadable_row(row.map_err(StoreError::from), format_args!("capture {id}"))?.flatten())
}

fn decode_capture_row(row: AnyRow) -> sqlx::Result<CaptureRow> {
    Ok(CaptureRow {
        id: decode_capture_id(&row)?,
        host: row.get_parsed("host")?,
        app: row.get_json("app")?,
        status: row.get_json("status")?,
        dispatch_state: row.get_json("memory")?,
        obligation: row.get_bool("obligation")?,
        is_waived: row.get_bool("excused")?,
    })
}

fn decode_capture_id(row: &AnyRow) -> sqlx::Result<CaptureId> {
    let index = row.get_u64("number")?.try_into().map_err(sqlx::Error::decode)?;
    Ok(CaptureId { job: row.get_parsed("job")?, index })
}
