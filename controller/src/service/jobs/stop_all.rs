//! Stops every job that a token may stop, including those that the database does not have.
//!
//! Invariant: an error does not end the operation, so that it leaves no other job running.

use std::collections::BTreeSet;

use fleetcap_protocol::{
    api::{
        Action, HostFilter, JobFilter, Role, StopAllResult, StopOrphansRequest, UnconfirmedStop,
    },
    model::JobId,
};
use futures_util::future::join_all;

use super::JobService;
use crate::{
    auth::{Principal, Requirement},
    error::{Error, ErrorKind, Result},
    model::JobRef,
};

const PAGE_SIZE: u32 = 1000;

impl JobService {
    pub async fn stop_all_jobs(&self, principal: &Principal) -> Result<StopAllResult> {
        let requirement = Requirement::Role(Role::Operator);
        self.audit_log.authorize_read(principal, requirement, "job.stop").await?;
        let mut errors = Vec::new();
        let ids = self.list_active_job_ids(principal).await;
        let mut ids = unwrap_or_record(ids, &mut errors);
        // A scoped token cannot list a job that exceeds its scope, even if that job has disabled
        // APM on hosts within the scope.
        let hosts = self.hosts.list_apm_states(principal, HostFilter::default()).await;
        let hosts = unwrap_or_record(hosts, &mut errors);
        ids.extend(hosts.iter().flat_map(|host| &host.switches).filter_map(|switch| switch.job));

        // Concurrently, so that a database that rejects writes costs only one timeout.
        let stop_job = |id| async move {
            (id, self.apply_action(principal, &JobRef::Id(id), Action::Stop, None).await)
        };
        let (mut stopped, mut unknown_jobs) = (Vec::new(), BTreeSet::new());
        let (results, orphans) = tokio::join!(
            join_all(ids.into_iter().map(stop_job)),
            self.hosts.stop_orphans(principal, StopOrphansRequest::default()),
        );
        for (id, result) in results {
            match result {
                Ok(_) => stopped.push(id),
                Err(Error::Rejected(ErrorKind::NotFound, _)) => {
                    unknown_jobs.insert(id);
                }
                Err(error) => errors.push(format!("cannot stop job {id}: {error}")),
            }
        }

        let orphans = unwrap_or_record(orphans, &mut errors);
        let unconfirmed = hosts
            .into_iter()
            .filter(|host| !host.online || orphans.unresponsive_hosts.contains(&host.host))
            .filter_map(|host| {
                let mut holders = host.switches.iter().filter_map(|switch| switch.job);
                let job = holders.find(|job| unknown_jobs.contains(job))?;
                Some(UnconfirmedStop { job, host: host.host })
            })
            .collect();
        Ok(StopAllResult { stopped, orphans, unconfirmed, errors })
    }

    async fn list_active_job_ids(&self, principal: &Principal) -> Result<BTreeSet<JobId>> {
        let mut filter = JobFilter { active: true, limit: Some(PAGE_SIZE), ..JobFilter::default() };
        let mut ids = BTreeSet::new();
        loop {
            let page = self.list_jobs(principal, filter.clone()).await?;
            ids.extend(page.iter().map(|job| job.id));
            if page.len() < PAGE_SIZE as usize {
                return Ok(ids);
            }
            filter.before = page.last().map(|job| job.id);
        }
    }
}

/// Returns the value of `result`, or adds its error to `errors` and returns the default.
fn unwrap_or_record<T: Default>(result: Result<T>, errors: &mut Vec<String>) -> T {
    result.map_err(|error| errors.push(error.to_string())).unwrap_or_default()
}
