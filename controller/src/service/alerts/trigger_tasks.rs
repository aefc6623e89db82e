//! Enqueues an outbox task for each trigger that matches a new alert.

use fleetcap_protocol::{
    api::{TriggerRun, TriggerRunState},
    model::{Digest, JobId},
};
use serde::{Deserialize, Serialize};

use super::AlertService;
use crate::{
    auth::Principal,
    error::Result,
    model::Permissions,
    outbox::format_trigger_queue,
    settings::Trigger,
    store::{
        Connection,
        alerts::{self, AlertRow},
        to_json,
    },
};

/// The body of a trigger's outbox task: the token that sent the alert.
#[derive(Serialize, Deserialize)]
pub struct TriggerTaskBody {
    #[serde(flatten)]
    pub permissions: Permissions,
    pub token_digest: Option<Digest>,
}

impl AlertService {
    /// Enqueues a task for each matching trigger. Call it in the transaction that inserts `alert`.
    pub(super) async fn enqueue_triggers(
        &self,
        db: &mut Connection,
        principal: &Principal,
        alert: &AlertRow,
    ) -> Result<()> {
        for trigger in &self.trigger_settings {
            if trigger.matches(&alert.payload.labels) {
                let waiting_run = build_trigger_run(trigger, TriggerRunState::Waiting, None, None);
                alerts::upsert_trigger_run(&mut *db, alert.id, &waiting_run).await?;
                let (queue, id) = (format_trigger_queue(&trigger.name), alert.id.to_string());
                let body = TriggerTaskBody {
                    permissions: principal.permissions.clone(),
                    token_digest: principal.token_digest,
                };
                self.publisher.enqueue_task(db, &queue, &id, &to_json(&body)).await?;
            }
        }
        Ok(())
    }
}

pub fn build_trigger_run(
    trigger: &Trigger,
    state: TriggerRunState,
    job: Option<JobId>,
    reason: Option<String>,
) -> TriggerRun {
    TriggerRun { trigger: trigger.name.clone(), state, job, reason }
}
