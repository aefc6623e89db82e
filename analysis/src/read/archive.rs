//! Reads the content of gzip and zip files, within limits on size and expansion.
//!
//! Invariant: an entry's name never becomes a path. Content is copied to an unnamed temporary file.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek},
    path::Path,
};

use zip::{ZipArchive, read::read_zipfile_from_stream, result::ZipError};

use super::{ReadError, invalid_data_error};

const MAX_EXTRACTED_BYTES: u64 = 16 << 30;
/// Real traces expand less than 120 times.
const MAX_EXPANSION_FACTOR: u64 = 250;
const BASE_EXPANSION_LIMIT: u64 = 64 << 20;
const MAX_ENTRY_COUNT: usize = 10_000;

pub(super) struct ZipReader {
    /// In lowercase, with `/` as the separator.
    pub entry_names: Vec<String>,
    content: ZipContent,
}

enum ZipContent {
    Complete(ZipArchive<BufReader<File>>),
    /// The directory at the end is missing, so only the first entry can be located.
    Truncated(File),
}

impl ZipReader {
    /// Returns `None` if the file is not a zip archive.
    pub fn open(path: &Path) -> Result<Option<Self>, ReadError> {
        let mut file = File::open(path)?;
        if !has_magic_number(&mut file, b"PK\x03\x04")? {
            return Ok(None);
        }
        let normalize_name =
            |name: &[u8]| String::from_utf8_lossy(name).replace('\\', "/").to_lowercase();
        let Ok(archive) = ZipArchive::new(BufReader::new(File::open(path)?)) else {
            let entry_names = read_first_entry(&mut file, |name, _| vec![normalize_name(name)])?;
            return Ok(Some(Self { entry_names, content: ZipContent::Truncated(file) }));
        };
        if archive.len() > MAX_ENTRY_COUNT {
            let cause = format!(
                "the archive has {} entries; the limit is {MAX_ENTRY_COUNT}",
                archive.len()
            );
            return Err(invalid_data_error(cause));
        }
        let entry_names = archive.file_names_raw().map(normalize_name).collect();
        Ok(Some(Self { entry_names, content: ZipContent::Complete(archive) }))
    }

    pub fn is_truncated(&self) -> bool {
        matches!(self.content, ZipContent::Truncated(_))
    }

    pub fn read_entry<T>(
        &mut self,
        index: usize,
        read: impl FnOnce(&mut dyn Read) -> T,
    ) -> Result<T, ReadError> {
        match &mut self.content {
            ZipContent::Complete(archive) => Ok(read(&mut archive.by_index(index)?)),
            ZipContent::Truncated(file) => read_first_entry(file, |_, entry| read(entry)),
        }
    }
}

fn read_first_entry<T>(
    file: &mut File,
    read: impl FnOnce(&[u8], &mut dyn Read) -> T,
) -> Result<T, ReadError> {
    file.rewind()?;
    let mut file = BufReader::new(file);
    let mut entry =
        read_zipfile_from_stream(&mut file).ok().flatten().ok_or(ReadError::Truncated)?;
    let name = entry.name_raw().to_owned();
    Ok(read(&name, &mut entry))
}

/// Leaves `file` at its start.
pub(super) fn has_magic_number(file: &mut File, magic_number: &[u8]) -> io::Result<bool> {
    let mut start = Vec::new();
    file.take(magic_number.len() as u64).read_to_end(&mut start)?;
    file.rewind()?;
    Ok(start == magic_number)
}

/// Copies `content` to a file in `directory`. After an error, the file has the data before it.
pub(super) fn extract_to_temporary_file(
    content: &mut dyn Read,
    compressed_size: u64,
    directory: &Path,
) -> Result<(File, Result<(), ReadError>), ReadError> {
    let describe_error = |error| {
        invalid_data_error(format!(
            "cannot extract it to a temporary file in {}: {error}",
            directory.display()
        ))
    };
    let mut file = tempfile::tempfile_in(directory).map_err(describe_error)?;
    let limit =
        compressed_size.saturating_mul(MAX_EXPANSION_FACTOR).saturating_add(BASE_EXPANSION_LIMIT);
    let limit = limit.min(MAX_EXTRACTED_BYTES);
    let mut content = BufReader::with_capacity(1 << 18, content.take(limit + 1));
    let result = match io::copy(&mut content, &mut file) {
        Ok(size) if size > limit => {
            return Err(invalid_data_error(format!(
                "the file decompresses to more than {} MB, the limit for its size; extract it first",
                limit >> 20,
            )));
        }
        Err(error) if error.kind() == io::ErrorKind::StorageFull => {
            return Err(describe_error(error));
        }
        result => result.map(drop).map_err(ReadError::from),
    };
    file.rewind()?;
    Ok((file, result))
}

impl From<ZipError> for ReadError {
    fn from(error: ZipError) -> Self {
        match error {
            ZipError::Io(error) => error.into(),
            error => invalid_data_error(format!("{error}; extract it with another program")),
        }
    }
}
