//! The store's error type, which tells a caller whether a retry can succeed.

type Cause = Box<dyn std::error::Error + Send + Sync>;

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

/// A cause may quote stored data, so it is logged and never sent to a client.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The connection or the server failed, or a call timed out.
    #[error("{0}")]
    Unavailable(Cause),
    /// The database rejected the data of a row that was written.
    #[error("{0}")]
    RowRejected(Cause),
    /// A row cannot be decoded, or a row that must exist is missing.
    #[error("{0}")]
    Corrupt(Cause),
}

impl StoreError {
    pub fn new_corrupt(cause: impl Into<Cause>) -> Self {
        Self::Corrupt(cause.into())
    }

    /// Whether the data of one row caused the error, so that other rows are unaffected.
    pub(super) fn is_row_error(&self) -> bool {
        !matches!(self, Self::Unavailable(_))
    }
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        match &error {
            sqlx::Error::Decode(_)
            | sqlx::Error::ColumnDecode { .. }
            | sqlx::Error::RowNotFound => Self::Corrupt(error.into()),
            sqlx::Error::Database(cause)
                if cause.code().is_some_and(|code| is_data_error(&code)) =>
            {
                Self::RowRejected(error.into())
            }
            _ => Self::Unavailable(error.into()),
        }
    }
}

fn is_data_error(code: &str) -> bool {
    /// Data exception, constraint violation, limit exceeded, raised by a trigger, corrupt data.
    const POSTGRES_CLASSES: [&str; 5] = ["22", "23", "54", "P0", "XX"];
    /// `SQLITE_TOOBIG`, `SQLITE_CONSTRAINT` and `SQLITE_MISMATCH`.
    const SQLITE_PRIMARY_CODES: [u32; 3] = [18, 19, 20];
    // An SQLSTATE has 5 characters, and an extended SQLite code has at most 4 digits.
    match code.len() {
        5 => POSTGRES_CLASSES.iter().any(|class| code.starts_with(class)),
        _ => code.parse().is_ok_and(|code: u32| SQLITE_PRIMARY_CODES.contains(&(code & 0xff))),
    }
}
