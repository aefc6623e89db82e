//! Lists and configures IIS pools, for the APM presets and the collectors that trace a pool.
//!
//! Invariant: before every change, an undo record stores the raw previous value or "absent".
//! Invariant: editing a pool never recycles it, so that several changes can share one recycle.
//!
//! Modules that do not call Windows APIs are built and tested on every platform.

pub mod apm_preset;
pub mod config;
pub mod profiler;

#[cfg(windows)]
pub(crate) mod apm;
#[cfg(windows)]
pub(crate) mod appcmd;
#[cfg(windows)]
pub(crate) mod pool;
#[cfg(windows)]
pub(crate) mod pools;
#[cfg(windows)]
pub(crate) mod registry;
