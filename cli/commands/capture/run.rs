//! Runs a job to completion: follows it, runs the wrapped command, downloads or deletes the
//! artifacts, and prints the outcome.

use std::{ffi::OsString, path::PathBuf};

use anyhow::Result;
use fleetcap_protocol::{
    api::{Action, Job, JobRequest, WorkItemRequest},
    model::JobState,
};

use super::wrapped_command;
use crate::{
    client::{Client, JobRef, WorkItemSubject},
    commands::{GlobalOptions, assign, jobs::print_job_outcome, report},
    download::{Download, validate_output_directory},
    exit::Exit,
    follow::JobFollower,
    interrupts::Interrupts,
    launch,
    output::{
        self,
        progress::{ProgressDisplay, ProgressMode},
    },
};

#[derive(Default)]
pub struct JobRun {
    pub output_directory: Option<PathBuf>,
    pub keep_policy: KeepPolicy,
    pub assignment: Option<WorkItemRequest>,
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum KeepPolicy {
    #[default]
    Always,
    /// Only if the command fails; without a command, only if a capture fails
    OnFailure,
}

/// The results to report after the job has ended.
struct JobOutcome {
    command_exit_code: Option<u8>,
    should_keep_files: bool,
    files: Result<ArtifactLocation>,
}

enum ArtifactLocation {
    Saved(PathBuf),

    OnController,
    Deleted,
}

impl JobRun {
    pub async fn submit_and_follow(
        self,
        options: &GlobalOptions,
        client: &Client,
        request: JobRequest,
        interrupts: &Interrupts,
    ) -> Result<Exit> {
        if let Some(output_directory) = &self.output_directory {
            validate_output_directory(output_directory, None)?;
        }
        self.command
            .first()
            .map(|program| wrapped_command::ensure_executable(program))
            .transpose()?;
        if let Some(assignment) = &self.assignment {
            assign::validate_assignment(client, assignment).await?;
        }
        let job = launch::submit_job(client, request, interrupts).await?;
        self.follow_job(options, client, job, interrupts).await
    }

    pub async fn follow_job(
        self,
        options: &GlobalOptions,
        client: &Client,
        job: Job,
        interrupts: &Interrupts,
    ) -> Result<Exit> {
        let job_id = job.id;
        // Redrawing would erase the wrapped command's output.
        let progress_mode =
            if self.command.is_empty() { ProgressMode::Live } else { ProgressMode::Lines };
        if progress_mode == ProgressMode::Lines || !output::can_redraw() {
            output::job::format_summary_line(&job, client.now()).print_stderr();
        }
        let mut follower = JobFollower::new(client, job, ProgressDisplay::new(progress_mode));
        let operation = self.run_to_completion(options, client, &mut follower, interrupts);
        let Some(outcome) = launch::supervise_job(client, job_id, interrupts, operation).await
        else {
            return Err(follower.build_detach_error(Exit::Interrupted, "interrupted twice"));
        };
        let JobOutcome { command_exit_code, should_keep_files, files } = outcome?;
        let exit = print_job_outcome(options, client, &follower.job).fail_if(files.is_err());
        match &files {
            Err(error) => output::print_error(error),
            Ok(files) if !options.json => {
                files.print_summary(client, &follower.job, interrupts).await
            }
            Ok(_) => {}
        }
        if should_keep_files && !interrupts.is_interrupted() {
            self.assign_work_item(client, &follower.job).await;
        }
        Ok(command_exit_code.filter(|&exit_code| exit_code != 0).map_or(exit, Exit::Command))
    }

    /// Creates the work item. A tracker error does not change the exit code, which reflects only
    /// the job and the wrapped command.
    async fn assign_work_item(&self, client: &Client, job: &Job) {
        let Some(assignment) = &self.assignment else { return };
        let subject = WorkItemSubject::Job(&JobRef::from_id(job.id));
        match client.with_long_retry().create_work_item(subject, assignment).await {
            Ok(item) => output::print_stderr(format!(
                "The work item is {}.",
                assign::describe_work_item(&item)
            )),
            Err(error) => output::print_warning(format!("no work item was filed: {error:#}")),
        }
    }

    async fn run_to_completion(
        &self,
        options: &GlobalOptions,
        client: &Client,
        follower: &mut JobFollower,
        interrupts: &Interrupts,
    ) -> Result<JobOutcome> {
        let early_download =
            (self.keep_policy == KeepPolicy::Always).then(|| self.start_download(client, follower));
        let command_exit_code = match self.command.is_empty() {
            true => None,
            false => Some(self.run_wrapped_command(options, client, follower, interrupts).await?),
        };
        follower.wait_until_ended().await?;

        let has_passed = command_exit_code
            .map_or(follower.job.state == JobState::Succeeded, |exit_code| exit_code == 0);
        let files = async {
            let files = match early_download {
                Some(early_download) => early_download?,
                None if has_passed => return Ok(delete_artifacts(client, &mut follower.job).await),
                None => self.start_download(client, follower)?,
            };
            if let Some(download) = follower.download.take() {
                download.finish(&follower.job).await?;
            }
            Ok(files)
        };
        Ok(JobOutcome {
            command_exit_code,
            should_keep_files: self.keep_policy == KeepPolicy::Always || !has_passed,
            files: files.await,
        })
    }

    fn start_download(
        &self,
        client: &Client,
        follower: &mut JobFollower,
    ) -> Result<ArtifactLocation> {
        let Some(output_directory) = &self.output_directory else {
            return Ok(ArtifactLocation::OnController);
        };
        follower.download =
            Some(Download::start(client, &follower.job, output_directory, |_| true)?);
        Ok(ArtifactLocation::Saved(output_directory.clone()))
    }

    /// Runs the command once every host is recording, and then stops the job.
    async fn run_wrapped_command(
        &self,
        options: &GlobalOptions,
        client: &Client,
        follower: &mut JobFollower,
        interrupts: &Interrupts,
    ) -> Result<u8> {
        follower.wait_for_captures(|capture| capture.recorded).await?;
        let (id, job_captures) = (follower.job.id, follower.job.captures());
        let unrecorded_count = job_captures.iter().filter(|capture| !capture.recorded).count();
        let capture_count = job_captures.len();
        if unrecorded_count == capture_count || interrupts.is_interrupted() {
            output::print_warning("the command was not run, because the job ended first");
            return Ok(1);
        }
        if unrecorded_count > 0 {
            output::print_warning(format!(
                "running the command, though {unrecorded_count} of {capture_count} captures failed"
            ));
        }
        let command = wrapped_command::run_command(&self.command, id, options.json, interrupts);
        let mut command = std::pin::pin!(command);
        let exit_code = tokio::select! {
            exit_code = &mut command => exit_code,
            // After an error, the caller resumes following once the command has exited.
            follow_result = follower.wait_until_ended() => {
                if follow_result.is_ok() && !interrupts.is_interrupted() {
                    output::print_warning("the job has ended while the command still runs");
                }
                command.await
            }
        };
        if exit_code != 0 {
            let text = format!("The command failed, with exit code {exit_code}.");
            output::print_stderr(&text);
            let _ = client.apply_action(&JobRef::from_id(id), &Action::Mark { text }).await;
        }
        if !follower.job.state.has_ended() && !interrupts.is_interrupted() {
            launch::stop_job(client, id).await;
        }
        Ok(exit_code)
    }
}

/// Deletes the job's artifacts. A failure is only a warning, and does not fail a successful run.
async fn delete_artifacts(client: &Client, job: &mut Job) -> ArtifactLocation {
    let job_ref = JobRef::from_id(job.id);
    if let Err(error) = client.with_long_retry().delete_artifacts(&job_ref).await {
        output::print_warning(format!("the files were not deleted: {error:#}"));
        return ArtifactLocation::OnController;
    }
    job.captures.iter_mut().flatten().for_each(|capture| capture.artifacts.clear());
    ArtifactLocation::Deleted
}

impl ArtifactLocation {
    async fn print_summary(&self, client: &Client, job: &Job, interrupts: &Interrupts) {
        if matches!(self, Self::Deleted) {
            return output::print_stdout("The files were deleted because of --keep on-failure.");
        }
        if job.captures().iter().all(|capture| capture.artifacts.is_empty()) {
            return;
        }
        let summary = async {
            match self {
                Self::Saved(directory) => report::print_download_summary(directory, job).await,
                _ => report::print_remote_summary(client, job.id).await,
            }
        };
        tokio::select! {
            has_summary = summary => if has_summary {
                output::print_stdout(format!("For graphs: fleetcap report {} --html report.html", job.id));
            },
            () = interrupts.wait_for_second() => {}
        }
        output::print_stdout(match self {
            Self::Saved(directory) => format!("The files are in {}.", directory.display()),
            _ => format!("To get the files: fleetcap download {} --out DIR", job.id),
        });
    }
}
