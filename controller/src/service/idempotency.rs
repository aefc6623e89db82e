//! Idempotency keys: a retried request gets the stored response of the first attempt.

use fleetcap_protocol::model::{Digest, Timestamp};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    auth::Principal,
    error::{Result, bail_with},
    store::{Db, StoreError, audit::AuditEvent, idempotency_keys, to_json},
};

/// A request with an optional idempotency key. Without a key, it loads and saves nothing.
#[derive(Debug, Clone, Copy, Default)]
pub struct IdempotentRequest(Option<RequestDigests>);

#[derive(Debug, Clone, Copy)]
struct RequestDigests {
    caller_key: Digest,
    request: Digest,
}

impl IdempotentRequest {
    pub fn new(
        principal: &Principal,
        key: Option<&str>,
        audit_event: &AuditEvent,
        request: &impl Serialize,
    ) -> Self {
        Self(key.map(|key| RequestDigests {
            caller_key: Digest::from_content(to_json(&(&principal.owner_id, key)).as_bytes()),
            request: Digest::from_content(
                to_json(&(&audit_event.action, audit_event.job, request)).as_bytes(),
            ),
        }))
    }

    pub async fn load_response<T: DeserializeOwned>(self, db: impl Db<'_>) -> Result<Option<T>> {
        let Some(digests) = self.0 else { return Ok(None) };
        let Some((stored_request_digest, response)) =
            idempotency_keys::load_response(db, digests.caller_key).await?
        else {
            return Ok(None);
        };
        if stored_request_digest != digests.request.to_string() {
            bail_with!(
                Conflict,
                "this Idempotency-Key was used for another request; send a new one"
            );
        }
        Ok(Some(serde_json::from_str(&response).map_err(StoreError::new_corrupt)?))
    }

    /// Stores `response`. Call it in the transaction that makes the change.
    pub async fn save_response(
        self,
        db: impl Db<'_>,
        response: &impl Serialize,
        now: Timestamp,
    ) -> Result<()> {
        let Some(RequestDigests { caller_key, request }) = self.0 else { return Ok(()) };
        Ok(idempotency_keys::save_response(db, caller_key, request, to_json(response), now).await?)
    }
}
