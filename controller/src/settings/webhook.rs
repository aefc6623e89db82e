//! The `[[webhooks]]` settings.

use std::path::PathBuf;

use fleetcap_protocol::{api::EventKind, model::Secret};
use serde::Deserialize;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WebhookSettings {
    pub url: Secret,
    /// The signing secret. During a rotation, the new and the old secret, separated by a space.
    pub secret: Option<Secret>,
    pub secret_file: Option<PathBuf>,
    /// The event kinds to deliver. The default is all kinds, or for Slack those that need attention.
    pub events: Option<Vec<EventKind>>,
    pub ca_file: Option<PathBuf>,
    #[serde(default)]
    pub format: WebhookFormat,
    /// Whether `job.finished` has the job's findings. Default: true.
    pub findings: Option<bool>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WebhookFormat {
    /// Standard Webhooks.
    #[default]
    Standard,
    /// A message for one of Slack's incoming webhooks, whose URL is the only secret.
    Slack,
}
