//! `fleetcap token`, `fleetcap join-token` and `fleetcap audit`.

use std::collections::BTreeSet;

use anyhow::Result;
use clap::{Args, Subcommand};
use fleetcap_common::setup::JoinToken;
use fleetcap_protocol::{
    api::{AuditFilter, HostFilter, IssuedToken, JoinTokenRequest, Role, TokenRequest},
    model::{AppGlob, DurationMs, JobId, RESTORE_APM, Selector, Timestamp},
    text::format_suggestion,
};
use serde_json::json;

use super::{GlobalOptions, parse_name_value};
use crate::{
    client::{Client, JobRef},
    exit::Exit,
    output::{self, Table, TextStyle},
};

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Create a token and print it; it is shown only once
    Create {
        /// The user or service that the token is for, as shown in the audit log
        name: String,
        /// viewer sees status; operator also runs jobs and reads files; admin does everything
        #[arg(long)]
        role: Role,
        /// The token's lifetime [default: 90d]
        #[arg(long, value_name = "TIME")]
        expires_in: Option<DurationMs>,
        /// Restrict the token to these hosts
        #[arg(long, value_name = "SELECTOR")]
        on: Option<Selector>,
        /// Restrict the token to these recipes
        #[arg(long = "recipe", alias = "recipes", value_name = "NAME", value_delimiter = ',')]
        recipes: Vec<String>,
        /// Restrict the token to the apps with these names or globs
        #[arg(long = "app", alias = "apps", value_name = "NAME", value_delimiter = ',')]
        apps: Vec<AppGlob>,
    },
    /// List the tokens, without their secrets
    List,
    /// Revoke a token
    Revoke {
        name: String,
        /// Skip the confirmation prompt
        #[arg(long, short)]
        yes: bool,
    },
}

impl TokenCommand {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let client = options.create_client()?;
        match self {
            Self::Create { name, role, expires_in, on, recipes, apps } => {
                let request = TokenRequest { name, role, expires_in, on, recipes, apps };
                options.print_result(&client.create_token(&request).await?, |issued| {
                    output::print_stdout(issued.token.expose());
                    output::print_stderr(format!(
                        "This is shown only once. Use it as FLEETCAP_TOKEN, or with `fleetcap \
                         login`. It expires: {}.",
                        format_expiry(issued.expires_at)
                    ));
                });
                warn_of_unmatched_scope(&client, request).await;
            }
            Self::List => options.print_result(&client.list_tokens().await?, |tokens| {
                let mut table = Table::new(["NAME", "ROLE", "EXPIRES", "HOSTS", "RECIPES", "APPS"]);
                for token in tokens {
                    table.add_row([
                        (&token.name).into(),
                        token.role.into(),
                        format_expiry(token.expires_at).into(),
                        token.on.clone().unwrap_or_else(Selector::all).into(),
                        format_scope_list(&token.recipes).into(),
                        format_scope_list(&token.apps).into(),
                    ]);
                }
                table.print_or("There are no tokens.");
            }),
            Self::Revoke { name, yes } => {
                confirm_and_revoke(options, &name, yes, client.revoke_token(&name)).await?
            }
        }
        Ok(Exit::Success)
    }
}

fn format_scope_list(names: &[impl ToString]) -> String {
    let names: Vec<_> = names.iter().map(ToString::to_string).collect();
    if names.is_empty() { "all".to_owned() } else { names.join(",") }
}

/// Warns if the token's scope matches no host or names an unknown recipe. This is not an error,
/// because the scope may be a typo or may refer to future hosts and recipes.
async fn warn_of_unmatched_scope(client: &Client, TokenRequest { on, recipes, .. }: TokenRequest) {
    if on.is_some() {
        let filter = HostFilter { on, limit: Some(1), ..HostFilter::default() };
        if let Err(error) = client.list_hosts(&filter).await {
            output::print_warning(format!("{error:#}"));
        }
    }
    if !recipes.is_empty()
        && let Ok(known_recipes) = client.list_recipes(&HostFilter::default()).await
    {
        let names =
            BTreeSet::from_iter(known_recipes.iter().map(|recipe| recipe.spec.name.as_str()));
        for name in
            recipes.iter().filter(|name| !names.contains(name.as_str()) && *name != RESTORE_APM)
        {
            let hint = format_suggestion(name, names.iter().copied());
            output::print_warning(format!("no host has a recipe `{name}`; {hint}"));
        }
    }
}

#[derive(Subcommand)]
pub enum JoinTokenCommand {
    /// Create a join token, and print the command that enrolls a host with it
    Create {
        /// The token's name [default: a generated name]
        name: Option<String>,
        /// The token's lifetime [default: 24h]
        #[arg(long, value_name = "TIME")]
        expires_in: Option<DurationMs>,
        /// Maximum number of hosts that the token can enroll [default: unlimited]
        #[arg(long, value_name = "N")]
        uses: Option<u32>,
        /// Label for hosts enrolled with this token; overrides worker.toml; can be repeated
        #[arg(long = "label", value_name = "NAME=VALUE", value_parser = parse_name_value)]
        labels: Vec<(String, String)>,
        /// Remove hosts enrolled with this token after they are offline for this long
        #[arg(long, value_name = "TIME")]
        forget_after: Option<DurationMs>,
    },
    /// List the join tokens, without their secrets
    List,
    /// Revoke a join token; hosts that it enrolled remain enrolled
    Revoke {
        name: String,
        /// Skip the confirmation prompt
        #[arg(long, short)]
        yes: bool,
    },
}

impl JoinTokenCommand {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let client = options.create_client()?;
        match self {
            Self::Create { name, expires_in, uses, labels, forget_after: remove_after } => {
                let name = name.unwrap_or_else(|| format!("join-{:.6}", JobId::random()));
                let labels = labels.into_iter().collect();
                let request = JoinTokenRequest { name, expires_in, uses, labels, remove_after };
                options.print_result(&client.create_join_token(&request).await?, |issued| {
                    output::print_stderr(format!(
                        "Run this on each new host. The token, {}, is shown only once. It \
                         expires: {}.",
                        issued.name,
                        format_expiry(issued.expires_at)
                    ));
                    output::print_stdout(format!(
                        "FLEETCAP_JOIN_TOKEN={} fleetcap worker",
                        issued.token.expose()
                    ));
                    warn_if_loopback_url(issued);
                });
            }
            Self::List => {
                let tokens = client.list_join_tokens().await?;
                options.print_result(&tokens, |tokens| {
                    let mut table =
                        Table::new(["NAME", "USES LEFT", "EXPIRES", "FORGET AFTER", "LABELS"]);
                    for token in tokens {
                        table.add_row([
                            (&token.name).into(),
                            token.uses_left.map_or("any".into(), Into::into),
                            format_expiry(token.expires_at).into(),
                            token.remove_after.map_or("".into(), Into::into),
                            output::format_labels(&token.labels).into(),
                        ]);
                    }
                    table.print_or("There are no join tokens.");
                });
            }
            Self::Revoke { name, yes } => {
                confirm_and_revoke(options, &name, yes, client.revoke_join_token(&name)).await?
            }
        }
        Ok(Exit::Success)
    }
}

fn warn_if_loopback_url(issued: &IssuedToken) {
    let Ok(JoinToken { url, .. }) = issued.token.expose().parse() else { return };
    if ["https://127.", "https://[::1]", "https://localhost:"]
        .iter()
        .any(|prefix| url.starts_with(prefix))
    {
        output::print_warning(format!(
            "the join token's controller URL, {url}, is a loopback address. To enroll remote \
             hosts, run `fleetcap controller` with another `listen` or `public_url`"
        ));
    }
}

/// Awaits `revocation`, which sends the request, only after confirmation.
async fn confirm_and_revoke(
    options: &GlobalOptions,
    name: &str,
    is_confirmed: bool,
    revocation: impl Future<Output = Result<()>>,
) -> Result<()> {
    output::require_confirmation(is_confirmed, &format!("Revoke the token {name} permanently?"))
        .await?;
    revocation.await?;
    options.print_result(&json!({ "revoked": name }), |_| {
        output::print_stdout(format!("Revoked {name}."))
    });
    Ok(())
}

fn format_expiry(time: Option<Timestamp>) -> String {
    time.map_or_else(|| "never".to_owned(), output::format_datetime)
}

#[derive(Args)]
pub struct AuditArgs {
    /// Only entries for this job
    #[arg(long)]
    job: Option<JobRef>,
    /// Only actions by this token
    #[arg(long, value_name = "NAME")]
    by: Option<String>,
    /// Only this action, such as job.start or artifact.download, or one component of an action
    #[arg(long)]
    action: Option<String>,
    /// Maximum number of entries to list
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: usize,
}

impl AuditArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let client = options.create_client()?;
        let job = match &self.job {
            Some(name) => Some(client.get_job(name).await?.id),
            None => None,
        };
        let filter =
            AuditFilter { job, actor: self.by, action: self.action, ..AuditFilter::default() };
        let entries = client.list_audit_entries(&filter, self.limit).await?;
        options.print_result(&entries, |entries| {
            let mut table = Table::new(["TIME", "BY", "ACTION", "RESULT", "JOB", "DETAIL"]);
            for entry in entries {
                table.add_row([
                    output::format_datetime(entry.at).into(),
                    (&entry.actor).into(),
                    (&entry.action).into(),
                    if entry.is_denied {
                        TextStyle::Error.apply_to("denied")
                    } else {
                        "done".into()
                    },
                    output::format_or_dash(entry.job).into(),
                    (&entry.detail).into(),
                ]);
            }
            table.print_or("No entry matches. Use complete names, as `fleetcap audit` shows them.");
        });
        output::warn_if_truncated(entries.len(), self.limit);
        Ok(Exit::Success)
    }
}
