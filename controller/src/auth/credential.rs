//! The secrets that a request presents, and its origin.

use fleetcap_protocol::model::Secret;

#[derive(Clone)]
pub struct Credential {
    /// An API token, a join token or a host's token. It takes precedence over `session`.
    pub bearer: Option<Secret>,
    pub session: Option<Secret>,
    /// The remote IP address, for the audit trail.
    pub peer_address: String,
}

impl Credential {
    /// Returns the session secret, unless a bearer token overrides it.
    pub fn get_effective_session(&self) -> Option<&Secret> {
        self.session.as_ref().filter(|_| self.bearer.is_none())
    }
}
