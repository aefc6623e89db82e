//! Uploads a capture's spool to the controller.
//!
//! Invariant: a file is deleted only after the controller has confirmed its checksum, or has
//! responded with 410 because the job's files were deleted.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::anyhow;
use fleetcap_common::{backoff::Backoff, setup::create_private_dir};
use fleetcap_protocol::{
    api::{Problem, UploadParams, UploadProgress},
    model::{ArtifactName, ByteSize, CaptureId, Hasher},
};
use futures_util::StreamExt;
use parking_lot::Mutex;
use reqwest::{Body, RequestBuilder, StatusCode};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{
    Identity,
    relocation::{self, Relocation},
    spool::{SpooledFile, SpooledStep},
    upload_body::{self, MAX_CHUNK_BYTES},
    upload_channel::UploadChannel,
    upload_status::{FAILURE_GRACE_PERIOD, UploadStatus},
};
use crate::capture::directory::{CaptureDirectory, get_undelivered_directory};

/// A file up to this size is sent in the first request. A larger one starts with an empty request.
const MAX_INLINE_UPLOAD_BYTES: u64 = 256 << 10;
/// A request that transfers no bytes for this long has stalled. The timeout is long because the
/// controller reads all of a resumed file before it confirms the checksum.
const STALL_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(15));
/// Captures from this index on use the bulk channel, which is subject to admission control.
const BULK_UPLOAD_MIN_INDEX: u32 = 200;

pub struct Uploader {
    default_channel: UploadChannel,
    /// A separate channel, so that a small job's files never wait behind those of a large one.
    bulk_channel: UploadChannel,
    rate_limit: Option<ByteSize>,
    /// The earliest time at which `rate_limit` allows the next chunk to be sent.
    next_send_at: Arc<Mutex<Instant>>,
}

/// A failed upload, classified by how it is handled.
enum UploadError {
    Transient(anyhow::Error),
    /// The controller is limiting concurrency, which is not a failure.
    Throttled(anyhow::Error),
    StoreFull(anyhow::Error),
    Discarded,
    Permanent(anyhow::Error),
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct ChecksumMismatch(String);

impl Uploader {
    pub fn new(
        identity_receiver: watch::Receiver<Option<Identity>>,
        rate_limit: Option<ByteSize>,
    ) -> Self {
        let next_send_at = Arc::new(Mutex::new(Instant::now()));
        let default_channel = UploadChannel::new(identity_receiver.clone(), Identity::build_client);
        Self {
            default_channel,
            bulk_channel: UploadChannel::new(identity_receiver, Identity::build_bulk_upload_client),
            rate_limit,
            next_send_at,
        }
    }

    /// Returns once the spool is empty, with an error message if a file could not be uploaded.
    /// `may_be_truncated` marks every file as truncated: power was lost, and the spool is unsynced.
    /// `on_blocked` gets a warning when uploads keep failing, and `None` when that ends.
    pub async fn upload_capture(
        &self,
        capture: CaptureId,
        directory: &CaptureDirectory,
        may_be_truncated: bool,
        on_blocked: impl Fn(Option<String>) + Sync,
    ) -> Option<String> {
        let relocation = Relocation::detect(capture, directory);
        let mut error_message =
            self.drain_spool(capture, directory, may_be_truncated, &on_blocked).await;
        if let Some(relocation) = relocation {
            let error = self
                .drain_spool(capture, &relocation.previous, may_be_truncated, &on_blocked)
                .await;
            error_message = error_message.or(error).or(relocation.finish());
        }
        error_message.or_else(|| relocation::check_data_dir(directory.data_dir()))
    }

    async fn drain_spool(
        &self,
        capture: CaptureId,
        directory: &CaptureDirectory,
        may_be_truncated: bool,
        on_blocked: impl Fn(Option<String>) + Sync,
    ) -> Option<String> {
        let status = UploadStatus::new(&on_blocked);
        let (mut steps, mut backoff, mut error_message) = (BTreeMap::new(), RETRY_BACKOFF, None);
        loop {
            for step in list_spooled_steps(directory).await {
                steps
                    .entry(step)
                    .or_insert_with_key(|step| SpooledStep::scan(step, may_be_truncated));
            }
            let count_files = |steps: &BTreeMap<PathBuf, SpooledStep>| {
                steps.values().map(|step| step.files.len()).sum::<usize>()
            };
            let file_count = count_files(&steps);
            self.upload_steps(capture, steps.values_mut(), &status).await;
            if count_files(&steps) < file_count {
                backoff.reset();
            }
            for (path, step) in steps.extract_if(.., |_, step| step.files.is_empty()) {
                match step.failure {
                    None => drop(fs::remove_dir_all(&path)),
                    Some(error) => {
                        error_message = Some(move_to_undelivered(capture, directory, &path, &error))
                    }
                }
            }
            if steps.is_empty() {
                status.record_progress();
                return error_message;
            }
            backoff.wait().await;
        }
    }

    /// Makes one pass over `steps`, and leaves in each the files that need a retry. A file that the
    /// store has no space for does not block smaller ones. Any other transient error ends the pass.
    async fn upload_steps(
        &self,
        capture: CaptureId,
        steps: impl Iterator<Item = &mut SpooledStep>,
        status: &UploadStatus<'_>,
    ) {
        let mut rejected_size = u64::MAX;
        for step in steps {
            while let Some(file) = step.files.last_mut().filter(|file| file.size < rejected_size) {
                let result = self.upload_file(capture, file, status).await;
                let (error, is_store_full) = match result {
                    Ok(()) | Err(UploadError::Discarded) => {
                        let error = fs::remove_file(&file.path).err();
                        step.finish_file(error.map(Into::into));
                        continue;
                    }
                    Err(UploadError::Permanent(error)) => {
                        let error = error.context(file.name.clone());
                        step.finish_file(Some(error));
                        continue;
                    }
                    Err(UploadError::Throttled(error)) => return log_retry(capture, file, &error),
                    Err(UploadError::StoreFull(error)) => (error, true),
                    Err(UploadError::Transient(error)) => (error, false),
                };
                log_retry(capture, file, &error);
                status.record_failure(&error);
                if !is_store_full {
                    return;
                }
                rejected_size = file.size;
            }
        }
    }

    fn select_channel(&self, capture: CaptureId) -> &UploadChannel {
        if capture.index < BULK_UPLOAD_MIN_INDEX {
            &self.default_channel
        } else {
            &self.bulk_channel
        }
    }

    async fn upload_file(
        &self,
        capture: CaptureId,
        file: &mut SpooledFile,
        status: &UploadStatus<'_>,
    ) -> Result<(), UploadError> {
        let _permit = self.select_channel(capture).get_semaphore(file.size).acquire().await;
        let SpooledFile { path, name, truncated, cached_params, .. } = file;
        let mut params = match cached_params {
            Some(params) => params.clone(),
            None => cached_params
                .insert(compute_upload_params(path, name.clone(), *truncated).await?)
                .clone(),
        };
        let mut length = if params.size <= MAX_INLINE_UPLOAD_BYTES { params.size } else { 0 };
        loop {
            let stored_size = match self.put_range(capture, path, &params, length, status).await {
                Ok(UploadProgress { complete: true, .. }) => break,
                Ok(UploadProgress { offset, .. }) => offset,
                Err(upload_error) => {
                    // The file may have changed while it was read.
                    if matches!(&upload_error, UploadError::Transient(error) if error.is::<ChecksumMismatch>())
                    {
                        *cached_params = None;
                    }
                    return Err(upload_error);
                }
            };
            let remaining_size = params.size.saturating_sub(stored_size);
            if (stored_size, remaining_size) == (params.offset, length) {
                *cached_params = None;
                return Err(UploadError::Transient(anyhow!(
                    "upload made no progress: sent {length} bytes at offset {stored_size}, and \
                     the controller still reports that offset"
                )));
            }
            (params.offset, length) = (stored_size, remaining_size);
        }
        status.record_progress();
        metrics::counter!(super::metrics::UPLOADED_BYTES).increment(params.size);
        Ok(())
    }

    async fn put_range(
        &self,
        capture: CaptureId,
        path: &Path,
        params: &UploadParams,
        length: u64,
        status: &UploadStatus<'_>,
    ) -> Result<UploadProgress, UploadError> {
        let (identity, client) =
            self.select_channel(capture).get_client().await.map_err(UploadError::Transient)?;
        let (progress_sender, mut progress_receiver) = watch::channel(());
        let body = self.build_request_body(path, params, length, progress_sender.clone())?;
        let request = client
            .put(identity.build_url(&format!("/worker/captures/{capture}/artifact")))
            .bearer_auth(identity.key().derive_bearer_token().expose())
            .query(params)
            .body(body);
        let stalled = async {
            let start_time = Instant::now();
            while tokio::time::timeout(STALL_TIMEOUT, progress_receiver.changed()).await.is_ok() {
                // The controller would have rejected the request by now.
                if start_time.elapsed() > FAILURE_GRACE_PERIOD {
                    status.record_progress();
                }
            }
        };
        tokio::select! {
            result = send_request(request, capture.index >= BULK_UPLOAD_MIN_INDEX) => result,
            () = stalled => Err(UploadError::Transient(anyhow!("the connection stalled for {STALL_TIMEOUT:?}"))),
        }
    }

    fn build_request_body(
        &self,
        path: &Path,
        params: &UploadParams,
        length: u64,
        progress_sender: watch::Sender<()>,
    ) -> io::Result<Body> {
        let mut file = fs::File::open(path)?;
        file.seek(SeekFrom::Start(params.offset))?;
        if length == 0 || params.size <= MAX_INLINE_UPLOAD_BYTES && self.rate_limit.is_none() {
            let mut bytes = Vec::with_capacity(length as usize);
            file.take(length).read_to_end(&mut bytes)?;
            return Ok(bytes.into());
        }
        let (rate_limit, next_send_at) = (self.rate_limit, self.next_send_at.clone());
        let chunk_size = rate_limit
            .map_or(MAX_CHUNK_BYTES, |rate_limit| (rate_limit.0 / 8).clamp(1, MAX_CHUNK_BYTES));
        let chunks = upload_body::read_chunks(file.take(length), chunk_size, params.framed);
        Ok(Body::wrap_stream(chunks.then(move |chunk| {
            progress_sender.send_replace(());
            let send_at = rate_limit.zip(chunk.as_ref().ok()).map(|(rate_limit, bytes)| {
                let mut next_send_at = next_send_at.lock();
                let send_duration =
                    Duration::from_secs_f64(bytes.len() as f64 / rate_limit.0 as f64);
                let send_at = Instant::now().max(*next_send_at);
                *next_send_at = send_at + send_duration;
                send_at
            });
            async move {
                if let Some(send_at) = send_at {
                    sleep_until(send_at).await;
                }
                chunk
            }
        })))
    }
}

/// `is_paced` means that the controller may close the connection instead of admitting it.
async fn send_request(
    request: RequestBuilder,
    is_paced: bool,
) -> Result<UploadProgress, UploadError> {
    let convert_error = |error: reqwest::Error| {
        let is_throttled = is_paced && error.is_connect();
        let error = anyhow!(error.without_url()).context("cannot reach the controller");
        if is_throttled { UploadError::Throttled(error) } else { UploadError::Transient(error) }
    };
    let response = request.send().await.map_err(convert_error)?;
    let status = response.status();
    if status.is_success() {
        return response.json().await.map_err(convert_error);
    }
    let Ok(Problem { error, .. }) = response.json().await else {
        // A proxy or a load balancer responded.
        return Err(UploadError::Transient(anyhow!("unexpected HTTP status {status}")));
    };
    Err(match status {
        StatusCode::GONE => UploadError::Discarded,
        StatusCode::TOO_MANY_REQUESTS => UploadError::Throttled(anyhow!(error)),
        StatusCode::INSUFFICIENT_STORAGE => UploadError::StoreFull(anyhow!(error)),
        StatusCode::UNPROCESSABLE_ENTITY => UploadError::Transient(ChecksumMismatch(error).into()),
        StatusCode::UNAUTHORIZED | StatusCode::REQUEST_TIMEOUT => {
            UploadError::Transient(anyhow!(error))
        }
        _ if status.is_server_error() => UploadError::Transient(anyhow!(error)),
        _ => UploadError::Permanent(anyhow!(error)),
    })
}

fn log_retry(capture: CaptureId, file: &SpooledFile, error: &anyhow::Error) {
    metrics::counter!(super::metrics::UPLOAD_RETRIES).increment(1);
    tracing::warn!("cannot upload {} of {capture} yet: {error:#}", file.name);
}

/// Retries a read error, such as running out of file descriptors: the spool may not be empty.
async fn list_spooled_steps(directory: &CaptureDirectory) -> BTreeSet<PathBuf> {
    let mut backoff = RETRY_BACKOFF;
    loop {
        let entries = fs::read_dir(directory.spool_directory());
        match entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()) {
            Ok(steps) => return steps,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return BTreeSet::new(),
            Err(error) => {
                tracing::warn!("cannot read {} yet: {error}", directory.spool_directory().display())
            }
        }
        backoff.wait().await;
    }
}

async fn compute_upload_params(
    path: &Path,
    name: ArtifactName,
    truncated: bool,
) -> io::Result<UploadParams> {
    let file = fs::File::open(path)?;
    let is_small = file.metadata()?.len() <= MAX_INLINE_UPLOAD_BYTES;
    let path = path.to_owned();
    let compute_params = move || {
        let mut hasher = Hasher::default();
        let size = hasher.read_from(file)?;
        let framed = size > MAX_INLINE_UPLOAD_BYTES && upload_body::is_compressible(&path, size)?;
        Ok(UploadParams { name, size, sha256: hasher.finish(), truncated, offset: 0, framed })
    };
    if is_small { compute_params() } else { tokio::task::spawn_blocking(compute_params).await? }
}

/// Moves the undeliverable files of `step` out of `directory`, which is about to be deleted.
fn move_to_undelivered(
    capture: CaptureId,
    directory: &CaptureDirectory,
    step: &Path,
    error: &anyhow::Error,
) -> String {
    let target_directory =
        get_undelivered_directory(directory.data_dir()).join(capture.to_string());
    let move_result = create_private_dir(&target_directory).and_then(|()| {
        fs::rename(step, target_directory.join(step.file_name().unwrap_or_default()))
    });
    match move_result {
        Ok(()) => format!(
            "a file could not be uploaded, and is kept on the host in {}: {error:#}",
            target_directory.display()
        ),
        Err(_) => format!("a file could not be uploaded: {error:#}"),
    }
}

impl From<io::Error> for UploadError {
    fn from(error: io::Error) -> Self {
        Self::Permanent(error.into())
    }
}
