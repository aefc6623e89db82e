use std::path::{Path, PathBuf};

use fleetcap_test_support::*;

use crate::{etl::EtlWriter, server::*};

/// Returns traces for the mock to deliver, each with its sample count and its hottest function:
/// a generated one of the pool Shop, and a real one if `../shared` exists.
pub fn list_traces(server: &WindowsServer) -> Vec<(PathBuf, u64, &'static str)> {
    const METHOD_ADDRESS: u64 = 0x1000_0000;
    const FUNCTION: &str = "Shop.Cart.Price";
    let mut trace = EtlWriter::new(8);
    trace.pid = server.get_machine_events()["workers"]["Shop"].as_u64().unwrap() as u32;
    trace.thread = 44;
    trace.write_process(3, "w3wp.exe", r#"w3wp.exe -ap "Shop""#);
    trace.write_thread(3);
    for _ in 0..500 {
        trace.write_sample(METHOD_ADDRESS);
        trace.advance_clock(1);
    }
    trace.write_method(METHOD_ADDRESS, FUNCTION);
    std::fs::write(server.path("generated.etl"), trace.finish(true)).unwrap();

    let mut traces = vec![(server.path("generated.etl"), 500, FUNCTION)];
    let real_trace =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/traces/etl/net.4.5.x64.etl.zip");
    if !real_trace.exists() {
        eprintln!("SKIPPED the real trace: {} does not exist", real_trace.display());
    }
    traces.extend(real_trace.exists().then_some((real_trace, 6967, "System.DateTime.GetDatePart")));
    traces
}

#[test]
fn capture_ends_with_findings() {
    let server = WindowsServer::start();
    for (trace, _, function) in list_traces(&server) {
        println!("delivering {}", trace.display());
        server.call_machine(json!(["set_perfview_trace", trace]));
        let output = server.build_cli("capture perfview --on all --for 0s").assert_success();
        let (_, summary) = output.stdout.split_once("Findings\n").expect(&output.stdout);
        assert_contains_all(summary.split("\n\n").next().unwrap(), &[function]);
    }
}

#[test]
fn defaults_follow_standard_procedure_and_merge_runs_last() {
    let server = WindowsServer::start();
    let initial_state = server.get_machine_state();
    let id = server.start_recording("perfview --on all --for 10m");
    server.build_cli(&format!("mark {id} /slow")).assert_success();
    wait_until("PerfView receives the mark", || {
        as_array(&server.get_machine_events()["calls"]).contains(&json!("perfview mark"))
    });
    server.build_cli(&format!("snapshot {id}")).assert_success();
    let job = server.stop_and_assert_success(&id);
    assert_contains_all(format_capture_json(&job), &["IIS-HttpTracing", "untouched"]);
    let files = server.download_files(&job);
    assert!(files.keys().eq(["finish/trace-001.etl.zip", "finish/trace-002.etl.zip"]), "{files:?}");
    assert_contains_all(
        &files["finish/trace-001.etl.zip"],
        &[
            "/CircularMB:1000",
            "/ThreadTime",
            "Microsoft-Windows-IIS",
            "mark fleetcap: /slow",
            "rundown",
        ],
    );
    server.assert_state_restored(&initial_state);
}

#[test]
fn options_are_applied_and_failures_retain_partial_data() {
    let server = WindowsServer::start();
    let initial_state = server.get_machine_state();
    write_file(server.path("wine/drive_c/windows/system32/inetsrv/iisetw.dll"), "");
    let job = server.run_capture("perfview --for 0s --set zip=false --set thread_time=false", 0);
    assert!(!format_capture_json(&job).contains("HttpTracing"));
    assert!(!server.download_files(&job)["finish/trace-001.etl"].contains("ThreadTime"));
    assert_contains_all(
        format_capture_json(&server.run_capture("perfview --set circular_mb=1000000", 1)),
        &["disk space"],
    );
    for (call, expected_file_count) in [("perfview merge", 3), ("perfview stop", 1)] {
        server.inject_fault(call, "fail");
        let job = server.run_capture("perfview --for 0s", 1);
        let artifacts = as_array(&job["captures"][0]["artifacts"]);
        assert_eq!(artifacts.len(), expected_file_count);
        assert!(artifacts.iter().all(|file| file["truncated"] == true), "{job:#}");
        server.assert_state_restored(&initial_state);
    }
}

#[test]
fn interrupted_rundown_leaves_no_session() {
    let server = WindowsServer::start();
    let initial_state = server.get_machine_state();
    server.inject_fault("perfview rundown", "fail");
    server.run_capture("perfview --for 0s", 1);
    assert_eq!(server.get_machine_state()["sessions"], json!([]));
    server.assert_state_restored(&initial_state);
}

#[test]
fn rundown_longer_than_stop_timeout_is_rejected() {
    let server = WindowsServer::start();
    let job = server.run_capture("perfview --for 0s --set rundown=10m", 1);
    assert_contains_all(format_capture_json(&job), &["rundown", "10m", "3m", "--stop-timeout"]);
    assert_eq!(server.get_machine_events()["calls"], json!([]));
    server.run_capture("perfview --for 0s --set rundown=4m --stop-timeout 5m", 0);
}

#[test]
fn crash_at_any_call_leaves_no_session() {
    WindowsServer::start().assert_recovery_after_each_call("perfview --for 0s");
}
