//! The credentials with which clients and workers locate and authenticate the controller.

use std::str::FromStr;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};

use fleetcap_protocol::model::{Digest, Secret, ValidationError};

/// A client's connection configuration, as in `admin.toml`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Context {
    pub url: String,
    /// Optional if `FLEETCAP_TOKEN` is set.
    pub token: Option<Secret>,
    /// The CA certificate in PEM format. Default: the system's trusted CAs.
    pub ca: Option<String>,
}

/// The credentials with which a worker enrolls, encoded as one string without whitespace.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JoinToken {
    pub url: String,
    /// The digest of the response of `/api/v1/ca`. If `None`, the system's CAs are trusted.
    pub ca_sha256: Option<Digest>,
    pub secret: Secret,
}

impl JoinToken {
    const PREFIX: &str = "fleetcap-join-1.";

    pub fn encode(&self) -> Secret {
        let json = serde_json::to_vec(self).expect("a join token always serializes");
        Secret::new(format!("{}{}", Self::PREFIX, BASE64_URL_SAFE_NO_PAD.encode(json)))
    }
}

impl FromStr for JoinToken {
    type Err = ValidationError;

    fn from_str(text: &str) -> Result<Self, ValidationError> {
        // Email and chat clients wrap long lines.
        let token: String = text.split_whitespace().collect();
        let decode = || {
            let json = BASE64_URL_SAFE_NO_PAD.decode(token.strip_prefix(Self::PREFIX)?).ok()?;
            serde_json::from_slice(&json).ok()
        };
        decode().ok_or_else(|| {
            ValidationError(format!(
                "invalid or truncated join token, which must begin with `{}`; copy join.token \
                 from the controller's data directory, or run `fleetcap join-token create`",
                Self::PREFIX
            ))
        })
    }
}
