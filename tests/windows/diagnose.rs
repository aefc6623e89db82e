//! Tests how `diagnose` traces an IIS pool that has no EventPipe.

use fleetcap_test_support::*;

use crate::{perfview::list_traces, server::*};

fn list_perfview_calls(server: &WindowsServer) -> Vec<String> {
    let events = server.get_machine_events();
    let calls = as_array(&events["calls"]).iter().map(as_text);
    calls.filter_map(|call| Some(call.strip_prefix("perfview ")?.to_owned())).collect()
}

fn get_plan(server: &WindowsServer) -> String {
    server.build_cli("capture diagnose --on all --dry-run").assert_success().stdout
}

#[test]
fn plan_shows_perfview_and_report_has_its_trace() {
    let server = WindowsServer::start();
    let initial_state = server.get_machine_state();
    assert_contains_all(get_plan(&server), &["PerfView", "256 MB"]);

    for (trace, sample_count, function) in list_traces(&server) {
        println!("delivering {}", trace.display());
        server.call_machine(json!(["set_perfview_trace", trace]));
        let report = server.build_cli("diagnose --on all --for 1s").run_json();
        assert_eq!(
            (&report["samples"], &report["truncated"]),
            (&json!(sample_count), &json!(false))
        );
        assert_eq!(report["functions"][0]["name"], function);
        assert_contains_all(report["findings"].to_string(), &[function]);
        server.assert_state_restored(&initial_state);
    }
    assert_eq!(server.get_machine_events()["recycles"], json!({}));
}

#[test]
fn trace_has_a_256_mb_buffer_spans_snapshots_and_is_split_by_a_pause() {
    let server = WindowsServer::start();
    let id = server.start_recording("diagnose --on all --app Shop --for 10m");
    for action in ["snapshot", "pause", "resume"] {
        server.build_cli(&format!("{action} {id}")).assert_success();
    }
    wait_until("the second trace starts", || list_perfview_calls(&server).len() == 4);
    let files = server.download_files(&server.stop_and_assert_success(&id));

    let expected = ["start", "stop", "rundown", "start", "stop", "rundown", "merge", "merge"];
    assert_eq!(list_perfview_calls(&server), expected);
    for name in ["finish/trace-001.etl.zip", "finish/trace-002.etl.zip"] {
        assert_contains_all(&files[name], &["/CircularMB:256", "/ThreadTime", "Windows-IIS"]);
    }
}

#[test]
fn host_policy_prevents_perfview_and_the_report_says_why() {
    for (policy, reason) in [
        ("recipes = ['diagnose']", "does not allow the recipe perfview"),
        ("apps = ['Shop']", "PerfView records every process"),
    ] {
        let server = WindowsServer::start_without_worker();
        server.install_worker(policy);
        let report = server.build_cli("diagnose --on all --app Shop --for 0s").run_json();
        assert_contains_all(report["notes"].to_string(), &[reason]);
        assert!(!get_plan(&server).contains("PerfView"));
        assert_eq!(list_perfview_calls(&server), [""; 0]);
    }
}

#[test]
fn token_without_recipe_perfview_gets_no_perfview_trace() {
    let server = WindowsServer::start();
    let token = server.build_cli("token create ann --role operator --recipe diagnose").run_json();
    let diagnose = server.build_cli("diagnose --on all --app Shop --for 0s");
    let report = diagnose.env("FLEETCAP_TOKEN", as_text(&token["token"])).run_json();
    assert_contains_all(report["notes"].to_string(), &["token does not allow the recipe perfview"]);
    assert_eq!(list_perfview_calls(&server), [""; 0]);
}

#[test]
fn perfview_capture_is_rejected_during_diagnose() {
    let server = WindowsServer::start();
    let id = server.start_recording("diagnose --on all --app Shop --for 10m");
    let job =
        server.build_cli("--json capture perfview --on all --for 0s --yes").run().parse_json();
    assert_contains_all(format_capture_json(&job), &["busy", "perfview"]);
    server.stop_and_assert_success(&id);
}

#[test]
fn other_app_needs_no_perfview() {
    let server = WindowsServer::start();
    server.call_machine(json!(["start_app", "orders"]));
    server.run_capture("diagnose --app orders --for 0s", 0);
    assert_eq!(server.get_machine_events()["calls"], json!([]));
}

#[test]
fn failure_of_perfview_is_reported_and_does_not_fail_the_capture() {
    let server = WindowsServer::start();
    let initial_state = server.get_machine_state();
    server.inject_fault("perfview start", "fail");
    let report = server.build_cli("diagnose --on all --app Shop --for 0s").run_json();
    assert_contains_all(report["notes"].to_string(), &["IIS pools", "PerfView.exe exited with 7"]);
    for (call, warning) in [("stop", "is incomplete"), ("merge", "is not merged")] {
        server.inject_fault(&format!("perfview {call}"), "fail");
        let job = server.run_capture("diagnose --app Shop --for 0s", 0);
        assert_contains_all(format_capture_json(&job), &[warning]);
        server.assert_state_restored(&initial_state);
    }
}

#[test]
fn crash_at_any_call_leaves_no_session() {
    WindowsServer::start().assert_recovery_after_each_call("diagnose --app Shop --for 0s");
}
