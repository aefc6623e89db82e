//! Keeps a row that the database rejects from failing the rest of the engine's commit.

use std::ops::Range;

use fleetcap_protocol::model::Timestamp;
use sqlx::raw_sql;

use super::{
    Connection, Result,
    engine::{JobEndPublisher, delete_expired_host, save_captures, save_hosts, save_jobs},
    unreadable_rows::log_error_once,
};
use crate::model::engine::{Changes, RejectedRows};

/// The inputs of one engine commit.
#[derive(Clone, Copy)]
pub(super) struct Commit<'a> {
    pub changes: &'a Changes,
    pub publisher: &'a dyn JobEndPublisher,
    pub now: Timestamp,
}

/// One kind of statement in the engine's commit, over one of the lists in [`Changes`].
#[derive(Clone, Copy, PartialEq)]
enum CommitStep {
    SaveHosts,
    DeleteExpiredHosts,
    SaveJobs,
    SaveCaptures,
    SaveCapturesWithoutLogs,
    PublishEndedJobs,
}

fn list_steps(changes: &Changes) -> [(CommitStep, Range<usize>); 5] {
    [
        (CommitStep::SaveHosts, 0..changes.hosts.len()),
        (CommitStep::DeleteExpiredHosts, 0..changes.expired_hosts.len()),
        (CommitStep::SaveJobs, 0..changes.jobs.len()),
        (CommitStep::SaveCaptures, 0..changes.captures.len()),
        (CommitStep::PublishEndedJobs, 0..changes.jobs.len()),
    ]
}

/// Fails at the first error.
pub(super) async fn save_all_rows(db: &mut Connection, commit: Commit<'_>) -> Result<()> {
    let none_rejected = RejectedRows::default();
    for (step, range) in list_steps(commit.changes) {
        run_step(db, commit, &none_rejected, step, range).await?;
    }
    Ok(())
}

/// Finds the rejected rows by bisection under savepoints, and saves all others.
pub(super) async fn save_accepted_rows(
    db: &mut Connection,
    commit: Commit<'_>,
) -> Result<RejectedRows> {
    let (changes, mut rejected) = (commit.changes, RejectedRows::default());
    let mut stack = Vec::from_iter(list_steps(changes).into_iter().rev());
    while let Some((step, range)) = stack.pop() {
        raw_sql("SAVEPOINT batch").execute(&mut *db).await?;
        let error = match run_step(db, commit, &rejected, step, range.clone()).await {
            Ok(()) => {
                raw_sql("RELEASE batch").execute(&mut *db).await?;
                continue;
            }
            Err(error) if error.is_row_error() => error,
            Err(error) => return Err(error),
        };
        raw_sql("ROLLBACK TO batch; RELEASE batch").execute(&mut *db).await?;
        if range.len() > 1 {
            let middle = range.start.midpoint(range.end);
            stack.extend([(step, middle..range.end), (step, range.start..middle)]);
            continue;
        }
        let index = range.start;
        let description = match step {
            CommitStep::SaveHosts => {
                rejected.hosts.insert(changes.hosts[index].name.clone());
                format!("the state of host {}", changes.hosts[index].name)
            }
            CommitStep::DeleteExpiredHosts => {
                format!("the removal of host {}", changes.expired_hosts[index].name)
            }
            CommitStep::SaveJobs => {
                let job = changes.jobs[index].id;
                rejected.jobs.insert(job);
                let captures = changes.captures.iter().map(|capture| capture.id);
                rejected.captures.extend(captures.filter(|capture| capture.job == job));
                format!("the state of job {job}")
            }
            CommitStep::SaveCaptures if changes.captures[index].log.is_some() => {
                stack.push((CommitStep::SaveCapturesWithoutLogs, range));
                format!("capture {} with its log", changes.captures[index].id)
            }
            CommitStep::SaveCaptures | CommitStep::SaveCapturesWithoutLogs => {
                rejected.captures.insert(changes.captures[index].id);
                format!("the state of capture {}", changes.captures[index].id)
            }
            CommitStep::PublishEndedJobs => {
                format!("the end event of job {}", changes.jobs[index].id)
            }
        };
        log_error_once(format!("the database rejected {description}: {error}"));
    }
    Ok(rejected)
}

/// Runs `step` for the rows in `range`, except those that depend on a job in `rejected`.
async fn run_step(
    db: &mut Connection,
    Commit { changes, publisher, now }: Commit<'_>,
    rejected: &RejectedRows,
    step: CommitStep,
    range: Range<usize>,
) -> Result<()> {
    match step {
        CommitStep::SaveHosts => save_hosts(db, &changes.hosts[range]).await?,
        CommitStep::DeleteExpiredHosts => {
            for host in &changes.expired_hosts[range] {
                delete_expired_host(db, host, now).await?;
            }
        }
        CommitStep::SaveJobs => save_jobs(db, &changes.jobs[range]).await?,
        CommitStep::SaveCaptures | CommitStep::SaveCapturesWithoutLogs => {
            let mut captures = Vec::from_iter(&changes.captures[range]);
            captures.retain(|capture| !rejected.jobs.contains(&capture.id.job));
            save_captures(db, &captures, step == CommitStep::SaveCaptures).await?;
        }
        CommitStep::PublishEndedJobs => {
            for job in &changes.jobs[range] {
                if job.final_duration.is_some() && !rejected.jobs.contains(&job.id) {
                    publisher.publish_job_end(db, job.id).await?;
                }
            }
        }
    }
    Ok(())
}
