//! The OpenAPI schema, the event stream and pagination.

use std::{env, thread};

use reqwest::Method;

use fleetcap_test_support::*;

/// Set `SCHEMATHESIS_OPTIONS='--max-time 100'` to fuzz for longer, with a new seed.
#[test]
fn responses_to_generated_requests_match_openapi_schema() {
    const DEFAULT_OPTIONS: &str = "--seed 1 --max-examples 4 --phases fuzzing";
    let Some(schemathesis) = find_cached_path("schemathesis/bin/schemathesis") else { return };
    let Some(fleet) = Fleet::start() else { return };
    // This host can run only the test's script, regardless of the generated requests.
    let _host =
        fleet.build_host("web-1").with_config("recipes = ['trace']\napps = ['none']").start();
    let job = fleet.build_cli("capture trace --on all --for 0s --yes").run_json();
    let (context, file) = (fleet.read_context(), &job["captures"][0]["artifacts"][0]["name"]);
    write_file(fleet.path("ca.pem"), context.ca.unwrap());
    let config =
        read_text(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/monitoring/schemathesis.toml"));
    let config = config.replace("@JOB@", as_text(&job["id"]));
    write_file(fleet.path("schemathesis.toml"), config.replace("@FILE@", as_text(file)));

    let options = env::var("SCHEMATHESIS_OPTIONS").unwrap_or(DEFAULT_OPTIONS.to_owned());
    let schema_url = format!("https://{}/api/v1/openapi.json", fleet.api_port);
    let run = fleet.build_program_cli(schemathesis, &format!("run {schema_url} {options}"));
    run.env("TOKEN", context.token.unwrap().expose()).env("NO_PROXY", "*").assert_success();

    assert!(!fleet.controller.log().contains("panicked"), "{}", fleet.controller.log());
}

#[test]
fn event_stream_follows_job_and_is_resumable() {
    let Some(fleet) = Fleet::start() else { return };
    let _host = fleet.build_host("web-1").start();
    let id = fleet.start_recording("trace --on all --for 10m");
    let path = format!("/jobs/{id}/events");
    let resume_stream = |last_event_id: &str| {
        fleet.send_admin_request(Method::GET, &path, |request| {
            request.header("Last-Event-ID", last_event_id)
        })
    };
    let get_response_count =
        || fleet.get_metric(r#"fleetcap_http_requests_total{class="2xx"}"#).unwrap();

    let (status, stream) = thread::scope(|scope| {
        let (mut last, stream) = (
            get_response_count(),
            scope.spawn(|| fleet.send_admin_request(Method::GET, &path, |request| request)),
        );
        // Each read of the metric also increments the response count by 1.
        wait_until("the stream is open", || {
            let count = get_response_count();
            count > std::mem::replace(&mut last, count) + 1.0
        });
        fleet.build_cli("stop last").assert_success();
        stream.join().unwrap()
    });

    assert_eq!(status, 200);
    let list_field_values =
        |name| as_text(&stream).lines().filter_map(move |line| line.strip_prefix(name));
    let jobs: Vec<Value> =
        list_field_values("data: ").map(|job| serde_json::from_str(job).unwrap()).collect();
    let ids: Vec<u64> = list_field_values("id: ").map(|id| id.parse().unwrap()).collect();
    let (first, last) = (&jobs[0], jobs.last().unwrap());
    assert_eq!((as_text(&first["state"]), as_text(&last["state"])), ("running", "succeeded"));
    assert_eq!(first["captures"][0]["phase"], "recording");
    assert_eq!(last["captures"][0]["apm"], "restored");
    assert!(ids.is_sorted_by(|previous, next| previous < next), "{ids:?}");
    assert_contains_all(as_text(&resume_stream(&ids[0].to_string()).1), &["succeeded"]);
    assert_eq!(resume_stream(&fleet.get_job(&id)["version"].to_string()).0, 204);
    assert_eq!(resume_stream("soon").0, 400);
}

#[test]
fn host_lists_are_paginated() {
    let Some(fleet) = Fleet::start() else { return };
    let _hosts = ["web-2", "db-1", "web-1"].map(|name| fleet.build_host(name).start());
    let get_page = |query: &str, key: &str| {
        Value::from_iter(as_array(&fleet.get(query)).iter().map(|entry| entry[key].clone()))
    };

    assert_eq!(get_page("/hosts?limit=2", "name"), json!(["db-1", "web-1"]));
    assert_eq!(get_page("/hosts?limit=2&after=web-1", "name"), json!(["web-2"]));
    assert_eq!(get_page("/apm?on=name%3Dweb-*&limit=1", "host"), json!(["web-1"]));
    assert_eq!(fleet.send_admin_request(Method::GET, "/hosts?limit=0", |request| request).0, 400);
}

#[test]
fn every_operation_has_a_tag_and_every_error_a_code() {
    let Some(fleet) = Fleet::start() else { return };
    let _host = fleet.build_host("web-1").start();
    let document = fleet.get("/openapi.json");
    let paths = document["paths"].as_object().unwrap().values();
    for operation in paths.flat_map(|path| path.as_object().unwrap().values()) {
        let is_declared = |tag: &Value| tag["name"] == operation["tags"][0];
        assert!(as_array(&document["tags"]).iter().any(is_declared), "{operation}");
    }

    let job_request = &document["components"]["schemas"]["JobRequest"]["examples"][0];
    for (method, path, body, expected_code) in [
        (Method::GET, "/nothing", json!(null), "not_found"),
        (Method::GET, "/jobs/0123", json!(null), "job_not_found"),
        (Method::GET, "/jobs?limit=many", json!(null), "invalid_request"),
        (Method::PUT, "/jobs", json!(null), "method_not_allowed"),
        (Method::POST, "/jobs", job_request.clone(), "no_matching_host"),
        (Method::POST, "/jobs", json!({ "recipe": "trace", "on": "all" }), "consent_required"),
    ] {
        let (_, problem) = fleet.send_admin_request(method, path, |request| request.json(&body));
        assert_eq!(problem["code"], expected_code, "{path}: {problem}");
    }
    let (_, problem) =
        fleet.send_request("invalid", Method::GET, "/api/v1/jobs", |request| request);
    assert_eq!(problem["code"], "unauthenticated");
}
