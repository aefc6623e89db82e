//! The browser's redirects to and from the OIDC provider, and the routes of `fleetcap login`.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, Query, State},
    http::{
        HeaderMap,
        header::{REFERRER_POLICY, SET_COOKIE},
    },
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use fleetcap_protocol::{
    api::{IssuedToken, LoginCodeRequest, OIDC_START_PATH, OidcStart, SignInMethods},
    model::Secret,
    text::truncate_text,
};
use headers::{Cookie, HeaderMapExt};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use utoipa_axum::routes;

use super::{
    extract::JsonBody,
    state::{AppState, Routes},
};
use crate::{
    auth::{CALLBACK_PATH, Credential},
    error::{Error, ErrorKind, Result},
    service::{PendingSignIn, ProviderResponse, SingleSignOnService},
};

const COOKIE_NAME: &str = "__Host-fleetcap-oidc";
const COOKIE_MAX_AGE_SECONDS: u32 = 900;
/// A browser limits a cookie to 4,096 bytes.
const MAX_PAGE_BYTES: usize = 1000;

pub fn build_browser_routes() -> Router<AppState> {
    Router::new()
        .route(OIDC_START_PATH, get(start_sign_in))
        .route(CALLBACK_PATH, get(finish_sign_in))
}

pub fn build_routes() -> Routes {
    Routes::new()
        .routes(routes!(get_sign_in_methods))
        .routes(routes!(exchange_login_code))
        .layer(DefaultBodyLimit::max(4096))
}

/// Lists how users can sign in, besides with a token.
#[utoipa::path(get, path = "/sign-in-methods", security(()),
    responses((status = 200, description = "The methods", body = SignInMethods)))]
async fn get_sign_in_methods(
    State(service): State<Arc<SingleSignOnService>>,
) -> Json<SignInMethods> {
    Json(service.get_sign_in_methods())
}

/// Exchanges the single-use code of `fleetcap login` for a token.
#[utoipa::path(post, path = "/login", security(()), request_body = LoginCodeRequest,
    responses((status = 200, description = "The user's token", body = IssuedToken)))]
async fn exchange_login_code(
    State(service): State<Arc<SingleSignOnService>>,
    Credential { peer_address, .. }: Credential,
    JsonBody(request): JsonBody<LoginCodeRequest>,
) -> Result<Json<IssuedToken>> {
    service.exchange_login_code(request, &peer_address).await.map(Json)
}

async fn start_sign_in(
    State(service): State<Arc<SingleSignOnService>>,
    Query(mut start): Query<OidcStart>,
) -> Response {
    start.page = start.page.filter(|page| is_console_page(page));
    match service.start_sign_in(start.clone()).await {
        Ok((url, pending)) => {
            let json = serde_json::to_vec(&pending).expect("a pending sign-in is plain data");
            build_redirect(url.as_str(), &BASE64_URL_SAFE_NO_PAD.encode(json))
        }
        Err(error) => build_redirect(&format_return_url(&start, Err(error)), ""),
    }
}

async fn finish_sign_in(
    State(service): State<Arc<SingleSignOnService>>,
    Credential { peer_address, .. }: Credential,
    Query(response): Query<ProviderResponse>,
    headers: HeaderMap,
) -> Response {
    let url = match read_cookie(&headers) {
        Some(pending) => {
            let result = service.finish_sign_in(&pending, response, &peer_address).await;
            format_return_url(&pending.start, result)
        }
        None => {
            let message = "this browser has no sign-in in progress; sign in again".to_owned();
            format_return_url(&OidcStart::default(), Err(Error::new(ErrorKind::Invalid, message)))
        }
    };
    build_redirect(&url, "")
}

fn read_cookie(headers: &HeaderMap) -> Option<PendingSignIn> {
    let json = BASE64_URL_SAFE_NO_PAD.decode(headers.typed_get::<Cookie>()?.get(COOKIE_NAME)?);
    serde_json::from_slice(&json.ok()?).ok()
}

/// Rejects anything that a browser could resolve to another origin, such as `//host` or `/\host`.
fn is_console_page(page: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_graphic() && !b"\\#".contains(&byte);
    page.starts_with('/')
        && !page.starts_with("//")
        && page.len() <= MAX_PAGE_BYTES
        && page.bytes().all(is_allowed)
}

/// Returns the URL that passes `result` to the CLI on the browser's machine, or to the console.
fn format_return_url(start: &OidcStart, result: Result<Secret>) -> String {
    let (name, value) = match result {
        Ok(code) if start.port.is_some() => ("code", code.expose().to_owned()),
        Ok(link) => ("link", link.expose().to_owned()),
        Err(error) => {
            let message = truncate_text(&error.to_string(), 600);
            ("error", utf8_percent_encode(&message, NON_ALPHANUMERIC).to_string())
        }
    };
    let page = start.page.as_deref().filter(|page| is_console_page(page));
    match start.port {
        Some(port) => format!("http://127.0.0.1:{port}/?{name}={value}"),
        None => format!("{}#{name}={value}", page.unwrap_or("/")),
    }
}

/// An empty `cookie_value` deletes the cookie. It is `Lax`, to return with the provider's redirect.
fn build_redirect(url: &str, cookie_value: &str) -> Response {
    let max_age = if cookie_value.is_empty() { 0 } else { COOKIE_MAX_AGE_SECONDS };
    let attributes = "Path=/; Secure; HttpOnly; SameSite=Lax";
    let cookie = format!("{COOKIE_NAME}={cookie_value}; Max-Age={max_age}; {attributes}");
    ([(SET_COOKIE, cookie.as_str()), (REFERRER_POLICY, "no-referrer")], Redirect::to(url))
        .into_response()
}
