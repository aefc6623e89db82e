//! Lists the supported formats, and selects the format of a file.
//!
//! A new reader is a module that defines a [`FormatSpec`], and an entry in [`FORMATS`].

use std::{fs::File, path::Path};

use super::{
    ReadError,
    archive::ZipReader,
    foreign::{ForeignFormat, find_foreign_format},
    source::{list_candidate_entries, read_start},
    spec::{FilePrefix, FormatSpec},
};
use crate::model::{Input, get_file_name};

/// A file name matches at most one format. If content matches several formats, the last one is
/// used, so a format with a magic number belongs after the text formats.
pub(super) const FORMATS: &[FormatSpec] = &[
    super::nettrace::FORMAT,
    super::folded::FORMAT,
    super::perf::FORMAT,
    super::pprof::FORMAT,
    super::jfr::FORMAT,
    super::etl::FORMAT,
    super::gcdump::FORMAT,
    super::cpuprofile::FORMAT,
    super::speedscope::FORMAT,
    super::counters::FORMAT,
    super::observations::FORMAT,
];

pub(crate) fn list_format_names() -> Vec<&'static str> {
    FORMATS.iter().map(|format| format.name).collect()
}

/// Formats the names of all formats, as in `a, b or c`.
pub(super) fn format_supported_names() -> String {
    let mut names = list_format_names();
    let last_name = names.pop().unwrap_or_default();
    format!("{} or {last_name}", names.join(", "))
}

pub(crate) fn is_supported_file(path: &Path) -> bool {
    find_format_by_name(path).is_some()
}

/// Capture artifacts are fetched by name, so content detection applies only to standalone files.
pub(super) fn find_format(Input { path, capture, .. }: &Input) -> Option<&'static FormatSpec> {
    let named_format = find_format_by_name(path);
    if capture.is_some() || !path.is_file() {
        return named_format;
    }
    let Ok(Some(mut archive)) = ZipReader::open(path) else {
        let Ok(mut file) = File::open(path) else { return named_format };
        return select_format(&read_start(&mut file), named_format);
    };
    let formats = list_candidate_entries(&archive).into_iter().filter_map(|index| {
        let named_format = find_format_by_name(get_file_name(&archive.entry_names[index]).as_ref());
        select_format(&archive.read_entry(index, read_start).ok()?, named_format)
    });
    let get_priority = |format: &&FormatSpec| {
        let is_named = named_format.is_some_and(|named| named.name == format.name);
        (is_named, FORMATS.iter().position(|other| other.name == format.name))
    };
    formats.max_by_key(get_priority).or(named_format)
}

fn find_format_by_name(path: &Path) -> Option<&'static FormatSpec> {
    let name = get_lowercase_file_name(path);
    FORMATS.iter().find(|format| (format.matches_name)(&name))
}

/// The name decides only if the content matches it, or is not recognized.
fn select_format(
    start: &[u8],
    named_format: Option<&'static FormatSpec>,
) -> Option<&'static FormatSpec> {
    FilePrefix::inspect(start, |prefix| {
        let mut formats = named_format.into_iter().chain(FORMATS.iter().rev());
        let detected_format = formats.find(|format| (format.matches_content)(prefix));
        detected_format.or_else(|| named_format.filter(|_| find_foreign_format(prefix).is_none()))
    })
}

/// Returns the reason why `input`, which has no format, is not read.
pub(super) fn explain_unsupported_file(input: &Input) -> ReadError {
    match get_external_viewer(&input.path) {
        Some(viewer) => ReadError::RequiresExternalViewer(viewer),
        None => find_foreign_content(input)
            .map_or(ReadError::UnsupportedFormat, ReadError::ForeignFormat),
    }
}

fn find_foreign_content(input: &Input) -> Option<&'static ForeignFormat> {
    input.capture.is_none().then_some(())?;
    let find_in_start = |start: Vec<u8>| FilePrefix::inspect(&start, find_foreign_format);
    let Some(mut archive) = ZipReader::open(&input.path).ok()? else {
        return find_in_start(read_start(&mut File::open(&input.path).ok()?));
    };
    let mut indexes = list_candidate_entries(&archive).into_iter();
    indexes.find_map(|index| find_in_start(archive.read_entry(index, read_start).ok()?))
}

/// Returns the viewer for a format that fleetcap captures and has no reader for.
pub(crate) fn get_external_viewer(path: &Path) -> Option<&'static str> {
    let name = get_lowercase_file_name(path);
    // Rotating tools put a number after the extension.
    let name = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let name = name.strip_suffix(".zip").unwrap_or(name);
    Some(match name.rsplit('.').next()? {
        "itrace" => "Visual Studio Enterprise",
        "vsp" | "vspx" | "vsps" => "Visual Studio's profiler or VSPerfReport",
        "dmp" | "dump" | "core" => "`dotnet-dump analyze`, WinDbg or lldb",
        "pcap" | "pcapng" => "Wireshark or `tcpdump -r`",
        "data" if name.ends_with("perf.data") => {
            "`perf report`, or convert it on its host with `perf script > NAME.perf.txt`"
        }
        _ => return None,
    })
}

fn get_lowercase_file_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().to_lowercase()
}
