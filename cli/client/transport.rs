//! Sends HTTP requests to the controller, and retries them across controller restarts.
//!
//! Invariant: a retried `POST` carries the idempotency key of its first attempt.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, anyhow, bail};
use fleetcap_common::{
    backoff::Backoff,
    setup::{Context, build_https_client, build_unverified_client},
};
use fleetcap_protocol::{
    api::{ErrorCode, IDEMPOTENCY_KEY, PREFIX, Problem, RetryClass},
    model::{DurationMs, Secret, Timestamp},
    text::truncate_text,
};
use reqwest::{
    ClientBuilder, Method, RequestBuilder, Response, StatusCode, Url,
    header::{AUTHORIZATION, DATE, HeaderMap, HeaderValue, RETRY_AFTER},
};
use serde::{Serialize, de::DeserializeOwned};

use super::remedy::format_problem;
use crate::output;

/// Maximum number of entries that the API returns per page.
const MAX_PAGE_SIZE: usize = 1000;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Exceeds the 20 s for which the controller holds a long poll.
const READ_TIMEOUT: Duration = Duration::from_secs(35);
/// Retry timeout when no job is running and the request cannot have been delivered.
const SHORT_RETRY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    base_url: Url,
    retry_timeout: Duration,
    uses_long_retry: bool,
    connection_state: Arc<ConnectionState>,
}

/// State of the connection to the controller, shared by all requests.
#[derive(Default)]
struct ConnectionState {
    has_connected: AtomicBool,
    is_outage_reported: AtomicBool,
    clock_offset_ms: AtomicI64,
}

/// An error response from the controller.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub status: StatusCode,
    pub code: Option<ErrorCode>,
    message: String,
}

/// The first connection to the controller failed.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct ConnectError {
    message: String,
    is_certificate_rejected: bool,
}

pub fn is_certificate_error(error: &anyhow::Error) -> bool {
    error.downcast_ref::<ConnectError>().is_some_and(|error| error.is_certificate_rejected)
}

pub fn parse_controller_url(text: &str) -> Result<Url> {
    let url = Url::parse(text.trim()).ok().filter(|url| url.scheme() == "https");
    url.context("the context's `url` must be an HTTPS URL, such as https://controller:7400")
}

pub fn has_status(error: &anyhow::Error, status: StatusCode) -> bool {
    error.downcast_ref::<ApiError>().is_some_and(|api_error| api_error.status == status)
}

pub fn is_not_found(error: &anyhow::Error) -> bool {
    has_status(error, StatusCode::NOT_FOUND)
}

/// Returns whether the controller reported that its database is unavailable or corrupt.
pub fn is_database_failure(error: &anyhow::Error) -> bool {
    has_status(error, StatusCode::SERVICE_UNAVAILABLE)
        || has_status(error, StatusCode::INTERNAL_SERVER_ERROR)
}

impl ApiError {
    /// Returns whether a retry would get the same response.
    pub fn is_permanent(&self) -> bool {
        matches!(self.status, StatusCode::FORBIDDEN | StatusCode::NOT_FOUND | StatusCode::GONE)
    }
}

impl Client {
    pub fn new(context: &Context, retry_timeout: DurationMs) -> Result<Self> {
        let base_url = parse_controller_url(&context.url)?;
        let token = context.token.as_ref();
        let token = token.context("the context has no `token`; add one, or set FLEETCAP_TOKEN")?;
        let token = token.expose().trim_start_matches('\u{feff}').trim();
        let mut bearer = HeaderValue::from_str(&format!("Bearer {token}"))
            .map_err(|_| anyhow!("the token contains a line break; copy it again"))?;
        bearer.set_sensitive(true);
        let headers = HeaderMap::from_iter([(AUTHORIZATION, bearer)]);
        let http = build_https_client(context.ca.as_deref())?.default_headers(headers);
        Self::from_builder(http, base_url, retry_timeout)
    }

    /// Creates a client that sends no token.
    pub fn new_anonymous(context: &Context, retry_timeout: DurationMs) -> Result<Self> {
        let http = build_https_client(context.ca.as_deref())?;
        Self::from_builder(http, parse_controller_url(&context.url)?, retry_timeout)
    }

    /// Creates a client that sends no token, and accepts any certificate.
    pub fn new_unverified(url: &str, retry_timeout: DurationMs) -> Result<Self> {
        Self::from_builder(build_unverified_client(), parse_controller_url(url)?, retry_timeout)
    }

    fn from_builder(http: ClientBuilder, base_url: Url, retry_timeout: DurationMs) -> Result<Self> {
        let http = http.connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT).build()?;
        Ok(Self {
            http,
            base_url,
            retry_timeout: retry_timeout.into(),
            uses_long_retry: false,
            connection_state: Arc::default(),
        })
    }

    /// Returns a client that retries for the full `retry_timeout`, for use while a job is running.
    pub fn with_long_retry(&self) -> Self {
        Self { uses_long_retry: true, ..self.clone() }
    }

    pub(super) async fn get<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &impl Serialize,
    ) -> Result<T> {
        self.execute_request(self.build_request(Method::GET, path).query(query))
            .await?
            .decode_success()
    }

    pub(super) async fn post<T: DeserializeOwned>(
        &self,
        path: &[&str],
        body: &impl Serialize,
    ) -> Result<T> {
        self.post_raw(path, body).await?.decode_success()
    }

    /// Returns the response undecoded, for a route whose body type depends on the status code.
    pub(super) async fn post_raw(
        &self,
        path: &[&str],
        body: &impl Serialize,
    ) -> Result<BufferedResponse> {
        let request = self.build_request(Method::POST, path).json(body);
        self.execute_request(request.header(IDEMPOTENCY_KEY, Secret::random().expose())).await
    }

    pub(super) async fn delete(&self, path: &[&str]) -> Result<()> {
        self.execute_request(self.build_request(Method::DELETE, path)).await?.check_status()
    }

    /// Returns the first `max_count` entries of a paginated list. `query` builds each page's query
    /// from the last entry received and the page size.
    pub(super) async fn list_paginated<T: DeserializeOwned, Q: Serialize>(
        &self,
        path: &str,
        max_count: usize,
        query: impl Fn(Option<&T>, u32) -> Q,
    ) -> Result<Vec<T>> {
        let mut entries = Vec::new();
        while entries.len() < max_count {
            let limit = MAX_PAGE_SIZE.min(max_count - entries.len());
            let page: Vec<T> = self.get(&[path], &query(entries.last(), limit as u32)).await?;
            let is_last_page = page.len() < limit;
            entries.extend(page);
            if is_last_page {
                break;
            }
        }
        Ok(entries)
    }

    /// Each element of `path` is percent-encoded, so that it remains one URL path segment.
    pub(super) fn build_request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.base_url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(PREFIX.split('/').skip(1)).extend(path);
        }
        self.http.request(method, url)
    }

    pub(super) async fn execute_request(
        &self,
        request: RequestBuilder,
    ) -> Result<BufferedResponse> {
        let mut retry = self.new_retry_state();
        loop {
            let request = request.try_clone().context("cannot build the request")?;
            match BufferedResponse::read(self.send_with_retry(request, &mut retry).await?).await {
                Ok(response) => return Ok(response),
                Err(error) => retry.wait_after_error(error).await?,
            }
        }
    }

    /// Sends `request`, and retries on transport errors and on transient error statuses.
    pub(super) async fn send_with_retry(
        &self,
        request: RequestBuilder,
        retry: &mut RetryState<'_>,
    ) -> Result<Response> {
        loop {
            match request.try_clone().context("cannot build the request")?.send().await {
                Err(error) => retry.wait_after_error(error).await?,
                Ok(response) => {
                    self.connection_state.has_connected.store(true, Relaxed);
                    let class = RetryClass::from_status(response.status().as_u16());
                    if let RetryClass::NotExecuted | RetryClass::MaybeExecuted = class {
                        retry.may_be_delivered |= class == RetryClass::MaybeExecuted;
                        retry.wait_after_busy_response(response).await?;
                        continue;
                    }
                    self.update_clock_offset(&response);
                    if self.connection_state.is_outage_reported.swap(false, Relaxed) {
                        output::print_stderr("Reconnected to the controller.");
                    }
                    return Ok(response);
                }
            }
        }
    }

    pub fn new_retry_state(&self) -> RetryState<'_> {
        let backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
        RetryState { client: self, backoff, first_failure_at: None, may_be_delivered: false }
    }

    fn update_clock_offset(&self, response: &Response) {
        let date = response.headers().get(DATE).map(HeaderValue::as_bytes).unwrap_or_default();
        if let Ok(date) = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(date) {
            // The `Date` header has a resolution of one second, so small offsets are ignored.
            let offset_ms = date.as_millisecond() + 500 - Timestamp::now().0;
            self.connection_state
                .clock_offset_ms
                .store(if offset_ms.abs() < 2000 { 0 } else { offset_ms }, Relaxed);
        }
    }

    /// Returns the current time on the controller's clock, which job deadlines refer to.
    pub fn now(&self) -> Timestamp {
        Timestamp(Timestamp::now().0 + self.connection_state.clock_offset_ms.load(Relaxed))
    }

    pub fn get_origin(&self) -> String {
        self.base_url.origin().ascii_serialization()
    }
}

/// Retry state of one request: the backoff, and the time of the first consecutive failure.
pub struct RetryState<'a> {
    client: &'a Client,
    backoff: Backoff,
    first_failure_at: Option<Instant>,
    may_be_delivered: bool,
}

/// The controller was unreachable or busy for the whole retry timeout.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct OutageError {
    message: String,
    /// The controller may have executed the request.
    pub may_be_delivered: bool,
}

impl RetryState<'_> {
    /// Waits until the next attempt is due, or fails if the request must not be retried.
    pub async fn wait_after_error(&mut self, error: reqwest::Error) -> Result<()> {
        self.may_be_delivered |= !error.is_connect();
        let cause = match error.is_timeout() {
            true => "the request timed out".to_owned(),
            false => anyhow::Error::from(error).root_cause().to_string(),
        };
        let address = self.client.get_origin();
        if !self.may_be_delivered && !self.client.connection_state.has_connected.load(Relaxed) {
            let is_certificate_rejected = cause.contains("certificate");
            let remedy = match is_certificate_rejected {
                true => "Check that the context's `url` and `ca` match this controller",
                false => {
                    "Check that `fleetcap controller` or `fleetcap up` is running, and that the \
                     context's `url` is correct"
                }
            };
            let message = format!("cannot reach the controller at {address}: {cause}. {remedy}");
            bail!(ConnectError { message, is_certificate_rejected });
        }
        self.wait_for_retry(format!("the controller at {address} is not responding: {cause}"), None)
            .await
    }

    async fn wait_after_busy_response(&mut self, response: Response) -> Result<()> {
        let retry_after = response.headers().get(RETRY_AFTER);
        let retry_after = retry_after.and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        let cause = BufferedResponse::read(response)
            .await
            .map_or_else(|_| "it is busy".into(), |response| response.to_error().message);
        self.wait_for_retry(
            format!("the controller is not ready: {cause}"),
            retry_after.map(Duration::from_secs),
        )
        .await
    }

    async fn wait_for_retry(
        &mut self,
        failure: String,
        retry_after: Option<Duration>,
    ) -> Result<()> {
        let Client { retry_timeout: long_timeout, uses_long_retry, connection_state, .. } =
            self.client;
        let needs_long_retry = *uses_long_retry || self.may_be_delivered;
        let retry_timeout =
            if needs_long_retry { *long_timeout } else { SHORT_RETRY_TIMEOUT.min(*long_timeout) };
        let elapsed = self.first_failure_at.get_or_insert_with(Instant::now).elapsed();
        if elapsed >= retry_timeout {
            let message = format!(
                "{failure}; gave up after {}",
                DurationMs::from(elapsed).round_to_seconds()
            );
            bail!(OutageError { message, may_be_delivered: self.may_be_delivered });
        }
        if elapsed > Duration::from_secs(1)
            && !connection_state.is_outage_reported.swap(true, Relaxed)
        {
            output::print_warning(format!(
                "{failure}; retrying for up to {}",
                DurationMs::from(retry_timeout)
            ));
        }
        let delay = self.backoff.next_delay().max(retry_after.unwrap_or_default());
        tokio::time::sleep(delay.min(retry_timeout - elapsed)).await;
        Ok(())
    }

    /// Restarts the retry timeout and the backoff. Call this after the request makes progress.
    pub fn reset(&mut self) {
        self.first_failure_at = None;
        self.backoff.reset();
    }
}

/// A response whose body has been read completely.
pub(super) struct BufferedResponse {
    pub status: StatusCode,
    body: Vec<u8>,
}

impl BufferedResponse {
    pub async fn read(response: Response) -> reqwest::Result<Self> {
        Ok(Self { status: response.status(), body: response.bytes().await?.into() })
    }

    pub fn check_status(&self) -> Result<()> {
        if self.status.is_success() { Ok(()) } else { Err(self.to_error().into()) }
    }

    pub fn to_error(&self) -> ApiError {
        let problem = serde_json::from_slice(&self.body).unwrap_or_else(|_| {
            let body = String::from_utf8_lossy(&self.body);
            Problem::from(format!("{} {}", self.status, truncate_text(body.trim(), 200)))
        });
        ApiError { status: self.status, code: problem.code, message: format_problem(&problem) }
    }

    pub fn decode_success<T: DeserializeOwned>(&self) -> Result<T> {
        self.check_status()?;
        self.decode_body()
    }

    pub fn into_bytes(self) -> Result<Vec<u8>> {
        self.check_status().map(|()| self.body)
    }

    /// Decodes the body as JSON, regardless of the status code.
    pub fn decode_body<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body).context(
            "cannot parse the controller's response; if the controller is newer, upgrade this CLI",
        )
    }
}
