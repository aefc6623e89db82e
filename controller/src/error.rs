//! The errors of `auth` and `service`. A message names request fields as the API spells them. A
//! client maps them, and the error code, to its own flags and commands.

use fleetcap_protocol::{
    api::{ErrorCode, JobPlan, Problem},
    model::ValidationError,
};

use crate::store::{NotCommitted, StoreError};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("{1}")]
    Rejected(ErrorKind, Problem),
    #[error("the job suspends APM, or restarts or pauses apps; agree to its plan first")]
    NeedsConsent(Box<JobPlan>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    Invalid,
    Unauthenticated,
    Forbidden,
    NotFound,
    /// The request conflicts with the current state of the resource.
    Conflict,
    Gone,
    /// An upload's bytes do not match their checksum.
    Corrupt,
    Busy,
    /// A dependency (the database, the queue or the file store) is unavailable.
    Unavailable,
    InsufficientStorage,
    /// A bug, or corrupt data in the database. A retry does not help.
    Internal,
}

impl Error {
    pub fn new(kind: ErrorKind, message: String) -> Self {
        Self::Rejected(kind, message.into())
    }

    pub fn with_code(mut self, code: ErrorCode) -> Self {
        if let Self::Rejected(_, problem) = &mut self {
            problem.code = Some(code);
        }
        self
    }

    /// `fields` are the request fields that the message names in backticks.
    pub fn with_fields(mut self, fields: &[&str]) -> Self {
        if let Self::Rejected(_, problem) = &mut self {
            problem.fields = fields.iter().map(ToString::to_string).collect();
        }
        self
    }
}

/// Returns an [`Error::Rejected`] of the given kind, with a formatted message.
macro_rules! bail_with {
    ($kind:ident, $(code = $code:ident,)? $(fields = $fields:expr,)? $text:literal $($rest:tt)*) => {
        return Err(
            $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($text $($rest)*))
                $(.with_code(fleetcap_protocol::api::ErrorCode::$code))?
                $(.with_fields(&$fields))?
        )
    };
}
pub(crate) use bail_with;

impl From<ValidationError> for Error {
    fn from(error: ValidationError) -> Self {
        Self::new(ErrorKind::Invalid, error.0)
    }
}

impl From<NotCommitted> for Error {
    fn from(error: NotCommitted) -> Self {
        Self::new(ErrorKind::Unavailable, format!("{error}. Try again"))
    }
}

/// A database error may quote stored data, so it is logged and not returned to the client.
impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        tracing::error!("database operation failed: {error}");
        let (kind, message) = match error {
            StoreError::Corrupt(_) => {
                (ErrorKind::Internal, "a row in the database is corrupt; see the controller's log")
            }
            StoreError::Unavailable(_) | StoreError::RowRejected(_) => (
                ErrorKind::Unavailable,
                "the controller cannot use its database; see the controller's log. Try again",
            ),
        };
        Self::new(kind, message.to_owned())
    }
}
