//! Authenticates an enrolled host by its key.

use fleetcap_protocol::{model::HostName, wire::HostKey};

use super::{credential::Credential, tokens::Authenticator};
use crate::{
    error::{Error, ErrorKind, Result, bail_with},
    model::Actor,
    store::{audit::AuditEvent, hosts},
};

/// A host that has authenticated with its key.
#[derive(Debug, Clone)]
pub struct AuthenticatedHost(HostName);

impl AuthenticatedHost {
    pub fn name(&self) -> &HostName {
        &self.0
    }

    pub fn new_audit_event(&self, action: &str, detail: String) -> AuditEvent {
        AuditEvent::new(Actor::Host(self.0.to_string()), action, detail)
    }
}

impl Authenticator {
    pub async fn authenticate_host(&self, credential: &Credential) -> Result<AuthenticatedHost> {
        let (bearer, peer_address) = (credential.bearer.as_ref(), &credential.peer_address);
        let Some((bearer, name)) = bearer.zip(bearer.and_then(HostKey::parse_bearer_host)) else {
            bail_with!(
                Unauthenticated,
                "this route is for enrolled workers, and requires a host's token"
            );
        };
        let secret = hosts::find_secret(self.store.reader_pool(), &name).await?;
        if secret.is_some_and(|secret| {
            HostKey::new(name.clone(), secret).derive_bearer_token() == *bearer
        }) {
            return Ok(AuthenticatedHost(name));
        }
        let message = format!(
            "{name} is not enrolled with this key: it was removed, or its name was given to \
             another machine; enroll it again with a join token"
        );
        let audit_event =
            AuditEvent::new(Actor::Anonymous, "authenticate", format!("from {peer_address}"));
        self.audit_log
            .audit_if_denied(&audit_event, Err(Error::new(ErrorKind::Unauthenticated, message)))
            .await
    }
}
