//! Extracts the fatal error from the last lines that a runtime printed.
//!
//! Invariant: only the error's type, the first line of its message, and the names of its frames
//! are returned. Other log text, source lines and argument values never are.

mod dotnet;
mod go;
mod java;
mod python;

use fleetcap_protocol::{
    model::Runtime,
    observations::{FatalError, StackFrame},
};

pub use self::java::parse_crash_log;
use crate::os::sanitize_name;

const MAX_FRAMES: usize = 128;
/// The maximum number of lines of a message, between an error's header and its first frame.
const MAX_MESSAGE_LINES: usize = 20;
/// An error that the process could have survived counts only if at most this many lines follow it.
const MAX_TRAILING_LINES: usize = 3;

struct ParsedError {
    error: FatalError,
    /// The runtime prints this kind of error only when it ends the process or its main thread.
    is_always_fatal: bool,
    /// The index of the first line after the error.
    end_index: usize,
}

/// Finds the last error in `log`. `has_failed` means that the exit status is known to be a failure.
pub fn find_fatal_error(runtime: Runtime, log: &str, has_failed: bool) -> Option<FatalError> {
    let lines: Vec<&str> = log.lines().filter(|line| !line.trim().is_empty()).collect();
    let parse_error = match runtime {
        Runtime::Dotnet => dotnet::parse_error,
        Runtime::Go => go::parse_error,
        Runtime::Java => java::parse_error,
        Runtime::Python => python::parse_error,
        _ => return None,
    };
    (0..lines.len()).rev().find_map(|index| {
        let ParsedError { error, is_always_fatal, end_index } = parse_error(&lines[index..])?;
        let is_last = lines.len() - (index + end_index) <= MAX_TRAILING_LINES;
        (is_always_fatal || (has_failed && is_last)).then_some(error)
    })
}

fn build_error(type_name: &str, message: &str, mut frames: Vec<StackFrame>) -> FatalError {
    // A stack overflow repeats its frames.
    frames.dedup();
    frames.truncate(MAX_FRAMES);
    FatalError { type_name: sanitize_name(type_name), message: message.to_owned(), frames }
}

fn build_frame(function: &str, module: &str) -> StackFrame {
    StackFrame { function: sanitize_name(function), module: sanitize_name(module) }
}

/// Splits `TYPE: MESSAGE` or `TYPE`. .NET may print an error code in parentheses after the type.
fn split_exception(text: &str) -> Option<(&str, &str)> {
    let (head, message) = text.split_once(':').unwrap_or((text, ""));
    let type_name = head.split(" (").next()?.trim();
    let is_type_character = |c: char| c.is_alphanumeric() || "._$+`[],<>".contains(c);
    let is_type =
        type_name.chars().all(is_type_character) && type_name.contains(char::is_uppercase);
    is_type.then(|| (type_name, message.trim()))
}

/// Builds the error of `chain`, which lists an exception and its causes. The exceptions whose
/// types end in one of `wrapper_types` only transport their cause.
fn build_chained_error(
    chain: &[(&str, &str)],
    wrapper_types: &[&str],
    frames: Vec<StackFrame>,
) -> Option<FatalError> {
    let is_wrapper = |type_name: &str| wrapper_types.iter().any(|name| type_name.ends_with(name));
    let root_cause = chain.last()?;
    let exception = chain.iter().find(|(name, _)| !is_wrapper(name)).unwrap_or(root_cause);
    let message = match exception == root_cause {
        true => exception.1.to_owned(),
        false => format!("{} (caused by {}: {})", exception.1, root_cause.0, root_cause.1),
    };
    Some(build_error(exception.0, &message, frames))
}

/// Returns `NAME` from a .NET or Java line `at NAME(...)`.
fn parse_at_line(line: &str) -> Option<&str> {
    let (name, _) = line.trim().strip_prefix("at ")?.split_once('(')?;
    let name = name.split('[').next()?;
    (name.contains('.') && !name.contains(' ')).then_some(name)
}
