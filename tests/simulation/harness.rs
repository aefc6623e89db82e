//! A harness that runs the engine in virtual time, with hosts whose reports a test scripts.

use std::collections::BTreeMap;

use fleetcap_protocol::{
    model::{
        ApmStatus, BootTime, CaptureId, CaptureState, Digest, DurationMs, HostName, JobId,
        JobState, Phase, SwitchState, SwitchStatus, Timestamp,
    },
    wire::{
        ApmReport, ControllerMessage, DesiredState, HEARTBEAT_INTERVAL, Heartbeat, HostInfo,
        Incarnation, ObservedState, StatusReport,
    },
};

use crate::controller::{FakeDatabase, Leader};
use fleetcap_controller::{
    engine::{
        Settings,
        core::{Now, Tick},
    },
    model::{
        JobSpec,
        engine::{CaptureRow, HostStatus, JobControl},
    },
};

pub struct EngineHarness {
    pub database: FakeDatabase,
    pub hosts: Vec<ScriptedHost>,
    pub now: Now,
    pub is_queue_up: bool,
    pub retired_hosts: Vec<HostName>,
    settings: Settings,
    leader: Option<Leader>,
    next_heartbeat_at: Tick,
}

#[derive(Clone)]
pub struct ScriptedHost {
    pub name: HostName,
    pub incarnation: Incarnation,
    /// The host's clock minus the engine's clock.
    pub clock_offset_ms: i64,
    pub is_connected: bool,
    pub switch_state: SwitchState,
    pub desired: BTreeMap<CaptureId, DesiredState>,
    /// The last reported state of each capture that has not been released.
    pub observed: BTreeMap<CaptureId, ObservedState>,
    pub message_count: usize,
}

impl EngineHarness {
    pub fn new(host_count: usize, apm_off_cap: Option<u32>) -> Self {
        let now = Now { wall_time: Timestamp(1_800_000_000_000), tick: Tick(0) };
        let create_host = |number: usize| ScriptedHost {
            name: format!("web-{number:05}").parse().unwrap(),
            incarnation: Incarnation { number: 1, id: number as u64 },
            clock_offset_ms: 1_000_000 + 7777 * number as i64,
            is_connected: true,
            switch_state: SwitchState::On,
            desired: BTreeMap::new(),
            observed: BTreeMap::new(),
            message_count: 0,
        };
        let mut harness = Self {
            database: FakeDatabase::default(),
            hosts: (0..host_count).map(create_host).collect(),
            now,
            is_queue_up: true,
            retired_hosts: Vec::new(),
            settings: Settings { apm_off_cap },
            leader: None,
            next_heartbeat_at: now.tick,
        };
        harness
            .hosts
            .iter()
            .for_each(|host| harness.database.enroll_host(&host.name, None, now.wall_time));
        harness.start_controller();
        harness.run_for_secs(1);
        harness
    }

    pub fn kill_controller(&mut self) {
        self.leader = None;
    }

    pub fn start_controller(&mut self) {
        self.leader = Some(Leader::elect(&mut self.database, self.settings, self.now));
    }

    pub fn submit_job(
        &mut self,
        spec: JobSpec,
        seconds: u64,
        hosts: impl IntoIterator<Item = usize>,
    ) -> JobId {
        let names: Vec<_> = hosts.into_iter().map(|host| self.hosts[host].name.clone()).collect();
        let job = self.database.insert_job(
            spec,
            DurationMs::from_secs(seconds),
            &names,
            self.now.wall_time,
        );
        self.run_engine_step(Some(job));
        job
    }

    pub fn update_job_control(&mut self, job: JobId, update: impl FnOnce(&mut JobControl)) {
        self.database.update_job_control(job, update);
        self.run_engine_step(Some(job));
    }

    /// Makes `host` report that its capture of `job` has reached `phase` without errors.
    pub fn report_phase(&mut self, host: usize, job: JobId, phase: Phase) {
        self.report_phase_with(host, job, phase, |_| {});
    }

    pub fn report_phase_with(
        &mut self,
        host: usize,
        job: JobId,
        phase: Phase,
        modify_state: impl FnOnce(&mut ObservedState),
    ) {
        let (desired, clock) = (
            self.get_desired_state(host, job).expect("the job should have been dispatched"),
            self.read_host_clock(host),
        );
        let previous = self.hosts[host].observed.get(&desired.capture);
        let deadline = (phase == Phase::Recording).then_some(clock + desired.control.duration);
        let mut observed = ObservedState {
            file_count: 0,
            capture: desired.capture,
            sequence: previous.map_or(1, |previous| previous.sequence + 1),
            revision: desired.control.revision,
            applied: desired.control.revision,
            phase,
            state: if phase >= Phase::Uploading {
                CaptureState::Succeeded
            } else {
                CaptureState::Running
            },
            apm: match phase {
                _ if !desired.start.may_suspend_apm => ApmStatus::Untouched,
                _ if phase >= Phase::Finishing => ApmStatus::Restored,
                _ => ApmStatus::Off,
            },
            held: false,
            recorded: phase >= Phase::Recording,
            deadline: previous.and_then(|previous| previous.deadline).or(deadline),
            snapshots: 0,
            error: None,
            warnings: Vec::new(),
            log: None,
        };
        modify_state(&mut observed);
        self.hosts[host].observed.insert(observed.capture, observed.clone());
        let report = StatusReport {
            heartbeat: None,
            captures: vec![observed],
            ..self.build_heartbeat(host)
        };
        self.deliver_report(host, report);
        self.run_for_millis(30);
    }

    pub fn build_heartbeat(&self, host: usize) -> StatusReport {
        let scripted_host = &self.hosts[host];
        let switch = SwitchStatus {
            app: None,
            state: scripted_host.switch_state,
            age: DurationMs::from_secs(1),
            job: None,
            detail: None,
        };
        let apm = Some(ApmReport { per_app: false, switches: vec![switch], hold: None });
        StatusReport {
            incarnation: scripted_host.incarnation,
            clock: self.read_host_clock(host),
            heartbeat: Some(Heartbeat {
                host_info: build_host_info(),
                apm,
                is_shutting_down: false,
            }),
            captures: scripted_host.observed.values().cloned().collect(),
        }
    }

    pub fn deliver_report(&mut self, host: usize, report: StatusReport) {
        if self.hosts[host].is_connected {
            self.inject_report(host, report);
        }
    }

    /// Delivers `report` even if `host` is disconnected.
    pub fn inject_report(&mut self, host: usize, report: StatusReport) {
        if let Some(leader) = self.leader.as_mut().filter(|_| self.is_queue_up) {
            leader.stepper.engine.ingest_report(&self.hosts[host].name, report, self.now);
        }
    }

    pub fn run_for_secs(&mut self, seconds: u64) {
        self.run_for_millis(seconds * 1000);
    }

    pub fn run_for_millis(&mut self, millis: u64) {
        let end = self.now.tick + DurationMs::from_millis(millis);
        loop {
            if self.next_heartbeat_at <= self.now.tick {
                self.next_heartbeat_at = self.now.tick + HEARTBEAT_INTERVAL;
                if let Some(leader) = self.leader.as_mut().filter(|_| self.is_queue_up) {
                    leader.stepper.engine.record_queue_activity(self.now);
                }
                (0..self.hosts.len())
                    .for_each(|host| self.deliver_report(host, self.build_heartbeat(host)));
            }
            self.run_engine_step(None);
            if self.now.tick >= end {
                return;
            }
            let wake_at = self
                .leader
                .as_ref()
                .map_or(end, |leader| leader.get_next_wake_time(&self.database));
            self.advance_clock(wake_at.min(self.next_heartbeat_at).min(end).since(self.now.tick));
        }
    }

    /// Advances both clocks without running the engine or sending heartbeats.
    pub fn advance_clock(&mut self, duration: DurationMs) {
        self.now = Now { wall_time: self.now.wall_time + duration, tick: self.now.tick + duration };
    }

    pub fn run_engine_step(&mut self, notified_job: Option<JobId>) {
        let Some(leader) = &mut self.leader else { return };
        let outbox = leader
            .run_step(&mut self.database, notified_job, self.now)
            .expect("the leader should be current");
        self.retired_hosts.extend(outbox.retired_hosts);
        for (name, message) in
            outbox.messages.into_iter().filter(|_| self.is_queue_up).collect::<Vec<_>>()
        {
            let host: usize = name.as_str()["web-".len()..].parse().unwrap();
            let scripted_host = &mut self.hosts[host];
            scripted_host.message_count += 1;
            match message {
                _ if !scripted_host.is_connected => {}
                ControllerMessage::Capture(desired) => {
                    drop(scripted_host.desired.insert(desired.capture, *desired))
                }
                ControllerMessage::Release(capture) => {
                    drop(scripted_host.observed.remove(&capture))
                }
                _ => self.deliver_report(host, self.build_heartbeat(host)),
            }
        }
    }

    pub fn read_host_clock(&self, host: usize) -> BootTime {
        BootTime((self.now.tick.0 + self.hosts[host].clock_offset_ms) as u64)
    }

    pub fn get_desired_state(&self, host: usize, job: JobId) -> Option<DesiredState> {
        self.hosts[host].desired.values().find(|desired| desired.capture.job == job).cloned()
    }

    /// Returns the indices of the hosts that have received `job`.
    pub fn list_started_hosts(&self, job: JobId) -> Vec<usize> {
        (0..self.hosts.len()).filter(|&host| self.get_desired_state(host, job).is_some()).collect()
    }

    pub fn list_stopped_hosts(&self, job: JobId) -> Vec<usize> {
        let is_stopped = |&host: &usize| {
            self.get_desired_state(host, job).is_some_and(|desired| desired.control.stop)
        };
        (0..self.hosts.len()).filter(is_stopped).collect()
    }

    pub fn get_job_state(&self, job: JobId) -> JobState {
        self.database.jobs[&job].progress.state
    }

    pub fn get_capture(&self, host: usize, job: JobId) -> &CaptureRow {
        self.database.list_captures(job).find(|row| row.host == self.hosts[host].name).unwrap()
    }

    /// Returns the capture's state, its APM status, and whether it has an open obligation.
    pub fn get_capture_outcome(&self, host: usize, job: JobId) -> (CaptureState, ApmStatus, bool) {
        let row = self.get_capture(host, job);
        (row.status.state, row.status.apm, row.obligation)
    }

    #[track_caller]
    pub fn assert_error(&self, host: usize, job: JobId, expected: &str) {
        let error = self.get_capture(host, job).status.error.as_deref().unwrap_or_default();
        assert!(error.contains(expected), "expected {expected:?} in the capture's error {error:?}");
    }

    pub fn get_host_status(&self, host: usize) -> &HostStatus {
        &self.database.hosts[&self.hosts[host].name].status
    }

    /// Whether the engine still has the job in memory.
    pub fn is_job_loaded(&self, job: JobId) -> bool {
        self.leader
            .as_ref()
            .is_some_and(|leader| leader.stepper.engine.get_job_revision(job).is_some())
    }
}

pub fn build_host_info() -> HostInfo {
    static CATALOG: std::sync::LazyLock<Digest> =
        std::sync::LazyLock::new(|| Digest::from_content(b"{}"));
    let (labels, addresses) = Default::default();
    HostInfo {
        version: String::new(),
        os: String::new(),
        labels,
        addresses,
        catalog: *CATALOG,
        failed_undos: Vec::new(),
    }
}
