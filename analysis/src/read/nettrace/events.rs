//! The middle layer of a `.nettrace` file: decodes blocks into events and resolves references.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{
    container::{Block, Header},
    interner::Interner,
    providers::{ENABLED_PROVIDERS, EnabledProvider},
};
use crate::read::bytes::{ByteCursor, decode_utf16};

const MAX_PROVIDER_NAME_SIZE: usize = 200;

pub(super) struct Event<'a> {
    pub kind: EventType,
    pub thread: u64,
    pub ticks: i64,
    /// An id in the process's interner of stacks.
    pub stack: u32,
    pub activity_id: [u8; 16],
    pub payload: ByteCursor<'a>,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct EventType {
    pub provider: Provider,
    pub id: u32,
    /// A hash of the provider name and `id`, which is the same in every file.
    pub key: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) enum Provider {
    Sampler,
    Runtime,
    Rundown,
    AspNet,
    Http,
    Dns,
    Sockets,
    Npgsql,
    SqlClient,
    DiagnosticSource,
    Tasks,
    Counters,
    /// The annotations that fleetcap's collector adds.
    Fleetcap,
    /// Writes only the process information.
    EventPipe,
    #[default]
    Other,
}

/// Holds the look-up tables of one file. Methods return `None` for a malformed block.
pub(super) struct Decoder {
    header: Header,
    kinds: FxHashMap<u32, EventType>,
    stacks: FxHashMap<u32, u32>,
    /// Version 6 refers to threads and activities by index.
    threads: FxHashMap<u64, u64>,
    activities: FxHashMap<u32, [u8; 16]>,
    sequences: FxHashMap<u64, u32>,
    pub dropped_event_count: u64,
    pub enabled_providers: Vec<EnabledProvider>,
    /// Keyed by `EventType::key`.
    pub provider_names: FxHashMap<u64, String>,
}

/// A record's header. In a compressed block, absent fields repeat the previous record's.
#[derive(Default)]
struct RecordHeader {
    metadata: u32,
    sequence: u32,
    capturing_thread: u64,
    thread: u64,
    stack: u32,
    ticks: i64,
    activity_id: [u8; 16],
    labels: u32,
    size: u32,
}

impl Decoder {
    pub fn new(header: Header) -> Self {
        Self {
            header,
            kinds: FxHashMap::default(),
            stacks: FxHashMap::default(),
            threads: FxHashMap::default(),
            activities: FxHashMap::default(),
            sequences: FxHashMap::default(),
            dropped_event_count: 0,
            enabled_providers: Vec::new(),
            provider_names: FxHashMap::default(),
        }
    }

    pub fn get_memory_size(&self) -> usize {
        let entry_count = self.stacks.len() + self.threads.len() + self.sequences.len();
        (entry_count + self.kinds.len() + self.activities.len() + self.enabled_providers.len()) * 64
            + self.provider_names.len() * (MAX_PROVIDER_NAME_SIZE + 64)
    }

    pub fn decode_events(&mut self, body: &[u8], mut visit: impl FnMut(Event)) -> Option<()> {
        let is_version_6 = self.header.is_version_6;
        // Consecutive events usually share their type and capturing thread, so both are cached.
        let mut cached_type = None;
        let mut current_sequence: Option<(u64, u32)> = None;
        let result = visit_records(body, is_version_6, |record, payload| {
            let (thread, last) = match current_sequence {
                Some(current_sequence) if current_sequence.0 == record.capturing_thread => {
                    current_sequence
                }
                _ => {
                    self.sequences.extend(current_sequence);
                    let last = self.sequences.get(&record.capturing_thread);
                    (record.capturing_thread, last.copied().unwrap_or(0))
                }
            };
            self.dropped_event_count += compute_sequence_gap(record.sequence.wrapping_sub(1), last);
            current_sequence = Some((thread, record.sequence));

            let event_type = match cached_type {
                Some((id, event_type)) if id == record.metadata => event_type,
                _ => *self.kinds.get(&record.metadata)?,
            };
            cached_type = Some((record.metadata, event_type));
            let mut event = Event {
                kind: event_type,
                thread: record.thread,
                ticks: record.ticks,
                stack: self.stacks.get(&record.stack).copied().unwrap_or(0),
                activity_id: record.activity_id,
                payload,
            };
            if is_version_6 {
                event.thread = *self.threads.get(&record.thread).unwrap_or(&record.thread);
                event.activity_id = *self.activities.get(&record.labels).unwrap_or(&[0; 16]);
            }
            visit(event);
            Some(())
        });
        self.sequences.extend(current_sequence);
        result
    }

    /// Decodes any block other than an event block into the look-up tables.
    pub fn decode_table_block(
        &mut self,
        block: Block,
        body: &[u8],
        stacks: &mut Interner,
    ) -> Option<()> {
        let mut bytes = ByteCursor(body);
        match block {
            Block::Metadata if self.header.is_version_6 => {
                read_sized_row(&mut bytes)?;
                while !bytes.is_empty() {
                    let mut row = read_sized_row(&mut bytes)?;
                    let id = row.read_varint()? as u32;
                    let provider = String::from_utf8_lossy(row.read_length_prefixed()?);
                    self.register_event_type(id, &provider, row.read_varint()? as u32);
                }
            }
            Block::Metadata => visit_records(body, false, |_, mut row| {
                let (id, provider) = (row.read_u32()?, decode_utf16(row.read_utf16z()?));
                self.register_event_type(id, &provider, row.read_u32()?);
                if provider == ENABLED_PROVIDERS {
                    let provider = EventType::new(&decode_utf16(row.read_utf16z()?), 0).provider;
                    self.enabled_providers
                        .push(EnabledProvider { provider, keywords: row.read_u64()? });
                }
                Some(())
            })?,
            Block::Stacks => {
                let first = bytes.read_u32()?;
                for index in 0..bytes.read_u32()? {
                    let size = bytes.read_u32()? as usize;
                    let stack = stacks.intern(bytes.take(size)?);
                    self.stacks.insert(first.wrapping_add(index), stack);
                }
            }
            Block::SequencePoint => self.decode_sequence_point(bytes)?,
            Block::Threads => {
                while !bytes.is_empty() {
                    let mut row = read_sized_row(&mut bytes)?;
                    let index = row.read_varint()?;
                    (self.threads).insert(index, parse_os_thread_id(row).unwrap_or(index));
                }
            }
            Block::RemovedThreads => {
                while !bytes.is_empty() {
                    let index = bytes.read_varint()?;
                    self.advance_sequence(index, bytes.read_varint()? as u32);
                    self.sequences.remove(&index);
                    self.threads.remove(&index);
                }
            }
            Block::LabelLists => {
                let first = bytes.read_u32()?;
                for index in 0..bytes.read_u32()? {
                    (self.activities)
                        .insert(first.wrapping_add(index), parse_activity_id(&mut bytes)?);
                }
            }
            Block::End | Block::Trace | Block::Events | Block::Other => {}
        }
        Some(())
    }

    fn register_event_type(&mut self, metadata_id: u32, provider: &str, event_id: u32) {
        let kind = EventType::new(provider, event_id);
        self.kinds.insert(metadata_id, kind);
        let name = &provider[..provider.floor_char_boundary(MAX_PROVIDER_NAME_SIZE)];
        self.provider_names.insert(kind.key, name.to_owned());
    }

    fn decode_sequence_point(&mut self, mut bytes: ByteCursor) -> Option<()> {
        let is_version_6 = self.header.is_version_6;
        bytes.read_u64()?;
        let flush_flags = if is_version_6 { bytes.read_u32()? } else { 0 };
        for _ in 0..bytes.read_u32()? {
            match is_version_6 {
                true => self.advance_sequence(bytes.read_varint()?, bytes.read_varint()? as u32),
                false => self.advance_sequence(bytes.read_u64()?, bytes.read_u32()?),
            }
        }
        self.stacks.clear();
        self.activities.clear();
        if flush_flags & 1 != 0 {
            self.threads.clear();
            self.sequences.clear();
        }
        if flush_flags & 2 != 0 {
            self.kinds.clear();
        }
        Some(())
    }

    /// Records that `thread` has attempted to write `sequence` events, and counts the missing ones.
    fn advance_sequence(&mut self, thread: u64, sequence: u32) {
        let last = self.sequences.entry(thread).or_default();
        let missing_count = compute_sequence_gap(sequence, *last);
        self.dropped_event_count += missing_count;
        *last = last.wrapping_add(missing_count as u32);
    }
}

/// Returns how far `sequence` is past `previous`, or 0 if a reused thread id reset the counter.
#[inline]
fn compute_sequence_gap(sequence: u32, previous: u32) -> u64 {
    (sequence.wrapping_sub(previous) as i32).max(0) as u64
}

#[inline]
fn visit_records<'a>(
    body: &'a [u8],
    is_version_6: bool,
    mut visit: impl FnMut(&RecordHeader, ByteCursor<'a>) -> Option<()>,
) -> Option<()> {
    let mut bytes = ByteCursor(body);
    let header_size = usize::from(bytes.read_u16()?);
    let is_compressed = bytes.read_u16()? & 1 != 0;
    bytes.take(header_size.checked_sub(4)?)?;
    let mut record = RecordHeader::default();
    while !bytes.is_empty() {
        match is_compressed {
            true => record.read_compressed(&mut bytes, is_version_6)?,
            false => record.read_uncompressed(&mut bytes, is_version_6)?,
        }
        visit(&record, ByteCursor(bytes.take(record.size as usize)?))?;
        if !is_compressed && !is_version_6 {
            bytes.take((bytes.0.len().wrapping_sub(body.len()) % 4).min(bytes.0.len()));
        }
    }
    Some(())
}

impl RecordHeader {
    #[inline]
    fn read_compressed(&mut self, bytes: &mut ByteCursor, is_version_6: bool) -> Option<()> {
        let flags = bytes.read_u8()?;
        if flags & 1 != 0 {
            self.metadata = bytes.read_varint()? as u32;
        }
        if flags & 2 != 0 {
            self.sequence = self.sequence.wrapping_add(bytes.read_varint()? as u32);
            self.capturing_thread = bytes.read_varint()?;
            let _processor = bytes.read_varint()?;
        }
        self.sequence = self.sequence.wrapping_add(1);
        if flags & 4 != 0 {
            self.thread = bytes.read_varint()?;
        }
        if flags & 8 != 0 {
            self.stack = bytes.read_varint()? as u32;
        }
        self.ticks = self.ticks.wrapping_add(bytes.read_varint()? as i64);
        if flags & 16 != 0 {
            match is_version_6 {
                true => self.labels = bytes.read_varint()? as u32,
                false => self.activity_id = bytes.read_array()?,
            }
        }
        if flags & 32 != 0 && !is_version_6 {
            let _related_activity = bytes.take(16)?;
        }
        if flags & 128 != 0 {
            self.size = bytes.read_varint()? as u32;
        }
        Some(())
    }

    fn read_uncompressed(&mut self, bytes: &mut ByteCursor, is_version_6: bool) -> Option<()> {
        let _size = bytes.read_u32()?;
        self.metadata = bytes.read_u32()? & 0x7fff_ffff;
        self.sequence = bytes.read_u32()?;
        self.thread = bytes.read_u64()?;
        self.capturing_thread = bytes.read_u64()?;
        let _processor = bytes.read_u32()?;
        self.stack = bytes.read_u32()?;
        self.ticks = bytes.read_u64()? as i64;
        if is_version_6 {
            self.labels = bytes.read_u32()?;
        } else {
            self.activity_id = bytes.read_array()?;
            let _related_activity = bytes.take(16)?;
        }
        self.size = bytes.read_u32()?;
        Some(())
    }
}

impl EventType {
    fn new(provider: &str, id: u32) -> EventType {
        EventType {
            provider: match provider {
                "Microsoft-DotNETCore-SampleProfiler" => Provider::Sampler,
                "Microsoft-Windows-DotNETRuntime" => Provider::Runtime,
                "Microsoft-Windows-DotNETRuntimeRundown" => Provider::Rundown,
                "Microsoft.AspNetCore.Hosting" => Provider::AspNet,
                "System.Net.Http" => Provider::Http,
                "System.Net.NameResolution" => Provider::Dns,
                "System.Net.Sockets" => Provider::Sockets,
                "Npgsql.Sql" => Provider::Npgsql,
                "Microsoft.Data.SqlClient.EventSource" => Provider::SqlClient,
                "Microsoft-Diagnostics-DiagnosticSource" => Provider::DiagnosticSource,
                "System.Threading.Tasks.TplEventSource" => Provider::Tasks,
                "System.Runtime" => Provider::Counters,
                "Fleetcap" => Provider::Fleetcap,
                "Microsoft-DotNETCore-EventPipe" => Provider::EventPipe,
                _ => Provider::Other,
            },
            id,
            key: FxBuildHasher.hash_one((provider, id)),
        }
    }
}

/// Reads a version 6 row: a 16-bit size, then that many bytes.
fn read_sized_row<'a>(bytes: &mut ByteCursor<'a>) -> Option<ByteCursor<'a>> {
    let size = bytes.read_u16()?;
    bytes.take(size.into()).map(ByteCursor)
}

fn parse_os_thread_id(mut row: ByteCursor) -> Option<u64> {
    loop {
        match row.read_u8()? {
            1 => _ = row.read_length_prefixed()?,
            2 => _ = row.read_varint()?,
            3 => return row.read_varint(),
            4 => _ = (row.read_length_prefixed()?, row.read_length_prefixed()?),
            _ => return None,
        }
    }
}

/// Reads one label list and returns its activity id. Other labels are skipped.
fn parse_activity_id(bytes: &mut ByteCursor) -> Option<[u8; 16]> {
    let mut activity = [0; 16];
    loop {
        let kind = bytes.read_u8()?;
        match kind & 0x7f {
            1 => activity = bytes.read_array()?,
            2 | 3 => _ = bytes.take(16)?,
            4 | 8 => _ = bytes.read_u64()?,
            5 => _ = (bytes.read_length_prefixed()?, bytes.read_length_prefixed()?),
            6 => _ = (bytes.read_length_prefixed()?, bytes.read_varint()?),
            7 | 9 | 10 => _ = bytes.read_u8()?,
            _ => return None,
        }
        if kind & 0x80 != 0 {
            return Some(activity);
        }
    }
}
