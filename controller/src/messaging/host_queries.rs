//! Sends signed queries to hosts, retries them, and collects the responses.
//!
//! Invariant: a host that begins to encrypt during a query is not sent that query in plaintext again.

use std::{
    collections::{BTreeMap, HashMap},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bytes::Bytes;
use fleetcap_common::queue::{Address, QueueError, SharedQueue};
use fleetcap_protocol::{
    model::HostName,
    wire::{
        ControllerMessage, Envelope, HostKey, HostQuery, QueryKind, QueryResponse, QueryResult,
    },
};
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::timeout};

use super::consume_stream;
use crate::store::{self, Store, hosts};

const INITIAL_QUERY_RETRY_DELAY: Duration = Duration::from_millis(500);

pub struct HostQueryClient {
    queue: SharedQueue,
    store: Store,
    is_queue_up: AtomicBool,
    pending_queries: Mutex<HashMap<u64, PendingQuery>>,
}

struct PendingQuery {
    pending_hosts: BTreeMap<HostName, HostKey>,
    reply_sender: mpsc::UnboundedSender<(HostName, QueryResult)>,
}

impl HostQueryClient {
    pub fn new(queue: SharedQueue, store: Store) -> Self {
        let (is_queue_up, pending_queries) = Default::default();
        Self { queue, store, is_queue_up, pending_queries }
    }

    /// Queries `hosts`, and returns as soon as all have responded. The result omits hosts that do
    /// not respond within `query_timeout`.
    pub async fn query_hosts(
        &self,
        hosts: Vec<HostKey>,
        query_kind: QueryKind,
        query_timeout: Duration,
    ) -> BTreeMap<HostName, QueryResult> {
        let pending_hosts: BTreeMap<_, _> =
            hosts.into_iter().map(|key| (key.host().clone(), key)).collect();
        let host_count = pending_hosts.len();
        let (reply_sender, mut reply_receiver) = mpsc::unbounded_channel();
        let guard = QueryGuard { client: self, id: fastrand::u64(..1 << 53) };
        self.pending_queries.lock().insert(guard.id, PendingQuery { pending_hosts, reply_sender });
        let message = ControllerMessage::Query(HostQuery { id: guard.id, kind: query_kind });

        let mut results = BTreeMap::new();
        let collect_results = async {
            let mut retry_delay = INITIAL_QUERY_RETRY_DELAY;
            while results.len() < host_count {
                if let Err(error) = guard.send_query(&message).await {
                    tracing::debug!("cannot send a query to hosts; retrying: {error}");
                }
                // Many hosts take longer to respond, and early retries would only add load.
                let load_delay = Duration::from_millis((host_count - results.len()) as u64);
                let idle_timeout = retry_delay.max(load_delay).min(INITIAL_QUERY_RETRY_DELAY * 8);
                // Do not retry while responses still arrive: the rest are probably in flight.
                while results.len() < host_count
                    && let Ok(Some((host, reply))) =
                        timeout(idle_timeout, reply_receiver.recv()).await
                {
                    results.insert(host, reply);
                }
                retry_delay = retry_delay.saturating_mul(2);
            }
        };
        let _ = timeout(query_timeout, collect_results).await;
        // These responses arrived while `send_query` was waiting for the database.
        results.extend(std::iter::from_fn(|| reply_receiver.try_recv().ok()));
        results
    }

    /// Returns whether the last read from the queue succeeded.
    pub fn is_queue_up(&self) -> bool {
        self.is_queue_up.load(Ordering::Relaxed)
    }

    pub async fn receive_responses(&self) -> ! {
        let handle_batch = |received: Result<Vec<Bytes>, QueueError>| {
            let was_up = self.is_queue_up.swap(received.is_ok(), Ordering::Relaxed);
            match received {
                Ok(responses) => {
                    responses.iter().for_each(|signed| _ = self.handle_response(signed))
                }
                Err(error) if was_up => {
                    tracing::warn!("lost the queue connection; retrying: {error}")
                }
                Err(error) => tracing::debug!("cannot reach the queue: {error}"),
            }
            async {}
        };
        consume_stream(&*self.queue, Address::Responses, handle_batch).await
    }

    fn handle_response(&self, signed: &[u8]) -> Option<()> {
        let envelope = Envelope::parse(signed).ok()?;
        let mut queries = self.pending_queries.lock();
        let mut keys = queries.values().filter_map(|query| query.pending_hosts.get(&envelope.host));
        let response = keys.find_map(|key| key.open_message::<QueryResponse>(&envelope).ok())?;
        let query = queries.get_mut(&response.query_id)?;
        query.pending_hosts.remove(&envelope.host)?;
        query.reply_sender.send((envelope.host, response.result)).ok()
    }
}

/// Removes a pending query on drop, including when the caller's future is cancelled.
struct QueryGuard<'a> {
    client: &'a HostQueryClient,
    id: u64,
}

impl QueryGuard<'_> {
    async fn send_query(&self, message: &ControllerMessage) -> anyhow::Result<()> {
        // Encrypted keys are used first, so that a database fault cannot block their queries.
        let (encrypted_keys, mut remaining_keys): (Vec<_>, Vec<_>) =
            self.list_pending_keys().into_iter().partition(HostKey::is_encrypted);
        self.send_sealed(&encrypted_keys, message).await?;
        let upgraded_hosts = self.upgrade_keys().await?;
        for key in remaining_keys.iter_mut().filter(|key| upgraded_hosts.contains(key.host())) {
            *key = key.clone().with_encryption(true);
        }
        // A host that has responded meanwhile was not checked by `upgrade_keys`.
        remaining_keys.retain(|key| {
            self.client.pending_queries.lock()[&self.id].pending_hosts.contains_key(key.host())
        });
        self.send_sealed(&remaining_keys, message).await?;
        // The engine deletes a host's plaintext when it saves the flag, which may precede the send.
        for host in self.upgrade_keys().await? {
            self.client.queue.remove(Address::Host(host)).await?;
        }
        Ok(())
    }

    async fn send_sealed(
        &self,
        keys: &[HostKey],
        message: &ControllerMessage,
    ) -> anyhow::Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        let sealed =
            keys.iter().map(|key| (Address::Host(key.host().clone()), key.seal_message(message)));
        self.client.queue.send(sealed.collect()).await?;
        Ok(())
    }

    fn list_pending_keys(&self) -> Vec<HostKey> {
        self.client.pending_queries.lock()[&self.id].pending_hosts.values().cloned().collect()
    }

    /// Rereads the encryption flags of the pending plaintext hosts, and returns those that are set.
    async fn upgrade_keys(&self) -> store::Result<Vec<HostName>> {
        let mut plaintext_keys = self.list_pending_keys();
        plaintext_keys.retain(|key| !key.is_encrypted());
        if plaintext_keys.is_empty() {
            return Ok(Vec::new());
        }
        let encrypted_hosts = hosts::list_encrypted(self.client.store.reader_pool()).await?;
        let upgraded_hosts: Vec<_> = (plaintext_keys.iter().map(HostKey::host))
            .filter(|host| encrypted_hosts.contains(host))
            .cloned()
            .collect();
        let mut queries = self.client.pending_queries.lock();
        let query = queries.get_mut(&self.id).expect("only dropping the guard removes its query");
        for host in &upgraded_hosts {
            if let Some(key) = query.pending_hosts.get_mut(host) {
                *key = key.clone().with_encryption(true);
            }
        }
        Ok(upgraded_hosts)
    }
}

impl Drop for QueryGuard<'_> {
    fn drop(&mut self) {
        self.client.pending_queries.lock().remove(&self.id);
    }
}
