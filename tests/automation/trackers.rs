//! Work items, tested against mocks of Azure DevOps and GitHub.

use fleetcap_protocol::api::TrackerKind;
use fleetcap_test_support::*;

use crate::{
    PROFILE_RECIPE, build_webhook_alert, mock_services::MockServices, post_alerts,
    wait_for_trigger_run,
};

const LARGE_FILE_RECIPE: &str = r#"start.run = ["truncate", "-s", "5M", "{out}/large.bin"]"#;

#[test]
fn alert_creates_one_work_item_with_later_snapshots_and_findings() {
    let Some((mocks, fleet)) = MockServices::start_with_fleet(MockServices::format_azure_config)
    else {
        return;
    };
    let _host = fleet
        .build_host("web-1")
        .with_recipe("profile", PROFILE_RECIPE)
        .with_recipe("large", LARGE_FILE_RECIPE)
        .start();
    let labels = json!({ "alertname": "Slow", "host": "web-1" });
    let alert = post_alerts(&fleet, &[build_webhook_alert("firing", labels)]).remove(0);
    fleet.build_cli(&format!("capture large --alert {alert} --for 0s")).assert_success();
    let id = fleet.start_recording(&format!("profile --alert {alert} --for 10m"));
    fleet.build_cli("snapshot last").assert_success();
    fleet.build_cli("mark last deployed").assert_success();

    let item = fleet.build_cli(&format!("assign --alert {alert} --note look")).run_json();
    assert_eq!(fleet.build_cli(&format!("assign {id}")).run_json()["url"], item["url"]);
    fleet
        .build_cli(&format!("assign {id} --note other"))
        .assert_exit_code(2)
        .assert_output_contains(&["a work item already"]);
    fleet.build_cli("stop last").assert_success();

    assert!(as_text(&item["url"]).ends_with("/org/shop/_workitems/edit/1"), "{item}");
    let state = wait_for_value("the work item has the findings and three relations", || {
        let state = mocks.read_state();
        let has_findings = state["items"][0]["history"].to_string().contains("hottest function");
        (has_findings && as_array(&state["items"][0]["relations"]).len() == 3).then_some(state)
    });
    let [item] = as_array(&state["items"]) else { panic!("{state:#}") };
    let description = as_text(&item["fields"]["Microsoft.VSTS.TCM.ReproSteps"]);
    assert_contains_all(description, &["look", "deployed", "&lt;b&gt;slow"]);
    let relation_types =
        as_array(&item["relations"]).iter().map(|relation| as_text(&relation["rel"]));
    assert_eq!(relation_types.collect::<Vec<_>>(), ["Hyperlink", "AttachedFile", "AttachedFile"]);
    let job = fleet.get_job(&id);
    assert_eq!(state["uploads"][0]["sha256"], job["captures"][0]["artifacts"][0]["sha256"]);
    assert_eq!(job["kept"], true);
}

/// The mock of one kind of tracker. A new `TrackerKind` does not compile without one.
struct TrackerMock {
    service: &'static str,
    items_key: &'static str,
    format_config: fn(&MockServices) -> String,
}

fn get_tracker_mock(kind: TrackerKind) -> TrackerMock {
    match kind {
        TrackerKind::AzureDevops => TrackerMock {
            service: "azure",
            items_key: "items",
            format_config: MockServices::format_azure_config,
        },
        TrackerKind::Github => TrackerMock {
            service: "github",
            items_key: "issues",
            format_config: MockServices::format_github_config,
        },
    }
}

#[test]
fn every_tracker_recovers_from_lost_create_response_without_duplicate() {
    let build_config = |services: &MockServices| {
        TrackerKind::ALL
            .iter()
            .map(|&kind| (get_tracker_mock(kind).format_config)(services))
            .collect()
    };
    let Some((mocks, fleet)) = MockServices::start_with_fleet(build_config) else { return };
    let _host = fleet.build_host("web-1").with_recipe("profile", PROFILE_RECIPE).start();

    for &kind in TrackerKind::ALL {
        let TrackerMock { service, items_key, .. } = get_tracker_mock(kind);
        mocks.set_response_mode(service, "lose the reply");
        fleet.build_cli("capture profile --on all --for 0s").assert_success();
        fleet
            .build_cli("assign last")
            .assert_exit_code(2)
            .assert_output_contains(&["name the tracker"]);
        fleet.build_cli(&format!("assign last --to {kind}")).assert_success();

        wait_until("the work item is filed", || {
            fleet.get("/jobs/last/work-item")["state"] == "filed"
        });
        assert_eq!(as_array(&mocks.read_state()[items_key]).len(), 1, "{kind}");
        assert_eq!(fleet.get("/jobs/last/work-item")["number"], 1, "{kind}");
    }
}

#[test]
fn tfs_2017_work_item_is_created_with_patch() {
    let build_config =
        |services: &MockServices| services.format_azure_config() + "api_version = '3.0'\n";
    let Some((mocks, fleet)) = MockServices::start_with_fleet(build_config) else { return };
    let alert =
        post_alerts(&fleet, &[build_webhook_alert("firing", json!({ "alertname": "Slow" }))])
            .remove(0);

    fleet.build_cli(&format!("assign --alert {alert}")).assert_success();

    assert_eq!(as_array(&mocks.read_state()["items"]).len(), 1);
}

#[test]
fn sign_in_page_is_not_treated_as_success() {
    let build_config = |services: &MockServices| {
        services.format_azure_config().replace("the-token", "a-wrong-token")
    };
    let Some((mocks, fleet)) = MockServices::start_with_fleet(build_config) else { return };
    let alert =
        post_alerts(&fleet, &[build_webhook_alert("firing", json!({ "alertname": "Slow" }))])
            .remove(0);

    let output = fleet.build_cli(&format!("assign --alert {alert}")).assert_exit_code(1);

    output.assert_output_contains(&["not filed", "203", "check that `token` is valid"]);
    assert_eq!(mocks.read_state()["items"], json!([]));
    assert!(!(output.get_combined_output() + &fleet.controller.log()).contains("a-wrong-token"));
}

#[test]
fn trigger_creates_issue_after_outage_without_mentions() {
    let trigger = "[[triggers]]\nname = 't'\nmatch = 'all'\nrecipe = 'profile'\nfor = \
                   '0s'\nassign = 'github'\n";
    let Some((mocks, fleet)) =
        MockServices::start_with_fleet(|services| services.format_github_config() + trigger)
    else {
        return;
    };
    let _host = fleet.build_host("web-1").with_recipe("profile", PROFILE_RECIPE).start();
    mocks.set_response_mode("github", "502");

    let labels = json!({ "alertname": "Slow", "instance": "web-1:9100" });
    let alert = post_alerts(&fleet, &[build_webhook_alert("firing", labels)]).remove(0);
    fleet.wait_for_job_end(as_text(&wait_for_trigger_run(&fleet, &alert)["job"]));
    wait_until("issue creation has been attempted", || {
        !mocks.read_state()["tries"]["github"].is_null()
    });
    mocks.set_response_mode("github", "");

    let issue =
        wait_for_value("there is an issue", || mocks.read_state()["issues"].get(0).cloned());
    assert_contains_all(
        as_text(&issue["body"]),
        &["hottest function is parse", "cpu.folded`](https://"],
    );
    let mentions = as_text(&issue["body"]).lines().filter(|line| line.contains("@everyone"));
    assert_eq!(mentions.collect::<Vec<_>>(), ["    summary: <b>slow</b> @everyone"]);
}

#[test]
fn wrapped_command_creates_work_item_only_on_failure() {
    let Some((mocks, fleet)) = MockServices::start_with_fleet(MockServices::format_github_config)
    else {
        return;
    };
    let _host = fleet.build_host("web-1").with_recipe("profile", PROFILE_RECIPE).start();
    let build_capture_command = |arguments| {
        fleet.build_cli(&format!("capture profile --on all --keep on-failure {arguments}"))
    };

    build_capture_command("--assign=jira -- true")
        .assert_exit_code(2)
        .assert_output_contains(&["no tracker `jira`"]);
    assert_eq!(fleet.get("/jobs"), json!([]));
    build_capture_command("--assign -- true").assert_success();
    assert_eq!(mocks.read_state()["issues"], json!([]));
    build_capture_command("--assign -- false")
        .assert_exit_code(1)
        .assert_output_contains(&["/acme/shop/issues/1"]);

    assert_contains_all(
        as_text(&mocks.read_state()["issues"][0]["body"]),
        &["failed, with exit code 1"],
    );
}

#[test]
fn file_with_checksum_mismatch_is_not_attached_or_analysed() {
    let Some((mocks, fleet)) = MockServices::start_with_fleet(MockServices::format_azure_config)
    else {
        return;
    };
    let _host = fleet.build_host("web-1").with_recipe("profile", PROFILE_RECIPE).start();
    // A summary would make the controller cache its analysis of the intact file.
    fleet.start_detached_job("profile --on all --for 0s");
    fleet.build_cli("wait last").run_json();
    let stored = &list_files_recursively(fleet.path("controller-data/artifacts"))[0];
    write_file(stored, read_text(stored).replace("900", "000"));

    fleet.build_cli("assign last").assert_success();

    let item = &mocks.read_state()["items"][0];
    assert_contains_all(item["fields"].to_string(), &["does not match its checksum"]);
    let relation_types: Vec<_> =
        as_array(&item["relations"]).iter().map(|relation| as_text(&relation["rel"])).collect();
    assert_eq!(relation_types, ["Hyperlink"]);
}
