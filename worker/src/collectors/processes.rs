//! Lists the host's processes, and applies the host's `apps` policy to them.
//!
//! Invariant: only an allowed process has an [`App`], so no caller can name another one.

use std::collections::BTreeMap;

use fleetcap_protocol::model::{App, ProcessId};

use crate::{capture::app_policy::AppPolicy, host::apps, os::ProcessStat};

const OWN_APP_NAMES: [&str; 2] = ["fleetcap", "fleetcap-worker"];

pub enum ProcessAccess {
    Allowed(App),
    Excluded,
    /// A process of fleetcap, or a tool that this collector started.
    Own,
}

impl ProcessAccess {
    fn from_app(policy: &AppPolicy, app: App) -> Self {
        if OWN_APP_NAMES.contains(&app.name.as_str()) {
            Self::Own
        } else if policy.is_allowed(&app) {
            Self::Allowed(app)
        } else {
            Self::Excluded
        }
    }

    pub fn get_app(&self) -> Option<&App> {
        match self {
            Self::Allowed(app) => Some(app),
            Self::Excluded | Self::Own => None,
        }
    }
}

/// The live processes at the time of the last refresh.
pub struct ProcessTable {
    policy: AppPolicy,
    stats: BTreeMap<u32, ProcessStat>,
    access_by_pid: BTreeMap<u32, ProcessAccess>,
}

impl ProcessTable {
    /// Creates an empty table.
    pub fn new(policy: &AppPolicy) -> Self {
        Self { policy: policy.clone(), stats: BTreeMap::new(), access_by_pid: BTreeMap::new() }
    }

    /// Creates a table in which every process has been inspected.
    pub fn read(policy: &AppPolicy) -> Self {
        let mut table = Self::new(policy);
        table.refresh();
        table.inspect(|_| true);
        table
    }

    /// Lists the processes again. One that has executed another program needs a new inspection.
    pub fn refresh(&mut self) {
        let stats = ProcessStat::list_all().map(|stat| (stat.id.pid, stat)).collect();
        let previous_stats = std::mem::replace(&mut self.stats, stats);
        self.access_by_pid.retain(|pid, _| {
            let stats = self.stats.get(pid).zip(previous_stats.get(pid));
            stats.is_some_and(|(stat, previous)| stat.is_same_program(previous))
        });
    }

    /// Applies the policy to the processes that satisfy `filter`, and have not been inspected yet.
    pub fn inspect(&mut self, filter: impl Fn(&ProcessStat) -> bool) {
        let mut pending_stats = Vec::new();
        for (&pid, stat) in &self.stats {
            if self.access_by_pid.contains_key(&pid) || !filter(stat) {
                continue;
            }
            if self.iter_ancestors(pid).any(|ancestor| ancestor.pid == std::process::id()) {
                self.access_by_pid.insert(pid, ProcessAccess::Own);
            } else {
                pending_stats.push(stat.clone());
            }
        }
        for app in apps::describe_processes(pending_stats) {
            self.access_by_pid.insert(app.process.pid, ProcessAccess::from_app(&self.policy, app));
        }
    }

    /// Makes `inspect` apply the policy to `pid` again. `refresh` misses an exec that keeps
    /// `comm` and, without address randomization, the addresses.
    #[cfg(target_os = "linux")]
    pub fn invalidate_access(&mut self, pid: u32) {
        self.access_by_pid.remove(&pid);
    }

    /// Iterates over the inspected processes, in pid order.
    pub fn iter(&self) -> impl Iterator<Item = (&ProcessStat, &ProcessAccess)> {
        self.access_by_pid.iter().map(|(pid, access)| (&self.stats[pid], access))
    }

    pub fn iter_allowed(&self) -> impl Iterator<Item = (&ProcessStat, &App)> {
        self.iter().filter_map(|(stat, access)| Some((stat, access.get_app()?)))
    }

    /// Returns the app of `stat`, if it was allowed and has executed no program since.
    #[cfg(target_os = "linux")]
    pub fn find_unchanged_app(&self, stat: &ProcessStat) -> Option<&App> {
        self.stats.get(&stat.id.pid).filter(|previous| previous.is_same_program(stat))?;
        self.access_by_pid.get(&stat.id.pid)?.get_app()
    }

    pub fn iter_pids(&self) -> impl Iterator<Item = u32> {
        self.stats.keys().copied()
    }

    /// Iterates over the process `pid`, its parent, and so on.
    pub fn iter_ancestors(&self, pid: u32) -> impl Iterator<Item = ProcessId> {
        apps::iter_ancestors(&self.stats, pid)
    }
}

pub fn find_allowed_app(policy: &AppPolicy, pid: u32) -> Option<App> {
    ProcessAccess::from_app(policy, apps::describe_process(pid)?).get_app().cloned()
}
