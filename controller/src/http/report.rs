//! The routes for a job's report.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    body::Body,
    extract::{Path, Query, State},
    http::{
        StatusCode,
        header::{CONTENT_DISPOSITION, CONTENT_SECURITY_POLICY, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
};
use fleetcap_protocol::api::{CallTree, CallTreeQuery, ReportFormat, ReportQuery, ReportSummary};

use super::extract::JobPath;
use crate::{
    auth::Principal,
    error::Result,
    model::JobRef,
    service::{ReportBody, ReportService},
};

/// Shorter than the timeouts of clients and load balancers. The analysis continues afterwards.
const REPORT_TIMEOUT: Duration = Duration::from_secs(20);

/// Analyzes a job's artifacts, and returns the report.
#[utoipa::path(get, path = "/jobs/{job}/report", params(JobPath, ReportQuery), responses(
    (status = 200, description = "The report, in the requested format", content(
        (ReportSummary = "application/json"), ("text/plain"), ("text/html"),
        ("application/octet-stream"))),
    (status = 202, description = "The analysis is still running; retry")))]
pub async fn get_report(
    State(service): State<Arc<ReportService>>,
    principal: Principal,
    Path(JobPath { job }): Path<JobPath>,
    Query(query): Query<ReportQuery>,
) -> Result<Response> {
    let baseline = query.baseline.clone().map(JobRef::from);
    let Some((job, body)) =
        service.get_report(&principal, &job, baseline.as_ref(), &query, REPORT_TIMEOUT).await?
    else {
        return Ok(StatusCode::ACCEPTED.into_response());
    };
    let body = match body {
        ReportBody::Complete(bytes) => Body::from(bytes),
        ReportBody::Stream(chunks) => Body::from_stream(chunks),
    };
    let build_attachment_headers = |extension: &str| {
        let attachment = format!("attachment; filename={job}.{extension}");
        [(CONTENT_TYPE, "application/octet-stream".to_owned()), (CONTENT_DISPOSITION, attachment)]
    };
    Ok(match query.format.unwrap_or(ReportFormat::Json) {
        ReportFormat::Json | ReportFormat::Summary | ReportFormat::Findings => {
            ([(CONTENT_TYPE, "application/json")], body).into_response()
        }
        ReportFormat::Text => ([(CONTENT_TYPE, "text/plain; charset=utf-8")], body).into_response(),
        ReportFormat::Html => {
            // The page contains text from hosts, so it is sandboxed in an origin without a session.
            let page_policy = fleetcap_analysis::build_content_security_policy();
            let policy = format!("{page_policy}; sandbox allow-scripts; frame-ancestors 'self'");
            let html = "text/html; charset=utf-8".to_owned();
            ([(CONTENT_TYPE, html), (CONTENT_SECURITY_POLICY, policy)], body).into_response()
        }
        ReportFormat::Pprof => (build_attachment_headers("pprof"), body).into_response(),
        ReportFormat::Speedscope => {
            (build_attachment_headers("speedscope.json"), body).into_response()
        }
        ReportFormat::Folded => (build_attachment_headers("folded"), body).into_response(),
    })
}

/// Gets the heaviest callers or callees of one function in a job's stacks.
#[utoipa::path(get, path = "/jobs/{job}/call-tree", params(JobPath, CallTreeQuery), responses(
    (status = 200, description = "The tree", body = CallTree),
    (status = 202, description = "The analysis is still running; retry")))]
pub async fn get_call_tree(
    State(service): State<Arc<ReportService>>,
    principal: Principal,
    Path(JobPath { job }): Path<JobPath>,
    Query(query): Query<CallTreeQuery>,
) -> Result<Response> {
    Ok(match service.get_call_tree(&principal, &job, query, REPORT_TIMEOUT).await? {
        Some(tree) => Json(tree).into_response(),
        None => StatusCode::ACCEPTED.into_response(),
    })
}
