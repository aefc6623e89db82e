//! Traces the IIS pools that have no EventPipe with PerfView, beside the other parts of `diagnose`.
//!
//! Invariant: a failure of PerfView fails the capture only if an ETW session is left running.

use std::{env, path::PathBuf};

use anyhow::{Context, Result, anyhow};
use fleetcap_protocol::model::App;

use super::is_dotnet;
use crate::{
    capture::step_context::print_warning,
    collectors::{
        StepContext,
        observer::ObservationSink,
        perfview::{self, PerfView},
        segments::{SegmentCollector, run_collector_loop},
    },
    iis::pools::is_pool,
    recipe::perfview_fallback::{CIRCULAR_MB, PERMISSION_VARIABLE},
};

const MEASUREMENT: &str = "stacks and runtime events of IIS pools without EventPipe";

pub fn needs_perfview(app: &App) -> bool {
    is_pool(app) && !is_dotnet(app)
}

/// Runs `collector`, and also PerfView if one of `apps` needs it and the host allows it.
pub async fn run_with_perfview(
    step: &StepContext,
    apps: &[App],
    sink: ObservationSink,
    collector: impl SegmentCollector,
) -> Result<()> {
    let record_error = |error| sink.add_unavailable(None, MEASUREMENT, error);
    let is_needed = apps.iter().any(needs_perfview);
    let Some(perfview) =
        is_needed.then(|| create_perfview(step).map_err(record_error).ok()).flatten()
    else {
        return run_collector_loop(step, collector).await;
    };
    if let Err(error) = perfview::check_iis_tracing() {
        sink.add_unavailable(None, "the IIS modules of requests", error);
    }
    let collector = TracedCollector { collector, perfview, sink, open_segment_count: 0 };
    let result = run_collector_loop(step, collector).await;
    perfview::stop_etw_sessions(step).and(result)
}

fn create_perfview(step: &StepContext) -> Result<PerfView<'_>> {
    let permission = env::var(PERMISSION_VARIABLE).ok();
    let permission = permission.context("only the built-in recipe diagnose runs PerfView")?;
    serde_json::from_str::<Result<(), String>>(&permission)?.map_err(|reason| anyhow!(reason))?;
    PerfView::for_diagnose(step, CIRCULAR_MB)
}

/// PerfView's commands block this thread, so they run only while `collector` has no open segment.
/// One trace therefore spans all snapshots, and only a pause splits it.
struct TracedCollector<'a, C> {
    collector: C,
    perfview: PerfView<'a>,
    sink: ObservationSink,
    open_segment_count: u32,
}

impl<C: SegmentCollector> SegmentCollector for TracedCollector<'_, C> {
    type Segment = C::Segment;

    async fn start_segment(&mut self, segment_number: u32) -> Result<C::Segment> {
        if self.open_segment_count == 0
            && !self.perfview.is_recording()
            && let Err(error) = self.perfview.start_optional_trace()
        {
            self.sink.add_unavailable(None, MEASUREMENT, error);
        }
        let segment = self.collector.start_segment(segment_number).await?;
        self.open_segment_count += 1;
        Ok(segment)
    }

    async fn run_segment(&mut self, segment: &mut C::Segment) -> Result<()> {
        self.collector.run_segment(segment).await
    }

    async fn finish_segment(&mut self, segment: C::Segment) -> Result<Vec<PathBuf>> {
        let result = self.collector.finish_segment(segment).await;
        self.open_segment_count -= 1;
        // The observations file is closed by now, so the error is a warning of the capture.
        if self.open_segment_count == 0
            && let Err(error) = self.perfview.stop_optional_trace()
        {
            print_warning(&format!("PerfView's trace is incomplete: {error:#}"));
        }
        result
    }
}
