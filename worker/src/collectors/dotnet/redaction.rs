//! Masks the target's command line, its environment values, URL paths and SQL in event payloads.
//!
//! Invariant: a payload keeps its length and its string terminators, so every reader can parse it.

use std::{collections::HashMap, ops::Range};

use super::{
    format::get_string_size,
    providers::{
        DIAGNOSTIC_SOURCE_PROVIDER, DNS_PROVIDER, HOSTING_PROVIDER, HTTP_PROVIDER, NPGSQL_PROVIDER,
        RUNDOWN_PROVIDER, RUNTIME_PROVIDER, SAMPLE_PROVIDER, SOCKETS_PROVIDER, SQL_CLIENT_PROVIDER,
        TASKS_PROVIDER,
    },
};
use crate::host::secrets::{MIN_VALUE_CHARACTERS, split_values};

const PREFIX_SIZE: usize = MIN_VALUE_CHARACTERS * 2;
const MASK: [u8; 2] = [b'*', 0];

/// The part of an event's payload that can contain a secret.
#[derive(Clone, Copy)]
pub enum SensitiveField {
    None,
    /// The string at this byte offset.
    CommandLine(usize),
    ExceptionMessage,
    /// The payload of a managed `EventSource`, which can have a string at any offset.
    AnyString,
    /// The first fields of the payload.
    Layout(&'static [Field]),
}

#[derive(Clone, Copy)]
pub enum Field {
    /// A 32-bit integer.
    Integer,
    Text,
    /// A string that is masked completely.
    Secret,
}

#[derive(Clone, Default)]
pub struct Redactor {
    arguments: ValueSet,
    environment_values: ValueSet,
}

/// UTF-16LE strings, indexed by their first `PREFIX_SIZE` bytes.
#[derive(Clone, Default)]
struct ValueSet(HashMap<[u8; PREFIX_SIZE], Vec<Vec<u8>>>);

impl SensitiveField {
    pub fn from_event(provider: &str, event_id: u32) -> Self {
        const PROCESS_INFO: u32 = 1;
        const EXCEPTION_THROWN: u32 = 80;
        const RUNTIME_INFORMATION: u32 = 187;
        /// Ten 16-bit ids and version numbers, the startup flags and the startup mode precede it.
        const RUNTIME_COMMAND_LINE_OFFSET: usize = 25;
        use Field::{Integer, Secret, Text};
        match (provider, event_id) {
            ("Microsoft-DotNETCore-EventPipe", PROCESS_INFO) => Self::CommandLine(0),
            (RUNTIME_PROVIDER | RUNDOWN_PROVIDER, RUNTIME_INFORMATION) => {
                Self::CommandLine(RUNTIME_COMMAND_LINE_OFFSET)
            }
            (RUNTIME_PROVIDER, EXCEPTION_THROWN) => Self::ExceptionMessage,
            (RUNTIME_PROVIDER | RUNDOWN_PROVIDER | SAMPLE_PROVIDER | TASKS_PROVIDER, _) => {
                Self::None
            }
            // RequestStart: the method and the path.
            (HOSTING_PROVIDER, 3) => Self::Layout(&[Text, Secret]),
            // RequestStart: the scheme, host, port, and the path with its query.
            (HTTP_PROVIDER, 1) => Self::Layout(&[Text, Text, Integer, Secret]),
            // RequestFailed has an exception's message, and CommandStart has the SQL.
            (HTTP_PROVIDER | NPGSQL_PROVIDER, 3) => Self::Layout(&[Secret]),
            // BeginExecute: an id, the data source, the database, the SQL and a message.
            (SQL_CLIENT_PROVIDER, 1) => Self::Layout(&[Integer, Text, Secret, Secret, Secret]),
            // EndExecute: an id, a state, an error number and a message.
            (SQL_CLIENT_PROVIDER, 2) => Self::Layout(&[Integer, Integer, Integer, Secret]),
            // These have only the name of a dependency, which is often also an argument.
            (DNS_PROVIDER | SOCKETS_PROVIDER, 1) | (DIAGNOSTIC_SOURCE_PROVIDER, 6) => Self::None,
            _ => Self::AnyString,
        }
    }
}

impl Redactor {
    pub fn new(arguments: &[String], variables: &[(String, String)]) -> Self {
        let mut redactor = Self::default();
        // The joined form covers arguments that are too short to be masked individually.
        redactor.arguments.insert(&arguments.join(" "));
        arguments.iter().for_each(|argument| redactor.arguments.insert(argument));
        variables.iter().for_each(|(_, value)| redactor.environment_values.insert(value));
        redactor
    }

    pub fn redact_payload(&self, field: SensitiveField, payload: &mut [u8]) {
        match field {
            SensitiveField::None => {}
            SensitiveField::CommandLine(offset) => {
                mask_arguments(payload.get_mut(offset..).unwrap_or_default());
            }
            SensitiveField::ExceptionMessage => {
                let message_offset = (get_string_size(payload) + 2).min(payload.len());
                let sets = [&self.arguments, &self.environment_values];
                mask_values(&mut payload[message_offset..], &sets);
            }
            // Environment values are not masked here: service names equal segments of routes.
            SensitiveField::AnyString => mask_values(payload, &[&self.arguments]),
            SensitiveField::Layout(layout) => mask_fields(payload, layout),
        }
    }
}

impl ValueSet {
    /// Also inserts each value of `--name=value` and of `name=value;name=value`.
    fn insert(&mut self, text: &str) {
        for value in split_values(text) {
            let bytes: Vec<u8> = value.encode_utf16().flat_map(u16::to_le_bytes).collect();
            if let Some(&prefix) = bytes.first_chunk() {
                self.0.entry(prefix).or_default().push(bytes);
            }
        }
    }

    fn find_matches(&self, text: &[u8]) -> impl Iterator<Item = Range<usize>> {
        let prefixes = text.windows(PREFIX_SIZE).enumerate();
        prefixes.flat_map(move |(offset, prefix)| {
            let values = self.0.get(prefix).into_iter().flatten();
            let matches = values.filter(move |value| text[offset..].starts_with(value));
            matches.map(move |value| offset..offset + value.len())
        })
    }
}

/// Masks the fields of `layout` that are `Field::Secret`.
fn mask_fields(mut payload: &mut [u8], layout: &[Field]) {
    for field in layout {
        let size = match field {
            Field::Integer => 4,
            Field::Text => get_string_size(payload) + 2,
            Field::Secret => {
                let size = get_string_size(payload);
                payload[..size].as_chunks_mut().0.fill(MASK);
                size + 2
            }
        };
        payload = payload.get_mut(size..).unwrap_or_default();
    }
}

/// Keeps the program, from which TraceEvent takes the process name.
fn mask_arguments(bytes: &mut [u8]) {
    const QUOTE: [u8; 2] = [b'"', 0];
    const SEPARATORS: [[u8; 2]; 2] = [[b' ', 0], [b'\t', 0]];
    let size = get_string_size(bytes);
    let mut is_quoted = false;
    let mut units = bytes[..size].as_chunks_mut().0.iter_mut();
    for unit in units.by_ref() {
        is_quoted ^= *unit == QUOTE;
        if !is_quoted && SEPARATORS.contains(unit) {
            break;
        }
    }
    units.for_each(|unit| *unit = MASK);
}

fn mask_values(text: &mut [u8], sets: &[&ValueSet]) {
    // Matches can overlap, so all are found before any is overwritten.
    let matches: Vec<_> = sets.iter().flat_map(|set| set.find_matches(text)).collect();
    for range in matches {
        text[range].as_chunks_mut().0.fill(MASK);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_redacted(provider: &str, event_id: u32, prefix: &[u8], text: &str, expected: &str) {
        let encode_payload = |text: &str| -> Vec<u8> {
            prefix.iter().copied().chain(text.encode_utf16().flat_map(u16::to_le_bytes)).collect()
        };
        let arguments = ["--key=hunter2", "-p", "1234"].map(String::from);
        let variables = [("DB".into(), "Host=db;Password=pässword".into())];
        let mut payload = encode_payload(text);
        Redactor::new(&arguments, &variables)
            .redact_payload(SensitiveField::from_event(provider, event_id), &mut payload);
        assert_eq!(payload, encode_payload(expected));
    }

    #[test]
    fn command_line_keeps_only_the_program() {
        let provider = "Microsoft-DotNETCore-EventPipe";
        assert_redacted(provider, 1, &[], "/bin/shop -p 1\0Linux\0", "/bin/shop ****\0Linux\0");
        assert_redacted(
            "Microsoft-Windows-DotNETRuntimeRundown",
            187,
            &[0; 25],
            "\"C:\\a b.exe\" \"x y\"\0clr.dll\0",
            "\"C:\\a b.exe\" *****\0clr.dll\0",
        );
    }

    #[test]
    fn paths_and_sql_are_masked() {
        assert_redacted(HOSTING_PROVIDER, 3, &[], "GET\0/u/bob\0", "GET\0******\0");
        assert_redacted(HTTP_PROVIDER, 1, &[], "http\0db\0P\0/?k=1\0x", "http\0db\0P\0*****\0x");
        assert_redacted(NPGSQL_PROVIDER, 3, &[], "SELECT 1\0", "********\0");
        assert_redacted(SQL_CLIENT_PROVIDER, 1, &[0; 4], "db\0shop\0GO\0", "db\0****\0**\0");
    }

    #[test]
    fn values_are_masked_in_free_text() {
        assert_redacted(
            "Microsoft-Windows-DotNETRuntime",
            80,
            &[],
            "Error\0hunter2, pässword, 1234 in --key=hunter2 -p 1234\0",
            "Error\0*******, ********, 1234 in *********************\0",
        );
        assert_redacted("Shop-Events", 3, &[7], "/a/hunter2\0", "/a/*******\0");
    }
}
