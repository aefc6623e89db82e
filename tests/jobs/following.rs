//! `logs --follow`, `--watch`, and `list` on plural commands.

use fleetcap_test_support::*;

#[test]
fn followed_log_has_every_line_once_and_ends_with_the_job() {
    let Some(fleet) = Fleet::start() else { return };
    let _host = fleet.build_host("web-1").start();
    let id = fleet.start_recording("trace --on all --for 10m");

    let mut follower = fleet.build_cli(&format!("logs {id} --follow")).spawn();
    follower.wait_for_output("web-1 | ");
    assert!(follower.is_running());
    fleet.build_cli("stop last").assert_success();

    let complete_log = fleet.build_cli("logs last").assert_success().stdout;
    assert_eq!(follower.assert_exit_code(0).stdout, complete_log);
}

#[test]
fn watch_prints_changes_and_survives_controller_restart() {
    let Some(fleet) = Fleet::start() else { return };
    let mut watcher = fleet.build_cli("hosts list --watch").spawn();
    watcher.wait_for_output("No host has enrolled");

    fleet.controller.kill();
    watcher.wait_for_output("cannot reach the controller");
    fleet.start_controller();
    let _host = fleet.build_host("web-1").start();

    watcher.wait_for_output("web-1");
    fleet.build_cli("hosts --watch --json").assert_exit_code(2);
}

#[test]
fn every_plural_command_has_list() {
    let Some(fleet) = Fleet::start() else { return };
    let _host = fleet.build_host("web-1").with_config("apps = ['none']").start();
    fleet.build_cli("capture trace --on all --for 0s --yes").assert_success();

    for (command, options) in
        [("jobs", "--limit 1"), ("apps", "web-1"), ("alerts", "--firing"), ("audit", "")]
    {
        let [with_list, without_list] = ["list", ""]
            .map(|word| fleet.build_cli(&format!("{command} {word} {options}")).run_json());
        assert_eq!(with_list, without_list, "{command}");
    }
    for command in ["hosts", "recipes", "recorders", "tokens", "join-tokens", "contexts"] {
        assert!(fleet.build_cli(&format!("{command} list")).run_json().is_array(), "{command}");
    }
}
