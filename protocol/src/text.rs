//! Helpers for formatting user-facing text.

use std::fmt::Display;

/// Formats the hint for an unknown name: the closest match in `known`, or else a list of `known`.
pub fn format_suggestion<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const MAX_LISTED_NAMES: usize = 20;
    let known: Vec<&str> = known.into_iter().collect();
    match find_closest_match(unknown, known.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None if known.is_empty() => "there are none".to_owned(),
        None if known.len() > MAX_LISTED_NAMES => {
            format!("there are {}, …", known[..MAX_LISTED_NAMES].join(", "))
        }
        None => format!("choose from {}", known.join(", ")),
    }
}

/// Returns the name in `known` of which `unknown` is probably a misspelling.
pub fn find_closest_match<'a>(
    unknown: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let compute_similarity =
        |name: &str| strsim::jaro_winkler(&unknown.to_lowercase(), &name.to_lowercase());
    let closest =
        known.into_iter().max_by(|a, b| compute_similarity(a).total_cmp(&compute_similarity(b)));
    closest.filter(|name| compute_similarity(name) > 0.85)
}

/// Truncates `text` to at most `max_bytes`, ending with an ellipsis if it was truncated.
pub fn truncate_text(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.to_owned();
    }
    format!("{}…", &text[..text.floor_char_boundary(max_bytes.saturating_sub('…'.len_utf8()))])
}

/// Whether a terminal would act on the character: a C0 or C1 control other than a line feed or a
/// tab, a Unicode `Bidi_Control`, or a line or paragraph separator.
pub fn is_terminal_control(character: char) -> bool {
    match character {
        '\n' | '\t' => false,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
            true
        }
        _ => character.is_control(),
    }
}

/// Replaces terminal control characters in untrusted text. Line feeds and tabs are preserved.
pub fn sanitize_text(text: &str) -> String {
    text.chars()
        .filter(|&c| c != '\r')
        .map(|c| if is_terminal_control(c) { char::REPLACEMENT_CHARACTER } else { c })
        .collect()
}

/// Formats a count with its noun: "1 host", "2 hosts".
pub fn format_count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Joins the first `max_count` items and counts the rest: "a, b and 7 more".
pub fn format_list(items: impl IntoIterator<Item = impl Display>, max_count: usize) -> String {
    let mut items = items.into_iter();
    let listed_items: Vec<_> =
        items.by_ref().take(max_count).map(|item| item.to_string()).collect();
    match items.count() {
        0 => listed_items.join(", "),
        omitted_count => format!("{} and {omitted_count} more", listed_items.join(", ")),
    }
}
