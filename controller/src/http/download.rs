//! Serves an artifact, a byte range of one, or an archive of all of a job's artifacts.
//!
//! Invariant: an artifact is always an attachment: a host wrote it, so a browser must never run it.

use std::{
    ops::{Bound, Range},
    sync::Arc,
};

use axum::{
    body::Body,
    extract::{Path, State},
    http::{
        HeaderMap, StatusCode,
        header::{CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_SECURITY_POLICY, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
};
use fleetcap_protocol::model::{ArtifactName, HostName};
use headers::{AcceptRanges, ContentLength, ContentRange, ETag, HeaderMapExt, IfRange};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{extract::JobPath, problem::build_problem_response};
use crate::{auth::Principal, error::Result, model::JobRef, service::ArtifactService};

const FILENAME_ENCODE_SET: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
pub struct ArtifactPath {
    #[param(value_type = String)]
    job: JobRef,
    host: HostName,
    /// The artifact's name, with its slashes.
    name: ArtifactName,
}

/// Downloads an artifact. Supports a single `Range`. The `ETag` is the artifact's SHA-256.
#[utoipa::path(get, path = "/jobs/{job}/artifacts/{host}/{*name}", params(ArtifactPath), responses(
    (status = 200, description = "The file", content_type = "application/octet-stream"),
    (status = 206, description = "The range", content_type = "application/octet-stream")))]
pub async fn download_artifact(
    State(service): State<Arc<ArtifactService>>,
    principal: Principal,
    Path(ArtifactPath { job, host, name }): Path<ArtifactPath>,
    request_headers: HeaderMap,
) -> Result<Response> {
    let download = service.find_artifact(&principal, &job, host, name).await?;
    let size = download.artifact.size;
    let etag: ETag =
        format!("\"{}\"", download.artifact.sha256).parse().expect("a hex digest is a valid ETag");
    let mut headers = HeaderMap::new();
    let requested_range = parse_requested_range(&request_headers, &etag, size);
    if let Some(requested_range) = &requested_range {
        if requested_range.is_empty() {
            headers.typed_insert(ContentRange::unsatisfied_bytes(size));
            let message = format!("range not satisfiable: the file has {size} bytes");
            return Ok((
                headers,
                build_problem_response(StatusCode::RANGE_NOT_SATISFIABLE, message),
            )
                .into_response());
        }
        headers.typed_insert(
            ContentRange::bytes(requested_range.clone(), size)
                .expect("the range is within the file"),
        );
    }
    let status =
        if requested_range.is_some() { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    let range = requested_range.unwrap_or(0..size);
    headers.typed_insert(ContentLength(range.end - range.start));
    headers.typed_insert(AcceptRanges::bytes());
    headers.typed_insert(etag);
    let base_name = download.artifact.name.as_str().rsplit('/').next().unwrap_or_default();
    let attachment = format!(
        "attachment; filename*=UTF-8''{}",
        utf8_percent_encode(base_name, FILENAME_ENCODE_SET)
    );
    let security_headers = [
        (CONTENT_TYPE, "application/octet-stream"),
        (CONTENT_DISPOSITION, attachment.as_str()),
        (CONTENT_SECURITY_POLICY, "sandbox"),
    ];
    let body = Body::from_stream(service.download_artifact(&download, range).await?);
    Ok((status, headers, security_headers, body).into_response())
}

/// Downloads all of a job's files as a tar archive, with the layout of `fleetcap download`.
#[utoipa::path(get, path = "/jobs/{job}/artifacts", params(JobPath),
    responses((status = 200, description = "The archive", content_type = "application/x-tar")))]
pub async fn download_archive(
    State(service): State<Arc<ArtifactService>>,
    principal: Principal,
    Path(JobPath { job }): Path<JobPath>,
) -> Result<Response> {
    let archive = service.download_archive(&principal, &job).await?;
    let headers = [
        (CONTENT_TYPE, "application/x-tar".to_owned()),
        (CONTENT_LENGTH, archive.size.to_string()),
        (CONTENT_DISPOSITION, format!("attachment; filename={}.tar", archive.job)),
    ];
    Ok((headers, Body::from_stream(archive.chunks)).into_response())
}

/// Returns `None` to serve the whole file, which HTTP allows in response to multiple ranges.
fn parse_requested_range(
    request_headers: &HeaderMap,
    etag: &ETag,
    size: u64,
) -> Option<Range<u64>> {
    if request_headers
        .typed_get::<IfRange>()
        .is_some_and(|if_range| if_range.is_modified(Some(etag), None))
    {
        return None;
    }
    let header = request_headers.typed_get::<headers::Range>()?;
    match header.satisfiable_ranges(size).collect::<Vec<_>>()[..] {
        [(Bound::Included(first), Bound::Included(last))] => {
            Some(first..last.saturating_add(1).min(size))
        }
        [(Bound::Included(first), Bound::Unbounded)] => Some(first..size),
        _ => None,
    }
}
