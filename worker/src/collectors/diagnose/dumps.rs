//! Schedules the thread dumps of one process.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use fleetcap_protocol::{model::ProcessId, observations::ThreadDump};
use tokio::time::{Instant, sleep_until};

use crate::{
    collectors::{observer::ObservationSink, segments::SegmentCollector},
    os,
};

pub const MEASUREMENT: &str = "a thread dump";

/// A report needs this many dumps to find a hang.
const MIN_DUMP_COUNT: u32 = 3;
/// Limits the share of time that further dumps of a process with many threads take.
const MIN_INTERVAL_TO_DURATION_RATIO: u32 = 4;

pub trait DumpFn: AsyncFnMut() -> Result<ThreadDump> {}

impl<F: AsyncFnMut() -> Result<ThreadDump>> DumpFn for F {}

pub struct DumpScheduler<F> {
    process: ProcessId,
    sink: ObservationSink,
    dump_threads: F,
    dump_count: u32,
    /// The start times of the first dump and of the next one.
    schedule: Option<(Instant, Instant)>,
}

impl<F: DumpFn> DumpScheduler<F> {
    pub fn new(process: ProcessId, sink: ObservationSink, dump_threads: F) -> Self {
        Self { process, sink, dump_threads, dump_count: 0, schedule: None }
    }
}

impl<F: DumpFn> SegmentCollector for DumpScheduler<F> {
    type Segment = ();

    async fn start_segment(&mut self, _segment_number: u32) -> Result<()> {
        Ok(())
    }

    async fn run_segment(&mut self, (): &mut ()) -> Result<()> {
        loop {
            let now = Instant::now();
            let (first_at, next_at) = *self.schedule.get_or_insert((now, now));
            sleep_until(next_at).await;
            let started_at = Instant::now();
            match (self.dump_threads)().await {
                Ok(dump) => self.sink.add_thread_dump(dump),
                Err(_) if !os::is_alive(self.process) => return Ok(()),
                Err(error) => self.sink.add_unavailable(Some(self.process.pid), MEASUREMENT, error),
            }
            self.dump_count += 1;
            let mut interval = compute_interval(started_at - first_at);
            if self.dump_count >= MIN_DUMP_COUNT {
                interval = interval.max(started_at.elapsed() * MIN_INTERVAL_TO_DURATION_RATIO);
            }
            self.schedule = Some((first_at, started_at + interval));
        }
    }

    async fn finish_segment(&mut self, (): ()) -> Result<Vec<PathBuf>> {
        Ok(Vec::new())
    }
}

/// A collector does not know the capture's duration. The interval grows with `elapsed`, so that a
/// short capture has three dumps, and a flight recorder has few.
fn compute_interval(elapsed: Duration) -> Duration {
    let seconds = elapsed.as_secs();
    Duration::from_secs(seconds.clamp(1, 3).max((seconds / 4).min(15)))
}
