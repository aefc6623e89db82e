//! Integrations with other systems: triggers, webhooks and work items.
//!
//! Each trigger, webhook and tracker has a queue in the outbox, which every controller processes.
//!
//! Invariant: jobs are started, read and controlled only through the service, as a principal.
//! Invariant: no queue blocks another queue or a job.

pub mod alertmanager;
mod http_client;
pub mod otlp;
mod tracker;
mod trigger;
mod webhook;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use fleetcap_protocol::{model::DurationMs, text::format_suggestion};
use futures_util::future::{join, join_all};
use tokio_util::sync::CancellationToken;

use self::{tracker::TrackerHandler, trigger::TriggerHandler, webhook::WebhookHandler};
use crate::{
    Settings,
    clock::Clock,
    error::{self, ErrorKind},
    outbox::{self, EventPublisher, TaskError, TaskHandler},
    service::Services,
    settings::TrackerSettings,
    store::{Store, StoreError},
};

/// The polling interval for changes caused by elapsed time or by another controller.
const ALERT_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// The metrics of these handler kinds are exported even if no such handler is configured.
const HANDLER_KINDS: &[&str] = &["trigger", "webhook", "tracker"];

pub struct Integrations {
    handlers: Vec<Box<dyn TaskHandler<TaskContext>>>,
}

/// The dependencies of the task handlers.
struct TaskContext {
    services: Arc<Services>,
    store: Store,
}

impl Integrations {
    /// Validates the configuration, without making network requests.
    pub fn new(settings: &Settings) -> anyhow::Result<Self> {
        let list_tracker_names = || settings.trackers.iter().map(TrackerSettings::name);
        let mut handlers: Vec<Box<dyn TaskHandler<TaskContext>>> = Vec::new();
        for trigger in &settings.triggers {
            trigger.validate().with_context(|| format!("in the trigger `{}`", trigger.name))?;
            if let Some(tracker_name) = &trigger.assign {
                let (name, hint) =
                    (&trigger.name, format_suggestion(tracker_name, list_tracker_names()));
                let is_known = list_tracker_names().any(|tracker| tracker == tracker_name);
                ensure!(
                    is_known,
                    "the trigger `{name}` has an unknown tracker `{tracker_name}` in `assign`; \
                     {hint}"
                );
            }
            handlers.push(Box::new(TriggerHandler { trigger: trigger.clone() }));
        }
        for (number, webhook) in (1..).zip(&settings.webhooks) {
            let handler =
                WebhookHandler::new(webhook).with_context(|| format!("in webhook {number}"))?;
            handlers.push(Box::new(handler));
        }
        for tracker in &settings.trackers {
            let handler = TrackerHandler::new(tracker)
                .with_context(|| format!("in the tracker `{}`", tracker.name()))?;
            handlers.push(Box::new(handler));
        }
        let mut names = BTreeSet::new();
        for handler in &handlers {
            ensure!(
                names.insert(handler.get_queue_name()),
                "{handler} is configured twice; change or remove one"
            );
        }
        Ok(Self { handlers })
    }

    pub fn build_publisher(&self, clock: Clock) -> EventPublisher {
        let mut publisher = EventPublisher::new(clock);
        for handler in &self.handlers {
            publisher.register_queue(handler.get_queue_name(), handler.list_subscribed_events());
        }
        publisher
    }

    /// Processes every queue until `shutdown` is cancelled.
    pub async fn run(
        self,
        services: Arc<Services>,
        store: Store,
        publisher: Arc<EventPublisher>,
        shutdown: CancellationToken,
    ) -> anyhow::Result<()> {
        outbox::register_metrics(HANDLER_KINDS);
        let context = TaskContext { services, store };
        let mut queues = Vec::new();
        for handler in &self.handlers {
            queues.push(outbox::process_queue(
                handler.as_ref(),
                &context,
                &context.store,
                &publisher,
            ));
        }
        shutdown.run_until_cancelled(join(join_all(queues), poll_alerts(&context.services))).await;
        Ok(())
    }
}

async fn poll_alerts(services: &Services) {
    loop {
        tokio::time::sleep(ALERT_POLL_INTERVAL).await;
        let results = [
            services.hosts.publish_overdue_events().await,
            services.triggers.stop_jobs_of_resolved_alerts().await,
        ];
        for error in results.into_iter().filter_map(Result::err) {
            tracing::warn!(
                "cannot process overdue APM restores or resolved alerts; retrying: {error}"
            );
        }
    }
}

impl From<error::Error> for TaskError {
    fn from(error: error::Error) -> Self {
        use ErrorKind::{Busy, InsufficientStorage, Unavailable};
        match error {
            error::Error::Rejected(Busy | InsufficientStorage | Unavailable, problem) => {
                Self::Transient(problem.error, DurationMs::ZERO)
            }
            other => Self::Permanent(other.to_string()),
        }
    }
}

impl From<StoreError> for TaskError {
    fn from(error: StoreError) -> Self {
        error::Error::from(error).into()
    }
}
