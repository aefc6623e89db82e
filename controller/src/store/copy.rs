//! Copies a whole database into an empty one, between any two backends.

use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, Column, Row, ValueRef, any::AnyRow, query};

use super::{BULK_TIMEOUT, Connection, Result, RowExt, Store, Transaction, to_json};

const RESTORE_WARNING: &str = "the database was restored from a backup that was taken during this \
                               job, so later results and files may be missing, and a capture \
                               shown as not started may have run";

/// The tables to copy, in dependency order: each follows the tables that it references.
const TABLES: &[&str] = &[
    "shared",
    "recorders",
    "tokens",
    "hosts",
    "catalogs",
    "jobs",
    "scopes",
    "marks",
    "captures",
    "artifacts",
    "audit",
    "outcomes",
    "alerts",
    "firings",
    "work_items",
    "outbox",
    "alarms",
];

impl Store {
    /// Begins a read transaction with a consistent snapshot, which does not block writers.
    pub async fn begin_snapshot(&self) -> Result<Transaction> {
        let begin_sql =
            if self.postgres { "BEGIN ISOLATION LEVEL REPEATABLE READ" } else { "BEGIN" };
        let mut transaction = self.reader_pool.begin_transaction(begin_sql).await?;
        transaction.set_timeout(BULK_TIMEOUT);
        Ok(transaction)
    }

    /// Returns whether no controller has ever started on this database.
    pub async fn is_uninitialized(&self) -> Result<bool> {
        Ok(query("SELECT 1 FROM tokens LIMIT 1").fetch_optional(&self.reader_pool).await?.is_none())
    }

    /// Copies all rows of `snapshot` in one transaction.
    ///
    /// A job that was running at the time of the snapshot may have progressed since. The job is
    /// stopped with a revision higher than any that its hosts can have seen, so that none of its
    /// captures can start twice.
    pub async fn copy_from(&self, snapshot: &mut Connection) -> Result<()> {
        let mut transaction = self.begin_write().await?;
        transaction.set_timeout(BULK_TIMEOUT);
        for &table in TABLES {
            let mut rows =
                query(AssertSqlSafe(format!("SELECT * FROM {table}"))).fetch(&mut *snapshot);
            while let Some(row) = rows.try_next().await? {
                insert_row(&mut transaction, table, &row).await?;
            }
        }
        let stop_sql =
            "UPDATE jobs SET stopped = 1, revision = revision + 1000000 WHERE ended_at IS NULL";
        query(stop_sql).execute(&mut *transaction).await?;
        let active_jobs = query("SELECT id, warnings FROM jobs WHERE ended_at IS NULL");
        for row in active_jobs.fetch_all(&mut *transaction).await? {
            let mut warnings: Vec<String> = row.get_json("warnings")?;
            // A backup is itself a copy, so a restore finds the warning already there.
            warnings.retain(|warning| warning != RESTORE_WARNING);
            warnings.push(RESTORE_WARNING.to_owned());
            let update =
                query("UPDATE jobs SET warnings = $1 WHERE id = $2").bind(to_json(&warnings));
            update.bind(row.try_get::<String, _>("id")?).execute(&mut *transaction).await?;
        }
        transaction.commit().await
    }
}

/// Inserts `row` into `table`. NULL columns are omitted, because Postgres requires typed NULLs.
async fn insert_row(db: &mut Connection, table: &str, row: &AnyRow) -> Result<()> {
    let is_not_null = |name: &&str| row.try_get_raw(*name).is_ok_and(|value| !value.is_null());
    let column_names: Vec<&str> =
        row.columns().iter().map(Column::name).filter(is_not_null).collect();
    let placeholders: Vec<String> =
        (1..=column_names.len()).map(|index| format!("${index}")).collect();
    let sql = format!(
        "INSERT INTO {table} ({}) VALUES ({})",
        column_names.join(", "),
        placeholders.join(", ")
    );
    let mut insert = query(AssertSqlSafe(sql));
    for name in column_names {
        insert = match row.try_get::<i64, _>(name) {
            Ok(number) => insert.bind(number),
            Err(_) => insert.bind(row.try_get::<&str, _>(name)?),
        };
    }
    insert.execute(db).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_table_is_copied() {
        let lines = super::super::MIGRATIONS.iter().flat_map(|(_, sql)| sql.lines());
        for table in lines.filter_map(|line| line.strip_prefix("CREATE TABLE ")?.split(' ').next())
        {
            // The leader's term is specific to one database, so it is not copied.
            assert!(super::TABLES.contains(&table) || table == "leader", "{table}");
        }
    }
}
