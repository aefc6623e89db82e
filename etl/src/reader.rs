//! Merges the buffers of a trace by time.
//!
//! Each processor fills its own buffer, and a circular file starts in the middle. The reader indexes
//! the buffers by their first timestamp, and holds only those that overlap the current time.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, binary_heap::PeekMut},
    io::{self, Read, Seek, SeekFrom},
    ops::ControlFlow,
};

use crate::{
    Error, Event, TraceHeader,
    buffer::{BufferHeader, HEADER_BYTES},
    event::{TIMESTAMP_END, get_ticks, is_buffer_end},
};

/// Beyond this size of overlapping buffers, further ones are delayed, and so are out of order.
const MAX_OPEN_BYTES: usize = 128 << 20;
const MAX_BUFFER_COUNT: usize = 4_000_000;
/// Real buffers expand less than 20 times.
const MAX_EXPANSION_FACTOR: u64 = 100;
const BASE_EXPANSION_LIMIT: u64 = 64 << 20;
/// Enough compressed bytes for the timestamp of the first event.
const BUFFER_PREFIX_BYTES: usize = HEADER_BYTES + 64;
const FILE_PREFIX_BYTES: usize = 128 << 10;

pub struct TraceReader<R> {
    pub header: TraceHeader,
    file: R,
    /// The buffers that have not been opened, the earliest last.
    index: Vec<BufferLocation>,
    buffer_count: usize,
    /// The time of the next event of each open buffer, with its file offset and its slot.
    queue: BinaryHeap<Reverse<(i64, u64, usize)>>,
    slots: Vec<OpenBuffer>,
    free_slots: Vec<usize>,
    open_bytes: usize,
    stored_body: Vec<u8>,
    /// The allocation of the last closed buffer, which the next one reuses.
    spare_events: Vec<u8>,
    /// The first error. Reading continues with the other buffers.
    error: Option<Error>,
}

#[derive(Clone, Copy)]
struct BufferLocation {
    first_ticks: i64,
    offset: u64,
    header: BufferHeader,
}

#[derive(Default)]
struct OpenBuffer {
    events: Vec<u8>,
    position: usize,
    processor: u16,
}

impl<R: Read + Seek> TraceReader<R> {
    pub fn open(mut file: R) -> Result<Self, Error> {
        let mut file_start = Vec::new();
        read_at(&mut file, 0, FILE_PREFIX_BYTES, &mut file_start)?;
        let mut reader = Self {
            header: TraceHeader::parse(&file_start).ok_or(Error::InvalidHeader)?,
            file,
            index: Vec::new(),
            buffer_count: 0,
            queue: BinaryHeap::new(),
            slots: Vec::new(),
            free_slots: Vec::new(),
            open_bytes: 0,
            stored_body: file_start,
            spare_events: Vec::new(),
            error: None,
        };
        reader.error = reader.index_buffers().err();
        reader.index.sort_unstable_by_key(|buffer| Reverse((buffer.first_ticks, buffer.offset)));
        Ok(reader)
    }

    /// Returns whether the session overwrote its oldest buffers.
    pub fn has_wrapped(&self) -> bool {
        self.header.is_circular && self.header.written_buffer_count as usize > self.buffer_count
    }

    /// Visits the events by time until `visit` breaks.
    #[inline]
    pub fn visit_events(&mut self, mut visit: impl FnMut(&Event) -> ControlFlow<()>) {
        loop {
            self.open_due_buffers();
            let Some(mut next) = self.queue.peek_mut() else { return };
            let Reverse((ticks, offset, slot)) = *next;
            let buffer = &mut self.slots[slot];
            let remaining = buffer.events.get(buffer.position..).unwrap_or_default();
            if let Some((event, size)) = Event::parse(remaining, ticks) {
                buffer.position += size;
                next.0.0 = remaining.get(size..).and_then(get_ticks).unwrap_or(ticks);
                if visit(&Event { processor: buffer.processor, ..event }).is_break() {
                    return;
                }
                continue;
            }
            if !is_buffer_end(remaining) {
                self.error.get_or_insert(Error::CorruptBuffer { offset });
            }
            PeekMut::pop(next);
            self.spare_events = std::mem::take(&mut buffer.events);
            self.open_bytes -= self.spare_events.len();
            self.free_slots.push(slot);
        }
    }

    /// Returns the first reason for which events are missing.
    pub fn finish(self) -> Result<(), Error> {
        self.error.map_or(Ok(()), Err)
    }

    fn index_buffers(&mut self) -> Result<(), Error> {
        let file_size = self.file.seek(SeekFrom::End(0))?;
        let limit = file_size.saturating_mul(MAX_EXPANSION_FACTOR) + BASE_EXPANSION_LIMIT;
        let (mut offset, mut expanded_size, mut first_event) = (0, 0, Vec::new());
        while offset < file_size {
            let prefix = &mut self.stored_body;
            read_at(&mut self.file, offset, BUFFER_PREFIX_BYTES, prefix)?;
            let body = prefix.get(HEADER_BYTES..).ok_or(Error::Truncated)?;
            // A preallocated file ends with zeros.
            if prefix.iter().all(|&byte| byte == 0) {
                break;
            }
            let header = BufferHeader::parse(prefix).ok_or(Error::CorruptBuffer { offset })?;
            expanded_size += u64::from(header.event_size);
            if expanded_size > limit || self.index.len() >= MAX_BUFFER_COUNT {
                return Err(Error::ExpansionLimit { limit: limit.min(expanded_size) });
            }
            header.decode_body(body, TIMESTAMP_END, &mut first_event);
            let first_ticks = get_ticks(&first_event).unwrap_or(self.header.start_ticks);
            self.index.push(BufferLocation { first_ticks, offset, header });
            self.buffer_count += 1;
            offset += HEADER_BYTES as u64 + u64::from(header.stored_size);
        }
        let has_all_buffers = self.header.is_circular
            || self.buffer_count >= self.header.written_buffer_count as usize;
        (offset <= file_size && has_all_buffers).ok_or(Error::Truncated)
    }

    #[inline]
    fn open_due_buffers(&mut self) {
        while let Some(location) = self.index.pop_if(|location| {
            self.queue.peek().is_none_or(|&Reverse((ticks, offset, _))| {
                (location.first_ticks, location.offset) < (ticks, offset)
                    && self.open_bytes < MAX_OPEN_BYTES
            })
        }) {
            if let Err(error) = self.open_buffer(location) {
                self.error.get_or_insert(error);
            }
        }
    }

    #[inline(never)]
    fn open_buffer(&mut self, location: BufferLocation) -> Result<(), Error> {
        let BufferLocation { first_ticks, offset, header } = location;
        let body_offset = offset + HEADER_BYTES as u64;
        let mut events = std::mem::take(&mut self.spare_events);
        if header.is_compressed {
            read_at(
                &mut self.file,
                body_offset,
                header.stored_size as usize,
                &mut self.stored_body,
            )?;
            header.decode_body(&self.stored_body, usize::MAX, &mut events);
        } else {
            read_at(&mut self.file, body_offset, header.event_size as usize, &mut events)?;
        }
        let is_complete = events.len() == header.event_size as usize;
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(OpenBuffer::default());
            self.slots.len() - 1
        });
        // `open_bytes` counts lengths, so the capacity must not be much larger.
        events.shrink_to(events.len() + events.len() / 4);
        self.open_bytes += events.len();
        self.slots[slot] = OpenBuffer { events, position: 0, processor: header.processor };
        self.queue.push(Reverse((first_ticks, offset, slot)));
        is_complete.ok_or(Error::CorruptBuffer { offset })
    }
}

/// Replaces `bytes` with up to `size` bytes from `offset`.
fn read_at(
    file: &mut (impl Read + Seek),
    offset: u64,
    size: usize,
    bytes: &mut Vec<u8>,
) -> io::Result<()> {
    bytes.clear();
    bytes.reserve(size);
    file.seek(SeekFrom::Start(offset))?;
    file.take(size as u64).read_to_end(bytes).map(drop)
}
