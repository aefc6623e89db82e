//! `fleetcap mcp`, driven by the official Python client. `mcp_scenarios.py` has the steps.

use fleetcap_test_support::*;

use crate::{
    PROFILE_RECIPE, build_webhook_alert, create_token, get_source_path, hot_spot::HotSpot,
    post_alerts,
};

/// Uploads the file `stacks.folded`, which the scenario writes.
const UPLOAD_RECIPE: &str = r#"
start.run = ["true"]
snapshot.run = ["sh", "-c", 'cp "@HOST@/../../stacks.folded" "$FLEETCAP_OUT"']
"#;

/// `None` means that the test was skipped.
fn build_client_command(fleet: &Fleet, scenario: &str) -> Option<Cli> {
    let command = fleet.build_program_cli(find_cached_path("mcp/bin/python")?, "-B");
    let command = command.arg(get_source_path("automation/mcp_scenarios.py")).arg(scenario);
    Some(command.env("FLEETCAP", get_cli_path()).env("FLEETCAP_CONTEXT", fleet.get_context_file()))
}

fn start_host<'a>(fleet: &'a Fleet, name: &str, role: &str) -> Host<'a> {
    let config = format!("labels.role = '{role}'\napps = ['{}']", fleet.redis.pid());
    (fleet.build_host(name).with_config(&config))
        .with_recipe("profile", PROFILE_RECIPE)
        .with_recipe("upload", UPLOAD_RECIPE)
        .with_recipe("restart", &format!("restarts_app = true{PROFILE_RECIPE}"))
        .with_recipe("freeze", &format!("pauses_app = true{PROFILE_RECIPE}"))
        .start()
}

#[test]
fn agent_goes_from_alert_to_host_function_and_call_tree() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(command) = build_client_command(&fleet, "investigate_alert") else { return };
    let Some(hot_spot) = HotSpot::start(&fleet) else { return };
    post_alerts(
        &fleet,
        &[build_webhook_alert("firing", json!({ "alertname": "Slow", "role": "web" }))],
    );

    let mut client = command.spawn();
    client.wait_for_output("the job exists");
    hot_spot.run_workload("last");

    client.assert_exit_code(0);
}

#[test]
fn token_scope_applies_to_every_tool() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(command) = build_client_command(&fleet, "apply_scope") else { return };
    let _hosts =
        [("web-1", "web"), ("db-1", "db")].map(|(name, role)| start_host(&fleet, name, role));
    post_alerts(&fleet, &[build_webhook_alert("firing", json!({ "alertname": "Slow" }))]);
    let token = create_token(&fleet, "agent --role operator --on role=web");
    let context = read_text(fleet.get_context_file());
    let context = context.replace(fleet.read_context().token.unwrap().expose(), &token);
    write_file(fleet.path("scoped.toml"), context);

    command.assert_success();
}

#[test]
fn recipe_that_needs_confirmation_starts_only_if_allowed_at_startup() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(command) = build_client_command(&fleet, "require_consent") else { return };
    let host = start_host(&fleet, "web-1", "web");

    command.assert_success();

    assert_eq!(host.list_step_runs("off").len(), 1);
    host.assert_host_restored();
}

#[test]
fn hostile_and_large_trace_is_returned_as_bounded_json_values() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(command) = build_client_command(&fleet, "read_hostile_trace") else { return };
    let _host = start_host(&fleet, "web-1", "web");

    command.assert_success();
}

#[test]
fn cancellation_and_disconnection_stop_job() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(command) = build_client_command(&fleet, "cancel_captures") else { return };
    let host = start_host(&fleet, "web-1", "web");

    command.assert_success();

    assert_eq!(host.list_step_runs("stop").len(), 2);
    host.assert_host_restored();
}
