//! Runs analyses on background threads, and caches the most recently used reports.
//!
//! Invariant: analysis never delays the engine. It runs on dedicated low-priority threads, and
//! holds no database connection. One analysis runs at a time.

use std::{num::NonZero, path::Path, sync::Arc};

use fleetcap_analysis::{
    Input, Mark, Options, Report, Scope, analyse_with_options, is_supported_file, is_trace,
};
use fleetcap_protocol::model::{Artifact, HostName, JobId};
use moka::{future::Cache, policy::EvictionPolicy};
use tokio::sync::{Semaphore, oneshot};

use super::{export::Exporter, scratch_directory::ScratchDirectory};
use crate::{
    blob_store::{FileError, FileKey, FileStore},
    error::{Error, ErrorKind, Result, bail_with},
};

const MAX_CACHED_REPORTS: usize = 32;
const MAX_CACHE_BYTES: usize = 256 << 20;
const MAX_PENDING_ANALYSES: usize = 8;
/// Each thread may use the full memory limit of one trace reader.
const MAX_ANALYSIS_THREADS: usize = 4;

/// The job, and the JSON of all other inputs that the report depends on.
type CacheKey = (JobId, String);

pub struct AnalysisExecutor {
    /// Concurrent requests for one key share an analysis. A failure is not cached.
    cache: Cache<CacheKey, Arc<Report>>,
    /// Held while an analysis is queued or running.
    queue_permits: Arc<Semaphore>,
    analysis_permits: Arc<Semaphore>,
    render_permits: Arc<Semaphore>,
    pub(super) exporter: Exporter,
    /// The directory that files from an S3 bucket are copied to.
    scratch: ScratchDirectory,
}

pub(super) struct AnalysisTask {
    pub job: JobId,
    /// The capture index, host and metadata of each file.
    pub files: Vec<(u32, HostName, Artifact)>,
    pub scope: Scope,
    pub marks: Vec<Mark>,
    pub app_code: Vec<String>,
    pub store: FileStore,
}

impl AnalysisExecutor {
    pub fn new(data_dir: &Path) -> Self {
        let scratch = ScratchDirectory::new(data_dir);
        scratch.remove_if_unused();
        let new_semaphore = |permit_count| Arc::new(Semaphore::new(permit_count));
        Self {
            cache: Cache::builder()
                .max_capacity(MAX_CACHE_BYTES as u64)
                .weigher(|_, report: &Arc<Report>| compute_cache_weight(report))
                .eviction_policy(EvictionPolicy::lru())
                .build(),
            queue_permits: new_semaphore(MAX_PENDING_ANALYSES),
            analysis_permits: new_semaphore(1),
            render_permits: new_semaphore(2),
            exporter: Exporter::new(),
            scratch,
        }
    }

    pub(super) async fn get_cached_report(&self, key: &CacheKey) -> Option<Arc<Report>> {
        self.cache.get(key).await
    }

    /// Runs `task`, or joins the analysis in progress for `key`. The analysis continues if the
    /// caller is cancelled.
    pub(super) async fn run_analysis(
        &self,
        key: CacheKey,
        task: AnalysisTask,
    ) -> Result<Arc<Report>> {
        let (cache, scratch) = (self.cache.clone(), self.scratch.clone());
        let (queue_permits, analysis_permits) =
            (self.queue_permits.clone(), self.analysis_permits.clone());
        let analysis = async move {
            let Ok(_queue_permit) = queue_permits.try_acquire() else {
                bail_with!(
                    Busy,
                    "{MAX_PENDING_ANALYSES} reports are queued, which is the limit; try again"
                );
            };
            let _analysis_permit = analysis_permits.acquire().await;
            task.run(&scratch).await.map(Arc::new)
        };
        let result = tokio::spawn(async move { cache.try_get_with(key, analysis).await }).await;
        result.map_err(|_| analysis_panic_error())?.map_err(Arc::unwrap_or_clone)
    }

    /// Runs `work` under separate permits, so that rendering never waits for an analysis.
    pub(super) async fn render_report<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.render_permits.clone().acquire_owned().await;
        run_at_low_priority(1, move || {
            let _permit = permit;
            work()
        })
        .await
    }
}

impl AnalysisTask {
    async fn run(self, scratch: &ScratchDirectory) -> Result<Report> {
        let Self { job, files, scope, marks, app_code, store } = self;
        let _lock = scratch.lock_shared().await.map_err(|error| {
            FileError::Failed(format!("cannot lock {}: {error}", scratch.path.display()))
        })?;
        let copies_directory = scratch.path.join(JobId::random().to_string());
        let analysis = async {
            let (mut inputs, file_count) = (Vec::new(), files.len());
            for (capture_index, host, Artifact { name, size, sha256, truncated }) in files {
                let key = FileKey { job, host, name };
                let path = match Path::new(key.name.as_str()) {
                    name if is_supported_file(name) => {
                        let path =
                            store.get_local_path(&key, size, sha256, &copies_directory).await;
                        path.map_err(|error| explain_read_error(error, &key))?
                    }
                    _ => key.to_string().into(),
                };
                let (host, capture) = (Some(key.host.to_string()), Some(capture_index.to_string()));
                inputs.push(Input { path, host, capture, truncated });
            }
            if !inputs.iter().any(is_trace) {
                let files = fleetcap_protocol::text::format_count(file_count, "file");
                bail_with!(Conflict, "job {job} has nothing that report reads ({files})");
            }
            let core_count = std::thread::available_parallelism().map_or(1, NonZero::get);
            let temporary_directory = scratch.path.clone();
            tokio::fs::create_dir_all(&temporary_directory).await.map_err(|error| {
                FileError::Failed(format!("cannot create {}: {error}", scratch.path.display()))
            })?;
            let options =
                Options { scope, marks, app_code, temporary_directory, ..Options::default() };
            let thread_count = core_count.min(MAX_ANALYSIS_THREADS);
            run_at_low_priority(thread_count, move || Ok(analyse_with_options(&inputs, &options)?))
                .await
        };
        let report = analysis.await;
        let _ = tokio::fs::remove_dir_all(&copies_directory).await;
        report
    }
}

fn explain_read_error(error: FileError, key: &FileKey) -> Error {
    let cause = match error {
        FileError::Corrupt(_) => error.to_string(),
        FileError::NotFound => {
            format!("the store has lost the file {key}. Restore it from a backup")
        }
        other => return other.into(),
    };
    let message = format!("{cause}, or exclude its host with `on` 'name!={}'", key.host);
    Error::new(ErrorKind::Corrupt, message).with_fields(&["on"])
}

pub(super) async fn run_at_low_priority<T: Send + 'static>(
    thread_count: usize,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(thread_count)
        .thread_name(|_| "analysis".to_owned())
        .start_handler(|_| lower_thread_priority())
        // The panic is logged, and the caller detects it from the dropped sender.
        .panic_handler(drop)
        .build();
    let (sender, receiver) = oneshot::channel();
    let pool = pool
        .map_err(|error| FileError::Failed(format!("cannot start an analysis thread: {error}")))?;
    pool.spawn(move || drop(sender.send(work())));
    receiver.await.map_err(|_| analysis_panic_error())?
}

/// The lower bound limits the cache to `MAX_CACHED_REPORTS`. The upper bound admits a larger report,
/// which a client that polls for it would otherwise never receive.
fn compute_cache_weight(report: &Report) -> u32 {
    report.get_memory_size().clamp(MAX_CACHE_BYTES / MAX_CACHED_REPORTS, MAX_CACHE_BYTES) as u32
}

fn analysis_panic_error() -> Error {
    let message = "the analysis failed, which is a bug; see the controller's log";
    Error::new(ErrorKind::Internal, message.to_owned())
}

/// Lowers the priority of the calling thread. On Linux, the nice value is per thread.
fn lower_thread_priority() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::nice(10);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn panic_in_analysis_is_internal_error() {
        let result = run_at_low_priority::<()>(1, || panic!("injected panic")).await;
        assert!(matches!(result, Err(Error::Rejected(ErrorKind::Internal, _))));
    }
}
