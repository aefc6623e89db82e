//! Authenticates console sessions.
//!
//! Invariant: a session has no permissions of its own. Each request looks up the session's token,
//! so the token's role, scope, expiry and revocation all apply immediately.

use fleetcap_protocol::model::{Digest, Secret};
use serde::{Deserialize, Serialize};

use super::{principal::Principal, tokens::Authenticator};
use crate::{
    error::{Result, bail_with},
    store::tokens::{self, TokenClaims},
};

/// The digest of the token that created the session.
#[derive(Serialize, Deserialize)]
pub struct SessionClaims(pub Digest);

impl TokenClaims for SessionClaims {
    const KIND: &str = "session";
}

impl Authenticator {
    pub(super) async fn authenticate_session(
        &self,
        secret: &Secret,
        peer_address: &str,
    ) -> Result<Principal> {
        let session_digest = secret.digest();
        let token_digest = self.get_session_token_digest(session_digest).await?;
        let principal = self.authenticate_digest(token_digest, peer_address).await?;
        Ok(Principal { session_digest: Some(session_digest), ..principal })
    }

    pub(super) async fn get_session_token_digest(&self, session_digest: Digest) -> Result<Digest> {
        match self.find_valid_claims(session_digest).await? {
            Some(SessionClaims(token_digest)) => Ok(token_digest),
            None => bail_with!(Unauthenticated, "the session has ended; sign in again"),
        }
    }

    pub async fn find_valid_claims<T: TokenClaims>(&self, digest: Digest) -> Result<Option<T>> {
        let row = tokens::find_by_digest::<T>(self.store.reader_pool(), digest).await?;
        Ok(row
            .filter(|row| row.get_invalid_reason(self.clock.now()).is_none())
            .map(|row| row.claims))
    }
}
