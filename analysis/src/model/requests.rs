//! The individual web requests of a process, from a trace that has their URLs and stages.

use std::collections::BTreeMap;

use serde::Serialize;

const MAX_SLOW_REQUEST_COUNT: usize = 20;

#[derive(Debug, Clone, Default)]
pub(crate) struct RequestDetails {
    /// Sorted by descending duration.
    pub slowest: Vec<RequestRecord>,
    pub status_counts: BTreeMap<u16, u64>,
    /// The time of all requests in each module or stage, without that of its inner stages.
    pub stage_ms: BTreeMap<String, f64>,
}

#[derive(Debug, Clone, Serialize)]
pub struct RequestRecord {
    pub method: String,
    /// Without the query string.
    pub path: String,
    pub status: Option<u16>,
    /// Unix milliseconds.
    pub start_ms: i64,
    /// Up to the end of the trace, if the request is unfinished.
    pub duration_ms: f64,
    pub is_finished: bool,
    pub slowest_stage: Option<RequestStage>,
}

#[derive(Debug, Clone, Serialize)]
pub struct RequestStage {
    pub name: String,
    pub duration_ms: f64,
}

impl RequestDetails {
    /// `stages` has the name and the milliseconds of each stage of the request.
    pub fn add<'a>(
        &mut self,
        mut request: RequestRecord,
        stages: impl Iterator<Item = (&'a str, f64)>,
    ) {
        let stages = stages.inspect(|&(name, ms)| match self.stage_ms.get_mut(name) {
            Some(sum) => *sum += ms,
            None => _ = self.stage_ms.insert(name.to_owned(), ms),
        });
        let slowest_stage = stages.max_by(|a, b| a.1.total_cmp(&b.1).then(a.0.cmp(b.0)));
        request.slowest_stage = slowest_stage
            .map(|(name, duration_ms)| RequestStage { name: name.to_owned(), duration_ms });
        if let Some(status) = request.status {
            *self.status_counts.entry(status).or_default() += 1;
        }
        self.insert_slow_request(request);
    }

    pub fn merge(&mut self, other: RequestDetails) {
        other.slowest.into_iter().for_each(|request| self.insert_slow_request(request));
        for (status, count) in other.status_counts {
            *self.status_counts.entry(status).or_default() += count;
        }
        for (name, ms) in other.stage_ms {
            *self.stage_ms.entry(name).or_default() += ms;
        }
    }

    fn insert_slow_request(&mut self, request: RequestRecord) {
        let rank = self.slowest.partition_point(|other| other.duration_ms >= request.duration_ms);
        self.slowest.insert(rank, request);
        self.slowest.truncate(MAX_SLOW_REQUEST_COUNT);
    }
}
