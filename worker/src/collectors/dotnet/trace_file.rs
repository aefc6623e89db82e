//! Writes the events of several sessions to one `.nettrace` file.
//!
//! Invariant: the file ends with the names of the methods in its stacks, also after a crash of the
//! target. It has no other method events.
//! Invariant: timestamps increase for each capturing thread, as TraceEvent requires. A capturing
//! thread in the file is therefore a thread of one session.
//! Invariant: an event block has one capturing thread, as TraceEvent requires of unsorted events.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fs::File,
    io::{self, BufWriter},
    path::PathBuf,
};

use super::{
    decoder::TraceHeader,
    format::{ObjectKind, ObjectWriter, Record, RecordBlock, encode_metadata, encode_string},
    methods::{METHOD_RUNDOWN, MODULE_RUNDOWN, MethodTable},
    providers::{Provider, RUNDOWN_PROVIDER},
};

const MAX_BLOCK_SIZE: usize = 100 << 10;
/// The stack table is cleared at the next sequence point after it exceeds this size.
const MAX_STACK_TABLE_SIZE: usize = 8 << 20;
const STRING_TYPE: u32 = 18;
const DOUBLE_TYPE: u32 = 14;
const ANNOTATION_PROVIDER: Provider = Provider::new("Fleetcap", 0);
/// The capturing thread of the events that the collector itself writes.
const COLLECTOR_THREAD: u64 = u64::MAX >> 1;

pub struct TraceFile {
    path: PathBuf,
    header: TraceHeader,
    output: ObjectWriter<BufWriter<File>>,
    metadata_ids: HashMap<Vec<u8>, u32>,
    stack_ids: HashMap<Vec<u8>, u32>,
    stack_table_size: usize,
    addresses: HashSet<u64>,
    sequence_numbers: HashMap<u64, u32>,
    latest_ticks: i64,
    collector_ticks: i64,
    pending_metadata: RecordBlock,
    pending_stacks: (u32, Vec<u8>),
    pending_events: RecordBlock,
    pending_capturing_thread: u64,
}

/// An event that only fleetcap writes. Its provider is `Fleetcap`.
pub enum Annotation<'a> {
    /// The start of a period in which a rate-limited `group` is enabled. Each event of the group in
    /// that period represents `weight` events.
    WindowStart {
        group: &'a str,
        weight: f64,
    },
    WindowEnd {
        group: &'a str,
    },
    /// The route template of the request with the event's activity id.
    Route(&'a str),
}

impl TraceFile {
    /// `header.start_ticks` is the start of the file, and `start_time` is the same instant.
    pub fn create(
        path: PathBuf,
        mut header: TraceHeader,
        start_time: jiff::Timestamp,
        providers: &[Provider],
    ) -> io::Result<Self> {
        let time = jiff::tz::Offset::UTC.to_datetime(start_time);
        let weekday = time.weekday().to_sunday_zero_offset();
        let [month, weekday, day, hour, minute, second] =
            [time.month(), weekday, time.day(), time.hour(), time.minute(), time.second()]
                .map(i16::from);
        let parts = [time.year(), month, weekday, day, hour, minute, second, time.millisecond()];
        header.body[..16].copy_from_slice(parts.map(i16::to_le_bytes).as_flattened());
        header.body[16..24].copy_from_slice(&header.start_ticks.to_le_bytes());
        let mut output = ObjectWriter::new(BufWriter::new(File::create(&path)?));
        output.write_header(&header.body, providers)?;
        Ok(Self {
            path,
            header,
            output,
            metadata_ids: HashMap::new(),
            stack_ids: HashMap::new(),
            stack_table_size: 0,
            addresses: HashSet::new(),
            sequence_numbers: HashMap::new(),
            latest_ticks: header.start_ticks,
            collector_ticks: header.start_ticks,
            pending_metadata: RecordBlock::default(),
            pending_stacks: (0, Vec::new()),
            pending_events: RecordBlock::default(),
            pending_capturing_thread: 0,
        })
    }

    pub fn get_start_ticks(&self) -> i64 {
        self.header.start_ticks
    }

    /// Adds an event of the session `session_number`. Replaces the ids of its metadata and stack.
    pub fn add_event(
        &mut self,
        session_number: u32,
        (metadata_row, record): (&[u8], &Record),
        stack: &[u8],
        payload: &[u8],
    ) -> io::Result<()> {
        let capturing_thread = record.capturing_thread ^ u64::from(session_number) << 32;
        if std::mem::replace(&mut self.pending_capturing_thread, capturing_thread)
            != capturing_thread
            || self.pending_events.get_size() > MAX_BLOCK_SIZE
        {
            self.write_pending_blocks()?;
        }
        let sequence_number = self.sequence_numbers.entry(capturing_thread).or_default();
        *sequence_number = sequence_number.wrapping_add(1);
        let record = Record {
            sequence_number: *sequence_number,
            capturing_thread,
            metadata_id: self.intern_metadata(metadata_row),
            stack_id: self.intern_stack(stack),
            ..record.clone()
        };
        self.latest_ticks = self.latest_ticks.max(record.ticks);
        self.pending_events.add_record(record, payload);
        Ok(())
    }

    /// Adds an event that belongs to no session and no thread.
    pub fn add_collector_event(
        &mut self,
        metadata_row: &[u8],
        ticks: i64,
        payload: &[u8],
    ) -> io::Result<()> {
        self.collector_ticks = self.collector_ticks.max(ticks);
        let (capturing_thread, ticks) = (COLLECTOR_THREAD, self.collector_ticks);
        let record = Record { capturing_thread, ticks, ..Record::default() };
        self.add_event(0, (metadata_row, &record), &[], payload)
    }

    /// Writes `count` as a gap in the sequence numbers, which is how the format states it.
    pub fn add_dropped_events(&mut self, count: u32) {
        let sequence_number = self.sequence_numbers.entry(COLLECTOR_THREAD).or_default();
        *sequence_number = sequence_number.wrapping_add(count);
    }

    /// Limits the memory of a long segment. Call it at a sequence point of a session, where no
    /// later event of that session has an earlier timestamp.
    pub fn trim_stack_table(&mut self) -> io::Result<()> {
        match self.stack_table_size > MAX_STACK_TABLE_SIZE {
            true => self.write_sequence_point(),
            false => Ok(()),
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.write_pending_blocks()?;
        self.output.flush()
    }

    fn write_pending_blocks(&mut self) -> io::Result<()> {
        self.output.write_records(ObjectKind::Metadata, &mut self.pending_metadata)?;
        let (count, stacks) = std::mem::take(&mut self.pending_stacks);
        if count > 0 {
            let first_id = self.stack_ids.len() as u32 + 1 - count;
            let body = [[first_id, count].map(u32::to_le_bytes).concat(), stacks].concat();
            self.output.write_object(ObjectKind::Stacks, &body)?;
        }
        self.output.write_records(ObjectKind::Events, &mut self.pending_events)
    }

    /// Writes the names. Without `is_complete` the file has no end marker, so it is truncated.
    pub fn finish(mut self, table: &MethodTable, is_complete: bool) -> io::Result<PathBuf> {
        let build_row = |id| encode_metadata(Provider::new(RUNDOWN_PROVIDER, 0), (id, ""), &[]);
        let methods: BTreeMap<_, _> =
            self.addresses.iter().filter_map(|&address| table.find_method(address)).collect();
        let module_ids: BTreeSet<_> = methods.values().map(|method| method.module_id).collect();
        let (ticks, module_row, method_row) =
            (self.latest_ticks + 1, build_row(MODULE_RUNDOWN), build_row(METHOD_RUNDOWN));
        for module in module_ids.into_iter().filter_map(|id| table.get_module(id)) {
            self.add_collector_event(&module_row, ticks, &module.payload)?;
        }
        for (start, method) in methods {
            self.add_collector_event(&method_row, ticks, &method.encode_payload(start))?;
        }
        self.write_sequence_point()?;
        if is_complete {
            self.output.write_end_marker()?;
        }
        self.output.flush().map(|()| self.path)
    }

    fn write_sequence_point(&mut self) -> io::Result<()> {
        self.write_pending_blocks()?;
        let mut body = self.latest_ticks.to_le_bytes().to_vec();
        body.extend((self.sequence_numbers.len() as u32).to_le_bytes());
        for (thread, sequence_number) in &self.sequence_numbers {
            body.extend(thread.to_le_bytes().into_iter().chain(sequence_number.to_le_bytes()));
        }
        (self.stack_ids, self.stack_table_size) = (HashMap::new(), 0);
        self.output.write_object(ObjectKind::SequencePoint, &body)
    }

    fn intern_metadata(&mut self, row: &[u8]) -> u32 {
        if let Some(&id) = self.metadata_ids.get(row) {
            return id;
        }
        let id = self.metadata_ids.len() as u32 + 1;
        self.metadata_ids.insert(row.to_vec(), id);
        self.pending_metadata.add_metadata(id, row);
        id
    }

    fn intern_stack(&mut self, stack: &[u8]) -> u32 {
        if let Some(&id) = self.stack_ids.get(stack) {
            return id;
        }
        let id = self.stack_ids.len() as u32 + 1;
        self.stack_ids.insert(stack.to_vec(), id);
        self.stack_table_size += stack.len();
        self.addresses.extend(self.header.iter_addresses(stack));
        let (count, bytes) = &mut self.pending_stacks;
        *count += 1;
        bytes.extend((stack.len() as u32).to_le_bytes());
        bytes.extend_from_slice(stack);
        id
    }
}

impl Annotation<'_> {
    /// Returns the metadata row and the payload.
    pub fn encode(&self) -> (Vec<u8>, Vec<u8>) {
        const GROUP: (u32, &str) = (STRING_TYPE, "Group");
        let (event, fields, payload): (_, &[_], _) = match *self {
            Self::WindowStart { group, weight } => (
                (1, "WindowStart"),
                &[GROUP, (DOUBLE_TYPE, "Weight")],
                [encode_string(group), weight.to_le_bytes().into()].concat(),
            ),
            Self::WindowEnd { group } => ((2, "WindowEnd"), &[GROUP], encode_string(group)),
            Self::Route(template) => {
                ((3, "Route"), &[(STRING_TYPE, "Template")], encode_string(template))
            }
        };
        (encode_metadata(ANNOTATION_PROVIDER, event, fields), payload)
    }
}
