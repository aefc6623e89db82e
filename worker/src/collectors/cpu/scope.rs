//! Decides which processes are sampled.
//!
//! Invariant: a process is sampled only if the job targets it or the host's `apps` policy allows it.
//! A target that executes another program is subject to the policy again.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use fleetcap_protocol::model::{App, ProcessId};
use fleetcap_sampler::{ProcessInspector, ProcessOrigin};
use parking_lot::Mutex;

use crate::{
    capture::app_policy::AppPolicy,
    collectors::processes::{ProcessTable, find_allowed_app},
    host::apps,
    os::{self, ProcessStat, sanitize_name},
};

pub enum Scope {
    Process(ProcessId),
    /// These processes and their descendants, including those that outlive their parents.
    Trees(Vec<ProcessId>),
    Host,
}

pub struct ScopeInspector {
    scope: Scope,
    policy: AppPolicy,
    state: Mutex<State>,
}

struct State {
    table: ProcessTable,
    /// The targets that have not executed another program, with their status at the start.
    targets: BTreeMap<ProcessId, (ProcessStat, App)>,
    /// The latest listing, and the processes that were identified since.
    members: BTreeMap<u32, App>,
    /// The processes that are listed first, like the targets.
    priority_processes: BTreeSet<ProcessId>,
}

impl ScopeInspector {
    pub fn new(scope: Scope, policy: &AppPolicy) -> Self {
        let roots = match &scope {
            Scope::Process(process) => std::slice::from_ref(process),
            Scope::Trees(roots) => roots,
            Scope::Host => &[],
        };
        let describe_target = |root: &ProcessId| {
            let app = apps::describe_process(root.pid).filter(|app| app.process == *root)?;
            Some((*root, (ProcessStat::read(root.pid)?, app)))
        };
        let targets: BTreeMap<_, _> = roots.iter().filter_map(describe_target).collect();
        let members = targets.values().map(|(_, app)| (app.process.pid, app.clone())).collect();
        let (table, priority_processes) =
            (ProcessTable::new(policy), targets.keys().copied().collect());
        let state = Mutex::new(State { table, targets, members, priority_processes });
        Self { scope, policy: policy.clone(), state }
    }

    pub fn add_priority_apps(&self, apps: &[App]) {
        self.state.lock().priority_processes.extend(apps.iter().map(|app| app.process));
    }

    pub fn have_all_processes_exited(&self) -> bool {
        match &self.scope {
            Scope::Process(process) => !os::is_alive(*process),
            Scope::Trees(roots) => {
                !roots.iter().any(|&root| os::is_alive(root)) && self.list_processes().is_empty()
            }
            Scope::Host => false,
        }
    }

    fn list_allowed_apps(&self, state: &mut State) -> Vec<App> {
        let State { table, members, targets, .. } = state;
        let roots = match &self.scope {
            Scope::Process(process) if targets.contains_key(process) => return Vec::new(),
            Scope::Process(process) => {
                let app = find_allowed_app(&self.policy, process.pid);
                return app.filter(|app| app.process == *process).into_iter().collect();
            }
            Scope::Trees(roots) => Some(roots),
            Scope::Host => None,
        };
        table.refresh();
        let is_root = |process: ProcessId| {
            roots.is_none_or(|roots| roots.contains(&process))
                || members.get(&process.pid).is_some_and(|app| app.process == process)
        };
        let pids: BTreeSet<u32> =
            table.iter_pids().filter(|&pid| table.iter_ancestors(pid).any(is_root)).collect();
        table.inspect(|stat| pids.contains(&stat.id.pid));
        let allowed = table.iter_allowed().filter(|(stat, _)| pids.contains(&stat.id.pid));
        allowed.map(|(_, app)| app.clone()).collect()
    }
}

impl ProcessInspector for ScopeInspector {
    fn list_processes(&self) -> Vec<(u32, String)> {
        let mut state = self.state.lock();
        state.targets.retain(|process, (initial_stat, _)| {
            ProcessStat::read(process.pid).is_some_and(|stat| stat.is_same_program(initial_stat))
        });
        let allowed_apps = self.list_allowed_apps(&mut state);
        let apps =
            allowed_apps.into_iter().chain(state.targets.values().map(|(_, app)| app.clone()));
        state.members = apps.map(|app| (app.process.pid, app)).collect();
        let cpu_ticks: BTreeMap<u32, u64> =
            state.table.iter().map(|(stat, _)| (stat.id.pid, stat.cpu_ticks)).collect();
        let mut members: Vec<&App> = state.members.values().collect();
        members.sort_by_key(|app| {
            let has_priority = state.priority_processes.contains(&app.process);
            Reverse((has_priority, cpu_ticks.get(&app.process.pid).copied()))
        });
        members.into_iter().map(|app| (app.process.pid, app.name.clone())).collect()
    }

    fn identify_process(
        &self,
        pid: u32,
        origin: &ProcessOrigin,
        parent_pid: u32,
    ) -> Option<String> {
        if matches!(self.scope, Scope::Process(process) if process.pid != pid) {
            return None;
        }
        let mut state = self.state.lock();
        if let (ProcessOrigin::Fork(_), Some(stat)) = (origin, ProcessStat::read(pid)) {
            let target = state.targets.get(&stat.id);
            let target = target.filter(|(initial_stat, _)| initial_stat.is_same_program(&stat));
            let app = target.map(|(_, app)| app).or(state.table.find_unchanged_app(&stat));
            if let Some(app) = app {
                return Some(app.name.clone());
            }
        }
        state.targets.retain(|process, _| process.pid != pid);
        state.table.invalidate_access(pid);
        if let Some(app) = find_allowed_app(&self.policy, pid) {
            let name = app.name.clone();
            state.members.insert(pid, app);
            return Some(name);
        }
        if os::find_process_id(pid).is_some() {
            return None;
        }
        let parent = apps::describe_process(parent_pid);
        let parent = parent.as_ref().or(state.members.get(&parent_pid));
        let app = describe_exited_process(pid, origin, parent);
        self.policy.is_allowed(&app).then_some(app.name)
    }
}

/// A process inherits its container and its service. A fork also has the names of its program.
fn describe_exited_process(pid: u32, origin: &ProcessOrigin, parent: Option<&App>) -> App {
    let (ProcessOrigin::Fork(name) | ProcessOrigin::Exec(name)) = origin;
    let list_inherited_aliases = |parent: &App| {
        let is_inherited = |alias: &&String| {
            (matches!(origin, ProcessOrigin::Fork(_)) && *name == parent.name)
                || ["container", "container_id", "pod"]
                    .iter()
                    .any(|&key| parent.details.get(key) == Some(alias))
                || alias.ends_with(".service")
                || parent.aliases.contains(&format!("{alias}.service"))
        };
        parent.aliases.iter().filter(is_inherited).cloned().collect()
    };
    App {
        aliases: parent.map(list_inherited_aliases).unwrap_or_default(),
        ..App::new(sanitize_name(name), ProcessId { pid, started: 0 })
    }
}
