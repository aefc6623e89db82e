//! Tests outlier detection, baseline comparison, and time and host filters.

use std::time::Duration;

use fleetcap_analysis::{
    Error, Input, Mark, Options, Report, Scope, TimeBound, analyse, analyse_with_options,
};

use crate::support::{
    fleets::{DetectionScore, score_outlier_detection},
    trace::*,
    *,
};

#[test]
fn healthy_fleets_have_no_outliers_at_any_load() {
    for host_count in [3, 8, 30] {
        assert_eq!(
            score_outlier_detection(TestDirectory::new().path(), 15, host_count, 0.0),
            DetectionScore::default(),
            "{host_count} hosts"
        );
    }
}

#[test]
fn injected_fault_is_attributed_to_its_function() {
    for host_count in [4, 8, 30] {
        let expected = DetectionScore { true_positives: 15, false_positives: 0 };
        assert_eq!(
            score_outlier_detection(TestDirectory::new().path(), 15, host_count, 0.35),
            expected,
            "{host_count} hosts"
        );
    }
}

fn write_fleet_inputs(directory: &TestDirectory, hosts: &[&str]) -> Vec<Input> {
    let files = hosts.iter().enumerate();
    files
        .map(|(index, stacks)| directory.write_input(&format!("web-{index}.folded"), stacks))
        .collect()
}

const NORMAL_STACKS: &str = "main;serve;parse 500\nmain;serve;copy 300\nmain;serve;hash 200\n";

#[test]
fn outlier_is_attributed_to_new_caller() {
    let retrying = format!("{NORMAL_STACKS}{}", NORMAL_STACKS.replace("serve", "serve;retry"));
    let report = analyse(&write_fleet_inputs(
        &TestDirectory::new(),
        &[NORMAL_STACKS, NORMAL_STACKS, &retrying, NORMAL_STACKS],
    ))
    .unwrap();
    let [outlier] = &report.outliers[..] else { panic!("{:?}", report.outliers) };
    assert_eq!((&*outlier.host, &*outlier.function, outlier.share), ("web-2", "retry", 0.5));
}

#[test]
fn different_dispatcher_frame_is_not_an_outlier() {
    let resumed =
        NORMAL_STACKS.replace("main", "main;System.Threading.ExecutionContext.RunInternal");
    let report = analyse(&write_fleet_inputs(
        &TestDirectory::new(),
        &[NORMAL_STACKS, NORMAL_STACKS, &resumed, NORMAL_STACKS],
    ))
    .unwrap();
    assert_eq!(report.outliers, []);
}

#[test]
fn host_with_few_samples_or_no_symbols_is_excluded() {
    let hosts =
        [NORMAL_STACKS, NORMAL_STACKS, NORMAL_STACKS, "main;other 20\n", "main;[unknown] 900\n"];
    let report = analyse(&write_fleet_inputs(&TestDirectory::new(), &hosts)).unwrap();
    assert_eq!(report.outliers, []);
    assert_any_contains(&report.notes, "2 of 5 hosts had too few");
}

#[test]
fn safepoint_bias_is_not_an_outlier() {
    let directory = TestDirectory::new();
    let hosts = [20, 20, 400].into_iter().zip(1..).map(|(safepoint_sample_count, pid)| {
        let mut trace = TraceWriter::new(Layout::DEFAULT, pid, 0);
        let poll =
            ["App.Main", "System.Environment.get_TickCount64", "System.Threading.Thread.PollGC"];
        (0..1000).for_each(|n| {
            trace.write_sample(if n < safepoint_sample_count { &poll } else { &poll[..1] }, false)
        });
        directory.write_input(&format!("{pid}.nettrace"), trace.finish(10))
    });
    let report = analyse(&hosts.collect::<Vec<_>>()).unwrap();
    assert_any_contains(&report.findings, "None of the 3 hosts stands out");
}

/// Writes a CPU-bound trace with one exception per `exception_interval` samples.
fn write_cpu_trace(directory: &TestDirectory, seconds: u64, exception_interval: u64) -> Input {
    let mut trace = TraceWriter::new(Layout::DEFAULT, 7, 0);
    for ms in 0..seconds * 1000 {
        if ms % exception_interval == 0 {
            trace.write_exception(&["App.Pay"], "App.Declined");
        }
        trace.write_sample(&[if ms % 1000 < 500 { "App.Early" } else { "App.Late" }], true);
    }
    directory.write_input(&format!("{seconds}-{exception_interval}.nettrace"), trace.finish(8))
}

#[test]
fn baseline_comparison_normalizes_duration_and_host_count() {
    let directory = TestDirectory::new();
    let (long, short) = (write_cpu_trace(&directory, 4, 10), write_cpu_trace(&directory, 1, 10));
    let report = analyse(&[assign_host("a", &long), assign_host("b", &long)])
        .unwrap()
        .compare_with_baseline(&analyse(&[short]).unwrap());
    assert_any_contains(&report.findings, "No function's share of CPU time grew");
    assert!(!report.findings.iter().any(|finding| finding.text.starts_with("Against")));
}

#[test]
fn baseline_comparison_reports_increases() {
    let slower = analyse_content(
        "a.folded",
        "main;serve;parse 1000\nmain;serve;copy 2600\nmain;serve;hash 400\n",
    );
    let report = slower.compare_with_baseline(&analyse_content("a.folded", NORMAL_STACKS));
    assert_eq!(report.findings[0].function.as_deref(), Some("copy"), "{:?}", report.findings);
    assert_any_contains(&report.findings, "copy grew most: from 30.0% to 65.0%");

    let directory = TestDirectory::new();
    let [incident, normal] = [2, 10].map(|exception_interval| {
        analyse(&[write_cpu_trace(&directory, 2, exception_interval)]).unwrap()
    });
    assert_any_contains(
        &incident.compare_with_baseline(&normal).findings,
        "exceptions per second rose from 100 to 500",
    );
}

fn analyse_in_scope(inputs: &[Input], scope: Scope) -> Result<Report, Error> {
    analyse_with_options(inputs, &Options { scope, ..Options::default() })
}

#[test]
fn time_range_filters_samples_and_preserves_symbols() {
    let directory = TestDirectory::new();
    let inputs = [
        write_cpu_trace(&directory, 3, 10),
        directory.write_input("timeless.folded", NORMAL_STACKS),
    ];
    let from = Some(TimeBound::AfterStart(Duration::from_millis(1500)));
    let to = Some(TimeBound::UnixMs(BOOT_MS + 2000));
    let report =
        analyse_in_scope(&inputs, Scope { from: from.clone(), to: to.clone(), hosts: Vec::new() })
            .unwrap();
    assert_eq!((get_ranking(&report), report.exceptions), (vec![("App.Late", 500, 500)], Some(50)));
    assert_any_contains(&report.notes, "no wall-clock timestamps");

    let reversed_result =
        analyse_in_scope(&inputs, Scope { from: to, to: from, hosts: Vec::new() });
    assert!(matches!(reversed_result, Err(Error::InvertedRange)));
}

#[test]
fn host_glob_filters_hosts_and_no_match_error_lists_them() {
    let directory = TestDirectory::new();
    let inputs = write_fleet_inputs(&directory, &["a 1\n", "a 10\n", "a 100\n"]);
    let analyse_host = |host: &str| {
        analyse_in_scope(&inputs, Scope { hosts: vec![host.into()], ..Scope::default() })
    };
    assert_eq!(analyse_host("WEB*1").unwrap().samples, 10);
    assert!(analyse_host("db-*").unwrap_err().to_string().contains("web-0, web-1, web-2"));
}

#[test]
fn marks_appear_on_timeline() {
    let marks = vec![Mark { time_ms: BOOT_MS + 1500, text: "deploy".into() }];
    let directory = TestDirectory::new();
    let report = analyse_with_options(
        &[write_cpu_trace(&directory, 3, 10)],
        &Options { marks, ..Options::default() },
    )
    .unwrap();
    let steps: Vec<_> =
        report.timeline.steps.iter().map(|step| (step.ranked_samples, step.exceptions)).collect();
    assert_eq!(steps, [(1000, Some(100)); 3]);
    assert!(report.render_text(5, 80).contains("+1.5 s  2026-01-01 00:00:01 UTC  deploy"));
    let header = decode_page_header(&report);
    assert_eq!(header["marks"], serde_json::json!([{"time_ms": BOOT_MS + 1500, "text": "deploy"}]));
    assert_eq!(
        header["time"],
        serde_json::json!({"start_ms": BOOT_MS, "step_ms": 1000, "bucket_count": 3})
    );
}

#[test]
fn significant_decrease_does_not_make_insignificant_increase_a_finding() {
    let report = analyse_content("a.folded", "m 5\nm;w 25\nm;w;g 43\ng 4\n");
    let baseline = analyse_content("b.folded", "m;w 14\nm;w;g 60\n");

    let findings = report.compare_with_baseline(&baseline).findings;

    assert!(findings[0].text.starts_with("No function's share"), "{findings:?}");
}
