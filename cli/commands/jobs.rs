//! Read-only job commands: `jobs`, `status`, `wait` and `download`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use fleetcap_protocol::{
    api::{Job, JobFilter},
    text::format_count,
};

use super::GlobalOptions;
use crate::{
    client::{Client, JobRef},
    download::{Download, validate_output_directory},
    exit::Exit,
    follow::JobFollower,
    interrupts::Interrupts,
    output::{self, StyledText, Table, TextStyle, progress::ProgressDisplay},
};

#[derive(Args)]
pub struct ListJobsArgs {
    /// Only jobs that have not ended
    #[arg(long)]
    active: bool,
    /// Only jobs with this ticket reference
    #[arg(long = "ref", value_name = "TICKET")]
    reference: Option<String>,
    /// Maximum number of jobs to list
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: usize,
}

impl ListJobsArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let client = options.create_client()?;
        let filter = JobFilter { active: self.active, reference: self.reference, ..<_>::default() };
        let jobs = client.list_jobs(&filter, self.limit).await?;
        options
            .print_result(&jobs, |jobs| build_job_table(&client, jobs).print_or("No jobs found."));
        output::warn_if_truncated(jobs.len(), self.limit);
        Ok(Exit::Success)
    }
}

pub fn build_job_table(client: &Client, jobs: &[Job]) -> Table<9> {
    let headers = ["JOB", "STATE", "APM", "RECIPE", "CAPTURES", "STARTED", "BY", "REF", "ON"];
    let mut table = Table::new(headers);
    for job @ Job { counts, .. } in jobs {
        let ended_count = counts.succeeded + counts.failed + counts.cancelled;
        let apm = match counts.apm_unrestored_count {
            0 => "".into(),
            unrestored_count if job.state.has_ended() => {
                TextStyle::Error.apply_to(format!("{unrestored_count} not restored"))
            }
            unrestored_count => TextStyle::Warning.apply_to(format!("{unrestored_count} off")),
        };
        table.add_row([
            job.id.into(),
            output::job::get_job_state_style(job.state).apply_to(job.state),
            apm,
            (&job.recipe).into(),
            format!("{}/{} ok", counts.succeeded, ended_count + counts.pending + counts.running)
                .into(),
            output::format_age(client.now().since(job.created_at)).into(),
            (&job.created_by).into(),
            job.reference.as_deref().unwrap_or_default().into(),
            output::format_or_dash(job.on.as_ref()).into(),
        ]);
    }
    table
}

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct JobArg {
    /// A job id, an id prefix, or `last` for your newest job
    #[arg(value_name = "JOB")]
    pub name: JobRef,
}

impl JobArg {
    pub async fn print_status(self, options: &GlobalOptions) -> Result<Exit> {
        let client = options.create_client()?;
        options.print_result(&client.get_job(&self.name).await?, |job| {
            output::job::print_outcome(job, client.now());
            let params = job.params.iter().map(|(name, value)| format!("{name}={value}"));
            let fields = [
                (
                    "Started",
                    Some(format!(
                        "{} by {}",
                        output::format_datetime(job.created_at),
                        job.created_by
                    )),
                ),
                ("Ended", job.ended_at.map(output::format_datetime)),
                ("On", job.on.as_ref().map(ToString::to_string)),
                ("Duration", Some(format!("{}, stop timeout {}", job.duration, job.stop_timeout))),
                ("Params", params.reduce(|joined, param| format!("{joined} {param}"))),
                ("Ref", job.reference.clone()),
                ("Reason", job.reason.clone()),
                ("Alert", job.alert.map(|alert| alert.to_string())),
                ("Files", job.is_retained.then(|| "exempt from retention".to_owned())),
            ];
            let marks = job.marks.iter().map(|mark| {
                (
                    "Mark",
                    Some(format!(
                        "{} {} ({})",
                        output::format_time(mark.at),
                        mark.text,
                        mark.created_by
                    )),
                )
            });
            let warnings = job.warnings.iter().map(|warning| ("Warning", Some(warning.clone())));
            output::print_fields(fields.into_iter().chain(marks).chain(warnings));
            output::job::build_capture_table(job, job.captures(), client.now())
                .print_or("The job has no captures.");
            output::job::format_failures(job).iter().for_each(StyledText::print_stdout);
            // Repeat the outcome, because a long table scrolls it off the screen.
            if job.captures().len() > output::progress::MAX_LISTED_CAPTURES {
                output::job::print_outcome(job, client.now());
            }
        });
        Ok(Exit::Success)
    }
}

#[derive(Args)]
pub struct WaitArgs {
    #[command(flatten)]
    job: JobArg,
    /// The condition to wait for
    #[arg(long, value_enum, default_value = "ended")]
    until: WaitCondition,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum WaitCondition {
    /// Every host has started recording, or has failed
    Recording,
    #[value(alias = "done")]
    Ended,
}

impl WaitArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let client = options.create_client()?;
        let job = client.get_job(&self.job.name).await?;
        let interrupts = Interrupts::install_handlers()?;
        let mut follower = JobFollower::new(&client, job, ProgressDisplay::live_or_lines());
        let wait_result = async {
            match self.until {
                WaitCondition::Recording => {
                    follower.wait_for_captures(|capture| capture.recorded).await
                }
                WaitCondition::Ended => follower.wait_until_ended().await,
            }
        };
        tokio::select! {
            wait_result = wait_result => wait_result?,
            // Do not stop the job, because another user may have started it.
            () = interrupts.wait_for_first() => {
                let reason = format!("interrupted; to stop the job, run `fleetcap stop {}`", follower.job.id);
                return Err(follower.build_detach_error(Exit::Interrupted, &reason));
            }
        }
        let job = &follower.job;
        let exit = print_job_outcome(options, &client, job);
        let has_unrecorded_capture = self.until == WaitCondition::Recording
            && job.captures().iter().any(|capture| !capture.recorded);
        Ok(if job.state.has_ended() { exit } else { Exit::Success }.fail_if(has_unrecorded_capture))
    }
}

/// Prints the outcome of `job`, and returns the corresponding exit status.
pub fn print_job_outcome(options: &GlobalOptions, client: &Client, job: &Job) -> Exit {
    output::job::format_failures(job).iter().for_each(StyledText::print_stderr);
    options.print_result(job, |job| output::job::print_outcome(job, client.now()));
    let exit = Exit::from_job(job);
    if options.json && job.state.has_ended() && exit == Exit::ApmNotRestored {
        output::job::format_apm_status(job, client.now()).print_stderr();
    }
    exit
}

#[derive(Args)]
pub struct DownloadArgs {
    #[command(flatten)]
    job: JobArg,
    /// Output directory for DIR/HOST/... and DIR/manifest.json [default: the job's id]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl DownloadArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let client = options.create_client()?;
        let job = client.get_job(&self.job.name).await?;
        let output_directory = self.out.unwrap_or_else(|| job.id.to_string().into());
        validate_output_directory(&output_directory, Some(job.id))?;
        let manifest =
            Download::start(&client, &job, &output_directory, |_| true)?.finish(&job).await?;
        options.print_result(&manifest, |_| {
            let job_captures = job.captures();
            let (files, capture_count) = (
                output::job::format_file_summary(job_captures),
                format_count(job_captures.len(), "capture"),
            );
            output::print_stdout(format!(
                "Downloaded job {} to {}: {capture_count}, {files}.",
                job.id,
                output_directory.display()
            ));
        });
        if !job.state.has_ended() {
            output::print_stderr("The job is still running. Rerun later for the remaining files.");
        }
        Ok(Exit::Success)
    }
}
