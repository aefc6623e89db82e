//! Enrolling, listing, draining and removing hosts, and the state of their APM.

use fleetcap_common::setup::JoinToken;
use fleetcap_protocol::model::{Digest, Secret, SwitchState};

use fleetcap_test_support::{
    Value, as_array, as_text, assert_contains_all, http_get, json, read_text,
};

use crate::{
    harness::{ApiResponse, TestController, collect_field},
    jobs::build_job_request,
    on_both_databases,
};

on_both_databases! {
    join_token_cannot_take_over_enrolled_name,
    exhausted_expired_or_revoked_join_token_is_rejected,
    draining_host_accepts_only_apm_restore,
    recipe_differences_are_reported,
    apm_is_on_only_if_online_host_reports_it,
    clearing_obligation_requires_audited_reason,
}

/// Creates a join token from `request`, and returns its secret.
pub fn create_join_secret(controller: &TestController, request: Value) -> String {
    let token: JoinToken =
        as_text(&controller.post("/join-tokens", request).assert_success()["token"])
            .parse()
            .unwrap();
    assert_eq!(
        token.ca_sha256,
        Some(Digest::from_content(&controller.get_anonymously("/api/v1/ca").body))
    );
    token.secret.expose().to_owned()
}

fn enroll_host(
    controller: &TestController,
    join_token_secret: &str,
    name: &str,
    key: &Secret,
) -> ApiResponse {
    controller
        .with_token(join_token_secret)
        .post("/worker/enrol", json!({"name": name, "key": key, "labels": {}}))
}

fn post_host_action(
    controller: &TestController,
    action: &str,
    selector: &str,
    reason: Option<&str>,
) -> ApiResponse {
    controller.post("/hosts/actions", json!({"action": action, "on": selector, "reason": reason}))
}

fn join_token_cannot_take_over_enrolled_name(controller: TestController) {
    let controller = controller.start();
    let (old_host, join_token_secret) =
        (controller.start_host("web-1"), controller.read_join_token().secret);
    let (join_token_secret, key) = (join_token_secret.expose(), Secret::random());
    enroll_host(&controller, join_token_secret, "WEB-1", &key)
        .assert_error(409, &["another machine", "hosts remove"]);
    assert_eq!(controller.get_audit_entry("host.enrol")["refused"], true);
    enroll_host(&controller, join_token_secret, "web-2", &Secret::new("short"))
        .assert_error(400, &["32 to 256"]);
    enroll_host(&controller, &controller.token, "web-2", &key)
        .assert_error(401, &["invalid join-token"]);
    old_host.client.get("/worker/welcome").assert_success();

    assert_eq!(
        post_host_action(&controller, "remove", "name=web-1", None).assert_success(),
        json!(["web-1"])
    );
    old_host.client.get("/worker/welcome").assert_error(401, &["removed", "enroll it again"]);
    let old_client = old_host.client.clone();
    drop(old_host);
    let _reimaged = controller.start_host("web-1");
    old_client.get("/worker/welcome").assert_error(401, &["not enrolled with this key"]);
    assert_eq!(
        controller.wait_for_job_end(&controller.submit_job(build_job_request(json!({}))))["state"],
        "succeeded"
    );
}

fn exhausted_expired_or_revoked_join_token_is_rejected(controller: TestController) {
    let controller = controller.start();
    let (single_use_secret, key) =
        (create_join_secret(&controller, json!({"name": "once", "uses": 1})), Secret::random());
    enroll_host(&controller, &single_use_secret, "web-1", &key).assert_success();
    enroll_host(&controller, &single_use_secret, "web-1", &key).assert_success();
    enroll_host(&controller, &single_use_secret, "web-2", &key)
        .assert_error(401, &["`once` has no remaining uses"]);

    let expired_secret = create_join_secret(&controller, json!({"name": "brief"}));
    controller.update_rows("UPDATE tokens SET expires_at = 1 WHERE name = 'brief'".into());
    enroll_host(&controller, &expired_secret, "web-2", &key).assert_error(401, &["expired"]);

    controller.delete("/join-tokens/first").assert_success();
    enroll_host(&controller, controller.read_join_token().secret.expose(), "web-2", &key)
        .assert_error(401, &["revoked"]);
    assert_eq!(
        collect_field(&controller.get("/join-tokens").assert_success(), "name"),
        ["brief", "once"]
    );
    assert_eq!(collect_field(&controller.get("/hosts").assert_success(), "name"), ["web-1"]);
    controller
        .post("/join-tokens", json!({"name": "x", "labels": {"name": "y"}}))
        .assert_error(400, &["built in"]);
}

fn draining_host_accepts_only_apm_restore(controller: TestController) {
    let controller = controller.start();
    let _draining = controller.start_host("web-1");
    let _host_without_switch = controller.start_host_with(
        "web-2",
        controller.read_join_token().secret.expose(),
        |state| state.switch = None,
    );
    assert_eq!(
        post_host_action(&controller, "drain", "name=web-1", None).assert_success(),
        json!(["web-1"])
    );
    let plan = controller.post("/jobs/plan", build_job_request(json!({}))).assert_success();
    assert_eq!(collect_field(&plan["captures"], "host"), ["web-2"]);
    assert_contains_all(plan["warnings"].to_string(), &["draining", "web-1"]);
    controller
        .post("/jobs", build_job_request(json!({"on": "name=web-1"})))
        .assert_error(400, &["undrain"]);

    let restore = controller
        .wait_for_job_end(&controller.submit_job(json!({"recipe": "apm-restore", "on": "all"})));
    assert_eq!(
        (collect_field(&restore["captures"], "host"), as_text(&restore["for"])),
        (vec!["web-1"], "0s")
    );
    assert_contains_all(restore["warnings"].to_string(), &["no APM switch", "web-2"]);
    assert_eq!(
        post_host_action(&controller, "undrain", "all", None).assert_success(),
        json!(["web-1"])
    );
}

fn recipe_differences_are_reported(controller: TestController) {
    let controller = controller.start();
    let _default_hosts = ["web-1", "web-2"].map(|name| controller.start_host(name));
    let _edited_host = controller.start_host_with(
        "web-3",
        controller.read_join_token().secret.expose(),
        |state| {
            state.catalog.recipes.get_mut("dump").unwrap().digest = Digest::from_content(b"edited");
        },
    );
    let recipes = controller.get("/recipes").assert_success();
    assert_eq!(
        collect_field(&recipes, "name"),
        ["cpu", "dump", "dump", "plain", "restart", "trace"]
    );
    let hosts = controller.get("/hosts").assert_success();
    let differing: Value =
        as_array(&hosts).iter().map(|host| host["differing_recipes"].clone()).collect();
    assert_eq!(differing, json!([[], [], ["dump"]]));
    let plan = controller
        .post("/jobs/plan", build_job_request(json!({"recipe": "dump"})))
        .assert_success();
    assert_contains_all(plan["warnings"].to_string(), &["differs between hosts"]);
}

fn apm_is_on_only_if_online_host_reports_it(controller: TestController) {
    let controller = controller.start();
    let switches = [Some(SwitchState::On), Some(SwitchState::Off), None, Some(SwitchState::On)];
    let start_host = |(number, switch)| {
        let join_token_secret = controller.read_join_token().secret;
        controller.start_host_with(&format!("web-{number}"), join_token_secret.expose(), |state| {
            state.switch = switch
        })
    };
    let hosts: Vec<_> = switches.into_iter().enumerate().map(start_host).collect();
    hosts[3].shut_down(&controller);
    assert_eq!(
        collect_field(&controller.get("/apm").assert_success(), "state"),
        ["on", "off", "not configured", "unknown"]
    );
    hosts[0].lock_state().is_muted = true;
    hosts[0].lock_state().switch = Some(SwitchState::Off);
    let fresh = controller.get("/apm?fresh=true").assert_success();
    assert_eq!(collect_field(&fresh, "state"), ["off", "off", "not configured", "unknown"]);
    assert_contains_all(
        as_text(&controller.get("/apps").assert_success()[3]["error"]),
        &["offline"],
    );
}

fn clearing_obligation_requires_audited_reason(mut controller: TestController) {
    controller.settings.metrics_listen = Some("127.0.0.1:0".parse().unwrap());
    let controller = controller.start();
    let assert_gauges = |online, off, overdue| {
        let (_, text) =
            http_get(read_text(controller.settings.data_dir.join("metrics.url")).trim()).unwrap();
        let lines =
            [("hosts_online", online), ("apm_off_hosts", off), ("apm_overdue_hosts", overdue)];
        let lines = lines.map(|(name, value): (&str, u32)| format!("\nfleetcap_{name} {value}\n"));
        assert_contains_all(text, &lines.each_ref().map(String::as_str));
    };
    let hosts = ["web-1", "web-2", "web-3"].map(|name| controller.start_host(name));
    assert_gauges(3, 0, 0);
    let id = controller
        .submit_job(build_job_request(json!({"recipe": "trace", "for": "50m", "consent": true})));
    controller.wait_for_job(&id, |job| collect_field(&job["captures"], "apm") == ["off"; 3]);
    assert_eq!(collect_field(&controller.get("/apm").assert_success(), "state"), ["off"; 3]);
    assert_gauges(3, 3, 0);
    hosts[..2].iter().for_each(|host| host.shut_down(&controller));
    controller.wait_for_job(&id, |job| {
        collect_field(&job["captures"], "apm") == ["unknown", "unknown", "off"]
    });
    controller.update_rows("UPDATE captures SET apm_due = 1 WHERE host <> 'web-3'".into());
    assert_gauges(1, 3, 2);
    assert_eq!(controller.get("/apm").assert_success()[0]["obligations"][0]["overdue"], true);

    post_host_action(&controller, "remove", "name=web-1", None)
        .assert_error(409, &["web-1", "`reason`"]);
    post_host_action(&controller, "clear_obligations", "all", Some(" "))
        .assert_error(400, &["`reason`"]);
    assert_gauges(1, 3, 2);
    post_host_action(&controller, "remove", "name=web-1", Some("scrapped")).assert_success();
    assert_contains_all(
        as_text(&controller.get_audit_entry("host.remove")["detail"]),
        &["web-1", &id, "scrapped"],
    );
    // The healthy, running capture on web-3 keeps its obligation.
    assert_eq!(
        post_host_action(&controller, "clear_obligations", "all", Some("seen on")).assert_success(),
        json!(["web-2"])
    );
    assert_gauges(1, 1, 0);
}
