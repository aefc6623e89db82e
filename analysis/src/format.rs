//! Formats numbers, sizes, durations, timestamps and untrusted names for display.

use std::path::Path;

use fleetcap_protocol::text::is_terminal_control;

pub(crate) fn format_number(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", format_number(number / 1000), number % 1000),
    }
}

pub(crate) fn format_count(number: u64, noun: &str) -> String {
    let plural = if number == 1 { "" } else { "s" };
    format!("{} {noun}{plural}", format_number(number))
}

/// Formats a count per second, with a decimal if it is small.
pub(crate) fn format_rate(rate: f64) -> String {
    if rate < 10.0 { format!("{rate:.1}") } else { format_number(rate.round() as u64) }
}

/// Formats an enum's unit variant as it is in the JSON output.
pub(crate) fn format_variant(variant: impl serde::Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

pub(crate) fn format_percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

pub(crate) fn format_bytes(bytes: f64) -> String {
    bytesize::ByteSize(bytes as u64).display().si().to_string()
}

pub(crate) fn format_millis(ms: f64) -> String {
    match ms {
        ..10.0 => format!("{ms:.2} ms"),
        ..1000.0 => format!("{ms:.0} ms"),
        ..600_000.0 => format!("{:.1} s", ms / 1000.0),
        _ => format!("{:.0} min", ms / 60_000.0),
    }
}

pub(crate) fn format_signed(amount: i64, format_magnitude: impl Fn(u64) -> String) -> String {
    let sign = ["-", "", "+"][(amount.signum() + 1) as usize];
    format!("{sign}{}", format_magnitude(amount.unsigned_abs()))
}

pub(crate) fn format_utc(unix_ms: i64) -> String {
    let time = jiff::Timestamp::from_millisecond(unix_ms).unwrap_or_default();
    time.strftime("%F %T UTC").to_string()
}

/// Replaces terminal control characters, and also the line feeds and tabs that would split a table
/// row or a line of folded stacks.
pub(crate) fn sanitize_line(text: &str) -> String {
    text.replace(|c| is_terminal_control(c) || matches!(c, '\n' | '\t'), "\u{fffd}")
}

/// Formats `path` for a message, without control characters.
pub(crate) fn format_path(path: &Path) -> String {
    sanitize_line(&path.to_string_lossy())
}

/// Formats up to three of `names`, as in `a, b, c and 7 more`.
pub(crate) fn format_truncated_list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    fleetcap_protocol::text::format_list(names.into_iter().map(|name| name.as_ref().to_owned()), 3)
}
