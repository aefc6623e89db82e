//! The queue inside one process, for a single machine.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Address, MAX_READ_BATCH_SIZE, Queue, QueueError, StartPosition, Subscription};

/// Messages do not expire here, so a shared address has lower limits than in Redis.
const MAX_RETAINED_MESSAGES: usize = 4096;
const MAX_RETAINED_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct MemoryQueue(Mutex<HashMap<Address, watch::Sender<MessageLog>>>);

#[derive(Default)]
struct MessageLog {
    /// The number of messages that preceded those in `messages`.
    evicted_count: usize,
    messages: VecDeque<Bytes>,
    retained_bytes: usize,
}

impl MessageLog {
    fn end_index(&self) -> usize {
        self.evicted_count + self.messages.len()
    }
}

impl MemoryQueue {
    pub fn new() -> Self {
        Self::default()
    }
}

#[async_trait]
impl Queue for MemoryQueue {
    async fn send(&self, messages: Vec<(Address, Bytes)>) -> Result<(), QueueError> {
        let mut logs = self.0.lock();
        for (address, message) in messages {
            let capacity = address.capacity().min(MAX_RETAINED_MESSAGES);
            let byte_capacity = address.byte_capacity().min(MAX_RETAINED_BYTES);
            logs.entry(address).or_default().send_modify(|log| {
                log.retained_bytes += message.len();
                while (log.messages.len() == capacity || log.retained_bytes > byte_capacity)
                    && let Some(oldest) = log.messages.pop_front()
                {
                    log.retained_bytes -= oldest.len();
                    log.evicted_count += 1;
                }
                log.messages.push_back(message);
            });
        }
        Ok(())
    }

    async fn subscribe(
        &self,
        address: Address,
        start_position: StartPosition,
    ) -> Result<Box<dyn Subscription>, QueueError> {
        let poll_timeout = address.poll_timeout();
        let log = self.0.lock().entry(address).or_default().clone();
        let next_index =
            if start_position == StartPosition::Now { log.borrow().end_index() } else { 0 };
        Ok(Box::new(MemorySubscription { log, next_index, poll_timeout }))
    }

    async fn remove(&self, address: Address) -> Result<(), QueueError> {
        let mut logs = self.0.lock();
        match logs.get(&address) {
            // Existing subscribers must still receive later messages.
            Some(log) if log.sender_count() > 1 => {
                log.send_modify(|log| {
                    *log = MessageLog { evicted_count: log.end_index(), ..MessageLog::default() }
                });
            }
            _ => drop(logs.remove(&address)),
        }
        Ok(())
    }
}

struct MemorySubscription {
    log: watch::Sender<MessageLog>,
    next_index: usize,
    poll_timeout: Duration,
}

#[async_trait]
impl Subscription for MemorySubscription {
    async fn receive(&mut self) -> Result<Vec<Bytes>, QueueError> {
        let mut changes = self.log.subscribe();
        let new_messages =
            changes.wait_for(|log| log.end_index() > self.next_index.max(log.evicted_count));
        let Ok(Ok(log)) = tokio::time::timeout(self.poll_timeout, new_messages).await else {
            return Ok(Vec::new());
        };
        let first_index = self.next_index.max(log.evicted_count);
        let messages: Vec<_> = log
            .messages
            .range(first_index - log.evicted_count..)
            .take(MAX_READ_BATCH_SIZE)
            .cloned()
            .collect();
        self.next_index = first_index + messages.len();
        Ok(messages)
    }
}
