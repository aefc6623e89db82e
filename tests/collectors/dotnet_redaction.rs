//! A `.nettrace` file has no argument or environment value of the app, and stays readable.

use std::{fs, path::Path};

use crate::{dotnet_interop::TraceEventReader, dotnet_programs::*, *};

const ARGUMENT_SECRET: &str = "argument-hunter2";
const ENVIRONMENT_SECRET: &str = "environment-hunter2";

fn start_app_with_secrets(sandbox: &Sandbox) -> Option<ScenarioApp<'_>> {
    let mut command = DotnetProgram::compile("Scenarios", &[])?.build_command(sandbox);
    command
        .arg(format!("--password={ARGUMENT_SECRET}"))
        .env("DATABASE_PASSWORD", ENVIRONMENT_SECRET);
    Some(ScenarioApp::from_command(sandbox, command))
}

/// Searches for both the UTF-8 and the UTF-16 encoding.
fn contains_text(path: &Path, text: &str) -> bool {
    let mut bytes = fs::read(path).unwrap();
    bytes.retain(|&byte| byte != 0);
    String::from_utf8_lossy(&bytes).contains(text)
}

#[track_caller]
fn assert_no_secrets(path: &Path) {
    for secret in [ARGUMENT_SECRET, ENVIRONMENT_SECRET] {
        assert!(!contains_text(path, secret), "{} contains {secret}", path.display());
    }
}

#[test]
fn traces_have_no_secrets_and_trace_event_reads_them() {
    let Some(reader) = TraceEventReader::compile() else { return };
    let sandbox = Sandbox::new();
    let Some(app) = start_app_with_secrets(&sandbox) else { return };

    let tracer = app.start_trace("cpu,gc,contention,threads,exceptions,requests --lifetime true");
    app.run_workload("throw-secrets");
    let heap_traces = app.start_heap_walk().stop_and_list_traces();
    let traces = tracer.stop_and_list_traces();

    assert!(contains_text(&traces[0], "* failed with *"));
    for trace in [&traces[0], &heap_traces[0]] {
        assert_no_secrets(trace);
        let summary = reader.assert_equal_counts(&sandbox, trace);
        assert_eq!(summary["lostEventCount"], 0);
        let (program, arguments) = as_text(&summary["commandLines"][0]).split_once(' ').unwrap();
        assert!(program.ends_with("/dotnet"), "{summary}");
        assert_eq!(arguments.trim_matches('*'), "");
    }
}

#[test]
fn truncated_trace_has_no_secrets() {
    let sandbox = Sandbox::new();
    let Some(app) = start_app_with_secrets(&sandbox) else { return };
    let tracer = app.start_trace("exceptions");
    let trace = tracer.directory.join("trace-001.nettrace");
    // The end of any session writes the command line to every session.
    app.start_trace("threads").stop_and_list_traces();
    wait_until("the trace has the command line", || contains_text(&trace, "/dotnet "));

    app.service.kill();

    tracer.process.assert_exit_code(1).assert_output_contains(&["truncated trace"]);
    assert_no_secrets(&trace);
}
