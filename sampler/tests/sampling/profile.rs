//! Decodes a pprof file, independently of the writer.

use std::{collections::BTreeMap, io::Read};

use fleetcap_sampler::Recording;
use prost::Message;

pub struct Profile {
    pub samples: Vec<Sample>,
    pub comments: Vec<String>,
}

#[derive(Debug)]
pub struct Sample {
    /// The leaf is first.
    pub frames: Vec<Frame>,
    pub values: BTreeMap<String, i64>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub struct Frame {
    /// Empty for an unnamed frame.
    pub function: String,
    pub source_path: String,
    pub module: String,
    pub build_id: String,
    pub address: u64,
}

impl Sample {
    pub fn has_function(&self, name: &str) -> bool {
        self.frames.iter().any(|frame| frame.function == name)
    }
}

impl Profile {
    pub fn from_recording(recording: Recording) -> Self {
        let (mut compressed, mut bytes) = (Vec::new(), Vec::new());
        recording.write_pprof(&mut compressed).unwrap();
        flate2::read::GzDecoder::new(&*compressed).read_to_end(&mut bytes).unwrap();
        let message = ProfileMessage::decode(&*bytes).unwrap();
        let get_string = |index: i64| message.strings[index as usize].clone();
        let convert_location = |&id: &u64| {
            let location = message.locations.iter().find(|location| location.id == id).unwrap();
            let mapping = message.mappings.iter().find(|mapping| mapping.id == location.mapping_id);
            let function = location.lines.first().map(|line| {
                message.functions.iter().find(|function| function.id == line.function_id).unwrap()
            });
            Frame {
                function: get_string(function.map_or(0, |function| function.name)),
                source_path: get_string(function.map_or(0, |function| function.filename)),
                module: get_string(mapping.unwrap().filename),
                build_id: get_string(mapping.unwrap().build_id),
                address: location.address,
            }
        };
        let convert_label = |label: &LabelMessage| match label.text {
            0 => (get_string(label.key), label.number.to_string()),
            text => (get_string(label.key), get_string(text)),
        };
        let convert_sample = |sample: &SampleMessage| {
            let types = message.sample_types.iter().map(|sample_type| get_string(sample_type.name));
            Sample {
                frames: sample.location_ids.iter().map(convert_location).collect(),
                values: types.zip(sample.values.iter().copied()).collect(),
                labels: sample.labels.iter().map(convert_label).collect(),
            }
        };
        Self {
            samples: message.samples.iter().map(convert_sample).collect(),
            comments: message.comments.iter().copied().map(get_string).collect(),
        }
    }

    pub fn sum_values(&self, sample_type: &str, filter: impl Fn(&Sample) -> bool) -> f64 {
        let samples = self.samples.iter().filter(|sample| filter(sample));
        samples.map(|sample| sample.values[sample_type] as f64).sum()
    }

    /// Returns the share of the CPU time whose samples satisfy `filter`.
    pub fn get_cpu_share(&self, filter: impl Fn(&Sample) -> bool) -> f64 {
        self.sum_values("cpu", filter) / self.sum_values("cpu", |_| true)
    }

    pub fn iter_frames(&self) -> impl Iterator<Item = &Frame> {
        self.samples.iter().flat_map(|sample| &sample.frames)
    }
}

#[derive(Message)]
struct ProfileMessage {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueTypeMessage>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<SampleMessage>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<MappingMessage>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<LocationMessage>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<FunctionMessage>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, repeated, tag = "13")]
    comments: Vec<i64>,
}

#[derive(Message)]
struct ValueTypeMessage {
    #[prost(int64, tag = "1")]
    name: i64,
}

#[derive(Message)]
struct SampleMessage {
    #[prost(uint64, repeated, tag = "1")]
    location_ids: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<LabelMessage>,
}

#[derive(Message)]
struct LabelMessage {
    #[prost(int64, tag = "1")]
    key: i64,
    #[prost(int64, tag = "2")]
    text: i64,
    #[prost(int64, tag = "3")]
    number: i64,
}

#[derive(Message)]
struct MappingMessage {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "5")]
    filename: i64,
    #[prost(int64, tag = "6")]
    build_id: i64,
}

#[derive(Message)]
struct LocationMessage {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(uint64, tag = "3")]
    address: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<LineMessage>,
}

#[derive(Message)]
struct LineMessage {
    #[prost(uint64, tag = "1")]
    function_id: u64,
}

#[derive(Message)]
struct FunctionMessage {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    filename: i64,
}
