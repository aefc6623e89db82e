//! Decodes the header of one event, in any of the layouts that ETW writes.

use crate::{get_array, get_i64, get_u16, get_u32};

/// The timestamp of every layout is within this many bytes of the event's start.
pub(crate) const TIMESTAMP_END: usize = 24;
const EXTENDED_ITEMS_FLAG: u16 = 1;
const STACK_32_ITEM: u16 = 5;
const STACK_64_ITEM: u16 = 6;

#[derive(Debug, Clone, Copy)]
pub struct Event<'a> {
    pub source: EventSource,
    /// The opcode, or the event id for [`EventSource::Manifest`].
    pub id: u16,
    pub version: u8,
    /// `None` if the header does not have the ids, as for samples and context switches.
    pub process_id: Option<u32>,
    pub thread_id: Option<u32>,
    pub processor: u16,
    /// See [`crate::TraceHeader::ticks_per_second`].
    pub ticks: i64,
    /// 4 or 8. One file can have both.
    pub pointer_size: usize,
    pub payload: &'a [u8],
    /// The pointer size and the addresses, leaf first, of a stack that is part of the event.
    pub stack: Option<(usize, &'a [u8])>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum EventSource {
    /// The kernel's event group.
    Kernel(u8),
    /// The GUID of a class of events.
    Classic(Guid),
    /// The GUID of a provider.
    Manifest(Guid),
    /// A layout whose source is not decoded, such as a WPP message.
    Other,
}

/// The value is the GUID's digits in the order in which they are printed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Guid(pub u128);

impl Guid {
    /// The first three fields of `bytes` are little-endian.
    #[inline]
    pub fn from_bytes(mut bytes: [u8; 16]) -> Self {
        [0..4, 4..6, 6..8].into_iter().for_each(|field| bytes[field].reverse());
        Self(u128::from_be_bytes(bytes))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    System,
    Compact,
    PerfInfo,
    Classic,
    Instance,
    Manifest,
    Message,
}

/// Returns the layout and the pointer size of the event at the start of `bytes`.
#[inline]
fn get_layout(bytes: &[u8]) -> Option<(Layout, usize)> {
    let [_, _, kind, marker] = get_array(bytes, 0)?;
    Some(match (marker & 0xd0, kind) {
        (0x90, _) => (Layout::Message, 8),
        (0xc0, 0x01) => (Layout::System, 4),
        (0xc0, 0x02) => (Layout::System, 8),
        (0xc0, 0x03) => (Layout::Compact, 4),
        (0xc0, 0x04) => (Layout::Compact, 8),
        (0xc0, 0x0a) => (Layout::Classic, 4),
        (0xc0, 0x14) => (Layout::Classic, 8),
        (0xc0, 0x0b) => (Layout::Instance, 4),
        (0xc0, 0x15) => (Layout::Instance, 8),
        (0xc0, 0x10) => (Layout::PerfInfo, 4),
        (0xc0, 0x11) => (Layout::PerfInfo, 8),
        (0xc0, 0x12) => (Layout::Manifest, 4),
        (0xc0, 0x13) => (Layout::Manifest, 8),
        _ => return None,
    })
}

/// Returns whether `bytes` is empty or starts with the padding that ends a buffer.
pub(crate) fn is_buffer_end(bytes: &[u8]) -> bool {
    bytes.get(3).is_none_or(|&marker| marker == 0xff)
}

/// Returns `None` if the event at the start of `bytes` has no timestamp at a fixed offset.
#[inline]
pub(crate) fn get_ticks(bytes: &[u8]) -> Option<i64> {
    match get_layout(bytes)?.0 {
        Layout::Message => None,
        Layout::PerfInfo => get_i64(bytes, 8),
        _ => get_i64(bytes, 16),
    }
}

impl<'a> Event<'a> {
    /// Returns the event at the start of `bytes`, and the distance to the next one.
    /// `default_ticks` is the time of an event without a timestamp.
    #[inline]
    pub(crate) fn parse(bytes: &'a [u8], default_ticks: i64) -> Option<(Self, usize)> {
        let (layout, pointer_size) = get_layout(bytes)?;
        let (size_offset, mut header_size) = match layout {
            Layout::System => (4, 32),
            Layout::Compact => (4, 24),
            Layout::PerfInfo => (4, 16),
            Layout::Classic => (0, 48),
            Layout::Instance => (0, 72),
            Layout::Manifest => (0, 80),
            Layout::Message => (0, 8),
        };
        let size = usize::from(get_u16(bytes, size_offset)?);
        let bytes = bytes.get(..size).filter(|_| size >= header_size)?;
        let get_guid = || get_array(bytes, 24).map(Guid::from_bytes);
        let (source, id, version) = match layout {
            Layout::System | Layout::Compact | Layout::PerfInfo => {
                // Processor counters and a PEBS index can follow the header.
                header_size += 8 * usize::from((bytes[1] & 7) + (bytes[1] >> 7));
                (EventSource::Kernel(bytes[7]), bytes[6].into(), bytes[0])
            }
            Layout::Classic | Layout::Instance => {
                (EventSource::Classic(get_guid()?), bytes[4].into(), bytes[6])
            }
            Layout::Manifest => {
                (EventSource::Manifest(get_guid()?), get_u16(bytes, 40)?, bytes[42])
            }
            Layout::Message => (EventSource::Other, 0, 0),
        };
        let has_ids = !matches!(layout, Layout::PerfInfo | Layout::Message);
        let get_id = |offset| get_u32(bytes, offset).filter(|&id| has_ids && id != u32::MAX);
        let mut event = Event {
            source,
            id,
            version,
            process_id: get_id(12),
            thread_id: get_id(8),
            processor: 0,
            ticks: get_ticks(bytes).unwrap_or(default_ticks),
            pointer_size,
            payload: bytes.get(header_size..)?,
            stack: None,
        };
        if layout == Layout::Manifest && get_u16(bytes, 4)? & EXTENDED_ITEMS_FLAG != 0 {
            event.read_extended_items()?;
        }
        Some((event, size.next_multiple_of(8)))
    }

    fn read_extended_items(&mut self) -> Option<()> {
        loop {
            let item = self.payload;
            let (has_next, size) = (get_u16(item, 4)? & 1 != 0, usize::from(get_u16(item, 6)?));
            // A stack starts with an id that pairs its kernel and user parts.
            let addresses = item.get(8..8 + size)?.get(8..);
            match get_u16(item, 2)? {
                STACK_32_ITEM => self.stack = addresses.map(|addresses| (4, addresses)),
                STACK_64_ITEM => self.stack = addresses.map(|addresses| (8, addresses)),
                _ => {}
            }
            self.payload = item.get((8 + size).next_multiple_of(8)..).unwrap_or_default();
            if !has_next {
                return Some(());
            }
        }
    }
}
