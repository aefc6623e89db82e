//! Downloads a job's artifacts concurrently, starting each as soon as the controller lists it.

mod fetch;
mod output_directory;
mod verify;

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use fleetcap_protocol::{
    api::{Capture, Job, Manifest},
    model::{ArtifactName, HostName, JobId},
    text::format_count,
};
pub use output_directory::{get_artifact_path, read_manifest, validate_output_directory};
use tokio::{sync::Semaphore, task::JoinSet};
pub use verify::{verify_files, warn_of_missing_files};

use crate::{
    client::{ApiError, Client, OutageError},
    exit::Exit,
    output,
};

const MAX_CONCURRENT_DOWNLOADS: usize = 8;

pub struct Download {
    client: Client,
    job_id: JobId,
    output_directory: PathBuf,
    path_filter: fn(&Path) -> bool,
    started_artifacts: HashSet<(HostName, ArtifactName)>,
    permits: Arc<Semaphore>,
    transfers: JoinSet<Result<()>>,
}

impl Download {
    /// Claims `output_directory` for `job`, and starts downloading its current artifacts.
    pub fn start(
        client: &Client,
        job: &Job,
        output_directory: &Path,
        path_filter: fn(&Path) -> bool,
    ) -> Result<Self> {
        output_directory::claim_output_directory(output_directory, job)?;
        let mut download = Self {
            client: client.with_long_retry(),
            job_id: job.id,
            output_directory: output_directory.to_owned(),
            path_filter,
            started_artifacts: HashSet::new(),
            permits: Arc::new(Semaphore::new(MAX_CONCURRENT_DOWNLOADS)),
            transfers: JoinSet::new(),
        };
        download.add_artifacts(job.captures());
        Ok(download)
    }

    /// Starts downloading the artifacts of `captures` that are new and pass `path_filter`.
    pub fn add_artifacts(&mut self, captures: &[Capture]) {
        for Capture { host, artifacts, .. } in captures {
            for artifact in artifacts {
                let is_selected = (self.path_filter)(Path::new(artifact.name.as_str()));
                if !is_selected
                    || !self.started_artifacts.insert((host.clone(), artifact.name.clone()))
                {
                    continue;
                }
                let (client, job_id, output_directory) =
                    (self.client.clone(), self.job_id, self.output_directory.clone());
                let (permits, host, artifact) =
                    (self.permits.clone(), host.clone(), artifact.clone());
                self.transfers.spawn(async move {
                    let _permit =
                        permits.acquire().await.context("the controller is unavailable")?;
                    let result = fetch::download_artifact(
                        &client,
                        job_id,
                        &host,
                        &artifact,
                        &output_directory,
                    )
                    .await;
                    if result.as_ref().is_err_and(|error| error.is::<OutageError>()) {
                        // Otherwise each queued download would wait for its own retry timeout.
                        permits.close();
                    }
                    result.with_context(|| format!("{host}/{}", artifact.name))
                });
            }
        }
    }

    /// Waits for every transfer, and writes the manifest.
    pub async fn finish(mut self, job: &Job) -> Result<Manifest> {
        let _erase_guard = output::EraseLiveLinesGuard;
        let (file_count, mut errors) = (self.started_artifacts.len(), Vec::new());
        let mut redraw_timer = tokio::time::interval(Duration::from_millis(200));
        loop {
            tokio::select! {
                joined = self.transfers.join_next() => match joined {
                    Some(result) => errors.extend(result?.err()),
                    None => break,
                },
                _ = redraw_timer.tick(), if output::can_redraw() => {
                    let done_count = file_count - self.transfers.len();
                    output::draw_live_lines(&[format!("Downloading: {done_count} of {}", format_count(file_count, "file")).into()]);
                }
            }
        }
        let manifest = Manifest::new(job, errors.is_empty() && job.state.has_ended());
        output_directory::write_manifest(&self.output_directory, &manifest)
            .map_err(|error| Exit::Failed.into_error(format!("{error:#}")))?;
        let Some(first_error) = errors.first() else { return Ok(manifest) };
        let is_permanent =
            |error: &anyhow::Error| error.downcast_ref().is_some_and(ApiError::is_permanent);
        if errors.len() == file_count && errors.iter().all(is_permanent) {
            return Err(Exit::Rejected.into_error(first_error.root_cause().to_string()));
        }
        Err(Exit::Failed.into_error(format!(
            "cannot download {} of {}, such as {first_error:#}. To resume, run `fleetcap download \
             {}` with the same --out",
            errors.len(),
            format_count(file_count, "file"),
            job.id,
        )))
    }
}
