//! Compares the calls, waits, thread states and crashes in .NET reports with known workloads.

use std::fs;

use crate::{dotnet_programs::*, *};

/// Runs `test` against `WebScenarios.cs` on .NET 8 and 10.
fn test_on_each_runtime(test: impl Fn(&ScenarioApp, &Sandbox)) {
    for major_version in [8, 10] {
        let sandbox = Sandbox::new();
        let Some(app) = ScenarioApp::start_program(&sandbox, "WebScenarios", major_version) else {
            return;
        };
        println!("testing .NET {major_version}");
        test(&app, &sandbox);
    }
}

#[track_caller]
fn find_call<'a>(report: &'a Value, kind: &str, endpoint: &str) -> &'a Value {
    let calls = &report["dependencies"];
    let call =
        as_array(calls).iter().find(|call| call["kind"] == kind && call["endpoint"] == endpoint);
    call.unwrap_or_else(|| panic!("no {kind} call to {endpoint}: {calls:#}"))
}

#[track_caller]
fn assert_files_lack(directory: &PathBuf, secrets: &[&str]) {
    for path in list_files_recursively(directory) {
        let mut bytes = fs::read(&path).unwrap_or_default();
        bytes.retain(|&byte| byte != 0);
        let text = String::from_utf8_lossy(&bytes);
        assert_eq!(secrets.iter().find(|secret| text.contains(**secret)), None, "{path:?}");
    }
}

#[test]
fn requests_have_route_templates_and_calls_have_endpoints() {
    test_on_each_runtime(|app, _| {
        let collector = app.start_trace("requests");
        let directory = collector.directory.clone();
        app.run_workload("requests");
        let report = collector.stop_and_report();

        let summarize = |row: &Value| json!([row["route"], row["finished"], row["unfinished"]]);
        let mut routes: Vec<_> = as_array(&report["requests"]).iter().map(summarize).collect();
        routes.sort_by_key(Value::to_string);
        let expected = json!([
            ["GET /cart/show/{id}", 3, 0],
            ["GET /hang/{token}", 0, 1],
            ["GET /health", 2, 0],
            ["GET /users/{name}/orders/{id}", 3, 0],
            ["GET [no route]", 1, 0],
            ["POST [no route]", 1, 0],
        ]);
        assert_eq!(json!(routes), expected);
        let server = find_call(&report, "http", &format!("localhost:{}", app.read_number("port")));
        assert_eq!(server["finished"], 10);
        assert!(server["p99_ms"].as_f64() > Some(95.0), "{server}");
        let dependency = format!("127.0.0.1:{}", app.read_number("dependency"));
        assert_eq!(find_call(&report, "http", &dependency)["unfinished"], 1);
        assert_eq!(find_call(&report, "connect", &dependency)["finished"], 1);
        assert!(find_call(&report, "dns", "localhost")["finished"].as_u64() > Some(0));
        assert_contains_all(report["notes"].to_string(), &["queue time"]);
        assert_files_lack(&directory, &["hunter2", "alice", "carol"]);
    });
}

#[test]
fn database_commands_have_endpoints_and_no_sql() {
    test_on_each_runtime(|app, _| {
        for (workload, endpoints) in [
            ("driver-commands", &["PostgreSQL", "sql-1:1433"][..]),
            ("entity-framework-command", &["pg-1:5432"]),
        ] {
            let collector = app.start_trace("requests");
            let directory = collector.directory.clone();
            app.run_workload(workload);
            let report = collector.stop_and_report();

            for endpoint in endpoints {
                let call = find_call(&report, "database", endpoint);
                assert_eq!([&call["finished"], &call["failed"]], [1, 0], "{call}");
                assert!(call["p99_ms"].as_f64() > Some(95.0), "{call}");
            }
            assert_files_lack(&directory, &["hunter2"]);
        }
    });
}

#[test]
fn diagnose_names_the_server_of_npgsql_commands() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(app) = ScenarioApp::start_program(&fleet, "WebScenarios", 10) else { return };
    let _host = build_host_for_pid(&fleet, app.service.pid()).start();
    let job = start_long_capture(&fleet, "diagnose --app WebScenarios");

    app.run_workload("npgsql-round-trips");
    fleet.build_cli(&format!("stop {job}")).assert_success();
    fleet.build_cli(&format!("wait {job}")).assert_success();

    let report = fleet.build_cli(&format!("report {job}")).run_json();
    let server = format!("127.0.0.1:{}", app.read_number("dependency"));
    assert_eq!(find_call(&report, "database", &server)["finished"], 3);
}

#[test]
fn lock_wait_time_matches_the_apps_measurement() {
    test_on_each_runtime(|app, _| {
        let collector = app.start_trace("contention --limit-overhead true");
        app.run_workload("lock");
        let report = collector.stop_and_report();

        let site = find_item(&report["contention_sites"], "function", "ReserveStock").unwrap();
        let ratio = site["amount"].as_f64().unwrap() / 1e6 / app.read_number("waited_ms");
        assert!((0.6..1.05).contains(&ratio), "{ratio}: {site}");
    });
}

#[test]
fn asynchronous_semaphore_wait_is_contention_unless_it_is_a_signal() {
    test_on_each_runtime(|app, _| {
        for workload in ["semaphore", "cancellable-semaphore"] {
            let collector = app.start_trace("contention --limit-overhead true");
            app.run_workload(workload);
            let sites = &collector.stop_and_report()["contention_sites"];

            assert_contains_all(as_text(&sites[0]["function"]), &["PostInvoicesAsync"]);
            assert_eq!(find_item(sites, "function", "ConsumeSignalsAsync"), None);
        }
    });
}

#[test]
fn exception_storm_is_sampled_and_scaled() {
    let sandbox = Sandbox::new();
    let Some(app) = ScenarioApp::start_program(&sandbox, "WebScenarios", 10) else { return };
    let collector = app.start_trace("exceptions --limit-overhead true");
    app.run_workload("storm");
    let report = collector.stop_and_report();

    let (event_count, thrown_count) =
        (report["events"].as_f64().unwrap(), app.read_number("thrown"));
    // Each recorded exception has a throw event and a catch event.
    assert!(event_count / 2.0 < thrown_count / 2.0, "{event_count} of {thrown_count}");
    assert_contains_all(as_text(&report["exception_sites"][0]["function"]), &["ThrowInStorm"]);
}

#[test]
fn trace_of_crashed_app_has_fatal_exception_with_names() {
    test_on_each_runtime(|app, sandbox| {
        let collector = app.start_trace("exceptions");
        app.start_workload("crash");
        collector.process.assert_exit_code(1).assert_output_contains(&["exited"]);

        let trace = collector.directory.join("trace-001.nettrace");
        let report = sandbox.build_fleetcap_cli("report").arg(trace).run_json();
        assert_eq!(report["findings"][0]["kind"], "crash", "{report:#}");
        assert_eq!(report["findings"][0]["function"], "WebScenarios.ThrowFatalException");
    });
}

#[test]
fn thread_dump_has_states_of_threads_that_blocked_earlier() {
    for major_version in [8, 10] {
        let Some(fleet) = Fleet::start() else { return };
        let Some(app) = ScenarioApp::start_program(&fleet, "WebScenarios", major_version) else {
            return;
        };
        let pid = app.service.pid();
        let _host = build_host_for_pid(&fleet, pid).start();
        app.run_workload("block-threads");

        fleet.build_cli(&format!("capture threads --on all --app {pid}")).assert_success();

        let path = &download_last_job(&fleet)[0];
        let parse_record = |line: &str| serde_json::from_str::<Value>(line).unwrap();
        let records: Vec<_> = read_text(path).lines().map(parse_record).collect();
        let dump = records.iter().find(|record| record["type"] == "thread_dump").unwrap();
        for (method, expected_state) in [
            ("BlockOnLock", "lock"),
            ("BlockOnSemaphore", "lock"),
            ("BlockOnTask", "join"),
            ("BlockInSleep", "sleep"),
            ("BlockOnSocket", "io"),
            ("BlockOnEvent", "wait"),
        ] {
            // Linux truncates a thread's name to 15 bytes.
            let thread =
                find_item(&dump["threads"], "name", &method[..method.len().min(15)]).unwrap();
            assert_eq!(thread["state"], expected_state, "{thread:#}");
            assert_eq!(
                find_item(&thread["frames"], "function", method).unwrap()["module"],
                "WebScenarios.dll"
            );
        }
    }
}
