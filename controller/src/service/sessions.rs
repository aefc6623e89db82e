//! Creates and ends console sessions, and the single-use links that sign a browser in.

use std::sync::Arc;

use fleetcap_protocol::{
    api::IssuedToken,
    model::{Digest, DurationMs, Secret, Timestamp},
};
use serde::{Deserialize, Serialize};

use super::{dependencies::Dependencies, operation::Operation};
use crate::{
    auth::{AuditLog, Authenticator, Credential, Principal, SessionClaims},
    clock::Clock,
    error::{Error, ErrorKind, Result},
    model::Actor,
    store::{
        Connection, Store,
        audit::AuditEvent,
        tokens::{self, TokenClaims, TokenRow},
    },
};

pub const SESSION_TTL: DurationMs = DurationMs::from_secs(12 * 3600);
const SIGN_IN_LINK_TTL: DurationMs = DurationMs::from_secs(300);

/// The credential in a sign-in request.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SignInCredential {
    Token(Secret),
    Link(Secret),
}

/// The digest of the token that created the link.
#[derive(Serialize, Deserialize)]
pub(super) struct SignInLinkClaims(pub Digest);

impl TokenClaims for SignInLinkClaims {
    const KIND: &str = "link";
}

pub struct SessionService {
    store: Store,
    clock: Clock,
    audit_log: Arc<AuditLog>,
    authenticator: Arc<Authenticator>,
}

impl SessionService {
    pub(super) fn new(
        dependencies: &Dependencies,
        audit_log: Arc<AuditLog>,
        authenticator: Arc<Authenticator>,
    ) -> Self {
        Self {
            store: dependencies.store.clone(),
            clock: dependencies.clock.clone(),
            audit_log,
            authenticator,
        }
    }

    /// Accepts only an API token, so that a session cannot extend its own lifetime.
    pub async fn create_sign_in_link(&self, credential: &Credential) -> Result<IssuedToken> {
        let principal = self.authenticator.authenticate_token(credential).await?;
        let claims = SignInLinkClaims(principal.token_digest.expect("an API token has a digest"));
        let audit_event =
            principal.new_audit_event("console.link", format!("from {}", credential.peer_address));
        Operation::without_requirement(audit_event)
            .run(&self.store, &self.audit_log, |operation| async move {
                let mut transaction = operation.begin_write().await?;
                let issued = self
                    .issue_secret(&mut transaction, &principal, claims, SIGN_IN_LINK_TTL)
                    .await?;
                operation.commit(transaction, &()).await?;
                Ok(issued)
            })
            .await
    }

    /// Returns the secret of a new session.
    pub async fn sign_in(
        &self,
        credential: SignInCredential,
        peer_address: &str,
    ) -> Result<(Secret, Principal)> {
        let (token_digest, link) = match credential {
            SignInCredential::Token(token) => (Secret::new(token.expose().trim()).digest(), None),
            SignInCredential::Link(link) => {
                (self.resolve_link(&link, peer_address).await?, Some(link))
            }
        };
        let principal = self.authenticator.authenticate_digest(token_digest, peer_address).await?;
        let method = if link.is_some() { "link" } else { "token" };
        let audit_event = principal
            .new_audit_event("console.sign-in", format!("by {method}, from {peer_address}"));
        Operation::without_requirement(audit_event)
            .run(&self.store, &self.audit_log, |operation| async move {
                let mut transaction = operation.begin_write().await?;
                if let Some(link) = &link
                    && !tokens::delete_token::<SignInLinkClaims>(&mut *transaction, link).await?
                {
                    return Err(expired_link_error());
                }
                let issued = self
                    .issue_secret(
                        &mut transaction,
                        &principal,
                        SessionClaims(token_digest),
                        SESSION_TTL,
                    )
                    .await?;
                operation.commit(transaction, &()).await?;
                Ok((issued.token, principal))
            })
            .await
    }

    pub async fn sign_out(&self, session: &Secret) -> Result<()> {
        // Check first, so that an unauthenticated caller cannot acquire the database write lock.
        if self.authenticator.find_valid_claims::<SessionClaims>(session.digest()).await?.is_none()
        {
            return Ok(());
        }
        Operation::without_requirement(AuditEvent::new(Actor::Anonymous, "console.sign-out", ""))
            .run(&self.store, &self.audit_log, |operation| async move {
                let mut transaction = operation.begin_write().await?;
                tokens::delete_token::<SessionClaims>(&mut *transaction, session).await?;
                operation.commit_unaudited(transaction).await
            })
            .await
    }

    /// Returns the digest of the token that created `link`.
    async fn resolve_link(&self, link: &Secret, peer_address: &str) -> Result<Digest> {
        let claims = self.authenticator.find_valid_claims(link.digest()).await?;
        let token_digest =
            claims.map(|SignInLinkClaims(digest)| digest).ok_or_else(expired_link_error);
        let audit_event =
            AuditEvent::new(Actor::Anonymous, "console.sign-in", format!("from {peer_address}"));
        self.audit_log.audit_if_denied(&audit_event, token_digest).await
    }

    async fn issue_secret<T: TokenClaims>(
        &self,
        db: &mut Connection,
        principal: &Principal,
        claims: T,
        ttl: DurationMs,
    ) -> Result<IssuedToken> {
        let (token, expires_at) = self.store_secret(db, claims, ttl).await?;
        Ok(IssuedToken { name: principal.actor.to_string(), token, expires_at: Some(expires_at) })
    }

    /// Returns a new secret for `claims`, and its expiry.
    pub(super) async fn store_secret<T: TokenClaims>(
        &self,
        db: &mut Connection,
        claims: T,
        ttl: DurationMs,
    ) -> Result<(Secret, Timestamp)> {
        let (secret, now) = (Secret::random(), self.clock.now());
        let row = TokenRow::new(&secret, secret.digest().to_string(), claims, now, Some(now + ttl));
        tokens::delete_expired_tokens::<T>(&mut *db, now).await?;
        tokens::insert_token(db, &row).await?;
        Ok((secret, now + ttl))
    }
}

fn expired_link_error() -> Error {
    let message = format!(
        "a link works once, within {SIGN_IN_LINK_TTL}; run `fleetcap console` to create another"
    );
    Error::new(ErrorKind::Unauthenticated, message)
}
