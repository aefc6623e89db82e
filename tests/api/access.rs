//! Token roles and scopes, and request limits.

use std::num::NonZeroU16;

use reqwest::Method;

use fleetcap_test_support::{
    Port, Value, as_array, as_text, assert_contains_all, json, list_files_recursively, read_text,
    wait_until,
};

use crate::{
    harness::{TestController, collect_field, send_request},
    hosts::create_join_secret,
    jobs::build_job_request,
    on_both_databases,
};

on_both_databases! {
    every_route_enforces_token_kind_and_role,
    expired_or_revoked_token_is_rejected,
    scoped_token_accesses_only_its_scope,
    host_cannot_change_pinned_labels_or_existing_job_scope,
    token_cannot_create_broader_token,
    audit_of_failed_authentication_is_rate_limited,
}

fn every_route_enforces_token_kind_and_role(mut controller: TestController) {
    let closed_port = Port::reserve();
    let tracker = format!("kind = 'github'\nurl = 'http://{closed_port}/a/b'\ntoken = 't'");
    controller.settings.trackers.push(toml::from_str(&tracker).unwrap());
    let controller = controller.start();
    let notification = json!({"alerts": [{"status": "firing", "labels": {}}]});
    let alert =
        controller.post("/hooks/alertmanager", notification.clone()).assert_success()["alerts"][0]
            .clone();
    let host = controller.start_host("web-1");
    let id = controller.submit_job(build_job_request(json!({})));
    host.upload(&format!("{id}-0"), "x", b"data").assert_success();
    host.upload(&format!("{id}-0"), "x.folded", b"main 1\n").assert_success();
    controller.wait_for_job_end(&id);
    let roles = ["viewer", "operator", "admin"];
    let clients = roles.map(|role| {
        controller.create_client_with_token(json!({"name": format!("a-{role}"), "role": role}))
    });
    let invalid_clients = [
        controller.with_token("guess"),
        host.client.clone(),
        controller.with_token(controller.read_join_token().secret.expose()),
    ];
    let no_body = || Value::Null;
    let routes = [
        ("viewer", "GET /whoami", no_body()),
        ("viewer", "GET /version", no_body()),
        ("viewer", "GET /hosts", no_body()),
        ("viewer", "GET /hosts/checks", no_body()),
        ("viewer", "GET /apps", no_body()),
        ("viewer", "GET /recipes", no_body()),
        ("viewer", "GET /apm", no_body()),
        ("viewer", "GET /jobs", no_body()),
        ("viewer", "GET /jobs/{job}", no_body()),
        ("viewer", "GET /jobs/{job}/captures", no_body()),
        ("viewer", "GET /fleet", no_body()),
        ("viewer", "GET /fleet/recipes", no_body()),
        ("viewer", "GET /traces", no_body()),
        ("viewer", "POST /sign-in-links", no_body()),
        ("viewer", "GET /jobs/{job}/events", no_body()),
        ("viewer", "GET /alerts", no_body()),
        ("viewer", "GET /alerts/{alert}", no_body()),
        ("viewer", "GET /alerts/{alert}/files", no_body()),
        ("viewer", "GET /trackers", no_body()),
        ("viewer", "GET /recorders", no_body()),
        ("operator", "POST /hooks/alertmanager", notification),
        ("operator", "POST /alerts/{alert}/work-item", json!({})),
        ("viewer", "GET /alerts/{alert}/work-item", no_body()),
        ("operator", "GET /jobs/{job}/report", no_body()),
        ("operator", "GET /jobs/{job}/call-tree", no_body()),
        ("operator", "POST /jobs/plan", build_job_request(json!({}))),
        ("operator", "POST /jobs", build_job_request(json!({}))),
        ("operator", "POST /jobs/{job}/actions", json!({"action": "stop"})),
        ("operator", "POST /jobs/{job}/actions", json!({"action": "keep", "kept": true})),
        ("admin", "POST /jobs/{job}/actions", json!({"action": "keep", "kept": false})),
        ("operator", "GET /jobs/{job}/logs", no_body()),
        ("operator", "GET /jobs/{job}/artifacts/{host}/{name}", no_body()),
        ("operator", "GET /jobs/{job}/artifacts", no_body()),
        ("admin", "DELETE /jobs/{job}/artifacts", no_body()),
        ("operator", "POST /jobs/{job}/work-item", json!({})),
        ("viewer", "GET /jobs/{job}/work-item", no_body()),
        (
            "operator",
            "POST /recorders",
            json!({"name": "x", "recipe": build_job_request(json!({}))["recipe"], "on": "gpu"}),
        ),
        ("operator", "DELETE /recorders/{name}", no_body()),
        ("operator", "POST /jobs/stop-all", no_body()),
        ("operator", "POST /hosts/stop-orphans", json!({})),
        ("admin", "POST /hosts/actions", json!({"action": "drain", "on": "all"})),
        ("admin", "POST /tokens", json!({"name": "x", "role": "viewer"})),
        ("admin", "GET /tokens", no_body()),
        ("admin", "DELETE /tokens/{name}", no_body()),
        ("admin", "POST /join-tokens", json!({"name": "x"})),
        ("admin", "GET /join-tokens", no_body()),
        ("admin", "DELETE /join-tokens/{name}", no_body()),
        ("admin", "GET /audit", no_body()),
        ("admin", "GET /doctor", no_body()),
    ];
    for (required_role, route, body) in &routes {
        let path = route.replace("{job}", &id).replace("{host}", "web-1").replace("{name}", "x");
        let path = path.replace("{alert}", as_text(&alert));
        let (method, path) = path.split_once(' ').unwrap();
        let call_route = |client: &crate::harness::Client| {
            let request = client.build_request(method.parse().unwrap(), path);
            send_request(if body.is_null() { request } else { request.json(body) })
        };
        invalid_clients
            .iter()
            .for_each(|invalid_client| call_route(invalid_client).assert_error(401, &["token"]));
        let required_role_index = roles.iter().position(|role| role == required_role).unwrap();
        for client in &clients[..required_role_index] {
            call_route(client).assert_error(403, &[&format!("needs the role {required_role}")]);
            assert_eq!(
                controller.get("/audit?limit=1").assert_success()[0]["refused"],
                true,
                "{route}"
            );
        }
        call_route(&clients[required_role_index]).assert_success();
    }
    controller
        .get_anonymously("/api/v1/hosts")
        .assert_error(401, &["Authorization: Bearer", "admin.toml"]);
    controller.get("/worker/welcome").assert_error(401, &["for enrolled workers"]);

    // Every route in the OpenAPI document must have an entry in `routes`.
    let document = controller.get_anonymously("/api/v1/openapi.json").assert_success();
    let mut documented_route_count = 0;
    for (path, methods) in document["paths"].as_object().unwrap() {
        let path = path.strip_prefix("/api/v1").unwrap();
        for method in methods.as_object().unwrap().keys() {
            let route = format!("{} {path}", method.to_uppercase());
            let takes_no_api_token = path.starts_with("/worker/")
                || ["/ca", "/ca/{token_id}", "/login", "/sign-in-methods"].contains(&path);
            assert!(
                takes_no_api_token || routes.iter().any(|(_, known, _)| *known == route),
                "{route}"
            );
            documented_route_count += usize::from(!takes_no_api_token);
        }
    }
    assert_eq!(documented_route_count, routes.len() - 2);
    for reference in document.to_string().split("#/components/schemas/").skip(1) {
        let name = reference.split('"').next().unwrap();
        assert!(document["components"]["schemas"][name].is_object(), "{name} is not described");
    }
}

fn expired_or_revoked_token_is_rejected(controller: TestController) {
    let controller = controller.start();
    let short_lived = controller
        .create_client_with_token(json!({"name": "brief", "role": "viewer", "expires_in": "1ms"}));
    wait_until("the token expires", || short_lived.get("/whoami").status != 200);
    short_lived.get("/whoami").assert_error(401, &["`brief` expired", "token create"]);

    let request = json!({"name": "ci", "role": "operator"});
    let [superseded, ci] = [(); 2].map(|()| {
        controller.with_token(as_text(
            &controller.post_idempotent("key", "/tokens", request.clone()).assert_success()
                ["token"],
        ))
    });
    superseded.get("/whoami").assert_error(401, &["revoked"]);
    assert!(ci.get("/whoami").assert_success()["expires_at"].is_string());
    controller.post("/tokens", request.clone()).assert_error(409, &["already", "token revoke ci"]);
    controller
        .post("/tokens", json!({"name": "(controller)", "role": "viewer"}))
        .assert_error(400, &["name"]);
    controller.delete("/tokens/cii").assert_error(404, &["did you mean `ci`"]);
    controller.delete("/tokens/ci").assert_success();
    ci.get("/whoami").assert_error(401, &["`ci` was revoked"]);
    assert_eq!(controller.get_audit_entry("authenticate")["by"], "ci");

    let recreated = controller.create_client_with_token(request);
    let listings = controller.get("/tokens").text() + &controller.get("/audit").text();
    let stored = list_files_recursively(&controller.settings.data_dir)
        .iter()
        .map(read_text)
        .collect::<String>();
    assert!(!(listings + &stored).contains(&recreated.token));
}

fn scoped_token_accesses_only_its_scope(controller: TestController) {
    let controller = controller.start();
    let hosts = ["db-1", "web-1"].map(|name| controller.start_host(name));
    let web = controller.create_client_with_token(
        json!({"name": "web", "role": "admin", "on": "role=web", "recipes": ["plain"]}),
    );
    assert_eq!(collect_field(&web.get("/hosts").assert_success(), "name"), ["web-1"]);
    assert_eq!(collect_field(&web.get("/apps").assert_success(), "host"), ["web-1"]);
    assert_eq!(collect_field(&web.get("/apm").assert_success(), "host"), ["web-1"]);
    assert_eq!(collect_field(&web.get("/recipes").assert_success(), "name"), ["plain"]);
    web.post("/jobs", build_job_request(json!({"on": "role=db"})))
        .assert_error(403, &["limited to", "role=web"]);
    web.post("/jobs", build_job_request(json!({"hosts": ["db-1"]})))
        .assert_error(400, &["matches no host"]);
    web.post("/jobs", build_job_request(json!({"recipe": "dump"})))
        .assert_error(403, &["the recipes plain"]);
    web.post("/hosts/actions", json!({"action": "remove", "on": "name=db-1"}))
        .assert_error(403, &[]);
    let own_job = web.submit_job(build_job_request(json!({})));
    assert_eq!(collect_field(&web.wait_for_job_end(&own_job)["captures"], "host"), ["web-1"]);

    let out_of_scope_job = controller.submit_job(build_job_request(json!({"for": "1m"})));
    hosts[0].upload(&format!("{out_of_scope_job}-0"), "x", b"secret").assert_success();
    let other_recipe = controller
        .submit_job(build_job_request(json!({"recipe": "dump", "on": "role=web", "for": "1m"})));
    for id in [&out_of_scope_job, &other_recipe] {
        for path in ["", "/logs", "/artifacts/db-1/x"] {
            web.get(&format!("/jobs/{id}{path}")).assert_error(403, &["is out of scope"]);
        }
        web.post_action(id, "stop").assert_error(403, &[]);
        web.delete(&format!("/jobs/{id}/artifacts")).assert_error(403, &[]);
        assert_eq!(controller.get(&format!("/jobs/{id}")).assert_success()["stopped"], false);
    }
    assert_eq!(collect_field(&web.get("/jobs?limit=1").assert_success(), "id"), [&own_job]);
    let audit_entry = controller.get_audit_entry("artifact.download");
    assert_eq!((as_text(&audit_entry["by"]), &audit_entry["refused"]), ("web", &json!(true)));
}

fn host_cannot_change_pinned_labels_or_existing_job_scope(controller: TestController) {
    let controller = controller.start();
    let web = controller
        .create_client_with_token(json!({"name": "web", "role": "operator", "on": "role=web"}));
    let pinning_secret =
        create_join_secret(&controller, json!({"name": "db", "labels": {"role": "db"}}));
    let _claims_web = controller.start_host_with("web-1", &pinning_secret, |_| {});
    assert_eq!(controller.get("/hosts").assert_success()[0]["labels"], json!({"role": "db"}));
    assert_eq!(web.get("/hosts").assert_success(), json!([]));

    let relabelled_host = controller.start_host("db-2");
    let earlier_job = controller.submit_job(build_job_request(json!({"on": "name=db-2"})));
    relabelled_host.lock_state().labels.insert("role".into(), "web".into());
    wait_until("the new role label is visible", || web.get("/hosts").assert_success() != json!([]));
    web.get(&format!("/jobs/{earlier_job}")).assert_error(403, &[]);
}

fn token_cannot_create_broader_token(controller: TestController) {
    let controller = controller.start();
    for scope in [json!({"on": "role=web"}), json!({"recipes": ["plain"]})] {
        let mut request = scope.clone();
        (request["name"], request["role"]) = (json!("limited"), json!("admin"));
        let scoped_client = controller.create_client_with_token(request);
        scoped_client
            .post("/tokens", json!({"name": "x", "role": "viewer"}))
            .assert_error(403, &["unscoped admin token"]);
        scoped_client.post("/join-tokens", json!({"name": "x"})).assert_error(403, &[]);
        scoped_client.delete("/tokens/admin").assert_error(403, &[]);
        scoped_client.get("/audit").assert_error(403, &[]);
        controller.delete("/tokens/limited").assert_success();
    }
    let one_day_client = controller
        .create_client_with_token(json!({"name": "day", "role": "admin", "expires_in": "1d"}));
    let two_day_request = json!({"name": "x", "role": "admin", "expires_in": "2d"});
    one_day_client.post("/tokens", two_day_request).assert_error(403, &["outlives"]);
    let child =
        one_day_client.post("/tokens", json!({"name": "x", "role": "admin"})).assert_success();
    assert_eq!(child["expires_at"], one_day_client.get("/whoami").assert_success()["expires_at"]);
}

fn audit_of_failed_authentication_is_rate_limited(controller: TestController) {
    let controller = controller.start();
    let viewer = controller.create_client_with_token(json!({"name": "viewer", "role": "viewer"}));
    (0..200).for_each(|_| controller.with_token("mistyped").get("/hosts").assert_error(401, &[]));
    let listed = controller.get("/audit?by=(unknown)&limit=1000").assert_success();
    assert!((100..150).contains(&as_array(&listed).len()), "{}", as_array(&listed).len());
    assert_contains_all(as_text(&listed[0]["detail"]), &["127.0.0.1"]);
    assert!(!listed.to_string().contains("mistyped"));
    let older = controller
        .get(&format!("/audit?limit=1&before={}", as_text(&listed[0]["id"])))
        .assert_success();
    assert_eq!(older[0], listed[1]);

    // The audit rate limit for unknown tokens does not suppress another principal's denial.
    viewer.get("/tokens").assert_error(403, &[]);
    assert_eq!(controller.get_audit_entry("token.list")["by"], "viewer");
}

#[test]
fn rate_limit_applies_per_token() {
    let mut controller = TestController::new(None);
    controller.settings.requests_per_second = NonZeroU16::MIN;
    let controller = controller.start();
    let busy_client =
        controller.create_client_with_token(json!({"name": "eager", "role": "viewer"}));
    let mut responses = (0..500).map(|_| busy_client.get("/whoami"));
    let throttled_response = responses.find(|response| response.status != 200).unwrap();
    throttled_response.assert_error(429, &["requests a second"]);
    assert_eq!(throttled_response.headers["retry-after"], "1");
    controller.get("/whoami").assert_success();
}

#[test]
fn malformed_request_returns_json_error() {
    let controller = TestController::new(None).start();
    let post =
        |path, body: Vec<u8>| send_request(controller.build_request(Method::POST, path).body(body));
    controller.get("/nothing").assert_error(404, &["no such route", "openapi.json"]);
    controller.get_anonymously("/nothing").assert_error(404, &["no such route"]);
    controller.delete("/hosts").assert_error(405, &["method"]);
    controller.get("/hosts?on=a%20b").assert_error(400, &["selector", "role=web"]);
    controller.get("/jobs?limit=many").assert_error(400, &["limit"]);
    controller.get("/jobs/%FF").assert_error(400, &["UTF-8"]);
    post("/jobs", b"{".into()).assert_error(400, &["JSON", "line 1"]);
    post("/jobs", [b"{\"params\":{\"a\":".as_slice(), &[b'['; 100_000]].concat())
        .assert_error(400, &["JSON"]);
    post("/jobs", vec![b' '; (8 << 20) + 1]).assert_error(413, &["8 MiB"]);
    post("/worker/enrol", vec![b' '; (64 << 10) + 1]).assert_error(413, &["64 KiB"]);
    post("/tokens", "\u{feff}{\"name\": \"bom\", \"role\": \"viewer\"}\r\n".into())
        .assert_success();
}
