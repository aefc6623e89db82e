//! What an API token or a join token allows.

use fleetcap_protocol::{
    api::Role,
    invalid,
    model::{AppGlob, DurationMs, Labels, Selector, ValidationError},
};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Permissions {
    pub role: Role,
    pub on: Option<Selector>,
    pub recipes: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub apps: Vec<AppGlob>,
}

impl Permissions {
    pub fn new_unscoped(role: Role) -> Self {
        Self { role, on: None, recipes: Vec::new(), apps: Vec::new() }
    }

    pub fn is_scoped(&self) -> bool {
        !self.has_scope_of(&Self::new_unscoped(self.role))
    }

    pub fn has_scope_of(&self, other: &Self) -> bool {
        (&self.on, &self.recipes, &self.apps) == (&other.on, &other.recipes, &other.apps)
    }

    pub fn validate_scope(&self) -> Result<(), ValidationError> {
        let is_invalid_name = |name: &String| name.is_empty() || name.len() > 200;
        if self.recipes.len() > 100 || self.recipes.iter().any(is_invalid_name) {
            invalid!("a token may list 100 recipes, with names of 1 to 200 bytes");
        }
        if self.apps.len() > 100 || self.apps.iter().any(AppGlob::is_pid) {
            invalid!("a token may list 100 apps, by name or glob and not by pid");
        }
        Ok(())
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct JoinPolicy {
    pub labels: Labels,
    #[serde(rename = "forget_after")]
    pub remove_after: Option<DurationMs>,
}
