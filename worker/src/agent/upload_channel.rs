//! An HTTP client and concurrency limits for uploads. The client is rebuilt after re-enrollment.

use anyhow::{Context, Result};
use fleetcap_protocol::{api::MAX_SMALL_UPLOAD_SIZE, model::Secret};
use parking_lot::Mutex;
use reqwest::Client;
use tokio::sync::{Semaphore, watch};

use super::Identity;

/// The limit applies to each size class separately.
const MAX_CONCURRENT_UPLOADS: usize = 2;
/// The upper bound of each size class but the last. A file waits only for files of its own class.
const SIZE_CLASS_LIMITS: [u64; 3] = [MAX_SMALL_UPLOAD_SIZE, 16 << 20, 256 << 20];

pub struct UploadChannel {
    identity_receiver: watch::Receiver<Option<Identity>>,
    build_client: fn(&Identity) -> Result<Client>,
    /// The client, and the bearer token of the identity that it was built for.
    cached_client: Mutex<Option<(Secret, Client)>>,
    permits: [Semaphore; SIZE_CLASS_LIMITS.len() + 1],
}

impl UploadChannel {
    pub fn new(
        identity_receiver: watch::Receiver<Option<Identity>>,
        build_client: fn(&Identity) -> Result<Client>,
    ) -> Self {
        let permits = std::array::from_fn(|_| Semaphore::new(MAX_CONCURRENT_UPLOADS));
        Self { identity_receiver, build_client, cached_client: Mutex::default(), permits }
    }

    /// The semaphore that limits concurrent uploads of files of about `size` bytes.
    pub fn get_semaphore(&self, size: u64) -> &Semaphore {
        &self.permits[SIZE_CLASS_LIMITS.partition_point(|&limit| limit < size)]
    }

    /// Waits until the host is enrolled.
    pub async fn get_client(&self) -> Result<(Identity, Client)> {
        let mut identity_receiver = self.identity_receiver.clone();
        let identity =
            identity_receiver.wait_for(Option::is_some).await?.clone().context("not enrolled")?;
        let token = identity.key().derive_bearer_token();
        let mut cached = self.cached_client.lock();
        let client = match &*cached {
            Some((cached_token, client)) if *cached_token == token => client.clone(),
            _ => cached.insert((token, (self.build_client)(&identity)?)).1.clone(),
        };
        Ok((identity, client))
    }
}
