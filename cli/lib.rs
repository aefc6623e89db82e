//! The `fleetcap` command. Client commands reach a controller only through its HTTP API.

mod client;
mod commands;
mod context;
mod download;
mod exit;
mod follow;
mod interrupts;
mod launch;
#[cfg(feature = "server")]
mod local;
mod mcp;
mod output;

use std::process::ExitCode;

use clap::FromArgMatches;

use crate::{commands::Cli, exit::Exit};

/// Runs the command in the process's arguments.
pub fn run() -> ExitCode {
    #[cfg(feature = "server")]
    if let Some(exit_code) = fleetcap_worker::run_internal() {
        return exit_code;
    }
    let matches = commands::build_command().try_get_matches();
    let parsed = matches.and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches)));
    let (Cli { command, options }, matches) = match parsed {
        Ok(parsed) => parsed,
        Err(usage_error) => return report_usage_error(&usage_error),
    };
    #[cfg(feature = "server")]
    let command = match command {
        commands::Command::Worker(worker) => return worker.run(),
        other => other,
    };
    let is_daemon = command.is_daemon();
    let exit = command.run(&options, &matches).unwrap_or_else(|error| {
        match is_daemon && fleetcap_common::setup::is_json_logging() {
            true => tracing::error!("{error:#}"),
            false => output::print_error(&error),
        }
        if options.json {
            let mut document = serde_json::json!({ "error": format!("{error:#}") });
            if let Some(code) =
                error.downcast_ref::<client::ApiError>().and_then(|error| error.code)
            {
                document["code"] = serde_json::json!(code);
            }
            output::print_json(&document);
        }
        Exit::from_error(&error)
    });
    if exit == Exit::Success && output::has_stdout_failed() {
        Exit::Failed.into()
    } else {
        exit.into()
    }
}

fn report_usage_error(usage_error: &clap::Error) -> ExitCode {
    if !usage_error.use_stderr() {
        let _ = usage_error.print();
        return ExitCode::SUCCESS;
    }
    // Sanitize the message: it quotes arguments, which may be file names that a shell expanded.
    output::print_stderr(usage_error.to_string().trim_end());
    if std::env::args_os()
        .take_while(|argument| argument != "--")
        .any(|argument| argument == "--json")
    {
        let text = usage_error.to_string();
        let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        output::print_json(&serde_json::json!({ "error": cause }));
    }
    Exit::Rejected.into()
}
