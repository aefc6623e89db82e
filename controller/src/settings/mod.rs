//! The controller's configuration: `controller.toml`, and `FLEETCAP_<SETTING>` environment
//! variables.

mod oidc;
mod tracker;
mod trigger;
mod webhook;

use std::{
    fmt::Display,
    net::{Ipv4Addr, SocketAddr},
    num::NonZeroU16,
    path::{Path, PathBuf},
};

use anyhow::ensure;
use fleetcap_common::setup::{LoadedSettings, load_settings};
use fleetcap_protocol::model::{ByteSize, DurationMs, Secret};
use serde::Deserialize;

pub use self::{
    oidc::{GroupMapping, OidcSettings},
    tracker::TrackerSettings,
    trigger::Trigger,
    webhook::{WebhookFormat, WebhookSettings},
};
use crate::model::{Alphabet, is_valid_name};

/// The default `min_free_space`: enough for a database on the same disk to keep working.
pub(crate) const DEFAULT_MIN_FREE_SPACE: u64 = 256 << 20;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The HTTPS listen address. Port 0 selects any free port.
    pub listen: SocketAddr,
    /// The plain HTTP listen address for `/metrics`, `/healthz` and `/readyz`.
    pub metrics_listen: Option<SocketAddr>,
    /// The controller's URL for clients and workers, if it differs from `listen`.
    pub public_url: Option<String>,
    pub data_dir: PathBuf,
    pub redis_url: Option<Secret>,
    /// The PEM file of the private CA that signed Redis's certificate.
    pub redis_ca_file: Option<PathBuf>,
    /// The Redis URL for workers, if it differs from `redis_url`.
    pub worker_redis_url: Option<Secret>,
    /// The Postgres URL. The default is an SQLite database in `data_dir`.
    pub database_url: Option<Secret>,
    /// The file store: a directory or an S3 URL. The default is a directory in `data_dir`.
    pub store_url: Option<String>,
    pub s3: S3Settings,
    /// The disk space that uploads must leave free in a directory store.
    pub min_free_space: ByteSize,
    /// A user-provided certificate. By default, the built-in CA issues one.
    pub tls: Option<CertificateFiles>,
    /// Additional host names and IP addresses for the certificate that the built-in CA issues.
    pub other_names: Vec<String>,
    /// The maximum number of concurrent uploads to this controller.
    pub max_uploads: NonZeroU16,
    /// The rate limit per token and controller. A burst may use five seconds of quota.
    pub requests_per_second: NonZeroU16,
    /// The maximum number of hosts with APM off. The default is 100 or a quarter of the fleet.
    pub apm_off_cap: Option<u32>,
    pub retention: Retention,
    /// Single sign-on.
    pub oidc: Option<OidcSettings>,
    pub triggers: Vec<Trigger>,
    pub webhooks: Vec<WebhookSettings>,
    pub trackers: Vec<TrackerSettings>,
}

/// The paths of a user-provided certificate's PEM files.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CertificateFiles {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    /// The CA certificate that clients and workers pin. By default, they use the system's CAs.
    pub ca_file: Option<PathBuf>,
}

/// The S3 configuration. Omitted keys default to the standard `AWS_*` environment variables.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct S3Settings {
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<Secret>,
    /// Without keys, use the machine, task or pod role. This may query a metadata endpoint.
    pub instance_credentials: bool,
}

/// The limits beyond which the files of ended jobs are deleted.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    pub max_age: Option<DurationMs>,
    pub max_size: Option<ByteSize>,
}

/// The subset of the settings that the engine reads.
#[derive(Debug, Clone, Copy, Default)]
pub struct EngineSettings {
    /// Overrides the default limit on the number of hosts that may have APM off concurrently.
    pub apm_off_cap: Option<u32>,
}

impl EngineSettings {
    /// Returns how many of `fleet_size` hosts may have APM off concurrently.
    pub fn compute_apm_off_cap(&self, fleet_size: usize) -> usize {
        self.apm_off_cap.map_or((fleet_size / 4).max(100), |cap| cap as usize)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7400).into(),
            metrics_listen: None,
            public_url: None,
            data_dir: "controller-data".into(),
            redis_url: None,
            redis_ca_file: None,
            worker_redis_url: None,
            database_url: None,
            store_url: None,
            s3: S3Settings::default(),
            min_free_space: ByteSize(DEFAULT_MIN_FREE_SPACE),
            tls: None,
            other_names: Vec::new(),
            max_uploads: NonZeroU16::new(64).expect("64 is nonzero"),
            requests_per_second: NonZeroU16::new(1000).expect("1000 is nonzero"),
            apm_off_cap: None,
            retention: Retention::default(),
            oidc: None,
            triggers: Vec::new(),
            webhooks: Vec::new(),
            trackers: Vec::new(),
        }
    }
}

impl Settings {
    /// Loads the configuration. Relative paths in `file` are resolved against its directory.
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let LoadedSettings { mut settings, base_directory } = load_settings::<Self>(file)?;
        let mut paths = vec![&mut settings.data_dir];
        paths.extend(&mut settings.redis_ca_file);
        if let Some(CertificateFiles { cert_file, key_file, ca_file }) = &mut settings.tls {
            paths.extend([cert_file, key_file].into_iter().chain(ca_file));
        }
        if let Some(OidcSettings { client_secret_file, ca_file, .. }) = &mut settings.oidc {
            paths.extend(client_secret_file.iter_mut().chain(ca_file));
        }
        for WebhookSettings { secret_file, ca_file, .. } in &mut settings.webhooks {
            paths.extend(secret_file.iter_mut().chain(ca_file));
        }
        for TrackerSettings { token_file, ca_file, .. } in &mut settings.trackers {
            paths.extend(token_file.iter_mut().chain(ca_file));
        }
        for path in paths {
            *path = base_directory.join(&*path);
        }
        if let Some(directory) = settings.store_url.as_mut().filter(|url| !url.contains("://")) {
            *directory = base_directory.join(directory.trim()).to_string_lossy().into_owned();
        }
        ensure!(settings.apm_off_cap != Some(0), "`apm_off_cap` must be at least 1, got 0");
        Ok(settings)
    }

    pub(crate) fn to_engine_settings(&self) -> EngineSettings {
        EngineSettings { apm_off_cap: self.apm_off_cap }
    }

    /// Returns the path or URL of `file` in the file store, for display.
    pub(crate) fn format_file_location(&self, file: &impl Display) -> String {
        match self.get_store_url().trim() {
            url if url.contains("://") => format!("{}/{file}", url.trim_end_matches('/')),
            directory => self.data_dir.join(directory).join(file.to_string()).display().to_string(),
        }
    }

    pub(crate) fn get_store_url(&self) -> &str {
        self.store_url.as_deref().unwrap_or("artifacts")
    }
}

/// Validates the name of a trigger or a tracker, which users type and the audit log shows.
pub(crate) fn validate_name(name: &str) -> anyhow::Result<()> {
    ensure!(
        is_valid_name(name, Alphabet::INTEGRATION),
        "`name` must be 1 to 64 letters, digits or `-_.`, got {name:?}"
    );
    Ok(())
}
