//! Tokens and the audit trail.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::model::{
    AppGlob, Digest, DurationMs, JobId, Labels, Secret, Selector, Timestamp, string_enum,
};

string_enum! {
    /// From `viewer` on, each role includes the permissions of the previous one.
    Role {
        /// Only sends alerts and exceptions, which an operator may do too.
        Sender = "sender",
        /// Sees hosts and the status of jobs, but no files or logs.
        Viewer = "viewer",
        /// Runs jobs, and reads their files and logs.
        Operator = "operator",
        /// Manages hosts and tokens, deletes files, and reads the audit trail.
        Admin = "admin",
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"name": "checkout-team", "role": "operator", "on": "role=web", "apps": ["checkout*"]})))]
pub struct TokenRequest {
    pub name: String,
    pub role: Role,
    /// Default: 90 days.
    pub expires_in: Option<DurationMs>,
    /// Restricts the token to the hosts that match.
    pub on: Option<Selector>,
    /// Restricts the token to these recipes. An empty list allows all recipes.
    #[serde(default)]
    pub recipes: Vec<String>,
    /// Restricts the token to the apps with these names or globs. An empty list allows all apps.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub apps: Vec<AppGlob>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Token {
    pub name: String,
    pub role: Role,
    pub on: Option<Selector>,
    pub recipes: Vec<String>,
    #[serde(default)]
    pub apps: Vec<AppGlob>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"name": "web-pool", "uses": 20, "labels": {"role": "web"}})))]
pub struct JoinTokenRequest {
    pub name: String,
    /// Default: 24 hours.
    pub expires_in: Option<DurationMs>,
    /// How many hosts the token can enroll. Default: unlimited.
    pub uses: Option<u32>,
    /// Labels for the hosts enrolled with this token. They override worker.toml.
    #[serde(default)]
    pub labels: Labels,
    /// Remove a host enrolled with this token after it has been offline for this long.
    #[serde(rename = "forget_after")]
    pub remove_after: Option<DurationMs>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct JoinTokenInfo {
    pub name: String,
    pub uses_left: Option<u32>,
    pub labels: Labels,
    #[serde(rename = "forget_after")]
    pub remove_after: Option<DurationMs>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

/// A new token. Only its hash is stored, so it cannot be retrieved again.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct IssuedToken {
    pub name: String,
    pub token: Secret,
    pub expires_at: Option<Timestamp>,
}

/// How users can sign in, besides with a token.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SignInMethods {
    pub oidc: bool,
}

/// The page at which a browser starts a single sign-on. It is not under the API's prefix.
pub const OIDC_START_PATH: &str = "/oidc/login";

/// The query of [`OIDC_START_PATH`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct OidcStart {
    /// The console's page to open afterwards.
    pub page: Option<String>,
    /// For `fleetcap login`: the loopback port that receives the code.
    pub port: Option<u16>,
    /// With `port`: the digest of [`LoginCodeRequest::verifier`].
    pub challenge: Option<Digest>,
}

/// Exchanges the code that `fleetcap login` has received for a token.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LoginCodeRequest {
    pub code: Secret,
    pub verifier: Secret,
}

/// Lets the holder of a token verify the controller's CA before it sends the token.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct CaProof {
    pub ca: String,
    /// The HMAC-SHA256 of `ca`, whose key is the SHA-256 of the token, in hex.
    pub proof: Secret,
}

impl CaProof {
    /// The number of hex digits of a token's SHA-256 that identify it. The rest stay secret.
    pub const TOKEN_ID_LENGTH: usize = 16;

    pub fn new(ca: String, token_digest: Digest) -> Self {
        use aws_lc_rs::hmac;
        let key = hmac::Key::new(hmac::HMAC_SHA256, token_digest.to_string().as_bytes());
        Self { proof: Secret::new(hex::encode(hmac::sign(&key, ca.as_bytes()))), ca }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Version {
    #[schema(example = "0.1.0")]
    pub version: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct AuditFilter {
    pub job: Option<JobId>,
    #[serde(rename = "by")]
    pub actor: Option<String>,
    /// An action such as `artifact.download`, or either of its two components.
    pub action: Option<String>,
    /// Pagination cursor: the ID of the last entry of the previous page.
    pub before: Option<String>,
    /// The page size. Default: 100. Maximum: 1,000.
    pub limit: Option<u32>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    pub id: String,
    pub at: Timestamp,
    #[serde(rename = "by")]
    pub actor: String,
    /// Such as `job.start`, `artifact.download` or `token.create`.
    pub action: String,
    pub job: Option<JobId>,
    pub detail: String,
    #[serde(rename = "refused")]
    pub is_denied: bool,
}
