//! Tokens, join tokens and the audit trail.

use std::sync::Arc;

use fleetcap_common::setup::JoinToken;
use fleetcap_protocol::{
    api::{
        AuditEntry, AuditFilter, CaProof, IssuedToken, JoinTokenInfo, JoinTokenRequest, Token,
        TokenRequest,
    },
    model::{DurationMs, Secret, Timestamp, validate_labels},
    text::{format_suggestion, truncate_text},
    wire::HEARTBEAT_TIMEOUT,
};
use serde::Serialize;

use super::{
    dependencies::{Dependencies, PublicEndpoint},
    hosts::select::resolve_stored_selector,
    operation::{AuthorizedOperation, Operation},
    validation::validate_page_size,
};
use crate::{
    auth::{AuditLog, Principal, Requirement},
    clock::Clock,
    error::{Result, bail_with},
    model::{Actor, Alphabet, JoinPolicy, Permissions, is_valid_name},
    store::{
        Store,
        audit::{self, AuditEvent},
        to_json,
        tokens::{self, TokenClaims, TokenRow},
    },
};

/// The lifetimes of tokens whose requests omit `expires_in`.
const TOKEN_LIFETIME: DurationMs = DurationMs::from_secs(90 * 86_400);
const JOIN_TOKEN_LIFETIME: DurationMs = DurationMs::from_secs(86_400);

pub struct TokenService {
    store: Store,
    clock: Clock,
    endpoint: PublicEndpoint,
    audit_log: Arc<AuditLog>,
}

impl TokenService {
    pub(super) fn new(dependencies: &Dependencies, audit_log: Arc<AuditLog>) -> Self {
        Self {
            store: dependencies.store.clone(),
            clock: dependencies.clock.clone(),
            endpoint: dependencies.endpoint.clone(),
            audit_log,
        }
    }

    pub async fn create_token(
        &self,
        principal: &Principal,
        request: TokenRequest,
        idempotency_key: Option<&str>,
    ) -> Result<IssuedToken> {
        let operation = build_create_operation::<Permissions>(principal, &request, idempotency_key);
        let TokenRequest { name, role, expires_in, on, recipes, apps } = request;
        operation
            .run(&self.store, &self.audit_log, |operation| async move {
                let claims = Permissions { role, on, recipes, apps };
                claims.validate_scope()?;
                let claims = resolve_scope(&self.store, claims).await?;
                let (secret, token) =
                    self.generate_token(principal, name, claims, expires_in, TOKEN_LIFETIME)?;
                issue_token(operation, secret, token).await
            })
            .await
    }

    pub async fn create_join_token(
        &self,
        principal: &Principal,
        request: JoinTokenRequest,
        idempotency_key: Option<&str>,
    ) -> Result<IssuedToken> {
        let operation = build_create_operation::<JoinPolicy>(principal, &request, idempotency_key);
        let JoinTokenRequest { name, expires_in, uses, labels, remove_after } = request;
        operation
            .run(&self.store, &self.audit_log, |operation| async move {
                validate_labels(&labels)?;
                if uses == Some(0) {
                    bail_with!(
                        Invalid,
                        "`uses` must be at least 1 for a join token; omit it for unlimited uses"
                    );
                }
                if remove_after.is_some_and(|duration| duration < HEARTBEAT_TIMEOUT) {
                    bail_with!(
                        Invalid,
                        "`forget_after` must be {HEARTBEAT_TIMEOUT} or more, which is the \
                         heartbeat timeout"
                    );
                }
                let claims = JoinPolicy { labels, remove_after };
                let (secret, token) =
                    self.generate_token(principal, name, claims, expires_in, JOIN_TOKEN_LIFETIME)?;
                let issued =
                    issue_token(operation, secret, TokenRow { remaining_uses: uses, ..token })
                        .await?;
                Ok(IssuedToken { token: self.build_join_token(issued.token).encode(), ..issued })
            })
            .await
    }

    /// Returns a new secret and its row, which is not stored yet.
    fn generate_token<T: TokenClaims>(
        &self,
        creator: &Principal,
        name: String,
        claims: T,
        requested_lifetime: Option<DurationMs>,
        default_lifetime: DurationMs,
    ) -> Result<(Secret, TokenRow<T>)> {
        let (secret, now) = (Secret::random(), self.clock.now());
        let expires_at = compute_expiry(creator, requested_lifetime, default_lifetime, now)?;
        let token = TokenRow::new(&secret, name, claims, now, Some(expires_at));
        Ok((secret, token))
    }

    pub fn build_join_token(&self, secret: Secret) -> JoinToken {
        let ca_sha256 = self.endpoint.ca.as_ref().map(|ca| Secret::new(ca).digest());
        JoinToken { url: self.endpoint.url.clone(), ca_sha256, secret }
    }

    /// Returns the secret for a credentials file in the data directory: `existing_secret` if it is
    /// in the database, even if revoked, or else a new one. Anyone who can delete the file can also
    /// read the database. Also returns the reason why an existing token is invalid.
    pub async fn get_or_create_bootstrap_secret<T: TokenClaims>(
        &self,
        existing_secret: Option<Secret>,
        name: &str,
        claims: T,
    ) -> Result<(Secret, Option<String>)> {
        let audit_event = AuditEvent::new(Actor::Controller, format!("{}.create", T::KIND), "");
        Operation::without_requirement(audit_event)
            .run(&self.store, &self.audit_log, |operation| async move {
                let (mut transaction, now) = (operation.begin_write().await?, self.clock.now());
                if let Some(secret) = existing_secret
                    && let Some(token) =
                        tokens::find_by_secret::<T>(&mut *transaction, &secret).await?
                {
                    return Ok((secret, token.get_invalid_reason(now)));
                }
                let secret = Secret::random();
                let mut token = TokenRow::new(&secret, name.to_owned(), claims, now, None);
                for suffix in 2.. {
                    if tokens::find_by_name::<T>(&mut *transaction, &token.name).await?.is_none() {
                        break;
                    }
                    token.name = format!("{name}-{suffix}");
                }
                tokens::insert_token(&mut *transaction, &token).await?;
                let detail = format!("{}, for the data directory", token.name);
                operation.with_audit_detail(&detail).commit(transaction, &()).await?;
                Ok((secret, None))
            })
            .await
    }

    pub async fn describe_token(&self, principal: Principal) -> Result<Token> {
        self.audit_log.require_viewer(&principal).await?;
        Ok(principal.into())
    }

    pub async fn list_tokens(&self, principal: &Principal) -> Result<Vec<Token>> {
        let tokens = self.list_token_rows::<Permissions>(principal).await?;
        Ok(tokens.into_iter().map(|token| Principal::from(token).into()).collect())
    }

    pub async fn list_join_tokens(&self, principal: &Principal) -> Result<Vec<JoinTokenInfo>> {
        let to_token_info = |token: TokenRow<JoinPolicy>| JoinTokenInfo {
            name: token.name,
            uses_left: token.remaining_uses,
            labels: token.claims.labels,
            remove_after: token.claims.remove_after,
            created_at: token.created_at,
            expires_at: token.expires_at,
        };
        Ok(self.list_token_rows(principal).await?.into_iter().map(to_token_info).collect())
    }

    async fn list_token_rows<T: TokenClaims>(
        &self,
        principal: &Principal,
    ) -> Result<Vec<TokenRow<T>>> {
        let action = format!("{}.list", T::KIND);
        self.audit_log.authorize_read(principal, Requirement::UnscopedAdmin, &action).await?;
        Ok(tokens::list_tokens(self.store.reader_pool()).await?)
    }

    pub async fn revoke_token(&self, principal: &Principal, name: &str) -> Result<()> {
        self.revoke_by_name::<Permissions>(principal, name).await
    }

    pub async fn revoke_join_token(&self, principal: &Principal, name: &str) -> Result<()> {
        self.revoke_by_name::<JoinPolicy>(principal, name).await
    }

    async fn revoke_by_name<T: TokenClaims>(
        &self,
        principal: &Principal,
        name: &str,
    ) -> Result<()> {
        let name = truncate_text(name, 300);
        let audit_event = principal.new_audit_event(format!("{}.revoke", T::KIND), &name);
        let operation = Operation::new(principal, Requirement::UnscopedAdmin, audit_event);
        operation
            .run(&self.store, &self.audit_log, |operation| async move {
                let mut transaction = operation.begin_write().await?;
                let existing_tokens = tokens::list_tokens::<T>(&mut *transaction).await?;
                // A user's name revokes all of that user's sign-ins.
                let get_owner =
                    |token: &TokenRow<T>| Actor::from_token_name(&token.name).to_string();
                let owners: Vec<_> = existing_tokens.iter().map(get_owner).collect();
                if !owners.contains(&name) {
                    let hint = format_suggestion(&name, owners.iter().map(String::as_str));
                    bail_with!(NotFound, "there is no {} `{name}`; {hint}", T::KIND);
                }
                for token in existing_tokens.iter().filter(|token| get_owner(token) == name) {
                    tokens::revoke_token::<T>(&mut *transaction, &token.name).await?;
                }
                operation.commit(transaction, &()).await
            })
            .await
    }

    pub async fn list_audit_entries(
        &self,
        principal: &Principal,
        filter: AuditFilter,
    ) -> Result<Vec<AuditEntry>> {
        self.audit_log.authorize_read(principal, Requirement::UnscopedAdmin, "audit.read").await?;
        let Ok(before) = filter.before.as_deref().map_or(Ok(i64::MAX), str::parse) else {
            bail_with!(Invalid, "`before` must be the id of an audit entry");
        };
        Ok(audit::list_entries(
            self.store.reader_pool(),
            &filter,
            before,
            validate_page_size(filter.limit)?,
        )
        .await?)
    }

    /// `token_id` is a prefix of the digest of a valid token.
    pub async fn prove_ca(&self, token_id: &str) -> Result<CaProof> {
        let is_valid_id = token_id.len() == CaProof::TOKEN_ID_LENGTH
            && token_id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let token = match is_valid_id {
            true => tokens::find_by_digest_prefix(self.store.reader_pool(), token_id).await?,
            false => None,
        };
        let is_valid =
            |token: &TokenRow<Permissions>| token.get_invalid_reason(self.clock.now()).is_none();
        match (self.endpoint.ca.clone(), token.filter(is_valid)) {
            (Some(ca), Some(token)) => Ok(CaProof::new(ca, token.digest)),
            (None, _) => bail_with!(NotFound, "this controller has no private CA"),
            (_, None) => bail_with!(NotFound, "the token is unknown, expired or revoked"),
        }
    }

    pub fn endpoint(&self) -> &PublicEndpoint {
        &self.endpoint
    }
}

pub(super) async fn resolve_scope(store: &Store, mut claims: Permissions) -> Result<Permissions> {
    if let Some(selector) = &mut claims.on {
        *selector = resolve_stored_selector(store, selector).await?;
    }
    Ok(claims)
}

fn build_create_operation<'a, T: TokenClaims>(
    principal: &'a Principal,
    request: &impl Serialize,
    idempotency_key: Option<&str>,
) -> Operation<'a> {
    let audit_event = principal.new_audit_event(format!("{}.create", T::KIND), to_json(request));
    Operation::new(principal, Requirement::UnscopedAdmin, audit_event)
        .with_idempotency_key(idempotency_key, request)
}

/// Computes a new token's expiry, which is never later than that of `creator`.
fn compute_expiry(
    creator: &Principal,
    requested_lifetime: Option<DurationMs>,
    default_lifetime: DurationMs,
    now: Timestamp,
) -> Result<Timestamp> {
    const MAX_TOKEN_LIFETIME: DurationMs = DurationMs::from_secs(3650 * 86_400);
    let lifetime = requested_lifetime.unwrap_or(default_lifetime);
    if lifetime == DurationMs::ZERO || lifetime > MAX_TOKEN_LIFETIME {
        bail_with!(
            Invalid,
            "a token must expire in more than 0s and at most {MAX_TOKEN_LIFETIME}, got {lifetime}"
        );
    }
    let expiry_time = now + lifetime;
    match creator.expires_at.filter(|&creator_expiry| creator_expiry < expiry_time) {
        Some(creator_expiry) if requested_lifetime.is_some() => bail_with!(
            Forbidden,
            "the token `{}` expires at {creator_expiry}, and cannot create one that outlives it; \
             request a shorter lifetime",
            creator.actor
        ),
        creator_expiry => Ok(creator_expiry.unwrap_or(expiry_time)),
    }
}

async fn issue_token<T: TokenClaims>(
    operation: AuthorizedOperation,
    secret: Secret,
    token: TokenRow<T>,
) -> Result<IssuedToken> {
    let (kind, name) = (T::KIND, &token.name);
    if !is_valid_name(name, Alphabet::TOKEN) {
        bail_with!(
            Invalid,
            "a {kind}'s name must be 1 to 64 letters, digits and `-_.@`, and begin with a letter \
             or digit"
        );
    }
    let mut transaction = operation.begin_write().await?;
    // A retry means that the first response was lost with its secret, so replace that token.
    let previous_created_at: Option<Timestamp> = operation.load_response(&mut *transaction).await?;
    if let Some(existing_token) = tokens::find_by_name::<T>(&mut *transaction, name).await? {
        if existing_token.get_invalid_reason(token.created_at).is_none()
            && previous_created_at != Some(existing_token.created_at)
        {
            bail_with!(
                Conflict,
                "there is already a {kind} `{name}`; choose another name, or run `fleetcap {kind} \
                 revoke {name}`"
            );
        }
        tokens::revoke_token::<T>(&mut *transaction, name).await?;
    }
    tokens::insert_token(&mut *transaction, &token).await?;
    let operation = match token.expires_at {
        Some(expiry_time) => operation.with_audit_detail(&format!("expires {expiry_time}")),
        None => operation,
    };
    operation.commit(transaction, &token.created_at).await?;
    Ok(IssuedToken { name: token.name, token: secret, expires_at: token.expires_at })
}
