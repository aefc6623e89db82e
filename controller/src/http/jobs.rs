//! Routes for jobs.

use std::sync::Arc;

use axum::{
    Json,
    body::Body,
    extract::{Path, Query, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use fleetcap_protocol::api::{
    Action, CaptureFilter, CaptureLog, CapturePage, Job, JobFiles, JobFilter, JobPlan, JobRequest,
    LogFilter, LongPollParams, StopAllResult,
};
use futures_util::{StreamExt, TryStreamExt, stream};
use utoipa_axum::routes;

use super::{
    download, events,
    extract::{IdempotencyKey, JobPath, JsonBody},
    report,
    state::Routes,
};
use crate::{
    auth::Principal,
    error::Result,
    service::{ArtifactService, JobService, SubmitOptions},
};

pub fn build_routes() -> Routes {
    Routes::new()
        .routes(routes!(plan_job))
        .routes(routes!(start_job, list_jobs))
        .routes(routes!(stop_all_jobs))
        .routes(routes!(get_job))
        .routes(routes!(events::stream_events))
        .routes(routes!(create_job_action))
        .routes(routes!(get_logs))
        .routes(routes!(download::download_artifact))
        .routes(routes!(download::download_archive, delete_artifacts))
        .routes(routes!(list_captures))
        .routes(routes!(list_traces))
        .routes(routes!(report::get_report))
        .routes(routes!(report::get_call_tree))
}

/// Returns the plan of a job without starting it.
#[utoipa::path(post, path = "/jobs/plan", params(IdempotencyKey), request_body = JobRequest,
    responses((status = 200, description = "The plan", body = JobPlan)))]
async fn plan_job(
    State(service): State<Arc<JobService>>,
    principal: Principal,
    idempotency_key: IdempotencyKey,
    JsonBody(request): JsonBody<JobRequest>,
) -> Result<Json<JobPlan>> {
    service
        .plan_job(&principal, request, SubmitOptions::from_key(idempotency_key.as_deref()))
        .await
        .map(Json)
}

/// Starts a job.
#[utoipa::path(post, path = "/jobs", params(IdempotencyKey), request_body = JobRequest, responses(
    (status = 201, description = "The job is stored", body = Job),
    (status = 428, description = "Resend with `consent` to accept this plan", body = JobPlan)))]
async fn start_job(
    State(service): State<Arc<JobService>>,
    principal: Principal,
    idempotency_key: IdempotencyKey,
    JsonBody(request): JsonBody<JobRequest>,
) -> Result<(StatusCode, Json<Job>)> {
    Ok((
        StatusCode::CREATED,
        Json(
            service
                .submit_job(
                    &principal,
                    request,
                    SubmitOptions::from_key(idempotency_key.as_deref()),
                )
                .await?,
        ),
    ))
}

/// Lists jobs without their captures, newest first.
#[utoipa::path(get, path = "/jobs", params(JobFilter),
    responses((status = 200, description = "One page", body = Vec<Job>)))]
async fn list_jobs(
    State(service): State<Arc<JobService>>,
    principal: Principal,
    Query(filter): Query<JobFilter>,
) -> Result<Json<Vec<Job>>> {
    service.list_jobs(&principal, filter).await.map(Json)
}

/// Stops every job in the token's scope, and the captures whose jobs are not in the database.
#[utoipa::path(post, path = "/jobs/stop-all",
    responses((status = 200, description = "What was stopped, and what was not", body = StopAllResult)))]
async fn stop_all_jobs(
    State(service): State<Arc<JobService>>,
    principal: Principal,
) -> Result<Json<StopAllResult>> {
    service.stop_all_jobs(&principal).await.map(Json)
}

/// Gets a job, or waits for it to change.
#[utoipa::path(get, path = "/jobs/{job}", params(JobPath, LongPollParams),
    responses((status = 200, description = "The job", body = Job)))]
async fn get_job(
    State(service): State<Arc<JobService>>,
    principal: Principal,
    Path(JobPath { job }): Path<JobPath>,
    Query(params): Query<LongPollParams>,
) -> Result<Json<Job>> {
    service.poll_job(&principal, &job, params).await.map(Json)
}

/// Snapshots, pauses, resumes, stops, extends, marks or keeps a job.
#[utoipa::path(post, path = "/jobs/{job}/actions", params(JobPath, IdempotencyKey), request_body = Action,
    responses((status = 200, description = "The job, without its captures", body = Job)))]
async fn create_job_action(
    State(service): State<Arc<JobService>>,
    principal: Principal,
    Path(JobPath { job }): Path<JobPath>,
    idempotency_key: IdempotencyKey,
    JsonBody(action): JsonBody<Action>,
) -> Result<Json<Job>> {
    service.apply_action(&principal, &job, action, idempotency_key.as_deref()).await.map(Json)
}

/// Gets the logs of a job's captures.
#[utoipa::path(get, path = "/jobs/{job}/logs", params(JobPath, LogFilter),
    responses((status = 200, description = "The logs", body = Vec<CaptureLog>)))]
async fn get_logs(
    State(service): State<Arc<JobService>>,
    principal: Principal,
    Path(JobPath { job }): Path<JobPath>,
    Query(filter): Query<LogFilter>,
) -> Result<impl IntoResponse> {
    let mut separator = "";
    let items = service.stream_logs(&principal, &job, filter).await?.map_ok(move |page| {
        let format_item = |log| {
            let json = serde_json::to_string(log).expect("a capture log serializes to JSON");
            std::mem::replace(&mut separator, ",").to_owned() + &json
        };
        page.iter().map(format_item).collect::<String>()
    });
    let to_stream = |text: &str| stream::iter([Ok(text.to_owned())]);
    let list = to_stream("[").chain(items).chain(to_stream("]"));
    Ok(([(CONTENT_TYPE, "application/json")], Body::from_stream(list)))
}

/// Deletes the files of a job that has ended.
#[utoipa::path(delete, path = "/jobs/{job}/artifacts", params(JobPath),
    responses((status = 204, description = "The files are deleted")))]
async fn delete_artifacts(
    State(service): State<Arc<ArtifactService>>,
    principal: Principal,
    Path(JobPath { job }): Path<JobPath>,
) -> Result<StatusCode> {
    service.delete_artifacts(&principal, &job).await.map(|()| StatusCode::NO_CONTENT)
}

/// Gets a job with one page of its captures, or waits for it to change.
#[utoipa::path(get, path = "/jobs/{job}/captures", params(JobPath, CaptureFilter),
    responses((status = 200, description = "One page", body = CapturePage)))]
async fn list_captures(
    State(service): State<Arc<JobService>>,
    principal: Principal,
    Path(JobPath { job }): Path<JobPath>,
    Query(filter): Query<CaptureFilter>,
) -> Result<Json<CapturePage>> {
    service.get_capture_page(&principal, &job, filter).await.map(Json)
}

/// Lists the jobs that have files, newest first, each with its first files.
#[utoipa::path(get, path = "/traces", params(JobFilter),
    responses((status = 200, description = "One page", body = Vec<JobFiles>)))]
async fn list_traces(
    State(service): State<Arc<JobService>>,
    principal: Principal,
    Query(filter): Query<JobFilter>,
) -> Result<Json<Vec<JobFiles>>> {
    service.list_jobs_with_files(&principal, filter).await.map(Json)
}
