//! Compares the retained sizes from `dotnet-heap` with the sizes that the app's GC measured.

use crate::{dotnet_programs::*, *};

#[test]
fn leaking_static_event_is_reported_with_its_size_and_growth() {
    let sandbox = Sandbox::new();
    let Some(program) = DotnetProgram::compile("Leak", &[]) else { return };
    let mut command = program.build_command(&sandbox);
    command.arg(sandbox.path("leak-again"));
    let app = ScenarioApp::from_command(&sandbox, command);

    let mut traces = app.start_heap_walk().stop_and_list_traces();
    write_file(sandbox.path("leak-again"), "");
    app.service.wait_until("the second leak", || app.service.log().contains("done"));
    traces.extend(app.start_heap_walk().stop_and_list_traces());
    let report = traces.into_iter().fold(sandbox.build_fleetcap_cli("report"), Cli::arg).run_json();

    let log = app.service.log();
    let get_measured_bytes = |label: &str| -> f64 {
        log.lines().find_map(|line| line.strip_prefix(label)).unwrap().trim().parse().unwrap()
    };
    let assert_close = |actual: &Value, expected: f64| {
        let ratio = actual.as_f64().unwrap() / expected;
        assert!((0.98..1.02).contains(&ratio), "{actual} bytes, expected {expected}: {report:#}");
    };
    let [catalog, event, ..] = as_array(&report["retention"]) else { panic!("{report:#}") };
    assert_eq!([&catalog["root"], &catalog["type"]], ["static catalog", "Product"]);
    assert_close(&catalog["retained_bytes"], get_measured_bytes("catalog"));
    assert_eq!(catalog["bytes_growth"], 0);
    assert_eq!([&event["root"], &event["type"]], ["static Changed", "Basket"]);
    assert_eq!([&event["objects"], &event["objects_growth"]], [4000, 2000]);
    assert_close(&event["bytes_growth"], get_measured_bytes("second"));
    assert_close(
        &event["retained_bytes"],
        get_measured_bytes("first") + get_measured_bytes("second"),
    );
}
