//! The kernel sampler of the recipe `diagnose`, which is shared by all processes.

use std::path::PathBuf;

use anyhow::Result;

use super::selection::Selection;
use crate::collectors::{
    StepContext,
    cpu::{KernelCollector, KernelSegment, SamplingOptions, Scope},
    dotnet::events::RuntimeHandle,
    observer::ObservationSink,
    segments::SegmentCollector,
};

const SAMPLING_OPTIONS: SamplingOptions =
    SamplingOptions { rate: 99, off_cpu: false, page_faults: true };

pub fn create_kernel_collector(
    step: &StepContext,
    selection: &Selection,
    sink: ObservationSink,
) -> Result<KernelCollector> {
    let scope = selection
        .roots
        .as_ref()
        .map_or(Scope::Host, |roots| Scope::Trees(roots.iter().map(|app| app.process).collect()));
    let collector = KernelCollector::new(step, scope, SAMPLING_OPTIONS)?;
    Ok(collector.with_priority_apps(&selection.apps).with_sink(sink))
}

/// Adds the method names of .NET processes to each recording.
pub struct KernelPart {
    pub collector: KernelCollector,
    pub dotnet_runtimes: Vec<RuntimeHandle>,
}

impl SegmentCollector for KernelPart {
    type Segment = KernelSegment;

    async fn start_segment(&mut self, segment_number: u32) -> Result<KernelSegment> {
        self.collector.start_segment(segment_number).await
    }

    async fn finish_segment(&mut self, segment: KernelSegment) -> Result<Vec<PathBuf>> {
        let mut segment = self.collector.take_recording(segment)?;
        // The other parts begin to stop before the recording is annotated, which blocks this thread.
        tokio::task::yield_now().await;
        for runtime in &self.dotnet_runtimes {
            runtime.annotate_recording(&mut segment.recording);
        }
        self.collector.write_recording(segment).await
    }
}
