//! The audit log. An entry commits in the same transaction as the change that it describes.

use fleetcap_protocol::{
    api::{AuditEntry, AuditFilter},
    model::{JobId, Timestamp},
    text::{sanitize_text, truncate_text},
};
use sqlx::{AssertSqlSafe, Row, any::AnyRow, query};

use super::{Connection, Db, Result, RowExt};

const MAX_DETAIL_BYTES: usize = 16 << 10;

/// An action that an actor performed or attempted.
#[derive(Debug, Clone)]
pub struct AuditEvent {
    pub actor: String,
    pub action: String,
    pub job: Option<JobId>,
    pub detail: String,
    pub is_denied: bool,
}

impl AuditEvent {
    pub fn new(
        actor: impl Into<String>,
        action: impl Into<String>,
        detail: impl Into<String>,
    ) -> Self {
        Self {
            actor: actor.into(),
            action: action.into(),
            job: None,
            detail: detail.into(),
            is_denied: false,
        }
    }

    pub fn with_job(self, job: JobId) -> Self {
        Self { job: Some(job), ..self }
    }

    /// Returns a copy with `extra_detail` appended to `detail`.
    pub fn with_detail(&self, extra_detail: &str) -> Self {
        let separator = if self.detail.is_empty() { "" } else { "; " };
        Self { detail: format!("{}{separator}{extra_detail}", self.detail), ..self.clone() }
    }
}

/// Appends `event`. Requires a write transaction, whose lock makes the next ID unique.
pub async fn append_event(db: &mut Connection, event: &AuditEvent, now: Timestamp) -> Result<()> {
    query(
        "INSERT INTO audit (id, at, actor, action, job, detail, refused)
         VALUES ((SELECT COALESCE(MAX(id), 0) + 1 FROM audit), $1, $2, $3, $4, $5, $6)",
    )
    .bind(now.0)
    .bind(&event.actor)
    .bind(&event.action)
    .bind(event.job.map(|job| job.to_string()))
    // Store a single line, so that `detail` cannot forge another entry.
    .bind(sanitize_text(&truncate_text(&event.detail, MAX_DETAIL_BYTES)).replace('\n', " "))
    .bind(i64::from(event.is_denied))
    .execute(db)
    .await?;
    Ok(())
}

/// Lists up to `limit` matching entries with an ID below `before_id`, newest first.
pub async fn list_entries(
    db: impl Db<'_>,
    AuditFilter { job, actor, action, .. }: &AuditFilter,
    before_id: i64,
    limit: u32,
) -> Result<Vec<AuditEntry>> {
    // The surrounding dots restrict matches to whole components of the action.
    const DELIMITED_ACTION: &str = "('.' || action || '.')";
    let action = action.as_deref().unwrap_or_default().trim().trim_matches(['.', '*']);
    let job_condition = if job.is_some() { "job = $1" } else { "$1 = ''" };
    let actor_condition = if actor.is_some() { "actor = $2" } else { "$2 = ''" };
    Ok(query(AssertSqlSafe(format!(
        "SELECT * FROM audit WHERE {job_condition} AND {actor_condition} AND id < $3
             AND ($5 = '..' OR replace({DELIMITED_ACTION}, $5, '') <> {DELIMITED_ACTION})
         ORDER BY id DESC LIMIT $4"
    )))
    .bind(job.map(|job| job.to_string()).unwrap_or_default())
    .bind(sanitize_text(actor.as_deref().unwrap_or_default()))
    .bind(before_id)
    .bind(i64::from(limit))
    .bind(sanitize_text(&format!(".{}.", action.to_lowercase())))
    .try_map(|row: AnyRow| {
        Ok(AuditEntry {
            id: row.get_u64("id")?.to_string(),
            at: row.get_time("at")?,
            actor: row.try_get("actor")?,
            action: row.try_get("action")?,
            job: row.try_get::<Option<&str>, _>("job")?.and_then(|job| job.parse().ok()),
            detail: row.try_get("detail")?,
            is_denied: row.get_bool("refused")?,
        })
    })
    .fetch_all(db)
    .await?)
}
