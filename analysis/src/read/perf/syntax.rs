//! Parses the lines of `perf script` output.
//!
//! A header is `COMM [PID/]TID [CPU] TIME: PERIOD EVENT: REST`, and `-F` can omit any field. `COMM`
//! and `REST` are free text, so the fields are matched backwards from the event.

use crate::model::UNKNOWN_FRAME;

/// The kernel's limit on a thread name, in bytes.
pub(super) const MAX_COMM_LENGTH: usize = 15;
/// perf right-aligns a period in 10 columns, after a space.
const PERIOD_WIDTH: usize = 11;
/// The thread name and the fields must be within this many tokens of the start of the line.
const MAX_HEADER_TOKENS: usize = 32;

#[derive(Default)]
pub(super) struct Header<'a> {
    pub comm: &'a str,
    pub process_id: Option<i64>,
    pub thread_id: Option<i64>,
    pub time_ns: Option<u64>,
    pub period: Option<u64>,
    /// Without the final colon. Empty if the field is omitted.
    pub event: &'a str,
    pub rest: &'a str,
}

#[derive(Clone, Copy)]
struct Token<'a> {
    text: &'a str,
    /// The byte offsets of the whitespace before the token, and of the token's end.
    padding_start: usize,
    end: usize,
}

impl<'a> Header<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let mut end = 0;
        let tokens = line.split_whitespace().take(MAX_HEADER_TOKENS).map(|text| {
            let padding_start = end;
            end = text.as_ptr().addr() - line.as_ptr().addr() + text.len();
            Token { text, padding_start, end }
        });
        let tokens: Vec<_> = tokens.collect();
        // A thread name can look like header fields, but the real fields follow the name.
        let select_header = |has_event| {
            let candidates = (0..tokens.len())
                .filter_map(|index| Self::parse_backwards(line, &tokens[..=index], has_event));
            candidates.reduce(|selected, next| {
                if next.comm.chars().count() <= MAX_COMM_LENGTH { next } else { selected }
            })
        };
        let (with_event, without_event) = (select_header(true), select_header(false));
        let is_false_match = |header: &Self| {
            without_event.as_ref().is_some_and(|later| {
                later.rest.len() < header.rest.len()
                    && later.comm.chars().count() <= MAX_COMM_LENGTH
            })
        };
        with_event.filter(|header| !is_false_match(header)).or(without_event)
    }

    /// The last of `tokens` must be the event or, without `has_event`, the time.
    fn parse_backwards(line: &'a str, mut tokens: &[Token<'a>], has_event: bool) -> Option<Self> {
        let last = *tokens.last()?;
        let mut header = Header { rest: line[last.end..].trim_start(), ..Header::default() };
        if has_event {
            header.event = parse_event(last.text)?;
            tokens.split_off_last();
            if let [.., previous, token] = tokens {
                // Without a time, a number is the thread id unless it has a period's width.
                let is_period = parse_time(previous.text).is_some()
                    || parse_cpu(previous.text).is_some()
                    || token.end - token.padding_start >= PERIOD_WIDTH
                        && parse_thread_id(previous.text).is_some();
                header.period = pop_if(&mut tokens, |text| text.parse().ok().filter(|_| is_period));
            }
        } else {
            parse_time(last.text)?;
            header.period = header.rest.parse().ok();
        }
        header.time_ns = pop_if(&mut tokens, parse_time);
        let cpu = pop_if(&mut tokens, parse_cpu);
        let ids = pop_if(&mut tokens, parse_thread_id);
        (header.process_id, header.thread_id) = (ids.and_then(|ids| ids.0), ids.map(|ids| ids.1));
        header.comm = line[..tokens.last().map_or(0, |token| token.end)].trim_start();
        (header.time_ns.is_some() || header.thread_id.is_some() || cpu.is_some()).then_some(header)
    }

    /// Any thread can name itself `swapper`, but only the idle task has the id 0.
    pub fn is_idle(&self) -> bool {
        self.thread_id.map_or(self.comm == "swapper", |id| id == 0)
    }
}

fn pop_if<T>(tokens: &mut &[Token], parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let value = parse(tokens.last()?.text)?;
    tokens.split_off_last();
    Some(value)
}

fn parse_event(token: &str) -> Option<&str> {
    let event = token.strip_suffix(':').or(token.starts_with("PERF_RECORD_").then_some(token))?;
    event.starts_with(char::is_alphabetic).then_some(event)
}

fn parse_time(token: &str) -> Option<u64> {
    let (seconds, fraction) = token.strip_suffix(':')?.split_once('.')?;
    let scale = 10_u64.pow(9_usize.checked_sub(fraction.len())? as u32);
    let whole_ns = seconds.parse::<u64>().ok()?.checked_mul(1_000_000_000)?;
    whole_ns.checked_add(fraction.parse::<u64>().ok()? * scale)
}

fn parse_cpu(token: &str) -> Option<i32> {
    token.strip_prefix('[')?.strip_suffix(']')?.parse().ok()
}

/// Parses `TID` or `PID/TID`.
fn parse_thread_id(token: &str) -> Option<(Option<i64>, i64)> {
    match token.split_once('/') {
        Some((process_id, thread_id)) => {
            Some((Some(process_id.parse().ok()?), thread_id.parse().ok()?))
        }
        None => Some((None, token.parse().ok()?)),
    }
}

/// Returns the name and the module in `7f18c9e7 name+0x3e (/usr/lib/libc.so.6)`.
pub(super) fn parse_frame(frame: &str) -> Option<(&str, &str)> {
    let frame = frame.trim();
    let (address, rest) = frame.split_once(' ').unwrap_or((frame, UNKNOWN_FRAME));
    u64::from_str_radix(address, 16).ok()?;
    // A path can contain parentheses too.
    let name_end = rest.find(" (/").or_else(|| rest.rfind(" (")).unwrap_or(rest.len());
    let (name, module) = rest.split_at(name_end);
    let module = module.strip_prefix(" (").and_then(|module| module.strip_suffix(')'));
    let module = match module.unwrap_or_default().trim_end_matches(" (deleted)") {
        "[kernel.kallsyms]" => "[kernel]",
        "inlined" | UNKNOWN_FRAME => "",
        module => module,
    };
    Some((name.rsplit_once("+0x").map_or(name, |(name, _offset)| name), module))
}
