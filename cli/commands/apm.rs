//! `fleetcap apm`: shows and restores the APM state of hosts.

use std::{
    collections::{BTreeSet, HashSet},
    time::Duration,
};

use anyhow::Result;
use clap::Subcommand;
use fleetcap_protocol::{
    api::{Action, ApmState, HostAction, HostApm, HostChange, HostFilter, JobRequest},
    model::{AppGlob, DurationMs, JobId, RESTORE_APM, Selector, SwitchState},
    text::format_count,
};

use super::{GlobalOptions, OptionalHostArgs, RequiredHostArgs, capture::JobRun, hosts};
use crate::{
    client::{Client, JobRef},
    exit::Exit,
    follow::JobFollower,
    interrupts::Interrupts,
    output::{self, StyledText, Table, TextStyle, progress::ProgressDisplay},
};

/// One slow host must not delay the restore on the others for longer than this.
const MAX_RELEASE_WAIT: Duration = Duration::from_secs(15);

#[derive(Subcommand)]
pub enum ApmCommand {
    /// Show each host's last probed APM state, and the job that disabled APM
    Status {
        #[command(flatten)]
        hosts: OptionalHostArgs,
        /// Probe now, and exit with code 3 unless APM is on for every host that has a switch
        #[arg(long)]
        check: bool,
    },
    /// Stop the jobs that disabled APM on these hosts, and enable APM
    Restore {
        #[command(flatten)]
        hosts: RequiredHostArgs,
        /// The apps or IIS pools to restore, on hosts with one switch per app
        #[arg(long, value_name = "NAME")]
        app: Option<AppGlob>,
        /// The reason, for the audit log
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        /// Confirm restarting apps, and stopping a job on its other hosts too
        #[arg(long, short)]
        yes: bool,
    },
    /// Clear the overdue restore of hosts that cannot confirm it; this does not change APM
    Clear {
        #[command(flatten)]
        hosts: RequiredHostArgs,
        /// How you verified that this is safe, for the audit log
        #[arg(long, value_name = "TEXT")]
        reason: String,
    },
}

impl ApmCommand {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let client = options.create_client()?;
        match self {
            Self::Status { hosts, check } => {
                print_apm_status(
                    options,
                    &client,
                    HostFilter { fresh: check, ..hosts.into_filter() },
                )
                .await
            }
            Self::Restore { hosts, app, reason, yes } => {
                restore_apm(options, &client, hosts.into_selector(), app, reason, yes).await
            }
            Self::Clear { hosts, reason } => {
                let (action, on) = (HostChange::ClearObligations, hosts.into_selector());
                let action = HostAction { action, on, reason: Some(reason) };
                hosts::apply_host_action(options, &client, action, "Cleared the APM obligations of")
                    .await
            }
        }
    }
}

async fn print_apm_status(
    options: &GlobalOptions,
    client: &Client,
    filter: HostFilter,
) -> Result<Exit> {
    let hosts = client.get_apm(&filter).await?;
    options.print_result(&hosts, |hosts| {
        let mut table = Table::new(["HOST", "APM", "PROBED", "JOB", "NOTE"]);
        hosts.iter().for_each(|host| table.add_row(format_host_row(host)));
        table.print_or("No host has enrolled.");
    });
    let unconfirmed_hosts: Vec<_> = hosts
        .iter()
        .filter(|host| is_off_or_unknown(host))
        .map(|host_apm| &host_apm.host)
        .collect();
    if unconfirmed_hosts.is_empty() {
        return Ok(Exit::Success);
    }
    let (host_count, host_names) = (
        format_count(unconfirmed_hosts.len(), "host"),
        output::format_truncated_list(&unconfirmed_hosts),
    );
    TextStyle::Error
        .apply_to(format!("APM is not confirmed on for {host_count}: {host_names}"))
        .print_stderr();
    Ok(if filter.fresh { Exit::ApmNotRestored } else { Exit::Success })
}

fn is_off_or_unknown(host: &HostApm) -> bool {
    matches!(host.state, ApmState::Off | ApmState::Unknown)
}

fn format_host_row(host: &HostApm) -> [StyledText; 5] {
    let style = match host.state {
        ApmState::On => TextStyle::Success,
        ApmState::NotConfigured => TextStyle::Dim,
        ApmState::Off | ApmState::Unknown => TextStyle::Error,
    };
    let mut notes = Vec::new();
    if host.obligations.iter().any(|obligation| obligation.overdue) {
        notes.push("OVERDUE".to_owned());
    } else if let Some(due) = host.obligations.iter().filter_map(|obligation| obligation.due).max()
    {
        notes.push(format!("restore deadline {}", output::format_time(due)));
    }
    notes.extend((!host.online).then(|| "the host is offline".to_owned()));
    notes.extend(host.hold.iter().map(|reason| format!("held off on the host: {reason}")));
    for switch in host.switches.iter().filter(|switch| switch.state != SwitchState::On) {
        notes.extend(switch.app.iter().map(|app| format!("{} for {app}", switch.state)));
        notes.extend(switch.detail.clone());
    }
    let age = host.switches.iter().map(|switch| switch.age).max();
    [
        (&host.host).into(),
        style.apply_to(host.state),
        output::format_or_dash(age.map(output::format_age)).into(),
        output::format_truncated_list(list_holder_jobs(host).collect::<BTreeSet<_>>()).into(),
        notes.join("; ").into(),
    ]
}

fn list_holder_jobs(host: &HostApm) -> impl Iterator<Item = JobId> {
    let holder_jobs = host.switches.iter().filter_map(|switch| switch.job);
    holder_jobs.chain(host.obligations.iter().map(|obligation| obligation.job))
}

async fn restore_apm(
    options: &GlobalOptions,
    client: &Client,
    on: Selector,
    app: Option<AppGlob>,
    reason: Option<String>,
    consent: bool,
) -> Result<Exit> {
    let filter = HostFilter { on: Some(on.clone()), ..HostFilter::default() };
    let mut hosts = client.get_apm(&filter).await?;
    hosts.retain(|host| host.state != ApmState::NotConfigured);
    anyhow::ensure!(
        !hosts.is_empty(),
        "no host matching `{on}` has an APM switch; configure one under [apm] in worker.toml"
    );
    let per_app_host =
        hosts.iter().find(|host| host.switches.iter().any(|switch| switch.app.is_some()));
    if let Some(HostApm { host, .. }) = per_app_host.filter(|_| app.is_none()) {
        let message = format!("each app has its own switch on {host}; select apps with --app");
        return Err(Exit::Rejected.into_error(message));
    }
    let is_selected_app = |app_name: &Option<String>| {
        app.as_ref().zip(app_name.as_ref()).is_none_or(|(glob, name)| glob.matches_name(name))
    };
    for host in &mut hosts {
        host.switches.retain(|switch| is_selected_app(&switch.app));
        host.obligations.retain(|obligation| is_selected_app(&obligation.app));
    }
    release_switches(client, &hosts, consent).await?;

    let request = JobRequest {
        recipe: RESTORE_APM.to_owned(),
        on: Some(on),
        hosts: hosts.iter().map(|host| host.host.to_string()).collect(),
        app,
        duration: Some(DurationMs::ZERO),
        consent,
        reason,
        ..JobRequest::default()
    };
    let exit = JobRun::default()
        .submit_and_follow(options, client, request, &Interrupts::install_handlers()?)
        .await?;
    Ok(if exit == Exit::Failed { Exit::ApmNotRestored } else { exit })
}

/// Stops the jobs that hold the switches of `hosts`, and waits until they release them. A job that
/// cannot be stopped here does not block the restore: each host stops its own capture of that job.
async fn release_switches(client: &Client, hosts: &[HostApm], consent: bool) -> Result<()> {
    let selected_hosts: HashSet<_> = hosts.iter().map(|host_apm| &host_apm.host).collect();
    let warn_of_failure = |job_id: JobId, error: anyhow::Error| {
        output::print_warning(format!(
            "job {job_id} is stopped only on the selected hosts: {error:#}"
        ));
    };
    let mut active_jobs = Vec::new();
    for job_id in hosts.iter().flat_map(list_holder_jobs).collect::<BTreeSet<_>>() {
        let job = client
            .get_job(&JobRef::from_id(job_id))
            .await
            .map_err(|error| warn_of_failure(job_id, error));
        let Some(job) = job.ok().filter(|job| !job.state.has_ended()) else { continue };
        let (recipe, created_by) = (&job.recipe, &job.created_by);
        let active_hosts = job
            .captures()
            .iter()
            .filter(|capture| !capture.state.has_ended())
            .map(|capture| &capture.host);
        let other_hosts: BTreeSet<_> =
            active_hosts.filter(|host| !selected_hosts.contains(host)).collect();
        output::print_stderr(format!(
            "Stopping job {job_id} ({recipe}, by {created_by}), which has APM off."
        ));
        if !other_hosts.is_empty() {
            output::print_warning(format!(
                "this also stops the job on {}",
                output::format_truncated_list(other_hosts)
            ));
            output::require_confirmation(consent, "Stop the job?").await?;
        }
        active_jobs.push(job);
    }
    let mut stopped_jobs = Vec::new();
    for job in active_jobs {
        match client.apply_action(&JobRef::from_id(job.id), &Action::Stop).await {
            Ok(_) => stopped_jobs.push(job),
            Err(error) if crate::client::is_database_failure(&error) => {
                super::orphans::stop_orphans(client, Some(job.id)).await?;
            }
            Err(error) => warn_of_failure(job.id, error),
        }
    }
    let online_hosts: HashSet<_> =
        hosts.iter().filter(|host_apm| host_apm.online).map(|host_apm| &host_apm.host).collect();
    let deadline = tokio::time::Instant::now() + MAX_RELEASE_WAIT;
    for job in stopped_jobs {
        let mut follower = JobFollower::new(client, job, ProgressDisplay::live_only());
        let released = follower.wait_for_captures(|capture| {
            !online_hosts.contains(&capture.host)
                || capture.phase >= fleetcap_protocol::model::Phase::Finishing
        });
        // If a capture takes longer, its host delays the restore until it has ended.
        let _ = tokio::time::timeout_at(deadline, released).await;
    }
    Ok(())
}
