//! Sends HTTP requests to the controller, and classifies their failures as transient or final.

use std::time::Duration;

use anyhow::anyhow;
use fleetcap_common::setup::build_unverified_client;
use fleetcap_protocol::api::{PREFIX, Problem, RetryClass};
use reqwest::{RequestBuilder, Response, StatusCode};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a call to the controller failed.
pub enum RequestError {
    /// A transient error, which a retry may resolve.
    Unreachable(anyhow::Error),
    Rejected(StatusCode, String),
}

/// Sends no secret. The caller verifies the certificate against the join token's fingerprint.
pub async fn fetch_ca(url: &str) -> Result<String, RequestError> {
    const MAX_CA_BYTES: u64 = 64 << 10;
    let client = build_unverified_client().build()?;
    let response =
        send_request(client.get(format!("{url}{PREFIX}/ca")).timeout(REQUEST_TIMEOUT)).await?;
    if response.content_length().is_none_or(|length| length > MAX_CA_BYTES) {
        return Err(RequestError::Unreachable(anyhow!(
            "the response is not a CA certificate: its Content-Length is missing or over \
             {MAX_CA_BYTES}"
        )));
    }
    Ok(response.text().await?)
}

pub async fn read_json<T: serde::de::DeserializeOwned>(
    request: RequestBuilder,
) -> Result<T, RequestError> {
    Ok(send_request(request).await?.json().await?)
}

async fn send_request(request: RequestBuilder) -> Result<Response, RequestError> {
    let response = request.send().await?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let is_transient = RetryClass::from_status(status.as_u16()) != RetryClass::Final;
    match response.json::<Problem>().await {
        Ok(problem) if !is_transient => Err(RequestError::Rejected(status, problem.error)),
        Ok(problem) => Err(RequestError::Unreachable(anyhow!(problem.error))),
        // A proxy or a load balancer responded.
        Err(_) => Err(RequestError::Unreachable(anyhow!("unexpected HTTP status {status}"))),
    }
}

impl From<reqwest::Error> for RequestError {
    fn from(error: reqwest::Error) -> Self {
        Self::Unreachable(error.without_url().into())
    }
}

impl std::fmt::Display for RequestError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Unreachable(error) => write!(f, "{error:#}"),
            Self::Rejected(_, reason) => f.write_str(reason),
        }
    }
}
