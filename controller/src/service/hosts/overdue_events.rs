//! Publishes webhook events when a host's APM restore becomes overdue, and when that is resolved.

use std::collections::BTreeSet;

use fleetcap_protocol::{
    api::EventKind,
    model::{HostName, JobId},
};

use super::HostService;
use crate::{
    clock::Clock,
    error::Result,
    outbox::JobEvent,
    store::{Connection, hosts, overdue_alarms},
};

impl HostService {
    /// Publishes each change once, from whichever controller detects it first.
    pub async fn publish_overdue_events(&self) -> Result<()> {
        let publisher = &self.publisher;
        if !(publisher.has_subscribers(EventKind::ApmOverdue)
            || publisher.has_subscribers(EventKind::ApmCleared))
            || list_overdue_changes(&mut self.store.reader_pool().acquire().await?, &self.clock)
                .await?
                .is_empty()
        {
            return Ok(());
        }
        let mut transaction = self.store.begin_write().await?;
        for (job, host, is_overdue) in list_overdue_changes(&mut transaction, &self.clock).await? {
            overdue_alarms::set_overdue_alarm(&mut *transaction, job, &host, is_overdue).await?;
            let event =
                if is_overdue { JobEvent::ApmOverdue(&host) } else { JobEvent::ApmCleared(&host) };
            publisher.publish_job_event(&mut transaction, job, event).await?;
        }
        Ok(transaction.commit().await?)
    }
}

/// Lists the obligations that became overdue (`true`), and the overdue ones that closed (`false`).
async fn list_overdue_changes(
    db: &mut Connection,
    clock: &Clock,
) -> Result<Vec<(JobId, HostName, bool)>> {
    let (published, now) = (overdue_alarms::list_overdue_alarms(&mut *db).await?, clock.now());
    let (mut open_obligations, mut overdue) = (BTreeSet::new(), BTreeSet::new());
    for obligation in hosts::list_obligations(db).await? {
        if obligation.is_overdue(now) {
            overdue.insert((obligation.job, obligation.host.clone()));
        }
        open_obligations.insert((obligation.job, obligation.host));
    }
    let newly_overdue = (&overdue - &published).into_iter().map(|(job, host)| (job, host, true));
    Ok(newly_overdue
        .chain((&published - &open_obligations).into_iter().map(|(job, host)| (job, host, false)))
        .collect())
}
