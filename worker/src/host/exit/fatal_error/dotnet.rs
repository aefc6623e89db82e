//! Parses what the .NET runtime prints before it aborts.

use super::{
    MAX_MESSAGE_LINES, ParsedError, build_chained_error, build_error, build_frame, parse_at_line,
    split_exception,
};

/// Each header, with the type of an error that has no exception.
const HEADERS: [(&str, &str); 5] = [
    ("Unhandled exception.", "System.Exception"),
    ("Fatal error.", "System.ExecutionEngineException"),
    ("Process terminated.", "FailFast"),
    ("Stack overflow.", "System.StackOverflowException"),
    ("Out of memory.", "System.OutOfMemoryException"),
];
const WRAPPER_TYPES: [&str; 3] =
    [".AggregateException", ".TargetInvocationException", ".TypeInitializationException"];

/// Parses the error that begins at `lines[0]`.
pub(super) fn parse_error(lines: &[&str]) -> Option<ParsedError> {
    let (default_type, text) = HEADERS.iter().find_map(|(header, type_name)| {
        Some((*type_name, lines[0].strip_prefix(header)?.trim()))
    })?;
    let is_frame = |line: &&str| parse_at_line(line).is_some();
    let frame_index = lines.iter().take(MAX_MESSAGE_LINES).position(is_frame);
    let message_lines = &lines[1..frame_index.unwrap_or(1)];
    // .NET 10 prints the text of some errors on the line after the header.
    let text = match message_lines.first() {
        Some(line) if text.is_empty() && !line.starts_with("Repeat") => line,
        _ => text,
    };
    let is_separator = |line: &&str| line.trim().starts_with("---") || line.starts_with("Repeat");
    let stack_lines = frame_index.map_or(&[][..], |index| &lines[index..]).iter().copied();
    let stack_lines = stack_lines.take_while(|line| is_frame(line) || is_separator(line));
    let frames = stack_lines.filter_map(parse_at_line).map(|name| build_frame(name, "")).collect();
    let causes =
        message_lines.iter().filter_map(|line| split_exception(line.trim().strip_prefix("---> ")?));
    let error = match split_exception(text).filter(|_| default_type != "FailFast") {
        Some(exception) => {
            let chain: Vec<_> = [exception].into_iter().chain(causes).collect();
            build_chained_error(&chain, &WRAPPER_TYPES, frames)?
        }
        None => build_error(default_type, text, frames),
    };
    Some(ParsedError { error, is_always_fatal: true, end_index: lines.len() })
}
