//! Decodes pprof's `profile.proto`.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use crate::{
    model::{MAX_NAME_BYTES, NameId, Profile, StackId, TRUNCATED_FRAMES},
    read::{ReadError, Recording, bytes::ByteCursor, invalid_data_error, source::MemoryBudget},
};

/// Inlining multiplies frames, so a small file could otherwise describe arbitrarily deep stacks.
const MAX_STACK_DEPTH: usize = 4096;

/// A file's tables. Samples stay encoded until these are complete.
#[derive(Default)]
pub(super) struct Tables<'a> {
    strings: Vec<&'a [u8]>,
    /// The string ids of each column's name and unit.
    pub value_types: Vec<(u64, u64)>,
    /// The string id of each mapping's file name.
    mappings: FxHashMap<u64, u64>,
    /// The string ids of each function's name and source file.
    functions: FxHashMap<u64, (u64, u64)>,
    /// Each location's mapping, and its functions, the innermost first.
    locations: FxHashMap<u64, (u64, Vec<u64>)>,
    comments: Vec<u64>,
    pub time_ns: i64,
    pub duration_ns: i64,
    pub period_type: (u64, u64),
    pub period: i64,
    /// The name of the column that viewers show first, or 0 for the last one.
    pub default_value_type: u64,
}

/// The labels that fleetcap's samplers write. A text label is a string id.
#[derive(Default)]
pub(super) struct Labels {
    pub pid: Option<u32>,
    pub tid: u64,
    pub time_ms: Option<i64>,
    pub process: Option<u64>,
    pub thread: Option<u64>,
    /// The server of the one call that the sample's off-CPU time measures.
    pub endpoint: Option<u64>,
    /// `finished` or `unfinished`.
    pub call: Option<u64>,
}

/// One profile's `NameId` for each pair of a mapping id and a function id.
pub(super) type NameCache = FxHashMap<(u64, u64), NameId>;

impl<'a> Tables<'a> {
    pub fn read(message: &'a [u8], budget: MemoryBudget) -> Result<Self, ReadError> {
        let mut tables = Tables::default();
        let mut used_size = 0;
        for field in iter_fields(message) {
            match field? {
                (1, Field::Bytes(value_type)) => tables
                    .value_types
                    .push((read_first_number(value_type, 1)?, read_first_number(value_type, 2)?)),
                (2, _) => continue,
                (3, Field::Bytes(mapping)) => {
                    let filename = read_first_number(mapping, 5)?;
                    tables.mappings.insert(read_first_number(mapping, 1)?, filename);
                }
                (4, Field::Bytes(location)) => {
                    let mut functions = Vec::new();
                    for field in iter_fields(location).take(MAX_STACK_DEPTH) {
                        if let (4, Field::Bytes(line)) = field? {
                            functions.push(read_first_number(line, 1)?);
                        }
                    }
                    used_size += functions.len() * 16;
                    let mapping = read_first_number(location, 2)?;
                    tables.locations.insert(read_first_number(location, 1)?, (mapping, functions));
                }
                (5, Field::Bytes(function)) => {
                    let strings =
                        (read_first_number(function, 2)?, read_first_number(function, 4)?);
                    tables.functions.insert(read_first_number(function, 1)?, strings);
                }
                (6, Field::Bytes(string)) => tables.strings.push(string),
                (9, Field::Number(ns)) => tables.time_ns = ns as i64,
                (10, Field::Number(ns)) => tables.duration_ns = ns as i64,
                (11, Field::Bytes(value_type)) => {
                    tables.period_type =
                        (read_first_number(value_type, 1)?, read_first_number(value_type, 2)?);
                }
                (14, Field::Number(name)) => tables.default_value_type = name,
                (12, Field::Number(period)) => tables.period = period as i64,
                _ => {}
            }
            used_size += 64;
            budget.check(used_size)?;
        }
        tables.comments = read_repeated_numbers(message, 13)?;
        Ok(tables)
    }

    /// Returns the value in a comment of the form `KEY=VALUE`.
    pub fn find_comment(&self, key: &str) -> Option<&'a str> {
        let mut comments = self.comments.iter().flat_map(|&id| str::from_utf8(self.get_string(id)));
        comments.find_map(|comment| comment.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn get_text(&self, id: u64) -> Cow<'a, str> {
        let bytes = self.get_string(id);
        String::from_utf8_lossy(&bytes[..bytes.len().min(2 * MAX_NAME_BYTES)])
    }

    pub fn read_labels(&self, sample: &[u8]) -> Result<Labels, ReadError> {
        let mut labels = Labels::default();
        for field in iter_fields(sample) {
            let (3, Field::Bytes(label)) = field? else { continue };
            let mut values = [0; 4];
            for field in iter_fields(label) {
                if let (number @ 1..=3, Field::Number(value)) = field? {
                    values[number as usize] = value;
                }
            }
            let [_, key, text, number] = values;
            let text = (text != 0).then_some(text);
            match self.get_string(key) {
                b"pid" => labels.pid = u32::try_from(number).ok().filter(|&pid| pid != 0),
                b"tid" => labels.tid = number,
                b"time" => labels.time_ms = (number != 0).then_some(number as i64),
                b"process" => labels.process = text,
                b"thread" => labels.thread = text,
                b"endpoint" => labels.endpoint = text,
                b"call" => labels.call = text,
                _ => {}
            }
        }
        Ok(labels)
    }

    /// Whether one of `functions` has a name that starts with `prefix`.
    pub fn has_function(&self, functions: &[(u64, u64)], prefix: &str) -> bool {
        functions.iter().any(|(_, function)| {
            let name = self.functions.get(function).map_or(0, |&(name, _)| name);
            self.get_string(name).starts_with(prefix.as_bytes())
        })
    }

    /// Whether any function has a name that starts with `prefix`.
    pub fn defines_function(&self, prefix: &str) -> bool {
        self.functions
            .values()
            .any(|&(name, _)| self.get_string(name).starts_with(prefix.as_bytes()))
    }

    /// Returns the mapping and function ids from the leaf. An unnamed frame has function 0.
    pub fn list_functions(&self, locations: &[u64]) -> Vec<(u64, u64)> {
        let functions = locations.iter().flat_map(|id| {
            let (mapping, functions) = match self.locations.get(id) {
                Some((mapping, functions)) if !functions.is_empty() => (*mapping, &functions[..]),
                location => (location.map_or(0, |location| location.0), &[0][..]),
            };
            functions.iter().map(move |&function| (mapping, function))
        });
        functions.take(MAX_STACK_DEPTH).collect()
    }

    pub fn get_string(&self, id: u64) -> &'a [u8] {
        self.strings.get(id as usize).copied().unwrap_or_default()
    }

    /// Returns the index of the first column with one of `names`.
    pub fn find_column(&self, names: &[&str]) -> Option<usize> {
        let is_match = |id| names.iter().any(|name| name.as_bytes() == self.get_string(id));
        self.value_types.iter().position(|&(name, _unit)| is_match(name))
    }

    /// `None` if the string `unit` is not a unit of time.
    pub fn get_unit_ns(&self, unit: u64) -> Option<f64> {
        match self.get_string(unit) {
            b"nanoseconds" => Some(1.0),
            b"microseconds" => Some(1e3),
            b"milliseconds" => Some(1e6),
            b"seconds" => Some(1e9),
            _ => None,
        }
    }

    pub fn resolve_stack(
        &self,
        functions: &[(u64, u64)],
        names: &mut NameCache,
        recording: &mut Recording,
    ) -> StackId {
        let (profile, mut stack) = (&mut recording.profile, Profile::ROOT);
        if functions.len() == MAX_STACK_DEPTH {
            stack = profile.intern_named_frame(stack, TRUNCATED_FRAMES);
        }
        for &key in functions.iter().rev() {
            let name = names.entry(key).or_insert_with(|| self.intern_frame(key, profile));
            stack = profile.intern_stack(stack, *name);
        }
        stack
    }

    /// Whether the recorder or the depth limit has removed the outermost frames.
    pub fn is_truncated(&self, functions: &[(u64, u64)]) -> bool {
        let root = &functions[functions.len().saturating_sub(1)..];
        self.has_function(root, TRUNCATED_FRAMES) || functions.len() == MAX_STACK_DEPTH
    }

    /// A Go binary contains the application, its libraries and the runtime, so the source file is
    /// the module of a Go function.
    fn intern_frame(&self, (mapping, function): (u64, u64), profile: &mut Profile) -> NameId {
        let (name, source_file) = self.functions.get(&function).copied().unwrap_or_default();
        let source_file = self.get_text(source_file);
        let binary = self.get_text(self.mappings.get(&mapping).copied().unwrap_or(0));
        let is_go = source_file.ends_with(".go") || source_file.ends_with(".s");
        let module = if is_go || binary.is_empty() { source_file } else { binary };
        profile.intern_frame(&self.get_text(name), &module)
    }
}

pub(super) enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// Iterates over the fields of `message`, with their field numbers.
pub(super) fn iter_fields(
    message: &[u8],
) -> impl Iterator<Item = Result<(u64, Field<'_>), ReadError>> {
    let mut bytes = ByteCursor(message);
    std::iter::from_fn(move || {
        let is_at_end = bytes.is_empty();
        let mut read_field = || {
            let key = bytes.read_varint()?;
            let field = match key & 7 {
                0 => Field::Number(bytes.read_varint()?),
                1 => Field::Number(bytes.read_u64()?),
                2 => Field::Bytes(bytes.read_length_prefixed()?),
                5 => Field::Number(bytes.read_u32()?.into()),
                _ => return None,
            };
            Some((key >> 3, field))
        };
        (!is_at_end).then(|| read_field().ok_or_else(malformed_profile_error))
    })
}

fn read_first_number(message: &[u8], field_number: u64) -> Result<u64, ReadError> {
    Ok(*read_repeated_numbers(message, field_number)?.first().unwrap_or(&0))
}

/// Returns the first values of the repeated numeric field `field_number`, packed or not.
pub(super) fn read_repeated_numbers(
    message: &[u8],
    field_number: u64,
) -> Result<Vec<u64>, ReadError> {
    let mut numbers = Vec::new();
    for field in iter_fields(message) {
        match field? {
            _ if numbers.len() >= MAX_STACK_DEPTH => break,
            (number, _) if number != field_number => {}
            (_, Field::Number(number)) => numbers.push(number),
            (_, Field::Bytes(packed)) => {
                let mut packed = ByteCursor(packed);
                numbers.extend(std::iter::from_fn(|| packed.read_varint()).take(MAX_STACK_DEPTH));
            }
        }
    }
    Ok(numbers)
}

fn malformed_profile_error() -> ReadError {
    invalid_data_error("malformed or truncated pprof profile")
}
