//! Implements [`EngineIo`] with the SQL store, the queue and the system clocks.

use std::collections::{BTreeMap, BTreeSet};

use fleetcap_common::queue::Address;
use fleetcap_protocol::{
    model::{CaptureId, HostName, JobId, Timestamp},
    wire::ControllerMessage,
};
use tokio::{sync::mpsc, time::Instant};

use super::{
    core::{Engine, Now, OutgoingMessages, Tick},
    delivery::SendBatch,
    encryption::Encryption,
    metrics::EngineMetrics,
    step::EngineIo,
};
use crate::{
    messaging::ChangeNotifier,
    model::engine::{
        CaptureRow, Changes, HostChange, HostRow, JobChange, JobRow, RejectedRows, StateChecksum,
    },
    outbox::EventPublisher,
    store::{
        self, Store,
        engine::{self as queries, CommitError, LeaderTerm},
    },
};

pub(super) struct ProductionIo<'a> {
    pub store: &'a Store,
    pub publisher: &'a EventPublisher,
    pub notifier: &'a ChangeNotifier,
    pub metrics: &'a EngineMetrics,
    pub term: LeaderTerm,
    /// The instant of `Tick(0)`.
    pub tick_origin: Instant,
    pub encryption: Encryption,
    /// The hosts that were logged as offline.
    pub offline_hosts: BTreeSet<HostName>,
    pub batch_sender: mpsc::Sender<SendBatch>,
}

impl EngineIo for ProductionIo<'_> {
    fn read_clock(&self) -> Now {
        Now { wall_time: Timestamp::now(), tick: Tick(0) + self.tick_origin.elapsed().into() }
    }

    async fn load_hosts(&self) -> store::Result<Vec<HostRow>> {
        queries::load_hosts(self.store).await
    }

    async fn load_host(&self, name: &HostName) -> store::Result<Option<HostRow>> {
        queries::load_host(self.store, name).await
    }

    async fn load_enrollment_times(&self) -> store::Result<BTreeMap<HostName, Timestamp>> {
        queries::load_enrollment_times(self.store).await
    }

    async fn load_state_checksum(&self) -> store::Result<StateChecksum> {
        queries::load_state_checksum(self.store).await
    }

    async fn list_waived_captures(&self) -> store::Result<Vec<CaptureId>> {
        queries::list_waived_captures(self.store).await
    }

    async fn list_active_jobs(&self) -> store::Result<Vec<(JobId, u64)>> {
        queries::list_active_jobs(self.store).await
    }

    async fn list_jobs_with_obligations(&self) -> store::Result<BTreeSet<JobId>> {
        queries::list_jobs_with_obligations(self.store).await
    }

    async fn load_job(&self, id: JobId) -> store::Result<Option<JobRow>> {
        queries::load_job(self.store, id).await
    }

    async fn load_unsettled_captures(&self, job: &JobRow) -> store::Result<Vec<CaptureRow>> {
        queries::load_unsettled_captures(self.store, job).await
    }

    async fn recount_captures(
        &self,
        job: &mut JobRow,
        captures: &[CaptureRow],
    ) -> store::Result<()> {
        queries::recount_captures(self.store, job, captures).await
    }

    async fn load_capture(&self, id: CaptureId) -> store::Result<Option<CaptureRow>> {
        queries::load_capture(self.store, id).await
    }

    async fn commit(&mut self, changes: &mut Changes) -> Result<RejectedRows, CommitError> {
        let started_at = Instant::now();
        let committed =
            self.term.commit(self.store, changes, self.publisher, Timestamp::now()).await;
        let rejected = committed.inspect_err(|_| self.metrics.commits_failed.increment(1))?;
        if !rejected.is_empty() {
            self.metrics.commits_failed.increment(1);
            changes.jobs.retain(|job| !rejected.jobs.contains(&job.id));
            changes.captures.retain(|capture| !rejected.captures.contains(&capture.id));
        }
        self.metrics.record_commit(changes, started_at.elapsed());
        self.log_changes(changes);
        Ok(rejected)
    }

    fn publish_commit(&mut self, engine: &Engine, changes: &Changes, outgoing: OutgoingMessages) {
        self.send_messages(engine, outgoing);
        changes.jobs.iter().for_each(|job| self.notifier.notify_job_progressed(job.id));
        self.metrics.hosts_waiting.set(engine.count_waiting_hosts() as f64);
    }

    /// Saves the flags of hosts that began to encrypt, and deletes their streams of plaintext.
    async fn save_encryption_flags(&mut self) -> store::Result<()> {
        let retired_hosts = self.encryption.save_flags(self.store).await?;
        if !retired_hosts.is_empty() {
            let _ = self
                .batch_sender
                .try_send(SendBatch { retired_hosts, messages_by_job: Vec::new() });
        }
        Ok(())
    }

    async fn load_encryption_flags(&mut self) -> store::Result<()> {
        self.encryption.load_flags(self.store).await
    }

    async fn load_encryption_flag(&mut self, host: &HostName) -> store::Result<()> {
        self.encryption.load_flag(self.store, host).await
    }

    async fn repair_encryption_flags(&mut self, engine: &Engine) -> store::Result<()> {
        self.encryption.repair_flags(self.store, engine).await
    }
}

impl ProductionIo<'_> {
    fn log_changes(&mut self, changes: &Changes) {
        for JobChange { id, progress, final_duration } in &changes.jobs {
            let Some(duration) = final_duration else { continue };
            tracing::info!(
                job = %id,
                state = %progress.state,
                succeeded = progress.counts.succeeded,
                failed = progress.counts.failed,
                duration_ms = duration.as_millis(),
                "job ended"
            );
        }
        for HostChange { name, status, .. } in &changes.hosts {
            if status.online && self.offline_hosts.remove(name) {
                tracing::info!(host = %name, "host is online again");
            } else if !status.online && self.offline_hosts.insert(name.clone()) {
                tracing::info!(host = %name, "host is offline");
            }
        }
        for host in &changes.expired_hosts {
            self.offline_hosts.remove(&host.name);
        }
    }

    fn send_messages(&self, engine: &Engine, outgoing: OutgoingMessages) {
        let seal_message = |(host, message): &(HostName, ControllerMessage)| {
            let sealed = self.encryption.seal_message(engine.get_host_key(host)?, message);
            Some((Address::Host(host.clone()), sealed))
        };
        let get_job_id = |(_, message): &(HostName, ControllerMessage)| match message {
            ControllerMessage::Capture(desired) => Some(desired.capture.job),
            _ => None,
        };
        let by_job =
            outgoing.messages.chunk_by(|left, right| get_job_id(left) == get_job_id(right));
        let messages_by_job =
            by_job.map(|messages| messages.iter().filter_map(seal_message).collect()).collect();
        let (message_count, retired_hosts) = (outgoing.messages.len(), outgoing.retired_hosts);
        if message_count + retired_hosts.len() > 0
            && self.batch_sender.try_send(SendBatch { retired_hosts, messages_by_job }).is_err()
        {
            self.metrics.messages_lost.increment(message_count as u64);
        }
    }
}
