//! A registry entry: a collector's subcommand, and the function that runs it.

use anyhow::{Context, Result};
use clap::{ArgMatches, Command};

use super::StepContext;

type RunFn = dyn Fn(&StepContext, &ArgMatches) -> Result<i32>;

pub struct Collector {
    command: Command,
    run: Box<RunFn>,
}

impl Collector {
    /// Creates an entry whose arguments are `O`. `run` gets a single-threaded runtime.
    pub fn new<O: clap::Args + 'static>(
        name: &'static str,
        about: &'static str,
        run: impl AsyncFn(&StepContext, O) -> Result<()> + 'static,
    ) -> Self {
        Self {
            command: O::augment_args(Command::new(name)).about(about),
            run: Box::new(move |step, matches| {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                let result = runtime.block_on(run(step, O::from_arg_matches(matches)?));
                // Dropping the runtime would wait for blocking tasks that a timeout has abandoned.
                runtime.shutdown_background();
                result.map(|()| 0)
            }),
        }
    }

    /// Creates an entry with one subcommand for each recipe step. `run` returns the exit code.
    #[cfg(windows)]
    pub fn with_subcommands<S: clap::Subcommand + 'static>(
        name: &'static str,
        run: fn(S, &StepContext) -> Result<i32>,
    ) -> Self {
        let command = S::augment_subcommands(Command::new(name));
        Self {
            command: command.subcommand_required(true).arg_required_else_help(true),
            run: Box::new(move |step, matches| run(S::from_arg_matches(matches)?, step)),
        }
    }
}

/// The collectors that are subcommands of one `internal` command.
pub struct Registry(Vec<Collector>);

impl Registry {
    pub fn new(collectors: impl Into<Vec<Collector>>) -> Self {
        Self(collectors.into())
    }

    /// Adds each collector to `parent` as a subcommand, and makes a subcommand required.
    pub fn add_subcommands(&self, parent: Command) -> Command {
        let subcommands = self.0.iter().map(|collector| collector.command.clone());
        parent.subcommands(subcommands).subcommand_required(true).arg_required_else_help(true)
    }

    /// Runs the collector that the parent command's `matches` select, and returns its exit code.
    pub fn run_selected(&self, step: &StepContext, matches: &ArgMatches) -> Result<i32> {
        let (name, matches) = matches.subcommand().context("a subcommand is required")?;
        let collector = self.0.iter().find(|collector| collector.command.get_name() == name);
        (collector.with_context(|| format!("there is no collector `{name}`"))?.run)(step, matches)
    }
}
