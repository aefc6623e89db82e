//! Measures how long a process waits for its servers, which not every runtime has events for.
//!
//! A call is a connect, or the time from the last data sent on a connection to the next received.
//! The connections are polled, so at most one call for each connection and poll is seen.
//!
//! Invariant: no payload is read, and only connections of the process itself are reported.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::SocketAddr,
    path::PathBuf,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use fleetcap_protocol::{
    model::Timestamp,
    observations::{Observation, OutboundCalls},
};
use tokio::task::{JoinHandle, spawn_blocking};

use super::{observer::ObservationSink, segments::SegmentCollector};
use crate::os::{
    inspect::{TcpInfo, TcpInfoReader, list_socket_inodes},
    read_thread_cpu_time,
};

const POLL_INTERVAL: Duration = Duration::from_millis(40);
/// Lengthens the interval so that polling takes at most 1% of a core.
const INTERVAL_TO_COST_RATIO: u32 = 100;
const RECORD_INTERVAL: Duration = Duration::from_secs(1);

pub struct TcpCallCollector {
    pub pid: u32,
    pub sink: ObservationSink,
}

impl SegmentCollector for TcpCallCollector {
    /// Dropping the sender stops the task.
    type Segment = (Sender<()>, JoinHandle<Result<()>>);

    async fn start_segment(&mut self, _segment_number: u32) -> Result<Self::Segment> {
        let (pid, sink, (stop_sender, stop_receiver)) =
            (self.pid, self.sink.clone(), mpsc::channel());
        Ok((stop_sender, spawn_blocking(move || poll_connections(pid, &sink, &stop_receiver))))
    }

    async fn finish_segment(&mut self, (stop_sender, task): Self::Segment) -> Result<Vec<PathBuf>> {
        drop(stop_sender);
        task.await?.map(|()| Vec::new())
    }
}

fn poll_connections(pid: u32, sink: &ObservationSink, stop_receiver: &Receiver<()>) -> Result<()> {
    let reader = TcpInfoReader::open(pid)?;
    // Fails early if the process's descriptors are unreadable.
    list_socket_inodes(pid)?;
    // Of the whole network namespace: a forked server closes the listener of its connection.
    let mut listen_ports = HashSet::new();
    let (mut tracker, mut is_own) = (CallTracker::default(), HashMap::<u64, bool>::new());
    let (started_at, mut recorded_at) = (Instant::now(), Instant::now());
    loop {
        let (cpu_time, mut connections) = (read_thread_cpu_time(), Vec::<TcpInfo>::new());
        let now_ms = started_at.elapsed().as_millis() as i64;
        let visit = |connection: TcpInfo| {
            if connection.is_listener {
                listen_ports.insert(connection.local_port);
            } else if !listen_ports.contains(&connection.local_port) {
                connections.push(connection);
            }
        };
        reader.visit_connections(visit).context("cannot read the kernel's TCP statistics")?;
        if connections.iter().any(|connection| !is_own.contains_key(&connection.inode)) {
            let inodes = list_socket_inodes(pid).unwrap_or_default();
            is_own = connections
                .iter()
                .map(|connection| (connection.inode, inodes.contains(&connection.inode)))
                .collect();
        }
        connections.retain(|connection| is_own[&connection.inode]);
        tracker.update(now_ms, connections);
        let cost = read_thread_cpu_time().saturating_sub(cpu_time);
        let interval = (cost * INTERVAL_TO_COST_RATIO).clamp(POLL_INTERVAL, RECORD_INTERVAL * 2);
        let is_stopped = stop_receiver.recv_timeout(interval) != Err(RecvTimeoutError::Timeout);
        if is_stopped {
            tracker.add_unfinished_calls();
        }
        if is_stopped || recorded_at.elapsed() >= RECORD_INTERVAL {
            recorded_at = Instant::now();
            for (server, calls) in std::mem::take(&mut tracker.calls) {
                let (time_ms, endpoint) = (Timestamp::now().0, server.to_string());
                sink.add(Observation::OutboundCalls(OutboundCalls {
                    time_ms,
                    pid,
                    endpoint,
                    ..calls
                }));
            }
        }
        if is_stopped {
            return Ok(());
        }
    }
}

/// Times are milliseconds since the first poll.
#[derive(Default)]
struct CallTracker {
    /// By inode, with the start time of the call in progress.
    connections: HashMap<u64, (TcpInfo, Option<i64>)>,
    /// `None` before the first poll.
    polled_at_ms: Option<i64>,
    calls: BTreeMap<SocketAddr, OutboundCalls>,
}

impl CallTracker {
    fn update(&mut self, now_ms: i64, connections: Vec<TcpInfo>) {
        let mut previous_connections = std::mem::take(&mut self.connections);
        for info in connections {
            let previous = previous_connections.remove(&info.inode);
            let call_start_ms = self.update_connection(now_ms, &info, previous);
            self.connections.insert(info.inode, (info, call_start_ms));
        }
        // A client closes a connection when it has the response, or when it gives up.
        let closed_at_ms = self.polled_at_ms.replace(now_ms).unwrap_or(now_ms).midpoint(now_ms);
        for (info, call_start_ms) in previous_connections.into_values() {
            call_start_ms
                .into_iter()
                .for_each(|start_ms| self.add_call(&info, closed_at_ms - start_ms));
        }
    }

    /// Returns the start time of the call in progress.
    fn update_connection(
        &mut self,
        now_ms: i64,
        info: &TcpInfo,
        mut previous: Option<(TcpInfo, Option<i64>)>,
    ) -> Option<i64> {
        if info.is_connecting {
            return previous.and_then(|(_, start_ms)| start_ms).or(Some(now_ms));
        }
        if let Some((_, Some(start_ms))) = previous.take_if(|(info, _)| info.is_connecting) {
            self.add_call(info, now_ms - start_ms);
        }
        let [sent_at_ms, received_at_ms] =
            [info.sent_age_ms, info.received_age_ms].map(|age_ms| now_ms - i64::from(age_ms));
        let previous_counts =
            previous.map_or((0, 0), |(info, _)| (info.sent_count, info.received_count));
        let (has_sent, has_received) =
            (info.sent_count != previous_counts.0, info.received_count != previous_counts.1);
        // A request can follow a response within one tick.
        let is_waiting =
            sent_at_ms > received_at_ms || info.has_unacknowledged_data || info.received_count == 0;
        let call_start_ms = previous.and_then(|(_, start_ms)| start_ms);
        match call_start_ms {
            // Several calls may have ended, the first of them before the latest request.
            Some(start_ms) if has_received && has_sent => {
                self.add_call(info, sent_at_ms.min(received_at_ms) - start_ms)
            }
            Some(start_ms) if has_received => self.add_call(info, received_at_ms - start_ms),
            None if has_sent && !is_waiting && self.polled_at_ms.is_some() => {
                self.add_call(info, received_at_ms - sent_at_ms)
            }
            _ => {}
        }
        match has_sent {
            true => is_waiting.then_some(sent_at_ms),
            false => call_start_ms.filter(|_| !has_received),
        }
    }

    fn add_call(&mut self, info: &TcpInfo, duration_ms: i64) {
        if duration_ms > 0 {
            self.calls.entry(info.remote).or_default().finished_ms.push(duration_ms as u64);
        }
    }

    fn add_unfinished_calls(&mut self) {
        for (info, call_start_ms) in self.connections.values() {
            if let Some((start_ms, now_ms)) = call_start_ms.zip(self.polled_at_ms) {
                // Only the time within the capture counts.
                self.calls
                    .entry(info.remote)
                    .or_default()
                    .unfinished_ms
                    .push(now_ms.abs_diff(start_ms.max(0)));
            }
        }
    }
}
