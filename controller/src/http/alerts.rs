//! Routes for alerts and work items.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, Query, State},
};
use fleetcap_protocol::api::{
    Alert, AlertFilter, Attachment, TrackerInfo, WorkItem, WorkItemRequest,
};
use utoipa_axum::routes;

use super::{
    extract::{JobPath, JsonBody},
    hooks,
    state::Routes,
};
use crate::{
    auth::Principal,
    error::Result,
    model::AlertRef,
    service::{AlertService, SubjectRef, WorkItemService},
};

pub fn build_routes() -> Routes {
    Routes::new()
        .routes(routes!(hooks::receive_alertmanager))
        .routes(routes!(list_alerts))
        .routes(routes!(get_alert))
        .routes(routes!(list_attachments))
        .routes(routes!(list_trackers))
        .routes(routes!(assign_alert, get_alert_work_item))
        .routes(routes!(assign_job, get_job_work_item))
}

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
struct AlertPath {
    /// An alert id, or a unique prefix of one.
    #[param(value_type = String)]
    alert: AlertRef,
}

/// Lists alerts, newest first.
#[utoipa::path(get, path = "/alerts", params(AlertFilter),
    responses((status = 200, description = "One page", body = Vec<Alert>)))]
async fn list_alerts(
    State(service): State<Arc<AlertService>>,
    principal: Principal,
    Query(filter): Query<AlertFilter>,
) -> Result<Json<Vec<Alert>>> {
    service.list_alerts(&principal, filter).await.map(Json)
}

/// Gets an alert, with its jobs and trigger runs.
#[utoipa::path(get, path = "/alerts/{alert}", params(AlertPath),
    responses((status = 200, description = "The alert", body = Alert)))]
async fn get_alert(
    State(service): State<Arc<AlertService>>,
    principal: Principal,
    Path(path): Path<AlertPath>,
) -> Result<Json<Alert>> {
    service.get_alert(&principal, &path.alert).await.map(Json)
}

/// Lists the files of an alert's jobs, with their URLs and storage locations.
#[utoipa::path(get, path = "/alerts/{alert}/files", params(AlertPath),
    responses((status = 200, description = "The files", body = Vec<Attachment>)))]
async fn list_attachments(
    State(service): State<Arc<AlertService>>,
    principal: Principal,
    Path(path): Path<AlertPath>,
) -> Result<Json<Vec<Attachment>>> {
    service.list_alert_attachments(&principal, &path.alert).await.map(Json)
}

/// Lists the trackers in which work items can be filed.
#[utoipa::path(get, path = "/trackers",
    responses((status = 200, description = "The trackers", body = Vec<TrackerInfo>)))]
async fn list_trackers(
    State(service): State<Arc<WorkItemService>>,
    principal: Principal,
) -> Result<Json<Vec<TrackerInfo>>> {
    service.list_trackers(&principal).await.map(Json)
}

/// Creates a work item for an alert. Waits up to 15 s for the tracker.
#[utoipa::path(post, path = "/alerts/{alert}/work-item", params(AlertPath), request_body = WorkItemRequest,
    responses((status = 200, description = "The work item, which may be pending", body = WorkItem)))]
async fn assign_alert(
    State(service): State<Arc<WorkItemService>>,
    principal: Principal,
    Path(path): Path<AlertPath>,
    JsonBody(assignment): JsonBody<WorkItemRequest>,
) -> Result<Json<WorkItem>> {
    service.assign_work_item(&principal, SubjectRef::Alert(&path.alert), assignment).await.map(Json)
}

/// Gets an alert's work item.
#[utoipa::path(get, path = "/alerts/{alert}/work-item", params(AlertPath),
    responses((status = 200, description = "The work item", body = WorkItem)))]
async fn get_alert_work_item(
    State(service): State<Arc<WorkItemService>>,
    principal: Principal,
    Path(path): Path<AlertPath>,
) -> Result<Json<WorkItem>> {
    service.get_work_item(&principal, SubjectRef::Alert(&path.alert)).await.map(Json)
}

/// Creates a work item for a job. Waits up to 15 s for the tracker.
#[utoipa::path(post, path = "/jobs/{job}/work-item", params(JobPath), request_body = WorkItemRequest,
    responses((status = 200, description = "The work item, which may be pending", body = WorkItem)))]
async fn assign_job(
    State(service): State<Arc<WorkItemService>>,
    principal: Principal,
    Path(JobPath { job }): Path<JobPath>,
    JsonBody(assignment): JsonBody<WorkItemRequest>,
) -> Result<Json<WorkItem>> {
    service.assign_work_item(&principal, SubjectRef::Job(&job), assignment).await.map(Json)
}

/// Gets a job's work item, or else its alert's.
#[utoipa::path(get, path = "/jobs/{job}/work-item", params(JobPath),
    responses((status = 200, description = "The work item", body = WorkItem)))]
async fn get_job_work_item(
    State(service): State<Arc<WorkItemService>>,
    principal: Principal,
    Path(JobPath { job }): Path<JobPath>,
) -> Result<Json<WorkItem>> {
    service.get_work_item(&principal, SubjectRef::Job(&job)).await.map(Json)
}
