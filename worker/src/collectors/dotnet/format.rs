//! The `.nettrace` format, versions 4 and 5: splits a stream into objects and records, and writes
//! objects.
//!
//! Invariant: at most one incomplete object is buffered.

use std::{
    io::{self, Write},
    ops::Range,
};

use anyhow::{Context, Result, ensure};

use super::providers::Provider;

pub const FILE_HEADER: &[u8] = b"Nettrace\x14\0\0\0!FastSerialization.1";
pub const TRACE_BODY_SIZE: usize = 48;
const END_MARKER: u8 = 1;
const BEGIN_OBJECT: u8 = 5;
const END_OBJECT: u8 = 6;
/// Runtimes write blocks of 100 kB.
const MAX_OBJECT_SIZE: usize = 16 << 20;
const BLOCK_HEADER_SIZE: u16 = 20;
const COMPRESSED_HEADERS: u16 = 1;
const OBJECT_NAMES: [(ObjectKind, &[u8]); 5] = [
    (ObjectKind::Trace, b"Trace"),
    (ObjectKind::Metadata, b"MetadataBlock"),
    (ObjectKind::Events, b"EventBlock"),
    (ObjectKind::Stacks, b"StackBlock"),
    (ObjectKind::SequencePoint, b"SPBlock"),
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Completeness {
    Empty,
    Truncated,
    Complete,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ObjectKind {
    Trace,
    Metadata,
    Events,
    Stacks,
    SequencePoint,
}

#[derive(Default)]
pub struct ObjectSplitter {
    /// Received bytes that are not consumed yet. The first is at `offset` in the stream.
    buffer: Vec<u8>,
    offset: u64,
    has_end_marker: bool,
}

pub struct ObjectWriter<W> {
    output: W,
    offset: u64,
}

/// A record's header. In a block, an absent field repeats the value of the previous record.
#[derive(Clone, Default)]
pub struct Record {
    pub metadata_id: u32,
    pub sequence_number: u32,
    pub capturing_thread: u64,
    pub thread: u64,
    pub stack_id: u32,
    pub ticks: i64,
    pub activity_id: [u8; 16],
    /// The payload's range in the block.
    pub payload: Range<usize>,
}

/// The body of an event block or a metadata block that is being written.
#[derive(Default)]
pub struct RecordBlock {
    records: Vec<u8>,
    previous: Record,
    tick_range: Option<(i64, i64)>,
}

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    bytes: &'a [u8],
    pub offset: usize,
}

impl ObjectSplitter {
    /// Calls `visit` with the body of every object that `bytes` completes.
    pub fn push_bytes(
        &mut self,
        bytes: &[u8],
        mut visit: impl FnMut(ObjectKind, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut buffer = std::mem::take(&mut self.buffer);
        buffer.extend_from_slice(bytes);
        let mut consumed_size = 0;
        while let Some(size) = self.consume_item(&mut buffer[consumed_size..], &mut visit)? {
            consumed_size += size;
            self.offset += size as u64;
        }
        buffer.drain(..consumed_size);
        ensure!(
            buffer.len() <= MAX_OBJECT_SIZE,
            "the block at byte {} exceeds the limit of {MAX_OBJECT_SIZE} bytes",
            self.offset
        );
        self.buffer = buffer;
        Ok(())
    }

    pub fn get_completeness(&self) -> Completeness {
        match (self.has_end_marker, self.offset) {
            (true, _) => Completeness::Complete,
            (false, 0) => Completeness::Empty,
            (false, _) => Completeness::Truncated,
        }
    }

    /// Returns the received part of the body, if the stream ends inside an event block.
    pub fn get_partial_event_block(&mut self) -> Option<&mut [u8]> {
        let (kind, body) = parse_object_header(&self.buffer, self.offset)?;
        (kind == Some(ObjectKind::Events)).then(|| &mut self.buffer[body.start..])
    }

    /// Consumes the file header, an object or the end marker. Returns its size, or `None` if
    /// `bytes` has only a part of it.
    fn consume_item(
        &mut self,
        bytes: &mut [u8],
        visit: &mut impl FnMut(ObjectKind, &mut [u8]) -> Result<()>,
    ) -> Result<Option<usize>> {
        let offset = self.offset;
        if offset == 0 {
            let Some(header) = bytes.get(..FILE_HEADER.len()) else { return Ok(None) };
            ensure!(
                header == FILE_HEADER,
                "the runtime did not send .nettrace version 4 or 5, so the command line cannot be \
                 redacted; upgrade fleetcap"
            );
            return Ok(Some(header.len()));
        }
        match bytes.first() {
            None => return Ok(None),
            Some(&END_MARKER) => {
                self.has_end_marker = true;
                return Ok(Some(1));
            }
            Some(&tag) => ensure!(tag == BEGIN_OBJECT, "invalid object tag {tag} at byte {offset}"),
        }
        let object = parse_object_header(bytes, offset).filter(|(_, body)| body.end < bytes.len());
        let Some((kind, body)) = object else { return Ok(None) };
        let size = body.end + 1;
        if let Some(kind) = kind {
            visit(kind, &mut bytes[body])
                .with_context(|| format!("cannot process the block at byte {offset}"))?;
        }
        Ok(Some(size))
    }
}

/// Returns the object's kind, unless it is unknown, and the range of its body. Returns `None` if
/// `bytes` ends before the start of the body.
fn parse_object_header(
    bytes: &[u8],
    stream_offset: u64,
) -> Option<(Option<ObjectKind>, Range<usize>)> {
    const TAGS_AND_VERSIONS_SIZE: usize = 11;
    let mut cursor = Cursor { bytes, offset: TAGS_AND_VERSIONS_SIZE };
    let name_size = cursor.read_u32()? as usize;
    let name = cursor.read_bytes(name_size)?;
    let kind = OBJECT_NAMES.iter().find(|entry| entry.1 == name).map(|entry| entry.0);
    let _end_of_type = cursor.read_bytes(1)?;
    let mut body_size = TRACE_BODY_SIZE;
    if kind != Some(ObjectKind::Trace) {
        body_size = cursor.read_u32()? as usize;
        cursor.read_bytes(get_padding_size(stream_offset + cursor.offset as u64))?;
    }
    Some((kind, cursor.offset..cursor.offset + body_size))
}

/// The body of a block starts at a file offset that is a multiple of 4.
fn get_padding_size(offset: u64) -> usize {
    (offset.wrapping_neg() % 4) as usize
}

impl<W: Write> ObjectWriter<W> {
    pub fn new(output: W) -> Self {
        Self { output, offset: 0 }
    }

    /// Writes the file header and the `Trace` object.
    ///
    /// The format does not state which providers a session enabled, so a reader cannot distinguish
    /// "no exceptions" from "exceptions not recorded". This writes one metadata row for each, with
    /// the provider as the event name. No event refers to these rows, so other readers ignore them.
    pub fn write_header(&mut self, trace_body: &[u8], providers: &[Provider]) -> io::Result<()> {
        /// The ids of other rows count up from 1.
        const FIRST_METADATA_ID: u32 = 0x7fff_0000;
        self.write_bytes(FILE_HEADER)?;
        self.write_object(ObjectKind::Trace, trace_body)?;
        let mut block = RecordBlock::default();
        for (index, provider) in (0..).zip(providers) {
            let row = encode_metadata(
                Provider { name: "Fleetcap-EnabledProviders", ..*provider },
                (index + 1, provider.name),
                &[],
            );
            block.add_metadata(FIRST_METADATA_ID + index, &row);
        }
        self.write_records(ObjectKind::Metadata, &mut block)
    }

    /// Writes `block` unless it is empty, and clears it.
    pub fn write_records(&mut self, kind: ObjectKind, block: &mut RecordBlock) -> io::Result<()> {
        let RecordBlock { records, tick_range, .. } = std::mem::take(block);
        let Some((first_ticks, last_ticks)) = tick_range else { return Ok(()) };
        let flags = [BLOCK_HEADER_SIZE, COMPRESSED_HEADERS].map(u16::to_le_bytes).concat();
        let ticks = [first_ticks, last_ticks].map(i64::to_le_bytes).concat();
        self.write_object(kind, &[flags, ticks, records].concat())
    }

    pub fn write_object(&mut self, kind: ObjectKind, body: &[u8]) -> io::Result<()> {
        let name = OBJECT_NAMES[kind as usize].1;
        let version = if kind == ObjectKind::Trace { 4 } else { 2 };
        let mut bytes = vec![BEGIN_OBJECT, BEGIN_OBJECT, END_MARKER];
        bytes.extend([version, version, name.len() as u32].map(u32::to_le_bytes).as_flattened());
        bytes.extend(name);
        bytes.push(END_OBJECT);
        if kind != ObjectKind::Trace {
            bytes.extend((body.len() as u32).to_le_bytes());
            bytes.resize(bytes.len() + get_padding_size(self.offset + bytes.len() as u64), 0);
        }
        self.write_bytes(&[&bytes, body, &[END_OBJECT]].concat())
    }

    pub fn write_end_marker(&mut self) -> io::Result<()> {
        self.write_bytes(&[END_MARKER])
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }

    fn write_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.offset += bytes.len() as u64;
        self.output.write_all(bytes)
    }
}

/// Returns a metadata row without its id. Each of `fields` is a `System.TypeCode` and a name.
pub fn encode_metadata(
    provider: Provider,
    (event_id, event_name): (u32, &str),
    fields: &[(u32, &str)],
) -> Vec<u8> {
    const VERSION: u32 = 0;
    let mut row = encode_string(provider.name);
    row.extend(event_id.to_le_bytes());
    row.extend(encode_string(event_name));
    row.extend(provider.keywords.to_le_bytes());
    row.extend([VERSION, provider.level, fields.len() as u32].map(u32::to_le_bytes).as_flattened());
    for (type_code, name) in fields {
        row.extend(type_code.to_le_bytes());
        row.extend(encode_string(name));
    }
    row
}

pub fn encode_string(text: &str) -> Vec<u8> {
    text.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect()
}

/// The size in bytes of the UTF-16 string at the start of `bytes`, without its terminator.
pub fn get_string_size(bytes: &[u8]) -> usize {
    let units = bytes.as_chunks().0;
    units.iter().position(|&unit| unit == [0, 0]).unwrap_or(units.len()) * 2
}

impl RecordBlock {
    pub fn add_metadata(&mut self, metadata_id: u32, row: &[u8]) {
        self.add_record(Record::default(), &[&metadata_id.to_le_bytes(), row].concat());
    }

    /// Ignores `record.payload`.
    pub fn add_record(&mut self, mut record: Record, payload: &[u8]) {
        record.payload = 0..payload.len();
        let (previous, bytes) = (&self.previous, &mut self.records);
        // A reader increments the sequence number after adding the delta, except in metadata.
        let increment = u32::from(record.metadata_id != 0);
        let sequence_delta =
            record.sequence_number.wrapping_sub(previous.sequence_number).wrapping_sub(increment);
        let changes = [
            record.metadata_id != previous.metadata_id,
            sequence_delta != 0 || record.capturing_thread != previous.capturing_thread,
            record.thread != previous.thread,
            record.stack_id != previous.stack_id,
            record.activity_id != previous.activity_id,
            false,
            false,
            record.payload != previous.payload,
        ];
        bytes.push(changes.iter().rev().fold(0, |flags, &is_set| flags << 1 | u8::from(is_set)));
        let processor_number = 0;
        for (is_present, value) in [
            (changes[0], record.metadata_id.into()),
            (changes[1], sequence_delta.into()),
            (changes[1], record.capturing_thread),
            (changes[1], processor_number),
            (changes[2], record.thread),
            (changes[3], record.stack_id.into()),
            (true, record.ticks.wrapping_sub(previous.ticks) as u64),
        ] {
            if is_present {
                append_varint(bytes, value);
            }
        }
        if changes[4] {
            bytes.extend_from_slice(&record.activity_id);
        }
        if changes[7] {
            append_varint(bytes, payload.len() as u64);
        }
        bytes.extend_from_slice(payload);
        let (first_ticks, last_ticks) = self.tick_range.unwrap_or((record.ticks, record.ticks));
        self.tick_range = Some((first_ticks.min(record.ticks), last_ticks.max(record.ticks)));
        self.previous = record;
    }

    pub fn get_size(&self) -> usize {
        self.records.len()
    }
}

fn append_varint(bytes: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
}

/// Returns each complete record of a block. Returns none unless the block has compressed record
/// headers, as every runtime writes them.
pub fn parse_records(body: &[u8]) -> Vec<Record> {
    let word = Cursor::new(body).read_u32().unwrap_or(0);
    let (header_size, flags) = (usize::from(word as u16), (word >> 16) as u16);
    let offset = if flags & COMPRESSED_HEADERS == 0 { body.len() } else { header_size };
    let (mut cursor, mut record) = (Cursor { bytes: body, offset }, Record::default());
    let parse_record = || {
        let flags = cursor.read_bytes(1)?[0];
        if flags & 1 != 0 {
            record.metadata_id = cursor.read_varint()? as u32;
        }
        if flags & 2 != 0 {
            let delta = cursor.read_varint()? as u32;
            record.sequence_number = record.sequence_number.wrapping_add(delta);
            record.capturing_thread = cursor.read_varint()?;
            let _processor_number = cursor.read_varint()?;
        }
        record.sequence_number = record.sequence_number.wrapping_add(1);
        if flags & 4 != 0 {
            record.thread = cursor.read_varint()?;
        }
        if flags & 8 != 0 {
            record.stack_id = cursor.read_varint()? as u32;
        }
        record.ticks = record.ticks.wrapping_add(cursor.read_varint()? as i64);
        if flags & 16 != 0 {
            record.activity_id = cursor.read_bytes(16)?.try_into().ok()?;
        }
        if flags & 32 != 0 {
            let _related_activity_id = cursor.read_bytes(16)?;
        }
        let payload_size =
            if flags & 128 == 0 { record.payload.len() } else { cursor.read_varint()? as usize };
        cursor.read_bytes(payload_size)?;
        record.payload = cursor.offset - payload_size..cursor.offset;
        Some(record.clone())
    };
    std::iter::from_fn(parse_record).collect()
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, offset: 0 }
    }

    pub fn read_bytes(&mut self, size: usize) -> Option<&'a [u8]> {
        let bytes = self.bytes.get(self.offset..)?.get(..size)?;
        self.offset += size;
        Some(bytes)
    }

    pub fn read_u16(&mut self) -> Option<u16> {
        self.read_bytes(2)?.try_into().ok().map(u16::from_le_bytes)
    }

    pub fn read_u32(&mut self) -> Option<u32> {
        self.read_bytes(4)?.try_into().ok().map(u32::from_le_bytes)
    }

    pub fn read_u64(&mut self) -> Option<u64> {
        self.read_bytes(8)?.try_into().ok().map(u64::from_le_bytes)
    }

    fn read_varint(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.read_bytes(1)?[0];
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    pub fn read_string(&mut self) -> Option<String> {
        let size = get_string_size(self.bytes.get(self.offset..)?);
        Some(String::from_utf16le_lossy(&self.read_bytes(size + 2)?[..size]))
    }
}
