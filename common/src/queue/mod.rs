//! Carries opaque messages between controllers and hosts. It holds no business logic.
//!
//! Delivery is best effort: a message may be lost, duplicated or delayed, and senders resend
//! unacknowledged state. Every subscriber of an address receives every message. Every address is
//! bounded in messages and in bytes.

mod memory;
mod redis;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;

pub use self::{
    memory::MemoryQueue,
    redis::{RedisInfo, RedisQueue},
};
use fleetcap_protocol::model::HostName;

/// The maximum number of messages that one `receive` call returns.
pub const MAX_READ_BATCH_SIZE: usize = 512;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Address {
    /// Controller messages for one host.
    Host(HostName),
    /// Reports from all hosts, for the engine.
    Reports,
    /// Query responses from all hosts, for the controller that sent the query.
    Responses,
    /// Notifications between controllers that the database has changed.
    Controllers,
}

impl Address {
    /// The approximate number of messages retained. Beyond it, the oldest are evicted, even unread.
    fn capacity(&self) -> usize {
        match self {
            Self::Host(_) | Self::Controllers => 256,
            // Several from each of 10,000 hosts.
            Self::Reports | Self::Responses => 50_000,
        }
    }

    /// The approximate number of bytes retained.
    fn byte_capacity(&self) -> usize {
        match self {
            Self::Host(_) | Self::Controllers => 16 << 20,
            Self::Reports | Self::Responses => 128 << 20,
        }
    }

    /// The maximum time that `receive` blocks. It is longer for hosts, because there are many.
    fn poll_timeout(&self) -> Duration {
        Duration::from_secs(if matches!(self, Self::Host(_)) { 5 } else { 2 })
    }
}

/// The position at which a new subscription starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StartPosition {
    Oldest,
    /// After everything that was sent before `subscribe` returned.
    Now,
}

/// A queue failure. The message never contains a password.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct QueueError(pub String);

pub type SharedQueue = Arc<dyn Queue>;

#[async_trait]
pub trait Queue: Send + Sync {
    /// Makes one attempt, with a timeout. After an error, any of the messages may have arrived.
    async fn send(&self, messages: Vec<(Address, Bytes)>) -> Result<(), QueueError>;

    async fn subscribe(
        &self,
        address: Address,
        start_position: StartPosition,
    ) -> Result<Box<dyn Subscription>, QueueError>;

    /// Drops what is stored for an address that is no longer in use.
    async fn remove(&self, address: Address) -> Result<(), QueueError>;
}

#[async_trait]
pub trait Subscription: Send {
    /// Waits for messages. An empty batch after the poll timeout shows that the queue is reachable.
    /// After an error, back off and retry: the subscription reconnects and keeps its cursor.
    ///
    /// Not cancel-safe: dropping the future may lose messages, so call it from a dedicated task.
    async fn receive(&mut self) -> Result<Vec<Bytes>, QueueError>;
}
