//! Reads the heap graph of a `.gcdump` file, from dotnet-gcdump, dotnet-monitor or PerfView.

use std::{collections::BTreeMap, fs::File, io::Read};

use super::{
    Caveat, HeapUsage, ReadError, Reader, Recording,
    bytes::ByteCursor,
    heap::{
        HeapGraph, MAX_HEAP_OBJECTS, MAX_HEAP_REFERENCES, NodeType, RetentionTracker, TypeTable,
    },
    invalid_data_error,
    source::decompress,
    spec::{FormatSpec, group_by_capture, has_suffix},
};

pub(super) const FORMAT: FormatSpec = FormatSpec {
    name: ".gcdump",
    matches_name: |name| has_suffix(name, &[".gcdump"]),
    matches_content: |prefix| read_header(&mut ByteCursor(prefix.bytes)).is_ok(),
    stem_suffixes: &[".gcdump"],
    group_files: |sources, _| group_by_capture(sources),
    create_reader: |_| Box::new(GcDumpReader::default()),
};

const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_TYPE_COUNT: usize = 1_000_000;
const SIGNATURE: &[u8] = b"\x14\0\0\0!FastSerialization.1";
const END_OBJECT_TAG: u8 = 6;
const BYTE_TAG: u8 = 8;

#[derive(Default)]
struct GcDumpReader {
    tracker: RetentionTracker,
    /// Usage by type name.
    first_usage: Option<BTreeMap<String, HeapUsage>>,
    last_usage: BTreeMap<String, HeapUsage>,
}

/// The sections of a serialized graph.
struct SerializedGraph<'a> {
    root: u32,
    /// The name and the default size of each type.
    types: Vec<(&'a [u8], u32)>,
    /// The offset of each node in `blob`.
    node_offsets: &'a [[u8; 4]],
    blob: &'a [u8],
}

impl Reader for GcDumpReader {
    fn read(&mut self, file: File, recording: &mut Recording) -> Result<(), ReadError> {
        recording.reject_time_range()?;
        let mut content = Vec::new();
        // Real dumps compress less than 20 times.
        let max_size =
            file.metadata()?.len().saturating_mul(50).saturating_add(16 << 20).min(MAX_FILE_BYTES);
        if decompress(file)?.take(max_size).read_to_end(&mut content)? as u64 == max_size {
            let limit = max_size >> 20;
            return Err(invalid_data_error(format!(
                "the .gcdump file has more than {limit} MB of content, the limit for its size"
            )));
        }
        let mut bytes = ByteCursor(&content);
        read_header(&mut bytes)?;
        let serialized = SerializedGraph::read(&mut bytes).ok_or(ReadError::Truncated)?;
        if serialized.node_offsets.len() > MAX_HEAP_OBJECTS {
            let cause = format!("the heap graph exceeds the limit of {MAX_HEAP_OBJECTS} objects");
            return Err(invalid_data_error(cause));
        }
        let graph = (serialized.decode())
            .ok_or_else(|| invalid_data_error("the heap graph has a corrupt node"))?;
        let size_multiplier = read_size_multiplier(bytes);
        drop(content);

        let (object_count, reference_count) = (graph.get_node_count(), graph.targets.len());
        recording.parsed_record_count += 1;
        recording.stats.events += object_count as u64;
        recording.stats.heap_snapshots += 1;
        if let Some(percent) = size_multiplier.filter(|&factor| factor > 1.01).map(|f| 100.0 / f) {
            recording.stats.caveats.add(Caveat::SampledHeapGraphs(percent.ceil() as u8), 1);
        }
        self.last_usage = sum_usage_by_type(&graph);
        self.first_usage.get_or_insert_with(|| self.last_usage.clone());
        self.tracker.add_snapshot(graph, object_count, reference_count);
        size_multiplier.map(drop).ok_or(ReadError::Truncated)
    }

    fn finish(self: Box<Self>, recording: &mut Recording) -> Result<(), ReadError> {
        for (index, usages) in self.first_usage.into_iter().chain([self.last_usage]).enumerate() {
            for (name, usage) in usages {
                recording.stats.heap.entry(name).or_default()[index] = usage;
            }
        }
        self.tracker.write_stats(&mut recording.stats);
        Ok(())
    }
}

/// Reads the signature and the headers of the dump and its graph.
fn read_header(bytes: &mut ByteCursor) -> Result<(), ReadError> {
    let mut has_valid_header = || {
        let is_serialized = bytes.take(SIGNATURE.len())? == SIGNATURE;
        let mut read_type_name = || {
            let _tags_and_versions = bytes.take(11)?;
            let name = read_string(bytes)?;
            (bytes.read_u8()? == END_OBJECT_TAG).then_some(name)
        };
        Some(
            is_serialized
                && read_type_name()?.ends_with(b"GCHeapDump")
                && read_type_name()?.ends_with(b"MemoryGraph"),
        )
    };
    (has_valid_header() == Some(true))
        .ok_or_else(|| invalid_data_error("invalid header: expected a .gcdump file"))
}

/// Reads a count of UTF-16 code units, which is -1 for null, and then UTF-8 text.
fn read_string<'a>(bytes: &mut ByteCursor<'a>) -> Option<&'a [u8]> {
    let mut remaining_units = bytes.read_u32()? as i32;
    let mut length = 0;
    while remaining_units > 0 {
        let byte_count = bytes.0.get(length)?.leading_ones().clamp(1, 4);
        length += byte_count as usize;
        remaining_units -= if byte_count == 4 { 2 } else { 1 };
    }
    bytes.take(length)
}

/// Reads a signed integer of up to five 7-bit groups, the most significant first.
#[inline]
fn read_compressed_integer(bytes: &mut ByteCursor) -> Option<i32> {
    let mut byte = bytes.read_u8()?;
    let mut value = i32::from(byte) << 25 >> 25;
    for _ in 0..4 {
        if byte < 0x80 {
            break;
        }
        byte = bytes.read_u8()?;
        value = value << 7 | i32::from(byte & 0x7f);
    }
    Some(value)
}

/// Returns the ratio of the heap's size to the graph's, which exceeds 1 if the graph is a sample.
fn read_size_multiplier(mut bytes: ByteCursor) -> Option<f32> {
    let address_count = bytes.read_u32()? as usize;
    bytes.take(address_count.checked_mul(8)?)?;
    if bytes.0.first() == Some(&BYTE_TAG) {
        let _is_64_bit = bytes.take(2)?;
    }
    let (tag, _is_64_bit_and_count_multiplier) = (bytes.read_u8()?, bytes.take(5)?);
    let multiplier = f32::from_bits(bytes.read_u32()?);
    Some(if tag == END_OBJECT_TAG { multiplier } else { 1.0 })
}

impl<'a> SerializedGraph<'a> {
    fn read(bytes: &mut ByteCursor<'a>) -> Option<Self> {
        let (_total_size, root) = (bytes.read_u64()?, bytes.read_u32()?);
        let type_count =
            Some(bytes.read_u32()? as usize).filter(|&count| count <= MAX_TYPE_COUNT)?;
        let types = (0..type_count).map(|_| {
            let (name, size, _module) =
                (read_string(bytes)?, bytes.read_u32()?, read_string(bytes)?);
            Some((name, size))
        });
        let types = types.collect::<Option<_>>()?;
        let node_count = bytes.read_u32()? as usize;
        let (node_offsets, _) = bytes.take(node_count.checked_mul(4)?)?.as_chunks();
        let blob_length = bytes.read_u32()? as usize;
        Some(Self { root, types, node_offsets, blob: bytes.take(blob_length)? })
    }

    fn decode(&self) -> Option<HeapGraph> {
        let node_count = self.node_offsets.len();
        let (mut type_ids, mut sizes) = (Vec::new(), Vec::new());
        let (mut offsets, mut targets) = (vec![0], Vec::new());
        let mut types = TypeTable::default();
        // By index in the file, for nodes with and without a size.
        let mut interned_types = vec![[None; 2]; self.types.len()];
        for (node, &offset) in (0_u32..).zip(self.node_offsets) {
            let mut bytes = ByteCursor(self.blob.get(u32::from_le_bytes(offset) as usize..)?);
            let type_and_flag = read_compressed_integer(&mut bytes)? as u32;
            let type_index = type_and_flag as usize >> 1;
            let (name, mut size) = *self.types.get(type_index)?;
            if type_and_flag & 1 != 0 {
                size = read_compressed_integer(&mut bytes)? as u32;
            }
            // A type that has no nodes with a size has the default size -1.
            let size = if size == u32::MAX { 0 } else { size };
            let type_id = &mut interned_types[type_index][usize::from(size == 0)];
            type_ids.push(*type_id.get_or_insert_with(|| intern_type(&mut types, name, size)));
            sizes.push(size.into());
            for _ in 0..read_compressed_integer(&mut bytes)? {
                let target = node.wrapping_add_signed(read_compressed_integer(&mut bytes)?);
                targets.push(Some(target).filter(|&target| (target as usize) < node_count)?);
            }
            // Each reference takes a byte, unless corrupt nodes overlap.
            (targets.len() <= self.blob.len().min(MAX_HEAP_REFERENCES)).then_some(())?;
            offsets.push(targets.len() as u32);
        }
        let graph =
            HeapGraph { root: self.root, types: types.types, type_ids, sizes, offsets, targets };
        ((self.root as usize) < node_count).then_some(graph)
    }
}

/// A root is a node without a size whose name is in brackets.
fn intern_type(types: &mut TypeTable, name: &[u8], size: u32) -> u32 {
    let name = String::from_utf8_lossy(name);
    if size == 0 && name.starts_with('[') && name.ends_with(']') {
        return match name[..name.len() - 1].strip_prefix("[static var ") {
            Some(field) => types.intern(NodeType::StaticField, field),
            None => types.intern(NodeType::Root, &name),
        };
    }
    // The writers divide a type by size class, as in `String (Bytes > 1K,NoPtrs,ElemSize=2)`.
    let has_size_class = |(_, suffix): &(&str, &str)| {
        ["Bytes > ", "NoPtrs", "Ptrs"].iter().any(|start| suffix.starts_with(start))
    };
    let name = name.rsplit_once(" (").filter(has_size_class).map_or(&*name, |(name, _)| name);
    types.intern(NodeType::Object, name)
}

fn sum_usage_by_type(graph: &HeapGraph) -> BTreeMap<String, HeapUsage> {
    let mut usages = vec![HeapUsage::default(); graph.types.len()];
    for (&type_id, &bytes) in graph.type_ids.iter().zip(&graph.sizes) {
        usages[type_id as usize].merge(HeapUsage { objects: 1, bytes });
    }
    let mut by_name = BTreeMap::<_, HeapUsage>::new();
    for (node_type, usage) in graph.types.iter().zip(usages) {
        by_name.entry(node_type.format_name()).or_default().merge(usage);
    }
    by_name
}
