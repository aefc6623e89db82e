//! Error responses, and which of them a client retries.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(examples(json!({"error": "there is no job `k3x9`", "code": "job_not_found"})))]
pub struct Problem {
    /// A human-readable description of the error.
    pub error: String,
    /// The machine-readable cause. A later release may add codes.
    #[schema(required, nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<ErrorCode>,
    /// The request fields that `error` names in backticks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fields: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    /// The token can only send alerts, and the request reads data.
    SenderOnly,
    JobNotFound,
    JobRunning,
    JobEnded,
    UnsupportedAction,
    AlertNotFound,
    ArtifactNotFound,
    FilesDeleted,
    WorkItemNotFound,
    RecipeRequired,
    HostsRequired,
    NoMatchingApp,
    NoMatchingHost,
    OutOfScope,
    /// The response also has the fields of the job's plan.
    ConsentRequired,
    // The remaining codes follow from the status, if no code above applies.
    InvalidRequest,
    Unauthenticated,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    RequestTimeout,
    Conflict,
    Gone,
    TooLarge,
    ChecksumMismatch,
    RateLimited,
    Unavailable,
    InsufficientStorage,
    Internal,
    /// A code that a later release added.
    #[serde(other)]
    Other,
}

impl ErrorCode {
    pub fn from_status(status: u16) -> Self {
        match status {
            401 => Self::Unauthenticated,
            403 => Self::Forbidden,
            404 => Self::NotFound,
            405 => Self::MethodNotAllowed,
            408 => Self::RequestTimeout,
            409 => Self::Conflict,
            410 => Self::Gone,
            413 => Self::TooLarge,
            422 => Self::ChecksumMismatch,
            429 => Self::RateLimited,
            503 => Self::Unavailable,
            507 => Self::InsufficientStorage,
            500.. => Self::Internal,
            _ => Self::InvalidRequest,
        }
    }
}

impl From<String> for Problem {
    fn from(error: String) -> Self {
        Self { error, code: None, fields: Vec::new() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.error)
    }
}

/// The class of a response's status code, for clients that retry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RetryClass {
    /// The request was not executed, and a retry may succeed.
    NotExecuted,
    /// A proxy failed, possibly after it forwarded the request. A retry may succeed.
    MaybeExecuted,
    /// The same request fails until an operator intervenes, so only a daemon retries it.
    ServerFault,
    /// A success, or a rejection of the request itself.
    Final,
}

impl RetryClass {
    pub fn from_status(status: u16) -> Self {
        match status {
            408 | 429 | 503 => Self::NotExecuted,
            502 | 504 => Self::MaybeExecuted,
            500..=599 => Self::ServerFault,
            _ => Self::Final,
        }
    }
}
