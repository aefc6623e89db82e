//! Takes the stack of every managed thread, from a short session of the runtime's sample profiler.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::{Result, bail};
use fleetcap_protocol::{
    model::Timestamp,
    observations::{StackFrame, ThreadDump, ThreadStack},
};

use super::{
    decoder::Item,
    events::{EventCollector, EventOptions, RuntimeHandle},
    format::Cursor,
    groups::build_sample_group,
    methods::MethodTable,
    os_threads::{OsThread, read_os_threads},
    providers::SAMPLE_PROVIDER,
    thread_state::{ThreadEvidence, UNKNOWN_FUNCTION, classify_thread},
};
use crate::collectors::{Target, segments::SegmentCollector};

/// The profiler's thread starts late on a loaded host, so an empty session is repeated for longer.
const SESSION_DURATIONS_MS: [u64; 4] = [8, 50, 400, 3000];
const MANAGED_SAMPLE_TYPE: u32 = 2;

struct ThreadSample {
    addresses: Vec<u64>,
    is_in_managed_code: bool,
}

/// Returns one dump of a process that has no `EventCollector`.
pub async fn dump_threads(target: Target) -> Result<ThreadDump> {
    let mut collector =
        EventCollector::new(target, Path::new(""), String::new(), EventOptions::names_only())?;
    let segment = collector.start_segment(1).await?;
    let dump = collector.create_handle().dump_threads().await?;
    collector.finish_segment(segment).await.map(|_| dump)
}

/// Returns whether the runtime runs the thread `name` only for diagnostics tools. Linux truncates
/// names to 15 bytes.
#[cfg(target_os = "linux")]
pub fn is_diagnostics_thread(name: &str) -> bool {
    [".NET EventPipe", ".NET Counter Po"].iter().any(|prefix| name.starts_with(prefix))
}

/// Returns whether the method `name` produces events for a trace session, and calls no other code.
#[cfg(target_os = "linux")]
pub fn is_diagnostics_method(name: &str) -> bool {
    const PREFIXES: [&str; 10] = [
        "System.Diagnostics.Tracing.EventPipe",
        "System.Diagnostics.Tracing.ActivityTracker",
        "System.Diagnostics.Tracing.EventSource.DoCommand",
        "System.Diagnostics.DiagnosticSourceEventSource",
        "System.Diagnostics.DsesFilterAndTransform",
        "System.Threading.Tasks.TplEventSource",
        "System.Net.Http.HttpTelemetry",
        "System.Net.Sockets.SocketsTelemetry",
        "System.Net.NameResolutionTelemetry",
        "Microsoft.AspNetCore.Hosting.HostingEventSource",
    ];
    PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

impl RuntimeHandle {
    /// Frames have names only after the collector's first segment has started.
    pub async fn dump_threads(&self) -> Result<ThreadDump> {
        let target = &self.connection.target;
        for duration_ms in SESSION_DURATIONS_MS {
            let permit = self.connection.acquire_permit().await;
            // The profiler suspends the runtime, which changes these states.
            let os_threads = read_os_threads(target.process.pid);
            let (time_ms, mut samples) = (Timestamp::now().0, BTreeMap::new());
            let mut header = None;
            let mut visit = |item: Item| {
                match (item, header) {
                    (Item::Header(value), _) => header = Some(value),
                    (Item::Event(event), Some(header))
                        if event.metadata.provider == SAMPLE_PROVIDER =>
                    {
                        samples.entry(event.record.thread).or_insert_with(|| ThreadSample {
                            addresses: header.iter_addresses(event.stack).collect(),
                            is_in_managed_code: Cursor::new(event.payload).read_u32()
                                == Some(MANAGED_SAMPLE_TYPE),
                        });
                    }
                    _ => {}
                }
                Ok(())
            };
            let mut session = permit.start_session(&build_sample_group()).await?;
            if !session.read_for(Duration::from_millis(duration_ms), &mut visit).await? {
                bail!(target.to_exited_error());
            }
            permit.stop_session(session, &mut visit).await?;
            if !samples.is_empty() {
                let threads = self.build_thread_stacks(samples, os_threads);
                return Ok(ThreadDump { time_ms, pid: target.process.pid, threads });
            }
        }
        bail!("the sample profiler of {target} sent no stacks; its runtime may be suspended")
    }

    fn build_thread_stacks(
        &self,
        samples: BTreeMap<u64, ThreadSample>,
        mut os_threads: BTreeMap<u64, OsThread>,
    ) -> Vec<ThreadStack> {
        let sink = self.sink.lock();
        let build_stack = |(id, sample): (u64, ThreadSample)| {
            let os_thread = os_threads.remove(&id).unwrap_or_default();
            let frames: Vec<_> = sample
                .addresses
                .iter()
                .map(|&address| build_frame(address, &sink.methods))
                .collect();
            let evidence = ThreadEvidence {
                is_in_managed_code: sample.is_in_managed_code,
                is_runnable: os_thread.is_runnable,
                is_in_futex_wait: os_thread.is_in_futex_wait,
                has_frameless_monitor: sink.runtime_major_version.is_some_and(|major| major < 10),
            };
            let (state, wait_reason) = classify_thread(&frames, evidence);
            let (name, cpu_ns) = (os_thread.name, os_thread.cpu_ns);
            let wait_reason = wait_reason.map(str::to_owned);
            ThreadStack { id, name, state, wait_reason, cpu_ns, frames, ..ThreadStack::default() }
        };
        let is_counter_thread = |thread: &ThreadStack| {
            let prefix = "System.Diagnostics.Tracing.CounterGroup.";
            thread.frames.iter().any(|frame| frame.function.starts_with(prefix))
        };
        samples.into_iter().map(build_stack).filter(|thread| !is_counter_thread(thread)).collect()
    }
}

fn build_frame(address: u64, table: &MethodTable) -> StackFrame {
    let Some((_, method)) = table.find_method(address) else {
        return StackFrame { function: UNKNOWN_FUNCTION.to_owned(), module: String::new() };
    };
    StackFrame {
        function: method.name.to_string(),
        module: table.get_module_name(method).to_owned(),
    }
}
