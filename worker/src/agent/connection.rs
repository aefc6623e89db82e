//! The queue connection: it receives controller messages, and sends reports and query responses.
//! It reconnects indefinitely, and never blocks the agent.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use fleetcap_common::{
    backoff::Backoff,
    queue::{Address, Queue, QueueError, RedisQueue, SharedQueue, StartPosition, Subscription},
    setup::read_text,
};
use fleetcap_protocol::{
    model::HostName,
    wire::{ControllerMessage, Envelope, HostKey, QueryResponse, StatusReport},
};
use tokio::sync::{Notify, mpsc, watch};

use super::{Event, Identity};
use crate::{capture::directory::CaptureDirectory, settings::Settings};

pub enum Outgoing {
    Report(StatusReport),
    QueryResponse(QueryResponse),
}

pub struct Connection {
    pub events: mpsc::UnboundedSender<Event>,
    pub outgoing: mpsc::Receiver<Outgoing>,
    /// Publishes the identity after enrollment. Uploads wait for it.
    pub identity_sender: watch::Sender<Option<Identity>>,
}

impl Connection {
    /// Returns when `outgoing` is closed and drained, or with an error that an operator must fix.
    pub async fn run(
        mut self,
        settings: Arc<Settings>,
        queue: Option<SharedQueue>,
    ) -> anyhow::Result<()> {
        let mut identity = select_identity(&settings).await?;
        loop {
            let queue = match &queue {
                Some(queue) => queue.clone(),
                None => Arc::new(create_redis_queue(&settings, &identity)?),
            };
            let (key, outage) = (identity.key(), Notify::new());
            tracing::info!("{} is enrolled at {}", key.host(), identity.url);
            self.identity_sender.send_replace(Some(identity.clone()));
            let is_renamed = *key.host() != settings.name;
            let is_accepted = |controller_message: &ControllerMessage| {
                !(is_renamed && starts_recorder(&settings, controller_message))
            };
            let new_identity = tokio::select! {
                () = receive_messages(&*queue, &key, &self.events, &outage, is_accepted) => return Ok(()),
                end = send_messages(&*queue, &key, &mut self.outgoing, is_renamed) => match end {
                    SendLoopExit::Shutdown => return Ok(()),
                    SendLoopExit::NameRetired => None,
                },
                new_identity = wait_for_new_identity(&settings, &identity, &outage) => Some(new_identity),
            };
            identity = match new_identity {
                Some(new_identity) => new_identity,
                None => Identity::load_or_enroll(&settings).await?,
            };
            let _ = self.events.send(Event::Message(ControllerMessage::Ping));
        }
    }
}

/// The controller accepts a capture's reports and files only under the name that it was sent to. So
/// a renamed host keeps its previous identity until all of its captures are released.
async fn select_identity(settings: &Settings) -> anyhow::Result<Identity> {
    if !CaptureDirectory::list(&settings.data_dir)?.is_empty()
        && let Some(previous) = Identity::find_renamed(settings).await?
    {
        tracing::warn!(
            "this host was renamed to {}, and stays {} until its captures are delivered",
            settings.name,
            previous.key().host()
        );
        return Ok(previous);
    }
    Identity::load_or_enroll(settings).await
}

/// A flight recorder's captures are consecutive, so they would postpone a rename indefinitely.
fn starts_recorder(settings: &Settings, controller_message: &ControllerMessage) -> bool {
    matches!(controller_message, ControllerMessage::Capture(desired) if desired.start.ring.is_some()
        && !CaptureDirectory::new(&settings.data_dir, desired.capture).path().exists())
}

/// After a queue outage, checks with the controller whether Redis has a new address or password,
/// or this host was removed.
async fn wait_for_new_identity(
    settings: &Settings,
    identity: &Identity,
    outage: &Notify,
) -> Identity {
    // The whole fleet sees the same outage, so the jittered backoff spreads its requests.
    let mut backoff = Backoff::new(Duration::from_secs(20), Duration::from_secs(30));
    loop {
        outage.notified().await;
        backoff.wait().await;
        match identity.is_outdated().await {
            Some(false) => {}
            None => outage.notify_one(),
            Some(true) => match select_identity(settings).await {
                Ok(new_identity) => return new_identity,
                Err(error) => tracing::error!("{error:#}"),
            },
        }
    }
}

pub(crate) fn create_redis_queue(
    settings: &Settings,
    identity: &Identity,
) -> anyhow::Result<RedisQueue> {
    let queue_config = identity.queue_config.as_ref();
    let url = settings
        .redis_url
        .as_ref()
        .or(queue_config.and_then(|queue_config| queue_config.redis_url.as_ref()));
    let url = url.context(
        "the controller has no Redis, as with `fleetcap up`; run `fleetcap controller` to add \
         hosts",
    )?;
    let ca = settings.redis_ca_file.as_deref().map(read_text).transpose()?;
    Ok(RedisQueue::new(
        url,
        ca.or(queue_config.and_then(|queue_config| queue_config.redis_ca.clone())).as_deref(),
    )?)
}

async fn receive_messages(
    queue: &dyn Queue,
    key: &HostKey,
    events: &mpsc::UnboundedSender<Event>,
    outage: &Notify,
    is_accepted: impl Fn(&ControllerMessage) -> bool,
) {
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
    let (mut subscription, mut is_queue_up) = (None, true);
    loop {
        let received = receive_batch(queue, key.host(), &mut subscription).await;
        metrics::gauge!(super::metrics::QUEUE_UP).set(u8::from(received.is_ok()));
        let messages = match received {
            Ok(messages) => messages,
            Err(error) => {
                if std::mem::take(&mut is_queue_up) {
                    tracing::warn!("cannot read the queue, retrying: {error}");
                }
                outage.notify_one();
                backoff.wait().await;
                continue;
            }
        };
        backoff.reset();
        if !std::mem::replace(&mut is_queue_up, true) {
            tracing::info!("reconnected to the queue");
            outage.notify_one();
            // Reports were lost meanwhile, and a heartbeat repeats them all.
            let _ = events.send(Event::Message(ControllerMessage::Ping));
        }
        for message in messages {
            match Envelope::parse(&message).and_then(|envelope| key.open_message(&envelope)) {
                Ok(controller_message) if is_accepted(&controller_message) => {
                    drop(events.send(Event::Message(controller_message)))
                }
                Ok(_) => {}
                Err(reason) => {
                    metrics::counter!(super::metrics::REJECTED_MESSAGES).increment(1);
                    tracing::debug!("ignored a message: {reason}");
                }
            }
        }
    }
}

async fn receive_batch(
    queue: &dyn Queue,
    host: &HostName,
    subscription: &mut Option<Box<dyn Subscription>>,
) -> Result<Vec<bytes::Bytes>, QueueError> {
    match subscription {
        Some(subscription) => subscription.receive().await,
        None => {
            *subscription =
                Some(queue.subscribe(Address::Host(host.clone()), StartPosition::Oldest).await?);
            Ok(Vec::new())
        }
    }
}

enum SendLoopExit {
    Shutdown,
    /// The last heartbeat under the host's previous name has been sent.
    NameRetired,
}

/// Drops a batch that cannot be sent: heartbeats repeat reports, and controllers retry queries.
async fn send_messages(
    queue: &dyn Queue,
    key: &HostKey,
    outgoing: &mut mpsc::Receiver<Outgoing>,
    is_renamed: bool,
) -> SendLoopExit {
    let mut batch = Vec::new();
    while outgoing.recv_many(&mut batch, usize::MAX).await > 0 {
        let mut is_name_retired = false;
        // A heartbeat lists every capture that is not released.
        if is_renamed
            && let Some(Outgoing::Report(report)) = batch.last_mut()
            && let Some(heartbeat) =
                report.heartbeat.as_mut().filter(|heartbeat| !heartbeat.is_shutting_down)
            && report.captures.is_empty()
        {
            (heartbeat.is_shutting_down, is_name_retired) = (true, true);
        }
        let sign_message = |message| match message {
            Outgoing::Report(report) => (Address::Reports, key.seal_message(&report)),
            Outgoing::QueryResponse(response) => (Address::Responses, key.seal_message(&response)),
        };
        if let Err(error) = queue.send(batch.drain(..).map(sign_message).collect()).await {
            tracing::debug!("cannot write to the queue: {error}");
        }
        if is_name_retired {
            return SendLoopExit::NameRetired;
        }
    }
    SendLoopExit::Shutdown
}
