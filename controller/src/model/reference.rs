//! The ways in which a request refers to a job or an alert.

use std::fmt;

use fleetcap_protocol::{
    model::{AlertId, JobId},
    text::{sanitize_text, truncate_text},
};
use serde::Deserialize;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "String")]
pub enum JobRef {
    Id(JobId),
    Prefix(IdPrefix),
    /// The caller's newest job.
    Last,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "String")]
pub enum AlertRef {
    Id(AlertId),
    Prefix(IdPrefix),
}

/// Arbitrary text, so that a malformed reference gets the same error as an unknown one.
#[derive(Debug, Clone, PartialEq)]
pub struct IdPrefix(String);

impl IdPrefix {
    /// Returns the lowercase prefix, or `None` if no ID can start with it.
    pub fn normalize(&self) -> Option<String> {
        let prefix = self.0.trim().to_ascii_lowercase();
        (!prefix.is_empty() && prefix.bytes().all(|byte| byte.is_ascii_alphanumeric()))
            .then_some(prefix)
    }
}

impl fmt::Display for IdPrefix {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&sanitize_text(&truncate_text(&self.0, 100)))
    }
}

impl From<String> for JobRef {
    fn from(text: String) -> Self {
        if text.trim().eq_ignore_ascii_case("last") {
            return Self::Last;
        }
        text.parse().map_or(Self::Prefix(IdPrefix(text)), Self::Id)
    }
}

impl From<String> for AlertRef {
    fn from(text: String) -> Self {
        text.parse().map_or(Self::Prefix(IdPrefix(text)), Self::Id)
    }
}
