//! Names the frames of a recording. Each symbol source is read once, for the sampled addresses only.

mod demangle;
pub mod elf;
mod kallsyms;
mod kernel;
mod perf_map;

use std::{collections::BTreeSet, fs::File, path::Path, sync::Arc};

use rustc_hash::FxHashMap;

use crate::{
    frame::Frame,
    inspector::OpenFile,
    module::ModuleRef,
    proc_files,
    recording::{JitMethod, Recording},
};

#[derive(Clone, PartialEq)]
pub struct Symbol {
    pub name: String,
    pub source_path: Option<String>,
}

/// Returns the symbol of each kernel and ELF frame in `frames`, and of the marker of truncation.
pub fn find_native_symbols<'a>(
    frames: impl IntoIterator<Item = &'a Frame>,
    open_file: OpenFile,
) -> Vec<Option<Symbol>> {
    let mut symbols = Vec::new();
    // The key is `None` for the kernel.
    #[expect(clippy::mutable_key_type, reason = "a `ModuleRef` is hashed by its address")]
    let mut frames_by_module = FxHashMap::<Option<&ModuleRef>, Vec<(u64, usize)>>::default();
    for (index, frame) in frames.into_iter().enumerate() {
        let marker = (*frame == Frame::Truncated).then(|| "[truncated]".to_owned());
        symbols.push(marker.map(|name| Symbol { name, source_path: None }));
        let (module, address) = match frame {
            Frame::Kernel { address } => (None, address),
            Frame::Elf { module, address } => (Some(module), address),
            _ => continue,
        };
        frames_by_module.entry(module).or_default().push((*address, index));
    }
    for (module, mut frames) in frames_by_module {
        frames.sort_unstable();
        let (addresses, indexes): (Vec<_>, Vec<_>) = frames.into_iter().unzip();
        let module_symbols = match module {
            None => kernel::find_symbols(&addresses),
            Some(module) => elf::find_symbols(module, &addresses, open_file),
        };
        indexes.into_iter().zip(module_symbols).for_each(|(index, symbol)| symbols[index] = symbol);
    }
    symbols
}

/// Names JIT frames that have no name yet, for each process that has written a perf map.
pub fn apply_perf_maps(recording: &mut Recording) {
    let pids: BTreeSet<u32> = recording.jit_methods.keys().map(|&(pid, _)| pid).collect();
    for pid in pids {
        let Some(file) = open_perf_map(recording, pid) else { continue };
        let entries = recording.jit_methods.range((pid, 0)..=(pid, u64::MAX));
        let named: Vec<(_, Option<Arc<JitMethod>>)> = entries
            .filter(|(_, method)| method.is_some())
            .map(|(key, method)| (*key, method.clone()))
            .collect();
        let methods = perf_map::parse_entries(file).map(|(address, size, name)| JitMethod {
            address,
            size,
            name,
            module: String::new(),
        });
        methods.for_each(|method| _ = recording.name_jit_frames(pid, method));
        recording.jit_methods.extend(named);
    }
}

fn open_perf_map(recording: &Recording, pid: u32) -> Option<File> {
    // The map of a process that has exited can be found only if it was not in a container.
    let (root_pid, namespace_pid) = match proc_files::read_namespace_id(pid) {
        Some(namespace_pid) => (pid, namespace_pid),
        None => (std::process::id(), pid),
    };
    let path = format!("/tmp/perf-{namespace_pid}.map");
    (recording.open_file)(root_pid, Path::new(&path)).ok()
}
