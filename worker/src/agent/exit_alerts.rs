//! Watches the apps of the thresholds that have `on_exit`, and lists their recent exits.
//!
//! Invariant: an exit stays listed until the controller has received it.

use std::collections::{BTreeSet, VecDeque};

use fleetcap_protocol::{
    api::{ExitCause, ThresholdViolation},
    model::{App, BootTime, DurationMs, ProcessId, Timestamp},
    observations::ProcessExit,
};
use tokio::task::JoinSet;

use crate::{
    host::exit::is_worker_failure,
    os::{self, ProcessStat, inspect::ExitMonitor},
    settings::Threshold,
};

/// How long an alert fires after the controller has received it.
const ALERT_DURATION: DurationMs = DurationMs::from_secs(300);
/// An app that crashes repeatedly must not displace the host's other alerts.
const MAX_LISTED_EXITS: usize = 10;
/// Each watched process needs two file descriptors.
const MAX_WATCHED_PROCESSES: usize = 256;

#[derive(Default)]
pub struct ExitAlerts {
    watched: BTreeSet<ProcessId>,
    tasks: JoinSet<(ProcessId, Vec<ThresholdViolation>)>,
    /// Oldest first, each with the time at which the controller received it.
    exits: VecDeque<(ThresholdViolation, Option<BootTime>)>,
}

impl ExitAlerts {
    /// Starts to watch the new processes in `apps`, which must be allowed.
    pub fn watch_apps(&mut self, thresholds: &[Threshold], apps: &[App]) {
        let list_matching = |app| {
            thresholds
                .iter()
                .filter(move |threshold| threshold.on_exit && threshold.app.matches(app))
        };
        // An idle IIS pool has no process.
        for app in apps.iter().filter(|app| app.process != ProcessId::NONE) {
            if list_matching(app).next().is_none()
                || self.watched.len() >= MAX_WATCHED_PROCESSES
                || !self.watched.insert(app.process)
            {
                continue;
            }
            let parent_pid = ProcessStat::read(app.process.pid).map(|stat| stat.parent_pid);
            let parent = apps.iter().find(|parent| Some(parent.process.pid) == parent_pid);
            let is_worker = parent.is_some_and(|parent| parent.name == app.name);
            let names: Vec<String> =
                list_matching(app).map(|threshold| threshold.name.clone()).collect();
            let (monitor, app) = (ExitMonitor::new(app.process), app.clone());
            self.tasks.spawn(async move {
                let exit = monitor.wait_for_exit().await;
                let names = names.into_iter().filter(|_| !is_worker || is_worker_failure(&exit));
                (app.process, names.map(|name| build_violation(name, &app, &exit)).collect())
            });
        }
    }

    /// Waits until a watched process has exited. This method is cancel safe.
    pub async fn wait_for_exit(&mut self) {
        let Some(Ok((process, violations))) = self.tasks.join_next().await else {
            return std::future::pending().await;
        };
        self.watched.remove(&process);
        self.exits.extend(violations.into_iter().map(|violation| (violation, None)));
        self.exits.drain(..self.exits.len().saturating_sub(MAX_LISTED_EXITS));
    }

    pub fn list_violations(&mut self) -> impl Iterator<Item = ThresholdViolation> {
        let now = os::now();
        self.exits
            .retain(|(_, reported_at)| reported_at.is_none_or(|at| now < at + ALERT_DURATION));
        self.exits.iter().map(|(violation, _)| violation.clone())
    }

    pub fn mark_reported(&mut self) {
        for (_, reported_at) in &mut self.exits {
            reported_at.get_or_insert_with(os::now);
        }
    }
}

fn build_violation(threshold: String, app: &App, exit: &ProcessExit) -> ThresholdViolation {
    let (cause, description) = match (exit.code, exit.signal) {
        _ if exit.is_oom_kill => (ExitCause::OomKill, "was killed by the OOM killer".to_owned()),
        (Some(code), _) => (ExitCause::Failure, format!("exited with code {code}")),
        (_, Some(signal)) => (ExitCause::Failure, format!("was terminated by signal {signal}")),
        (None, None) => (ExitCause::Unknown, "exited with an unknown status".to_owned()),
    };
    let is_stop = exit.code == Some(0) || exit.is_termination_request();
    ThresholdViolation {
        threshold,
        app: app.name.clone(),
        pid: app.process.pid,
        since: Timestamp(exit.time_ms),
        summary: format!("{} {description}", app.name),
        exit_cause: Some(if is_stop { ExitCause::Stop } else { cause }),
    }
}
