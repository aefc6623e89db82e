//! Opens files that may be compressed, and limits the memory that a small file can take.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use flate2::bufread::MultiGzDecoder;

use super::{
    ReadError, Recording,
    archive::{ZipReader, extract_to_temporary_file, has_magic_number},
    check_memory_limit, invalid_data_error,
    spec::{FilePrefix, FormatSpec},
};
use crate::{
    format::sanitize_line,
    model::{Profile, get_file_name},
};

const GZIP_MAGIC_NUMBER: &[u8] = &[0x1f, 0x8b];
/// A format is identified by this many bytes of content.
const DETECTION_SIZE: u64 = 256 << 10;
const BASE_BUDGET: usize = 96 << 20;
/// A real profile needs under 200 bytes of memory for each compressed byte.
const BUDGET_PER_INPUT_BYTE: usize = 256;
/// Names have a limit of their own, because rendering escapes and copies each several times.
const BASE_NAME_BUDGET: usize = 8 << 20;
const NAME_BUDGET_PER_INPUT_BYTE: usize = 32;

/// The number of samples between two checks of all processes, whose cost grows with their number.
pub(super) const TOTAL_MEMORY_CHECK_INTERVAL: u64 = 256;

/// The memory that the reader of one process may use, which grows with the size of its files.
#[derive(Default, Clone, Copy)]
pub(super) struct MemoryBudget {
    input_size: usize,
}

impl MemoryBudget {
    /// Adds the size of `file` to the budget, and returns its decompressed content.
    pub fn open(&mut self, file: File) -> io::Result<Box<dyn Read>> {
        self.input_size = self.input_size.saturating_add(file.metadata()?.len() as usize);
        decompress(file)
    }

    pub fn check(self, used_size: usize) -> Result<(), ReadError> {
        check_memory_limit(used_size)?;
        self.check_limit("reading it needs", used_size, BASE_BUDGET, BUDGET_PER_INPUT_BYTE)
    }

    /// `other_size` is the memory that the reader uses besides `profile`.
    pub fn check_profile(self, profile: &Profile, other_size: usize) -> Result<(), ReadError> {
        self.check(profile.get_memory_size() + other_size)?;
        self.check_names(profile.get_name_bytes())
    }

    fn check_names(self, name_bytes: usize) -> Result<(), ReadError> {
        self.check_limit("its names need", name_bytes, BASE_NAME_BUDGET, NAME_BUDGET_PER_INPUT_BYTE)
    }

    fn check_limit(
        self,
        subject: &str,
        used_size: usize,
        base: usize,
        factor: usize,
    ) -> Result<(), ReadError> {
        let limit = self.input_size.saturating_mul(factor).saturating_add(base);
        if used_size <= limit {
            return Ok(());
        }
        Err(invalid_data_error(format!(
            "{subject} more than {} MB of memory, the limit for {} bytes of input; capture for a \
             shorter time",
            limit >> 20,
            self.input_size,
        )))
    }
}

impl Recording {
    /// Checks the memory of all processes in a file that covers several.
    pub(super) fn check_process_budget(&self, budget: MemoryBudget) -> Result<(), ReadError> {
        let profiles = || self.processes.values().map(|process| &process.profile);
        budget.check(profiles().map(|profile| profile.get_memory_size() + 4096).sum())?;
        budget.check_names(profiles().map(Profile::get_name_bytes).sum())?;
        self.check_total_memory_limit()
    }
}

pub(super) fn decompress<'a>(file: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut file = BufReader::new(file);
    Ok(match file.fill_buf()?.starts_with(GZIP_MAGIC_NUMBER) {
        true => Box::new(MultiGzDecoder::new(file)),
        false => Box::new(file),
    })
}

/// Opens `path`, or its entry that has `format` if it is a zip archive. Also returns the reason why
/// the content is incomplete.
pub(super) fn open_content(
    path: &Path,
    format: &FormatSpec,
    needs_seek: bool,
    temporary_directory: &Path,
) -> Result<(File, Result<(), ReadError>), ReadError> {
    let mut file = File::open(path)?;
    let size = file.metadata()?.len();
    let extract = |content: &mut dyn Read| {
        extract_to_temporary_file(&mut decompress(content)?, size, temporary_directory)
    };
    let Some(mut archive) = ZipReader::open(path)? else {
        let is_compressed = needs_seek && has_magic_number(&mut file, GZIP_MAGIC_NUMBER)?;
        return if is_compressed { extract(&mut file) } else { Ok((file, Ok(()))) };
    };
    let (index, other_count) = find_entry(&mut archive, format)?;
    let (file, result) = archive.read_entry(index, extract)??;
    let archive_result = match other_count {
        _ if archive.is_truncated() => Err(ReadError::Truncated),
        0 => Ok(()),
        _ => Err(invalid_data_error(format!(
            "only {} was read, of {} {} files in the archive; extract it to read them all",
            sanitize_line(&archive.entry_names[index]),
            other_count + 1,
            format.name,
        ))),
    };
    Ok((file, archive_result.and(result)))
}

/// Returns the first bytes of the content that [`open_content`] returns, decompressed.
pub(super) fn read_content_start(path: &Path, format: &FormatSpec) -> Result<Vec<u8>, ReadError> {
    let Some(mut archive) = ZipReader::open(path)? else {
        return Ok(read_start(&mut File::open(path)?));
    };
    let (index, _) = find_entry(&mut archive, format)?;
    archive.read_entry(index, read_start)
}

/// Damage is ignored here, because the format's reader reports it.
pub(super) fn read_start(file: &mut dyn Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ =
        decompress(file).and_then(|content| content.take(DETECTION_SIZE).read_to_end(&mut bytes));
    bytes
}

/// Returns the indexes of the entries that can be profiles.
pub(super) fn list_candidate_entries(archive: &ZipReader) -> Vec<usize> {
    let is_candidate = |name: &str| {
        !name.ends_with('/') && !name.ends_with(".pdb") && !name.starts_with("__macosx/")
    };
    (0..archive.entry_names.len())
        .filter(|&index| is_candidate(&archive.entry_names[index]))
        .collect()
}

/// Returns the index of the first entry that has `format`, and the count of the others.
fn find_entry(archive: &mut ZipReader, format: &FormatSpec) -> Result<(usize, usize), ReadError> {
    let mut indexes = list_candidate_entries(archive).into_iter().filter(|&index| {
        (format.matches_name)(get_file_name(&archive.entry_names[index]))
            || (archive.read_entry(index, read_start))
                .is_ok_and(|start| FilePrefix::inspect(&start, format.matches_content))
    });
    let index = indexes
        .next()
        .ok_or_else(|| invalid_data_error(format!("the archive has no {} file", format.name)))?;
    Ok((index, indexes.count()))
}
