//! All terminal output. Results go to stdout; progress, warnings and errors go to stderr.
//!
//! Invariant: all text is sanitized here, so a host cannot inject terminal control sequences.
//! Invariant: a closed stream never terminates a command, which may still have a job to stop.

pub mod job;
pub mod plan;
pub mod progress;
mod table;

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use console::{Style, Term};
use fleetcap_protocol::{
    model::{DurationMs, Labels, Timestamp},
    text::{is_terminal_control, sanitize_text},
};
use parking_lot::Mutex;
pub use table::Table;

/// The widths of the live lines, which are redrawn in place at the bottom of the terminal.
static LIVE_LINE_WIDTHS: Mutex<Vec<usize>> = Mutex::new(Vec::new());
/// Replaces stdout and stderr while [`capture_output`] runs.
static CAPTURED_OUTPUT: Mutex<Option<String>> = Mutex::new(None);
static HAS_STDOUT_FAILED: AtomicBool = AtomicBool::new(false);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TextStyle {
    Plain,
    Dim,
    Bold,
    Success,
    Warning,
    Error,
}

/// Sanitized text and its display style.
#[derive(Debug, Clone, PartialEq)]
pub struct StyledText {
    text: String,
    style: TextStyle,
}

impl TextStyle {
    pub fn apply_to(self, text: impl Display) -> StyledText {
        StyledText { text: sanitize_text(&text.to_string()), style: self }
    }
}

impl<T: Display> From<T> for StyledText {
    fn from(text: T) -> Self {
        TextStyle::Plain.apply_to(text)
    }
}

impl StyledText {
    /// Prints to stdout.
    pub fn print_stdout(&self) {
        write_stdout(&self.render_ansi(Style::new()));
    }

    /// Prints to stderr.
    pub fn print_stderr(&self) {
        write_stderr(&format!("{}\n", self.render_ansi(Style::new().for_stderr())), Vec::new());
    }

    fn render_ansi(&self, style: Style) -> String {
        let style = match self.style {
            TextStyle::Plain => style,
            TextStyle::Dim => style.dim(),
            TextStyle::Bold => style.bold(),
            TextStyle::Success => style.green(),
            TextStyle::Warning => style.yellow(),
            TextStyle::Error => style.red().bold(),
        };
        style.apply_to(&self.text).to_string()
    }
}

pub fn print_stdout(text: impl Display) {
    StyledText::from(text).print_stdout();
}

pub fn print_stderr(text: impl Display) {
    StyledText::from(text).print_stderr();
}

/// Prints one line for each field that has a value, followed by an empty line.
pub fn print_fields<'a>(fields: impl IntoIterator<Item = (&'a str, Option<String>)>) {
    for (name, value) in fields {
        if let Some(value) = value {
            print_stdout(format!("  {name:8} {value}"));
        }
    }
    print_stdout("");
}

pub fn warn_if_truncated(listed_count: usize, limit: usize) {
    if listed_count == limit {
        print_stderr(format!("Showing the newest {limit}; increase --limit to list more."));
    }
}

pub fn print_warning(text: impl Display) {
    TextStyle::Warning.apply_to(format!("warning: {text}")).print_stderr();
}

/// Prints the first `MAX_WARNINGS` warnings. There may be one for each of thousands of hosts.
pub fn print_warnings(warnings: &[String]) {
    const MAX_WARNINGS: usize = 50;
    warnings.iter().take(MAX_WARNINGS).for_each(print_warning);
    if warnings.len() > MAX_WARNINGS {
        print_warning(format!("and {} more, which --json lists", warnings.len() - MAX_WARNINGS));
    }
}

pub fn print_error(error: &anyhow::Error) {
    TextStyle::Error.apply_to(format_error(error)).print_stderr();
}

pub fn format_error(error: &anyhow::Error) -> String {
    sanitize_text(&format!("error: {error:#}"))
}

/// Returns the result of `operation`, and the text that it would have printed.
pub async fn capture_output<T>(operation: impl Future<Output = T>) -> (T, String) {
    *CAPTURED_OUTPUT.lock() = Some(String::new());
    (operation.await, CAPTURED_OUTPUT.lock().take().unwrap_or_default())
}

/// Prints the result of [`capture_output`]. On a terminal, it replaces the screen's content.
pub fn replace_screen(text: &str) -> io::Result<()> {
    let terminal = Term::buffered_stdout();
    if !terminal.is_term() || console::is_dumb() {
        return terminal.write_line(text).and_then(|()| terminal.flush());
    }
    // Cut what does not fit, so that the first lines never scroll off the screen.
    let (row_count, column_count) = terminal.size();
    terminal.clear_screen()?;
    for line in text.lines().take(usize::from(row_count).saturating_sub(1)) {
        terminal.write_line(&console::truncate_str(line, column_count.into(), "…"))?;
    }
    terminal.flush()
}

/// Prints `document` to stdout. Control characters occur only inside JSON strings, so escaping
/// them does not change the document's value.
pub fn print_json(document: &impl serde::Serialize) {
    let text = serde_json::to_string_pretty(document).expect("output is plain data");
    let mut escaped_text = String::with_capacity(text.len());
    for character in text.chars() {
        match is_terminal_control(character) {
            true => escaped_text += &format!("\\u{:04x}", u32::from(character)),
            false => escaped_text.push(character),
        }
    }
    write_stdout(&escaped_text);
}

/// Returns whether a write to stdout failed with an error other than `BrokenPipe`.
pub fn has_stdout_failed() -> bool {
    HAS_STDOUT_FAILED.load(Relaxed)
}

fn write_stdout(text: &str) {
    if let Some(captured_output) = &mut *CAPTURED_OUTPUT.lock() {
        return captured_output.extend([text, "\n"]);
    }
    drop(EraseLiveLinesGuard);
    if let Err(error) = writeln!(io::stdout(), "{text}")
        && error.kind() != io::ErrorKind::BrokenPipe
        && !HAS_STDOUT_FAILED.swap(true, Relaxed)
    {
        print_warning(format!("cannot write the output: {error}"));
    }
}

/// Replaces the live lines with `text`. `new_widths` holds the widths of the trailing lines of
/// `text` that become the new live lines.
fn write_stderr(text: &str, new_widths: Vec<usize>) {
    if let Some(captured_output) = &mut *CAPTURED_OUTPUT.lock() {
        return captured_output.push_str(text);
    }
    let mut current_widths = LIVE_LINE_WIDTHS.lock();
    let terminal = Term::buffered_stderr();
    if !current_widths.is_empty() {
        // The lines have wrapped if the terminal was resized to a smaller width.
        let column_count = usize::from(terminal.size().1).max(1);
        let row_count =
            current_widths.iter().map(|width| width.div_ceil(column_count).max(1)).sum();
        let _ = terminal.move_cursor_up(row_count).and_then(|()| terminal.clear_to_end_of_screen());
    }
    let _ = terminal.write_str(text).and_then(|()| terminal.flush());
    *current_widths = new_widths;
}

/// Draws lines that the next output replaces, truncated to the terminal width.
pub fn draw_live_lines(lines: &[StyledText]) {
    let column_count = usize::from(Term::stderr().size().1).saturating_sub(1).max(1);
    let (mut text, mut widths) = (String::new(), Vec::new());
    for StyledText { text: full_text, style } in lines {
        let truncated_text =
            console::truncate_str(&full_text.replace(['\n', '\t'], " "), column_count, "…")
                .into_owned();
        widths.push(console::measure_text_width(&truncated_text));
        text += &(StyledText { text: truncated_text, style: *style }
            .render_ansi(Style::new().for_stderr())
            + "\n");
    }
    write_stderr(&text, widths);
}

/// Erases the live lines when it is dropped.
pub struct EraseLiveLinesGuard;

impl Drop for EraseLiveLinesGuard {
    fn drop(&mut self) {
        write_stderr("", Vec::new());
    }
}

pub fn can_redraw() -> bool {
    io::stderr().is_terminal() && !console::is_dumb()
}

pub fn can_prompt() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Prompts with `question`. Returns `true` only for "y" or "yes".
pub async fn prompt_yes_no(question: &str) -> bool {
    write_stderr(&format!("{} [y/N] ", sanitize_text(question)), Vec::new());
    let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()?.ok()).await;
    matches!(answer.ok().flatten().unwrap_or_default().trim().to_lowercase().as_str(), "y" | "yes")
}

/// Prompts before an irreversible action, unless `is_confirmed` (`--yes`) is set. Fails if the
/// user declines or there is no terminal.
pub async fn require_confirmation(is_confirmed: bool, question: &str) -> anyhow::Result<()> {
    anyhow::ensure!(
        is_confirmed || can_prompt(),
        "{question} There is no terminal for the confirmation prompt. Nothing was changed. Add \
         --yes to confirm"
    );
    anyhow::ensure!(is_confirmed || prompt_yes_no(question).await, "nothing was changed");
    Ok(())
}

/// Returns the maximum width of text on stdout, in columns.
pub fn get_stdout_width() -> usize {
    Term::stdout().size_checked().map_or(120, |(_, column_count)| column_count.into())
}

/// Formats at most `MAX_NAMES` names, such as "a, b, c and 7 more".
pub fn format_truncated_list(names: impl IntoIterator<Item = impl Display>) -> String {
    const MAX_NAMES: usize = 8;
    fleetcap_protocol::text::format_list(names, MAX_NAMES)
}

pub fn format_or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub fn format_labels(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

/// Formats the time of day in the local time zone.
pub fn format_time(time: Timestamp) -> String {
    format_local_time(time, "%H:%M:%S")
}

pub fn format_datetime(time: Timestamp) -> String {
    format_local_time(time, "%Y-%m-%d %H:%M:%S %Z")
}

fn format_local_time(time: Timestamp, format: &str) -> String {
    time.to_jiff().to_zoned_datetime(jiff::tz::TimeZone::system()).strftime(format).to_string()
}

/// Formats `age`, such as "5m ago", rounded down to the largest unit that it spans at least twice.
pub fn format_age(age: DurationMs) -> String {
    let seconds = age.as_millis() / 1000;
    let unit = [86_400, 3600, 60].into_iter().find(|unit| seconds >= 2 * unit).unwrap_or(1);
    format!("{} ago", DurationMs::from_secs(seconds / unit * unit))
}
