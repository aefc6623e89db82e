//! Sends requests to the `net/http/pprof` endpoints at one address.
//!
//! Invariant: requests run on the client's own thread, which alone enters the target's network
//! namespace.

use std::{net::SocketAddr, sync::Arc, thread, time::Duration};

use anyhow::{Result, bail, ensure};
use fleetcap_common::setup::install_crypto_provider;
use fleetcap_protocol::{model::ByteSize, text::truncate_text};
use reqwest::{Client, redirect::Policy};
use tokio::runtime::{self, Handle};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::AbortOnDropHandle,
};

use crate::os::inspect::enter_network_namespace;

#[derive(Clone)]
pub struct PprofClient {
    client: Client,
    address: SocketAddr,
    runtime: Handle,
    _thread_guard: Arc<DropGuard>,
}

impl PprofClient {
    /// `address` is in the network namespace of `pid`, or of the worker.
    pub fn new(address: SocketAddr, pid: Option<u32>) -> Result<Self> {
        install_crypto_provider();
        let client =
            Client::builder().tls_certs_only([]).no_proxy().redirect(Policy::none()).build()?;
        let (sender, receiver) = std::sync::mpsc::channel();
        let shutdown = CancellationToken::new();
        let thread_guard = Arc::new(shutdown.clone().drop_guard());
        thread::spawn(move || {
            let result = pid
                .map_or(Ok(()), enter_network_namespace)
                .and_then(|()| Ok(runtime::Builder::new_current_thread().enable_all().build()?));
            match result {
                Ok(runtime) => {
                    let _ = sender.send(Ok(runtime.handle().clone()));
                    runtime.block_on(shutdown.cancelled());
                }
                Err(error) => _ = sender.send(Err(error)),
            }
        });
        Ok(Self { client, address, runtime: receiver.recv()??, _thread_guard: thread_guard })
    }

    pub fn with_address(&self, address: SocketAddr) -> Self {
        Self { address, ..self.clone() }
    }

    /// Requests `/debug/pprof/ENDPOINT`, and fails unless the body starts with `prefix`.
    pub async fn fetch_body(&self, endpoint: &str, prefix: &'static [u8]) -> Result<Vec<u8>> {
        let url = format!("http://{}/debug/pprof/{endpoint}", self.address);
        let task = self.runtime.spawn(download_body(self.client.clone(), url, prefix));
        AbortOnDropHandle::new(task).await?
    }
}

async fn download_body(client: Client, url: String, prefix: &[u8]) -> Result<Vec<u8>> {
    const MAX_PROFILE_SIZE: ByteSize = ByteSize::from_mib(256);
    const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
    let format_remedy = || {
        format!(
            "cannot get a profile from {url}; the app must serve net/http/pprof there, or use \
             --set address=PORT"
        )
    };
    let add_context = |error: reqwest::Error| {
        let cause = if error.is_connect() {
            format_remedy()
        } else if error.is_timeout() {
            format!("{url} did not answer within {} s", REQUEST_TIMEOUT.as_secs())
        } else {
            format!(
                "{url} sent no valid HTTP response; it must be plain HTTP, with a WriteTimeout of \
                 at least 2 s"
            )
        };
        anyhow::Error::new(error).context(cause)
    };
    let mut response =
        client.get(&url).timeout(REQUEST_TIMEOUT).send().await.map_err(add_context)?;
    let mut chunk = response.chunk().await.map_err(add_context)?;
    let first_chunk = chunk.as_deref().unwrap_or_default();
    // Go sets this header on its own error messages. Other servers' bodies must not reach the job.
    if response.headers().contains_key("x-go-pprof") {
        bail!(
            "{url} answered: {}",
            truncate_text(String::from_utf8_lossy(first_chunk).trim(), 300)
        );
    }
    let status = response.status();
    ensure!(
        status.is_success() && first_chunk.starts_with(prefix),
        "{}: it answered {status}, with no profile",
        format_remedy()
    );
    let mut body = Vec::new();
    while let Some(bytes) = chunk {
        body.extend_from_slice(&bytes);
        ensure!(body.len() as u64 <= MAX_PROFILE_SIZE.0, "{url} sent more than {MAX_PROFILE_SIZE}");
        chunk = response.chunk().await.map_err(add_context)?;
    }
    Ok(body)
}
