//! The outer layer of a `.nettrace` file, versions 4 to 6: a header, then blocks.

use std::{
    io::{BufReader, Read},
    path::Path,
};

use crate::read::{ReadError, bytes::ByteCursor, invalid_data_error, source::read_content_start};

/// The maximum block size in version 6. Runtimes write blocks of 100 kB.
const MAX_BLOCK_BYTES: u32 = 16 << 20;

pub(super) struct Container {
    file: BufReader<Box<dyn Read>>,
    offset: u64,
    is_version_6: bool,
    /// The body of the latest block.
    pub body: Vec<u8>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Header {
    pub pid: u32,
    pub start_ticks: i64,
    pub(super) start_ms: i64,
    pub(super) ticks_per_second: i64,
    pub(super) pointer_size: usize,
    pub(super) is_version_6: bool,
    ms_per_tick: f64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Block {
    End,
    Trace,
    Events,
    Metadata,
    SequencePoint,
    Stacks,
    Threads,
    RemovedThreads,
    LabelLists,
    Other,
}

impl Container {
    pub fn open(file: Box<dyn Read>) -> Result<(Container, Header), ReadError> {
        let mut container = Container {
            file: BufReader::new(file),
            offset: 0,
            is_version_6: false,
            body: Vec::new(),
        };
        container.read_body(8)?;
        if !b"Nettrace".starts_with(&container.body) {
            return Err(invalid_data_error("invalid magic number: expected a .nettrace file"));
        }
        if container.read_u32()? == 0 {
            container.is_version_6 = true;
            let major = container.read_u32()?;
            if major != 6 {
                return Err(unsupported_version_error(major));
            }
            container.read_u32()?;
        } else if container.read_array()? != *b"!FastSerialization.1" {
            return Err(container.corrupt_data_error());
        }
        let (block, is_complete) = container.read_block()?;
        if !is_complete {
            return Err(ReadError::Truncated);
        }
        let header = Header::parse(ByteCursor(&container.body), container.is_version_6);
        match header.filter(|_| block == Block::Trace) {
            Some(header) => Ok((container, header)),
            None => Err(invalid_data_error("the .nettrace header is corrupt")),
        }
    }

    /// Reads the next block into `body`. Returns its type and whether it is complete.
    pub fn read_block(&mut self) -> Result<(Block, bool), ReadError> {
        use Block::*;
        if !self.is_version_6 {
            return self.read_serialized_object();
        }
        let block_header = self.read_u32()?;
        let kinds = [
            End,
            Trace,
            Events,
            Metadata,
            SequencePoint,
            Stacks,
            Threads,
            RemovedThreads,
            LabelLists,
        ];
        let block = kinds.get(block_header as usize >> 24).copied().unwrap_or(Other);
        Ok((block, self.read_body(block_header & 0xff_ffff)?))
    }

    fn read_serialized_object(&mut self) -> Result<(Block, bool), ReadError> {
        match self.read_array()? {
            [1] => return Ok((Block::End, true)),
            [5] if self.read_array()? == [5, 1] => {}
            _ => return Err(self.corrupt_data_error()),
        }
        let (_version, min_reader_version, name_length) =
            (self.read_u32()?, self.read_u32()?, self.read_u32()?);
        if name_length > 64 {
            return Err(self.corrupt_data_error());
        }
        self.read_body(name_length)?;
        let block = match &self.body[..] {
            b"Trace" if min_reader_version > 5 => {
                return Err(unsupported_version_error(min_reader_version));
            }
            b"Trace" => Block::Trace,
            b"EventBlock" => Block::Events,
            b"MetadataBlock" => Block::Metadata,
            b"StackBlock" => Block::Stacks,
            b"SPBlock" => Block::SequencePoint,
            _ => Block::Other,
        };
        if self.read_array()? != [6] {
            return Err(self.corrupt_data_error());
        }
        let mut size = 48;
        if block != Block::Trace {
            size = self.read_u32()?;
            self.read_body((self.offset.wrapping_neg() % 4) as u32)?;
        }
        if size > MAX_BLOCK_BYTES {
            return Err(self.corrupt_data_error());
        }
        let is_complete = self.read_body(size)?;
        match self.read_array() {
            Ok([6]) | Err(ReadError::Truncated) => Ok((block, is_complete)),
            Ok(_) => Err(self.corrupt_data_error()),
            Err(error) => Err(error),
        }
    }

    pub fn corrupt_data_error(&self) -> ReadError {
        invalid_data_error(format!("corrupt data before byte {}", self.offset))
    }

    fn read_body(&mut self, size: u32) -> Result<bool, ReadError> {
        self.body.clear();
        self.body.reserve(size as usize);
        let read_size = (self.file.by_ref().take(size.into())).read_to_end(&mut self.body)?;
        self.offset += read_size as u64;
        Ok(read_size == size as usize)
    }

    fn read_array<const N: usize>(&mut self) -> Result<[u8; N], ReadError> {
        let mut bytes = [0; N];
        self.file.read_exact(&mut bytes)?;
        self.offset += N as u64;
        Ok(bytes)
    }

    fn read_u32(&mut self) -> Result<u32, ReadError> {
        self.read_array().map(u32::from_le_bytes)
    }
}

fn unsupported_version_error(version: u32) -> ReadError {
    invalid_data_error(format!(
        "unsupported .nettrace version {version}; fleetcap supports versions 4 to 6"
    ))
}

impl Header {
    pub fn from_file(path: &Path) -> Result<Header, ReadError> {
        let start = read_content_start(path, &super::FORMAT)?;
        Ok(Container::open(Box::new(std::io::Cursor::new(start)))?.1)
    }

    fn parse(mut bytes: ByteCursor, is_version_6: bool) -> Option<Header> {
        let mut date = [0; 8];
        for part in &mut date {
            *part = bytes.read_u16()? as i16;
        }
        let start_ticks = bytes.read_u64()? as i64;
        let ticks_per_second = bytes.read_u64()? as i64;
        let pointer_size = bytes.read_u32()? as usize;
        // Version 6 has the number of keys where the others have the pid.
        let mut pid = bytes.read_u32()?;
        if is_version_6 {
            for _ in 0..std::mem::take(&mut pid) {
                if let (b"ProcessId", value) =
                    (bytes.read_length_prefixed()?, bytes.read_length_prefixed()?)
                {
                    pid = str::from_utf8(value).ok()?.parse().ok()?;
                }
            }
        }
        (ticks_per_second > 0 && matches!(pointer_size, 4 | 8)).then_some(Header {
            pid,
            start_ticks,
            start_ms: system_time_to_unix_ms(date).unwrap_or(0),
            ticks_per_second,
            pointer_size,
            is_version_6,
            ms_per_tick: 1000.0 / ticks_per_second as f64,
        })
    }

    /// Returns the Unix time at which the tick counter was zero.
    pub fn get_boot_time_ms(&self) -> f64 {
        self.start_ms as f64 - self.start_ticks as f64 * self.ms_per_tick
    }

    #[inline]
    pub(super) fn compute_elapsed_ms(&self, from_ticks: i64, to_ticks: i64) -> f64 {
        to_ticks.wrapping_sub(from_ticks) as f64 * self.ms_per_tick
    }

    #[inline]
    pub(super) fn ticks_to_unix_ms(&self, ticks: i64) -> i64 {
        (self.start_ms).saturating_add(self.compute_elapsed_ms(self.start_ticks, ticks) as i64)
    }
}

fn system_time_to_unix_ms(
    [year, month, _weekday, day, hour, minute, second, ms]: [i16; 8],
) -> Option<i64> {
    let [month, day, hour, minute, second] = [month, day, hour, minute, second].map(|n| n as i8);
    let time = jiff::civil::DateTime::new(year, month, day, hour, minute, second, 0).ok()?;
    let time = jiff::tz::Offset::UTC.to_timestamp(time).ok()?;
    Some(time.as_millisecond() + i64::from(ms))
}
