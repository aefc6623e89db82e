//! The routes that workers call.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    body::{Body, HttpBody},
    extract::{DefaultBodyLimit, Path, Query, State},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use fleetcap_protocol::{
    api::{
        AlertReceipt, Enrollment, QueueConfig, ThresholdViolation, UploadParams, UploadProgress,
    },
    model::CaptureId,
};
use futures_util::{StreamExt, TryStreamExt};
use utoipa_axum::routes;

use super::{
    extract::JsonBody, problem::build_problem_response, state::Routes, upload_frames::decode_frames,
};
use crate::{
    auth::{AuthenticatedHost, Credential},
    error::Result,
    service::{AlertService, ArtifactService, HostService, TokenService},
};

pub fn build_routes() -> Routes {
    Routes::new()
        .routes(routes!(enroll_host))
        // The enrollment body is read before authentication, so its size limit is small.
        .layer(DefaultBodyLimit::max(64 << 10))
        .routes(routes!(get_ca_certificate))
        .routes(routes!(get_queue_config))
        .routes(routes!(report_threshold_violations))
        .routes(routes!(upload_artifact))
}

/// Gets the CA certificate that a join token pins.
#[utoipa::path(get, path = "/ca", security(()),
    responses((status = 200, description = "PEM text", body = String)))]
async fn get_ca_certificate(State(service): State<Arc<TokenService>>) -> Response {
    let message = "this controller has no private CA; get a new join token from it";
    match &service.endpoint().ca {
        Some(ca) => ca.clone().into_response(),
        None => build_problem_response(StatusCode::NOT_FOUND, message.to_owned()),
    }
}

/// Enrolls a host. The token is a join token's secret.
#[utoipa::path(post, path = "/worker/enrol", request_body = Enrollment,
    responses((status = 200, description = "The queue configuration", body = QueueConfig)))]
async fn enroll_host(
    State(service): State<Arc<HostService>>,
    credential: Credential,
    JsonBody(enrollment): JsonBody<Enrollment>,
) -> Result<Json<QueueConfig>> {
    service.enroll_host(credential, enrollment).await.map(Json)
}

/// Gets the current queue configuration for an enrolled host.
#[utoipa::path(get, path = "/worker/welcome",
    responses((status = 200, description = "The queue configuration", body = QueueConfig)))]
async fn get_queue_config(
    State(service): State<Arc<HostService>>,
    host: AuthenticatedHost,
) -> Json<QueueConfig> {
    Json(service.get_queue_config(&host))
}

/// Replaces the list of a host's current threshold violations.
#[utoipa::path(put, path = "/worker/breaches", request_body = Vec<ThresholdViolation>,
    responses((status = 200, description = "One alert for each violation", body = AlertReceipt)))]
async fn report_threshold_violations(
    State(service): State<Arc<AlertService>>,
    host: AuthenticatedHost,
    JsonBody(violations): JsonBody<Vec<ThresholdViolation>>,
) -> Result<Json<AlertReceipt>> {
    service.ingest_violations(&host, violations).await.map(Json)
}

/// Uploads all or part of an artifact from the capture's host.
#[utoipa::path(put, path = "/worker/captures/{capture}/artifact",
    params(("capture" = CaptureId, Path), UploadParams),
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, description = "The upload's progress", body = UploadProgress)))]
async fn upload_artifact(
    State(service): State<Arc<ArtifactService>>,
    host: Result<AuthenticatedHost>,
    Path(capture): Path<CaptureId>,
    Query(params): Query<UploadParams>,
    body: Body,
) -> Result<Json<UploadProgress>> {
    let is_small = body.size_hint().upper().is_some_and(|size| size <= 4 << 20);
    let mut body = body.into_data_stream().map_err(std::io::Error::other).fuse();
    let chunks = match params.framed {
        true => decode_frames(&mut body).boxed(),
        false => (&mut body).boxed(),
    };
    let result = async { service.upload_artifact(&host?, capture, params, chunks).await }.await;
    // Closing a connection with bytes unread resets it, and the worker would never see the reply.
    if is_small {
        let drain = async { while let Some(Ok(_)) = body.next().await {} };
        let _ = tokio::time::timeout(Duration::from_secs(2), drain).await;
    }
    result.map(Json)
}
