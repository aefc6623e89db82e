//! Work items: the job or alert that each one is for, and its sync state with the tracker.

use std::{collections::BTreeSet, fmt};

use fleetcap_protocol::{
    api::{WorkItem, WorkItemRequest, WorkItemState},
    model::{AlertId, Digest, JobId, Timestamp},
};
use serde::{Deserialize, Serialize};
use sqlx::{any::AnyRow, query, query_as};

use super::{Db, Result, RowExt, to_json};
use crate::model::Permissions;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Subject {
    Job(JobId),
    Alert(AlertId),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Job(id) => id.fmt(f),
            Self::Alert(id) => id.fmt(f),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WorkItemRow {
    pub subject: Subject,
    pub item: WorkItem,
    pub assignment: WorkItemRequest,
    /// The assigning token's permissions. The tracker receives only data that they allow reading.
    #[serde(rename = "access")]
    pub permissions: Permissions,
    /// The assigning token, or `None` for a trigger. Updates stop when it is revoked or expires.
    pub token_digest: Option<Digest>,
    /// The keys of the sections in a create request whose outcome is unknown.
    #[serde(rename = "in_doubt")]
    pub unconfirmed_keys: Option<Vec<String>>,
    /// The keys of the sections that the tracker has received.
    #[serde(rename = "told")]
    pub synced_keys: BTreeSet<String>,
    /// The last time at which the tracker had all sections.
    #[serde(rename = "caught_up_at")]
    pub synced_at: Option<Timestamp>,
}

impl WorkItemRow {
    pub fn is_synced_by(&self, tracker: &str) -> bool {
        self.item.tracker == tracker && self.item.state != WorkItemState::Failed
    }
}

pub async fn find_work_item(db: impl Db<'_>, subject: &str) -> Result<Option<WorkItemRow>> {
    let select = query("SELECT content FROM work_items WHERE subject = $1").bind(subject);
    Ok(select.try_map(|row: AnyRow| row.get_json("content")).fetch_optional(db).await?)
}

pub async fn upsert_work_item(db: impl Db<'_>, row: &WorkItemRow) -> Result<()> {
    let upsert = query(
        "INSERT INTO work_items (subject, tracker, content) VALUES ($1, $2, $3)
         ON CONFLICT (subject) DO UPDATE SET tracker = excluded.tracker, content = excluded.content",
    );
    let upsert = upsert.bind(row.subject.to_string()).bind(&row.item.tracker);
    upsert.bind(to_json(row)).execute(db).await?;
    Ok(())
}

/// Lists the subject and the tracker of the work items for `job` and for its alert.
pub async fn list_for_job(db: impl Db<'_>, job: JobId) -> Result<Vec<(String, String)>> {
    let select = query_as(
        "SELECT subject, tracker FROM work_items
         WHERE subject IN ($1, (SELECT alert FROM jobs WHERE id = $1))",
    );
    Ok(select.bind(job.to_string()).fetch_all(db).await?)
}
