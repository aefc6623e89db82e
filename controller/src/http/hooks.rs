//! Receives Alertmanager webhooks and OTLP exports.
//!
//! Invariant: every transient error is a 503, the only status that both kinds of sender retry.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::to_bytes,
    extract::{FromRef, FromRequestParts, Request, State},
    http::{
        HeaderValue, StatusCode,
        header::{CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER},
        request::Parts,
    },
    response::{IntoResponse, Response},
    routing::post,
};
use fleetcap_protocol::api::{AlertReceipt, Problem};
use tokio::{sync::Semaphore, task::spawn_blocking};

use super::{
    body_budget::OTLP_BUDGET,
    extract::{JsonBody, read_body},
    problem::build_problem_response,
    revalidation::Authentication,
    state::AppState,
};
use crate::{
    auth::{Authenticator, Credential, Principal},
    error::Error,
    integrations::{
        alertmanager::Notification,
        otlp::{Encoding, ExceptionBatch, OtlpDecodeError, Signal},
    },
    service::AlertService,
};

/// A decoded export takes many times its size in memory.
static DECODE_PERMITS: Semaphore = Semaphore::const_new(2);

/// A principal that authenticated with an API token. Transient errors are retryable responses.
pub struct AlertSender(Principal);

impl FromRequestParts<AppState> for AlertSender {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, state: &AppState) -> Result<Self, Response> {
        let authenticator = Arc::<Authenticator>::from_ref(state);
        let Ok(credential) = Credential::from_request_parts(parts, state).await;
        let principal = authenticator.authenticate_token(&credential).await;
        let principal = principal.map_err(to_error_response)?;
        Authentication::record_principal(&parts.extensions, authenticator, &principal);
        Ok(Self(principal))
    }
}

/// Receives Alertmanager's webhook. Alerts are stored before the response; triggers run afterwards.
#[utoipa::path(post, path = "/hooks/alertmanager", request_body = Notification,
    responses((status = 200, description = "The alerts are stored", body = AlertReceipt)))]
pub async fn receive_alertmanager(
    State(service): State<Arc<AlertService>>,
    AlertSender(principal): AlertSender,
    body: Result<JsonBody<Notification>, Response>,
) -> Response {
    match body {
        Ok(JsonBody(body)) => {
            let alerts = body.into_alerts(&principal.actor.to_string(), &principal.owner_id);
            match service.ingest_alerts(&principal, alerts).await {
                Ok(receipt) => Json(receipt).into_response(),
                Err(error) => to_error_response(error),
            }
        }
        Err(rejection) => into_retryable_response(rejection),
    }
}

/// Uses the standard OTLP paths, so that an agent needs only the controller's address.
pub fn build_otlp_routes() -> Router<AppState> {
    let build_route = |signal| {
        post(
            move |State(service): State<Arc<AlertService>>,
                  sender: Result<AlertSender, Response>,
                  request: Request| {
                handle_otlp_export(service, sender, signal, request)
            },
        )
    };
    Router::new()
        .route("/v1/traces", build_route(Signal::Traces))
        .route("/v1/logs", build_route(Signal::Logs))
        .route("/v1/metrics", build_route(Signal::Metrics))
}

async fn handle_otlp_export(
    service: Arc<AlertService>,
    sender: Result<AlertSender, Response>,
    signal: Signal,
    request: Request,
) -> Response {
    let media_type = get_lowercase_header(&request, CONTENT_TYPE.as_str());
    let matches_media_type = |encoding: &Encoding| {
        media_type.split(';').next().map(str::trim) == Some(encoding.media_type())
    };
    let Some(encoding) = [Encoding::Protobuf, Encoding::Json].into_iter().find(matches_media_type)
    else {
        let message = "unsupported Content-Type: send application/x-protobuf or application/json; \
                       gRPC is not supported"
            .to_owned();
        return build_problem_response(StatusCode::UNSUPPORTED_MEDIA_TYPE, message);
    };
    let result = match sender {
        Ok(AlertSender(principal)) => {
            ingest_otlp_export(&service, &principal, signal, encoding, request).await
        }
        Err(response) => Err(Box::new(response)),
    };
    let media_type = [(CONTENT_TYPE, encoding.media_type())];
    match result {
        Ok(dropped_count) => {
            let message =
                "the limits are 2,000 exceptions per export and 1,000 firing exception groups";
            (media_type, encoding.encode_success(signal, dropped_count, message)).into_response()
        }
        Err(response) => {
            let (mut parts, body) = into_retryable_response(*response).into_parts();
            parts.headers.remove(CONTENT_TYPE);
            let body = to_bytes(body, usize::MAX).await.unwrap_or_default();
            let message = match serde_json::from_slice(&body) {
                Ok(Problem { error, .. }) => error,
                _ if parts.status == StatusCode::PAYLOAD_TOO_LARGE => {
                    OtlpDecodeError::TooLarge.to_string()
                }
                _ => String::from_utf8_lossy(&body).into_owned(),
            };
            (parts, media_type, encoding.encode_failure(message)).into_response()
        }
    }
}

/// Decodes and stores an export. Returns the number of dropped exceptions.
async fn ingest_otlp_export(
    service: &AlertService,
    principal: &Principal,
    signal: Signal,
    encoding: Encoding,
    request: Request,
) -> Result<usize, Box<Response>> {
    let is_gzip = match get_lowercase_header(&request, CONTENT_ENCODING.as_str()).as_str() {
        "gzip" => true,
        "" | "identity" => false,
        _ => {
            let message = "unsupported Content-Encoding: use gzip or identity".to_owned();
            return Err(build_problem_response(StatusCode::UNSUPPORTED_MEDIA_TYPE, message).into());
        }
    };
    let body = read_body(request, &OTLP_BUDGET).await?;
    let permit = DECODE_PERMITS.acquire().await;
    let decode = move || (ExceptionBatch::decode_export(&body, signal, encoding, is_gzip), permit);
    // The permit also covers the decoded exceptions, until they are stored.
    let (batch, _permit) = spawn_blocking(decode).await.expect("reading an export does not panic");
    let batch = match batch {
        Ok(batch) => batch,
        Err(error @ (OtlpDecodeError::TooLarge | OtlpDecodeError::TooManyElements { .. })) => {
            return Err(
                build_problem_response(StatusCode::PAYLOAD_TOO_LARGE, error.to_string()).into()
            );
        }
        Err(error) => {
            return Err(build_problem_response(StatusCode::BAD_REQUEST, error.to_string()).into());
        }
    };
    Ok(batch.dropped_count
        + service
            .ingest_exceptions(principal, batch.exceptions)
            .await
            .map_err(to_error_response)?)
}

fn get_lowercase_header(request: &Request, name: &str) -> String {
    let value = request.headers().get(name).and_then(|value| value.to_str().ok());
    value.unwrap_or_default().trim().to_ascii_lowercase()
}

fn to_error_response(error: Error) -> Response {
    into_retryable_response(error.into_response())
}

fn into_retryable_response(mut response: Response) -> Response {
    if let 408 | 429 | 507 = response.status().as_u16() {
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}
