//! Tests of the controller's API over HTTPS, on SQLite and on Postgres.
//!
//! The controller runs in this process, with the in-process queue. Hosts are scripted: they enroll,
//! answer queries and send reports with the real wire protocol, but run no tools.

#![cfg(target_os = "linux")]

mod access;
mod connections;
mod console;
mod database_faults;
mod engine;
mod files;
mod harness;
mod hosts;
mod jobs;
mod revocation;
mod scripted;
mod setup;
/// Defines one SQLite test per scenario, and one test that runs all of them on a Postgres server.
macro_rules! on_both_databases {
    ($($scenario:ident),* $(,)?) => {
        mod on_sqlite {
            $(#[test]
            fn $scenario() {
                super::$scenario(crate::harness::TestController::new(None));
            })*
        }

        #[test]
        fn on_postgres() {
            let sandbox = fleetcap_test_support::Sandbox::new();
            let Some(postgres) = fleetcap_test_support::Postgres::start(&sandbox) else { return };
            $(
                println!("{}", stringify!($scenario));
                $scenario(crate::harness::TestController::new(Some(postgres.create_database())));
            )*
        }
    };
}
pub(crate) use on_both_databases;

/// Runs `future` with a timeout. Tests are synchronous, because the support code blocks and
/// creates its own runtimes.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: std::sync::LazyLock<tokio::runtime::Runtime> =
        std::sync::LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());
    let with_timeout =
        async { tokio::time::timeout(fleetcap_test_support::WAIT_TIMEOUT, future).await };
    RUNTIME.block_on(with_timeout).expect("the future should complete before the timeout")
}
