//! The agent's event loop: it delivers events and the time, probes APM, and responds to queries.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{File, TryLockError},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use fleetcap_common::{
    queue::SharedQueue,
    setup::{create_private_dir, install_crypto_provider, sync_dir},
};
use fleetcap_protocol::{
    model::{BootTime, CaptureId, DurationMs, SwitchState},
    wire::{ControllerMessage, HostQuery, Incarnation, QueryKind, QueryResponse, QueryResult},
};
use futures_util::StreamExt;
use tokio::{
    sync::{mpsc, watch},
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Agent, Event,
    connection::{Connection, Outgoing},
    host_io::SystemHostIo,
    incarnation, metrics, queries, thresholds,
    upload::Uploader,
};
use crate::{
    capture::{directory::CaptureDirectory, journal::Journal, ring::RingBuffer, switch_store},
    host::apm::{self, Probe},
    os,
    settings::Settings,
};

/// With `end_captures_on_exit`, how long uploads continue after the captures are undone.
const SHUTDOWN_UPLOAD_TIMEOUT: DurationMs = DurationMs::from_secs(10);
/// How long the first heartbeat waits for the first probe, so that it can include the APM state.
const FIRST_PROBE_TIMEOUT: Duration = Duration::from_millis(500);
/// The probe interval while an `apm.off` may still take effect.
const LATE_OFF_PROBE_INTERVAL: DurationMs = DurationMs::from_secs(5);
const MAX_CONCURRENT_QUERIES: usize = 8;

/// Runs a worker until `shutdown` is cancelled. If `queue` is `Some`, it is used instead of Redis.
pub async fn run(
    mut settings: Settings,
    queue: Option<SharedQueue>,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    install_crypto_provider();
    settings.data_dir = std::path::absolute(&settings.data_dir)?;
    settings.has_local_queue = queue.is_some();
    let settings = Arc::new(settings);
    let _lock = lock_data_dir(&settings)?;
    let incarnation = incarnation::load_or_create(&settings.data_dir)?;
    let (events, mut event_receiver) = mpsc::unbounded_channel();
    let (outgoing, outgoing_receiver) = mpsc::channel(256);
    let (identity_sender, identity) = watch::channel(None);
    let uploader = Uploader::new(identity.clone(), settings.upload_rate);
    let mut host_io =
        SystemHostIo::new(settings.clone(), events.clone(), outgoing.clone(), uploader);
    let recovered_captures =
        host_io.load_existing_captures().context("cannot list the journals")?;
    host_io.spawn(trim_ring_periodically(settings.clone()));
    host_io.spawn(thresholds::monitor_thresholds(settings.clone(), identity));
    let agent = Agent::new(incarnation, recovered_captures, &mut host_io, os::now());
    let _metrics = match settings.metrics_listen {
        Some(address) => Some(AbortOnDropHandle::new(tokio::spawn(metrics::serve(address).await?))),
        None => None,
    };
    let connection = Connection { events, outgoing: outgoing_receiver, identity_sender };
    let mut connection =
        AbortOnDropHandle::new(tokio::spawn(connection.run(settings.clone(), queue)));
    let (probe_results, mut probes) = mpsc::unbounded_channel();
    let mut driver = Driver {
        running_queries: BTreeMap::new(),
        settings,
        incarnation,
        agent,
        host_io,
        outgoing,
        probe_results,
        probe_at: os::now(),
        is_probing: false,
        pending_query_ids: Vec::new(),
        shutdown_idle_since: None,
    };
    driver.probe_if_due();
    if driver.is_probing
        && let Ok(Some(batch)) = timeout(FIRST_PROBE_TIMEOUT, probes.recv()).await
    {
        driver.handle_probe_results(batch);
    }

    while !driver.poll_shutdown() {
        let wake_at = driver.tick();
        tokio::select! {
            Some(event) = event_receiver.recv() => {
                driver.handle_event(event);
                while let Ok(event) = event_receiver.try_recv() {
                    driver.handle_event(event);
                }
            }
            Some(batch) = probes.recv() => driver.handle_probe_results(batch),
            () = sleep(wake_at.since(os::now()).into()) => {}
            () = shutdown.cancelled(), if driver.shutdown_idle_since.is_none() => driver.shutdown_idle_since = Some(os::now()),
            result = &mut connection => return result?,
        }
    }
    driver.agent.send_shutdown_heartbeat(&mut driver.host_io, os::now());
    drop(driver);
    let _ = timeout(Duration::from_secs(1), connection).await;
    Ok(())
}

/// A recorder trims the ring buffer on insertion. This task expires segments when none is running.
async fn trim_ring_periodically(settings: Arc<Settings>) {
    loop {
        let (ring, max_size) = (RingBuffer::new(&settings.data_dir), settings.max_ring);
        let trim = move || {
            ring.trim(max_size);
            ::metrics::gauge!(metrics::RING_BUFFER_BYTES).set(ring.compute_size().0 as f64);
        };
        let _ = tokio::task::spawn_blocking(trim).await;
        sleep(Duration::from_secs(10)).await;
    }
}

fn lock_data_dir(settings: &Settings) -> anyhow::Result<File> {
    let directory = &settings.data_dir;
    let captures = directory.join("captures");
    if !captures.is_dir() {
        create_private_dir(&captures)
            .with_context(|| format!("cannot create {}", captures.display()))?;
        // `Journal::sync` syncs only `captures` and the directory entries below it.
        directory.ancestors().take(2).for_each(|directory| drop(sync_dir(directory)));
    }
    #[cfg(windows)]
    os::make_private(directory)
        .with_context(|| format!("cannot make {} private", directory.display()))?;
    let path = directory.join("worker.lock");
    let lock = File::create(&path).or_else(|_| File::open(&path));
    let lock = lock.with_context(|| format!("cannot open {}", path.display()))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            bail!(
                "another worker is already running on {}; stop it, or give this one its own \
                 data_dir",
                directory.display()
            )
        }
        locked => Ok(locked.map(|()| lock)?),
    }
}

struct Driver {
    settings: Arc<Settings>,
    incarnation: Incarnation,
    agent: Agent,
    host_io: SystemHostIo,
    outgoing: mpsc::Sender<Outgoing>,
    /// The task that computes each query's response, by query ID.
    running_queries: BTreeMap<u64, JoinHandle<()>>,
    probe_results: mpsc::UnboundedSender<ProbeBatch>,
    probe_at: BootTime,
    is_probing: bool,
    /// The APM queries that wait for a probe batch that starts after they arrived.
    pending_query_ids: Vec<u64>,
    /// During shutdown, the time since which no capture has been open.
    shutdown_idle_since: Option<BootTime>,
}

/// One probe of every switch, and the IDs of the queries that wait for the results.
struct ProbeBatch(Vec<Probe>, Vec<u64>);

impl Driver {
    fn tick(&mut self) -> BootTime {
        self.probe_if_due();
        let now = os::now();
        if self.settings.metrics_listen.is_some() {
            metrics::update_gauges(
                &self.agent,
                self.agent.build_apm_report(&mut self.host_io, now).as_ref(),
                now,
            );
        }
        let wake_at = self.agent.tick(&mut self.host_io, now);
        let wake_at = if self.is_probing { wake_at } else { wake_at.min(self.probe_at) };
        self.shutdown_idle_since
            .map_or(wake_at, |_| wake_at.min(now + DurationMs::from_millis(200)))
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Message(ControllerMessage::Query(query)) => self.handle_query(query),
            // A new capture could not complete during shutdown. The next worker may still admit it.
            Event::Message(ControllerMessage::Capture(_)) | Event::Planned(..)
                if self.shutdown_idle_since.is_some() => {}
            Event::Progress(_, ref runner_state)
                if runner_state.is_closed() && runner_state.pending_undo.is_off_unconfirmed =>
            {
                self.schedule_late_off_probe();
                self.agent.handle_event(event, &mut self.host_io, os::now());
            }
            event => self.agent.handle_event(event, &mut self.host_io, os::now()),
        }
    }

    fn poll_shutdown(&mut self) -> bool {
        let Some(idle_since) = &mut self.shutdown_idle_since else { return false };
        if !self.settings.end_captures_on_exit {
            return true;
        }
        for (capture, _) in self
            .agent
            .list_unfinished_captures()
            .filter(|(_, runner_state)| !runner_state.is_closed())
        {
            *idle_since = os::now();
            if let Ok(Some(contents)) =
                Journal::read_unlocked(&CaptureDirectory::new(&self.settings.data_dir, capture))
            {
                contents.last_entry.terminate_runner();
            }
        }
        self.agent.list_unfinished_captures().next().is_none()
            || *idle_since + SHUTDOWN_UPLOAD_TIMEOUT < os::now()
    }

    fn handle_query(&mut self, HostQuery { id, kind }: HostQuery) {
        let settings = self.settings.clone();
        let compute_result: Box<dyn FnOnce() -> QueryResult + Send> = match kind {
            QueryKind::Apm => {
                self.pending_query_ids
                    .extend((!self.pending_query_ids.contains(&id)).then_some(id));
                self.probe_at = os::now();
                return;
            }
            QueryKind::Stop { captures } => {
                let open_captures = self.agent.stop_captures(&captures, &mut self.host_io);
                Box::new(move || QueryResult::OpenCaptures(open_captures))
            }
            QueryKind::Apps { matching, roots_only, with_usage } => Box::new(move || {
                queries::query_apps(&settings, matching.as_ref(), roots_only, with_usage)
            }),
            QueryKind::Catalog { known } => {
                // The next heartbeat reports whether the catalog has changed.
                self.handle_event(Event::Message(ControllerMessage::Ping));
                Box::new(move || queries::query_catalog(&settings, known))
            }
        };
        // The controller resends a query until it has a response. Running each copy of a slow one
        // would slow it down further.
        self.running_queries.retain(|_, task| !task.is_finished());
        if self.running_queries.contains_key(&id)
            || self.running_queries.len() >= MAX_CONCURRENT_QUERIES
        {
            return;
        }
        let (outgoing, incarnation) = (self.outgoing.clone(), self.incarnation);
        let task = tokio::task::spawn_blocking(move || {
            let _ = outgoing.try_send(Outgoing::QueryResponse(QueryResponse {
                query_id: id,
                incarnation,
                result: compute_result(),
            }));
        });
        self.running_queries.insert(id, task);
    }

    fn probe_if_due(&mut self) {
        let now = os::now();
        if self.is_probing || now < self.probe_at {
            return;
        }
        let query_ids = std::mem::take(&mut self.pending_query_ids);
        let Some(apm) = self.settings.apm.clone() else {
            self.probe_at = BootTime(u64::MAX);
            return self.handle_probe_results(ProbeBatch(Vec::new(), query_ids));
        };
        let data_dir = &self.settings.data_dir;
        let mut apps = BTreeSet::from_iter(self.agent.list_used_switches());
        apps.extend(switch_store::list_apps(data_dir).into_iter().map(Some));
        apps.extend(apm.apps.iter().cloned().map(Some).chain([None]));
        apps.retain(|app| app.is_some() == apm.is_per_app());
        self.agent.retain_switches(|app| apps.contains(app));
        (self.is_probing, self.probe_at) = (true, now + apm.probe_every);
        let (settings, probe_results) = (self.settings.clone(), self.probe_results.clone());
        self.host_io.spawn(async move {
            let probes =
                futures_util::stream::iter(apps).map(|app| apm::run_probe(&settings, &apm, app));
            let _ = probe_results
                .send(ProbeBatch(probes.buffer_unordered(4).collect().await, query_ids));
        });
    }

    fn schedule_late_off_probe(&mut self) {
        self.probe_at = self.probe_at.min(os::now() + LATE_OFF_PROBE_INTERVAL);
    }

    fn is_capture_open(&self, capture: CaptureId) -> bool {
        let mut unfinished = self.agent.list_unfinished_captures();
        unfinished.any(|(id, runner_state)| id == capture && !runner_state.is_closed())
    }

    fn handle_probe_results(&mut self, ProbeBatch(probes, query_ids): ProbeBatch) {
        self.is_probing = false;
        // An off state must keep alerting after its capture is deleted.
        let used_switches = self.agent.list_used_switches();
        for probe in probes.iter().filter(|probe| probe.state == SwitchState::Off) {
            if let Some(app) = probe.app.as_ref().filter(|_| used_switches.contains(&probe.app))
                && let Err(error) = switch_store::add_app(&self.settings.data_dir, app)
            {
                tracing::warn!("cannot store that the APM switch of {app} is in use: {error}");
            }
        }
        if !probes.is_empty() {
            let late_offs = switch_store::list_late_offs(&self.settings.data_dir);
            // The runner of an open capture probes its switch itself.
            if late_offs.iter().any(|late_off| !self.is_capture_open(late_off.capture)) {
                self.schedule_late_off_probe();
            }
            self.handle_event(Event::ProbesCompleted { probes, late_offs });
        }
        for query_id in query_ids {
            let result =
                QueryResult::Apm(self.agent.build_apm_report(&mut self.host_io, os::now()));
            let _ = self.outgoing.try_send(Outgoing::QueryResponse(QueryResponse {
                query_id,
                incarnation: self.incarnation,
                result,
            }));
        }
    }
}
