//! The source of wall-clock time for `auth`, `service` and the events that they publish.

use std::sync::Arc;

use fleetcap_protocol::model::Timestamp;

#[derive(Clone)]
pub struct Clock(Arc<dyn Fn() -> Timestamp + Send + Sync>);

impl Clock {
    /// Creates a clock that calls `read_time`, which is `Timestamp::now` outside tests.
    pub fn new(read_time: impl Fn() -> Timestamp + Send + Sync + 'static) -> Self {
        Self(Arc::new(read_time))
    }

    pub fn now(&self) -> Timestamp {
        (self.0)()
    }
}
