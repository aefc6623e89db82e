//! Streams a job's changes as server-sent events.

use std::sync::Arc;

use axum::{
    extract::{Path, Query, State},
    http::{HeaderMap, StatusCode},
    response::{
        IntoResponse, Response, Sse,
        sse::{Event, KeepAlive},
    },
};
use fleetcap_protocol::api::Job;
use futures_util::{StreamExt, stream};

use super::{extract::JobPath, problem::build_problem_response};
use crate::{auth::Principal, error::Result, service::JobService};

#[derive(Clone, Copy, serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
pub struct StreamOptions {
    /// After the first event, omit the artifacts that an earlier event listed.
    #[serde(default)]
    new_artifacts: bool,
}

/// Streams a job until it ends. Each event's data is the job, and its id is the job's version. The
/// first has every capture, and each later one has those that changed.
#[utoipa::path(get, path = "/jobs/{job}/events",
    params(JobPath, StreamOptions, ("Last-Event-ID" = Option<u64>, Header, description = "Resume after this version")),
    responses(
        (status = 200, description = "The events", content_type = "text/event-stream"),
        (status = 204, description = "The job has ended, and there is no newer version")))]
pub async fn stream_events(
    State(service): State<Arc<JobService>>,
    principal: Principal,
    Path(JobPath { job }): Path<JobPath>,
    Query(options): Query<StreamOptions>,
    headers: HeaderMap,
) -> Result<Response> {
    let last_event_id = headers.get("last-event-id");
    let last_event_id = match last_event_id.map(|id| id.to_str().ok()?.trim().parse::<u64>().ok()) {
        Some(None) => {
            let message = "Last-Event-ID must be the id of an earlier event, which is a number";
            return Ok(build_problem_response(StatusCode::BAD_REQUEST, message.to_owned()));
        }
        last_event_id => last_event_id.flatten(),
    };
    let job = service.get_job(&principal, &job).await?;
    let has_newer_version = last_event_id.is_none_or(|last_event_id| last_event_id < job.version);
    // Status 204 stops a browser's EventSource from reconnecting.
    if job.state.has_ended() && !has_newer_version {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let first_event = has_newer_version.then(|| build_event(&job));
    let later_events = stream::unfold(
        (service, principal, job),
        move |(service, principal, previous_job)| async move {
            let job = service
                .wait_for_next_version(&principal, &previous_job, options.new_artifacts)
                .await?;
            Some((build_event(&job), (service, principal, job)))
        },
    );
    Ok(Sse::new(stream::iter(first_event).chain(later_events))
        .keep_alive(KeepAlive::new())
        .into_response())
}

fn build_event(job: &Job) -> std::result::Result<Event, axum::Error> {
    Event::default().id(job.version.to_string()).json_data(job)
}
