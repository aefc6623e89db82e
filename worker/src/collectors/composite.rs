//! Runs several collectors and an observer as one collector.
//!
//! Invariant: the failure of an optional part never fails the capture.
//! Invariant: every part that has started a segment finishes it, even after another part failed.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Result, anyhow};
use futures_util::{
    FutureExt, StreamExt,
    future::{LocalBoxFuture, join_all},
    stream::FuturesUnordered,
};

use super::{
    StepContext,
    observer::{ObservationSink, Observer, ObserverSegment},
    segments::{SegmentCollector, run_collector_loop},
};

/// These timeouts keep one unresponsive process from failing the capture of the others.
const OPTIONAL_START_TIMEOUT: Duration = Duration::from_secs(15);
const OPTIONAL_FINISH_TIMEOUT: Duration = Duration::from_secs(20);

/// Runs `collector` beside an observer of the step's target.
#[cfg_attr(windows, expect(dead_code))]
pub async fn run_observed(step: &StepContext, collector: impl SegmentCollector) -> Result<()> {
    let mut composite = CompositeCollector::new(Observer::new(step)?);
    composite.add_required(collector);
    run_collector_loop(step, composite).await
}

pub struct CompositeCollector<'a> {
    observer: Observer,
    /// The samplers are first.
    parts: Vec<Part<'a>>,
    sampler_count: usize,
    /// The files of a segment that was abandoned, which the next finished segment returns.
    abandoned_files: Vec<PathBuf>,
}

pub struct CompositeSegment {
    number: u32,
    observer_segment: ObserverSegment,
    /// The error with which a required part stopped running.
    run_result: Result<()>,
}

impl<'a> CompositeCollector<'a> {
    pub fn new(observer: Observer) -> Self {
        Self { observer, parts: Vec::new(), sampler_count: 0, abandoned_files: Vec::new() }
    }

    /// Adds a part whose error fails the capture. The capture ends when a required part stops
    /// running, or, if there is none, when all observed processes have exited.
    pub fn add_required(&mut self, collector: impl SegmentCollector + 'a) {
        self.parts.push(Part::new(collector, None));
    }

    /// Adds a part whose error is recorded as the reason that `measurement` is unavailable.
    pub fn add_optional(
        &mut self,
        pid: Option<u32>,
        measurement: &str,
        collector: impl SegmentCollector + 'a,
    ) {
        let (measurement, sink) = (measurement.to_owned(), self.observer.create_sink());
        self.parts.push(Part::new(collector, Some(OptionalPart { pid, measurement, sink })));
    }

    /// Adds an optional part that starts after the other parts have started, and begins to finish
    /// before they do. A sampler then misses the work that their starts and stops cause.
    #[cfg(target_os = "linux")]
    pub fn add_sampler(&mut self, measurement: &str, collector: impl SegmentCollector + 'a) {
        self.add_optional(None, measurement, collector);
        self.parts.rotate_right(1);
        self.sampler_count += 1;
    }

    async fn start_parts(&mut self, number: u32) -> Result<()> {
        let has_live_process = |part: &&mut Part<'_>| {
            let pid = part.optional.as_ref().and_then(|optional| optional.pid);
            pid.is_none_or(|pid| self.observer.is_observed(pid))
        };
        let (samplers, other_parts) = self.parts.split_at_mut(self.sampler_count);
        for parts in [other_parts, samplers] {
            let starts = parts.iter_mut().filter(has_live_process).map(|part| part.start(number));
            join_all(starts).await.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }
}

impl SegmentCollector for CompositeCollector<'_> {
    type Segment = CompositeSegment;

    async fn start_segment(&mut self, number: u32) -> Result<CompositeSegment> {
        let observer_segment = self.observer.open_segment(number)?;
        let mut segment = CompositeSegment { number, observer_segment, run_result: Ok(()) };
        // Starting a part can cost the app CPU time, which is not part of the recording.
        let start_result = self.start_parts(number).await;
        match start_result.and(self.observer.write_first_sample(&mut segment.observer_segment)) {
            Ok(()) => Ok(segment),
            Err(error) => {
                self.abandoned_files = self.finish_segment(segment).await.unwrap_or_default();
                Err(error)
            }
        }
    }

    async fn run_segment(&mut self, segment: &mut CompositeSegment) -> Result<()> {
        let has_required_part = self.parts.iter().any(|part| part.optional.is_none());
        let mut runs: FuturesUnordered<_> =
            self.parts.iter_mut().map(|part| part.run(segment.number)).collect();
        let observe = async {
            self.observer.run_segment(&mut segment.observer_segment).await?;
            if has_required_part { std::future::pending().await } else { Ok(()) }
        };
        // The error is deferred, so that the segment is finished and records the target's exit.
        segment.run_result = tokio::select! {
            Some(result) = runs.next() => result,
            result = observe => result,
        };
        Ok(())
    }

    async fn finish_segment(&mut self, segment: CompositeSegment) -> Result<Vec<PathBuf>> {
        let CompositeSegment { number, mut observer_segment, run_result } = segment;
        // Stopping a part can cost the app CPU time, which is not part of the recording.
        let sample_result = self.observer.write_final_sample(&mut observer_segment);
        let mut results = join_all(self.parts.iter_mut().map(|part| part.finish(number))).await;
        results.push(self.observer.close_segment(observer_segment).await);
        run_result.and(sample_result)?;
        let files = results.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(files.into_iter().flatten().chain(self.abandoned_files.drain(..)).collect())
    }
}

struct Part<'a> {
    collector: Box<dyn DynSegmentCollector + 'a>,
    optional: Option<OptionalPart>,
    /// The number of the latest segment in which the collector has stopped running.
    ended_segment: Option<u32>,
}

struct OptionalPart {
    pid: Option<u32>,
    measurement: String,
    sink: ObservationSink,
}

impl<'a> Part<'a> {
    fn new(collector: impl SegmentCollector + 'a, optional: Option<OptionalPart>) -> Self {
        let collector = Box::new(SegmentOwner { collector, segments: BTreeMap::new() });
        Self { collector, optional, ended_segment: None }
    }

    async fn start(&mut self, number: u32) -> Result<()> {
        let start = self.collector.start(number);
        let Some(optional) = &self.optional else { return start.await };
        optional.run_with_timeout(start, OPTIONAL_START_TIMEOUT).await;
        Ok(())
    }

    /// Returns only for a required part.
    async fn run(&mut self, number: u32) -> Result<()> {
        let Some(optional) = &self.optional else { return self.collector.run(number).await };
        if self.ended_segment != Some(number) {
            optional.record_error(self.collector.run(number).await);
            self.ended_segment = Some(number);
        }
        std::future::pending().await
    }

    async fn finish(&mut self, number: u32) -> Result<Vec<PathBuf>> {
        let finish = self.collector.finish(number);
        match &self.optional {
            Some(optional) => Ok(optional.run_with_timeout(finish, OPTIONAL_FINISH_TIMEOUT).await),
            None => finish.await,
        }
    }
}

impl OptionalPart {
    async fn run_with_timeout<T: Default>(
        &self,
        operation: impl Future<Output = Result<T>>,
        timeout: Duration,
    ) -> T {
        let result = tokio::time::timeout(timeout, operation).await;
        self.record_error(
            result.unwrap_or_else(|_| Err(anyhow!("the collector timed out after {timeout:?}"))),
        )
    }

    fn record_error<T: Default>(&self, result: Result<T>) -> T {
        let record = |error: &anyhow::Error| {
            self.sink.add_unavailable(self.pid, &self.measurement, error);
        };
        result.inspect_err(record).unwrap_or_default()
    }
}

/// A dyn-compatible [`SegmentCollector`]. `run` and `finish` do nothing unless `start` succeeded.
trait DynSegmentCollector {
    fn start(&mut self, number: u32) -> LocalBoxFuture<'_, Result<()>>;
    fn run(&mut self, number: u32) -> LocalBoxFuture<'_, Result<()>>;
    fn finish(&mut self, number: u32) -> LocalBoxFuture<'_, Result<Vec<PathBuf>>>;
}

struct SegmentOwner<C: SegmentCollector> {
    collector: C,
    segments: BTreeMap<u32, C::Segment>,
}

impl<C: SegmentCollector> DynSegmentCollector for SegmentOwner<C> {
    fn start(&mut self, number: u32) -> LocalBoxFuture<'_, Result<()>> {
        async move {
            self.segments.insert(number, self.collector.start_segment(number).await?);
            Ok(())
        }
        .boxed_local()
    }

    fn run(&mut self, number: u32) -> LocalBoxFuture<'_, Result<()>> {
        match self.segments.get_mut(&number) {
            Some(segment) => self.collector.run_segment(segment).boxed_local(),
            None => async { Ok(()) }.boxed_local(),
        }
    }

    fn finish(&mut self, number: u32) -> LocalBoxFuture<'_, Result<Vec<PathBuf>>> {
        match self.segments.remove(&number) {
            Some(segment) => self.collector.finish_segment(segment).boxed_local(),
            None => async { Ok(Vec::new()) }.boxed_local(),
        }
    }
}
