//! Joins each measurement with the stack events that follow it, and sums the weights.
//!
//! The kernel and user parts of a stack are separate events, which name their event's thread and
//! timestamp. The user part is walked when the thread leaves the kernel, so it also completes the
//! thread's earlier kernel parts.

use rustc_hash::FxHashMap;

use super::{
    Clock,
    processes::ThreadIndex,
    stacks::{RawStack, StackTable},
};
use crate::{model::add_saturating, read::nettrace::Interner};

/// An event that has no stack after this many later events of its thread will get none.
const MAX_STACK_DELAY: usize = 8;
/// A thread that never leaves the kernel gets no user part.
const MAX_PENDING_COUNT: usize = 1024;
const FIRST_COMPACTION_ROW_COUNT: usize = 400_000;
/// The time buckets are widened when a compaction leaves this many rows.
const MAX_FINE_ROW_COUNT: usize = 1_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Measurement {
    Sample,
    /// Nanoseconds in a wait that ended without a ready event.
    Wait,
    WaitForInterrupt,
    WaitForThread(ThreadIndex),
    /// Nanoseconds that a thread waited for a lock which this thread has just released.
    LockRelease,
    LockWait,
    /// The id of the type's name in `strings`.
    Exception(u32),
    Rethrow(u32),
    Allocation(u32),
}

#[derive(Clone, Copy)]
pub(super) struct PendingEvent {
    pub ticks: i64,
    pub measurement: Measurement,
    pub weight: u64,
    /// The leaf address of a sample, in case it gets no stack.
    pub address: u64,
    pub kernel_stack: RawStack,
    pub user_stack: RawStack,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum StackPart {
    Kernel,
    User,
    Whole,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct RowKey {
    pub thread: ThreadIndex,
    pub measurement: Measurement,
    pub user_stack: RawStack,
    pub kernel_stack: RawStack,
    time_bucket: i32,
}

#[derive(Clone, Copy)]
pub(super) struct Row {
    pub weight: u64,
    pub first_ticks: i64,
}

#[derive(Default)]
pub(super) struct ThreadEvents {
    kernel_events: Vec<PendingEvent>,
    /// The thread's latest CLR event, whose stack can be the next CLR event.
    pub clr_event: Option<PendingEvent>,
    /// The start of the current lock wait, which gets its weight at the end.
    pub lock_wait: Option<PendingEvent>,
}

pub(super) struct WeightTable {
    pub stacks: StackTable,
    /// The UTF-16 names of types, methods and images.
    pub strings: Interner,
    clock: Clock,
    threads: Vec<ThreadEvents>,
    pending_count: usize,
    rows: FxHashMap<RowKey, Row>,
    compaction_row_count: usize,
    /// A time bucket has `1 << bucket_shift` seconds.
    bucket_shift: u32,
}

impl PendingEvent {
    pub fn new(ticks: i64, measurement: Measurement, weight: u64) -> Self {
        let (kernel_stack, user_stack) = (RawStack::EMPTY, RawStack::EMPTY);
        Self { ticks, measurement, weight, address: 0, kernel_stack, user_stack }
    }

    fn has_stack(&self) -> bool {
        self.kernel_stack != RawStack::EMPTY || self.user_stack != RawStack::EMPTY
    }
}

impl WeightTable {
    pub fn new(clock: Clock) -> Self {
        Self {
            stacks: StackTable::default(),
            strings: Interner::default(),
            clock,
            threads: Vec::new(),
            pending_count: 0,
            rows: FxHashMap::default(),
            compaction_row_count: FIRST_COMPACTION_ROW_COUNT,
            bucket_shift: 0,
        }
    }

    #[inline]
    pub fn get_thread_mut(&mut self, thread: ThreadIndex) -> &mut ThreadEvents {
        if thread as usize >= self.threads.len() {
            self.threads.resize_with(thread as usize + 1, ThreadEvents::default);
        }
        &mut self.threads[thread as usize]
    }

    #[inline]
    pub fn add_kernel_event(&mut self, thread: ThreadIndex, event: PendingEvent) {
        self.pending_count += 1;
        let events = &mut self.get_thread_mut(thread).kernel_events;
        events.push(event);
        let expired_index =
            (events.len().checked_sub(MAX_STACK_DELAY)).filter(|&index| !events[index].has_stack());
        if let Some(index) = expired_index {
            let event = events.remove(index);
            self.pending_count -= 1;
            self.add_row(thread, event);
        } else if events.len() >= MAX_PENDING_COUNT {
            self.complete_events(thread, |event| event.kernel_stack != RawStack::EMPTY);
        }
    }

    /// Calls `intern` only if an event needs the stack, which is for the event at `ticks`.
    #[inline]
    pub fn add_stack(
        &mut self,
        thread: ThreadIndex,
        ticks: i64,
        part: StackPart,
        intern: impl FnOnce(&mut StackTable) -> RawStack,
    ) {
        let Some(events) = self.threads.get_mut(thread as usize) else { return };
        let needs_stack = |event: &&mut PendingEvent| match part {
            StackPart::User => event.ticks == ticks || event.kernel_stack != RawStack::EMPTY,
            StackPart::Kernel | StackPart::Whole => event.ticks == ticks,
        };
        let max_count = if part == StackPart::User { usize::MAX } else { MAX_STACK_DELAY };
        let recent_events = events.kernel_events.iter_mut().rev().take(max_count);
        let clr_event = events.clr_event.iter_mut().filter(|event| event.ticks == ticks);
        let mut targets = recent_events.chain(clr_event).filter(needs_stack).peekable();
        if targets.peek().is_none() {
            return;
        }
        let stack = intern(&mut self.stacks);
        match part {
            StackPart::Kernel => targets.for_each(|event| event.kernel_stack = stack),
            StackPart::User | StackPart::Whole => {
                targets.for_each(|event| event.user_stack = stack);
                self.complete_events(thread, |event| event.user_stack != RawStack::EMPTY);
            }
        }
    }

    /// Ends the wait for the stack of the thread's latest CLR event.
    pub fn complete_clr_event(&mut self, thread: ThreadIndex) {
        let events = self.get_thread_mut(thread);
        match events.clr_event.take() {
            Some(event) if event.measurement == Measurement::LockWait => {
                events.lock_wait = Some(event)
            }
            Some(event) => self.add_row(thread, event),
            None => {}
        }
    }

    fn complete_events(&mut self, thread: ThreadIndex, is_complete: fn(&PendingEvent) -> bool) {
        let mut events = std::mem::take(&mut self.threads[thread as usize].kernel_events);
        for event in events.extract_if(.., |event| is_complete(event)) {
            self.pending_count -= 1;
            self.add_row(thread, event);
        }
        events.shrink_to(4 * MAX_STACK_DELAY);
        self.threads[thread as usize].kernel_events = events;
    }

    pub fn add_row(&mut self, thread: ThreadIndex, event: PendingEvent) {
        let PendingEvent { ticks, measurement, weight, address, mut kernel_stack, user_stack } =
            event;
        if !event.has_stack() && address != 0 {
            kernel_stack = self.stacks.intern(&address.to_le_bytes(), 8);
        }
        let key = RowKey { thread, measurement, user_stack, kernel_stack, time_bucket: 0 };
        self.insert_row(key, Row { weight, first_ticks: ticks });
        if self.rows.len() >= self.compaction_row_count {
            self.compact_rows(false);
            if self.rows.len() > MAX_FINE_ROW_COUNT {
                self.bucket_shift = (self.bucket_shift + 3).min(32);
                self.compact_rows(true);
            }
            self.compaction_row_count = self.compaction_row_count.max(self.rows.len() * 3 / 2);
        }
    }

    #[inline]
    fn insert_row(&mut self, key: RowKey, row: Row) {
        let second = self.clock.to_unix_ms(row.first_ticks).div_euclid(1000);
        let key = RowKey { time_bucket: (second >> self.bucket_shift) as i32, ..key };
        let sum = self.rows.entry(key).or_insert(Row { weight: 0, ..row });
        add_saturating(&mut sum.weight, row.weight);
        sum.first_ticks = sum.first_ticks.min(row.first_ticks);
    }

    /// Merges the rows whose keys have been defined as the same stack.
    fn compact_rows(&mut self, has_bucket_size_changed: bool) {
        // Inserting in the old table's order into an empty table would cluster the entries.
        let rows: Vec<_> = self
            .rows
            .extract_if(|key, _| {
                let is_newly_defined = |stack| self.stacks.resolve_key(stack) != stack;
                has_bucket_size_changed
                    || is_newly_defined(key.user_stack)
                    || is_newly_defined(key.kernel_stack)
            })
            .collect();
        for (key, row) in rows {
            let [user_stack, kernel_stack] =
                [key.user_stack, key.kernel_stack].map(|stack| self.stacks.resolve_key(stack));
            self.insert_row(RowKey { user_stack, kernel_stack, ..key }, row);
        }
    }

    /// Returns all rows, and the count of lock waits that have no end.
    pub fn take_rows(&mut self) -> (Vec<(RowKey, Row)>, u64) {
        for thread in 0..self.threads.len() as ThreadIndex {
            self.complete_events(thread, |_| true);
            self.complete_clr_event(thread);
        }
        self.compact_rows(false);
        let open_wait_count =
            self.threads.iter().filter(|events| events.lock_wait.is_some()).count();
        (std::mem::take(&mut self.rows).into_iter().collect(), open_wait_count as u64)
    }

    pub fn get_memory_size(&self) -> usize {
        self.stacks.get_memory_size()
            + self.strings.memory_size
            + self.pending_count * size_of::<PendingEvent>()
            + self.rows.len() * 2 * size_of::<(RowKey, Row)>()
    }
}
