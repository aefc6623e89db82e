//! The API that the web console uses: sessions, pagination, search and reports.

use reqwest::Method;

use fleetcap_test_support::{Value, as_text, assert_contains_all, json, wait_until};

use crate::{
    harness::{ApiResponse, TestController, collect_field, send_request},
    jobs::build_job_request,
    on_both_databases,
};

on_both_databases! {
    sign_in_link_is_single_use_and_inherits_token_permissions,
    hosts_and_captures_are_paginated_with_totals,
    job_search_respects_token_scope,
    report_is_cached_until_next_upload,
}

/// Sends a request as a browser does, with `site` as the `Sec-Fetch-Site` header.
fn send_browser_request(
    controller: &TestController,
    route: &str,
    cookie: &str,
    site: &str,
    body: Value,
) -> ApiResponse {
    let (method, path) = route.split_once(' ').unwrap();
    let request = controller.build_anonymous_request(method.parse::<Method>().unwrap(), path);
    let request = request.header("cookie", cookie).header("sec-fetch-site", site);
    send_request(if body.is_null() { request } else { request.json(&body) })
}

fn sign_in_link_is_single_use_and_inherits_token_permissions(controller: TestController) {
    let controller = controller.start();
    let _host = controller.start_host("web-1");
    let oncall = controller.create_client_with_token(json!({"name": "oncall", "role": "operator"}));
    let create_link =
        || json!({"link": oncall.post("/sign-in-links", Value::Null).assert_success()["token"]});
    let send_same_origin = |route, cookie: &str, body| {
        send_browser_request(&controller, route, cookie, "same-origin", body)
    };
    let sign_in = |credential| {
        let response = send_same_origin("POST /session", "", credential);
        assert_eq!(response.assert_success()["name"], "oncall");
        let cookie = response.headers["set-cookie"].to_str().unwrap();
        assert_contains_all(cookie, &["__Host-", "; Secure", "; HttpOnly", "; SameSite=Strict"]);
        cookie.split(';').next().unwrap().to_owned()
    };
    let first_link = create_link();
    send_browser_request(&controller, "POST /session", "", "cross-site", first_link.clone())
        .assert_error(403, &["own pages"]);
    controller
        .with_token(as_text(&first_link["link"]))
        .get("/whoami")
        .assert_error(401, &["token"]);
    let cookie = sign_in(first_link.clone());
    send_same_origin("POST /session", "", first_link)
        .assert_error(401, &["works once", "fleetcap console"]);
    let expired_link = create_link();
    controller.update_rows("UPDATE tokens SET expires_at = 1 WHERE kind = 'link'".into());
    send_same_origin("POST /session", "", expired_link).assert_error(401, &["works once"]);

    for site in ["cross-site", "same-site", ""] {
        send_browser_request(
            &controller,
            "POST /api/v1/jobs",
            &cookie,
            site,
            build_job_request(json!({})),
        )
        .assert_error(403, &["own pages"]);
    }
    assert_eq!(
        send_same_origin("POST /api/v1/jobs", &cookie, build_job_request(json!({})))
            .assert_success()["by"],
        "oncall"
    );
    send_same_origin("GET /api/v1/audit", &cookie, Value::Null)
        .assert_error(403, &["needs the role admin"]);
    send_same_origin("POST /api/v1/sign-in-links", &cookie, Value::Null)
        .assert_error(401, &["authentication required"]);
    send_same_origin("DELETE /session", &cookie, Value::Null).assert_success();
    send_same_origin("GET /api/v1/whoami", &cookie, Value::Null)
        .assert_error(401, &["sign in again"]);

    let cookie = sign_in(json!({"token": format!(" {}\n", oncall.token)}));
    assert_eq!(controller.get_audit_entry("console.sign-in")["by"], "oncall");
    controller.delete("/tokens/oncall").assert_success();
    send_same_origin("GET /api/v1/whoami", &cookie, Value::Null)
        .assert_error(401, &["was revoked"]);
}

fn hosts_and_captures_are_paginated_with_totals(controller: TestController) {
    let controller = controller.start();
    let hosts = ["db-1", "web-1", "web-2", "web-3"].map(|name| controller.start_host(name));
    hosts[1].shut_down(&controller);
    hosts[3].lock_state().switch = Some(fleetcap_protocol::model::SwitchState::Off);
    wait_until("APM is reported as off", || {
        controller.get("/fleet").assert_success()["apm_off"] == 1
    });
    let page = controller.get("/fleet?on=role=web&after=web-1&limit=1").assert_success();
    assert_eq!(collect_field(&page["hosts"], "name"), ["web-2"]);
    assert_eq!(collect_field(&page["apm_not_on"], "host"), ["web-3", "web-1"]);
    assert_eq!(json!([page["online"], page["offline"], page["apm_on"]]), json!([2, 1, 1]));
    assert_eq!(
        collect_field(&controller.get("/fleet?only=offline").assert_success()["hosts"], "name"),
        ["web-1"]
    );
    let named = controller.get("/fleet?on=name in (WEB-2,db-1,gone),role=web").assert_success();
    assert_eq!(collect_field(&named["hosts"], "name"), ["web-2"]);
    assert_eq!(controller.get("/fleet/recipes?on=role=db").assert_success()[0]["hosts"], 1);

    let id = controller.submit_job(build_job_request(json!({})));
    hosts[2].upload(&format!("{id}-2"), "x", b"data").assert_success();
    controller.wait_for_job_end(&id);
    let list_captures =
        |query: &str| controller.get(&format!("/jobs/{id}/captures?{query}")).assert_success();
    assert_eq!(collect_field(&list_captures("only=failed")["job"]["captures"], "host"), ["web-1"]);
    let page = list_captures("host=WEB&after=1&limit=1");
    assert_eq!(collect_field(&page["job"]["captures"][0]["artifacts"], "name"), ["x"]);
    assert_eq!(json!([page["files"], page["bytes"]]), json!([1, 4]));
    controller.submit_job(build_job_request(json!({})));
    let traces = controller.get("/traces").assert_success();
    assert_eq!(
        json!([traces[0]["job"]["id"], traces[0]["first"][0]["host"]]),
        json!([id, "web-2"])
    );
}

fn job_search_respects_token_scope(controller: TestController) {
    let controller = controller.start();
    let _hosts = ["db-1", "web-1", "web-10"].map(|name| controller.start_host(name));
    for (reference, overrides) in [
        ("a", json!({"on": "role=db", "reason": "Slow Checkout, 100%"})),
        ("b", json!({"on": "name=web-1", "recipe": "dump"})),
        ("c", json!({"on": "name=web-10", "reason": "slow search"})),
        ("d", json!({"on": "all"})),
    ] {
        let mut request = build_job_request(overrides);
        request["ref"] = reference.into();
        controller.wait_for_job_end(&controller.submit_job(request));
    }
    for (query, expected_refs) in [
        ("search=SLOW", "ca"),
        ("search=checkout+slow&state=succeeded", "a"),
        ("search=slow&ref=c", "c"),
        ("search=slow&active=true", ""),
        ("search=%25", "a"),
        ("search=db-1", "da"),
        ("host=web-1", "db"),
        // These terms occur in the scope's JSON as a label value, a label key or syntax.
        ("host=web", ""),
        ("host=role", ""),
        ("search=recipe", ""),
        ("search=%22", ""),
        ("state=failed", ""),
    ] {
        assert_eq!(
            collect_field(&controller.get(&format!("/jobs?{query}")).assert_success(), "ref")
                .concat(),
            expected_refs,
            "{query}"
        );
    }
    controller.get("/jobs?search=a+b+c+d+e+f+g+h+i").assert_error(400, &["8 words"]);
    let scopes =
        [("role in (w?b,x)", "cb"), ("name=*-1", "ba"), ("role!=web", "a"), ("role", "dcba")];
    for (index, (on, expected_refs)) in scopes.into_iter().enumerate() {
        let token = controller.create_client_with_token(
            json!({"name": format!("t{index}"), "role": "viewer", "on": on}),
        );
        assert_eq!(
            collect_field(&token.get("/jobs").assert_success(), "ref").concat(),
            expected_refs,
            "{on}"
        );
    }
}

fn report_is_cached_until_next_upload(controller: TestController) {
    let controller = controller.start();
    let hosts = ["db-1", "web-1"].map(|name| controller.start_host(name));
    let id = controller.submit_job(build_job_request(json!({"for": "10m"})));
    let get_report = |query: &str| controller.get(&format!("/jobs/{id}/report?{query}"));
    get_report("").assert_error(409, &["nothing that report reads"]);
    hosts[0].upload(&format!("{id}-0"), "a.folded", b"main;query 300\n").assert_success();
    assert_eq!(get_report("").assert_success()["samples"], 300);

    // Modify the stored artifact. Only a cached report still shows the old content.
    let stored = controller.settings.data_dir.join(format!("artifacts/{id}/db-1/a.folded"));
    std::fs::write(&stored, "main;query 400\n").unwrap();
    assert_eq!(get_report("format=folded").text(), "main;query 300\n");
    std::fs::write(&stored, "main;query 300\n").unwrap();
    let stacks = b"main;<b>spin 500\n";
    let sha256 = fleetcap_protocol::model::Digest::from_content(stacks);
    let truncated_upload =
        json!({"name": "a.folded", "size": 17, "sha256": sha256, "truncated": true, "offset": 0});
    hosts[1].put_artifact(&format!("{id}-1"), &truncated_upload, stacks).assert_success();
    let merged_report = get_report("").assert_success();
    assert_eq!(json!([merged_report["samples"], merged_report["truncated"]]), json!([800, true]));
    assert_contains_all(merged_report["notes"].to_string(), &["Truncated: web-1/a.folded"]);

    let compared = get_report("format=summary&on=role=web&baseline_on=role=db").assert_success();
    assert_contains_all(as_text(&compared["findings"][0]), &["[warning] web-1: <b>spin uses"]);
    assert_contains_all(compared["findings"].to_string(), &["spin grew most"]);
    let page = get_report("format=html");
    let policy = page.headers["content-security-policy"].to_str().unwrap();
    assert_contains_all(policy, &["script-src 'sha256-", "sandbox allow-scripts"]);
    assert!(!policy.contains("unsafe") && !page.text().contains("<b>"));
    assert_eq!(controller.get_audit_entry("job.report")["detail"], "html");
    get_report("on=role=x").assert_error(400, &["db-1, web-1"]);
    get_report("metric=heat").assert_error(400, &["allocations"]);
    let web = controller
        .create_client_with_token(json!({"name": "web", "role": "operator", "on": "role=web"}));
    let own_job = web.submit_job(build_job_request(json!({"on": "role=web"})));
    web.get(&format!("/jobs/{own_job}/report?baseline={id}")).assert_error(403, &["out of scope"]);

    controller.post_action(&id, "stop").assert_success();
    controller.wait_for_job_end(&id);
    controller.delete(&format!("/jobs/{id}/artifacts")).assert_success();
    get_report("").assert_error(410, &["deleted"]);
}
