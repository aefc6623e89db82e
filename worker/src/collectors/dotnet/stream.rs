//! Copies the runtime's `.nettrace` stream (format version 4 or 5) to a file, and redacts it.
//!
//! Invariant: no event reaches the file before it is redacted, so a truncated file has no secrets
//! either. At most one incomplete block is buffered.

use std::{collections::HashMap, io::Write};

use anyhow::{Context, Result, ensure};

use super::{
    format::{Completeness, Cursor, ObjectKind, ObjectSplitter, ObjectWriter, parse_records},
    providers::Provider,
    redaction::{Redactor, SensitiveField},
};

pub struct TraceWriter<W> {
    splitter: ObjectSplitter,
    copier: ObjectCopier<W>,
}

struct ObjectCopier<W> {
    output: ObjectWriter<W>,
    redactor: Redactor,
    /// The sensitive field of each event type, keyed by metadata id.
    sensitive_fields: HashMap<u32, SensitiveField>,
    providers: Vec<Provider>,
}

impl<W: Write> TraceWriter<W> {
    pub fn new(output: W, redactor: Redactor, providers: Vec<Provider>) -> Self {
        let (output, sensitive_fields) = (ObjectWriter::new(output), HashMap::new());
        let copier = ObjectCopier { output, redactor, sensitive_fields, providers };
        Self { splitter: ObjectSplitter::default(), copier }
    }

    /// Writes every object that `bytes` completes.
    pub fn push_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.splitter.push_bytes(bytes, |kind, body| self.copier.copy_object(kind, body))
    }

    /// Writes the complete events of a truncated last block, and discards its incomplete one.
    pub fn finish(mut self) -> Result<Completeness> {
        let completeness = self.splitter.get_completeness();
        if completeness == Completeness::Complete {
            self.copier.output.write_end_marker()?;
        } else if let Some(body) = self.splitter.get_partial_event_block() {
            let redacted_size = self.copier.redact_events(body);
            if redacted_size > 0 {
                self.copier.output.write_object(ObjectKind::Events, &body[..redacted_size])?;
            }
        }
        Ok(completeness)
    }
}

impl<W: Write> ObjectCopier<W> {
    fn copy_object(&mut self, kind: ObjectKind, body: &mut [u8]) -> Result<()> {
        match kind {
            ObjectKind::Trace => return Ok(self.output.write_header(body, &self.providers)?),
            ObjectKind::Metadata => self.read_metadata(body).context("invalid metadata block")?,
            ObjectKind::Events => {
                ensure!(self.redact_events(body) == body.len(), "invalid event block");
            }
            ObjectKind::Stacks | ObjectKind::SequencePoint => {}
        }
        Ok(self.output.write_object(kind, body)?)
    }

    fn read_metadata(&mut self, body: &[u8]) -> Option<()> {
        for record in parse_records(body) {
            let mut row = Cursor::new(&body[record.payload]);
            let (metadata_id, provider) = (row.read_u32()?, row.read_string()?);
            let field = SensitiveField::from_event(&provider, row.read_u32()?);
            self.sensitive_fields.insert(metadata_id, field);
        }
        Some(())
    }

    /// Returns the size of the prefix of `body` that is redacted. It ends before the first record
    /// that is incomplete or has no metadata.
    fn redact_events(&self, body: &mut [u8]) -> usize {
        let mut redacted_size = 0;
        for record in parse_records(body) {
            let Some(&field) = self.sensitive_fields.get(&record.metadata_id) else { break };
            redacted_size = record.payload.end;
            self.redactor.redact_payload(field, &mut body[record.payload]);
        }
        redacted_size
    }
}

#[cfg(test)]
mod tests {
    use super::{super::format::FILE_HEADER, *};

    fn encode_string(text: &str) -> Vec<u8> {
        text.encode_utf16().flat_map(u16::to_le_bytes).collect()
    }

    fn count_occurrences(bytes: &[u8], text: &str) -> usize {
        let pattern = encode_string(text);
        bytes.windows(pattern.len()).filter(|window| *window == pattern).count()
    }

    /// A stream with two ProcessInfo events in one block.
    fn build_stream() -> Vec<u8> {
        let build_block = |payloads: &[Vec<u8>], metadata_id| {
            let mut body = [&[20, 0, 1, 0][..], &[0; 16]].concat();
            for payload in payloads {
                body.extend([0x81, metadata_id, 0, payload.len() as u8].iter().chain(payload));
            }
            body
        };
        let provider = encode_string("Microsoft-DotNETCore-EventPipe\0");
        let row = [&[1, 0, 0, 0][..], &provider, &[1, 0, 0, 0]].concat();
        let event = encode_string("shop ZZZZ\0Linux\0");
        let mut stream = FILE_HEADER.to_vec();
        for (name, body) in [
            ("Trace", vec![0; 48]),
            ("MetadataBlock", build_block(&[row], 0)),
            ("EventBlock", build_block(&[event.clone(), event], 1)),
        ] {
            stream.extend([5, 5, 1, 2, 0, 0, 0, 2, 0, 0, 0, name.len() as u8, 0, 0, 0]);
            stream.extend(name.bytes().chain([6]));
            if name != "Trace" {
                stream.extend((body.len() as u32).to_le_bytes());
                stream.resize(stream.len().next_multiple_of(4), 0);
            }
            stream.extend(body.into_iter().chain([6]));
        }
        stream.push(1);
        stream
    }

    #[test]
    fn stream_truncated_at_any_byte_keeps_complete_events_and_no_arguments() {
        let stream = build_stream();
        for size in 0..=stream.len() {
            let mut output = Vec::new();
            let mut writer = TraceWriter::new(&mut output, Redactor::default(), Vec::new());
            stream[..size].chunks(7).for_each(|chunk| writer.push_bytes(chunk).unwrap());
            let is_complete = writer.finish().unwrap() == Completeness::Complete;

            assert_eq!(is_complete, size == stream.len());
            assert_eq!(count_occurrences(&output, "Z"), 0, "{size} bytes");
            assert_eq!(
                count_occurrences(&output, "shop ****\0Linux\0"),
                count_occurrences(&stream[..size], "shop ZZZZ\0Linux\0"),
                "{size} bytes"
            );
        }
    }

    #[test]
    fn unsupported_format_is_not_written() {
        let mut output = Vec::new();
        let mut writer = TraceWriter::new(&mut output, Redactor::default(), Vec::new());
        let version_6 = [&b"Nettrace\0\0\0\0\x06"[..], &[0; 40]].concat();
        let error = writer.push_bytes(&version_6).unwrap_err();
        assert!(error.to_string().contains("version 4 or 5"), "{error}");
        assert!(output.is_empty());
    }
}
