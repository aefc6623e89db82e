//! Host state and policy: accounts, APM switches, apps and disk space.

pub mod account;
pub mod apm;
pub mod apps;
pub mod disk;
mod entry_point;
pub mod exit;
pub mod secrets;
pub mod usage;
