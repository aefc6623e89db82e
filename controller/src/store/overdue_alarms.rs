//! The obligations for which an `apm.overdue` event has been published.

use std::collections::BTreeSet;

use fleetcap_protocol::model::{HostName, JobId};
use sqlx::{any::AnyRow, query};

use super::{Db, Result, RowExt};

/// Lists the obligations that have been published as overdue, and not yet as cleared.
pub async fn list_overdue_alarms(db: impl Db<'_>) -> Result<BTreeSet<(JobId, HostName)>> {
    let select = query("SELECT job, host FROM alarms");
    let select =
        select.try_map(|row: AnyRow| Ok((row.get_parsed("job")?, row.get_parsed("host")?)));
    Ok(select.fetch_all(db).await?.into_iter().collect())
}

pub async fn set_overdue_alarm(
    db: impl Db<'_>,
    job: JobId,
    host: &HostName,
    is_raised: bool,
) -> Result<()> {
    let sql = match is_raised {
        true => "INSERT INTO alarms (job, host) VALUES ($1, $2)",
        false => "DELETE FROM alarms WHERE job = $1 AND host = $2",
    };
    query(sql).bind(job.to_string()).bind(host.as_str()).execute(db).await?;
    Ok(())
}
