//! Parses the container of an ETW trace (`.etl`): its buffers, their compression and event headers.
//!
//! Invariant: no content causes a panic, and memory and time are bounded by the file's size.

mod buffer;
mod event;
mod header;
mod reader;
mod xpress;

pub use self::{
    event::{Event, EventSource, Guid},
    header::TraceHeader,
    reader::TraceReader,
    xpress::decompress_xpress,
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("invalid header: expected an .etl file")]
    InvalidHeader,
    #[error("the file is truncated")]
    Truncated,
    #[error("the buffer at byte {offset} is corrupt")]
    CorruptBuffer { offset: u64 },
    #[error("the buffers expand to more than {limit} bytes, the limit for a file of this size")]
    ExpansionLimit { limit: u64 },
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

#[inline]
fn get_array<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

#[inline]
fn get_u16(bytes: &[u8], offset: usize) -> Option<u16> {
    get_array(bytes, offset).map(u16::from_le_bytes)
}

#[inline]
fn get_u32(bytes: &[u8], offset: usize) -> Option<u32> {
    get_array(bytes, offset).map(u32::from_le_bytes)
}

#[inline]
fn get_i64(bytes: &[u8], offset: usize) -> Option<i64> {
    get_array(bytes, offset).map(i64::from_le_bytes)
}
