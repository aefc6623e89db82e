//! One typed method for each API route that the CLI calls.

use anyhow::Result;
use fleetcap_protocol::{
    api::{
        Action, Alert, AlertFilter, Attachment, AuditEntry, AuditFilter, CaProof, CallTree,
        CallTreeQuery, CaptureLog, CheckResult, Host, HostAction, HostApm, HostApps, HostFilter,
        IssuedToken, Job, JobFilter, JobPlan, JobRequest, JoinTokenInfo, JoinTokenRequest,
        LogFilter, LoginCodeRequest, LongPollParams, Orphans, Recipe, Recorder, RecorderRule,
        ReportQuery, SignInMethods, StopAllResult, StopOrphansRequest, Token, TokenRequest,
        TrackerInfo, Version, WorkItem, WorkItemRequest,
    },
    model::{ArtifactName, HostName, JobId},
};
use reqwest::{Method, RequestBuilder, Response, StatusCode, header::RANGE};

use super::{
    job_ref::JobRef,
    transport::{BufferedResponse, Client, RetryState},
};

/// The controller's response to a job request.
pub enum JobSubmission {
    Accepted(Box<Job>),
    /// Nothing was started, because the job requires `consent`.
    NeedsConsent(JobPlan),
}

#[derive(Clone, Copy)]
pub enum WorkItemSubject<'a> {
    Job(&'a JobRef),
    /// An alert id or id prefix.
    Alert(&'a str),
}

// Jobs.
impl Client {
    pub async fn plan_job(&self, request: &JobRequest) -> Result<JobPlan> {
        self.post(&["jobs", "plan"], request).await
    }

    pub async fn submit_job(&self, request: &JobRequest) -> Result<JobSubmission> {
        let response = self.post_raw(&["jobs"], request).await?;
        if response.status == StatusCode::PRECONDITION_REQUIRED && !request.consent {
            response.decode_body().map(JobSubmission::NeedsConsent)
        } else {
            response.decode_success().map(JobSubmission::Accepted)
        }
    }

    /// Returns the newest `max_count` jobs that match `filter`, without their captures.
    pub async fn list_jobs(&self, filter: &JobFilter, max_count: usize) -> Result<Vec<Job>> {
        let build_page_query = |last_job: Option<&Job>, limit| JobFilter {
            before: last_job.map(|job| job.id),
            limit: Some(limit),
            ..filter.clone()
        };
        self.list_paginated("jobs", max_count, build_page_query).await
    }

    pub async fn get_job(&self, job: &JobRef) -> Result<Job> {
        self.get(&["jobs", job.as_str()], &()).await
    }

    /// Long-polls for a version after `known_version`. The result lists only the captures that
    /// changed, with only their new artifacts.
    pub async fn poll_job(&self, job: &JobRef, known_version: u64) -> Result<Job> {
        let params = LongPollParams { since: Some(known_version), new_artifacts: true };
        self.get(&["jobs", job.as_str()], &params).await
    }

    /// Returns the updated job, without its captures.
    pub async fn apply_action(&self, job: &JobRef, action: &Action) -> Result<Job> {
        self.post(&["jobs", job.as_str(), "actions"], action).await
    }

    pub async fn stop_all_jobs(&self) -> Result<StopAllResult> {
        self.post(&["jobs", "stop-all"], &()).await
    }

    pub async fn list_logs(&self, job: &JobRef, filter: &LogFilter) -> Result<Vec<CaptureLog>> {
        self.get(&["jobs", job.as_str(), "logs"], filter).await
    }
}

// Artifacts and reports.
impl Client {
    /// Requests an artifact from byte `offset`, and returns the response with its body unread.
    /// Unless the status is 206, the body starts at byte 0.
    pub async fn open_artifact(
        &self,
        job_id: JobId,
        host: &HostName,
        name: &ArtifactName,
        offset: u64,
        retry: &mut RetryState<'_>,
    ) -> Result<Response> {
        let job_id = job_id.to_string();
        let mut path = vec!["jobs", &job_id, "artifacts", host.as_str()];
        path.extend(name.as_str().split('/'));
        let mut request = self.build_request(Method::GET, &path);
        if offset > 0 {
            request = request.header(RANGE, format!("bytes={offset}-"));
        }
        let response = self.send_with_retry(request, retry).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        Err(BufferedResponse::read(response).await?.to_error().into())
    }

    pub async fn delete_artifacts(&self, job: &JobRef) -> Result<()> {
        self.delete(&["jobs", job.as_str(), "artifacts"]).await
    }

    /// Returns `None` if the controller is still analyzing the job's files.
    pub async fn get_report(&self, job: &JobRef, query: &ReportQuery) -> Result<Option<Vec<u8>>> {
        let response = self.execute_request(self.build_report_request(job, query)).await?;
        if response.status == StatusCode::ACCEPTED {
            return Ok(None);
        }
        response.into_bytes().map(Some)
    }

    /// Waits until the analysis has finished.
    pub async fn get_call_tree(&self, job: &JobRef, query: &CallTreeQuery) -> Result<CallTree> {
        loop {
            let request = self.build_request(Method::GET, &["jobs", job.as_str(), "call-tree"]);
            let response = self.execute_request(request.query(query)).await?;
            if response.status != StatusCode::ACCEPTED {
                return response.decode_success();
            }
        }
    }

    /// Waits until the report is ready, and returns the response with its body unread.
    pub async fn open_report(
        &self,
        job: &JobRef,
        query: &ReportQuery,
        retry: &mut RetryState<'_>,
    ) -> Result<Response> {
        loop {
            let request = self.build_report_request(job, query);
            let response = self.send_with_retry(request, retry).await?;
            if response.status() == StatusCode::OK {
                return Ok(response);
            }
            BufferedResponse::read(response).await?.check_status()?;
        }
    }

    fn build_report_request(&self, job: &JobRef, query: &ReportQuery) -> RequestBuilder {
        self.build_request(Method::GET, &["jobs", job.as_str(), "report"]).query(query)
    }
}

// Hosts.
impl Client {
    pub async fn list_hosts(&self, filter: &HostFilter) -> Result<Vec<Host>> {
        self.get(&["hosts"], filter).await
    }

    /// Returns the names of the hosts that `action` changed.
    pub async fn apply_host_action(&self, action: &HostAction) -> Result<Vec<HostName>> {
        self.post(&["hosts", "actions"], action).await
    }

    /// Stops the orphans of `job_id`, or of every job.
    pub async fn stop_orphans(&self, job_id: Option<JobId>) -> Result<Orphans> {
        self.post(&["hosts", "stop-orphans"], &StopOrphansRequest { job: job_id }).await
    }

    /// Checks the state of the hosts in the token's scope, and of their APM.
    pub async fn check_hosts(&self) -> Result<Vec<CheckResult>> {
        self.get(&["hosts", "checks"], &()).await
    }

    pub async fn list_apps(&self, filter: &HostFilter) -> Result<Vec<HostApps>> {
        self.get(&["apps"], filter).await
    }

    pub async fn list_recipes(&self, filter: &HostFilter) -> Result<Vec<Recipe>> {
        self.get(&["recipes"], filter).await
    }

    pub async fn get_apm(&self, filter: &HostFilter) -> Result<Vec<HostApm>> {
        self.get(&["apm"], filter).await
    }
}

// Flight recorders.
impl Client {
    /// Creates a recorder, or replaces the one with the same name.
    pub async fn set_recorder(&self, rule: &RecorderRule) -> Result<Recorder> {
        self.post(&["recorders"], rule).await
    }

    pub async fn list_recorders(&self) -> Result<Vec<Recorder>> {
        self.get(&["recorders"], &()).await
    }

    pub async fn remove_recorder(&self, name: &str) -> Result<()> {
        self.delete(&["recorders", name]).await
    }
}

// Alerts and work items.
impl Client {
    /// Returns the newest `max_count` alerts that match `filter`.
    pub async fn list_alerts(&self, filter: &AlertFilter, max_count: usize) -> Result<Vec<Alert>> {
        let build_page_query = |last_alert: Option<&Alert>, limit| AlertFilter {
            before: last_alert.map(|alert| alert.id),
            limit: Some(limit),
            ..filter.clone()
        };
        self.list_paginated("alerts", max_count, build_page_query).await
    }

    /// `alert` is an id or an id prefix.
    pub async fn get_alert(&self, alert: &str) -> Result<Alert> {
        self.get(&["alerts", alert], &()).await
    }

    /// `alert` is an id or an id prefix.
    pub async fn list_attachments(&self, alert: &str) -> Result<Vec<Attachment>> {
        self.get(&["alerts", alert, "files"], &()).await
    }

    pub async fn list_trackers(&self) -> Result<Vec<TrackerInfo>> {
        self.get(&["trackers"], &()).await
    }

    pub async fn create_work_item(
        &self,
        subject: WorkItemSubject<'_>,
        request: &WorkItemRequest,
    ) -> Result<WorkItem> {
        let path = match subject {
            WorkItemSubject::Job(job) => ["jobs", job.as_str(), "work-item"],
            WorkItemSubject::Alert(alert) => ["alerts", alert, "work-item"],
        };
        self.post(&path, request).await
    }
}

// Tokens, the audit log and diagnostics.
impl Client {
    /// Returns the token that authenticates this client.
    pub async fn get_current_token(&self) -> Result<Token> {
        self.get(&["whoami"], &()).await
    }

    pub async fn get_version(&self) -> Result<Version> {
        self.get(&["version"], &()).await
    }

    pub async fn get_sign_in_methods(&self) -> Result<SignInMethods> {
        self.get(&["sign-in-methods"], &()).await
    }

    pub async fn get_ca_proof(&self, token_id: &str) -> Result<CaProof> {
        self.get(&["ca", token_id], &()).await
    }

    pub async fn exchange_login_code(&self, request: &LoginCodeRequest) -> Result<IssuedToken> {
        self.post(&["login"], request).await
    }

    pub async fn create_sign_in_link(&self) -> Result<IssuedToken> {
        self.post(&["sign-in-links"], &()).await
    }

    pub async fn create_token(&self, request: &TokenRequest) -> Result<IssuedToken> {
        self.post(&["tokens"], request).await
    }

    pub async fn list_tokens(&self) -> Result<Vec<Token>> {
        self.get(&["tokens"], &()).await
    }

    pub async fn revoke_token(&self, name: &str) -> Result<()> {
        self.delete(&["tokens", name]).await
    }

    pub async fn create_join_token(&self, request: &JoinTokenRequest) -> Result<IssuedToken> {
        self.post(&["join-tokens"], request).await
    }

    pub async fn list_join_tokens(&self) -> Result<Vec<JoinTokenInfo>> {
        self.get(&["join-tokens"], &()).await
    }

    pub async fn revoke_join_token(&self, name: &str) -> Result<()> {
        self.delete(&["join-tokens", name]).await
    }

    /// Returns the newest `max_count` entries that match `filter`.
    pub async fn list_audit_entries(
        &self,
        filter: &AuditFilter,
        max_count: usize,
    ) -> Result<Vec<AuditEntry>> {
        let build_page_query = |last_entry: Option<&AuditEntry>, limit| AuditFilter {
            before: last_entry.map(|entry| entry.id.clone()),
            limit: Some(limit),
            ..filter.clone()
        };
        self.list_paginated("audit", max_count, build_page_query).await
    }

    /// Runs the controller's checks of its own configuration and dependencies.
    pub async fn run_doctor(&self) -> Result<Vec<CheckResult>> {
        self.get(&["doctor"], &()).await
    }
}
