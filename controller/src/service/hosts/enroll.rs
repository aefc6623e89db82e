//! Enrolls hosts.

use fleetcap_protocol::{
    api::{Enrollment, QueueConfig},
    model::{Secret, Timestamp, validate_labels},
    wire::HostKey,
};

use super::HostService;
use crate::{
    auth::{AuthenticatedHost, Credential, validate_token},
    error::{Error, ErrorKind, Result, bail_with},
    model::{Actor, JoinPolicy},
    service::operation::Operation,
    store::{
        Connection,
        audit::AuditEvent,
        hosts,
        tokens::{self},
        {self},
    },
};

impl HostService {
    pub async fn enroll_host(
        &self,
        credential: Credential,
        enrollment: Enrollment,
    ) -> Result<QueueConfig> {
        let Credential { bearer, peer_address, .. } = credential;
        let join_secret = bearer.unwrap_or_else(|| Secret::new(""));
        let name = enrollment.name.clone();
        let token =
            tokens::find_by_secret::<JoinPolicy>(self.store.reader_pool(), &join_secret).await?;
        let actor =
            token.as_ref().map_or(Actor::Anonymous, |token| Actor::JoinToken(token.name.clone()));
        let audit_event =
            AuditEvent::new(actor, "host.enrol", format!("{name} from {peer_address}"));
        let now = self.clock.now();
        Operation::without_requirement(audit_event)
            .run(&self.store, &self.audit_log, |operation| async move {
                // Reject an unknown join token before the database write lock is acquired.
                if token.is_none() {
                    validate_token(token, now)?;
                }
                if enrollment.needs_redis && self.queue_config.redis_url.is_none() {
                    bail_with!(Invalid, "the controller has no Redis, as with `fleetcap up`; run `fleetcap controller` to add hosts");
                }
                validate_labels(&enrollment.labels)?;
                let key = enrollment.key.expose();
                if !(32..=256).contains(&key.len())
                    || !key.bytes().all(|byte| byte.is_ascii_graphic())
                {
                    bail_with!(
                        Invalid,
                        "a host's key must be 32 to 256 random printable ASCII characters"
                    );
                }
                operation
                    .commit_in_group(&self.group_commit, move |db| {
                        Box::pin(insert_enrolled_host(db, join_secret, enrollment, now))
                    })
                    .await
            })
            .await?;
        self.notifier.notify_host_changed(name);
        Ok(self.queue_config.clone())
    }

    pub fn get_queue_config(&self, _: &AuthenticatedHost) -> QueueConfig {
        self.queue_config.clone()
    }
}

/// Returns whether the host is new.
async fn insert_enrolled_host(
    db: &mut Connection,
    join_secret: Secret,
    Enrollment { name, key, labels, encrypted, .. }: Enrollment,
    now: Timestamp,
) -> store::Result<Result<bool>> {
    let existing_key = hosts::find_secret(&mut *db, &name).await?;
    // This is a retry, and the first attempt may have consumed the join token's last use.
    if existing_key.as_ref() == Some(&key) {
        return Ok(Ok(false));
    }
    let token = match validate_token(
        tokens::find_by_secret::<JoinPolicy>(&mut *db, &join_secret).await?,
        now,
    ) {
        Ok(token) => token,
        Err(error) => return Ok(Err(error)),
    };
    if existing_key.is_some() {
        let message = format!(
            "another machine is enrolled as {name}; give this one another `name`, or, if it \
             replaces that one, first run `fleetcap hosts remove name={name}`"
        );
        return Ok(Err(Error::new(ErrorKind::Conflict, message)));
    }
    let key = HostKey::new(name, key).with_encryption(encrypted);
    hosts::insert_host(&mut *db, &key, &labels, &token.claims, now).await?;
    tokens::decrement_uses(&mut *db, &join_secret).await?;
    Ok(Ok(true))
}
