//! Samples the threads of a CPython process, with no tool on the host and without stopping it.

mod interpreter;
mod layout;
mod profile;
mod threads;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    time::{Duration, Instant},
};

use anyhow::Result;
use fleetcap_protocol::model::ProcessId;
use tokio::task::{JoinHandle, spawn_blocking};

use self::profile::ProfileBuilder;
pub use self::threads::ThreadReader;
use super::{StepContext, segments::SegmentCollector};
use crate::os::read_thread_cpu_time;

const SAMPLE_PERIOD: Duration = Duration::from_millis(10);
/// Lengthens the period so that sampling takes at most 2.5% of a core.
const PERIOD_TO_COST_RATIO: u32 = 40;

pub struct PythonCollector {
    process: ProcessId,
    work_directory: PathBuf,
}

pub struct PythonSegment {
    /// Dropping it stops the sampler.
    stop_sender: Sender<()>,
    task: JoinHandle<Result<PathBuf>>,
}

impl PythonCollector {
    pub fn new(step: &StepContext, process: ProcessId) -> Self {
        Self { process, work_directory: step.work_directory.clone() }
    }
}

impl SegmentCollector for PythonCollector {
    type Segment = PythonSegment;

    async fn start_segment(&mut self, segment_number: u32) -> Result<PythonSegment> {
        let pid = self.process.pid;
        let reader = spawn_blocking(move || ThreadReader::attach(pid)).await??;
        let path = self.work_directory.join(format!("pid-{pid}.python-{segment_number:03}.pprof"));
        let (stop_sender, stop_receiver) = mpsc::channel();
        let task =
            spawn_blocking(move || record_profile(reader, &path, &stop_receiver).map(|()| path));
        Ok(PythonSegment { stop_sender, task })
    }

    async fn finish_segment(&mut self, segment: PythonSegment) -> Result<Vec<PathBuf>> {
        drop(segment.stop_sender);
        Ok(vec![segment.task.await??])
    }
}

/// Samples until the process exits or `stop_receiver` is disconnected, then writes `path`.
fn record_profile(
    mut reader: ThreadReader,
    path: &Path,
    stop_receiver: &Receiver<()>,
) -> Result<()> {
    let partial_path = path.with_extension("partial");
    let mut profile = ProfileBuilder::create(&partial_path, SAMPLE_PERIOD)?;
    let (mut sampled_at, mut mean_cost) = (Instant::now(), Duration::ZERO);
    loop {
        // The jitter keeps the samples from aligning with a periodic workload.
        let period = SAMPLE_PERIOD.max(mean_cost * PERIOD_TO_COST_RATIO);
        let delay = period.mul_f64(0.5 + fastrand::f64());
        if stop_receiver.recv_timeout(delay) != Err(RecvTimeoutError::Timeout) {
            break;
        }
        let (cpu_time, now) = (read_thread_cpu_time(), Instant::now());
        let Ok(samples) = reader.sample_threads() else { break };
        profile.add_samples(samples, now - std::mem::replace(&mut sampled_at, now))?;
        // One slow sample, which loads symbols, must not suspend the sampling.
        let cost =
            read_thread_cpu_time().saturating_sub(cpu_time).min(mean_cost * 4 + SAMPLE_PERIOD / 10);
        mean_cost = (mean_cost * 7 + cost) / 8;
    }
    profile.finish()?;
    Ok(fs::rename(partial_path, path)?)
}
