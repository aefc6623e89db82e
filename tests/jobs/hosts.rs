//! Enrollment, configuration and selectors.

use std::os::unix::fs::PermissionsExt;

use fleetcap_test_support::*;

#[test]
fn selectors_match_labels_and_case_insensitive_names() {
    let Some(fleet) = Fleet::start() else { return };
    let _hosts = [("web-1", "web", "a"), ("web-2", "web", "b"), ("db-1", "db", "c")].map(
        |(name, role, zone)| {
            fleet
                .build_host(name)
                .with_config(&format!("labels = {{ role = '{role}', zone = '{zone}' }}"))
                .start()
        },
    );

    for (selector, expected) in [
        ("all", "db-1 web-1 web-2"),
        ("role=web,zone!=b", "web-1"),
        ("name=web-*", "web-1 web-2"),
        ("name=WEB-2", "web-2"),
        ("zone in (a,c)", "db-1 web-1"),
    ] {
        let hosts = fleet.build_cli("hosts").arg(selector).run_json();
        let names: Vec<&str> = as_array(&hosts).iter().map(|host| as_text(&host["name"])).collect();
        assert_eq!(names.join(" "), expected, "{selector}");
    }
}

#[test]
fn worker_binary_needs_only_join_token_and_opens_no_port() {
    let Some(fleet) = Fleet::start() else { return };
    let mut command = fleet.build_command(get_worker_path());
    command.env("FLEETCAP_JOIN_TOKEN_FILE", fleet.path("controller-data/join.token"));
    command.env("FLEETCAP_NAME", "Web-9").env("FLEETCAP_DATA_DIR", fleet.path("worker-data"));
    let worker = fleet.start_service("worker", command);
    worker.wait_until("the host is online", || fleet.get_listed_host("web-9")["online"] == true);

    let app = fleet.start_idle_app("idle");
    fleet
        .build_cli(&format!("capture process --on all --app {} --for 0s", app.pid()))
        .assert_success();

    let Some(ss) = find_program("ss") else { return };
    let listeners = fleet
        .build_program_cli(ss, "--listening --tcp --udp --numeric --processes")
        .assert_success();
    listeners.assert_output_contains(&[&format!("pid={},", fleet.controller.pid())]);
    assert!(!listeners.stdout.contains(&format!("pid={},", worker.pid())));
}

#[test]
fn join_token_cannot_take_over_enrolled_name() {
    let Some(fleet) = Fleet::start() else { return };
    let first = fleet.build_host("web-1").start();
    let second = fleet.build_host("second").with_config("name = 'WEB-1'").prepare();

    second.worker.start();
    wait_until("the second worker is rejected", || second.worker.log().contains("hosts remove"));

    fleet.build_cli("capture trace --on all --for 0s --yes").assert_success();
    assert_eq!([first.list_step_runs("start").len(), second.list_step_runs("start").len()], [1, 0]);
}

#[test]
fn hosts_tokens_and_jobs_survive_full_restart() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").start();
    let job = fleet.build_cli("capture trace --on all --for 0s --yes").run_json();
    let context = read_text(fleet.get_context_file());

    assert!(host.worker.terminate().success());
    wait_until("the host is offline", || fleet.get_listed_host("web-1")["online"] == false);
    assert!(fleet.controller.terminate().success());
    fleet.start_controller();
    host.start();

    assert_eq!(read_text(fleet.get_context_file()), context);
    assert_eq!(fleet.build_cli("status last").run_json()["captures"], job["captures"]);
    fleet.build_cli("capture trace --on all --for 0s --yes").assert_success();
}

#[test]
fn credentials_are_private_and_not_logged() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").start();
    fleet.build_cli("capture trace --on all --for 0s --yes").assert_success();

    for file in
        [fleet.get_context_file(), fleet.path("controller-data/join.token"), host.path("data")]
    {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0, "{file:?}");
    }
    let logs = fleet.controller.log() + &host.worker.log();
    assert!(!logs.contains(fleet.read_context().token.unwrap().expose()));
    assert!(!logs.contains(read_text(fleet.path("controller-data/join.token")).trim()));
}

#[test]
fn drained_host_gets_no_jobs_and_removed_host_is_unlisted() {
    let Some(fleet) = Fleet::start() else { return };
    let (active, drained) = (fleet.build_host("web-1").start(), fleet.build_host("web-2").start());

    fleet.build_cli("hosts drain name=web-2").assert_success();
    fleet
        .build_cli("capture trace --on all --for 0s --yes")
        .run()
        .assert_output_contains(&["web-2", "drain"]);
    assert_eq!(
        [active.list_step_runs("start").len(), drained.list_step_runs("start").len()],
        [1, 0]
    );

    fleet.build_cli("hosts remove name=web-2 --yes").assert_success();
    assert_eq!(fleet.get_listed_host("web-2"), Value::Null);
}

#[test]
fn bare_word_selects_host_unless_a_label_has_that_name() {
    let Some(fleet) = Fleet::start() else { return };
    let _hosts =
        [("web-1", "canary"), ("web-2", "zone"), ("canary", "zone")].map(|(name, label)| {
            fleet.build_host(name).with_config(&format!("labels = {{ {label} = 'a' }}")).start()
        });

    for (selector, expected) in [
        ("Web-2", "web-2"),
        ("web-1,web-2", "web-1 web-2"),
        ("zone,!web-2", "canary"),
        ("canary", "web-1"),
    ] {
        let hosts = fleet.build_cli("hosts list").arg(selector).run_json();
        let names: Vec<&str> = as_array(&hosts).iter().map(|host| as_text(&host["name"])).collect();
        assert_eq!(names.join(" "), expected, "{selector}");
    }
    let job = fleet.build_cli("capture trace --on web-2 --for 0s --yes").run_json();
    assert_eq!(
        (as_array(&job["captures"]).len(), &job["captures"][0]["host"]),
        (1, &json!("web-2"))
    );
    let token = fleet.build_cli("token create one-host --role viewer --on web-2").run_json();
    let hosts = fleet.build_cli("hosts").env("FLEETCAP_TOKEN", as_text(&token["token"])).run_json();
    assert_eq!((as_array(&hosts).len(), &hosts[0]["name"]), (1, &json!("web-2")));
    fleet
        .build_cli("hosts web-3")
        .assert_exit_code(2)
        .assert_output_contains(&["did you mean the host"]);
    fleet.build_cli("hosts !web2").assert_exit_code(2).assert_output_contains(&["`!web-2`"]);
    fleet.build_cli("hosts --on web-1 list").assert_exit_code(2);

    let token = fleet.build_cli("token create no-database --role viewer --on !db-1").run_json();
    let _database = fleet.build_host("db-1").start();
    let hosts = fleet.build_cli("hosts").env("FLEETCAP_TOKEN", as_text(&token["token"])).run_json();
    let names: Vec<&str> = as_array(&hosts).iter().map(|host| as_text(&host["name"])).collect();
    assert_eq!(names, ["canary", "web-1", "web-2"]);
}
