//! Overwrites the command lines and environment values in a recording.
//!
//! Disabling their events is not enough: a JVM writes an event to every recording if any recording
//! enables it, and `JFR.start` accepts event settings only from Java 17.
//!
//! Invariant: no size or offset changes, so every JFR reader still opens the file.

use std::ops::Range;

use rustc_hash::FxHashSet;

use crate::chunk::{Chunk, Header, StringLocation};

const SECRET_FIELDS: &[(&str, &[&str])] = &[
    ("jdk.ActiveRecording", &["destination"]),
    ("jdk.InitialEnvironmentVariable", &["value"]),
    ("jdk.InitialSecurityProperty", &["value"]),
    ("jdk.InitialSystemProperty", &["value"]),
    ("jdk.JVMInformation", &["jvmArguments", "jvmFlags", "javaArguments"]),
    ("jdk.JavaAgent", &["options"]),
    ("jdk.NativeAgent", &["options"]),
    ("jdk.ProcessStart", &["command"]),
    ("jdk.SecurityPropertyModification", &["value"]),
    ("jdk.StringFlag", &["value"]),
    ("jdk.StringFlagChanged", &["oldValue", "newValue"]),
    ("jdk.SystemProcess", &["commandLine"]),
];

const EXCEPTION_MESSAGE_FIELDS: &[(&str, &[&str])] =
    &[("jdk.JavaErrorThrow", &["message"]), ("jdk.JavaExceptionThrow", &["message"])];

/// Redacts the chunks of one recording, in order.
#[derive(Clone, Default)]
pub struct Redactor {
    /// The class and key of each secret in the string pool. A later chunk can repeat the entry.
    secret_constants: FxHashSet<(u64, u64)>,
    /// Fields to overwrite in addition to `SECRET_FIELDS`.
    extra_fields: &'static [(&'static str, &'static [&'static str])],
}

impl Redactor {
    /// Creates a redactor that also overwrites the message of each exception and error.
    pub fn with_exception_messages() -> Self {
        Self { extra_fields: EXCEPTION_MESSAGE_FIELDS, ..Self::default() }
    }

    /// Redacts `body`, the bytes after `header`. Returns `None`, with `body` unchanged, if the
    /// chunk is corrupt.
    pub fn redact_chunk(&mut self, header: &Header, body: &mut [u8]) -> Option<()> {
        let secrets = self.find_secrets(&Chunk::parse(header, body)?)?;
        for (range, is_varint) in secrets {
            let continuation_mask = if is_varint { 0x80 } else { 0 };
            for byte in &mut body[range] {
                *byte = *byte & continuation_mask | b'*';
            }
        }
        Some(())
    }

    /// Returns the byte range of each secret's characters, and whether they are varints.
    fn find_secrets(&mut self, chunk: &Chunk) -> Option<Vec<(Range<usize>, bool)>> {
        let mut locations = Vec::new();
        for event in chunk.iter_events() {
            let event = event?;
            let event_type = chunk.get_class_name(event);
            let fields = SECRET_FIELDS
                .iter()
                .chain(self.extra_fields)
                .filter(|(name, _)| *name == event_type);
            for field in fields.flat_map(|(_, fields)| *fields) {
                match chunk.locate_string_field(event, field) {
                    Some(StringLocation::Constant(id)) => _ = self.secret_constants.insert(id),
                    location => locations.extend(location),
                }
            }
        }
        chunk.visit_constants(|id, value| {
            if self.secret_constants.contains(&id) {
                locations.push(chunk.locate_string(value)?);
            }
            Some(())
        })?;
        let ranges = locations.into_iter().filter_map(|location| match location {
            StringLocation::Inline { range, is_varint } => Some((range, is_varint)),
            StringLocation::Constant(_) => None,
        });
        Some(ranges.collect())
    }
}
