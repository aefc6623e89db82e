//! Renders a report as plain text: findings, notes, then tables.

use console::{Alignment, measure_text_width, pad_str};

use super::{tables, tables::Table};
use crate::{
    detect::{Finding, FindingKind},
    format::sanitize_line,
    report::{Report, ThreadGroup},
};

/// Text columns do not shrink below this width. The line overflows instead.
const MIN_TEXT_COLUMN_WIDTH: usize = 16;
const MAX_CRASH_FRAME_COUNT: usize = 8;
const COLUMN_SEPARATOR: &str = "  ";

impl Report {
    /// Limits each table to `max_rows` rows. Wraps sentences at `width`, and truncates table cells
    /// in the middle to fit. A `width` of `usize::MAX` disables both.
    pub fn render_text(&self, max_rows: usize, width: usize) -> String {
        let mut parts = vec![wrap_text(&tables::format_summary(self), "", width)];
        if !self.findings.is_empty() {
            let items = self.findings.iter().map(|finding| render_finding(finding, width));
            parts.push(format!(
                "Findings
{}",
                items.collect::<String>()
            ));
        }
        if !self.notes.is_empty() {
            let items = self.notes.iter().map(|text| wrap_text(text, "  - ", width));
            parts.push(format!(
                "Notes
{}",
                items.collect::<String>()
            ));
        }
        if self.has_only_thread_dumps() {
            parts.extend(self.thread_groups.iter().map(|group| render_thread_group(group, width)));
        }
        let tables = tables::build_tables(self, max_rows);
        if tables.is_empty() && parts.len() == 1 {
            parts.push(wrap_text(tables::EMPTY_REPORT_MESSAGE, "", width));
        }
        parts.extend(tables.iter().map(|table| render_table(table, width)));
        parts.join("\n")
    }
}

fn render_finding(finding: &Finding, width: usize) -> String {
    let mut text = wrap_text(&finding.to_string(), "  - ", width);
    let is_fatal_error = finding.kind == FindingKind::Crash;
    let frames =
        finding.evidence.iter().filter(|_| is_fatal_error).flat_map(|evidence| &evidence.stack);
    text.extend(frames.take(MAX_CRASH_FRAME_COUNT).map(|frame| render_frame(frame)));
    let next_step = finding.next_step.as_ref();
    text.extend(
        next_step.map(|next_step| wrap_text(&format!("Next step: {next_step}"), "    ", width)),
    );
    text
}

fn render_thread_group(group: &ThreadGroup, width: usize) -> String {
    let frames = group.frames.iter().map(|frame| render_frame(frame));
    wrap_text(&group.format_heading(), "", width) + &frames.collect::<String>()
}

fn render_frame(frame: &str) -> String {
    format!("      at {}\n", sanitize_line(frame))
}

fn wrap_text(sentence: &str, bullet: &str, width: usize) -> String {
    let mut text = bullet.to_owned();
    let mut column = bullet.len();
    for word in sanitize_line(sentence).split_whitespace() {
        let length = measure_text_width(word);
        if column > bullet.len() && column + 1 + length > width {
            text += &format!("\n{:1$}", "", bullet.len());
            column = bullet.len();
        } else if column > bullet.len() {
            text.push(' ');
            column += 1;
        }
        text += word;
        column += length;
    }
    text + "\n"
}

fn render_table(table: &Table, width: usize) -> String {
    let heading = table.columns.iter().map(|&name| name.to_owned()).collect();
    let rows = (table.rows.iter()).map(|row| row.iter().map(|cell| sanitize_line(cell)).collect());
    let rows: Vec<Vec<String>> = std::iter::once(heading).chain(rows).collect();
    let max_width = |column: usize| rows.iter().map(|row| measure_text_width(&row[column])).max();
    let mut widths: Vec<_> = (0..table.columns.len()).filter_map(max_width).collect();
    let required_width: usize = widths.iter().map(|width| width + COLUMN_SEPARATOR.len()).sum();
    for _ in width..required_width {
        match widths[table.numeric_column_count..].iter_mut().max() {
            Some(max_width) if *max_width > MIN_TEXT_COLUMN_WIDTH => *max_width -= 1,
            _ => break,
        }
    }

    let mut text = format!("{}\n", table.title);
    for row in &rows {
        let mut line = String::new();
        for (column, (cell, &width)) in row.iter().zip(&widths).enumerate() {
            let alignment = match column < table.numeric_column_count {
                true => Alignment::Right,
                false => Alignment::Left,
            };
            line += COLUMN_SEPARATOR;
            line += &pad_str(&truncate_middle(cell, width), width, alignment, None);
        }
        text += line.trim_end();
        text.push('\n');
    }
    if table.omitted_row_count > 0 {
        text += &format!("{COLUMN_SEPARATOR}and {} more\n", table.omitted_row_count);
    }
    text
}

/// Keeps more of the end of `name`, which is the most specific part of a qualified name.
fn truncate_middle(name: &str, width: usize) -> String {
    if measure_text_width(name) <= width {
        return name.to_owned();
    }
    let take_chars = |chars: &mut dyn Iterator<Item = char>, max_width: usize| -> Vec<char> {
        let mut used_width = 0;
        let fits = |c: &char| {
            used_width += measure_text_width(c.encode_utf8(&mut [0; 4]));
            used_width <= max_width
        };
        chars.take_while(fits).collect()
    };
    let start = take_chars(&mut name.chars(), width / 4);
    let end = take_chars(&mut name.chars().rev(), width - width / 4 - 1);
    start.iter().chain(&['…']).chain(end.iter().rev()).collect()
}
