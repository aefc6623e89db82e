//! Polls a Go app's `runtime.MemStats`, which only the text form of its heap profile has.
//!
//! Invariant: the request has no `gc` parameter, so it forces no collection.

use std::time::{Duration, Instant};

use fleetcap_protocol::{
    model::{ProcessId, Timestamp},
    observations::{HeapCounters, Observation},
};

use super::client::PprofClient;
use crate::{collectors::observer::ObservationSink, host::usage::UsageSampler, os::is_alive};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The app symbolizes its whole heap profile for each request. This limits that to 1% of a core.
const POLL_INTERVAL_FACTOR: u32 = 100;
/// The request time that is exempt from that limit, so that a short capture has several readings.
const BURST_REQUEST_TIME: Duration = Duration::from_millis(300);

/// Records the counters until `process` exits or the future is dropped. A failed request leaves a
/// gap.
pub async fn poll_memory(client: PprofClient, process: ProcessId, sink: ObservationSink) {
    let (pid, mut collection_count, mut burst_time) = (process.pid, None, BURST_REQUEST_TIME);
    while is_alive(process) {
        let usage = UsageSampler::start(process);
        // The handler reads the counters first.
        let (started_at, time_ms) = (Instant::now(), Timestamp::now().0);
        let body = client.fetch_body("heap?debug=1", b"heap profile").await.unwrap_or_default();
        if let Some(counters) =
            parse_counters(&String::from_utf8_lossy(&body), &mut collection_count)
        {
            sink.add(Observation::Heap(HeapCounters { time_ms, pid, ..counters }));
        }
        let cores = usage.and_then(|usage| usage.measure_cpu_cores());
        tokio::time::sleep(compute_poll_interval(started_at.elapsed(), cores, &mut burst_time))
            .await;
    }
}

/// Deducts from `burst_time` the part of `request_time` that the minimum interval does not cover.
/// `cores` is the app's CPU usage meanwhile: the time in which it did not run costs it nothing.
fn compute_poll_interval(
    request_time: Duration,
    cores: Option<f64>,
    burst_time: &mut Duration,
) -> Duration {
    let cost = request_time.mul_f64(cores.map_or(1.0, |cores| cores.min(1.0)));
    let excess_time = cost.saturating_sub(MIN_POLL_INTERVAL / POLL_INTERVAL_FACTOR);
    let exempt_time = excess_time.min(*burst_time);
    *burst_time -= exempt_time;
    MIN_POLL_INTERVAL + (excess_time - exempt_time) * POLL_INTERVAL_FACTOR
}

/// `previous_count` is the `NumGC` of the previous call, and is updated.
fn parse_counters(profile: &str, previous_count: &mut Option<u64>) -> Option<HeapCounters> {
    let stats = profile.rsplit_once("# runtime.MemStats")?.1;
    let get_text = |name: &str| {
        stats
            .lines()
            .find_map(|line| line.strip_prefix("# ")?.strip_prefix(name)?.strip_prefix(" = "))
    };
    let get_number = |name| get_text(name)?.parse::<u64>().ok();
    let count = get_number("NumGC")?;
    let first_index = previous_count.replace(count).unwrap_or(count);
    let pauses = get_text("PauseNs")?.trim_matches(['[', ']']).split(' ');
    // This is a ring buffer, indexed by the number of the collection.
    let pauses: Vec<u64> = pauses.map(|pause| pause.parse().ok()).collect::<Option<_>>()?;
    let ring_size = pauses.len() as u64;
    let indexes = first_index.max(count.saturating_sub(ring_size))..count;
    Some(HeapCounters {
        used_bytes: get_number("HeapAlloc")?,
        committed_bytes: get_number("Sys")?.saturating_sub(get_number("HeapReleased")?),
        goal_bytes: get_number("NextGC").unwrap_or(0),
        collection_count: count.saturating_sub(first_index),
        pauses_ns: indexes.map(|index| pauses[(index % ring_size) as usize]).collect(),
        ..HeapCounters::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_takes_one_percent_after_the_burst() {
        let mut burst_time = Duration::from_millis(195);
        let mut compute_interval =
            || compute_poll_interval(Duration::from_millis(200), Some(4.0), &mut burst_time);

        assert_eq!(compute_interval(), MIN_POLL_INTERVAL);
        assert_eq!(compute_interval(), Duration::from_secs(20));
    }

    #[test]
    fn waiting_for_a_core_does_not_delay_the_next_poll() {
        let (request_time, mut burst_time) = (Duration::from_secs(2), Duration::ZERO);
        let interval = compute_poll_interval(request_time, Some(0.002), &mut burst_time);
        assert_eq!(interval, MIN_POLL_INTERVAL);
    }

    #[test]
    fn only_pauses_since_the_previous_poll_are_reported() {
        let format_stats = |count| {
            format!(
                "# runtime.MemStats\n# Sys = 900\n# HeapAlloc = 300\n# HeapSys = 800\n\
                 # HeapReleased = 100\n# PauseNs = [5 6 3 4]\n# NumGC = {count}\n"
            )
        };
        let mut count = None;
        assert_eq!(parse_counters(&format_stats(3), &mut count).unwrap().collection_count, 0);

        let counters = parse_counters(&format_stats(6), &mut count).unwrap();

        assert_eq!((counters.used_bytes, counters.committed_bytes), (300, 800));
        assert_eq!((counters.collection_count, counters.pauses_ns), (3, vec![4, 5, 6]));
    }
}
