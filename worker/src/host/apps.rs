//! Finds the apps that can be traced.
//!
//! Invariant: the entry point's name is the only part of a command line that leaves this module.
//! Invariant: a title that a process gave itself is matched, and never listed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

use fleetcap_protocol::model::{App, ProcessId};

use super::entry_point::find_entry_point_names;
use crate::os::{
    ProcessStat,
    inspect::{ContainerResolver, ProgramInfo, UserDatabase},
    sanitize_name,
};

/// The process ID, name and thread count. A process is inspected again when its key changes, as it
/// does when the process executes another program or its runtime starts.
type CacheKey = (ProcessId, String, u64);

/// The name of a process whose executable cannot be read, and whose `comm` may be a title.
const UNKNOWN_NAME: &str = "unknown";

static SCAN_LOCK: Mutex<()> = Mutex::new(());
static APP_CACHE: Mutex<BTreeMap<CacheKey, App>> = Mutex::new(BTreeMap::new());

/// Returns every live user-space process in pid order, followed by the IIS application pools.
pub fn list_apps() -> Vec<App> {
    let apps = list_processes();
    #[cfg(windows)]
    let apps = crate::iis::pools::add_pools(apps);
    apps
}

/// Inspects the processes in `stats` again, and removes their entries from the cache.
pub fn describe_processes(stats: Vec<ProcessStat>) -> Vec<App> {
    let _scan_guard = SCAN_LOCK.lock().unwrap();
    let keys: Vec<CacheKey> = stats.iter().map(get_cache_key).collect();
    let placeholders = stats.iter().map(|stat| (get_cache_key(stat), build_placeholder_app(stat)));
    APP_CACHE.lock().unwrap().extend(placeholders);
    inspect_processes(stats);
    let apps = keys.iter().filter_map(|key| APP_CACHE.lock().unwrap().remove(key)).collect();
    #[cfg(windows)]
    let apps = crate::iis::pools::name_pool_processes(apps);
    apps
}

pub fn describe_process(pid: u32) -> Option<App> {
    describe_processes(vec![ProcessStat::read(pid)?]).pop()
}

fn list_processes() -> Vec<App> {
    let _scan_guard = SCAN_LOCK.lock().unwrap();
    let mut cached = APP_CACHE.lock().unwrap();
    let (mut previous_cache, mut uncached) = (std::mem::take(&mut *cached), Vec::new());
    for stat in ProcessStat::list_all() {
        let app = previous_cache.remove(&get_cache_key(&stat)).unwrap_or_else(|| {
            uncached.push(stat.clone());
            build_placeholder_app(&stat)
        });
        cached.insert(get_cache_key(&stat), app);
    }
    drop(cached);
    inspect_processes(uncached);
    APP_CACHE.lock().unwrap().values().cloned().collect()
}

/// Finds the live process of `app`. This is usually a cache hit: the job has just listed it.
pub fn find_live_app(app: &App) -> Option<App> {
    #[cfg(windows)]
    if crate::iis::pools::is_pool(app) {
        let find = |apps: Vec<App>| crate::iis::pools::find_pool(apps, &app.name);
        return find(crate::iis::pools::get_cached_pools()).or_else(|| find(list_apps()));
    }
    let process = app.process;
    let stat = ProcessStat::read(process.pid).filter(|stat| stat.id == process)?;
    let cached = APP_CACHE.lock().unwrap().get(&get_cache_key(&stat)).cloned();
    // A concurrent listing may not have inspected it yet.
    let cached = cached.filter(|app| app.name != UNKNOWN_NAME);
    cached.or_else(|| list_processes().into_iter().find(|app| app.process == process))
}

/// Removes each app whose process descends from that of another app in `apps`.
pub fn remove_descendants(apps: &mut Vec<App>) {
    let stats = ProcessStat::list_all().map(|stat| (stat.id.pid, stat)).collect();
    let processes: BTreeSet<ProcessId> = apps.iter().map(|app| app.process).collect();
    apps.retain(|app| {
        !iter_ancestors(&stats, app.process.pid)
            .skip(1)
            .any(|ancestor| processes.contains(&ancestor))
    });
}

/// Iterates over the process `pid`, its parent, and so on. The keys of `stats` are pids.
pub fn iter_ancestors(
    stats: &BTreeMap<u32, ProcessStat>,
    pid: u32,
) -> impl Iterator<Item = ProcessId> {
    // Windows keeps the pid of a parent that has exited, and a later process may reuse it.
    let get_parent = |child: &&ProcessStat| {
        stats.get(&child.parent_pid).filter(|parent| parent.id.started <= child.id.started)
    };
    std::iter::successors(stats.get(&pid), get_parent).take(stats.len()).map(|stat| stat.id)
}

fn get_cache_key(stat: &ProcessStat) -> CacheKey {
    (stat.id, stat.name.clone(), stat.thread_count)
}

/// Inspecting a process blocks while it is stuck in the kernel, as on a dead NFS mount. Such a
/// process keeps its placeholder entry and one blocked thread, and a new thread inspects the rest.
fn inspect_processes(processes: Vec<ProcessStat>) {
    const INSPECTION_TIMEOUT: Duration = Duration::from_secs(2);
    let pending = Arc::new(Mutex::new(processes));
    while !pending.lock().unwrap().is_empty() {
        let (pending, (done_sender, done_receiver)) = (pending.clone(), mpsc::channel::<()>());
        let inspect_pending = move || {
            let _done_sender = done_sender;
            let (users, containers) = (UserDatabase::read(), ContainerResolver::read());
            for stat in std::iter::from_fn(|| pending.lock().unwrap().pop()) {
                let app = inspect_process(&stat, &users, &containers);
                APP_CACHE
                    .lock()
                    .unwrap()
                    .entry(get_cache_key(&stat))
                    .and_modify(|entry| *entry = app);
            }
        };
        if thread::Builder::new().spawn(inspect_pending).is_err() {
            return;
        }
        let _ = done_receiver.recv_timeout(INSPECTION_TIMEOUT);
    }
}

fn build_placeholder_app(stat: &ProcessStat) -> App {
    App { titles: get_title_names(&stat.name), ..App::new(UNKNOWN_NAME.to_owned(), stat.id) }
}

fn inspect_process(
    stat: &ProcessStat,
    users: &UserDatabase,
    containers: &ContainerResolver,
) -> App {
    let program = ProgramInfo::from_stat(stat);
    let executable = program.executable.as_deref();
    let interpreter = executable.or(program.name.as_deref()).unwrap_or_default();
    let entry_names = find_entry_point_names(interpreter, &program.arguments);
    let name = sanitize_name(match (executable, &entry_names[..]) {
        (Some("dotnet"), &[_, assembly]) => assembly,
        _ => program.name.as_deref().or(executable).unwrap_or(UNKNOWN_NAME),
    });
    let container = containers.find_by_pid(stat.id.pid).unwrap_or_default();
    let short_id = container.id.get(..12);
    // A container's cgroup may be below the service of its engine.
    let unit = program.systemd_unit.as_deref().filter(|_| short_id.is_none());
    let aliases = [
        program.name.as_deref(),
        executable,
        unit,
        unit.and_then(|unit| unit.strip_suffix(".service")),
        container.name.as_deref(),
        container.pod.as_deref(),
        short_id,
    ];
    let aliases: BTreeSet<String> =
        aliases.into_iter().flatten().chain(entry_names).map(sanitize_name).collect();
    let user = users.find_process_owner(stat.id.pid);
    let details = [
        ("user", user.as_deref()),
        ("container", container.name.as_deref().or(short_id)),
        ("container_id", short_id),
        ("pod", container.pod.as_deref()),
        ("namespace", container.namespace.as_deref()),
    ];
    let details =
        details.into_iter().filter_map(|(key, value)| Some((key.into(), sanitize_name(value?))));
    App {
        aliases: aliases.into_iter().filter(|alias| *alias != name).collect(),
        titles: program.titles.iter().flat_map(|title| get_title_names(title)).collect(),
        runtime: program.runtime,
        details: details.collect(),
        ..App::new(name, stat.id)
    }
}

/// What `--app` matches of a title: its first word, and its words before the first option or URL.
/// A glob that matched the rest could reveal it one character at a time.
fn get_title_names(title: &str) -> Vec<String> {
    let is_plain =
        |word: &&str| !word.starts_with('-') && !word.contains('=') && !word.contains("://");
    let words: Vec<&str> = title.split_whitespace().take_while(is_plain).collect();
    let Some(first_word) = words.first() else { return Vec::new() };
    vec![sanitize_name(first_word.trim_end_matches(':')), sanitize_name(&words.join(" "))]
}
