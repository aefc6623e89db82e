//! Data types that the other modules share. Nothing here does I/O.

mod actor;
mod alert;
pub mod engine;
mod exception;
mod job;
mod name;
mod permissions;
mod reference;

pub use self::{
    actor::{Actor, USER_ACTOR_PREFIX},
    alert::{AdmittedRun, AlertPayload, IncomingAlert},
    exception::{ExceptionEvent, MAX_EXCEPTIONS_PER_EXPORT},
    job::{CaptureStatus, JobKind, JobSpec},
    name::{Alphabet, is_valid_name},
    permissions::{JoinPolicy, Permissions},
    reference::{AlertRef, IdPrefix, JobRef},
};
