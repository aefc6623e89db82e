//! Parses an uncaught Java exception, and HotSpot's `hs_err` crash log.

use fleetcap_protocol::observations::{FatalError, StackFrame};

use super::{
    MAX_MESSAGE_LINES, ParsedError, build_chained_error, build_error, build_frame, parse_at_line,
    split_exception,
};

const WRAPPER_TYPES: [&str; 5] = [
    ".CompletionException",
    ".ExceptionInInitializerError",
    ".ExecutionException",
    ".InvocationTargetException",
    ".UndeclaredThrowableException",
];

/// Parses the error that begins at `lines[0]`.
pub(super) fn parse_error(lines: &[&str]) -> Option<ParsedError> {
    // -XX:+ExitOnOutOfMemoryError prints this.
    if let Some(text) = lines[0].strip_prefix("Terminating due to ") {
        let (type_name, message) = split_exception(text)?;
        let error = build_error(type_name, message, Vec::new());
        return Some(ParsedError { error, is_always_fatal: true, end_index: 1 });
    }
    let header = lines[0].strip_prefix("Exception in thread \"");
    let (thread, text) = header.and_then(|rest| rest.split_once("\" ")).unwrap_or(("", lines[0]));
    let mut chain = vec![split_exception(text).filter(|(type_name, _)| type_name.contains('.'))?];
    // An app's own handler prints no header.
    if thread.is_empty() {
        parse_at_line(lines.get(1)?)?;
    }
    let (mut stacks, mut end_index) = (vec![Vec::new()], 1);
    let mut is_suppressed = false;
    for (index, line) in lines.iter().enumerate().skip(1) {
        let stack = stacks.last_mut()?;
        if let Some(name) = parse_at_line(line) {
            // The name may begin with a class loader and a module.
            stack.extend(
                name.rsplit('/')
                    .next()
                    .filter(|_| !is_suppressed)
                    .map(|name| build_frame(name, "")),
            );
        } else if let Some(cause) = line.strip_prefix("Caused by: ").and_then(split_exception) {
            chain.push(cause);
            stacks.push(Vec::new());
            is_suppressed = false;
        } else if ["Suppressed: ", "Caused by: "].iter().any(|text| line.trim().starts_with(text)) {
            is_suppressed = true;
        } else if stack.is_empty() && index - end_index < MAX_MESSAGE_LINES {
            continue;
        } else if !line.trim().starts_with("... ") {
            break;
        }
        end_index = index + 1;
    }
    // A cause omits the frames that it shares with the exception that wraps it.
    let frames = stacks.into_iter().rev().flatten().collect();
    let error = build_chained_error(&chain, &WRAPPER_TYPES, frames)?;
    Some(ParsedError { error, is_always_fatal: thread == "main", end_index })
}

pub fn parse_crash_log(log: &str) -> Option<FatalError> {
    let mut header = log.lines().map_while(|line| line.strip_prefix('#')).map(str::trim);
    let (type_name, message) = header
        .find_map(|line| match line.split_once(' ')? {
            (signal, _) if signal.starts_with("SIG") => Some((signal, "")),
            _ if line.starts_with("Native memory allocation") => Some(("OutOfMemoryError", line)),
            _ => Some(("Internal Error", line.strip_prefix("fatal error: ")?)),
        })
        .or_else(|| log.contains("#  Internal Error").then_some(("Internal Error", "")))?;
    let list_section = |title: &'static str| {
        let lines = log.lines().skip_while(move |line| !line.starts_with(title)).skip(1);
        lines.take_while(|line| !line.is_empty() && !line.starts_with("Java frames:"))
    };
    let native_frames = list_section("Native frames:").map_while(parse_native_frame);
    let java_frames = list_section("Java frames:").filter_map(parse_java_frame);
    Some(build_error(type_name, message, native_frames.chain(java_frames).collect()))
}

/// Parses `C  [MODULE+OFFSET]  FUNCTION+OFFSET`, in which the function is optional.
fn parse_native_frame(line: &str) -> Option<StackFrame> {
    let (module, function) =
        line.strip_prefix(['C', 'V'])?.trim().strip_prefix('[')?.split_once(']')?;
    let (module, function) = (module.split("+0x").next()?, function.split("+0x").next()?.trim());
    Some(match function {
        "" => build_frame(&format!("[{module}]"), module),
        _ => build_frame(function.split('(').next()?, module),
    })
}

/// Parses `j  METHOD(SIGNATURE)+INDEX` or `J ID COMPILER METHOD(SIGNATURE) ...`.
fn parse_java_frame(line: &str) -> Option<StackFrame> {
    let (prefix, _) = line.strip_prefix(['j', 'J'])?.split_once('(')?;
    Some(build_frame(prefix.rsplit(' ').next()?, ""))
}
