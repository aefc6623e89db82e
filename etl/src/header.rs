//! Decodes the first event of a trace, which describes the session and its clock.

use crate::{
    Event, EventSource,
    buffer::{BufferHeader, HEADER_BYTES},
    get_i64, get_u32,
};

const MAX_EVENT_BYTES: usize = u16::MAX as usize;
const FILE_TIME_TICKS_PER_SECOND: i64 = 10_000_000;
/// The time from 1601 to 1970.
const FILE_TIME_EPOCH_MS: i64 = 11_644_473_600_000;
const SYSTEM_TIME_CLOCK: u32 = 2;
const CYCLE_CLOCK: u32 = 3;

#[derive(Debug, Clone, Copy)]
pub struct TraceHeader {
    /// The Unix time in milliseconds at which the session started, which is at `start_ticks`.
    pub start_ms: i64,
    pub start_ticks: i64,
    /// Always positive.
    pub ticks_per_second: i64,
    pub processor_count: u32,
    pub lost_event_count: u32,
    pub lost_buffer_count: u32,
    /// The count of buffers that the session wrote, including those that it overwrote.
    pub written_buffer_count: u32,
    /// Whether new buffers overwrite the oldest ones when the file is full.
    pub is_circular: bool,
}

impl TraceHeader {
    /// Returns `None` unless `file_start` is the start of a trace.
    pub fn parse(file_start: &[u8]) -> Option<Self> {
        let mut events = Vec::new();
        let body = file_start.get(HEADER_BYTES..)?;
        BufferHeader::parse(file_start)?.decode_body(body, MAX_EVENT_BYTES, &mut events);
        let (event, _) = Event::parse(&events, 0)?;
        let payload = event.payload;
        let pointer_size = get_u32(payload, 44)? as usize;
        if (event.source, event.id) != (EventSource::Kernel(0), 0) || !matches!(pointer_size, 4 | 8)
        {
            return None;
        }
        // A 32-bit tool can rewrite the header of a 64-bit system, so the event's width applies.
        let clock_offset = 240 + 2 * event.pointer_size;
        let ticks_per_second = match get_u32(payload, clock_offset + 16)? {
            SYSTEM_TIME_CLOCK => FILE_TIME_TICKS_PER_SECOND,
            CYCLE_CLOCK => i64::from(get_u32(payload, 52)?) * 1_000_000,
            _ => get_i64(payload, clock_offset)?,
        };
        (ticks_per_second > 0).then_some(Self {
            start_ms: get_i64(payload, clock_offset + 8)? / 10_000 - FILE_TIME_EPOCH_MS,
            start_ticks: event.ticks,
            ticks_per_second,
            processor_count: get_u32(payload, 12)?,
            lost_event_count: get_u32(payload, 48)?,
            lost_buffer_count: get_u32(payload, clock_offset + 20)?,
            written_buffer_count: get_u32(payload, 36)?,
            is_circular: get_u32(payload, 32)? & 2 != 0,
        })
    }
}
