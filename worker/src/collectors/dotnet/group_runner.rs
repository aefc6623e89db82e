//! Runs the successive sessions of one event group, as its rate limit plans them.
//!
//! Invariant: the events of a window lie between its annotations. The weight of a window is the
//! time since the end of the previous one, divided by its own length.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{
    connection::{CommandPermit, LiveSession},
    decoder::{Event, Item, TraceHeader},
    events::RuntimeHandle,
    format::Completeness,
    groups::EventGroup,
    methods::MethodTable,
    providers::{TASK_COMPLETION, TASKS_PROVIDER},
    rate_limit::{RateLimiter, SessionPlan},
    sink::{EventSink, Window},
};

/// A window up to this length holds the command permit, so that no other command delays its stop.
const MAX_EXCLUSIVE_WINDOW: Duration = Duration::from_millis(100);
/// Multiplies the budget while tasks wait for a `SemaphoreSlim`, so that windows contain whole
/// waits.
const SEMAPHORE_BUDGET_FACTOR: f64 = 12.0;

pub struct GroupRunner {
    runtime: RuntimeHandle,
    number: u32,
    group: EventGroup,
    stop: CancellationToken,
    limiter: Option<RateLimiter>,
    /// The time up to which `limiter` has been updated.
    accounted_at: Instant,
    previous_end_ticks: Option<i64>,
    session: SessionState,
}

#[derive(Default)]
struct SessionState {
    window: Option<Duration>,
    /// The time from the start command until all providers were enabled.
    start_delay: Duration,
    /// The header's `start_ticks` is the start of the window.
    header: Option<TraceHeader>,
    cost: f64,
    accounted_cost: f64,
    has_semaphore_waits: bool,
}

impl GroupRunner {
    pub fn new(
        runtime: RuntimeHandle,
        number: u32,
        group: EventGroup,
        stop: CancellationToken,
    ) -> Self {
        Self {
            runtime,
            number,
            limiter: group.rate_limit.map(RateLimiter::new),
            group,
            stop,
            accounted_at: Instant::now(),
            previous_end_ticks: None,
            session: SessionState::default(),
        }
    }

    /// Starts the first session, unless it is a window. Returns the future that runs the group
    /// until `stop` is cancelled or the runtime ends a session.
    pub async fn start(self) -> Result<impl Future<Output = Result<Completeness>> + use<>> {
        let plan = self.limiter.as_ref().map(RateLimiter::plan_first_session);
        let plan = plan.unwrap_or(SessionPlan { delay: Duration::ZERO, window: None });
        let mut session = None;
        if plan.window.is_none() {
            let permit = self.runtime.connection.acquire_permit().await;
            session = Some(permit.start_session(&self.group).await?);
        }
        Ok(self.run_sessions(plan, session))
    }

    async fn run_sessions(
        mut self,
        mut plan: SessionPlan,
        mut first_session: Option<LiveSession>,
    ) -> Result<Completeness> {
        let (connection, stop) = (Arc::clone(&self.runtime.connection), self.stop.clone());
        loop {
            let (session, permit) = match first_session.take() {
                Some(session) => (session, None),
                None => {
                    let acquire = async {
                        sleep(plan.delay).await;
                        connection.acquire_permit().await
                    };
                    let Some(permit) = stop.run_until_cancelled(acquire).await else {
                        return Ok(Completeness::Complete);
                    };
                    let session = permit.start_session(&self.group).await?;
                    let is_exclusive = plan.window.is_some_and(|w| w <= MAX_EXCLUSIVE_WINDOW);
                    (session, is_exclusive.then_some(permit))
                }
            };
            self.update_limiter();
            let start_delay = session.started_at - session.requested_at;
            self.session = SessionState { window: plan.window, start_delay, ..Default::default() };
            let (completeness, duration) = self.run_session(session, permit).await?;
            self.update_limiter();
            match (&mut self.limiter, duration) {
                (Some(limiter), Some(duration)) if completeness == Completeness::Complete => {
                    plan = limiter.plan_next_session(duration, self.session.cost);
                }
                _ => return Ok(completeness),
            }
        }
    }

    /// Also returns the time for which the session was enabled, unless the runtime ended it.
    async fn run_session(
        &mut self,
        mut session: LiveSession,
        permit: Option<CommandPermit<'_>>,
    ) -> Result<(Completeness, Option<Duration>)> {
        let (connection, started_at) = (Arc::clone(&self.runtime.connection), session.started_at);
        let stop = self.stop.clone();
        let is_open = stop
            .run_until_cancelled(self.read_until_due(&mut session))
            .await
            .unwrap_or(Ok(true))?;
        if !is_open {
            self.close_window(started_at.elapsed())?;
            return Ok((session.get_completeness(), None));
        }
        let permit = match permit {
            Some(permit) => permit,
            None => connection.acquire_permit().await,
        };
        let duration = started_at.elapsed();
        let completeness = permit.stop_session(session, &mut |item| self.visit_item(item)).await?;
        self.close_window(duration)?;
        Ok((completeness, Some(duration)))
    }

    /// Reads until the window ends or the budget is exhausted. Returns whether the stream is open.
    async fn read_until_due(&mut self, session: &mut LiveSession) -> Result<bool> {
        if let Some(window) = self.session.window {
            return session.read_for(window, &mut |item| self.visit_item(item)).await;
        }
        while !self.limiter.as_ref().is_some_and(RateLimiter::is_exhausted)
            || self.session.cost == 0.0
        {
            if !session.read_items(&mut |item| self.visit_item(item)).await? {
                return Ok(false);
            }
            self.runtime.sink.lock().get_file_mut().map_or(Ok(()), |file| file.flush())?;
            self.update_limiter();
        }
        Ok(true)
    }

    fn update_limiter(&mut self) {
        let (Some(limiter), Some(limit)) = (&mut self.limiter, self.group.rate_limit) else {
            return;
        };
        let factor = if self.session.has_semaphore_waits { SEMAPHORE_BUDGET_FACTOR } else { 1.0 };
        limiter.limit.budget = limit.budget * factor;
        let elapsed = std::mem::replace(&mut self.accounted_at, Instant::now()).elapsed();
        limiter.record_cost(elapsed, self.session.cost - self.session.accounted_cost);
        self.session.accounted_cost = self.session.cost;
    }

    fn visit_item(&mut self, item: Item) -> Result<()> {
        let sink = Arc::clone(&self.runtime.sink);
        let mut sink = sink.lock();
        match (item, sink.get_file_mut()) {
            (Item::Header(header), _) => self.open_window(header, &mut sink)?,
            (Item::Event(event), _) => self.add_event(event, &mut sink)?,
            (Item::DroppedEvents(count), Some(file)) => file.add_dropped_events(count),
            (Item::SequencePoint, Some(file)) => file.trim_stack_table()?,
            (_, None) => {}
        }
        Ok(())
    }

    /// Returns the length after which the session's events are discarded. The first window keeps
    /// all of them: it has no weight to keep exact, and its overrun can use the whole budget.
    fn get_recorded_length(&self) -> Option<Duration> {
        self.previous_end_ticks.and(self.session.window)
    }

    fn open_window(&mut self, mut header: TraceHeader, sink: &mut EventSink) -> Result<()> {
        header.start_ticks += header.to_ticks(self.session.start_delay);
        self.session.header = Some(header);
        let length_ticks = self.get_recorded_length().map(|length| header.to_ticks(length));
        let weight =
            length_ticks.zip(self.previous_end_ticks).map_or(1.0, |(length, end_ticks)| {
                1.0 + (header.start_ticks - end_ticks).max(0) as f64 / length as f64
            });
        let end_ticks = length_ticks.map(|length| header.start_ticks + length);
        let window = Window { group: self.group.name, weight, end_ticks };
        Ok(sink.open_window(self.number, window, header.start_ticks)?)
    }

    fn close_window(&mut self, duration: Duration) -> Result<()> {
        let Some(header) = self.session.header else { return Ok(()) };
        let length = duration.min(self.get_recorded_length().unwrap_or(Duration::MAX));
        let end_ticks = header.start_ticks + header.to_ticks(length);
        self.previous_end_ticks = Some(end_ticks);
        Ok(self.runtime.sink.lock().close_window(self.number, end_ticks)?)
    }

    fn add_event(&mut self, event: Event, sink: &mut EventSink) -> Result<()> {
        let Some(header) = self.session.header else { return Ok(()) };
        if self.limiter.is_some() {
            let frame_count = event.stack.len() / header.pointer_size;
            self.session.cost += self.group.estimate_event_cost(frame_count);
            self.session.has_semaphore_waits = self.session.has_semaphore_waits
                || is_semaphore_release(&event, header, &sink.methods);
        }
        let offset_ticks = event.record.ticks - header.start_ticks;
        let is_in_window = |window| (0..header.to_ticks(window)).contains(&offset_ticks);
        if self.get_recorded_length().is_none_or(is_in_window) {
            sink.add_event(self.number, &self.group, event)?;
        }
        Ok(())
    }
}

fn is_semaphore_release(event: &Event, header: TraceHeader, methods: &MethodTable) -> bool {
    /// The frames above `Release` write the event and complete the task.
    const MAX_FRAME_COUNT: usize = 8;
    event.metadata.get_key() == (TASKS_PROVIDER, TASK_COMPLETION)
        && (header.iter_addresses(event.stack).take(MAX_FRAME_COUNT))
            .filter_map(|address| methods.find_method(address))
            .any(|(_, method)| &*method.name == "System.Threading.SemaphoreSlim.Release")
}
