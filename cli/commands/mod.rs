//! Defines the command line, and the options and parsers that commands share.

mod access;
mod alerts;
mod apm;
mod assign;
mod capture;
mod console;
mod contexts;
mod control;
#[cfg(feature = "server")]
mod controller;
#[cfg(feature = "server")]
mod demo;
mod diagnose;
mod doctor;
mod help;
mod hosts;
mod jobs;
mod login;
mod logs;
mod orphans;
mod recipe;
#[cfg(feature = "server")]
mod recipe_test;
mod recorders;
mod report;
#[cfg(feature = "server")]
mod up;
mod version;
mod watch;

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::{ArgMatches, Args, CommandFactory, Parser, Subcommand};
use fleetcap_protocol::{
    api::{ErrorCode, Role},
    model::{DurationMs, Selector},
};
use tokio::runtime::Builder;

use crate::{
    client::{ApiError, Client},
    context,
    exit::Exit,
    output,
};

#[cfg(not(feature = "server"))]
const HELP_FOOTER: &str = "\
This build has only the client. To begin: fleetcap login URL

Exit codes: 0 success; 1 failure; 2 usage, permission or connection error; 3 APM not confirmed on.";
#[cfg(feature = "server")]
const HELP_FOOTER: &str = "\
Quick demo:      fleetcap demo
On one machine:  fleetcap up, then in another terminal: fleetcap capture process --on all

Exit codes: 0 success; 1 failure; 2 usage, permission or connection error; 3 APM not confirmed on.";

/// Runs a diagnostic capture on many servers concurrently, and never leaves monitoring (APM) off
#[derive(Parser)]
#[command(name = "fleetcap", version, after_help = HELP_FOOTER, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub options: GlobalOptions,
}

#[derive(Subcommand)]
pub enum Command {
    /// Find the host and the function that cause a problem
    Diagnose(Box<diagnose::DiagnoseArgs>),
    /// Run a recipe on the selected hosts, and collect its artifacts
    Capture(Box<capture::CaptureArgs>),
    /// Show a job's status on each host
    Status(jobs::JobArg),
    /// Follow a job until it ends
    Wait(jobs::WaitArgs),
    /// Save the data that a job has collected so far, without stopping it
    Snapshot(control::ActionArgs),
    /// Pause collection; the deadline does not change
    Pause(control::PauseArgs),
    /// Resume collection after a pause
    Resume(control::PauseArgs),
    /// Extend a job's deadline
    Extend(control::ExtendArgs),
    /// Add an annotation to a job's timeline
    Mark(control::MarkArgs),
    /// Stop a job early, and wait until APM is restored
    Stop(control::StopArgs),
    /// Show the output of each step of a job
    Logs(logs::LogsArgs),
    /// List jobs, newest first
    Jobs(OptionalList<jobs::ListJobsArgs>),
    /// Download a job's artifacts to a directory
    Download(jobs::DownloadArgs),
    /// Analyze a job's artifacts or local trace files
    Report(report::ReportArgs),
    /// List alerts and their attached jobs and files
    Alerts(alerts::AlertsArgs),
    /// Create a GitHub issue or Azure DevOps work item for a job or alert
    Assign(assign::AssignArgs),
    /// Print a sign-in link for the web console
    Console(console::ConsoleArgs),
    /// Exempt a job's files from retention
    Keep(control::KeepArgs),
    /// Delete a job's files from the controller
    Delete(control::DeleteArgs),
    /// List, drain or remove hosts
    Hosts(hosts::HostsArgs),
    /// List the traceable apps on the hosts
    Apps(OptionalList<hosts::AppsArgs>),
    /// Show or restore the APM state of hosts
    #[command(subcommand)]
    Apm(apm::ApmCommand),
    /// Manage flight recorders (continuous capture to a ring buffer)
    #[command(subcommand, alias = "recorders")]
    Recorder(recorders::RecorderCommand),
    /// List, validate and test recipes
    #[command(subcommand, alias = "recipes")]
    Recipe(recipe::RecipeCommand),
    /// Manage API tokens for users and automation
    #[command(subcommand, alias = "tokens")]
    Token(access::TokenCommand),
    /// Manage the tokens that enroll hosts
    #[command(subcommand, alias = "join-tokens")]
    JoinToken(access::JoinTokenCommand),
    /// Show the audit log, newest first
    Audit(OptionalList<access::AuditArgs>),
    /// Diagnose configuration and fleet problems, and suggest fixes
    Doctor(doctor::DoctorArgs),
    /// Sign in to a controller with single sign-on or a token, and save a context
    Login(login::LoginArgs),
    /// Manage named contexts, each with a controller's URL and a token
    #[command(subcommand, alias = "contexts")]
    Context(contexts::ContextCommand),
    /// Serve an AI agent through the Model Context Protocol, on stdin and stdout
    Mcp(crate::mcp::McpArgs),
    /// Print the versions of this program and of the controller
    Version,
    /// Run a demo job on sample processes; no other software is required
    #[cfg(feature = "server")]
    Demo(demo::DemoArgs),
    #[command(subcommand, hide = true)]
    #[cfg(feature = "server")]
    DemoPart(demo::stubs::StubCommand),
    /// Run a controller and a worker on this machine, with no Redis
    #[cfg(feature = "server")]
    Up(up::UpArgs),
    /// Run a host's worker
    #[cfg(feature = "server")]
    Worker(fleetcap_worker::Cli),
    /// Run a fleet's controller
    #[cfg(feature = "server")]
    Controller(controller::ControllerArgs),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command to a directory
    ManPages { directory: PathBuf },
}

/// The options of every client command.
#[derive(Args)]
#[command(next_help_heading = "General options", about = None, long_about = None)]
pub struct GlobalOptions {
    /// A context's name, or a file with a controller's URL and a token [env: FLEETCAP_CONTEXT]
    #[arg(long, global = true, value_name = "NAME|FILE")]
    context: Option<PathBuf>,
    /// Print one JSON document on stdout, and nothing else there
    #[arg(long, global = true)]
    pub json: bool,
    /// How long to retry when the controller is unreachable during a job
    #[arg(long, global = true, env = "FLEETCAP_RETRY_FOR", default_value = "2m")]
    #[arg(value_name = "TIME")]
    retry_for: DurationMs,
}

/// The arguments of a command that lists, with or without the subcommand `list`.
#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, about = None, long_about = None)]
pub struct OptionalList<T: Args> {
    #[command(subcommand)]
    command: Option<ListCommand<T>>,
    #[command(flatten)]
    args: T,
}

#[derive(Subcommand)]
enum ListCommand<T: Args> {
    /// The same as without a subcommand
    List(T),
}

impl<T: Args> OptionalList<T> {
    fn into_args(self) -> T {
        self.command.map_or(self.args, |ListCommand::List(args)| args)
    }
}

pub fn build_command() -> clap::Command {
    help::group_commands(watch::add_watch_flags(Cli::command()))
}

impl Command {
    /// Returns whether the command's stderr is a log.
    pub fn is_daemon(&self) -> bool {
        match self {
            #[cfg(feature = "server")]
            Self::Controller(_) | Self::Up(_) => true,
            _ => false,
        }
    }

    pub fn run(self, options: &GlobalOptions, matches: &ArgMatches) -> Result<Exit> {
        let mut runtime = match self {
            #[cfg(feature = "server")]
            Self::Controller(_) | Self::Up(_) | Self::Demo(_) => Builder::new_multi_thread(),
            // Client commands are I/O-bound, and a single-threaded runtime starts fastest.
            _ => Builder::new_current_thread(),
        };
        let runtime = runtime.enable_all().build()?;
        let required_role = self.get_required_role();
        let exit = match watch::is_requested(matches) {
            true => runtime.block_on(watch::watch_command(matches, options)),
            false => runtime.block_on(self.dispatch(options)),
        };
        // A confirmation prompt may still be blocked on stdin.
        runtime.shutdown_background();
        exit.map_err(|error| replace_sender_role_error(error, required_role))
    }

    /// Returns the role of a command whose first request may be a read that needs a lower one.
    fn get_required_role(&self) -> Option<Role> {
        match self {
            Self::Delete(_) | Self::Audit(_) => Some(Role::Admin),
            Self::Keep(command) if command.release => Some(Role::Admin),
            Self::Hosts(command) if command.is_change() => Some(Role::Admin),
            Self::Capture(_)
            | Self::Diagnose(_)
            | Self::Snapshot(_)
            | Self::Pause(_)
            | Self::Resume(_)
            | Self::Extend(_)
            | Self::Stop(_)
            | Self::Logs(_)
            | Self::Download(_)
            | Self::Report(_)
            | Self::Assign(_)
            | Self::Apm(apm::ApmCommand::Restore { .. })
            | Self::Recorder(recorders::RecorderCommand::Snapshot(_)) => Some(Role::Operator),
            _ => None,
        }
    }

    async fn dispatch(self, options: &GlobalOptions) -> Result<Exit> {
        use fleetcap_protocol::api::Action;
        match self {
            Self::Diagnose(command) => command.run(options).await,
            Self::Capture(command) => command.run(options).await,
            Self::Status(command) => command.print_status(options).await,
            Self::Wait(command) => command.run(options).await,
            Self::Snapshot(command) => command.run(options, Action::Snapshot).await,
            Self::Pause(command) => command.pause(options).await,
            Self::Resume(command) => command.resume(options).await,
            Self::Extend(command) => command.run(options).await,
            Self::Mark(command) => command.run(options).await,
            Self::Stop(command) => command.run(options).await,
            Self::Logs(command) => command.run(options).await,
            Self::Jobs(command) => command.into_args().run(options).await,
            Self::Download(command) => command.run(options).await,
            Self::Report(command) => command.run(options).await,
            Self::Alerts(command) => command.run(options).await,
            Self::Assign(command) => command.run(options).await,
            Self::Console(command) => command.run(options).await,
            Self::Keep(command) => command.run(options).await,
            Self::Delete(command) => command.run(options).await,
            Self::Hosts(command) => command.run(options).await,
            Self::Apps(command) => command.into_args().run(options).await,
            Self::Apm(command) => command.run(options).await,
            Self::Token(command) => command.run(options).await,
            Self::JoinToken(command) => command.run(options).await,
            Self::Audit(command) => command.into_args().run(options).await,
            #[cfg(feature = "server")]
            Self::Controller(command) => command.run(options).await,
            Self::Recorder(command) => command.run(options).await,
            Self::Recipe(command) => command.run(options).await,
            Self::Doctor(command) => command.run(options).await,
            #[cfg(feature = "server")]
            Self::Demo(command) => command.run(options).await,
            #[cfg(feature = "server")]
            Self::DemoPart(command) => command.run(),
            #[cfg(feature = "server")]
            Self::Up(command) => command.run(options).await,
            #[cfg(feature = "server")]
            Self::Worker(_) => unreachable!("main runs the worker, which creates its own runtime"),
            Self::Login(command) => command.run(options).await,
            Self::Context(command) => command.run(options).await,
            Self::Mcp(command) => command.run(options.create_client()?).await,
            Self::Version => Ok(version::print_versions(options).await),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut build_command(), "fleetcap", &mut script);
                output::print_stdout(String::from_utf8_lossy(&script).trim_end());
                Ok(Exit::Success)
            }
            Self::ManPages { directory } => {
                std::fs::create_dir_all(&directory)
                    .and_then(|()| clap_mangen::generate_to(build_command(), &directory))
                    .with_context(|| format!("cannot write to {}", directory.display()))?;
                options.print_result(&serde_json::json!({ "folder": directory }), |_| {
                    output::print_stdout(format!(
                        "Wrote the man pages to {}.",
                        directory.display()
                    ));
                });
                Ok(Exit::Success)
            }
        }
    }
}

/// Replaces the denial of a sender token's preliminary read, which names only the viewer role.
fn replace_sender_role_error(error: anyhow::Error, required_role: Option<Role>) -> anyhow::Error {
    match (error.downcast_ref::<ApiError>().and_then(|api_error| api_error.code), required_role) {
        (Some(ErrorCode::SenderOnly), Some(role)) => anyhow::anyhow!(
            "this command needs the role {role}, but the token has the role sender; ask an admin \
             for another token"
        ),
        _ => error,
    }
}

impl GlobalOptions {
    fn create_client(&self) -> Result<Client> {
        Client::new(
            &context::load_context(&context::find_context_file(self.context.as_deref())?)?,
            self.retry_for,
        )
    }

    /// Prints `result` as JSON if `--json` is set, and with `print_text` otherwise.
    fn print_result<T: serde::Serialize>(&self, result: &T, print_text: impl FnOnce(&T)) {
        if self.json { output::print_json(result) } else { print_text(result) }
    }
}

/// Host selection for a read-only command: a positional selector or `--on`. Defaults to all hosts.
#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct OptionalHostArgs {
    /// A host's name, or a selector such as role=web,zone!=b or name=web-* [default: all]
    selector: Option<Selector>,
    /// The same as SELECTOR
    #[arg(long, value_name = "SELECTOR", conflicts_with = "selector")]
    on: Option<Selector>,
}

impl OptionalHostArgs {
    fn into_filter(self) -> fleetcap_protocol::api::HostFilter {
        fleetcap_protocol::api::HostFilter { on: self.selector.or(self.on), ..Default::default() }
    }
}

/// Host selection for a command that modifies hosts. It never defaults to all hosts.
#[derive(Args)]
#[group(required = true, multiple = false)]
#[command(about = None, long_about = None)]
pub struct RequiredHostArgs {
    /// A host's name, or a selector such as role=web or all
    #[arg(value_parser = parse_name_or_selector)]
    hosts: Option<Selector>,
    /// Host selector, such as role=web,zone!=b or name=web-*
    #[arg(long, value_name = "SELECTOR")]
    on: Option<Selector>,
}

impl RequiredHostArgs {
    fn into_selector(self) -> Selector {
        self.hosts.or(self.on).expect("clap requires HOSTS or --on")
    }
}

/// Parses a bare word as a host name. As a selector, it would match every host with that label.
fn parse_name_or_selector(
    text: &str,
) -> Result<Selector, fleetcap_protocol::model::ValidationError> {
    match text.parse::<fleetcap_protocol::model::HostName>() {
        Ok(name) if name.as_str() != "all" => format!("name={name}").parse(),
        _ => text.parse(),
    }
}

fn parse_name_value(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((name, value)) if !name.trim().is_empty() => Ok((name.trim().into(), value.into())),
        _ => Err("expected NAME=VALUE"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cli_definition_is_valid() {
        build_command().debug_assert();
    }

    #[test]
    fn bare_word_parses_as_host_name() {
        for (text, selector) in [("Role", "name=role"), ("ALL", "all"), ("role=web", "role=web")] {
            assert_eq!(parse_name_or_selector(text).unwrap().to_string(), selector);
        }
    }
}
