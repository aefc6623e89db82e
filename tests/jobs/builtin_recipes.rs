//! The built-in recipes, on real processes.

use fleetcap_test_support::*;

#[test]
fn dotnet_cpu_finds_hot_method_on_three_hosts() {
    let Some(shop) = Shop::build() else { return };
    let Some(fleet) = Fleet::start() else { return };
    let roles = [("web-1", "web"), ("web-2", "web"), ("web-3", "web"), ("db-1", "db")];
    let _hosts = roles.map(|(name, role)| {
        let app = shop.start(&fleet, "--cpu 10");
        let config = format!("apps = ['{}']\nlabels.role = '{role}'", app.pid());
        (fleet.build_host(name).with_config(&config).start(), app)
    });

    let output = fleet
        .build_cli(
            "capture dotnet-cpu --on role=web --app shop --for 10s --snapshot-every 5s --out \
             traces",
        )
        .assert_success();
    output.assert_output_contains(&["BurnCpu"]);

    let job = fleet.get_job("last");
    assert_eq!(as_array(&job["captures"]).len(), 3);
    assert!(!fleet.path("traces/db-1").exists());
    for host in ["web-1", "web-2", "web-3"] {
        let capture = get_host_capture(&job, host);
        assert_eq!(capture["state"], "succeeded");
        let files = assert_downloaded(capture, &fleet.path("traces"));
        let traces: Vec<_> = files
            .iter()
            .filter(|file| file.extension().is_some_and(|extension| extension == "pprof"))
            .collect();
        assert!(traces.len() >= 2, "expected a periodic and a final snapshot: {traces:?}");
        for trace in traces {
            let report = fleet.build_fleetcap_cli("report").arg(trace).run_json();
            assert_eq!(report["truncated"], false, "{trace:?} is truncated");
        }
    }

    let job_report = fleet.build_cli("report").arg(as_text(&job["id"])).run_json();
    assert_contains_all(as_text(&job_report["functions"][0]["name"]), &["Shop.Pricing", "BurnCpu"]);
    let is_sleeping_function =
        |function: &&Value| as_text(&function["name"]).contains("WaitForDelivery");
    let max_total = job_report["functions"][0]["total"].as_u64().unwrap();
    for function in as_array(&job_report["functions"]).iter().filter(is_sleeping_function) {
        assert!(
            function["total"].as_u64().unwrap() * 10 < max_total,
            "a sleeping function has too much CPU time: {function}"
        );
    }
    let file_report = fleet.build_fleetcap_cli("report traces").run_json();
    assert_eq!(file_report["samples"], job_report["samples"]);
}

#[test]
fn dotnet_exceptions_reports_caught_exception() {
    let Some(shop) = Shop::build() else { return };
    let Some(fleet) = Fleet::start() else { return };
    let app = shop.start(&fleet, "--cpu 1");
    let _host = fleet.build_host("web-1").with_config(&format!("apps = ['{}']", app.pid())).start();

    fleet.build_cli("apps").assert_success().assert_output_contains(&[
        "web-1",
        "shop",
        &app.pid().to_string(),
    ]);
    let output =
        fleet.build_cli("capture dotnet-exceptions --on all --app sh* --for 5s").assert_success();
    output.assert_output_contains(&["PaymentDeclinedException"]);
    assert!(fleet.build_cli("report last").run_json()["exceptions"].as_u64().unwrap() > 0);
}

#[test]
fn process_recipe_measures_all_matching_processes() {
    let Some(fleet) = Fleet::start() else { return };
    let name = format!("idle{}", fastrand::u32(..));
    let apps = ["a", "b"].map(|suffix| fleet.start_idle_app(&format!("{name}{suffix}")));
    let host = fleet.build_host("web-1").start();

    let job = fleet
        .build_cli(&format!("capture process --on all --app {name}* --for 2s --out got"))
        .run_json();

    let pids =
        as_array(&job["captures"]).iter().map(|capture| capture["pid"].as_u64().unwrap() as u32);
    let (mut pids, mut expected) = (pids.collect::<Vec<_>>(), apps.each_ref().map(Service::pid));
    pids.sort();
    expected.sort();
    assert_eq!(pids, expected);
    for capture in as_array(&job["captures"]) {
        assert_eq!(capture["apm"], "untouched");
        assert!(!assert_downloaded(capture, &fleet.path("got")).is_empty());
    }
    assert_eq!(host.list_step_names(), [""; 0]);
    fleet
        .build_fleetcap_cli("report got")
        .assert_success()
        .assert_output_contains(&["web-1", "memory", "threads"]);
}
