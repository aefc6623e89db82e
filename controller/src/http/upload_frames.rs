//! Decodes the body of a compressed upload. See `UploadParams::framed`.
//!
//! Invariant: a frame decodes to at most `MAX_FRAME_DATA_BYTES`, whatever its header claims.

use std::io;

use bytes::{Bytes, BytesMut};
use fleetcap_protocol::api::{MAX_FRAME_DATA_BYTES, PLAIN_FRAME, ZSTD_FRAME};
use futures_util::{Stream, StreamExt, stream};
use tokio_util::codec::{Decoder, LengthDelimitedCodec};

/// Yields an empty chunk for data that completes no frame, so that a slow link is not a stall.
pub fn decode_frames(
    body: impl Stream<Item = io::Result<Bytes>> + Unpin,
) -> impl Stream<Item = io::Result<Bytes>> {
    let codec =
        LengthDelimitedCodec::builder().max_frame_length(1 + MAX_FRAME_DATA_BYTES).new_codec();
    stream::try_unfold((body, codec, BytesMut::new()), |(mut body, mut codec, mut buffer)| async {
        let data = match codec.decode(&mut buffer)? {
            Some(frame) => decode_frame(frame.freeze())?,
            None => {
                let Some(chunk) = body.next().await else { return Ok(None) };
                buffer.extend_from_slice(&chunk?);
                Bytes::new()
            }
        };
        Ok(Some((data, (body, codec, buffer))))
    })
}

fn decode_frame(frame: Bytes) -> io::Result<Bytes> {
    match frame.split_first() {
        Some((&PLAIN_FRAME, _)) => Ok(frame.slice(1..)),
        Some((&ZSTD_FRAME, data)) => {
            zstd::bulk::decompress(data, MAX_FRAME_DATA_BYTES).map(Bytes::from)
        }
        _ => Err(io::Error::other("the frame has an unknown type")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode_frame(kind: u8, data: &[u8]) -> Vec<u8> {
        [&(data.len() as u32 + 1).to_be_bytes()[..], &[kind], data].concat()
    }

    #[tokio::test]
    async fn frames_are_decoded_across_chunks_and_oversized_data_is_rejected() {
        let compress_zeros = |size| zstd::bulk::compress(&vec![0; size], 1).unwrap();
        let body = [
            encode_frame(PLAIN_FRAME, b"abc"),
            encode_frame(ZSTD_FRAME, &compress_zeros(MAX_FRAME_DATA_BYTES)),
            encode_frame(ZSTD_FRAME, &compress_zeros(MAX_FRAME_DATA_BYTES + 1)),
        ]
        .concat();
        let chunks = body.chunks(3).map(|chunk| Ok(Bytes::copy_from_slice(chunk)));

        let mut frames: Vec<_> =
            decode_frames(stream::iter(chunks)).map(Result::ok).collect().await;

        let progress_count = frames.extract_if(.., |frame| *frame == Some(Bytes::new())).count();
        assert_eq!(progress_count, body.len().div_ceil(3));
        assert_eq!(frames, [Some("abc".into()), Some(vec![0; MAX_FRAME_DATA_BYTES].into()), None]);
    }
}
