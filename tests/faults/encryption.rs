//! Queue messages are encrypted, and a host that has encrypted once never returns to plaintext.

use bytes::Bytes;
use fleetcap_common::setup::JoinToken;
use fleetcap_protocol::{
    model::{BootTime, Digest, Secret},
    wire::{Heartbeat, HostInfo, HostKey, Incarnation, StatusReport},
};
use redis::{Commands, streams::StreamRangeReply};

use fleetcap_test_support::*;

const REJECTED_REPORTS: &str = "fleetcap_engine_reports_rejected_total";

pub fn read_host_key(host: &Host) -> HostKey {
    let identity: Value =
        serde_json::from_str(&read_text(host.path("data/identity.json"))).unwrap();
    HostKey::new(host.name.parse().unwrap(), Secret::new(as_text(&identity["key"])))
}

fn read_stream(fleet: &Fleet, key: &str) -> Vec<String> {
    let stream: StreamRangeReply = fleet.connect_to_redis().unwrap().xrange_all(key).unwrap();
    stream.ids.iter().map(|entry| entry.get("m").unwrap()).collect()
}

/// Enrolls `old-1` with the request of a worker that predates encryption.
fn enroll_old_worker(fleet: &Fleet) -> HostKey {
    let token: JoinToken = read_text(fleet.path("controller-data/join.token")).parse().unwrap();
    let secret = Secret::random();
    let body = json!({ "name": "old-1", "key": secret, "labels": {} });
    let (method, path) = (reqwest::Method::POST, "/api/v1/worker/enrol");
    let (status, response) =
        fleet.send_request(token.secret.expose(), method, path, |request| request.json(&body));
    assert_eq!(status, 200, "{response}");
    HostKey::new("old-1".parse().unwrap(), secret).with_encryption(false)
}

fn encode_heartbeat(key: &HostKey, version: &str) -> Bytes {
    let host_info = HostInfo {
        version: version.to_owned(),
        os: "linux".to_owned(),
        labels: Default::default(),
        addresses: Vec::new(),
        catalog: Digest::from_content(b""),
        failed_undos: Default::default(),
    };
    let heartbeat = json!({ "profile": host_info, "apm": null, "leaving": false });
    let heartbeat: Heartbeat = serde_json::from_value(heartbeat).unwrap();
    key.seal_message(&StatusReport {
        incarnation: Incarnation { number: 1, id: 1 },
        clock: BootTime((read_uptime() * 1000.0) as u64),
        heartbeat: Some(heartbeat),
        captures: Vec::new(),
    })
}

fn send_heartbeat(fleet: &Fleet, key: &HostKey, version: &str) {
    let encoded = encode_heartbeat(key, version);
    fleet.redis::<()>(&["XADD", "fleetcap:reports", "*", "m", str::from_utf8(&encoded).unwrap()]);
}

fn wait_until_accepted(fleet: &Fleet, key: &HostKey, version: &str) {
    wait_until("the heartbeat is accepted", || {
        send_heartbeat(fleet, key, version);
        fleet.get_listed_host("old-1")["version"] == version
    });
}

fn wait_until_rejected(fleet: &Fleet, key: &HostKey) {
    let count_before = fleet.get_metric(REJECTED_REPORTS).unwrap_or(0.0);
    wait_until("the heartbeat is rejected", || {
        send_heartbeat(fleet, key, "rejected");
        fleet.get_metric(REJECTED_REPORTS) > Some(count_before)
    });
    assert_ne!(fleet.get_listed_host("old-1")["version"], "rejected");
}

/// Waits until the host's stream is not empty, and returns the format digit of each message.
fn wait_for_message_formats(fleet: &Fleet) -> String {
    wait_for_value("a controller message is sent", || {
        let messages = read_stream(fleet, "fleetcap:host:old-1");
        (!messages.is_empty()).then(|| messages.iter().map(|message| &message[..1]).collect())
    })
}

fn get_encryption_finding(fleet: &Fleet) -> Value {
    let findings = fleet.get("/doctor");
    as_array(&findings)
        .iter()
        .find(|finding| finding["check"] == "queue encryption")
        .unwrap()
        .clone()
}

#[test]
fn redis_contains_no_plaintext_job_data() {
    let Some(fleet) = Fleet::start() else { return };
    let _app = fleet.start_idle_app("private-app");
    let recipe =
        "app = 'required'\nparams.dsn.type = 'string'\nstart.run = ['echo', 'private-log']";
    let host = fleet.build_host("web-1").with_config("labels.role = 'private-label'");
    let _host = host.with_recipe("private-recipe", recipe).start();

    let arguments = "--on all --app private-app --for 0s --set dsn=private-parameter";
    fleet.build_cli(&format!("capture private-recipe {arguments}")).assert_success();

    fleet.build_cli("logs last").assert_success().assert_output_contains(&["private-log"]);
    for key in ["fleetcap:host:web-1", "fleetcap:reports", "fleetcap:answers"] {
        let mut messages = read_stream(&fleet, key);
        messages.retain(|message| !message.is_empty());
        assert!(!messages.is_empty(), "{key}");
        assert!(messages.iter().all(|message| message.starts_with("2 ")), "{messages:?}");
    }
    for key in fleet.redis::<Vec<String>>(&["KEYS", "*"]) {
        let messages = read_stream(&fleet, &key).concat();
        assert!(!messages.contains("private-"), "{key}: {messages}");
    }
    assert_eq!(get_encryption_finding(&fleet)["severity"], "ok");
}

#[test]
fn old_worker_gets_plaintext_only_until_first_encrypted_report() {
    let Some(fleet) = Fleet::start() else { return };
    let plaintext_key = enroll_old_worker(&fleet);
    wait_until_accepted(&fleet, &plaintext_key, "old");
    assert!(!wait_for_message_formats(&fleet).contains('2'));
    let finding = get_encryption_finding(&fleet);
    assert_eq!(finding["severity"], "warning");
    assert_contains_all(as_text(&finding["message"]), &["old-1", "plaintext"]);

    // The host never responds, so the controller resends this query until its timeout.
    let query = fleet.build_cli("apps").spawn();
    wait_until("the query is sent", || {
        read_stream(&fleet, "fleetcap:host:old-1").iter().any(|text| text.contains("\"apps\""))
    });

    wait_until_accepted(&fleet, &plaintext_key.clone().with_encryption(true), "new");

    assert_eq!(get_encryption_finding(&fleet)["severity"], "ok");
    query.wait();
    wait_until("no plaintext message remains", || {
        read_stream(&fleet, "fleetcap:host:old-1").iter().all(|message| message.starts_with('2'))
    });
    wait_until_rejected(&fleet, &plaintext_key);
    assert_contains_all(fleet.controller.log(), &["hosts remove name=old-1"]);

    fleet.controller.kill();
    fleet.redis::<()>(&["FLUSHALL"]);
    fleet.start_controller();
    assert!(!wait_for_message_formats(&fleet).contains('1'));
    wait_until_rejected(&fleet, &plaintext_key);

    // The documented downgrade: a new enrollment, with a new key.
    fleet.build_cli("hosts remove name=old-1 --yes").assert_success();
    wait_until_accepted(&fleet, &enroll_old_worker(&fleet), "downgraded");
    wait_until_rejected(&fleet, &plaintext_key);
    assert_eq!(get_encryption_finding(&fleet)["severity"], "warning");
}

#[test]
fn restored_pre_upgrade_database_returns_to_encryption() {
    let Some(fleet) = Fleet::start() else { return };
    let plaintext_key = enroll_old_worker(&fleet);
    let encrypting_key = plaintext_key.clone().with_encryption(true);
    fleet.build_fleetcap_cli("controller backup backup --config controller.toml").assert_success();
    wait_until_accepted(&fleet, &encrypting_key, "new");

    fleet.controller.kill();
    std::fs::remove_dir_all(fleet.path("controller-data")).unwrap();
    fleet.build_fleetcap_cli("controller restore backup --config controller.toml").assert_success();
    fleet.start_controller();

    wait_until_accepted(&fleet, &encrypting_key, "restored");
    wait_until_rejected(&fleet, &plaintext_key);
}
