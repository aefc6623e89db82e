//! Stops a token's in-progress work when the token is revoked or expires.
//!
//! Invariant: long-running work revalidates its token before it continues.

use fleetcap_protocol::model::{Digest, Timestamp};

use super::{
    principal::Principal,
    tokens::{Authenticator, validate_token},
};
use crate::{
    error::{Error, ErrorKind, Result},
    model::{Actor, Permissions},
    store::{
        Db,
        tokens::{self, TokenRow},
        work_items::WorkItemRow,
    },
};

impl Authenticator {
    /// Fails if the token or the session that `principal` authenticated with is no longer valid.
    pub async fn revalidate_principal(&self, principal: &Principal) -> Result<()> {
        if let Some(session_digest) = principal.session_digest {
            self.get_session_token_digest(session_digest).await?;
        }
        self.require_valid_token(principal.token_digest).await
    }

    /// A `token_digest` of `None` denotes an internal principal, which is always valid.
    pub async fn require_valid_token(&self, token_digest: Option<Digest>) -> Result<()> {
        let Some(token_digest) = token_digest else { return Ok(()) };
        let token =
            tokens::find_by_digest::<Permissions>(self.store.reader_pool(), token_digest).await?;
        validate_token(token, self.clock.now()).map(drop)
    }

    /// Returns the principal that tracker updates run as. Fails if the assigner's token is invalid.
    pub async fn get_assigner(&self, row: &WorkItemRow) -> Result<Principal> {
        find_assigner(self.store.reader_pool(), row, self.clock.now()).await?.map_err(|reason| {
            let remedy = "run `fleetcap assign` with a valid token to resume updates";
            Error::new(ErrorKind::Unauthenticated, format!("{reason}; {remedy}"))
        })
    }
}

/// Looks up the token that assigned `row`. The inner error is the reason why it is invalid.
pub async fn find_assigner(
    db: impl Db<'_>,
    row: &WorkItemRow,
    now: Timestamp,
) -> Result<std::result::Result<Principal, String>> {
    let (name, permissions) = (&row.item.created_by, row.permissions.clone());
    let Ok(actor) = name.parse::<Actor>();
    let token: Option<TokenRow<Permissions>> = match row.token_digest {
        Some(token_digest) => tokens::find_by_digest(db, token_digest).await?,
        None if matches!(actor, Actor::Trigger(_)) => {
            return Ok(Ok(Principal::new_internal(actor, permissions)));
        }
        // Rows that release 0.1.0 stored have only the token's name.
        None => tokens::find_by_name_at(db, name, row.item.created_at).await?,
    };
    let Some(token) = token else { return Ok(Err(format!("the token `{name}` is unknown"))) };
    Ok(match token.get_invalid_reason(now) {
        Some(invalid_reason) => {
            Err(format!("the assigner's token `{}` {invalid_reason}", token.name))
        }
        None => Ok(Principal { permissions, ..token.into() }),
    })
}
