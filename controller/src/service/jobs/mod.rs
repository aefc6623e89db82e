//! Reads and controls jobs.

mod stop_all;
pub(super) mod submit;
pub(super) mod targets;

use std::{collections::HashMap, sync::Arc, time::Duration};

use fleetcap_protocol::{
    api::{
        Action, Capture, CaptureFilter, CaptureLog, CapturePage, HostFile, Job, JobFiles,
        JobFilter, LogFilter, LongPollParams, Mark, Role, SAVE_RING_RECIPE,
    },
    model::{Artifact, CaptureId, CaptureState, DurationMs, JobId, JobState, Timestamp},
    wire::ToolCommand,
};
use futures_util::{Stream, stream};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{
    dependencies::Dependencies,
    hosts::HostService,
    operation::Operation,
    text::format_truncated_list,
    validation::{validate_page_size, validate_single_line},
};
use crate::{
    auth::{AuditLog, Authenticator, Authorizer, Principal, Requirement},
    clock::Clock,
    error::{Result, bail_with},
    messaging::ChangeNotifier,
    model::{JobKind, JobRef},
    outbox::{EventPublisher, JobEvent},
    store::{
        Connection, Store, artifacts,
        jobs::{self, CaptureRow, JobRow},
        search, skip_unreadable_row,
    },
};

const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(20);
/// A long poll rereads the job this often, since another controller's notification may be lost.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_MARKS_PER_JOB: usize = 1000;
const MAX_SEARCH_TERMS: usize = 8;
const MAX_FILES_PER_PAGE: u32 = 2000;
const PREVIEW_FILE_COUNT: u32 = 5;

pub struct JobService {
    store: Store,
    publisher: Arc<EventPublisher>,
    clock: Clock,
    notifier: ChangeNotifier,
    shutdown: CancellationToken,
    engine_settings: crate::engine::Settings,
    audit_log: Arc<AuditLog>,
    authenticator: Arc<Authenticator>,
    authorizer: Arc<Authorizer>,
    hosts: Arc<HostService>,
}

impl JobService {
    pub(super) fn new(
        dependencies: &Dependencies,
        audit_log: Arc<AuditLog>,
        authenticator: Arc<Authenticator>,
        authorizer: Arc<Authorizer>,
        hosts: Arc<HostService>,
    ) -> Self {
        Self {
            store: dependencies.store.clone(),
            publisher: dependencies.publisher.clone(),
            clock: dependencies.clock.clone(),
            notifier: dependencies.notifier.clone(),
            shutdown: dependencies.shutdown.clone(),
            engine_settings: dependencies.settings.to_engine_settings(),
            audit_log,
            authenticator,
            authorizer,
            hosts,
        }
    }

    pub async fn list_jobs(&self, principal: &Principal, filter: JobFilter) -> Result<Vec<Job>> {
        self.audit_log.require_viewer(principal).await?;
        let (db, limit) = (self.store.reader_pool(), validate_page_size(filter.limit)?);
        let mut before = match filter.before {
            Some(id) => {
                Some((self.authorizer.find_job(principal, &JobRef::Id(id)).await?.created_at, id))
            }
            None => None,
        };
        let search = validate_single_line("a search", filter.search.as_deref(), 500)?;
        if search.is_some_and(|text| text.split_whitespace().count() > MAX_SEARCH_TERMS) {
            bail_with!(Invalid, "a search has at most {MAX_SEARCH_TERMS} words");
        }
        let permissions = principal.is_scoped().then_some(&principal.permissions);
        let mut results = Vec::new();
        let batch_size = if principal.is_scoped() { limit.max(200) } else { limit };
        loop {
            let page = search::search_jobs(db, &filter, permissions, before, batch_size).await?;
            let is_last_page = page.len() < batch_size as usize;
            before = page.last().map(|&(cursor, _)| cursor);
            let visible_jobs = page.into_iter().filter(|(_, scope)| {
                scope.iter().all(|job_scope| principal.can_access_job(job_scope))
            });
            for ((_, id), _) in visible_jobs {
                let row = jobs::get_job(db, id).await;
                let Some(job) = skip_unreadable_row(row, format_args!("job {id}"))? else {
                    continue;
                };
                results.push(self.build_job_summary(job).await?);
                if results.len() == limit as usize {
                    return Ok(results);
                }
            }
            if is_last_page {
                return Ok(results);
            }
        }
    }

    pub async fn get_job(&self, principal: &Principal, reference: &JobRef) -> Result<Job> {
        self.poll_job(principal, reference, LongPollParams::default()).await
    }

    /// With `params.since`, waits for a newer version, and lists only the captures that changed.
    pub async fn poll_job(
        &self,
        principal: &Principal,
        reference: &JobRef,
        params: LongPollParams,
    ) -> Result<Job> {
        let (job, since) = (
            self.wait_for_job_change(principal, reference, params.since).await?,
            params.since.unwrap_or(0),
        );
        if !params.new_artifacts {
            return self.load_job_with_captures(job, since).await;
        }
        let (db, id) = (self.store.reader_pool(), job.id);
        let captures = jobs::list_changed_captures(db, id, since).await?;
        self.build_job_response(job, captures, artifacts::list_newer(db, id, since).await?).await
    }

    pub(super) async fn wait_for_job_change(
        &self,
        principal: &Principal,
        reference: &JobRef,
        since: Option<u64>,
    ) -> Result<JobRow> {
        let mut job = self
            .authorizer
            .authorize_job(
                principal,
                reference,
                Role::Viewer,
                principal.new_audit_event("job.read", ""),
            )
            .await?
            .0;
        if let Some(since) = since.filter(|&since| job.version <= since) {
            let (mut subscription, deadline) =
                (self.notifier.watch_job(job.id), Instant::now() + LONG_POLL_TIMEOUT);
            loop {
                job = jobs::get_job(self.store.reader_pool(), job.id).await?;
                // After the read, so that no change made after a revocation is returned.
                self.authenticator.revalidate_principal(principal).await?;
                if job.version > since || Instant::now() >= deadline || self.shutdown.is_cancelled()
                {
                    break;
                }
                tokio::select! {
                    () = subscription.changed() => {}
                    () = sleep_until(deadline.min(Instant::now() + POLL_INTERVAL)) => {}
                    () = self.shutdown.cancelled() => {}
                }
            }
        }
        Ok(job)
    }

    /// Streams the logs in pages, since the logs of a large job do not fit in memory.
    pub async fn stream_logs(
        self: Arc<Self>,
        principal: &Principal,
        reference: &JobRef,
        LogFilter { host }: LogFilter,
    ) -> Result<impl Stream<Item = Result<Vec<CaptureLog>>> + use<>> {
        const LOG_PAGE_SIZE: u32 = 100;
        let id = self
            .authorizer
            .authorize_job(
                principal,
                reference,
                Role::Operator,
                principal.new_audit_event("job.logs", ""),
            )
            .await?
            .0
            .id;
        if let Some(host) = &host {
            let scope = jobs::get_scope(self.store.reader_pool(), id).await?;
            let hosts = || scope.hosts.iter().flat_map(|(_, hosts)| hosts);
            if !hosts().any(|name| name == host) {
                bail_with!(
                    NotFound,
                    "the job {id} did not run on {host}, but on {}",
                    format_truncated_list(hosts())
                );
            }
        }
        Ok(stream::try_unfold((self, host, 0), move |(service, host, start_index)| async move {
            let page = jobs::list_logs(
                service.store.reader_pool(),
                id,
                host.as_ref(),
                start_index,
                LOG_PAGE_SIZE,
            )
            .await?;
            let next_index = page.last().map(|last| last.capture.index + 1);
            Ok(next_index.map(|next_index| (page, (service, host, next_index))))
        }))
    }

    pub async fn apply_action(
        &self,
        principal: &Principal,
        reference: &JobRef,
        action: Action,
        idempotency_key: Option<&str>,
    ) -> Result<Job> {
        let (action_name, detail) = match &action {
            Action::Snapshot => ("job.snapshot", String::new()),
            Action::Pause => ("job.pause", String::new()),
            Action::Resume => ("job.resume", String::new()),
            Action::PauseProcess { pid } => ("job.pause", format!("pid {pid}")),
            Action::ResumeProcess { pid } => ("job.resume", format!("pid {pid}")),
            Action::Stop => ("job.stop", String::new()),
            Action::Extend { by } => ("job.extend", format!("by {by}")),
            Action::Mark { text } => ("job.mark", text.clone()),
            Action::Keep { kept } => ("job.keep", kept.to_string()),
        };
        // Removing a job's retention exemption can delete its files, so it requires an admin.
        let role =
            if action == (Action::Keep { kept: false }) { Role::Admin } else { Role::Operator };
        let (job, audit_event) = self
            .authorizer
            .authorize_job(
                principal,
                reference,
                role,
                principal.new_audit_event(action_name, detail),
            )
            .await?;
        let operation = Operation::new(principal, Requirement::Role(role), audit_event)
            .with_idempotency_key(idempotency_key, &action);
        let job = operation
            .run(&self.store, &self.audit_log, |operation| async move {
                let mut transaction = operation.begin_write().await?;
                let mut job = jobs::get_job(&mut *transaction, job.id).await?;
                if operation.load_response::<()>(&mut *transaction).await?.is_none()
                    && apply_action_to_row(
                        &mut transaction,
                        &self.publisher,
                        principal,
                        &mut job,
                        action,
                        self.clock.now(),
                    )
                    .await?
                {
                    job.version += 1;
                    jobs::update_job(&mut transaction, &job).await?;
                    operation.commit(transaction, &()).await?;
                    self.notifier.notify_job_changed(job.id);
                }
                Ok(job)
            })
            .await?;
        self.build_job_summary(job).await
    }

    /// Reads the captures after `job`, and the artifacts last, so that neither is older than `job`.
    pub(super) async fn load_job_with_captures(&self, job: JobRow, since: u64) -> Result<Job> {
        let (db, id) = (self.store.reader_pool(), job.id);
        let captures = jobs::list_changed_captures(db, id, since).await?;
        self.build_job_response(
            job,
            captures,
            artifacts::list_for_changed_captures(db, id, since).await?,
        )
        .await
    }

    pub(super) async fn build_job_response(
        &self,
        mut job: JobRow,
        captures: Vec<CaptureRow>,
        artifacts: Vec<(u32, Artifact)>,
    ) -> Result<Job> {
        // A capture may have started between the two reads.
        let is_running = |row: &CaptureRow| row.status.state == CaptureState::Running;
        if job.state == JobState::Pending && captures.iter().any(is_running) {
            job.state = JobState::Running;
        }
        let (id, mut artifacts_by_capture) = (job.id, HashMap::<u32, Vec<Artifact>>::new());
        for (index, artifact) in artifacts {
            artifacts_by_capture.entry(index).or_default().push(artifact);
        }
        let to_response = |row: CaptureRow| {
            let mut artifacts = artifacts_by_capture.remove(&row.number).unwrap_or_default();
            artifacts.sort_unstable_by(|a, b| a.name.cmp(&b.name));
            to_capture_response(id, row, artifacts)
        };
        let captures = Some(captures.into_iter().map(to_response).collect());
        Ok(Job { captures, ..self.build_job_summary(job).await? })
    }

    pub(super) async fn build_job_summary(&self, job: JobRow) -> Result<Job> {
        let marks = jobs::list_marks(self.store.reader_pool(), job.id).await?;
        Ok(to_job_response(job, marks))
    }

    pub async fn get_capture_page(
        &self,
        principal: &Principal,
        reference: &JobRef,
        filter: CaptureFilter,
    ) -> Result<CapturePage> {
        let (db, limit) = (self.store.reader_pool(), validate_page_size(filter.limit)?);
        let job = self.wait_for_job_change(principal, reference, filter.since).await?;
        let id = job.id;
        let captures = search::search_captures(db, id, &filter, limit).await?;
        let capture_indexes: Vec<u32> = captures.iter().map(|capture| capture.number).collect();
        let page_artifacts =
            artifacts::list_for_captures(db, id, &capture_indexes, MAX_FILES_PER_PAGE).await?;
        let (file_count, total_bytes) = artifacts::get_count_and_size(db, id).await?;
        Ok(CapturePage {
            request: job.request.clone(),
            can_snapshot: job.spec.can_snapshot,
            can_pause: job.spec.can_pause,
            is_owner: job.owner_id == principal.owner_id,
            files_deleted: job.is_purged,
            files: file_count,
            bytes: total_bytes,
            job: self.build_job_response(job, captures, page_artifacts).await?,
        })
    }

    pub async fn list_jobs_with_files(
        &self,
        principal: &Principal,
        filter: JobFilter,
    ) -> Result<Vec<JobFiles>> {
        let (db, mut results) = (self.store.reader_pool(), Vec::new());
        for job in self.list_jobs(principal, JobFilter { with_files: true, ..filter }).await? {
            let (file_count, total_bytes) = artifacts::get_count_and_size(db, job.id).await?;
            let preview_files =
                artifacts::list_first_artifacts(db, job.id, PREVIEW_FILE_COUNT).await?.into_iter();
            let preview_files =
                preview_files.map(|(_, host, file)| HostFile { host, file }).collect();
            results.push(JobFiles {
                job,
                files: file_count,
                bytes: total_bytes,
                first_files: preview_files,
            });
        }
        Ok(results)
    }

    /// Returns `None` if the job has ended, on shutdown, and on an error, which the client receives
    /// when it reconnects.
    pub async fn wait_for_next_version(
        &self,
        principal: &Principal,
        previous_job: &Job,
        new_artifacts: bool,
    ) -> Option<Job> {
        while !previous_job.state.has_ended() && !self.shutdown.is_cancelled() {
            let params = LongPollParams { since: Some(previous_job.version), new_artifacts };
            let job = self.poll_job(principal, &JobRef::Id(previous_job.id), params).await.ok()?;
            // After the read, so that no change made after a revocation is sent.
            self.authenticator.revalidate_principal(principal).await.ok()?;
            if job.version > previous_job.version {
                return Some(job);
            }
        }
        None
    }
}

/// Applies `action` to `job`, and returns whether anything changed.
async fn apply_action_to_row(
    db: &mut Connection,
    publisher: &EventPublisher,
    principal: &Principal,
    job: &mut JobRow,
    action: Action,
    now: Timestamp,
) -> Result<bool> {
    let (id, recipe) = (job.id, &job.spec.recipe);
    let is_finished = job.is_stopped || job.state.has_ended();
    match action {
        Action::Keep { kept: true } if job.is_purged => {
            bail_with!(Gone, "the files of the job {id} are already deleted")
        }
        Action::Keep { kept } => return Ok(std::mem::replace(&mut job.is_retained, kept) != kept),
        Action::Mark { text } => {
            let Some(text) = validate_single_line("a mark", Some(&text), 1000)? else {
                bail_with!(Invalid, "a mark needs some text");
            };
            let mark_count = jobs::list_marks(&mut *db, id).await?.len();
            if mark_count >= MAX_MARKS_PER_JOB {
                bail_with!(
                    Conflict,
                    "the job {id} has reached the limit of {MAX_MARKS_PER_JOB} marks"
                );
            }
            let mark = Mark { at: now, text, created_by: principal.actor.to_string() };
            jobs::add_mark(db, id, mark_count, &mark).await?;
            publisher.publish_job_event(db, id, JobEvent::Marked(&mark)).await?;
            if is_finished {
                return Ok(true);
            }
            job.tool_commands
                .push(ToolCommand::Mark(fleetcap_protocol::text::truncate_text(&mark.text, 200)));
        }
        Action::Stop if is_finished => return Ok(false),
        Action::Stop => {
            job.is_stopped = true;
            job.stopped_by = Some((principal.actor.to_string(), now));
        }
        _ if is_finished => {
            let state = if job.state.has_ended() { "has ended" } else { "is stopping" };
            bail_with!(Conflict, code = JobEnded, "the job {id} {state}")
        }
        Action::Snapshot if !job.spec.can_snapshot => {
            bail_with!(Conflict, code = UnsupportedAction, "the recipe {recipe} takes no snapshots")
        }
        Action::Snapshot if job.spec.get_kind() == JobKind::Recorder => bail_with!(
            Conflict,
            "the job {id} belongs to a recorder, and its files stay on the hosts; save them with \
             a job of the recipe {SAVE_RING_RECIPE}"
        ),
        Action::Snapshot => job.snapshot_count += 1,
        Action::Pause
        | Action::Resume
        | Action::PauseProcess { .. }
        | Action::ResumeProcess { .. }
            if !job.spec.can_pause =>
        {
            bail_with!(Conflict, code = UnsupportedAction, "the recipe {recipe} cannot pause")
        }
        Action::Pause | Action::Resume if job.is_paused == (action == Action::Pause) => {
            return Ok(false);
        }
        Action::Pause | Action::Resume => job.is_paused = !job.is_paused,
        Action::PauseProcess { pid } => job.tool_commands.push(ToolCommand::PauseProcess(pid)),
        Action::ResumeProcess { pid } => job.tool_commands.push(ToolCommand::ResumeProcess(pid)),
        Action::Extend { by: DurationMs::ZERO } => {
            bail_with!(Invalid, "extend a job by more than 0s")
        }
        Action::Extend { by } if job.duration + by > job.spec.max_duration => bail_with!(
            Conflict,
            "the job would last {}, which exceeds its hosts' max_duration of {}; extend it by at \
             most {}",
            job.duration + by,
            job.spec.max_duration,
            job.spec.max_duration - job.duration
        ),
        Action::Extend { by } => job.duration = job.duration + by,
    }
    job.revision += 1;
    Ok(true)
}

pub(super) fn to_job_response(mut job: JobRow, marks: Vec<Mark>) -> Job {
    if job.is_purged {
        job.warnings.push("its files were deleted; `fleetcap audit` shows by whom".to_owned());
    }
    Job {
        id: job.id,
        state: job.state,
        recipe: job.spec.recipe,
        on: job.request.on,
        app: job.request.app,
        params: job.spec.params,
        duration: job.duration,
        stop_timeout: job.spec.stop_timeout,
        suspends_apm: job.spec.suspends_apm,
        paused: job.is_paused,
        stopped: job.is_stopped,
        created_by: job.created_by,
        reference: job.request.reference,
        reason: job.request.reason,
        alert: job.request.alert,
        created_at: job.created_at,
        ended_at: job.ended_at,
        is_retained: job.is_retained,
        revision: job.revision,
        version: job.version,
        counts: job.counts,
        marks,
        warnings: job.warnings,
        captures: None,
    }
}

pub(super) fn to_capture_response(
    job: JobId,
    row: CaptureRow,
    artifacts: Vec<Artifact>,
) -> Capture {
    let CaptureRow { number, host, app, status } = row;
    let (app, pid) = app.map(|app| (app.name, app.process.pid)).unzip();
    Capture {
        id: CaptureId { job, index: number },
        host,
        app,
        pid,
        state: status.state,
        phase: status.phase,
        apm: status.apm,
        error: status.error,
        warnings: status.warnings,
        recorded: status.has_recorded,
        deadline: status.deadline,
        snapshots: status.snapshot_count,
        applied: status.applied_revision,
        artifacts,
    }
}
