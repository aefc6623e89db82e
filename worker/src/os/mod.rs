//! The operating system abstraction. The rest of the worker uses only the items exported here.

mod exit;
mod run_as;
mod shared;
pub use exit::{Exit, Signal, StepOutcome};
pub use run_as::{Account, StepDirectories};
use shared::wait_with_output;
pub use shared::{
    Container, ResourceCounters, SELF_PROGRAM_PLACEHOLDER, ThreadTimes, list_host_addresses,
    sanitize_name,
};

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
pub use linux::*;

#[cfg(windows)]
mod windows;
#[cfg(windows)]
pub use windows::*;
