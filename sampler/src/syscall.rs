//! Safe wrappers of `perf_event_open`, its ioctls and its ring buffer.
//!
//! Invariant: this is the only module of the crate that contains `unsafe`.
#![allow(unsafe_code)]

use std::{
    io,
    mem::offset_of,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    sync::atomic::{AtomicU64, Ordering},
};

use linux_perf_event_reader::RawData;
use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::{
    bindings::{PERF_FLAG_FD_CLOEXEC, perf_event_attr, perf_event_mmap_page},
    ioctls, perf_event_open,
};

/// Dropping an event also removes the copies that threads and child processes inherited.
pub struct PerfEvent(OwnedFd);

impl PerfEvent {
    /// Opens an event that counts while thread `tid` runs on `cpu`, or on any CPU for `None`.
    pub fn open(mut attributes: perf_event_attr, tid: u32, cpu: Option<u32>) -> io::Result<Self> {
        // A negative `tid` would select all processes.
        let tid = i32::try_from(tid).map_err(|_| io::ErrorKind::InvalidInput)?;
        let cpu = cpu.map_or(-1, u32::cast_signed);
        attributes.size = size_of::<perf_event_attr>() as u32;
        // SAFETY: `attributes` is valid for reads and writes of `attributes.size` bytes.
        let descriptor = check_result(unsafe {
            perf_event_open(&mut attributes, tid, cpu, -1, PERF_FLAG_FD_CLOEXEC.into())
        })?;
        // SAFETY: the system call returned a new descriptor that nothing else owns.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(descriptor) }))
    }

    /// Returns the id in the records of this event and of its inherited copies.
    pub fn read_id(&self) -> io::Result<u64> {
        let mut id = 0;
        // SAFETY: the ioctl writes one `u64`.
        check_result(unsafe { ioctls::ID(self.0.as_raw_fd(), &mut id) })?;
        Ok(id)
    }

    pub fn set_output(&self, ring: &RingBuffer) -> io::Result<()> {
        // SAFETY: the argument is a descriptor, and no memory is accessed.
        check_result(unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), ring.as_fd().as_raw_fd()) })?;
        Ok(())
    }

    /// Sets the period of this event and of copies that are inherited later.
    pub fn set_period(&self, period: u64) -> io::Result<()> {
        let address = (&raw const period).expose_provenance() as u64;
        // SAFETY: the binding declares an integer, but the ioctl reads one `u64` at that address.
        check_result(unsafe { ioctls::PERIOD(self.0.as_raw_fd(), address) })?;
        Ok(())
    }
}

fn check_result(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// A ring buffer that the kernel writes records to. When it is full, the kernel drops records; it
/// never blocks the sampled thread.
pub struct RingBuffer {
    event: PerfEvent,
    /// One control page, followed by the data pages.
    memory: MmapRaw,
    page_size: usize,
}

impl RingBuffer {
    /// `capacity` is a power of two, in bytes, and at least the page size.
    pub fn map(event: PerfEvent, capacity: usize) -> io::Result<Self> {
        let page_size = rustix::param::page_size();
        let memory = MmapOptions::new().len(page_size + capacity).map_raw(event.0.as_raw_fd())?;
        Ok(Self { event, memory, page_size })
    }

    /// Returns the bytes that the kernel has written and `consume_bytes` has not released.
    pub fn get_unread_bytes(&self) -> RawData<'_> {
        let capacity = self.memory.len() - self.page_size;
        let head = self.get_head().load(Ordering::Acquire);
        let tail = self.get_tail().load(Ordering::Relaxed);
        let length = (head.saturating_sub(tail) as usize).min(capacity);
        let start = tail as usize % capacity;
        let first_length = length.min(capacity - start);
        // SAFETY: both slices are within the data pages. The kernel does not write between the tail
        // and the head, and the tail moves only through `&mut self`.
        let (first, second) = unsafe {
            let data = self.memory.as_ptr().add(self.page_size);
            (
                std::slice::from_raw_parts(data.add(start), first_length),
                std::slice::from_raw_parts(data, length - first_length),
            )
        };
        if second.is_empty() { RawData::Single(first) } else { RawData::Split(first, second) }
    }

    /// Lets the kernel overwrite the first `byte_count` unread bytes.
    pub fn consume_bytes(&mut self, byte_count: usize) {
        self.get_tail().fetch_add(byte_count as u64, Ordering::Release);
    }

    fn get_head(&self) -> &AtomicU64 {
        self.get_control_field::<{ offset_of!(perf_event_mmap_page, data_head) }>()
    }

    fn get_tail(&self) -> &AtomicU64 {
        self.get_control_field::<{ offset_of!(perf_event_mmap_page, data_tail) }>()
    }

    fn get_control_field<const OFFSET: usize>(&self) -> &AtomicU64 {
        // SAFETY: `OFFSET` is that of an aligned `u64` in the control page, which lives as long as
        // `self`. The kernel accesses the field atomically.
        unsafe { AtomicU64::from_ptr(self.memory.as_mut_ptr().add(OFFSET).cast()) }
    }
}

impl AsFd for RingBuffer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.0.as_fd()
    }
}
