//! An instance is the processes of one service on one host. Detectors examine one at a time.

use std::collections::BTreeMap;

use fleetcap_protocol::model::Runtime;

use super::{
    attribution::{Attribution, Site, StackIndex},
    waits::{self, WaitGroup, WaitKind},
};
use crate::{
    merge::ProcessProfile,
    model::{CallStats, Metric, OutboundTarget},
    read::{Caveat, CounterRow, EventKind},
};

/// A rate over a shorter time, such as that of one thread dump, is noise.
const MIN_USAGE_SECONDS: f64 = 0.5;

pub(super) struct Instance<'a> {
    pub host: &'a str,
    /// The process name, or `the app` if the files have none.
    pub name: &'a str,
    pub runtime: Option<Runtime>,
    /// The busiest process is first.
    pub processes: Vec<&'a ProcessProfile>,
    pub stacks: &'a StackIndex<'a>,
    /// CPU usage in cores.
    pub cores: Option<f64>,
    /// The mean number of threads that were runnable but had no core.
    pub run_queue_length: f64,
    pub requests: BTreeMap<&'a str, CallStats>,
    pub outbound_calls: BTreeMap<&'a OutboundTarget, CallStats>,
    pub waits: BTreeMap<(WaitKind, Option<&'a str>), WaitGroup>,
    /// Indexed by `Metric`.
    attributions: [Attribution<'a>; Metric::ALL.len()],
}

impl<'a> Instance<'a> {
    /// `processes` are on one host, and is not empty.
    pub fn new(mut processes: Vec<&'a ProcessProfile>, stacks: &'a StackIndex<'a>) -> Self {
        processes.sort_by_key(|process| std::cmp::Reverse(process.totals[Metric::Cpu]));
        let attributions = Metric::ALL.map(|metric| {
            let weights = processes.iter().flat_map(|process| process.iter_weighted_stacks(metric));
            stacks.attribute(metric, weights)
        });
        let mut requests: BTreeMap<_, CallStats> = BTreeMap::new();
        let mut outbound_calls: BTreeMap<_, CallStats> = BTreeMap::new();
        for process in &processes {
            for (route, calls) in &process.stats.requests {
                requests.entry(route.as_str()).or_default().merge(calls);
            }
            for (target, calls) in &process.stats.outbound_calls {
                outbound_calls.entry(target).or_default().merge(calls);
            }
        }
        let compute_rate = |get_seconds: fn(&CounterRow) -> Option<f64>| {
            let usages = processes.iter().filter_map(|process| process.compute_usage(get_seconds));
            let (used_seconds, seconds) = usages.reduce(|a, b| (a.0 + b.0, a.1.max(b.1)))?;
            (seconds >= MIN_USAGE_SECONDS).then(|| used_seconds / seconds)
        };
        let sampled_cores = processes.iter().filter_map(|process| process.compute_sampled_cores());
        Self {
            host: &processes[0].host,
            name: processes[0].info.name.as_deref().unwrap_or("the app"),
            runtime: processes[0].info.runtime,
            stacks,
            cores: compute_rate(|row| row.cpu_seconds).or(sampled_cores.reduce(|a, b| a + b)),
            run_queue_length: compute_rate(|row| row.run_queue_seconds).unwrap_or(0.0),
            requests,
            outbound_calls,
            waits: waits::group_waiting_threads(&processes, stacks),
            attributions,
            processes,
        }
    }

    pub fn get_attribution(&self, metric: Metric) -> &Attribution<'a> {
        &self.attributions[metric as usize]
    }

    /// Returns for how long `kind` was recorded, or `None` if it was not or the time is unknown.
    pub fn get_seconds(&self, kind: EventKind) -> Option<f64> {
        let seconds =
            self.processes.iter().filter_map(|process| process.stats.coverage.get_seconds(kind));
        seconds.reduce(f64::max).filter(|&seconds| seconds > 0.0)
    }

    /// Returns the longest time for which a process was traced, or else observed.
    pub fn get_traced_seconds(&self) -> Option<f64> {
        let seconds = self.processes.iter().map(|process| match process.stats.span_ms {
            Some((from_ms, to_ms)) if process.stats.seconds == 0.0 => {
                to_ms.abs_diff(from_ms) as f64 / 1000.0
            }
            _ => process.stats.seconds,
        });
        seconds.reduce(f64::max).filter(|&seconds| seconds > 0.0)
    }

    /// Returns the weight of `site` per second, or `None` if `metric` was not recorded.
    pub fn compute_rate(&self, metric: Metric, site: Site) -> Option<f64> {
        let is_cumulative = |process: &&ProcessProfile| {
            process.stats.caveats.get_count(&Caveat::CumulativeProfiles) > 0
        };
        let seconds = match metric {
            // These weights count from the start of the process, whose age is unknown.
            Metric::Allocations | Metric::Contention
                if self.processes.iter().any(is_cumulative) =>
            {
                None
            }
            Metric::Exceptions => self.get_seconds(EventKind::Exceptions),
            Metric::Allocations => self.get_seconds(EventKind::Allocations),
            Metric::Contention => self.get_seconds(EventKind::Contention),
            _ => self.get_traced_seconds(),
        };
        Some(self.get_attribution(metric).get_weight(site) as f64 / seconds?)
    }

    /// Returns the CPU usage of `site` in cores.
    pub fn compute_cores(&self, site: Site) -> Option<f64> {
        Some(self.cores? * self.get_attribution(Metric::Cpu).get_share(site))
    }

    /// Returns the mean number of threads in one kind of wait, or `None` without thread dumps.
    pub fn count_waiting_threads(&self, kind: WaitKind, function: Option<&'a str>) -> Option<f64> {
        let has_dumps = self.processes.iter().any(|process| !process.thread_dumps.is_empty());
        let group = self.waits.get(&(kind, function));
        has_dumps.then(|| group.map_or(0.0, |group| group.mean_thread_count))
    }

    /// Returns the cores that the instance would use if it never had to wait for one.
    pub fn get_cpu_demand(&self) -> f64 {
        // Each wake-up waits briefly, so a mostly idle process must not count as a busy one.
        let cores = self.cores.unwrap_or(0.0);
        cores + self.run_queue_length.min(2.0 * cores)
    }

    pub fn compute_request_rate(&self) -> Option<f64> {
        let count: u64 = self.requests.values().map(CallStats::count_calls).sum();
        Some(count as f64 / self.get_seconds(EventKind::Requests)?).filter(|&rate| rate > 0.0)
    }

    /// Returns the mean number of requests in progress.
    pub fn compute_request_concurrency(&self) -> Option<f64> {
        let total_ms: f64 = self.requests.values().map(CallStats::get_total_ms).sum();
        Some(total_ms / 1000.0 / self.get_seconds(EventKind::Requests)?).filter(|&mean| mean > 0.0)
    }

    /// Returns the share of request time that `concurrency` waiting threads or calls account for.
    pub fn compute_time_share(&self, concurrency: f64) -> f64 {
        let total = self.compute_request_concurrency();
        (concurrency / total.unwrap_or(concurrency + self.get_cpu_demand()).max(1e-9)).min(1.0)
    }

    /// Returns the share of time in which the most affected process was paused for collections.
    pub fn compute_gc_pause_share(&self) -> Option<f64> {
        let pauses_ms = self.processes.iter().map(|process| process.stats.gc_pauses.total_ms);
        Some((pauses_ms.fold(0.0, f64::max) / 1000.0 / self.get_seconds(EventKind::Gc)?).min(1.0))
    }

    /// Returns whether a call to `endpoint`, which is `host:port`, is served by this instance.
    pub fn is_own_endpoint(&self, endpoint: &str) -> bool {
        let Some((host, port)) = endpoint.rsplit_once(':') else { return false };
        let mut ports = self.processes.iter().flat_map(|process| &process.info.listen_ports);
        matches!(host, "127.0.0.1" | "localhost" | "[::1]" | "::1")
            && ports.any(|own_port| port.parse() == Ok(*own_port))
    }

    /// Returns the `fleetcap capture` command that runs `recipe` on this instance.
    pub fn format_capture_command(&self, recipe: &str) -> String {
        let app = self.processes[0].info.name.as_deref().unwrap_or("APP");
        let [host, app] = [self.host, app].map(|word| shlex::try_quote(word).unwrap_or_default());
        format!("`fleetcap capture {recipe} --on name={host} --app {app}`")
    }
}
