//! The registers of an x86-64 sample.

use framehop::{UnwindRegsNative, x86_64::Reg};
use linux_perf_event_reader::Regs;

const BP: u64 = 6;
const SP: u64 = 7;
const IP: u64 = 8;
/// Hand-written assembly, as in OpenSSL, keeps its frame address in any of these.
const GENERAL_REGISTERS: [(u64, Reg); 14] = [
    (0, Reg::RAX),
    (1, Reg::RBX),
    (2, Reg::RCX),
    (3, Reg::RDX),
    (4, Reg::RSI),
    (5, Reg::RDI),
    (16, Reg::R8),
    (17, Reg::R9),
    (18, Reg::R10),
    (19, Reg::R11),
    (20, Reg::R12),
    (21, Reg::R13),
    (22, Reg::R14),
    (23, Reg::R15),
];

pub const REGISTER_MASK: u64 = 0xff_01ff;

/// Returns the instruction pointer, and the registers for unwinding.
pub fn convert_registers(sampled: &Regs) -> Option<(u64, UnwindRegsNative)> {
    let instruction_pointer = sampled.get(IP)?;
    let mut registers =
        UnwindRegsNative::new(instruction_pointer, sampled.get(SP)?, sampled.get(BP)?);
    for (index, register) in GENERAL_REGISTERS {
        registers.set(register, sampled.get(index)?);
    }
    Some((instruction_pointer, registers))
}

/// Unwinds a function that has not used the stack, and returns its return address.
pub fn unwind_frameless_function(
    registers: &mut UnwindRegsNative,
    read_stack: impl FnOnce(u64) -> Option<u64>,
) -> Option<u64> {
    let return_address = read_stack(registers.sp())?;
    *registers =
        UnwindRegsNative::new(return_address, registers.sp().checked_add(8)?, registers.bp());
    Some(return_address)
}

/// Unwinds a Go function that keeps data in the frame pointer, as the assembly of its hash functions
/// does. Returns `None` if the frame pointer is valid. `frame_size` includes the saved frame pointer.
pub fn unwind_go_assembly(
    registers: &mut UnwindRegsNative,
    frame_size: u64,
    read_stack: impl Fn(u64) -> Option<u64>,
) -> Option<u64> {
    let frame_end = registers.sp().checked_add(frame_size)?;
    let frame_record = frame_end.checked_sub(8)?;
    let saved_frame_pointer = read_stack(frame_record).filter(|&saved| saved > frame_end)?;
    read_stack(saved_frame_pointer).filter(|_| registers.bp() != frame_record)?;
    let return_address = read_stack(frame_end)?;
    *registers = UnwindRegsNative::new(return_address, frame_end + 8, saved_frame_pointer);
    Some(return_address)
}

/// Assumes that the leaf has preserved the general registers, which framehop does not track. An
/// assembly routine's subroutine must preserve the one that has the routine's frame address.
pub fn restore_general_registers(registers: &mut UnwindRegsNative, leaf: &UnwindRegsNative) {
    for (_, register) in GENERAL_REGISTERS {
        if let Some(value) = registers.get(register).or(leaf.get(register)) {
            registers.set(register, value);
        }
    }
}

pub fn create_registers(ip: u64, sp: u64, bp: u64) -> UnwindRegsNative {
    UnwindRegsNative::new(ip, sp, bp)
}

/// Returns whether a .NET method that begins with `code` uses the stack.
pub fn is_prologue(code: [u8; 4]) -> bool {
    matches!(
        code,
        // push; sub rsp; and mov rax, [rbp], with which on-stack replacement begins
        [0x50..=0x57, ..]
            | [0x41, 0x50..=0x57, ..]
            | [0x48, 0x81 | 0x83, 0xec, _]
            | [0x48, 0x8b, 0x45, 0]
    )
}
