//! Microsoft's TraceEvent reads every kind of `.nettrace` file, with the counts of `fleetcap report`.

use std::path::Path;

use crate::{dotnet_programs::*, *};

pub struct TraceEventReader(DotnetProgram);

impl TraceEventReader {
    /// `None` means that the test was skipped.
    pub fn compile() -> Option<Self> {
        let directory = find_cached_path("dotnet-monitor/libexec/dotnet-monitor")?;
        let libraries = ["Tracing.TraceEvent", "FastSerialization"]
            .map(|name| directory.join(format!("Microsoft.Diagnostics.{name}.dll")));
        DotnetProgram::compile("ReadTrace", &libraries).map(Self)
    }

    /// Returns the summary that `ReadTrace.cs` prints.
    #[track_caller]
    pub fn assert_equal_counts(&self, sandbox: &Sandbox, trace: &Path) -> Value {
        let output = self.0.run_with_arguments(sandbox, &[trace]);
        let summary: Value = serde_json::from_str(&output).unwrap();
        let report = sandbox.build_fleetcap_cli("report").arg(trace).run_json();
        assert!(summary["eventCount"].as_u64() > Some(0), "{}", trace.display());
        let parse_skipped_count = |note: &Value| {
            let text = as_text(note).strip_suffix(" of the profiler's own work.")?;
            text.split(' ').nth(1)?.replace(',', "").parse::<u64>().ok()
        };
        let skipped_count = as_array(&report["notes"]).iter().find_map(parse_skipped_count);
        let sample_count = json!(report["samples"].as_u64().unwrap() + skipped_count.unwrap_or(0));
        assert_eq!(
            [&summary["eventCount"], &summary["lostEventCount"], &summary["sampleCount"]],
            [&report["events"], &report["dropped_events"], &sample_count],
            "{}",
            trace.display()
        );
        summary
    }

    /// Checks each trace of the last job, which must have at least `min_count`.
    #[track_caller]
    fn check_last_job(&self, fleet: &Fleet, min_count: usize) {
        let mut traces = download_last_job(fleet);
        traces.retain(|path| path.extension() == Some("nettrace".as_ref()));
        assert!(traces.len() >= min_count, "{traces:?}");
        for trace in traces {
            self.assert_equal_counts(fleet, &trace);
        }
    }
}

/// Runs `test` with a host whose app produces every kind of event, and with the app's pid.
fn run_with_busy_app(test: impl FnOnce(&TraceEventReader, &Fleet, u32)) {
    let Some((reader, shop)) = TraceEventReader::compile().zip(Shop::build()) else { return };
    let Some(fleet) = Fleet::start() else { return };
    let app = shop.start(&fleet, "--allocate --contend --web");
    let _host = build_host_for_pid(&fleet, app.pid()).start();
    test(&reader, &fleet, app.pid());
}

#[test]
fn trace_event_reads_the_snapshot_and_the_last_file_of_each_recipe() {
    run_with_busy_app(|reader, fleet, pid| {
        for recipe in [
            "dotnet-cpu --set sampler=eventpipe",
            "dotnet-exceptions",
            "dotnet-alloc --set lifetime=true",
            "dotnet-triage",
            "dotnet-heap",
            "diagnose",
        ] {
            println!("capturing {recipe}");
            capture_cpu_time(fleet, &format!("{recipe} --app shop"), pid);
            reader.check_last_job(fleet, 2);
        }
    });
}

#[test]
fn trace_event_reads_the_segments_of_flight_recorders() {
    run_with_busy_app(|reader, fleet, pid| {
        for recipe in ["dotnet-triage", "diagnose"] {
            let command = format!("recorder set {recipe} {recipe} --on all --app shop");
            let job = fleet.build_cli(&command).run_json()["jobs"][0].clone();
            fleet.build_cli("wait --until recording").arg(as_text(&job)).assert_success();
            wait_for_cpu_time(pid);
            fleet.build_cli(&format!("recorder snapshot {recipe}")).assert_success();
            reader.check_last_job(fleet, 1);
            fleet.build_cli(&format!("recorder remove {recipe} --yes")).assert_success();
        }
    });
}
