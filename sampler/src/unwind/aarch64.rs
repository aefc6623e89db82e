//! The registers of an arm64 sample.

use framehop::{UnwindRegsNative, aarch64::PtrAuthMask};
use linux_perf_event_reader::Regs;

const FP: u64 = 29;
const LR: u64 = 30;
const SP: u64 = 31;
const PC: u64 = 32;
/// Removes the pointer authentication code above a 48-bit user address.
const ADDRESS_MASK: PtrAuthMask = PtrAuthMask(u64::MAX >> 16);

pub const REGISTER_MASK: u64 = 1 << FP | 1 << LR | 1 << SP | 1 << PC;

/// Returns the instruction pointer, and the registers for unwinding.
pub fn convert_registers(sampled: &Regs) -> Option<(u64, UnwindRegsNative)> {
    let (lr, sp, fp) = (sampled.get(LR)?, sampled.get(SP)?, sampled.get(FP)?);
    Some((sampled.get(PC)?, UnwindRegsNative::new_with_ptr_auth_mask(ADDRESS_MASK, lr, sp, fp)))
}

/// Unwinds a function that has not used the stack, and returns its return address.
pub fn unwind_frameless_function(
    registers: &mut UnwindRegsNative,
    _read_stack: impl FnOnce(u64) -> Option<u64>,
) -> Option<u64> {
    Some(registers.lr())
}

/// On arm64, Go's assembly cannot use the frame pointer for data.
pub fn unwind_go_assembly(
    _registers: &mut UnwindRegsNative,
    _frame_size: u64,
    _read_stack: impl Fn(u64) -> Option<u64>,
) -> Option<u64> {
    None
}

/// No general registers are sampled.
pub fn restore_general_registers(_registers: &mut UnwindRegsNative, _leaf: &UnwindRegsNative) {}

/// The link register is unknown, so a leaf function that has not saved it ends the stack.
pub fn create_registers(_pc: u64, sp: u64, fp: u64) -> UnwindRegsNative {
    const UNKNOWN_LR: u64 = 1;
    UnwindRegsNative::new_with_ptr_auth_mask(ADDRESS_MASK, UNKNOWN_LR, sp, fp)
}

/// Returns whether a .NET method that begins with `code` uses the stack. On arm64, all do.
pub fn is_prologue(_code: [u8; 4]) -> bool {
    true
}
