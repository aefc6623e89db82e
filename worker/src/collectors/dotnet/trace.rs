//! The collector of the .NET tracing recipes: runtime events, and CPU samples from the kernel or
//! from EventPipe.
//!
//! Invariant: the kernel sampler runs only between the rundown and the end of the sessions, so it
//! samples neither.

use std::{cell::RefCell, path::PathBuf};

use anyhow::{Result, anyhow};

use super::{
    events::{EventCollector, EventOptions, EventSegment},
    groups::{EventCategory, list_limited_groups, list_unlimited_groups},
    session::wait_for_exit,
};
#[cfg(target_os = "linux")]
use crate::collectors::cpu::{KernelCollector, KernelSegment, SamplingOptions, Scope};
use crate::{
    capture::step_context::print_warning,
    collectors::{
        StepContext, Target,
        composite::CompositeCollector,
        observer::{ObservationSink, Observer},
        segments::{SegmentCollector, run_collector_loop},
    },
};

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, value_delimiter = ',', required = true)]
    events: Vec<EventCategory>,
    /// Also track sampled objects across garbage collections
    #[arg(long, action = clap::ArgAction::Set, default_value_t = false)]
    lifetime: bool,
    /// Record a costly kind of event for only part of the time
    #[arg(long, action = clap::ArgAction::Set, default_value_t = false, conflicts_with = "lifetime")]
    limit_overhead: bool,
    /// Size of each session's event buffer in the target's memory, in MiB
    #[arg(long)]
    buffer_mib: u32,
    /// The source of CPU samples
    #[arg(long, default_value = "eventpipe")]
    sampler: SamplerKind,
    /// The kernel sampler's samples per second of CPU time
    #[arg(long, default_value_t = 99, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rate: u32,
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
enum SamplerKind {
    Auto,
    Kernel,
    Eventpipe,
}

struct TraceCollector<'a> {
    target: &'a Target,
    events: EventCollector,
    #[cfg(target_os = "linux")]
    kernel: Option<KernelCollector>,
    warnings: &'a RefCell<Vec<String>>,
}

struct TraceSegment {
    events: EventSegment,
    #[cfg(target_os = "linux")]
    kernel: Option<KernelSegment>,
}

pub async fn collect_trace(step: &StepContext, mut options: Options) -> Result<()> {
    let target = step.require_live_target()?;
    let observer = Observer::new(step)?;
    let kernel = select_kernel_sampler(step, &options, observer.create_sink())?;
    if kernel.is_some() {
        options.events.retain(|&category| category != EventCategory::Cpu);
    }
    let groups = match options.limit_overhead {
        true => list_limited_groups(&options.events),
        false => list_unlimited_groups(&options.events, options.lifetime),
    };
    let options = EventOptions { groups, buffer_mib: options.buffer_mib };
    let events = EventCollector::new(target.clone(), &step.work_directory, String::new(), options)?;
    #[cfg(target_os = "linux")]
    let kernel_warnings = kernel.as_ref().map(KernelCollector::get_warnings);
    let warnings = RefCell::default();
    let mut composite = CompositeCollector::new(observer);
    composite.add_required(TraceCollector {
        target,
        events,
        #[cfg(target_os = "linux")]
        kernel,
        warnings: &warnings,
    });
    run_collector_loop(step, composite).await?;
    #[cfg(target_os = "linux")]
    warnings.borrow_mut().extend(kernel_warnings.iter().flat_map(|warnings| warnings.list()));
    warnings.take().iter().for_each(|warning| print_warning(warning));
    Ok(())
}

/// Returns `None` if the CPU samples, if any, come from EventPipe.
#[cfg(target_os = "linux")]
fn select_kernel_sampler(
    step: &StepContext,
    options: &Options,
    sink: ObservationSink,
) -> Result<Option<KernelCollector>> {
    if options.sampler == SamplerKind::Eventpipe || !options.events.contains(&EventCategory::Cpu) {
        return Ok(None);
    }
    let process = step.target()?.process;
    let sampling = SamplingOptions { rate: options.rate, off_cpu: false, page_faults: false };
    let collector = KernelCollector::new(step, Scope::Process(process), sampling);
    match collector.and_then(KernelCollector::check_attachment) {
        Ok(collector) => Ok(Some(collector.with_sink(sink))),
        Err(error) if options.sampler == SamplerKind::Kernel => Err(error),
        Err(error) => {
            let reason = format!("{error:#}; the EventPipe sampler ran instead");
            sink.add_unavailable(Some(process.pid), "kernel CPU samples", reason);
            Ok(None)
        }
    }
}

#[cfg(windows)]
fn select_kernel_sampler(
    _step: &StepContext,
    options: &Options,
    _sink: ObservationSink,
) -> Result<Option<std::convert::Infallible>> {
    anyhow::ensure!(
        options.sampler != SamplerKind::Kernel,
        "sampler=kernel needs Linux; use --set sampler=auto"
    );
    Ok(None)
}

impl SegmentCollector for TraceCollector<'_> {
    type Segment = TraceSegment;

    async fn start_segment(&mut self, number: u32) -> Result<TraceSegment> {
        Ok(TraceSegment {
            events: self.events.start_segment(number).await?,
            #[cfg(target_os = "linux")]
            kernel: match &mut self.kernel {
                Some(kernel) => Some(kernel.start_segment(number).await?),
                None => None,
            },
        })
    }

    async fn run_segment(&mut self, segment: &mut TraceSegment) -> Result<()> {
        self.events.run_segment(&mut segment.events).await?;
        match wait_for_exit(self.target).await {
            true => println!("{}", self.target.to_exited_error()),
            false => self.warnings.borrow_mut().push(format!(
                "the runtime of {} ended the trace session before the capture ended",
                self.target
            )),
        }
        Ok(())
    }

    async fn finish_segment(&mut self, segment: TraceSegment) -> Result<Vec<PathBuf>> {
        #[cfg(target_os = "linux")]
        let mut recording = (self.kernel.as_mut().zip(segment.kernel))
            .map(|(kernel, segment)| kernel.take_recording(segment))
            .transpose();
        #[cfg(target_os = "linux")]
        if let Ok(Some(segment)) = &mut recording {
            self.events.wait_for_flush().await;
            self.events.create_handle().annotate_recording(&mut segment.recording);
        }
        let write_samples = async {
            #[cfg(target_os = "linux")]
            if let Some((kernel, segment)) = self.kernel.as_ref().zip(recording?) {
                return kernel.write_recording(segment).await;
            }
            anyhow::Ok(Vec::<PathBuf>::new())
        };
        // A frozen runtime must not delay the samples, and slow symbol files must not keep the
        // sessions enabled.
        let (sample_files, event_files) =
            tokio::join!(write_samples, self.events.finish_segment(segment.events));
        let files = [sample_files?, event_files?].concat();
        self.warnings.borrow_mut().extend(self.events.take_warnings());
        if !self.events.is_truncated() {
            return Ok(files);
        }
        Err(match wait_for_exit(self.target).await {
            true => anyhow!(
                "{} during the trace. The truncated trace is retained",
                self.target.to_exited_error()
            ),
            false => anyhow!(
                "{} is running, but its runtime closed the trace stream before the end marker. The \
                 truncated trace is retained; capture again",
                self.target
            ),
        })
    }
}
