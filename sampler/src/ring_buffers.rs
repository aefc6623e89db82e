//! One ring buffer for each CPU, read as one stream of records in time order.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    fs, io,
    os::fd::{AsFd, OwnedFd},
};

use linux_perf_event_reader::{RawEventRecord, RecordType};
use rustix::io::Errno;

use crate::{
    event::{PARSE_INFO, build_dummy_attributes},
    syscall::{PerfEvent, RingBuffer},
};

const HEADER_BYTES: usize = 8;
/// Every user may lock 512 KiB for each CPU by default, which concurrent captures share.
const MIN_CAPACITY_BYTES: usize = 128 << 10;
const MAX_CAPACITY_BYTES: usize = 2 << 20;
/// Limits the capacity on hosts with many CPUs, down to `MIN_PREFERRED_CAPACITY_BYTES` each.
const MAX_TOTAL_CAPACITY_BYTES: usize = 16 << 20;
const MIN_PREFERRED_CAPACITY_BYTES: usize = 512 << 10;

pub struct RingBuffers(Vec<(u32, RingBuffer)>);

impl RingBuffers {
    /// Maps the largest ring buffers that the limit on locked memory permits.
    pub fn open() -> io::Result<Self> {
        let cpus = list_online_cpus()?;
        let mut capacity_bytes = (MAX_TOTAL_CAPACITY_BYTES / cpus.len().next_power_of_two())
            .clamp(MIN_PREFERRED_CAPACITY_BYTES, MAX_CAPACITY_BYTES);
        loop {
            let ring_buffers = cpus.iter().map(|&cpu| Ok((cpu, open_ring(cpu, capacity_bytes)?)));
            match ring_buffers.collect::<io::Result<_>>() {
                Err(error) if is_memory_error(&error) && capacity_bytes > MIN_CAPACITY_BYTES => {
                    capacity_bytes /= 2
                }
                result => return result.map(Self),
            }
        }
    }

    /// Yields each CPU with its ring buffer.
    pub fn iter(&self) -> impl Iterator<Item = &(u32, RingBuffer)> {
        self.0.iter()
    }

    /// Returns descriptors that become readable when a ring buffer is an eighth full.
    pub fn clone_descriptors(&self) -> io::Result<Vec<OwnedFd>> {
        self.iter().map(|(_, ring)| ring.as_fd().try_clone_to_owned()).collect()
    }

    /// Passes each record up to `end_time_ns` to `handle_record` with its CPU, and releases it.
    pub fn drain_records(
        &mut self,
        end_time_ns: u64,
        mut handle_record: impl FnMut(u32, &RawEventRecord),
    ) {
        let get_queue_entry = |ring: &RingBuffer, index: usize| {
            let time_ns = peek_record(ring)?.timestamp().unwrap_or_default();
            (time_ns <= end_time_ns).then_some(Reverse((time_ns, index)))
        };
        let ring_buffers = self.iter().enumerate();
        let mut queue: BinaryHeap<_> =
            ring_buffers.filter_map(|(index, (_, ring))| get_queue_entry(ring, index)).collect();
        while let Some(Reverse((_, index))) = queue.pop() {
            let (cpu, ring) = &mut self.0[index];
            let Some(record) = peek_record(ring) else { continue };
            handle_record(*cpu, &record);
            let record_size = HEADER_BYTES + record.data.len();
            ring.consume_bytes(record_size);
            queue.extend(get_queue_entry(ring, index));
        }
    }
}

fn is_memory_error(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::PERM | Errno::NOMEM))
}

/// The ring buffer belongs to an event on this process, so it outlives every sampled thread.
fn open_ring(cpu: u32, capacity_bytes: usize) -> io::Result<RingBuffer> {
    let mut attributes = build_dummy_attributes();
    attributes.set_disabled(1);
    attributes.set_watermark(1);
    attributes.wakeup_watermark = (capacity_bytes / 8) as u32;
    RingBuffer::map(PerfEvent::open(attributes, std::process::id(), Some(cpu))?, capacity_bytes)
}

fn peek_record(ring: &RingBuffer) -> Option<RawEventRecord<'_>> {
    let mut bytes = ring.get_unread_bytes();
    let mut header = [0; HEADER_BYTES];
    bytes.read_exact(&mut header).ok()?;
    let [record_type @ .., _, _, _, _] = header;
    let misc = u16::from_ne_bytes([header[4], header[5]]);
    let size = usize::from(u16::from_ne_bytes([header[6], header[7]]));
    let data = bytes.split_off_prefix(size.checked_sub(HEADER_BYTES)?).ok()?;
    Some(RawEventRecord::new(RecordType(u32::from_ne_bytes(record_type)), misc, data, PARSE_INFO))
}

fn list_online_cpus() -> io::Result<Vec<u32>> {
    // Unlike `/proc/stat`, this file lists the host's CPUs in a container too.
    let text = fs::read_to_string("/sys/devices/system/cpu/online")?;
    let mut cpus = Vec::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let parse_cpu = |text: &str| text.parse::<u32>().map_err(io::Error::other);
        cpus.extend(parse_cpu(first)?..=parse_cpu(last)?);
    }
    Ok(cpus)
}
