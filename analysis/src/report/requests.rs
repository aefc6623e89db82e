//! Summarizes individual web requests: the slowest ones, status codes, and the time in each stage.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{
    merge::MergedProfile,
    model::{RequestDetails, RequestRecord, RequestStage},
};

const MAX_LISTED_REQUEST_COUNT: usize = 100;

#[derive(Debug, Clone, Serialize)]
pub struct RequestSummary {
    /// Sorted by descending duration.
    pub slowest_requests: Vec<SlowRequest>,
    /// Request counts by HTTP status code.
    pub status_codes: BTreeMap<u16, u64>,
    /// The total time in each IIS module or ASP.NET stage, the longest first.
    pub request_stages: Vec<RequestStage>,
}

#[derive(Debug, Clone, Serialize)]
pub struct SlowRequest {
    pub host: String,
    pub process: Option<String>,
    #[serde(flatten)]
    pub request: RequestRecord,
}

impl RequestSummary {
    pub(super) fn from_merged_profile(merged: &MergedProfile) -> Self {
        let (mut slowest_requests, mut sums) = (Vec::new(), RequestDetails::default());
        for process in &merged.processes {
            let details = &process.stats.request_details;
            sums.merge(details.clone());
            slowest_requests.extend(details.slowest.iter().map(|request| SlowRequest {
                host: process.host.clone(),
                process: process.info.name.clone(),
                request: request.clone(),
            }));
        }
        slowest_requests.sort_by(|a, b| b.request.duration_ms.total_cmp(&a.request.duration_ms));
        slowest_requests.truncate(MAX_LISTED_REQUEST_COUNT);
        let stages =
            sums.stage_ms.into_iter().map(|(name, duration_ms)| RequestStage { name, duration_ms });
        let mut request_stages: Vec<_> = stages.collect();
        request_stages.sort_by(|a, b| b.duration_ms.total_cmp(&a.duration_ms));
        Self { slowest_requests, status_codes: sums.status_counts, request_stages }
    }
}
