//! The engine's driver and SQL, change notifications and host queries. `tests/simulation` tests
//! the engine's rules.

use std::{sync::Arc, time::Duration};

use fleetcap_common::queue::{Address, MemoryQueue, SharedQueue, StartPosition};
use fleetcap_protocol::{
    model::{JobId, Secret, Timestamp},
    wire::{
        ControllerMessage, Envelope, HostKey, Incarnation, QueryKind, QueryResponse, QueryResult,
    },
};
use tokio_util::sync::CancellationToken;

use fleetcap_test_support::{WAIT_TIMEOUT, as_text, assert_contains_all, json, wait_until};

use crate::{
    block_on,
    harness::{TestController, collect_field},
    jobs::build_job_request,
    on_both_databases,
};
use fleetcap_controller::{
    Clock, EventPublisher,
    messaging::ChangeNotifier,
    model::engine::{Changes, HostChange, HostStatus},
    store::{
        Store,
        engine::{self as engine_store, CommitError, LeaderTerm},
    },
};

on_both_databases! {
    only_current_leader_commits_and_all_batch_rows_are_written,
    unnotified_changes_are_detected_and_failed_commit_is_retried,
    automatic_host_removal_is_audited,
}

fn only_current_leader_commits_and_all_batch_rows_are_written(controller: TestController) {
    let mut controller = controller.start();
    // 73 rows need one batch of each size: 64, 8 and 1.
    for number in 0..64 + 8 + 1 {
        let enrollment =
            json!({"name": format!("web-{number}"), "key": Secret::random(), "labels": {}});
        controller
            .with_token(controller.read_join_token().secret.expose())
            .post("/worker/enrol", enrollment)
            .assert_success();
    }
    controller.stop();
    block_on(async {
        let store =
            Store::open(controller.settings.database_url.as_ref(), &controller.settings.data_dir)
                .await
                .unwrap();
        let count_online_hosts = async || {
            engine_store::load_hosts(&store)
                .await
                .unwrap()
                .iter()
                .filter(|host| host.status.online)
                .count()
        };
        let hosts =
            engine_store::load_hosts(&store).await.unwrap().into_iter().map(|host| HostChange {
                name: host.name,
                enrolled_at: host.enrolled_at,
                status: HostStatus { online: true, ..host.status },
            });
        let changes = Changes { hosts: hosts.collect(), ..Changes::default() };
        let publisher = EventPublisher::new(Clock::new(Timestamp::now));
        let (old_term, new_term) =
            (LeaderTerm::begin(&store).await.unwrap(), LeaderTerm::begin(&store).await.unwrap());

        assert!(matches!(
            old_term.commit(&store, &changes, &publisher, Timestamp::now()).await,
            Err(CommitError::LeadershipLost)
        ));
        assert_eq!(count_online_hosts().await, 0);
        new_term.commit(&store, &changes, &publisher, Timestamp::now()).await.unwrap();
        assert_eq!(count_online_hosts().await, 73);
    });
}

fn unnotified_changes_are_detected_and_failed_commit_is_retried(controller: TestController) {
    let controller = controller.start();
    let host = controller.start_host("web-1");
    // Only the engine's commits read this row, so only they fail without it.
    controller.update_rows("DELETE FROM leader".into());
    let id = controller.submit_job(build_job_request(json!({"for": "1h", "start_within": "5m"})));
    let apps_response = controller.get(&format!("/apps?on=name={}", host.name));
    assert_eq!((apps_response.status, host.lock_state().started_count), (200, 0));

    controller.update_rows("INSERT INTO leader VALUES (1)".into());
    controller.wait_for_job(&id, |job| job["captures"][0]["phase"] == "recording");
    controller.update_rows("UPDATE jobs SET stopped = 1, revision = revision + 1".into());
    assert_eq!(controller.wait_for_job_end(&id)["state"], "succeeded");
}

fn automatic_host_removal_is_audited(controller: TestController) {
    let mut controller = controller.start();
    let token = controller
        .post("/join-tokens", json!({"name": "pods", "forget_after": "1m"}))
        .assert_success();
    let join_token: fleetcap_common::setup::JoinToken = as_text(&token["token"]).parse().unwrap();
    let _permanent_host = controller.start_host("web-1");
    controller.start_host_with("pod-1", join_token.secret.expose(), |_| {}).shut_down(&controller);
    controller.stop();
    controller.update_rows("UPDATE hosts SET last_seen = last_seen - 3600000".into());
    let controller = controller.start();
    wait_until("pod-1 is removed", || {
        collect_field(&controller.get("/hosts").assert_success(), "name") == ["web-1"]
    });
    let entry = controller.get_audit_entry("host.forget");
    assert_contains_all(as_text(&entry["detail"]), &["pod-1", "silent since"]);
    assert_eq!(entry["by"], "(controller)", "no token can have this name");
}

/// Starts a notifier and waits until it is subscribed. Dropping the guard stops it.
async fn start_notifier(queue: &SharedQueue) -> (ChangeNotifier, impl Sized + use<>) {
    let sandbox = fleetcap_test_support::Sandbox::new();
    let store = fleetcap_controller::store::Store::open(None, &sandbox.path("home")).await.unwrap();
    let (notifier, shutdown) =
        (ChangeNotifier::new(queue.clone(), store), CancellationToken::new());
    let (running, token) = (notifier.clone(), shutdown.clone());
    tokio::spawn(async move { running.run(token).await });
    while !notifier.is_queue_up() {
        tokio::task::yield_now().await;
    }
    (notifier, (shutdown.drop_guard(), sandbox))
}

#[test]
fn query_is_retried_and_accepts_only_matching_response() {
    block_on(async {
        let queue: SharedQueue = Arc::new(MemoryQueue::new());
        let (notifier, _running) = start_notifier(&queue).await;
        let build_key = |secret| HostKey::new("web-1".parse().unwrap(), Secret::new(secret));
        let mut subscription = queue
            .subscribe(Address::Host(build_key("").host().clone()), StartPosition::Oldest)
            .await
            .unwrap();
        let build_result = |omitted| QueryResult::Apps { apps: Vec::new(), omitted };
        let host = async {
            let mut queries = Vec::new();
            while queries.len() < 2 {
                queries.extend(subscription.receive().await.unwrap());
            }
            let message = build_key("right").open_message(&Envelope::parse(&queries[1]).unwrap());
            let Ok(ControllerMessage::Query(query)) = message else { panic!("{message:?}") };
            let responses =
                [("wrong", query.id, 1), ("right", query.id + 1, 2), ("right", query.id, 3)];
            let payloads = responses.map(|(secret, query, marker)| {
                let incarnation = Incarnation { number: 1, id: 1 };
                (
                    Address::Responses,
                    build_key(secret).seal_message(&QueryResponse {
                        query_id: query,
                        incarnation,
                        result: build_result(marker),
                    }),
                )
            });
            queue.send(payloads.into()).await.unwrap();
        };
        let (results, ()) = tokio::join!(
            notifier.query_hosts(vec![build_key("right")], QueryKind::Apm, WAIT_TIMEOUT * 2),
            host
        );
        assert_eq!(results.into_values().collect::<Vec<_>>(), [build_result(3)]);
        assert!(
            notifier
                .query_hosts(vec![build_key("right")], QueryKind::Apm, Duration::from_millis(10))
                .await
                .is_empty()
        );
    });
}

#[test]
fn notification_reaches_engine_and_subscribers_of_other_controller() {
    block_on(async {
        let queue: SharedQueue = Arc::new(MemoryQueue::new());
        let ((one, _first), (other, _second)) =
            (start_notifier(&queue).await, start_notifier(&queue).await);
        let job = JobId::random();
        let mut watch = other.watch_job(job);
        // Notify repeatedly: a notification is lost if the other controller has not subscribed yet.
        let notify_loop = async {
            loop {
                queue.send(vec![(Address::Controllers, "junk".into())]).await.unwrap();
                one.notify_job_changed(job);
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::select! {
            () = notify_loop => {}
            ((), changes) = async { tokio::join!(watch.changed(), other.wait_for_changes()) } => assert_eq!(changes.jobs, [job].into()),
        }
    });
}
