//! The link and the findings in the `job.finished` webhook.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use fleetcap_test_support::*;

use crate::{get_source_path, mock_services::MockServices};

/// Starts a fleet with the receivers `full`, which has the default settings, and `bare`.
fn start_fleet_with_receivers() -> Option<(MockServices, Fleet)> {
    MockServices::start_with_fleet(|mocks| {
        let [full, bare] = ["full", "bare"].map(|name| mocks.format_webhook_config(name));
        format!("{full}{bare}findings = false")
    })
}

fn start_host_for_app<'a>(fleet: &'a Fleet, app: &Service) -> Host<'a> {
    fleet.build_host("web-1").with_config(&format!("apps = ['{}']", app.pid())).start()
}

#[track_caller]
fn find_finding<'a>(document: &'a Value, kind: &str) -> &'a Value {
    let finding = as_array(&document["findings"]).iter().find(|finding| finding["kind"] == kind);
    finding.unwrap_or_else(|| panic!("no finding of the kind {kind} in {document:#}"))
}

#[test]
fn event_has_link_and_crash_without_its_message_unless_findings_are_disabled() {
    const MESSAGE: &str = "the invoice is closed";
    let Some(python) = find_program("python3") else { return };
    let Some((mocks, fleet)) = start_fleet_with_receivers() else { return };
    let mut command = fleet.build_command(python);
    command.arg(get_source_path("apps/crash/crash.py")).arg("raise");
    let app = fleet.start_service("crash", command);
    app.wait_until("the app is ready", || app.log().contains("ready"));
    let _host = start_host_for_app(&fleet, &app);
    let id = fleet.start_recording("diagnose --on all --app crash.py --for 10m");

    write_file(fleet.path("trigger"), "");

    let data = &mocks.wait_for_event("full", "job.finished")["data"];
    assert_eq!(data["url"], format!("https://{}/jobs/{id}", fleet.api_port));
    let crash = find_finding(data, "crash");
    assert_eq!([&crash["function"], &crash["subject"]], ["post_invoice", "LookupError"]);
    assert_contains_all(as_text(&crash["text"]), &["web-1", "LookupError", "post_invoice"]);
    let report = fleet.build_cli("report last").run_json();
    assert_contains_all(as_text(&find_finding(&report, "crash")["text"]), &[MESSAGE]);
    let bare_data = &mocks.wait_for_event("bare", "job.finished")["data"];
    assert_eq!((&bare_data["url"], bare_data.get("findings")), (&data["url"], None));
    assert!(!mocks.read_state().to_string().contains(MESSAGE), "{data:#}");
}

#[test]
fn event_has_slow_route_without_its_path() {
    const PATH: &str = "/invoices/export";
    let Some(shop) = Shop::build() else { return };
    let Some((mocks, fleet)) = start_fleet_with_receivers() else { return };
    let app = shop.start(&fleet, "--web --cpu 0");
    let address = wait_for_value("the app prints its address", || {
        Some(app.log().split_once("http://")?.1.split_once('\n')?.0.to_owned())
    });
    let _host = start_host_for_app(&fleet, &app);
    let id = fleet.start_recording("diagnose --on all --app shop --for 10m");

    // Together, these take more time than the app's own requests can during any test run.
    let connections = [(); 100].map(|()| {
        let mut connection = TcpStream::connect(&address).unwrap();
        connection.write_all(format!("GET {PATH} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
        connection
    });
    for mut connection in connections {
        connection.read_to_end(&mut Vec::new()).unwrap();
    }
    fleet.build_cli(&format!("stop {id}")).assert_success();

    let data = &mocks.wait_for_event("full", "job.finished")["data"];
    let latency = find_finding(data, "latency");
    assert_contains_all(as_text(&latency["text"]), &["web-1: A route takes", "at the median"]);
    let report = fleet.build_cli("report last").run_json();
    assert_contains_all(as_text(&find_finding(&report, "latency")["text"]), &[PATH]);
    for private_text in [PATH, "the card was declined"] {
        assert_contains_all(report.to_string(), &[private_text]);
        assert!(!mocks.read_state().to_string().contains(private_text), "{data:#}");
    }
}

#[test]
fn job_without_files_has_null_findings() {
    let Some((mocks, fleet)) = start_fleet_with_receivers() else { return };
    let _host = fleet.build_host("web-1").with_recipe("idle", "start.run = ['true']").start();

    let id = fleet.start_detached_job("idle --on all --for 0s");

    let data = &mocks.wait_for_event("full", "job.finished")["data"];
    assert_eq!(data.get("findings"), Some(&Value::Null), "{data:#}");
    assert_eq!(data["url"], format!("https://{}/jobs/{id}", fleet.api_port));
}
