//! Adds the job's link and findings to a `job.finished` event, before its first delivery.
//!
//! Invariant: every attempt sends the same body, because the completed body is stored first.
//! Invariant: an analysis never blocks the queue, in which an `apm.overdue` event may follow.

use std::time::Duration;

use fleetcap_analysis::{Finding, Selection};
use fleetcap_protocol::{
    api::EventKind,
    model::{DurationMs, JobId, Timestamp},
};
use serde_json::{Value, json};

use crate::{
    error::{Error, ErrorKind},
    integrations::TaskContext,
    outbox::{Task, TaskError},
    store::{StoreError, outbox},
};

/// The time after the job's end by which the event is sent, with or without findings.
const MAX_DELIVERY_DELAY: DurationMs = DurationMs::from_secs(60);
/// How long one attempt waits for the analysis, which continues between attempts.
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(500);
const ATTEMPT_INTERVAL: DurationMs = DurationMs::from_secs(1);
/// The queue's poll interval and one more attempt can delay a deferred task by this much.
const DEFERRAL_MARGIN: DurationMs = DurationMs::from_secs(3);
const MAX_FINDINGS: usize = 20;

pub async fn complete_body(
    context: &TaskContext,
    task: &Task,
    includes_findings: bool,
) -> Result<String, TaskError> {
    let mut event: Value = serde_json::from_str(&task.body).map_err(StoreError::new_corrupt)?;
    if event["type"] != EventKind::JobFinished.as_str() || event["data"].get("url").is_some() {
        return Ok(task.body.clone());
    }
    let data = &mut event["data"];
    let job: JobId = serde_json::from_value(data["id"].clone()).map_err(StoreError::new_corrupt)?;
    data["url"] = format!("{}/jobs/{job}", context.services.tokens.endpoint().url).into();
    if includes_findings {
        data["findings"] = load_findings(context, task, job).await?;
    }
    let body = event.to_string();
    let mut transaction = context.store.begin_write().await?;
    outbox::replace_body(&mut transaction, task, &body).await?;
    transaction.commit().await?;
    Ok(body)
}

/// Returns null if the job has nothing to analyze, or if the analysis fails or takes too long.
async fn load_findings(context: &TaskContext, task: &Task, job: JobId) -> Result<Value, TaskError> {
    let analysis = context.services.reports.analyze_job(job, Selection::default());
    match tokio::time::timeout(ATTEMPT_TIMEOUT, analysis).await {
        Ok(Ok(report)) => {
            let findings = report.findings.iter().filter_map(Finding::to_redacted);
            Ok(json!(findings.take(MAX_FINDINGS).collect::<Vec<_>>()))
        }
        Err(_) | Ok(Err(Error::Rejected(ErrorKind::Busy | ErrorKind::Unavailable, _)))
            if Timestamp::now() + DEFERRAL_MARGIN < task.created_at + MAX_DELIVERY_DELAY =>
        {
            Err(TaskError::Deferred(ATTEMPT_INTERVAL))
        }
        _ => Ok(Value::Null),
    }
}
