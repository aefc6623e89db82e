//! Consumes a queue stream that all controllers share.

use std::time::{Duration, Instant};

use bytes::Bytes;
use fleetcap_common::{
    backoff::Backoff,
    queue::{Address, MAX_READ_BATCH_SIZE, Queue, QueueError, StartPosition},
};
use tokio::time::sleep;

use crate::rate_limit::RateLimit;

const CANARY_INTERVAL: Duration = Duration::from_secs(3);
/// Above the read rate limit, messages accumulate for this long. Otherwise each heartbeat of a large
/// fleet would cost a round trip to the queue.
const BATCHING_DELAY: Duration = Duration::from_millis(10);
const READ_BURST_SIZE: u32 = 1000;

/// Consumes new messages from the shared stream at `address` forever. `handle_batch` receives an
/// empty batch once the subscription is established, and then every batch or error.
///
/// Any writer can make a shared stream unwritable, and the queue repairs it only when a write
/// fails. This function therefore also sends an empty message every `CANARY_INTERVAL`, which
/// `handle_batch` receives like any other.
pub(crate) async fn consume_stream<Handled: Future<Output = ()>>(
    queue: &dyn Queue,
    address: Address,
    mut handle_batch: impl FnMut(Result<Vec<Bytes>, QueueError>) -> Handled,
) -> ! {
    let read = async {
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
        let mut subscription = loop {
            match queue.subscribe(address.clone(), StartPosition::Now).await {
                Ok(subscription) => break subscription,
                Err(error) => handle_batch(Err(error)).await,
            }
            backoff.wait().await;
        };
        let mut received = Ok(Vec::new());
        let read_rate_limit = RateLimit::new(2 * BATCHING_DELAY, READ_BURST_SIZE);
        loop {
            let has_failed = received.is_err();
            let is_drained = received.as_ref().is_ok_and(|batch| batch.len() < MAX_READ_BATCH_SIZE);
            handle_batch(received).await;
            if is_drained && read_rate_limit.try_acquire("", Instant::now()).is_none() {
                sleep(BATCHING_DELAY).await;
            }
            match has_failed {
                true => backoff.wait().await,
                false => backoff.reset(),
            }
            received = subscription.receive().await;
        }
    };
    let canary = async {
        loop {
            sleep(CANARY_INTERVAL).await;
            let _ = queue.send(vec![(address.clone(), Bytes::new())]).await;
        }
    };
    tokio::select! {
        never = read => never,
        never = canary => never,
    }
}
