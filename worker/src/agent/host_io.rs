//! The production [`HostIo`]: recipes, disk, runners and uploads.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use fleetcap_protocol::{
    model::{BootTime, ByteSize, CaptureId, DurationMs, RESTORE_APM},
    wire::{ApmReport, ControlState, DesiredState, HostInfo, StatusReport},
};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};

use super::{
    Event, HostIo, RecoveredCapture,
    connection::Outgoing,
    planning::{self, DiskReservation},
    queries::HostInfoCache,
    upload::Uploader,
};
use crate::{
    capture::{
        backup,
        directory::CaptureDirectory,
        hold,
        journal::{Journal, JournalEntry, JournalHeader},
        plan::{Limits, Plan},
        runner::{self, RunnerMode},
        state::RunnerState,
        supervisor_io, switch_store,
    },
    host::apm,
    os,
    settings::Settings,
};

/// A capture whose start window is unknown is retained for this long.
const MAX_START_WINDOW: DurationMs = DurationMs::from_secs(24 * 3600);

pub struct SystemHostIo {
    settings: Arc<Settings>,
    events: mpsc::UnboundedSender<Event>,
    outgoing: mpsc::Sender<Outgoing>,
    uploader: Arc<Uploader>,
    host_info_cache: HostInfoCache,
    captures: HashMap<CaptureId, SupervisedCapture>,
    /// An unreadable journal may hold any resource, so no new capture starts while one exists.
    journal_errors: BTreeMap<CaptureId, String>,
    tasks: JoinSet<()>,
}

struct SupervisedCapture {
    controls: watch::Sender<ControlState>,
    reserved_size: ByteSize,
    /// The capture's unsynced files were written before the host last booted.
    may_be_truncated: bool,
    log_size: u64,
}

impl SystemHostIo {
    pub fn new(
        settings: Arc<Settings>,
        events: mpsc::UnboundedSender<Event>,
        outgoing: mpsc::Sender<Outgoing>,
        uploader: Uploader,
    ) -> Self {
        let host_info_cache = HostInfoCache::new(&settings);
        let (uploader, captures, tasks) = (Arc::new(uploader), HashMap::new(), JoinSet::new());
        Self {
            settings,
            events,
            outgoing,
            uploader,
            host_info_cache,
            captures,
            journal_errors: BTreeMap::new(),
            tasks,
        }
    }

    /// Loads the captures of an earlier worker, and supervises open ones until they are undone.
    pub fn load_existing_captures(&mut self) -> std::io::Result<Vec<RecoveredCapture>> {
        backup::restore_journals(&self.settings.data_dir);
        if let Err(error) = apm::publish_corrected_switches(&self.settings) {
            tracing::warn!("cannot pass the current `[apm]` to the runners: {error}");
        }
        let mut recovered_captures = Vec::new();
        for (capture, directory) in CaptureDirectory::list(&self.settings.data_dir)? {
            match Journal::read_unlocked(&directory) {
                Ok(Some(contents)) => {
                    let (admit_by, mut last_entry) = (contents.admit_by(), contents.last_entry);
                    let mut plan = contents.header.plan;
                    plan.limits.admit_by = admit_by;
                    // A reboot that the capture requested is orderly, and truncates no file.
                    let may_be_truncated = match plan.reboots {
                        true => {
                            !last_entry.is_from_this_boot() && last_entry.reboot_deadline.is_none()
                        }
                        false => contents.header.boot_id != os::get_boot_id(),
                    };
                    last_entry.runner_state.deadline =
                        last_entry.runner_state.deadline.filter(|_| last_entry.is_from_this_boot());
                    self.supervise_capture(
                        capture,
                        last_entry.runner_state.clone(),
                        contents.header.control,
                        plan.limits.reserved_size,
                        may_be_truncated,
                        None,
                    );
                    recovered_captures.push(RecoveredCapture {
                        capture,
                        plan,
                        runner_state: last_entry.runner_state,
                    });
                }
                Ok(None) => {
                    let reason = "the capture never began: the worker stopped, or could not write \
                                  its journal";
                    let plan = build_rejected_plan(os::now() + MAX_START_WINDOW);
                    recovered_captures.push(RecoveredCapture {
                        capture,
                        plan,
                        runner_state: RunnerState::new_unstarted(Some(reason), os::now()),
                    });
                }
                Err(error) => {
                    let reason = format!(
                        "cannot read the journal in {}: {error}",
                        directory.path().display()
                    );
                    tracing::error!("{reason}");
                    self.journal_errors.insert(capture, reason);
                }
            }
        }
        Ok(recovered_captures)
    }

    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        while self.tasks.try_join_next().is_some() {}
        self.tasks.spawn(task);
    }

    fn get_capture_directory(&self, capture: CaptureId) -> CaptureDirectory {
        CaptureDirectory::new(&self.settings.data_dir, capture)
    }

    fn supervise_capture(
        &mut self,
        capture: CaptureId,
        last_state: RunnerState,
        control: ControlState,
        reserved_size: ByteSize,
        may_be_truncated: bool,
        launched: Option<os::LaunchedRunner>,
    ) {
        let (controls, control_receiver) = watch::channel(control);
        self.captures.insert(
            capture,
            SupervisedCapture { controls, reserved_size, may_be_truncated, log_size: 0 },
        );
        if last_state.is_settled() {
            return;
        }
        let events = self.events.clone();
        let on_progress = move |runner_state: &RunnerState| {
            drop(events.send(Event::Progress(capture, runner_state.clone().into())))
        };
        let directory = self.get_capture_directory(capture);
        let settled = supervisor_io::supervise_capture(
            directory,
            last_state,
            launched,
            control_receiver,
            on_progress,
        );
        self.spawn(async move {
            let runner_state = settled.await;
            metrics::counter!(super::metrics::ENDED_CAPTURES, "state" => runner_state.to_capture_state().as_str())
                .increment(1);
            let error = runner_state.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
            tracing::info!("capture {capture} {}, APM {}{error}", runner_state.to_capture_state(), runner_state.apm);
        });
    }

    fn list_reservations(&self) -> Vec<DiskReservation> {
        let to_reservation = |(&capture, supervised): (_, &SupervisedCapture)| DiskReservation {
            capture,
            reserved_size: (!supervised.controls.is_closed()).then_some(supervised.reserved_size),
        };
        self.captures.iter().map(to_reservation).collect()
    }
}

fn build_rejected_plan(admit_by: BootTime) -> Plan {
    Plan { limits: Limits { admit_by, ..Limits::default() }, ..Plan::default() }
}

impl HostIo for SystemHostIo {
    fn start_planning(&mut self, desired: &DesiredState) {
        let (capture, events) = (desired.capture, self.events.clone());
        if let Some(reason) =
            self.journal_errors.values().next().filter(|_| desired.start.recipe != RESTORE_APM)
        {
            let reason = format!(
                "{reason}; upgrade the worker, or undo that capture manually, delete its \
                 directory and restart the worker"
            );
            return drop(events.send(Event::Planned(capture, Err(reason))));
        }
        let (settings, desired, reservations) =
            (self.settings.clone(), desired.clone(), self.list_reservations());
        tokio::task::spawn_blocking(move || {
            // Every later start waits for this event, so it must be sent after a panic too.
            let plan_capture = || planning::plan_capture(&settings, desired, &reservations);
            let plan = match catch_unwind(AssertUnwindSafe(plan_capture)) {
                Ok(plan) => plan.map(Box::new).map_err(|reason| reason.0),
                Err(_) => {
                    Err("planning panicked, so nothing was changed; see the worker's log".into())
                }
            };
            let _ = events.send(Event::Planned(capture, plan));
        });
    }

    fn plan_restore(&mut self, app: Option<&str>) -> Result<Plan, String> {
        let plan = apm::plan_restore(&self.settings, app).map_err(|reason| reason.0);
        plan.inspect_err(|reason| tracing::error!("cannot undo a late `apm.off`: {reason}"))
    }

    fn remove_late_off(&mut self, capture: CaptureId) {
        switch_store::remove_late_off(&self.get_capture_directory(capture));
    }

    fn start_capture(
        &mut self,
        capture: CaptureId,
        plan: &Plan,
        control: &ControlState,
    ) -> Result<(), String> {
        let (directory, first_entry) = (
            self.get_capture_directory(capture),
            JournalEntry::without_runner(RunnerState::new(os::now())),
        );
        let journal = Journal::create(
            &directory,
            &JournalHeader::new(plan.clone(), control.clone()),
            &first_entry,
        );
        let journal = journal.map_err(|error| {
            format!("cannot write the journal, so nothing was changed: {error}")
        })?;
        let launched = runner::spawn(&directory, journal, RunnerMode::Start);
        let launched = launched
            .map_err(|error| format!("cannot start a runner, so nothing was changed: {error}"))?;
        tracing::info!("started capture {capture}");
        self.supervise_capture(
            capture,
            first_entry.runner_state,
            control.clone(),
            plan.limits.reserved_size,
            false,
            Some(launched),
        );
        Ok(())
    }

    fn persist_rejection(
        &mut self,
        capture: CaptureId,
        admit_by: BootTime,
        runner_state: &RunnerState,
    ) -> bool {
        tracing::info!(
            "capture {capture} will not start: {}",
            runner_state.error.as_deref().unwrap_or("it was stopped")
        );
        if self.journal_errors.contains_key(&capture) {
            return false;
        }
        let directory = self.get_capture_directory(capture);
        let header = JournalHeader::new(build_rejected_plan(admit_by), ControlState::default());
        let _ = fs::remove_file(directory.journal_path());
        let _ = Journal::create(
            &directory,
            &header,
            &JournalEntry::without_runner(runner_state.clone()),
        );
        // Even an empty directory prevents the next worker from admitting the capture.
        directory.path().exists()
    }

    fn send_control(&mut self, capture: CaptureId, control: &ControlState) {
        if let Some(supervised) = self.captures.get(&capture) {
            supervised.controls.send_replace(control.clone());
        }
    }

    fn start_upload(&mut self, capture: CaptureId) {
        let (uploader, directory, events) =
            (self.uploader.clone(), self.get_capture_directory(capture), self.events.clone());
        let may_be_truncated =
            self.captures.get(&capture).is_some_and(|supervised| supervised.may_be_truncated);
        self.spawn(async move {
            let on_blocked = |warning| drop(events.send(Event::UploadBlocked { capture, warning }));
            let error =
                uploader.upload_capture(capture, &directory, may_be_truncated, on_blocked).await;
            let _ = events.send(Event::Uploaded { capture, error });
        });
    }

    fn read_log(&mut self, capture: CaptureId, include_unchanged: bool) -> Option<String> {
        let directory = self.get_capture_directory(capture);
        let size = fs::metadata(directory.log_path()).ok()?.len();
        let previous_size = std::mem::replace(&mut self.captures.get_mut(&capture)?.log_size, size);
        (include_unchanged || size != previous_size).then(|| directory.read_log())
    }

    fn remove_capture(&mut self, capture: CaptureId) {
        self.captures.remove(&capture);
        let directory = self.get_capture_directory(capture);
        // Files that could be neither uploaded nor moved stay, and the next worker retries them.
        if !self.journal_errors.contains_key(&capture) && directory.remove_spool_if_empty() {
            backup::remove(&directory);
            let _ = fs::remove_file(directory.journal_path());
            let _ = fs::remove_dir_all(directory.path());
        }
    }

    fn get_host_info(&mut self) -> HostInfo {
        self.host_info_cache.get_host_info(&self.settings)
    }

    fn get_apm_report(&mut self) -> Option<ApmReport> {
        let per_app = self.settings.apm.as_ref()?.is_per_app();
        Some(ApmReport {
            per_app,
            switches: Vec::new(),
            hold: hold::read_reason(&self.settings.data_dir),
        })
    }

    fn send_report(&mut self, report: StatusReport) {
        // If the channel is full, the report is dropped and a later heartbeat repeats it.
        let _ = self.outgoing.try_send(Outgoing::Report(report));
    }
}
