//! Handlers for the controller's queries about this host: its host info, recipes and apps.

use std::time::SystemTime;

use fleetcap_common::setup::VERSION;
use fleetcap_protocol::{
    model::{AppGlob, Digest},
    wire::{HostInfo, QueryResult},
};

use crate::{
    host::{apps, usage::measure_usage},
    os, recipe,
    settings::Settings,
};

const MAX_APP_COUNT: usize = 1000;
const MAX_ADDRESS_COUNT: usize = 16;

/// Caches the host info, whose catalog digest is recomputed only when a recipe file has changed.
pub struct HostInfoCache {
    host_info: HostInfo,
    recipe_files: Vec<(std::ffi::OsString, u64, Option<SystemTime>)>,
}

impl HostInfoCache {
    pub fn new(settings: &Settings) -> Self {
        let addresses = os::list_host_addresses()
            .into_iter()
            .take(MAX_ADDRESS_COUNT)
            .map(|address| address.to_string());
        let recipe_files = list_recipe_files(settings);
        let host_info = HostInfo {
            failed_undos: Vec::new(),
            version: VERSION.to_owned(),
            os: std::env::consts::OS.to_owned(),
            labels: settings.labels.clone(),
            addresses: [os::get_host_name().to_lowercase()].into_iter().chain(addresses).collect(),
            catalog: serialize_catalog(settings).0,
        };
        Self { host_info, recipe_files }
    }

    pub fn get_host_info(&mut self, settings: &Settings) -> HostInfo {
        if self.recipe_files != list_recipe_files(settings) {
            *self = Self::new(settings);
        }
        self.host_info.clone()
    }
}

fn list_recipe_files(settings: &Settings) -> Vec<(std::ffi::OsString, u64, Option<SystemTime>)> {
    let entries = std::fs::read_dir(&settings.recipes_dir).into_iter().flatten().flatten();
    let describe_file = |entry: std::fs::DirEntry| {
        // Follows symlinks, which a mounted ConfigMap uses.
        let metadata = std::fs::metadata(entry.path()).ok()?;
        Some((entry.file_name(), metadata.len(), metadata.modified().ok()))
    };
    entries.filter_map(describe_file).collect()
}

fn serialize_catalog(settings: &Settings) -> (Digest, String) {
    let json =
        serde_json::to_string(&recipe::build_catalog(settings)).expect("a catalog is plain data");
    (Digest::from_content(json.as_bytes()), json)
}

pub fn query_catalog(settings: &Settings, known_digest: Option<Digest>) -> QueryResult {
    let (digest, json) = serialize_catalog(settings);
    QueryResult::Catalog { digest, json: (known_digest != Some(digest)).then_some(json) }
}

pub fn query_apps(
    settings: &Settings,
    matching: Option<&AppGlob>,
    roots_only: bool,
    with_usage: bool,
) -> QueryResult {
    let mut apps = apps::list_apps();
    apps.retain(|app| {
        settings.is_app_allowed(app) && matching.is_none_or(|glob| glob.matches(app))
    });
    if roots_only {
        apps::remove_descendants(&mut apps);
    }
    // Apps with a known runtime are the likeliest targets, so they are the last to be omitted.
    apps.sort_by_key(|app| app.runtime.is_none());
    let omitted = apps.len().saturating_sub(MAX_APP_COUNT);
    apps.truncate(MAX_APP_COUNT);
    if with_usage {
        measure_usage(&mut apps);
    }
    QueryResult::Apps { apps, omitted }
}
