//! Signs a browser in and out, with a cookie.
//!
//! Invariant: a cookie authorizes changes only for same-origin requests. A browser reports the
//! origin in `Sec-Fetch-Site`, which scripts cannot set.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, HeaderName, StatusCode, header::SET_COOKIE},
    response::IntoResponse,
    routing::post,
};
use fleetcap_protocol::api::{IssuedToken, Token};

use super::{
    extract::{COOKIE_NAME, JsonBody, require_same_origin},
    state::AppState,
};
use crate::{
    auth::Credential,
    error::Result,
    service::{SESSION_TTL, SessionService, SignInCredential},
};

pub fn build_routes() -> Router<AppState> {
    let body_limit = axum::extract::DefaultBodyLimit::max(4096);
    Router::new().route("/session", post(sign_in).delete(sign_out).layer(body_limit))
}

/// Creates the secret of a single-use link that signs a browser in as the caller: `/#link=SECRET`.
#[utoipa::path(post, path = "/sign-in-links",
    responses((status = 201, description = "The secret, valid for 5 minutes", body = IssuedToken)))]
pub async fn create_sign_in_link(
    State(service): State<Arc<SessionService>>,
    credential: Credential,
) -> Result<(StatusCode, Json<IssuedToken>)> {
    Ok((StatusCode::CREATED, Json(service.create_sign_in_link(&credential).await?)))
}

async fn sign_in(
    State(service): State<Arc<SessionService>>,
    Credential { peer_address, .. }: Credential,
    headers: HeaderMap,
    JsonBody(credential): JsonBody<SignInCredential>,
) -> Result<impl IntoResponse> {
    require_same_origin(&headers)?;
    let (session, principal) = service.sign_in(credential, &peer_address).await?;
    Ok((
        build_set_cookie_header(session.expose(), SESSION_TTL.as_millis() / 1000),
        Json(Token::from(principal)),
    ))
}

async fn sign_out(
    State(service): State<Arc<SessionService>>,
    credential: Credential,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    require_same_origin(&headers)?;
    if let Some(session) = credential.session {
        service.sign_out(&session).await?;
    }
    Ok((StatusCode::NO_CONTENT, build_set_cookie_header("", 0)))
}

fn build_set_cookie_header(value: &str, max_age_seconds: u64) -> [(HeaderName, String); 1] {
    let attributes = "Path=/; Secure; HttpOnly; SameSite=Strict";
    [(SET_COOKIE, format!("{COOKIE_NAME}={value}; Max-Age={max_age_seconds}; {attributes}"))]
}
