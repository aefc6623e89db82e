//! Decodes the stream of one EventPipe session into events, with their metadata and stacks.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result};

use super::{
    format::{
        Completeness, Cursor, ObjectKind, ObjectSplitter, Record, TRACE_BODY_SIZE, encode_string,
        parse_records,
    },
    providers::{DIAGNOSTIC_SOURCE_EVENTS, DIAGNOSTIC_SOURCE_PROVIDER},
};

#[derive(Default)]
pub struct StreamDecoder {
    splitter: ObjectSplitter,
    tables: Tables,
}

pub enum Item<'a> {
    Header(TraceHeader),
    Event(Event<'a>),
    /// The number of events that the runtime dropped because its buffer was full.
    DroppedEvents(u32),
    SequencePoint,
}

/// The body of the `Trace` object.
#[derive(Clone, Copy)]
pub struct TraceHeader {
    pub body: [u8; TRACE_BODY_SIZE],
    pub start_ticks: i64,
    pub ticks_per_second: i64,
    pub pointer_size: usize,
}

pub struct Event<'a> {
    pub metadata: &'a Arc<Metadata>,
    pub record: &'a Record,
    /// Return addresses of `pointer_size` bytes each. The leaf is first.
    pub stack: &'a [u8],
    pub payload: &'a mut [u8],
}

pub struct Metadata {
    pub provider: String,
    pub event_id: u32,
    /// The metadata row without its id.
    pub row: Vec<u8>,
}

#[derive(Default)]
struct Tables {
    metadata: HashMap<u32, Arc<Metadata>>,
    stacks: HashMap<u32, Vec<u8>>,
    /// The latest sequence number of each capturing thread.
    sequence_numbers: HashMap<u64, u32>,
}

impl StreamDecoder {
    /// Calls `visit` with each item of the blocks that `bytes` completes.
    pub fn push_bytes(
        &mut self,
        bytes: &[u8],
        visit: &mut impl FnMut(Item) -> Result<()>,
    ) -> Result<()> {
        let tables = &mut self.tables;
        self.splitter.push_bytes(bytes, |kind, body| match kind {
            ObjectKind::Trace => {
                visit(Item::Header(TraceHeader::parse(body).context("invalid trace header")?))
            }
            ObjectKind::Metadata => tables.read_metadata(body).context("invalid metadata block"),
            ObjectKind::Stacks => tables.read_stacks(body).context("invalid stack block"),
            ObjectKind::Events => tables.visit_events(body, visit),
            ObjectKind::SequencePoint => {
                let dropped_count =
                    tables.read_sequence_point(body).context("invalid sequence point")?;
                visit(Item::DroppedEvents(dropped_count))?;
                visit(Item::SequencePoint)
            }
        })
    }

    pub fn get_completeness(&self) -> Completeness {
        self.splitter.get_completeness()
    }
}

impl TraceHeader {
    fn parse(body: &[u8]) -> Option<Self> {
        let mut cursor = Cursor::new(body);
        let _system_time = cursor.read_bytes(16)?;
        let header = Self {
            body: body.try_into().ok()?,
            start_ticks: cursor.read_u64()? as i64,
            ticks_per_second: cursor.read_u64()? as i64,
            pointer_size: cursor.read_u32()? as usize,
        };
        (header.ticks_per_second > 0 && matches!(header.pointer_size, 4 | 8)).then_some(header)
    }

    pub fn to_ticks(self, duration: std::time::Duration) -> i64 {
        (duration.as_secs_f64() * self.ticks_per_second as f64) as i64
    }

    pub fn iter_addresses(self, stack: &[u8]) -> impl Iterator<Item = u64> {
        stack.chunks_exact(self.pointer_size).map(|pointer| {
            let mut bytes = [0; 8];
            bytes[..pointer.len()].copy_from_slice(pointer);
            u64::from_le_bytes(bytes)
        })
    }
}

impl Metadata {
    fn parse(mut row: Vec<u8>) -> Option<Self> {
        let mut cursor = Cursor::new(&row);
        let (provider, mut event_id) = (cursor.read_string()?, cursor.read_u32()?);
        // This provider numbers its events in the order of their first use.
        if provider == DIAGNOSTIC_SOURCE_PROVIDER {
            let name = cursor.read_string()?;
            let entry = DIAGNOSTIC_SOURCE_EVENTS.iter().find(|entry| entry.1 == name);
            event_id = entry.map_or(0, |entry| entry.0);
            let offset = encode_string(&provider).len();
            row[offset..offset + 4].copy_from_slice(&event_id.to_le_bytes());
        }
        Some(Self { provider, event_id, row })
    }

    pub fn get_key(&self) -> (&str, u32) {
        (&self.provider, self.event_id)
    }
}

impl Tables {
    fn read_metadata(&mut self, body: &[u8]) -> Option<()> {
        for record in parse_records(body) {
            let (id, row) = body[record.payload].split_first_chunk()?;
            self.metadata.insert(u32::from_le_bytes(*id), Metadata::parse(row.to_vec())?.into());
        }
        Some(())
    }

    fn read_stacks(&mut self, body: &[u8]) -> Option<()> {
        let mut cursor = Cursor::new(body);
        let first_id = cursor.read_u32()?;
        for index in 0..cursor.read_u32()? {
            let size = cursor.read_u32()? as usize;
            self.stacks.insert(first_id.wrapping_add(index), cursor.read_bytes(size)?.to_vec());
        }
        Some(())
    }

    /// Returns the number of dropped events that the sequence point reveals.
    fn read_sequence_point(&mut self, body: &[u8]) -> Option<u32> {
        let mut cursor = Cursor::new(body);
        let (_ticks, mut dropped_count) = (cursor.read_u64()?, 0_u32);
        for _ in 0..cursor.read_u32()? {
            let gap = self.advance_sequence(cursor.read_u64()?, cursor.read_u32()?);
            dropped_count = dropped_count.saturating_add(gap);
        }
        self.stacks.clear();
        Some(dropped_count)
    }

    /// Returns how far `sequence_number` is past the latest one of `thread`.
    fn advance_sequence(&mut self, thread: u64, sequence_number: u32) -> u32 {
        let latest = self.sequence_numbers.entry(thread).or_default();
        let gap = (sequence_number.wrapping_sub(*latest) as i32).max(0) as u32;
        *latest = latest.wrapping_add(gap);
        gap
    }

    fn visit_events(
        &mut self,
        body: &mut [u8],
        visit: &mut impl FnMut(Item) -> Result<()>,
    ) -> Result<()> {
        for record in parse_records(body) {
            // A reused thread id restarts its sequence, which gives a negative gap.
            let latest =
                self.sequence_numbers.insert(record.capturing_thread, record.sequence_number);
            let gap = record.sequence_number.wrapping_sub(latest.unwrap_or(0)) as i32;
            if gap > 1 {
                visit(Item::DroppedEvents(gap as u32 - 1))?;
            }
            let metadata = self.metadata.get(&record.metadata_id).with_context(|| {
                format!("an event refers to the undefined metadata id {}", record.metadata_id)
            })?;
            let stack = self.stacks.get(&record.stack_id).map_or(&[][..], Vec::as_slice);
            let payload = &mut body[record.payload.clone()];
            visit(Item::Event(Event { metadata, record: &record, stack, payload }))?;
        }
        Ok(())
    }
}
