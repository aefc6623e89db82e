//! Tests each built-in recipe through the built binary, against the real runtime or tool.

#![cfg(target_os = "linux")]

mod apps;
mod containers;
mod cpu;
mod crashes;
mod diagnose;
mod dotnet;
mod dotnet_cpu;
mod dotnet_events;
mod dotnet_faults;
mod dotnet_figures;
mod dotnet_interop;
mod dotnet_programs;
mod dotnet_redaction;
mod dotnet_retention;
mod dotnet_targets;
mod process;
mod runtimes;
mod tools;
mod viewer;

use std::{
    path::PathBuf,
    process::{Command, Stdio},
};

use fleetcap_test_support::*;

/// Builds a host that lists only the process `pid`, and allows dumps and packet captures.
fn build_host_for_pid(fleet: &Fleet, pid: u32) -> HostBuilder<'_> {
    fleet
        .build_host("web-1")
        .with_config(&format!("apps = ['{pid}']\nallow = ['dotnet-dump', 'tcpdump']"))
}

/// Runs one capture with two files, each of which covers `CPU_TICKS` of the user CPU time of
/// process `pid`, and returns its report. The sample count then does not depend on the host's load.
#[track_caller]
fn capture_cpu_time(fleet: &Fleet, arguments: &str, pid: u32) -> Value {
    let job = start_long_capture(fleet, arguments);
    wait_for_cpu_time(pid);
    fleet.build_cli("snapshot").arg(&job).assert_success();
    wait_for_cpu_time(pid);
    stop_and_report(fleet, &job)
}

/// Waits until process `pid` has used another 300 ms of CPU time.
#[track_caller]
fn wait_for_cpu_time(pid: u32) {
    /// `/proc` has 100 ticks per second.
    const CPU_TICKS: u64 = 30;
    let read_user_ticks = || {
        let stat = read_text(format!("/proc/{pid}/stat"));
        let mut fields = stat.rsplit_once(") ").unwrap().1.split(' ');
        fields.nth(11).unwrap().parse::<u64>().unwrap()
    };
    let end_ticks = read_user_ticks() + CPU_TICKS;
    wait_until("the app has used enough CPU time", || read_user_ticks() >= end_ticks);
}

/// Runs one capture until its snapshots contain the events that `has_events` expects, and returns
/// the final report, which must contain them too.
#[track_caller]
fn capture_events(fleet: &Fleet, arguments: &str, has_events: impl Fn(&Value) -> bool) -> Value {
    let job = start_long_capture(fleet, arguments);
    wait_until("the snapshots contain the expected events", || {
        fleet.build_cli("snapshot").arg(&job).assert_success();
        has_events(&fleet.build_cli("report").arg(&job).run_json())
    });
    let report = stop_and_report(fleet, &job);
    assert!(has_events(&report), "{report:#}");
    report
}

/// Stops `job`, which must succeed with complete files, and returns its report.
#[track_caller]
fn stop_and_report(fleet: &Fleet, job: &str) -> Value {
    fleet.build_cli("stop").arg(job).assert_success();
    fleet.build_cli("wait").arg(job).assert_success();
    let report = fleet.build_cli("report").arg(job).run_json();
    assert_eq!(report["truncated"], false, "{report:#}");
    report
}

/// Starts a job that outlasts the test, waits until it is recording, and returns its id.
#[track_caller]
fn start_long_capture(fleet: &Fleet, arguments: &str) -> String {
    let job = fleet.start_detached_job(&format!("{arguments} --on all --for 10m"));
    fleet.build_cli(&format!("wait {job} --until recording")).assert_success();
    job
}

/// Runs `capture`, which must fail, and returns the error of its first capture.
#[track_caller]
fn get_capture_error(capture: Cli) -> String {
    as_text(&capture.run_json_with_exit_code(1)["captures"][0]["error"]).to_owned()
}

/// Downloads the last job's files, and returns their paths in creation order.
#[track_caller]
fn download_last_job(fleet: &Fleet) -> Vec<PathBuf> {
    let directory = fleet.path(format!("got-{}", fastrand::u32(..)));
    fleet.build_cli("download last --out").arg(&directory).assert_success();
    list_files_recursively(directory.join("web-1"))
}

/// Finds the element of `items` whose `key` field contains `substring`.
fn find_item<'a>(items: &'a Value, key: &str, substring: &str) -> Option<&'a Value> {
    as_array(items)
        .iter()
        .find(|item| item[key].as_str().is_some_and(|value| value.contains(substring)))
}

#[track_caller]
fn assert_hottest_function(report: &Value, name: &str) {
    let hottest = report["functions"][0]["name"].as_str();
    assert!(hottest.is_some_and(|hottest| hottest.contains(name)), "expected {name}: {report:#}");
}

/// Kills a capture's runner and collector at once, so that only a recovery can clean up.
#[track_caller]
fn kill_runner_and_collectors(host: &Host) {
    let runner = host.wait_for_runner();
    host.fleet.send_signal(runner, Signal::STOP);
    let collectors =
        host.fleet.list_processes().into_iter().filter(|process| process.parent_pid == runner);
    collectors.for_each(|collector| host.fleet.send_signal(collector.pid, Signal::KILL));
    host.fleet.send_signal(runner, Signal::KILL);
}

/// Starts a program from `tests/apps`. Each prints `ready`, and exits when its stdin closes.
fn start_app(sandbox: &Sandbox, mut command: Command) -> Service {
    command.stdin(Stdio::piped());
    let app = sandbox.start_service(&format!("app-{}", fastrand::u32(..)), command);
    app.wait_until("the app is ready", || app.log().contains("ready"));
    app
}

fn get_app_source_path(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/apps").join(path)
}

fn require_root() -> Option<()> {
    rustix::process::geteuid().is_root().then_some(()).or_else(|| skip_test("root"))
}

/// Builds the command for a collector without a runner. Its work directory is the sandbox's `home`.
fn build_collector_command(sandbox: &Sandbox, arguments: &str, pid: u32) -> Cli {
    let start_time = fleetcap_worker::os::find_process_id(pid).unwrap().started;
    let command = sandbox.build_fleetcap_cli(&format!("internal collect {arguments}"));
    let command = command.env("FLEETCAP_WORK", sandbox.path("home")).env("FLEETCAP_OUT", "out");
    let command = command.env("FLEETCAP_PID", pid.to_string()).env("FLEETCAP_APP", "app");
    let command = command.env("FLEETCAP_CAPTURE", fastrand::u64(..).to_string());
    command.env("FLEETCAP_PID_STARTED", start_time.to_string())
}

/// Like [`build_collector_command`], for a `multi_process` recipe on a host that allows only `pid`.
fn build_multi_process_command(sandbox: &Sandbox, arguments: &str, pid: u32) -> Cli {
    let command = build_collector_command(sandbox, arguments, pid).env("FLEETCAP_PID", "");
    command.env("FLEETCAP_APPS", format!("[\"{pid}\"]")).env("FLEETCAP_APP_FILTER", pid.to_string())
}

/// Counts the open sockets of process `pid`. Each .NET session has one.
fn count_sockets(pid: u32) -> usize {
    let files = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let links = files.flat_map(|file| std::fs::read_link(file.path()));
    links.filter(|link| link.to_string_lossy().starts_with("socket:")).count()
}

/// Counts fleetcap's staging directories in `directory`, an app's temporary directory.
fn count_staging_directories(directory: impl AsRef<std::path::Path>) -> usize {
    let entries = std::fs::read_dir(directory).unwrap().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("fleetcap-")).count()
}
