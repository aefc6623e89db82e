//! Runs one capture on this host, from its plan to its undo.
//!
//! Invariant: this module does not use the network.
//! Invariant: the undo needs only the journal: no recipe, no settings, and no successful write.

pub mod app_policy;
pub mod backup;
pub mod channel;
pub mod directory;
mod disk_monitor;
pub mod hold;
pub mod journal;
pub mod lifecycle;
mod log;
mod output;
pub mod overrides;
pub mod plan;
pub mod ring;
pub mod runner;
pub mod state;
pub mod step_context;
mod steps;
pub mod supervisor;
pub mod supervisor_io;
pub mod switch_store;
