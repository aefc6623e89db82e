//! Reads the `.nettrace` files of one .NET process as one stream of events.
//!
//! Invariant: an event that is in two files is counted once.

mod aggregate;
mod calls;
mod container;
mod deduplicate;
mod events;
mod exceptions;
mod groups;
mod heap_size;
mod interner;
mod memory;
mod methods;
mod pauses;
mod providers;
mod reorder;
mod routes;
mod samples;
mod waits;
mod windows;

use std::fs::File;

use fleetcap_protocol::model::Runtime;

pub(super) use self::calls::{POSTGRESQL, POSTGRESQL_PORT_SUFFIX};
pub(crate) use self::methods::MAX_STACK_DEPTH;
use self::{
    aggregate::EventAggregator,
    container::{Block, Container, Header},
    deduplicate::Deduplicator,
    events::{Decoder, Event, Provider},
    providers::{EnabledProvider, Session, record_coverage},
    windows::{WINDOW_END, WindowTracker},
};
pub(super) use self::{
    aggregate::{GC_SUSPEND_REASONS, STARVATION_REASONS},
    interner::Interner,
    pauses::GcPauseTracker,
    routes::{collapse_routes, replace_ids},
};
use super::{
    DotnetCaveat, ReadError, Reader, Recording, check_memory_limit,
    source::decompress,
    spec::{FormatSpec, has_suffix},
};
use crate::model::add_saturating;

pub(super) const FORMAT: FormatSpec = FormatSpec {
    name: ".nettrace",
    matches_name: |name| has_suffix(name, &[".nettrace"]),
    matches_content: |prefix| prefix.bytes.starts_with(b"Nettrace"),
    stem_suffixes: &[".nettrace"],
    group_files: groups::group_by_process,
    create_reader: |file_count| Box::new(NettraceReader::new(file_count)),
};

struct NettraceReader {
    stacks: Interner,
    /// `None` if there is only one file.
    deduplicator: Option<Deduplicator>,
    header: Option<Header>,
    aggregator: EventAggregator,
    sessions: Vec<Session>,
    /// The time of the latest event of the files that have been read.
    end_ticks: Option<i64>,
    /// The time of the latest annotation that ends a window.
    window_end_ticks: Option<i64>,
    is_truncated: bool,
}

impl NettraceReader {
    fn new(file_count: usize) -> Self {
        Self {
            stacks: Interner::default(),
            deduplicator: (file_count > 1).then(Deduplicator::default),
            header: None,
            aggregator: EventAggregator::default(),
            sessions: Vec::new(),
            end_ticks: None,
            window_end_ticks: None,
            is_truncated: false,
        }
    }

    fn read_blocks(
        &mut self,
        container: &mut Container,
        decoder: &mut Decoder,
        header: &Header,
        last_ticks: &mut i64,
        recording: &mut Recording,
    ) -> Result<(), ReadError> {
        loop {
            let (block, is_complete) = container.read_block()?;
            self.aggregator.is_heap_walk =
                decoder.enabled_providers.first().is_some_and(EnabledProvider::is_heap_walk);
            let dropped_before = decoder.dropped_event_count;
            let decode_result = match block {
                Block::End => return Ok(()),
                Block::Events => decoder.decode_events(&container.body, |event| {
                    if event.kind.provider != Provider::Rundown {
                        *last_ticks = event.ticks.max(*last_ticks);
                    }
                    self.process_event(event, header, recording);
                }),
                _ => decoder.decode_table_block(block, &container.body, &mut self.stacks),
            };
            self.aggregator.reorder_buffer.has_dropped_events |=
                decoder.dropped_event_count > dropped_before;
            if !is_complete {
                return Err(ReadError::Truncated);
            }
            decode_result.ok_or_else(|| container.corrupt_data_error())?;
            if block == Block::SequencePoint || self.aggregator.reorder_buffer.is_full() {
                self.aggregator.reorder_buffer.flush(&mut recording.stats);
            }
            let deduplicator_size =
                self.deduplicator.as_ref().map_or(0, Deduplicator::get_memory_size);
            let tables_size =
                self.stacks.memory_size + decoder.get_memory_size() + deduplicator_size;
            check_memory_limit(
                tables_size
                    + self.aggregator.get_memory_size()
                    + recording.timeline.get_memory_size(),
            )?;
        }
    }

    #[inline]
    fn process_event(&mut self, event: Event, header: &Header, recording: &mut Recording) {
        self.aggregator.record_metadata(&event);
        if WindowTracker::is_annotation(event.kind) {
            if event.kind.id == WINDOW_END {
                self.window_end_ticks = self.window_end_ticks.max(Some(event.ticks));
            }
            recording.stats.events += 1;
            return self.aggregator.add_window_annotation(&event, header);
        }
        let deduplicator = self.deduplicator.as_mut();
        if deduplicator.is_some_and(|deduplicator| deduplicator.is_duplicate(&event, header)) {
            return;
        }
        let ms = header.ticks_to_unix_ms(event.ticks);
        if recording.time_range.contains(ms) {
            recording.stats.events += 1;
            let stack_size = self.stacks.get(event.stack).len();
            if stack_size == MAX_STACK_DEPTH * header.pointer_size
                && EventAggregator::uses_stack(event.kind)
            {
                recording.stats.caveats.add(DotnetCaveat::TruncatedStacks, 1);
            }
            self.aggregator.add_event(event, ms, header, recording);
        }
    }
}

impl Reader for NettraceReader {
    fn read(&mut self, file: File, recording: &mut Recording) -> Result<(), ReadError> {
        let (mut container, header) = Container::open(decompress(file)?)?;
        recording.parsed_record_count += 1;
        self.header = Some(header);
        recording.process.runtime = Some(Runtime::Dotnet);
        recording.process.namespace_pid = Some(header.pid);
        if let Some(deduplicator) = &mut self.deduplicator {
            deduplicator.begin_file();
            deduplicator.is_continuation = self.window_end_ticks == Some(header.start_ticks);
        }
        if let Some(end_ticks) = self.end_ticks.filter(|&ticks| ticks < header.start_ticks) {
            let end_ms = header.compute_elapsed_ms(0, end_ticks);
            self.aggregator.reorder_buffer.record_gap(end_ms, &mut recording.stats);
        }
        let mut decoder = Decoder::new(header);
        let mut last_ticks = header.start_ticks;
        let result =
            self.read_blocks(&mut container, &mut decoder, &header, &mut last_ticks, recording);
        add_saturating(&mut recording.stats.dropped_events, decoder.dropped_event_count);
        self.aggregator.finish_file(&decoder, &mut recording.stats);
        self.end_ticks = self.end_ticks.max(Some(last_ticks));
        let (start_ms, end_ms) = (header.start_ms, header.ticks_to_unix_ms(last_ticks));
        self.aggregator.windows.finish_file(last_ticks, end_ms);
        self.is_truncated = matches!(result, Err(ReadError::Truncated));
        recording.record_interval(start_ms, end_ms);
        self.sessions.push(Session { start_ms, end_ms, providers: decoder.enabled_providers });
        result
    }

    fn finish(self: Box<Self>, recording: &mut Recording) -> Result<(), ReadError> {
        record_coverage(&self.sessions, &self.aggregator.windows, recording);
        let Some((header, end_ticks)) = self.header.zip(self.end_ticks) else { return Ok(()) };
        self.aggregator.finish(&self.stacks, &header, end_ticks, self.is_truncated, recording)
    }
}
