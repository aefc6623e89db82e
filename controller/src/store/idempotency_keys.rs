//! Stored responses of requests with an idempotency key, so that a retry has no second effect.

use fleetcap_protocol::model::{Digest, Timestamp};
use sqlx::{query, query_as};

use super::{Db, Result};

/// Returns the digest of the request that used `caller_key`, and its response as JSON.
pub async fn load_response(
    db: impl Db<'_>,
    caller_key: Digest,
) -> Result<Option<(String, String)>> {
    let select = query_as("SELECT request, outcome FROM outcomes WHERE caller_key = $1");
    Ok(select.bind(caller_key.to_string()).fetch_optional(db).await?)
}

pub async fn save_response(
    db: impl Db<'_>,
    caller_key: Digest,
    request_digest: Digest,
    response: String,
    now: Timestamp,
) -> Result<()> {
    query(
        "INSERT INTO outcomes (caller_key, request, outcome, at) VALUES ($1, $2, $3, $4)
         ON CONFLICT (caller_key) DO UPDATE SET outcome = excluded.outcome",
    )
    .bind(caller_key.to_string())
    .bind(request_digest.to_string())
    .bind(response)
    .bind(now.0)
    .execute(db)
    .await?;
    Ok(())
}

pub async fn delete_expired_keys(db: impl Db<'_>, cutoff: Timestamp) -> Result<()> {
    query("DELETE FROM outcomes WHERE at < $1").bind(cutoff.0).execute(db).await?;
    Ok(())
}
