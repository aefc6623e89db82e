//! Follows each web request through HTTP.sys, IIS and ASP.NET, and times its stages.
//!
//! Invariant: a request counts once, because all three layers identify it by HTTP.sys's id.
//! Invariant: query strings are discarded, because they often contain secrets.

use fleetcap_etl::Event;
use rustc_hash::FxHashMap;

use super::{
    Trace,
    processes::{ProcessIndex, truncate_name},
};
use crate::{
    model::RequestRecord,
    read::{
        bytes::{ByteCursor, decode_utf16},
        nettrace::replace_ids,
    },
};

const START: u16 = 1;
const END: u16 = 2;
const MODULE_COMPLETION: u16 = 3;
const EARLY_MODULE_START: u16 = 4;
const EARLY_MODULE_END: u16 = 5;
/// A module that returns this status continues asynchronously.
const NOTIFICATION_PENDING: u32 = 1;

const HTTP_RECEIVE: u16 = 1;
const HTTP_PARSE: u16 = 2;
const HTTP_DELIVER: u16 = 3;
const HTTP_RESPONSE: u16 = 4;
const HTTP_FAST_RESPONSE: u16 = 8;
const HTTP_SEND_COMPLETE: u16 = 10;
const HTTP_LAST_SEND_ERROR: u16 = 14;
const HTTP_SERVE_FROM_CACHE: u16 = 16;
const HTTP_NOT_MODIFIED: u16 = 17;

const ASP_NET_MODULE_ENTER: u16 = 10;
const ASP_NET_MODULE_LEAVE: u16 = 11;
/// The opcode that starts each stage. The next opcode ends it.
const ASP_NET_STAGES: [(u16, &str); 9] = [
    (3, "ASP.NET queue"),
    (5, "ASP.NET application start"),
    (16, "ASP.NET compilation"),
    (18, "ASP.NET handler"),
    (24, "ASP.NET page initialization"),
    (30, "ASP.NET page load"),
    (34, "ASP.NET postback event"),
    (40, "ASP.NET page rendering"),
    (42, "ASP.NET session state"),
];
/// The names of the bits of a notification, from the lowest.
const NOTIFICATIONS: [&str; 12] = [
    "BeginRequest",
    "AuthenticateRequest",
    "AuthorizeRequest",
    "ResolveRequestCache",
    "MapRequestHandler",
    "AcquireRequestState",
    "PreExecuteRequestHandler",
    "ExecuteRequestHandler",
    "ReleaseRequestState",
    "UpdateRequestCache",
    "LogRequest",
    "EndRequest",
];
const SEND_RESPONSE_NOTIFICATION: u32 = 1 << 29;
/// The values of `HTTP_VERB` from 3.
const HTTP_METHODS: [&str; 8] =
    ["OPTIONS", "GET", "HEAD", "POST", "PUT", "DELETE", "TRACE", "CONNECT"];
const SYSTEM_PID: u32 = 4;
const MAX_STAGE_DEPTH: usize = 16;
const MAX_STAGE_COUNT: usize = 1000;
const MAX_ROUTE_COUNT: usize = 1000;
const OTHER_ROUTES: &str = "[other routes]";
const OTHER_STAGES: &str = "[other modules]";

#[derive(Default)]
pub(super) struct RequestTracker {
    open_requests: FxHashMap<u64, OpenRequest>,
    /// HTTP.sys's parse event has no request id, but follows the receive event on its thread.
    received_ids: FxHashMap<u32, u64>,
    /// Request ids by the address of HTTP.sys's request object.
    object_ids: FxHashMap<u64, u64>,
    stage_ids: FxHashMap<String, usize>,
    stage_names: Vec<String>,
}

/// In the order in which a layer's end event takes precedence.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Layer {
    HttpService,
    AspNet,
    Iis,
}

struct OpenRequest {
    layer: Layer,
    process: Option<ProcessIndex>,
    method: String,
    path: String,
    status: Option<u16>,
    start_ticks: i64,
    last_ticks: i64,
    /// The stages that are in progress, the innermost last.
    open_stages: Vec<usize>,
    /// The ticks in each stage, without those in its inner stages.
    stage_ticks: FxHashMap<usize, i64>,
}

impl RequestTracker {
    fn intern_stage(&mut self, name: &str) -> usize {
        if let Some(&id) = self.stage_ids.get(name) {
            return id;
        }
        if self.stage_names.len() >= MAX_STAGE_COUNT && name != OTHER_STAGES {
            return self.intern_stage(OTHER_STAGES);
        }
        self.stage_ids.insert(name.to_owned(), self.stage_names.len());
        self.stage_names.push(name.to_owned());
        self.stage_names.len() - 1
    }

    /// Returns the request, after adding the time since its previous event to its current stage.
    fn advance_request(&mut self, id: u64, ticks: i64) -> Option<&mut OpenRequest> {
        let request = self.open_requests.get_mut(&id)?;
        let elapsed_ticks = ticks.saturating_sub(request.last_ticks).max(0);
        request.last_ticks = ticks;
        if let Some(&stage) = request.open_stages.last() {
            let sum = request.stage_ticks.entry(stage).or_default();
            *sum = sum.saturating_add(elapsed_ticks);
        }
        Some(request)
    }

    fn enter_stage(&mut self, id: u64, ticks: i64, name: &str) -> Option<()> {
        let stage = self.intern_stage(name);
        let stages = &mut self.advance_request(id, ticks)?.open_stages;
        (stages.len() < MAX_STAGE_DEPTH && stages.last() != Some(&stage))
            .then(|| stages.push(stage))
    }

    fn leave_stage(&mut self, id: u64, ticks: i64, name: &str) -> Option<()> {
        let stage = self.intern_stage(name);
        let stages = &mut self.advance_request(id, ticks)?.open_stages;
        stages.truncate(stages.iter().rposition(|&open_stage| open_stage == stage)?);
        Some(())
    }

    pub fn get_memory_size(&self) -> usize {
        self.open_requests.len() * 2048 + (self.received_ids.len() + self.object_ids.len()) * 32
    }
}

impl Trace {
    pub(super) fn add_iis_event(&mut self, event: &Event, mut payload: ByteCursor) -> Option<()> {
        let id = read_context_id(&mut payload)?;
        if event.id == START {
            let (_site, pool) = (payload.read_u32()?, decode_utf16(payload.read_utf16z()?));
            let (_connection_ids, url) = (payload.take(16)?, decode_utf16(payload.read_utf16z()?));
            let method = String::from_utf8_lossy(payload.read_null_terminated()?);
            self.processes.get_process_mut(event.process_id?).application_pool =
                truncate_name(&pool);
            self.start_request(id, Layer::Iis, event).set_target(&method, &url);
        } else if event.id == END {
            let (_byte_counts, status) = (payload.take(8)?, payload.read_u16()?);
            self.end_request(id, Layer::Iis, event.ticks, Some(status));
        }
        Some(())
    }

    pub(super) fn add_iis_notification(
        &mut self,
        event: &Event,
        mut payload: ByteCursor,
    ) -> Option<()> {
        let id = read_context_id(&mut payload)?;
        let is_timed = (START..=EARLY_MODULE_END).contains(&event.id);
        (is_timed && self.requests.open_requests.contains_key(&id)).then_some(())?;
        let mut stage = truncate_name(&decode_utf16(payload.read_utf16z()?))?;
        if event.id < EARLY_MODULE_START {
            let (notification, _is_post_notification) = (payload.read_u32()?, payload.read_u32()?);
            let name = match notification {
                SEND_RESPONSE_NOTIFICATION => Some(&"SendResponse"),
                _ => NOTIFICATIONS.get(notification.trailing_zeros() as usize),
            };
            stage.extend(name.into_iter().flat_map(|name| [" (", name, ")"]));
        }
        match event.id {
            START | EARLY_MODULE_START => self.requests.enter_stage(id, event.ticks, &stage),
            END if payload.read_u32()? == NOTIFICATION_PENDING => None,
            END | MODULE_COMPLETION | EARLY_MODULE_END => {
                self.requests.leave_stage(id, event.ticks, &stage)
            }
            _ => None,
        }
    }

    pub(super) fn add_asp_net_event(
        &mut self,
        event: &Event,
        mut payload: ByteCursor,
    ) -> Option<()> {
        let (_connection_id, id) = (payload.take(8)?, read_context_id(&mut payload)?);
        let find_stage = |opcode| ASP_NET_STAGES.iter().find(|stage| stage.0 == opcode);
        let (is_start, stage) = match event.id {
            START => {
                let [method, path] =
                    [payload.read_null_terminated()?, payload.read_null_terminated()?]
                        .map(String::from_utf8_lossy);
                self.start_request(id, Layer::AspNet, event).set_target(&method, &path);
                return Some(());
            }
            END => return self.end_request(id, Layer::AspNet, event.ticks, None),
            ASP_NET_MODULE_ENTER | ASP_NET_MODULE_LEAVE => (
                event.id == ASP_NET_MODULE_ENTER,
                truncate_name(&decode_utf16(payload.read_utf16z()?))?,
            ),
            opcode => {
                let &(start_opcode, name) =
                    find_stage(opcode).or_else(|| find_stage(opcode.checked_sub(1)?))?;
                (opcode == start_opcode, name.to_owned())
            }
        };
        match is_start {
            true => self.requests.enter_stage(id, event.ticks, &stage),
            false => self.requests.leave_stage(id, event.ticks, &stage),
        }
    }

    pub(super) fn add_http_service_event(
        &mut self,
        event: &Event,
        mut payload: ByteCursor,
    ) -> Option<()> {
        let requests = &mut self.requests;
        match event.id {
            HTTP_RECEIVE => {
                let id = payload.read_u64()?;
                requests.received_ids.insert(event.thread_id?, id);
                self.start_request(id, Layer::HttpService, event);
            }
            HTTP_PARSE => {
                let (object, verb) =
                    (payload.read_pointer(event.pointer_size)?, payload.read_u32()?);
                let id = requests.received_ids.remove(&event.thread_id?)?;
                requests.object_ids.insert(object, id);
                let method = HTTP_METHODS.get((verb as usize).wrapping_sub(3)).unwrap_or(&"");
                // This URL has no terminator.
                requests.open_requests.get_mut(&id)?.set_target(method, &decode_utf16(payload.0));
            }
            HTTP_DELIVER => {
                requests.object_ids.remove(&payload.read_pointer(event.pointer_size)?);
                let request = requests.open_requests.get_mut(&payload.read_u64()?)?;
                let (_site, _queue_name) = (payload.read_u32()?, payload.read_utf16z()?);
                request.set_target("", &decode_utf16(payload.read_utf16z()?));
            }
            HTTP_RESPONSE | HTTP_FAST_RESPONSE => {
                let request = requests.open_requests.get_mut(&payload.read_u64()?)?;
                let (_connection_id, status) = (payload.take(8)?, payload.read_u16()?);
                request.status = Some(status);
                request.set_target(&String::from_utf8_lossy(payload.read_null_terminated()?), "");
                // The server's own thread sends the response.
                request.process.get_or_insert(self.processes.get_process_index(event.process_id?));
            }
            HTTP_SEND_COMPLETE..=HTTP_LAST_SEND_ERROR => {
                let (id, status) = (payload.read_u64()?, payload.read_u16());
                self.end_request(id, Layer::HttpService, event.ticks, status);
            }
            HTTP_SERVE_FROM_CACHE | HTTP_NOT_MODIFIED => {
                let id = requests.object_ids.remove(&payload.read_pointer(event.pointer_size)?)?;
                let status = (event.id == HTTP_NOT_MODIFIED).then_some(304);
                self.end_request(id, Layer::HttpService, event.ticks, status);
            }
            _ => {}
        }
        Some(())
    }

    fn start_request(&mut self, id: u64, layer: Layer, event: &Event) -> &mut OpenRequest {
        self.record_activity(event.ticks);
        let pid = event.process_id.filter(|_| layer != Layer::HttpService);
        let process = pid.map(|pid| self.processes.get_process_index(pid));
        // The time before IIS's start event is spent in the queue of HTTP.sys.
        let stage = self.requests.intern_stage(match layer {
            Layer::HttpService => "HTTP.sys",
            Layer::AspNet => "ASP.NET",
            Layer::Iis => "IIS",
        });
        self.requests.advance_request(id, event.ticks);
        let request = self.requests.open_requests.entry(id).or_insert_with(|| OpenRequest {
            layer,
            process,
            method: String::new(),
            path: String::new(),
            status: None,
            start_ticks: event.ticks,
            last_ticks: event.ticks,
            open_stages: vec![stage],
            stage_ticks: FxHashMap::default(),
        });
        if layer > request.layer {
            (request.layer, request.process, request.open_stages) = (layer, process, vec![stage]);
        }
        request
    }

    fn end_request(
        &mut self,
        id: u64,
        layer: Layer,
        ticks: i64,
        status: Option<u16>,
    ) -> Option<()> {
        self.record_activity(ticks);
        let request = self.requests.advance_request(id, ticks)?;
        request.status = status.or(request.status);
        if layer >= request.layer {
            let request = self.requests.open_requests.remove(&id)?;
            self.record_request(request, true);
        }
        Some(())
    }

    /// Records the requests that are in progress at `end_ticks`.
    pub(super) fn record_open_requests(&mut self, end_ticks: i64) {
        let mut ids: Vec<_> = self.requests.open_requests.keys().copied().collect();
        ids.sort_unstable();
        for id in ids {
            self.requests.advance_request(id, end_ticks);
            if let Some(request) = self.requests.open_requests.remove(&id) {
                self.record_request(request, false);
            }
        }
    }

    /// A request belongs to the time range if it starts there.
    fn record_request(&mut self, request: OpenRequest, is_finished: bool) {
        if request.path.is_empty() || !self.count_event("requests", request.start_ticks) {
            return;
        }
        let duration_ms = self.clock.compute_elapsed_ms(request.start_ticks, request.last_ticks);
        let index = request.process.unwrap_or_else(|| self.processes.get_process_index(SYSTEM_PID));
        let stats = self.processes.processes[index as usize].get_stats_mut();
        let entry_count = stats.requests.len() + stats.request_details.stage_ms.len();
        let mut route = format!("{} {}", request.method, replace_ids(&request.path));
        if stats.requests.len() >= MAX_ROUTE_COUNT && !stats.requests.contains_key(&route) {
            route = OTHER_ROUTES.to_owned();
        }
        let route_stats = stats.requests.entry(route).or_default();
        if is_finished {
            route_stats.finished.record(duration_ms);
            route_stats.failed += u64::from(request.status >= Some(500));
        } else {
            route_stats.unfinished += 1;
            route_stats.unfinished_ms += duration_ms;
        }
        let stages = request.stage_ticks.into_iter().map(|(stage, ticks)| {
            (&*self.requests.stage_names[stage], self.clock.compute_elapsed_ms(0, ticks))
        });
        let record = RequestRecord {
            method: request.method,
            path: request.path,
            status: request.status.filter(|_| is_finished),
            start_ms: self.clock.to_unix_ms(request.start_ticks),
            duration_ms,
            is_finished,
            slowest_stage: None,
        };
        stats.request_details.add(record, stages);
        let new_entry_count =
            stats.requests.len() + stats.request_details.stage_ms.len() - entry_count;
        self.processes.memory_size += new_entry_count * 2048;
    }
}

impl OpenRequest {
    /// Keeps the earlier values, which are from before any rewrite of the URL.
    fn set_target(&mut self, method: &str, url: &str) {
        let url = url.split(['?', '\0']).next().unwrap_or_default();
        let path = match url.split_once("://").filter(|_| !url.starts_with('/')) {
            Some((_, rest)) => rest.find('/').map_or("/", |start| &rest[start..]),
            None => url,
        };
        for (field, value) in [(&mut self.method, method), (&mut self.path, path)] {
            if field.is_empty() {
                *field = truncate_name(value).unwrap_or_default();
            }
        }
    }
}

/// HTTP.sys's request id is the first half of the context GUID, or the second before IIS 8.
fn read_context_id(payload: &mut ByteCursor) -> Option<u64> {
    let (first_half, second_half) = (payload.read_u64()?, payload.read_u64()?);
    Some(if first_half == 0 { second_half } else { first_half })
}
