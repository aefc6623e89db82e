//! `fleetcap logs`: prints the output of a job's steps, and follows it.

use std::{collections::HashMap, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;
use fleetcap_protocol::{
    api::{CaptureLog, LogFilter},
    model::HostName,
};

use super::{GlobalOptions, jobs::JobArg};
use crate::{
    client::{Client, JobRef},
    exit::Exit,
    output,
};

/// Each update rereads the logs, so updates are at least this far apart.
const MIN_UPDATE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct LogsArgs {
    #[command(flatten)]
    job: JobArg,
    /// Only logs from this host
    #[arg(long, value_name = "NAME")]
    host: Option<HostName>,
    /// Print new lines until the job ends
    #[arg(long, short)]
    follow: bool,
}

impl LogsArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let (client, filter) = (options.create_client()?, LogFilter { host: self.host });
        if self.follow {
            ensure!(!options.json, "--follow prints lines, so it cannot be combined with --json");
            follow_logs(&client, &self.job.name, &filter).await?;
        } else {
            let logs = client.list_logs(&self.job.name, &filter).await?;
            options.print_result(&logs, |logs| print_logs(logs));
        }
        Ok(Exit::Success)
    }
}

async fn follow_logs(client: &Client, job_ref: &JobRef, filter: &LogFilter) -> Result<()> {
    let mut job = client.get_job(job_ref).await?;
    let (client, job_ref) = (client.with_long_retry(), JobRef::from_id(job.id));
    let mut printed_logs = HashMap::<_, String>::new();
    loop {
        let has_ended = job.state.has_ended();
        for capture_log in client.list_logs(&job_ref, filter).await? {
            let log = capture_log.log.as_str();
            // The last line may be incomplete until the job ends.
            let log =
                if has_ended { log } else { &log[..log.rfind('\n').map_or(0, |end| end + 1)] };
            let printed_log = printed_logs.entry(capture_log.capture).or_default();
            print_lines(&capture_log, list_new_lines(printed_log, log));
            log.clone_into(printed_log);
        }
        if has_ended {
            return Ok(());
        }
        tokio::time::sleep(MIN_UPDATE_INTERVAL).await;
        job = client.poll_job(&job_ref, job.version).await?;
    }
}

/// A log that exceeds its size limit loses lines, so `printed_log` is not always a prefix of `log`.
fn list_new_lines<'a>(printed_log: &str, log: &'a str) -> Vec<&'a str> {
    let (printed_lines, mut lines): (Vec<_>, Vec<_>) =
        (printed_log.lines().collect(), log.lines().collect());
    let common_count = printed_lines.iter().zip(&lines).take_while(|(a, b)| a == b).count();
    let mut lines = lines.split_off(common_count);
    if let Some(last_line) = printed_lines[common_count..].last()
        && let Some(index) = lines.iter().rposition(|line| line == last_line)
    {
        lines.drain(..=index);
    }
    lines
}

pub fn print_logs(logs: &[CaptureLog]) {
    logs.iter().for_each(|capture_log| print_lines(capture_log, capture_log.log.lines()));
    if logs.iter().all(|capture_log| capture_log.log.is_empty()) {
        output::print_stderr("No host has sent a log for this job.");
    }
}

/// Prefixes each line with its host, so that `grep` output identifies the host.
fn print_lines<'a>(capture_log: &CaptureLog, lines: impl IntoIterator<Item = &'a str>) {
    let name = output::job::format_target(&capture_log.host, capture_log.app.as_deref());
    lines.into_iter().for_each(|line| output::print_stdout(format!("{name} | {line}")));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_printed_once_when_log_grows_or_is_truncated() {
        assert_eq!(list_new_lines("a\nb\n", "a\nb\nb\nc\n"), ["b", "c"]);
        assert_eq!(list_new_lines("a\nb\nc\nd\n", "a\n[omitted]\nd\ne\n"), ["e"]);
    }
}
