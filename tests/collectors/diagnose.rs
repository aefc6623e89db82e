//! Tests the command and the recipe `diagnose`: which processes it covers, and what it records.

use std::collections::{BTreeMap, BTreeSet};

use crate::*;

/// Returns the records of all observations files in `files`.
pub fn read_observations(files: &[PathBuf]) -> Vec<Value> {
    let is_observations =
        |file: &&PathBuf| file.file_name().unwrap().to_string_lossy().starts_with("observations-");
    let text: String = files.iter().filter(is_observations).map(read_text).collect();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn filter_records<'a>(records: &'a [Value], kind: &str) -> Vec<&'a Value> {
    records.iter().filter(|record| record["type"] == kind).collect()
}

fn list_pids(records: &[Value], kind: &str) -> BTreeSet<u32> {
    filter_records(records, kind)
        .iter()
        .map(|record| record["pid"].as_u64().unwrap() as u32)
        .collect()
}

/// Returns a process name that no other test uses.
pub fn generate_name(prefix: &str) -> String {
    format!("{prefix}{:06x}", fastrand::u32(..1 << 24))
}

/// Starts a shell called `name` that uses a core for at most a minute.
fn start_busy_app(sandbox: &Sandbox, name: &str) -> Service {
    std::os::unix::fs::symlink("/bin/bash", sandbox.path(name)).unwrap();
    let mut command = sandbox.build_command(sandbox.path(name));
    command.args(["-c", "while ((SECONDS < 60)); do :; done"]);
    sandbox.start_service(name, command)
}

fn read_cpu_ns(pid: u32) -> u64 {
    read_text(format!("/proc/{pid}/schedstat")).split(' ').next().unwrap().parse().unwrap()
}

fn wait_for_cpu_use(pid: u32, milliseconds: u64) {
    let expected_ns = read_cpu_ns(pid) + milliseconds * 1_000_000;
    wait_until("the process has used CPU time", || read_cpu_ns(pid) >= expected_ns);
}

fn stop_and_read_observations(fleet: &Fleet, job: &str) -> Vec<Value> {
    fleet.build_cli(&format!("stop {job}")).assert_success();
    fleet.build_cli(&format!("wait {job}")).assert_success();
    read_observations(&download_last_job(fleet))
}

#[test]
fn thread_cpu_times_match_thread_clocks_and_only_allowed_children_are_named() {
    let Some((python, fleet)) = find_program("python3").zip(Fleet::start()) else { return };
    let (allowed_name, excluded_name) = (generate_name("allowed"), generate_name("excluded"));
    let mut command = fleet.build_command(python);
    command.arg(get_app_source_path("batch/batch.py"));
    for name in [&allowed_name, &excluded_name] {
        std::os::unix::fs::symlink("/bin/sleep", fleet.path(name)).unwrap();
        command.arg(fleet.path(name));
    }
    let app = start_app(&fleet, command);
    let policy = format!("apps = ['{}', '{allowed_name}']", app.pid());
    let _host = fleet.build_host("web-1").with_config(&policy).start();
    let job = start_long_capture(&fleet, "diagnose --app batch.py");

    write_file(fleet.path("start"), "");
    app.wait_until("the threads have finished", || app.log().matches("thread ").count() == 3);
    let records = stop_and_read_observations(&fleet, &job);

    let threads = filter_records(&records, "thread_cpu").into_iter();
    let threads = threads.filter(|record| record["pid"] == app.pid());
    let cpu_ns_by_thread: BTreeMap<String, u64> = threads
        .flat_map(|record| as_array(&record["threads"]))
        .map(|thread| (thread["id"].to_string(), thread["cpu_ns"].as_u64().unwrap()))
        .collect();
    assert_eq!(cpu_ns_by_thread.len(), 304);
    for line in app.log().lines().filter_map(|line| line.strip_prefix("thread ")) {
        let (id, expected_ns) = line.split_once(' ').unwrap();
        let error_ns = cpu_ns_by_thread[id].abs_diff(expected_ns.parse().unwrap());
        assert!(error_ns < 4_000_000, "thread {id} is off by {error_ns} ns");
    }
    let names = filter_records(&records, "process").into_iter().map(|record| &record["name"]);
    assert!(names.clone().any(|name| *name == allowed_name), "{:?}", names.collect::<Vec<_>>());
    assert!(!json!(records).to_string().contains(&excluded_name));
    assert_eq!(filter_records(&records, "exit"), [&Value::Null; 0], "a child's exit is routine");
}

#[test]
fn another_busy_process_is_named_only_if_allowed() {
    let Some(fleet) = Fleet::start() else { return };
    let (allowed_name, excluded_name) = (generate_name("allowed"), generate_name("excluded"));
    let app = fleet.start_idle_app("idle");
    let policy = format!("apps = ['{}', '{allowed_name}']", app.pid());
    let _host = fleet.build_host("web-1").with_config(&policy).start();
    let job = start_long_capture(&fleet, "diagnose --app idle");

    let neighbors = [&allowed_name, &excluded_name].map(|name| start_busy_app(&fleet, name));
    neighbors.iter().for_each(|neighbor| wait_for_cpu_use(neighbor.pid(), 300));
    let records = stop_and_read_observations(&fleet, &job);

    assert_eq!(list_pids(&records, "process"), [app.pid(), neighbors[0].pid()].into());
    assert_eq!(list_pids(&records, "thread_cpu"), [app.pid()].into());
    let host_usage = filter_records(&records, "host_usage");
    assert!(host_usage.last().unwrap()["excluded_ns"].as_u64() >= Some(280_000_000));
    assert!(!json!(records).to_string().contains(&excluded_name));
}

#[test]
fn without_app_idle_server_and_busy_process_are_selected() {
    let Some(fleet) = Fleet::start() else { return };
    let (busy, idle) = (start_busy_app(&fleet, "busy"), fleet.start_idle_app("idle"));
    let host = fleet.build_host("web-1").prepare();
    // Redis is an idle native server. The controller listens too, but it is fleetcap's own process.
    let pids = [busy.pid(), idle.pid(), fleet.redis.pid(), fleet.controller.pid()];
    let config = read_text(host.path("worker.toml"));
    write_file(
        host.path("worker.toml"),
        format!("apps = {:?}\n{config}", pids.map(|pid| pid.to_string())),
    );
    host.start();

    let report = fleet.build_cli("diagnose --on all --for 1s --out files").run_json();

    let records = read_observations(&list_files_recursively(fleet.path("files")));
    assert_eq!(list_pids(&records, "process"), [pids[0], pids[2]].into());
    assert_eq!(list_pids(&records, "usage"), [pids[0], pids[2]].into());
    assert_eq!(fleet.get_job(as_text(&report["job"]))["recipe"], "diagnose");
    assert!(host.list_step_names().is_empty(), "the APM switch was used");
}

#[test]
fn all_matches_share_one_capture_and_baseline_precedes_the_job() {
    let Some(fleet) = Fleet::start() else { return };
    let name = generate_name("pool");
    let apps: Vec<Service> = (0..66).map(|_| fleet.start_idle_app(&name)).collect();
    let _host = fleet.build_host("web-1").with_config(&format!("apps = ['{name}']")).start();
    let diagnose =
        |options: &str| fleet.build_cli(&format!("diagnose --on all --for 0s {options}"));

    diagnose("--baseline last").assert_exit_code(2).assert_output_contains(&["in --baseline"]);
    diagnose("--app missing").assert_exit_code(2).assert_output_contains(&["no app matches"]);
    let report = diagnose(&format!("--app {name}")).run_json();

    assert_eq!(as_array(&fleet.get_job(as_text(&report["job"]))["captures"]).len(), 1);
    let records = read_observations(&download_last_job(&fleet));
    assert_eq!(list_pids(&records, "usage"), apps.iter().map(Service::pid).collect());
    assert_contains_all(json!(records).to_string(), &["only 16 of 66 processes"]);
    let compared = diagnose(&format!("--app {name} --baseline last")).run_json();
    assert!(report["baseline"].is_null() && !compared["baseline"].is_null(), "{compared:#}");
}

#[test]
fn host_that_does_not_allow_the_recipe_fails_and_the_others_are_reported() {
    let Some(fleet) = Fleet::start() else { return };
    let app = fleet.start_idle_app("idle");
    let _allowing_host = build_host_for_pid(&fleet, app.pid()).start();
    let _refusing_host = fleet.build_host("web-2").with_config("recipes = ['process']").start();

    let output =
        fleet.build_cli("diagnose --on all --app idle --for 0s --json").assert_exit_code(1);

    assert_contains_all(&output.stderr, &["web-2", "`recipes`"]);
    assert_eq!(output.parse_json()["processes"][0]["host"], "web-1");
}

#[test]
fn apps_lists_cpu_and_memory() {
    let Some(fleet) = Fleet::start() else { return };
    let (busy, idle) = (start_busy_app(&fleet, "busy"), fleet.start_idle_app("idle"));
    let policy = format!("apps = ['{}', '{}']", busy.pid(), idle.pid());
    let _host = fleet.build_host("web-1").with_config(&policy).start();
    let get_app = |name: &str| {
        fleet.build_cli(&format!("apps --app {name}")).run_json()[0]["apps"][0].clone()
    };

    wait_until("the busy app was scheduled", || get_app("busy")["cpu_percent"].as_u64() > Some(0));
    let idle_app = get_app("idle");

    let status = read_text(format!("/proc/{}/status", idle.pid()));
    let resident_kib = idle_app["memory_bytes"].as_u64().unwrap() / 1024;
    assert!(status.contains(&format!(" {resident_kib} kB\nRssAnon")), "{resident_kib}: {status}");
    assert_eq!(idle_app["cpu_percent"], 0);
    fleet.build_cli("apps").assert_success().assert_output_contains(&["CPU", "MEMORY", " 0% "]);
}

#[test]
fn threads_ends_by_itself_and_omits_the_process_title() {
    let Some(fleet) = Fleet::start() else { return };
    let mut command = fleet.build_command("bash");
    command.args(["-c", "printf 'app -p hunter2' > /proc/$$/comm; echo ready; read"]);
    let app = start_app(&fleet, command);
    let _host = build_host_for_pid(&fleet, app.pid()).start();

    fleet.build_cli("capture threads --on all --app bash --for 10m").assert_success();

    let records = read_observations(&download_last_job(&fleet));
    let [dump] = filter_records(&records, "thread_dump")[..] else { panic!("{records:?}") };
    assert_eq!([&dump["threads"][0]["name"], &dump["threads"][0]["state"]], ["bash", "wait"]);
    assert!(!json!(records).to_string().contains("hunter2"));
}

#[test]
fn thread_dumps_are_repeated_across_snapshots() {
    let Some(fleet) = Fleet::start() else { return };
    let app = fleet.start_idle_app("idle");
    let _host = build_host_for_pid(&fleet, app.pid()).start();
    let job = start_long_capture(&fleet, "diagnose --app idle --snapshot-every 1s");

    wait_until("the snapshots contain three dumps", || {
        let has_files = !as_array(&fleet.get_job(&job)["captures"][0]["artifacts"]).is_empty();
        has_files
            && filter_records(&read_observations(&download_last_job(&fleet)), "thread_dump").len()
                >= 3
    });

    let records = stop_and_read_observations(&fleet, &job);
    let dumps = filter_records(&records, "thread_dump");
    let times: Vec<_> = dumps.iter().map(|dump| dump["time_ms"].as_i64().unwrap()).collect();
    assert!(times.is_sorted_by(|earlier, later| earlier < later), "{times:?}");
}
