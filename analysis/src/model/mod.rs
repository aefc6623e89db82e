//! The types that all stages share: inputs, options, errors and the profile.

mod durations;
mod error;
mod heap;
mod input;
mod process;
mod profile;
mod requests;
mod timed_weights;

pub(crate) use self::{
    durations::DurationHistogram, heap::*, input::MAX_MARK_COUNT, process::*, profile::*,
    requests::RequestDetails, timed_weights::*,
};
pub use self::{
    error::Error,
    input::{Input, Mark, Options, Scope, TimeBound},
    process::{CpuMethod, OutboundKind},
    profile::{Category, CustomMetric, Metric},
    requests::{RequestRecord, RequestStage},
};
