//! PID reuse, and hosts that are cloned, renamed or moved to another data directory.

use std::fs;

use fleetcap_test_support::*;

use crate::{encryption::read_host_key, messages::wait_until_stream_consumed};

#[test]
fn recovery_ignores_unrelated_process_with_reused_pid() {
    let Some(fleet) = Fleet::start() else { return };
    let mut command = fleet.build_command("setsid");
    command.args(["sleep", "600"]);
    let unrelated_process = fleet.start_service("stranger", command);
    let host = fleet.build_host("web-1").start();
    let _gate = host.gate_step("start", "act; gate");
    fleet.start_detached_job("trace --on all --for 10m");
    let pids = [host.wait_for_step("start-waits").pid, host.wait_for_runner()];
    let journal = host.list_capture_directories()[0].join("journal");
    let format_pid_field = |pid: u32| format!(r#""pid":{pid},"#);
    wait_until("both PIDs are in the journal", || {
        pids.iter().all(|&pid| read_text(&journal).contains(&format_pid_field(pid)))
    });
    host.kill_fleetcap();
    host.list_processes().iter().for_each(|process| fleet.send_signal(process.pid, Signal::KILL));
    let replace_pid = |text: String, &pid| {
        text.replace(&format_pid_field(pid), &format_pid_field(unrelated_process.pid()))
    };
    fs::write(&journal, pids.iter().fold(read_text(&journal), replace_pid)).unwrap();

    host.build_cli("recover").assert_success();

    host.assert_host_restored();
    assert!(unrelated_process.is_running());
}

#[test]
fn cloned_host_is_conflict_and_cannot_report_for_original() {
    let Some(fleet) = Fleet::start() else { return };
    let original = fleet.build_host("web-1").start();
    let clone = fleet.build_host("clone").with_config("name = 'web-1'").prepare();
    fleet.build_program_cli("cp", "-a hosts/web-1/data hosts/clone/data").assert_success();
    let id = fleet.start_recording("trace --on all --for 10m");

    clone.worker.start();

    wait_until("the conflict is detected", || fleet.get_listed_host("web-1")["conflict"] == true);
    fleet.build_cli("hosts").assert_success().assert_output_contains(&["conflict", "enroll"]);
    fleet
        .build_cli("capture trace --on all --for 0s --yes")
        .assert_exit_code(2)
        .assert_output_contains(&["web-1", "enroll"]);
    // The clone's APM is on, and the original's is not.
    fleet.build_cli("apm status --check").assert_exit_code(3);
    let capture = &fleet.get_job(&id)["captures"][0];
    assert_eq!([&capture["state"], &capture["apm"]], ["running", "off"]);

    fleet.build_cli(&format!("stop {id}")).assert_success();
    fleet.build_cli(&format!("wait {id}")).assert_success();
    clone.worker.terminate();
    wait_until_stream_consumed(&original);
    assert_eq!(clone.list_step_names(), [""; 0]);
}

/// Restarts the worker with `old` replaced by `new` in its config file.
fn restart_with_setting(host: &Host, old: &str, new: &str) {
    host.worker.terminate();
    let config = read_text(host.path("worker.toml"));
    assert!(config.contains(old), "{config}");
    write_file(host.path("worker.toml"), config.replace(old, new));
    host.worker.start();
}

#[test]
fn renamed_host_delivers_capture_and_can_reclaim_old_name() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").start();
    let original_key = read_host_key(&host);
    let id = fleet.start_recording("trace --on all --for 10m");

    restart_with_setting(&host, r#"name = "web-1""#, r#"name = "web-1b""#);
    fleet.build_cli(&format!("stop {id} --detach")).assert_success();

    let job = fleet.wait_for_job_end(&id);
    assert_eq!([&job["state"], &job["captures"][0]["apm"]], ["succeeded", "restored"]);
    assert_eq!(as_array(&job["captures"][0]["artifacts"]).len(), 1);
    wait_until("the host is online as web-1b", || {
        fleet.get_listed_host("web-1b")["online"] == true
    });
    assert_eq!(fleet.get_listed_host("web-1")["online"], false);

    restart_with_setting(&host, r#"name = "web-1b""#, r#"name = "web-1""#);
    wait_until("the host is online as web-1", || fleet.get_listed_host("web-1")["online"] == true);
    assert_eq!(read_host_key(&host).secret(), original_key.secret());
}

#[test]
fn host_key_survives_failed_enrollment_and_works_after_restore() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").start();
    host.worker.terminate();
    wait_until("the host is offline", || fleet.get_listed_host("web-1")["online"] == false);
    fleet.build_cli("join-token revoke first --yes").assert_success();
    fleet.build_fleetcap_cli("controller backup backup --config controller.toml").assert_success();
    fleet.build_cli("hosts remove name=web-1 --reason test --yes").assert_success();
    host.build_cli("").assert_exit_code(2).assert_output_contains(&["rejected the enrollment"]);

    fleet.controller.kill();
    fs::remove_dir_all(fleet.path("controller-data")).unwrap();
    fleet.build_fleetcap_cli("controller restore backup --config controller.toml").assert_success();
    fleet.start_controller();

    host.start();
    wait_until_stream_consumed(&host);
}

#[test]
fn system_host_name_never_becomes_localhost() {
    let Some(fleet) = require_privileges().and_then(|()| Fleet::start()) else { return };
    let prepare_host = |directory: &str, system_name: &str| {
        let script = r#"printf %s "$0" > /proc/sys/kernel/hostname && exec "$@""#;
        let command = ["unshare", "--uts", "sh", "-c", script, system_name, get_worker_path()];
        fleet.build_host(directory).without_config("name").command(command).prepare()
    };
    for (directory, system_name) in [("invalid", "(none)"), ("default", "localhost.localdomain")] {
        let host = prepare_host(directory, system_name);
        host.worker.start();
        wait_until("the worker exits", || !host.worker.is_running());
        assert_contains_all(host.worker.log(), &[system_name, "FLEETCAP_NAME"]);
    }

    let host = prepare_host("qualified", "web-2.example.test.");
    host.worker.start();

    wait_until("the host enrolls", || {
        fleet.get_listed_host("web-2.example.test")["online"] == true
    });
    assert_eq!(as_array(&fleet.get("/hosts")).len(), 1);
}

#[test]
fn files_are_uploaded_or_reported_after_data_dir_move() {
    let Some(fleet) = Fleet::start() else { return };
    let [complete, split, running] =
        ["complete", "split", "running"].map(|name| fleet.build_host(name).start());
    // This file is in the tool's directory at the time of the move.
    split
        .override_step("start", "act; echo early > data/captures/$FLEETCAP_CAPTURE/work/early.bin");
    let id = fleet.start_recording("trace --on all --for 10m");

    for host in [&complete, &split] {
        host.worker.terminate();
        fs::rename(host.path("data"), host.path("moved")).unwrap();
        let config = read_text(host.path("worker.toml"));
        write_file(host.path("worker.toml"), config.replace(r#""data""#, r#""moved""#));
        host.start();
    }
    fs::rename(running.path("data"), running.path("moved")).unwrap();
    fleet.build_cli(&format!("stop {id} --detach")).assert_success();

    let job = fleet.wait_for_job_end(&id);
    let capture = get_host_capture(&job, "complete");
    assert_eq!(
        (as_text(&capture["state"]), as_array(&capture["artifacts"]).len()),
        ("succeeded", 1)
    );
    assert!(!complete.path("data").exists());
    let capture = get_host_capture(&job, "split");
    assert_eq!((as_text(&capture["state"]), as_array(&capture["artifacts"]).len()), ("failed", 1));
    assert_contains_all(as_text(&capture["error"]), &["data_dir was moved", "moved/undelivered"]);
    let undelivered_files = list_files_recursively(split.path("moved/undelivered"));
    assert_eq!(undelivered_files.iter().map(read_text).collect::<Vec<_>>(), ["early\n"]);
    assert_contains_all(
        as_text(&get_host_capture(&job, "running")["error"]),
        &["data_dir", "moved"],
    );
}
