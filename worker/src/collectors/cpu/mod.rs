//! Samples CPU stacks with the kernel's timer, and writes one pprof file for each segment.
//!
//! Invariant: snapshots leave no gap in the samples. While paused, no process has events.

mod scope;
mod warnings;

use std::{fs::File, num::NonZeroU32, path::PathBuf, sync::Arc, thread, time::Duration};

use anyhow::{Context, Result};
use fleetcap_protocol::model::App;
use fleetcap_sampler::{Config, Recording, Sampler, check_access};
use tokio::sync::oneshot;

pub use self::scope::Scope;
use self::{scope::ScopeInspector, warnings::Warnings};
use super::{
    StepContext,
    composite::CompositeCollector,
    observer::{ObservationSink, Observer},
    segments::{SegmentCollector, run_collector_loop},
};
use crate::{
    capture::step_context::print_warning,
    os::{inspect::open_process_file, raise_open_file_limit},
};

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args, Clone)]
pub struct SamplingOptions {
    /// Samples per second of CPU time
    #[arg(long, default_value_t = 99, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub rate: u32,
    /// Also record the time that threads wait, with their stacks
    #[arg(long, action = clap::ArgAction::Set, default_value_t = false)]
    pub off_cpu: bool,
    /// Also record the stacks that touch pages for the first time
    #[arg(long, action = clap::ArgAction::Set, default_value_t = false)]
    pub page_faults: bool,
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    sampling: SamplingOptions,
    /// Also sample the descendants of the target
    #[arg(long, action = clap::ArgAction::Set, default_value_t = true)]
    children: bool,
}

pub async fn collect_profile(step: &StepContext, options: Options) -> Result<()> {
    step.check_target_alive()?;
    let observer = Observer::new(step)?;
    let (scope, observer) = match &step.target {
        None => (Scope::Host, observer.with_other_processes()),
        Some(target) if options.children => {
            (Scope::Trees(vec![target.process]), observer.with_descendants())
        }
        Some(target) => (Scope::Process(target.process), observer),
    };
    let collector =
        KernelCollector::new(step, scope, options.sampling)?.with_sink(observer.create_sink());
    let warnings = collector.get_warnings();
    let mut composite = CompositeCollector::new(observer);
    composite.add_required(collector);
    let result = run_collector_loop(step, composite).await;
    if let Err(exited) = step.check_target_alive() {
        println!("{exited}");
    }
    warnings.list().iter().for_each(|warning| print_warning(warning));
    result
}

pub struct KernelCollector {
    work_directory: PathBuf,
    config: Config,
    inspector: Arc<ScopeInspector>,
    /// `None` while paused.
    sampler: Option<Sampler>,
    /// The recording of the previous segment, from the start of the next until it is finished.
    previous_recording: Option<Recording>,
    sink: Option<ObservationSink>,
    warnings: Warnings,
}

pub struct KernelSegment {
    number: u32,
}

pub struct SegmentRecording {
    pub recording: Recording,
    segment_number: u32,
}

impl KernelCollector {
    /// Fails with the reason if the kernel denies sampling.
    pub fn new(step: &StepContext, scope: Scope, options: SamplingOptions) -> Result<Self> {
        check_access()?;
        raise_open_file_limit();
        let SamplingOptions { rate, off_cpu, page_faults } = options;
        let rate_hz = NonZeroU32::new(rate).context("`rate` must be at least 1, got 0")?;
        Ok(Self {
            work_directory: step.work_directory.clone(),
            config: Config { rate_hz, off_cpu, page_faults },
            inspector: Arc::new(ScopeInspector::new(scope, &step.app_policy)),
            sampler: None,
            previous_recording: None,
            sink: None,
            warnings: Warnings::default(),
        })
    }

    /// Fails with the reason if no thread in the scope can be sampled.
    pub fn check_attachment(self) -> Result<Self> {
        Sampler::start(self.config, self.inspector.clone(), open_process_file)?;
        Ok(self)
    }

    /// Records what each segment lacks as `unavailable` observations.
    pub fn with_sink(self, sink: ObservationSink) -> Self {
        Self { sink: Some(sink), ..self }
    }

    /// Attaches to `apps` before other processes, in case the descriptor budget is too low for all.
    pub fn with_priority_apps(self, apps: &[App]) -> Self {
        self.inspector.add_priority_apps(apps);
        self
    }

    /// Returns a handle to the warnings about all segments, including later ones.
    pub fn get_warnings(&self) -> Warnings {
        self.warnings.clone()
    }

    /// Ends `segment`. Sampling stops, unless the next segment has started.
    pub fn take_recording(&mut self, segment: KernelSegment) -> Result<SegmentRecording> {
        let recording = match self.previous_recording.take() {
            Some(recording) => recording,
            None => self.sampler.take().context("the sampler is not running")?.take_recording()?,
        };
        Ok(SegmentRecording { recording, segment_number: segment.number })
    }

    pub async fn write_recording(&self, segment: SegmentRecording) -> Result<Vec<PathBuf>> {
        let SegmentRecording { recording, segment_number } = segment;
        self.warnings.add_recording(&recording, self.sink.as_ref());
        let path = self.work_directory.join(format!("profile-{segment_number:03}.pprof"));
        let write_file = async {
            let (file, (sender, receiver)) = (File::create(&path)?, oneshot::channel());
            // Reading symbols can block indefinitely. Unlike a `spawn_blocking` task, a detached
            // thread does not delay the runtime's shutdown.
            thread::Builder::new()
                .name("pprof-writer".into())
                .spawn(move || drop(sender.send(recording.write_pprof(file))))?;
            anyhow::Ok(receiver.await.context("the writer thread panicked")??)
        };
        write_file.await.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(vec![path])
    }
}

impl SegmentCollector for KernelCollector {
    type Segment = KernelSegment;

    async fn start_segment(&mut self, number: u32) -> Result<KernelSegment> {
        match &self.sampler {
            Some(sampler) => self.previous_recording = Some(sampler.take_recording()?),
            None => {
                self.sampler =
                    Some(Sampler::start(self.config, self.inspector.clone(), open_process_file)?)
            }
        }
        Ok(KernelSegment { number })
    }

    async fn run_segment(&mut self, _: &mut KernelSegment) -> Result<()> {
        while !self.inspector.have_all_processes_exited() {
            tokio::time::sleep(EXIT_POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn finish_segment(&mut self, segment: KernelSegment) -> Result<Vec<PathBuf>> {
        let recording = self.take_recording(segment)?;
        self.write_recording(recording).await
    }
}
