//! Reads the `process` recipe's `counters.csv`. A row that is in two snapshots is counted once.

use std::fs::File;

use super::{
    ReadError, Reader, Recording, check_memory_limit, invalid_data_error,
    lines::{self, LineStatus},
    spec::{FormatSpec, group_by_capture, has_suffix},
};

pub(super) const FORMAT: FormatSpec = FormatSpec {
    name: "counters.csv",
    matches_name: |name| has_suffix(name, &[".csv"]) && name.contains("counters"),
    matches_content: |_| false,
    stem_suffixes: &[],
    group_files: |sources, _| group_by_capture(sources),
    create_reader: |_| Box::new(CountersReader::default()),
};

const HEADER: &str = "time_ms,pid,cpu_seconds,rss_bytes,threads,handles,read_bytes,written_bytes";

/// CPU and I/O are cumulative. `None` is unknown.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct CounterRow {
    pub run_queue_seconds: Option<f64>,
    pub anonymous_bytes: Option<f64>,
    pub cpu_seconds: Option<f64>,
    pub rss_bytes: Option<f64>,
    pub threads: Option<f64>,
    pub handles: Option<f64>,
    pub read_bytes: Option<f64>,
    pub written_bytes: Option<f64>,
}

#[derive(Default)]
struct CountersReader {
    row_count: usize,
}

impl Reader for CountersReader {
    fn read(&mut self, file: File, recording: &mut Recording) -> Result<(), ReadError> {
        let mut has_header = false;
        lines::read_data_lines(
            super::source::decompress(file)?,
            "eight cells, each a number or empty",
            |line| {
                if split_cells(line).eq(HEADER.split(',')) {
                    has_header = true;
                    return Ok(LineStatus::Parsed);
                }
                if !has_header {
                    return Err(invalid_data_error(format!("invalid header: expected `{HEADER}`")));
                }
                let Some((time_ms, pid, row)) = parse_row(line) else {
                    return Ok(LineStatus::Malformed);
                };
                recording.parsed_record_count += 1;
                if recording.time_range.contains(time_ms) {
                    if pid != 0 {
                        recording.get_process_mut(pid);
                    }
                    let rows = recording.stats.counters.entry(pid).or_default();
                    let existing = rows.entry(time_ms).or_insert_with(|| {
                        self.row_count += 1;
                        row
                    });
                    // One copy of a duplicated row may be truncated within its last number.
                    if row.written_bytes > existing.written_bytes {
                        *existing = row;
                    }
                }
                check_memory_limit(self.row_count * 256 + recording.stats.counters.len() * 4096)?;
                Ok(LineStatus::Parsed)
            },
        )
    }

    fn finish(self: Box<Self>, recording: &mut Recording) -> Result<(), ReadError> {
        recording.stats.events = self.row_count as u64;
        let iter_times = || recording.stats.counters.values().flat_map(|rows| rows.keys());
        recording.stats.span_ms = iter_times().min().copied().zip(iter_times().max().copied());
        Ok(())
    }
}

fn split_cells(line: &str) -> impl Iterator<Item = &str> {
    line.split(',').map(|cell| cell.trim().trim_matches('"'))
}

fn parse_row(line: &str) -> Option<(i64, u32, CounterRow)> {
    let mut cells = split_cells(line);
    let time_ms = cells.next()?.parse().ok()?;
    let pid = cells.next()?.parse().ok()?;
    let mut parse_next_value = || match cells.next()? {
        "" => Some(None),
        cell => (cell.parse().ok()).filter(|number| (0.0..1e19).contains(number)).map(Some),
    };
    let row = CounterRow {
        cpu_seconds: parse_next_value()?,
        rss_bytes: parse_next_value()?,
        threads: parse_next_value()?,
        handles: parse_next_value()?,
        read_bytes: parse_next_value()?,
        written_bytes: parse_next_value()?,
        ..CounterRow::default()
    };
    cells.next().is_none().then_some((time_ms, pid, row))
}
