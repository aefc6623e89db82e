//! Tests the HTML report's viewer in Chromium and Firefox, which `tests/viewer` drives.

use crate::{dotnet_programs::*, *};

/// Returns the command that runs the checks of `module` on the reports in the sandbox.
fn build_browser_command(sandbox: &Sandbox, module: &str) -> Option<Command> {
    for program in ["chromium", "chromedriver", "firefox-esr"] {
        find_program(program)?;
    }
    let tool_directory = find_cached_path("geckodriver")?.parent()?.to_owned();
    let repository = PathBuf::from(env!("CARGO_MANIFEST_DIR"));
    let mut command = sandbox.build_command(find_cached_path("selenium/bin/python")?);
    command
        .env("PYTHONPATH", repository.join("scripts"))
        .env("FLEETCAP_TEST_TOOLS", tool_directory);
    command.arg("-B").arg(repository.join("tests/viewer")).args([module, get_cli_path()]);
    Some(command)
}

/// Each step in the browser has its own timeout, so the whole command has none.
#[track_caller]
fn run_checks(mut command: Command) {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{text}");
}

/// Writes the result of the command `report` to `NAME.html` and `NAME.json`.
fn write_reports(sandbox: &Sandbox, report: Cli, name: &str) {
    let json = report.arg("--html").arg(format!("{name}.html")).run_json();
    write_file(sandbox.path(format!("{name}.json")), json.to_string());
}

#[test]
fn viewer_computes_exact_figures_of_generated_profiles() {
    let sandbox = Sandbox::new();
    let Some(browser_command) = build_browser_command(&sandbox, "generated") else { return };
    run_checks(browser_command);
}

#[test]
fn viewer_shows_the_requests_and_processes_of_etl_traces() {
    let sandbox = Sandbox::new();
    let Some(browser_command) = build_browser_command(&sandbox, "etl") else { return };
    let Some(directory) = find_shared_path("traces/etl") else { return };
    for (name, trace) in [("report", "HTTP_Server.etl"), ("samples", "net.4.5.x64.etl.zip")] {
        write_reports(
            &sandbox,
            sandbox.build_fleetcap_cli("report").arg(directory.join(trace)),
            name,
        );
    }
    run_checks(browser_command);
}

#[test]
fn each_view_agrees_with_the_json_report_of_a_real_capture() {
    let Some((shop, fleet)) = Shop::build().zip(Fleet::start()) else { return };
    let Some(browser_command) = build_browser_command(&fleet, "captured") else { return };
    let Some(leak) = DotnetProgram::compile("Leak", &[]) else { return };

    let apps = ["--web --cpu 5", "--web --cpu 30"].map(|arguments| shop.start(&fleet, arguments));
    let _hosts = [("web-1", &apps[0]), ("web-2", &apps[1])].map(|(name, app)| {
        fleet.build_host(name).with_config(&format!("apps = ['{}']", app.pid())).start()
    });
    let job = start_long_capture(&fleet, "diagnose --app shop");
    fleet.build_cli(&format!("mark {job} deploy")).assert_success();
    wait_until("the snapshots have data for each view", || {
        fleet.build_cli("snapshot").arg(&job).assert_success();
        let report = fleet.build_cli("report").arg(&job).run_json();
        let has_samples = |host: &Value| host["ranked_samples"].as_u64() >= Some(10);
        as_array(&report["hosts"]).iter().filter(|host| has_samples(host)).count() == 2
            && find_item(&report["exception_sites"], "function", "Charge").is_some()
            && find_item(&report["requests"], "route", "/fast").is_some()
            && find_item(&report["dependencies"], "kind", "http").is_some()
    });
    stop_and_report(&fleet, &job);
    drop(apps);
    write_reports(&fleet, fleet.build_cli("report").arg(&job), "report");

    let mut command = leak.build_command(&fleet);
    command.arg(fleet.path("leak-again"));
    let app = ScenarioApp::from_command(&fleet, command);
    let traces = app.start_heap_walk().stop_and_list_traces().into_iter();
    write_reports(&fleet, traces.fold(fleet.build_fleetcap_cli("report"), Cli::arg), "heap");

    run_checks(browser_command);
}
