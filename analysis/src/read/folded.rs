//! Folded stacks: one line per stack, `main;handle;parse 42`.
//!
//! Invariant: a frame that identifies a process or a thread is not part of the stack. It differs on
//! every host, and py-spy puts the command line in it.

use std::{borrow::Cow, fs::File};

use super::{
    Caveat, ReadError, Reader, Recording,
    caveats::truncate_name,
    lines::{self, LineStatus, is_blank_or_comment},
    samples::{Sample, SampleState},
    source::MemoryBudget,
    spec::{FormatSpec, group_by_capture, has_suffix},
};
use crate::model::{Profile, add_saturating};

pub(super) const FORMAT: FormatSpec = FormatSpec {
    name: ".folded",
    matches_name: |name| has_suffix(name, &[".folded", ".folded.txt", ".collapsed"]),
    matches_content: |prefix| is_folded(prefix.lines),
    stem_suffixes: &[".folded", ".folded.txt", ".collapsed"],
    group_files: |sources, _| group_by_capture(sources),
    create_reader: |_| Box::new(FoldedReader::default()),
};

/// The first line of a file of the `py-spy` recipe with `idle=true`.
const WALL_CLOCK_COMMENT: &str = "# wall-clock samples";

#[derive(Default)]
struct FoldedReader {
    budget: MemoryBudget,
}

impl Reader for FoldedReader {
    fn read(&mut self, file: File, recording: &mut Recording) -> Result<(), ReadError> {
        recording.reject_time_range()?;
        let (mut state, mut is_in_command_line) = (SampleState::Running, false);
        let result =
            lines::read_all_lines(self.budget.open(file)?, "`caller;callee COUNT`", |line| {
                is_in_command_line |= starts_with_process_frame(line);
                let parts = if is_in_command_line {
                    // A command line can contain line breaks.
                    let Some(parts) = split_after_command_line(line) else {
                        return Ok(LineStatus::Ignored);
                    };
                    is_in_command_line = false;
                    Some(parts)
                } else if line == WALL_CLOCK_COMMENT {
                    state = SampleState::Blocked;
                    return Ok(LineStatus::Ignored);
                } else if is_blank_or_comment(line) {
                    split_stack_and_count(line).filter(|(frames, _)| frames.contains(';'))
                } else {
                    split_stack_and_count(line)
                };
                let Some((frames, count)) = parts else {
                    return Ok(if is_blank_or_comment(line) {
                        LineStatus::Ignored
                    } else {
                        LineStatus::Malformed
                    });
                };
                let (thread, thread_name, frames) = split_thread_frame(frames);
                if !thread_name.is_empty() {
                    recording
                        .thread_names
                        .entry(thread)
                        .or_insert_with(|| truncate_name(thread_name));
                }
                let frames = frames.split(';').map(str::trim);
                let mut stack = Profile::ROOT;
                for frame in frames.filter(|frame| !frame.is_empty()) {
                    let frame = strip_line_number(frame);
                    let name = recording.profile.intern_frame(&frame, find_module(&frame));
                    stack = recording.profile.intern_stack(stack, name);
                    self.budget.check_profile(&recording.profile, 0)?;
                }
                if state == SampleState::Blocked {
                    recording.stats.caveats.add(Caveat::WallClockSamples, count);
                }
                add_saturating(&mut recording.stats.events, count);
                recording.add_sample(Sample {
                    thread,
                    time_ms: None,
                    stack,
                    state,
                    count,
                    nanoseconds: 0,
                })?;
                Ok(LineStatus::Parsed)
            });
        result.and(if is_in_command_line { Err(ReadError::Truncated) } else { Ok(()) })
    }
}

/// Whether the first lines of a file, without comments, are folded stacks.
fn is_folded(lines: &[&str]) -> bool {
    // The header of a tar archive has NUL bytes, and then its first file's content.
    lines.iter().all(|line| !line.contains('\0') && split_stack_and_count(line).is_some())
        && lines.iter().any(|line| line.contains(';'))
}

/// py-spy's `--subprocesses` starts a stack with `process PID:"COMMAND COMMAND_LINE_OFFSET"` for each ancestor.
fn starts_with_process_frame(line: &str) -> bool {
    let parts = line.trim_start().strip_prefix("process ").and_then(|rest| rest.split_once(":\""));
    parts.is_some_and(|(pid, _)| pid.parse::<u32>().is_ok())
}

/// A command line is not escaped, so it ends at the last quote that ends a frame.
fn split_after_command_line(line: &str) -> Option<(&str, u64)> {
    let (frames, count) = split_stack_and_count(line)?;
    let frames = if frames.ends_with('"') { "" } else { frames.rsplit_once("\";")?.1 };
    Some((frames, count))
}

/// Splits off py-spy's `thread (ID): NAME` or async-profiler's `[NAME tid=ID]`, and returns the id,
/// the name and the remaining frames. A name can contain `;`.
fn split_thread_frame(frames: &str) -> (u64, &str, &str) {
    let split_py_spy_frame = || {
        let (id, rest) = frames.strip_prefix("thread (")?.split_once(')')?;
        let id =
            id.strip_prefix("0x").map_or_else(|| id.parse(), |hex| u64::from_str_radix(hex, 16));
        // Each Python frame ends with its file in parentheses.
        let first_frame_end = rest.find(");").unwrap_or(rest.len());
        let (name, frames) =
            rest.split_at(rest[..first_frame_end].rfind(';').unwrap_or(rest.len()));
        Some((id.ok()?, name.trim_start_matches(": "), frames))
    };
    let split_async_profiler_frame = || {
        let (name, rest) = frames.strip_prefix('[')?.rsplit_once("tid=")?;
        let (id, frames) = rest.split_once(']')?;
        Some((id.parse::<u32>().ok()?.into(), name.trim_end(), frames))
    };
    split_py_spy_frame().or_else(split_async_profiler_frame).unwrap_or((0, "", frames))
}

/// Returns the file in `work (app/jobs.py)` or ``libc.so.6`read``, or the kernel for `read_[k]`.
fn find_module(frame: &str) -> &str {
    let python_file = frame.strip_suffix(')').and_then(|rest| rest.rsplit_once(" ("));
    match (python_file, frame.split_once('`')) {
        (Some((_, file)), _) if file.ends_with(".py") || file.starts_with('<') => file,
        // In a .NET name, a backtick precedes the number of type parameters.
        (_, Some((binary, function))) if !function.starts_with(|c: char| c.is_ascii_digit()) => {
            binary
        }
        _ if frame.ends_with("_[k]") => "[kernel]",
        _ => "",
    }
}

fn split_stack_and_count(line: &str) -> Option<(&str, u64)> {
    let (frames, count) = line.rsplit_once(char::is_whitespace)?;
    // Some converters write fractions.
    let parse_fraction = || count.parse().ok().filter(|n| (0.0..1e19).contains(n));
    let parse_rounded = || parse_fraction().map(|n: f64| n.round() as u64);
    Some((frames, count.parse().ok().or_else(parse_rounded)?))
}

/// Removes the line number from a py-spy frame such as `work (app.py:12)`, to merge by function.
fn strip_line_number(frame: &str) -> Cow<'_, str> {
    let location = frame.strip_suffix(')').and_then(|rest| rest.rsplit_once(':'));
    match location {
        Some((rest, line)) if rest.contains(" (") && line.parse::<u32>().is_ok() => {
            format!("{rest})").into()
        }
        _ => frame.into(),
    }
}
