//! Sends the engine's messages to the queue, with one attempt each. The core resends what is lost.
//!
//! Invariant: jobs are served round-robin, so a `stop` never waits for all of another job's starts.

use std::{collections::HashSet, vec};

use bytes::Bytes;
use fleetcap_common::queue::{Address, Queue};
use fleetcap_protocol::model::HostName;
use tokio::sync::mpsc;

use super::metrics::EngineMetrics;

/// The maximum number of batches that may wait for the queue.
pub const MAX_QUEUED_BATCHES: usize = 1024;
const MESSAGES_PER_JOB_PER_ROUND: usize = 100;

/// The messages that one commit produces.
pub struct SendBatch {
    pub retired_hosts: Vec<HostName>,
    /// The sealed messages, grouped by job.
    pub messages_by_job: Vec<Vec<(Address, Bytes)>>,
}

pub async fn deliver_batches(
    queue: &dyn Queue,
    mut batches: mpsc::Receiver<SendBatch>,
    metrics: &EngineMetrics,
) -> ! {
    let (mut new_batches, mut pending) = (Vec::new(), Vec::new());
    loop {
        let can_receive =
            pending.is_empty() || (pending.len() < MAX_QUEUED_BATCHES && !batches.is_empty());
        if can_receive && batches.recv_many(&mut new_batches, MAX_QUEUED_BATCHES).await == 0 {
            std::future::pending().await
        }
        for SendBatch { retired_hosts, messages_by_job } in new_batches.drain(..) {
            discard_messages(&mut pending, &retired_hosts);
            remove_streams(queue, retired_hosts).await;
            pending.extend(messages_by_job.into_iter().map(Vec::into_iter));
        }
        let round: Vec<_> = pending
            .iter_mut()
            .flat_map(|remaining| remaining.take(MESSAGES_PER_JOB_PER_ROUND))
            .collect();
        pending.retain(|remaining| remaining.len() > 0);
        let message_count = round.len();
        match queue.send(round).await {
            Ok(()) => metrics.messages_sent.increment(message_count as u64),
            // Drop the remaining messages, because each further round could also time out.
            Err(error) => {
                tracing::debug!("cannot send messages to hosts, and will retry: {error}");
                let unsent_count: usize = pending.drain(..).map(|remaining| remaining.len()).sum();
                metrics.messages_lost.increment((message_count + unsent_count) as u64);
            }
        }
    }
}

/// An unsent message would recreate a removed stream, in plaintext or under a revoked key.
fn discard_messages(pending: &mut [vec::IntoIter<(Address, Bytes)>], hosts: &[HostName]) {
    if hosts.is_empty() {
        return;
    }
    let addresses: HashSet<_> = hosts.iter().cloned().map(Address::Host).collect();
    for messages in pending {
        let retained = messages.filter(|(address, _)| !addresses.contains(address));
        *messages = Vec::from_iter(retained).into_iter();
    }
}

async fn remove_streams(queue: &dyn Queue, hosts: Vec<HostName>) {
    for host in hosts {
        if let Err(error) = queue.remove(Address::Host(host.clone())).await {
            return tracing::warn!("cannot remove the stream of {host}: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use fleetcap_common::queue::{MemoryQueue, StartPosition};

    use super::*;

    #[tokio::test]
    async fn retiring_a_host_discards_its_earlier_unsent_messages() {
        let (queue, metrics) = (MemoryQueue::new(), EngineMetrics::new());
        let host: HostName = "web-1".parse().unwrap();
        let address = Address::Host(host.clone());
        let (batch_sender, batches) = mpsc::channel(2);
        for (retired_hosts, message) in [(vec![], "plaintext"), (vec![host], "encrypted")] {
            let messages_by_job = vec![vec![(address.clone(), Bytes::from(message))]];
            assert!(batch_sender.try_send(SendBatch { retired_hosts, messages_by_job }).is_ok());
        }

        let receive_first_batch = async {
            queue.subscribe(address, StartPosition::Oldest).await.unwrap().receive().await.unwrap()
        };
        let received = tokio::select! {
            biased;
            never = deliver_batches(&queue, batches, &metrics) => never,
            received = receive_first_batch => received,
        };

        assert_eq!(received, ["encrypted"]);
    }

    #[tokio::test]
    async fn small_batch_overtakes_large_batch_and_both_are_delivered() {
        let (queue, metrics) = (MemoryQueue::new(), EngineMetrics::new());
        let mut subscription =
            queue.subscribe(Address::Reports, StartPosition::Oldest).await.unwrap();
        let (batch_sender, batches) = mpsc::channel(2);
        for (message, copies) in [("start", 1000), ("stop", 1)] {
            let messages_by_job = vec![vec![(Address::Reports, Bytes::from(message)); copies]];
            assert!(
                batch_sender
                    .try_send(SendBatch { retired_hosts: Vec::new(), messages_by_job })
                    .is_ok()
            );
        }

        let mut received = Vec::new();
        let receive_all = async {
            while received.len() < 1001 {
                received.extend(subscription.receive().await.unwrap());
            }
        };
        tokio::select! {
            () = receive_all => {}
            never = deliver_batches(&queue, batches, &metrics) => never,
        }

        assert_eq!(
            received.iter().position(|message| message == "stop"),
            Some(MESSAGES_PER_JOB_PER_ROUND)
        );
    }
}
