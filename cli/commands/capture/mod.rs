//! `fleetcap capture`: defines its options, and builds the `JobRequest` from them.

mod host_list;
mod run;
mod wrapped_command;

use std::{ffi::OsString, path::PathBuf};

use anyhow::Result;
use clap::{ArgGroup, Args};
use fleetcap_protocol::{
    api::{JobRequest, WorkItemRequest},
    model::{AlertId, AppGlob, DurationMs, ParamValue, Selector},
};
pub use run::{JobRun, KeepPolicy};

use super::{GlobalOptions, parse_name_value};
use crate::{exit::Exit, interrupts::Interrupts, launch, output};

/// Default duration of a job that wraps a command. The job normally stops when the command exits,
/// so this is the limit if the command runs longer or this process is killed.
const DEFAULT_WRAPPED_COMMAND_DURATION: DurationMs = DurationMs::from_secs(30 * 60);

const EXAMPLES: &str = "\
Examples:
  fleetcap capture dotnet-cpu --on role=web --app shop --for 10s --out traces
  fleetcap capture process --on all --sample 5 --app nginx --for 5m --detach
  fleetcap capture perf --on name=ci-1 --app api --keep on-failure -- ./load-test";

#[derive(Args)]
#[command(group = ArgGroup::new("where").required(true).multiple(true), after_help = EXAMPLES)]
pub struct CaptureArgs {
    /// The recipe to run; `fleetcap recipe list` shows the choices
    recipe: String,
    /// Host selector, such as role=web,zone!=b or name=web-* or all
    #[arg(long, value_name = "SELECTOR", group = "where")]
    on: Option<Selector>,
    /// A file of host names or addresses, or - for stdin
    #[arg(long, value_name = "FILE", group = "where")]
    hosts_from: Option<PathBuf>,
    /// Attach the job to this alert, and by default run it on the alert's host
    #[arg(long, value_name = "ALERT", group = "where")]
    alert: Option<AlertId>,
    /// Select N matching hosts at random
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    sample: Option<u32>,
    /// The apps to capture: a name, a glob or a pid; `fleetcap apps` lists them
    #[arg(long, value_name = "NAME")]
    app: Option<AppGlob>,
    /// How long to record [default: 30s; with a command, until it ends but at most 30m]
    #[arg(long = "for", value_name = "TIME", allow_hyphen_values = true)]
    duration: Option<DurationMs>,
    /// How long the tool may take to stop, before it is killed [default: the recipe's]
    #[arg(long, value_name = "TIME")]
    stop_timeout: Option<DurationMs>,
    /// The interval between snapshots
    #[arg(long, value_name = "TIME")]
    snapshot_every: Option<DurationMs>,
    /// How long a host may take to start after the job is dispatched to it [default: 30s]
    #[arg(long, value_name = "TIME")]
    start_within: Option<DurationMs>,
    /// Set a recipe parameter; can be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_name_value)]
    set: Vec<(String, String)>,
    /// Prepare every host first, then start them simultaneously
    #[arg(long)]
    together: bool,
    /// Maximum number of hosts that restart or pause an app concurrently [default: a quarter]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    restart_at_once: Option<u32>,
    /// Run the recipe's steps as this account, as named in each host's config file
    #[arg(long, value_name = "ACCOUNT")]
    run_as: Option<String>,
    /// A ticket or incident reference for the job
    #[arg(long = "ref", value_name = "TICKET")]
    reference: Option<String>,
    /// The reason, for the audit log
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Download the files to this directory
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// When to keep the files
    #[arg(long, value_enum, value_name = "WHEN", default_value = "always")]
    keep: KeepPolicy,
    /// File a work item if the files are kept; name the tracker if there are several
    #[arg(long, value_name = "TRACKER", num_args = 0..=1, require_equals = true)]
    assign: Option<Option<String>>,
    /// Print the job's id, and do not wait
    #[arg(long, conflicts_with_all = ["out", "keep", "assign", "command"])]
    detach: bool,
    /// Show the plan, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Confirm disabling APM and restarting or pausing apps, without a prompt
    #[arg(long, short)]
    yes: bool,
    /// Run this command locally once every host is recording, and stop the job when it exits
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl CaptureArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let (client, request) = (options.create_client()?, self.build_request()?);
        if self.dry_run {
            let plan = client.plan_job(&request).await?;
            options.print_result(&plan, |plan| {
                output::plan::format_plan(plan).iter().for_each(output::StyledText::print_stdout);
                output::print_stderr("This was a dry run: nothing was started.");
            });
            return Ok(Exit::Success);
        }
        let interrupts = Interrupts::install_handlers()?;
        if self.detach {
            let job = launch::submit_job(&client, request, &interrupts).await?;
            if interrupts.is_interrupted() {
                return JobRun::default().follow_job(options, &client, job, &interrupts).await;
            }
            options.print_result(&job, |job| output::print_stdout(job.id));
            output::print_stderr(format!("Started. Follow it with `fleetcap wait {}`.", job.id));
            return Ok(Exit::Success);
        }
        let assignment = self
            .assign
            .map(|tracker| WorkItemRequest { to: tracker, ..WorkItemRequest::default() });
        let job_run = JobRun {
            output_directory: self.out,
            keep_policy: self.keep,
            assignment,
            command: self.command,
        };
        job_run.submit_and_follow(options, &client, request, &interrupts).await
    }

    fn build_request(&self) -> Result<JobRequest> {
        let params = self.set.iter().cloned().map(|(name, value)| (name, ParamValue::Text(value)));
        Ok(JobRequest {
            recipe: self.recipe.trim().to_lowercase(),
            on: self.on.clone(),
            hosts: self
                .hosts_from
                .as_deref()
                .map(host_list::read_host_list)
                .transpose()?
                .unwrap_or_default(),
            sample: self.sample,
            app: self.app.clone(),
            duration: self
                .duration
                .or((!self.command.is_empty()).then_some(DEFAULT_WRAPPED_COMMAND_DURATION)),
            stop_timeout: self.stop_timeout,
            snapshot_every: self.snapshot_every,
            start_within: self.start_within,
            params: params.collect(),
            together: self.together,
            restart_at_once: self.restart_at_once,
            run_as: self.run_as.clone(),
            consent: self.yes,
            reference: self.reference.clone(),
            reason: self.reason.clone(),
            alert: self.alert,
        })
    }
}
