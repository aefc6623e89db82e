//! The types that fleetcap's processes exchange: the domain model, the queue messages and the HTTP
//! API. This crate does no I/O.

pub mod api;
pub mod model;
pub mod observations;
pub mod text;
pub mod wire;
