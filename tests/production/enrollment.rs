//! Tests that a running worker adapts to controller-side changes without a restart.

use fleetcap_test_support::{Fleet, Proxy, as_text, read_text, wait_until, write_file};

use crate::{fleets::assert_job_succeeds, servers::Redis};

#[test]
fn ephemeral_host_is_removed_when_partitioned_and_reenrolls_on_reconnect() {
    let Some(fleet) = Fleet::start() else { return };
    let token = fleet.build_cli("join-token create pods --forget-after 20s").run_json();
    let redis_proxy = Proxy::start(&fleet.redis_port);
    let pod = fleet.build_host("pod-1").without_config("join_token_file");
    let pod = pod.env("FLEETCAP_JOIN_TOKEN", as_text(&token["token"]));
    let pod = pod.with_config(&format!("redis_url = 'redis://{}'", redis_proxy.address)).start();
    assert_job_succeeds(&fleet, &fleet.start_detached_job("trace --on all --for 0s"), &[&pod]);
    assert!(fleet.build_host("web-1").start().worker.terminate().success());

    redis_proxy.blackhole_connections();
    wait_until("pod-1 is removed", || fleet.get_listed_host("pod-1").is_null());
    assert_eq!(fleet.get_listed_host("web-1")["online"], false);
    fleet.build_cli("audit").assert_success().assert_output_contains(&["host.forget", "pod-1"]);
    redis_proxy.forward_new_connections();
    wait_until("pod-1 is online again", || fleet.get_listed_host("pod-1")["online"] == true);
    assert_job_succeeds(
        &fleet,
        &fleet.start_detached_job("trace --on name=pod-1 --for 0s"),
        &[&pod],
    );
}

#[test]
fn capture_is_controllable_after_redis_address_and_password_change() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").start();
    let job = fleet.start_recording("trace --on all --for 10m");
    let Some(new_redis) = Redis::start(&fleet, "requirepass hunter2") else { return };
    let updated_config = read_text(fleet.path("controller.toml")).replace(
        &format!("redis://{}", fleet.redis_port),
        &format!("redis://:hunter2@{}", new_redis.port),
    );
    write_file(fleet.path("controller.toml"), updated_config);
    assert!(fleet.controller.terminate().success());
    fleet.redis.kill();
    fleet.start_controller();

    fleet.build_cli(&format!("stop {job}")).assert_success();
    fleet.wait_for_job_end(&job);
    assert_job_succeeds(&fleet, &job, &[&host]);
    assert!(!host.worker.log().contains("hunter2"));
}
