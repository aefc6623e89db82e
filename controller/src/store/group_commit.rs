//! Group commit: small concurrent writes share one transaction, and therefore one sync.
//!
//! Invariant: no caller is notified of success before the commit.
//! Invariant: a write that fails is rolled back alone, unless the connection itself has failed.

use futures_util::future::BoxFuture;
use tokio::sync::{mpsc, oneshot};

use super::{Connection, Result, Store};

/// Limits how long the engine waits for the write lock behind a group.
const MAX_WRITES_PER_COMMIT: usize = 256;

type CommitCallback = Box<dyn FnOnce() + Send>;
type PendingWrite =
    Box<dyn FnOnce(&mut Connection) -> BoxFuture<'_, Result<CommitCallback>> + Send>;

#[derive(Debug, thiserror::Error)]
#[error("the database did not commit a write; see the controller's log")]
pub struct NotCommitted;

#[derive(Clone)]
pub struct GroupCommit(mpsc::UnboundedSender<PendingWrite>);

impl GroupCommit {
    pub fn new(store: Store) -> Self {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Some(first_write) = receiver.recv().await {
                if let Err(error) = commit_group(&store, first_write, &mut receiver).await {
                    tracing::error!("cannot write to the database: {error}");
                }
            }
        });
        Self(sender)
    }

    /// Runs `operation` to completion even if the caller is cancelled. Only an SQL error causes a
    /// rollback, so `operation` must do its validation before it changes anything.
    pub async fn submit_write<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut Connection) -> BoxFuture<'_, Result<T>> + Send + 'static,
    ) -> Result<T, NotCommitted> {
        let (result_sender, result_receiver) = oneshot::channel();
        let write: PendingWrite = Box::new(move |db| {
            Box::pin(async move {
                let value = operation(db).await?;
                Ok(Box::new(move || drop(result_sender.send(value))) as CommitCallback)
            })
        });
        self.0.send(write).map_err(|_| NotCommitted)?;
        result_receiver.await.map_err(|_| NotCommitted)
    }
}

async fn commit_group(
    store: &Store,
    first_write: PendingWrite,
    receiver: &mut mpsc::UnboundedReceiver<PendingWrite>,
) -> Result<()> {
    // If the database is unavailable, fail all writes that were queued during this attempt.
    let mut transaction =
        store.begin_write().await.inspect_err(|_| while receiver.try_recv().is_ok() {})?;
    let mut callbacks = vec![first_write(&mut transaction).await?];
    let mut write_count = 1;
    while write_count < MAX_WRITES_PER_COMMIT
        && let Ok(next_write) = receiver.try_recv()
    {
        // `ROLLBACK TO` uses the newest savepoint of that name, and the commit releases them all.
        sqlx::raw_sql("SAVEPOINT grouped_write").execute(&mut *transaction).await?;
        match next_write(&mut transaction).await {
            Ok(on_commit) => callbacks.push(on_commit),
            Err(error) => {
                tracing::error!("the database rejected a write: {error}");
                sqlx::raw_sql("ROLLBACK TO grouped_write").execute(&mut *transaction).await?;
            }
        }
        write_count += 1;
    }
    transaction.commit().await?;
    callbacks.into_iter().for_each(|callback| callback());
    Ok(())
}
