//! Dumps the threads of a Java, Go, Python or native process.
//!
//! Invariant: no dump stops its target with ptrace, walks its heap, or sends SIGQUIT to Go.

mod go;
mod java;
mod native;
mod virtual_threads;

use std::sync::Arc;

use anyhow::Result;
use fleetcap_protocol::{
    model::{Runtime, Timestamp},
    observations::{ThreadDump, ThreadStack},
};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use self::java::JavaDumper;
use super::{
    StepContext, Target,
    jfr::JvmStateDirectory,
    observer::ObservationSink,
    pprof::{PprofClient, discover_endpoint},
    python::ThreadReader,
};
use crate::os::is_alive;

pub struct ThreadDumper {
    target: Target,
    source: DumpSource,
}

enum DumpSource {
    Java(Arc<Mutex<JavaDumper>>),
    Go(PprofClient),
    Python(Arc<Mutex<ThreadReader>>),
    Native,
}

impl ThreadDumper {
    /// Falls back to native dumps if the runtime's own threads cannot be read, and tells `sink` why.
    pub async fn new(
        step: &StepContext,
        target: &Target,
        runtime: Option<Runtime>,
        sink: ObservationSink,
    ) -> Self {
        let process = target.process;
        let result = match runtime {
            Some(Runtime::Java) => {
                let (directory, sink) =
                    (JvmStateDirectory::new(step, process, "threads"), sink.clone());
                let dumper =
                    run_blocking(move || JavaDumper::attach(process, directory, sink)).await;
                dumper.map(|dumper| DumpSource::Java(Arc::new(dumper.into())))
            }
            Some(Runtime::Go) => discover_endpoint(target).await.map(DumpSource::Go),
            Some(Runtime::Python) => {
                let reader = run_blocking(move || ThreadReader::attach(process.pid)).await;
                reader.map(|reader| DumpSource::Python(Arc::new(reader.into())))
            }
            _ => Ok(DumpSource::Native),
        };
        let source = result.unwrap_or_else(|error| {
            sink.add_unavailable(Some(process.pid), "the runtime's thread stacks", error);
            DumpSource::Native
        });
        Self { target: target.clone(), source }
    }

    pub async fn dump_threads(&mut self) -> Result<ThreadDump> {
        let (process, time_ms) = (self.target.process, Timestamp::now().0);
        if !is_alive(process) {
            return Err(self.target.to_exited_error());
        }
        let threads = match &self.source {
            DumpSource::Java(dumper) => run_locked(dumper, JavaDumper::dump_threads).await,
            DumpSource::Go(client) => go::dump_goroutines(client).await,
            DumpSource::Python(reader) => run_locked(reader, dump_python_threads).await,
            DumpSource::Native => run_blocking(move || native::dump_threads(process.pid)).await,
        };
        let threads = threads.map_err(|error| self.target.prefer_exited_error(error))?;
        Ok(ThreadDump { time_ms, pid: process.pid, threads })
    }
}

fn dump_python_threads(reader: &mut ThreadReader) -> Result<Vec<ThreadStack>> {
    let threads = reader.sample_threads()?.into_iter().map(|sample| ThreadStack {
        id: sample.tid,
        name: sample.name.clone(),
        state: sample.state,
        wait_reason: sample.wait_reason.clone(),
        cpu_ns: sample.scheduler_stats.map(|stats| stats.cpu_ns),
        frames: sample.frames.iter().map(|frame| (**frame).clone()).collect(),
        ..ThreadStack::default()
    });
    Ok(threads.collect())
}

async fn run_blocking<T: Send + 'static>(
    operation: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    spawn_blocking(operation).await?
}

async fn run_locked<T: Send + 'static>(
    dumper: &Arc<Mutex<T>>,
    dump: fn(&mut T) -> Result<Vec<ThreadStack>>,
) -> Result<Vec<ThreadStack>> {
    let dumper = dumper.clone();
    run_blocking(move || dump(&mut dumper.lock())).await
}
