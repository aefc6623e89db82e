//! Interrupted, stalled and corrupted uploads. A file is listed only after it is complete.

use std::{fs, sync::mpsc, time::Instant};

use fleetcap_common::setup::{JoinToken, build_bulk_upload_client};
use fleetcap_protocol::{model::Secret, wire::HostKey};
use futures_util::{StreamExt, stream};
use reqwest::{Body, Method, RequestBuilder};
use tokio::{runtime::Runtime, task::JoinHandle};

use fleetcap_test_support::*;

const FILE_BYTES: u64 = 12_000_000;

fn start_host_with_large_file<'a>(fleet: &'a Fleet, proxy: &Proxy) -> Host<'a> {
    let host = fleet.build_host("web-1").with_proxy(proxy).start();
    host.override_step(
        "snapshot",
        &format!(r#"head -c {FILE_BYTES} /dev/urandom | tee original >"$FLEETCAP_OUT/dump""#),
    );
    host
}

fn assert_upload_complete(host: &Host, id: &str) {
    let job = host.fleet.wait_for_job(id, "the job succeeds", |job| job["state"] == "succeeded");
    host.fleet.build_cli(&format!("download {id} --out got")).assert_success();
    let [file] = &assert_downloaded(&job["captures"][0], &host.fleet.path("got"))[..] else {
        panic!("expected exactly one file: {job:#}");
    };
    assert!(fs::read(file).unwrap() == fs::read(host.path("original")).unwrap());
}

/// Blocks an upload at 75%, calls `inject_fault`, and asserts that only the remainder is sent.
fn assert_upload_resumes_after(inject_fault: impl FnOnce(&Fleet, &Host, &Proxy)) {
    let Some(fleet) = Fleet::start() else { return };
    let proxy = Proxy::start(&fleet.api_port);
    let host = start_host_with_large_file(&fleet, &proxy);
    proxy.hold_after(FILE_BYTES * 3 / 4);
    let id = fleet.start_detached_job("trace --on all --for 0s");
    wait_until("the proxy blocks the upload", || proxy.is_holding());
    let list_stored_files = || list_files_recursively(fleet.path("controller-data"));
    wait_until("the controller has stored two thirds of the file", || {
        list_stored_files()
            .iter()
            .any(|file| file.metadata().is_ok_and(|file| file.len() > FILE_BYTES * 2 / 3))
    });
    // A snapshot's upload starts before its capture ends, and a fault then would fail the capture.
    let job = fleet.wait_for_job(&id, "only the upload remains", |job| {
        job["captures"][0]["phase"] == "uploading"
    });
    assert_eq!(job["captures"][0]["artifacts"], json!([]));
    assert!(
        list_stored_files().iter().all(|file| !file.ends_with("dump")),
        "a partial upload has the final file name"
    );

    inject_fault(&fleet, &host, &proxy);
    proxy.release();

    assert_upload_complete(&host, &id);
    assert!(
        proxy.get_sent_bytes() < FILE_BYTES * 5 / 3,
        "the upload restarted from offset 0: {} bytes were sent",
        proxy.get_sent_bytes()
    );
}

#[test]
fn upload_resumes_after_controller_kill() {
    assert_upload_resumes_after(|fleet, _, _| {
        fleet.controller.kill();
        fleet.start_controller();
    });
}

#[test]
fn upload_resumes_after_host_reboot() {
    assert_upload_resumes_after(|_, host, _| {
        host.simulate_reboot();
        host.start();
    });
}

#[test]
fn upload_resumes_after_connection_stall() {
    assert_upload_resumes_after(|_, host, proxy| {
        proxy.forward_new_connections();
        // The proxy still acknowledges packets, so only the worker's 2-minute timeout ends the
        // request.
        let deadline = read_uptime() + 90.0;
        wait_until("the upload stalls", || {
            host.worker.log().contains("upload") || read_uptime() > deadline
        });
    });
}

#[test]
fn upload_completes_despite_repeated_disconnects() {
    let Some(fleet) = Fleet::start() else { return };
    let proxy = Proxy::start(&fleet.api_port);
    let host = start_host_with_large_file(&fleet, &proxy);
    // Disconnect in the handshake, in the headers, in the body, and near the body's last byte.
    proxy.disconnect_after([1, 2_000, 70_001, FILE_BYTES / 3, FILE_BYTES * 2 / 3, FILE_BYTES]);

    let id = fleet.start_detached_job("trace --on all --for 0s");

    assert_upload_complete(&host, &id);
    assert!(
        proxy.get_sent_bytes() < FILE_BYTES * 7 / 4,
        "the upload restarted from offset 0: {} bytes were sent",
        proxy.get_sent_bytes()
    );
}

#[test]
fn compressible_file_is_compressed_on_slow_link_and_resumes() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").with_config("upload_rate = '200kB'").start();
    // Plain, this file would take 10 minutes at that rate, which exceeds the test's timeout.
    host.override_step(
        "snapshot",
        r#"{ head -c 400000 /dev/urandom; head -c 120000000 /dev/zero; } | tee original >"$FLEETCAP_OUT/dump""#,
    );
    let id = fleet.start_detached_job("trace --on all --for 0s");
    wait_until("a part of the file is stored", || {
        let partial_files =
            list_files_recursively(fleet.path("controller-data/artifacts/.partial"));
        partial_files.iter().any(|file| file.metadata().is_ok_and(|metadata| metadata.len() > 0))
    });

    fleet.controller.kill();
    fleet.start_controller();

    assert_upload_complete(&host, &id);
}

#[test]
fn corrupted_partial_upload_is_discarded_and_resent() {
    let Some(fleet) = Fleet::start() else { return };
    let proxy = Proxy::start(&fleet.api_port);
    let host = start_host_with_large_file(&fleet, &proxy);
    proxy.hold_after(FILE_BYTES * 3 / 4);
    let id = fleet.start_detached_job("trace --on all --for 0s");
    let is_large = |file: &_| fs::metadata(file).is_ok_and(|file| file.len() > FILE_BYTES * 2 / 3);
    let partial_file = wait_for_value("the controller has stored two thirds of the file", || {
        list_files_recursively(fleet.path("controller-data")).into_iter().find(is_large)
    });

    fleet.controller.kill();
    let mut bytes = fs::read(&partial_file).unwrap();
    bytes[1000] ^= 1;
    fs::write(&partial_file, bytes).unwrap();
    fleet.start_controller();
    proxy.release();

    assert_upload_complete(&host, &id);
}

#[test]
fn acknowledged_file_survives_host_loss_and_controller_kill() {
    let Some(fleet) = Fleet::start() else { return };
    let proxy = Proxy::start(&fleet.api_port);
    let host = start_host_with_large_file(&fleet, &proxy);
    let id = as_text(&fleet.build_cli("capture trace --on all --for 0s --yes").run_json()["id"])
        .to_owned();

    fleet.controller.kill();
    host.kill_fleetcap();
    fleet.redis::<()>(&["FLUSHALL"]);
    fleet.start_controller();

    assert_upload_complete(&host, &id);
}

/// Enrolls 200 hosts that have no worker. Their captures come first in a job, so the uploads of
/// `web-1` are bulk uploads. Returns the bearer token of `absent-0`.
fn enroll_offline_hosts(fleet: &Fleet) -> Secret {
    let join_token: JoinToken =
        read_text(fleet.path("controller-data/join.token")).parse().unwrap();
    let key = Secret::random();
    for number in 0..200 {
        let host = json!({"name": format!("absent-{number}"), "key": key, "labels": {}});
        let enroll = |request: RequestBuilder| request.json(&host);
        let path = "/api/v1/worker/enrol";
        assert_eq!(
            fleet.send_request(join_token.secret.expose(), Method::POST, path, enroll).0,
            200
        );
    }
    HostKey::new("absent-0".parse().unwrap(), key).derive_bearer_token()
}

#[test]
fn bulk_uploads_wait_for_permits_without_blocking_other_jobs() {
    let Some(builder) = Fleet::builder() else { return };
    let fleet = builder.with_config("max_uploads = 1").start();
    let token = enroll_offline_hosts(&fleet);
    let _host = fleet.build_host("web-1").start();
    let large_job = fleet.start_detached_job("trace --on all --for 10m");
    let get_web_capture = |job: &Value| get_host_capture(job, "web-1").clone();
    fleet.wait_for_job(&large_job, "the capture is recording", |job| {
        get_web_capture(job)["phase"] == "recording"
    });
    let admitted_at = Instant::now();
    let permit_holders =
        [(); 4].map(|()| start_unfinished_request(&fleet, "breaches", Some(&token)));

    fleet.build_cli(&format!("stop {large_job} --detach")).assert_success();
    fleet.wait_for_job(&large_job, "the capture is uploading", |job| {
        get_web_capture(job)["phase"] == "uploading"
    });
    fleet.build_cli("capture trace --on name=web-1 --for 0s --yes").assert_success();
    let has_artifacts = get_web_capture(&fleet.get_job(&large_job))["artifacts"] != json!([]);
    assert!(
        !has_artifacts || admitted_at.elapsed().as_secs() >= 30,
        "the upload was admitted with no permit available"
    );

    drop(permit_holders);
    assert_ne!(get_web_capture(&fleet.wait_for_job_end(&large_job))["artifacts"], json!([]));
}

#[test]
fn unauthenticated_connections_do_not_block_bulk_uploads() {
    let Some(builder) = Fleet::builder() else { return };
    let fleet = builder.with_config("max_uploads = 1").start();
    enroll_offline_hosts(&fleet);
    let _host = fleet.build_host("web-1").start();
    let requests = [(); 12].map(|()| start_unfinished_request(&fleet, "enrol", None));

    let job = fleet.wait_for_job_end(&fleet.start_detached_job("trace --on all --for 0s"));

    assert_eq!(get_host_capture(&job, "web-1")["state"], "succeeded");
    assert!(
        requests.iter().all(|(_, task)| !task.is_finished()),
        "the upload waited until an unauthenticated request timed out"
    );
}

/// Sends a request on a bulk upload connection. The request stays open until the returned runtime
/// is dropped or the controller times it out after 30 s.
fn start_unfinished_request(
    fleet: &Fleet,
    route: &str,
    token: Option<&Secret>,
) -> (Runtime, JoinHandle<()>) {
    let (runtime, (started_sender, started_receiver)) = (Runtime::new().unwrap(), mpsc::channel());
    let body =
        stream::once(async move { started_sender.send(()).map(|()| "{") }).chain(stream::pending());
    let client =
        build_bulk_upload_client(fleet.read_context().ca.as_deref()).unwrap().build().unwrap();
    let url = format!("https://{}/api/v1/worker/{route}", fleet.api_port);
    let request = match token {
        Some(token) => client.put(url).bearer_auth(token.expose()),
        None => client.post(url),
    };
    let task = runtime.spawn(async { drop(request.body(Body::wrap_stream(body)).send().await) });
    started_receiver.recv_timeout(WAIT_TIMEOUT).expect("the handshake completes");
    (runtime, task)
}

#[test]
fn small_file_does_not_wait_for_large_uploads() {
    let Some(fleet) = Fleet::start() else { return };
    let recipe = r#"start.run = ["truncate", "-s", "20M", "{out}/dump"]"#;
    let _host = fleet
        .build_host("web-1")
        .with_recipe("dump", recipe)
        .with_config("upload_rate = '100kB'")
        .start();
    let large_jobs = [(); 2].map(|()| fleet.start_detached_job("dump --on all --for 0s"));
    wait_until("both large uploads have begun", || {
        list_files_recursively(fleet.path("controller-data/artifacts/.partial")).len() == 2
    });

    fleet.build_cli("capture trace --on all --for 0s --yes").assert_success();

    for id in large_jobs {
        assert_eq!(fleet.get_job(&id)["captures"][0]["artifacts"], json!([]));
    }
}
