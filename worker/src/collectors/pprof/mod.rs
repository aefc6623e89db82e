//! Fetches profiles from a Go app's `net/http/pprof` endpoints.
//!
//! Invariant: a job can request only those endpoints, only on loopback, and receives only profiles.
//! Invariant: one CPU profile runs at a time. Go allows only one and cannot stop it early, so the
//! collector requests short, consecutive profiles.

mod address;
mod client;
mod memory_stats;

use std::{fs, path::PathBuf, time::Instant};

use anyhow::Result;
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

use self::address::{DEFAULT_ADDRESS, parse_loopback_address, resolve_target_address};
pub use self::{address::discover_endpoint, client::PprofClient};
use super::{
    StepContext, Target,
    observer::ObservationSink,
    segments::{SegmentCollector, run_collector_loop},
};
use crate::os::is_alive;

const MAX_PROFILE_SECONDS: u64 = 10;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    address: String,
    #[arg(long, value_delimiter = ',', required = true, value_parser = ["cpu", "heap", "mutex", "block"])]
    profiles: Vec<String>,
}

pub async fn collect_profiles(step: &StepContext, options: Options) -> Result<()> {
    run_collector_loop(step, PprofCollector::new(step, options)?).await?;
    step.check_target_alive()
}

pub struct PprofCollector {
    client: PprofClient,
    target: Option<Target>,
    work_directory: PathBuf,
    file_prefix: String,
    /// Receives the heap's size and the pauses, which are polled during each segment.
    sink: Option<ObservationSink>,
    is_cpu_enabled: bool,
    /// The names of the point-in-time profiles, that is, all except `cpu`.
    snapshot_profiles: Vec<String>,
    started_at: Instant,
    fetch_count: u32,
    /// The durations of CPU profiles: the one in progress, the longest that succeeded, and the
    /// maximum to request.
    requested_seconds: u64,
    succeeded_seconds: u64,
    max_seconds: u64,
}

#[derive(Default)]
pub struct PprofSegment {
    memory_task: Option<AbortOnDropHandle<()>>,
    cpu_task: Option<JoinHandle<Result<PathBuf>>>,
    files: Vec<PathBuf>,
    has_cpu_profile: bool,
}

impl PprofCollector {
    fn new(step: &StepContext, Options { address, profiles }: Options) -> Result<Self> {
        let configured_address = Some(address.trim())
            .filter(|text| !text.is_empty())
            .map(parse_loopback_address)
            .transpose()?;
        let address = match step.target {
            Some(_) => resolve_target_address(step.require_live_target()?, configured_address)?,
            None => configured_address.unwrap_or(DEFAULT_ADDRESS),
        };
        let client =
            PprofClient::new(address, step.target.as_ref().map(|target| target.process.pid))?;
        Ok(Self::from_client(step, step.target.clone(), client, profiles))
    }

    /// Prepares to fetch the profiles that the detectors need, from one of a capture's processes.
    pub async fn for_diagnose(
        step: &StepContext,
        target: &Target,
        has_kernel_samples: bool,
        sink: ObservationSink,
    ) -> Result<Self> {
        let profiles = ["heap", "mutex", "block"].into_iter();
        let profiles = profiles.chain((!has_kernel_samples).then_some("cpu")).map(String::from);
        let client = discover_endpoint(target).await?;
        Ok(Self {
            file_prefix: format!("pid-{}.", target.process.pid),
            sink: Some(sink),
            // The stop waits for the current CPU profile.
            max_seconds: 1,
            ..Self::from_client(step, Some(target.clone()), client, profiles.collect())
        })
    }

    fn from_client(
        step: &StepContext,
        target: Option<Target>,
        client: PprofClient,
        profiles: Vec<String>,
    ) -> Self {
        let (cpu_profiles, snapshot_profiles): (Vec<_>, _) =
            profiles.into_iter().partition(|name| name == "cpu");
        Self {
            client,
            target,
            work_directory: step.work_directory.clone(),
            file_prefix: String::new(),
            sink: None,
            is_cpu_enabled: !cpu_profiles.is_empty(),
            snapshot_profiles,
            started_at: Instant::now(),
            fetch_count: 0,
            requested_seconds: 0,
            succeeded_seconds: 0,
            max_seconds: MAX_PROFILE_SECONDS,
        }
    }

    fn fetch_profile(
        &mut self,
        name: &str,
        endpoint: &str,
    ) -> impl Future<Output = Result<PathBuf>> + use<> {
        const GZIP_MAGIC: &[u8] = b"\x1f";
        self.fetch_count += 1;
        let file_name = format!("{}{name}-{:03}.pprof", self.file_prefix, self.fetch_count);
        let (path, client) = (self.work_directory.join(file_name), self.client.clone());
        let endpoint = endpoint.to_owned();
        async move {
            // The recipe does not collect an incomplete file.
            let partial_path = path.with_extension("partial");
            fs::write(&partial_path, client.fetch_body(&endpoint, GZIP_MAGIC).await?)?;
            fs::rename(partial_path, &path)?;
            Ok(path)
        }
    }

    /// Fails if there is a target, and it has exited.
    fn check_target_alive(&self) -> Result<()> {
        let exited = self.target.as_ref().filter(|target| !is_alive(target.process));
        exited.map_or(Ok(()), |target| Err(target.to_exited_error()))
    }

    fn ignore_after_exit(&self, error: anyhow::Error) -> Result<()> {
        self.check_target_alive().map_or(Ok(()), |()| Err(error))
    }

    async fn fetch_final_profiles(&mut self, segment: &mut PprofSegment) -> Result<()> {
        if segment.cpu_task.is_some() || (self.is_cpu_enabled && !segment.has_cpu_profile) {
            self.profile_cpu(segment).await?;
        }
        self.fetch_snapshot_profiles(segment).await
    }

    async fn fetch_snapshot_profiles(&mut self, segment: &mut PprofSegment) -> Result<()> {
        for name in self.snapshot_profiles.clone() {
            segment.files.push(self.fetch_profile(&name, &name).await?);
        }
        Ok(())
    }

    /// Fetches one CPU profile into `segment`. This method is cancel safe.
    async fn profile_cpu(&mut self, segment: &mut PprofSegment) -> Result<()> {
        let cpu_task = segment.cpu_task.get_or_insert_with(|| {
            // The duration grows with the elapsed time, so that a short capture stops quickly and a
            // long capture creates few files.
            let seconds = (self.started_at.elapsed().as_secs() / 4).clamp(1, self.max_seconds);
            self.requested_seconds = seconds;
            tokio::spawn(self.fetch_profile("cpu", &format!("profile?seconds={seconds}")))
        });
        let result = cpu_task.await;
        (segment.cpu_task, segment.has_cpu_profile) = (None, true);
        match result?.map_err(|error| self.check_target_alive().err().unwrap_or(error)) {
            Ok(file) => {
                self.succeeded_seconds = self.requested_seconds;
                segment.files.push(file);
            }
            // The server's WriteTimeout, or a timeout handler, allows only shorter profiles.
            Err(error) if (1..self.requested_seconds).contains(&self.succeeded_seconds) => {
                self.check_target_alive()?;
                self.max_seconds = self.succeeded_seconds;
                println!(
                    "a CPU profile of {} s failed, so the next ones take {} s: {error:#}",
                    self.requested_seconds, self.max_seconds
                );
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

impl SegmentCollector for PprofCollector {
    type Segment = PprofSegment;

    async fn start_segment(&mut self, segment_number: u32) -> Result<PprofSegment> {
        let mut segment = PprofSegment::default();
        if segment_number == 1 {
            self.fetch_snapshot_profiles(&mut segment).await?;
        }
        if let (Some(sink), Some(target)) = (&self.sink, &self.target) {
            let poll = memory_stats::poll_memory(self.client.clone(), target.process, sink.clone());
            segment.memory_task = Some(AbortOnDropHandle::new(tokio::spawn(poll)));
        }
        Ok(segment)
    }

    async fn run_segment(&mut self, segment: &mut PprofSegment) -> Result<()> {
        if !self.is_cpu_enabled {
            return std::future::pending().await;
        }
        while self.check_target_alive().is_ok() {
            self.profile_cpu(segment).await.or_else(|error| self.ignore_after_exit(error))?;
        }
        Ok(())
    }

    /// If the target has exited, returns the files fetched until then.
    async fn finish_segment(&mut self, mut segment: PprofSegment) -> Result<Vec<PathBuf>> {
        segment.memory_task = None;
        if self.check_target_alive().is_ok() {
            self.fetch_final_profiles(&mut segment)
                .await
                .or_else(|error| self.ignore_after_exit(error))?;
        }
        Ok(segment.files)
    }
}
