//! Writes an object graph as the events of a heap walk, and as a `.gcdump` file.

use super::trace::*;

const RECORDS_PER_EVENT: usize = 1000;

#[derive(Debug, Clone, Default)]
pub struct TestHeap {
    pub objects: Vec<TestObject>,
    pub static_fields: Vec<(&'static str, usize)>,
    pub local_variables: Vec<usize>,
    pub weak_handles: Vec<usize>,
    /// The key and the value of each handle.
    pub dependent_handles: Vec<(usize, usize)>,
}

#[derive(Debug, Clone)]
pub struct TestObject {
    pub type_name: &'static str,
    pub size: u64,
    pub references: Vec<usize>,
}

impl TestHeap {
    pub fn add_object(
        &mut self,
        type_name: &'static str,
        size: u64,
        references: &[usize],
    ) -> usize {
        self.objects.push(TestObject { type_name, size, references: references.to_vec() });
        self.objects.len() - 1
    }

    fn list_types(&self) -> Vec<&'static str> {
        let types: std::collections::BTreeSet<_> =
            self.objects.iter().map(|object| object.type_name).collect();
        types.into_iter().collect()
    }

    /// Writes one collection with a walk. `omitted_event` is the id and index of a dropped event.
    pub fn write_walk(
        &self,
        trace: &mut TraceWriter,
        number: u32,
        omitted_event: Option<(u32, u32)>,
    ) {
        let get_address = |index: usize| 0x1000 + index as u64 * 64;
        let pointer_size = trace.encode_pointer(0).len();
        let encode_pointer = |index| get_address(index).to_le_bytes()[..pointer_size].to_vec();
        let types = self.list_types();
        trace.now_us += 1000;
        trace.write_event(RUNTIME_PROVIDER, 1, &[], &encode_u32s([number, 2, 1, 0]));
        for &(name, index) in &self.static_fields {
            let header = [encode_u32s([1]), vec![0; 10]].concat();
            let field = [encode_u64s([0, get_address(index), 0]), vec![0; 4], encode_utf16(name)];
            trace.write_event(RUNTIME_PROVIDER, 38, &[], &[header, field.concat()].concat());
        }
        let mut write_records = |id: u32, records: &mut dyn Iterator<Item = Vec<u8>>| {
            for index in 0.. {
                let chunk: Vec<_> = records.take(RECORDS_PER_EVENT).collect();
                if chunk.is_empty() {
                    break;
                }
                let payload =
                    [encode_u32s([index, chunk.len() as u32]), vec![0; 2], chunk.concat()];
                if omitted_event != Some((id, index)) {
                    trace.write_event(RUNTIME_PROVIDER, id, &[], &payload.concat());
                }
            }
        };
        let encode_root = |index, kind, flags| {
            [encode_pointer(index), vec![kind], encode_u32s([flags]), encode_pointer(0)].concat()
        };
        let local_variables = self.local_variables.iter().map(|&index| encode_root(index, 0, 0));
        let weak_handles = self.weak_handles.iter().map(|&index| encode_root(index, 2, 2));
        write_records(16, &mut local_variables.chain(weak_handles));
        let handles = self.dependent_handles.iter();
        write_records(
            17,
            &mut handles.map(|&(key, value)| [key, value, 0].map(encode_pointer).concat()),
        );
        let encode_object = |(index, object): (usize, &TestObject)| {
            let handle = types.binary_search(&object.type_name).unwrap() as u64;
            let fields = encode_u64s([object.size, handle, object.references.len() as u64]);
            [encode_pointer(index), fields].concat()
        };
        write_records(18, &mut self.objects.iter().enumerate().map(encode_object));
        let references = self.objects.iter().flat_map(|object| &object.references);
        write_records(
            19,
            &mut references.map(|&index| [encode_pointer(index), vec![0; 4]].concat()),
        );
        for (handle, name) in (0..).zip(&types) {
            let header = [encode_u32s([1]), vec![0; 2], encode_u64s([handle]), vec![0; 17]];
            let payload = [header.concat(), encode_utf16(name), encode_u32s([0])];
            trace.write_event(RUNTIME_PROVIDER, 15, &[], &payload.concat());
        }
        trace.now_us += 1000;
        trace.write_event(RUNTIME_PROVIDER, 2, &[], &encode_u32s([number, 2]));
    }

    /// The graph is a sample if `size_multiplier` exceeds 1. Handles are not written.
    pub fn encode_gcdump(&self, size_multiplier: f32) -> Vec<u8> {
        let mut nodes: Vec<_> = (self.objects.iter())
            .map(|object| {
                let size_class = if object.size > 1000 { " (Bytes > 1K)" } else { "" };
                (
                    format!("{}{size_class}", object.type_name),
                    object.size,
                    object.references.clone(),
                )
            })
            .collect();
        for &(name, index) in &self.static_fields {
            nodes.push((format!("[static var {name}]"), 0, vec![index]));
        }
        nodes.push(("[static vars]".into(), 0, (self.objects.len()..nodes.len()).collect()));
        nodes.push(("[local vars]".into(), 0, self.local_variables.clone()));
        nodes.push(("[.NET Roots]".into(), 0, vec![nodes.len() - 2, nodes.len() - 1]));

        let mut file = encode_counted_string("!FastSerialization.1");
        for (version, name) in [(10, "GCHeapDump"), (1, "Graphs.MemoryGraph")] {
            let header =
                [vec![4, 4, 1], encode_u32s([version, 0]), encode_counted_string(name), vec![6]];
            file.extend(header.concat());
        }
        let node_count = nodes.len() as u32;
        file.extend([encode_u64s([0]), encode_u32s([node_count - 1, node_count])].concat());
        let (mut offsets, mut blob) = (Vec::new(), Vec::new());
        for (index, (name, size, references)) in (0..).zip(&nodes) {
            // Odd nodes have a size of their own, and even nodes have their type's.
            let default_size = if index % 2 == 0 { *size as u32 } else { 7 };
            file.extend(
                [encode_counted_string(name), encode_u32s([default_size, u32::MAX])].concat(),
            );
            offsets.extend(encode_u32s([blob.len() as u32]));
            let fields = [index << 1 | index & 1].into_iter();
            let fields = fields.chain((index % 2 == 1).then_some(*size as i32));
            let fields = fields.chain([references.len() as i32]);
            let fields = fields.chain(references.iter().map(|&target| target as i32 - index));
            blob.extend(fields.flat_map(encode_compressed_integer));
        }
        file.extend(
            [encode_u32s([node_count]), offsets, encode_u32s([blob.len() as u32]), blob].concat(),
        );
        file.extend(
            [encode_u32s([node_count]), vec![0; nodes.len() * 8], vec![8, 1, 6, 1]].concat(),
        );
        file.extend(encode_u32s([size_multiplier.to_bits(); 2]));
        file
    }
}

fn encode_counted_string(text: &str) -> Vec<u8> {
    [&encode_u32s([text.encode_utf16().count() as u32]), text.as_bytes()].concat()
}

fn encode_compressed_integer(value: i32) -> Vec<u8> {
    let group_count = (1..5).find(|count| value << (32 - 7 * count) >> (32 - 7 * count) == value);
    let groups = (0..group_count.unwrap_or(5)).rev();
    groups
        .map(|group| (value >> (7 * group)) as u8 & 0x7f | if group > 0 { 0x80 } else { 0 })
        .collect()
}
