//! Stops captures whose jobs the controller's database does not have.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use fleetcap_protocol::{
    api::{Orphan, Orphans},
    model::JobId,
};
use tokio::time::{Instant, sleep};

use crate::{client::Client, exit::Exit, output};

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// The stop timeout of an orphan is unknown. This exceeds that of every built-in recipe.
const WAIT_TIMEOUT: Duration = Duration::from_secs(300);

/// Stops the orphans of `job_id`, or of every job, and returns them.
pub async fn stop_orphans(client: &Client, job_id: Option<JobId>) -> Result<Orphans> {
    client.stop_orphans(job_id).await.inspect(print_orphans)
}

/// Prints the orphans that were sent a stop, and the hosts that could not be checked.
pub fn print_orphans(orphans: &Orphans) {
    if !orphans.unresponsive_hosts.is_empty() {
        let hosts = output::format_truncated_list(&orphans.unresponsive_hosts);
        output::print_warning(format!(
            "cannot check {hosts} for jobs that the database does not have"
        ));
    }
    if !orphans.captures.is_empty() {
        let description = describe_orphans(&orphans.captures);
        output::print_stderr(format!("Stopping {description} directly, without the database."));
    }
}

/// Waits until no host runs any of `orphans`.
pub async fn wait_for_orphans(
    client: &Client,
    job_id: Option<JobId>,
    mut orphans: Vec<Orphan>,
) -> Result<()> {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !orphans.is_empty() {
        if Instant::now() >= deadline {
            return Err(Exit::ApmNotRestored.into_error(format!(
                "{} has not ended after {}s; run `fleetcap apm status --check`",
                describe_orphans(&orphans),
                WAIT_TIMEOUT.as_secs()
            )));
        }
        sleep(POLL_INTERVAL).await;
        let Orphans { captures, unresponsive_hosts } = client.stop_orphans(job_id).await?;
        orphans.retain(|orphan| {
            captures.contains(orphan) || unresponsive_hosts.contains(&orphan.host)
        });
    }
    Ok(())
}

fn describe_orphans(orphans: &[Orphan]) -> String {
    let jobs: BTreeSet<_> = orphans.iter().map(|orphan| orphan.capture.job).collect();
    let hosts: BTreeSet<_> = orphans.iter().map(|orphan| &orphan.host).collect();
    format!(
        "job {} on {}",
        output::format_truncated_list(jobs),
        output::format_truncated_list(hosts)
    )
}
