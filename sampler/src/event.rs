//! The attributes of the kernel events, and the layout of the records that they produce.
//!
//! Invariant: all events use one clock and one record layout, so they can share a ring buffer.

use linux_perf_event_reader::{
    BranchSampleFormat, Endianness, ReadFormat, RecordIdParseInfo, RecordParseInfo, SampleFormat,
};
use perf_event_open_sys::bindings::{
    PERF_COUNT_SW_CONTEXT_SWITCHES, PERF_COUNT_SW_CPU_CLOCK, PERF_COUNT_SW_DUMMY,
    PERF_COUNT_SW_PAGE_FAULTS, PERF_TYPE_SOFTWARE, perf_event_attr,
};
use rustix::time::{ClockId, clock_gettime};

use crate::unwind::REGISTER_MASK;

/// The size of the copy of the user stack in each sample.
const STACK_COPY_BYTES: u32 = 32 << 10;
/// The kernel adapts the period of these events, to about this many samples per second of CPU time.
const CONTEXT_SWITCH_RATE_HZ: u64 = 250;
const PAGE_FAULT_RATE_HZ: u64 = 100;

const SAMPLE_FORMAT: SampleFormat = SampleFormat::IDENTIFIER
    .union(SampleFormat::TID)
    .union(SampleFormat::TIME)
    .union(SampleFormat::PERIOD)
    .union(SampleFormat::CALLCHAIN)
    .union(SampleFormat::REGS_USER)
    .union(SampleFormat::STACK_USER);

/// Every record that is not a sample ends with the pid and tid, the time and the event id.
pub const PARSE_INFO: RecordParseInfo = RecordParseInfo {
    endian: Endianness::NATIVE,
    sample_format: SAMPLE_FORMAT,
    branch_sample_format: BranchSampleFormat::empty(),
    read_format: ReadFormat::empty(),
    common_data_offset_from_end: Some(24),
    sample_regs_user: REGISTER_MASK,
    user_regs_count: REGISTER_MASK.count_ones() as u8,
    sample_regs_intr: 0,
    intr_regs_count: 0,
    id_parse_info: RecordIdParseInfo {
        nonsample_record_id_offset_from_end: Some(8),
        sample_record_id_offset_from_start: Some(0),
    },
    nonsample_record_time_offset_from_end: Some(16),
    sample_record_time_offset_from_start: Some(16),
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum EventKind {
    Cpu,
    OffCpu,
    PageFault,
}

impl EventKind {
    /// `period_ns` applies to `Cpu`, which also reports forks, exits, execs and mappings.
    pub fn build_attributes(self, period_ns: u64, includes_kernel: bool) -> perf_event_attr {
        let mut attributes = build_dummy_attributes();
        attributes.sample_type = SAMPLE_FORMAT.bits();
        attributes.sample_regs_user = REGISTER_MASK;
        attributes.sample_stack_user = STACK_COPY_BYTES;
        attributes.set_sample_id_all(1);
        attributes.set_inherit(1);
        attributes.set_exclude_kernel((!includes_kernel).into());
        attributes.set_exclude_callchain_kernel((!includes_kernel).into());
        match self {
            Self::Cpu => {
                attributes.config = PERF_COUNT_SW_CPU_CLOCK.into();
                attributes.sample_period = period_ns;
                attributes.set_task(1);
                attributes.set_comm(1);
                attributes.set_comm_exec(1);
                attributes.set_mmap(1);
                attributes.set_mmap2(1);
            }
            Self::OffCpu => {
                attributes.config = PERF_COUNT_SW_CONTEXT_SWITCHES.into();
                attributes.sample_freq = CONTEXT_SWITCH_RATE_HZ;
                attributes.set_freq(1);
                attributes.set_context_switch(1);
            }
            Self::PageFault => {
                attributes.config = PERF_COUNT_SW_PAGE_FAULTS.into();
                attributes.sample_freq = PAGE_FAULT_RATE_HZ;
                attributes.set_freq(1);
                attributes.set_exclude_callchain_kernel(1);
            }
        }
        attributes
    }
}

/// Returns the attributes of an event that counts nothing and is not inherited.
pub fn build_dummy_attributes() -> perf_event_attr {
    let mut attributes = perf_event_attr {
        type_: PERF_TYPE_SOFTWARE,
        config: PERF_COUNT_SW_DUMMY.into(),
        clockid: ClockId::Monotonic as i32,
        ..Default::default()
    };
    attributes.set_use_clockid(1);
    attributes.set_exclude_kernel(1);
    attributes.set_exclude_hv(1);
    attributes
}

/// Reads the clock of the records' timestamps.
pub fn read_clock_ns() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
