//! Reconciliation of APM and setup steps after lost journals, late `off` commands, holds, failed
//! undo steps and incorrect configuration.

use std::fs;

use fleetcap_test_support::*;

const UNEXPECTED_OFF_METRIC: &str = "fleetcap_apm_unexpected_off_hosts";
const FAST_PROBE_CONFIG: &str = "apm = { settle = '1s', probe_every = '200ms' }";

fn wait_for_metric(fleet: &Fleet, name: &str, expected: f64) {
    wait_until(&format!("{name} is {expected}"), || fleet.get_metric(name) == Some(expected));
}

/// Waits for five more probes, so that the worker has had time to act on the current APM state.
fn wait_for_probes(host: &Host) {
    let probe_count = host.list_step_runs("is_on").len();
    wait_until("five more probes have run", || {
        host.list_step_runs("is_on").len() >= probe_count + 5
    });
}

#[test]
fn capture_with_lost_or_corrupt_journal_is_undone_and_not_restarted() {
    let Some(fleet) = Fleet::start() else { return };
    let hosts = ["deleted", "emptied", "directory", "renamed-key"]
        .map(|name| fleet.build_host(name).start());
    let job_id = fleet.start_recording("trace --on all --for 10m --start-within 10m");
    for host in &hosts {
        host.kill_fleetcap();
        let directory = host.list_capture_directories().remove(0);
        let journal = directory.join("journal");
        match host.name.as_str() {
            "deleted" => fs::remove_dir_all(host.path("data/captures")).unwrap(),
            "emptied" => write_file(&journal, ""),
            "directory" => {
                fs::remove_file(&journal).unwrap();
                fs::create_dir_all(journal.join("child")).unwrap();
            }
            _ => write_file(&journal, read_text(&journal).replace("\"owes\"", "\"pending\"")),
        }
        host.start();
    }

    let job = fleet.build_cli(&format!("wait {job_id}")).run_json_with_exit_code(1);

    for host in &hosts {
        host.assert_host_restored();
        assert_eq!(host.list_step_runs("start").len(), 1);
        let capture = get_host_capture(&job, &host.name);
        assert_eq!(capture["apm"], "restored");
        assert_contains_all(as_text(&capture["error"]), &["journal", "deleted or damaged"]);
    }
}

#[test]
fn lost_journal_and_backup_require_probe_to_clear_obligation() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").with_config(FAST_PROBE_CONFIG).start();
    let job_id = fleet.start_recording("trace --on all --for 10m --start-within 10m");
    host.kill_fleetcap();
    for directory in ["data/captures", "data/journal-backups"] {
        fs::remove_dir_all(host.path(directory)).unwrap();
    }
    host.start();

    fleet.build_cli(&format!("stop {job_id}")).assert_exit_code(3);
    wait_for_metric(&fleet, "fleetcap_apm_overdue_hosts", 1.0);
    assert!(!host.is_apm_on());

    fleet.build_cli("apm restore web-1").assert_success();
    fleet.wait_for_job(&job_id, "APM is restored", |job| job["captures"][0]["apm"] == "restored");
    wait_for_metric(&fleet, "fleetcap_apm_overdue_hosts", 0.0);
}

#[test]
fn late_off_is_undone_once_across_worker_restart() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").with_config(FAST_PROBE_CONFIG).start();
    host.override_step("off", "echo 'the request is queued'");
    fleet.build_cli("capture trace --on all --for 0s --yes").assert_success();
    host.worker.kill();

    fs::remove_file(host.path("apm.on")).unwrap();
    host.start();

    wait_until("the late off is undone", || {
        list_files_recursively(host.path("data/late-offs")).is_empty()
    });
    host.assert_host_restored();
    fs::remove_file(host.path("apm.on")).unwrap();
    wait_for_metric(&fleet, UNEXPECTED_OFF_METRIC, 1.0);
    wait_for_probes(&host);
    assert!(!host.is_apm_on(), "the worker restored APM that an operator disabled");
    assert_eq!(as_array(&fleet.get("/jobs")).len(), 1);
}

#[test]
fn operator_disabled_apm_stays_off_and_alerts_until_hold() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").with_config(FAST_PROBE_CONFIG).start();
    let job_id = fleet.start_recording("trace --on all --for 10m");
    wait_for_metric(&fleet, "fleetcap_apm_off_hosts", 1.0);
    assert_eq!(fleet.get_metric(UNEXPECTED_OFF_METRIC), Some(0.0));
    fleet.build_cli(&format!("stop {job_id}")).assert_success();

    fs::remove_file(host.path("apm.on")).unwrap();
    wait_for_metric(&fleet, UNEXPECTED_OFF_METRIC, 1.0);
    host.worker.kill();
    host.start();
    wait_for_probes(&host);
    assert!(!host.is_apm_on());

    host.override_step("is_on", "exit 2");
    wait_for_metric(&fleet, "fleetcap_apm_probe_failed_hosts", 1.0);
    host.reset_step("is_on");
    wait_for_metric(&fleet, UNEXPECTED_OFF_METRIC, 1.0);

    host.build_cli("hold --reason upgrade").assert_success();
    wait_for_metric(&fleet, UNEXPECTED_OFF_METRIC, 0.0);
}

#[test]
fn hold_prevents_capture_from_disabling_apm() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").start();
    host.build_cli("hold --reason upgrade").assert_success();

    let job = fleet.build_cli("capture trace --on all --for 0s --yes").run_json_with_exit_code(1);

    assert_eq!(job["captures"][0]["apm"], "untouched");
    assert_contains_all(as_text(&job["captures"][0]["error"]), &["upgrade", "worker release"]);
    assert_eq!(host.list_step_names(), ["check"]);
    wait_for_metric(&fleet, "fleetcap_apm_held_hosts", 1.0);
    fleet
        .build_cli("capture trace --on all --dry-run")
        .assert_success()
        .assert_output_contains(&["web-1", "hold"]);
    host.build_cli("release").assert_success();
    fleet.build_cli("capture trace --on all --for 0s --yes").assert_success();
}

#[test]
fn changed_switch_is_probed_after_restart_until_forgotten() {
    let Some(fleet) = Fleet::start() else { return };
    let app = fleet.start_idle_app("billing");
    let format_apm_setting =
        |step| format!("apm.{step} = ['sh', '@HOST@/step.sh', '{step}', '{{app}}']\n");
    let config = ["is_on", "off", "on"].map(format_apm_setting).concat() + "apm.apps = ['other']";
    let host = fleet
        .build_host("web-1")
        .with_config(&config)
        .with_config(&format!("apps = ['{}']", app.pid()))
        .start();
    write_file(host.path("apm.on.billing"), "");
    write_file(host.path("apm.on.other"), "");
    fleet
        .build_cli("capture trace --on all --app billing --for 0s --start-within 10s --yes")
        .assert_success();
    wait_until("the capture is deleted", || host.list_capture_directories().is_empty());
    host.worker.kill();

    fs::remove_file(host.path("apm.on.billing")).unwrap();
    host.start();

    wait_for_metric(&fleet, UNEXPECTED_OFF_METRIC, 1.0);
    fleet
        .build_cli("apm status --check")
        .assert_exit_code(3)
        .assert_output_contains(&["off for billing"]);
    host.build_cli("forget biling").assert_exit_code(2).assert_output_contains(&["billing"]);
    host.build_cli("forget billing").assert_success();
    fleet.build_cli("apm status --check").assert_success();
}

#[test]
fn expired_start_clears_obligation_for_unprobed_switch() {
    let Some(builder) = Fleet::builder() else { return };
    let fleet = builder.with_config("apm_off_cap = 1").start();
    let app = fleet.start_idle_app("catalog");
    let format_apm_setting =
        |step| format!("apm.{step} = ['sh', '@HOST@/step.sh', '{step}', '{{app}}']\n");
    let host = fleet
        .build_host("web-1")
        .with_config(&["is_on", "off", "on"].map(format_apm_setting).concat());
    let host = host.with_config(&format!("apps = ['{}']", app.pid())).start();
    let blocker = fleet.build_host("web-2").start();
    let blocking_job = fleet.start_recording("trace --on name=web-2 --for 10m");
    let job_id =
        fleet.start_detached_job("trace --on name=web-1 --app catalog --for 0s --start-within 2s");

    host.worker.freeze();
    fleet.build_cli(&format!("stop {blocking_job}")).assert_success();
    fleet.wait_for_job(&job_id, "APM is unknown", |job| job["captures"][0]["apm"] == "unknown");
    host.worker.resume();

    fleet.wait_for_job(&job_id, "APM is untouched", |job| job["captures"][0]["apm"] == "untouched");
    wait_for_metric(&fleet, "fleetcap_apm_overdue_hosts", 0.0);
    assert!(host.list_steps().is_empty() && blocker.is_apm_on());
}

#[test]
fn failed_undo_is_retried_before_apm_restore() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").start();
    host.override_step("undo", "rm undo.sh; echo 'the file is locked'; exit 1");

    let job = fleet.build_cli("capture trace --on all --for 0s --yes").run_json();

    assert_contains_all(job["captures"][0]["warnings"].to_string(), &["the file is locked"]);
    assert!(
        host.list_step_names().join(" ").contains("undo undo on"),
        "{:?}",
        host.list_step_names()
    );
    host.assert_host_restored();
}

#[test]
fn failing_undo_alerts_and_is_retried_after_job_and_reboot() {
    let Some(fleet) = Fleet::start() else { return };
    let [host, abandoned] = ["web-1", "web-2"].map(|name| fleet.build_host(name).start());
    for host in [&host, &abandoned] {
        host.override_step("undo", "echo 'the file is locked'; exit 1");
    }

    let job = fleet.build_cli("capture trace --on all --for 0s --yes").run_json_with_exit_code(1);

    assert_eq!(get_host_capture(&job, "web-1")["apm"], "restored");
    wait_for_metric(&fleet, "fleetcap_undo_failed_hosts", 2.0);
    let capture_id = as_text(&get_host_capture(&job, "web-2")["id"]);
    fleet.build_cli("hosts").assert_success().assert_output_contains(&[capture_id]);
    fleet.build_cli("doctor").assert_exit_code(1).assert_output_contains(&["web-1", "undo"]);
    fleet
        .build_cli("capture trace --on name=web-2 --for 0s --yes")
        .assert_exit_code(1)
        .assert_output_contains(&["busy", capture_id]);

    abandoned.build_cli(&format!("abandon {capture_id}")).assert_success();
    host.simulate_reboot();
    host.reset_step("undo");
    host.start();

    wait_for_metric(&fleet, "fleetcap_undo_failed_hosts", 0.0);
    host.assert_host_restored();
    wait_until("the abandoned runner has exited", || abandoned.list_runner_pids().is_empty());
    assert!(abandoned.path("armed").exists());
}

#[test]
fn corrected_on_command_applies_to_retrying_capture() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet
        .build_host("web-1")
        .with_config("apm.on = ['sh', '@HOST@/step.sh', 'misspelled']")
        .start();
    let job_id = fleet.start_detached_job("trace --on all --for 0s");
    wait_until("the wrong command was retried", || host.list_step_runs("misspelled").len() >= 2);

    host.worker.kill();
    write_file(
        host.path("worker.toml"),
        read_text(host.path("worker.toml")).replace("misspelled", "on"),
    );
    host.start();

    let job = fleet.build_cli(&format!("wait {job_id}")).run_json();
    assert_eq!(job["captures"][0]["apm"], "restored");
    host.assert_host_restored();
}
