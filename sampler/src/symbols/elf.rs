//! Names addresses in an ELF file, from its symbol tables or a separate debug file.
//!
//! Invariant: a symbol names only addresses within its size, never the gap after it.

use std::{
    io::{Cursor, Read},
    num::NonZeroUsize,
    path::Path,
};

use object::{Object, ObjectSection, ObjectSymbol, ReadRef, SymbolKind};
use xz4rust::{DICT_SIZE_MIN, DICT_SIZE_PROFILE_9, XzDecoder, XzReader};

use super::{Symbol, demangle::demangle_name};
use crate::{elf_image::ElfFile, file_range::FileRange, inspector::OpenFile, module::Module};

const MAX_EMBEDDED_DEBUG_BYTES: u32 = 64 << 20;

/// Returns the symbol of each of `addresses`, which are sorted.
pub fn find_symbols(
    module: &Module,
    addresses: &[u64],
    open_file: OpenFile,
) -> Vec<Option<Symbol>> {
    let Some(image) = module.get_image() else { return vec![None; addresses.len()] };
    let reader = image.file.create_reader();
    let find_go_symbol = |&address| {
        let table = image.go_table.as_ref()?;
        let name = table.read_function_name(&reader, address)?;
        Some(Symbol { name, source_path: table.read_source_path(&reader, address) })
    };
    let mut symbols: Vec<_> = addresses.iter().map(find_go_symbol).collect();
    if symbols.contains(&None)
        && let Ok(elf) = ElfFile::parse(&reader)
    {
        add_symbols(&elf, addresses, &mut symbols);
        if symbols.contains(&None)
            && let Some(bytes) = decompress_embedded_debug_file(&elf)
            && let Ok(debug_elf) = ElfFile::parse(&*bytes)
        {
            add_symbols(&debug_elf, addresses, &mut symbols);
        }
    }
    if symbols.contains(&None)
        && let Some(file) = open_debug_file(module, &image.build_id, open_file)
        && let Ok(debug_elf) = ElfFile::parse(&file.create_reader())
    {
        add_symbols(&debug_elf, addresses, &mut symbols);
    }
    symbols
}

/// Fills the empty entries of `symbols`. Reads only the names that it needs.
fn add_symbols<'a>(
    elf: &ElfFile<'a, impl ReadRef<'a>>,
    addresses: &[u64],
    symbols: &mut [Option<Symbol>],
) {
    let mut best_names: Vec<Option<&str>> = vec![None; addresses.len()];
    let functions = elf.dynamic_symbols().chain(elf.symbols());
    for function in functions.filter(|symbol| symbol.kind() == SymbolKind::Text) {
        let start = addresses.partition_point(|&address| address < function.address());
        let length = addresses[start..]
            .partition_point(|&address| address - function.address() < function.size());
        if length == 0 || function.is_undefined() {
            continue;
        }
        let Some(name) = function.name().ok().filter(|name| !name.is_empty()) else { continue };
        // Of aliases such as `__libc_malloc` and `malloc`, the public one is shortest.
        for best_name in &mut best_names[start..start + length] {
            if best_name.is_none_or(|best_name| name.len() < best_name.len()) {
                *best_name = Some(name);
            }
        }
    }
    for (symbol, name) in symbols.iter_mut().zip(best_names).filter(|(symbol, _)| symbol.is_none())
    {
        *symbol = name.map(|name| Symbol { name: demangle_name(name), source_path: None });
    }
}

/// Returns the MiniDebugInfo file, in which Fedora and RHEL keep the local functions' names.
fn decompress_embedded_debug_file<'a>(elf: &ElfFile<'a, impl ReadRef<'a>>) -> Option<Vec<u8>> {
    let section = elf.section_by_name(".gnu_debugdata");
    let section =
        section.filter(|section| section.size() <= u64::from(MAX_EMBEDDED_DEBUG_BYTES))?;
    let compressed = section.data().ok()?;
    let decoder = XzReader::new_with_buffer_size_and_decoder(
        Cursor::new(compressed.to_vec()),
        NonZeroUsize::new(8192)?,
        XzDecoder::in_heap_with_alloc_dict_size(DICT_SIZE_MIN, DICT_SIZE_PROFILE_9),
    );
    let mut bytes = Vec::new();
    decoder.take(MAX_EMBEDDED_DEBUG_BYTES.into()).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// Looks in the root file system of a process that mapped `module`, and then in this process's.
fn open_debug_file(module: &Module, build_id: &[u8], open_file: OpenFile) -> Option<FileRange> {
    let (first, rest) = build_id.split_first()?;
    let path = format!("/usr/lib/debug/.build-id/{first:02x}/{}.debug", hex::encode(rest));
    let mut pids = module.get_loading_pid().into_iter().chain([std::process::id()]);
    FileRange::from_file(pids.find_map(|pid| open_file(pid, Path::new(&path)).ok())?).ok()
}
