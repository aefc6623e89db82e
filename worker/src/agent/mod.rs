//! The worker daemon: it enrolls, receives controller messages, supervises runners, reports status
//! and uploads artifacts.
//!
//! [`Agent`] is the pure decision logic. The other modules do its host, queue and HTTP I/O.
//!
//! Invariant: this module never changes the host. Only a runner does.
//! Invariant: runners are supervised from startup, with or without a network.

mod connection;
mod controller_client;
mod core;
mod driver;
mod enroll;
mod exit_alerts;
mod host_io;
mod incarnation;
mod metrics;
mod planning;
pub mod queries;
mod reconcile;
mod relocation;
mod spool;
mod switches;
mod thresholds;
mod upload;
mod upload_body;
mod upload_channel;
mod upload_status;

pub use self::core::{Agent, Event, HostIo, RecoveredCapture};
pub(crate) use connection::create_redis_queue;
pub use connection::{Connection, Outgoing};
pub use driver::run;
pub(crate) use enroll::{Identity, load_join_token};
pub use upload::Uploader;
