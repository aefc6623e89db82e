//! A real .NET runtime that freezes, crashes, is unreachable or is traced twice.

use std::os::unix::net::UnixListener;

use fleetcap_test_support::*;

fn start_fleet_and_build_shop() -> Option<(Fleet, Shop)> {
    let shop = Shop::build()?;
    Some((Fleet::start()?, shop))
}

fn start_host_for_pid<'a>(fleet: &'a Fleet, name: &str, pid: u32) -> Host<'a> {
    fleet.build_host(name).with_config(&format!("apps = ['{pid}']")).start()
}

/// Starts a trace, and waits until it has some samples on the host's disk.
fn start_trace(host: &Host, extra_arguments: &str) -> String {
    let id = host.fleet.start_recording(&format!(
        "dotnet-cpu --on name={} --app shop --set sampler=eventpipe --for 10m {extra_arguments}",
        host.name
    ));
    wait_until("events have arrived", || {
        let files = list_files_recursively(host.path("data/captures"));
        let mut traces = files
            .iter()
            .filter(|file| file.extension().is_some_and(|extension| extension == "nettrace"));
        traces.any(|file| file.metadata().is_ok_and(|file| file.len() > 20_000))
    });
    id
}

fn assert_partial_trace_is_reported(fleet: &Fleet, job: &Value) {
    let artifacts = as_array(&job["captures"][0]["artifacts"]);
    assert!(
        !artifacts.is_empty() && artifacts.iter().all(|artifact| artifact["truncated"] == true),
        "{job:#}"
    );
    let report = fleet.build_cli("report").arg(as_text(&job["id"])).run_json();
    assert_eq!(report["truncated"], true);
    assert!(report["samples"].as_u64().unwrap() > 0);
}

#[test]
fn unresponsive_runtime_times_out_and_partial_trace_is_kept() {
    let Some((fleet, shop)) = start_fleet_and_build_shop() else { return };
    let app = shop.start(&fleet, "--cpu 2");
    let host = start_host_for_pid(&fleet, "web-1", app.pid());
    let id = start_trace(&host, "--stop-timeout 8s");

    app.freeze();
    let _stop = fleet.build_cli(&format!("stop {id}")).spawn();

    fleet.wait_for_job(&id, "the capture is stopping", |job| {
        job["captures"][0]["phase"] == "stopping"
    });
    let job = fleet.build_cli(&format!("wait {id}")).run_json_with_exit_code(1);
    assert_partial_trace_is_reported(&fleet, &job);
    host.assert_host_restored();
    app.resume();
    fleet.build_cli("capture dotnet-cpu --on all --app shop --for 0s").assert_success();
}

#[test]
fn target_crash_is_reported_with_partial_trace() {
    let Some((fleet, shop)) = start_fleet_and_build_shop() else { return };
    let app = shop.start(&fleet, "--cpu 2");
    let host = start_host_for_pid(&fleet, "web-1", app.pid());
    let id = start_trace(&host, "");

    app.kill();

    let job = fleet.build_cli(&format!("wait {id}")).run_json_with_exit_code(1);
    assert_contains_all(as_text(&job["captures"][0]["error"]), &["exited"]);
    assert_partial_trace_is_reported(&fleet, &job);
}

#[test]
fn stale_diagnostic_sockets_are_ignored() {
    let Some((fleet, shop)) = start_fleet_and_build_shop() else { return };
    let (dead, live) = (shop.start(&fleet, "--cpu 1"), shop.start(&fleet, "--cpu 1"));
    dead.kill();
    for key in [1, u64::from(u32::MAX)] {
        UnixListener::bind(
            fleet.path(format!("home/dotnet-diagnostic-{}-{key}-socket", live.pid())),
        )
        .unwrap();
    }
    let _host = fleet
        .build_host("web-1")
        .with_config(&format!("apps = ['{}', '{}']", dead.pid(), live.pid()))
        .start();

    let job = fleet.build_cli("capture dotnet-cpu --on all --app shop --for 0s").run_json();

    assert_eq!(as_array(&job["captures"]).len(), 1);
    assert_eq!(job["captures"][0]["pid"], live.pid());
    assert_eq!(as_array(&fleet.get("/apps")[0]["apps"]).len(), 1);
}

#[test]
fn containerized_app_is_traced_through_its_root_and_pid() {
    let Some((fleet, shop)) = require_privileges().and_then(|()| start_fleet_and_build_shop())
    else {
        return;
    };
    let private_directory = fleet.path("private");
    std::fs::create_dir(&private_directory).unwrap();
    let mut command = fleet.build_command("unshare");
    command.args(["--pid", "--fork", "--mount-proc", "sh", "-c"]);
    command
        .arg(r#"mount -t tmpfs tmpfs "$TMPDIR" && exec "$0" --cpu 10"#)
        .arg(shop.get_executable());
    command.env("TMPDIR", &private_directory);
    let container = shop.start_command(&fleet, command);
    assert_contains_all(container.log(), &["ready 1\n"]);
    assert_eq!(private_directory.read_dir().unwrap().count(), 0);
    let app =
        fleet.list_processes().into_iter().find(|process| process.parent_pid == container.pid());
    let _host = start_host_for_pid(&fleet, "web-1", app.unwrap().pid);

    fleet
        .build_cli("capture dotnet-cpu --on all --app shop --for 2s")
        .assert_success()
        .assert_output_contains(&["BurnCpu"]);
}

#[test]
fn missing_diagnostic_socket_error_names_searched_path() {
    let Some((fleet, shop)) = start_fleet_and_build_shop() else { return };
    let mut command = fleet.build_command(shop.get_executable());
    command.args(["--cpu", "1"]).env("DOTNET_EnableDiagnostics", "0");
    let app = shop.start_command(&fleet, command);
    let _host = start_host_for_pid(&fleet, "web-1", app.pid());

    let output =
        fleet.build_cli("capture dotnet-cpu --on all --app shop --for 0s").assert_exit_code(1);

    output.assert_output_contains(&["$TMPDIR/dotnet-diagnostic-", "DOTNET_EnableDiagnostics"]);
}

#[test]
fn recovery_does_not_stop_other_trace_of_same_app() {
    let Some((fleet, shop)) = start_fleet_and_build_shop() else { return };
    let app = shop.start(&fleet, "--cpu 2");
    let [crashing, other_host] =
        ["web-1", "web-2"].map(|name| start_host_for_pid(&fleet, name, app.pid()));
    start_trace(&crashing, "");
    crashing.simulate_reboot();
    // The runtime may reuse the ID of the crashed host's session for this session.
    let id = start_trace(&other_host, "");

    crashing.build_cli("recover").assert_success();

    assert_eq!(fleet.get_job(&id)["captures"][0]["phase"], "recording");
    fleet.build_cli(&format!("stop {id}")).assert_success();
    fleet.build_cli(&format!("wait {id}")).assert_success();
    assert_eq!(fleet.build_cli("report").arg(&id).run_json()["truncated"], false);
}
