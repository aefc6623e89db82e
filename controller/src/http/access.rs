//! Routes for tokens, the audit trail and diagnostics.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, Query, State},
    http::StatusCode,
};
use fleetcap_protocol::api::{
    AuditEntry, AuditFilter, CaProof, CheckResult, IssuedToken, JoinTokenInfo, JoinTokenRequest,
    Token, TokenRequest, Version,
};
use utoipa_axum::routes;

use super::{
    extract::{IdempotencyKey, JsonBody},
    session,
    state::Routes,
};
use crate::{
    auth::Principal,
    error::Result,
    service::{DoctorService, TokenService},
};

pub fn build_routes() -> Routes {
    Routes::new()
        .routes(routes!(get_current_token))
        .routes(routes!(get_version))
        .routes(routes!(prove_ca))
        .routes(routes!(create_token, list_tokens))
        .routes(routes!(revoke_token))
        .routes(routes!(create_join_token, list_join_tokens))
        .routes(routes!(revoke_join_token))
        .routes(routes!(list_audit_entries))
        .routes(routes!(run_diagnostics))
        .routes(routes!(session::create_sign_in_link))
}

/// Describes the caller's token.
#[utoipa::path(get, path = "/whoami",
    responses((status = 200, description = "The token", body = Token)))]
async fn get_current_token(
    State(service): State<Arc<TokenService>>,
    principal: Principal,
) -> Result<Json<Token>> {
    service.describe_token(principal).await.map(Json)
}

/// Gets the controller's version.
#[utoipa::path(get, path = "/version",
    responses((status = 200, description = "The version", body = Version)))]
async fn get_version(
    State(service): State<Arc<DoctorService>>,
    principal: Principal,
) -> Result<Json<Version>> {
    service.get_version(&principal).await.map(Json)
}

/// Gets the controller's private CA, with a proof that only the holder of a token can verify.
#[utoipa::path(get, path = "/ca/{token_id}", security(()),
    params(("token_id" = String, Path, description = "The first 16 hex digits of the token's SHA-256")),
    responses((status = 200, description = "The CA and the proof", body = CaProof)))]
async fn prove_ca(
    State(service): State<Arc<TokenService>>,
    Path(token_id): Path<String>,
) -> Result<Json<CaProof>> {
    service.prove_ca(&token_id).await.map(Json)
}

/// Creates a token.
#[utoipa::path(post, path = "/tokens", params(IdempotencyKey), request_body = TokenRequest,
    responses((status = 201, description = "The token's secret, which is returned only once", body = IssuedToken)))]
async fn create_token(
    State(service): State<Arc<TokenService>>,
    principal: Principal,
    idempotency_key: IdempotencyKey,
    JsonBody(request): JsonBody<TokenRequest>,
) -> Result<(StatusCode, Json<IssuedToken>)> {
    Ok((
        StatusCode::CREATED,
        Json(service.create_token(&principal, request, idempotency_key.as_deref()).await?),
    ))
}

/// Lists the tokens that are not revoked.
#[utoipa::path(get, path = "/tokens",
    responses((status = 200, description = "The tokens, without secrets", body = Vec<Token>)))]
async fn list_tokens(
    State(service): State<Arc<TokenService>>,
    principal: Principal,
) -> Result<Json<Vec<Token>>> {
    service.list_tokens(&principal).await.map(Json)
}

/// Revokes a token.
#[utoipa::path(delete, path = "/tokens/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "The token is revoked")))]
async fn revoke_token(
    State(service): State<Arc<TokenService>>,
    principal: Principal,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    service.revoke_token(&principal, &name).await.map(|()| StatusCode::NO_CONTENT)
}

/// Creates a join token.
#[utoipa::path(post, path = "/join-tokens", params(IdempotencyKey), request_body = JoinTokenRequest,
    responses((status = 201, description = "The join token, which is returned only once", body = IssuedToken)))]
async fn create_join_token(
    State(service): State<Arc<TokenService>>,
    principal: Principal,
    idempotency_key: IdempotencyKey,
    JsonBody(request): JsonBody<JoinTokenRequest>,
) -> Result<(StatusCode, Json<IssuedToken>)> {
    Ok((
        StatusCode::CREATED,
        Json(service.create_join_token(&principal, request, idempotency_key.as_deref()).await?),
    ))
}

/// Lists the join tokens that are not revoked.
#[utoipa::path(get, path = "/join-tokens",
    responses((status = 200, description = "The join tokens, without secrets", body = Vec<JoinTokenInfo>)))]
async fn list_join_tokens(
    State(service): State<Arc<TokenService>>,
    principal: Principal,
) -> Result<Json<Vec<JoinTokenInfo>>> {
    service.list_join_tokens(&principal).await.map(Json)
}

/// Revokes a join token. Hosts that enrolled with it remain enrolled.
#[utoipa::path(delete, path = "/join-tokens/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "The join token is revoked")))]
async fn revoke_join_token(
    State(service): State<Arc<TokenService>>,
    principal: Principal,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    service.revoke_join_token(&principal, &name).await.map(|()| StatusCode::NO_CONTENT)
}

/// Reads the audit trail, newest first.
#[utoipa::path(get, path = "/audit", params(AuditFilter),
    responses((status = 200, description = "One page", body = Vec<AuditEntry>)))]
async fn list_audit_entries(
    State(service): State<Arc<TokenService>>,
    principal: Principal,
    Query(filter): Query<AuditFilter>,
) -> Result<Json<Vec<AuditEntry>>> {
    service.list_audit_entries(&principal, filter).await.map(Json)
}

/// Checks the controller's configuration and dependencies.
#[utoipa::path(get, path = "/doctor",
    responses((status = 200, description = "One result for each check", body = Vec<CheckResult>)))]
async fn run_diagnostics(
    State(service): State<Arc<DoctorService>>,
    principal: Principal,
) -> Result<Json<Vec<CheckResult>>> {
    service.run_diagnostics(&principal).await.map(Json)
}
