//! Tests the reports that the .NET recipes produce.

use std::{fs::File, io::Read};

use crate::*;

#[test]
fn every_trace_has_method_names_and_pause_closes_session() {
    let Some(shop) = Shop::build() else { return };
    let Some(fleet) = Fleet::start() else { return };
    let app = shop.start(&fleet, "");
    let _host = build_host_for_pid(&fleet, app.pid()).start();
    let idle_socket_count = count_sockets(app.pid());
    let job = start_long_capture(&fleet, "dotnet-cpu --app shop --set sampler=eventpipe");
    let run_action = |command| fleet.build_cli(command).arg(&job).assert_success();

    run_action("snapshot");
    run_action("pause");
    wait_until("the session has ended", || count_sockets(app.pid()) == idle_socket_count);
    run_action("resume");
    wait_until("a session runs", || count_sockets(app.pid()) > idle_socket_count);
    run_action("stop");
    run_action("wait");

    let mut files = download_last_job(&fleet);
    files.retain(|path| path.extension() == Some("nettrace".as_ref()));
    assert_eq!(files.len(), 3, "{files:?}");
    let name: Vec<u8> = "WaitForDelivery".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in files {
        assert_eq!(fleet.build_fleetcap_cli("report").arg(&file).run_json()["truncated"], false);
        assert!(std::fs::read(&file).unwrap().windows(name.len()).any(|bytes| bytes == name));
    }
}

#[test]
fn alloc_distinguishes_short_lived_from_leaked_objects() {
    let Some(shop) = Shop::build() else { return };
    let Some(fleet) = Fleet::start() else { return };
    let app = shop.start(&fleet, "--cpu 1 --allocate");
    let _host = build_host_for_pid(&fleet, app.pid()).start();

    let job = start_long_capture(&fleet, "dotnet-alloc --app shop --set lifetime=true");
    wait_until("the capture has ten collections", || {
        fleet.build_cli("snapshot").arg(&job).assert_success();
        let report = fleet.build_cli("report --json").arg(&job).run();
        let report: Value = serde_json::from_str(&report.stdout).unwrap_or_default();
        report["gc"]["pauses"].as_u64() >= Some(10)
    });
    fleet.build_cli("stop").arg(&job).assert_success();
    fleet.build_cli("wait").arg(&job).assert_success();

    let report = fleet.build_cli("report").arg(&job).run_json();
    let baskets = find_item(&report["allocation_sites"], "type", "Shop.Basket").unwrap();
    assert_contains_all(as_text(&baskets["function"]), &["FillBasket"]);
    let get_object_count =
        |name, key| find_item(&report["lifetimes"], "type", name).unwrap()[key].as_u64().unwrap();
    assert!(
        get_object_count("Basket", "died_young") > get_object_count("Basket", "alive"),
        "{report:#}"
    );
    // The app retains every receipt. The list's backing arrays are another type, and are collected.
    let receipts = as_array(&report["lifetimes"]).iter().find(|row| row["type"] == "Shop.Receipt");
    let receipts = receipts.unwrap();
    assert!(receipts["alive"].as_u64() > Some(0), "{report:#}");
    assert_eq!([&receipts["died_young"], &receipts["died_later"]], [0, 0], "{report:#}");
}

#[test]
fn heap_reports_growing_type() {
    let Some(shop) = Shop::build() else { return };
    let Some(fleet) = Fleet::start() else { return };
    let app = shop.start(&fleet, "--cpu 1 --allocate");
    let _host = build_host_for_pid(&fleet, app.pid()).start();

    let report = capture_events(&fleet, "dotnet-heap --app shop", |report| {
        report["heap"][0]["type"] == "Shop.Receipt"
            && report["heap"][0]["objects_growth"].as_i64() > Some(0)
    });

    assert_eq!(report["dropped_events"], 0);
    fleet.build_cli("report last").assert_success().assert_output_contains(&["Shop.Receipt"]);
}

#[test]
fn triage_reports_every_problem_category() {
    let Some(shop) = Shop::build() else { return };
    let Some(fleet) = Fleet::start() else { return };
    let app = shop.start(&fleet, "--allocate --contend --starve --web");
    let _host = build_host_for_pid(&fleet, app.pid()).start();

    capture_events(&fleet, "dotnet-triage --app shop", |report| {
        let slow_route = find_item(&report["requests"], "route", "/slow");
        find_item(&report["functions"], "name", "BurnCpu").is_some()
            && find_item(&report["exception_sites"], "type", "PaymentDeclined").is_some()
            && find_item(&report["contention_sites"], "function", "CountStock").is_some()
            && report["gc"]["pauses"].as_u64() > Some(0)
            && report["starvation"]["injections"].as_u64() > Some(0)
            && slow_route.is_some_and(|route| route["slowest_ms"].as_f64() > Some(250.0))
    });
}

#[test]
fn dump_requires_host_opt_in_and_removes_staging_directory() {
    let Some(shop) = Shop::build() else { return };
    let Some(fleet) = Fleet::start() else { return };
    let app = shop.start(&fleet, "--cpu 1");
    let _hosts =
        [build_host_for_pid(&fleet, app.pid()).start(), fleet.build_host("strict").start()];
    fleet
        .build_cli("capture dotnet-dump --on name=strict --app shop")
        .assert_exit_code(2)
        .assert_output_contains(&["dotnet-dump"]);

    // The capture ends when the dump is written, without waiting for the `--for` duration.
    fleet
        .build_cli("capture dotnet-dump --on name=web-1 --app shop --for 10m --set kind=mini --yes")
        .assert_success();

    let [dump] = &download_last_job(&fleet)[..] else { panic!("expected exactly one file") };
    assert_is_core_dump(dump);
    assert_eq!(count_staging_directories(fleet.path("home")), 0);
    fleet.build_cli("report last").run().assert_output_contains(&["dotnet-dump analyze"]);
}

pub fn assert_is_core_dump(dump: &PathBuf) {
    const CORE: u8 = 4;
    let mut header = [0; 17];
    File::open(dump).unwrap().read_exact(&mut header).unwrap();
    assert_eq!((&header[..4], header[16]), (&b"\x7FELF"[..], CORE));
}
