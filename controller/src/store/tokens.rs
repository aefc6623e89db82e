//! API tokens and join tokens. Only their digests are stored.

use fleetcap_protocol::model::{Digest, Secret, Timestamp};
use serde::{Serialize, de::DeserializeOwned};
use sqlx::{Row, any::AnyRow, query};

use super::{Db, Result, RowExt, fetch_readable_rows, to_json};
use crate::model::{JoinPolicy, Permissions, USER_ACTOR_PREFIX};

/// The data that is stored with one kind of token and defines what it allows.
pub trait TokenClaims: Serialize + DeserializeOwned + Send + Sync + Unpin + 'static {
    const KIND: &str;
}

impl TokenClaims for Permissions {
    const KIND: &str = "token";
}

impl TokenClaims for JoinPolicy {
    const KIND: &str = "join-token";
}

#[derive(Debug, Clone)]
pub struct TokenRow<T> {
    pub digest: Digest,
    /// Distinguishes two tokens that have the same name.
    pub owner_id: String,
    pub name: String,
    pub claims: T,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    pub remaining_uses: Option<u32>,
    pub is_revoked: bool,
}

impl<T: TokenClaims> TokenRow<T> {
    pub fn new(
        secret: &Secret,
        name: String,
        claims: T,
        created_at: Timestamp,
        expires_at: Option<Timestamp>,
    ) -> Self {
        let digest = secret.digest();
        let owner_id = digest.to_string();
        Self {
            digest,
            owner_id,
            name,
            claims,
            created_at,
            expires_at,
            remaining_uses: None,
            is_revoked: false,
        }
    }

    fn from_row(row: AnyRow) -> sqlx::Result<Self> {
        Ok(Self {
            digest: row.get_parsed("digest")?,
            owner_id: row.get_text_or("owner_id", "name")?,
            name: row.try_get("name")?,
            claims: row.get_json("terms")?,
            created_at: row.get_time("created_at")?,
            expires_at: row.get_optional_time("expires_at")?,
            remaining_uses: row.try_get::<Option<i64>, _>("uses_left")?.map(|uses| uses as u32),
            is_revoked: row.get_bool("revoked")?,
        })
    }
}

pub async fn find_by_secret<T: TokenClaims>(
    db: impl Db<'_>,
    secret: &Secret,
) -> Result<Option<TokenRow<T>>> {
    find_by_digest(db, secret.digest()).await
}

pub async fn find_by_digest<T: TokenClaims>(
    db: impl Db<'_>,
    digest: Digest,
) -> Result<Option<TokenRow<T>>> {
    let select = query("SELECT * FROM tokens WHERE digest = $1 AND kind = $2");
    let select = select.bind(digest.to_string()).bind(T::KIND);
    Ok(select.try_map(TokenRow::from_row).fetch_optional(db).await?)
}

/// `prefix` has only hex digits.
pub async fn find_by_digest_prefix<T: TokenClaims>(
    db: impl Db<'_>,
    prefix: &str,
) -> Result<Option<TokenRow<T>>> {
    let select = query("SELECT * FROM tokens WHERE digest LIKE $1 AND kind = $2");
    let select = select.bind(format!("{prefix}%")).bind(T::KIND);
    Ok(select.try_map(TokenRow::from_row).fetch_optional(db).await?)
}

pub async fn find_by_name<T: TokenClaims>(
    db: impl Db<'_>,
    name: &str,
) -> Result<Option<TokenRow<T>>> {
    let select = query("SELECT * FROM tokens WHERE kind = $1 AND name = $2 AND revoked = 0");
    Ok(select.bind(T::KIND).bind(name).try_map(TokenRow::from_row).fetch_optional(db).await?)
}

/// Finds the token that had `name` at `time`, even if it is revoked now.
pub async fn find_by_name_at<T: TokenClaims>(
    db: impl Db<'_>,
    name: &str,
    time: Timestamp,
) -> Result<Option<TokenRow<T>>> {
    let select = query(
        "SELECT * FROM tokens WHERE kind = $1 AND name = $2 AND created_at <= $3
         ORDER BY created_at DESC LIMIT 1",
    );
    Ok(select
        .bind(T::KIND)
        .bind(name)
        .bind(time.0)
        .try_map(TokenRow::from_row)
        .fetch_optional(db)
        .await?)
}

pub async fn list_tokens<T: TokenClaims>(db: impl Db<'_>) -> Result<Vec<TokenRow<T>>> {
    let select = query("SELECT * FROM tokens WHERE kind = $1 AND revoked = 0 ORDER BY name");
    fetch_readable_rows(db, select.bind(T::KIND), "name", TokenRow::from_row).await
}

pub async fn insert_token<T: TokenClaims>(db: impl Db<'_>, token: &TokenRow<T>) -> Result<()> {
    query(
        "INSERT INTO tokens (digest, kind, name, terms, created_at, expires_at, uses_left, \
         owner_id)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8)",
    )
    .bind(token.digest.to_string())
    .bind(T::KIND)
    .bind(&token.name)
    .bind(to_json(&token.claims))
    .bind(token.created_at.0)
    .bind(token.expires_at.map(|time| time.0))
    .bind(token.remaining_uses.map(i64::from))
    .bind(&token.owner_id)
    .execute(db)
    .await?;
    Ok(())
}

/// Revokes the token `name`. Returns whether an unrevoked token had that name.
pub async fn revoke_token<T: TokenClaims>(db: impl Db<'_>, name: &str) -> Result<bool> {
    let update =
        query("UPDATE tokens SET revoked = 1 WHERE kind = $1 AND name = $2 AND revoked = 0");
    Ok(update.bind(T::KIND).bind(name).execute(db).await?.rows_affected() > 0)
}

pub async fn decrement_uses(db: impl Db<'_>, secret: &Secret) -> Result<()> {
    let update =
        query("UPDATE tokens SET uses_left = uses_left - 1 WHERE digest = $1 AND uses_left > 0");
    update.bind(secret.digest().to_string()).execute(db).await?;
    Ok(())
}

/// Deletes a token, and returns whether it existed. Use this only for kinds that the controller
/// does not recreate from a bootstrap file.
pub async fn delete_token<T: TokenClaims>(db: impl Db<'_>, secret: &Secret) -> Result<bool> {
    let delete = query("DELETE FROM tokens WHERE digest = $1 AND kind = $2");
    let deleted = delete.bind(secret.digest().to_string()).bind(T::KIND).execute(db).await?;
    Ok(deleted.rows_affected() > 0)
}

pub async fn delete_expired_tokens<T: TokenClaims>(db: impl Db<'_>, now: Timestamp) -> Result<()> {
    let delete = query("DELETE FROM tokens WHERE kind = $1 AND expires_at < $2");
    delete.bind(T::KIND).bind(now.0).execute(db).await?;
    Ok(())
}

/// Deletes the tokens of single sign-ons that expired before `cutoff`.
pub async fn delete_expired_user_tokens(db: impl Db<'_>, cutoff: Timestamp) -> Result<()> {
    let delete = query("DELETE FROM tokens WHERE kind = $1 AND name LIKE $2 AND expires_at < $3");
    let delete = delete.bind(Permissions::KIND).bind(format!("{USER_ACTOR_PREFIX}%"));
    delete.bind(cutoff.0).execute(db).await?;
    Ok(())
}
