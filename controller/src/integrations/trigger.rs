//! Runs a trigger for each alert in its queue.

use std::fmt;

use async_trait::async_trait;
use fleetcap_protocol::model::DurationMs;

use super::TaskContext;
use crate::{
    outbox::{Task, TaskError, TaskHandler, format_trigger_queue},
    settings::Trigger,
};

/// Short, because a late capture would not show the cause of its alert.
const RETRY_TIMEOUT: DurationMs = DurationMs::from_secs(600);

pub struct TriggerHandler {
    pub trigger: Trigger,
}

#[async_trait]
impl TaskHandler<TaskContext> for TriggerHandler {
    fn get_kind(&self) -> &'static str {
        "trigger"
    }

    fn get_queue_name(&self) -> String {
        format_trigger_queue(&self.trigger.name)
    }

    fn get_retry_timeout(&self) -> DurationMs {
        RETRY_TIMEOUT
    }

    fn get_expiry_error(&self) -> Option<TaskError> {
        Some(TaskError::Permanent(format!("no job could start within {RETRY_TIMEOUT}")))
    }

    async fn handle_task(&self, context: &TaskContext, task: &Task) -> Result<(), TaskError> {
        Ok(context.services.triggers.run_trigger(&self.trigger, task).await?)
    }

    async fn record_failure(
        &self,
        context: &TaskContext,
        task: &Task,
        reason: String,
        is_permanent: bool,
    ) -> anyhow::Result<()> {
        if is_permanent {
            context.services.triggers.record_trigger_failure(&self.trigger, task, reason).await?;
        }
        Ok(())
    }
}

impl fmt::Display for TriggerHandler {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the trigger `{}`", self.trigger.name)
    }
}
