//! Random access to a part of a file.
//!
//! Invariant: files are read and never mapped, so a file that is truncated cannot raise `SIGBUS`.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use object::{ReadCache, ReadCacheOps, ReadRef};

/// Limits each section or table that is read. A file states these sizes, and may be sparse.
const MAX_READ_BYTES: u64 = 256 << 20;

pub struct FileRange {
    file: File,
    range: Range<u64>,
}

impl FileRange {
    pub fn new(file: File, range: Range<u64>) -> Self {
        Self { file, range }
    }

    pub fn from_file(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        Ok(Self::new(file, 0..length))
    }

    /// Returns a reader that holds only the bytes that are requested from it, until it is dropped.
    pub fn create_reader(&self) -> BoundedReader<'_> {
        BoundedReader(ReadCache::new(Cursor { source: self, position: 0 }))
    }

    pub fn read_bytes(&self, offset: u64, size: u64) -> Option<Vec<u8>> {
        let start = self.range.start.checked_add(offset)?;
        if start.checked_add(size)? > self.range.end {
            return None;
        }
        let mut bytes = vec![0; size as usize];
        self.file.read_exact_at(&mut bytes, start).ok()?;
        Some(bytes)
    }
}

/// Rejects a read of more than `MAX_READ_BYTES` before its buffer is allocated.
pub struct BoundedReader<'a>(ReadCache<Cursor<'a>>);

impl<'a> ReadRef<'a> for &'a BoundedReader<'_> {
    fn len(self) -> Result<u64, ()> {
        ReadRef::len(&self.0)
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        if size > MAX_READ_BYTES {
            return Err(());
        }
        self.0.read_bytes_at(offset, size)
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        self.0.read_bytes_at_until(range, delimiter)
    }
}

/// Has its own position, because two threads read one file.
struct Cursor<'a> {
    source: &'a FileRange,
    position: u64,
}

impl ReadCacheOps for Cursor<'_> {
    fn len(&mut self) -> Result<u64, ()> {
        Ok(self.source.range.end - self.source.range.start)
    }

    fn seek(&mut self, position: u64) -> Result<u64, ()> {
        self.position = position;
        Ok(position)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ()> {
        let FileRange { file, range } = self.source;
        let byte_count = file.read_at(buffer, range.start + self.position).map_err(drop)?;
        self.position += byte_count as u64;
        Ok(byte_count)
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), ()> {
        let FileRange { file, range } = self.source;
        file.read_exact_at(buffer, range.start + self.position).map_err(drop)?;
        self.position += buffer.len() as u64;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oversized_read_of_sparse_file_is_rejected() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(2 * MAX_READ_BYTES).unwrap();
        let file = FileRange::from_file(file).unwrap();
        let reader = file.create_reader();
        assert!(reader.read_bytes_at(MAX_READ_BYTES, 8).is_ok());
        assert!(reader.read_bytes_at(0, MAX_READ_BYTES + 1).is_err());
    }
}
