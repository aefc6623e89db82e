//! Writes pprof's `profile.proto`, uncompressed.
//!
//! Invariant: each sample is written at once, so memory depends only on the distinct frames.
//! Concatenated protocol buffers merge, which lets tables and samples alternate in the output.

mod message;

use std::{
    io::{self, Write},
    ops::Range,
};

use prost::Message;
use rustc_hash::FxHashMap;

/// A type and its unit, such as `("cpu", "nanoseconds")`.
pub type ValueType<'a> = (&'a str, &'a str);

#[derive(Default)]
pub struct ProfileHeader<'a> {
    /// The columns of each sample.
    pub sample_types: &'a [ValueType<'a>],
    /// The type of the column that viewers show first. The default is the last column.
    pub default_sample_type: &'a str,
    pub period_type: Option<ValueType<'a>>,
    pub period: i64,
    /// Unix time, or 0 if it is unknown.
    pub time_ns: i64,
    pub duration_ns: i64,
    pub comments: &'a [&'a str],
}

/// An empty string is an unknown value.
#[derive(Clone, Copy, Default)]
pub struct Frame<'a> {
    pub function: &'a str,
    pub source_file: &'a str,
    /// The binary or assembly.
    pub module: &'a str,
}

/// A module, with what a tool needs to name its addresses later.
#[derive(Clone, Default)]
pub struct Mapping<'a> {
    pub path: &'a str,
    /// In hexadecimal.
    pub build_id: &'a str,
    pub addresses: Range<u64>,
    /// The file offset of `addresses.start`.
    pub file_offset: u64,
}

#[derive(Clone, Copy)]
pub enum Label<'a> {
    Text { key: &'a str, value: &'a str },
    Number { key: &'a str, value: i64, unit: &'a str },
}

pub struct ProfileWriter<W> {
    writer: W,
    /// The entries that are not written yet.
    pending: message::Profile,
    string_ids: FxHashMap<String, i64>,
    mapping_ids: FxHashMap<(i64, i64, u64), u64>,
    /// By mapping id and key. A location's function has the location's id.
    location_ids: FxHashMap<(u64, LocationKey), u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum LocationKey {
    Function { name: i64, filename: i64 },
    Address(u64),
}

impl<W: Write> ProfileWriter<W> {
    pub fn new(writer: W, header: &ProfileHeader) -> Self {
        let mut this = Self {
            writer,
            pending: message::Profile::default(),
            string_ids: FxHashMap::default(),
            mapping_ids: FxHashMap::default(),
            location_ids: FxHashMap::default(),
        };
        // The format requires the string 0 to be empty.
        this.intern_string("");
        let mut intern_type = |&(name, unit): &ValueType| message::ValueType {
            name: this.intern_string(name),
            unit: this.intern_string(unit),
        };
        let sample_types = header.sample_types.iter().map(&mut intern_type).collect();
        let period_type = header.period_type.as_ref().map(intern_type);
        let comments = header.comments.iter().map(|text| this.intern_string(text)).collect();
        let default_sample_type = this.intern_string(header.default_sample_type);
        this.pending = message::Profile {
            sample_types,
            time_ns: header.time_ns,
            duration_ns: header.duration_ns,
            period_type,
            period: header.period,
            comments,
            default_sample_type,
            ..this.pending
        };
        this
    }

    /// Returns the location id of `frame`.
    pub fn intern_frame(&mut self, frame: Frame) -> u64 {
        let mapping_id = self.intern_mapping(&Mapping { path: frame.module, ..Mapping::default() });
        self.intern_function(mapping_id, frame.function, frame.source_file)
    }

    /// Returns the location id of a function in the mapping `mapping_id`.
    pub fn intern_function(&mut self, mapping_id: u64, name: &str, source_file: &str) -> u64 {
        let [name, filename] = [name, source_file].map(|text| self.intern_string(text));
        self.intern_location(mapping_id, LocationKey::Function { name, filename })
    }

    /// Returns the location id of an address that has no name.
    pub fn intern_address(&mut self, mapping_id: u64, address: u64) -> u64 {
        self.intern_location(mapping_id, LocationKey::Address(address))
    }

    /// Returns the id of `mapping`. Its path, build id and start address identify it.
    pub fn intern_mapping(&mut self, mapping: &Mapping) -> u64 {
        let [filename, build_id] =
            [mapping.path, mapping.build_id].map(|text| self.intern_string(text));
        let id = self.mapping_ids.len() as u64 + 1;
        *self.mapping_ids.entry((filename, build_id, mapping.addresses.start)).or_insert_with(
            || {
                self.pending.mappings.push(message::Mapping {
                    id,
                    memory_start: mapping.addresses.start,
                    memory_limit: mapping.addresses.end,
                    file_offset: mapping.file_offset,
                    filename,
                    build_id,
                    // Otherwise, pprof tries to symbolize the locations again.
                    has_functions: true,
                });
                id
            },
        )
    }

    /// `location_ids` starts at the leaf. `values` has one number for each sample type.
    pub fn write_sample(
        &mut self,
        location_ids: impl IntoIterator<Item = u64>,
        values: &[u64],
        labels: &[Label],
    ) -> io::Result<()> {
        let sample = message::Sample {
            location_ids: location_ids.into_iter().collect(),
            values: values.iter().map(|&value| i64::try_from(value).unwrap_or(i64::MAX)).collect(),
            labels: labels.iter().map(|&label| self.intern_label(label)).collect(),
        };
        self.pending.samples.push(sample);
        self.write_pending()
    }

    /// Replaces the header's duration, for a profile that is written while it is recorded.
    pub fn set_duration_ns(&mut self, duration_ns: i64) {
        self.pending.duration_ns = duration_ns;
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.write_pending().map(|()| self.writer)
    }

    fn write_pending(&mut self) -> io::Result<()> {
        self.writer.write_all(&std::mem::take(&mut self.pending).encode_to_vec())
    }

    fn intern_string(&mut self, text: &str) -> i64 {
        if let Some(&id) = self.string_ids.get(text) {
            return id;
        }
        let id = self.string_ids.len() as i64;
        self.string_ids.insert(text.to_owned(), id);
        self.pending.strings.push(text.to_owned());
        id
    }

    fn intern_location(&mut self, mapping_id: u64, key: LocationKey) -> u64 {
        let id = self.location_ids.len() as u64 + 1;
        *self.location_ids.entry((mapping_id, key)).or_insert_with(|| {
            let mut location = message::Location { id, mapping_id, ..Default::default() };
            match key {
                LocationKey::Function { name, filename } => {
                    self.pending.functions.push(message::Function { id, name, filename });
                    location.lines.push(message::Line { function_id: id });
                }
                LocationKey::Address(address) => location.address = address,
            }
            self.pending.locations.push(location);
            id
        })
    }

    fn intern_label(&mut self, label: Label) -> message::Label {
        let (key, text, number, unit) = match label {
            Label::Text { key, value } => (key, value, 0, ""),
            Label::Number { key, value, unit } => (key, "", value, unit),
        };
        let [key, text, unit] = [key, text, unit].map(|text| self.intern_string(text));
        message::Label { key, text, number, unit }
    }
}
