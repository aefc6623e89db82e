//! Formats an event as a Block Kit message, for one of Slack's incoming webhooks.
//!
//! Invariant: text from hosts, alerts and users is escaped, so it cannot mention anyone or form a link.

use fleetcap_protocol::{
    api::{EventKind, RECORDER_ACTOR_PREFIX},
    text::{sanitize_text, truncate_text},
};
use serde_json::{Value, json};

pub const DEFAULT_EVENTS: &[EventKind] =
    &[EventKind::JobFinished, EventKind::ApmOverdue, EventKind::ApmCleared];

const MAX_FINDINGS: usize = 3;
/// Slack's limits are 150 characters for a header, and 3,000 for a section.
const MAX_HEADER_BYTES: usize = 150;
const MAX_SECTION_BYTES: usize = 3000;

/// Returns whether `body` is about a flight recorder's own job, which needs no message or analysis.
pub fn is_routine_event(body: &str) -> bool {
    let event: Value = serde_json::from_str(body).unwrap_or_default();
    let apm_kinds = [EventKind::ApmOverdue, EventKind::ApmCleared];
    event["data"]["by"].as_str().is_some_and(|actor| actor.starts_with(RECORDER_ACTOR_PREFIX))
        && !apm_kinds.iter().any(|kind| event["type"] == kind.as_str())
}

/// `body` is the standard event. Returns `None` if this release does not know its type.
pub fn build_message(body: &str, console_url: &str) -> Option<Value> {
    let event: Value = serde_json::from_str(body).ok()?;
    let (kind, data) = (event["type"].as_str()?.parse::<EventKind>().ok()?, &event["data"]);
    let get_text = |key: &str| data[key].as_str().unwrap_or_default();
    let (id, host) = (get_text("id"), get_text("host"));
    let job = format!("{} job {id}", get_text("recipe"));
    let (title, page) = match kind {
        EventKind::JobStarted => (format!("The {job} started"), "jobs"),
        EventKind::JobMarked => (format!("The {job} was marked"), "jobs"),
        EventKind::JobFinished => (format!("The {job} ended: {}", get_text("state")), "jobs"),
        EventKind::SnapshotUploaded => (format!("{host} uploaded a file for the {job}"), "jobs"),
        EventKind::ApmOverdue => (format!("APM is not confirmed on: {host}, in the {job}"), "jobs"),
        EventKind::ApmCleared => (format!("APM is no longer overdue on {host}"), "jobs"),
        EventKind::AlertFiring => (format!("The alert {} is firing", get_text("name")), "alerts"),
        EventKind::AlertResolved => (format!("The alert {} resolved", get_text("name")), "alerts"),
        EventKind::WorkItemFiled => ("A work item was filed".to_owned(), ""),
    };
    let mut paragraphs = list_findings(&data["findings"]);
    let summary = paragraphs.first().map_or(title.clone(), |first| format!("{title}. {first}"));
    paragraphs.extend(data["mark"]["text"].as_str().map(str::to_owned));
    paragraphs.extend(describe_origin(data));
    let link = match page {
        "" => format!("<{console_url}/jobs|Open fleetcap>"),
        _ => format!("<{console_url}/{page}/{id}|Open in fleetcap>"),
    };
    let build_text = |text: &str, max_bytes| json!({ "type": "plain_text", "text": escape_text(text, max_bytes), "emoji": false });
    let mut blocks =
        vec![json!({ "type": "header", "text": build_text(&title, MAX_HEADER_BYTES) })];
    for paragraph in paragraphs.iter().filter(|paragraph| !paragraph.is_empty()) {
        blocks.push(json!({ "type": "section", "text": build_text(paragraph, MAX_SECTION_BYTES) }));
    }
    blocks.push(
        json!({ "type": "section", "text": { "type": "mrkdwn", "text": link, "verbatim": true } }),
    );
    let text = escape_text(&summary, MAX_SECTION_BYTES);
    Some(json!({ "text": text, "mrkdwn": false, "unfurl_links": false, "blocks": blocks }))
}

/// Lists the first findings above `info`. If there is none, says so before the first summary.
fn list_findings(findings: &Value) -> Vec<String> {
    let Some(findings) = findings.as_array() else { return Vec::new() };
    let format_finding = |finding: &Value| {
        let get_text = |key: &str| finding[key].as_str().unwrap_or_default();
        let text =
            format!("[{}] {}\n{}", get_text("severity"), get_text("text"), get_text("next_step"));
        text.trim_end().to_owned()
    };
    let faults = findings.iter().filter(|finding| finding["severity"] != "info");
    let mut paragraphs: Vec<_> = faults.take(MAX_FINDINGS).map(format_finding).collect();
    if paragraphs.is_empty() {
        paragraphs.push("There is no warning. The first observation follows.".to_owned());
        paragraphs.extend(findings.first().map(format_finding));
    }
    paragraphs
}

fn describe_origin(data: &Value) -> Option<String> {
    let mut text = format!("Started by {}", data["by"].as_str()?);
    for (key, label) in [("alert", "for the alert"), ("ref", "with the reference")] {
        text.extend(data[key].as_str().map(|value| format!(" {label} {value}")));
    }
    let failed_count = data["counts"]["failed"].as_u64().filter(|&count| count > 0);
    Some(
        text + &failed_count.map_or(".".to_owned(), |count| format!(". Failed captures: {count}.")),
    )
}

/// Escapes Slack's three control characters. The result has at most `max_bytes`.
fn escape_text(text: &str, max_bytes: usize) -> String {
    let text = sanitize_text(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let mut text = truncate_text(&text, max_bytes);
    if let Some(index) = text.rfind('&').filter(|&index| !text[index..].contains(';')) {
        text.replace_range(index.., "…");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_recorder_events_that_are_not_about_apm_are_routine() {
        for (kind, actor, expected) in [
            ("job.finished", "recorder:web", true),
            ("apm.overdue", "recorder:web", false),
            ("apm.cleared", "recorder:web", false),
            ("job.finished", "trigger:slow", false),
        ] {
            let body = json!({ "type": kind, "data": { "by": actor } }).to_string();
            assert_eq!(is_routine_event(&body), expected, "{body}");
        }
    }
}
