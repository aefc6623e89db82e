//! The event groups. Each is one EventPipe session, so that it has its own level, stack setting
//! and rate limit.

use std::time::Duration;

use super::{
    providers::{
        COUNTERS_PROVIDER, DIAGNOSTIC_SOURCE_PROVIDER, DNS_PROVIDER, HOSTING_PROVIDER,
        HTTP_PROVIDER, NPGSQL_PROVIDER, Provider, RUNTIME_PROVIDER, SAMPLE_PROVIDER,
        SOCKETS_PROVIDER, SQL_CLIENT_PROVIDER, TASK_COMPLETION, TASKS_PROVIDER,
        build_runtime_provider,
    },
    rate_limit::{MIN_BUSY_DIVISOR, RateLimit},
};

const GC: u64 = 0x1;
const CONTENTION: u64 = 0x4000;
const EXCEPTION: u64 = 0x8000;
const THREADING: u64 = 0x1_0000;
const SURVIVAL_AND_MOVEMENT: u64 = 0x40_0000;
const WAIT_HANDLE: u64 = 0x400_0000_0000;

/// The cost of an `EventSource` event in seconds, with the slower code paths that it enables.
const MANAGED_EVENT_COST: f64 = 20e-6;

/// The `DiagnosticListener` events that have no `EventSource` equivalent: a request's route values and
/// status, and the commands of Entity Framework Core. `-` omits every property that is not listed.
const CALL_SUBSCRIPTIONS: &str = "FilterAndPayloadSpecs=\"\
    Microsoft.AspNetCore/Microsoft.AspNetCore.Routing.EndpointMatched:-\
    Method=Request.Method;Path=Request.Path.Value;Values=Request.RouteValues.*Enumerate\n\
    Microsoft.AspNetCore/Microsoft.AspNetCore.Hosting.EndRequest:-\
    Status=httpContext.Response.StatusCode\n\
    Microsoft.AspNetCore/Microsoft.AspNetCore.Hosting.UnhandledException:-\n\
    Microsoft.EntityFrameworkCore/Microsoft.EntityFrameworkCore.Database.Command.CommandExecuting\
    @Activity2Start:-Connection.DataSource\n\
    Microsoft.EntityFrameworkCore/Microsoft.EntityFrameworkCore.Database.Command.CommandExecuted\
    @Activity2Stop:-\n\
    Microsoft.EntityFrameworkCore/Microsoft.EntityFrameworkCore.Database.Command.CommandCanceled\
    @Activity2Stop:-\n\
    Microsoft.EntityFrameworkCore/Microsoft.EntityFrameworkCore.Database.Command.CommandError\
    @Activity2Stop:-\"";

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
pub enum EventCategory {
    Cpu,
    Exceptions,
    Allocations,
    Gc,
    Contention,
    Threads,
    Requests,
}

#[derive(Clone)]
pub struct EventGroup {
    /// Identifies the group in the annotations of a trace.
    pub name: &'static str,
    pub providers: Vec<Provider>,
    pub has_stacks: bool,
    /// Selects the events that are written to the file, by provider and event id.
    pub is_written: fn((&str, u32)) -> bool,
    pub rate_limit: Option<RateLimit>,
    /// The application's CPU time for one event, in seconds, without the stack walk.
    pub event_cost: f64,
}

impl EventGroup {
    fn new(name: &'static str, providers: Vec<Provider>) -> Self {
        let is_written = |_: (&str, u32)| true;
        Self { name, providers, has_stacks: true, is_written, rate_limit: None, event_cost: 3e-6 }
    }

    /// `budget_percent` is a share of one core.
    fn with_rate_limit(self, budget_percent: f64, min_window_ms: u64) -> Self {
        let (budget, min_window) = (budget_percent / 100.0, Duration::from_millis(min_window_ms));
        let rate_limit = Some(RateLimit {
            budget,
            min_window,
            starts_with_window: false,
            max_busy_divisor: MIN_BUSY_DIVISOR,
        });
        Self { rate_limit, ..self }
    }

    fn starting_with_window(mut self) -> Self {
        self.rate_limit.iter_mut().for_each(|limit| limit.starts_with_window = true);
        self
    }

    fn with_max_busy_divisor(mut self, divisor: f64) -> Self {
        self.rate_limit.iter_mut().for_each(|limit| limit.max_busy_divisor = divisor);
        self
    }

    pub fn estimate_event_cost(&self, frame_count: usize) -> f64 {
        /// The cost of a stack walk, and of each frame in it, with the cold caches of a server.
        const WALK_COST: f64 = 30e-6;
        const FRAME_COST: f64 = 1.2e-6;
        let walk_cost = if self.has_stacks { WALK_COST } else { 0.0 };
        self.event_cost + walk_cost + frame_count as f64 * FRAME_COST
    }
}

/// Method and module loads, and the runtime's counters. The runtime detects a dead collector only
/// on its next write, and the counters force one. Unless they are recorded, they are infrequent,
/// because compiling and running their code costs the application CPU time.
pub fn build_names_group(records_counters: bool) -> EventGroup {
    const LOADER_AND_JIT: u64 = 0x18;
    const COMPILATION_DIAGNOSTIC: u64 = 0x20_0000_0000;
    let arguments = match records_counters {
        true => "EventCounterIntervalSec=1",
        false => "EventCounterIntervalSec=10",
    };
    let counters = Provider { arguments, ..Provider::new(COUNTERS_PROVIDER, 0) };
    let providers = vec![build_runtime_provider(LOADER_AND_JIT | COMPILATION_DIAGNOSTIC), counters];
    EventGroup {
        has_stacks: false,
        is_written: |(provider, _)| provider == COUNTERS_PROVIDER,
        ..EventGroup::new("names", providers)
    }
}

pub fn build_sample_group() -> EventGroup {
    EventGroup::new("samples", vec![Provider::new(SAMPLE_PROVIDER, 0)])
}

/// Returns the groups that record every event of `categories`, with no rate limit.
pub fn list_unlimited_groups(
    categories: &[EventCategory],
    tracks_lifetime: bool,
) -> Vec<EventGroup> {
    let mut keywords = if tracks_lifetime { SURVIVAL_AND_MOVEMENT } else { 0 };
    let (mut providers, mut groups) = (Vec::new(), Vec::new());
    for category in categories {
        match category {
            EventCategory::Cpu => providers.extend(build_sample_group().providers),
            EventCategory::Exceptions => keywords |= EXCEPTION,
            EventCategory::Allocations | EventCategory::Gc => keywords |= GC,
            EventCategory::Contention => keywords |= CONTENTION | WAIT_HANDLE,
            EventCategory::Threads => keywords |= THREADING,
            EventCategory::Requests => groups.push(build_call_group()),
        }
    }
    providers.extend((keywords != 0).then(|| build_runtime_provider(keywords)));
    groups.extend((!providers.is_empty()).then(|| EventGroup::new("runtime", providers)));
    groups
}

/// Returns the rate-limited groups of `categories`. All budgets add up to 2.2% of one core, or 3.2%
/// with CPU samples.
pub fn list_limited_groups(categories: &[EventCategory]) -> Vec<EventGroup> {
    use EventCategory::*;
    const ALLOCATION_TICK: u32 = 10;
    const EXCEPTION_THROWN: u32 = 80;
    const CATCH_START: u32 = 250;
    const TASK_WAIT_BEGIN: u32 = 10;
    /// Task transfers, which include the start of each wait, and task completions.
    const TASK_KEYWORDS: u64 = 0x21;
    let allocations = EventGroup {
        is_written: |key| key == (RUNTIME_PROVIDER, ALLOCATION_TICK),
        event_cost: 8e-6,
        ..EventGroup::new("allocations", vec![build_runtime_provider(GC)])
    };
    let exceptions = EventGroup {
        is_written: |key| matches!(key, (RUNTIME_PROVIDER, EXCEPTION_THROWN | CATCH_START)),
        event_cost: 8e-6,
        ..EventGroup::new("exceptions", vec![Provider::new(RUNTIME_PROVIDER, EXCEPTION)])
    };
    let waits = build_runtime_provider(CONTENTION | WAIT_HANDLE | THREADING);
    let tasks = EventGroup {
        is_written: |key| matches!(key, (TASKS_PROVIDER, TASK_WAIT_BEGIN | TASK_COMPLETION)),
        // While the provider is enabled, every `await` also takes a slower path.
        event_cost: 3.0 * MANAGED_EVENT_COST,
        ..EventGroup::new("tasks", vec![Provider::new(TASKS_PROVIDER, TASK_KEYWORDS)])
    };
    let groups: [(&[_], _); _] = [
        (&[Gc], EventGroup::new("gc", vec![Provider::new(RUNTIME_PROVIDER, GC)])),
        (&[Gc, Allocations], allocations.with_rate_limit(0.3, 20).starting_with_window()),
        (&[Exceptions], exceptions.with_rate_limit(0.6, 20).starting_with_window()),
        (&[Contention, Threads], EventGroup::new("waits", vec![waits]).with_rate_limit(0.4, 100)),
        // These long windows are most of a busy server's overhead, and each has hundreds of calls.
        (&[Requests], build_call_group().with_rate_limit(0.5, 500).with_max_busy_divisor(4.0)),
        (&[Contention], tasks.with_rate_limit(0.4, 30).starting_with_window()),
        (&[Cpu], build_sample_group().with_rate_limit(1.0, 20).starting_with_window()),
    ];
    let is_selected = |owners: &[_]| owners.iter().any(|owner| categories.contains(owner));
    groups.into_iter().filter_map(|(owners, group)| is_selected(owners).then_some(group)).collect()
}

/// Inbound requests and outbound calls.
fn build_call_group() -> EventGroup {
    /// Selects only the events without a keyword. Managed code treats 0 as all keywords, and then
    /// formats the text of events that the session discards.
    const UNUSED_KEYWORD: u64 = 0x100_0000;
    const EXECUTION_TRACE: u64 = 0x1;
    /// Assigns the activity ids that pair a start event with its stop event.
    const FLOW_ACTIVITY_IDS: u64 = 0x80;
    const FORWARD_EVENTS: u64 = 0x2;
    let mut providers =
        [HOSTING_PROVIDER, HTTP_PROVIDER, DNS_PROVIDER, SOCKETS_PROVIDER, NPGSQL_PROVIDER]
            .map(|name| Provider::new(name, UNUSED_KEYWORD))
            .to_vec();
    let subscriptions = Provider::new(DIAGNOSTIC_SOURCE_PROVIDER, FORWARD_EVENTS);
    providers.extend([
        Provider::new(SQL_CLIENT_PROVIDER, EXECUTION_TRACE),
        Provider::new(TASKS_PROVIDER, FLOW_ACTIVITY_IDS),
        Provider { arguments: CALL_SUBSCRIPTIONS, ..subscriptions },
    ]);
    // `redaction` knows the fields of these events. Others, such as a redirect, contain URLs.
    let is_written = |key: (&str, u32)| {
        matches!(
            key,
            (HOSTING_PROVIDER, 3..=5)
                | (HTTP_PROVIDER | DNS_PROVIDER | SOCKETS_PROVIDER, 1..=3)
                | (NPGSQL_PROVIDER, 3 | 4)
                | (SQL_CLIENT_PROVIDER, 1 | 2)
                | (DIAGNOSTIC_SOURCE_PROVIDER, 2 | 6 | 7)
        )
    };
    EventGroup {
        has_stacks: false,
        is_written,
        event_cost: MANAGED_EVENT_COST,
        ..EventGroup::new("calls", providers)
    }
}
