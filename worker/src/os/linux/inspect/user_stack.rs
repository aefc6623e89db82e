//! Unwinds the user stacks of blocked threads, whose stack pointer `/proc` reveals without ptrace.

use fleetcap_protocol::observations::StackFrame;
use fleetcap_sampler::{BlockedStack, NamedFrame, read_stacks};

use super::{process_memory::ProcessMemory, root::open_process_file, task::BlockedCall};

const MAX_STACK_BYTES: usize = 64 << 10;

pub fn copy_stack(memory: &ProcessMemory, call: &BlockedCall) -> BlockedStack {
    BlockedStack {
        instruction_pointer: call.program_counter,
        stack_pointer: call.stack_pointer,
        bytes: memory.read_bytes(call.stack_pointer, MAX_STACK_BYTES),
    }
}

/// Returns the frames of each of `stacks` from the leaf, or no stacks if `pid` has exited.
pub fn name_stacks(pid: u32, stacks: Vec<BlockedStack>) -> Vec<Vec<StackFrame>> {
    let convert_frame = |NamedFrame { function, module }| StackFrame { function, module };
    let stacks = read_stacks(pid, stacks, open_process_file).unwrap_or_default();
    stacks.into_iter().map(|frames| frames.into_iter().map(convert_frame).collect()).collect()
}
