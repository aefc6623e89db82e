//! The sequence of a request that changes the database: authorization, the idempotency lookup, the
//! transaction with its audit event, and the audit of a denial.
//!
//! Invariant: every write that a caller requests, and every audited write, is an [`Operation`].
//! Only background tasks begin their own transactions, to store their progress.

use fleetcap_protocol::model::JobId;
use futures_util::future::BoxFuture;
use serde::{Serialize, de::DeserializeOwned};

use super::idempotency::IdempotentRequest;
use crate::{
    auth::{AuditLog, Principal, Requirement},
    clock::Clock,
    error::Result,
    store::{
        self, Connection, Db, GroupCommit, Store, Transaction,
        audit::{self, AuditEvent},
    },
};

pub struct Operation<'a> {
    authorization: Option<(&'a Principal, Requirement)>,
    audit_event: AuditEvent,
    idempotent_request: IdempotentRequest,
}

/// An [`Operation`] whose requirement is met. Only [`Operation::run`] creates one.
pub struct AuthorizedOperation {
    store: Store,
    clock: Clock,
    audit_event: AuditEvent,
    idempotent_request: IdempotentRequest,
}

impl<'a> Operation<'a> {
    pub fn new(
        principal: &'a Principal,
        requirement: Requirement,
        audit_event: AuditEvent,
    ) -> Self {
        Self {
            authorization: Some((principal, requirement)),
            ..Self::without_requirement(audit_event)
        }
    }

    /// Creates an operation that needs no role: that of a host, a join token, a sign-in or the
    /// controller. The caller has verified the credential, or the body does.
    pub fn without_requirement(audit_event: AuditEvent) -> Self {
        Self { authorization: None, audit_event, idempotent_request: IdempotentRequest::default() }
    }

    /// Binds `key` to `request`, and to the action and the job of the audit event.
    pub fn with_idempotency_key(self, key: Option<&str>, request: &impl Serialize) -> Self {
        let (principal, _) = self.authorization.expect("an idempotency key belongs to a principal");
        let idempotent_request = IdempotentRequest::new(principal, key, &self.audit_event, request);
        Self { idempotent_request, ..self }
    }

    /// Checks the requirement, and then runs `body`. A rejection by either is audited as a denial,
    /// after `body` has released its transaction.
    pub async fn run<T, F: Future<Output = Result<T>>>(
        self,
        store: &Store,
        audit_log: &AuditLog,
        body: impl FnOnce(AuthorizedOperation) -> F,
    ) -> Result<T> {
        let Self { authorization, audit_event, idempotent_request } = self;
        let authorization =
            authorization.map_or(Ok(()), |(principal, requirement)| principal.require(requirement));
        let result = match authorization {
            Ok(()) => {
                let (store, audit_event) = (store.clone(), audit_event.clone());
                let clock = audit_log.clock().clone();
                body(AuthorizedOperation { store, clock, audit_event, idempotent_request }).await
            }
            Err(error) => Err(error),
        };
        audit_log.audit_if_denied(&audit_event, result).await
    }
}

impl AuthorizedOperation {
    pub async fn begin_write(&self) -> Result<Transaction> {
        Ok(self.store.begin_write().await?)
    }

    /// Returns the response that an earlier request with the same idempotency key committed.
    pub async fn load_response<T: DeserializeOwned>(&self, db: impl Db<'_>) -> Result<Option<T>> {
        self.idempotent_request.load_response(db).await
    }

    /// Extends the audit event of a success. The audit event of a denial is unaffected.
    pub fn with_audit_detail(self, detail: &str) -> Self {
        Self { audit_event: self.audit_event.with_detail(detail), ..self }
    }

    /// Sets the job in the audit event of a success.
    pub fn with_audit_job(self, job: JobId) -> Self {
        Self { audit_event: self.audit_event.with_job(job), ..self }
    }

    /// Commits `transaction` with the audit event, and with `response` if there is an idempotency key.
    pub async fn commit(self, transaction: Transaction, response: &impl Serialize) -> Result<()> {
        let audit_events = [self.audit_event.clone()];
        self.commit_with_events(transaction, response, &audit_events).await
    }

    /// Like [`Self::commit`], but writes `audit_events` instead of the operation's own event.
    pub async fn commit_with_events(
        self,
        mut transaction: Transaction,
        response: &impl Serialize,
        audit_events: &[AuditEvent],
    ) -> Result<()> {
        let now = self.clock.now();
        self.idempotent_request.save_response(&mut *transaction, response, now).await?;
        for audit_event in audit_events {
            audit::append_event(&mut transaction, audit_event, now).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// Commits a change that is too frequent or too minor for the audit trail, such as an alert.
    pub async fn commit_unaudited(&self, transaction: Transaction) -> Result<()> {
        Ok(transaction.commit().await?)
    }

    /// Runs `write` in a transaction that concurrent requests share. The audit event commits with
    /// it if `write` returns `true`. `write` must reject the request before it changes anything.
    pub async fn commit_in_group(
        self,
        group_commit: &GroupCommit,
        write: impl FnOnce(&mut Connection) -> BoxFuture<'_, store::Result<Result<bool>>>
        + Send
        + 'static,
    ) -> Result<()> {
        let Self { clock, audit_event, .. } = self;
        group_commit
            .submit_write(move |db| {
                Box::pin(async move {
                    let outcome = write(db).await?;
                    if matches!(outcome, Ok(true)) {
                        audit::append_event(db, &audit_event, clock.now()).await?;
                    }
                    Ok(outcome.map(drop))
                })
            })
            .await?
    }
}
