//! A database that stops responding, rejects writes, or holds rows that cannot be decoded.

use std::{
    io::{Read, Write},
    net::TcpListener,
};

use fleetcap_protocol::model::{Secret, Timestamp};
use sqlx::AssertSqlSafe;

use fleetcap_test_support::{
    Postgres, Proxy, Sandbox, as_text, assert_contains_all, get_host_capture, json, wait_until,
};

use crate::{
    block_on,
    harness::{TestController, collect_field},
    jobs::build_job_request,
    on_both_databases,
};
use fleetcap_controller::{
    Clock, EventPublisher,
    model::{
        CaptureStatus,
        engine::{CaptureChange, Changes},
    },
    store::{GroupCommit, Store, engine::LeaderTerm},
};

on_both_databases! {
    rejected_capture_row_is_retried_without_blocking_others,
    rejected_log_does_not_block_capture,
    log_with_nul_byte_is_stored,
    unreadable_rows_do_not_block_other_hosts_and_jobs,
    failed_write_does_not_fail_group_commit,
    readiness_fails_while_writes_fail,
}

async fn open_store(controller: &TestController) -> Store {
    Store::open(controller.settings.database_url.as_ref(), &controller.settings.data_dir)
        .await
        .unwrap()
}

fn execute_sql(controller: &TestController, sql: String) {
    block_on(async {
        let store = open_store(controller).await;
        let mut transaction = store.begin_write().await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut *transaction).await.unwrap();
        transaction.commit().await.unwrap();
        store.close().await;
    });
}

/// Makes the database reject each update of a row of `table` that satisfies `condition`.
fn reject_updates(controller: &TestController, table: &str, condition: &str) {
    let trigger = format!("CREATE TRIGGER reject BEFORE UPDATE ON {table} FOR EACH ROW");
    let sql = match controller.settings.database_url {
        None => format!("{trigger} WHEN {condition} BEGIN SELECT RAISE(ABORT, 'rejected'); END"),
        Some(_) => format!(
            "CREATE OR REPLACE FUNCTION reject() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN RAISE EXCEPTION ''rejected''; END';
             {trigger} WHEN ({condition}) EXECUTE FUNCTION reject()"
        ),
    };
    execute_sql(controller, sql);
}

fn accept_updates(controller: &TestController, table: &str) {
    let on_table = controller.settings.database_url.as_ref().map(|_| format!("ON {table}"));
    execute_sql(controller, format!("DROP TRIGGER reject {}", on_table.unwrap_or_default()));
}

fn rejected_capture_row_is_retried_without_blocking_others(controller: TestController) {
    let controller = controller.start();
    let hosts = ["web-1", "web-2", "web-3"].map(|name| controller.start_host(name));
    reject_updates(&controller, "captures", "NEW.host = 'web-2'");

    let id = controller.submit_job(build_job_request(json!({"for": "1h", "start_within": "5m"})));
    controller.wait_for_job(&id, |job| {
        collect_field(&job["captures"], "state") == ["running", "pending", "running"]
    });
    let other_id = controller.submit_job(build_job_request(json!({"on": "name=web-1"})));
    assert_eq!(controller.wait_for_job_end(&other_id)["state"], "succeeded");
    assert_eq!(hosts[1].lock_state().started_count, 0, "a start was sent before it was committed");

    accept_updates(&controller, "captures");
    controller
        .wait_for_job(&id, |job| collect_field(&job["captures"], "phase") == ["recording"; 3]);
    controller.post_action(&id, "stop").assert_success();
    assert_eq!(controller.wait_for_job_end(&id)["counts"]["succeeded"], 3);
}

fn rejected_log_does_not_block_capture(controller: TestController) {
    let controller = controller.start();
    let _host = controller.start_host("web-1");
    reject_updates(&controller, "captures", "NEW.log = 'ran plain'");

    let id = controller.submit_job(build_job_request(json!({})));

    assert_eq!(
        collect_field(&controller.wait_for_job_end(&id)["captures"], "state"),
        ["succeeded"]
    );
    let logs = controller.get(&format!("/jobs/{id}/logs")).assert_success();
    assert_contains_all(as_text(&logs[0]["log"]), &["rejected this log"]);
}

fn log_with_nul_byte_is_stored(controller: TestController) {
    let mut controller = controller.start();
    let _host = controller.start_host("web-1");
    let id = controller.submit_job(build_job_request(json!({})));
    controller.wait_for_job_end(&id);
    controller.stop();
    let capture = CaptureChange {
        id: format!("{id}-0").parse().unwrap(),
        status: CaptureStatus::new_rejected("a\0b".into()),
        log: Some("a\0b".into()),
        dispatch_state: None,
        obligation: false,
        apm_deadline: None,
        expected_file_count: None,
        is_ending: true,
    };
    block_on(async {
        let store = open_store(&controller).await;
        let changes = Changes { captures: vec![capture], ..Changes::default() };
        let term = LeaderTerm::begin(&store).await.unwrap();
        let publisher = EventPublisher::new(Clock::new(Timestamp::now));
        assert!(
            term.commit(&store, &changes, &publisher, Timestamp::now()).await.unwrap().is_empty()
        );
        store.close().await;
    });
    let controller = controller.start();
    assert_eq!(
        controller.get(&format!("/jobs/{id}/logs")).assert_success()[0]["log"],
        "a\u{fffd}b"
    );
}

fn unreadable_rows_do_not_block_other_hosts_and_jobs(controller: TestController) {
    let mut controller = controller.start();
    let _hosts = ["db-1", "web-1", "web-2"].map(|name| controller.start_host(name));
    let [damaged_id, id] = ["role=db", "role=web"].map(|on| {
        let id = controller.submit_job(build_job_request(json!({"on": on, "for": "1h"})));
        controller.wait_for_job(&id, |job| job["counts"]["pending"] == 0);
        id
    });
    controller.stop();
    controller.update_rows("UPDATE hosts SET name = 'not a name' WHERE name = 'db-1'".into());
    controller.update_rows(format!("UPDATE jobs SET spec = '{{' WHERE id = '{damaged_id}'"));
    controller.update_rows("UPDATE captures SET status = '{' WHERE host = 'web-2'".into());
    let controller = controller.start();

    assert_eq!(
        collect_field(&controller.get("/hosts").assert_success(), "name"),
        ["web-1", "web-2"]
    );
    assert_eq!(collect_field(&controller.get("/jobs?active=true").assert_success(), "id"), [&id]);
    controller.get(&format!("/jobs/{damaged_id}")).assert_error(500, &["corrupt"]);
    controller.post_action(&id, "stop").assert_success();
    let ended = controller.wait_for_job_end(&id);
    assert_eq!(ended["state"], "partial");
    assert_eq!(get_host_capture(&ended, "web-1")["state"], "succeeded");
    assert_eq!(get_host_capture(&ended, "web-2")["apm"], "unknown");
}

fn failed_write_does_not_fail_group_commit(controller: TestController) {
    let mut controller = controller.start();
    controller.stop();
    block_on(async {
        let store = open_store(&controller).await;
        let group = GroupCommit::new(store.clone());
        let insert_row = |name: &'static str| {
            let insert = sqlx::query("INSERT INTO shared VALUES ($1, 'test')").bind(name);
            group.submit_write(|db| Box::pin(async move { Ok(insert.execute(db).await?) }))
        };
        // The open transaction makes all four writes queue up, and so form one group.
        let transaction = store.begin_write().await.unwrap();
        let writes = futures_util::future::join_all(["a", "b", "a", "c"].map(insert_row));
        let (results, ()) = tokio::join!(biased; writes, async { drop(transaction) });

        assert_eq!(Vec::from_iter(results.iter().map(Result::is_ok)), [true, true, false, true]);
        let names = sqlx::query_scalar("SELECT name FROM shared WHERE value = 'test' ORDER BY 1");
        let names: Vec<String> = names.fetch_all(store.reader_pool()).await.unwrap();
        assert_eq!(names, ["a", "b", "c"]);
    });
}

fn readiness_fails_while_writes_fail(controller: TestController) {
    let controller = controller.start();
    reject_updates(&controller, "shared", "1 = 1");
    controller.get("/hosts").assert_success();
    controller.get_anonymously("/readyz").assert_error(503, &["write", "database"]);
    accept_updates(&controller, "shared");
    assert_eq!(controller.get_anonymously("/readyz").status, 200);

    // Only the engine's commits read the table `leader`.
    let _host = controller.start_host("web-1");
    controller.update_rows("DELETE FROM leader".into());
    controller.submit_job(build_job_request(json!({})));
    wait_until("readiness fails", || {
        controller.get_anonymously("/readyz").text().contains("the engine cannot")
    });
    controller.update_rows("INSERT INTO leader VALUES (1)".into());
    wait_until("readiness recovers", || controller.get_anonymously("/readyz").status == 200);
}

#[test]
fn half_open_connection_times_out_and_is_replaced() {
    let sandbox = Sandbox::new();
    let Some(postgres) = Postgres::start(&sandbox) else { return };
    let proxy = Proxy::start(&postgres.port);
    let url =
        postgres.create_database().replace(&postgres.port.to_string(), &proxy.address.to_string());
    block_on(async {
        let store = Store::open(Some(&Secret::new(url)), &sandbox.path("")).await.unwrap();
        store.get_database_time().await.unwrap();
        let mut transaction = store.begin_write().await.unwrap();
        proxy.blackhole_connections();
        proxy.forward_new_connections();

        let update = sqlx::query("UPDATE leader SET term = 7").execute(&mut *transaction);
        let (update_result, read_result) = tokio::join!(update, store.get_database_time());

        assert_contains_all(update_result.unwrap_err().to_string(), &["timeout"]);
        read_result.unwrap();
        assert!(transaction.commit().await.is_err());
        assert_eq!(
            store.get_or_insert_shared_value("name", "value".into()).await.unwrap(),
            "value"
        );
    });
}

#[test]
fn latin1_database_is_rejected_unchanged() {
    let sandbox = Sandbox::new();
    let Some(postgres) = Postgres::start(&sandbox) else { return };
    let url = format!("postgres://fleetcap@{}/latin1", postgres.port);
    let utf8_url = Secret::new(postgres.create_database());
    block_on(async {
        let store = Store::open(Some(&utf8_url), &sandbox.path("")).await.unwrap();
        let create = sqlx::raw_sql("CREATE DATABASE latin1 ENCODING 'LATIN1' TEMPLATE template0");
        create.execute(store.reader_pool()).await.unwrap();
    });

    let error = TestController::new(Some(url.clone())).try_start().unwrap_err();

    assert_contains_all(format!("{error:#}"), &["LATIN1", "UTF8", "createdb"]);
    let table_count: i64 = block_on(async {
        let pool = sqlx::AnyPool::connect(&url).await.unwrap();
        let count = sqlx::query_scalar("SELECT COUNT(*) FROM pg_stat_user_tables");
        count.fetch_one(&pool).await.unwrap()
    });
    assert_eq!(table_count, 0);
}

#[test]
fn pgbouncer_startup_parameter_error_names_the_setting() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("postgres://fleetcap@{}/db?sslmode=disable", listener.local_addr().unwrap());
    let pooler = std::thread::spawn(move || {
        let (mut client, mut length) = (listener.accept().unwrap().0, [0; 4]);
        client.read_exact(&mut length).unwrap();
        let mut startup = vec![0; u32::from_be_bytes(length) as usize - 4];
        client.read_exact(&mut startup).unwrap();
        // The ErrorResponse that PgBouncer sends.
        let fields = b"SFATAL\0C08P01\0Munsupported startup parameter: extra_float_digits\0\0";
        let length = (fields.len() as u32 + 4).to_be_bytes();
        client.write_all(&[&b"E"[..], &length, fields].concat()).unwrap();
        String::from_utf8_lossy(&startup).into_owned()
    });

    let error = TestController::new(Some(url)).try_start().unwrap_err();

    assert_contains_all(pooler.join().unwrap(), &["extra_float_digits"]);
    assert_contains_all(format!("{error:#}"), &["ignore_startup_parameters = extra_float_digits"]);
}
