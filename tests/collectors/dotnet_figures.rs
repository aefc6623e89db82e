//! Compares the values in .NET reports with workloads whose results are known.

use crate::{dotnet_programs::*, *};

#[track_caller]
fn assert_has_note(report: &Value, expected: &str) {
    assert_contains_all(report["notes"].to_string(), &[expected]);
}

/// Returns the numbers of dead and of live sampled cache entries.
#[track_caller]
fn count_cache_entries(report: &Value) -> (u64, u64) {
    let row = as_array(&report["lifetimes"]).iter().find(|row| row["type"] == "CacheEntry");
    let Some(row) = row else { return (0, 0) };
    let get_count = |key: &str| row[key].as_u64().unwrap();
    (get_count("died_young") + get_count("died_later"), get_count("alive"))
}

#[test]
fn each_exception_counts_once_at_its_first_throw() {
    let sandbox = Sandbox::new();
    let Some(app) = ScenarioApp::start(&sandbox) else { return };
    let tracer = app.start_trace("exceptions");
    app.run_workload("throw");

    let report = tracer.stop_and_report();

    for (type_name, function, expected_count) in [
        ("SyncException", "ThrowSynchronously", 20),
        ("AsyncException", "Scenarios.ThrowAsync", 20),
        ("FaultedTaskException", "Scenarios.AwaitFaultedTaskAsync", 1),
    ] {
        let site = find_item(&report["exception_sites"], "type", type_name).unwrap();
        assert_contains_all(as_text(&site["function"]), &[function]);
        assert_eq!(site["amount"], expected_count, "{type_name}");
    }
    assert_eq!(report["exceptions"], 41);
    // Each of the 21 async exceptions passes nine awaits and `GetResult`.
    assert_has_note(&report, &format!("{} rethrows", 20 + 21 * 10));
}

#[test]
fn count_is_zero_if_recorded_and_null_otherwise() {
    let sandbox = Sandbox::new();
    let Some(app) = ScenarioApp::start(&sandbox) else { return };

    let recorded = app.start_trace("exceptions,contention").stop_and_report();
    let unrecorded = app.start_trace("cpu").stop_and_report();

    assert_eq!(recorded["exceptions"], 0);
    assert_eq!(recorded["hosts"][0]["exceptions"], 0);
    assert!(recorded["lock_waits"].is_u64());
    for key in ["exceptions", "lock_waits"] {
        assert_eq!(unrecorded.get(key), Some(&Value::Null), "{key}");
    }
    for key in ["exceptions", "allocated_bytes", "gc_pause_ms"] {
        assert_eq!(unrecorded["hosts"][0].get(key), Some(&Value::Null), "{key}");
    }
}

#[test]
fn heap_walk_resolves_types_with_concurrent_session_and_is_excluded_from_gc_stats() {
    let sandbox = Sandbox::new();
    let Some(app) = ScenarioApp::start(&sandbox) else { return };
    app.run_workload("fill-cache");
    let other_session = app.start_trace("gc");
    app.run_workload("compact");

    for _ in 0..2 {
        let report = app.start_heap_walk().stop_and_report();
        assert_eq!(report["heap"][0]["type"], "CacheEntry");
        assert_eq!(report["heap"][0]["objects"], 100_000);
        assert_eq!(report["gc"], Value::Null);
        assert_eq!(report["hosts"][0].get("allocated_bytes"), Some(&Value::Null));
        assert_has_note(&report, "Heap walks or other diagnostics forced");
    }

    let report = other_session.stop_and_report();
    assert_eq!(report["gc"]["collections"], json!([0, 0, 1]));
    assert_eq!(report["gc"]["pauses"], 1);
}

#[test]
fn cache_freed_by_a_background_collection_is_dead() {
    let sandbox = Sandbox::new();
    let Some(app) = ScenarioApp::start(&sandbox) else { return };
    let tracer = app.start_trace("allocations --lifetime true");
    for workload in
        ["fill-cache", "compact", "collect-in-background", "clear-cache", "collect-in-background"]
    {
        app.run_workload(workload);
    }

    let (dead_count, live_count) = count_cache_entries(&tracer.stop_and_report());

    // The cache has 14 MB, and the runtime samples one object in 100 kB.
    assert!(dead_count > 100, "{dead_count}");
    assert_eq!(live_count, 0);
}

#[test]
fn objects_moved_during_a_paused_capture_are_not_dead() {
    let sandbox = Sandbox::new();
    let Some(app) = ScenarioApp::start(&sandbox) else { return };
    let tracer = app.start_trace("allocations --lifetime true");
    app.run_workload("fill-cache");
    tracer.request_action("pause");
    app.run_workload("compact");
    tracer.request_action("resume");
    app.run_workload("compact");

    let report = tracer.stop_and_report();

    assert_eq!(count_cache_entries(&report), (0, 0));
    assert_has_note(&report, "could not be tracked");
}

#[test]
fn stacks_deeper_than_the_runtimes_limit_are_marked() {
    let sandbox = Sandbox::new();
    let Some(app) = ScenarioApp::start(&sandbox) else { return };
    let tracer = app.start_trace("cpu");
    app.run_workload("recurse");

    let report = tracer.stop_and_report();

    let get_total =
        |name| find_item(&report["functions"], "name", name).unwrap()["total"].as_u64().unwrap();
    assert!(get_total("[truncated]") * 2 > get_total("RecurseFrames"), "{report:#}");
    assert_has_note(&report, "to the innermost 100 frames");
}
