//! Work items in Azure DevOps, Azure DevOps Server and TFS.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use fleetcap_protocol::{
    api::Attachment,
    model::{ByteSize, DurationMs, Secret, Timestamp},
};
use reqwest::{
    Body, Client, Method, RequestBuilder,
    header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE},
};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};
use url::Url;

use super::{
    AttachmentSource, MAX_BATCH_BYTES, REQUEST_TIMEOUT, RemoteItem, TaskError, Tracker,
    TrackerSettings,
    content::{Section, group_by_heading},
    http_client, parse_response,
};
use crate::model::JobRef;

const UPLOAD_TIMEOUT: Duration = Duration::from_secs(900);
/// Azure DevOps requires a chunked upload above this size.
const MAX_UPLOAD_SIZE: ByteSize = ByteSize(130_000_000);
const MAX_ATTACHMENTS: usize = 100;
const ATTACHMENT_RELATION: &str = "AttachedFile";

pub struct AzureClient {
    client: Client,
    project_url: Url,
    /// Older servers have the item and attachment routes only under the collection's URL.
    collection_url: Url,
    token: Secret,
    item_type: String,
    api_version: String,
    max_attachment: ByteSize,
    fields: BTreeMap<String, Value>,
    /// The earliest time for the next request. A successful response can have `Retry-After` too.
    throttled_until: Mutex<Instant>,
}

#[derive(Deserialize)]
struct Item {
    id: u64,
    relations: Option<Vec<Value>>,
}

#[async_trait]
impl Tracker for AzureClient {
    async fn create_item(
        &self,
        source: AttachmentSource<'_>,
        title: &str,
        sections: &[Section],
    ) -> Result<RemoteItem, TaskError> {
        // A bug's form shows this field in place of the description.
        let description = match self.item_type.eq_ignore_ascii_case("bug") {
            true => "Microsoft.VSTS.TCM.ReproSteps",
            false => "System.Description",
        };
        let mut patch = vec![
            build_field_operation("System.Title", title),
            build_field_operation(description, render_html(sections)),
        ];
        patch.extend(
            self.fields.iter().map(|(name, value)| build_field_operation(name, value.clone())),
        );
        patch.extend(self.build_relation_operations(source, sections, &[]).await?);
        let route = ["workitems", &format!("${}", self.item_type)];
        // The reference for TFS 2013 to 2017, API versions 1 to 3, has only PATCH for this route.
        let major_version =
            self.api_version.split(['.', '-']).next().and_then(|major| major.parse().ok());
        let method =
            if matches!(major_version, Some(..4_u32)) { Method::PATCH } else { Method::POST };
        let item: Item =
            self.send_patch(self.build_request(method, &self.project_url, &route), patch).await?;
        Ok(self.to_remote_item(item))
    }

    async fn append_sections(
        &self,
        source: AttachmentSource<'_>,
        number: u64,
        sections: &[Section],
    ) -> Result<(), TaskError> {
        let route = ["workitems", &number.to_string()];
        let get_request = self.build_request(Method::GET, &self.collection_url, &route);
        let item: Item = self.send_request(get_request.query(&[("$expand", "relations")])).await?;
        let mut patch = self
            .build_relation_operations(source, sections, &item.relations.unwrap_or_default())
            .await?;
        let comment = Some(render_html(sections)).filter(|text| !text.is_empty());
        patch.extend(comment.map(|comment| build_field_operation("System.History", comment)));
        if !patch.is_empty() {
            let update = self.build_request(Method::PATCH, &self.collection_url, &route);
            self.send_patch::<IgnoredAny>(update, patch).await?;
        }
        Ok(())
    }

    /// Finds the first item whose title contains `marker`, which must not contain quotes.
    async fn find_item(
        &self,
        marker: &str,
        _since: Timestamp,
    ) -> Result<Option<RemoteItem>, TaskError> {
        #[derive(Deserialize)]
        struct QueryResponse {
            #[serde(rename = "workItems")]
            items: Vec<Item>,
        }
        let query = format!(
            "SELECT [System.Id] FROM WorkItems WHERE [System.TeamProject] = @project AND \
             [System.Title] CONTAINS '{}' ORDER BY [System.Id]",
            marker.trim_matches(['[', ']'])
        );
        let request = self.build_request(Method::POST, &self.project_url, &["wiql"]);
        let response: QueryResponse =
            self.send_request(request.json(&json!({ "query": query }))).await?;
        Ok(response.items.into_iter().next().map(|item| self.to_remote_item(item)))
    }

    /// Limits a batch to ten uploads, because a failed request repeats all of them.
    fn estimate_file_bytes(&self, _file: &Attachment) -> usize {
        MAX_BATCH_BYTES / 10
    }
}

impl AzureClient {
    pub fn new(
        settings: &TrackerSettings,
        url: Url,
        token: Secret,
        client: Client,
    ) -> anyhow::Result<Self> {
        let path = url.path().trim_end_matches('/');
        let collection = path.rsplit_once('/').filter(|_| !path.contains("/_"));
        let (collection, _) = collection.context(
            "`url` must be like https://dev.azure.com/ORG/PROJECT or \
             https://SERVER/tfs/COLLECTION/PROJECT",
        )?;
        let host = url.host_str().unwrap_or_default();
        let (version, default_max_attachment) =
            match host == "dev.azure.com" || host.ends_with(".visualstudio.com") {
                true => ("7.1", ByteSize(60_000_000)),
                false => ("4.0", ByteSize(4_000_000)),
            };
        let max_attachment = settings.max_attachment.unwrap_or(default_max_attachment);
        ensure!(max_attachment.0 <= MAX_UPLOAD_SIZE.0, "`max_attachment` must be at most 130MB");
        let mut fields = settings.fields.clone();
        if !settings.labels.is_empty() {
            fields.insert("System.Tags".into(), settings.labels.join("; ").into());
        }
        Ok(Self {
            project_url: url.join(&format!("{path}/"))?,
            collection_url: url.join(&format!("{collection}/"))?,
            item_type: settings.item_type.as_deref().unwrap_or("Bug").trim().to_owned(),
            api_version: settings.api_version.as_deref().unwrap_or(version).trim().to_owned(),
            throttled_until: Mutex::new(Instant::now()),
            client,
            token,
            max_attachment,
            fields,
        })
    }

    /// Builds the JSON Patch operations that attach or link each file that the item lacks.
    async fn build_relation_operations(
        &self,
        source: AttachmentSource<'_>,
        sections: &[Section],
        existing_relations: &[Value],
    ) -> Result<Vec<Value>, TaskError> {
        let mut attachment_count = existing_relations
            .iter()
            .filter(|relation| relation["rel"] == ATTACHMENT_RELATION)
            .count();
        let mut operations = Vec::new();
        let files: Vec<_> =
            group_by_heading(sections).into_iter().flat_map(|(_, _, files)| files).collect();
        for file in files {
            let name = format!("{}/{}/{}", file.job, file.host, file.artifact.name);
            if existing_relations.iter().any(|relation| relation["attributes"]["comment"] == *name)
            {
                continue;
            }
            source.services.authenticator.revalidate_principal(source.principal).await?;
            let is_within_limit = (1..=self.max_attachment.0).contains(&file.artifact.size);
            let uploaded = match is_within_limit && attachment_count < MAX_ATTACHMENTS {
                true => self.upload_attachment(source, file).await,
                false => Err(TaskError::Permanent("the file exceeds the attachment limits".into())),
            };
            let (rel, url) = match uploaded {
                Ok(url) => (ATTACHMENT_RELATION, url),
                // Fall back to a link, also if the server's own limit is below `max_attachment`.
                Err(TaskError::Permanent(_)) => ("Hyperlink", file.url.clone()),
                Err(other) => return Err(other),
            };
            attachment_count += usize::from(rel == ATTACHMENT_RELATION);
            let relation = json!({ "rel": rel, "url": url, "attributes": { "comment": name } });
            operations.push(json!({ "op": "add", "path": "/relations/-", "value": relation }));
        }
        Ok(operations)
    }

    async fn upload_attachment(
        &self,
        source: AttachmentSource<'_>,
        file: &Attachment,
    ) -> Result<String, TaskError> {
        #[derive(Deserialize)]
        struct AttachmentResponse {
            url: String,
        }
        let (AttachmentSource { services, principal }, Attachment { job, host, artifact, .. }) =
            (source, file);
        let (job, name) = (JobRef::Id(*job), artifact.name.clone());
        let download =
            services.artifacts.find_artifact(principal, &job, host.clone(), name).await?;
        services.artifacts.verify_artifact(&download).await?;
        let bytes = services.artifacts.download_artifact(&download, 0..artifact.size).await?;
        let name = format!("{host}-{}", artifact.name).replace('/', "-");
        let name = &name[name.ceil_char_boundary(name.len().saturating_sub(200))..];
        let request = self.build_request(Method::POST, &self.collection_url, &["attachments"]);
        let request = (request.query(&[("fileName", name)]).timeout(UPLOAD_TIMEOUT))
            .header(CONTENT_TYPE, "application/octet-stream")
            .header(CONTENT_LENGTH, artifact.size);
        Ok(self
            .send_request::<AttachmentResponse>(request.body(Body::wrap_stream(bytes)))
            .await?
            .url)
    }

    fn to_remote_item(&self, item: Item) -> RemoteItem {
        (item.id, format!("{}_workitems/edit/{}", self.project_url, item.id))
    }

    fn build_request(&self, method: Method, base: &Url, route: &[&str]) -> RequestBuilder {
        let mut url = base.clone();
        if let Ok(mut parts) = url.path_segments_mut() {
            parts.pop_if_empty().extend(["_apis", "wit"]).extend(route);
        }
        (self.client.request(method, url).query(&[("api-version", &self.api_version)]))
            .basic_auth("", Some(self.token.expose()))
            .header("x-tfs-fedauthredirect", "Suppress")
            .header(ACCEPT, "application/json")
            .timeout(REQUEST_TIMEOUT)
    }

    async fn send_patch<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
        operations: Vec<Value>,
    ) -> Result<T, TaskError> {
        self.send_request(
            request.header(CONTENT_TYPE, "application/json-patch+json").json(&operations),
        )
        .await
    }

    async fn send_request<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
    ) -> Result<T, TaskError> {
        let mut throttled_until = self.throttled_until.lock().await;
        sleep_until(*throttled_until).await;
        let response = request.send().await?;
        let (status, requested_delay) =
            (response.status(), http_client::parse_retry_after(&response));
        if let Some(requested_delay) = requested_delay.filter(|_| status.is_success()) {
            *throttled_until =
                Instant::now() + Duration::from(requested_delay).min(REQUEST_TIMEOUT);
        }
        // 409 indicates a concurrent edit, so it is retried.
        let retry_delay =
            requested_delay.or([409, 429].contains(&status.as_u16()).then_some(DurationMs::ZERO));
        parse_response(response, retry_delay).await
    }
}

fn build_field_operation(name: &str, value: impl Into<Value>) -> Value {
    json!({ "op": "add", "path": format!("/fields/{name}"), "value": value.into() })
}

fn render_html(sections: &[Section]) -> String {
    let with_text = group_by_heading(sections).into_iter().filter(|(_, text, _)| !text.is_empty());
    let render_section = |(heading, text, _): (&str, String, _)| {
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        format!("<h3>{heading}</h3><pre>{text}</pre>")
    };
    with_text.map(render_section).collect()
}
