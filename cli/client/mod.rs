//! The client of the controller's HTTP API. Only this module knows the API's paths.

mod job_ref;
mod remedy;
mod routes;
mod transport;

pub use job_ref::JobRef;
pub use routes::{JobSubmission, WorkItemSubject};
pub use transport::{
    ApiError, Client, OutageError, has_status, is_certificate_error, is_database_failure,
    is_not_found, parse_controller_url,
};
