//! The HTTP API's requests and responses. Paths are under [`PREFIX`], and require a bearer token.
//!
//! An error is a 4xx or 5xx status with a [`Problem`]. A client may retry a request after a lost
//! connection, a 429 or a 503. An `Idempotency-Key` header makes a `POST` safe to retry.

mod access;
mod alerts;
mod doctor;
mod fleet;
mod jobs;
mod manifest;
mod pages;
mod problem;
mod recorders;
mod report;
mod worker;

pub use access::*;
pub use alerts::*;
pub use doctor::*;
pub use fleet::*;
pub use jobs::*;
pub use manifest::*;
pub use pages::*;
pub use problem::*;
pub use recorders::*;
pub use report::*;
pub use worker::*;

pub const PREFIX: &str = "/api/v1";
pub const IDEMPOTENCY_KEY: &str = "idempotency-key";
