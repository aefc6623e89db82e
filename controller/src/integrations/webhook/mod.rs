//! Delivers events as signed Standard Webhooks or as Slack messages: at least once, and with no
//! ordering guarantee.

mod job_details;
mod slack;

use std::{fmt, time::Duration};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use aws_lc_rs::hmac;
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD},
};
use fleetcap_protocol::{
    api::EventKind,
    model::{Digest, Secret, Timestamp},
    text::truncate_text,
};
use reqwest::{Client, StatusCode, header::CONTENT_TYPE};
use url::Url;

use super::{TaskContext, http_client};
use crate::{
    outbox::{Task, TaskError, TaskHandler},
    settings::{WebhookFormat, WebhookSettings},
    store::outbox::has_shared_value,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

pub struct WebhookHandler {
    queue: String,
    events: Vec<EventKind>,
    url: Url,
    format: WebhookFormat,
    includes_findings: bool,
    signing_keys: Vec<hmac::Key>,
    /// The shared value's name that records a 410 response. Changing the secret changes this name.
    gone_key: String,
    client: Client,
}

impl WebhookHandler {
    pub fn new(settings: &WebhookSettings) -> anyhow::Result<Self> {
        let url = http_client::parse_http_url(settings.url.expose())?;
        let WebhookSettings { secret, secret_file, format, .. } = settings;
        let (secret, signing_keys, default_events) = match format {
            WebhookFormat::Standard => {
                let secret =
                    http_client::load_secret("secret", secret.as_ref(), secret_file.as_deref())?;
                let signing_keys = parse_signing_keys(&secret)?;
                (secret, signing_keys, EventKind::ALL)
            }
            WebhookFormat::Slack => {
                let has_secret = secret.is_some() || secret_file.is_some();
                ensure!(
                    !has_secret,
                    "Slack verifies no signature; remove `secret` and `secret_file`"
                );
                (Secret::new(""), Vec::new(), slack::DEFAULT_EVENTS)
            }
        };
        let events = settings.events.clone().unwrap_or_else(|| default_events.to_vec());
        ensure!(!events.is_empty(), "`events` is empty; omit it to receive all events");
        let queue = format!("webhook {:.16}", Digest::from_content(url.as_str().as_bytes()));
        Ok(Self {
            signing_keys,
            format: *format,
            includes_findings: settings.findings.unwrap_or(true),
            gone_key: format!("gone: {queue} {:.16}", secret.digest()),
            client: http_client::build_client(settings.ca_file.as_deref())?,
            queue,
            events,
            url,
        })
    }
}

impl fmt::Display for WebhookHandler {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the webhook at {}", self.url.origin().ascii_serialization())
    }
}

#[async_trait]
impl TaskHandler<TaskContext> for WebhookHandler {
    fn get_kind(&self) -> &'static str {
        "webhook"
    }

    fn get_queue_name(&self) -> String {
        self.queue.clone()
    }

    fn list_subscribed_events(&self) -> &[EventKind] {
        &self.events
    }

    async fn handle_task(&self, context: &TaskContext, task: &Task) -> Result<(), TaskError> {
        let store = &context.store;
        let build_gone_error = || {
            let reason = "the endpoint returned 410 Gone; delivery is disabled until its `url` or \
                          `secret` changes";
            Err(TaskError::Permanent(reason.to_owned()))
        };
        if has_shared_value(store.reader_pool(), &self.gone_key).await? {
            return build_gone_error();
        }
        if self.format == WebhookFormat::Slack && slack::is_routine_event(&task.body) {
            return Ok(());
        }
        let body = job_details::complete_body(context, task, self.includes_findings).await?;
        let request = (self.client.post(self.url.clone()).timeout(REQUEST_TIMEOUT))
            .header(CONTENT_TYPE, "application/json");
        let request = match self.format {
            WebhookFormat::Standard => {
                let now = Timestamp::now().to_jiff().as_second();
                let signatures = format_signatures(&self.signing_keys, &task.id, now, &body);
                request
                    .header("webhook-id", &task.id)
                    .header("webhook-timestamp", now)
                    .header("webhook-signature", signatures)
                    .body(body)
            }
            WebhookFormat::Slack => {
                let console_url = &context.services.tokens.endpoint().url;
                let Some(message) = slack::build_message(&body, console_url) else { return Ok(()) };
                request.body(message.to_string())
            }
        };
        let response = request.send().await?;
        match response.status() {
            status if status.is_success() => Ok(()),
            // Slack's client errors, such as `invalid_payload`, must not be retried. Its 410 does
            // not disable the webhook, because an archived channel can be unarchived.
            status
                if self.format == WebhookFormat::Slack
                    && status.is_client_error()
                    && status != StatusCode::TOO_MANY_REQUESTS =>
            {
                let reason = truncate_text(&response.text().await.unwrap_or_default(), 100);
                Err(TaskError::Permanent(format!("Slack returned {status}: {reason}")))
            }
            StatusCode::GONE => {
                store
                    .get_or_insert_shared_value(&self.gone_key, Timestamp::now().to_string())
                    .await?;
                build_gone_error()
            }
            status => {
                let retry_delay = http_client::parse_retry_after(&response).unwrap_or_default();
                Err(TaskError::Transient(format!("the endpoint returned {status}"), retry_delay))
            }
        }
    }
}

fn parse_signing_keys(secrets: &Secret) -> anyhow::Result<Vec<hmac::Key>> {
    let parse_key = |secret: &str| {
        let encoded = secret.strip_prefix("whsec_").unwrap_or(secret).trim_end_matches('=');
        let bytes = BASE64_STANDARD_NO_PAD.decode(encoded).ok().filter(|key| key.len() >= 24)?;
        Some(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
    };
    let keys: Option<Vec<_>> = secrets.expose().split_whitespace().map(parse_key).collect();
    keys.filter(|keys| !keys.is_empty()).context(
        "the secret must be `whsec_` and at least 24 bytes in base64; generate one with: echo \
         whsec_$(openssl rand -base64 32)",
    )
}

fn format_signatures(keys: &[hmac::Key], id: &str, timestamp: i64, body: &str) -> String {
    let signed_content = format!("{id}.{timestamp}.{body}");
    let sign =
        |key| format!("v1,{}", BASE64_STANDARD.encode(hmac::sign(key, signed_content.as_bytes())));
    keys.iter().map(sign).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signature_matches_specification_example() {
        let keys =
            parse_signing_keys(&Secret::new("whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw")).unwrap();
        let (id, body) = ("msg_p5jXN8AQM9LWM0D4loKWxJek", r#"{"test": 2432232314}"#);
        let expected = "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=";
        assert_eq!(format_signatures(&keys, id, 1614265330, body), expected);
    }
}
