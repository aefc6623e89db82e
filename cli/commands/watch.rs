//! `--watch`: repeats a command that only reads, and prints its output whenever it changes.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Arg, ArgAction, ArgMatches, FromArgMatches};

use super::{Cli, GlobalOptions};
use crate::{exit::Exit, output};

const ARGUMENT_ID: &str = "watch";
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

const WATCHABLE_COMMANDS: [&[&str]; 12] = [
    &["status"],
    &["jobs"],
    &["jobs", "list"],
    &["hosts"],
    &["hosts", "list"],
    &["apps"],
    &["apps", "list"],
    &["alerts"],
    &["alerts", "list"],
    &["alerts", "show"],
    &["apm", "status"],
    &["recorder", "list"],
];

pub fn add_watch_flags(command: clap::Command) -> clap::Command {
    WATCHABLE_COMMANDS.into_iter().fold(command, add_watch_flag)
}

fn add_watch_flag(command: clap::Command, path: &[&str]) -> clap::Command {
    match path {
        [name, rest @ ..] => command.mut_subcommand(name, |child| add_watch_flag(child, rest)),
        [] => command.arg(
            Arg::new(ARGUMENT_ID)
                .long("watch")
                .short('w')
                .action(ArgAction::SetTrue)
                .help("Refresh every 2 seconds, until Ctrl-C"),
        ),
    }
}

/// `hosts --watch drain` is never repeated.
pub fn is_requested(matches: &ArgMatches) -> bool {
    let has_flag = matches!(matches.try_get_one(ARGUMENT_ID), Ok(Some(true)));
    match matches.subcommand() {
        Some((name, inner_matches)) => (has_flag && name == "list") || is_requested(inner_matches),
        None => has_flag,
    }
}

/// Only an error in the first run is fatal, so that a watch survives a controller's restart.
pub async fn watch_command(matches: &ArgMatches, options: &GlobalOptions) -> Result<Exit> {
    ensure!(!options.json, "--watch repeats its output, so it cannot be combined with --json");
    let mut previous_text = None;
    loop {
        let command = Cli::from_arg_matches(matches)?.command;
        let (result, mut text) = output::capture_output(command.dispatch(options)).await;
        match result {
            Err(error) if previous_text.is_none() => return Err(error),
            Err(error) => text += &format!("{}\n", output::format_error(&error)),
            Ok(_) => {}
        }
        if previous_text.as_ref() != Some(&text) && output::replace_screen(&text).is_err() {
            return Ok(Exit::Success);
        }
        previous_text = Some(text);
        tokio::time::sleep(REFRESH_INTERVAL).await;
    }
}
