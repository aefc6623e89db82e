//! Lists IIS's pools as apps that a job can target.

use std::{collections::BTreeMap, sync::Mutex};

use anyhow::Result;
use fleetcap_protocol::model::{App, ProcessId};

use super::appcmd::{self, Row};
use crate::os::{self, sanitize_name};

const POOL_DETAIL_KEY: &str = "pool";

static CACHED_POOLS: Mutex<Vec<App>> = Mutex::new(Vec::new());

/// Replaces the processes of each pool in `apps` with one app, because a pool has one APM switch
/// and is recycled as a unit.
pub fn add_pools(mut apps: Vec<App>) -> Vec<App> {
    if appcmd::get_program_path().exists() {
        let pools = describe_pools(&mut apps)
            .inspect_err(|error| tracing::warn!("cannot list IIS's pools: {error:#}"));
        let pools = pools.unwrap_or_default();
        CACHED_POOLS.lock().unwrap().clone_from(&pools);
        apps.extend(pools);
    }
    apps
}

/// Like [`add_pools`], but omits the pools that have no process in `apps`.
pub fn name_pool_processes(mut apps: Vec<App>) -> Vec<App> {
    if apps.iter().any(|app| app.name.eq_ignore_ascii_case("w3wp")) {
        apps = add_pools(apps);
        apps.retain(|app| app.process != ProcessId::NONE);
    }
    apps
}

pub fn get_cached_pools() -> Vec<App> {
    CACHED_POOLS.lock().unwrap().clone()
}

pub fn is_pool(app: &App) -> bool {
    app.details.contains_key(POOL_DETAIL_KEY)
}

pub fn find_pool(apps: Vec<App>, name: &str) -> Option<App> {
    let is_current = |app: &App| app.process == ProcessId::NONE || os::is_alive(app.process);
    apps.into_iter().find(|app| is_pool(app) && app.name == name && is_current(app))
}

fn describe_pools(processes: &mut Vec<App>) -> Result<Vec<App>> {
    let (pools, sites) = (appcmd::list_objects(&["apppool"])?, appcmd::list_objects(&["app"])?);
    // This fails while IIS is stopped.
    let workers = appcmd::list_objects(&["wp"]).unwrap_or_default();
    let describe_pool = |pool: &Row| {
        let name = pool.get("APPPOOL.NAME")?;
        let list_pool_values = |rows: &[Row], key: &str| -> Vec<String> {
            let rows = rows.iter().filter(|row| row.get("APPPOOL.NAME") == Some(name));
            rows.filter_map(|row| Some(sanitize_name(row.get(key)?.trim_end_matches('/'))))
                .collect()
        };
        let (mut aliases, pids) =
            (list_pool_values(&sites, "APP.NAME"), list_pool_values(&workers, "WP.NAME"));
        let pool_processes: Vec<App> =
            processes.extract_if(.., |app| pids.contains(&app.process.pid.to_string())).collect();
        // During a recycle, the newest process is the one that keeps running.
        let newest = pool_processes.into_iter().max_by_key(|app| app.process.started);
        let mut details: BTreeMap<_, _> =
            newest.iter().flat_map(|app| app.details.clone()).collect();
        let state = pool.get("state").map_or("unknown".into(), |state| state.to_lowercase());
        details.insert(POOL_DETAIL_KEY.into(), state);
        details.extend(
            (!aliases.is_empty()).then(|| ("apps".into(), sanitize_name(&aliases.join(", ")))),
        );
        details.extend((pids.len() > 1).then(|| ("pids".into(), sanitize_name(&pids.join(", ")))));
        aliases.push("w3wp".into());
        let (process, runtime) =
            newest.map_or((ProcessId::NONE, None), |app| (app.process, app.runtime));
        Some(App { aliases, runtime, details, ..App::new(sanitize_name(name), process) })
    };
    Ok(pools.iter().filter_map(describe_pool).collect())
}
