//! Tests .NET captures when the app or fleetcap hangs or crashes.

use std::{fs, io::Read, os::unix::net::UnixListener};

use crate::*;

fn get_diagnostics_socket_path(sandbox: &Sandbox, app: &Service) -> PathBuf {
    let start_time = fleetcap_worker::os::find_process_id(app.pid()).unwrap().started;
    sandbox.path(format!("home/dotnet-diagnostic-{}-{start_time}-socket", app.pid()))
}

/// Waits until the trace on the host has grown past its header and some blocks of events.
fn wait_for_trace_events(host: &Host) {
    let get_file_size = |file: &PathBuf| file.metadata().map_or(0, |file| file.len());
    let work_directory = host.list_capture_directories()[0].join("work");
    wait_until("events arrive", || {
        list_files_recursively(&work_directory).iter().map(get_file_size).sum::<u64>() > 30_000
    });
}

#[track_caller]
fn assert_truncated_but_readable(fleet: &Fleet, job: &str, expected_fragments: &[&str]) {
    let job = fleet.wait_for_job_end(job);
    let capture = &job["captures"][0];
    assert_eq!(capture["state"], "failed");
    assert_contains_all(as_text(&capture["error"]), expected_fragments);
    assert_eq!(capture["artifacts"][0]["truncated"], true, "{job:#}");
    let report = fleet.build_cli("report last").run_json();
    assert_eq!(report["truncated"], true);
    assert!(report["samples"].as_u64() > Some(0), "{report:#}");
}

#[test]
fn stop_timeout_closes_session_and_retains_partial_trace() {
    let Some(shop) = Shop::build() else { return };
    let Some(fleet) = Fleet::start() else { return };
    let app = shop.start(&fleet, "");
    let host = build_host_for_pid(&fleet, app.pid()).start();
    let idle_socket_count = count_sockets(app.pid());
    let job = start_long_capture(
        &fleet,
        "dotnet-cpu --app shop --set sampler=eventpipe --stop-timeout 1s",
    );
    wait_for_trace_events(&host);

    app.send_signal(Signal::STOP);
    fleet.build_cli("stop").arg(&job).run();

    assert_truncated_but_readable(&fleet, &job, &["stop timeout"]);
    app.send_signal(Signal::CONT);
    wait_until("the session has ended", || count_sockets(app.pid()) == idle_socket_count);
    fleet.build_cli("capture dotnet-cpu --on all --app shop --for 0s").assert_success();
}

#[test]
fn app_crash_is_reported_and_events_are_retained() {
    let Some(shop) = Shop::build() else { return };
    let Some(fleet) = Fleet::start() else { return };
    let app = shop.start(&fleet, "");
    let host = build_host_for_pid(&fleet, app.pid()).start();
    let job = start_long_capture(&fleet, "dotnet-cpu --app shop --set sampler=eventpipe");
    wait_for_trace_events(&host);

    app.kill();

    assert_truncated_but_readable(&fleet, &job, &["target", "exited"]);
}

#[test]
fn kernel_samples_keep_method_names_after_a_crash() {
    let (Some(()), Some(shop)) = (require_root(), Shop::build()) else { return };
    let Some(fleet) = Fleet::start() else { return };
    let app = shop.start(&fleet, "");
    let _host = build_host_for_pid(&fleet, app.pid()).start();
    let job = start_long_capture(&fleet, "dotnet-cpu --app shop --set sampler=kernel");
    wait_for_cpu_time(app.pid());

    app.kill();

    assert_eq!(fleet.wait_for_job_end(&job)["state"], "failed");
    let report = fleet.build_cli("report last").run_json();
    assert!(find_item(&report["functions"], "name", "BurnCpu").is_some(), "{report:#}");
}

#[test]
fn missing_end_marker_fails_collector() {
    let Some(shop) = Shop::build() else { return };
    let sandbox = Sandbox::new();
    let app = shop.start(&sandbox, "--cpu 1");
    let mut tracer =
        build_collector_command(&sandbox, "dotnet --buffer-mib 8 --events cpu", app.pid()).spawn();
    tracer.wait_for_output("ready");

    app.kill();

    tracer.assert_exit_code(1).assert_output_contains(&["exited", "truncated trace"]);
}

#[test]
fn idle_session_closes_when_collector_is_killed() {
    let Some(shop) = Shop::build() else { return };
    let sandbox = Sandbox::new();
    // Without tiered compilation or contention, the app emits none of the requested events.
    let mut command = sandbox.build_command(shop.get_executable());
    command.args(["--cpu", "1"]).env("DOTNET_TieredCompilation", "0");
    let app = shop.start_command(&sandbox, command);
    let idle_socket_count = count_sockets(app.pid());
    let mut tracer =
        build_collector_command(&sandbox, "dotnet --buffer-mib 8 --events threads", app.pid())
            .spawn();
    tracer.wait_for_output("ready");
    let counter: Vec<u8> = "cpu-usage".encode_utf16().flat_map(u16::to_le_bytes).collect();
    wait_until("the trace has three counter samples", || {
        let trace = fs::read(sandbox.path("home/trace-001.nettrace")).unwrap();
        trace.windows(counter.len()).filter(|bytes| *bytes == counter).count() >= 3
    });

    tracer.send_signal(Signal::KILL);

    wait_until("the session has ended", || count_sockets(app.pid()) == idle_socket_count);
}

#[test]
fn stale_socket_with_same_pid_is_ignored() {
    let Some(shop) = Shop::build() else { return };
    let Some(fleet) = Fleet::start() else { return };
    let app = shop.start(&fleet, "--cpu 1");
    let _host = build_host_for_pid(&fleet, app.pid()).start();
    for key in ["1", "99999999999"] {
        let stale_socket_path =
            fleet.path(format!("home/dotnet-diagnostic-{}-{key}-socket", app.pid()));
        drop(UnixListener::bind(stale_socket_path).unwrap());
    }

    fleet.build_cli("capture dotnet-exceptions --on all --app shop --for 0s").assert_success();
}

#[test]
fn socket_owned_by_other_process_receives_no_data() {
    let Some(shop) = Shop::build() else { return };
    let sandbox = Sandbox::new();
    let app = shop.start(&sandbox, "--cpu 1");
    fs::remove_file(get_diagnostics_socket_path(&sandbox, &app)).unwrap();
    let unrelated_listener =
        UnixListener::bind(get_diagnostics_socket_path(&sandbox, &app)).unwrap();

    let tracer = build_collector_command(&sandbox, "dotnet --buffer-mib 8 --events cpu", app.pid());

    tracer.assert_exit_code(1).assert_output_contains(&["another process"]);
    assert_eq!(unrelated_listener.accept().unwrap().0.read(&mut [0]).unwrap(), 0);
}

#[test]
fn missing_socket_error_names_path_and_remedy() {
    let Some(shop) = Shop::build() else { return };
    let Some(fleet) = Fleet::start() else { return };
    let mut command = fleet.build_command(shop.get_executable());
    command.env("DOTNET_EnableDiagnostics", "0");
    let app = shop.start_command(&fleet, command);
    let _host = build_host_for_pid(&fleet, app.pid()).start();

    let error = get_capture_error(fleet.build_cli("capture dotnet-cpu --on all --app shop"));

    let socket_path = format!(
        "$TMPDIR/{}",
        get_diagnostics_socket_path(&fleet, &app).file_name().unwrap().display()
    );
    assert_contains_all(error, &[&socket_path, "DOTNET_EnableDiagnostics"]);
}

#[test]
fn long_tmpdir_is_resolved_in_app_mount_namespace() {
    let (Some(()), Some(shop)) = (require_privileges(), Shop::build()) else { return };
    let Some(fleet) = Fleet::start() else { return };
    // The runtime's socket path just fits in `sun_path`, but not with a `/proc/PID/root` prefix.
    let temp_directory = format!("/mnt/{}", "t".repeat(55));
    let script =
        r#"mount -t tmpfs none /mnt && mkdir /mnt/real && ln -s /mnt/real "$TMPDIR" && exec "$0""#;
    let mut command = fleet.build_command("unshare");
    command
        .args(["--mount", "sh", "-c", script])
        .arg(shop.get_executable())
        .env("TMPDIR", temp_directory);
    let app = shop.start_command(&fleet, command);
    let _host = build_host_for_pid(&fleet, app.pid()).start();

    fleet.build_cli("capture dotnet-cpu --on all --app shop --for 0s").assert_success();
}

#[test]
fn crash_during_dump_leaves_no_staging_directory() {
    let Some(shop) = Shop::build() else { return };
    let Some(fleet) = Fleet::start() else { return };
    let app = shop.start(&fleet, "--cpu 1");
    let host = build_host_for_pid(&fleet, app.pid()).start();
    app.send_signal(Signal::STOP);
    let job = start_long_capture(&fleet, "dotnet-dump --app shop --set kind=mini");
    assert_eq!(count_staging_directories(fleet.path("home")), 1);

    kill_runner_and_collectors(&host);

    assert_eq!(fleet.wait_for_job_end(&job)["state"], "failed");
    // The app receives the dump command only now, after the staging directory has been removed.
    app.send_signal(Signal::CONT);
    fleet.build_cli("capture dotnet-cpu --on all --app shop --for 0s").assert_success();
    assert_eq!(count_staging_directories(fleet.path("home")), 0);
}
