//! Converts the registers and the stack copy of a sample to frames.
//!
//! Invariant: only return addresses within executable mappings leave the stack copy.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod architecture;

use framehop::{ArchNative, Cache, FrameAddress, UnwindRegsNative};
use linux_perf_event_reader::{
    RawData, SampleRecord,
    constants::{PERF_CONTEXT_MAX, PERF_CONTEXT_USER},
};

pub use self::architecture::{REGISTER_MASK, is_prologue};
use crate::{
    address_space::AddressSpace, frame::Frame, module::FileAccess, stack_reader::BlockedStack,
};

const MAX_FRAME_COUNT: usize = 1024;
/// The default of `kernel.perf_event_max_stack`.
const MAX_CALLCHAIN_LENGTH: usize = 127;

/// The process in which addresses are resolved.
pub struct ProcessView<'a> {
    pub address_space: &'a AddressSpace,
    pub file_access: FileAccess,
}

impl ProcessView<'_> {
    fn is_code(&self, address: Option<u64>) -> bool {
        address.is_some_and(|address| self.address_space.find_mapping(address).is_some())
    }

    fn find_frame(&self, address: u64) -> Option<Frame> {
        let mapping = self.address_space.find_mapping(address)?;
        let image = mapping.module.load_image(&self.file_access, &mapping.range);
        let module = mapping.module.clone();
        Some(match image.and_then(|image| image.find_address(mapping.get_file_offset(address))) {
            Some(address) => Frame::Elf { module, address },
            None => Frame::Jit { module, pid: self.file_access.pid, address },
        })
    }
}

/// The top of a thread's stack.
#[derive(Clone, Copy)]
struct StackCopy<'a> {
    start_address: u64,
    bytes: RawData<'a>,
    /// A guess of the word below the stack pointer, which the kernel does not copy.
    red_zone_word: Option<u64>,
}

impl<'a> StackCopy<'a> {
    fn new(start_address: u64, bytes: RawData<'a>) -> Self {
        Self { start_address, bytes, red_zone_word: None }
    }

    /// Yields the addresses of the words in the first `byte_count` bytes.
    fn iter_addresses(&self, byte_count: usize) -> impl Iterator<Item = u64> {
        let length = self.bytes.len().min(byte_count) as u64;
        (self.start_address..self.start_address.saturating_add(length)).step_by(8)
    }

    fn read_word(&self, address: u64) -> Option<u64> {
        if address.wrapping_add(8) == self.start_address {
            return self.red_zone_word;
        }
        let (mut bytes, mut word) = (self.bytes, [0; 8]);
        bytes.skip(address.checked_sub(self.start_address)?.try_into().ok()?).ok()?;
        bytes.read_exact(&mut word).ok()?;
        Some(u64::from_ne_bytes(word))
    }
}

/// The kernel's own walk of the stacks, by frame pointers in user space. The leaf is first.
#[derive(Default)]
struct Callchain {
    kernel: Vec<u64>,
    user: Vec<u64>,
}

impl Callchain {
    fn from_sample(sample: &SampleRecord) -> Self {
        let (mut callchain, mut is_user) = (Self::default(), false);
        let entries = (0..).map_while(|index| sample.callchain?.get(index));
        for entry in entries {
            match entry {
                PERF_CONTEXT_MAX.. => is_user = entry == PERF_CONTEXT_USER,
                _ if is_user => callchain.user.push(entry),
                _ => callchain.kernel.push(entry),
            }
        }
        callchain
    }

    /// Returns the callers of the last of `addresses`, if the callchain reaches that frame.
    fn find_callers(&self, addresses: &[u64]) -> Option<&[u64]> {
        let (last, callees) = addresses.split_last()?;
        let recursion_depth = callees.iter().filter(|&address| address == last).count();
        let mut indexes = (0..self.user.len()).filter(|&index| self.user[index] == *last);
        Some(&self.user[indexes.nth(recursion_depth)? + 1..])
    }
}

#[derive(Default)]
pub struct Unwinder {
    cache: Cache<ArchNative>,
}

impl Unwinder {
    /// Returns the frames of `sample`, from the leaf to the root.
    pub fn unwind_sample(&mut self, sample: &SampleRecord, process: &ProcessView) -> Vec<Frame> {
        let callchain = Callchain::from_sample(sample);
        let kernel_addresses = callchain.kernel.iter().enumerate();
        let mut frames: Vec<_> = kernel_addresses
            .map(|(index, address)| Frame::Kernel {
                address: address.saturating_sub((index > 0).into()),
            })
            .collect();
        let registers = sample.user_regs.as_ref().and_then(architecture::convert_registers);
        let (Some((instruction_pointer, registers)), Some((mut bytes, valid_size))) =
            (registers, sample.user_stack)
        else {
            // A thread that the kernel runs for the process, as for io_uring, has no user stack.
            return frames;
        };
        let bytes = bytes.split_off_prefix(valid_size as usize).unwrap_or(RawData::empty());
        let stack = StackCopy::new(registers.sp(), bytes);
        let mut walk = self.walk_stack(instruction_pointer, registers, &stack, process);
        if !walk.is_complete && matches!(walk.frames[..], [Frame::Elf { .. }]) {
            walk = self
                .walk_stack_through_red_zone(instruction_pointer, registers, &stack, process)
                .unwrap_or(walk);
        }
        let leaf_index = frames.len();
        frames.extend(walk.frames);
        if let Some(Frame::Jit { .. }) = frames.get(leaf_index)
            && let Some(address) =
                architecture::unwind_frameless_function(&mut { registers }, |address| {
                    stack.read_word(address)
                })
            && walk.addresses.get(1) != Some(&address)
            && let Some(caller) = process.find_frame(address.wrapping_sub(1))
        {
            frames.splice(leaf_index + 1..leaf_index + 1, [Frame::PossibleCaller, caller]);
        }
        if walk.is_complete {
            return frames;
        }
        let callers = callchain.find_callers(&walk.addresses).unwrap_or_default();
        let expected_frame_count = frames.len() + callers.len();
        frames.extend(
            callers.iter().map_while(|address| process.find_frame(address.checked_sub(1)?)),
        );
        if callers.is_empty()
            || frames.len() < expected_frame_count
            || callchain.kernel.len() + callchain.user.len() >= MAX_CALLCHAIN_LENGTH
        {
            frames.push(Frame::Truncated);
        }
        frames
    }

    /// The frame pointer of a blocked thread is unknown. If unwinding needs it, it is taken to be the
    /// lowest frame record from which the root is reached.
    pub fn unwind_blocked_stack(
        &mut self,
        blocked: &BlockedStack,
        process: &ProcessView,
    ) -> Vec<Frame> {
        /// It is not 0, which would mark the root.
        const UNKNOWN_FRAME_POINTER: u64 = 1;
        let BlockedStack { instruction_pointer, stack_pointer, ref bytes } = *blocked;
        let stack = StackCopy::new(stack_pointer, RawData::Single(bytes));
        let is_frame_record = |&address: &u64| {
            let saved_frame_pointer = stack.read_word(address).filter(|&saved| saved > address);
            saved_frame_pointer.is_some_and(|saved| stack.read_word(saved).is_some())
                && process.is_code(stack.read_word(address.wrapping_add(8)))
        };
        let mut walk_from = |frame_pointer| {
            let registers =
                architecture::create_registers(instruction_pointer, stack_pointer, frame_pointer);
            self.walk_stack(instruction_pointer, registers, &stack, process)
        };
        let mut walk = walk_from(UNKNOWN_FRAME_POINTER);
        if !walk.is_complete {
            let mut walks = stack.iter_addresses(usize::MAX).filter(is_frame_record).map(walk_from);
            walk = walks.find(|walk| walk.is_complete).unwrap_or(walk);
        }
        walk.frames.into_iter().chain((!walk.is_complete).then_some(Frame::Truncated)).collect()
    }

    /// OpenSSL's AVX2 code keeps the address of its return address below the stack pointer, where
    /// its unwind information refers to it. It also keeps a copy in its frame, which this searches.
    fn walk_stack_through_red_zone(
        &mut self,
        instruction_pointer: u64,
        registers: UnwindRegsNative,
        stack: &StackCopy,
        process: &ProcessView,
    ) -> Option<StackWalk> {
        const MAX_FRAME_BYTES: usize = 4096;
        let words =
            stack.iter_addresses(MAX_FRAME_BYTES).filter_map(|address| stack.read_word(address));
        let guesses = words.filter(|&word| process.is_code(stack.read_word(word)));
        let walks = guesses.map(|word| {
            let stack = StackCopy { red_zone_word: Some(word), ..*stack };
            self.walk_stack(instruction_pointer, registers, &stack, process)
        });
        walks.max_by_key(|walk| (walk.is_complete, walk.frames.len()))
    }

    fn walk_stack(
        &mut self,
        instruction_pointer: u64,
        mut registers: UnwindRegsNative,
        stack: &StackCopy,
        process: &ProcessView,
    ) -> StackWalk {
        let (mut walk, leaf_registers) = (StackWalk::default(), registers);
        let mut address = FrameAddress::InstructionPointer(instruction_pointer);
        while walk.frames.len() < MAX_FRAME_COUNT
            && let Some(frame) = process.find_frame(address.address_for_lookup())
        {
            let caller = self.unwind_frame(&frame, address, &mut registers, stack);
            walk.frames.push(frame);
            walk.addresses.push(address.address());
            walk.is_complete = caller == Ok(None);
            let Ok(Some(caller)) = caller else { break };
            address = caller;
            if walk.frames.len() == 1 {
                architecture::restore_general_registers(&mut registers, &leaf_registers);
            }
        }
        walk
    }

    /// Returns the caller of `frame`, or `None` for the root. Uses `.eh_frame` where it exists, and
    /// otherwise the frame pointer.
    fn unwind_frame(
        &mut self,
        frame: &Frame,
        mut address: FrameAddress,
        registers: &mut UnwindRegsNative,
        stack: &StackCopy,
    ) -> Result<Option<FrameAddress>, framehop::Error> {
        let mut unwind_info = None;
        if let Frame::Elf { module, address: file_address } = frame
            && let Some(image) = module.get_image()
        {
            match image.go_table.as_ref().filter(|table| table.contains_address(*file_address)) {
                Some(table) if !address.is_return_address() => {
                    let frame_size =
                        table.read_frame_size(&image.file.create_reader(), *file_address);
                    let read_stack = |address| stack.read_word(address);
                    let return_address = match frame_size {
                        Some(0) => architecture::unwind_frameless_function(registers, read_stack),
                        Some(size) => architecture::unwind_go_assembly(
                            registers,
                            size.try_into().unwrap_or(0),
                            read_stack,
                        ),
                        None => None,
                    };
                    if let Some(caller) = return_address.and_then(FrameAddress::from_return_address)
                    {
                        return Ok(Some(caller));
                    }
                }
                Some(_) => {}
                None => {
                    unwind_info = Some(&image.unwind_info);
                    address = match address.is_return_address() {
                        true => FrameAddress::from_return_address(file_address.wrapping_add(1))
                            .ok_or(framehop::Error::IntegerOverflow)?,
                        false => FrameAddress::InstructionPointer(*file_address),
                    };
                }
            }
        }
        framehop::Unwinder::<ArchNative, _>::unwind_frame_with_module(
            unwind_info,
            address,
            registers,
            &mut self.cache,
            &mut |address| stack.read_word(address).ok_or(()),
        )
    }
}

#[derive(Default)]
struct StackWalk {
    frames: Vec<Frame>,
    /// The instruction pointer and the return addresses, as they are in the process.
    addresses: Vec<u64>,
    is_complete: bool,
}
