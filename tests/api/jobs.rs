//! Submitting, controlling and polling jobs.

use fleetcap_protocol::model::{DurationMs, Runtime};

use fleetcap_test_support::{
    Value, as_array, as_text, assert_contains_all, get_host_capture, json,
};

use crate::{
    harness::{TestController, collect_field},
    on_both_databases,
    scripted::{build_app, build_recipe_spec},
};

on_both_databases! {
    job_runs_and_offline_host_fails_immediately,
    invalid_request_is_rejected_with_its_cause,
    catalogs_are_refreshed_before_rejection,
    newly_enrolled_host_is_not_treated_as_offline,
    apps_are_matched_by_name_and_runtime,
    hosts_are_resolved_from_prometheus_addresses,
    disruptive_job_requires_consent_and_plan_shows_limits,
    pausing_recipe_requires_consent_without_declared_impact,
    retried_request_is_idempotent,
    actions_are_applied_or_rejected_with_reason,
    long_poll_returns_only_changed_captures,
    jobs_are_resolved_by_reference_and_paginated,
}

/// Builds a request for a zero-duration `plain` job on all hosts, with `overrides` applied.
pub fn build_job_request(overrides: Value) -> Value {
    let mut request = json!({"recipe": "plain", "on": "all", "for": "0s"});
    request.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    request
}

fn job_runs_and_offline_host_fails_immediately(controller: TestController) {
    let controller = controller.start();
    let hosts = ["web-1", "web-2", "db-1"].map(|name| controller.start_host(name));
    hosts[1].shut_down(&controller);
    let accepted = controller.post(
        "/jobs",
        build_job_request(json!({"on": "role=web", "ref": "T-1", "reason": "slow"})),
    );
    assert_eq!(accepted.status, 201);
    let accepted = accepted.json();
    assert_contains_all(
        as_text(&get_host_capture(&accepted, "web-2")["error"]),
        &["offline", "worker"],
    );

    let id = as_text(&accepted["id"]);
    let ended = controller.wait_for_job_end(id);
    assert_eq!(ended["state"], "partial");
    assert_eq!(collect_field(&ended["captures"], "state"), ["succeeded", "failed"]);
    assert_eq!(
        collect_field(&controller.get(&format!("/jobs/{id}/logs")).assert_success(), "log"),
        ["ran plain", ""]
    );
    assert_eq!(
        collect_field(
            &controller.get(&format!("/jobs/{id}/logs?host=WEB-2")).assert_success(),
            "host"
        ),
        ["web-2"]
    );
    controller.get(&format!("/jobs/{id}/logs?host=db-1")).assert_error(404, &["web-1, web-2"]);
    let entry = controller.get_audit_entry("job.start");
    assert_eq!((as_text(&entry["by"]), as_text(&entry["job"])), ("admin", id));
    assert_contains_all(as_text(&entry["detail"]), &["plain", "role=web", "T-1", "slow"]);
    controller
        .post("/jobs", build_job_request(json!({"on": "name=web-2"})))
        .assert_error(400, &["web-2", "offline"]);
}

fn invalid_request_is_rejected_with_its_cause(controller: TestController) {
    let controller = controller.start();
    controller.post("/jobs", build_job_request(json!({}))).assert_error(400, &["none is enrolled"]);
    let host = controller.start_host("web-1");
    for (overrides, fragments) in [
        (json!({"recipe": "plane"}), &["no recipe `plane`", "plain"][..]),
        (json!({"recipe": " "}), &["needs a recipe"]),
        (json!({"on": null}), &["`on`"]),
        (json!({"on": ""}), &["selector is empty"]),
        (json!({"on": "rol=web"}), &["no host matches", "did you mean `role`"]),
        (json!({"on": "role=wbe"}), &["values of `role` are web"]),
        (json!({"params": {"levle": 1}}), &["levle", "did you mean `level`"]),
        (json!({"params": {"level": "high"}}), &["level", "not an integer"]),
        (json!({"params": {"level": 6}}), &["must be at most 5"]),
        (json!({"for": "2h"}), &["max_duration of 1h"]),
        (json!({"for": "30"}), &["with a unit"]),
        (json!({"stop_timeout": "0s"}), &["`stop_timeout`"]),
        (json!({"sample": 0}), &["`sample`"]),
        (json!({"ref": "a\u{0}b"}), &["`ref`", "control"]),
        (json!({"recipe": "dump", "snapshot_every": "1s"}), &["no snapshots"]),
        (json!({"recipe": "cpu"}), &["`app`", "shop"]),
        (json!({"recipe": "cpu", "app": "nginx"}), &["no dotnet app matches `nginx`", "shop"]),
        (json!({"command": "ls"}), &["unknown field `command`"]),
    ] {
        controller.post("/jobs", build_job_request(overrides)).assert_error(400, fragments);
    }
    assert_eq!(controller.get("/jobs").assert_success(), json!([]));
    assert_eq!(host.lock_state().started_count, 0);
    assert_eq!(controller.get_audit_entry("job.start")["refused"], true);
}

fn catalogs_are_refreshed_before_rejection(controller: TestController) {
    let controller = controller.start();
    let (new, _old) = (controller.start_host("web-1"), controller.start_host("web-2"));
    controller.post("/jobs/plan", build_job_request(json!({}))).assert_success();
    // The host sends no heartbeat, so only a catalog query can discover the recipe.
    new.lock_state().is_muted = true;
    new.lock_state().catalog.recipes.insert("fresh".into(), build_recipe_spec("fresh"));
    let plan = controller
        .post("/jobs/plan", build_job_request(json!({"recipe": "fresh"})))
        .assert_success();
    assert_eq!(get_host_capture(&plan, "web-1")["error"], Value::Null);
    assert_contains_all(
        as_text(&get_host_capture(&plan, "web-2")["error"]),
        &["no recipe `fresh`"],
    );
}

fn newly_enrolled_host_is_not_treated_as_offline(controller: TestController) {
    let controller = controller.start();
    let _other = controller.start_host("web-1");
    let _new = controller.start_host_with(
        "web-2",
        controller.read_join_token().secret.expose(),
        |state| state.is_muted = true,
    );
    let id = controller.submit_job(build_job_request(json!({"on": "role=web"})));
    assert_eq!(
        collect_field(&controller.wait_for_job_end(&id)["captures"], "state"),
        ["succeeded"; 2]
    );
}

fn apps_are_matched_by_name_and_runtime(controller: TestController) {
    let controller = controller.start();
    let hosts = ["web-1", "web-2", "web-3"].map(|name| controller.start_host(name));
    hosts[0]
        .lock_state()
        .apps
        .extend([build_app("shop", 12, Some(Runtime::Dotnet)), build_app("shop.sh", 13, None)]);
    hosts[1].lock_state().apps.clear();
    hosts[2].lock_state().apps =
        (0..65).map(|pid| build_app("shop", pid, Some(Runtime::Dotnet))).collect();
    let job = controller.wait_for_job_end(
        &controller.submit_job(build_job_request(json!({"recipe": "cpu", "app": "SHOP*"}))),
    );
    let pids: Vec<_> =
        as_array(&job["captures"]).iter().map(|capture| capture["pid"].as_u64()).collect();
    assert_eq!(pids, [Some(10), Some(12), None]);
    assert_contains_all(as_text(&get_host_capture(&job, "web-3")["error"]), &["more than 64 apps"]);
    assert_eq!(job["warnings"], json!(["no dotnet app matches `SHOP*` on web-2"]));
}

fn hosts_are_resolved_from_prometheus_addresses(controller: TestController) {
    let controller = controller.start();
    let _hosts = [
        ("web-1", "10.0.0.1 172.17.0.1 web-1.prod.example web-2"),
        ("web-2", "fd00::2 172.17.0.1"),
        ("web-3.prod.example", ""),
    ]
    .map(|(name, addresses)| {
        let addresses = addresses.split_whitespace().map(str::to_owned).collect();
        controller.start_host_with(name, controller.read_join_token().secret.expose(), |state| {
            state.addresses = addresses
        })
    });
    let plan = |hosts: Value| {
        controller.post("/jobs/plan", build_job_request(json!({"on": null, "hosts": hosts})))
    };
    for (entry, host) in [
        (" WEB-1 ", "web-1"),
        ("10.0.0.1:9100", "web-1"),
        ("http://web-1.prod.example.:9100/metrics", "web-1"),
        ("[fd00:0::2]:9100", "web-2"),
        ("fd00::2", "web-2"),
        ("web-2", "web-2"),
        ("web-2.prod.example:443", "web-2"),
        ("web-3", "web-3.prod.example"),
    ] {
        assert_eq!(
            collect_field(&plan(json!([entry, entry])).assert_success()["captures"], "host"),
            [host],
            "{entry}"
        );
    }
    let mixed =
        plan(json!(["web-1", "web-1.test.example", "", "172.17.0.1", "10.0.0.9"])).assert_success();
    assert_eq!(as_array(&mixed["warnings"]).len(), 3);
    assert_contains_all(
        mixed["warnings"].to_string(),
        &["test.example` matches no", "any of web-1, web-2"],
    );
    plan(json!(["nobody"])).assert_error(400, &["`nobody` matches no host"]);
}

fn disruptive_job_requires_consent_and_plan_shows_limits(mut controller: TestController) {
    controller.settings.apm_off_cap = Some(6);
    let controller = controller.start();
    let _hosts: Vec<_> =
        (1..=8).map(|number| controller.start_host(&format!("web-{number}"))).collect();
    let response =
        controller.post("/jobs", build_job_request(json!({"recipe": "restart", "for": "1m"})));
    assert_eq!((response.status, controller.get("/jobs").assert_success()), (428, json!([])));
    let plan = response.json();
    assert_eq!((&plan["restart_at_once"], &plan["apm_off_cap"]), (&json!(2), &json!(6)));
    assert_eq!(plan["apm_off_at_most"], json!(DurationMs::from_secs(100 + 60 + 4 * 30 + 1)));
    assert_eq!(plan["captures"][0]["also_loses_apm"], json!(["*"]));

    let build_together_request = |recipe, sample| {
        build_job_request(
            json!({"recipe": recipe, "together": true, "sample": sample, "consent": true}),
        )
    };
    controller
        .post("/jobs", build_together_request("trace", 7))
        .assert_error(400, &["`together`", "cap is 6"]);
    controller
        .post("/jobs", build_together_request("restart", 4))
        .assert_error(400, &["`restart_at_once` 4"]);

    // The job runs on the same sample of hosts that the plan showed.
    let request = build_job_request(json!({"recipe": "trace", "sample": 4, "consent": true}));
    let plan = controller.post_idempotent("key", "/jobs/plan", request.clone()).assert_success();
    let ended = controller.wait_for_job_end(as_text(
        &controller.post_idempotent("key", "/jobs", request).assert_success()["id"],
    ));
    assert_eq!(collect_field(&ended["captures"], "host"), collect_field(&plan["captures"], "host"));
    assert_eq!(collect_field(&ended["captures"], "apm"), ["restored"; 4]);
}

fn pausing_recipe_requires_consent_without_declared_impact(controller: TestController) {
    let controller = controller.start();
    let hosts = ["web-1", "web-2"].map(|name| controller.start_host(name));
    for name in ["dotnet-heap", "dotnet-dump"] {
        for host in &hosts {
            host.lock_state().catalog.recipes.insert(name.into(), build_recipe_spec(name));
        }
        let response = controller.post("/jobs", build_job_request(json!({"recipe": name})));
        assert_eq!(response.status, 428);
        let plan = response.json();
        assert_eq!((&plan["pauses_app"], &plan["restarts_app"]), (&json!(true), &json!(false)));
        assert_eq!(plan["restart_at_once"], 1);
        let id = controller.submit_job(build_job_request(json!({"recipe": name, "consent": true})));
        assert_eq!(controller.wait_for_job_end(&id)["state"], "succeeded");
    }
}

fn retried_request_is_idempotent(controller: TestController) {
    let controller = controller.start();
    let _host = controller.start_host("web-1");
    let (request, admin) = (build_job_request(json!({"for": "1m"})), (*controller).clone());
    let ids = std::thread::scope(|threads| {
        let submit =
            || admin.post_idempotent("a", "/jobs", request.clone()).assert_success()["id"].clone();
        [(); 6].map(|()| threads.spawn(submit)).map(|thread| thread.join().unwrap())
    });
    assert!(ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    assert_eq!(as_array(&controller.get("/jobs").assert_success()).len(), 1);
    controller
        .post_idempotent("a", "/jobs", build_job_request(json!({})))
        .assert_error(409, &["another request"]);

    let extend = json!({"action": "extend", "by": "1m"});
    let extend = |key| {
        controller.post_idempotent(key, "/jobs/last/actions", extend.clone()).assert_success()
            ["for"]
            .clone()
    };
    assert_eq!([extend("b"), extend("b"), extend("c")], ["2m", "2m", "3m"]);
}

fn actions_are_applied_or_rejected_with_reason(controller: TestController) {
    let controller = controller.start();
    let _host = controller.start_host("web-1");
    let [id, dump] = ["plain", "dump"].map(|recipe| {
        controller.submit_job(build_job_request(json!({"recipe": recipe, "for": "50m"})))
    });
    let response = controller.post_action(&dump, "snapshot");
    response.assert_error(409, &["no snapshots"]);
    assert_eq!(response.json()["code"], "unsupported_action");
    controller.post_action(&dump, "pause").assert_error(409, &["cannot pause"]);
    let post_action = |action| controller.post(&format!("/jobs/{id}/actions"), action);
    post_action(json!({"action": "extend", "by": "11m"}))
        .assert_error(409, &["max_duration", "at most 10m"]);
    post_action(json!({"action": "mark", "text": " "})).assert_error(400, &["needs some text"]);
    let marked = post_action(json!({"action": "mark", "text": "deploy\r\nbegan"})).assert_success();
    assert_eq!(collect_field(&marked["marks"], "text"), ["deploy began"]);

    let revisions = ["pause", "pause", "resume", "snapshot"]
        .map(|action| controller.post_action(&id, action).assert_success()["revision"].clone());
    // The mark created revision 2, because hosts forward marks to their tools.
    assert_eq!(revisions, [3, 3, 4, 5]);
    controller.wait_for_job(&id, |job| job["captures"][0]["snapshots"] == 1);
    controller.post_action(&id, "stop").assert_success();
    assert_eq!(controller.wait_for_job_end(&id)["state"], "succeeded");
    controller.post_action(&id, "stop").assert_success();
    controller.post_action(&id, "snapshot").assert_error(409, &["has ended"]);
    let audit_log = controller.get(&format!("/audit?job={id}&limit=3")).assert_success();
    assert_eq!(collect_field(&audit_log, "action"), ["job.snapshot", "job.stop", "job.snapshot"]);
    let list_audit_entries =
        |action| controller.get(&format!("/audit?job={id}&action={action}")).assert_success();
    assert_eq!(collect_field(&list_audit_entries("Job.Start"), "action"), ["job.start"]);
    assert_eq!(list_audit_entries("start"), list_audit_entries("job.start"));
    assert_eq!(list_audit_entries("job.*")[0], audit_log[0]);
    assert_eq!(list_audit_entries("job.st"), json!([]));
}

fn long_poll_returns_only_changed_captures(controller: TestController) {
    let controller = controller.start();
    let hosts = ["web-1", "web-2"].map(|name| controller.start_host(name));
    let id = controller.submit_job(build_job_request(json!({})));
    let version = controller.wait_for_job_end(&id)["version"].as_u64().unwrap();
    let admin = (*controller).clone();
    let changed = std::thread::scope(|threads| {
        let long_poll = threads.spawn(|| {
            let mut polls = std::iter::repeat_with(|| {
                admin.get(&format!("/jobs/{id}?since={version}")).assert_success()
            });
            polls.find(|job| job["captures"] != json!([])).unwrap()
        });
        hosts[1].upload(&format!("{id}-1"), "trace.bin", b"data").assert_success();
        long_poll.join().unwrap()
    });
    assert_eq!(changed["version"], version + 1);
    assert_eq!(collect_field(&changed["captures"], "host"), ["web-2"]);
    assert_eq!(collect_field(&changed["captures"][0]["artifacts"], "name"), ["trace.bin"]);
}

fn jobs_are_resolved_by_reference_and_paginated(controller: TestController) {
    let controller = controller.start();
    let _host = controller.start_host("web-1");
    controller.get("/jobs/last").assert_error(404, &["has started no job"]);
    // Among 33 job IDs, at least two share their first character.
    let mut ids: Vec<_> =
        (0..32).map(|_| controller.submit_job(build_job_request(json!({})))).collect();
    ids.iter().for_each(|id| drop(controller.wait_for_job_end(id)));
    let newest = controller.submit_job(build_job_request(json!({"for": "1m", "ref": "T-7"})));
    ids.push(newest.clone());
    ids.sort();
    let colliding_ids = ids.windows(2).find(|pair| pair[0][..1] == pair[1][..1]).unwrap();
    controller
        .get(&format!("/jobs/{}", &colliding_ids[0][..1]))
        .assert_error(400, &["several jobs"]);
    for reference in ["last", &newest[..9], &newest.to_uppercase()] {
        assert_eq!(controller.get(&format!("/jobs/{reference}")).assert_success()["id"], newest);
    }
    controller.get("/jobs/%25").assert_error(404, &["no job `%`"]);
    for filter in ["active=true", "ref=T-7"] {
        assert_eq!(
            collect_field(&controller.get(&format!("/jobs?{filter}")).assert_success(), "id"),
            [&newest]
        );
    }
    assert_eq!(controller.get("/jobs?ref=%00").assert_success(), json!([]));

    let first_page = controller.get("/jobs?limit=20").assert_success();
    let mut listed = collect_field(&first_page, "id");
    let second_page =
        controller.get(&format!("/jobs?limit=20&before={}", listed[19])).assert_success();
    listed.extend(collect_field(&second_page, "id"));
    assert_eq!(listed[0], newest);
    listed.sort_unstable();
    assert_eq!(listed, ids);
    controller.get("/jobs?limit=1001").assert_error(400, &["1 to 1000"]);
}
