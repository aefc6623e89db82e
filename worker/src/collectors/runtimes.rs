//! Selects the collector with which `diagnose` records a Java, Go or Python process.

use std::path::PathBuf;

use anyhow::{Result, bail};
use fleetcap_protocol::model::Runtime;

use super::{
    StepContext, Target,
    jfr::{JfrCollector, JfrSegment},
    observer::ObservationSink,
    pprof::{PprofCollector, PprofSegment},
    python::{PythonCollector, PythonSegment},
    segments::SegmentCollector,
};

pub enum RuntimeCollector<'a> {
    Java(JfrCollector<'a>),
    Go(PprofCollector),
    Python(PythonCollector),
}

pub enum RuntimeSegment {
    Java(JfrSegment),
    Go(PprofSegment),
    Python(PythonSegment),
}

impl<'a> RuntimeCollector<'a> {
    pub async fn new(
        step: &'a StepContext,
        target: &Target,
        runtime: Runtime,
        has_kernel_samples: bool,
        sink: ObservationSink,
    ) -> Result<Self> {
        Ok(match runtime {
            Runtime::Java => Self::Java(JfrCollector::for_diagnose(step, target).await?),
            Runtime::Go => Self::Go(
                PprofCollector::for_diagnose(step, target, has_kernel_samples, sink).await?,
            ),
            Runtime::Python => Self::Python(PythonCollector::new(step, target.process)),
            _ => bail!("{target} has the runtime {runtime}; expected Java, Go or Python"),
        })
    }
}

impl SegmentCollector for RuntimeCollector<'_> {
    type Segment = RuntimeSegment;

    async fn start_segment(&mut self, number: u32) -> Result<RuntimeSegment> {
        match self {
            Self::Java(collector) => {
                collector.start_segment(number).await.map(RuntimeSegment::Java)
            }
            Self::Go(collector) => collector.start_segment(number).await.map(RuntimeSegment::Go),
            Self::Python(collector) => {
                collector.start_segment(number).await.map(RuntimeSegment::Python)
            }
        }
    }

    async fn run_segment(&mut self, segment: &mut RuntimeSegment) -> Result<()> {
        match (self, segment) {
            (Self::Go(collector), RuntimeSegment::Go(segment)) => {
                collector.run_segment(segment).await
            }
            (Self::Java(collector), RuntimeSegment::Java(segment)) => {
                collector.limit_throw_events(segment).await?;
                std::future::pending().await
            }
            _ => std::future::pending().await,
        }
    }

    async fn finish_segment(&mut self, segment: RuntimeSegment) -> Result<Vec<PathBuf>> {
        match (self, segment) {
            (Self::Java(collector), RuntimeSegment::Java(segment)) => {
                collector.finish_segment(segment).await
            }
            (Self::Go(collector), RuntimeSegment::Go(segment)) => {
                collector.finish_segment(segment).await
            }
            (Self::Python(collector), RuntimeSegment::Python(segment)) => {
                collector.finish_segment(segment).await
            }
            _ => unreachable!("a collector finishes only its own segments"),
        }
    }
}
