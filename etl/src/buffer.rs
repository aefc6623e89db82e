//! Decodes one buffer: a header, and then events that may be compressed.

use crate::{decompress_xpress, get_u16, get_u32};

pub(crate) const HEADER_BYTES: usize = 72;
/// The largest buffer that a trace session can have.
const MAX_BUFFER_BYTES: u32 = 16 << 20;
/// Without this flag, the processor has only one byte.
const PROCESSOR_INDEX_FLAG: u16 = 0x20;
const COMPRESSED_FLAG: u16 = 0x40;

#[derive(Debug, Clone, Copy)]
pub(crate) struct BufferHeader {
    /// The size in the file, without the header.
    pub stored_size: u32,
    /// The size of the events after decompression.
    pub event_size: u32,
    pub is_compressed: bool,
    pub processor: u16,
}

impl BufferHeader {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let get_body_size = |offset| {
            let size = get_u32(bytes, offset).filter(|&size| size <= MAX_BUFFER_BYTES)?;
            size.checked_sub(HEADER_BYTES as u32)
        };
        let (stored_size, event_size) = (get_body_size(0)?, get_body_size(48)?);
        let flags = get_u16(bytes, 52)?;
        let is_compressed = flags & COMPRESSED_FLAG != 0;
        let processor =
            get_u16(bytes, 40)? & if flags & PROCESSOR_INDEX_FLAG == 0 { 0xff } else { 0xffff };
        (is_compressed || event_size <= stored_size).then_some(Self {
            stored_size,
            event_size,
            is_compressed,
            processor,
        })
    }

    /// Decodes up to `max_size` bytes of events from `body`, which may be incomplete.
    pub fn decode_body(&self, body: &[u8], max_size: usize, events: &mut Vec<u8>) {
        let size = max_size.min(self.event_size as usize);
        if self.is_compressed {
            decompress_xpress(body, size, events);
        } else {
            events.clear();
            events.extend_from_slice(&body[..size.min(body.len())]);
        }
    }
}
