//! Turns a sign-in at the OIDC provider into a token with the permissions of the user's group.
//!
//! Invariant: nothing is stored until the provider has authenticated a user, so any controller can
//! finish a sign-in, and an anonymous caller cannot fill the database.
//! Invariant: a token never appears in a URL. A browser gets only a single-use code.

use std::sync::Arc;

use fleetcap_protocol::{
    api::{IssuedToken, LoginCodeRequest, OidcStart, SignInMethods},
    model::{Digest, DurationMs, Secret},
    text::truncate_text,
};
use serde::{Deserialize, Serialize};
use url::Url;

use super::{
    dependencies::Dependencies,
    operation::Operation,
    sessions::{SessionService, SignInLinkClaims},
    text::format_truncated_list,
    tokens::resolve_scope,
};
use crate::{
    auth::{AuditLog, Authenticator, Identity, OidcProvider, SignInSecret},
    clock::Clock,
    error::{Error, ErrorKind, Result, bail_with},
    model::{Actor, Permissions},
    store::{
        Connection, Store,
        audit::AuditEvent,
        tokens::{self, TokenClaims, TokenRow},
    },
};

const AUDIT_ACTION: &str = "oidc.sign-in";
const CODE_TTL: DurationMs = DurationMs::from_secs(300);
/// For this long, a used nonce is remembered, and an expired token gets a precise error.
const RECORD_RETENTION: DurationMs = DurationMs::from_secs(86_400);

/// The state of a sign-in in progress, which the browser keeps in a cookie.
#[derive(Serialize, Deserialize)]
pub struct PendingSignIn {
    secret: SignInSecret,
    pub start: OidcStart,
}

/// The query with which the provider redirects the browser back.
#[derive(Deserialize)]
pub struct ProviderResponse {
    state: Option<Secret>,
    code: Option<String>,
    error: Option<String>,
    error_description: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct AuthenticatedUser {
    name: String,
    owner_id: String,
    permissions: Permissions,
}

/// The code that `fleetcap login` exchanges, together with the verifier of `challenge`.
#[derive(Serialize, Deserialize)]
struct LoginCodeClaims {
    user: AuthenticatedUser,
    challenge: Digest,
}

impl TokenClaims for LoginCodeClaims {
    const KIND: &str = "login-code";
}

#[derive(Serialize, Deserialize)]
struct UsedNonce;

impl TokenClaims for UsedNonce {
    const KIND: &str = "nonce";
}

pub struct SingleSignOnService {
    store: Store,
    clock: Clock,
    provider: Option<Arc<OidcProvider>>,
    audit_log: Arc<AuditLog>,
    authenticator: Arc<Authenticator>,
    sessions: Arc<SessionService>,
}

impl SingleSignOnService {
    pub(super) fn new(
        dependencies: &Dependencies,
        audit_log: Arc<AuditLog>,
        authenticator: Arc<Authenticator>,
        sessions: Arc<SessionService>,
    ) -> Self {
        Self {
            store: dependencies.store.clone(),
            clock: dependencies.clock.clone(),
            provider: dependencies.oidc_provider.clone(),
            audit_log,
            authenticator,
            sessions,
        }
    }

    pub fn get_sign_in_methods(&self) -> SignInMethods {
        SignInMethods { oidc: self.provider.is_some() }
    }

    /// Returns the provider's sign-in page, and the state that [`Self::finish_sign_in`] needs.
    pub async fn start_sign_in(&self, start: OidcStart) -> Result<(Url, PendingSignIn)> {
        if start.port.is_some() != start.challenge.is_some() {
            bail_with!(Invalid, "give both `port` and `challenge`, or neither");
        }
        let secret = SignInSecret::random();
        let url = self.get_provider()?.build_authorization_url(&secret).await.map_err(|error| {
            tracing::warn!("cannot use the OIDC provider: {error:#}");
            Error::new(ErrorKind::Unavailable, format!("cannot use the OIDC provider: {error:#}"))
        })?;
        Ok((url, PendingSignIn { secret, start }))
    }

    /// Returns a login code if `pending` has a challenge, and otherwise a sign-in link's secret.
    pub async fn finish_sign_in(
        &self,
        pending: &PendingSignIn,
        response: ProviderResponse,
        peer_address: &str,
    ) -> Result<Secret> {
        let origin = format!("from {peer_address}");
        let identity = self.verify_response(pending, response).await;
        let anonymous_event = AuditEvent::new(Actor::Anonymous, AUDIT_ACTION, &origin);
        let Identity { name, subject, owner_id, groups } =
            self.audit_log.audit_if_denied(&anonymous_event, identity).await?;
        let detail = format!("subject {subject}, {origin}");
        Operation::without_requirement(AuditEvent::new(
            Actor::User(name.clone()),
            AUDIT_ACTION,
            detail,
        ))
        .run(&self.store, &self.audit_log, |operation| async move {
            let Some(mapping) = self.get_provider()?.find_mapping(&groups) else {
                let groups = match groups.is_empty() {
                    true => "the provider sent no groups".to_owned(),
                    false => format!("the provider sent {}", format_truncated_list(&groups)),
                };
                bail_with!(
                    Forbidden,
                    "{name} is in no group that has access to fleetcap; {groups}"
                );
            };
            let permissions = resolve_scope(&self.store, mapping.to_permissions()).await?;
            let user = AuthenticatedUser { name, owner_id, permissions };
            let mut transaction = operation.begin_write().await?;
            self.record_nonce(&mut transaction, &pending.secret.derive_nonce()).await?;
            let (secret, _) = match pending.start.challenge {
                Some(challenge) => {
                    let claims = LoginCodeClaims { user, challenge };
                    self.sessions.store_secret(&mut transaction, claims, CODE_TTL).await?
                }
                None => {
                    let token = self.issue_token(&mut transaction, user).await?.token;
                    let claims = SignInLinkClaims(token.digest());
                    self.sessions.store_secret(&mut transaction, claims, CODE_TTL).await?
                }
            };
            let detail = format!("{} through the group {}", mapping.role, mapping.name);
            operation.with_audit_detail(&detail).commit(transaction, &()).await?;
            Ok(secret)
        })
        .await
    }

    pub async fn exchange_login_code(
        &self,
        LoginCodeRequest { code, verifier }: LoginCodeRequest,
        peer_address: &str,
    ) -> Result<IssuedToken> {
        let build_error = || {
            let message =
                format!("a code works once, within {CODE_TTL}; run `fleetcap login` again");
            Error::new(ErrorKind::Unauthenticated, message)
        };
        let claims = self.authenticator.find_valid_claims::<LoginCodeClaims>(code.digest()).await?;
        let claims = claims.filter(|claims| claims.challenge == verifier.digest());
        let actor = (claims.as_ref())
            .map_or(Actor::Anonymous, |claims| Actor::User(claims.user.name.clone()));
        Operation::without_requirement(AuditEvent::new(
            actor,
            "oidc.login",
            format!("from {peer_address}"),
        ))
        .run(&self.store, &self.audit_log, |operation| async move {
            let user = claims.ok_or_else(build_error)?.user;
            let mut transaction = operation.begin_write().await?;
            if !tokens::delete_token::<LoginCodeClaims>(&mut *transaction, &code).await? {
                return Err(build_error());
            }
            let issued = self.issue_token(&mut transaction, user).await?;
            operation.commit(transaction, &()).await?;
            Ok(issued)
        })
        .await
    }

    fn get_provider(&self) -> Result<&OidcProvider> {
        match &self.provider {
            Some(provider) => Ok(provider),
            None => bail_with!(NotFound, "this controller has no `[oidc]` settings; use a token"),
        }
    }

    async fn verify_response(
        &self,
        pending: &PendingSignIn,
        ProviderResponse { state, code, error, error_description }: ProviderResponse,
    ) -> Result<Identity> {
        if state != Some(pending.secret.derive_state()) {
            bail_with!(Unauthenticated, "this browser started another sign-in; sign in again");
        }
        let Some(code) = code else {
            let reason = truncate_text(&error_description.or(error).unwrap_or_default(), 300);
            bail_with!(Unauthenticated, "the provider denied the sign-in: {reason}");
        };
        let identity = self.get_provider()?.verify_code(code, &pending.secret).await;
        identity.map_err(|error| Error::new(ErrorKind::Unauthenticated, format!("{error:#}")))
    }

    /// Fails for a replay, even if the provider has accepted an authorization code twice.
    async fn record_nonce(&self, db: &mut Connection, nonce: &Secret) -> Result<()> {
        let now = self.clock.now();
        tokens::delete_expired_tokens::<UsedNonce>(&mut *db, now).await?;
        if tokens::find_by_secret::<UsedNonce>(&mut *db, nonce).await?.is_some() {
            bail_with!(Unauthenticated, "this sign-in was already used; sign in again");
        }
        let (name, expires_at) = (nonce.digest().to_string(), Some(now + RECORD_RETENTION));
        Ok(tokens::insert_token(db, &TokenRow::new(nonce, name, UsedNonce, now, expires_at))
            .await?)
    }

    async fn issue_token(
        &self,
        db: &mut Connection,
        user: AuthenticatedUser,
    ) -> Result<IssuedToken> {
        let AuthenticatedUser { name, owner_id, permissions } = user;
        let (token, now, name) =
            (Secret::random(), self.clock.now(), Actor::User(name).to_string());
        let expires_at = Some(now + self.get_provider()?.get_token_lifetime());
        let row_name = format!("{name}#{:.12}", Secret::random().digest());
        let row =
            TokenRow { owner_id, ..TokenRow::new(&token, row_name, permissions, now, expires_at) };
        tokens::delete_expired_user_tokens(&mut *db, now - RECORD_RETENTION).await?;
        tokens::insert_token(db, &row).await?;
        Ok(IssuedToken { name, token, expires_at })
    }
}
