//! `worker.toml`: this host's name, limits and policy.

mod apm;
mod command_template;
mod threshold;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use fleetcap_common::setup::{LoadedSettings, get_field_names, load_settings, read_text};
use fleetcap_protocol::model::{
    App, AppGlob, ByteSize, DurationMs, HostName, Labels, Secret, validate_labels,
};
use serde::Deserialize;

pub use self::{
    apm::ApmSettings,
    command_template::{ArgumentTemplate, CommandTemplate, PlaceholderValues},
    threshold::Threshold,
};
use crate::{
    capture::app_policy,
    os::{self, Account},
};

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub name: HostName,
    pub join_token: Option<Secret>,
    pub join_token_file: Option<PathBuf>,
    /// Overrides the Redis URL that the controller provides.
    pub redis_url: Option<Secret>,
    pub redis_ca_file: Option<PathBuf>,
    pub data_dir: PathBuf,
    pub recipes_dir: PathBuf,
    pub metrics_listen: Option<std::net::SocketAddr>,
    pub labels: Labels,
    pub apm: Option<ApmSettings>,
    /// The only apps that can be seen and traced, if any are listed.
    pub apps: Vec<AppGlob>,
    /// Globs: the only recipes that may run, if this is given.
    pub recipes: Option<Vec<String>>,
    /// The sensitive recipes that may run, such as dumps and packet captures.
    pub allow: Vec<String>,
    pub max_duration: DurationMs,
    /// Defaults to the smaller of 1 GiB and a tenth of the disk.
    pub min_free: Option<ByteSize>,
    pub max_spool: ByteSize,
    /// The size limit of the ring buffer, shared by all flight recorders. 0 disables them.
    pub max_ring: ByteSize,
    /// Bytes per second, shared by all uploads.
    pub upload_rate: Option<ByteSize>,
    /// Ends all captures on shutdown. In a container, runners cannot outlive the worker.
    pub end_captures_on_exit: bool,
    /// Whether the worker shares the controller's process and queue. It is not a key of the file.
    #[serde(skip)]
    pub has_local_queue: bool,
    /// Environment variables for steps, which inherit almost none.
    pub env: BTreeMap<String, String>,
    /// The accounts that a job may name with `--run-as`.
    pub accounts: BTreeMap<String, Account>,
    /// An app that exceeds a threshold raises an alert.
    pub thresholds: Vec<Threshold>,
}

impl Default for Settings {
    fn default() -> Self {
        // Enrollment rejects this name. Loading must succeed, because `recover` needs no name.
        let fallback = || "localhost".parse().expect("it is a valid name");
        Self {
            name: os::get_host_name().trim_end_matches('.').parse().unwrap_or_else(|_| fallback()),
            join_token: None,
            join_token_file: None,
            redis_url: None,
            redis_ca_file: None,
            data_dir: "worker-data".into(),
            recipes_dir: "recipes".into(),
            metrics_listen: None,
            labels: Labels::new(),
            apm: None,
            apps: Vec::new(),
            recipes: None,
            allow: Vec::new(),
            max_duration: DurationMs::from_secs(3600),
            min_free: None,
            max_spool: ByteSize::from_mib(50 << 10),
            max_ring: ByteSize::from_mib(256),
            upload_rate: None,
            end_captures_on_exit: false,
            has_local_queue: false,
            env: BTreeMap::new(),
            accounts: BTreeMap::new(),
            thresholds: Vec::new(),
        }
    }
}

impl Settings {
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let LoadedSettings { mut settings, base_directory } = load_settings::<Self>(file)?;
        let optional =
            [&mut settings.join_token_file, &mut settings.redis_ca_file].into_iter().flatten();
        for path in optional.chain([&mut settings.data_dir, &mut settings.recipes_dir]) {
            *path = base_directory.join(&path);
        }
        for path in
            settings.accounts.values_mut().filter_map(|account| account.password_file.as_mut())
        {
            *path = base_directory.join(&path);
        }
        let source = file.map_or("the settings".into(), |file| file.display().to_string());
        if let Some(apm) = &mut settings.apm {
            apm.working_directory = base_directory;
            apm.expand_preset().with_context(|| source.clone())?;
        }
        settings.validate().context(source)?;
        Ok(settings)
    }

    fn validate(&self) -> anyhow::Result<()> {
        validate_labels(&self.labels)?;
        // A line appended to a TOML file belongs to its last table. Setting names without `_`, such
        // as `env`, are plausible labels.
        for setting in get_field_names::<Self>().iter().filter(|name| name.contains('_')) {
            if self.labels.contains_key(*setting) || self.env.contains_key(*setting) {
                bail!(
                    "`{setting}` is a setting, and does nothing in a table; move it above the \
                     first [table]"
                );
            }
        }
        self.apm.iter().try_for_each(ApmSettings::validate)?;
        self.thresholds.iter().try_for_each(Threshold::validate)?;
        if self.upload_rate == Some(ByteSize(0)) {
            bail!("upload_rate must be more than 0; omit it for no limit");
        }
        if self.data_dir.to_str().is_none() {
            bail!("the path of data_dir must be UTF-8");
        }
        Ok(())
    }

    /// Fails for `localhost`, which is also the default if the system's host name is invalid.
    pub fn validate_name(&self) -> anyhow::Result<()> {
        if !matches!(self.name.as_str().split('.').next(), Some("localhost" | "localhost6")) {
            return Ok(());
        }
        let remedy =
            "set `name` in worker.toml, or FLEETCAP_NAME, to a name that is unique in the fleet";
        match os::get_host_name().trim_end_matches('.').parse::<HostName>() {
            Ok(_) => bail!("a host cannot enroll as `{}`; {remedy}", self.name),
            Err(error) => {
                bail!("the system's host name cannot be used: {error}. Otherwise {remedy}")
            }
        }
    }

    /// Returns `data_dir`, even if any other line of the config file is invalid.
    pub fn find_data_dir(file: Option<&Path>) -> anyhow::Result<PathBuf> {
        let error = match Self::load(file) {
            Ok(settings) => return Ok(settings.data_dir),
            Err(error) => error,
        };
        let read_from_file = || {
            let text = read_text(file?).ok()?;
            let parse_data_dir = |line: &str| {
                Some(line.parse::<toml::Table>().ok()?.get("data_dir")?.as_str()?.into())
            };
            text.lines().find_map(parse_data_dir)
        };
        let configured_path =
            std::env::var_os("FLEETCAP_DATA_DIR").map(PathBuf::from).or_else(read_from_file);
        let base = file.and_then(Path::parent).unwrap_or(Path::new(""));
        let data_dir =
            std::path::absolute(base.join(configured_path.unwrap_or(Self::default().data_dir)))?;
        if !data_dir.is_dir() {
            return Err(error.context("cannot determine the data directory; pass --data-dir"));
        }
        Ok(data_dir)
    }

    /// The environment that every step gets.
    pub fn build_step_environment(&self) -> BTreeMap<String, String> {
        let mut environment = os::get_inherited_environment();
        environment.extend(self.env.clone());
        environment
    }

    pub fn is_app_allowed(&self, app: &App) -> bool {
        app_policy::is_app_allowed(&self.apps, app)
    }
}
