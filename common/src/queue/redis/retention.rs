//! How senders bound a stream that no controller is reading. Redis can trim a stream only by entry
//! count or by id, and a worker's Redis user may run only `XADD` and `XTRIM` on a shared stream.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use redis::{Pipeline, Value};
use tokio::time::Instant;

use super::{format_stream_key, subscription::EntryId};
use crate::queue::Address;

/// A controller reads only what arrives after it subscribes, and hosts repeat their state.
const MAX_AGE_MILLIS: u64 = 60_000;
const TRIM_INTERVAL: Duration = Duration::from_secs(15);

/// The `MAXLEN` to add a message of `message_bytes` with: the number of such messages that fit the
/// address's byte capacity.
///
/// At most `byte_capacity / n` entries therefore have `n` bytes or more. Messages of one size take
/// at most the capacity, and any mix at most `1 + ln(capacity)` times as much.
pub(super) fn compute_max_length(address: &Address, message_bytes: usize) -> usize {
    (address.byte_capacity() / message_bytes.max(1)).clamp(1, address.capacity())
}

/// When this sender last trimmed each shared stream by age.
#[derive(Default)]
pub(super) struct AgeLimit(Mutex<HashMap<Address, Instant>>);

impl AgeLimit {
    /// Returns the `XTRIM` commands that are due. The IDs in `XADD`'s replies supply Redis's clock.
    pub fn plan_trims<'a>(
        &self,
        replies: impl Iterator<Item = (&'a Address, &'a Value)>,
    ) -> Pipeline {
        let mut trimmed_at = self.0.lock();
        let mut trims = redis::pipe();
        for (address, reply) in replies.filter(|(to, _)| !matches!(to, Address::Host(_))) {
            if trimmed_at.get(address).is_none_or(|time| time.elapsed() >= TRIM_INTERVAL)
                && let Some(id) = EntryId::parse(reply)
            {
                trimmed_at.insert(address.clone(), Instant::now());
                trims.cmd("XTRIM").arg((
                    format_stream_key(address),
                    "MINID",
                    id.0.saturating_sub(MAX_AGE_MILLIS),
                ));
            }
        }
        trims
    }
}
