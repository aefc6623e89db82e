//! Groups the inputs by process, so that data that overlaps between files is counted once.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use wildmatch::WildMatch;

use super::{
    FileDiagnostic, FileGroup, ReadError,
    registry::{FORMATS, explain_unsupported_file, find_format, get_external_viewer},
    spec::{FormatSpec, ProcessFiles, ResolvedInput},
};
use crate::{
    format::{format_path, format_truncated_list, sanitize_line},
    model::{Error, Input},
};

pub(crate) fn group_inputs(
    inputs: &[Input],
    hosts: &[String],
) -> Result<(Vec<FileGroup>, Vec<FileDiagnostic>), Error> {
    let (mut groups, mut diagnostics, mut truncations) = (Vec::new(), Vec::new(), Vec::new());
    let mut sources_by_format: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for source in filter_by_host(resolve_inputs(inputs)?, hosts)? {
        let path = source.input.path.clone();
        let Some(format) = source.format else {
            let error = explain_unsupported_file(source.input);
            diagnostics.push(FileDiagnostic { path, error });
            continue;
        };
        if source.input.truncated {
            truncations.push(FileDiagnostic { path, error: ReadError::Truncated });
        }
        sources_by_format.entry(format.name).or_default().push(source);
    }
    let captures: BTreeMap<_, _> = (inputs.iter())
        .filter_map(|input| Some((input.path.as_path(), input.capture.as_ref()?)))
        .collect();
    for format in FORMATS {
        let mut sources_by_pid: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for source in sources_by_format.remove(format.name).unwrap_or_default() {
            let pid = split_pid_prefix(&source.input.path).0;
            sources_by_pid
                .entry(pid.map(|pid| (source.host.clone(), pid)))
                .or_default()
                .push(source);
        }
        for (key, sources) in sources_by_pid {
            for ProcessFiles { host, files } in (format.group_files)(sources, &mut diagnostics) {
                let capture = captures.get(files[0].as_path()).copied().cloned();
                let pid = key.as_ref().map(|&(_, pid)| pid);
                groups.push(FileGroup { host, capture, pid, format, files });
            }
        }
    }
    // Truncations are last, because one is dropped if the file has an earlier diagnostic.
    diagnostics.extend(truncations);
    Ok((groups, diagnostics))
}

pub(crate) fn is_trace(input: &Input) -> bool {
    has_reader_or_viewer(input, find_format(input))
}

fn has_reader_or_viewer(input: &Input, format: Option<&FormatSpec>) -> bool {
    format.is_some() || get_external_viewer(&input.path).is_some()
}

pub(crate) fn list_hosts(inputs: &[Input]) -> Result<BTreeSet<String>, Error> {
    let sources = resolve_inputs(inputs)?.into_iter();
    Ok(sources
        .filter(|source| has_reader_or_viewer(source.input, source.format))
        .map(|source| source.host)
        .collect())
}

/// Checks that each file opens, removes duplicates, and derives the host names that are missing.
fn resolve_inputs(inputs: &[Input]) -> Result<Vec<ResolvedInput<'_>>, Error> {
    let mut seen_paths = BTreeSet::new();
    let mut resolved = Vec::new();
    for input in inputs {
        let format = find_format(input);
        let (canonical_path, size) = validate_input(input, format)
            .map_err(|cause| Error::Open { path: format_path(&input.path), cause })?;
        if seen_paths.insert((&input.host, canonical_path)) {
            let path = std::path::absolute(&input.path).unwrap_or_else(|_| input.path.clone());
            resolved.push((input, path, size, format));
        }
    }
    let standalone_inputs = resolved.iter().filter(|&&(input, .., format)| {
        input.host.is_none() && has_reader_or_viewer(input, format)
    });
    let directories = standalone_inputs.filter_map(|(_, path, ..)| path.parent());
    let common_directory = directories
        .reduce(|a, b| a.ancestors().find(|ancestor| b.starts_with(ancestor)).unwrap_or(a));
    let common_directory = common_directory.unwrap_or(Path::new(""));
    let sources = resolved.iter().map(|&(input, ref path, size, format)| ResolvedInput {
        host: (input.host.clone()).unwrap_or_else(|| derive_host_name(path, common_directory)),
        input,
        size,
        format,
    });
    Ok(sources.collect())
}

fn validate_input(
    Input { path, capture, .. }: &Input,
    format: Option<&FormatSpec>,
) -> io::Result<(PathBuf, u64)> {
    if capture.is_some() && format.is_none() {
        return Ok((path.clone(), 0));
    }
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    if format.is_some() {
        File::open(path)?;
    }
    Ok((path.canonicalize()?, metadata.len()))
}

/// Uses the first component below `common_directory`: `web-1/cpu.folded` or `web-1.folded`.
fn derive_host_name(path: &Path, common_directory: &Path) -> String {
    let relative_path = path.strip_prefix(common_directory).unwrap_or(path);
    let name = match relative_path.iter().collect::<Vec<_>>()[..] {
        [directory, _, ..] => Some(directory),
        _ if is_snapshot(path) => common_directory.file_name(),
        _ => relative_path.file_stem(),
    };
    let name = name.unwrap_or_default().to_string_lossy();
    let mut suffixes = FORMATS.iter().flat_map(|format| format.stem_suffixes);
    let stem = suffixes.find_map(|suffix| name.strip_suffix(suffix));
    stem.unwrap_or(&name).to_owned()
}

/// Returns whether the file name is from a built-in recipe (`heap-002.pprof`), not from a host.
fn is_snapshot(path: &Path) -> bool {
    let (pid, name) = split_pid_prefix(path);
    let name = name.split('.').next().unwrap_or_default();
    let kinds = [
        "trace",
        "stacks",
        "recording",
        "cpu",
        "heap",
        "mutex",
        "block",
        "perf",
        "profile",
        "observations",
    ];
    let is_numbered = |(kind, number): (&str, &str)| {
        kinds.contains(&kind) && number.len() >= 3 && number.parse::<u32>().is_ok()
    };
    pid.is_some() || name == "counters" || name.split_once('-').is_some_and(is_numbered)
}

/// Splits the name of a file about one of a capture's processes: `pid-1234.trace-001.nettrace`.
fn split_pid_prefix(path: &Path) -> (Option<u32>, &str) {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let parts = name.strip_prefix("pid-").and_then(|rest| rest.split_once('.'));
    let parts = parts.and_then(|(pid, rest)| Some((Some(pid.parse().ok()?), rest)));
    parts.unwrap_or((None, name))
}

fn filter_by_host<'a>(
    sources: Vec<ResolvedInput<'a>>,
    hosts: &[String],
) -> Result<Vec<ResolvedInput<'a>>, Error> {
    if sources.is_empty() {
        return Err(Error::NoInput);
    }
    let globs: Vec<_> = (hosts.iter()).map(|host| WildMatch::new_case_insensitive(host)).collect();
    let (selected, excluded): (Vec<_>, Vec<_>) = sources.into_iter().partition(|source| {
        globs.is_empty() || globs.iter().any(|glob| glob.matches(&source.host))
    });
    if selected.is_empty() {
        let known: BTreeSet<_> = excluded.iter().map(|source| source.host.as_str()).collect();
        return Err(Error::NoSuchHost {
            pattern: sanitize_line(&hosts.join(",")),
            known: sanitize_line(&format_truncated_list(known)),
        });
    }
    Ok(selected)
}
