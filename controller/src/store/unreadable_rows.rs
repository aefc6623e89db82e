//! Keeps a row that cannot be decoded from failing a query over many rows.

use std::{collections::BTreeSet, fmt::Display};

use futures_util::StreamExt;
use parking_lot::Mutex;
use sqlx::{
    Any, Row,
    any::{AnyArguments, AnyRow},
    query::Query,
};

use super::{Db, Result, StoreError};

const MAX_CACHED_MESSAGES: usize = 1000;

/// Omits and logs each row that `decode` fails on. `key_column` identifies the row in the log.
pub(super) async fn fetch_readable_rows<'q, 'c: 'q, T>(
    db: impl Db<'c> + 'q,
    query: Query<'q, Any, AnyArguments>,
    key_column: &str,
    decode: impl Fn(AnyRow) -> sqlx::Result<T>,
) -> Result<Vec<T>> {
    let (mut rows, mut decoded_rows) = (query.fetch(db), Vec::new());
    while let Some(row) = rows.next().await {
        let key: Option<String> = row.as_ref().ok().and_then(|row| row.try_get(key_column).ok());
        let description = format_args!("{key_column} {}", key.as_deref().unwrap_or("unknown"));
        let decoded_row = row.and_then(&decode).map_err(StoreError::from);
        decoded_rows.extend(skip_unreadable_row(decoded_row, description)?);
    }
    Ok(decoded_rows)
}

/// Logs a decode error and returns `None` for it. Any other error is returned.
pub fn skip_unreadable_row<T>(result: Result<T>, description: impl Display) -> Result<Option<T>> {
    match result {
        Err(StoreError::Corrupt(error)) => {
            log_error_once(format!("cannot decode the database row of {description}: {error}"));
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// Logs `message` unless it was already logged. Most queries repeat every few seconds, and would
/// otherwise log the same row each time.
pub(super) fn log_error_once(message: String) {
    static LOGGED_MESSAGES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut logged_messages = LOGGED_MESSAGES.lock();
    if !logged_messages.contains(&message) {
        tracing::error!("{message}");
        if logged_messages.len() == MAX_CACHED_MESSAGES {
            logged_messages.clear();
        }
        logged_messages.insert(message);
    }
}
