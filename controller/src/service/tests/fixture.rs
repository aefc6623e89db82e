//! The services on an SQLite database, with a manual clock, no engine and no HTTP server.

use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering},
};

use fleetcap_common::{queue::MemoryQueue, setup::install_crypto_provider};
use fleetcap_protocol::{
    api::{CaptureCounts, Job, JobFilter, QueueConfig, Role},
    model::{ByteSize, Catalog, Digest, DurationMs, JobId, JobState, Secret, Timestamp},
    wire::HostKey,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use crate::{
    Clock, EventPublisher, Settings,
    auth::{Credential, Principal},
    blob_store::FileStore,
    messaging::ChangeNotifier,
    model::{
        Actor, JoinPolicy, Permissions,
        engine::{Changes, HostChange, HostStatus, JobChange, JobDispatchState, JobProgress},
    },
    service::{Dependencies, PublicEndpoint, Services},
    store::{GroupCommit, Store, engine::LeaderTerm, hosts},
    tls::{CertificateAuthority, Tls},
};

/// In 2001, so that code that reads the system clock by mistake fails a test.
const START_TIME_MS: i64 = 1_000_000_000_000;

pub struct Fixture {
    pub services: Services,
    pub store: Store,
    pub settings: Arc<Settings>,
    pub clock: Clock,
    pub admin: Principal,
    /// The key of `web-1`, which is online and has the recipe `trace`.
    pub host_key: HostKey,
    publisher: Arc<EventPublisher>,
    time_ms: Arc<AtomicI64>,
    _data_directory: TempDir,
}

impl Fixture {
    pub async fn new(settings_toml: &str) -> Self {
        install_crypto_provider();
        let data_directory = tempfile::tempdir().unwrap();
        let settings = Arc::new(Settings {
            data_dir: data_directory.path().into(),
            min_free_space: ByteSize(0),
            ..toml::from_str(settings_toml).unwrap()
        });
        let time_ms = Arc::new(AtomicI64::new(START_TIME_MS));
        let clock = Clock::new({
            let time_ms = time_ms.clone();
            move || Timestamp(time_ms.load(Ordering::SeqCst))
        });
        let store = Store::open(None, data_directory.path()).await.unwrap();
        let publisher = Arc::new(EventPublisher::new(clock.clone()));
        let services = Services::new(&Dependencies {
            settings: settings.clone(),
            store: store.clone(),
            group_commit: GroupCommit::new(store.clone()),
            clock: clock.clone(),
            publisher: publisher.clone(),
            files: FileStore::from_settings(&settings).await.unwrap(),
            notifier: ChangeNotifier::new(Arc::new(MemoryQueue::new()), store.clone()),
            redis: None,
            tls: Tls::from_ca(CertificateAuthority::generate().unwrap(), ["localhost".to_owned()])
                .unwrap(),
            endpoint: PublicEndpoint { url: "https://localhost".into(), ca: None },
            oidc_provider: None,
            queue_config: QueueConfig {
                redis_url: None,
                redis_ca: None,
                supports_encryption: true,
            },
            shutdown: CancellationToken::new(),
        });
        let admin = Principal::new_internal(
            Actor::Token("admin".into()),
            Permissions::new_unscoped(Role::Admin),
        );
        let host_key = HostKey::new("web-1".parse().unwrap(), Secret::random());
        let fixture = Self {
            services,
            store,
            settings,
            clock,
            admin,
            host_key,
            publisher,
            time_ms,
            _data_directory: data_directory,
        };
        fixture.add_online_host().await;
        fixture
    }

    pub fn advance_clock(&self, duration: &str) {
        let duration: DurationMs = duration.parse().unwrap();
        self.time_ms.fetch_add(duration.as_millis() as i64, Ordering::SeqCst);
    }

    /// Lists the jobs, newest first.
    pub async fn list_jobs(&self) -> Vec<Job> {
        self.services.jobs.list_jobs(&self.admin, JobFilter::default()).await.unwrap()
    }

    pub async fn end_job(&self, id: JobId) {
        let progress = JobProgress {
            state: JobState::Succeeded,
            counts: CaptureCounts::default(),
            ended_at: Some(self.clock.now()),
            dispatch_state: JobDispatchState::default(),
        };
        self.commit_as_engine(Changes {
            jobs: vec![JobChange { id, progress, final_duration: None }],
            ..Changes::default()
        })
        .await;
    }

    pub async fn commit_as_engine(&self, changes: Changes) {
        let term = LeaderTerm::begin(&self.store).await.unwrap();
        let rejected = term.commit(&self.store, &changes, &*self.publisher, self.clock.now()).await;
        assert!(rejected.unwrap().is_empty());
    }

    async fn add_online_host(&self) {
        let (digest, now) = (Digest::from_content(b"catalog"), self.clock.now());
        let recipe = json!({
            "name": "trace", "description": "", "built_in": false, "digest": digest,
            "app": "optional", "suspends_apm": false, "restarts_app": false, "can_snapshot": true,
            "can_pause": false, "start_limit": "10s", "end_limit": "10s", "stop_timeout": "10s",
            "params": {},
        });
        let catalog: Catalog = from_json(
            json!({ "recipes": { "trace": recipe }, "unavailable": {}, "max_duration": "1h" }),
        );
        let mut transaction = self.store.begin_write().await.unwrap();
        hosts::insert_host(
            &mut *transaction,
            &self.host_key,
            &[].into(),
            &JoinPolicy::default(),
            now,
        )
        .await
        .unwrap();
        hosts::save_catalog(&mut *transaction, digest, &catalog).await.unwrap();
        transaction.commit().await.unwrap();

        let host_info = json!({ "version": "0", "os": "linux", "labels": {}, "addresses": [], "catalog": digest });
        let status =
            HostStatus { online: true, host_info: from_json(host_info), ..HostStatus::default() };
        let host = HostChange { name: self.host_key.host().clone(), enrolled_at: now, status };
        self.commit_as_engine(Changes { hosts: vec![host], ..Changes::default() }).await;
    }
}

pub fn from_json<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

pub fn build_bearer_credential(token: Secret) -> Credential {
    Credential { bearer: Some(token), session: None, peer_address: "127.0.0.1".into() }
}
