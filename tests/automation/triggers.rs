//! Alertmanager's alerts, and the jobs that triggers start for them.

use std::{path::Path, thread};

use reqwest::Method;

use fleetcap_test_support::*;

use crate::{
    PROFILE_RECIPE, build_webhook_alert, create_token, post_alerts, start_alertmanager,
    wait_for_first_alert, wait_for_trigger_run,
};

fn start_fleet_with_trigger(builder: FleetBuilder, trigger_options: &str) -> Fleet {
    builder
        .with_config(&format!(
            "[[triggers]]\nname = 'slow'\nmatch = 'alertname=Slow'\n{trigger_options}"
        ))
        .start()
}

fn build_slow_alert(status: &str, host: &str) -> Value {
    build_webhook_alert(status, json!({ "alertname": "Slow", "host": host }))
}

/// Starts Alertmanager and Prometheus, with one alert rule that fires until a host is drained.
fn start_prometheus(fleet: &Fleet, programs: [&Path; 2], ports: &[Port; 2]) -> [Service; 2] {
    let rule = json!({
        "alert": "Slow", "expr": "fleetcap_hosts_draining == 0", "labels": { "host": "WEB-1" },
    });
    write_file(
        fleet.path("rules.yml"),
        json!({ "groups": [{ "name": "g", "rules": [rule] }] }).to_string(),
    );
    let build_static_config = |port: &Port| json!([{ "targets": [port.to_string()] }]);
    let config = json!({
        "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
        "rule_files": ["rules.yml"],
        "alerting": { "alertmanagers": [{ "static_configs": build_static_config(&ports[0]) }] },
        "scrape_configs": [{ "job_name": "fleetcap", "static_configs": build_static_config(&fleet.metrics_port) }],
    });
    write_file(fleet.path("prometheus.yml"), config.to_string());
    let mut command = fleet.build_command(programs[1]);
    command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]);
    command.arg("--rules.alert.resend-delay=1s").arg(format!("--web.listen-address={}", ports[1]));
    [start_alertmanager(fleet, programs[0], &ports[0]), fleet.start_service("prometheus", command)]
}

#[test]
fn prometheus_alert_starts_one_job_that_outlives_it_and_lists_files() {
    let Some(alertmanager) = find_program("prometheus-alertmanager") else { return };
    let Some((prometheus, builder)) = find_program("prometheus").zip(Fleet::builder()) else {
        return;
    };
    let trigger_options =
        "recipe = 'trace'\non = 'name={host}'\nfor = '10m'\nuntil_resolved = true";
    let fleet = start_fleet_with_trigger(builder, trigger_options);
    let [host, other] = ["web-1", "web-2"].map(|name| fleet.build_host(name).start());
    let ports = [(); 2].map(|()| Port::reserve());
    let _servers = start_prometheus(&fleet, [&alertmanager, &prometheus], &ports);

    let alert = wait_for_first_alert(&fleet);
    let id = as_text(&wait_for_trigger_run(&fleet, &alert)["job"]).to_owned();
    let get_alert = || fleet.get(&format!("/alerts/{alert}"));
    fleet.build_cli(&format!("wait {id} --until recording")).assert_success();
    (0..3).for_each(|_| drop(fleet.build_cli(&format!("snapshot {id}")).assert_success()));
    wait_until("Alertmanager has sent the alert three times", || {
        get_alert()["count"].as_u64() >= Some(3)
    });
    fleet.build_cli("hosts drain web-2").assert_success();
    wait_until("the alert resolves", || get_alert()["state"] == "resolved");

    assert_eq!(fleet.get_job(&id)["state"], "running");
    assert!(!host.is_apm_on() && other.list_step_names().is_empty());
    fleet.build_cli(&format!("stop {id}")).assert_success();
    host.assert_host_restored();
    assert_eq!(as_array(&fleet.get("/jobs")).len(), 1);
    fleet.build_cli("alerts").assert_success().assert_output_contains(&[
        &alert,
        "resolved",
        "host=WEB-1",
    ]);
    fleet
        .build_cli(&format!("alerts show {alert}"))
        .assert_success()
        .assert_output_contains(&[&format!("started: job {id}")]);
    let files = fleet.build_cli(&format!("alerts files {alert}")).run_json();
    let snapshots =
        as_array(&files).iter().filter(|file| as_text(&file["name"]).starts_with("snapshot"));
    assert_eq!(snapshots.count(), 4);
    assert!(as_array(&files).iter().all(|file| Path::new(as_text(&file["location"])).is_file()));
}

#[test]
fn resolved_alert_stops_only_job_that_does_not_suspend_apm() {
    let Some(builder) = Fleet::builder() else { return };
    let trigger_options = "for = '10m'\nuntil_resolved = true";
    let second_trigger =
        format!("[[triggers]]\nname = 'x'\nmatch = 'all'\nrecipe = 'profile'\n{trigger_options}");
    let fleet = start_fleet_with_trigger(
        builder,
        &format!("recipe = 'trace'\n{trigger_options}\n{second_trigger}"),
    );
    let _host = fleet.build_host("web-1").with_recipe("profile", PROFILE_RECIPE).start();
    post_alerts(&fleet, &[build_slow_alert("firing", "web-1")]);
    let [tracing, profiling] = ["trace", "profile"].map(|recipe| {
        let job = |jobs: Value| as_array(&jobs).iter().find(|job| job["recipe"] == recipe).cloned();
        let id = as_text(
            &wait_for_value("the trigger has started a job", || job(fleet.get("/jobs")))["id"],
        )
        .to_owned();
        fleet.build_cli(&format!("wait {id} --until recording")).assert_success();
        id
    });

    post_alerts(&fleet, &[build_slow_alert("resolved", "web-1")]);

    // Triggers are evaluated in order, so the first has been skipped when the second's job ends.
    assert_eq!(fleet.wait_for_job_end(&profiling)["state"], "succeeded");
    assert_eq!(fleet.get_job(&tracing)["captures"][0]["phase"], "recording");
}

#[test]
fn alert_storm_is_limited_by_cool_down_and_hourly_cap() {
    let Some(builder) = Fleet::builder() else { return };
    let fleet =
        start_fleet_with_trigger(builder, "recipe = 'profile'\nfor = '0s'\nmax_jobs_per_hour = 2");
    let names = ["web-1", "web-2", "web-3"];
    let _hosts =
        names.map(|name| fleet.build_host(name).with_recipe("profile", PROFILE_RECIPE).start());
    let storm = (0..120).map(|number| {
        build_webhook_alert(
            "firing",
            json!({ "alertname": "Slow", "instance": format!("{}:{number}", names[number % 3]) }),
        )
    });

    let alerts = post_alerts(&fleet, &storm.collect::<Vec<_>>());

    let trigger_runs: Vec<Value> =
        alerts.iter().map(|alert| wait_for_trigger_run(&fleet, alert)).collect();
    let count_blocked_by = |limit| {
        trigger_runs
            .iter()
            .filter(|trigger_run| trigger_run["why"].to_string().contains(limit))
            .count()
    };
    assert_eq!(as_array(&fleet.get("/jobs")).len(), 2);
    assert_eq!(
        [count_blocked_by("`cool_down`"), count_blocked_by("`max_jobs_per_hour`")],
        [78, 40]
    );
}

#[test]
fn labels_and_scoped_senders_cannot_target_other_hosts() {
    let Some(builder) = Fleet::builder() else { return };
    let fleet = start_fleet_with_trigger(builder, "recipe = 'trace'\non = 'name={host}'");
    let hosts = ["web-1", "db-1"].map(|name| fleet.build_host(name).start());

    for value in ["*", "web-?", "web-1,name!=x", ""] {
        let alert = post_alerts(&fleet, &[build_slow_alert("firing", value)]).remove(0);
        assert_eq!(wait_for_trigger_run(&fleet, &alert)["state"], "refused", "{value:?}");
    }
    let scoped_token = create_token(&fleet, "web --role sender --on name=web-*");
    let body = json!({ "alerts": [build_slow_alert("firing", "db-1")] });
    let (_, response) =
        fleet.send_request(&scoped_token, Method::POST, "/api/v1/hooks/alertmanager", |request| {
            request.json(&body)
        });

    assert_contains_all(
        as_text(&wait_for_trigger_run(&fleet, as_text(&response["alerts"][0]))["why"]),
        &["out of scope"],
    );
    let unscoped_alert = post_alerts(&fleet, &[build_slow_alert("firing", "*")]).remove(0);
    let body = json!({ "alerts": [build_slow_alert("resolved", "*")] });
    fleet.send_request(&scoped_token, Method::POST, "/api/v1/hooks/alertmanager", |request| {
        request.json(&body)
    });
    assert_eq!(fleet.get(&format!("/alerts/{unscoped_alert}"))["state"], "firing");
    assert!(hosts.iter().all(|host| host.list_step_names().is_empty()));
}

#[test]
fn alert_starts_one_job_across_restarts_and_controllers() {
    let Some(builder) = Fleet::builder() else { return };
    let Some(postgres) = Postgres::start(&builder.sandbox) else { return };
    let shared_config =
        format!("database_url = '{}'\nstore_url = 'share'", postgres.create_database());
    let fleet = start_fleet_with_trigger(
        builder.with_config(&shared_config),
        "recipe = 'trace'\nfor = '0s'\ncool_down = '0s'",
    );
    let host = fleet.build_host("web-1").start();
    let [listen, metrics] = [(); 2].map(|()| Port::reserve());
    let mut second_controller = fleet.build_command(get_cli_path());
    second_controller
        .args(["controller", "--config", "controller.toml"])
        .env("FLEETCAP_DATA_DIR", "second");
    second_controller.env("FLEETCAP_LISTEN", listen.to_string());
    second_controller.env("FLEETCAP_METRICS_LISTEN", metrics.to_string());
    let second_controller = fleet.start_service("second", second_controller);
    let is_ready = || matches!(http_get(&format!("http://{metrics}/readyz")), Some((200, _)));
    second_controller.wait_until("the second controller is ready", is_ready);
    let send_alert = || post_alerts(&fleet, &[build_slow_alert("firing", "web-1")]).remove(0);

    let alerts = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(send_alert)).map(|handle| handle.join().unwrap())
    });
    fleet.controller.kill();
    fleet.start_controller();

    assert_eq!(alerts, [(); 4].map(|()| send_alert()));
    assert_eq!(
        fleet.wait_for_job_end(as_text(&wait_for_trigger_run(&fleet, &alerts[0])["job"]))["state"],
        "succeeded"
    );
    assert_eq!((as_array(&fleet.get("/jobs")).len(), host.list_step_runs("start").len()), (1, 1));
}

#[test]
fn invalid_payload_gets_4xx_with_reason() {
    let Some(fleet) = Fleet::start() else { return };
    let (sender, viewer) =
        (create_token(&fleet, "s --role sender"), create_token(&fleet, "v --role viewer"));
    let post = |token: &str, body: String| {
        fleet.send_request(token, Method::POST, "/api/v1/hooks/alertmanager", |request| {
            request.body(body)
        })
    };

    for (token, body, expected_status, reason) in [
        (&sender, "{".to_owned(), 400, "EOF"),
        (&sender, r#"{"version": "5", "alerts": []}"#.to_owned(), 400, "version 5"),
        (&sender, r#"{"alerts": [{"status": "firing"}]}"#.to_owned(), 400, "labels"),
        (&sender, " ".repeat((8 << 20) + 1), 413, "8 MiB"),
        (&viewer, r#"{"alerts": []}"#.to_owned(), 403, "role"),
    ] {
        let (actual_status, response) = post(token, body);
        assert_eq!(actual_status, expected_status, "{response}");
        assert_contains_all(as_text(&response["error"]), &[reason]);
    }
    assert_eq!(
        fleet.send_request(&sender, Method::GET, "/api/v1/alerts", |request| request).0,
        403
    );
}
