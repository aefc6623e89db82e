//! Detects slow routes. Latency is a symptom, so it ranks below any cause on the same host.

use super::{FindingKind::Latency, context::Context, instance::Instance, ranking::Signal};
use crate::{
    format::{format_count, format_millis},
    model::CallStats,
};

const MIN_REQUEST_COUNT: u64 = 8;
/// Against a reference, the median must be `MIN_FACTOR` times as high, and higher by this much.
const MIN_EXCESS_MS: f64 = 40.0;
const MIN_FACTOR: f64 = 4.0;
/// Without one, a route must be this slow and account for most of the request time.
const MIN_ABSOLUTE_MS: f64 = 1000.0;

/// Returns the slow route with the largest share of request time.
pub(super) fn detect_slow_routes<'a>(context: &Context<'a>) -> Vec<Signal<'a>> {
    let instance = context.instance;
    let total_ms: f64 = instance.requests.values().map(CallStats::get_total_ms).sum();
    let examine_route = |(&route, requests): (&&str, &CallStats)| {
        let measure = |peer: &Instance| Some(compute_typical_ms(peer.requests.get(route)?));
        let typical_ms = measure(instance)
            .filter(|&ms| ms >= MIN_EXCESS_MS && requests.count_calls() >= MIN_REQUEST_COUNT)?;
        let reference_ms =
            (context.compute_reference(("latency", route), measure)).filter(|reference| {
                typical_ms >= (MIN_FACTOR * reference).max(reference + MIN_EXCESS_MS)
            });
        let time_share = requests.get_total_ms() / total_ms;
        if reference_ms.is_none()
            && (typical_ms < MIN_ABSOLUTE_MS || time_share < 0.5 || requests.finished.count == 0)
        {
            return None;
        }
        let measurements = format!(
            "{} ({}){}.",
            match requests.unfinished > requests.finished.count {
                true => format!("has not finished after {} on average", format_millis(typical_ms)),
                false => format!("takes {} at the median", format_millis(typical_ms)),
            },
            format_count(requests.count_calls(), "request"),
            context.format_reference(reference_ms, format_millis),
        );
        Some(Signal {
            is_relative: reference_ms.is_some(),
            subject: Some(route.to_owned()),
            redacted_text: Some(format!("A route {measurements}")),
            next_step: format!(
                "See where its threads are: {}.",
                instance.format_capture_command("threads")
            ),
            ..Signal::new_warning(Latency, instance, time_share, format!("{route} {measurements}"))
        })
    };
    instance
        .requests
        .iter()
        .filter_map(examine_route)
        .max_by(|a, b| a.impact.total_cmp(&b.impact))
        .into_iter()
        .collect()
}

/// Returns the median, or the mean age of the open requests if most have not finished.
fn compute_typical_ms(requests: &CallStats) -> f64 {
    match requests.unfinished > requests.finished.count {
        true => requests.unfinished_ms / requests.unfinished as f64,
        false => requests.finished.compute_quantile_ms(0.5),
    }
}
