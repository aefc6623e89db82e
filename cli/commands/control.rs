//! Commands that change a job: `snapshot`, `pause`, `resume`, `extend`, `mark`, `stop`, `keep` and
//! `delete`. A command that hosts must apply succeeds only after the hosts confirm it.

use std::collections::HashSet;

use anyhow::Result;
use clap::Args;
use fleetcap_protocol::{
    api::{Action, Capture, Job, RECORDER_ACTOR_PREFIX, UnconfirmedStop},
    model::{ByteSize, DurationMs, Phase},
    text::format_count,
};
use serde::Serialize;

use super::{
    GlobalOptions,
    jobs::JobArg,
    orphans::{print_orphans, stop_orphans, wait_for_orphans},
};
use crate::{
    client::{Client, JobRef, is_database_failure, is_not_found},
    exit::Exit,
    follow::JobFollower,
    interrupts::Interrupts,
    output::{self, StyledText, Table, progress::ProgressDisplay},
};

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct ActionArgs {
    #[command(flatten)]
    job: JobArg,
    /// How long to wait for the hosts to apply the action
    #[arg(long, value_name = "TIME", default_value = "2m")]
    timeout: DurationMs,
    /// Do not wait for the hosts
    #[arg(long)]
    detach: bool,
}

/// The job, and the artifacts that were uploaded while the hosts applied the action.
#[derive(Serialize)]
struct ActionResult<'a> {
    #[serde(flatten)]
    job: &'a Job,
    /// Artifact paths, formatted as `HOST/NAME`.
    new_files: Vec<String>,
}

impl ActionArgs {
    pub async fn run(self, options: &GlobalOptions, action: Action) -> Result<Exit> {
        let client = options.create_client()?;
        let initial_job = client.get_job(&self.job.name).await?;
        if let Some(name) = initial_job.created_by.strip_prefix(RECORDER_ACTOR_PREFIX)
            && action == Action::Snapshot
        {
            let snapshot_args = super::recorders::SnapshotRecorderArgs {
                name: name.to_owned(),
                ..Default::default()
            };
            return snapshot_args.run(options).await;
        }
        let revision =
            client.apply_action(&JobRef::from_id(initial_job.id), &action).await?.revision;
        // A queued capture receives the action together with its `CaptureSpec`.
        let is_settled =
            |capture: &Capture| capture.applied >= revision || capture.phase == Phase::Waiting;
        let latest_job = client.get_job(&JobRef::from_id(initial_job.id)).await?;
        let mut follower = JobFollower::new(&client, latest_job, ProgressDisplay::live_only());
        if !self.detach
            && let Ok(follow_result) =
                tokio::time::timeout(self.timeout.into(), follower.wait_for_captures(is_settled))
                    .await
        {
            follow_result?;
        }

        let job = &follower.job;
        let old_names: HashSet<_> = list_artifacts(&initial_job).map(|(name, _)| name).collect();
        let new_artifacts: Vec<_> =
            list_artifacts(job).filter(|(name, _)| !old_names.contains(name)).collect();
        let new_files = new_artifacts.iter().map(|(name, _)| name.clone()).collect();
        options.print_result(&ActionResult { job, new_files }, |_| {
            if action != Action::Snapshot || self.detach {
                return output::job::print_outcome(job, client.now());
            }
            let mut table = Table::new(["NEW FILE", "SIZE"]);
            new_artifacts.iter().for_each(|(name, size)| {
                table.add_row([name.into(), size.to_rounded_string().into()])
            });
            table.print_or("No new files were uploaded.");
        });
        if self.detach {
            return Ok(Exit::Success);
        }

        let active_captures =
            initial_job.captures().iter().filter(|capture| !capture.state.has_ended());
        let active_captures: HashSet<_> = active_captures.map(|capture| capture.id).collect();
        let unconfirmed = job
            .captures()
            .iter()
            .filter(|capture| active_captures.contains(&capture.id) && !is_settled(capture));
        let unconfirmed: Vec<_> = unconfirmed
            .map(|capture| {
                format!(
                    "{} ({})",
                    output::job::format_capture_target(capture),
                    output::job::get_stage(capture)
                )
            })
            .collect();
        output::job::format_failures(job).iter().for_each(StyledText::print_stderr);
        if !unconfirmed.is_empty() {
            output::print_warning(format!(
                "not confirmed by {}",
                output::format_truncated_list(&unconfirmed)
            ));
        }
        // A recipe may defer uploading its snapshots until the capture ends, as `perfview` does.
        let count_snapshots = |job: &Job| {
            job.captures().iter().map(|capture| u64::from(capture.snapshots)).sum::<u64>()
        };
        let is_snapshot_deferred = count_snapshots(job) > count_snapshots(&initial_job)
            && job.captures().iter().all(|capture| capture.error.is_none());
        let is_snapshot_missing =
            action == Action::Snapshot && new_artifacts.is_empty() && !is_snapshot_deferred;
        Ok(Exit::Success.fail_if(is_snapshot_missing || !unconfirmed.is_empty()))
    }
}

fn list_artifacts(job: &Job) -> impl Iterator<Item = (String, ByteSize)> {
    job.captures().iter().flat_map(|Capture { host, artifacts, .. }| {
        artifacts.iter().map(move |file| (format!("{host}/{}", file.name), ByteSize(file.size)))
    })
}

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct PauseArgs {
    #[command(flatten)]
    action_args: ActionArgs,
    /// Only this process, for a recipe that traces several
    #[arg(long)]
    pid: Option<u32>,
}

impl PauseArgs {
    pub async fn pause(self, options: &GlobalOptions) -> Result<Exit> {
        let action = self.pid.map_or(Action::Pause, |pid| Action::PauseProcess { pid });
        self.action_args.run(options, action).await
    }

    pub async fn resume(self, options: &GlobalOptions) -> Result<Exit> {
        let action = self.pid.map_or(Action::Resume, |pid| Action::ResumeProcess { pid });
        self.action_args.run(options, action).await
    }
}

#[derive(Args)]
pub struct ExtendArgs {
    #[command(flatten)]
    action_args: ActionArgs,
    /// How much longer to record
    #[arg(long, value_name = "TIME")]
    by: DurationMs,
}

impl ExtendArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        self.action_args.run(options, Action::Extend { by: self.by }).await
    }
}

#[derive(Args)]
pub struct MarkArgs {
    #[command(flatten)]
    job: JobArg,
    /// The text of the annotation
    #[arg(required = true)]
    text: Vec<String>,
}

impl MarkArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let (client, text) = (options.create_client()?, self.text.join(" "));
        let job = client.apply_action(&self.job.name, &Action::Mark { text }).await?;
        options.print_result(&job, |job| {
            let at = job.marks.last().map_or(client.now(), |mark| mark.at);
            output::print_stdout(format!("Marked job {} at {}.", job.id, output::format_time(at)));
        });
        Ok(Exit::Success)
    }
}

#[derive(Args)]
pub struct StopArgs {
    /// A job id, an id prefix, or `last` for your newest job
    #[arg(required_unless_present = "all")]
    job: Option<JobRef>,
    /// Stop every job that has not ended
    #[arg(long, conflicts_with = "job")]
    all: bool,
    /// Do not wait until APM is restored
    #[arg(long)]
    detach: bool,
}

impl StopArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let client = options.create_client()?;
        let (mut stopped_ids, mut exit) = (Vec::new(), Exit::Success);
        let job_id = self.job.as_ref().and_then(|job| job.as_str().parse().ok());
        let mut orphans = Vec::new();
        if let Some(job) = &self.job {
            match client.apply_action(job, &Action::Stop).await {
                Ok(job) => stopped_ids.push(job.id),
                Err(error)
                    if job_id.is_some()
                        && (is_not_found(&error) || is_database_failure(&error)) =>
                {
                    orphans = stop_orphans(&client, job_id).await?.captures;
                    anyhow::ensure!(!orphans.is_empty(), error);
                }
                Err(error) => return Err(error),
            }
        } else {
            let result = client.stop_all_jobs().await?;
            for message in result.errors {
                output::print_error(&anyhow::Error::msg(message));
                exit = Exit::Rejected;
            }
            output::print_stderr(format!(
                "Stopping {}.",
                format_count(result.stopped.len(), "job")
            ));
            print_orphans(&result.orphans);
            for UnconfirmedStop { job, host } in result.unconfirmed {
                output::print_warning(format!(
                    "job {job} has APM off on {host}, which did not confirm the stop; run \
                     `fleetcap worker recover --all` there"
                ));
                exit = Exit::ApmNotRestored;
            }
            (stopped_ids, orphans) = (result.stopped, result.orphans.captures);
        }

        let (interrupts, mut jobs) = (Interrupts::install_handlers()?, Vec::new());
        for id in stopped_ids {
            let mut job = client.get_job(&JobRef::from_id(id)).await?;
            if !self.detach {
                job = wait_for_end(&client, job, &interrupts).await?;
                output::job::format_failures(&job).iter().for_each(StyledText::print_stderr);
                if Exit::from_job(&job) == Exit::ApmNotRestored {
                    exit = Exit::ApmNotRestored;
                }
            }
            jobs.push(job);
        }
        if !self.detach {
            tokio::select! {
                result = wait_for_orphans(&client, job_id, orphans) => result?,
                () = interrupts.wait_for_first() => exit = Exit::ApmNotRestored,
            }
        }
        let print_outcome = |job: &Job| output::job::print_outcome(job, client.now());
        match jobs.as_slice() {
            [job] if !self.all => options.print_result(job, print_outcome),
            _ => options.print_result(&jobs, |jobs| jobs.iter().for_each(print_outcome)),
        }
        Ok(exit)
    }
}

async fn wait_for_end(client: &Client, job: Job, interrupts: &Interrupts) -> Result<Job> {
    let mut follower = JobFollower::new(client, job, ProgressDisplay::live_or_lines());
    tokio::select! {
        follow_result = follower.wait_until_ended() => follow_result.map(|()| follower.job),
        () = interrupts.wait_for_first() => Err(follower.build_detach_error(Exit::Interrupted, "interrupted")),
    }
}

#[derive(Args)]
pub struct KeepArgs {
    #[command(flatten)]
    job: JobArg,
    /// Make the files subject to retention again
    #[arg(long)]
    pub(super) release: bool,
    /// Skip the confirmation prompt for --release
    #[arg(long, short)]
    yes: bool,
}

impl KeepArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let (client, mut job_ref) = (options.create_client()?, self.job.name);
        if self.release && !self.yes {
            let id = client.get_job(&job_ref).await?.id;
            output::require_confirmation(
                false,
                &format!("Let retention delete the files of job {id}?"),
            )
            .await?;
            job_ref = JobRef::from_id(id);
        }
        options.print_result(
            &client.apply_action(&job_ref, &Action::Keep { kept: !self.release }).await?,
            |job| {
                let retention_text =
                    if job.is_retained { "are exempt from" } else { "are subject to" };
                output::print_stdout(format!(
                    "The files of job {} {retention_text} retention.",
                    job.id
                ));
            },
        );
        Ok(Exit::Success)
    }
}

#[derive(Args)]
pub struct DeleteArgs {
    #[command(flatten)]
    job: JobArg,
    /// Skip the confirmation prompt
    #[arg(long, short)]
    yes: bool,
}

impl DeleteArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let client = options.create_client()?;
        let job = client.get_job(&self.job.name).await?;
        let (job_ref, files) =
            (JobRef::from_id(job.id), output::job::format_file_summary(job.captures()));
        output::require_confirmation(
            self.yes,
            &format!("Delete the files of job {} ({files})?", job.id),
        )
        .await?;
        client.delete_artifacts(&job_ref).await?;
        options.print_result(&client.get_job(&job_ref).await?, |job| {
            output::print_stdout(format!(
                "Deleted the files of job {} ({files}). The job's metadata is retained.",
                job.id
            ));
        });
        Ok(Exit::Success)
    }
}
