//! Unwinds and names the stack of a blocked thread, from a copy that the caller has read.

use std::io;

use crate::{
    address_space::AddressSpace,
    frame::Frame,
    inspector::OpenFile,
    module::{FileAccess, ModuleCache},
    symbols::find_native_symbols,
    unwind::{ProcessView, Unwinder},
};

pub struct NamedFrame {
    /// Empty if the module has no symbol for the frame.
    pub function: String,
    pub module: String,
}

/// What `/proc/PID/task/TID/syscall` and `/proc/PID/mem` reveal about a blocked thread.
pub struct BlockedStack {
    pub instruction_pointer: u64,
    pub stack_pointer: u64,
    /// The memory from `stack_pointer` upward.
    pub bytes: Vec<u8>,
}

/// Returns the frames of each of `stacks` of process `pid`, from the leaf to the root. It needs no
/// perf events. An incomplete stack ends with `[truncated]`.
pub fn read_stacks(
    pid: u32,
    stacks: impl IntoIterator<Item = BlockedStack>,
    open_file: OpenFile,
) -> io::Result<Vec<Vec<NamedFrame>>> {
    let address_space = AddressSpace::read(pid, &mut ModuleCache::default())?;
    let file_access = FileAccess { open_file, pid, ancestor_pid: pid };
    let process = ProcessView { address_space: &address_space, file_access };
    let mut unwinder = Unwinder::default();
    let stacks: Vec<Vec<Frame>> =
        stacks.into_iter().map(|stack| unwinder.unwind_blocked_stack(&stack, &process)).collect();
    let mut symbols = find_native_symbols(stacks.iter().flatten(), open_file).into_iter();
    let mut name_frame = |frame: &Frame| NamedFrame {
        function: symbols.next().flatten().map(|symbol| symbol.name).unwrap_or_default(),
        module: frame.get_module_path().to_owned(),
    };
    Ok(stacks.iter().map(|frames| frames.iter().map(&mut name_frame).collect()).collect())
}
