//! `fleetcap diagnose`: runs one job of the recipe `diagnose`, and prints its report.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use fleetcap_protocol::{
    api::{Job, JobRequest, ReportFormat, ReportQuery},
    model::{AppGlob, DurationMs, JobId, Selector},
};
use serde_json::{Map, Value};

use super::{GlobalOptions, report};
use crate::{
    client::{Client, JobRef},
    download::{Download, validate_output_directory},
    exit::Exit,
    follow::JobFollower,
    interrupts::Interrupts,
    launch,
    output::{
        self, StyledText,
        progress::{ProgressDisplay, ProgressMode},
    },
};

const RECIPE: &str = "diagnose";

const EXAMPLES: &str = "\
Examples:
  fleetcap diagnose --on role=web
  fleetcap diagnose --on role=web --app shop --for 30s --baseline last";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct DiagnoseArgs {
    /// Host selector, such as role=web,zone!=b or name=web-* or all
    #[arg(long, value_name = "SELECTOR")]
    on: Selector,
    /// Select N matching hosts at random
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    sample: Option<u32>,
    /// The apps to diagnose, with their children: a name, a glob or a pid [default: chosen on each
    /// host]
    #[arg(long, value_name = "NAME")]
    app: Option<AppGlob>,
    /// How long to record
    #[arg(long = "for", value_name = "TIME", default_value = "15s", allow_hyphen_values = true)]
    duration: DurationMs,
    /// An earlier job to compare with
    #[arg(long, value_name = "JOB")]
    baseline: Option<JobRef>,
    /// Download the files to this directory
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// A ticket or incident reference for the job
    #[arg(long = "ref", value_name = "TICKET")]
    reference: Option<String>,
    /// The reason, for the audit log
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

impl DiagnoseArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let client = options.create_client()?;
        if let Some(output_directory) = &self.out {
            validate_output_directory(output_directory, None)?;
        }
        // The baseline is resolved first, because the new job changes the meaning of `last`.
        let baseline = match &self.baseline {
            Some(baseline) => Some(client.get_job(baseline).await.context("in --baseline")?.id),
            None => None,
        };
        let interrupts = Interrupts::install_handlers()?;
        let job = launch::submit_job(&client, self.build_request(), &interrupts).await?;
        if !output::can_redraw() {
            output::job::format_summary_line(&job, client.now()).print_stderr();
        }
        let job_id = job.id;
        let mut follower = JobFollower::new(&client, job, ProgressDisplay::new(ProgressMode::Live));
        let operation = self.follow_and_report(options, &client, &mut follower, baseline);
        match launch::supervise_job(&client, job_id, &interrupts, operation).await {
            Some(result) => result,
            None => Err(follower.build_detach_error(Exit::Interrupted, "interrupted twice")),
        }
    }

    fn build_request(&self) -> JobRequest {
        JobRequest {
            recipe: RECIPE.to_owned(),
            on: Some(self.on.clone()),
            sample: self.sample,
            app: self.app.clone(),
            duration: Some(self.duration),
            reference: self.reference.clone(),
            reason: self.reason.clone(),
            ..JobRequest::default()
        }
    }

    async fn follow_and_report(
        &self,
        options: &GlobalOptions,
        client: &Client,
        follower: &mut JobFollower,
        baseline: Option<JobId>,
    ) -> Result<Exit> {
        let start_download =
            |directory: &PathBuf| Download::start(client, &follower.job, directory, |_| true);
        follower.download = self.out.as_ref().map(start_download).transpose()?;
        follower.wait_until_ended().await?;
        let job = &follower.job;
        output::job::format_failures(job).iter().for_each(StyledText::print_stderr);
        let report_result = print_report(options, client, job, baseline).await;
        let download_result = match follower.download.take() {
            Some(download) => download.finish(job).await.map(drop),
            None => Ok(()),
        };
        output::job::format_summary_line(job, client.now()).print_stderr();
        match (&download_result, &self.out) {
            (Err(error), _) => output::print_error(error),
            (_, Some(path)) => {
                output::print_stderr(format!("The files are in {}.", path.display()))
            }
            (_, None) => {}
        }
        let exit = Exit::from_job(job).fail_if(download_result.is_err() || report_result.is_err());
        report_result
            .map_err(|error| exit.into_error(format!("job {} has no report: {error:#}", job.id)))?;
        output::print_stderr(format!("For graphs: fleetcap report {} --html report.html", job.id));
        Ok(exit)
    }
}

async fn print_report(
    options: &GlobalOptions,
    client: &Client,
    job: &Job,
    baseline: Option<JobId>,
) -> Result<()> {
    let query = ReportQuery {
        baseline: baseline.map(|id| id.to_string()),
        top: Some(report::SUMMARY_ROW_COUNT as u32),
        width: output::get_stdout_width().try_into().ok(),
        ..ReportQuery::default()
    };
    let format = if options.json { ReportFormat::Json } else { ReportFormat::Text };
    let (client, job_ref) = (client.with_long_retry(), JobRef::from_id(job.id));
    let body = report::fetch_report(&client, &job_ref, &query, format).await?;
    if options.json {
        let mut document: Map<String, Value> = serde_json::from_slice(&body)?;
        document.insert("job".to_owned(), job.id.to_string().into());
        output::print_json(&document);
    } else {
        output::print_stdout(String::from_utf8_lossy(&body).trim_end());
    }
    Ok(())
}
