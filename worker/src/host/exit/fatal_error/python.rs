//! Parses a Python traceback, and the output of `faulthandler`.

use fleetcap_protocol::observations::StackFrame;

use super::{ParsedError, build_error, build_frame, split_exception};

/// The traceback of an exception that nothing caught begins with one of these functions.
const ENTRY_FUNCTIONS: [&str; 2] = ["<module>", "_run_module_as_main"];
/// The maximum number of lines of source code and markers after a frame.
const MAX_SOURCE_LINES: usize = 12;

/// Parses the error that begins at `lines[0]`.
pub(super) fn parse_error(lines: &[&str]) -> Option<ParsedError> {
    if let Some(message) = lines[0].strip_prefix("Fatal Python error: ") {
        let stack = lines.iter().skip_while(|line| !line.starts_with("Current thread ")).skip(1);
        let frames = stack.map_while(|line| parse_frame(line)).collect();
        let error = build_error("Fatal Python error", message, frames);
        return Some(ParsedError { error, is_always_fatal: true, end_index: lines.len() });
    }
    if lines[0] != "Traceback (most recent call last):" {
        return None;
    }
    let (mut frames, mut frame_index) = (Vec::new(), 0);
    for (index, line) in lines.iter().enumerate().skip(1) {
        if let Some(frame) = parse_frame(line) {
            frames.push(frame);
            frame_index = index;
        } else if !line.starts_with(' ')
            && let Some((type_name, message)) = split_exception(line)
        {
            let is_always_fatal = ENTRY_FUNCTIONS.contains(&frames.first()?.function.as_str());
            frames.reverse();
            let error = build_error(type_name, message, frames);
            return Some(ParsedError { error, is_always_fatal, end_index: index + 1 });
        } else if index - frame_index > MAX_SOURCE_LINES {
            break;
        }
    }
    None
}

/// Parses `File "PATH", line N, in FUNCTION`. `faulthandler` omits the second comma.
fn parse_frame(line: &str) -> Option<StackFrame> {
    let (path, rest) = line.trim().strip_prefix("File \"")?.split_once("\", line ")?;
    Some(build_frame(rest.split_once(" in ")?.1, path))
}
