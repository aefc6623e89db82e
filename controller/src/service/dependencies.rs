//! The resources that the server opens, from which the services are constructed.

use std::sync::Arc;

use fleetcap_common::queue::RedisQueue;
use fleetcap_protocol::api::QueueConfig;
use tokio_util::sync::CancellationToken;

use crate::{
    Settings,
    auth::OidcProvider,
    blob_store::FileStore,
    clock::Clock,
    messaging::ChangeNotifier,
    outbox::EventPublisher,
    store::{GroupCommit, Store},
    tls::Tls,
};

/// Used only at startup: each service copies the fields that it uses.
pub struct Dependencies {
    pub settings: Arc<Settings>,
    pub store: Store,
    pub group_commit: GroupCommit,
    pub clock: Clock,
    pub publisher: Arc<EventPublisher>,
    pub files: FileStore,
    pub notifier: ChangeNotifier,
    /// `None` if the controller uses the in-process queue.
    pub redis: Option<RedisQueue>,
    pub tls: Tls,
    pub endpoint: PublicEndpoint,
    pub oidc_provider: Option<Arc<OidcProvider>>,
    pub queue_config: QueueConfig,
    pub shutdown: CancellationToken,
}

/// The controller's public URL, and the CA certificate that clients verify it with.
#[derive(Debug, Clone)]
pub struct PublicEndpoint {
    pub url: String,
    pub ca: Option<String>,
}
