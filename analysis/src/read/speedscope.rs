//! speedscope's JSON format: for each thread, weighted samples or the events of entering frames.
//!
//! Invariant: times are never called CPU time, because the format does not say what they measure.

use serde::Deserialize;

use super::{
    Caveat, ReadError, Recording, invalid_data_error,
    json::JsonProfile,
    samples::SampleState,
    source::MemoryBudget,
    spec::{FormatSpec, group_by_capture, has_suffix},
};
use crate::model::{CustomMetric, Metric, NameId, Profile, StackId, Weights, remove_query};

pub(super) const FORMAT: FormatSpec = FormatSpec {
    name: ".speedscope.json",
    matches_name: |name| has_suffix(name, &[".speedscope.json", ".speedscope"]),
    matches_content: |prefix| {
        prefix.has_json_keys(&["shared", "frames"])
            || prefix.has_json_keys(&["profiles", "unit", "type"])
    },
    stem_suffixes: &[".speedscope", ".speedscope.json"],
    group_files: |sources, _| group_by_capture(sources),
    create_reader: |_| Document::create_reader(),
};

/// dotnet-trace ends each stack with one of these, which are not functions.
const STATE_FRAMES: [&str; 2] = ["CPU_TIME", "UNMANAGED_CODE_TIME"];

#[derive(Deserialize)]
struct Document {
    shared: Shared,
    profiles: Vec<ThreadProfile>,
}

#[derive(Deserialize)]
struct Shared {
    frames: Vec<Frame>,
}

#[derive(Deserialize)]
struct Frame {
    name: String,
    file: Option<String>,
}

#[derive(Deserialize)]
struct ThreadProfile {
    unit: Unit,
    /// Frame indexes, the outermost first.
    #[serde(default)]
    samples: Vec<Box<[u32]>>,
    #[serde(default)]
    weights: Vec<f64>,
    #[serde(default)]
    events: Vec<Event>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Unit {
    None,
    Bytes,
    Nanoseconds,
    Microseconds,
    Milliseconds,
    Seconds,
}

#[derive(Deserialize)]
struct Event {
    #[serde(rename = "type")]
    kind: EventKind,
    at: f64,
    frame: u32,
}

#[derive(PartialEq, Deserialize)]
enum EventKind {
    #[serde(rename = "O")]
    Open,
    #[serde(rename = "C")]
    Close,
}

impl JsonProfile for Document {
    const DESCRIPTION: &str = "a speedscope profile";

    fn write_recording(
        self,
        _is_complete: bool,
        budget: MemoryBudget,
        recording: &mut Recording,
    ) -> Result<(), ReadError> {
        let intern_frame = |frame: &Frame| {
            let module = remove_query(frame.file.as_deref().unwrap_or_default());
            let name = (!STATE_FRAMES.contains(&&*frame.name))
                .then(|| recording.profile.intern_frame(&frame.name, module));
            budget.check_profile(&recording.profile, 0).map(|()| name)
        };
        let names = self.shared.frames.iter().map(intern_frame).collect::<Result<_, _>>()?;
        let mut weights = self.profiles.iter().flat_map(|profile| &profile.weights);
        let first_weight = weights.next();
        let has_equal_weights = weights.all(|weight| Some(weight) == first_weight)
            && self.profiles.iter().all(|profile| profile.events.is_empty());
        let mut writer = ProfileWriter { names, has_equal_weights, budget, recording };
        for (thread, profile) in (1..).zip(&self.profiles) {
            writer.add_samples(thread, profile)?;
            writer.add_events(profile)?;
        }
        Ok(())
    }
}

struct ProfileWriter<'a> {
    /// By frame index. `None` for a frame that is omitted.
    names: Vec<Option<NameId>>,
    has_equal_weights: bool,
    budget: MemoryBudget,
    recording: &'a mut Recording,
}

impl ProfileWriter<'_> {
    fn add_samples(&mut self, thread: u64, profile: &ThreadProfile) -> Result<(), ReadError> {
        for (frames, &weight) in profile.samples.iter().zip(&profile.weights) {
            let stack = frames
                .iter()
                .try_fold(Profile::ROOT, |caller, &frame| self.append_frame(caller, frame))?;
            let (count, nanoseconds, state) = match profile.unit.get_nanoseconds() {
                // Like folded stacks, these weights are counts of samples.
                None if profile.unit == Unit::None => {
                    (weight.round() as u64, 0, SampleState::Running)
                }
                Some(unit_ns) if self.has_equal_weights => {
                    self.recording.stats.caveats.add(Caveat::WallClockSamples, 1);
                    (1, (weight * unit_ns) as u64, SampleState::Blocked)
                }
                _ => {
                    self.recording.stats.samples += 1;
                    self.add_weight(stack, weight, profile.unit)?;
                    continue;
                }
            };
            self.recording.add_untimed_samples(thread, stack, state, count, nanoseconds)?;
        }
        Ok(())
    }

    fn add_events(&mut self, profile: &ThreadProfile) -> Result<(), ReadError> {
        let (mut open_frames, mut previous_time) = (Vec::<(u32, StackId)>::new(), f64::MIN);
        for (index, event) in profile.events.iter().enumerate() {
            let innermost = open_frames.last().copied();
            let is_unmatched = event.kind == EventKind::Close
                && innermost.is_none_or(|(frame, _)| frame != event.frame);
            if event.at < previous_time || is_unmatched {
                return Err(invalid_data_error(format!(
                    "event {index}, for frame {}, is out of order",
                    event.frame
                )));
            }
            if let Some((_, stack)) = innermost {
                self.add_weight(stack, event.at - previous_time, profile.unit)?;
            }
            previous_time = event.at;
            match event.kind {
                EventKind::Open => {
                    let caller = innermost.map_or(Profile::ROOT, |(_, stack)| stack);
                    open_frames.push((event.frame, self.append_frame(caller, event.frame)?));
                }
                EventKind::Close => _ = open_frames.pop(),
            }
        }
        Ok(())
    }

    fn append_frame(&mut self, caller: StackId, frame: u32) -> Result<StackId, ReadError> {
        let name = self
            .names
            .get(frame as usize)
            .ok_or_else(|| invalid_data_error(format!("frame {frame} is undefined")))?;
        self.budget.check_profile(&self.recording.profile, 0)?;
        Ok(name.map_or(caller, |name| self.recording.profile.intern_stack(caller, name)))
    }

    fn add_weight(&mut self, stack: StackId, weight: f64, unit: Unit) -> Result<(), ReadError> {
        let metric = match unit {
            Unit::None => CustomMetric::new("weight", "count"),
            Unit::Bytes => CustomMetric::new("size", "bytes"),
            _ => CustomMetric::new("time", "nanoseconds"),
        };
        let weight = (weight * unit.get_nanoseconds().unwrap_or(1.0)).round() as u64;
        match self.recording.select_custom_metric(&metric) {
            true => {
                self.recording.add_weights(stack, Weights::from_metric(Metric::Custom, weight), 1)
            }
            false => Ok(()),
        }
    }
}

impl Unit {
    fn get_nanoseconds(self) -> Option<f64> {
        match self {
            Self::None | Self::Bytes => None,
            Self::Nanoseconds => Some(1.0),
            Self::Microseconds => Some(1e3),
            Self::Milliseconds => Some(1e6),
            Self::Seconds => Some(1e9),
        }
    }
}
