//! The event loop of one history, with its virtual clock, network and controllers.

mod script_events;

use std::{
    collections::BTreeMap,
    fmt::Write,
    panic::{self, AssertUnwindSafe},
};

use fastrand::Rng;
use fleetcap_controller::engine::{
    Settings,
    core::{Now, Tick},
};
use fleetcap_protocol::{
    model::{CaptureId, DurationMs, HostName, JobId, Timestamp},
    wire::{ControllerMessage, ObservedState, StatusReport},
};

use crate::{
    checks::{Guarantee, Violation},
    controller::{FakeDatabase, Leader},
    ground_truth::GroundTruth,
    host::Host,
    script::{FAULTS_END_AT, Script, ScriptEvent},
    statistics::SimulationStats,
};

pub const NEVER: u64 = u64::MAX;
/// A history that is not quiescent by this virtual time is assumed never to become so.
const MAX_SIMULATED_TIME_MS: u64 = 3_600_000;
const MAX_STEPS: u32 = 200_000;
const CANARY_INTERVAL_MS: u64 = 6000;
/// The `error` of a report that one host forges for another host's capture.
pub const FORGED_REPORT_ERROR: &str = "forged report";

/// Appends a line to the trace, if tracing is enabled.
#[macro_export]
macro_rules! log_trace {
    ($shared:expr, $($line:tt)*) => {
        if $shared.trace.is_some() {
            let line = format!($($line)*);
            $shared.write_line(&line);
        }
    };
}

/// A bug that is deliberately injected into a fake driver, to verify that the checks detect it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum InjectedBug {
    SkipJournalCommit,
    NeverSync,
    NeverKillFrozenRunners,
    SkipKillAllProcesses,
    SkipRestoreProbe,
    IgnoreStartExpiry,
    DropClosedJournalsOnRestart,
    SendBeforeCommit,
    SkipSenderCheck,
    IgnoreJournalBackups,
    SkipLateOffRecords,
    IgnoreCorrectedSwitch,
    IgnoreHoldBeforeOff,
    SkipSettlePeriod,
    OmitOffSwitches,
}

pub struct Simulation {
    pub shared: SharedState,
    pub hosts: Vec<Host>,
    pub database: FakeDatabase,
    pub settings: Settings,
    /// Oldest first. All but the last have lost leadership and have not detected that yet.
    pub controllers: Vec<Controller>,
    pub jobs: Vec<JobId>,
    /// The time at which a controller last received a report under each host name.
    pub last_report_at: BTreeMap<HostName, u64>,
    /// Whether the history contains no faults at all.
    pub is_fault_free: bool,
    pub has_wall_clock_stepped: bool,
    database_backup: Option<FakeDatabase>,
    event_queue: BTreeMap<(u64, u64), ScheduledEvent>,
    event_sequence: u64,
    message_fault_percent: u8,
    /// Messages that a third party with queue access has copied, for `ScriptEvent::ReplayMessages`.
    replayable_messages: Vec<Message>,
    queue_down_until: u64,
    pub database_full_until: u64,
    wall_clock_origin: Timestamp,
}

/// State that all simulated components share.
pub struct SharedState {
    pub now: u64,
    pub rng: Rng,
    pub injected_bug: Option<InjectedBug>,
    pub trace: Option<String>,
    pub violation: Option<(Guarantee, String)>,
    pub ground_truth: BTreeMap<CaptureId, GroundTruth>,
    pub stats: SimulationStats,
    pub reports: Vec<(HostName, StatusReport)>,
    pub accepts_uploads: bool,
    step_fault_percent: u8,
    step_count: u32,
}

pub struct Controller {
    leader: Leader,
    /// The time of the election or of the end of the last freeze, which may be in the future.
    pub runnable_from: u64,
    tick_origin: i64,
    inbox: Vec<(HostName, StatusReport)>,
    notified_job: Option<JobId>,
    canary_at: u64,
}

#[derive(Clone)]
enum Message {
    ToHost(HostName, ControllerMessage),
    ToController(HostName, Box<StatusReport>),
}

enum ScheduledEvent {
    Script(ScriptEvent),
    Deliver(Message),
    ElectLeader,
}

impl Simulation {
    pub fn run(seed: u64, injected_bug: Option<InjectedBug>) -> Result<SimulationStats, Violation> {
        Self::new(seed, injected_bug, None).run_to_completion(seed).0
    }

    pub fn replay(
        seed: u64,
        injected_bug: Option<InjectedBug>,
    ) -> (Result<SimulationStats, Violation>, String) {
        Self::new(seed, injected_bug, Some(String::new())).run_to_completion(seed)
    }

    fn new(seed: u64, injected_bug: Option<InjectedBug>, trace: Option<String>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let Script { host_count, apm_off_cap, message_fault_percent, step_fault_percent, events } =
            Script::generate(&mut rng);
        let (ground_truth, stats, reports) = Default::default();
        let mut shared = SharedState {
            now: 0,
            rng,
            injected_bug,
            trace,
            violation: None,
            ground_truth,
            stats,
            reports,
            accepts_uploads: true,
            step_fault_percent,
            step_count: 0,
        };
        log_trace!(
            shared,
            "cap {apm_off_cap:?}, {message_fault_percent}% message faults, {step_fault_percent}% \
             step faults"
        );
        let create_host = |number| Host::new(format!("web-{number}").parse().unwrap(), &mut shared);
        let fault_count = events
            .iter()
            .filter(|(_, event)| {
                !matches!(event, ScriptEvent::SubmitJob(..) | ScriptEvent::ControlJob(..))
            })
            .count();
        let mut simulation = Self {
            hosts: (0..host_count).map(create_host).collect(),
            shared,
            database: FakeDatabase::default(),
            settings: Settings { apm_off_cap },
            controllers: Vec::new(),
            jobs: Vec::new(),
            last_report_at: BTreeMap::new(),
            is_fault_free: fault_count == 0
                && message_fault_percent == 0
                && step_fault_percent == 0,
            has_wall_clock_stepped: false,
            database_backup: None,
            event_queue: BTreeMap::new(),
            event_sequence: 0,
            message_fault_percent,
            replayable_messages: Vec::new(),
            queue_down_until: 0,
            database_full_until: 0,
            wall_clock_origin: Timestamp(1_800_000_000_000),
        };
        simulation.shared.stats.fault_count += fault_count as u64;
        for host in &simulation.hosts {
            simulation.database.enroll_host(&host.name, None, simulation.wall_clock_origin);
        }
        simulation.schedule_event(0, ScheduledEvent::ElectLeader);
        events
            .into_iter()
            .for_each(|(at, event)| simulation.schedule_event(at, ScheduledEvent::Script(event)));
        simulation
    }

    fn run_to_completion(mut self, seed: u64) -> (Result<SimulationStats, Violation>, String) {
        if panic::catch_unwind(AssertUnwindSafe(|| self.run_event_loop())).is_err() {
            self.shared
                .record_violation(Guarantee::AccurateStatus, "the simulation panicked".into());
        }
        let SharedState { now, violation, stats, trace, .. } = self.shared;
        let violation =
            violation.map(|(guarantee, message)| Violation { seed, at: now, guarantee, message });
        (violation.map_or(Ok(stats), Err), trace.unwrap_or_default())
    }

    fn run_event_loop(&mut self) {
        while self.shared.consume_step() {
            if self.event_queue.is_empty() && self.is_quiescent()
                || self.shared.now >= MAX_SIMULATED_TIME_MS
            {
                return self.check_final_state();
            }
            let next_event_at =
                self.event_queue.keys().next().map_or(MAX_SIMULATED_TIME_MS, |(at, _)| *at);
            let controllers =
                self.controllers.iter().map(|controller| self.get_controller_wake_time(controller));
            let next = self
                .hosts
                .iter()
                .map(Host::get_next_wake_time)
                .chain(controllers)
                .fold(next_event_at, u64::min);
            if next > self.shared.now {
                self.check_idle_interval(next);
                self.shared.now = next;
            }
            self.run_step();
        }
    }

    fn run_step(&mut self) {
        let now = self.shared.now;
        self.database.is_full = now < self.database_full_until;
        self.shared.accepts_uploads = !self.database.is_full
            && self.controllers.iter().any(|controller| controller.runnable_from <= now);
        while let Some(first) = self.event_queue.first_entry().filter(|first| first.key().0 <= now)
        {
            match first.remove() {
                ScheduledEvent::Script(event) => self.apply_script_event(event),
                ScheduledEvent::Deliver(message) => self.deliver_message(message),
                ScheduledEvent::ElectLeader => self.elect_leader(),
            }
        }
        for host in &mut self.hosts {
            if host.get_next_wake_time() <= now {
                host.run(&mut self.shared);
            }
        }
        for (host, report) in std::mem::take(&mut self.shared.reports) {
            self.send_message(Message::ToController(host, report.into()));
        }
        for index in (0..self.controllers.len()).rev() {
            if self.get_controller_wake_time(&self.controllers[index]) <= now {
                self.run_controller(index);
            }
        }
        self.check_hosts();
    }

    fn get_controller_wake_time(&self, controller: &Controller) -> u64 {
        let engine_wake_time = controller
            .leader
            .get_next_wake_time(&self.database)
            .0
            .saturating_sub(controller.tick_origin);
        let is_idle = controller.inbox.is_empty() && controller.notified_job.is_none();
        let wake_at =
            if is_idle { (engine_wake_time.max(0) as u64).min(controller.canary_at) } else { 0 };
        wake_at.max(controller.runnable_from)
    }

    fn read_clocks(&self, tick_origin: i64) -> Now {
        let now = DurationMs::from_millis(self.shared.now);
        Now { wall_time: self.wall_clock_origin + now, tick: Tick(tick_origin) + now }
    }

    fn elect_leader(&mut self) {
        let now = self.shared.now;
        if now < self.database_full_until {
            return self.schedule_event(self.database_full_until, ScheduledEvent::ElectLeader);
        }
        log_trace!(self.shared, "a controller becomes leader");
        let tick_origin = -(now as i64);
        let clocks = self.read_clocks(tick_origin);
        let mut leader = Leader::elect(&mut self.database, self.settings, clocks);
        leader.sends_before_commit =
            self.shared.injected_bug == Some(InjectedBug::SendBeforeCommit);
        let (inbox, notified_job) = Default::default();
        self.controllers.push(Controller {
            leader,
            runnable_from: now,
            tick_origin,
            inbox,
            notified_job,
            canary_at: now,
        });
    }

    fn run_controller(&mut self, index: usize) {
        let (now, commit_count) = (self.shared.now, self.database.commit_count);
        let clocks = self.read_clocks(self.controllers[index].tick_origin);
        let controller = &mut self.controllers[index];
        if controller.canary_at <= now || !controller.inbox.is_empty() {
            controller.canary_at = now + CANARY_INTERVAL_MS;
            if self.queue_down_until <= now {
                controller.leader.stepper.engine.record_queue_activity(clocks);
            }
        }
        for (host, report) in controller.inbox.drain(..) {
            self.last_report_at.insert(host.clone(), now);
            controller.leader.stepper.engine.ingest_report(&host, report, clocks);
        }
        let Some(outbox) =
            controller.leader.run_step(&mut self.database, controller.notified_job.take(), clocks)
        else {
            log_trace!(self.shared, "the commit of a former leader is rejected");
            return drop(self.controllers.remove(index));
        };
        if self.database.commit_count != commit_count {
            self.check_database();
        }
        for (host, controller_message) in outbox.messages {
            self.check_controller_message(&host, &controller_message);
            self.send_message(Message::ToHost(host, controller_message));
        }
    }

    /// Whether every message that is sent now arrives once, and without delay.
    pub fn is_queue_reliable(&self) -> bool {
        let now = self.shared.now;
        self.queue_down_until <= now && (self.message_fault_percent == 0 || FAULTS_END_AT <= now)
    }

    fn send_message(&mut self, message: Message) {
        let (now, rng) = (self.shared.now, &mut self.shared.rng);
        let [is_lost, is_duplicated, is_delayed] =
            [(); 3].map(|()| now < FAULTS_END_AT && rng.u8(..100) < self.message_fault_percent);
        let [normal_delay, long_delay] = [rng.u64(1..4), rng.u64(1..25_000)];
        if now < self.queue_down_until || is_lost {
            return;
        }
        if !self.is_fault_free
            && now < FAULTS_END_AT
            && self.replayable_messages.len() < 12
            && rng.u8(..4) == 0
        {
            self.replayable_messages.push(message.clone());
        }
        if is_duplicated {
            self.schedule_event(now + long_delay, ScheduledEvent::Deliver(message.clone()));
        }
        self.schedule_event(
            now + if is_delayed { long_delay / 2 } else { normal_delay },
            ScheduledEvent::Deliver(message),
        );
    }

    fn deliver_message(&mut self, message: Message) {
        let now = self.shared.now;
        match message {
            _ if now < self.queue_down_until => {}
            Message::ToController(host, report) => {
                // Stop tracing reports eventually, so that heartbeats do not hide the cause of a
                // history that never becomes quiescent.
                if now < 3 * FAULTS_END_AT {
                    log_trace!(self.shared, "{host} -> {}", format_report(&report));
                }
                let Some((newest, others)) = self.controllers.split_last_mut() else { return };
                others
                    .iter_mut()
                    .for_each(|other| other.inbox.push((host.clone(), (*report).clone())));
                newest.inbox.push((host, *report));
            }
            Message::ToHost(name, controller_message) => {
                match &controller_message {
                    ControllerMessage::Capture(desired) => {
                        log_trace!(
                            self.shared,
                            "{name} <- {} {:?}",
                            desired.capture,
                            desired.control
                        )
                    }
                    other => log_trace!(self.shared, "{name} <- {other:?}"),
                }
                for host in self.hosts.iter_mut().filter(|host| host.name == name) {
                    if let Some(worker) =
                        host.worker.as_mut().filter(|_| host.disconnected_until <= now)
                    {
                        worker.receive_controller_message(controller_message.clone(), &self.shared);
                    }
                    if !self.is_fault_free {
                        host.stream.push(controller_message.clone());
                    }
                }
            }
        }
    }

    fn schedule_event(&mut self, at: u64, scheduled_event: ScheduledEvent) {
        self.event_sequence += 1;
        self.event_queue.insert((at, self.event_sequence), scheduled_event);
    }
}

impl SharedState {
    pub fn write_line(&mut self, line: &str) {
        if let Some(trace) = &mut self.trace {
            writeln!(trace, "{:4}.{:03}  {line}", self.now / 1000, self.now % 1000).unwrap();
        }
    }

    pub fn should_inject_step_fault(&mut self) -> bool {
        let is_faulty = self.now < FAULTS_END_AT && self.rng.u8(..100) < self.step_fault_percent;
        self.stats.fault_count += u64::from(is_faulty);
        is_faulty
    }

    /// Counts one step against `MAX_STEPS`. Returns false once the history has a violation.
    pub fn consume_step(&mut self) -> bool {
        self.step_count += 1;
        if self.step_count > MAX_STEPS {
            self.record_violation(
                Guarantee::AccurateStatus,
                format!("livelock: exceeded {MAX_STEPS} steps"),
            );
        }
        self.violation.is_none()
    }
}

fn format_report(report: &StatusReport) -> String {
    let kind = report.heartbeat.as_ref().map_or("report", |heartbeat| {
        if heartbeat.is_shutting_down { "shutdown heartbeat" } else { "heartbeat" }
    });
    let mut text =
        format!("{kind} of incarnation {} at {}", report.incarnation.number, report.clock.0);
    for ObservedState { capture, phase, state, apm, revision, .. } in &report.captures {
        write!(text, "; {capture} {phase} {state}, APM {apm}, revision {revision}").unwrap();
    }
    text
}
