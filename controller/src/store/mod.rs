//! The database layer: all SQL, written once for SQLite and Postgres.
//!
//! Invariant: write transactions are serialized, on both databases and across controllers. A
//! transaction's reads therefore stay valid until it commits, and no two can deadlock. Keep them
//! short, and never wait for anything but the database inside one.
//! Invariant: a commit is on disk before it returns.
//! Invariant: this module reads no system clock. A caller passes each time that it stores.
//! Invariant: every call has a timeout, because [`Pool`] and [`Connection`] are the only executors.

pub mod alerts;
pub mod artifacts;
pub mod audit;
mod columns;
mod connection;
mod copy;
pub mod engine;
mod error;
pub mod exceptions;
mod group_commit;
pub mod hosts;
pub mod idempotency_keys;
pub mod jobs;
#[cfg(test)]
mod migration_tests;
pub mod outbox;
pub mod overdue_alarms;
pub mod recorders;
mod rejected_rows;
pub mod search;
pub mod tokens;
mod unreadable_rows;
pub mod work_items;

use std::{
    path::Path,
    sync::{Arc, atomic::AtomicBool},
};

use anyhow::{Context, anyhow, bail, ensure};
use fleetcap_protocol::model::{Secret, Timestamp};
use sqlx::{
    Any, SqlSafeStr,
    migrate::{MigrateError, Migration, MigrationType, Migrator},
};

pub use self::{
    columns::{RowExt, to_bigint, to_json},
    connection::{Connection, Pool, Transaction},
    error::{Result, StoreError},
    group_commit::{GroupCommit, NotCommitted},
    unreadable_rows::skip_unreadable_row,
};
use self::{
    connection::{BULK_TIMEOUT, run_with_timeout},
    unreadable_rows::fetch_readable_rows,
};

/// A query executor: the reader pool, or a connection in a transaction.
pub trait Db<'c>: sqlx::Executor<'c, Database = Any> {}

impl<'c, T: sqlx::Executor<'c, Database = Any>> Db<'c> for T {}

/// The file name of the SQLite database in the data directory.
pub const SQLITE_FILE: &str = "record.db";

const MIGRATIONS: &[(&str, &str)] = &[
    ("record", include_str!("../../migrations/0001_record.sql")),
    ("automation", include_str!("../../migrations/0002_automation.sql")),
    ("recorders", include_str!("../../migrations/0003_recorders.sql")),
    ("token ownership", include_str!("../../migrations/0004_token_ownership.sql")),
    ("encryption", include_str!("../../migrations/0005_encryption.sql")),
    ("artifact_versions", include_str!("../../migrations/0006_artifact_versions.sql")),
    ("stop_columns", include_str!("../../migrations/0007_stop_columns.sql")),
    ("recorder_scope", include_str!("../../migrations/0008_recorder_scope.sql")),
];

/// The first key of fleetcap's Postgres advisory locks. The second key is 1 for the write lock,
/// and 2 for the leader lock.
pub const ADVISORY_LOCK_NAMESPACE: i32 = 0x666c_6370;

#[derive(Clone)]
pub struct Store {
    reader_pool: Pool,
    writer_pool: Pool,
    postgres: bool,

    /// Set while this controller runs the engine and its last step failed on a database error.
    pub is_engine_blocked: Arc<AtomicBool>,
}

impl Store {
    /// Opens Postgres if there is a URL, or else SQLite in `data_dir`, and migrates it.
    pub async fn open(database_url: Option<&Secret>, data_dir: &Path) -> anyhow::Result<Self> {
        let store = Self::connect(database_url, data_dir).await?;
        // Check before migrating, so that the previous release can still open a rejected database.
        store.require_utf8().await?;
        store.migrate().await?;
        Ok(store)
    }

    /// Like [`Self::open`], but accepts any encoding, so that a backup can move the data out.
    pub async fn open_for_backup(
        database_url: Option<&Secret>,
        data_dir: &Path,
    ) -> anyhow::Result<Self> {
        let store = Self::connect(database_url, data_dir).await?;
        store.migrate().await?;
        Ok(store)
    }

    /// Returns the pool for queries outside a transaction. They see every commit, and writers do
    /// not block them.
    pub fn reader_pool(&self) -> &Pool {
        &self.reader_pool
    }

    /// Acquires the write lock and begins a transaction. Dropping the transaction rolls it back.
    pub async fn begin_write(&self) -> Result<Transaction> {
        if !self.postgres {
            return self.writer_pool.begin_transaction("BEGIN IMMEDIATE").await;
        }
        let mut transaction = self.writer_pool.begin_transaction("BEGIN").await?;
        let acquire_lock =
            sqlx::query("SELECT 1 FROM pg_advisory_xact_lock($1, 1)").bind(ADVISORY_LOCK_NAMESPACE);
        acquire_lock.execute(&mut *transaction).await?;
        Ok(transaction)
    }

    pub fn is_postgres(&self) -> bool {
        self.postgres
    }

    /// Returns the value of `name` that all controllers share. Stores `default_value` if there is
    /// none, so the first writer wins.
    pub async fn get_or_insert_shared_value(
        &self,
        name: &str,
        default_value: String,
    ) -> Result<String> {
        let mut transaction = self.begin_write().await?;
        let insert = sqlx::query("INSERT INTO shared VALUES ($1, $2) ON CONFLICT DO NOTHING");
        insert.bind(name).bind(default_value).execute(&mut *transaction).await?;
        let value = sqlx::query_scalar("SELECT value FROM shared WHERE name = $1").bind(name);
        let value = value.fetch_one(&mut *transaction).await?;
        transaction.commit().await.map(|()| value)
    }

    /// Reads the database server's clock, which also serves as a connectivity check.
    pub async fn get_database_time(&self) -> Result<Timestamp> {
        let sql = match self.postgres {
            true => "SELECT CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT)",
            false => "SELECT CAST(unixepoch('subsec') * 1000 AS INTEGER)",
        };
        Ok(Timestamp(sqlx::query_scalar(sql).fetch_one(&self.reader_pool).await?))
    }

    pub async fn close(&self) {
        self.reader_pool.close().await;
        self.writer_pool.close().await;
    }

    async fn connect(database_url: Option<&Secret>, data_dir: &Path) -> anyhow::Result<Self> {
        sqlx::any::install_default_drivers();
        match database_url {
            Some(url) => Self::postgres(url).await,
            None => Self::sqlite(&data_dir.join(SQLITE_FILE)).await,
        }
    }

    async fn require_utf8(&self) -> anyhow::Result<()> {
        if !self.postgres {
            return Ok(());
        }
        let encoding = sqlx::query_scalar("SELECT current_setting('server_encoding')");
        let encoding: String = encoding.fetch_one(&self.writer_pool).await?;
        // SQL_ASCII converts nothing, so it stores UTF-8 unchanged.
        ensure!(
            ["UTF8", "SQL_ASCII"].contains(&encoding.as_str()),
            "the database in `database_url` has the encoding {encoding}, and fleetcap requires \
             UTF8; create one with `createdb --encoding=UTF8 --locale=C --template=template0`, \
             and move existing data with `fleetcap controller backup` and `fleetcap controller \
             restore`"
        );
        Ok(())
    }

    async fn sqlite(file: &Path) -> anyhow::Result<Self> {
        const WRITER_SETUP_SQL: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";
        let path = url::Url::from_file_path(std::path::absolute(file)?);
        let path = path.map_err(|()| anyhow!("{} is not a valid database path", file.display()))?;
        // SQLite would create the file world-readable, and its WAL inherits the file's mode.
        if !file.exists() {
            fleetcap_common::setup::write_private_file(file, &[])
                .with_context(|| format!("cannot create {}", file.display()))?;
        }
        let url = format!("sqlite://{}", path.path());
        let writer_pool = Pool::new(&url, 1, WRITER_SETUP_SQL, false)?;
        writer_pool.acquire().await.with_context(|| format!("cannot open {}", file.display()))?;
        Ok(Self {
            writer_pool,
            reader_pool: Pool::new(&url, 4, "PRAGMA busy_timeout = 10000", false)?,
            is_engine_blocked: Arc::default(),
            postgres: false,
        })
    }

    async fn postgres(url: &Secret) -> anyhow::Result<Self> {
        // The server must release the write lock of a frozen or unreachable controller. With
        // `lock_timeout` below the client's timeout, no abandoned session stays queued for a lock.
        const READER_SETUP_SQL: &str = "SET jit = off; SET lock_timeout = '8s'";
        const WRITER_SETUP_SQL: &str = "SET idle_in_transaction_session_timeout = '5s'; SET \
                                        lock_timeout = '8s'; SET tcp_user_timeout = '15s'; SET \
                                        tcp_keepalives_idle = '5s'; SET tcp_keepalives_interval = \
                                        '5s'; SELECT set_config('synchronous_commit', 'on', \
                                        false) WHERE current_setting('synchronous_commit') = 'off'";
        if !["postgres://", "postgresql://"].iter().any(|scheme| url.expose().starts_with(scheme)) {
            bail!("`database_url` must begin with postgres://; omit it to use SQLite");
        }
        let writer_pool =
            Pool::new(url.expose(), 1, WRITER_SETUP_SQL, true).context("in `database_url`")?;
        match writer_pool.acquire().await {
            // sqlx always sends this parameter, and PgBouncer rejects it by default.
            Err(error) if error.to_string().contains("extra_float_digits") => bail!(
                "the pooler in `database_url` rejected the connection ({error}); set \
                 `ignore_startup_parameters = extra_float_digits` in pgbouncer.ini"
            ),
            other => drop(other.context("cannot reach the Postgres database in `database_url`")?),
        }
        Ok(Self {
            writer_pool,
            reader_pool: Pool::new(url.expose(), 8, READER_SETUP_SQL, true)?,
            is_engine_blocked: Arc::default(),
            postgres: true,
        })
    }

    /// On Postgres the migrator holds a lock, so controllers may start at the same time.
    async fn migrate(&self) -> anyhow::Result<()> {
        let migrations = (1..).zip(MIGRATIONS).map(|(version, &(name, sql))| {
            Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
        });
        let migrator = Migrator::with_migrations(migrations.collect());
        let mut connection = self.writer_pool.acquire_detached().await?;
        let migration = async {
            if self.postgres {
                // Another controller may hold the migrator's lock for a whole migration.
                sqlx::raw_sql("SET lock_timeout = 0").execute(&mut connection).await?;
            }
            let result = migrator.run_direct(None, &mut connection, false).await;
            sqlx::Connection::close(connection).await.map(|()| result)
        };
        let result = run_with_timeout(BULK_TIMEOUT, migration).await;
        match result.map_err(MigrateError::Execute).flatten() {
            Err(MigrateError::VersionMissing(_) | MigrateError::VersionMismatch(_)) => bail!(
                "another version of fleetcap wrote this database; run that version, or restore a \
                 backup"
            ),
            other => other.context("cannot migrate the database schema"),
        }
    }
}

/// Updates one row, to test that the database accepts and syncs writes.
pub async fn write_readiness_probe(db: &mut Connection, now: Timestamp) -> Result<()> {
    let upsert = sqlx::query(
        "INSERT INTO shared VALUES ('readiness_probe', $1)
         ON CONFLICT (name) DO UPDATE SET value = excluded.value",
    );
    upsert.bind(now.0.to_string()).execute(db).await?;
    Ok(())
}
