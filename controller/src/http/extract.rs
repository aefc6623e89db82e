//! Axum extractors for credentials, idempotency keys and request bodies.

use std::{error::Error as _, sync::Arc, time::Duration};

use axum::{
    Json,
    extract::{FromRef, FromRequest, FromRequestParts, Request, rejection::JsonRejection},
    http::{HeaderMap, StatusCode, request::Parts},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use fleetcap_protocol::{api::IDEMPOTENCY_KEY, model::Secret};
use headers::{Authorization, Cookie, HeaderMapExt, authorization::Bearer};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use super::{
    admission::ConnectionState,
    body_budget::{JSON_BUDGET, apply_budget},
    problem::build_problem_response,
    revalidation::Authentication,
    state::AppState,
};
use crate::{
    auth::{AuthenticatedHost, Authenticator, Credential, Principal},
    error::{Error, ErrorKind},
    integrations::otlp::count_json_containers,
    model::JobRef,
};

/// A nonempty object takes about 600 bytes once decoded. An Alertmanager alert is 3 objects.
const MAX_JSON_CONTAINERS: usize = 100_000;
const BODY_READ_TIMEOUT: Duration = Duration::from_secs(30);

/// The `__Host-` prefix prevents other hosts in the domain from setting the cookie.
pub const COOKIE_NAME: &str = "__Host-fleetcap";

/// The remote IP address of a connection.
#[derive(Clone)]
pub struct PeerAddress(pub String);

/// The only code that reads credentials from a request.
impl FromRequestParts<AppState> for Credential {
    type Rejection = !;

    async fn from_request_parts(parts: &mut Parts, _: &AppState) -> Result<Self, !> {
        let bearer = parts.headers.typed_get::<Authorization<Bearer>>();
        let cookies = parts.headers.typed_get::<Cookie>();
        let peer = parts.extensions.get::<PeerAddress>();
        Ok(Self {
            bearer: bearer.map(|header| Secret::new(header.token().trim())),
            session: cookies.and_then(|cookies| cookies.get(COOKIE_NAME).map(Secret::new)),
            peer_address: peer.map(|peer| peer.0.clone()).unwrap_or_default(),
        })
    }
}

async fn mark_authenticated(parts: &Parts) {
    if let Some(connection) = parts.extensions.get::<Arc<ConnectionState>>() {
        connection.mark_authenticated().await;
    }
}

impl FromRequestParts<AppState> for Principal {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &AppState) -> Result<Self, Error> {
        let authenticator = Arc::<Authenticator>::from_ref(state);
        let Ok(credential) = Credential::from_request_parts(parts, state).await;
        if credential.get_effective_session().is_some() && !parts.method.is_safe() {
            require_same_origin(&parts.headers)?;
        }
        let principal = authenticator.authenticate(&credential).await?;
        mark_authenticated(parts).await;
        Authentication::record_principal(&parts.extensions, authenticator, &principal);
        Ok(principal)
    }
}

impl FromRequestParts<AppState> for AuthenticatedHost {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &AppState) -> Result<Self, Error> {
        let authenticator = Arc::<Authenticator>::from_ref(state);
        let Ok(credential) = Credential::from_request_parts(parts, state).await;
        let host = authenticator.authenticate_host(&credential).await?;
        mark_authenticated(parts).await;
        Ok(host)
    }
}

#[derive(utoipa::IntoParams)]
#[into_params(names("Idempotency-Key"), parameter_in = Header)]
pub struct IdempotencyKey(
    /// Any unique text. For one day, a retry with the same key has no additional effect.
    Option<String>,
);

impl IdempotencyKey {
    pub fn as_deref(&self) -> Option<&str> {
        self.0.as_deref()
    }
}

impl FromRequestParts<AppState> for IdempotencyKey {
    type Rejection = !;

    async fn from_request_parts(parts: &mut Parts, _: &AppState) -> Result<Self, !> {
        let key = parts.headers.get(IDEMPOTENCY_KEY).filter(|key| !key.is_empty());
        Ok(Self(key.map(|key| key.as_bytes().escape_ascii().to_string())))
    }
}

/// A JSON body. `Content-Type` is ignored, since CSRF protection relies on `Sec-Fetch-Site`.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned> FromRequest<AppState> for JsonBody<T> {
    type Rejection = Response;

    async fn from_request(request: Request, _: &AppState) -> Result<Self, Response> {
        let body = read_body(request, &JSON_BUDGET).await.map_err(|response| *response)?;
        let container_count = count_json_containers(&body);
        if container_count > MAX_JSON_CONTAINERS {
            let message = format!(
                "the JSON body has {container_count} objects and arrays, and the limit is \
                 {MAX_JSON_CONTAINERS}; send smaller requests"
            );
            return Err(build_problem_response(StatusCode::BAD_REQUEST, message));
        }
        match Json::from_bytes(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body)) {
            Ok(Json(value)) => Ok(Self(value)),
            // The text of the error itself is about deserialization. Its source names the field.
            Err(JsonRejection::JsonDataError(ref error)) if let Some(cause) = error.source() => {
                let cause = cause.to_string();
                let message =
                    cause.rsplit_once(" at line ").map_or(&*cause, |(message, _)| message);
                Err(build_problem_response(StatusCode::BAD_REQUEST, message.to_owned()))
            }
            Err(error) => Err((StatusCode::BAD_REQUEST, error.body_text()).into_response()),
        }
    }
}

pub async fn read_body(
    request: Request,
    budget: &'static Semaphore,
) -> Result<Bytes, Box<Response>> {
    let authentication = request.extensions().get::<Authentication>().cloned().unwrap_or_default();
    let request = apply_budget(request, budget);
    let Ok(body) = tokio::time::timeout(BODY_READ_TIMEOUT, Bytes::from_request(request, &())).await
    else {
        let message =
            format!("the request's body did not arrive within {BODY_READ_TIMEOUT:?}; try again");
        return Err(build_problem_response(StatusCode::REQUEST_TIMEOUT, message).into());
    };
    authentication.revalidate_principal().await.map_err(Error::into_response)?;
    body.map_err(|rejection| rejection.into_response().into())
}

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
pub struct JobPath {
    /// A job id, a unique prefix of one, or `last` for the caller's newest job.
    #[param(value_type = String)]
    pub job: JobRef,
}

pub fn require_same_origin(headers: &HeaderMap) -> Result<(), Error> {
    if headers.get("sec-fetch-site").is_some_and(|site| site == "same-origin") {
        return Ok(());
    }
    let message = "only the console's own pages may do this with a cookie; use a current browser, \
                   or send a token as `Authorization: Bearer`";
    Err(Error::new(ErrorKind::Forbidden, message.to_owned()))
}
