//! One chunk of a JFR file. A chunk describes its own types, and events refer to its constants.
//!
//! Invariant: every value occupies at least one byte and the nesting depth is limited, so
//! `skip_value` terminates.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::cursor::ByteCursor;

pub const HEADER_SIZE: usize = 68;
/// The JVM starts a new chunk after 12 MB by default.
pub const MAX_CHUNK_SIZE: u64 = 256 << 20;
const MAX_NESTING_DEPTH: usize = 16;
const MAX_STRING_LENGTH: usize = 2000;
/// Limits the strings and the elements of a chunk's metadata event. JDK 17 writes about 4,000.
const MAX_METADATA_ITEMS: u64 = 500_000;
const MAX_CONSTANTS: usize = 4_000_000;
const CONSTANT_POOL_EVENT: u64 = 1;

#[derive(Debug, Clone, Copy)]
pub struct Header {
    pub start_ns: i64,
    pub size: u64,
    pub duration_ns: i64,
    pub start_ticks: i64,
    pub ns_per_tick: f64,
    metadata_offset: u64,
}

pub struct Chunk<'a> {
    body: &'a [u8],
    classes: FxHashMap<u64, Class>,
    /// The constant pool entries, keyed by class id and constant key.
    constants: FxHashMap<(u64, u64), ByteCursor<'a>>,
}

#[derive(Default)]
struct Class {
    name: String,
    fields: Vec<FieldDescriptor>,
}

#[derive(Default)]
struct FieldDescriptor {
    name: String,
    class: u64,
    is_constant: bool,
    is_array: bool,
}

/// An undecoded value: its class id, and a cursor at its first byte.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    class: u64,
    bytes: ByteCursor<'a>,
}

pub(crate) enum StringLocation {
    /// `range` indexes the chunk's body, and covers the characters without their length.
    Inline { range: Range<usize>, is_varint: bool },
    /// The class and key of a constant pool entry.
    Constant((u64, u64)),
}

impl Header {
    pub fn parse(header: &[u8]) -> Option<Header> {
        let mut bytes = ByteCursor(header.strip_prefix(b"FLR\0\0\x02")?);
        let _minor_version = bytes.read_bytes(2)?;
        let mut read_u64 = || bytes.read_array().map(u64::from_be_bytes);
        let (size, _constants_offset, metadata_offset) = (read_u64()?, read_u64()?, read_u64()?);
        Some(Header {
            size,
            metadata_offset,
            start_ns: read_u64()? as i64,
            duration_ns: read_u64()? as i64,
            start_ticks: read_u64()? as i64,
            ns_per_tick: 1e9 / read_u64()?.max(1) as f64,
        })
    }

    /// A chunk that the JVM is writing has no metadata until its first flush.
    pub fn has_metadata(&self) -> bool {
        (HEADER_SIZE as u64..self.size).contains(&self.metadata_offset)
    }
}

impl<'a> Chunk<'a> {
    /// Parses a chunk. `body` contains the bytes after the header.
    pub fn parse(header: &Header, body: &'a [u8]) -> Option<Chunk<'a>> {
        let offset = (header.metadata_offset as usize).checked_sub(HEADER_SIZE)?;
        let mut chunk = Chunk {
            body,
            classes: parse_classes(ByteCursor(body.get(offset..)?))?,
            constants: FxHashMap::default(),
        };
        let mut constants = FxHashMap::default();
        chunk.visit_constants(|id, value| {
            constants.insert(id, value.bytes);
            (constants.len() <= MAX_CONSTANTS).then_some(())
        })?;
        chunk.constants = constants;
        Some(chunk)
    }

    /// Calls `visit` with the class, key and value of each constant pool entry, duplicates
    /// included.
    pub(crate) fn visit_constants(
        &self,
        mut visit: impl FnMut((u64, u64), Value<'a>) -> Option<()>,
    ) -> Option<()> {
        for event in self.iter_events() {
            let Value { class, mut bytes } = event?;
            if class != CONSTANT_POOL_EVENT {
                continue;
            }
            let _time_duration_and_link =
                (read_varint(&mut bytes)?, read_varint(&mut bytes)?, read_varint(&mut bytes)?);
            let _kind = bytes.read_u8()?;
            for _pool in 0..read_varint(&mut bytes)? {
                let class = read_varint(&mut bytes)?;
                for _ in 0..read_varint(&mut bytes)? {
                    let key = read_varint(&mut bytes)?;
                    visit((class, key), Value { class, bytes })?;
                    self.skip_value(class, &mut bytes, 0)?;
                }
            }
        }
        Some(())
    }

    /// Returns the constant pool entries of the class `name`, in no particular order.
    pub fn list_constants(&self, name: &str) -> impl Iterator<Item = Value<'a>> {
        let class = self.classes.iter().find(|(_, class)| class.name == name).map(|(&id, _)| id);
        let entries = self.constants.iter().filter(move |((id, _), _)| Some(*id) == class);
        entries.map(|(&(class, _), &bytes)| Value { class, bytes })
    }

    /// Iterates over the events. An item is `None` where the chunk is corrupt.
    pub fn iter_events(&self) -> impl Iterator<Item = Option<Value<'a>>> + use<'a> {
        let mut remaining = ByteCursor(self.body);
        std::iter::from_fn(move || {
            (!remaining.0.is_empty()).then(|| {
                let size = read_varint(&mut { remaining })?;
                let mut bytes = ByteCursor(remaining.read_bytes(size as usize)?);
                let (_size, class) = (read_varint(&mut bytes)?, read_varint(&mut bytes)?);
                Some(Value { class, bytes })
            })
        })
    }

    pub fn get_class_name(&self, value: Value) -> &str {
        self.get_type_name(value.class)
    }

    /// Returns an empty string if the chunk has no type with this `id`.
    pub fn get_type_name(&self, id: u64) -> &str {
        self.classes.get(&id).map_or("", |class| &class.name)
    }

    pub fn is_flag_set(&self, value: Value<'a>, boolean_field: &str) -> bool {
        self.find_field(value, boolean_field)
            .and_then(|(_, mut bytes)| bytes.read_u8())
            .unwrap_or(0)
            != 0
    }

    pub(crate) fn locate_string_field(
        &self,
        value: Value<'a>,
        name: &str,
    ) -> Option<StringLocation> {
        let (descriptor, mut bytes) = self.find_field(value, name)?;
        match descriptor.is_constant {
            true => Some(StringLocation::Constant((descriptor.class, read_varint(&mut bytes)?))),
            false => self.locate_string(Value { class: descriptor.class, bytes }),
        }
    }

    pub(crate) fn locate_string(
        &self,
        Value { class, bytes }: Value<'a>,
    ) -> Option<StringLocation> {
        let (mut start, mut end) = (bytes, bytes);
        read_string(&mut end)?;
        let encoding = start.read_u8()?;
        let key_or_length = if encoding < 2 { 0 } else { read_varint(&mut start)? };
        let get_offset = |bytes: ByteCursor| bytes.0.as_ptr().addr() - self.body.as_ptr().addr();
        Some(match encoding {
            2 => StringLocation::Constant((class, key_or_length)),
            _ => StringLocation::Inline {
                range: get_offset(start)..get_offset(end),
                is_varint: encoding == 4,
            },
        })
    }

    pub fn get_field(&self, value: Value<'a>, name: &str) -> Option<Value<'a>> {
        let (descriptor, mut bytes) = self.find_field(value, name)?;
        if descriptor.is_constant {
            bytes = *self.constants.get(&(descriptor.class, read_varint(&mut bytes)?))?;
        }
        let class = descriptor.class;
        Some(Value { class, bytes })
    }

    /// Returns the integer field `name`, or its key if the field refers to a constant.
    pub fn get_integer(&self, value: Value<'a>, name: &str) -> Option<u64> {
        read_varint(&mut self.find_field(value, name)?.1)
    }

    pub fn get_string(&self, value: Value<'a>, name: &str) -> Option<String> {
        let Value { class, mut bytes } = self.get_field(value, name)?;
        if let Some(key) = bytes.0.strip_prefix(&[2]) {
            bytes = *self.constants.get(&(class, read_varint(&mut ByteCursor(key))?))?;
        }
        read_string(&mut bytes)
    }

    pub fn iter_array(
        &self,
        value: Value<'a>,
        name: &str,
    ) -> Option<impl Iterator<Item = Value<'a>>> {
        let (descriptor, mut bytes) = self.find_field(value, name)?;
        let class = descriptor.class;
        Some((0..read_varint(&mut bytes)?).map_while(move |_| {
            let item = Value { class, bytes };
            self.skip_value(class, &mut bytes, 0).map(|()| item)
        }))
    }

    fn find_field(
        &self,
        Value { class, mut bytes }: Value<'a>,
        name: &str,
    ) -> Option<(&FieldDescriptor, ByteCursor<'a>)> {
        for descriptor in &self.classes.get(&class)?.fields {
            if descriptor.name == name {
                return Some((descriptor, bytes));
            }
            self.skip_field(descriptor, &mut bytes, 0)?;
        }
        None
    }

    fn skip_value(&self, class: u64, bytes: &mut ByteCursor, depth: usize) -> Option<()> {
        let class = self.classes.get(&class)?;
        match class.name.as_str() {
            "boolean" | "byte" => _ = bytes.read_u8()?,
            "char" | "short" | "int" | "long" => _ = read_varint(bytes)?,
            "float" => _ = bytes.read_bytes(4)?,
            "double" => _ = bytes.read_bytes(8)?,
            "java.lang.String" => _ = read_string(bytes)?,
            _ if class.fields.is_empty() || depth > MAX_NESTING_DEPTH => return None,
            _ => (class.fields.iter())
                .try_for_each(|descriptor| self.skip_field(descriptor, bytes, depth))?,
        }
        Some(())
    }

    fn skip_field(
        &self,
        descriptor: &FieldDescriptor,
        bytes: &mut ByteCursor,
        depth: usize,
    ) -> Option<()> {
        let count = if descriptor.is_array { read_varint(bytes)? } else { 1 };
        (0..count).try_for_each(|_| match descriptor.is_constant {
            true => read_varint(bytes).map(drop),
            false => self.skip_value(descriptor.class, bytes, depth + 1),
        })
    }
}

/// Parses the metadata event: a string table, then a tree of elements in which each class precedes
/// its fields.
fn parse_classes(mut bytes: ByteCursor) -> Option<FxHashMap<u64, Class>> {
    for _size_type_time_duration_and_id in 0..5 {
        read_varint(&mut bytes)?;
    }
    let count = read_varint(&mut bytes).filter(|&count| count <= MAX_METADATA_ITEMS)?;
    let strings: Vec<_> = (0..count).map(|_| read_string(&mut bytes)).collect::<Option<_>>()?;
    let read_string_ref =
        |bytes: &mut ByteCursor| strings.get(read_varint(bytes)? as usize).map(String::as_str);
    let mut classes: FxHashMap<u64, Class> = FxHashMap::default();
    let (mut class, mut remaining_elements) = (0, 1u64);
    for _ in 0..MAX_METADATA_ITEMS {
        let element = read_string_ref(&mut bytes)?;
        let (mut id, mut descriptor) = (0, FieldDescriptor::default());
        for _ in 0..read_varint(&mut bytes)? {
            match (read_string_ref(&mut bytes)?, read_string_ref(&mut bytes)?) {
                ("name", name) => descriptor.name = name.chars().take(100).collect(),
                ("id", number) => id = number.parse().unwrap_or(0),
                ("class", number) => descriptor.class = number.parse().unwrap_or(0),
                ("constantPool", flag) => descriptor.is_constant = flag == "true",
                ("dimension", number) => descriptor.is_array = number != "0",
                _ => {}
            }
        }
        match element {
            "class" => (class, classes.entry(id).or_default().name) = (id, descriptor.name),
            "field" => classes.entry(class).or_default().fields.push(descriptor),
            _ => {}
        }
        remaining_elements = (remaining_elements - 1).checked_add(read_varint(&mut bytes)?)?;
        if remaining_elements == 0 {
            return Some(classes);
        }
    }
    None
}

/// Reads a LEB128 integer, except that a ninth byte contributes all eight bits.
fn read_varint(bytes: &mut ByteCursor) -> Option<u64> {
    let mut value = 0;
    for group in 0..8 {
        let byte = bytes.read_u8()?;
        value |= u64::from(byte & 0x7f) << (7 * group);
        if byte < 0x80 {
            return Some(value);
        }
    }
    Some(value | u64::from(bytes.read_u8()?) << 56)
}

/// Reads a string, truncated to `MAX_STRING_LENGTH`. A constant pool reference yields `""`.
fn read_string(bytes: &mut ByteCursor) -> Option<String> {
    let encoding = bytes.read_u8()?;
    let length = if encoding < 2 { 0 } else { read_varint(bytes)? as usize };
    let retained_length = length.min(MAX_STRING_LENGTH);
    Some(match encoding {
        0..=2 => String::new(),
        3 => String::from_utf8_lossy(&bytes.read_bytes(length)?[..retained_length]).into_owned(),
        4 => {
            let units = (0..retained_length).map(|_| read_varint(bytes).map(|unit| unit as u16));
            let text = String::from_utf16_lossy(&units.collect::<Option<Vec<_>>>()?);
            (retained_length..length).try_for_each(|_| read_varint(bytes).map(drop))?;
            text
        }
        5 => bytes.read_bytes(length)?[..retained_length].iter().copied().map(char::from).collect(),
        _ => return None,
    })
}
