//! Authentication, authorization, and the audit of denials.

mod audit_log;
mod credential;
mod host_keys;
mod oidc;
mod policy;
mod principal;
mod revocation;
mod sessions;
mod tokens;

pub use self::{
    audit_log::AuditLog,
    credential::Credential,
    host_keys::AuthenticatedHost,
    oidc::{CALLBACK_PATH, Identity, OidcProvider, SignInSecret},
    policy::{Authorizer, Requirement},
    principal::Principal,
    revocation::find_assigner,
    sessions::SessionClaims,
    tokens::{Authenticator, validate_token},
};
