//! Reads text line by line. Accepts a BOM, UTF-16, CRLF, blank lines and trailing whitespace.

use std::io::{BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::{ReadError, invalid_data_error};

const MAX_LINE_BYTES: u64 = 4 << 20;

pub(super) enum LineStatus {
    Parsed,
    Malformed,
    Ignored,
}

/// Calls `parse_line` for each line except blanks and `#` comments. Continues past malformed lines.
pub(super) fn read_data_lines(
    file: impl Read,
    expected: &'static str,
    mut parse_line: impl FnMut(&str) -> Result<LineStatus, ReadError>,
) -> Result<(), ReadError> {
    read_all_lines(file, expected, |line| match is_blank_or_comment(line) {
        true => Ok(LineStatus::Ignored),
        false => parse_line(line),
    })
}

pub(super) fn is_blank_or_comment(line: &str) -> bool {
    line.is_empty() || line.trim_start().starts_with('#')
}

/// Like [`read_data_lines`] but passes every line, for formats in which data can start with `#`.
pub(super) fn read_all_lines(
    file: impl Read,
    expected: &'static str,
    mut parse_line: impl FnMut(&str) -> Result<LineStatus, ReadError>,
) -> Result<(), ReadError> {
    read_lines_with_terminator(file, expected, |line, _| parse_line(line))
}

/// Like [`read_all_lines`], but also passes whether the line ends in a line break.
pub(super) fn read_lines_with_terminator(
    file: impl Read,
    expected: &'static str,
    mut parse_line: impl FnMut(&str, bool) -> Result<LineStatus, ReadError>,
) -> Result<(), ReadError> {
    let text = DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
    let mut text = BufReader::with_capacity(1 << 16, text);
    let mut bytes = Vec::new();
    let (mut malformed_count, mut first_malformed_line, mut has_parsed_line) = (0, 0, false);
    for line_number in 1.. {
        bytes.clear();
        match (&mut text).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)? as u64 {
            0 => break,
            MAX_LINE_BYTES => {
                let limit = MAX_LINE_BYTES >> 20;
                return Err(invalid_data_error(format!(
                    "line {line_number} is longer than {limit} MB"
                )));
            }
            _ => {}
        }
        let line = String::from_utf8_lossy(&bytes);
        let line = line.trim_end();
        if line_number == 1 && line.contains('\r') && !bytes.ends_with(b"\n") {
            let cause = "contains a carriage return; save the file with LF or CRLF line endings";
            return Err(invalid_data_error(format!("line {line_number} {cause}")));
        }
        match parse_line(line, bytes.ends_with(b"\n"))? {
            LineStatus::Ignored => {}
            LineStatus::Parsed => has_parsed_line = true,
            LineStatus::Malformed
                if has_parsed_line && malformed_count == 0 && !bytes.ends_with(b"\n") =>
            {
                return Err(ReadError::Truncated);
            }
            LineStatus::Malformed => {
                first_malformed_line =
                    if malformed_count == 0 { line_number } else { first_malformed_line };
                malformed_count += 1;
            }
        }
    }
    match malformed_count {
        0 => Ok(()),
        _ => Err(ReadError::MalformedLines {
            count: malformed_count,
            first: first_malformed_line,
            expected,
        }),
    }
}
