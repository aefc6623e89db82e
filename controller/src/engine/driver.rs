//! The leader's event loop: waits for reports, notifications and timers, and runs a step for each.
//!
//! Invariant: the loop that drives the core never waits for the queue, so jobs end without it.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::bail;
use bytes::Bytes;
use fleetcap_common::{
    backoff::Backoff,
    queue::{Address, Queue, QueueError, SharedQueue},
};
use fleetcap_protocol::{
    model::HostName,
    wire::{Envelope, StatusReport},
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{
    Settings,
    delivery::{MAX_QUEUED_BATCHES, deliver_batches},
    encryption::Encryption,
    metrics::EngineMetrics,
    production_io::ProductionIo,
    step::{EngineIo, Stepper},
};
use crate::{
    messaging::{ChangeNotifier, ChangeSet, consume_stream},
    outbox::EventPublisher,
    store::{
        Store,
        engine::{CommitError, LeaderLock, LeaderTerm},
    },
};

/// The maximum number of report batches per commit. A `stop` waits for the commit in progress.
const MAX_REPORT_BATCHES: usize = 4;
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));

type ReceiveResult = Result<Vec<Bytes>, QueueError>;

/// Runs the engine whenever this controller is the leader, until `shutdown`.
pub async fn run(
    store: Store,
    publisher: Arc<EventPublisher>,
    notifier: ChangeNotifier,
    queue: SharedQueue,
    settings: Settings,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let metrics = EngineMetrics::new();
    let mut backoff = RETRY_BACKOFF;
    loop {
        let leader_task = run_as_leader(&store, &publisher, &notifier, &*queue, settings, &metrics);
        let result = shutdown.run_until_cancelled(leader_task).await;
        metrics.leader.set(0);
        store.is_engine_blocked.store(false, Ordering::Relaxed);
        metrics.hosts_waiting.set(0);
        match result {
            None => return Ok(()),
            Some(Err(CommitError::LeadershipLost)) if !store.is_postgres() => {
                bail!("another controller uses this `data_dir`; to run several, set `database_url`")
            }
            Some(Err(error)) => tracing::warn!("cannot run the engine, and will retry: {error}"),
        }
        shutdown.run_until_cancelled(backoff.wait()).await;
    }
}

async fn run_as_leader(
    store: &Store,
    publisher: &EventPublisher,
    notifier: &ChangeNotifier,
    queue: &dyn Queue,
    settings: Settings,
    metrics: &EngineMetrics,
) -> Result<!, CommitError> {
    let mut lock = LeaderLock::acquire(store).await?;
    let (report_sender, report_receiver) = mpsc::channel(MAX_REPORT_BATCHES);
    let (batch_sender, batch_receiver) = mpsc::channel(MAX_QUEUED_BATCHES);
    let drive = async {
        let term = LeaderTerm::begin(store).await?;
        let (tick_origin, encryption) = (Instant::now(), Encryption::default());
        let mut io = ProductionIo {
            store,
            publisher,
            notifier,
            metrics,
            term,
            tick_origin,
            encryption,
            offline_hosts: Default::default(),
            batch_sender,
        };
        let stepper = Stepper::load(settings, &mut io).await?;
        tracing::debug!("this controller runs the engine");
        metrics.leader.set(1);
        Driver { io, stepper, is_disconnected: true }.run_loop(report_receiver).await
    };
    let forward = |received| async { _ = report_sender.send(received).await };
    tokio::select! {
        result = drive => result,
        Err(lock_error) = lock.keep_alive() => Err(lock_error.into()),
        never = consume_stream(queue, Address::Reports, forward) => never,
        never = deliver_batches(queue, batch_receiver, metrics) => never,
    }
}

struct Driver<'a> {
    io: ProductionIo<'a>,
    stepper: Stepper,
    /// The subscription to reports has not started, or has failed.
    is_disconnected: bool,
}

impl Driver<'_> {
    async fn run_loop(
        &mut self,
        mut report_receiver: mpsc::Receiver<ReceiveResult>,
    ) -> Result<!, CommitError> {
        let (mut backoff, mut received) = (RETRY_BACKOFF, Vec::new());
        loop {
            let wait_duration = self.stepper.get_next_wake_time().since(self.io.read_clock().tick);
            let mut notifications = ChangeSet::default();
            tokio::select! {
                _ = report_receiver.recv_many(&mut received, MAX_REPORT_BATCHES) => {}
                change_set = self.io.notifier.wait_for_changes() => notifications = change_set,
                () = sleep(wait_duration.into()) => {}
            }
            received.drain(..).for_each(|batch| self.ingest_batch(batch));
            if self.io.read_clock().tick < self.stepper.get_retry_time() {
                continue;
            }
            let result = self.stepper.run_step(&mut self.io, notifications).await;
            self.io.store.is_engine_blocked.store(result.is_err(), Ordering::Relaxed);
            match result {
                Ok(()) => backoff.reset(),
                Err(CommitError::LeadershipLost) => return Err(CommitError::LeadershipLost),
                Err(error) => {
                    tracing::warn!("the engine cannot use the database, and will retry: {error}");
                    let retry_at = self.io.read_clock().tick + backoff.next_delay().into();
                    self.stepper.schedule_retry(retry_at);
                }
            }
        }
    }

    fn ingest_batch(&mut self, received: ReceiveResult) {
        let was_disconnected = std::mem::replace(&mut self.is_disconnected, received.is_err());
        let Ok(messages) = received else { return self.stepper.engine.record_queue_failure() };
        let now = self.io.read_clock();
        // An empty read does not prove health: a full queue is readable, but not writable.
        if was_disconnected || !messages.is_empty() {
            self.stepper.engine.record_queue_activity(now);
        }
        for sealed in messages.iter().filter(|sealed| !sealed.is_empty()) {
            let Some((host, report)) = self.open_report(sealed) else {
                self.io.metrics.reports_rejected.increment(1);
                continue;
            };
            self.io.metrics.reports.increment(1);
            self.stepper.engine.ingest_report(&host, report, now);
        }
    }

    fn open_report(&mut self, sealed: &[u8]) -> Option<(HostName, StatusReport)> {
        let envelope = Envelope::parse(sealed).ok()?;
        let key = self.stepper.engine.get_host_key(&envelope.host)?;
        let opened = self.io.encryption.open_report(key, &envelope);
        let log_error =
            |error: &_| tracing::debug!("dropped a report from {}: {error}", envelope.host);
        let report = opened.inspect_err(log_error).ok()?;
        Some((envelope.host, report))
    }
}
