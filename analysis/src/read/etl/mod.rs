//! Reads an ETW trace (`.etl`), such as PerfView's, which covers every process of a Windows host.
//!
//! The events are read once, in time order. Processes, stacks and names are resolved afterward,
//! because the events that define them can be the last ones in the file.
//!
//! Invariant: nothing from a command line is kept, except the name of an IIS application pool.

mod clr;
mod code;
mod kernel;
mod marks;
mod output;
mod pdb;
mod processes;
mod requests;
mod stacks;
mod symbols;
mod weights;

use std::{
    collections::BTreeMap,
    fs::File,
    ops::ControlFlow,
    path::{Path, PathBuf},
};

use fleetcap_etl::{Event, EventSource, Guid, TraceHeader, TraceReader};

use self::{
    kernel::KernelState, processes::ProcessTable, requests::RequestTracker, symbols::SymbolStore,
    weights::WeightTable,
};
use super::{
    ReadError, Reader, Recording, TimeRange,
    bytes::ByteCursor,
    check_memory_limit, invalid_data_error,
    samples::SampleSource,
    spec::{FormatSpec, group_by_capture, has_suffix},
};
use crate::model::Mark;

pub(super) const FORMAT: FormatSpec = FormatSpec {
    name: ".etl",
    matches_name: |name| has_suffix(name, &[".etl"]),
    matches_content: |prefix| TraceHeader::parse(prefix.bytes).is_some(),
    stem_suffixes: &[".etl"],
    group_files: |sources, _| group_by_capture(sources),
    create_reader: |_| Box::new(EtlReader::default()),
};

const CLR: Guid = Guid(0xe13c0d23_ccbc_4e12_931b_d9cc2eee27e4);
const CLR_RUNDOWN: Guid = Guid(0xa669021c_c450_4609_a035_5af59af4df18);
/// The events that merging adds to identify each image's PDB.
const IMAGE_IDENTITY: Guid = Guid(0xb3e675d7_2554_4f18_830b_2762732560de);
const IIS_GENERAL: Guid = Guid(0xd42cf7ef_de92_473e_8b6c_621ea663113a);
const IIS_NOTIFICATION: Guid = Guid(0x002e91e3_e7ae_44ab_8e07_99230ffa6ade);
const ASP_NET_REQUEST: Guid = Guid(0x06a01367_79d3_4594_8eb3_c721603c4679);
const HTTP_SERVICE: Guid = Guid(0xdd5ef90a_6398_47a4_ad34_4dcecdef795f);
const PERFVIEW: Guid = Guid(0xa8a71ac1_040f_54a2_07ca_00a89b5ab761);

const MEMORY_CHECK_INTERVAL: u64 = 1024;

#[derive(Default)]
struct EtlReader {
    /// The file that is being read, which may be an archive with symbols.
    path: PathBuf,
    symbol_directory: Option<PathBuf>,
    /// The start time and the size of each file that has been read.
    identities: Vec<(i64, i64, u64)>,
}

/// The state of one file.
struct Trace {
    clock: Clock,
    processes: ProcessTable,
    weights: WeightTable,
    kernel: KernelState,
    requests: RequestTracker,
    marks: Vec<Mark>,
    /// Counts within the time range, by the name that the report uses.
    event_counts: BTreeMap<&'static str, u64>,
    /// The first and last ticks of the events that measure activity, as opposed to rundowns.
    activity_ticks: Option<(i64, i64)>,
}

#[derive(Clone, Copy)]
struct Clock {
    start_ms: i64,
    start_ticks: i64,
    ms_per_tick: f64,
    time_range: TimeRange,
}

impl Reader for EtlReader {
    fn needs_seek(&self) -> bool {
        true
    }

    fn set_symbol_sources(&mut self, path: &Path, symbol_directory: Option<&Path>) {
        (self.path, self.symbol_directory) =
            (path.to_owned(), symbol_directory.map(Path::to_owned));
    }

    fn read(&mut self, file: File, recording: &mut Recording) -> Result<(), ReadError> {
        let size = file.metadata()?.len();
        let mut reader = TraceReader::open(file)?;
        let header = reader.header;
        let identity = (header.start_ms, header.start_ticks, size);
        if self.identities.contains(&identity) {
            return Err(ReadError::Duplicate);
        }
        self.identities.push(identity);
        recording.sample_source = SampleSource::Kernel;
        recording.stats.dropped_events += u64::from(header.lost_event_count);

        let mut trace = Trace::new(&header, recording.time_range);
        let mut memory_result = Ok(());
        reader.visit_events(|event| {
            recording.parsed_record_count += 1;
            recording.stats.events += u64::from(trace.clock.is_selected(event.ticks));
            trace.add_event(event);
            if recording.parsed_record_count.is_multiple_of(MEMORY_CHECK_INTERVAL) {
                memory_result = check_memory_limit(trace.get_memory_size());
            }
            if memory_result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        let symbols = SymbolStore::new(&self.path, self.symbol_directory.as_deref());
        trace.write_recording(&header, reader.has_wrapped(), symbols, recording)?;
        memory_result.and(reader.finish().map_err(ReadError::from))
    }

    /// Files are read in the order of their names, which need not be that of their times.
    fn finish(self: Box<Self>, recording: &mut Recording) -> Result<(), ReadError> {
        let mut intervals = std::mem::take(&mut recording.intervals);
        intervals.sort_unstable();
        for (from_ms, to_ms) in intervals {
            recording.record_interval(from_ms, to_ms);
        }
        Ok(())
    }
}

impl Trace {
    fn new(header: &TraceHeader, time_range: TimeRange) -> Self {
        let clock = Clock {
            start_ms: header.start_ms,
            start_ticks: header.start_ticks,
            ms_per_tick: 1000.0 / header.ticks_per_second as f64,
            time_range,
        };
        Self {
            clock,
            processes: ProcessTable::default(),
            weights: WeightTable::new(clock),
            kernel: KernelState::default(),
            requests: RequestTracker::default(),
            marks: Vec::new(),
            event_counts: BTreeMap::new(),
            activity_ticks: None,
        }
    }

    /// An event whose payload is too short is skipped.
    #[inline]
    fn add_event(&mut self, event: &Event) -> Option<()> {
        let payload = ByteCursor(event.payload);
        match event.source {
            EventSource::Kernel(group) => self.add_kernel_event(group, event, payload),
            EventSource::Manifest(CLR) => self.add_clr_event(event, payload),
            EventSource::Manifest(CLR_RUNDOWN) => self.add_clr_rundown_event(event, payload),
            EventSource::Classic(IMAGE_IDENTITY) => self.add_image_identity(event, payload),
            EventSource::Classic(IIS_GENERAL) => self.add_iis_event(event, payload),
            EventSource::Classic(IIS_NOTIFICATION) => self.add_iis_notification(event, payload),
            EventSource::Classic(ASP_NET_REQUEST) => self.add_asp_net_event(event, payload),
            EventSource::Manifest(HTTP_SERVICE) => self.add_http_service_event(event, payload),
            EventSource::Manifest(PERFVIEW) => self.add_perfview_mark(event, payload),
            _ => None,
        }
    }

    /// Returns whether `ticks` is in the time range.
    fn count_event(&mut self, name: &'static str, ticks: i64) -> bool {
        let is_selected = self.clock.is_selected(ticks);
        *self.event_counts.entry(name).or_default() += u64::from(is_selected);
        is_selected
    }

    #[inline]
    fn record_activity(&mut self, ticks: i64) {
        self.activity_ticks.get_or_insert((ticks, ticks)).1 = ticks;
    }

    fn get_memory_size(&self) -> usize {
        self.processes.memory_size
            + self.weights.get_memory_size()
            + self.requests.get_memory_size()
    }
}

impl Clock {
    #[inline]
    fn compute_elapsed_ms(&self, from_ticks: i64, to_ticks: i64) -> f64 {
        to_ticks.wrapping_sub(from_ticks) as f64 * self.ms_per_tick
    }

    /// Returns the part of a wait that is in the time range.
    #[inline]
    fn compute_selected_ns(&self, from_ticks: i64, to_ticks: i64) -> u64 {
        let max_ms = self.compute_elapsed_ms(self.start_ticks, to_ticks)
            + self.start_ms.saturating_sub(self.time_range.from_ms) as f64;
        let max_ms = if self.time_range.from_ms == i64::MIN { f64::MAX } else { max_ms };
        let overrun_ms = self.to_unix_ms(to_ticks).saturating_sub(self.time_range.to_ms).max(0);
        let selected_ms =
            self.compute_elapsed_ms(from_ticks, to_ticks).min(max_ms) - overrun_ms as f64;
        (selected_ms * 1e6).round() as u64
    }

    #[inline]
    fn to_unix_ms(self, ticks: i64) -> i64 {
        self.start_ms.saturating_add(self.compute_elapsed_ms(self.start_ticks, ticks) as i64)
    }

    #[inline]
    fn is_selected(&self, ticks: i64) -> bool {
        self.time_range == TimeRange::ALL || self.time_range.contains(self.to_unix_ms(ticks))
    }
}

impl From<fleetcap_etl::Error> for ReadError {
    fn from(error: fleetcap_etl::Error) -> Self {
        match error {
            fleetcap_etl::Error::Truncated => ReadError::Truncated,
            fleetcap_etl::Error::Io(error) => error.into(),
            error => invalid_data_error(error.to_string()),
        }
    }
}
