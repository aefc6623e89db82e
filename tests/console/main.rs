//! Tests the console in Chromium, with a real controller and workers. Python scripts drive it.

#![cfg(target_os = "linux")]

use fleetcap_test_support::*;

const SCRIPT_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/console");

/// A recipe that suspends APM. Only `web-3` reports a function whose name contains HTML markup.
const PROFILE_RECIPE: &str = r#"
description = "<img src=x> Samples stacks"
suspends_apm = true
params.level = { type = "choice", choices = ["basic", "deep"], default = "basic" }
params.note = { type = "string", default = "none" }
start.run = ["echo", "<img src=x> attached at {level} with {note}"]
snapshot.run = ["sh", "-c", """
cd "$FLEETCAP_OUT"
printf 'main;parse 600\\nmain;copy 400\\n' >cpu.folded
[ "$FLEETCAP_HOST" != web-3 ] || echo 'main;<img src=x>spin 1000' >>cpu.folded
echo '<script>alert(1)</script>' >page.html"""]
pause.run = ["true"]
resume.run = ["true"]
"#;

/// A recipe that a flight recorder can run. A report cannot read its files.
const NOTE_RECIPE: &str = r#"
description = "Saves a note"
params.text = { type = "string", default = "none" }
start.run = ["true"]
snapshot.run = ["sh", "-c", 'echo "$0" >"$FLEETCAP_OUT/note.txt"', "{text}"]
"#;

/// Returns the command that runs `scenario` from `script`.
fn build_browser_command(sandbox: &Sandbox, script: &str, scenario: &str) -> Option<Cli> {
    let (python, chromium) =
        (find_cached_path("playwright/bin/python")?, find_program("chromium")?);
    let script_path = format!("{SCRIPT_DIRECTORY}/{script}");
    Some(sandbox.build_program_cli(python, "-B").arg(script_path).arg(scenario).arg(chromium))
}

/// Starts two hosts with the label `role=web`. They allow only the fleet's Redis server as an app.
fn start_web_hosts(fleet: &Fleet) -> [Host<'_>; 2] {
    let config = format!("labels.role = 'web'\napps = ['{}']", fleet.redis.pid());
    ["web-1", "web-3"].map(|name| {
        let host = fleet.build_host(name).with_config(&config);
        host.with_recipe("profile", PROFILE_RECIPE).with_recipe("note", NOTE_RECIPE).start()
    })
}

/// Runs `scenario` from `script` as the admin, on a new fleet with the hosts of `start_web_hosts`.
fn run_scenario(script: &str, scenario: &str) {
    let Some(fleet) = Fleet::start() else { return };
    let Some(browser_command) = build_browser_command(&fleet, script, scenario) else { return };
    let _hosts = start_web_hosts(&fleet);
    browser_command
        .env("LINK", as_text(&fleet.build_cli("console").run_json()["url"]))
        .env("FLEETCAP", get_cli_path())
        .env("FLEETCAP_CONTEXT", fleet.get_context_file())
        .assert_success();
}

#[test]
fn diagnosis_starts_with_one_click_and_opens_on_findings() {
    run_scenario("jobs.py", "diagnose_selection");
}

#[test]
fn report_fills_window_keeps_view_state_and_takes_baseline() {
    run_scenario("jobs.py", "navigate_report");
}

#[test]
fn job_is_repeated_with_its_options_and_validation_is_visible() {
    run_scenario("jobs.py", "repeat_job");
}

#[test]
fn all_files_are_downloaded_kept_and_deleted() {
    run_scenario("jobs.py", "manage_files");
}

#[test]
fn all_jobs_in_scope_are_stopped() {
    run_scenario("jobs.py", "stop_all_jobs");
}

#[test]
fn host_is_added_and_checked_by_doctor() {
    run_scenario("administration.py", "add_host");
}

#[test]
fn token_is_created_limited_to_its_scope_and_revoked() {
    run_scenario("administration.py", "manage_tokens");
}

#[test]
fn recorder_is_created_edited_saved_and_removed() {
    run_scenario("administration.py", "manage_recorders");
}

#[test]
fn capture_is_started_controlled_and_viewed_in_browser() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(browser_command) = build_browser_command(&fleet, "visit.py", "capture") else {
        return;
    };
    let hosts = ["web-1", "web-2", "web-3"].map(|name| {
        fleet
            .build_host(name)
            .with_config("labels.role = 'web'")
            .with_recipe("profile", PROFILE_RECIPE)
            .start()
    });
    let (link, viewer) =
        (fleet.build_cli("console"), fleet.build_cli("token create guest --role viewer"));
    let browser_command = browser_command.env("VIEWER", as_text(&viewer.run_json()["token"]));
    browser_command.env("LINK", as_text(&link.run_json()["url"])).assert_success();

    let job = fleet.build_cli("status last").run_json();
    assert_eq!(job["state"], "succeeded");
    assert_eq!(json!([job["for"], job["params"]]), json!(["11m", {"level": "deep"}]));
    for host in &hosts {
        assert!(host.is_apm_on() && host.list_step_names().contains(&"off".to_owned()));
    }
}

#[test]
fn up_serves_keyboard_accessible_console() {
    let sandbox = Sandbox::new();
    let Some(browser_command) = build_browser_command(&sandbox, "visit.py", "keyboard") else {
        return;
    };
    let mut up = sandbox.build_fleetcap_cli("up --listen 127.0.0.1:0 --data-dir data").spawn();
    up.wait_for_output("fleetcap console");
    browser_command
        .env("LINK", as_text(&sandbox.build_fleetcap_cli("console").run_json()["url"]))
        .assert_success();
    assert_eq!(sandbox.build_fleetcap_cli("status last").run_json()["state"], "succeeded");
}
