//! Tests fleetcap against its production back ends, as real servers on loopback: Redis with TLS,
//! ACL users and Sentinel, Valkey, S3 and Postgres.

#![cfg(target_os = "linux")]

mod backup;
mod balancer;
mod chart;
mod container;
mod doctor;
mod enrollment;
mod files;
mod fleets;
mod install;
mod queue;
mod servers;
mod two_controllers;

use std::sync::LazyLock;

use tokio::runtime::Runtime;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// Runs `future` to completion. Tests are synchronous, because the support code blocks and has its
/// own runtimes.
fn block_on_with_timeout<T>(future: impl Future<Output = T>) -> T {
    let future_with_timeout =
        async { tokio::time::timeout(fleetcap_test_support::WAIT_TIMEOUT, future).await };
    RUNTIME
        .block_on(future_with_timeout)
        .expect("the future should complete within the test timeout")
}
