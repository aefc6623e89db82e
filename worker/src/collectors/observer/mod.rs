//! Writes `observations-NNN.jsonl`: what the operating system reports about a changing set of
//! processes, and the records that other collectors add.
//!
//! Invariant: a process outside the host's `apps` policy is never named.
//! Invariant: each file has a complete sample at its start and at its end.

mod other_processes;
mod process;
mod sink;
mod writer;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::PathBuf,
    sync::mpsc,
    time::Duration,
};

use anyhow::{Context, Result};
use fleetcap_protocol::{
    model::{App, ProcessId},
    observations::{HostUsage, Observation},
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until, timeout_at},
};

pub use self::sink::ObservationSink;
use self::{
    other_processes::OtherProcesses,
    process::{ObservedProcess, ProcessRole},
    writer::ObservationWriter,
};
use super::{StepContext, processes::ProcessTable, segments::SegmentCollector};
use crate::{
    capture::app_policy::AppPolicy,
    host::{
        apps,
        exit::{ExitReport, ExitWatcher, is_crash, is_worker_failure},
    },
    os::{self, inspect::read_host_usage},
};

const MAX_OBSERVED_PROCESSES: usize = 512;
/// Threads, descendants and other processes are sampled at every fourth tick.
const TICKS_PER_SCAN: u32 = 4;
const MIN_TICK_INTERVAL: Duration = Duration::from_millis(250);
const MAX_TICK_INTERVAL: Duration = Duration::from_millis(1250);
/// The wait at the end of a segment for the exit record of a process that has already exited.
const EXIT_RECORD_TIMEOUT: Duration = Duration::from_secs(3);
const WRITE_ERROR: &str = "cannot write the observations file";

pub struct Observer {
    work_directory: PathBuf,
    policy: AppPolicy,
    table: ProcessTable,
    includes_descendants: bool,
    includes_other_processes: bool,
    /// The processes whose exit has not been recorded.
    processes: BTreeMap<ProcessId, ObservedProcess>,
    root_names: BTreeSet<String>,
    exit_tasks: JoinSet<(ProcessId, ExitReport)>,
    sink: ObservationSink,
    sink_receiver: mpsc::Receiver<Observation>,
    /// The records that were added before the first segment, which apply to every segment.
    permanent_records: Option<Vec<Observation>>,
}

pub struct ObserverSegment {
    writer: ObservationWriter,
    other_processes: OtherProcesses,
    started_at: Instant,
    tick_count: u32,
    next_tick_at: Instant,
}

impl Observer {
    /// Creates an observer of the step's target, if it has one.
    pub fn new(step: &StepContext) -> Result<Self> {
        os::raise_open_file_limit();
        let (sender, sink_receiver) = mpsc::channel();
        let mut observer = Self {
            work_directory: step.work_directory.clone(),
            policy: step.app_policy.clone(),
            table: ProcessTable::new(&step.app_policy),
            includes_descendants: false,
            includes_other_processes: false,
            processes: BTreeMap::new(),
            root_names: BTreeSet::new(),
            exit_tasks: JoinSet::new(),
            sink: ObservationSink(sender),
            sink_receiver,
            permanent_records: None,
        };
        if let Some(target) = &step.target {
            let app = apps::describe_process(target.process.pid);
            let app = app.filter(|app| app.process == target.process);
            let app = app.ok_or_else(|| target.to_exited_error())?;
            observer.add_root(&App { name: target.name.clone(), ..app });
        }
        Ok(observer)
    }

    /// Also observes the allowed descendants of the observed processes.
    pub fn with_descendants(self) -> Self {
        Self { includes_descendants: true, ..self }
    }

    /// Also records the usage of each other allowed process that uses CPU, and the total CPU time
    /// of the excluded processes.
    pub fn with_other_processes(self) -> Self {
        Self { includes_other_processes: true, ..self }
    }

    /// Observes `app`, which the policy must allow.
    pub fn add_root(&mut self, app: &App) {
        self.root_names.insert(app.name.clone());
        self.add_process(app, ProcessRole::Root);
    }

    pub fn create_sink(&self) -> ObservationSink {
        self.sink.clone()
    }

    pub fn is_observed(&self, pid: u32) -> bool {
        self.processes.keys().any(|process| process.pid == pid)
    }

    /// Creates the segment's file. Call [`Self::write_first_sample`] next.
    pub fn open_segment(&mut self, segment_number: u32) -> Result<ObserverSegment> {
        let path = self.work_directory.join(format!("observations-{segment_number:03}.jsonl"));
        let mut writer = ObservationWriter::create(path).context(WRITE_ERROR)?;
        self.update_processes();
        for process in self.processes.values() {
            writer.write_identity(&process.identity).context(WRITE_ERROR)?;
        }
        let receiver = &self.sink_receiver;
        for record in self.permanent_records.get_or_insert_with(|| receiver.try_iter().collect()) {
            writer.write_record(record).context(WRITE_ERROR)?;
        }
        Ok(ObserverSegment {
            writer,
            other_processes: OtherProcesses::default(),
            started_at: Instant::now(),
            tick_count: 0,
            next_tick_at: Instant::now(),
        })
    }

    pub fn write_first_sample(&mut self, segment: &mut ObserverSegment) -> Result<()> {
        self.handle_tick(segment).context(WRITE_ERROR)
    }

    pub fn write_final_sample(&mut self, segment: &mut ObserverSegment) -> Result<()> {
        self.scan_processes(segment, true).context(WRITE_ERROR)
    }

    /// Writes the pending exits and records, and returns the file.
    pub async fn close_segment(&mut self, mut segment: ObserverSegment) -> Result<Vec<PathBuf>> {
        let deadline = Instant::now() + EXIT_RECORD_TIMEOUT;
        let mut exited: Vec<ProcessId> =
            self.processes.keys().copied().filter(|&process| !os::is_alive(process)).collect();
        while !exited.is_empty()
            && let Ok(Some(joined)) = timeout_at(deadline, self.exit_tasks.join_next()).await
        {
            let (process, exit) = joined?;
            exited.retain(|&pending| pending != process);
            self.write_exit(&mut segment.writer, process, exit).context(WRITE_ERROR)?;
        }
        self.write_added_records(&mut segment.writer).context(WRITE_ERROR)?;
        Ok(vec![segment.writer.close().context(WRITE_ERROR)?])
    }

    fn add_process(&mut self, app: &App, role: ProcessRole) {
        if self.processes.len() >= MAX_OBSERVED_PROCESSES {
            let reason = format!("a capture observes at most {MAX_OBSERVED_PROCESSES} processes");
            return self.sink.add_unavailable(None, "thread CPU times of some processes", reason);
        }
        let (process, watcher) = (app.process, ExitWatcher::new(app));
        self.exit_tasks.spawn(async move { (process, watcher.wait_for_exit().await) });
        self.processes.insert(process, ObservedProcess::new(app, role));
    }

    fn update_processes(&mut self) {
        // Only Linux has exec.
        if cfg!(target_os = "linux") {
            self.processes.retain(|_, process| {
                process.role != ProcessRole::Root || process.check_allowed(&self.policy)
            });
        }
        if self.includes_descendants || self.includes_other_processes {
            self.table.refresh();
        }
        if self.includes_descendants {
            self.update_descendants();
        }
    }

    fn update_descendants(&mut self) {
        let is_descendant = |&pid: &u32| {
            self.table.iter_ancestors(pid).any(|ancestor| self.processes.contains_key(&ancestor))
        };
        let pids: BTreeSet<u32> = self.table.iter_pids().filter(is_descendant).collect();
        self.table.inspect(|stat| pids.contains(&stat.id.pid));
        let mut new_apps = Vec::new();
        for (stat, access) in self.table.iter().filter(|(stat, _)| pids.contains(&stat.id.pid)) {
            match (self.processes.get_mut(&stat.id), access.get_app()) {
                (Some(process), _) if process.role == ProcessRole::Root => {}
                // In the next two cases, the process has executed another program.
                (Some(_), None) => drop(self.processes.remove(&stat.id)),
                (Some(process), Some(app)) if process.identity.name != app.name => {
                    *process = ObservedProcess::new(app, ProcessRole::Descendant);
                }
                (Some(_), Some(_)) => {}
                (None, app) => new_apps.extend(app.cloned()),
            }
        }
        for app in new_apps {
            self.add_process(&app, ProcessRole::Descendant);
        }
    }

    fn scan_processes(
        &mut self,
        segment: &mut ObserverSegment,
        is_boundary: bool,
    ) -> io::Result<()> {
        let ObserverSegment { writer, other_processes, .. } = segment;
        self.update_processes();
        for process in self.processes.values_mut() {
            process.write_details(writer, is_boundary)?;
        }
        if self.includes_other_processes {
            self.table.inspect(|_| true);
            let is_observed = |process| self.processes.contains_key(&process);
            other_processes.write_usage(&self.table, is_observed, writer)?;
        }
        if let Some(usage) = read_host_usage() {
            let excluded_ns = other_processes.excluded_ns;
            writer.write_record(&Observation::HostUsage(HostUsage { excluded_ns, ..usage }))?;
        }
        Ok(())
    }

    fn handle_tick(&mut self, segment: &mut ObserverSegment) -> io::Result<()> {
        if segment.tick_count.is_multiple_of(TICKS_PER_SCAN) {
            self.scan_processes(segment, segment.tick_count == 0)?;
        } else {
            let mut roots =
                self.processes.values().filter(|process| process.role == ProcessRole::Root);
            roots.try_for_each(|process| process.write_usage(&mut segment.writer))?;
        }
        segment.tick_count += 1;
        // The interval grows after 2 minutes, which limits the size of a long segment's file.
        let interval =
            (segment.started_at.elapsed() / 480).clamp(MIN_TICK_INTERVAL, MAX_TICK_INTERVAL);
        segment.next_tick_at = Instant::now() + interval;
        self.write_added_records(&mut segment.writer)?;
        segment.writer.flush()
    }

    fn write_added_records(&self, writer: &mut ObservationWriter) -> io::Result<()> {
        self.sink_receiver.try_iter().try_for_each(|record| writer.write_record(&record))
    }

    /// The exit of a descendant is routine, and is written only if it is a failure.
    fn write_exit(
        &mut self,
        writer: &mut ObservationWriter,
        id: ProcessId,
        ExitReport { exit, log_error }: ExitReport,
    ) -> io::Result<()> {
        let Some(process) = self.processes.remove(&id) else { return Ok(()) };
        let is_worker = self.root_names.contains(&process.identity.name);
        let has_failed = if is_worker { is_worker_failure(&exit) } else { is_crash(&exit) };
        if process.role == ProcessRole::Descendant && !has_failed {
            return Ok(());
        }
        writer.write_identity(&process.identity)?;
        writer.write_record(&Observation::Exit(exit))?;
        if let Some(error) = log_error {
            self.sink.add_unavailable(Some(id.pid), "the fatal error", error);
        }
        writer.flush()
    }
}

impl SegmentCollector for Observer {
    type Segment = ObserverSegment;

    async fn start_segment(&mut self, segment_number: u32) -> Result<ObserverSegment> {
        let mut segment = self.open_segment(segment_number)?;
        self.write_first_sample(&mut segment)?;
        Ok(segment)
    }

    /// Returns when all observed processes have exited, unless there were none.
    async fn run_segment(&mut self, segment: &mut ObserverSegment) -> Result<()> {
        while self.root_names.is_empty() || !self.processes.is_empty() {
            tokio::select! {
                Some(joined) = self.exit_tasks.join_next() => {
                    let (process, exit) = joined?;
                    self.write_exit(&mut segment.writer, process, exit)
                }
                () = sleep_until(segment.next_tick_at) => self.handle_tick(segment),
            }
            .context(WRITE_ERROR)?;
        }
        Ok(())
    }

    async fn finish_segment(&mut self, mut segment: ObserverSegment) -> Result<Vec<PathBuf>> {
        self.write_final_sample(&mut segment)?;
        self.close_segment(segment).await
    }
}
