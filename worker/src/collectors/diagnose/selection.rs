//! Selects the processes that a capture of several processes examines.
//!
//! Invariant: only processes that the host's `apps` policy allows are selected.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, ensure};
use fleetcap_protocol::model::{App, ProcessId};

use crate::{
    collectors::{StepContext, observer::Observer, processes::ProcessTable},
    host::{apps::remove_descendants, usage::UsageSampler},
    os::{ProcessStat, inspect::is_listening},
};

/// Finding a process's listening sockets reads all of its descriptors, so few are checked.
const MAX_LISTENER_CHECKS: usize = 48;
const MAX_LISTENER_CHECK_TIME: Duration = Duration::from_millis(500);

pub struct Selection {
    /// The processes that get runtime collectors and thread dumps.
    pub apps: Vec<App>,
    /// The matches of `--app` that descend from no other match. `None` without `--app`.
    pub roots: Option<Vec<App>>,
    omitted_count: usize,
}

impl Selection {
    /// Selects at most `max_count` processes.
    pub async fn select_processes(step: &StepContext, max_count: usize) -> Result<Self> {
        let table = ProcessTable::read(&step.app_policy);
        let Some(filter) = &step.app_filter else {
            let mut candidates = rank_candidates(table.iter_allowed()).await;
            candidates.retain(|candidate| candidate.compute_score() > 0.0);
            return Ok(Self::from_ranked(candidates.into_iter().map(|c| c.app), None, max_count));
        };
        let matches = table.iter_allowed().filter(|(_, app)| filter.matches(app));
        let mut roots: Vec<App> = matches.map(|(_, app)| app.clone()).collect();
        remove_descendants(&mut roots);
        ensure!(
            !roots.is_empty(),
            "no running app that this host allows matches `{filter}`; `fleetcap apps` lists them"
        );
        let root_ids: BTreeSet<ProcessId> = roots.iter().map(|app| app.process).collect();
        let is_member = |(stat, _): &(&ProcessStat, &App)| {
            table.iter_ancestors(stat.id.pid).any(|ancestor| root_ids.contains(&ancestor))
        };
        let members: Vec<_> = table.iter_allowed().filter(is_member).collect();
        let apps: Vec<App> = if members.len() <= max_count {
            members.into_iter().map(|(_, app)| app.clone()).collect()
        } else {
            rank_candidates(members.into_iter()).await.into_iter().map(|c| c.app).collect()
        };
        Ok(Self::from_ranked(apps.into_iter(), Some(roots), max_count))
    }

    fn from_ranked(
        apps: impl ExactSizeIterator<Item = App>,
        roots: Option<Vec<App>>,
        max_count: usize,
    ) -> Self {
        let omitted_count = apps.len().saturating_sub(max_count);
        Self { apps: apps.take(max_count).collect(), roots, omitted_count }
    }

    /// Without `--app`, descendants are not observed: a selected `sshd` or `init` has too many.
    pub fn create_observer(&self, step: &StepContext) -> Result<Observer> {
        let mut observer = Observer::new(step)?;
        self.roots.as_ref().unwrap_or(&self.apps).iter().for_each(|app| observer.add_root(app));
        if self.omitted_count > 0 {
            let (count, total) = (self.apps.len(), self.apps.len() + self.omitted_count);
            observer.create_sink().add_unavailable(
                None,
                "thread stacks and runtime events of the least active processes",
                format!("only {count} of {total} processes are examined; narrow --app"),
            );
        }
        Ok(if self.roots.is_some() { observer.with_descendants() } else { observer })
    }
}

struct Candidate {
    app: App,
    cpu_cores: f64,
    resident_bytes: u64,
    thread_count: u64,
    is_listening: bool,
}

impl Candidate {
    /// Returns 0 for a process that is unlikely to be a service, or to affect one. A server that
    /// hangs uses no CPU, so each other signal counts as much as a quarter of a core.
    fn compute_score(&self) -> f64 {
        const MIN_CPU_CORES: f64 = 0.02;
        const MIN_RESIDENT_GIB: f64 = 0.1;
        let resident_gib = self.resident_bytes as f64 / f64::from(1 << 30);
        let signals = [
            (self.cpu_cores >= MIN_CPU_CORES, 4.0 * self.cpu_cores),
            (self.app.runtime.is_some(), 1.0),
            (self.is_listening, 1.0),
            (resident_gib >= MIN_RESIDENT_GIB, resident_gib.min(1.0)),
            (self.thread_count > 1, 0.1),
        ];
        signals.iter().filter(|(is_present, _)| *is_present).map(|(_, score)| score).sum()
    }
}

/// Returns the processes that are still alive, highest score first.
async fn rank_candidates<'a>(
    processes: impl Iterator<Item = (&'a ProcessStat, &'a App)>,
) -> Vec<Candidate> {
    let mut processes: Vec<_> = processes
        .filter_map(|(stat, app)| Some((UsageSampler::start(stat.id)?, stat, app)))
        .collect();
    processes.sort_by_key(|(sampler, ..)| std::cmp::Reverse(sampler.get_resident_bytes()));
    let started_at = tokio::time::Instant::now();
    let listeners: BTreeSet<ProcessId> = processes
        .iter()
        .map(|(_, stat, _)| stat.id)
        .take(MAX_LISTENER_CHECKS)
        .take_while(|_| started_at.elapsed() < MAX_LISTENER_CHECK_TIME)
        .filter(|process| is_listening(process.pid))
        .collect();
    tokio::time::sleep_until(started_at + UsageSampler::INTERVAL).await;
    let to_candidate = |(sampler, stat, app): (UsageSampler, &ProcessStat, &App)| {
        Some(Candidate {
            app: app.clone(),
            cpu_cores: sampler.measure_cpu_cores()?,
            resident_bytes: sampler.get_resident_bytes().unwrap_or(0),
            thread_count: stat.thread_count,
            is_listening: listeners.contains(&stat.id) || is_iis_pool(app),
        })
    };
    let mut candidates: Vec<_> = processes.into_iter().filter_map(to_candidate).collect();
    candidates.sort_by(|a, b| b.compute_score().total_cmp(&a.compute_score()));
    candidates
}

/// HTTP.sys listens on behalf of a pool.
#[cfg_attr(not(windows), expect(unused_variables))]
fn is_iis_pool(app: &App) -> bool {
    cfg_select! {
        windows => crate::iis::pools::is_pool(app),
        _ => false,
    }
}
