//! Hosts, their recipe catalogs, and their open obligations.

use std::collections::HashSet;

use fleetcap_protocol::{
    model::{ApmStatus, App, Catalog, Digest, HostName, JobId, Labels, Secret, Timestamp},
    wire::{ApmReport, HostInfo, HostKey},
};
use sqlx::{AssertSqlSafe, Row, any::AnyRow, query, query_scalar, raw_sql};

use super::{
    Connection, Db, Result, RowExt, fetch_readable_rows, to_bigint, to_json,
    unreadable_rows::log_error_once,
};
use crate::model::JoinPolicy;

#[derive(Debug, Clone)]
pub struct HostRow {
    pub name: HostName,
    pub key: HostKey,
    /// The worker's labels, overridden by the labels that its join token pinned.
    pub labels: Labels,
    pub enrolled_at: Timestamp,
    pub is_draining: bool,
    pub is_online: bool,
    pub has_conflict: bool,
    pub last_seen: Option<Timestamp>,
    pub info: Option<HostInfo>,
    pub apm: Option<ApmReport>,
}

impl HostRow {
    fn from_row(row: AnyRow) -> sqlx::Result<Self> {
        let name: HostName = row.get_parsed("name")?;
        // The host resends the `profile` and `apm` columns' data with its next heartbeat.
        let mut info: Option<HostInfo> = row.get_json("profile").unwrap_or_default();
        let mut labels = match &mut info {
            Some(info) => std::mem::take(&mut info.labels),
            None => row.get_json("first_labels")?,
        };
        labels.extend(row.get_json::<Labels>("pinned_labels")?);
        Ok(Self {
            key: HostKey::new(name.clone(), Secret::new(row.try_get::<String, _>("secret")?))
                .with_encryption(row.get_bool("encrypted")?),
            name,
            labels,
            enrolled_at: row.get_time("enrolled_at")?,
            is_draining: row.get_bool("draining")?,
            is_online: row.get_bool("online")?,
            has_conflict: row.get_bool("conflict")?,
            last_seen: row.get_optional_time("last_seen")?,
            info,
            apm: row.get_json("apm").unwrap_or_default(),
        })
    }
}

/// Lists all hosts, sorted by name.
pub async fn list_hosts(db: impl Db<'_>) -> Result<Vec<HostRow>> {
    list_by_names(db, &[]).await
}

/// Lists the hosts in `names`, sorted by name. If `names` is empty, lists all hosts.
pub async fn list_by_names(db: impl Db<'_>, names: &[HostName]) -> Result<Vec<HostRow>> {
    let placeholders: Vec<String> = (1..=names.len()).map(|index| format!("${index}")).collect();
    let condition = if names.is_empty() {
        "TRUE".into()
    } else {
        format!("name IN ({})", placeholders.join(", "))
    };
    let select = query(AssertSqlSafe(format!(
        "SELECT name, secret, encrypted, pinned_labels, first_labels, enrolled_at, draining,
                online, conflict, last_seen, profile, apm FROM hosts WHERE {condition}"
    )));
    let select = names.iter().fold(select, |select, name| select.bind(name.as_str()));
    let mut hosts = fetch_readable_rows(db, select, "name", HostRow::from_row).await?;
    // Sort here, because SQLite and Postgres collate text differently.
    hosts.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok(hosts)
}

pub async fn list_offline_hosts(db: impl Db<'_>) -> Result<HashSet<HostName>> {
    let select = query("SELECT name FROM hosts WHERE online = 0");
    Ok(fetch_readable_rows(db, select, "name", |row| row.get_parsed("name"))
        .await?
        .into_iter()
        .collect())
}

pub async fn find_secret(db: impl Db<'_>, host: &HostName) -> Result<Option<Secret>> {
    let select = query_scalar::<_, String>("SELECT secret FROM hosts WHERE name = $1");
    Ok(select.bind(host.as_str()).fetch_optional(db).await?.map(Secret::new))
}

pub async fn list_encrypted(db: impl Db<'_>) -> Result<HashSet<HostName>> {
    let select = query("SELECT name FROM hosts WHERE encrypted = 1");
    Ok(fetch_readable_rows(db, select, "name", |row| row.get_parsed("name"))
        .await?
        .into_iter()
        .collect())
}

pub async fn count_encrypted(db: impl Db<'_>) -> Result<i64> {
    Ok(query_scalar("SELECT COUNT(*) FROM hosts WHERE encrypted = 1").fetch_one(db).await?)
}

pub async fn is_encrypted(db: impl Db<'_>, host: &HostName) -> Result<bool> {
    let select = query("SELECT 1 FROM hosts WHERE name = $1 AND encrypted = 1");
    Ok(select.bind(host.as_str()).fetch_optional(db).await?.is_some())
}

/// Matches the secret too, so that a later enrollment of the same name is not affected.
pub async fn set_encrypted(db: impl Db<'_>, key: &HostKey) -> Result<()> {
    let update = query("UPDATE hosts SET encrypted = 1 WHERE name = $1 AND secret = $2");
    update.bind(key.host().as_str()).bind(key.secret().expose()).execute(db).await?;
    Ok(())
}

/// Returns `false`, and leaves the transaction usable, if the database rejects the host's row.
pub async fn try_set_encrypted(db: &mut Connection, key: &HostKey) -> Result<bool> {
    raw_sql("SAVEPOINT host_flag").execute(&mut *db).await?;
    let is_saved = match set_encrypted(&mut *db, key).await {
        Err(error) if error.is_row_error() => {
            log_error_once(format!(
                "the database rejected the row of host {}: {error}",
                key.host()
            ));
            raw_sql("ROLLBACK TO host_flag").execute(&mut *db).await?;
            false
        }
        result => result.map(|()| true)?,
    };
    raw_sql("RELEASE host_flag").execute(db).await?;
    Ok(is_saved)
}

pub async fn insert_host(
    db: impl Db<'_>,
    key: &HostKey,
    worker_labels: &Labels,
    join_policy: &JoinPolicy,
    enrolled_at: Timestamp,
) -> Result<()> {
    query(
        "INSERT INTO hosts
             (name, secret, pinned_labels, first_labels, forget_after, enrolled_at, encrypted)
         VALUES ($1, $2, $3, $4, $5, $6, $7)",
    )
    .bind(key.host().as_str())
    .bind(key.secret().expose())
    .bind(to_json(&join_policy.labels))
    .bind(to_json(worker_labels))
    .bind(join_policy.remove_after.map(|duration| to_bigint(duration.as_millis())))
    .bind(enrolled_at.0)
    .bind(i64::from(key.is_encrypted()))
    .execute(db)
    .await?;
    Ok(())
}

/// Returns whether the `draining` column changed.
pub async fn set_draining(db: impl Db<'_>, host: &HostName, is_draining: bool) -> Result<bool> {
    let update = query("UPDATE hosts SET draining = $1 WHERE name = $2 AND draining <> $1");
    Ok(update.bind(i64::from(is_draining)).bind(host.as_str()).execute(db).await?.rows_affected()
        > 0)
}

pub async fn delete_host(db: impl Db<'_>, host: &HostName) -> Result<()> {
    query("DELETE FROM hosts WHERE name = $1").bind(host.as_str()).execute(db).await?;
    Ok(())
}

pub async fn find_catalog(db: impl Db<'_>, digest: Digest) -> Result<Option<Catalog>> {
    let select =
        query("SELECT digest, catalog FROM catalogs WHERE digest = $1").bind(digest.to_string());
    Ok(fetch_readable_rows(db, select, "digest", |row| row.get_json("catalog")).await?.pop())
}

pub async fn save_catalog(db: impl Db<'_>, digest: Digest, catalog: &Catalog) -> Result<()> {
    let upsert = query(
        "INSERT INTO catalogs (digest, catalog) VALUES ($1, $2)
         ON CONFLICT (digest) DO UPDATE SET catalog = excluded.catalog",
    );
    upsert.bind(digest.to_string()).bind(to_json(catalog)).execute(db).await?;
    Ok(())
}

pub async fn list_catalog_digests(db: impl Db<'_>) -> Result<Vec<Digest>> {
    let select = query("SELECT digest FROM catalogs");
    fetch_readable_rows(db, select, "digest", |row| row.get_parsed("digest")).await
}

pub async fn delete_catalog(db: impl Db<'_>, digest: Digest) -> Result<()> {
    let delete = query("DELETE FROM catalogs WHERE digest = $1");
    delete.bind(digest.to_string()).execute(db).await?;
    Ok(())
}

/// A capture's open obligation.
#[derive(Debug, Clone)]
pub struct ObligationRow {
    pub host: HostName,
    pub job: JobId,
    capture_index: i64,
    pub app: Option<String>,
    pub due_at: Option<Timestamp>,
    pub apm: ApmStatus,
    pub has_ended: bool,
}

impl ObligationRow {
    pub fn is_overdue(&self, now: Timestamp) -> bool {
        self.due_at.is_some_and(|due| due < now)
    }
}

pub async fn list_obligations(db: impl Db<'_>) -> Result<Vec<ObligationRow>> {
    let select =
        query("SELECT host, job, number, app, apm_due, status FROM captures WHERE obligation = 1");
    fetch_readable_rows(db, select, "job", |row| {
        let status = super::jobs::decode_capture_status(&row);
        Ok(ObligationRow {
            host: row.get_parsed("host")?,
            job: row.get_parsed("job")?,
            capture_index: row.try_get("number")?,
            app: row.get_json::<Option<App>>("app").unwrap_or_default().map(|app| app.name),
            due_at: row.get_optional_time("apm_due")?,
            apm: status.apm,
            has_ended: status.state.has_ended(),
        })
    })
    .await
}

pub async fn waive_obligation(db: &mut Connection, obligation: &ObligationRow) -> Result<()> {
    let update =
        query("UPDATE captures SET obligation = 0, excused = 1 WHERE job = $1 AND number = $2");
    update.bind(obligation.job.to_string()).bind(obligation.capture_index).execute(db).await?;
    Ok(())
}
