//! The text of `perf script`: a header for each sample, then its frames, indented, the leaf first.
//!
//! Invariant: only one event that measures CPU time is ranked, weighted by its period.
//! Invariant: a thread's time that two files cover counts once.

mod samples;
mod syntax;

use std::{collections::BTreeMap, fs::File, ops::RangeInclusive};

use rustc_hash::FxHashMap;

use self::{
    samples::{EventSamples, ThreadKey},
    syntax::{Header, MAX_COMM_LENGTH, parse_frame},
};
use super::{
    Caveat, ReadError, Reader, Recording,
    caveats::truncate_name,
    invalid_data_error,
    lines::{self, LineStatus, is_blank_or_comment},
    samples::{SampleSource, SampleState},
    source::{MemoryBudget, TOTAL_MEMORY_CHECK_INTERVAL},
    spec::{FormatSpec, group_by_capture, has_suffix},
};
use crate::model::{NameId, Profile, TRUNCATED_FRAMES, add_saturating};

pub(super) const FORMAT: FormatSpec = FormatSpec {
    name: ".perf.txt",
    matches_name: |name| {
        has_suffix(name, &[".perf.txt"]) || matches!(name, "perf.txt" | "perf.txt.gz")
    },
    matches_content: |prefix| is_perf_script(prefix.lines),
    stem_suffixes: &[".perf", ".perf.txt"],
    group_files: |sources, _| group_by_capture(sources),
    create_reader: |_| Box::new(PerfReader::default()),
};

/// The events that measure CPU time, the preferred first. The empty name is an omitted field.
const CPU_EVENTS: [&str; 6] = ["cpu-clock", "task-clock", "cycles", "cpu-cycles", "ref-cycles", ""];
/// The default of the sysctl `kernel.perf_event_max_stack`.
const KERNEL_MAX_STACK_DEPTH: usize = 127;
const EXPECTED_FORMAT: &str = "the output of `perf script`";

#[derive(Default)]
struct PerfReader {
    budget: MemoryBudget,
    events: BTreeMap<CpuEvent, EventSamples>,
    /// The times that the previous files cover, by thread id.
    covered_times: FxHashMap<i64, Vec<RangeInclusive<u64>>>,
    current_times: FxHashMap<i64, RangeInclusive<u64>>,
    covered_range_count: usize,
    sample_count: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct CpuEvent {
    /// The index into [`CPU_EVENTS`].
    index: usize,
    privilege: Privilege,
    has_period: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Privilege {
    All,
    User,
    Kernel,
}

struct Sample {
    /// `None` if the sample is skipped.
    event: Option<CpuEvent>,
    thread: ThreadKey,
    state: SampleState,
    period: u64,
    /// Without `-g`, the one frame is at the end of the header.
    only_frame: Option<NameId>,
    frames: Vec<NameId>,
}

impl Reader for PerfReader {
    fn read(&mut self, file: File, recording: &mut Recording) -> Result<(), ReadError> {
        recording.reject_time_range()?;
        recording.sample_source = SampleSource::Kernel;
        let mut current_sample: Option<Sample> = None;
        let (records_before, mut has_fragment) = (recording.parsed_record_count, false);
        let (file, mut has_event_field) = (self.budget.open(file)?, false);
        let result = lines::read_lines_with_terminator(file, EXPECTED_FORMAT, |line, has_eol| {
            let is_frame_position =
                current_sample.is_some() && line.starts_with(char::is_whitespace);
            let is_frame = is_frame_position && line.starts_with('\t');
            let header = if is_frame { None } else { Header::parse(line) };
            if let (true, None, Some(sample)) = (is_frame_position, &header, &mut current_sample) {
                let Some((name, module)) = parse_frame(line) else {
                    return Ok(if is_blank_or_comment(line) {
                        LineStatus::Ignored
                    } else {
                        LineStatus::Malformed
                    });
                };
                if sample.event.is_some() {
                    let profile = &mut sample.thread.get_recording(recording).profile;
                    sample.frames.push(profile.intern_frame(name, module));
                    self.budget.check_profile(profile, sample.frames.len() * 112)?;
                }
                return Ok(LineStatus::Parsed);
            }
            self.add_sample(current_sample.take(), recording)?;
            match header {
                // A header that is truncated before its event parses as one that omits the field.
                Some(header) if !has_eol && has_event_field && header.event.is_empty() => {
                    Err(ReadError::Truncated)
                }
                Some(header) => {
                    has_event_field = !header.event.is_empty();
                    current_sample = self.begin_sample(&header, recording);
                    Ok(LineStatus::Parsed)
                }
                _ if is_blank_or_comment(line) => Ok(LineStatus::Ignored),
                // The start of a thread name that contains a line break.
                _ if line.trim_start().chars().count() < MAX_COMM_LENGTH
                    && !line.starts_with('\t') =>
                {
                    has_fragment = true;
                    Ok(LineStatus::Ignored)
                }
                _ => Ok(LineStatus::Malformed),
            }
        });
        let result = self.add_sample(current_sample, recording).and(result);
        self.covered_range_count += self.current_times.len();
        for (thread_id, times) in self.current_times.drain() {
            self.covered_times.entry(thread_id).or_default().push(times);
        }
        if has_fragment && recording.parsed_record_count == records_before {
            return result.and(Err(invalid_data_error(format!(
                "invalid format: expected {EXPECTED_FORMAT}"
            ))));
        }
        result
    }

    fn finish(self: Box<Self>, recording: &mut Recording) -> Result<(), ReadError> {
        let Some(&ranked) = self.events.keys().next() else { return Ok(()) };
        let mut ranked_weights = EventSamples::default();
        let mut result = Ok(());
        for (event, weights) in self.events {
            // `cycles:u` and `cycles:k` add up to `cycles`.
            let is_ranked = event.index == ranked.index
                && (event.privilege == ranked.privilege || ranked.privilege != Privilege::All);
            if is_ranked && event.has_period {
                ranked_weights.merge(weights);
            } else if is_ranked || CPU_EVENTS[event.index].is_empty() {
                result = result.and(weights.finish(false, recording));
            } else {
                let caveat = Caveat::RedundantSamples(CPU_EVENTS[event.index].to_owned());
                recording.stats.caveats.add(caveat, weights.get_sample_count());
            }
        }
        result.and(ranked_weights.finish(CPU_EVENTS[ranked.index].ends_with("clock"), recording))
    }
}

impl PerfReader {
    fn begin_sample(&mut self, header: &Header, recording: &mut Recording) -> Option<Sample> {
        recording.parsed_record_count += 1;
        let stats = &mut recording.stats;
        if header.event.starts_with("PERF_RECORD_") {
            match header.rest.strip_prefix("lost ").and_then(|count| count.parse().ok()) {
                Some(lost_count) => add_saturating(&mut stats.dropped_events, lost_count),
                None => stats.caveats.add(Caveat::skipped_events(header.event), 1),
            }
            return None;
        }
        let mut event = CpuEvent::parse(header);
        if event.is_some() && self.is_duplicate(header) {
            stats.caveats.add(Caveat::DuplicateSamples, 1);
            event = None;
        } else {
            stats.events += 1;
            if event.is_none() {
                stats.caveats.add(Caveat::skipped_samples(header.event), 1);
            }
        }
        let has_frame = event.is_some() && header.rest.contains(' ');
        let only_frame = parse_frame(header.rest).filter(|_| has_frame);
        let thread = ThreadKey {
            pid: header
                .process_id
                .and_then(|pid| u32::try_from(pid).ok())
                .filter(|&pid| pid != 0 && event.is_some()),
            tid: header.thread_id.and_then(|tid| tid.try_into().ok()).unwrap_or(0),
        };
        let recording = thread.get_recording(recording);
        if thread.tid != 0 && event.is_some() && !recording.thread_names.contains_key(&thread.tid) {
            let name = truncate_name(header.comm);
            if thread
                .pid
                .is_some_and(|pid| recording.process.name.is_none() || thread.tid == u64::from(pid))
            {
                recording.process.name = Some(name.clone());
            }
            recording.thread_names.insert(thread.tid, name);
        }
        Some(Sample {
            event,
            thread,
            state: if header.is_idle() { SampleState::Blocked } else { SampleState::Running },
            period: header.period.unwrap_or(1).max(1),
            only_frame: only_frame
                .map(|(name, module)| recording.profile.intern_frame(name, module)),
            frames: Vec::new(),
        })
    }

    fn is_duplicate(&mut self, header: &Header) -> bool {
        let (Some(thread_id), Some(time_ns @ 1..)) = (header.thread_id, header.time_ns) else {
            return false;
        };
        let times = self.current_times.entry(thread_id).or_insert(time_ns..=time_ns);
        *times = time_ns.min(*times.start())..=time_ns.max(*times.end());
        let covered = self.covered_times.get(&thread_id);
        covered.is_some_and(|covered| covered.iter().any(|times| times.contains(&time_ns)))
    }

    fn add_sample(
        &mut self,
        sample: Option<Sample>,
        recording: &mut Recording,
    ) -> Result<(), ReadError> {
        let Some(sample @ Sample { event: Some(event), .. }) = &sample else { return Ok(()) };
        let frames = match sample.frames.is_empty() {
            true => sample.only_frame.as_slice(),
            false => &sample.frames,
        };
        self.sample_count += 1;
        if self.sample_count.is_multiple_of(TOTAL_MEMORY_CHECK_INTERVAL) {
            recording.check_process_budget(self.budget)?;
        }
        let recording = sample.thread.get_recording(recording);
        let (profile, mut root) = (&mut recording.profile, Profile::ROOT);
        if frames.len() == KERNEL_MAX_STACK_DEPTH {
            recording.stats.caveats.add(Caveat::TruncatedStacks, 1);
            root = profile.intern_named_frame(root, TRUNCATED_FRAMES);
        }
        let stack = frames.iter().rfold(root, |stack, &name| profile.intern_stack(stack, name));
        self.events.entry(*event).or_default().add(
            sample.thread,
            sample.state,
            stack,
            sample.period,
        );
        let weights_size: usize = self.events.values().map(EventSamples::get_memory_size).sum();
        let times_size = (self.covered_range_count + self.current_times.len()) * 128;
        self.budget.check_profile(profile, weights_size + times_size)
    }
}

impl CpuEvent {
    /// Accepts `NAME[:MODIFIERS]`, `NAME/TERMS/[MODIFIERS]` and `PMU/NAME[,TERMS]/[MODIFIERS]`.
    fn parse(header: &Header) -> Option<Self> {
        let mut names = header.event.split([':', '/', ',']).take(2);
        let find_index = |name| CPU_EVENTS.iter().position(|&known| known == name);
        let index = find_index(names.next()?).or_else(|| {
            find_index(names.next().filter(|name| !name.is_empty() && header.event.contains('/'))?)
        })?;
        let modifiers = header.event.rsplit_once([':', '/']).map_or("", |(_, modifiers)| modifiers);
        let privilege = match (modifiers.contains('u'), modifiers.contains('k')) {
            (true, false) => Privilege::User,
            (false, true) => Privilege::Kernel,
            _ => Privilege::All,
        };
        Some(Self { index, privilege, has_period: header.period.is_some() })
    }
}

/// Whether the first lines of a file, without comments, are the output of `perf script`.
fn is_perf_script(lines: &[&str]) -> bool {
    let [first, rest @ ..] = lines else { return false };
    let is_frame =
        |line: &&str| line.starts_with(char::is_whitespace) && parse_frame(line).is_some();
    Header::parse(first).is_some_and(|header| {
        !header.event.is_empty() && CpuEvent::parse(&header).is_some()
            || rest.first().is_some_and(is_frame)
    })
}
