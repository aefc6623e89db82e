//! The filter, baseline and export options of `fleetcap report`.

use fleetcap_test_support::*;

fn create_sandbox_with_stacks() -> Sandbox {
    let sandbox = Sandbox::new();
    for host in ["web-1", "web-2", "web-3"] {
        write_file(
            sandbox.path(format!("stacks/{host}.folded")),
            "main;parse 600\nmain;copy 400\n",
        );
    }
    write_file(
        sandbox.path("stacks/Web-4.folded"),
        "main;parse 600\nmain;copy 400\nmain;spin 1000\n",
    );
    sandbox
}

#[test]
fn outlier_host_is_compared_with_baseline_hosts_and_exported() {
    let sandbox = create_sandbox_with_stacks();
    let output_options = "--html page.html --export sick.folded --export sick.pprof";
    let command = format!("report stacks --on web-4 --baseline-on name!=web-4 {output_options}");
    let report = sandbox.build_fleetcap_cli(&command).run_json();

    assert_eq!(report["samples"], 2000);
    assert_eq!(report["findings"][0]["function"], "spin");
    assert_contains_all(report["findings"].to_string(), &["spin grew most: from 0.0% to 50.0%"]);
    assert_contains_all(
        read_text(sandbox.path("page.html")),
        &["spin grew most", "against the baseline"],
    );
    for export in ["sick.folded", "sick.pprof"] {
        let export_report = sandbox.build_fleetcap_cli(&format!("report {export}")).run_json();
        assert_eq!(export_report["functions"], report["functions"], "{export}");
    }
}

#[test]
fn metric_and_app_code_change_the_ranking_and_the_categories() {
    let sandbox = create_sandbox_with_stacks();
    let command = "report stacks --on web-1 --metric thread-time --app-code !parse";
    let report = sandbox.build_fleetcap_cli(command).run_json();
    assert_eq!(report["ranked_by"], "thread-time");
    let categories = [0, 1].map(|index| &report["functions"][index]["category"]);
    assert_eq!(categories, ["library", "application"]);
}

#[test]
fn time_range_is_compared_with_earlier_baseline() {
    let sandbox = Sandbox::new();
    let rows = [(0, 0), (1, 1), (2, 2), (3, 5), (4, 8)];
    let rows = rows.map(|(second, cpu)| format!("{second}000,7,{cpu},,,,,\n")).concat();
    let header = "time_ms,pid,cpu_seconds,rss_bytes,threads,handles,read_bytes,written_bytes";
    write_file(sandbox.path("counters.csv"), format!("{header}\n{rows}"));
    let command = "report counters.csv --from 2s --baseline-to 1970-01-01T00:00:02Z";
    sandbox
        .build_fleetcap_cli(command)
        .assert_success()
        .assert_output_contains(&["cores per process rose from 1 to 3"]);
}

const STACKS_AND_VSP_RECIPE: &str = r#"
[start]
run = ["true"]

[snapshot]
run = ["sh", "-c", "cd \"$FLEETCAP_OUT\"; echo \"main;$FLEETCAP_HOST 5\" >a.folded; echo >b.vsp"]
"#;

#[test]
fn job_report_is_filtered_by_label_and_mark() {
    let Some(fleet) = Fleet::start() else { return };
    let _hosts = [("web-1", "a"), ("web-2", "b")].map(|(name, zone)| {
        let host = fleet.build_host(name).command([env!("CARGO_BIN_EXE_fleetcap-worker")]);
        host.with_config(&format!("labels.zone = '{zone}'"))
            .with_recipe("stacks", STACKS_AND_VSP_RECIPE)
            .start()
    });
    let id = fleet.start_recording("stacks --on all --for 10m");
    fleet.build_cli(&format!("mark {id} deploy")).assert_success();
    fleet.build_cli(&format!("stop {id}")).assert_success();
    fleet.wait_for_job_end(&id);

    let report = fleet.build_cli(&format!("report {id} --on zone=b")).run_json();
    assert_eq!(report["samples"], 5);
    assert_eq!(report["functions"][0]["name"], "web-2");
    assert_eq!(report["timeline"]["marks"][0]["text"], "deploy");
    assert_contains_all(
        report["notes"].to_string(),
        &[": web-2/", "b.vsp; open it with Visual Studio"],
    );
    fleet
        .build_cli(&format!("report {id} --from deploy"))
        .assert_exit_code(2)
        .assert_output_contains(&["no wall-clock timestamps"]);
    fleet
        .build_cli(&format!("report {id} --from lunch"))
        .assert_exit_code(2)
        .assert_output_contains(&["the marks are: deploy"]);
}

#[test]
fn invalid_options_are_rejected_and_inputs_are_not_overwritten() {
    let sandbox = create_sandbox_with_stacks();
    for (options, expected_message) in [
        ("--on db-1", "web-1, web-2"),
        ("--on zone=b", "need a controller"),
        ("--from teatime", "a duration like 30s"),
        ("--from 1s", "no wall-clock timestamps"),
        ("--baseline gone.folded", "in the baseline: cannot open gone.folded"),
        ("--export a.svg", ".speedscope.json"),
        ("--export a.folded --metric heat", "allocations"),
        ("--export a.folded --metric exceptions", "nothing to export"),
        ("--metric off-cpu", "the files have no stacks for"),
        ("--export stacks/web-1.folded", "one of the inputs"),
    ] {
        sandbox
            .build_fleetcap_cli(&format!("report stacks {options}"))
            .assert_exit_code(2)
            .assert_output_contains(&[expected_message]);
    }
    assert_eq!(read_text(sandbox.path("stacks/web-1.folded")), "main;parse 600\nmain;copy 400\n");
}
