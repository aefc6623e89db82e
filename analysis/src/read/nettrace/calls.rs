//! Pairs the start and stop events of inbound requests and outbound calls.
//!
//! A call changes threads, so its events are paired by activity id, in time order.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use rustc_hash::FxHashMap;

use super::{
    events::{Event, Provider},
    routes::{collapse_routes, replace_ids},
};
use crate::{
    model::{CallStats, OutboundKind, OutboundTarget, Rounding},
    read::{
        DotnetCaveat, RuntimeStats,
        bytes::{ByteCursor, decode_utf16},
    },
};

const MAX_NAME_COUNT: usize = 5000;
const MAX_NAME_BYTES: usize = 400;
const OTHER_NAMES: &str = "[other]";
const NO_ROUTE: &str = "[no route]";
/// Npgsql's events do not name the server.
pub(in crate::read) const POSTGRESQL: &str = "PostgreSQL";
/// A younger call at the end of a rate-limited window is not evidence of a slow call.
const MIN_UNFINISHED_MS: f64 = 250.0;
pub(in crate::read) const POSTGRESQL_PORT_SUFFIX: &str = ":5432";
const ROUTE_ANNOTATION: u32 = 3;

pub(super) struct CallEvent {
    key: (Provider, [u8; 16]),
    step: CallStep,
}

enum CallStep {
    Start { name: CallName, weight: f64 },
    Route(String),
    Fail,
    Stop { is_failed: bool },
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum CallName {
    /// The HTTP method and the route template, if it is known.
    Route(String, Option<String>),
    /// The HTTP method and the path, in a trace from another tool.
    Path(String),
    Outbound(OutboundKind, String),
    /// A command of Entity Framework Core, which the database driver can also report.
    EntityFramework(String),
}

#[derive(Default)]
pub(super) struct CallTracker {
    open_calls: FxHashMap<(Provider, [u8; 16]), OpenCall>,
    calls: BTreeMap<CallName, CallStats>,
    rounding: Rounding,
}

struct OpenCall {
    name: CallName,
    start_ms: f64,
    weight: f64,
    is_failed: bool,
}

impl CallEvent {
    /// Without the task provider, activity ids are zero and calls cannot be paired.
    pub fn parse(event: &Event, weight: f64) -> Option<Self> {
        use Provider::*;
        let (mut payload, mut key) = (event.payload, (event.kind.provider, event.activity_id));
        let start = |name| CallStep::Start { name, weight };
        let start_outbound = |kind, endpoint| start(CallName::Outbound(kind, endpoint));
        if key.0 == SqlClient {
            key.1 = (u128::from(payload.read_u32()?) + 1).to_le_bytes();
        }
        let step = match (key.0, event.kind.id) {
            (AspNet, 3) => start(parse_request(payload)?),
            (Fleetcap, ROUTE_ANNOTATION) => {
                key.0 = AspNet;
                CallStep::Route(read_name(&mut payload)?)
            }
            (Http, 1) => {
                let (_scheme, host) = (payload.read_utf16z()?, read_name(&mut payload)?);
                start_outbound(OutboundKind::Http, join_host_and_port(&host, payload.read_u32()?))
            }
            // The status code is -1 without a response, and absent before .NET 8.
            (Http, 2) => CallStep::Stop { is_failed: payload.read_u32() >= Some(500) },
            (Dns, 1) => start_outbound(OutboundKind::Dns, read_name(&mut payload)?),
            (Sockets, 1) => {
                let address = parse_socket_address(&read_name(&mut payload)?)?;
                start_outbound(OutboundKind::Connect, address.to_string())
            }
            (Npgsql, 3) => start_outbound(OutboundKind::Database, POSTGRESQL.to_owned()),
            (SqlClient, 1) => {
                let endpoint = normalize_data_source(&read_name(&mut payload)?);
                start_outbound(OutboundKind::Database, endpoint)
            }
            (SqlClient, 2) => CallStep::Stop { is_failed: payload.read_u32()? & 1 == 0 },
            (DiagnosticSource, 6) => start(parse_entity_framework_command(payload)?),
            (DiagnosticSource, 7) => {
                let (_source, name) = (payload.read_utf16z()?, read_name(&mut payload)?);
                CallStep::Stop { is_failed: !name.ends_with("Executed") }
            }
            (AspNet, 5) | (Http | Dns | Sockets, 3) => CallStep::Fail,
            (AspNet | Npgsql, 4) | (Dns | Sockets, 2) => CallStep::Stop { is_failed: false },
            _ => return None,
        };
        (key.1 != [0; 16]).then_some(Self { key, step })
    }

    pub fn get_heap_size(&self) -> usize {
        if matches!(self.step, CallStep::Start { .. } | CallStep::Route(_)) { 64 } else { 0 }
    }
}

impl CallTracker {
    pub fn record_event(&mut self, ms: f64, CallEvent { key, step }: CallEvent) {
        match (step, self.open_calls.get_mut(&key)) {
            (CallStep::Start { name, weight }, _) => {
                self.open_calls
                    .insert(key, OpenCall { name, start_ms: ms, weight, is_failed: false });
            }
            // An error handler routes a request for a second time.
            (CallStep::Route(template), Some(call)) => {
                if let CallName::Route(_, route @ None) = &mut call.name {
                    *route = Some(template);
                }
            }
            (CallStep::Fail, Some(call)) => call.is_failed = true,
            (CallStep::Stop { is_failed }, Some(_)) => {
                let Some(call) = self.open_calls.remove(&key) else { return };
                let count = self.rounding.round(call.weight);
                let stats = self.get_stats_mut(call.name);
                stats.finished.record_many(ms - call.start_ms, count);
                stats.failed += if is_failed || call.is_failed { count } else { 0 };
            }
            (_, None) => {}
        }
    }

    /// Counts the open calls as unfinished at `end_ms`. `is_final` is false between two windows.
    pub fn close_open_calls(&mut self, end_ms: f64, is_final: bool) {
        for call in std::mem::take(&mut self.open_calls).into_values() {
            let elapsed_ms = (end_ms - call.start_ms).max(0.0);
            if elapsed_ms >= MIN_UNFINISHED_MS || (is_final && call.weight == 1.0) {
                let stats = self.get_stats_mut(call.name);
                stats.unfinished += call.weight.round() as u64;
                stats.unfinished_ms += elapsed_ms * call.weight.round();
            }
        }
    }

    pub fn finish(self, stats: &mut RuntimeStats) {
        let has_entity_framework =
            self.calls.keys().any(|name| matches!(name, CallName::EntityFramework(_)));
        let mut postgresql_servers = self.calls.keys().filter_map(|name| match name {
            CallName::Outbound(OutboundKind::Connect, endpoint) => {
                Some(endpoint).filter(|endpoint| endpoint.ends_with(POSTGRESQL_PORT_SUFFIX))
            }
            _ => None,
        });
        let postgresql_server =
            postgresql_servers.next().filter(|_| postgresql_servers.count() == 0);
        let mut paths = BTreeMap::new();
        for (name, calls) in &self.calls {
            let (kind, endpoint) = match name {
                CallName::Route(method, route) => {
                    let route = format!("{method} {}", route.as_deref().unwrap_or(NO_ROUTE));
                    stats.requests.entry(route).or_default().merge(calls);
                    continue;
                }
                CallName::Path(path) => {
                    paths.insert(path.clone(), calls.clone());
                    continue;
                }
                CallName::Outbound(OutboundKind::Database, endpoint) if endpoint == POSTGRESQL => {
                    if has_entity_framework {
                        continue;
                    }
                    (OutboundKind::Database, postgresql_server.unwrap_or(endpoint))
                }
                CallName::Outbound(kind, endpoint) => (*kind, endpoint),
                CallName::EntityFramework(endpoint) => {
                    let driver_name = CallName::Outbound(OutboundKind::Database, endpoint.clone());
                    if self.calls.contains_key(&driver_name) {
                        continue;
                    }
                    (OutboundKind::Database, endpoint)
                }
            };
            let target = OutboundTarget { kind, endpoint: endpoint.clone() };
            stats.outbound_calls.entry(target).or_default().merge(calls);
        }
        stats.caveats.add(DotnetCaveat::RoutesFromPaths, paths.len() as u64);
        stats.requests.extend(collapse_routes(paths));
        stats.caveats.add(DotnetCaveat::RequestQueueTime, stats.requests.len() as u64);
    }

    pub fn get_memory_size(&self) -> usize {
        (self.open_calls.len() + self.calls.len()) * (MAX_NAME_BYTES + 128)
    }

    fn get_stats_mut(&mut self, mut name: CallName) -> &mut CallStats {
        if self.calls.len() >= MAX_NAME_COUNT && !self.calls.contains_key(&name) {
            let other = OTHER_NAMES.to_owned();
            name = match name {
                CallName::Route(..) | CallName::Path(_) => CallName::Path(other),
                CallName::Outbound(kind, _) => CallName::Outbound(kind, other),
                CallName::EntityFramework(_) => CallName::EntityFramework(other),
            };
        }
        self.calls.entry(name).or_default()
    }
}

fn read_name(payload: &mut ByteCursor) -> Option<String> {
    let text = payload.read_utf16z()?;
    Some(decode_utf16(&text[..text.len().min(MAX_NAME_BYTES)]))
}

/// fleetcap's collector masks the path, and adds the route template as an annotation.
fn parse_request(mut payload: ByteCursor) -> Option<CallName> {
    let (method, path) = (read_name(&mut payload)?, read_name(&mut payload)?);
    Some(match path.starts_with('/') {
        true => CallName::Path(format!("{method} {}", replace_ids(&path))),
        false => CallName::Route(method, None),
    })
}

fn parse_entity_framework_command(mut payload: ByteCursor) -> Option<CallName> {
    let (source, _event_name) = (read_name(&mut payload)?, payload.read_utf16z()?);
    let (_argument_count, name) = (payload.read_u16()?, read_name(&mut payload)?);
    let endpoint = normalize_data_source(&read_name(&mut payload)?);
    (source == "Microsoft.EntityFrameworkCore" && name == "DataSource")
        .then_some(CallName::EntityFramework(endpoint))
}

fn join_host_and_port(host: &str, port: u32) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Converts Npgsql's `tcp://host:5432` and SqlClient's `tcp:host,1433` to `host:port`.
fn normalize_data_source(data_source: &str) -> String {
    let address = data_source.trim_start_matches("tcp://").trim_start_matches("tcp:");
    match address.split_once(',').map(|(host, port)| (host, port.trim().parse())) {
        Some((host, Ok(port))) => join_host_and_port(host, port),
        _ => address.to_owned(),
    }
}

/// Parses `SocketAddress.ToString()`: the family, the size, and the bytes after the family, as in
/// `InterNetwork:16:{1,187,10,0,0,5,0,0,0,0,0,0,0,0}`.
fn parse_socket_address(text: &str) -> Option<SocketAddr> {
    let (prefix, bytes) = text.strip_suffix('}')?.split_once(":{")?;
    let bytes: Vec<u8> = bytes.split(',').map_while(|byte| byte.parse::<u8>().ok()).collect();
    let (port, address) = bytes.split_first_chunk()?;
    let address = match prefix.split_once(':')?.0 {
        "InterNetwork" => IpAddr::from(*address.first_chunk::<4>()?),
        "InterNetworkV6" => IpAddr::from(*address.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(address.to_canonical(), u16::from_be_bytes(*port)))
}
