//! Lists every object on a .NET heap, without its content.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Result;
use fleetcap_protocol::model::ByteSize;

use super::{
    memory_check::MemoryCheck,
    providers::build_runtime_provider,
    session::{Session, SessionConfig, reset_type_cache},
};
use crate::{
    collectors::{
        StepContext,
        segments::{SegmentCollector, run_collector_loop},
    },
    os::inspect::MemoryUsage,
};

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    buffer_mib: u32,
    #[command(flatten)]
    room: MemoryCheck,
}

pub async fn collect_heap(step: &StepContext, options: Options) -> Result<()> {
    run_collector_loop(step, HeapCollector::new(step, options)).await
}

struct HeapCollector<'a> {
    step: &'a StepContext,
    options: Options,
    files: Vec<PathBuf>,
    walk_count: u32,
    last_walk_at: Option<Instant>,
}

impl<'a> HeapCollector<'a> {
    fn new(step: &'a StepContext, options: Options) -> Self {
        Self { step, options, files: Vec::new(), walk_count: 0, last_walk_at: None }
    }

    async fn walk_heap(&mut self) -> Result<()> {
        /// The runtime provider's keywords for GC, type names, heap dump and heap collect.
        const KEYWORDS: u64 = 0x198_0001;
        /// Each walk pauses the app, and a walk sooner than this would show no change.
        const MIN_WALK_INTERVAL: Duration = Duration::from_secs(1);
        if self.last_walk_at.is_some_and(|walked_at| walked_at.elapsed() < MIN_WALK_INTERVAL) {
            return Ok(());
        }
        let (target, Options { buffer_mib, room }) =
            (self.step.require_live_target()?, &self.options);
        let memory = MemoryUsage::from_pid(target.process.pid)?;
        // The app buffers all events until the walk ends. A 24-byte object needs 32 bytes of
        // buffer, and each of its references needs 12.
        let required_bytes = ByteSize::from_mib((*buffer_mib).into()).0.min(memory.used_bytes * 2);
        room.check_headroom(target, &memory, "a heap walk", required_bytes)?;
        let config =
            SessionConfig::new(target, *buffer_mib, vec![build_runtime_provider(KEYWORDS)])?;
        reset_type_cache(target).await?;
        self.walk_count += 1;
        let path = self.step.work_directory.join(format!("heap-{:03}.nettrace", self.walk_count));
        // The runtime completes the walk before it reads another command, so the stop command can
        // be sent immediately.
        let reply = config.start_command.send(target).await?;
        self.files.push(Session::spawn_writer(reply, &config, path)?.stop(target).await?);
        self.last_walk_at = Some(Instant::now());
        Ok(())
    }
}

impl SegmentCollector for HeapCollector<'_> {
    type Segment = ();

    async fn start_segment(&mut self, segment_number: u32) -> Result<()> {
        if segment_number == 1 { self.walk_heap().await } else { Ok(()) }
    }

    async fn finish_segment(&mut self, (): ()) -> Result<Vec<PathBuf>> {
        self.walk_heap().await?;
        Ok(std::mem::take(&mut self.files))
    }
}
