//! The directory backend. An upload appends to a partial file, which is renamed once verified.
//!
//! Invariant: only the holder of a partial file's lock writes, renames or deletes it.

use std::{
    fs::{self, File, TryLockError},
    io::{self, IoSlice, Seek, SeekFrom, Write},
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use fleetcap_common::setup::{create_private_dir, ignore_not_found, sync_dir};
use fleetcap_protocol::{
    api::UploadProgress,
    model::{Hasher, JobId},
};
use futures_util::StreamExt;
use same_file::Handle;
use tokio::{io::AsyncReadExt, task::spawn_blocking};
use tokio_util::io::ReaderStream;

use super::{
    ExpectedFile, FileError, FileKey, FileStream, PARTIAL_DIRECTORY,
    body::{Batch, BatchedBody},
    build_partial_progress,
};

/// The target size of a batch. One batch is written while the next one is received.
const BATCH_BYTES: u64 = 1 << 20;

pub(super) struct DirectoryStore {
    root: PathBuf,
    min_free_space: u64,
}

impl DirectoryStore {
    pub(super) fn open(root: PathBuf, min_free_space: u64) -> anyhow::Result<Self> {
        let missing_directories: Vec<_> =
            root.ancestors().take_while(|directory| !directory.exists()).collect();
        let create = || {
            create_private_dir(&root.join(PARTIAL_DIRECTORY))?;
            missing_directories
                .iter()
                .filter_map(|directory| directory.parent())
                .try_for_each(sync_dir)
        };
        create().with_context(|| format!("cannot create the store in {}", root.display()))?;
        Ok(Self { root, min_free_space })
    }

    pub(super) async fn put_file(
        self: &Arc<Self>,
        file: ExpectedFile,
        offset: u64,
        mut body: BatchedBody<'_>,
    ) -> Result<UploadProgress, FileError> {
        // Read a small file first, so that a single `spawn_blocking` call does all of its work.
        let is_small = file.size <= BATCH_BYTES && self.has_free_space(file.size);
        let first_batch =
            if is_small { body.read_batch(BATCH_BYTES).await } else { Batch::default() };
        let store = self.clone();
        let mut is_last = body.has_ended;
        let mut write_task =
            spawn_blocking(move || match PartialUpload::open(store, file, offset)? {
                UploadState::NeedsData(partial) => partial.append_batch(first_batch, is_last),
                result => Ok(result),
            });
        let mut prefetched_batch = None;
        loop {
            let partial = match write_task.await?? {
                UploadState::NeedsData(partial) => partial,
                UploadState::Responding(result) => return Ok(result),
            };
            let batch = match prefetched_batch.take() {
                Some(batch) => batch,
                None => body.read_batch(BATCH_BYTES).await,
            };
            is_last = body.has_ended;
            write_task = spawn_blocking(move || partial.append_batch(batch, is_last));
            prefetched_batch = Some(body.read_batch(BATCH_BYTES).await);
        }
    }

    pub(super) async fn read_range(
        &self,
        key: &FileKey,
        range: Range<u64>,
    ) -> Result<FileStream, FileError> {
        let (path, length) = (self.get_path(key), range.end.saturating_sub(range.start));
        let key = key.clone();
        let open = move || {
            let Some(mut file) = ignore_not_found(File::open(path))? else {
                return Err(FileError::NotFound);
            };
            if file.metadata()?.len() < range.end {
                return Err(FileError::Corrupt(key));
            }
            file.seek(SeekFrom::Start(range.start))?;
            Ok(tokio::fs::File::from_std(file))
        };
        let file = spawn_blocking(open).await??;
        Ok(ReaderStream::with_capacity(file.take(length), length.clamp(1, BATCH_BYTES) as usize)
            .boxed())
    }

    /// Hashes the whole file, so that bytes beyond the expected size are a mismatch too.
    pub(super) async fn verify_file(&self, expected: ExpectedFile) -> Result<(), FileError> {
        let path = self.get_path(&expected.key);
        let verify = move || {
            let mut hasher = Hasher::default();
            hasher.read_from(ignore_not_found(File::open(path))?.ok_or(FileError::NotFound)?)?;
            match hasher.finish() == expected.sha256 {
                true => Ok(()),
                false => Err(FileError::Corrupt(expected.key)),
            }
        };
        spawn_blocking(verify).await?
    }

    pub(super) async fn run_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        operation: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T, FileError> {
        let store = self.clone();
        Ok(spawn_blocking(move || operation(&store)).await??)
    }

    pub(super) fn delete_job(&self, job: JobId) -> io::Result<()> {
        let job = job.to_string();
        self.delete_partial_uploads(|entry| {
            Ok(entry.file_name().to_string_lossy().starts_with(&job))
        })?;
        ignore_not_found(fs::remove_dir_all(self.root.join(job))).map(drop)
    }

    pub(super) fn delete_idle_uploads(&self, idle_timeout: Duration) -> io::Result<usize> {
        self.delete_partial_uploads(|entry| {
            Ok(entry.metadata()?.modified()?.elapsed().unwrap_or_default() >= idle_timeout)
        })
    }

    /// Deletes the partial files that match `should_delete`, except those that are being written.
    fn delete_partial_uploads(
        &self,
        should_delete: impl Fn(&fs::DirEntry) -> io::Result<bool>,
    ) -> io::Result<usize> {
        let mut deleted_count = 0;
        for entry in
            ignore_not_found(fs::read_dir(self.root.join(PARTIAL_DIRECTORY)))?.into_iter().flatten()
        {
            let entry = entry?;
            if ignore_not_found(should_delete(&entry))? == Some(true)
                && let Some(_locked) = open_locked(&entry.path())?
            {
                fs::remove_file(entry.path())?;
                deleted_count += 1;
            }
        }
        Ok(deleted_count)
    }

    pub(super) fn check_access(&self) -> io::Result<()> {
        fs::read_dir(&self.root).map(drop)
    }

    pub(super) fn get_free_space(&self) -> Option<u64> {
        fs4::available_space(&self.root).ok()
    }

    fn has_free_space(&self, byte_count: u64) -> bool {
        byte_count == 0
            || self.get_free_space().is_none_or(|free_bytes| {
                free_bytes.saturating_sub(self.min_free_space) >= byte_count
            })
    }

    pub(super) fn get_path(&self, key: &FileKey) -> PathBuf {
        self.root.join(key.to_string())
    }

    /// Syncs every ancestor of `path` within the store, because a concurrent upload may have
    /// created one and not synced it yet.
    fn sync_parent_directories(&self, path: &Path) -> io::Result<()> {
        let directories = path.ancestors().skip(1);
        directories.take_while(|directory| directory.starts_with(&self.root)).try_for_each(sync_dir)
    }
}

enum UploadState {
    NeedsData(Box<PartialUpload>),
    Responding(UploadProgress),
}

/// A partial upload whose file is locked.
struct PartialUpload {
    store: Arc<DirectoryStore>,
    expected: ExpectedFile,
    path: PathBuf,
    file: Handle,
    offset: u64,
    /// `None` if an earlier request started the file, which is then reread for hashing at the end.
    hasher: Option<Hasher>,
}

impl PartialUpload {
    fn open(
        store: Arc<DirectoryStore>,
        expected: ExpectedFile,
        offset: u64,
    ) -> Result<UploadState, FileError> {
        let directory = store.root.join(PARTIAL_DIRECTORY);
        let path = directory.join(expected.get_partial_name());
        let file = match ignore_not_found(open_locked(&path))? {
            Some(file) => file,
            // The directory of partial uploads was deleted externally.
            None => create_private_dir(&directory).and_then(|()| open_locked(&path))?,
        };
        let file = file.ok_or(FileError::Busy)?;
        let stored_bytes = file.as_file().metadata()?.len();
        let hasher = (stored_bytes == 0).then(Hasher::default);
        let partial = Box::new(Self { store, expected, path, file, offset: stored_bytes, hasher });
        if stored_bytes == 0 && partial.is_already_stored()? {
            fs::remove_file(&partial.path)?;
            return Ok(UploadState::Responding(partial.expected.to_complete_progress()));
        }
        partial.check_free_space()?;
        if offset == stored_bytes {
            Ok(UploadState::NeedsData(partial))
        } else {
            partial.finish_request()
        }
    }

    /// Returns whether the final file exists and matches, as after a controller crash between
    /// storing a file and listing it.
    fn is_already_stored(&self) -> io::Result<bool> {
        let path = self.store.get_path(&self.expected.key);
        let Some(file) = ignore_not_found(File::open(&path))? else { return Ok(false) };
        if file.metadata()?.len() != self.expected.size || !self.matches_checksum(&file)? {
            return Ok(false);
        }
        self.store.sync_parent_directories(&path).map(|()| true)
    }

    fn matches_checksum(&self, mut file: &File) -> io::Result<bool> {
        let mut hasher = Hasher::default();
        file.rewind()?;
        hasher.read_from(file)?;
        Ok(hasher.finish() == self.expected.sha256)
    }

    fn check_free_space(&self) -> Result<(), FileError> {
        if self.store.has_free_space(self.expected.size.saturating_sub(self.offset)) {
            return Ok(());
        }
        self.discard_if_empty()?;
        Err(FileError::InsufficientStorage)
    }

    fn discard_if_empty(&self) -> io::Result<()> {
        if self.offset == 0 { fs::remove_file(&self.path) } else { Ok(()) }
    }

    fn append_batch(
        mut self: Box<Self>,
        batch: Batch,
        is_last: bool,
    ) -> Result<UploadState, FileError> {
        if self.offset + batch.size > self.expected.size {
            return self.reject_upload();
        }
        // Check again, because concurrent uploads also consume disk space.
        if self.offset > 0 {
            self.check_free_space()?;
        }
        let mut slices: Vec<_> = batch.chunks.iter().map(|chunk| IoSlice::new(chunk)).collect();
        let mut remaining_slices = &mut slices[..];
        while !remaining_slices.is_empty() {
            match self.file.as_file().write_vectored(remaining_slices)? {
                0 => return Err(io::Error::from(io::ErrorKind::WriteZero).into()),
                written => IoSlice::advance_slices(&mut remaining_slices, written),
            }
        }
        if !is_last {
            begin_writeback(self.file.as_file(), self.offset, batch.size);
        }
        if let Some(hasher) = &mut self.hasher {
            batch.chunks.iter().for_each(|chunk| hasher.update(chunk));
        }
        self.offset += batch.size;
        if is_last { self.finish_request() } else { Ok(UploadState::NeedsData(self)) }
    }

    fn finish_request(mut self: Box<Self>) -> Result<UploadState, FileError> {
        if self.offset < self.expected.size {
            self.discard_if_empty()?;
            return Ok(UploadState::Responding(build_partial_progress(self.offset)));
        }
        let is_valid = match self.hasher.take() {
            Some(hasher) => hasher.finish() == self.expected.sha256,
            None => self.matches_checksum(self.file.as_file())?,
        };
        if !is_valid {
            return self.reject_upload();
        }
        let path = self.store.get_path(&self.expected.key);
        create_private_dir(path.parent().unwrap_or(&self.store.root))?;
        if let Err(error) = self.file.as_file().sync_data() {
            // Delete the file: a second sync would succeed even if the bytes are not on disk.
            fs::remove_file(&self.path)?;
            return Err(error.into());
        }
        fs::rename(&self.path, &path)?;
        self.store.sync_parent_directories(&path)?;
        Ok(UploadState::Responding(self.expected.to_complete_progress()))
    }

    fn reject_upload(&self) -> Result<UploadState, FileError> {
        fs::remove_file(&self.path)?;
        Err(FileError::Mismatch)
    }
}

impl Drop for PartialUpload {
    /// Closing the file does not release its lock while a forked child still has the descriptor.
    fn drop(&mut self) {
        let _ = self.file.as_file().unlock();
    }
}

/// Opens or creates a partial file for appending, and locks it. Returns `None` if it is in use.
fn open_locked(path: &Path) -> io::Result<Option<Handle>> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let file = options.read(true).append(true).create(true).open(path)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Ok(None),
        Err(TryLockError::Error(error)) => return Err(error),
    }
    // The previous lock holder may have renamed or deleted the file after it was opened here.
    let file = Handle::from_file(file)?;
    Ok(ignore_not_found(Handle::from_path(path))?
        .is_some_and(|current_file| current_file == file)
        .then_some(file))
}

/// Starts writeback while the upload continues, so that the final sync has little to flush.
fn begin_writeback(file: &File, offset: u64, length: u64) {
    #[cfg(target_os = "linux")]
    if let Some(length) = std::num::NonZero::new(length) {
        let _ = rustix::fs::fadvise(file, offset, Some(length), rustix::fs::Advice::DontNeed);
    }
    #[cfg(not(target_os = "linux"))]
    let _ = (file, offset, length);
}
