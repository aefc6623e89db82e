//! The authenticated caller, and the role and scope of its token.

use fleetcap_protocol::{
    api::Token,
    model::{Digest, Timestamp},
};

use crate::{
    model::{Actor, Permissions},
    store::{audit::AuditEvent, tokens::TokenRow},
};

#[derive(Debug, Clone)]
pub struct Principal {
    pub actor: Actor,
    /// Owns the principal's jobs, alerts, idempotency keys and rate limit. Unlike `actor`, it is
    /// never reused.
    pub owner_id: String,
    /// `None` for an internal principal, such as a trigger or a flight recorder.
    pub token_digest: Option<Digest>,
    /// Set if the principal authenticated with a session cookie.
    pub session_digest: Option<Digest>,
    pub permissions: Permissions,
    /// The creation time of the token. It is zero for an internal principal.
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

impl Principal {
    /// Creates a principal without a token, for background or deferred work of the controller.
    pub fn new_internal(actor: Actor, permissions: Permissions) -> Self {
        Self {
            owner_id: actor.to_string(),
            actor,
            token_digest: None,
            session_digest: None,
            permissions,
            created_at: Timestamp(0),
            expires_at: None,
        }
    }

    pub fn new_audit_event(
        &self,
        action: impl Into<String>,
        detail: impl Into<String>,
    ) -> AuditEvent {
        AuditEvent::new(self.actor.to_string(), action, detail)
    }
}

impl From<TokenRow<Permissions>> for Principal {
    fn from(token: TokenRow<Permissions>) -> Self {
        let TokenRow {
            digest, owner_id, name, claims: permissions, created_at, expires_at, ..
        } = token;
        let (token_digest, session_digest) = (Some(digest), None);
        let actor = Actor::from_token_name(&name);
        Self { actor, owner_id, token_digest, session_digest, permissions, created_at, expires_at }
    }
}

impl From<Principal> for Token {
    fn from(Principal { actor, permissions, created_at, expires_at, .. }: Principal) -> Self {
        let Permissions { role, on, recipes, apps } = permissions;
        Self { name: actor.to_string(), role, on, recipes, apps, created_at, expires_at }
    }
}
