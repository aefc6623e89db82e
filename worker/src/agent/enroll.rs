//! Enrolls this host with the join token, and stores its identity in the data directory.
//!
//! Invariant: an identity is archived before another replaces it, so no key is ever lost.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use fleetcap_common::{
    backoff::Backoff,
    setup::{
        JoinToken, build_bulk_upload_client, build_https_client, ignore_not_found, read_text,
        write_private_file,
    },
};
use fleetcap_protocol::{
    api::{Enrollment, PREFIX, QueueConfig},
    model::{Digest, HostName, Secret},
    wire::HostKey,
};
use reqwest::{Client, StatusCode};
use serde::{Deserialize, Serialize};

use super::controller_client::{REQUEST_TIMEOUT, RequestError, fetch_ca, read_json};
use crate::settings::Settings;

const FORMAT_VERSION: u32 = 1;
/// How many archived identities of one name are tried, newest first.
const MAX_ARCHIVED_ATTEMPTS: usize = 4;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    format: u32,
    name: HostName,
    key: Secret,
    pub url: String,
    ca: Option<String>,
    /// `None` until the controller has accepted the key.
    #[serde(rename = "welcome")]
    pub queue_config: Option<QueueConfig>,
}

impl Identity {
    pub const OUTDATED_CONTROLLER_ERROR: &str = "the controller is too old to read encrypted \
                                                 messages, so this host will be offline; upgrade \
                                                 the controllers before the workers";

    /// A first enrollment is retried until the controller is reachable. A host that is already
    /// enrolled continues with its stored identity if the controller is unreachable.
    pub async fn load_or_enroll(settings: &Settings) -> anyhow::Result<Self> {
        let saved = Self::load(settings)?;
        let mut key = saved.as_ref().map_or_else(Secret::random, |saved| saved.key.clone());
        if let Some(mut identity) = saved.filter(|saved| saved.queue_config.is_some()) {
            match identity.fetch_queue_config().await {
                Ok(queue_config) => return Ok(identity.update_queue_config(queue_config, settings)),
                Err(RequestError::Rejected(StatusCode::UNAUTHORIZED, _)) => {
                    tracing::warn!(
                        "the controller rejected this host's key (401); enrolling again"
                    );
                    key = Secret::random();
                }
                Err(request_error) => {
                    tracing::warn!(
                        "cannot reach the controller at {}: {request_error}",
                        identity.url
                    );
                    return Ok(identity);
                }
            }
        }
        let renamed = Self::read_current(settings)?.filter(|current| current.name != settings.name);
        let enrolled = Self::restore_or_enroll(settings, key).await;
        match renamed {
            Some(Self { name, .. }) => enrolled.with_context(|| {
                format!("this host was renamed; to keep its enrollment, set name = \"{name}\"")
            }),
            None => enrolled,
        }
    }

    /// Returns the identity from before a rename, unless the controller rejects its key.
    pub async fn find_renamed(settings: &Settings) -> anyhow::Result<Option<Self>> {
        let current = Self::read_current(settings)?;
        let renamed =
            current.filter(|stored| stored.name != settings.name && stored.queue_config.is_some());
        let Some(mut identity) = renamed else { return Ok(None) };
        Ok(match identity.fetch_queue_config().await {
            Ok(queue_config) => Some(identity.update_queue_config(queue_config, settings)),
            Err(RequestError::Rejected(StatusCode::UNAUTHORIZED, _)) => None,
            Err(_) => Some(identity),
        })
    }

    async fn restore_or_enroll(settings: &Settings, key: Secret) -> anyhow::Result<Self> {
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
        loop {
            if let Some(identity) = Self::restore_archived(settings).await? {
                return Ok(identity);
            }
            settings.validate_name()?;
            let token = load_join_token(settings)?;
            match Self::enroll(settings, &token, key.clone()).await? {
                Ok(identity) => return Ok(identity),
                Err(RequestError::Rejected(_, reason)) => {
                    bail!("the controller rejected the enrollment of {}: {reason}", settings.name)
                }
                Err(request_error) => {
                    tracing::warn!("cannot enroll at {}, retrying: {request_error}", token.url)
                }
            }
            backoff.wait().await;
        }
    }

    /// An earlier identity of this name that the controller accepts, as after a rename is reverted
    /// or the controller's database is restored.
    async fn restore_archived(settings: &Settings) -> anyhow::Result<Option<Self>> {
        let archived = read_archive(settings)?.into_iter().rev();
        let same_name = archived.filter(|identity| identity.name == settings.name);
        for mut identity in same_name.take(MAX_ARCHIVED_ATTEMPTS) {
            if let Ok(queue_config) = identity.fetch_queue_config().await {
                identity.save(settings)?;
                return Ok(Some(identity.update_queue_config(queue_config, settings)));
            }
        }
        Ok(None)
    }

    /// Returns `None` if no identity has `settings.name`, as in a machine image with a new name.
    pub fn load(settings: &Settings) -> anyhow::Result<Option<Self>> {
        Ok(Self::read_current(settings)?.filter(|identity| identity.name == settings.name))
    }

    fn read_current(settings: &Settings) -> anyhow::Result<Option<Self>> {
        let path = get_identity_path(settings);
        let Some(bytes) = read_optional_file(&path)? else { return Ok(None) };
        let identity = serde_json::from_slice::<Self>(&bytes)
            .ok()
            .filter(|identity| identity.format == FORMAT_VERSION);
        let identity = identity.with_context(|| {
            format!(
                "{} is damaged; delete it, and run `fleetcap hosts remove` so that the host can \
                 enroll again",
                path.display()
            )
        })?;
        Ok(Some(identity))
    }

    async fn enroll(
        settings: &Settings,
        token: &JoinToken,
        key: Secret,
    ) -> anyhow::Result<Result<Self, RequestError>> {
        let url = token.url.trim_end_matches('/').to_owned();
        let ca = match token.ca_sha256 {
            Some(expected) => match fetch_ca(&url).await {
                Ok(ca) if Digest::from_content(ca.as_bytes()) == expected => Some(ca),
                Ok(_) => bail!(
                    "{url} is not the controller that issued this join token: its CA certificate \
                     has another fingerprint"
                ),
                Err(request_error) => return Ok(Err(request_error)),
            },
            None => None,
        };
        let mut identity = Self {
            format: FORMAT_VERSION,
            name: settings.name.clone(),
            key,
            url,
            ca,
            queue_config: None,
        };
        // Saved first: the controller may accept the key even if its response is lost.
        identity.save(settings)?;
        let enrollment = Enrollment {
            name: identity.name.clone(),
            key: identity.key.clone(),
            labels: settings.labels.clone(),
            encrypted: true,
            needs_redis: !settings.has_local_queue && settings.redis_url.is_none(),
        };
        let request = identity
            .build_client()?
            .post(identity.build_url("/worker/enrol"))
            .bearer_auth(token.secret.expose());
        let queue_config = read_json(request.json(&enrollment).timeout(REQUEST_TIMEOUT)).await;
        Ok(queue_config.map(|queue_config| identity.update_queue_config(queue_config, settings)))
    }

    pub async fn fetch_queue_config(&self) -> Result<QueueConfig, RequestError> {
        let client = self.build_client().map_err(RequestError::Unreachable)?;
        let request = client
            .get(self.build_url("/worker/welcome"))
            .bearer_auth(self.key().derive_bearer_token().expose());
        read_json(request.timeout(REQUEST_TIMEOUT / 2)).await
    }

    /// Returns whether the queue config has changed or the controller rejects this key. Returns
    /// `None` if the controller is unreachable.
    pub async fn is_outdated(&self) -> Option<bool> {
        match self.fetch_queue_config().await {
            Ok(queue_config) => Some(!self.has_queue_config(&queue_config)),
            Err(RequestError::Rejected(status, _)) => Some(status == StatusCode::UNAUTHORIZED),
            Err(RequestError::Unreachable(_)) => None,
        }
    }

    fn has_queue_config(&self, QueueConfig { redis_url, redis_ca, .. }: &QueueConfig) -> bool {
        let is_unchanged = |current: &QueueConfig| {
            (&current.redis_url, &current.redis_ca) == (redis_url, redis_ca)
        };
        self.queue_config.as_ref().is_some_and(is_unchanged)
    }

    fn update_queue_config(&mut self, queue_config: QueueConfig, settings: &Settings) -> Self {
        if !queue_config.supports_encryption {
            tracing::error!("{}: {}", self.url, Self::OUTDATED_CONTROLLER_ERROR);
        }
        let is_unchanged = self.has_queue_config(&queue_config);
        self.queue_config = Some(queue_config);
        // A failed write is harmless: the key is on disk, and the config can be fetched again.
        if !is_unchanged && let Err(error) = self.save(settings) {
            tracing::warn!("{error:#}");
        }
        self.clone()
    }

    fn save(&self, settings: &Settings) -> anyhow::Result<()> {
        if let Some(replaced) =
            Self::read_current(settings)?.filter(|stored| stored.key != self.key)
        {
            archive_identity(settings, replaced)?;
        }
        let path = get_identity_path(settings);
        write_private_file(&path, &serde_json::to_vec(self)?)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn key(&self) -> HostKey {
        HostKey::new(self.name.clone(), self.key.clone())
    }

    pub fn build_url(&self, route: &str) -> String {
        format!("{}{PREFIX}{route}", self.url)
    }

    pub fn build_client(&self) -> anyhow::Result<Client> {
        Ok(build_https_client(self.ca.as_deref())?.build()?)
    }

    pub fn build_bulk_upload_client(&self) -> anyhow::Result<Client> {
        Ok(build_bulk_upload_client(self.ca.as_deref())?.build()?)
    }
}

fn get_identity_path(settings: &Settings) -> PathBuf {
    settings.data_dir.join("identity.json")
}

fn get_archive_path(settings: &Settings) -> PathBuf {
    settings.data_dir.join("previous-identities.json")
}

/// Returns the archived identities, oldest first.
fn read_archive(settings: &Settings) -> anyhow::Result<Vec<Identity>> {
    let path = get_archive_path(settings);
    let Some(bytes) = read_optional_file(&path)? else { return Ok(Vec::new()) };
    // The parser's error could quote a key.
    serde_json::from_slice(&bytes).ok().with_context(|| {
        format!("{} is damaged; delete it to give up this host's earlier keys", path.display())
    })
}

fn archive_identity(settings: &Settings, identity: Identity) -> anyhow::Result<()> {
    let (path, mut archive) = (get_archive_path(settings), read_archive(settings)?);
    archive.retain(|archived| archived.key != identity.key);
    archive.push(identity);
    write_private_file(&path, &serde_json::to_vec(&archive)?)
        .with_context(|| format!("cannot write {}", path.display()))
}

fn read_optional_file(path: &Path) -> anyhow::Result<Option<Vec<u8>>> {
    ignore_not_found(fs::read(path)).with_context(|| format!("cannot read {}", path.display()))
}

pub fn load_join_token(settings: &Settings) -> anyhow::Result<JoinToken> {
    match (&settings.join_token, &settings.join_token_file) {
        (Some(token), _) => token.expose().parse().context("join_token"),
        (None, Some(file)) => read_text(file)?.parse().with_context(|| file.display().to_string()),
        (None, None) => bail!(
            "this host has not enrolled, and has no join token; set join_token_file in \
             worker.toml, or FLEETCAP_JOIN_TOKEN, to the join.token in the controller's data \
             directory"
        ),
    }
}
