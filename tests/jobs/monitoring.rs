//! The metrics, health and readiness endpoints.

use fleetcap_test_support::*;

#[test]
fn metrics_count_online_and_apm_off_hosts() {
    let Some(fleet) = Fleet::start() else { return };
    let wait_for_metric =
        |series: &str, expected| wait_until(series, || fleet.get_metric(series) == Some(expected));
    for series in ["hosts_online", "apm_off_hosts", "apm_overdue_hosts"] {
        wait_for_metric(&format!("fleetcap_{series}"), 0.0);
    }
    let hosts = ["web-1", "web-2"].map(|name| fleet.build_host(name).start());
    wait_for_metric("fleetcap_hosts_online", 2.0);

    fleet.start_detached_job("trace --on name=web-1 --for 10m");
    wait_for_metric("fleetcap_apm_off_hosts", 1.0);
    assert_eq!(fleet.get_metric("fleetcap_apm_overdue_hosts"), Some(0.0));
    fleet.build_cli("stop last").assert_success();
    wait_for_metric("fleetcap_apm_off_hosts", 0.0);
    hosts[1].worker.terminate();
    wait_for_metric("fleetcap_hosts_online", 1.0);

    let (_, metrics_text) = fleet.get_monitoring_endpoint("/metrics").unwrap();
    let mut series = metrics_text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    assert_eq!(
        series.find(|line| !line.starts_with("fleetcap_") && !line.starts_with("process_")),
        None
    );
}

#[test]
fn controller_without_redis_is_healthy_but_not_ready() {
    let Some(fleet) = Fleet::start() else { return };
    let get_status = |path| fleet.get_monitoring_endpoint(path).unwrap().0;

    fleet.redis.kill();
    wait_until("/readyz returns 503", || get_status("/readyz") == 503);
    assert_contains_all(fleet.get_monitoring_endpoint("/readyz").unwrap().1, &["redis"]);
    assert_eq!(get_status("/healthz"), 200);

    fleet.start_redis();
    wait_until("/readyz returns 200", || get_status("/readyz") == 200);
}

#[test]
fn worker_serves_metrics_on_metrics_listen() {
    let Some(fleet) = Fleet::start() else { return };
    let port = Port::reserve();
    let _host =
        fleet.build_host("web-1").with_config(&format!("metrics_listen = '{port}'")).start();

    let (status, metrics_text) = http_get(&format!("http://{port}/metrics")).unwrap();

    assert_eq!(status, 200);
    assert!(metrics_text.lines().any(|line| line.starts_with("fleetcap_")), "{metrics_text}");
}

#[test]
fn metrics_describe_build_process_and_request_latency() {
    let Some(fleet) = Fleet::start() else { return };
    let series = r#"fleetcap_http_request_seconds_count{method="GET",route="/api/v1/jobs/{job}"}"#;

    for job in ["0123", "4567"] {
        fleet.build_cli("status").arg(job).assert_exit_code(2);
    }

    assert_eq!(fleet.get_metric(series), Some(2.0));
    let build_info = format!(r#"fleetcap_build_info{{version="{}"}}"#, env!("CARGO_PKG_VERSION"));
    assert_eq!(fleet.get_metric(&build_info), Some(1.0));
    let resident_bytes = fleet.get_metric("process_resident_memory_bytes").unwrap();
    let peak_bytes = get_peak_memory_bytes(fleet.controller.pid()) as f64;
    assert!((peak_bytes / 4.0..peak_bytes * 2.0).contains(&resident_bytes), "{resident_bytes}");
}

#[test]
fn json_logs_have_a_line_for_each_job_and_offline_host() {
    let Some(fleet) = Fleet::start() else { return };
    fleet.controller.terminate();
    let mut command = fleet.build_command(get_cli_path());
    command.args(["controller", "--config"]).arg(fleet.path("controller.toml"));
    command.env("FLEETCAP_LOG_FORMAT", "json").env("FLEETCAP_LOG", "fleetcap=info");
    let controller = fleet.start_service("json-controller", command);
    controller.wait_until("the controller is ready", || {
        fleet.get_monitoring_endpoint("/readyz").is_some_and(|(status, _)| status == 200)
    });
    let host = fleet.build_host("web-1").env("FLEETCAP_LOG_FORMAT", "json").start();

    let job = fleet.build_cli("capture trace --on all --for 0s --yes").run_json();
    host.worker.terminate();
    wait_until("the host is logged as offline", || controller.log().contains("host is offline"));
    controller.terminate();

    let parse_lines = |log: String| -> Vec<Value> {
        log.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    };
    let lines = parse_lines(controller.log());
    let find_line = |message: &str| lines.iter().find(|line| line["message"] == message).unwrap();
    assert_eq!(find_line("job accepted")["job"], job["id"]);
    assert_eq!(find_line("job ended")["state"], "succeeded");
    assert_eq!(find_line("host is offline")["host"], "web-1");
    assert_eq!(find_line("host is offline")["level"], "INFO");
    assert!(!parse_lines(host.worker.log()).is_empty());
}

#[test]
fn fatal_error_is_logged_as_json() {
    for command in ["controller --config missing.toml", "worker --config missing.toml"] {
        let sandbox = Sandbox::new();
        let output = sandbox.build_fleetcap_cli(command).env("FLEETCAP_LOG_FORMAT", "json").run();
        let line: Value = serde_json::from_str(&output.stderr).unwrap();
        assert_eq!(line["level"], "ERROR");
        assert_contains_all(as_text(&line["message"]), &["missing.toml"]);
    }
}
