//! Derives outbound calls from socket events, which do not say which side opened the connection.
//!
//! Invariant: a server's reads from its clients are not outbound calls.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    model::{DurationHistogram, Metric, OutboundKind, OutboundTarget, Profile, StackId, Weights},
    read::{ReadError, Recording},
};

/// Linux gives clients the ports from this one, and other systems higher ones.
const MIN_EPHEMERAL_PORT: u16 = 32768;
/// Code that uses more remote ports than this serves clients.
const MAX_SERVER_PORTS_PER_STACK: usize = 8;
/// A write that takes less time only fills the socket's buffer.
const MIN_BLOCKED_WRITE_NS: u64 = 10_000_000;

/// The first frame from the leaf that has one of these prefixes decides. `None` is a server.
const LIBRARIES: [(Option<OutboundKind>, &[&str]); 3] = [
    (
        None,
        &[
            "sun.net.httpserver.",
            "org.apache.tomcat.util.net.",
            "org.eclipse.jetty.server.",
            "sun.rmi.transport.tcp.TCPTransport",
        ],
    ),
    (
        Some(OutboundKind::Http),
        &["sun.net.www.", "okhttp3.", "org.apache.http.impl.conn.", "org.apache.hc.client5."],
    ),
    (
        Some(OutboundKind::Database),
        &[
            "org.postgresql.",
            "com.mysql.",
            "org.mariadb.",
            "oracle.jdbc.",
            "com.microsoft.sqlserver.",
            "redis.clients.",
            "com.mongodb.",
        ],
    ),
];

pub(super) struct SocketEvent {
    pub host: String,
    pub port: u16,
    /// The thread's key in the constant pool.
    pub thread: u64,
    pub stack: StackId,
    pub time_ns: i64,
    pub duration_ns: u64,
}

/// The blocking reads and writes of one JVM.
#[derive(Default)]
pub(super) struct SocketCalls(BTreeMap<(StackId, u16, String), EndpointStats>);

struct EndpointStats {
    durations: DurationHistogram,
    /// `None` if several threads have used the endpoint.
    only_thread: Option<u64>,
}

/// The synchronous calls of `java.net.http` in one chunk. The caller parks until the response
/// arrives, and only the write of the request names the server.
#[derive(Default)]
pub(super) struct HttpClientCalls {
    /// The thread, the start time and the duration.
    waits: Vec<(u64, i64, u64)>,
    /// The time, the thread and an index into `endpoints`.
    writes: Vec<(i64, u64, usize)>,
    endpoints: FxHashMap<String, usize>,
    client_stacks: FxHashMap<StackId, bool>,
}

impl SocketEvent {
    fn format_endpoint(&self) -> String {
        format_endpoint(&self.host, self.port)
    }
}

impl SocketCalls {
    pub fn add(&mut self, event: SocketEvent, is_write: bool) {
        if is_write && event.duration_ns < MIN_BLOCKED_WRITE_NS {
            return;
        }
        let stats = self.0.entry((event.stack, event.port, event.host)).or_insert(EndpointStats {
            durations: DurationHistogram::default(),
            only_thread: Some(event.thread),
        });
        stats.durations.record(event.duration_ns as f64 / 1e6);
        stats.only_thread = stats.only_thread.filter(|&thread| thread == event.thread);
    }

    pub fn get_memory_size(&self) -> usize {
        self.0.len() * 512
    }

    pub fn finish(self, recording: &mut Recording) -> Result<(), ReadError> {
        let mut ports: FxHashMap<StackId, FxHashSet<u16>> = FxHashMap::default();
        self.0
            .keys()
            .for_each(|&(stack, port, _)| _ = ports.entry(stack).or_default().insert(port));
        for ((stack, port, host), stats) in self.0 {
            // A server has a thread for each connection, and each connection has its own port.
            let is_inbound = ports[&stack].len() > MAX_SERVER_PORTS_PER_STACK
                || port >= MIN_EPHEMERAL_PORT && stats.only_thread.is_some();
            let kind = find_library(&recording.profile, stack);
            let Some(kind) = kind.unwrap_or((!is_inbound).then_some(OutboundKind::Socket)) else {
                continue;
            };
            let target = OutboundTarget { kind, endpoint: format_endpoint(&host, port) };
            recording
                .stats
                .outbound_calls
                .entry(target)
                .or_default()
                .finished
                .merge(&stats.durations);
            let weights =
                Weights::from_metric(Metric::OffCpu, (stats.durations.total_ms * 1e6) as u64);
            recording.add_weights(stack, weights, 0)?;
        }
        Ok(())
    }
}

impl HttpClientCalls {
    pub fn add_wait(&mut self, thread: u64, time_ns: i64, duration_ns: u64) {
        self.waits.push((thread, time_ns, duration_ns));
    }

    /// Returns whether `event` is a write of `java.net.http`.
    pub fn add_write(&mut self, event: &SocketEvent, profile: &Profile) -> bool {
        let is_client = *self.client_stacks.entry(event.stack).or_insert_with(|| {
            let mut names = profile.iter_frames(event.stack).map(|name| profile.get_name(name));
            names.any(|name| name.starts_with("jdk.internal.net.http."))
        });
        if is_client {
            let next_index = self.endpoints.len();
            let index = *self.endpoints.entry(event.format_endpoint()).or_insert(next_index);
            self.writes.push((event.time_ns, event.thread, index));
        }
        is_client
    }

    /// On a pooled connection, the caller writes the request before it parks. On a new connection,
    /// a thread of the client writes it afterward.
    pub fn finish(mut self, recording: &mut Recording) {
        let callers: FxHashSet<_> = self.waits.iter().map(|wait| wait.0).collect();
        let (mut own_writes, mut other_writes): (Vec<_>, Vec<_>) =
            self.writes.into_iter().partition(|write| callers.contains(&write.1));
        own_writes.sort_unstable_by_key(|&(time_ns, thread, _)| (thread, time_ns));
        other_writes.sort_unstable();
        self.waits.sort_unstable();
        let mut durations = vec![DurationHistogram::default(); self.endpoints.len()];
        let mut previous_wait = None;
        for (thread, start_ns, duration_ns) in self.waits {
            let end_ns = start_ns.saturating_add_unsigned(duration_ns);
            let previous_end =
                previous_wait.replace((thread, end_ns)).filter(|wait| wait.0 == thread);
            let own_count =
                own_writes.partition_point(|write| (write.1, write.0) <= (thread, start_ns));
            let own_write = own_writes[..own_count].last().filter(|write| {
                write.1 == thread && previous_end.is_none_or(|(_, end_ns)| write.0 >= end_ns)
            });
            let other_write =
                other_writes.get(other_writes.partition_point(|write| write.0 < start_ns));
            if let Some(&(_, _, index)) =
                own_write.or(other_write.filter(|write| write.0 <= end_ns))
            {
                durations[index].record(duration_ns as f64 / 1e6);
            }
        }
        for (endpoint, index) in
            self.endpoints.into_iter().filter(|&(_, index)| durations[index].count > 0)
        {
            let target = OutboundTarget { kind: OutboundKind::Http, endpoint };
            recording
                .stats
                .outbound_calls
                .entry(target)
                .or_default()
                .finished
                .merge(&durations[index]);
        }
    }
}

/// Looks only near the leaf: the outer frames of every call that a request makes are a server's.
fn find_library(profile: &Profile, stack: StackId) -> Option<Option<OutboundKind>> {
    for name in profile.iter_frames(stack).map(|name| profile.get_name(name)) {
        let library = LIBRARIES
            .iter()
            .find(|(_, prefixes)| prefixes.iter().any(|prefix| name.starts_with(prefix)));
        if library.is_some() {
            return library.map(|&(kind, _)| kind);
        }
        if !fleetcap_jfr::is_jdk_frame(name)
            && !["okio.", "org.apache.h"].iter().any(|prefix| name.starts_with(prefix))
        {
            break;
        }
    }
    None
}

fn format_endpoint(host: &str, port: u16) -> String {
    if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}
