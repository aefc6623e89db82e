//! The `[oidc]` settings.

use std::path::PathBuf;

use fleetcap_protocol::{
    api::Role,
    model::{AppGlob, DurationMs, Secret, Selector},
};
use serde::Deserialize;

use crate::model::Permissions;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OidcSettings {
    pub issuer: String,
    pub client_id: String,
    /// Without a secret, the controller is a public client.
    pub client_secret: Option<Secret>,
    pub client_secret_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    /// Besides `openid`. Default: those of `email`, `profile` and `groups` that the provider has.
    pub scopes: Option<Vec<String>>,
    /// Default: `email` unless it is unverified, then `preferred_username`, then `sub`.
    pub name_claim: Option<String>,
    /// A claim's name, or a path such as `realm_access.roles`. Default: `groups`.
    pub groups_claim: Option<String>,
    /// How long a sign-in lasts. Default: 12 hours.
    pub token_lifetime: Option<DurationMs>,
    #[serde(default)]
    pub groups: Vec<GroupMapping>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GroupMapping {
    pub name: String,
    pub role: Role,
    pub on: Option<Selector>,
    #[serde(default)]
    pub recipes: Vec<String>,
    #[serde(default)]
    pub apps: Vec<AppGlob>,
}

impl GroupMapping {
    pub(crate) fn to_permissions(&self) -> Permissions {
        let Self { role, on, recipes, apps, .. } = self.clone();
        Permissions { role, on, recipes, apps }
    }
}
