//! Writes the audit events that have no transaction of their own: denials and reads.

use std::time::{Duration, Instant};

use fleetcap_protocol::{api::Role, text::truncate_text};

use super::{policy::Requirement, principal::Principal};
use crate::{
    clock::Clock,
    error::{Error, ErrorKind, Result},
    rate_limit::RateLimit,
    store::{
        GroupCommit,
        audit::{self, AuditEvent},
    },
};

pub struct AuditLog {
    clock: Clock,
    group_commit: GroupCommit,
    /// Limits how often each actor's rejected requests are written to the audit trail.
    denial_audit_rate_limit: RateLimit,
}

impl AuditLog {
    pub fn new(group_commit: GroupCommit, clock: Clock) -> Self {
        Self {
            clock,
            group_commit,
            denial_audit_rate_limit: RateLimit::new(Duration::from_secs(10), 100),
        }
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// Checks `requirement` for a request that changes nothing, and audits a denial as `action`.
    pub async fn authorize_read(
        &self,
        principal: &Principal,
        requirement: Requirement,
        action: &str,
    ) -> Result<()> {
        self.audit_if_denied(&principal.new_audit_event(action, ""), principal.require(requirement))
            .await
    }

    pub async fn require_viewer(&self, principal: &Principal) -> Result<()> {
        self.authorize_read(principal, Requirement::Role(Role::Viewer), "read").await
    }

    /// Returns `result`, after writing it to the audit trail if it is a rejection of the caller.
    /// Rejections above the rate limit are only counted, so that a flood cannot fill the database.
    pub async fn audit_if_denied<T>(
        &self,
        audit_event: &AuditEvent,
        result: Result<T>,
    ) -> Result<T> {
        if let Err(Error::Rejected(kind, problem)) = &result
            && !matches!(
                kind,
                ErrorKind::Busy
                    | ErrorKind::Unavailable
                    | ErrorKind::InsufficientStorage
                    | ErrorKind::Internal
            )
            && let Some(suppressed_count) =
                self.denial_audit_rate_limit.try_acquire(&audit_event.actor, Instant::now())
        {
            let mut audit_event = AuditEvent {
                is_denied: true,
                detail: truncate_text(&audit_event.detail, 1000),
                ..audit_event.clone()
            };
            audit_event = audit_event.with_detail(&truncate_text(&problem.error, 1000));
            if suppressed_count > 0 {
                audit_event = audit_event.with_detail(&format!(
                    "{suppressed_count} earlier denials were suppressed by the rate limit"
                ));
            }
            // A failed audit write is logged, and the caller still gets the original error.
            let _ = self.write_audit_event(audit_event).await;
        }
        result
    }

    /// Writes the audit event of an operation that makes no other database change.
    pub async fn write_audit_event(&self, audit_event: AuditEvent) -> Result<()> {
        let now = self.clock.now();
        Ok(self
            .group_commit
            .submit_write(move |db| {
                Box::pin(async move { audit::append_event(db, &audit_event, now).await })
            })
            .await?)
    }
}
