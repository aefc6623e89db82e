//! The host's `apps` setting, as a capture's plan fixes it for the steps.

use fleetcap_protocol::model::{App, AppGlob};

/// The environment variable that contains the globs, as a JSON array.
pub const APP_POLICY_VARIABLE: &str = "FLEETCAP_APPS";

#[derive(Debug, Clone)]
pub struct AppPolicy {
    /// `None` allows no app: the plan was stored by a release that did not record the policy.
    globs: Option<Vec<AppGlob>>,
}

impl AppPolicy {
    pub fn from_env() -> serde_json::Result<Self> {
        let json = std::env::var(APP_POLICY_VARIABLE).ok();
        Ok(Self { globs: json.map(|json| serde_json::from_str(&json)).transpose()? })
    }

    pub fn is_allowed(&self, app: &App) -> bool {
        self.globs.as_ref().is_some_and(|globs| is_app_allowed(globs, app))
    }
}

/// An empty `globs` allows every app.
pub fn is_app_allowed(globs: &[AppGlob], app: &App) -> bool {
    globs.is_empty() || globs.iter().any(|glob| glob.matches(app))
}
