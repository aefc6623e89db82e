//! Alerts, the captures that they trigger, webhooks, work items and the MCP server.

#![cfg(target_os = "linux")]

mod exceptions;
mod findings;
mod hot_spot;
mod mcp;
mod mock_services;
mod request_memory;
mod revocation;
mod slack;
mod thresholds;
mod trackers;
mod triggers;
mod webhooks;

use std::path::Path;

use fleetcap_test_support::*;
use reqwest::Method;

/// A recipe that does not suspend APM, and writes folded stacks that `report` can read.
const PROFILE_RECIPE: &str = r#"
start.run = ["true"]
snapshot.run = ["sh", "-c", 'printf "main;parse 900\nmain;copy 100\n" >"$FLEETCAP_OUT/cpu.folded"']
"#;

/// Builds one element of `alerts` in an Alertmanager webhook payload.
fn build_webhook_alert(status: &str, labels: Value) -> Value {
    json!({
        "status": status,
        "labels": labels,
        "annotations": { "summary": "<b>slow</b> @everyone" },
        "startsAt": "2026-01-01T10:00:00.123456789Z",
        "endsAt": "0001-01-01T00:00:00Z",
    })
}

/// Posts `alerts` to the Alertmanager webhook, and returns their IDs.
fn post_alerts(fleet: &Fleet, alerts: &[Value]) -> Vec<String> {
    let body = json!({ "version": "4", "alerts": alerts, "added_later": true });
    let (status, response) =
        fleet
            .send_admin_request(Method::POST, "/hooks/alertmanager", |request| request.json(&body));
    assert_eq!(status, 200, "{response}");
    as_array(&response["alerts"]).iter().map(|id| as_text(id).to_owned()).collect()
}

/// Waits until the alert's first trigger run has left the `waiting` state, and returns the run.
fn wait_for_trigger_run(fleet: &Fleet, alert_id: &str) -> Value {
    wait_for_value("the trigger run leaves the `waiting` state", || {
        let trigger_run = fleet.get(&format!("/alerts/{alert_id}"))["firings"][0].clone();
        (as_text(&trigger_run["state"]) != "waiting").then_some(trigger_run)
    })
}

fn wait_for_first_alert(fleet: &Fleet) -> String {
    wait_for_value("there is an alert", || Some(fleet.get("/alerts")[0]["id"].as_str()?.to_owned()))
}

fn create_token(fleet: &Fleet, arguments: &str) -> String {
    as_text(&fleet.build_cli(&format!("token create {arguments}")).run_json()["token"]).to_owned()
}

/// Starts Alertmanager, which sends every alert to the controller. Does not wait until it is ready.
fn start_alertmanager(fleet: &Fleet, program: &Path, port: &Port) -> Service {
    write_file(fleet.path("ca.pem"), fleet.read_context().ca.unwrap());
    let receiver = json!({
        "url": format!("https://{}/api/v1/hooks/alertmanager", fleet.api_port),
        "http_config": {
            "authorization": { "credentials": create_token(fleet, "alertmanager --role sender") },
            "tls_config": { "ca_file": fleet.path("ca.pem") },
        },
    });
    let route = json!({
        "receiver": "fleetcap", "group_wait": "0s", "group_interval": "1s", "repeat_interval": "1s",
    });
    let receivers = json!([{ "name": "fleetcap", "webhook_configs": [receiver] }]);
    write_file(fleet.path("am.yml"), json!({ "route": route, "receivers": receivers }).to_string());
    let mut command = fleet.build_command(program);
    command.args(["--config.file=am.yml", "--storage.path=am", "--cluster.listen-address="]);
    command.arg(format!("--web.listen-address={port}"));
    fleet.start_service("alertmanager", command)
}

/// Returns the absolute path of `path`, which is relative to the directory `tests`.
fn get_source_path(path: &str) -> String {
    format!("{}/tests/{path}", env!("CARGO_MANIFEST_DIR"))
}
