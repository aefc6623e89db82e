//! A cursor over little-endian bytes. Every read past the end returns `None`.

#[derive(Debug, Clone, Copy)]
pub(super) struct ByteCursor<'a>(pub &'a [u8]);

impl<'a> ByteCursor<'a> {
    #[inline]
    pub fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        let (taken, rest) = self.0.split_at_checked(count)?;
        self.0 = rest;
        Some(taken)
    }

    #[inline]
    pub fn read_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (taken, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*taken)
    }

    #[inline]
    pub fn read_u8(&mut self) -> Option<u8> {
        self.read_array().map(u8::from_le_bytes)
    }

    pub fn read_u16(&mut self) -> Option<u16> {
        self.read_array().map(u16::from_le_bytes)
    }

    #[inline]
    pub fn read_u32(&mut self) -> Option<u32> {
        self.read_array().map(u32::from_le_bytes)
    }

    #[inline]
    pub fn read_u64(&mut self) -> Option<u64> {
        self.read_array().map(u64::from_le_bytes)
    }

    #[inline]
    pub fn read_pointer(&mut self, size: usize) -> Option<u64> {
        match size {
            4 => self.read_u32().map(u64::from),
            _ => self.read_u64(),
        }
    }

    /// Reads an unsigned LEB128 integer.
    #[inline]
    pub fn read_varint(&mut self) -> Option<u64> {
        let mut value = 0;
        for group in 0..10 {
            let byte = self.read_u8()?;
            value |= u64::from(byte & 0x7f) << (7 * group);
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    /// Reads a LEB128 length, then that many bytes.
    pub fn read_length_prefixed(&mut self) -> Option<&'a [u8]> {
        let length = self.read_varint()?;
        self.take(length.try_into().ok()?)
    }

    /// Reads a NUL-terminated UTF-16 string, and returns it without the NUL. See [`decode_utf16`].
    pub fn read_utf16z(&mut self) -> Option<&'a [u8]> {
        let (units, _) = self.0.as_chunks::<2>();
        // The compiler vectorizes the test of a whole block.
        let has_nul = |block: &[[u8; 2]; 8]| {
            block.iter().fold(false, |found, &unit| found | (unit == [0, 0]))
        };
        let start = 8 * units.as_chunks().0.iter().take_while(|block| !has_nul(block)).count();
        let length = 2 * (start + units[start..].iter().position(|&unit| unit == [0, 0])?);
        Some(&self.take(length + 2)?[..length])
    }

    /// Reads a NUL-terminated string of bytes, and returns it without the NUL.
    pub fn read_null_terminated(&mut self) -> Option<&'a [u8]> {
        let length = self.0.iter().position(|&byte| byte == 0)?;
        Some(&self.take(length + 1)?[..length])
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

pub(super) fn decode_utf16(bytes: &[u8]) -> String {
    let (text, _) = encoding_rs::UTF_16LE.decode_without_bom_handling(bytes);
    text.into_owned()
}
