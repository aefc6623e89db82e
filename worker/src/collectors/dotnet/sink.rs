//! The destination of all sessions of one process: its method table, and the current trace file.
//!
//! Invariant: no event reaches the file before it is redacted.
//! Invariant: a file has a start and an end annotation for each window that overlaps it.

use std::{collections::BTreeMap, io, path::PathBuf, sync::Arc, time::Instant};

use anyhow::{Context, Result};

use super::{
    decoder::{Event, Metadata, TraceHeader},
    format::{Cursor, Record},
    groups::EventGroup,
    methods::MethodTable,
    providers::{DIAGNOSTIC_SOURCE_PROVIDER, Provider, RUNDOWN_PROVIDER},
    redaction::{Redactor, SensitiveField},
    routes::RouteResolver,
    trace_file::{Annotation, TraceFile},
};

const PROCESS_INFO: (&str, u32) = ("Microsoft-DotNETCore-EventPipe", 1);
const RUNTIME_INFORMATION: (&str, u32) = (RUNDOWN_PROVIDER, 187);
const FORWARDED_EVENT: (&str, u32) = (DIAGNOSTIC_SOURCE_PROVIDER, 2);

pub struct EventSink {
    pub methods: MethodTable,
    pub runtime_major_version: Option<u16>,
    redactor: Redactor,
    routes: RouteResolver,
    /// A session's header, and the instant of its `start_ticks`.
    clock: Option<(TraceHeader, Instant)>,
    /// The rundown's events that describe the process, keyed by event id. Each file repeats them.
    process_events: BTreeMap<u32, (Arc<Metadata>, Vec<u8>)>,
    /// Keyed by session number.
    open_windows: BTreeMap<u32, Window>,
    file: Option<TraceFile>,
}

#[derive(Clone, Copy)]
pub struct Window {
    pub group: &'static str,
    pub weight: f64,
    /// `None` if the session runs until it is stopped.
    pub end_ticks: Option<i64>,
}

impl EventSink {
    pub fn new(redactor: Redactor) -> Self {
        Self {
            methods: MethodTable::default(),
            runtime_major_version: None,
            redactor,
            routes: RouteResolver::default(),
            clock: None,
            process_events: BTreeMap::new(),
            open_windows: BTreeMap::new(),
            file: None,
        }
    }

    pub fn set_clock(&mut self, header: TraceHeader, instant: Instant) {
        self.clock = Some((header, instant));
    }

    pub fn add_rundown_event(&mut self, event: Event) {
        const MAJOR_VERSION_OFFSET: usize = 12;
        self.methods.record_event(&event);
        let key = event.metadata.get_key();
        if key == RUNTIME_INFORMATION {
            let version = event.payload.get(MAJOR_VERSION_OFFSET..).unwrap_or_default();
            self.runtime_major_version = Cursor::new(version).read_u16();
        }
        if [PROCESS_INFO, RUNTIME_INFORMATION].contains(&key) {
            self.redactor.redact_payload(SensitiveField::from_event(key.0, key.1), event.payload);
            self.process_events.insert(key.1, (event.metadata.clone(), event.payload.to_vec()));
        }
    }

    pub fn add_event(&mut self, number: u32, group: &EventGroup, event: Event) -> io::Result<()> {
        self.methods.record_event(&event);
        let key = event.metadata.get_key();
        // The end of any session writes `PROCESS_INFO` to every session.
        let is_written = (group.is_written)(key) && key != PROCESS_INFO;
        let Some(file) = self.file.as_mut().filter(|_| is_written) else { return Ok(()) };
        if key == FORWARDED_EVENT {
            let template = self.routes.resolve_template(event.record.activity_id, event.payload);
            let Some(template) = template else { return Ok(()) };
            let (row, mut payload) = Annotation::Route(&template).encode();
            self.redactor.redact_payload(SensitiveField::AnyString, &mut payload);
            return file.add_event(number, (&row, event.record), &[], &payload);
        }
        self.redactor.redact_payload(SensitiveField::from_event(key.0, key.1), event.payload);
        file.add_event(number, (&event.metadata.row, event.record), event.stack, event.payload)
    }

    pub fn get_file_mut(&mut self) -> Option<&mut TraceFile> {
        self.file.as_mut()
    }

    pub fn open_window(&mut self, number: u32, window: Window, ticks: i64) -> io::Result<()> {
        self.open_windows.insert(number, window);
        let annotation = Annotation::WindowStart { group: window.group, weight: window.weight };
        self.write_annotation(number, annotation, ticks)
    }

    pub fn close_window(&mut self, number: u32, ticks: i64) -> io::Result<()> {
        let Some(Window { group, .. }) = self.open_windows.remove(&number) else { return Ok(()) };
        self.write_annotation(number, Annotation::WindowEnd { group }, ticks)
    }

    /// Directs all later events to a new file that starts at `start`. Returns the previous file.
    pub fn switch_file(
        &mut self,
        path: PathBuf,
        start: Instant,
        providers: &[Provider],
    ) -> Result<Option<TraceFile>> {
        let (header, instant) = self.clock.context("the runtime sent no trace header")?;
        let start_ticks = header.start_ticks + header.to_ticks(start - instant);
        let start_time = jiff::Timestamp::now() - start.elapsed();
        let header = TraceHeader { start_ticks, ..header };
        let mut file = TraceFile::create(path.clone(), header, start_time, providers)
            .with_context(|| format!("cannot write {}", path.display()))?;
        for (metadata, payload) in self.process_events.values() {
            file.add_collector_event(&metadata.row, start_ticks, payload)?;
        }
        let windows = self.open_windows.clone();
        for (&number, window) in &windows {
            self.close_window(number, window.end_ticks.unwrap_or(i64::MAX).min(start_ticks))?;
        }
        let previous_file = self.file.replace(file);
        for (number, window) in windows {
            self.open_window(number, window, start_ticks)?;
        }
        Ok(previous_file)
    }

    pub fn take_file(&mut self) -> Option<TraceFile> {
        self.open_windows.clear();
        self.file.take()
    }

    fn write_annotation(
        &mut self,
        number: u32,
        annotation: Annotation,
        ticks: i64,
    ) -> io::Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        let (row, payload) = annotation.encode();
        let record = Record { ticks: ticks.max(file.get_start_ticks()), ..Record::default() };
        file.add_event(number, (&row, &record), &[], &payload)?;
        file.flush()
    }
}
