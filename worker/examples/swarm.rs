//! Simulates thousands of hosts in one process, for `scripts/bench scale`.
//!
//! Each runs the real enrollment, agent, queue and upload code. Only the runner and its tool are
//! skipped: when a capture ends, it writes one small file to its spool. For the recipe `diagnose`, it
//! links the files in the directory `sample` of the data directory instead.
//!
//! Usage: `swarm WORKER_TOML FIRST_NUMBER COUNT`

use std::{collections::HashSet, fs, path::Path, sync::Arc};

use anyhow::Context;
use fleetcap_common::{
    queue::{RedisQueue, SharedQueue},
    setup::{create_private_dir, init_logging, install_crypto_provider},
};
use fleetcap_protocol::{
    model::{BootTime, CaptureId, DurationMs, Phase},
    wire::{
        ApmReport, ControlState, ControllerMessage, DesiredState, HostInfo, HostQuery, Incarnation,
        QueryKind, QueryResponse, QueryResult, StatusReport,
    },
};
use fleetcap_worker::{
    Settings,
    agent::{Agent, Connection, Event, HostIo, Outgoing, Uploader, queries},
    capture::{directory::CaptureDirectory, plan::Plan, state::RunnerState},
    os,
};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    init_logging(tracing::Level::ERROR);
    install_crypto_provider();
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [config, first, count] = &args[..] else {
        anyhow::bail!("usage: swarm WORKER_TOML FIRST_NUMBER COUNT")
    };
    let (base_settings, first, count) =
        (Settings::load(Some(Path::new(config)))?, first.parse::<u32>()?, count.parse::<u32>()?);
    let url = base_settings.redis_url.as_ref().context("the settings need a redis_url")?;
    let host_info = queries::HostInfoCache::new(&base_settings).get_host_info(&base_settings);
    let mut hosts = JoinSet::new();
    for pair in Vec::from_iter(first..first + count).chunks(2) {
        // Each host reads on its own connection. Two write on one, to fit 20,000 open files in Redis.
        let queue: SharedQueue = Arc::new(RedisQueue::new(url, None)?);
        for number in pair {
            let name = format!("h{number}");
            let settings = Settings {
                data_dir: base_settings.data_dir.join(&name),
                name: name.parse()?,
                ..base_settings.clone()
            };
            hosts.spawn(run_host(Arc::new(settings), host_info.clone(), queue.clone()));
        }
        tokio::time::sleep(DurationMs::from_millis(20).into()).await;
    }
    hosts.join_next().await.context("there are no hosts")??
}

async fn run_host(
    settings: Arc<Settings>,
    host_info: HostInfo,
    queue: SharedQueue,
) -> anyhow::Result<()> {
    create_private_dir(&settings.data_dir)?;
    let incarnation = Incarnation { number: 1, id: fastrand::u64(..1 << 53) };
    let (events, mut event_receiver) = mpsc::unbounded_channel();
    let (outgoing, outgoing_receiver) = mpsc::channel(256);
    let (identity_sender, identity) = watch::channel(None);
    let connection =
        Connection { events: events.clone(), outgoing: outgoing_receiver, identity_sender };
    let mut connection = tokio::spawn(connection.run(settings.clone(), Some(queue)));
    let uploader = Arc::new(Uploader::new(identity, None));
    let mut host_io = SimulatedHostIo {
        settings,
        host_info,
        events,
        outgoing,
        uploader,
        recording: HashSet::new(),
        diagnoses: HashSet::new(),
    };
    let mut agent = Agent::new(incarnation, Vec::new(), &mut host_io, os::now());
    loop {
        let wake_at = agent.tick(&mut host_io, os::now());
        tokio::select! {
            Some(event) = event_receiver.recv() => match event {
                Event::Message(ControllerMessage::Query(HostQuery { id, kind })) => {
                    let result = match kind {
                        QueryKind::Catalog { known } => queries::query_catalog(&host_io.settings, known),
                        QueryKind::Apps { .. } => QueryResult::Apps { apps: Vec::new(), omitted: 0 },
                        QueryKind::Stop { .. } => QueryResult::OpenCaptures(Vec::new()),
                        QueryKind::Apm => QueryResult::Apm(None),
                    };
                    let _ = host_io.outgoing.try_send(Outgoing::QueryResponse(QueryResponse { query_id: id, incarnation, result }));
                }
                event => agent.handle_event(event, &mut host_io, os::now()),
            },
            () = tokio::time::sleep(wake_at.since(os::now()).into()) => {}
            connection_result = &mut connection => return connection_result?,
        }
    }
}

struct SimulatedHostIo {
    settings: Arc<Settings>,
    host_info: HostInfo,
    events: mpsc::UnboundedSender<Event>,
    outgoing: mpsc::Sender<Outgoing>,
    uploader: Arc<Uploader>,
    recording: HashSet<CaptureId>,
    diagnoses: HashSet<CaptureId>,
}

impl SimulatedHostIo {
    fn write_files(&self, step_directory: &Path, is_diagnosis: bool) -> std::io::Result<()> {
        fs::create_dir_all(step_directory)?;
        if !is_diagnosis {
            let mut bytes = [0; 4096];
            fastrand::fill(&mut bytes);
            return fs::write(step_directory.join("small.bin"), bytes);
        }
        fs::read_dir(self.settings.data_dir.with_file_name("sample"))?.try_for_each(|entry| {
            entry.and_then(|entry| {
                fs::hard_link(entry.path(), step_directory.join(entry.file_name()))
            })
        })
    }
}

impl HostIo for SimulatedHostIo {
    fn start_planning(&mut self, desired: &DesiredState) {
        self.diagnoses.extend((desired.start.recipe == "diagnose").then_some(desired.capture));
        let mut plan = Plan::default();
        plan.limits.admit_by = desired.admission_deadline;
        let _ = self.events.send(Event::Planned(desired.capture, Ok(plan.into())));
    }

    fn start_capture(
        &mut self,
        capture: CaptureId,
        _: &Plan,
        control: &ControlState,
    ) -> Result<(), String> {
        self.recording.insert(capture);
        self.send_control(capture, control);
        Ok(())
    }

    /// A capture with any duration records until it is stopped.
    fn send_control(&mut self, capture: CaptureId, control: &ControlState) {
        if !self.recording.contains(&capture) {
            return;
        }
        let mut runner_state = RunnerState {
            phase: Phase::Recording,
            has_recorded: true,
            applied_revision: control.revision,
            ..RunnerState::new(os::now())
        };
        if control.stop || control.duration == DurationMs::ZERO {
            let step = CaptureDirectory::new(&self.settings.data_dir, capture)
                .spool_directory()
                .join("stop");
            let is_diagnosis = self.diagnoses.remove(&capture);
            self.write_files(&step, is_diagnosis).expect("the spool is writable");
            (runner_state.phase, runner_state.spool_move_count) = (Phase::Uploading, 1);
            self.recording.remove(&capture);
        }
        let _ = self.events.send(Event::Progress(capture, runner_state.into()));
    }

    fn start_upload(&mut self, capture: CaptureId) {
        let (uploader, events) = (self.uploader.clone(), self.events.clone());
        let directory = CaptureDirectory::new(&self.settings.data_dir, capture);
        tokio::spawn(async move {
            let error = uploader.upload_capture(capture, &directory, false, drop).await;
            let _ = events.send(Event::Uploaded { capture, error });
        });
    }

    fn persist_rejection(&mut self, _: CaptureId, _: BootTime, _: &RunnerState) -> bool {
        true
    }

    /// Returns a log of a realistic length.
    fn read_log(&mut self, _: CaptureId, include_unchanged: bool) -> Option<String> {
        include_unchanged
            .then(|| "a line of a capture's log, with its time and its step\n".repeat(15))
    }

    fn remove_capture(&mut self, capture: CaptureId) {
        let _ = fs::remove_dir_all(CaptureDirectory::new(&self.settings.data_dir, capture).path());
    }

    fn plan_restore(&mut self, _: Option<&str>) -> Result<Plan, String> {
        Err("a simulated host has no APM switch".to_owned())
    }

    fn remove_late_off(&mut self, _: CaptureId) {}

    fn get_host_info(&mut self) -> HostInfo {
        self.host_info.clone()
    }

    fn get_apm_report(&mut self) -> Option<ApmReport> {
        None
    }

    fn send_report(&mut self, report: StatusReport) {
        let _ = self.outgoing.try_send(Outgoing::Report(report));
    }
}
