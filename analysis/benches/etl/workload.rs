//! Generates the trace that PerfView's `/ThreadTime` would record on a busy 16-core IIS server.

use crate::etl::{CLR, EtlWriter};
use crate::trace::{encode_u32s, encode_u64s, encode_utf16};

const PROCESSOR_COUNT: u16 = 16;
const THREAD_COUNT: u32 = 200;
const METHOD_COUNT: u64 = 20_000;
const CPU_STACK_COUNT: usize = 50_000;
const WAIT_STACK_COUNT: usize = 500;
const KERNEL_STACK_COUNT: usize = 200;
/// The kernel's cache of stack keys. It writes a stack when it evicts the key.
const KEY_COUNT: usize = 8192;
const SWITCHES_PER_SAMPLE: usize = 2;
const KERNEL_BASE: u64 = 0xffff_f800_8000_0000;
const METHOD_BASE: u64 = 0x7ff0_1000_0000;

struct Workload {
    trace: EtlWriter,
    random: fastrand::Rng,
    /// The user stacks, and then the kernel stacks. Each has the leaf first.
    stacks: Vec<Vec<u64>>,
    /// By key, the index of its stack.
    cached_stacks: Vec<Option<usize>>,
}

/// Each second has 16,000 samples and 32,000 context switches, and takes about 13 MB.
pub fn generate_trace(seconds: u64, is_compressed: bool) -> Vec<u8> {
    let mut workload = Workload::new();
    workload.write_rundown(3);
    let mut running_threads: Vec<_> = (0..PROCESSOR_COUNT.into()).map(to_thread_id).collect();
    let mut waiting_threads: Vec<_> =
        (PROCESSOR_COUNT.into()..THREAD_COUNT).map(to_thread_id).collect();
    for _ in 0..seconds * 1000 {
        let start_ticks = workload.trace.ticks;
        for (processor, thread) in (0..).zip(&mut running_threads) {
            (workload.trace.processor, workload.trace.thread) = (processor, *thread);
            workload.write_sample();
            for _ in 0..SWITCHES_PER_SAMPLE {
                let index = workload.random.usize(..waiting_threads.len());
                std::mem::swap(thread, &mut waiting_threads[index]);
                workload.write_context_switch(*thread);
            }
        }
        workload.trace.ticks = start_ticks;
        workload.trace.advance_clock(1);
    }
    (0..KEY_COUNT).for_each(|key| workload.evict_key(key));
    workload.write_rundown(4);
    workload.trace.finish(is_compressed)
}

fn to_thread_id(index: u32) -> u32 {
    1000 + 4 * index
}

impl Workload {
    fn new() -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let mut generate_frames = |base: u64, function_count: u64, frame_count| -> Vec<u64> {
            (0..frame_count).map(|_| base + 256 * random.u64(..function_count) + 8).collect()
        };
        // Each stack extends an earlier one, for a mean depth of about 60 frames.
        let mut stacks = vec![generate_frames(METHOD_BASE, METHOD_COUNT, 20)];
        for index in 1..CPU_STACK_COUNT {
            stacks.push(
                [&generate_frames(METHOD_BASE, METHOD_COUNT, 4), &stacks[index / 3][..]].concat(),
            );
        }
        stacks.extend((0..KERNEL_STACK_COUNT).map(|_| generate_frames(KERNEL_BASE, 4000, 8)));
        let mut trace = EtlWriter::new(8);
        trace.buffer_size = 64 << 10;
        Self { trace, random, stacks, cached_stacks: vec![None; KEY_COUNT] }
    }

    fn write_rundown(&mut self, opcode: u8) {
        let trace = &mut self.trace;
        trace.pid = 0;
        trace.write_image(opcode, KERNEL_BASE, "ntoskrnl.exe", None);
        trace.pid = 40;
        trace.write_process(opcode, "w3wp.exe", r#"w3wp.exe -ap "Shop""#);
        for index in 0..THREAD_COUNT {
            trace.thread = to_thread_id(index);
            trace.write_thread(opcode);
        }
        for index in (0..METHOD_COUNT).filter(|_| opcode == 4) {
            let name = format!("Shop.Services.Class{}.Method{index}", index / 10);
            trace.write_method(METHOD_BASE + 256 * index, &name);
        }
    }

    fn write_sample(&mut self) {
        let stack = self.choose_stack(CPU_STACK_COUNT);
        let ticks = self.trace.write_sample(self.stacks[stack][0]);
        self.write_stack_key(38, ticks, stack);
        if self.random.u8(..8) == 0 {
            let allocation = [vec![0; 10], encode_u64s([100_000, 0]), encode_utf16("Shop.Order")];
            let stack = self.choose_stack(CPU_STACK_COUNT);
            self.trace.write_manifest_event(CLR, 10, &self.stacks[stack], &allocation.concat());
        }
    }

    fn write_context_switch(&mut self, new_thread: u32) {
        let ticks = self.trace.write_kernel_event(5, 50, &encode_u32s([new_thread, 0]));
        self.write_wait_stack(ticks);
        let ticks = self.trace.write_context_switch(new_thread, true);
        self.write_wait_stack(ticks);
    }

    fn write_wait_stack(&mut self, ticks: u64) {
        let stack = self.choose_stack(WAIT_STACK_COUNT);
        self.write_stack_key(37, ticks, CPU_STACK_COUNT + stack % KERNEL_STACK_COUNT);
        self.write_stack_key(38, ticks, stack);
    }

    /// The most frequent 1% of the stacks have a third of the events.
    fn choose_stack(&mut self, stack_count: usize) -> usize {
        (self.random.f64().powi(4) * stack_count as f64) as usize
    }

    fn write_stack_key(&mut self, opcode: u8, ticks: u64, stack: usize) {
        let key = stack % KEY_COUNT;
        if self.cached_stacks[key] != Some(stack) {
            self.evict_key(key);
            self.cached_stacks[key] = Some(stack);
        }
        self.trace.write_stack(opcode, ticks, &[to_key_address(key)]);
    }

    fn evict_key(&mut self, key: usize) {
        if let Some(stack) = self.cached_stacks[key].take() {
            self.trace.write_key_definition(to_key_address(key), &self.stacks[stack]);
        }
    }
}

fn to_key_address(key: usize) -> u64 {
    0xffff_e000_0000_0000 + 288 * key as u64
}
