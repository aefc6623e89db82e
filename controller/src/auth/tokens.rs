//! Authenticates API tokens, and limits the request rate of each.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use fleetcap_protocol::model::{Digest, Timestamp};

use super::{audit_log::AuditLog, credential::Credential, principal::Principal};
use crate::{
    clock::Clock,
    error::{Result, bail_with},
    model::{Actor, Permissions},
    rate_limit::RateLimit,
    store::{
        Store,
        audit::AuditEvent,
        tokens::{self, TokenClaims, TokenRow},
    },
};

/// Verifies credentials. `sessions`, `host_keys` and `revocation` add their own methods.
pub struct Authenticator {
    pub(super) store: Store,
    pub(super) audit_log: Arc<AuditLog>,
    pub(super) clock: Clock,
    requests_per_second: u32,
    request_rate_limit: RateLimit,
}

impl Authenticator {
    /// `requests_per_second` applies to each token separately, and must not be 0.
    pub fn new(
        store: Store,
        audit_log: Arc<AuditLog>,
        clock: Clock,
        requests_per_second: u32,
    ) -> Self {
        let request_rate_limit =
            RateLimit::new(Duration::from_secs(1) / requests_per_second, 5 * requests_per_second);
        Self { store, audit_log, clock, requests_per_second, request_rate_limit }
    }

    /// Accepts an API token or a session.
    pub async fn authenticate(&self, credential: &Credential) -> Result<Principal> {
        match credential.get_effective_session() {
            Some(session) => self.authenticate_session(session, &credential.peer_address).await,
            None => self.authenticate_token(credential).await,
        }
    }

    /// Accepts only an API token.
    pub async fn authenticate_token(&self, credential: &Credential) -> Result<Principal> {
        let Some(secret) = &credential.bearer else {
            bail_with!(
                Unauthenticated,
                "authentication required: send a token as `Authorization: Bearer TOKEN`; the \
                 first token is in admin.toml in the controller's data directory"
            );
        };
        self.authenticate_digest(secret.digest(), &credential.peer_address).await
    }

    pub async fn authenticate_digest(
        &self,
        token_digest: Digest,
        peer_address: &str,
    ) -> Result<Principal> {
        let token_row =
            tokens::find_by_digest::<Permissions>(self.store.reader_pool(), token_digest).await?;
        let actor = token_row
            .as_ref()
            .map_or(Actor::Anonymous, |token| Actor::from_token_name(&token.name));
        let audit_event = AuditEvent::new(actor, "authenticate", format!("from {peer_address}"));
        let principal = Principal::from(
            self.audit_log
                .audit_if_denied(&audit_event, validate_token(token_row, self.clock.now()))
                .await?,
        );
        if self.request_rate_limit.try_acquire(&principal.owner_id, Instant::now()).is_none() {
            let rate = self.requests_per_second;
            bail_with!(
                Busy,
                "rate limit exceeded: a token may make {rate} requests a second; try again later"
            );
        }
        Ok(principal)
    }
}

pub fn validate_token<T: TokenClaims>(
    token: Option<TokenRow<T>>,
    now: Timestamp,
) -> Result<TokenRow<T>> {
    let kind = T::KIND;
    let remedy = format!("an admin can create another with `fleetcap {kind} create`");
    let Some(token) = token else {
        bail_with!(Unauthenticated, "invalid {kind}: it is unknown to this controller; {remedy}");
    };
    if let Some(invalid_reason) = token.get_invalid_reason(now) {
        if let Actor::User(name) = Actor::from_token_name(&token.name) {
            bail_with!(
                Unauthenticated,
                "the sign-in of {name} {invalid_reason}; sign in again, or run `fleetcap login`"
            );
        }
        bail_with!(Unauthenticated, "the {kind} `{}` {invalid_reason}; {remedy}", token.name);
    }
    Ok(token)
}

impl<T> TokenRow<T> {
    /// Returns the reason why the token is invalid at `now`, or `None` if it is valid.
    pub fn get_invalid_reason(&self, now: Timestamp) -> Option<String> {
        if self.is_revoked {
            Some("was revoked".to_owned())
        } else if let Some(expires_at) = self.expires_at.filter(|&expires_at| expires_at <= now) {
            Some(format!("expired at {expires_at}"))
        } else {
            (self.remaining_uses == Some(0)).then(|| "has no remaining uses".to_owned())
        }
    }
}
