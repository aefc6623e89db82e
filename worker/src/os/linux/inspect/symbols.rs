//! Finds the addresses of the symbols that a process's executable or libraries export.

use std::{
    fs::{self, File},
    ops::Range,
};

use object::{LittleEndian, Object, ObjectSegment, ObjectSymbol, ReadCache, read::elf::ElfFile64};

use super::root::{ProcessRoot, open_handle, open_regular_file};

type SymbolAddresses<const COUNT: usize> = [Option<Range<u64>>; COUNT];

/// Searches the executable, and each mapped file whose name starts with `library_prefix`. Returns
/// the path of the first that defines `names[0]`, and the addresses of `names` in the process.
pub fn find_exported_symbols<const COUNT: usize>(
    pid: u32,
    library_prefix: &str,
    names: [&str; COUNT],
) -> Option<(String, SymbolAddresses<COUNT>)> {
    let executable = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    let maps = fs::read(format!("/proc/{pid}/maps")).ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let (fields, path) = line.split_at(line.find('/')?);
        let fields: Vec<_> = fields.split(' ').collect();
        let [addresses, _permissions, "00000000", ..] = fields[..] else { return None };
        let file = if executable.as_os_str() == path {
            File::open(format!("/proc/{pid}/exe")).ok()?
        } else if path.rsplit('/').next()?.starts_with(library_prefix) {
            open_mapped_file(pid, addresses, path)?
        } else {
            return None;
        };
        let start = u64::from_str_radix(addresses.split_once('-')?.0, 16).ok()?;
        let symbols = read_symbols(file, start, names)?;
        symbols.first()?.is_some().then(|| (path.to_owned(), symbols))
    })
}

/// A library that an upgrade has replaced is reachable only through `map_files`.
fn open_mapped_file(pid: u32, addresses: &str, path: &str) -> Option<File> {
    let handle = match path.ends_with(" (deleted)") {
        true => open_handle(format!("/proc/{pid}/map_files/{addresses}")),
        false => ProcessRoot::from_pid(pid).and_then(|root| root.resolve_path(path.as_ref())),
    };
    open_regular_file(&handle.ok()?).ok()
}

/// `start` is the address at which the start of `file` is mapped.
fn read_symbols<const COUNT: usize>(
    file: File,
    start: u64,
    names: [&str; COUNT],
) -> Option<SymbolAddresses<COUNT>> {
    let cache = ReadCache::new(file);
    let elf = ElfFile64::<LittleEndian, _>::parse(&cache).ok()?;
    let first_segment = elf.segments().next()?;
    let bias =
        start.wrapping_sub(first_segment.address().wrapping_sub(first_segment.file_range().0));
    Some(names.map(|name| {
        let mut symbols = elf.dynamic_symbols().filter(|symbol| symbol.is_definition());
        let symbol = symbols.find(|symbol| symbol.name() == Ok(name))?;
        let address = symbol.address().wrapping_add(bias);
        Some(address..address.checked_add(symbol.size())?)
    }))
}
