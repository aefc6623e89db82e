//! Runs the core one step at a time: loads rows, commits the changes, then publishes the messages.
//!
//! All I/O and clock reads go through [`EngineIo`], so the simulation runs this code too.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::ready,
};

use fleetcap_protocol::model::{CaptureId, DurationMs, HostName, JobId, Timestamp};

use super::{
    Settings,
    core::{Engine, Now, OutgoingMessages, Tick},
};
use crate::{
    messaging::ChangeSet,
    model::engine::{CaptureRow, Changes, HostRow, JobRow, RejectedRows, StateChecksum},
    store::{self, engine::CommitError, skip_unreadable_row},
};

/// The maximum time that a database change goes unnoticed if its notification is lost.
const RESYNC_INTERVAL: DurationMs = DurationMs::from_secs(2);

/// The future of a database operation that returns `T`.
pub trait DatabaseFuture<T>: Future<Output = store::Result<T>> + Send {}

impl<T, F: Future<Output = store::Result<T>> + Send> DatabaseFuture<T> for F {}

/// The clock, database and queue of one leader term. The encryption methods do nothing by default.
pub trait EngineIo {
    fn read_clock(&self) -> Now;

    fn load_hosts(&self) -> impl DatabaseFuture<Vec<HostRow>>;
    fn load_host(&self, name: &HostName) -> impl DatabaseFuture<Option<HostRow>>;
    fn load_enrollment_times(&self) -> impl DatabaseFuture<BTreeMap<HostName, Timestamp>>;
    fn load_state_checksum(&self) -> impl DatabaseFuture<StateChecksum>;
    fn list_waived_captures(&self) -> impl DatabaseFuture<Vec<CaptureId>>;
    /// Lists the jobs that have not ended, each with its revision.
    fn list_active_jobs(&self) -> impl DatabaseFuture<Vec<(JobId, u64)>>;
    fn list_jobs_with_obligations(&self) -> impl DatabaseFuture<BTreeSet<JobId>>;
    fn load_job(&self, id: JobId) -> impl DatabaseFuture<Option<JobRow>>;
    /// Loads at least those captures of `job` that have not ended or have an open obligation.
    fn load_unsettled_captures(&self, job: &JobRow) -> impl DatabaseFuture<Vec<CaptureRow>>;
    /// Derives `job`'s counts from `captures`, in case a row was rejected or is unreadable.
    fn recount_captures(
        &self,
        job: &mut JobRow,
        captures: &[CaptureRow],
    ) -> impl DatabaseFuture<()>;
    fn load_capture(&self, id: CaptureId) -> impl DatabaseFuture<Option<CaptureRow>>;

    /// Returns the rows that the database rejected, and removes the rejected jobs and captures
    /// from `changes`.
    fn commit(
        &mut self,
        changes: &mut Changes,
    ) -> impl Future<Output = Result<RejectedRows, CommitError>> + Send;

    /// Sends `outgoing` and announces the committed `changes`. It must not wait for the queue.
    fn publish_commit(&mut self, engine: &Engine, changes: &Changes, outgoing: OutgoingMessages);

    fn save_encryption_flags(&mut self) -> impl DatabaseFuture<()> {
        ready(Ok(()))
    }

    fn load_encryption_flags(&mut self) -> impl DatabaseFuture<()> {
        ready(Ok(()))
    }

    fn load_encryption_flag(&mut self, _host: &HostName) -> impl DatabaseFuture<()> {
        ready(Ok(()))
    }

    fn repair_encryption_flags(&mut self, _engine: &Engine) -> impl DatabaseFuture<()> {
        ready(Ok(()))
    }
}

/// The core, with the schedule of its resyncs and retries.
pub struct Stepper {
    pub engine: Engine,
    resync_at: Tick,
    retry_at: Tick,
}

impl Stepper {
    /// Creates the core, and loads the hosts and the unsettled jobs into it.
    pub async fn load(settings: Settings, io: &mut impl EngineIo) -> store::Result<Self> {
        let now = io.read_clock();
        let engine = Engine::new(settings, now);
        let mut stepper = Self { engine, resync_at: now.tick, retry_at: now.tick };
        stepper.load_initial_state(io).await?;
        stepper.resync_at = io.read_clock().tick + RESYNC_INTERVAL;
        Ok(stepper)
    }

    pub fn get_next_wake_time(&self) -> Tick {
        self.engine.get_next_wake_time().min(self.resync_at).max(self.retry_at)
    }

    pub fn get_resync_time(&self) -> Tick {
        self.resync_at
    }

    /// Returns the time before which [`Stepper::run_step`] must not be called.
    pub fn get_retry_time(&self) -> Tick {
        self.retry_at
    }

    /// Postpones the next step until `retry_at`, after a database error.
    pub fn schedule_retry(&mut self, retry_at: Tick) {
        // The resync compensates for the notifications that are dropped until then.
        (self.retry_at, self.resync_at) = (retry_at, retry_at);
    }

    /// Loads the rows in `notifications`, resyncs if that is due, and commits if that is due.
    pub async fn run_step(
        &mut self,
        io: &mut impl EngineIo,
        notifications: ChangeSet,
    ) -> Result<(), CommitError> {
        let now = io.read_clock().tick;
        let should_resync = now >= self.resync_at;
        if should_resync {
            self.resync_at = now + RESYNC_INTERVAL;
        }
        io.save_encryption_flags().await?;
        self.load_hosts(io, notifications.hosts).await?;
        for job in notifications.jobs {
            self.load_job(io, job, &[]).await?;
        }
        if should_resync {
            self.resync(io).await?;
        }
        let untracked_ids = Vec::from_iter(self.engine.list_untracked_captures());
        for job_captures in untracked_ids.chunk_by(|left, right| left.job == right.job) {
            self.load_job(io, job_captures[0].job, job_captures).await?;
        }
        self.engine.ingest_untracked_captures(io.read_clock());

        let Some(mut changes) = self.engine.poll_changes(io.read_clock()) else { return Ok(()) };
        let mut rejected = RejectedRows::default();
        if !changes.is_empty() {
            rejected = io.commit(&mut changes).await?;
        }
        let outgoing = self.engine.confirm_partial_commit(rejected);
        io.publish_commit(&self.engine, &changes, outgoing);
        let expired_hosts = changes.expired_hosts.into_iter().map(|host| host.name).collect();
        Ok(self.load_hosts(io, expired_hosts).await?)
    }

    async fn load_initial_state(&mut self, io: &mut impl EngineIo) -> store::Result<()> {
        for row in io.load_hosts().await? {
            self.engine.load_host(&row.name.clone(), Some(row), io.read_clock());
        }
        io.load_encryption_flags().await?;
        for job in io.list_jobs_with_obligations().await? {
            self.load_job(io, job, &[]).await?;
        }
        self.resync(io).await
    }

    /// Loads the database changes whose notifications were lost.
    async fn resync(&mut self, io: &mut impl EngineIo) -> store::Result<()> {
        let started_at = io.read_clock();
        let (stored, loaded) = (io.load_state_checksum().await?, self.engine.compute_checksum());
        if (stored.host_count, stored.sum_of_enrollment_times)
            != (loaded.host_count, loaded.sum_of_enrollment_times)
        {
            let enrollments = io.load_enrollment_times().await?;
            self.load_hosts(io, self.engine.list_differing_hosts(&enrollments)).await?;
        }
        io.repair_encryption_flags(&self.engine).await?;
        if stored.obligation_count != loaded.obligation_count {
            self.engine.load_waived_obligations(&io.list_waived_captures().await?, io.read_clock());
        }
        for (job, revision) in io.list_active_jobs().await? {
            if self.engine.get_job_revision(job) != Some(revision) {
                self.load_job(io, job, &[]).await?;
            }
        }
        self.engine.record_resync(started_at);
        Ok(())
    }

    async fn load_hosts(
        &mut self,
        io: &mut impl EngineIo,
        names: BTreeSet<HostName>,
    ) -> store::Result<()> {
        for name in names {
            let row = io.load_host(&name).await;
            io.load_encryption_flag(&name).await?;
            if let Some(row) = skip_unreadable_row(row, format_args!("name {name}"))? {
                self.engine.load_host(&name, row, io.read_clock());
            }
        }
        Ok(())
    }

    async fn load_job(
        &mut self,
        io: &mut impl EngineIo,
        id: JobId,
        untracked_ids: &[CaptureId],
    ) -> store::Result<()> {
        let is_loaded = self.engine.get_job_revision(id).is_some();
        let read = async {
            let Some(mut job) = io.load_job(id).await? else { return Ok(None) };
            let mut captures = Vec::new();
            if !is_loaded {
                captures = io.load_unsettled_captures(&job).await?;
                if job.progress.ended_at.is_none() {
                    io.recount_captures(&mut job, &captures).await?;
                }
            }
            for &capture_id in untracked_ids {
                captures.extend(io.load_capture(capture_id).await?);
            }
            Ok(Some((job, captures)))
        };
        let result = read.await;
        if let Some((job, captures)) =
            skip_unreadable_row(result, format_args!("job {id}"))?.flatten()
        {
            self.engine.load_job(job, captures, io.read_clock());
        }
        Ok(())
    }
}
