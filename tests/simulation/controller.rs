//! Runs the production engine core and `Stepper` against an in-memory database. `FakeIo` and
//! `FakeDatabase::commit` replace the engine's SQL. The other methods of `FakeDatabase` make the
//! writes that the service layer would make.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::ErrorKind,
};

use fleetcap_controller::{
    engine::{
        Settings,
        core::{Engine, Now, OutgoingMessages, Tick},
        step::{EngineIo, Stepper},
    },
    messaging::ChangeSet,
    model::{
        CaptureStatus, JobSpec,
        engine::{
            CaptureRow, Changes, HostRow, JobControl, JobProgress, JobRow, RejectedRows,
            StateChecksum,
        },
    },
    store::{
        engine::CommitError,
        {self},
    },
};
use fleetcap_protocol::{
    api::CaptureCounts,
    model::{CaptureId, DurationMs, HostName, JobId, JobState, Secret, Timestamp},
};
use futures_util::FutureExt;

const COMMIT_RETRY_DELAY: DurationMs = DurationMs::from_secs(1);

#[derive(Clone, Default)]
pub struct FakeDatabase {
    pub hosts: BTreeMap<HostName, HostRow>,
    pub jobs: BTreeMap<JobId, JobRow>,
    pub captures: BTreeMap<CaptureId, CaptureRow>,
    pub apm_due: BTreeMap<CaptureId, Option<Timestamp>>,
    pub logs: BTreeMap<CaptureId, String>,
    /// Whether the engine's commits fail.
    pub is_full: bool,
    pub commit_count: usize,
    /// The number of writes by the service layer. `Leader` wakes for a resync if it changes.
    write_count: u64,
    term: u64,
    job_count: u64,
}

impl FakeDatabase {
    /// Restores `backup` and stops its active jobs, as `controller restore` does.
    pub fn restore(&mut self, mut backup: Self) {
        for job in backup.jobs.values_mut().filter(|job| job.progress.ended_at.is_none()) {
            (job.control.stopped, job.control.revision) = (true, job.control.revision + 1_000_000);
        }
        *self = Self { job_count: self.job_count, write_count: self.write_count + 1, ..backup };
    }

    pub fn enroll_host(
        &mut self,
        name: &HostName,
        remove_after: Option<DurationMs>,
        now: Timestamp,
    ) {
        let (secret, status) = (Secret::new("key"), Default::default());
        let row = HostRow { name: name.clone(), secret, enrolled_at: now, remove_after, status };
        self.hosts.insert(name.clone(), row);
        self.write_count += 1;
    }

    pub fn remove_host(&mut self, host: &HostName) {
        self.waive_obligations(host);
        self.hosts.remove(host);
    }

    pub fn waive_obligations(&mut self, host: &HostName) {
        for row in self.captures.values_mut().filter(|row| row.host == *host && row.obligation) {
            (row.obligation, row.is_waived) = (false, true);
        }
        self.write_count += 1;
    }

    /// Inserts a job with one capture for each of `hosts`, in order.
    pub fn insert_job(
        &mut self,
        spec: JobSpec,
        duration: DurationMs,
        hosts: &[HostName],
        now: Timestamp,
    ) -> JobId {
        self.job_count += 1;
        let job = JobId::from_bits(self.job_count);
        for (index, host) in (0..).zip(hosts) {
            let (id, host, status) =
                (CaptureId { job, index }, host.clone(), CaptureStatus::new_waiting());
            let (obligation, is_waived) = (spec.suspends_apm, false);
            let row = CaptureRow {
                id,
                host,
                app: None,
                status,
                dispatch_state: None,
                obligation,
                is_waived,
            };
            self.captures.insert(id, row);
        }
        let control = JobControl {
            revision: 1,
            duration,
            paused: false,
            tool_commands: Default::default(),
            snapshots: 0,
            stopped: false,
        };
        let progress = JobProgress {
            state: JobState::Pending,
            counts: CaptureCounts { pending: hosts.len() as u32, ..CaptureCounts::default() },
            ended_at: None,
            dispatch_state: Default::default(),
        };
        self.jobs.insert(job, JobRow { id: job, created_at: now, spec, control, progress });
        self.write_count += 1;
        job
    }

    /// Applies `update` to the job's `JobControl`, unless the job has ended.
    pub fn update_job_control(&mut self, job: JobId, update: impl FnOnce(&mut JobControl)) {
        if let Some(job) = self.jobs.get_mut(&job).filter(|job| job.progress.ended_at.is_none()) {
            update(&mut job.control);
            job.control.revision += 1;
            self.write_count += 1;
        }
    }

    pub fn list_captures(&self, job: JobId) -> impl Iterator<Item = &CaptureRow> {
        let ids = CaptureId { job, index: 0 }..=CaptureId { job, index: u32::MAX };
        self.captures.range(ids).map(|(_, row)| row)
    }

    fn count_obligations(&self) -> i64 {
        self.captures.values().filter(|row| row.obligation).count() as i64
    }

    fn commit(&mut self, changes: &Changes) {
        self.commit_count += 1;
        for change in &changes.hosts {
            let row = self.hosts.get_mut(&change.name);
            if let Some(row) = row.filter(|row| row.enrolled_at == change.enrolled_at) {
                row.status = change.status.clone();
            }
        }
        for change in &changes.expired_hosts {
            if !self.captures.values().any(|row| row.host == change.name && row.obligation) {
                self.hosts.remove(&change.name);
            }
        }
        for change in &changes.jobs {
            self.jobs.get_mut(&change.id).unwrap().progress = change.progress.clone();
        }
        for change in &changes.captures {
            let row = self.captures.get_mut(&change.id).unwrap();
            row.is_waived &= row.dispatch_state.is_some();
            row.obligation = change.obligation && !row.is_waived;
            (row.status, row.dispatch_state) = (change.status.clone(), change.dispatch_state);
            self.apm_due.insert(change.id, change.apm_deadline);
            self.logs.extend(change.log.clone().map(|log| (change.id, log)));
        }
    }
}

pub struct Leader {
    pub stepper: Stepper,
    /// Enables `InjectedBug::SendBeforeCommit`: messages are sent although their commit failed.
    pub sends_before_commit: bool,
    term: u64,
    /// `FakeDatabase::write_count` at the last resync that left nothing to load.
    synced_write_count: u64,
}

impl Leader {
    pub fn elect(database: &mut FakeDatabase, settings: Settings, now: Now) -> Self {
        database.term += 1;
        let (term, outbox) = (database.term, OutgoingMessages::default());
        let mut io = FakeIo { database, term, now, sends_before_commit: false, outbox };
        let loaded = Stepper::load(settings, &mut io).now_or_never().expect("`FakeIo` never waits");
        let stepper = loaded.expect("`FakeIo` reads never fail");
        let mut leader = Self { stepper, sends_before_commit: false, term, synced_write_count: 0 };
        leader.record_resync(database);
        leader
    }

    /// Returns the next wake time. It ignores resyncs that have no new writes to find, for speed.
    pub fn get_next_wake_time(&self, database: &FakeDatabase) -> Tick {
        if self.synced_write_count == database.write_count {
            self.stepper.engine.get_next_wake_time().max(self.stepper.get_retry_time())
        } else {
            self.stepper.get_next_wake_time()
        }
    }

    /// Runs one step, and returns its messages. Returns `None` if a newer leader has taken over.
    pub fn run_step(
        &mut self,
        database: &mut FakeDatabase,
        notified_job: Option<JobId>,
        now: Now,
    ) -> Option<OutgoingMessages> {
        let outbox = OutgoingMessages::default();
        if now.tick < self.stepper.get_retry_time() {
            return Some(outbox);
        }
        let is_resync_due = now.tick >= self.stepper.get_resync_time();
        let mut notifications = ChangeSet::default();
        notifications.jobs.extend(notified_job);
        let Self { term, sends_before_commit, .. } = *self;
        let mut io = FakeIo { database, term, now, sends_before_commit, outbox };
        let result = self.stepper.run_step(&mut io, notifications).now_or_never();
        match result.expect("`FakeIo` never waits") {
            Ok(()) if is_resync_due => self.record_resync(io.database),
            Ok(()) => {}
            Err(CommitError::LeadershipLost) => return None,
            Err(CommitError::Database(_)) => {
                self.stepper.schedule_retry(now.tick + COMMIT_RETRY_DELAY)
            }
        }
        Some(io.outbox)
    }

    /// Updates `synced_write_count`, unless a waiver is left for a later resync.
    fn record_resync(&mut self, database: &FakeDatabase) {
        if self.synced_write_count != database.write_count
            && database.count_obligations()
                == self.stepper.engine.compute_checksum().obligation_count
        {
            self.synced_write_count = database.write_count;
        }
    }
}

/// The I/O of one step, during which the clock does not advance.
struct FakeIo<'a> {
    database: &'a mut FakeDatabase,
    term: u64,
    now: Now,
    sends_before_commit: bool,
    outbox: OutgoingMessages,
}

impl EngineIo for FakeIo<'_> {
    fn read_clock(&self) -> Now {
        self.now
    }

    async fn load_hosts(&self) -> store::Result<Vec<HostRow>> {
        Ok(self.database.hosts.values().cloned().collect())
    }

    async fn load_host(&self, name: &HostName) -> store::Result<Option<HostRow>> {
        Ok(self.database.hosts.get(name).cloned())
    }

    async fn load_enrollment_times(&self) -> store::Result<BTreeMap<HostName, Timestamp>> {
        Ok(self.database.hosts.values().map(|row| (row.name.clone(), row.enrolled_at)).collect())
    }

    async fn load_state_checksum(&self) -> store::Result<StateChecksum> {
        let hosts = &self.database.hosts;
        Ok(StateChecksum {
            host_count: hosts.len() as i64,
            sum_of_enrollment_times: hosts.values().map(|row| row.enrolled_at.0).sum(),
            obligation_count: self.database.count_obligations(),
        })
    }

    async fn list_waived_captures(&self) -> store::Result<Vec<CaptureId>> {
        Ok(self.database.captures.values().filter(|row| row.is_waived).map(|row| row.id).collect())
    }

    async fn list_active_jobs(&self) -> store::Result<Vec<(JobId, u64)>> {
        let jobs = self.database.jobs.values().filter(|job| job.progress.ended_at.is_none());
        Ok(jobs.map(|job| (job.id, job.control.revision)).collect())
    }

    async fn list_jobs_with_obligations(&self) -> store::Result<BTreeSet<JobId>> {
        let rows = self.database.captures.values().filter(|row| row.obligation);
        Ok(rows.map(|row| row.id.job).collect())
    }

    async fn load_job(&self, id: JobId) -> store::Result<Option<JobRow>> {
        Ok(self.database.jobs.get(&id).cloned())
    }

    async fn load_unsettled_captures(&self, job: &JobRow) -> store::Result<Vec<CaptureRow>> {
        let is_active = job.progress.ended_at.is_none();
        let rows = self.database.list_captures(job.id);
        Ok(rows.filter(|row| is_active || row.obligation).cloned().collect())
    }

    /// Keeps the stored counts, because `FakeDatabase` has no rejected or unreadable rows.
    async fn recount_captures(&self, _: &mut JobRow, _: &[CaptureRow]) -> store::Result<()> {
        Ok(())
    }

    async fn load_capture(&self, id: CaptureId) -> store::Result<Option<CaptureRow>> {
        Ok(self.database.captures.get(&id).cloned())
    }

    async fn commit(&mut self, changes: &mut Changes) -> Result<RejectedRows, CommitError> {
        if self.term != self.database.term {
            return Err(CommitError::LeadershipLost);
        } else if !self.database.is_full {
            self.database.commit(changes);
        } else if !self.sends_before_commit {
            return Err(sqlx::Error::Io(ErrorKind::StorageFull.into()).into());
        }
        Ok(RejectedRows::default())
    }

    fn publish_commit(&mut self, _: &Engine, _: &Changes, outbox: OutgoingMessages) {
        self.outbox = outbox;
    }
}

/// Returns the spec of a job that suspends APM and restarts no app.
pub fn build_default_spec() -> JobSpec {
    JobSpec {
        run_as: None,
        recipe: "trace".into(),
        params: Default::default(),
        stop_timeout: DurationMs::from_secs(10),
        snapshot_interval: None,
        ring: None,
        app_filter: None,
        start_timeout: DurationMs::from_secs(30),
        has_start_barrier: false,
        suspends_apm: true,
        max_concurrent_restarts: None,
        pauses_app: false,
        max_concurrent_pauses: None,
        can_snapshot: true,
        can_pause: true,
        start_limit: DurationMs::from_secs(60),
        end_limit: DurationMs::from_secs(60),
        max_duration: DurationMs::from_secs(3600),
    }
}
