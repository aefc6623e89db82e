//! Shared support for tests of the built binaries: a [`Fleet`] of real processes on loopback.
//!
//! ```ignore
//! let Some(fleet) = Fleet::start() else { return }; // Skipped without redis-server.
//! let host = fleet.build_host("web-1").with_config("labels.role = 'web'").start();
//! let job = fleet.build_cli("capture trace --on role=web --for 0s --yes").run_json();
//! assert_eq!(job["captures"][0]["apm"], "restored");
//! assert!(host.is_apm_on());
//! ```
//!
//! Every worker sees every process on this machine, and tests run concurrently. Give each app a
//! name that no other test uses, or restrict the workers with the `apps` config key.

#![cfg(target_os = "linux")]

mod cli;
mod fleet;
mod host;
mod net;
mod postgres;
mod process;
mod proxy;
mod shop;
mod tools;

use std::{
    fs,
    path::Path,
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

pub use cli::{Cli, Output, RunningCommand};
pub use fleet::{Fleet, FleetBuilder, Sandbox};
use fleetcap_protocol::model::Digest;
pub use host::{Host, HostBuilder, StepRun, TRACE_RECIPE};
pub use net::{Port, http_get};
pub use postgres::Postgres;
pub use process::{Service, TrackedProcess};
pub use proxy::Proxy;
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use shop::Shop;
pub use tools::{
    find_cached_path, find_program, find_shared_path, require_perf_access, require_privileges,
    skip_test,
};

pub fn get_cli_path() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| find_binary("fleetcap"));
    &PATH
}

pub fn get_worker_path() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| find_binary("fleetcap-worker"));
    &PATH
}

fn find_binary(name: &str) -> String {
    std::env::var(format!("CARGO_BIN_EXE_{name}")).expect("run the tests with `cargo test`")
}

/// The timeout of every wait. Only a failing test reaches it.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// The tolerance that time bounds allow for a loaded machine. It is well below every default
/// timeout, so a test still fails if the product ignores a configured limit.
pub const TIMING_TOLERANCE_SECS: f64 = 10.0;

/// Polls until `condition` is true. Panics after `WAIT_TIMEOUT`.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for_value(description, || condition().then_some(()));
}

/// Calls `poll` until it returns a value, with a growing interval. Panics after `WAIT_TIMEOUT`.
#[track_caller]
pub fn wait_for_value<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let started_at = Instant::now();
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(
            started_at.elapsed() < WAIT_TIMEOUT,
            "timed out after {WAIT_TIMEOUT:?} waiting until {description}"
        );
        let poll_interval = started_at.elapsed() / 8;
        thread::sleep(poll_interval.clamp(Duration::from_millis(10), Duration::from_millis(500)));
    }
}

/// Returns the boot clock in seconds. Host deadlines and [`StepRun`] timestamps use this clock.
pub fn read_uptime() -> f64 {
    read_text("/proc/uptime").split(' ').next().unwrap().parse().unwrap()
}

/// Returns the highest resident set size that the process has had.
pub fn get_peak_memory_bytes(pid: u32) -> usize {
    let status = read_text(format!("/proc/{pid}/status"));
    let kibibytes = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    kibibytes.parse::<usize>().unwrap() << 10
}

/// Returns the content of `path`, or an empty string if it cannot be read.
pub fn read_text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Writes `path` atomically, and creates its parent directories.
pub fn write_file(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    let directory = path.as_ref().parent().unwrap();
    fs::create_dir_all(directory).unwrap();
    let temporary_file = directory.join(format!(".draft-{}", fastrand::u64(..)));
    fs::write(&temporary_file, content).unwrap();
    fs::rename(temporary_file, path).unwrap();
}

/// Returns all files below `directory`, sorted by name.
pub fn list_files_recursively(directory: impl AsRef<Path>) -> Vec<std::path::PathBuf> {
    let entries = walkdir::WalkDir::new(directory).sort_by_file_name().into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_file()).map(|entry| entry.into_path()).collect()
}

/// Asserts that `text` contains each of `fragments`, ignoring case.
#[track_caller]
pub fn assert_contains_all(text: impl AsRef<str>, fragments: &[&str]) {
    let text = text.as_ref();
    for fragment in fragments {
        assert!(
            text.to_lowercase().contains(&fragment.to_lowercase()),
            "expected {fragment:?} in:\n{text}"
        );
    }
}

/// Returns the elements of a JSON array. Panics for any other type.
#[track_caller]
pub fn as_array(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("expected a JSON array, got {value:#}"))
}

/// Returns the content of a JSON string. Panics for any other type.
#[track_caller]
pub fn as_text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("expected a JSON string, got {value:#}"))
}

/// Returns the first capture of `job` on `host`.
#[track_caller]
pub fn get_host_capture<'a>(job: &'a Value, host: &str) -> &'a Value {
    let found = as_array(&job["captures"]).iter().find(|capture| capture["host"] == host);
    found.unwrap_or_else(|| panic!("no capture on {host} in {job:#}"))
}

/// Verifies the size and checksum of each downloaded artifact of `capture`. Returns the paths.
#[track_caller]
pub fn assert_downloaded(capture: &Value, download_directory: &Path) -> Vec<std::path::PathBuf> {
    let verify_artifact = |artifact: &Value| {
        let file =
            download_directory.join(as_text(&capture["host"])).join(as_text(&artifact["name"]));
        let bytes = fs::read(&file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
        assert_eq!(artifact["size"], bytes.len(), "{file:?}");
        assert_eq!(artifact["sha256"], Digest::from_content(&bytes).to_string(), "{file:?}");
        file
    };
    as_array(&capture["artifacts"]).iter().map(verify_artifact).collect()
}

/// Merges the TOML in `text` into `settings`, recursively. Values in `text` take precedence.
fn merge_toml(settings: &mut toml::Table, text: &str) {
    fn merge_tables(base: &mut toml::Table, overrides: toml::Table) {
        for (key, value) in overrides {
            match (base.get_mut(&key), value) {
                (Some(toml::Value::Table(base)), toml::Value::Table(overrides)) => {
                    merge_tables(base, overrides)
                }
                (_, value) => drop(base.insert(key, value)),
            }
        }
    }
    merge_tables(settings, text.parse().unwrap());
}
