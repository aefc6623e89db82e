//! Uploads, downloads and deletes artifacts.
//!
//! Invariant: an upload is `complete` only once its file is verified and durable, and its row has
//! committed.

mod archive;
mod upload_limiter;

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use fleetcap_protocol::{
    api::{Attachment, ErrorCode, Job, Role, UploadParams, UploadProgress},
    model::{App, Artifact, ArtifactName, CaptureId, HostName, JobId, ValidationError},
    text::truncate_text,
};
use futures_util::Stream;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use self::upload_limiter::UploadLimiter;
use super::{
    dependencies::{Dependencies, PublicEndpoint},
    jobs::JobService,
    operation::{AuthorizedOperation, Operation},
};
use crate::{
    Settings,
    auth::{AuditLog, AuthenticatedHost, Authorizer, Principal, Requirement},
    blob_store::{FileError, FileKey, FileStore, FileStream},
    error::{Error, ErrorKind, Result, bail_with},
    messaging::ChangeNotifier,
    model::{Actor, JobRef},
    outbox::{EventPublisher, JobEvent},
    store::{
        GroupCommit, Store,
        artifacts::{self, ClaimResult, MAX_FILES_PER_CAPTURE},
        audit::AuditEvent,
        jobs,
    },
};

const URL_PATH_ENCODE_SET: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_').remove(b'/');

/// A file that the caller may read.
pub struct AuthorizedDownload {
    pub artifact: Artifact,
    key: FileKey,
    audit_event: AuditEvent,
}

pub struct ArtifactService {
    settings: Arc<Settings>,
    store: Store,
    publisher: Arc<EventPublisher>,
    group_commit: GroupCommit,
    files: FileStore,
    notifier: ChangeNotifier,
    endpoint: PublicEndpoint,
    upload_limiter: UploadLimiter,
    audit_log: Arc<AuditLog>,
    authorizer: Arc<Authorizer>,
    jobs: Arc<JobService>,
}

impl ArtifactService {
    pub(super) fn new(
        dependencies: &Dependencies,
        audit_log: Arc<AuditLog>,
        authorizer: Arc<Authorizer>,
        jobs: Arc<JobService>,
    ) -> Self {
        Self {
            settings: dependencies.settings.clone(),
            store: dependencies.store.clone(),
            publisher: dependencies.publisher.clone(),
            group_commit: dependencies.group_commit.clone(),
            files: dependencies.files.clone(),
            notifier: dependencies.notifier.clone(),
            endpoint: dependencies.endpoint.clone(),
            upload_limiter: UploadLimiter::new(dependencies.settings.max_uploads.get().into()),
            audit_log,
            authorizer,
            jobs,
        }
    }

    pub async fn upload_artifact<E>(
        &self,
        host: &AuthenticatedHost,
        capture: CaptureId,
        params: UploadParams,
        body: impl Stream<Item = std::result::Result<Bytes, E>> + Send,
    ) -> Result<UploadProgress> {
        let audit_event =
            host.new_audit_event("artifact.upload", params.name.to_string()).with_job(capture.job);
        Operation::without_requirement(audit_event)
            .run(&self.store, &self.audit_log, |_| {
                self.receive_artifact(host.name(), capture, params, body)
            })
            .await
    }

    /// Writes through group commits, and audits no success, since a job may have 100,000 files.
    async fn receive_artifact<E>(
        &self,
        host: &HostName,
        capture: CaptureId,
        params: UploadParams,
        body: impl Stream<Item = std::result::Result<Bytes, E>> + Send,
    ) -> Result<UploadProgress> {
        let UploadParams { name, size, sha256, truncated, offset, .. } = params;
        let job = capture.job;
        // Acquire the permits first, so that a fleet's uploads do not delay users' database reads.
        let _permits = self.upload_limiter.acquire_permits(host, job, size).await?;
        let name = self.resolve_artifact_name(host, capture, name).await?;
        if offset > size || i64::try_from(size).is_err() {
            bail_with!(
                Invalid,
                "`offset` ({offset}) must be at most `size` ({size}), which must be below 2^63"
            );
        }
        let mut artifact = Artifact { name, size, sha256, truncated };
        let mut claim = self.claim_artifact_name(capture, host, &artifact).await?;
        if claim == ClaimResult::NameConflict {
            // A different file has this name. Store the later one under a prefix, to keep both.
            artifact.name =
                format!("other-{:.12}/{}", sha256.to_string(), artifact.name).parse()?;
            claim = self.claim_artifact_name(capture, host, &artifact).await?;
        }
        match claim {
            ClaimResult::Granted => {}
            ClaimResult::AlreadyListed => {
                return Ok(UploadProgress { offset: size, complete: true });
            }
            ClaimResult::NameConflict => {
                bail_with!(Conflict, "{} is taken by another file", artifact.name)
            }
            ClaimResult::TooManyFiles => bail_with!(
                Conflict,
                "a capture may have {MAX_FILES_PER_CAPTURE} files; have the recipe pack them"
            ),
        }

        let key = FileKey { job, host: host.clone(), name: artifact.name.clone() };
        let progress = self.files.put_file(&key, size, sha256, offset, body).await?;
        if progress.complete {
            if !self.commit_artifact(capture, host.clone(), artifact).await? {
                return Err(files_deleted_error(job));
            }
            metrics::counter!("fleetcap_artifacts_received_total").increment(1);
            metrics::counter!("fleetcap_artifacts_received_bytes_total").increment(size);
        }
        Ok(progress)
    }

    /// Marks a stored file as complete. Returns false if the job's files have been deleted.
    pub(super) async fn commit_artifact(
        &self,
        capture: CaptureId,
        host: HostName,
        artifact: Artifact,
    ) -> Result<bool> {
        let publisher = self.publisher.clone();
        let committed = self.group_commit.submit_write(move |db| {
            Box::pin(async move {
                let committed = artifacts::mark_listed(db, capture, &artifact).await?;
                if committed {
                    publisher
                        .publish_job_event(db, capture.job, JobEvent::Uploaded(&host, &artifact))
                        .await?;
                }
                Ok(committed)
            })
        });
        let committed = committed.await?;
        self.notifier.notify_job_progressed(capture.job);
        Ok(committed)
    }

    async fn resolve_artifact_name(
        &self,
        host: &HostName,
        capture: CaptureId,
        name: ArtifactName,
    ) -> Result<ArtifactName> {
        match artifacts::find_upload_target(self.store.reader_pool(), capture, host).await? {
            None => bail_with!(NotFound, "{host} has no capture {capture}"),
            Some(target) if target.is_purged => Err(files_deleted_error(capture.job)),
            Some(target) => Ok(prefix_app_directory(target.app.as_ref(), name)?),
        }
    }

    async fn claim_artifact_name(
        &self,
        capture: CaptureId,
        host: &HostName,
        artifact: &Artifact,
    ) -> Result<ClaimResult> {
        let (host, artifact) = (host.clone(), artifact.clone());
        let claim = self.group_commit.submit_write(move |db| {
            Box::pin(async move { artifacts::claim_name(db, capture, &host, &artifact).await })
        });
        Ok(claim.await?)
    }

    pub async fn find_artifact(
        &self,
        principal: &Principal,
        job: &JobRef,
        host: HostName,
        name: ArtifactName,
    ) -> Result<AuthorizedDownload> {
        let audit_event = principal.new_audit_event("artifact.download", format!("{host}/{name}"));
        let (job, audit_event) =
            self.authorizer.authorize_job(principal, job, Role::Operator, audit_event).await?;
        let id = job.id;
        match artifacts::find_artifact(self.store.reader_pool(), id, &host, &name).await? {
            Some(artifact) => Ok(AuthorizedDownload {
                artifact,
                key: FileKey { job: id, host, name },
                audit_event,
            }),
            None if job.is_purged => Err(files_deleted_error(id)),
            None => bail_with!(
                NotFound,
                code = ArtifactNotFound,
                "the job {id} has no file {host}/{name}"
            ),
        }
    }

    /// Verifies the checksum, for a caller that cannot tell corruption from a broken connection.
    pub async fn verify_artifact(&self, download: &AuthorizedDownload) -> Result<()> {
        Ok(self
            .files
            .verify_file(&download.key, download.artifact.size, download.artifact.sha256)
            .await?)
    }

    /// Writes the audit event before it returns the stream, so that no download goes unaudited.
    pub async fn download_artifact(
        &self,
        download: &AuthorizedDownload,
        range: Range<u64>,
    ) -> Result<FileStream> {
        let Artifact { size, sha256, .. } = download.artifact;
        let is_full_range = range == (0..size);
        let bytes = match is_full_range {
            true => self.files.read_verified(&download.key, size, sha256).await?,
            false => self.files.read_range(&download.key, range.clone()).await?,
        };
        let range_audit_event =
            (!is_full_range).then(|| download.audit_event.with_detail(&format!("bytes {range:?}")));
        self.audit_log
            .write_audit_event(range_audit_event.unwrap_or_else(|| download.audit_event.clone()))
            .await?;
        Ok(bytes)
    }

    pub async fn delete_artifacts(&self, principal: &Principal, job: &JobRef) -> Result<()> {
        // The owner needs only the operator role, so that CI can delete the files of its own runs.
        let is_owner = self
            .authorizer
            .find_job(principal, job)
            .await
            .is_ok_and(|job| job.owner_id == principal.owner_id);
        let role = if is_owner { Role::Operator } else { Role::Admin };
        let (job, audit_event) = self
            .authorizer
            .authorize_job(principal, job, role, principal.new_audit_event("artifact.delete", ""))
            .await?;
        Operation::new(principal, Requirement::Role(role), audit_event)
            .run(&self.store, &self.audit_log, |operation| self.purge_artifacts(operation, job.id))
            .await?;
        self.delete_purged_files().await
    }

    /// Deletes the files of `job` for retention. `detail` goes to the audit trail.
    pub(super) async fn evict_artifacts(&self, job: JobId, detail: String) -> Result<()> {
        let audit_event =
            AuditEvent::new(Actor::Controller, "artifact.delete", detail).with_job(job);
        Operation::without_requirement(audit_event)
            .run(&self.store, &self.audit_log, |operation| self.purge_artifacts(operation, job))
            .await
    }

    /// Marks a job's files as deleted. [`Self::delete_purged_files`] removes them, even after a
    /// crash.
    async fn purge_artifacts(&self, operation: AuthorizedOperation, id: JobId) -> Result<()> {
        let mut transaction = operation.begin_write().await?;
        let job = jobs::get_job(&mut *transaction, id).await?;
        if job.is_retained {
            bail_with!(
                Conflict,
                "the job {id} is kept; remove that protection before deleting its files"
            );
        }
        if !job.state.has_ended() {
            bail_with!(Conflict, code = JobRunning, "the job {id} has not ended");
        }
        if !job.is_purged {
            artifacts::purge_job(&mut transaction, id).await?;
            operation.commit(transaction, &()).await?;
            self.notifier.notify_job_progressed(id);
        }
        Ok(())
    }

    pub(super) async fn delete_purged_files(&self) -> Result<()> {
        for (job, version) in artifacts::list_unswept_jobs(self.store.reader_pool()).await? {
            self.files.delete_job(job).await?;
            self.group_commit
                .submit_write(move |db| Box::pin(artifacts::mark_swept(db, job, version)))
                .await?;
        }
        Ok(())
    }

    pub fn list_job_attachments(&self, job: &Job) -> Vec<Attachment> {
        let mut attachments = Vec::new();
        for capture in job.captures.iter().flatten() {
            for artifact in capture.artifacts.iter().cloned() {
                let (job, host) = (job.id, capture.host.clone());
                let path = format!("{job}/artifacts/{host}/{}", artifact.name);
                let (base, path) =
                    (&self.endpoint.url, utf8_percent_encode(&path, URL_PATH_ENCODE_SET));
                let url = format!("{base}{}/jobs/{path}", fleetcap_protocol::api::PREFIX);
                let key = FileKey { job, host: host.clone(), name: artifact.name.clone() };
                let location = self.settings.format_file_location(&key);
                attachments.push(Attachment { job, host, artifact, url, location });
            }
        }
        attachments
    }

    pub(super) fn remove_idle_upload_limits(&self) {
        self.upload_limiter.remove_idle_entries();
    }
}

fn prefix_app_directory(
    app: Option<&App>,
    name: ArtifactName,
) -> std::result::Result<ArtifactName, ValidationError> {
    let Some(app) = app else { return Ok(name) };
    let directory = format!("{}-{}", truncate_text(&app.name, 64), app.process.pid);
    format!("{}/{name}", ArtifactName::sanitize_component(directory.as_bytes())).parse()
}

pub(super) fn files_deleted_error(job: JobId) -> Error {
    let message = format!("the files of the job {job} were deleted");
    Error::new(ErrorKind::Gone, message).with_code(ErrorCode::FilesDeleted)
}

impl From<FileError> for Error {
    fn from(error: FileError) -> Self {
        let kind = match &error {
            FileError::Mismatch | FileError::Corrupt(_) => ErrorKind::Corrupt,
            FileError::InsufficientStorage => ErrorKind::InsufficientStorage,
            FileError::Busy => ErrorKind::Busy,
            FileError::NotFound => ErrorKind::Gone,
            FileError::Failed(cause) | FileError::S3 { cause, .. } => {
                tracing::error!("{error}");
                let message = format!(
                    "the controller cannot use its file store: {cause}; check `store_url` and \
                     `fleetcap doctor`, and try again"
                );
                return Self::new(ErrorKind::Unavailable, message);
            }
        };
        Self::new(kind, error.to_string())
    }
}
