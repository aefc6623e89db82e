//! `fleetcap login`: gets a token through single sign-on or from stdin, and saves it as a context.
//!
//! Invariant: a secret is sent only to a controller whose certificate has been verified.

mod browser;

use std::{
    io::{self, IsTerminal, Read},
    path::PathBuf,
};

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use fleetcap_common::setup::{Context, read_text};
use fleetcap_protocol::{
    api::{CaProof, ErrorCode},
    model::Secret,
};

use super::{GlobalOptions, contexts::warn_of_overrides};
use crate::{
    client::{ApiError, Client, is_certificate_error, is_not_found, parse_controller_url},
    context,
    exit::Exit,
    output,
};

const MAX_TOKEN_BYTES: u64 = 4096;

const EXAMPLES: &str = "\
Examples:
  fleetcap login https://fleetcap.example.com
  fleetcap login https://fleetcap.example.com --name prod < token.txt";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct LoginArgs {
    /// The controller's URL
    url: String,
    /// The name of the context [default: the URL's host and port]
    #[arg(long)]
    name: Option<String>,
    /// The controller's CA certificate, if it is private; a token does not need it
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Only print the sign-in page's address
    #[arg(long)]
    no_browser: bool,
}

impl LoginArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let url = self.url.trim();
        let url = if url.contains("://") { url.to_owned() } else { format!("https://{url}") };
        let url = parse_controller_url(&url)?;
        let origin = url.origin().ascii_serialization();
        let existing_contexts = list_contexts_of_url(&origin)?;
        let name = self.select_name(&url, &existing_contexts)?;
        let ca = match &self.ca {
            Some(file) => Some(read_text(file)?),
            None => existing_contexts.into_iter().find_map(|(_, context)| context.ca),
        };
        let mut new_context = Context { url: origin, token: read_piped_token()?, ca };
        if new_context.token.is_none() {
            new_context.token = Some(self.request_token(options, &new_context).await?);
        }
        let (user_name, role) = match describe_token(options, &new_context).await {
            Err(error) if is_certificate_error(&error) && self.ca.is_none() => {
                new_context.ca = Some(fetch_proven_ca(options, &new_context).await?);
                describe_token(options, &new_context).await?
            }
            result => result?,
        };
        context::save_context(&name, &new_context)?;
        context::select_context(&name)?;
        let result = serde_json::json!({ "context": name, "url": new_context.url, "name": user_name, "role": role });
        options.print_result(&result, |_| {
            output::print_stdout(format!(
                "Signed in as {user_name} ({role}). Commands now use the context {name}."
            ));
        });
        warn_of_overrides();
        Ok(Exit::Success)
    }

    /// Never replaces the context of another controller.
    fn select_name(&self, url: &reqwest::Url, existing: &[(String, Context)]) -> Result<String> {
        let host =
            url.host_str().unwrap_or_default().trim_matches(['[', ']', ':']).replace(':', "-");
        let name = self.name.clone().unwrap_or_else(|| match url.port() {
            Some(port) => format!("{host}-{port}"),
            None => host,
        });
        ensure!(
            existing.iter().any(|(existing_name, _)| *existing_name == name)
                || !context::get_context_path(&name)?.exists(),
            "the context `{name}` is for another controller; choose another name with --name"
        );
        Ok(name)
    }

    async fn request_token(&self, options: &GlobalOptions, context: &Context) -> Result<Secret> {
        let client = Client::new_anonymous(context, options.retry_for)?;
        let reason = match client.get_sign_in_methods().await {
            Ok(methods) if methods.oidc => {
                return browser::sign_in(&client, !self.no_browser).await;
            }
            Ok(_) => "this controller has no single sign-on",
            Err(error) if is_certificate_error(&error) && self.ca.is_none() => {
                "this machine does not trust the controller's certificate, so single sign-on needs \
                 --ca FILE"
            }
            Err(error) => return Err(error),
        };
        ensure!(output::can_prompt(), "{reason}; or pass a token on stdin");
        output::print_stderr(format!("Note: {reason}. Paste a token:"));
        let token = console::Term::stderr().read_secure_line()?;
        ensure!(!token.trim().is_empty(), "no token was entered");
        Ok(Secret::new(token.trim()))
    }
}

fn list_contexts_of_url(origin: &str) -> Result<Vec<(String, Context)>> {
    let load_matching = |name: String| {
        let context = context::read_context_file(&context::get_context_path(&name).ok()?).ok()?;
        let url = parse_controller_url(&context.url).ok()?;
        (url.origin().ascii_serialization() == origin).then_some((name, context))
    };
    Ok(context::list_names()?.into_iter().filter_map(load_matching).collect())
}

fn read_piped_token() -> Result<Option<Secret>> {
    if io::stdin().is_terminal() {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    io::stdin().take(MAX_TOKEN_BYTES).read_to_end(&mut bytes).context("cannot read stdin")?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let token = text.trim();
    ensure!(
        token.bytes().all(|byte| byte.is_ascii_graphic()),
        "stdin must contain only a token; for a context file, run `fleetcap context add NAME FILE`"
    );
    Ok((!token.is_empty()).then(|| Secret::new(token)))
}

/// Returns the token's name and role.
async fn describe_token(options: &GlobalOptions, context: &Context) -> Result<(String, String)> {
    let is_sender = |error: &ApiError| error.code == Some(ErrorCode::SenderOnly);
    match Client::new(context, options.retry_for)?.get_current_token().await {
        Ok(token) => Ok((token.name, token.role.to_string())),
        Err(error) if error.downcast_ref().is_some_and(is_sender) => {
            Err(error.context("a sender's token cannot run any command"))
        }
        Err(error) => Err(error),
    }
}

/// Only the real controller has the token's digest, which is the key of the proof.
async fn fetch_proven_ca(options: &GlobalOptions, context: &Context) -> Result<String> {
    let digest = context.token.as_ref().context("there is no token")?.digest();
    let client = Client::new_unverified(&context.url, options.retry_for)?;
    let token_id = format!("{digest:.*}", CaProof::TOKEN_ID_LENGTH);
    let CaProof { ca, proof } =
        client.get_ca_proof(&token_id).await.map_err(|error| match is_not_found(&error) {
            true => error.context("cannot verify the controller's certificate with this token"),
            false => error,
        })?;
    let expected = CaProof::new(ca, digest);
    ensure!(
        proof == expected.proof,
        "the server at {} does not know this token, so it is not its controller",
        context.url
    );
    Ok(expected.ca)
}
