//! Records the events of one .NET process, and keeps the names of its methods.
//!
//! Invariant: there is one rundown for each start or resumption. Sessions continue across
//! snapshots, and only the file changes.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    connection::Connection,
    decoder::Item,
    format::Completeness,
    group_runner::GroupRunner,
    groups::{EventCategory, EventGroup, build_names_group, list_limited_groups},
    session::{check_not_suspended, create_redactor, wait_for_exit},
    sink::EventSink,
    trace_file::TraceFile,
};
use crate::collectors::{Target, segments::SegmentCollector};

/// The runtime's JIT can be blocked during a rundown.
const RUNDOWN_TIMEOUT: Duration = Duration::from_secs(10);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_BUFFER_MIB: u32 = 32;

pub struct EventOptions {
    /// Without a group, no file is written.
    pub(super) groups: Vec<EventGroup>,
    /// The size of each session's buffer in the target's memory.
    pub(super) buffer_mib: u32,
}

pub struct EventCollector {
    runtime: RuntimeHandle,
    groups: Vec<EventGroup>,
    work_directory: PathBuf,
    file_prefix: String,
    /// `None` before the start, and while paused.
    sessions: Option<Sessions>,
    latest_segment_number: u32,
    /// The file of the segment before the latest one, until that segment is finished.
    previous_file: Option<TraceFile>,
    is_truncated: bool,
    warnings: Vec<String>,
}

pub struct EventSegment {
    number: u32,
}

/// Gives access to the process's method names and threads while its collector is in use elsewhere.
#[derive(Clone)]
pub struct RuntimeHandle {
    pub(super) connection: Arc<Connection>,
    pub(super) sink: Arc<Mutex<EventSink>>,
}

#[derive(Default)]
struct Sessions {
    tasks: JoinSet<Result<Completeness>>,
    stop: CancellationToken,
    /// Cancelled when the first task returns.
    ended: CancellationToken,
}

impl EventOptions {
    pub fn for_diagnose(has_kernel_samples: bool) -> Self {
        let mut categories = EventCategory::value_variants().to_vec();
        categories.retain(|&category| category != EventCategory::Cpu || !has_kernel_samples);
        Self { groups: list_limited_groups(&categories), buffer_mib: DEFAULT_BUFFER_MIB }
    }

    pub fn names_only() -> Self {
        Self { groups: Vec::new(), buffer_mib: DEFAULT_BUFFER_MIB }
    }
}

impl EventCollector {
    /// Fails if `target` cannot stream a session. Does not connect to it.
    pub fn new(
        target: Target,
        work_directory: &Path,
        file_prefix: String,
        options: EventOptions,
    ) -> Result<Self> {
        check_not_suspended(&target)?;
        let sink = Arc::new(Mutex::new(EventSink::new(create_redactor(&target)?)));
        let connection = Arc::new(Connection::new(target, options.buffer_mib));
        Ok(Self {
            runtime: RuntimeHandle { connection, sink },
            groups: options.groups,
            work_directory: work_directory.to_owned(),
            file_prefix,
            sessions: None,
            latest_segment_number: 0,
            previous_file: None,
            is_truncated: false,
            warnings: Vec::new(),
        })
    }

    pub fn create_handle(&self) -> RuntimeHandle {
        self.runtime.clone()
    }

    /// Returns whether a session ended without its last events, as when the target crashes.
    pub fn is_truncated(&self) -> bool {
        self.is_truncated
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    /// Waits until the events and method names up to now have arrived.
    pub async fn wait_for_flush(&self) {
        /// The runtime sends its buffered events every 100 ms.
        const FLUSH_DELAY: Duration = Duration::from_millis(120);
        sleep(FLUSH_DELAY).await;
    }

    async fn start_sessions(&mut self) -> Result<Sessions> {
        let mut sessions = Sessions::default();
        // This session starts first, so that it has the methods that the rundown misses.
        sessions.start_group(&self.runtime, build_names_group(!self.groups.is_empty())).await?;
        if timeout(RUNDOWN_TIMEOUT, self.run_rundown()).await.ok().transpose()?.is_none() {
            self.warnings.push(format!(
                "{} did not list its methods within {RUNDOWN_TIMEOUT:?}, so some frames have no name",
                self.runtime.connection.target
            ));
        }
        self.switch_file(Instant::now())?;
        for group in &self.groups {
            sessions.start_group(&self.runtime, group.clone()).await?;
        }
        Ok(sessions)
    }

    async fn run_rundown(&self) -> Result<()> {
        let permit = self.runtime.connection.acquire_permit().await;
        let session = permit.start_rundown_session().await?;
        let requested_at = session.requested_at;
        let mut visit = |item: Item| {
            match item {
                Item::Header(header) => self.runtime.sink.lock().set_clock(header, requested_at),
                Item::Event(event) => self.runtime.sink.lock().add_rundown_event(event),
                Item::DroppedEvents(_) | Item::SequencePoint => {}
            }
            Ok(())
        };
        permit.stop_session(session, &mut visit).await.map(drop)
    }

    fn switch_file(&mut self, start: Instant) -> Result<()> {
        if !self.groups.is_empty() {
            let name =
                format!("{}trace-{:03}.nettrace", self.file_prefix, self.latest_segment_number);
            let providers: Vec<_> =
                self.groups.iter().flat_map(|group| group.providers.clone()).collect();
            let path = self.work_directory.join(name);
            self.previous_file = self.runtime.sink.lock().switch_file(path, start, &providers)?;
        }
        Ok(())
    }

    async fn stop_sessions(&mut self) -> Result<()> {
        let Some(mut sessions) = self.sessions.take() else { return Ok(()) };
        sessions.stop.cancel();
        let target = &self.runtime.connection.target;
        let mut first_error = None;
        while let Some(result) = timeout(STOP_TIMEOUT, sessions.tasks.join_next()).await.transpose()
        {
            let Ok(result) = result else {
                self.is_truncated = true;
                return Err(anyhow!(
                    "{target} did not stop a trace session within {STOP_TIMEOUT:?}. It is frozen, \
                     or busy with another tool's trace or dump. The truncated trace is retained"
                ));
            };
            let result = result?;
            self.is_truncated |= !matches!(result, Ok(Completeness::Complete));
            first_error = first_error.or(result.err());
        }
        match first_error {
            Some(error) if !wait_for_exit(target).await => Err(error),
            _ => Ok(()),
        }
    }
}

impl SegmentCollector for EventCollector {
    type Segment = EventSegment;

    async fn start_segment(&mut self, segment_number: u32) -> Result<EventSegment> {
        if self.sessions.is_some() {
            let start = Instant::now();
            self.wait_for_flush().await;
            self.latest_segment_number = segment_number;
            self.switch_file(start)?;
        } else {
            self.latest_segment_number = segment_number;
            self.sessions = Some(self.start_sessions().await?);
        }
        Ok(EventSegment { number: segment_number })
    }

    /// Returns when a session has ended, as when the target exits.
    async fn run_segment(&mut self, _segment: &mut EventSegment) -> Result<()> {
        if let Some(sessions) = &self.sessions {
            sessions.ended.cancelled().await;
        }
        Ok(())
    }

    async fn finish_segment(&mut self, segment: EventSegment) -> Result<Vec<PathBuf>> {
        let (file, result) = if segment.number == self.latest_segment_number {
            let result = self.stop_sessions().await;
            (self.runtime.sink.lock().take_file(), result)
        } else {
            (self.previous_file.take(), Ok(()))
        };
        let sink = self.runtime.sink.lock();
        let path = file.map(|file| file.finish(&sink.methods, !self.is_truncated)).transpose()?;
        result.map(|()| path.into_iter().collect())
    }
}

impl Sessions {
    async fn start_group(&mut self, runtime: &RuntimeHandle, group: EventGroup) -> Result<()> {
        let number = self.tasks.len() as u32 + 1;
        let runner = GroupRunner::new(runtime.clone(), number, group, self.stop.clone());
        let (future, ended) = (runner.start().await?, self.ended.clone());
        self.tasks.spawn(async move {
            let _guard = ended.drop_guard();
            future.await
        });
        Ok(())
    }
}

#[cfg(target_os = "linux")]
impl RuntimeHandle {
    /// Names the process's managed frames, and removes the samples of code that serves the collector.
    pub fn annotate_recording(&self, recording: &mut fleetcap_sampler::Recording) {
        let pid = self.connection.target.process.pid;
        for (thread_pid, thread_id, name) in recording.list_threads() {
            if thread_pid == pid && super::threads::is_diagnostics_thread(&name) {
                recording.exclude_thread(pid, thread_id);
            }
        }
        let table = &self.sink.lock().methods;
        let methods = table.iter_methods().map(|(address, method)| fleetcap_sampler::JitMethod {
            address,
            size: method.size,
            name: method.name.to_string(),
            module: table.get_module_name(method).to_owned(),
        });
        recording.add_jit_methods(pid, methods);
        recording.exclude_methods(pid, super::threads::is_diagnostics_method);
    }
}
