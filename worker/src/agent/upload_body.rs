//! Reads a range of a file as an upload's body, and compresses it while the network is slower.
//!
//! A chunk is compressed only if earlier ones are still waiting to be sent. So a fast link gets plain
//! data, a slow one compressed data, and the mix between them keeps both the link and the CPU busy.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::Path,
};

use bytes::Bytes;
use fleetcap_protocol::api::{PLAIN_FRAME, ZSTD_FRAME};
use futures_util::{Stream, stream};
use tokio::sync::mpsc;

pub const MAX_CHUNK_BYTES: u64 = 512 << 10;
/// A frame is stored only once it is complete, so a broken connection loses up to this much.
const MAX_FRAME_BYTES: u64 = 128 << 10;
const MAX_QUEUED_CHUNKS: usize = 16;
const MIN_QUEUED_CHUNKS_TO_COMPRESS: usize = 4;
const COMPRESSION_LEVEL: i32 = 1;
const HEADER_BYTES: usize = 5;
const SAMPLE_COUNT: u64 = 16;
const SAMPLE_BYTES: u64 = 4096;

/// Returns whether compression shrinks evenly spaced samples of the file by a tenth.
pub fn is_compressible(path: &Path, size: u64) -> io::Result<bool> {
    let (mut file, mut samples) = (File::open(path)?, Vec::new());
    for index in 0..SAMPLE_COUNT {
        file.seek(SeekFrom::Start(size / SAMPLE_COUNT * index))?;
        file.by_ref().take(SAMPLE_BYTES).read_to_end(&mut samples)?;
    }
    Ok(zstd::bulk::compress(&samples, COMPRESSION_LEVEL)?.len() < samples.len() / 10 * 9)
}

/// Reads on a thread, which ends when the stream is dropped.
pub fn read_chunks(
    mut reader: impl Read + Send + 'static,
    chunk_size: u64,
    is_framed: bool,
) -> impl Stream<Item = io::Result<Bytes>> {
    let (sender, mut receiver) = mpsc::channel(MAX_QUEUED_CHUNKS);
    let (header_size, chunk_size) =
        if is_framed { (HEADER_BYTES, chunk_size.min(MAX_FRAME_BYTES)) } else { (0, chunk_size) };
    let mut send_chunks = move |sender: &mpsc::Sender<io::Result<Bytes>>| {
        let mut compressor = zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?;
        loop {
            let mut chunk = Vec::with_capacity(header_size + chunk_size as usize);
            chunk.resize(header_size, 0);
            if reader.by_ref().take(chunk_size).read_to_end(&mut chunk)? == 0 {
                return Ok(());
            }
            if is_framed {
                let is_link_busy =
                    MAX_QUEUED_CHUNKS - sender.capacity() >= MIN_QUEUED_CHUNKS_TO_COMPRESS;
                encode_frame(&mut chunk, is_link_busy.then_some(&mut compressor))?;
            }
            if sender.blocking_send(Ok(chunk.into())).is_err() {
                return Ok(());
            }
        }
    };
    tokio::task::spawn_blocking(move || {
        send_chunks(&sender).or_else(|error: io::Error| sender.blocking_send(Err(error)))
    });
    stream::poll_fn(move |context| receiver.poll_recv(context))
}

/// `frame` has space for the header, followed by plain data.
fn encode_frame(
    frame: &mut Vec<u8>,
    compressor: Option<&mut zstd::bulk::Compressor>,
) -> io::Result<()> {
    let compressed = compressor.map(|compressor| compressor.compress(&frame[HEADER_BYTES..]));
    let compressed = compressed.transpose()?.filter(|data| data.len() < frame.len() - HEADER_BYTES);
    frame[HEADER_BYTES - 1] = if compressed.is_some() { ZSTD_FRAME } else { PLAIN_FRAME };
    if let Some(data) = compressed {
        frame.truncate(HEADER_BYTES);
        frame.extend(data);
    }
    let length = (frame.len() - size_of::<u32>()) as u32;
    frame[..size_of::<u32>()].copy_from_slice(&length.to_be_bytes());
    Ok(())
}
