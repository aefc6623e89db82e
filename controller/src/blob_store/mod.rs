//! The file store for artifacts: a directory or an S3 bucket, with the paths `<job>/<host>/<name>`.
//!
//! Invariant: a file at its final path is complete, verified and durable.
//! Invariant: a partial upload's only state is in the store, under `.partial`, so any controller
//! can resume it. It need not be durable, because the host still has the file.

mod body;
mod directory;
mod s3;
mod verify;

use std::{
    fmt, io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use fleetcap_protocol::{
    api::UploadProgress,
    model::{ArtifactName, Digest, HostName, JobId},
};
use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tokio::io::AsyncWriteExt;

use self::{body::BatchedBody, directory::DirectoryStore, s3::S3Store, verify::verify_stream};
use crate::settings::{DEFAULT_MIN_FREE_SPACE, S3Settings, Settings};

/// The directory of partial uploads. Its name cannot collide with a job ID.
const PARTIAL_DIRECTORY: &str = ".partial";
/// The number of bytes that a verified read buffers before it returns any.
const PREFETCH_SIZE: usize = 4 << 20;

#[derive(Clone)]
pub struct FileStore(Backend);

#[derive(Clone)]
enum Backend {
    Directory(Arc<DirectoryStore>),
    Bucket(Arc<S3Store>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FileKey {
    pub job: JobId,
    pub host: HostName,
    pub name: ArtifactName,
}

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("the uploaded data does not match its size and checksum, and was discarded")]
    Mismatch,
    #[error("the file store has insufficient space for this file; delete old jobs, or add space")]
    InsufficientStorage,
    #[error("another request is uploading this file")]
    Busy,
    #[error("the file is not in the file store")]
    NotFound,
    #[error("the file store failed: {0}")]
    Failed(String),
    /// `cause` is short and safe to show to any user. `detail` may quote the request and response.
    #[error("the file store failed: {cause}: {detail}")]
    S3 { cause: String, detail: String },
    #[error(
        "the stored file {0} does not match its checksum: it changed after its upload. Restore it \
         from a backup"
    )]
    Corrupt(FileKey),
}

pub type FileStream = BoxStream<'static, io::Result<Bytes>>;

impl FileStore {
    pub(crate) async fn from_settings(settings: &Settings) -> anyhow::Result<Self> {
        let Settings { data_dir, s3, min_free_space, .. } = settings;
        Self::open(settings.get_store_url(), data_dir, s3, min_free_space.0).await
    }

    /// Opens `store_url`, which is `s3://BUCKET[/PREFIX]` or a path relative to `base_directory`.
    /// In a directory, uploads leave `min_free_space` bytes of the disk free.
    pub async fn open(
        store_url: &str,
        base_directory: &Path,
        s3: &S3Settings,
        min_free_space: u64,
    ) -> anyhow::Result<Self> {
        let store_url = store_url.trim();
        let open_directory = |path: &Path| {
            DirectoryStore::open(base_directory.join(path), min_free_space).map(Arc::new)
        };
        Ok(Self(match store_url.split_once("://") {
            None => Backend::Directory(open_directory(Path::new(store_url))?),
            Some(("s3", location)) => Backend::Bucket(Arc::new(S3Store::open(location, s3).await?)),
            Some(("file", _))
                if let Ok(Ok(path)) = url::Url::parse(store_url).map(|url| url.to_file_path()) =>
            {
                Backend::Directory(open_directory(&path)?)
            }
            Some(_) => anyhow::bail!("`store_url` must be a directory, or s3://BUCKET/PREFIX"),
        }))
    }

    /// Appends `body` if `offset` equals the number of bytes already stored, and returns the new
    /// offset. A body that fails or stalls is treated as ended, and the received bytes are kept.
    ///
    /// Uploading different content to the key of a complete file replaces that file.
    pub async fn put_file<E>(
        &self,
        key: &FileKey,
        size: u64,
        sha256: Digest,
        offset: u64,
        body: impl Stream<Item = Result<Bytes, E>> + Send,
    ) -> Result<UploadProgress, FileError> {
        let file = ExpectedFile { key: key.clone(), size, sha256 };
        let body = BatchedBody::new(body.map(Result::ok).boxed());
        match &self.0 {
            Backend::Directory(directory) => directory.put_file(file, offset, body).await,
            Backend::Bucket(bucket) => bucket.put_file(file, offset, body).await,
        }
    }

    /// Uploads a whole file, and resumes if an earlier attempt left a partial file. `open_body`
    /// returns the content from the given offset.
    pub async fn put_file_resuming<E, Body, Opening>(
        &self,
        key: &FileKey,
        size: u64,
        sha256: Digest,
        open_body: impl Fn(u64) -> Opening,
    ) -> Result<UploadProgress, FileError>
    where
        Opening: Future<Output = Result<Body, FileError>>,
        Body: Stream<Item = Result<Bytes, E>> + Send,
    {
        let progress = self.put_file(key, size, sha256, 0, open_body(0).await?).await?;
        if progress.complete {
            return Ok(progress);
        }
        let offset = progress.offset.min(size);
        self.put_file(key, size, sha256, offset, open_body(offset).await?).await
    }

    /// Streams `range`, which must be within the file size that is stored in the database.
    pub async fn read_range(
        &self,
        key: &FileKey,
        range: Range<u64>,
    ) -> Result<FileStream, FileError> {
        match &self.0 {
            Backend::Directory(directory) => directory.read_range(key, range).await,
            Backend::Bucket(bucket) => bucket.read_range(key, range).await,
        }
    }

    /// Reads a whole file. If it does not match `sha256`, the stream yields an error instead of its
    /// last chunk. A file of up to [`PREFETCH_SIZE`] bytes is verified before this returns.
    pub async fn read_verified(
        &self,
        key: &FileKey,
        size: u64,
        sha256: Digest,
    ) -> Result<FileStream, FileError> {
        let chunks = self.read_range(key, 0..size).await?;
        let mut chunks = verify_stream(chunks, ExpectedFile { key: key.clone(), size, sha256 });
        let (mut prefetched, mut prefetched_size) = (Vec::new(), 0);
        while prefetched_size <= PREFETCH_SIZE
            && let Some(chunk) = chunks.try_next().await?
        {
            prefetched_size += chunk.len();
            prefetched.push(Ok(chunk));
        }
        Ok(stream::iter(prefetched).chain(chunks.map_err(io::Error::other)).boxed())
    }

    /// Fails unless the stored file matches `sha256`.
    pub async fn verify_file(
        &self,
        key: &FileKey,
        size: u64,
        sha256: Digest,
    ) -> Result<(), FileError> {
        let chunks = self.read_range(key, 0..size).await?;
        let chunks = verify_stream(chunks, ExpectedFile { key: key.clone(), size, sha256 });
        chunks.try_for_each(|_| std::future::ready(Ok(()))).await
    }

    /// Returns a local path of the file, verified against `sha256`. An S3 object is first
    /// downloaded into `scratch_directory`.
    pub async fn get_local_path(
        &self,
        key: &FileKey,
        size: u64,
        sha256: Digest,
        scratch_directory: &Path,
    ) -> Result<PathBuf, FileError> {
        let expected = ExpectedFile { key: key.clone(), size, sha256 };
        if let Backend::Directory(directory) = &self.0 {
            return directory.verify_file(expected).await.map(|()| directory.get_path(key));
        }
        let path = scratch_directory.join(key.to_string());
        let parent_directory = path.parent().unwrap_or(scratch_directory);
        tokio::fs::create_dir_all(parent_directory).await?;
        // The database may be on the same disk.
        if fs4::available_space(parent_directory)? < size.saturating_add(DEFAULT_MIN_FREE_SPACE) {
            return Err(FileError::Failed(format!(
                "{} has insufficient space for a copy of {size} bytes",
                parent_directory.display()
            )));
        }
        let mut chunks = verify_stream(self.read_range(key, 0..size).await?, expected);
        let mut copy = tokio::fs::File::create(&path).await?;
        while let Some(chunk) = chunks.try_next().await? {
            copy.write_all(&chunk).await?;
        }
        copy.flush().await?;
        Ok(path)
    }

    /// Deletes a job's complete and partial files. This operation is idempotent.
    pub async fn delete_job(&self, job: JobId) -> Result<(), FileError> {
        match &self.0 {
            Backend::Directory(directory) => {
                directory.run_blocking(move |store| store.delete_job(job)).await
            }
            Backend::Bucket(bucket) => bucket.delete_job(job).await,
        }
    }

    /// Deletes partial uploads that have not grown for `idle_timeout`, and returns their count.
    pub async fn delete_idle_uploads(&self, idle_timeout: Duration) -> Result<usize, FileError> {
        match &self.0 {
            Backend::Directory(directory) => {
                directory.run_blocking(move |store| store.delete_idle_uploads(idle_timeout)).await
            }
            Backend::Bucket(bucket) => bucket.delete_idle_uploads(idle_timeout).await,
        }
    }

    /// Checks that the store is reachable.
    pub async fn check_access(&self) -> Result<(), FileError> {
        match &self.0 {
            Backend::Directory(directory) => {
                directory.run_blocking(DirectoryStore::check_access).await
            }
            Backend::Bucket(bucket) => bucket.check_access().await,
        }
    }

    /// Returns the free bytes on a directory's disk, including `min_free_space`, or `None` for S3.
    pub fn get_free_space(&self) -> Option<u64> {
        match &self.0 {
            Backend::Directory(directory) => directory.get_free_space(),
            Backend::Bucket(_) => None,
        }
    }
}

/// The key, size and checksum that a file must have.
struct ExpectedFile {
    key: FileKey,
    size: u64,
    sha256: Digest,
}

impl ExpectedFile {
    /// Includes the size and checksum, so that uploads of different content never share bytes.
    fn get_partial_name(&self) -> String {
        let identity = format!("{} {} {}", self.key, self.size, self.sha256);
        format!("{}-{}", self.key.job, Digest::from_content(identity.as_bytes()))
    }

    fn to_complete_progress(&self) -> UploadProgress {
        UploadProgress { offset: self.size, complete: true }
    }
}

fn build_partial_progress(offset: u64) -> UploadProgress {
    UploadProgress { offset, complete: false }
}

impl fmt::Display for FileKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.job, self.host, self.name)
    }
}

impl From<io::Error> for FileError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::InsufficientStorage,
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<object_store::Error> for FileError {
    fn from(error: object_store::Error) -> Self {
        let detail = error.to_string();
        let cause = anyhow::Error::from(error).root_cause().to_string();
        // An error response ends in an XML document, which may name the access key.
        let cause = cause.split('<').next().unwrap_or_default().trim_end_matches([':', ' ', '\n']);
        Self::S3 { cause: format!("an S3 request failed ({cause})"), detail }
    }
}

impl From<tokio::task::JoinError> for FileError {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Failed(error.to_string())
    }
}
