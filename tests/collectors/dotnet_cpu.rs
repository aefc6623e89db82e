//! Compares each method's share of a .NET CPU profile with the thread CPU time that the app
//! measured.

use crate::{dotnet_programs::*, *};

const METHODS: [&str; 4] = ["SumInLoop", "CompressWithZlib", "HashWithOpenSsl", "CallStraightLine"];

/// Returns `None` if the kernel denies sampling, and the test was skipped.
fn profile_with_kernel(app: &ScenarioApp, workload: &str) -> Option<Value> {
    require_root()?;
    let collector = app.start_trace("cpu --sampler kernel --rate 999");
    app.run_workload(workload);
    let report = collector.stop_and_report();
    assert!(report["samples"].as_u64() > Some(2000), "{report:#}");
    Some(report)
}

/// `key` is `self` or `total`.
fn get_percent(report: &Value, method: &str, key: &str) -> f64 {
    let name = format!("CpuWorkloads.{method}");
    let function = as_array(&report["functions"]).iter().find(|row| row["name"] == name.as_str());
    let weight = function.map_or(0.0, |function| function[key].as_f64().unwrap());
    100.0 * weight / report["ranked_samples"].as_f64().unwrap()
}

/// Compares the shares of `methods` among themselves, and checks that blocked threads have none.
#[track_caller]
fn assert_shares_match(app: &ScenarioApp, report: &Value, methods: &[&str], tolerance: f64) {
    let get_cpu_time = |method: &&str| app.read_number(&format!("cpu {method}"));
    let get_total = |method: &&str| get_percent(report, method, "total");
    let total_cpu_time: f64 = methods.iter().map(get_cpu_time).sum();
    let total_percent: f64 = methods.iter().map(get_total).sum();
    assert!(total_percent > 80.0, "the methods have {total_percent}%: {report:#}");
    for method in methods {
        let expected = 100.0 * get_cpu_time(method) / total_cpu_time;
        let actual = 100.0 * get_total(method) / total_percent;
        assert!((actual - expected).abs() <= tolerance, "{method}: {actual}%, not {expected}%");
    }
    for method in ["BlockInPoll", "BlockOnLock"] {
        assert!(get_percent(report, method, "total") < 0.5, "{method}: {report:#}");
    }
}

#[test]
fn kernel_samples_match_thread_cpu_time_in_managed_and_native_code() {
    for major_version in [8, 10] {
        let sandbox = Sandbox::new();
        let Some(app) = ScenarioApp::start_program(&sandbox, "CpuWorkloads", major_version) else {
            return;
        };
        let Some(report) = profile_with_kernel(&app, "mixed 2.5") else { return };

        assert_shares_match(&app, &report, &METHODS, 3.0);
        let caller_percent = get_percent(&report, "CallStraightLine", "total");
        assert!(get_percent(&report, "ComputeStraightLine", "self") > 0.9 * caller_percent);
    }
}

#[test]
fn kernel_samples_include_short_threads() {
    let sandbox = Sandbox::new();
    let Some(app) = ScenarioApp::start_program(&sandbox, "CpuWorkloads", 10) else { return };
    let Some(report) = profile_with_kernel(&app, "short-threads 2.5") else { return };

    assert_shares_match(&app, &report, &["SumInLoop", "RunInShortThread"], 3.0);
}

#[test]
fn eventpipe_samples_are_weighted_by_thread_cpu_time() {
    for major_version in [8, 10] {
        let sandbox = Sandbox::new();
        let Some(app) = ScenarioApp::start_program(&sandbox, "CpuWorkloads", major_version) else {
            return;
        };
        let collector = app.start_trace("cpu --sampler eventpipe");
        app.run_workload("separate 3");

        assert_shares_match(&app, &collector.stop_and_report(), &METHODS, 5.0);
    }
}
