//! Stops captures that the engine cannot stop, because the database does not have their jobs or
//! rejects writes.

use std::collections::{BTreeSet, HashSet};

use fleetcap_protocol::{
    api::{HostFilter, Orphan, Orphans, Role, StopOrphansRequest},
    wire::{QueryKind, QueryResult},
};
use futures_util::future::join_all;

use super::{HostService, catalogs::compute_query_timeout, is_queryable};
use crate::{
    auth::{Principal, Requirement},
    error::Result,
    service::{
        operation::{AuthorizedOperation, Operation},
        text::format_truncated_list,
    },
    store::jobs,
};

impl HostService {
    pub async fn stop_orphans(
        &self,
        principal: &Principal,
        request: StopOrphansRequest,
    ) -> Result<Orphans> {
        let audit_event = principal.new_audit_event("job.stop_orphans", "");
        Operation::new(principal, Requirement::Role(Role::Operator), audit_event)
            .run(&self.store, &self.audit_log, |operation| {
                self.stop_authorized_orphans(operation, principal, request)
            })
            .await
    }

    async fn stop_authorized_orphans(
        &self,
        operation: AuthorizedOperation,
        principal: &Principal,
        request: StopOrphansRequest,
    ) -> Result<Orphans> {
        // The app of an orphan is unknown, so it is in no app scope.
        if principal.require_all_apps().is_err() {
            return Ok(Orphans::default());
        }
        let mut hosts = self.select_host_page(principal, &HostFilter::default()).await?;
        hosts.retain(|host| is_queryable(host, self.clock.now()));
        let (keys, timeout) =
            (hosts.iter().map(|host| host.key.clone()), compute_query_timeout(hosts.len()));
        let list_query = QueryKind::Stop { captures: Vec::new() };
        let mut responses = self.notifier.query_hosts(keys.collect(), list_query, timeout).await;

        let has_captures = |response: &QueryResult| matches!(response, QueryResult::OpenCaptures(captures) if !captures.is_empty());
        // Testing writability takes the write lock, so skip it if there is nothing to stop.
        let is_writable =
            !responses.values().any(has_captures) || operation.begin_write().await.is_ok();
        let (mut orphans, mut stop_queries) = (Orphans::default(), Vec::new());
        let (mut checked_jobs, mut unknown_jobs) = (HashSet::new(), BTreeSet::new());
        for host in hosts {
            let Some(QueryResult::OpenCaptures(mut captures)) = responses.remove(&host.name) else {
                orphans.unresponsive_hosts.push(host.name);
                continue;
            };
            captures.retain(|capture| request.job.is_none_or(|job| job == capture.job));
            for job in captures.iter().map(|capture| capture.job) {
                // The engine cannot stop a job whose row is unreadable either.
                if checked_jobs.insert(job)
                    && !(is_writable && jobs::is_readable(self.store.reader_pool(), job).await?)
                {
                    unknown_jobs.insert(job);
                }
            }
            captures.retain(|capture| unknown_jobs.contains(&capture.job));
            if !captures.is_empty() {
                let to_orphan = |&capture| Orphan { host: host.name.clone(), capture };
                orphans.captures.extend(captures.iter().map(to_orphan));
                stop_queries.push(self.notifier.query_hosts(
                    vec![host.key],
                    QueryKind::Stop { captures },
                    timeout,
                ));
            }
        }
        join_all(stop_queries).await;
        if !is_writable {
            let (name, jobs) = (&principal.actor, format_truncated_list(unknown_jobs));
            tracing::warn!(
                "the database rejects writes, so {name} stopped jobs [{jobs}] unaudited"
            );
        } else if !unknown_jobs.is_empty() {
            let transaction = operation.begin_write().await?;
            operation
                .with_audit_detail(&format_truncated_list(unknown_jobs))
                .commit(transaction, &())
                .await?;
        }
        Ok(orphans)
    }
}
