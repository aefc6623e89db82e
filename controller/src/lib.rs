//! fleetcap's controller: the API, the database, and the engine that dispatches jobs to hosts.

mod auth;
mod backup;
pub mod blob_store;
mod bootstrap;
mod clock;
mod data_dir;
pub mod engine;
mod error;
mod http;
mod integrations;
pub mod messaging;
pub mod model;
mod outbox;
mod rate_limit;
mod server;
mod service;
mod settings;
pub mod store;
pub mod tls;

pub use backup::{CopyStats, backup, restore};
pub use clock::Clock;
pub use outbox::EventPublisher;
pub use server::Controller;
pub use settings::{CertificateFiles, Retention, S3Settings, Settings};
