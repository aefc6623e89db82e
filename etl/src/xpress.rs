//! Decodes the plain LZ77 variant of Xpress compression, as specified in MS-XCA.

use crate::{get_array, get_u16, get_u32};

/// All copies have this fixed size, which needs no call to `memmove`.
const COPY_BYTES: usize = 32;

/// Fills `output` with up to `size` bytes. It is shorter if `input` is truncated or corrupt.
pub fn decompress_xpress(input: &[u8], size: usize, output: &mut Vec<u8>) {
    output.resize(size + COPY_BYTES, 0);
    let mut length = 0;
    decode_tokens(input, output, size, &mut length);
    output.truncate(length.min(size));
}

/// Writes to `output`, which has `COPY_BYTES` after `size`. Returns `None` at invalid input.
fn decode_tokens(input: &[u8], output: &mut [u8], size: usize, length: &mut usize) -> Option<()> {
    let mut position = 0;
    // Two long matches share a byte of lengths. This is the half that the second one uses.
    let mut shared_nibble = None;
    // Each 1 is a match and each 0 a literal, from the top bit. A last 1 follows the flags.
    let mut flags = 1_u64 << 63;
    while *length < size {
        let literal_count = flags.leading_zeros() as usize;
        // Copying also for a count of 0 avoids a branch that is hard to predict.
        if let Some(literals) = get_array::<COPY_BYTES>(input, position) {
            output[*length..][..COPY_BYTES].copy_from_slice(&literals);
            *length += literal_count;
        } else {
            let literals = input.get(position..)?;
            output[*length..][..literals.len()].copy_from_slice(literals);
            *length += literal_count.min(literals.len());
        }
        position += literal_count;
        if *length >= size {
            break;
        }
        flags <<= literal_count;
        flags <<= 1;
        if flags == 0 {
            flags = u64::from(get_u32(input, position)?) << 32 | 1 << 31;
            position += 4;
            continue;
        }

        let token = usize::from(get_u16(input, position)?);
        position += 2;
        let mut match_length = token & 7;
        if match_length == 7 {
            match_length = read_long_length(input, &mut position, &mut shared_nibble)?;
        }
        let (mut distance, end) = ((token >> 3) + 1, size.min(*length + match_length + 3));
        loop {
            let bytes = get_array::<COPY_BYTES>(output, length.checked_sub(distance)?)?;
            output[*length..][..COPY_BYTES].copy_from_slice(&bytes);
            *length += distance.min(COPY_BYTES);
            if *length >= end {
                break;
            }
            // An overlapping match repeats its source, which doubles with each copy.
            distance <<= usize::from(distance < COPY_BYTES);
        }
        *length = end;
    }
    Some(())
}

/// Returns the length of a match, minus 3.
#[inline]
fn read_long_length(
    input: &[u8],
    position: &mut usize,
    shared_nibble: &mut Option<u8>,
) -> Option<usize> {
    let mut read_integer = |size: usize| {
        let bytes = input.get(*position..*position + size)?;
        *position += size;
        Some(bytes.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte)))
    };
    let nibble = match shared_nibble.take() {
        Some(nibble) => usize::from(nibble),
        None => {
            let byte = read_integer(1)?;
            *shared_nibble = Some(byte as u8 >> 4);
            byte & 15
        }
    };
    if nibble < 15 {
        return Some(7 + nibble);
    }
    Some(match read_integer(1)? {
        255 => match read_integer(2)? {
            0 => read_integer(4)?.min(1 << 30),
            length => length,
        },
        byte => 7 + 15 + byte,
    })
}
