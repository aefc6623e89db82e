//! Tests of the rules that depend on time, in virtual time.

mod fixture;

use bytes::Bytes;
use fleetcap_protocol::{
    api::{Action, TriggerRunState, UploadParams},
    model::{CaptureId, CaptureState, Digest, DurationMs, JobId, Phase, Secret},
};
use futures_util::stream;
use serde_json::json;

use self::fixture::{Fixture, build_bearer_credential, from_json};
use super::{SignInCredential, SubmitOptions};
use crate::{
    auth::Credential,
    error::{Error, ErrorKind, Result},
    model::{
        AlertRef, CaptureStatus, IncomingAlert, JobRef,
        engine::{CaptureChange, Changes},
    },
    outbox::format_trigger_queue,
    store::{jobs, outbox},
};

#[tokio::test]
async fn retention_deletes_files_after_max_age_unless_job_is_kept() {
    let fixture = Fixture::new("retention.max_age = '7d'").await;
    let (job, kept_job) = (run_job_with_file(&fixture).await, run_job_with_file(&fixture).await);
    apply_action(&fixture, kept_job, Action::Keep { kept: true }).await;

    fixture.advance_clock("7d");
    fixture.services.maintenance.enforce_retention().await.unwrap();
    assert!(has_files(&fixture, job).await);

    fixture.advance_clock("1ms");
    fixture.services.maintenance.enforce_retention().await.unwrap();
    assert!(!has_files(&fixture, job).await);
    assert!(has_files(&fixture, kept_job).await);
}

#[tokio::test]
async fn max_size_evicts_job_only_after_ten_minutes() {
    let fixture = Fixture::new("retention.max_size = '1B'").await;
    let job = run_job_with_file(&fixture).await;
    for (elapsed, expects_files) in [("10m", true), ("1ms", false)] {
        fixture.advance_clock(elapsed);
        fixture.services.maintenance.enforce_retention().await.unwrap();
        assert_eq!(has_files(&fixture, job).await, expects_files, "after another {elapsed}");
    }
}

#[tokio::test]
async fn trigger_starts_no_job_during_its_cool_down() {
    let trigger = "[[triggers]]\nname = 't'\nmatch = 'all'\nrecipe = 'trace'\ncool_down = '10m'";
    let fixture = Fixture::new(trigger).await;
    assert_eq!(fire_alert(&fixture).await, TriggerRunState::Started);
    fixture.advance_clock("9m59s");
    assert_eq!(fire_alert(&fixture).await, TriggerRunState::Throttled);
    // The throttled run does not restart the cool-down.
    fixture.advance_clock("1s");
    assert_eq!(fire_alert(&fixture).await, TriggerRunState::Started);
    assert_eq!(fixture.list_jobs().await.len(), 2);
}

#[tokio::test]
async fn token_expires_and_ends_its_session_and_open_requests() {
    let fixture = Fixture::new("").await;
    let (token, authenticator) =
        (create_token(&fixture, "1h").await, &fixture.services.authenticator);
    let (bearer, session) = (
        build_bearer_credential(token.clone()),
        sign_in(&fixture, SignInCredential::Token(token)).await.unwrap(),
    );

    fixture.advance_clock("59m59s");
    authenticator.authenticate(&bearer).await.unwrap();
    let principal = authenticator.authenticate(&session).await.unwrap();
    authenticator.revalidate_principal(&principal).await.unwrap();

    fixture.advance_clock("1s");
    assert_unauthenticated(authenticator.authenticate(&bearer).await);
    assert_unauthenticated(authenticator.authenticate(&session).await);
    assert_unauthenticated(authenticator.revalidate_principal(&principal).await);
}

#[tokio::test]
async fn sign_in_link_lasts_five_minutes_and_session_twelve_hours() {
    let fixture = Fixture::new("").await;
    let bearer = build_bearer_credential(create_token(&fixture, "30d").await);
    let create_link = async || {
        SignInCredential::Link(
            fixture.services.sessions.create_sign_in_link(&bearer).await.unwrap().token,
        )
    };
    let (link, late_link) = (create_link().await, create_link().await);

    fixture.advance_clock("4m59s");
    let session = sign_in(&fixture, link).await.unwrap();
    fixture.advance_clock("1s");
    assert_unauthenticated(sign_in(&fixture, late_link).await);

    fixture.advance_clock("11h59m58s");
    fixture.services.authenticator.authenticate(&session).await.unwrap();
    fixture.advance_clock("1s");
    assert_unauthenticated(fixture.services.authenticator.authenticate(&session).await);
}

#[tokio::test]
async fn recorder_renews_capture_at_its_deadline() {
    let fixture = Fixture::new("").await;
    let job = set_recorder(&fixture).await;
    let deadline = fixture.clock.now() + DurationMs::from_secs(3600);
    let status = CaptureStatus {
        state: CaptureState::Running,
        phase: Phase::Recording,
        deadline: Some(deadline),
        ..CaptureStatus::new_waiting()
    };
    let capture = CaptureChange {
        id: CaptureId { job, index: 0 },
        status,
        log: None,
        dispatch_state: None,
        obligation: false,
        apm_deadline: None,
        expected_file_count: None,
        is_ending: false,
    };
    fixture.commit_as_engine(Changes { captures: vec![capture], ..Changes::default() }).await;

    fixture.advance_clock("59m59s");
    assert_eq!(fixture.services.recorders.reconcile_recorders().await.unwrap(), deadline);
    assert_eq!(fixture.list_jobs().await.len(), 1);
    fixture.advance_clock("1s");
    assert_eq!(reconcile_and_count_jobs(&fixture).await, 2);
    assert_eq!(reconcile_and_count_jobs(&fixture).await, 2);
}

#[tokio::test]
async fn stopped_recorder_job_is_replaced_at_its_end_or_when_rule_is_set_again() {
    let fixture = Fixture::new("").await;
    apply_action(&fixture, set_recorder(&fixture).await, Action::Stop).await;
    fixture.advance_clock("59m59s");
    assert_eq!(reconcile_and_count_jobs(&fixture).await, 1);
    fixture.advance_clock("1s");
    assert_eq!(reconcile_and_count_jobs(&fixture).await, 2);

    apply_action(&fixture, fixture.list_jobs().await[0].id, Action::Stop).await;
    fixture.advance_clock("1s");
    assert_eq!(reconcile_and_count_jobs(&fixture).await, 2);
    set_recorder(&fixture).await;
    assert_eq!(fixture.list_jobs().await.len(), 3);
}

async fn run_job_with_file(fixture: &Fixture) -> JobId {
    const CONTENT: &[u8] = b"samples";
    let (services, request) =
        (&fixture.services, from_json(json!({ "recipe": "trace", "on": "all" })));
    let job = services
        .jobs
        .submit_job(&fixture.admin, request, SubmitOptions::default())
        .await
        .unwrap()
        .id;
    let credential = build_bearer_credential(fixture.host_key.derive_bearer_token());
    let host = services.authenticator.authenticate_host(&credential).await.unwrap();
    let params = UploadParams {
        framed: false,
        name: "trace.bin".parse().unwrap(),
        size: CONTENT.len() as u64,
        sha256: Digest::from_content(CONTENT),
        truncated: false,
        offset: 0,
    };
    let body = stream::iter([Ok::<_, ()>(Bytes::from_static(CONTENT))]);
    services
        .artifacts
        .upload_artifact(&host, CaptureId { job, index: 0 }, params, body)
        .await
        .unwrap();
    fixture.end_job(job).await;
    job
}

/// Asserts that the database and the file store agree.
async fn has_files(fixture: &Fixture, job: JobId) -> bool {
    let is_purged = jobs::get_job(fixture.store.reader_pool(), job).await.unwrap().is_purged;
    let path = fixture.settings.data_dir.join(format!("artifacts/{job}/web-1/trace.bin"));
    assert_eq!(path.exists(), !is_purged);
    !is_purged
}

async fn apply_action(fixture: &Fixture, job: JobId, action: Action) {
    fixture
        .services
        .jobs
        .apply_action(&fixture.admin, &JobRef::Id(job), action, None)
        .await
        .unwrap();
}

/// Sends a new alert for `web-1`, runs its trigger task, and returns the outcome.
async fn fire_alert(fixture: &Fixture) -> TriggerRunState {
    let Fixture { services, admin, store, .. } = fixture;
    let (trigger, now) = (&fixture.settings.triggers[0], fixture.clock.now());
    let payload = from_json(
        json!({ "labels": { "host": "web-1" }, "annotations": {}, "started_at": now, "by": "admin" }),
    );
    let alert = IncomingAlert { identity: now.to_string(), payload, resolved_at: None };
    let id = services.alerts.ingest_alerts(admin, Ok(vec![alert])).await.unwrap().alerts[0];

    let (mut transaction, queue) =
        (store.begin_write().await.unwrap(), format_trigger_queue(&trigger.name));
    let task =
        outbox::claim_task(&mut transaction, &queue, now, DurationMs::ZERO).await.unwrap().unwrap();
    outbox::complete_task(&mut transaction, &task, now).await.unwrap();
    transaction.commit().await.unwrap();
    services.triggers.run_trigger(trigger, &task).await.unwrap();
    services.alerts.get_alert(admin, &AlertRef::Id(id)).await.unwrap().trigger_runs[0].state
}

async fn create_token(fixture: &Fixture, lifetime: &str) -> Secret {
    let request = from_json(json!({ "name": "oncall", "role": "viewer", "expires_in": lifetime }));
    fixture.services.tokens.create_token(&fixture.admin, request, None).await.unwrap().token
}

async fn sign_in(fixture: &Fixture, credential: SignInCredential) -> Result<Credential> {
    let peer_address = "127.0.0.1".to_owned();
    let (session, _) = fixture.services.sessions.sign_in(credential, &peer_address).await?;
    Ok(Credential { bearer: None, session: Some(session), peer_address })
}

#[track_caller]
fn assert_unauthenticated<T>(result: Result<T>) {
    let error = result.err();
    assert!(matches!(error, Some(Error::Rejected(ErrorKind::Unauthenticated, _))), "{error:?}");
}

/// Returns the newest job.
async fn set_recorder(fixture: &Fixture) -> JobId {
    let rule = from_json(json!({ "name": "web", "recipe": "trace", "on": "all" }));
    fixture.services.recorders.set_recorder(&fixture.admin, rule).await.unwrap();
    fixture.list_jobs().await[0].id
}

async fn reconcile_and_count_jobs(fixture: &Fixture) -> usize {
    fixture.services.recorders.reconcile_recorders().await.unwrap();
    fixture.list_jobs().await.len()
}
