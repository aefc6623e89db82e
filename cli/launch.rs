//! Starts a job with the user's consent, and stops it when the user interrupts.
//!
//! Invariant: signal handlers are installed before a job is submitted, so Ctrl-C always stops it.

use std::{pin::pin, time::Duration};

use anyhow::{Result, bail};
use fleetcap_protocol::{
    api::{Action, Job, JobPlan, JobRequest},
    model::JobId,
};

use crate::{
    client::{Client, JobRef, JobSubmission, OutageError},
    exit::Exit,
    interrupts::Interrupts,
    output::{self, plan},
};

/// Time allowed for a pending request to complete after the second interrupt.
const EXIT_GRACE_PERIOD: Duration = Duration::from_secs(2);

/// Submits a job. If the job requires consent, prints its plan and prompts for confirmation.
pub async fn submit_job(
    client: &Client,
    mut request: JobRequest,
    interrupts: &Interrupts,
) -> Result<Job> {
    const UNKNOWN_OUTCOME_HINT: &str = "The job may have started. If so, it ends automatically at \
                                        its deadline; find it with `fleetcap jobs --active`";
    let mut plan_warnings = Vec::new();
    loop {
        let forced_exit = async {
            interrupts.wait_for_first().await;
            output::print_stderr(
                "Waiting for the controller to stop the job. Press Ctrl-C again to exit.",
            );
            interrupts.wait_for_second().await;
            tokio::time::sleep(EXIT_GRACE_PERIOD).await;
        };
        // A job can have disabled APM only if the request included consent.
        let escalate_exit = |exit| if request.consent { Exit::ApmNotRestored } else { exit };
        let result = tokio::select! {
            result = client.submit_job(&request) => result,
            () = forced_exit => {
                return Err(escalate_exit(Exit::Interrupted).into_error(format!("interrupted. {UNKNOWN_OUTCOME_HINT}")));
            }
        };
        let submission = result.map_err(|error| match error.downcast_ref::<OutageError>() {
            Some(outage) if outage.may_be_delivered => {
                escalate_exit(Exit::Failed).into_error(format!("{outage}. {UNKNOWN_OUTCOME_HINT}"))
            }
            _ => error,
        })?;
        let plan = match submission {
            JobSubmission::NeedsConsent(plan) => plan,
            JobSubmission::Accepted(job) => {
                let new_warnings =
                    job.warnings.iter().filter(|warning| !plan_warnings.contains(*warning));
                output::print_warnings(&new_warnings.cloned().collect::<Vec<_>>());
                return Ok(*job);
            }
        };
        confirm_plan(&plan, interrupts).await?;
        request.consent = true;
        plan_warnings = plan.warnings;
        // Sampling again would select different hosts from those that the user confirmed.
        if request.sample.take().is_some() {
            request.hosts = plan.captures.iter().map(|capture| capture.host.to_string()).collect();
            request.hosts.dedup();
        }
    }
}

/// Returns why a job needs consent, as a verb phrase.
pub fn describe_impact(plan: &JobPlan) -> &'static str {
    match plan {
        JobPlan { suspends_apm: true, .. } => "disables APM",
        JobPlan { restarts_app: true, .. } => "restarts apps",
        _ => "pauses apps",
    }
}

async fn confirm_plan(plan: &JobPlan, interrupts: &Interrupts) -> Result<()> {
    plan::format_plan(plan).iter().for_each(output::StyledText::print_stderr);
    if !output::can_prompt() {
        let impact = describe_impact(plan);
        bail!(
            "this job {impact}, and there is no terminal for the confirmation prompt. Nothing was \
             changed. Add --yes to confirm"
        );
    }
    tokio::select! {
        biased;
        () = interrupts.wait_for_first() => output::print_stderr(""),
        is_confirmed = output::prompt_yes_no("Continue?") => if is_confirmed {
            return Ok(());
        },
    }
    bail!("the job was not started, and nothing was changed")
}

/// Runs `operation`, which follows the job until it ends. The first interrupt stops the job while
/// `operation` continues. The second interrupt makes this function return `None`.
pub async fn supervise_job<T>(
    client: &Client,
    job_id: JobId,
    interrupts: &Interrupts,
    operation: impl Future<Output = T>,
) -> Option<T> {
    let interruption = async {
        interrupts.wait_for_first().await;
        output::print_stderr(format!(
            "Stopping job {job_id}. Press Ctrl-C again to exit without waiting."
        ));
        let mut stop_request = pin!(stop_job(client, job_id));
        tokio::select! {
            () = &mut stop_request => interrupts.wait_for_second().await,
            () = interrupts.wait_for_second() => {
                if tokio::time::timeout(EXIT_GRACE_PERIOD, stop_request).await.is_err() {
                    output::print_warning("the stop is unconfirmed; the job may run until its deadline");
                }
            }
        }
    };
    tokio::select! {
        result = operation => Some(result),
        () = interruption => None,
    }
}

/// Requests a stop. A failure is only a warning, because the job still ends at its deadline.
pub async fn stop_job(client: &Client, job_id: JobId) {
    if let Err(error) =
        client.with_long_retry().apply_action(&JobRef::from_id(job_id), &Action::Stop).await
    {
        output::print_warning(format!(
            "cannot stop job {job_id}, so it runs until its deadline: {error:#}"
        ));
    }
}
