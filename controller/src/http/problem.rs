//! Converts every error, including axum's rejections, into a status code and a [`Problem`].

use axum::{
    Json,
    body::to_bytes,
    http::{
        HeaderValue, StatusCode,
        header::{
            ALLOW, CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE,
            X_CONTENT_TYPE_OPTIONS,
        },
    },
    response::{IntoResponse, Response},
};
use fleetcap_protocol::{
    api::{ErrorCode, PREFIX, Problem},
    text::{sanitize_text, truncate_text},
};

use crate::error::{Error, ErrorKind};

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let (kind, problem) = match self {
            Self::Rejected(kind, problem) => (kind, problem),
            Self::NeedsConsent(plan) => {
                let mut body = serde_json::json!(plan);
                body["error"] = Self::NeedsConsent(plan).to_string().into();
                body["code"] = serde_json::json!(ErrorCode::ConsentRequired);
                return (StatusCode::PRECONDITION_REQUIRED, Json(body)).into_response();
            }
        };
        let status = match kind {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
            ErrorKind::Forbidden => StatusCode::FORBIDDEN,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Gone => StatusCode::GONE,
            ErrorKind::Corrupt => StatusCode::UNPROCESSABLE_ENTITY,
            ErrorKind::Busy => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::InsufficientStorage => StatusCode::INSUFFICIENT_STORAGE,
            ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        build_problem_response(status, problem)
    }
}

pub fn build_problem_response(status: StatusCode, problem: impl Into<Problem>) -> Response {
    let mut problem = problem.into();
    problem.error = sanitize_text(&truncate_text(&problem.error, 8 << 10));
    problem.code.get_or_insert(ErrorCode::from_status(status.as_u16()));
    let mut response = (status, Json(problem)).into_response();
    let header = match status {
        StatusCode::UNAUTHORIZED => (WWW_AUTHENTICATE, "Bearer"),
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => (RETRY_AFTER, "1"),
        _ => return response,
    };
    response.headers_mut().insert(header.0, HeaderValue::from_static(header.1));
    response
}

/// Runs on every response: normalizes error bodies, counts the status, and sets common headers.
pub async fn finalize_response(mut response: Response) -> Response {
    let status = response.status();
    let has_structured_body = (response.headers().get(CONTENT_TYPE)).is_some_and(|content_type| {
        content_type == "application/json" || content_type == "application/x-protobuf"
    });
    if status.as_u16() >= 400 && !has_structured_body {
        response = convert_rejection(response).await;
    }
    let class = ["1xx", "2xx", "3xx", "4xx"].get(usize::from(status.as_u16() / 100) - 1);
    metrics::counter!("fleetcap_http_requests_total", "class" => *class.unwrap_or(&"5xx"))
        .increment(1);
    let headers = response.headers_mut();
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

async fn convert_rejection(rejection: Response) -> Response {
    let (parts, body) = rejection.into_parts();
    let cause = match parts.status {
        StatusCode::NOT_FOUND => "there is no such route".to_owned(),
        StatusCode::METHOD_NOT_ALLOWED => "this route does not take that method".to_owned(),
        StatusCode::PAYLOAD_TOO_LARGE => "the request's body is too large: the limit is 8 MiB, 64 \
                                          KiB for an enrollment, and 4 KiB to sign in"
            .into(),
        _ => {
            let text = to_bytes(body, usize::MAX).await.unwrap_or_default();
            truncate_text(&String::from_utf8_lossy(&text), 2000)
        }
    };
    let mut response =
        build_problem_response(parts.status, format!("{cause}; see {PREFIX}/openapi.json"));
    response.headers_mut().extend(parts.headers.get(ALLOW).map(|methods| (ALLOW, methods.clone())));
    response
}
