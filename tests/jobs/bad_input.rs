//! Invalid input changes no host, and produces a message that names the cause and the remedy.

use fleetcap_test_support::*;

const PARAMETERIZED_RECIPE: &str = r#"
[params.level]
type = "choice"
choices = ["basic", "verbose"]
default = "basic"

[params.rate]
type = "integer"
default = 10
max = 1000

[start]
run = ["sh", "@HOST@/step.sh", "start", "{level}", "{rate}"]
"#;

#[test]
fn misspelled_label_does_not_widen_selection() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").with_config("labels.zone = 'a'").start();

    fleet
        .build_cli("capture trace --on zome!=a --yes")
        .assert_exit_code(2)
        .assert_output_contains(&["did you mean `zone`"]);

    assert!(host.list_step_names().is_empty());
    fleet.build_cli("hosts !gpu").assert_success().assert_output_contains(&["web-1"]);
}

#[test]
fn invalid_request_is_rejected_before_dispatch() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").with_config("labels.role = 'web'\nmax_duration = '10m'");
    let host = host.with_recipe("levels", PARAMETERIZED_RECIPE).start();

    let cases: [(&str, &[&str]); 14] = [
        ("dotnet-cpuu --on all", &["dotnet-cpuu", "`dotnet-cpu`"]),
        ("levels --on all --set levle=basic", &["levle", "`level`"]),
        ("levels --on all --set level=loud", &["loud", "basic, verbose"]),
        ("levels --on all --set rate=fast", &["rate", "fast", "integer"]),
        ("levels --on all --set rate=1001", &["rate", "1000"]),
        ("levels --on all --set rate", &["NAME=VALUE"]),
        ("trace --on role=wbe", &["role=wbe", "fleetcap hosts"]),
        ("trace --on web1", &["did you mean the host `web-1`"]),
        ("trace --on=", &["selector", "all"]),
        ("trace", &["--on"]),
        ("trace --on all --for soon", &["soon", "30s"]),
        ("trace --on all --for 11m", &["max_duration", "10m", "shorten --for"]),
        ("process --on all --app no-such-app-*", &["no-such-app-*", "fleetcap apps"]),
        ("dotnet-cpu --on all", &["--app"]),
    ];
    for (arguments, expected_fragments) in cases {
        let output = fleet.build_cli(&format!("capture {arguments} --yes")).assert_exit_code(2);
        assert_contains_all(&output.stderr, expected_fragments);
    }

    assert_eq!(fleet.get("/jobs"), json!([]));
    assert_eq!(host.list_step_names(), [""; 0]);
    fleet
        .build_cli("status 0000000000")
        .assert_exit_code(2)
        .assert_output_contains(&["0000000000", "fleetcap jobs"]);
}

#[test]
fn rejection_names_api_fields_and_cli_shows_flags() {
    let Some(fleet) = Fleet::start() else { return };
    let recipe = "params.target = { type = 'string' }\nstart.run = ['echo', '{target}']";
    let _host = fleet.build_host("web-1").with_recipe("echo", recipe).start();

    let request = json!({"recipe": "echo", "on": "all"});
    let (status, problem) =
        fleet.send_admin_request(reqwest::Method::POST, "/jobs", |builder| builder.json(&request));

    assert_eq!((status, &problem["fields"]), (400, &json!(["params"])));
    assert_contains_all(as_text(&problem["error"]), &["add `params` target=VALUE"]);
    let output = fleet.build_cli("capture echo --on all").assert_exit_code(2);
    output.assert_output_contains(&["add --set target=VALUE"]);
}

#[test]
fn missing_tool_is_named_in_error() {
    let Some(fleet) = Fleet::start() else { return };
    let recipe = "suspends_apm = true\nstart.run = ['no-such-tracer', 'start']";
    let host = fleet.build_host("web-1").with_recipe("absent", recipe).start();

    let output = fleet.build_cli("capture absent --on all --for 0s --yes").run();

    assert_ne!(output.assert_output_contains(&["no-such-tracer", "install"]).code, 0);
    assert_eq!(host.list_step_names(), [""; 0], "APM was switched although the tool is missing");
}

#[test]
fn failed_tool_output_is_shown_sanitized() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").start();
    host.override_step(
        "start",
        "seq 5000 >&2; printf 'the licence \\033[2Jhas expired\\n' >&2; exit 7",
    );

    let output = fleet.build_cli("capture trace --on all --for 0s --yes").assert_exit_code(1);

    output.assert_output_contains(&["web-1", "start", "the licence", "has expired"]);
    assert!(
        !output.get_combined_output().contains('\x1b'),
        "the tool's escape sequence was printed"
    );
    assert_contains_all(
        as_text(&fleet.get_job("last")["captures"][0]["error"]),
        &["7", "has expired"],
    );
    host.assert_host_restored();
}

#[test]
fn failed_check_rejects_capture_before_apm_is_disabled() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").start();
    host.override_step("check", "echo 'the kernel is too old'; exit 1");

    let job = fleet.build_cli("capture trace --on all --for 0s --yes").run_json_with_exit_code(1);

    assert_contains_all(as_text(&job["captures"][0]["error"]), &["the kernel is too old"]);
    assert_eq!(job["captures"][0]["apm"], "untouched");
    assert_eq!(host.list_step_names(), ["check"]);
}

#[test]
fn invalid_recipe_is_reported_and_does_not_affect_others() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet
        .build_host("web-1")
        .with_recipe("typo", "[start]\nrun = ['true']\ntimeuot = '1s'")
        .start();

    fleet.build_cli("capture typo --on all").assert_exit_code(2).assert_output_contains(&[
        "timeuot",
        "`timeout`",
        "typo.toml",
    ]);
    fleet.build_cli("capture trace --on all --for 0s --yes").assert_success();

    host.write_recipe("typo", "[start]\nrun = ['true']\ntimeout = '1m'");
    fleet.build_cli("capture typo --on all --for 0s").assert_success();
}
