//! Change notifications between the service and the engine, in one process or across controllers.
//!
//! Invariant: a notification carries no state, and only makes its receiver reread the database.
//! Notifications therefore need no authentication and may be lost: every receiver also polls.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use fleetcap_common::queue::{Address, QueueError, SharedQueue};
use fleetcap_protocol::{
    model::{HostName, JobId},
    wire::{HostKey, QueryKind, QueryResult},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use super::{consume_stream, host_queries::HostQueryClient};
use crate::store::Store;

/// The capacity of each set in a `ChangeSet`. Further changes are dropped until it is taken.
const MAX_PENDING_CHANGES: usize = 10_000;
const MAX_NOTIFICATION_BYTES: usize = 4 << 20;
/// The minimum interval between processing two batches of other controllers' notifications.
const MIN_NOTIFICATION_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct ChangeNotifier(Arc<NotifierState>);

struct NotifierState {
    queue: SharedQueue,
    /// Distinguishes this controller's notifications from those of other controllers.
    controller_id: u64,
    engine_changes: PendingChanges,
    peer_changes: PendingChanges,
    watchers: Mutex<HashMap<JobId, watch::Sender<()>>>,
    host_queries: HostQueryClient,
}

impl ChangeNotifier {
    pub fn new(queue: SharedQueue, store: Store) -> Self {
        Self(Arc::new(NotifierState {
            host_queries: HostQueryClient::new(queue.clone(), store),
            queue,
            controller_id: fastrand::u64(..1 << 53),
            engine_changes: PendingChanges::default(),
            peer_changes: PendingChanges::default(),
            watchers: Mutex::default(),
        }))
    }

    /// Exchanges notifications and receives query responses until `shutdown` is cancelled.
    pub async fn run(&self, shutdown: CancellationToken) {
        tokio::select! {
            () = shutdown.cancelled() => {}
            _ = self.0.host_queries.receive_responses() => {}
            _ = self.receive_notifications() => {}
            _ = self.publish_notifications() => {}
        }
    }

    /// Must be called after committing a job, or a job change that the engine must act on.
    pub fn notify_job_changed(&self, job: JobId) {
        self.0.engine_changes.update_changes(|changes| changes.add_job(job));
        self.0.peer_changes.update_changes(|changes| changes.add_job(job));
        self.wake_watchers(job);
    }

    /// Must be called after committing a host's enrollment or removal, or waiving its obligations.
    pub fn notify_host_changed(&self, host: HostName) {
        self.0.engine_changes.update_changes(|changes| changes.add_host(host.clone()));
        self.0.peer_changes.update_changes(|changes| changes.add_host(host));
    }

    /// Must be called after committing a change that only the job's watchers need to see.
    pub fn notify_job_progressed(&self, job: JobId) {
        self.0.peer_changes.update_changes(|changes| insert_bounded(&mut changes.progressed, job));
        self.wake_watchers(job);
    }

    /// Subscribes to changes of `job`. Call this before reading the job, so that none is missed.
    pub fn watch_job(&self, job: JobId) -> JobWatch {
        let changes = self.0.watchers.lock().entry(job).or_default().subscribe();
        JobWatch { notifier: self.clone(), job, changes }
    }

    /// Queries `hosts`. The result omits those that do not respond within `query_timeout`.
    pub async fn query_hosts(
        &self,
        hosts: Vec<HostKey>,
        query_kind: QueryKind,
        query_timeout: Duration,
    ) -> BTreeMap<HostName, QueryResult> {
        self.0.host_queries.query_hosts(hosts, query_kind, query_timeout).await
    }

    /// Returns whether the last read from the queue succeeded.
    pub fn is_queue_up(&self) -> bool {
        self.0.host_queries.is_queue_up()
    }

    /// Waits for changes that the engine must act on. This method is cancel-safe.
    pub async fn wait_for_changes(&self) -> ChangeSet {
        self.0.engine_changes.take_changes().await
    }

    fn wake_watchers(&self, job: JobId) {
        if let Some(watchers) = self.0.watchers.lock().get(&job) {
            watchers.send_replace(());
        }
    }

    async fn receive_notifications(&self) -> ! {
        let handle_batch = |received: Result<Vec<Bytes>, QueueError>| {
            let messages = received.unwrap_or_default();
            let within_limit =
                messages.iter().filter(|message| message.len() <= MAX_NOTIFICATION_BYTES);
            let parsed = within_limit.filter_map(|text| serde_json::from_slice(text).ok());
            for (_, peer_changes) in parsed
                .filter(|(sender_id, _): &(u64, ChangeSet)| *sender_id != self.0.controller_id)
            {
                peer_changes
                    .jobs
                    .iter()
                    .chain(&peer_changes.progressed)
                    .for_each(|&job| self.wake_watchers(job));
                self.0.engine_changes.update_changes(|changes| {
                    peer_changes.jobs.into_iter().for_each(|job| changes.add_job(job));
                    peer_changes.hosts.into_iter().for_each(|host| changes.add_host(host));
                });
            }
            sleep(MIN_NOTIFICATION_INTERVAL)
        };
        consume_stream(&*self.0.queue, Address::Controllers, handle_batch).await
    }

    async fn publish_notifications(&self) -> ! {
        loop {
            let changes = self.0.peer_changes.take_changes().await;
            let text = serde_json::to_vec(&(self.0.controller_id, changes))
                .expect("a ChangeSet is serializable");
            let _ = self.0.queue.send(vec![(Address::Controllers, text.into())]).await;
        }
    }
}

/// Wakes a long poll. Wake-ups may be spurious, and those from other controllers may be lost.
pub struct JobWatch {
    notifier: ChangeNotifier,
    job: JobId,
    changes: watch::Receiver<()>,
}

impl JobWatch {
    /// Returns once the job may have changed since the watch was created or this last returned.
    pub async fn changed(&mut self) {
        // The sender lives as long as any watch does.
        let _ = self.changes.changed().await;
    }
}

impl Drop for JobWatch {
    fn drop(&mut self) {
        let mut watchers = self.notifier.0.watchers.lock();
        // Drop the receiver under the lock, so that one of two concurrent drops sees no receivers.
        self.changes = watch::channel(()).1;
        if watchers.get(&self.job).is_some_and(watch::Sender::is_closed) {
            watchers.remove(&self.job);
        }
    }
}

/// The jobs and hosts that may have changed in the database.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ChangeSet {
    pub jobs: BTreeSet<JobId>,
    pub hosts: BTreeSet<HostName>,
    progressed: BTreeSet<JobId>,
}

impl ChangeSet {
    fn add_job(&mut self, job: JobId) {
        insert_bounded(&mut self.jobs, job);
    }

    fn add_host(&mut self, host: HostName) {
        insert_bounded(&mut self.hosts, host);
    }
}

fn insert_bounded<T: Ord>(changes: &mut BTreeSet<T>, key: T) {
    if changes.len() < MAX_PENDING_CHANGES {
        changes.insert(key);
    }
}

/// Accumulates changes until the single consumer takes them, so that a burst costs one read.
#[derive(Default)]
struct PendingChanges {
    changes: Mutex<ChangeSet>,
    notify: Notify,
}

impl PendingChanges {
    fn update_changes(&self, update: impl FnOnce(&mut ChangeSet)) {
        update(&mut self.changes.lock());
        self.notify.notify_one();
    }

    async fn take_changes(&self) -> ChangeSet {
        loop {
            let changes = std::mem::take(&mut *self.changes.lock());
            if changes != ChangeSet::default() {
                return changes;
            }
            self.notify.notified().await;
        }
    }
}
