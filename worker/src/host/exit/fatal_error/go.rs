//! Parses a Go panic or fatal error.

use fleetcap_protocol::observations::StackFrame;

use super::{ParsedError, build_error, build_frame};

const ERROR_TYPES: [&str; 5] = ["panic", "fatal error", "SIGSEGV", "SIGBUS", "SIGABRT"];
/// A stack overflow prints the system stack before the goroutine's.
const MAX_LINES_BEFORE_STACK: usize = 60;

/// Parses the error that begins at `lines[0]`. The first goroutine is the one that failed.
pub(super) fn parse_error(lines: &[&str]) -> Option<ParsedError> {
    let (type_name, message) = lines[0].split_once(": ")?;
    if !ERROR_TYPES.contains(&type_name) {
        return None;
    }
    // Goroutine 0 is the system stack of a thread that received a signal in C code.
    let is_goroutine_header = |line: &&str| {
        line.starts_with("goroutine ") && line.ends_with("]:") && !line.starts_with("goroutine 0 ")
    };
    let header_index = lines.iter().take(MAX_LINES_BEFORE_STACK).position(is_goroutine_header)?;
    let frames = lines[header_index + 1..].as_chunks().0.iter().map_while(parse_frame).collect();
    let error = build_error(type_name, message, frames);
    Some(ParsedError { error, is_always_fatal: true, end_index: lines.len() })
}

/// Parses the lines `FUNCTION(ARGUMENTS)` and `PATH:LINE +OFFSET`.
fn parse_frame([call, location]: &[&str; 2]) -> Option<StackFrame> {
    let (function, _) = call.strip_suffix(')')?.rsplit_once('(')?;
    let (path, _) = location.trim().rsplit_once(':')?;
    // The runtime prints `runtime.gopanic` as `panic`.
    let function = if function == "panic" { "runtime.gopanic" } else { function };
    (!function.contains(' ')).then(|| build_frame(function, path))
}
