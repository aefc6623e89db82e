//! Detects slow outbound calls: HTTP, DNS, connects, database calls and socket reads.

use super::{
    FindingKind::*,
    context::Context,
    instance::Instance,
    ranking::{MAX_SIGNAL_COUNT, Signal},
};
use crate::{
    format::{format_count, format_millis, format_percent},
    model::{CallStats, OutboundKind, OutboundTarget},
};

const MIN_CALL_COUNT: u64 = 3;
/// Against a reference, the mean latency must be `MIN_FACTOR` times as high, and higher by this much.
const MIN_EXCESS_MS: f64 = 30.0;
const MIN_FACTOR: f64 = 4.0;
/// The calls must be in progress for this share of the time, which one brief stall is not.
const MIN_CONCURRENCY: f64 = 0.1;
const MIN_ABSOLUTE_MS: f64 = 120.0;
/// The smallest shares of request time, with and without a reference.
const MIN_RELATIVE_TIME_SHARE: f64 = 0.2;
const MIN_ABSOLUTE_TIME_SHARE: f64 = 0.5;

pub(super) fn detect_slow_dependencies<'a>(context: &Context<'a>) -> Vec<Signal<'a>> {
    let calls = context
        .instance
        .outbound_calls
        .iter()
        .filter(|(_, calls)| calls.count_calls() >= MIN_CALL_COUNT);
    let signals = calls
        .filter_map(|(&target, calls)| Some((target, examine_target(context, target, calls)?)))
        .take(MAX_SIGNAL_COUNT);

    // An HTTP call includes its DNS lookup and connect. The first slow stage stands for the call.
    let get_host_name = |target: &'a OutboundTarget| match target.kind {
        OutboundKind::Dns => target.endpoint.as_str(),
        _ => target.endpoint.rsplit_once(':').map_or(target.endpoint.as_str(), |(host, _)| host),
    };
    let mut merged: Vec<(&OutboundTarget, Signal)> = Vec::new();
    for (target, signal) in signals {
        let is_same_call = |(stage, _): &&mut (&'a OutboundTarget, Signal)| match stage.kind {
            OutboundKind::Dns => {
                target.kind != stage.kind && get_host_name(stage) == get_host_name(target)
            }
            _ => stage.endpoint == target.endpoint,
        };
        match merged.iter_mut().find(is_same_call) {
            Some((_, stage)) => {
                stage.text = format!("{} So {}", stage.text, signal.text);
                stage.impact = stage.impact.max(signal.impact);
                stage.subject = signal.subject;
            }
            None => merged.push((target, signal)),
        }
    }
    merged.into_iter().map(|(_, signal)| signal).collect()
}

fn examine_target<'a>(
    context: &Context<'a>,
    target: &'a OutboundTarget,
    calls: &CallStats,
) -> Option<Signal<'a>> {
    let instance = context.instance;
    let mean_ms = calls.compute_mean_ms();
    if mean_ms < MIN_EXCESS_MS {
        return None;
    }
    let measure = |peer: &Instance| Some(peer.outbound_calls.get(target)?.compute_mean_ms());
    // Hosts often call a replica or sidecar of their own, whose address no other host uses.
    let measure_kind = |peer: &Instance| {
        let calls = peer.outbound_calls.iter().filter(|(other, _)| other.kind == target.kind);
        calls.map(|(_, calls)| calls.compute_mean_ms()).reduce(f64::max)
    };
    let reference_ms = (context.compute_reference(target, measure))
        .or_else(|| context.compute_reference(target.kind, measure_kind));
    let concurrency = calls.get_total_ms() / 1000.0 / instance.get_traced_seconds()?;
    let time_share = instance.compute_time_share(concurrency);
    // One stalled call raises the mean, so several must be slow.
    let slow_ms = calls
        .finished
        .compute_quantile_ms(1.0 - MIN_CALL_COUNT as f64 / calls.count_calls() as f64);
    let has_slow_calls = slow_ms >= mean_ms / 2.0 || calls.unfinished_ms >= calls.finished.total_ms;
    let is_relative = time_share >= MIN_RELATIVE_TIME_SHARE
        && concurrency >= MIN_CONCURRENCY
        && reference_ms.is_some_and(|reference| {
            mean_ms >= (MIN_FACTOR * reference).max(reference + MIN_EXCESS_MS)
        });
    // A long poll is slow by design. No request waits for it, and it occupies one connection.
    let get_longest_ms =
        |requests: &CallStats| requests.finished.max_ms.max(requests.unfinished_ms);
    let blocks_requests = || {
        let mut groups = instance.waits.values();
        groups.any(|group| group.is_in_request && group.mean_thread_count >= concurrency / 2.0)
    };
    let is_long_poll = match instance.requests.values().map(get_longest_ms).reduce(f64::max) {
        Some(longest_request_ms) => longest_request_ms < mean_ms / 2.0,
        None => (0.85..1.1).contains(&concurrency) && !blocks_requests(),
    };
    // A client that waits for a core measures that wait as part of its calls.
    let is_short_of_cpu =
        instance.run_queue_length >= concurrency / 4.0 && instance.run_queue_length >= 0.5;
    let is_absolute = mean_ms >= MIN_ABSOLUTE_MS
        && time_share >= MIN_ABSOLUTE_TIME_SHARE
        && !is_long_poll
        && !is_short_of_cpu;
    if !has_slow_calls || !is_relative && !is_absolute {
        return None;
    }
    let operation = match target.kind {
        OutboundKind::Dns => "DNS lookups of",
        OutboundKind::Connect => "connects to",
        OutboundKind::Http => "HTTP calls to",
        OutboundKind::Database => "database calls to",
        OutboundKind::Socket => "socket reads and writes to",
    };
    let failures = (calls.failed > 0).then(|| format!(", {} failed", calls.failed));
    let request_share = (instance.compute_request_concurrency())
        .map(|_| format!(" That is {} of request time.", format_percent(time_share)));
    let text = format!(
        "{operation} {} take {}{} on average ({}{}){}.{}",
        target.endpoint,
        if calls.unfinished_ms > 0.2 * calls.get_total_ms() { "at least " } else { "" },
        format_millis(mean_ms),
        format_count(calls.count_calls(), "call"),
        failures.unwrap_or_default(),
        context.format_reference(reference_ms.filter(|_| is_relative), format_millis),
        request_share.unwrap_or_default(),
    );

    let next_step = match is_relative {
        true => format!(
            "Check the network path from this host to {}, and which server answers it.",
            target.endpoint
        ),
        false => format!("Diagnose the service at {}.", target.endpoint),
    };
    Some(Signal {
        is_relative,
        subject: Some(target.endpoint.clone()),
        next_step,
        is_symptom: instance.is_own_endpoint(&target.endpoint),
        symptoms: [MemoryLeak, NativeMemory, Blocking]
            .into_iter()
            .chain((is_relative || calls.failed > 0).then_some(Exceptions))
            .collect(),
        ..Signal::new_warning(Dependency, instance, time_share, text)
    })
}
