//! The S3 backend.
//!
//! A file that arrives complete in one batch is stored with one `PUT`. Any other file is first
//! stored as segments, each an object named after its byte range, which are then copied to the
//! final key and verified. S3 multipart uploads cannot be used for resuming, because their parts
//! cannot be read back for verification.

use std::{
    collections::{HashMap, HashSet},
    io,
    ops::Range,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use fleetcap_protocol::{
    api::UploadProgress,
    model::{Hasher, JobId, Secret},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use object_store::{
    Attribute, Attributes, ClientOptions, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutPayload, RetryConfig, WriteMultipart,
    aws::{AmazonS3, AmazonS3Builder},
    path::Path,
};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{
    ExpectedFile, FileError, FileKey, FileStream, PARTIAL_DIRECTORY,
    body::{Batch, BatchedBody},
    build_partial_progress,
};
use crate::settings::S3Settings;

/// S3's minimum part size. Each upload buffers this many bytes in memory.
const PART_BYTES: u64 = 5 << 20;
const MAX_PARTS: u64 = 10_000;
/// The maximum number of files that are assembled concurrently, and of parts in flight for each.
const MAX_CONCURRENT_COPIES: usize = 4;
const MAX_CONCURRENT_PARTS: usize = 2;

pub(super) struct S3Store {
    client: AmazonS3,
    prefix: Path,
    /// Avoids duplicate work. Correctness does not depend on it: other controllers cannot see it.
    active_uploads: Mutex<HashSet<String>>,
    copy_permits: Semaphore,
}

impl S3Store {
    /// Opens the bucket at `location`, which is `BUCKET[/PREFIX]`.
    pub(super) async fn open(location: &str, settings: &S3Settings) -> anyhow::Result<Self> {
        ensure!(
            !location.contains('@'),
            "`store_url` must not contain credentials; set them under [s3]"
        );
        let (name, prefix) = location.split_once('/').unwrap_or((location, ""));
        let builder = settings.configure_builder(AmazonS3Builder::from_env())?;
        fleetcap_common::setup::install_crypto_provider();
        let bucket = Self {
            client: builder.with_bucket_name(name).build()?,
            prefix: Path::parse(prefix)
                .context("the prefix in `store_url` is not a valid S3 path")?,
            active_uploads: Mutex::default(),
            copy_permits: Semaphore::new(MAX_CONCURRENT_COPIES),
        };
        bucket.check_access().await.with_context(|| {
            format!(
                "cannot list s3://{location}; check that it exists, and the settings under [s3]"
            )
        })?;
        Ok(bucket)
    }

    pub(super) async fn check_access(&self) -> Result<(), FileError> {
        self.client.list(Some(&self.get_path(PARTIAL_DIRECTORY)?)).try_next().await?;
        Ok(())
    }

    pub(super) async fn put_file(
        self: &Arc<Self>,
        file: ExpectedFile,
        offset: u64,
        mut body: BatchedBody<'_>,
    ) -> Result<UploadProgress, FileError> {
        let guard = UploadGuard::acquire(self, file.get_partial_name())?;
        let prefix = self.get_path(&format!("{PARTIAL_DIRECTORY}/{}", guard.name))?;
        let mut batch = Batch::default();
        if offset == 0 && file.size <= PART_BYTES {
            batch = body.read_batch(PART_BYTES).await;
            if batch.size == file.size && body.has_ended {
                return self.put_single_object(&file, batch).await;
            }
        }
        let mut segments = self.list_segments(&prefix).await?;
        let mut stored_bytes = segments.last().map_or(0, |segment| segment.end);
        if stored_bytes == 0 && self.is_already_stored(&file).await? {
            return Ok(file.to_complete_progress());
        }
        let is_expected_offset = offset == stored_bytes;
        while is_expected_offset && (batch.size > 0 || !body.has_ended) {
            let range = stored_bytes..stored_bytes + batch.size;
            if range.end > file.size {
                self.delete_prefix(&prefix).await?;
                return Err(FileError::Mismatch);
            }
            if !range.is_empty() {
                let payload = PutPayload::from_iter(batch.chunks);
                self.client.put(&get_segment_path(&prefix, &range), payload).await?;
                stored_bytes = range.end;
                segments.push(range);
            }
            batch = body.read_batch(PART_BYTES).await;
        }
        if stored_bytes < file.size {
            return Ok(build_partial_progress(stored_bytes));
        }
        // Spawn a task, because copying a large file may outlive the request.
        let finish = async move {
            let result = guard.bucket.assemble_segments(&file, &prefix, segments).await;
            if matches!(result, Ok(()) | Err(FileError::Mismatch)) {
                guard.bucket.delete_prefix(&prefix).await?;
            }
            drop(guard);
            result.map(|()| file.to_complete_progress())
        };
        tokio::spawn(finish).await?
    }

    async fn put_single_object(
        &self,
        file: &ExpectedFile,
        batch: Batch,
    ) -> Result<UploadProgress, FileError> {
        let mut hasher = Hasher::default();
        batch.chunks.iter().for_each(|chunk| hasher.update(chunk));
        if hasher.finish() != file.sha256 {
            return Err(FileError::Mismatch);
        }
        let (path, payload) =
            (self.get_final_path(&file.key)?, PutPayload::from_iter(batch.chunks));
        self.client.put_opts(&path, payload, build_checksum_attributes(file).into()).await?;
        Ok(file.to_complete_progress())
    }

    async fn is_already_stored(&self, file: &ExpectedFile) -> Result<bool, FileError> {
        let head = GetOptions { head: true, ..GetOptions::default() };
        match self.client.get_opts(&self.get_final_path(&file.key)?, head).await {
            Ok(response) => Ok(response.meta.size == file.size
                && build_checksum_attributes(file)
                    .iter()
                    .all(|(name, value)| response.attributes.get(name) == Some(value))),
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Lists the segments that cover the file contiguously from offset 0. They may overlap.
    async fn list_segments(&self, prefix: &Path) -> Result<Vec<Range<u64>>, FileError> {
        let parse_range = |object: &ObjectMeta| {
            let (start, end) = object.location.filename()?.split_once('-')?;
            Some(start.parse().ok()?..end.parse().ok()?)
        };
        let mut segments: Vec<Range<u64>> =
            self.list_objects(prefix).await?.iter().filter_map(parse_range).collect();
        segments.sort_by_key(|segment| segment.start);
        let mut stored_bytes = 0;
        segments.retain(|segment| {
            let extends_coverage = segment.contains(&stored_bytes);
            if extends_coverage {
                stored_bytes = segment.end;
            }
            extends_coverage
        });
        Ok(segments)
    }

    async fn assemble_segments(
        &self,
        file: &ExpectedFile,
        prefix: &Path,
        segments: Vec<Range<u64>>,
    ) -> Result<(), FileError> {
        if segments.is_empty() {
            return self.put_single_object(file, Batch::default()).await.map(drop);
        }
        let _permit = self.copy_permits.acquire().await;
        let path = self.get_final_path(&file.key)?;
        let upload =
            self.client.put_multipart_opts(&path, build_checksum_attributes(file).into()).await?;
        let part_size = PART_BYTES.max(file.size.div_ceil(MAX_PARTS));
        let mut parts = WriteMultipart::new_with_chunk_size(upload, part_size as usize);
        let copy = async {
            let (mut hasher, mut copied_bytes) = (Hasher::default(), 0);
            for segment in segments {
                let uncopied_range = copied_bytes - segment.start..segment.end - segment.start;
                let bytes = self
                    .client
                    .get_range(&get_segment_path(prefix, &segment), uncopied_range)
                    .await?;
                hasher.update(&bytes);
                parts.wait_for_capacity(MAX_CONCURRENT_PARTS).await?;
                parts.put(bytes);
                copied_bytes = segment.end;
            }
            if hasher.finish() == file.sha256 { Ok(()) } else { Err(FileError::Mismatch) }
        };
        match copy.await {
            Ok(()) => Ok(parts.finish().await.map(drop)?),
            Err(error) => {
                // If the abort fails, the bucket's lifecycle rule deletes the remaining parts.
                let _ = parts.abort().await;
                Err(error)
            }
        }
    }

    pub(super) async fn read_range(
        &self,
        key: &FileKey,
        range: Range<u64>,
    ) -> Result<FileStream, FileError> {
        // S3 does not support empty ranges, so use a HEAD request for one.
        let (head, end) = (range.is_empty(), range.end);
        let options =
            GetOptions { head, range: (!head).then(|| range.into()), ..Default::default() };
        match self.client.get_opts(&self.get_final_path(key)?, options).await {
            Ok(response) if response.meta.size < end => Err(FileError::Corrupt(key.clone())),
            Ok(_) if head => Ok(stream::empty().boxed()),
            Ok(response) => Ok(response.into_stream().map_err(io::Error::other).boxed()),
            Err(object_store::Error::NotFound { .. }) => Err(FileError::NotFound),
            Err(error) => Err(error.into()),
        }
    }

    pub(super) async fn delete_job(&self, job: JobId) -> Result<(), FileError> {
        let job = job.to_string();
        self.delete_partial_uploads(|name, _| name.starts_with(&job)).await?;
        self.delete_prefix(&self.get_path(&job)?).await
    }

    pub(super) async fn delete_idle_uploads(
        &self,
        idle_timeout: Duration,
    ) -> Result<usize, FileError> {
        let cutoff = Timestamp::now()
            .as_millisecond()
            .saturating_sub_unsigned(idle_timeout.as_millis() as u64);
        self.delete_partial_uploads(|_, last_modified| last_modified <= cutoff).await
    }

    /// Deletes the partial uploads for which `should_delete` returns true. Its arguments are the
    /// upload's name, and the modification time of its latest segment in Unix milliseconds.
    async fn delete_partial_uploads(
        &self,
        should_delete: impl Fn(&str, i64) -> bool,
    ) -> Result<usize, FileError> {
        let mut uploads = HashMap::new();
        for segment in self.list_objects(&self.get_path(PARTIAL_DIRECTORY)?).await? {
            let last_modified =
                uploads.entry(segment.location.parent().unwrap_or_default()).or_insert(0);
            *last_modified = segment.last_modified.timestamp_millis().max(*last_modified);
        }
        uploads.retain(|prefix, last_modified| {
            should_delete(prefix.filename().unwrap_or_default(), *last_modified)
        });
        for prefix in uploads.keys() {
            self.delete_prefix(prefix).await?;
        }
        Ok(uploads.len())
    }

    async fn delete_prefix(&self, prefix: &Path) -> Result<(), FileError> {
        let paths = self.list_objects(prefix).await?.into_iter().map(|object| Ok(object.location));
        let deletions = self.client.delete_stream(stream::iter(paths).boxed());
        Ok(deletions.try_for_each(|_| std::future::ready(Ok(()))).await?)
    }

    async fn list_objects(&self, prefix: &Path) -> Result<Vec<ObjectMeta>, FileError> {
        Ok(self.client.list(Some(prefix)).try_collect().await?)
    }

    fn get_final_path(&self, key: &FileKey) -> Result<Path, FileError> {
        self.get_path(&key.to_string())
    }

    /// Uses `Path::parse`, because `join` would percent-encode the name.
    fn get_path(&self, relative: &str) -> Result<Path, FileError> {
        Ok(Path::parse(format!("{}/{relative}", self.prefix)).map_err(object_store::Error::from)?)
    }
}

impl S3Settings {
    fn configure_builder(&self, mut builder: AmazonS3Builder) -> anyhow::Result<AmazonS3Builder> {
        use object_store::aws::AmazonS3ConfigKey as Key;
        let secret = self.secret_access_key.as_ref().map(Secret::expose);
        for (key, value) in [
            (Key::S3Endpoint, self.endpoint.as_deref()),
            (Key::Region, self.region.as_deref()),
            (Key::AccessKeyId, self.access_key_id.as_deref()),
            (Key::SecretAccessKey, secret),
        ] {
            if let Some(value) = value {
                builder = builder.with_config(key, value.trim());
            }
        }
        // Without keys, the client would request credentials from the cloud's metadata endpoint.
        ensure!(
            builder.get_config_value(&Key::AccessKeyId).is_some() || self.instance_credentials,
            "S3 needs keys: set `access_key_id` and `secret_access_key` under [s3], or \
             AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. To use the role of this machine or pod, \
             set `instance_credentials = true` there"
        );
        // The default timeout includes the body, so a slow download would exceed it. The host
        // retries a failed upload, so long retries here would only hold its upload permit.
        let options = ClientOptions::new()
            .with_allow_http(true)
            .with_timeout_disabled()
            .with_read_timeout(Duration::from_secs(60));
        let retries = RetryConfig {
            max_retries: 4,
            retry_timeout: Duration::from_secs(20),
            ..Default::default()
        };
        Ok(builder.with_client_options(options).with_retry(retries))
    }
}

fn get_segment_path(prefix: &Path, range: &Range<u64>) -> Path {
    prefix.clone().join(format!("{}-{}", range.start, range.end))
}

fn build_checksum_attributes(file: &ExpectedFile) -> Attributes {
    Attributes::from_iter([(Attribute::Metadata("sha256".into()), file.sha256.to_string())])
}

/// Marks an upload as active on this controller until it is dropped.
struct UploadGuard {
    bucket: Arc<S3Store>,
    name: String,
}

impl UploadGuard {
    fn acquire(bucket: &Arc<S3Store>, name: String) -> Result<Self, FileError> {
        let mut active_uploads = bucket.active_uploads.lock();
        if !active_uploads.insert(name.clone()) {
            return Err(FileError::Busy);
        }
        Ok(Self { bucket: bucket.clone(), name })
    }
}

impl Drop for UploadGuard {
    fn drop(&mut self) {
        self.bucket.active_uploads.lock().remove(&self.name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No client is built, so this test makes no network request even when it fails.
    #[test]
    fn missing_keys_require_instance_credentials() {
        let apply =
            |settings: S3Settings| settings.configure_builder(AmazonS3Builder::new()).map(drop);
        let error = apply(S3Settings::default()).unwrap_err().to_string();
        assert!(error.contains("instance_credentials"), "{error}");
        apply(S3Settings { instance_credentials: true, ..S3Settings::default() }).unwrap();
    }
}
