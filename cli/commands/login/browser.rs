//! Signs in through the user's browser, which returns a single-use code to a loopback port.
//!
//! Invariant: the code is useless without the verifier, which only this process has.

use std::{io::IsTerminal, net::Ipv4Addr, time::Duration};

use anyhow::{Context, Result, anyhow};
use axum::{Router, routing::get};
use fleetcap_protocol::{
    api::{LoginCodeRequest, OIDC_START_PATH},
    model::Secret,
};
use tokio::{net::TcpListener, sync::mpsc};
use tokio_util::sync::CancellationToken;

use crate::{client::Client, output};

const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(600);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

enum SignInResult {
    Code(String),
    Error(String),
}

pub async fn sign_in(client: &Client, should_open_browser: bool) -> Result<Secret> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let (verifier, port) = (Secret::random(), listener.local_addr()?.port());
    let origin = client.get_origin();
    let url = format!("{origin}{OIDC_START_PATH}?port={port}&challenge={}", verifier.digest());
    output::print_stderr(format!("Sign in at this address:\n\n  {url}\n"));
    if should_open_browser {
        // A text-mode browser would block this thread.
        std::thread::spawn(move || webbrowser::open(&url));
    }

    let (sender, mut receiver) = mpsc::unbounded_channel();
    if std::io::stdin().is_terminal() {
        output::print_stderr(
            "If the browser is on another machine, its last page fails to load. Paste that \
             page's address here.",
        );
        let sender = sender.clone();
        std::thread::spawn(move || {
            let mut lines = std::io::stdin().lines().map_while(Result::ok);
            lines.find_map(|line| parse_return_url(&line)).map(|result| sender.send(result))
        });
    }
    let receive_result = async move |uri: axum::http::Uri| {
        let result = parse_return_url(&format!("http://127.0.0.1{uri}"));
        let is_success = matches!(result, Some(SignInResult::Code(_)));
        result.map(|result| sender.send(result));
        match is_success {
            true => "You can close this page, and return to the terminal.",
            false => "The sign-in failed. The terminal shows why.",
        }
    };
    let shutdown = CancellationToken::new();
    let server = axum::serve(listener, Router::new().route("/", get(receive_result)));
    let server = server.with_graceful_shutdown(shutdown.clone().cancelled_owned());
    let server = tokio::spawn(server.into_future());
    let result = tokio::time::timeout(SIGN_IN_TIMEOUT, receiver.recv()).await.ok().flatten();
    // The process must not exit before the browser has its response.
    shutdown.cancel();
    let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, server).await;
    match result
        .with_context(|| format!("the sign-in did not finish within {SIGN_IN_TIMEOUT:?}"))?
    {
        SignInResult::Code(code) => {
            let request = LoginCodeRequest { code: Secret::new(code), verifier };
            Ok(client.exchange_login_code(&request).await?.token)
        }
        SignInResult::Error(message) => Err(anyhow!(message).context("the sign-in failed")),
    }
}

fn parse_return_url(text: &str) -> Option<SignInResult> {
    let url = reqwest::Url::parse(text.trim()).ok()?;
    url.query_pairs().find_map(|(name, value)| match &*name {
        "code" => Some(SignInResult::Code(value.into_owned())),
        "error" => Some(SignInResult::Error(value.into_owned())),
        _ => None,
    })
}
