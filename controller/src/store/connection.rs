//! Database connections on which every call has a timeout.
//!
//! sqlx has no client-side timeout, and a server-side timeout cannot end a call on a half-open
//! connection. A connection that times out is closed, and the pool opens a new one.

use std::{
    io,
    ops::{Deref, DerefMut},
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use sqlx::{
    Any, AnyConnection, AnyPool, Connection as _, Either, Execute, Executor, Result, SqlStr,
    any::{AnyPoolOptions, AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo},
    pool::PoolConnection,
};

/// The timeout for a statement's result, or for its next row.
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout for migrations, backups and restores, whose statements process whole tables.
pub(super) const BULK_TIMEOUT: Duration = Duration::from_secs(900);
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(15);
/// The timeout for the ping that tests an idle connection before it is used.
const PING_TIMEOUT: Duration = Duration::from_secs(3);
/// The timeout for the rollback and the ping that precede a connection's return to the pool.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

type ResultStream<'e> = BoxStream<'e, Result<Either<AnyQueryResult, AnyRow>>>;

pub(super) async fn run_with_timeout<T>(
    timeout: Duration,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(timeout, call).await.map_err(|_| make_timeout_error(timeout))?
}

fn make_timeout_error(timeout: Duration) -> sqlx::Error {
    let message = format!("no response within the timeout of {timeout:?}");
    io::Error::new(io::ErrorKind::TimedOut, message).into()
}

#[derive(Debug, Clone)]
pub struct Pool(AnyPool);

impl Pool {
    /// `setup_sql` runs on each new connection. Only a remote connection can break while idle.
    pub(super) fn new(
        url: &str,
        max_connections: u32,
        setup_sql: &'static str,
        is_remote: bool,
    ) -> Result<Self> {
        let options = AnyPoolOptions::new()
            .max_connections(max_connections)
            .max_lifetime(None)
            .acquire_timeout(ACQUIRE_TIMEOUT)
            // Otherwise sqlx logs a line for each request that waited under load.
            .acquire_slow_threshold(ACQUIRE_TIMEOUT)
            // The built-in ping would spend all of `ACQUIRE_TIMEOUT` on one half-open connection.
            .test_before_acquire(false)
            .after_connect(move |connection, _| {
                async move { sqlx::raw_sql(setup_sql).execute(connection).await.map(drop) }.boxed()
            });
        let options = match is_remote {
            true => options.before_acquire(|connection, _| {
                run_with_timeout(PING_TIMEOUT, connection.ping())
                    .map(|result| result.map(|()| true))
                    .boxed()
            }),
            false => options.idle_timeout(None),
        };
        options.connect_lazy(url).map(Self)
    }

    pub async fn acquire(&self) -> super::Result<Connection> {
        Ok(self.acquire_connection().await?)
    }

    async fn acquire_connection(&self) -> Result<Connection> {
        let inner = Some(self.0.acquire().await?);
        Ok(Connection {
            inner,
            timeout: QUERY_TIMEOUT,
            has_timed_out: false,
            in_transaction: false,
        })
    }

    /// Acquires a connection that never returns to the pool. The caller must apply timeouts to it.
    pub(super) async fn acquire_detached(&self) -> Result<AnyConnection> {
        Ok(self.0.acquire().await?.detach())
    }

    pub(super) async fn begin_transaction(
        &self,
        begin_sql: &'static str,
    ) -> super::Result<Transaction> {
        let mut connection = self.acquire_connection().await?;
        // Set first, so that a cancelled `BEGIN` is rolled back too.
        connection.in_transaction = true;
        sqlx::raw_sql(begin_sql).execute(&mut connection).await?;
        Ok(Transaction(connection))
    }

    pub(super) async fn close(&self) {
        let _ = tokio::time::timeout(RELEASE_TIMEOUT, self.0.close()).await;
    }
}

#[derive(Debug)]
pub struct Connection {
    /// `None` only during `drop`.
    inner: Option<PoolConnection<Any>>,
    timeout: Duration,
    has_timed_out: bool,
    in_transaction: bool,
}

impl Connection {
    pub(super) fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Runs `call` with the connection's timeout. Fails immediately if an earlier call timed out.
    async fn run_call<'c, T>(
        &'c mut self,
        call: impl FnOnce(&'c mut AnyConnection) -> BoxFuture<'c, Result<T>>,
    ) -> Result<T> {
        if !self.has_timed_out
            && let Some(inner) = &mut self.inner
            && let Ok(result) = tokio::time::timeout(self.timeout, call(inner)).await
        {
            return result;
        }
        self.has_timed_out = true;
        Err(make_timeout_error(self.timeout))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let Some(mut inner) = self.inner.take() else { return };
        if self.has_timed_out {
            return drop(inner.detach());
        }
        let in_transaction = self.in_transaction;
        tokio::spawn(async move {
            if in_transaction {
                let rollback = sqlx::raw_sql("ROLLBACK").execute(&mut *inner);
                if run_with_timeout(RELEASE_TIMEOUT, rollback).await.is_err() {
                    return drop(inner.detach());
                }
            }
            // sqlx pings here with no timeout. Cancelling it closes the connection.
            let _ = tokio::time::timeout(RELEASE_TIMEOUT, inner.return_to_pool()).await;
        });
    }
}

/// A transaction that is rolled back if it is dropped without a commit.
#[derive(Debug)]
pub struct Transaction(Connection);

impl Transaction {
    /// After a timeout, the transaction may or may not have committed.
    pub async fn commit(mut self) -> super::Result<()> {
        sqlx::raw_sql("COMMIT").execute(&mut self.0).await?;
        self.0.in_transaction = false;
        Ok(())
    }
}

impl Deref for Transaction {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.0
    }
}

impl<'c> Executor<'c> for &'c mut Connection {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> ResultStream<'e>
    where
        'c: 'e,
        E: 'q + Execute<'q, Any>,
    {
        let (timeout, has_timed_out) = (self.timeout, &mut self.has_timed_out);
        let Some(inner) = self.inner.as_deref_mut().filter(|_| !*has_timed_out) else {
            return stream::iter([Err(make_timeout_error(timeout))]).boxed();
        };
        let state = (inner.fetch_many(query), has_timed_out);
        let results = stream::unfold(state, move |(mut results, has_timed_out)| async move {
            if *has_timed_out {
                return None;
            }
            let next = tokio::time::timeout(timeout, results.next()).await;
            *has_timed_out = next.is_err();
            let next = next.unwrap_or_else(|_| Some(Err(make_timeout_error(timeout))))?;
            Some((next, (results, has_timed_out)))
        });
        results.fuse().boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, Result<Option<AnyRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Any>,
    {
        Connection::run_call(self, |inner| inner.fetch_optional(query)).boxed()
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [AnyTypeInfo],
    ) -> BoxFuture<'e, Result<AnyStatement>>
    where
        'c: 'e,
    {
        Connection::run_call(self, |inner| inner.prepare_with(sql, parameters)).boxed()
    }
}

impl<'p> Executor<'p> for &'p Pool {
    type Database = Any;

    /// Buffers the results, so that a slow consumer holds no connection.
    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> ResultStream<'e>
    where
        'p: 'e,
        E: 'q + Execute<'q, Any>,
    {
        let results = async move {
            match self.acquire_connection().await {
                Ok(mut connection) => connection.fetch_many(query).collect().await,
                Err(error) => vec![Err(error)],
            }
        };
        results.map(stream::iter).flatten_stream().boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, Result<Option<AnyRow>>>
    where
        'p: 'e,
        E: 'q + Execute<'q, Any>,
    {
        async move { self.acquire_connection().await?.fetch_optional(query).await }.boxed()
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [AnyTypeInfo],
    ) -> BoxFuture<'e, Result<AnyStatement>>
    where
        'p: 'e,
    {
        async move { self.acquire_connection().await?.prepare_with(sql, parameters).await }.boxed()
    }
}
