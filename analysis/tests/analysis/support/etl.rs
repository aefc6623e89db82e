//! Writes `.etl` and PDB files from the descriptions of their formats.

use std::collections::BTreeMap;

use super::trace::{BOOT_MS, encode_u32s, encode_u64s, encode_utf16};

pub const CLR: u128 = 0xe13c0d23_ccbc_4e12_931b_d9cc2eee27e4;
pub const CLR_RUNDOWN: u128 = 0xa669021c_c450_4609_a035_5af59af4df18;
const IMAGE_IDENTITY: u128 = 0xb3e675d7_2554_4f18_830b_2762732560de;
const PERFVIEW: u128 = 0xa8a71ac1_040f_54a2_07ca_00a89b5ab761;
const TICKS_PER_MS: u64 = 10_000;

/// Set the public fields, then write events. Each event advances the clock by one tick.
pub struct EtlWriter {
    pub ticks: u64,
    pub processor: u16,
    pub pid: u32,
    pub thread: u32,
    pub lost_event_count: u32,
    pub pointer_size: usize,
    pub buffer_size: usize,
    /// By processor, the events of each buffer.
    buffers: BTreeMap<u16, Vec<Vec<u8>>>,
}

impl EtlWriter {
    pub fn new(pointer_size: usize) -> Self {
        let buffers = BTreeMap::new();
        Self {
            ticks: 1,
            processor: 0,
            pid: 0,
            thread: 0,
            lost_event_count: 0,
            pointer_size,
            buffer_size: 2048,
            buffers,
        }
    }

    pub fn advance_clock(&mut self, ms: u64) {
        self.ticks += ms * TICKS_PER_MS;
    }

    /// A kernel address has its top bit set, at either pointer size.
    pub fn encode_pointers(&self, addresses: &[u64]) -> Vec<u8> {
        addresses
            .iter()
            .flat_map(|address| address.to_le_bytes().into_iter().take(self.pointer_size))
            .collect()
    }

    fn get_header_kind(&self, kinds: [u8; 2]) -> [u8; 2] {
        [kinds[usize::from(self.pointer_size == 8)], 0xc0]
    }

    /// Uses the layout without ids. Returns the event's timestamp.
    pub fn write_kernel_event(&mut self, group: u8, opcode: u8, payload: &[u8]) -> u64 {
        let size = (16 + payload.len() as u16).to_le_bytes();
        let header = [[4, 0], self.get_header_kind([0x10, 0x11]), size, [opcode, group]].concat();
        self.write_event([&header, &encode_u64s([self.ticks]), payload].concat())
    }

    pub fn write_classic_event(&mut self, guid: u128, opcode: u8, payload: &[u8]) {
        let size = (48 + payload.len() as u16).to_le_bytes();
        let header = [size, self.get_header_kind([0x0a, 0x14]), [opcode, 0], [1, 0]].concat();
        self.write_event([&header, &self.encode_identity(guid), &[0; 8][..], payload].concat());
    }

    /// A `stack` that is not empty becomes an extended item.
    pub fn write_manifest_event(&mut self, guid: u128, id: u16, stack: &[u64], payload: &[u8]) {
        let mut body = Vec::new();
        if !stack.is_empty() {
            let data = [vec![0; 8], self.encode_pointers(stack)].concat();
            let item_type = if self.pointer_size == 4 { 5 } else { 6 };
            body = [[0, item_type, 0, data.len() as u16].map(u16::to_le_bytes).concat(), data]
                .concat();
            body.resize(body.len().next_multiple_of(8), 0);
        }
        body.extend(payload);
        let size = (80 + body.len() as u16).to_le_bytes();
        let header =
            [size, self.get_header_kind([0x12, 0x13]), [u8::from(!stack.is_empty()), 0], [0, 0]];
        let descriptor = [&id.to_le_bytes()[..], &[2], &[0; 37]].concat();
        self.write_event([header.concat(), self.encode_identity(guid), descriptor, body].concat());
    }

    fn encode_identity(&self, guid: u128) -> Vec<u8> {
        [encode_u32s([self.thread, self.pid]), encode_u64s([self.ticks]), encode_guid(guid)]
            .concat()
    }

    fn write_event(&mut self, mut event: Vec<u8>) -> u64 {
        event.resize(event.len().next_multiple_of(8), 0);
        let buffers = self.buffers.entry(self.processor).or_default();
        match buffers.last_mut().filter(|buffer| buffer.len() + event.len() <= self.buffer_size) {
            Some(buffer) => buffer.extend(event),
            None => buffers.push(event),
        }
        self.ticks += 1;
        self.ticks - 1
    }

    /// `opcode` is 1 for a start, and 3 or 4 for the opening or closing rundown.
    pub fn write_process(&mut self, opcode: u8, name: &str, command_line: &str) {
        let sid =
            [self.encode_pointers(&[1, 0]), vec![1, 2, 0, 0, 0, 0, 0, 5], vec![0; 8]].concat();
        let (pointer, ids) = (self.encode_pointers(&[0]), encode_u32s([self.pid, 0, 0, 0]));
        let names = [name.as_bytes(), &[0], &encode_utf16(command_line)].concat();
        self.write_kernel_event(
            3,
            opcode,
            &[pointer.clone(), ids, pointer, vec![0; 4], sid, names].concat(),
        );
    }

    pub fn write_thread(&mut self, opcode: u8) {
        self.write_kernel_event(5, opcode, &encode_u32s([self.pid, self.thread]));
    }

    /// The image has 1 MB. `opcode` is 10 for a load, 2 for an unload, and 4 for the rundown.
    pub fn write_image(&mut self, opcode: u8, base: u64, name: &str, pdb: Option<(&str, u128)>) {
        if let Some((pdb_name, guid)) = pdb {
            let identity = [
                self.encode_pointers(&[base]),
                encode_u32s([self.pid]),
                encode_guid(guid),
                encode_u32s([1]),
            ];
            self.write_classic_event(
                IMAGE_IDENTITY,
                36,
                &[&identity.concat(), pdb_name.as_bytes(), &[0]].concat(),
            );
        }
        let path = encode_utf16(&format!(r"\Device\HarddiskVolume2\{name}"));
        let fields = [
            self.encode_pointers(&[base, 1 << 20]),
            encode_u32s([self.pid]),
            vec![0; 28 + self.pointer_size],
            path,
        ];
        self.write_kernel_event(0x14, opcode, &fields.concat());
    }

    /// Writes the rundown of a method of 256 bytes.
    pub fn write_method(&mut self, address: u64, name: &str) {
        let (class, method) = name.rsplit_once('.').unwrap();
        let fields = [
            encode_u64s([0, 0, address]),
            encode_u32s([256, 0, 0]),
            encode_utf16(class),
            encode_utf16(method),
        ];
        self.write_manifest_event(CLR_RUNDOWN, 144, &[], &fields.concat());
    }

    pub fn write_perfview_mark(&mut self, text: &str) {
        self.write_manifest_event(PERFVIEW, 1, &[], &encode_utf16(text));
    }

    pub fn write_kernel_mark(&mut self, text: &str) {
        self.write_kernel_event(0x0f, 34, &[text.as_bytes(), &[0]].concat());
    }

    pub fn write_sample(&mut self, address: u64) -> u64 {
        let payload = [self.encode_pointers(&[address]), encode_u32s([self.thread, 1])];
        self.write_kernel_event(0x0f, 46, &payload.concat())
    }

    /// `opcode` is 32 for frames, with the leaf first, and 37 or 38 for a kernel or user key.
    pub fn write_stack(&mut self, opcode: u8, event_ticks: u64, values: &[u64]) {
        let ids = [encode_u64s([event_ticks]), encode_u32s([self.pid, self.thread])];
        self.write_kernel_event(
            0x18,
            opcode,
            &[ids.concat(), self.encode_pointers(values)].concat(),
        );
    }

    pub fn write_key_definition(&mut self, key: u64, frames: &[u64]) {
        self.write_kernel_event(0x18, 35, &self.encode_pointers(&[&[key], frames].concat()));
    }

    /// Makes `new_thread` the current thread. The old one waits, or is only preempted.
    pub fn write_context_switch(&mut self, new_thread: u32, is_waiting: bool) -> u64 {
        let ids = encode_u32s([new_thread, std::mem::replace(&mut self.thread, new_thread)]);
        let states = [0, 0, 0, 0, 0, 0, if is_waiting { 5 } else { 1 }, 0];
        self.write_kernel_event(5, 36, &[&ids[..], &states].concat())
    }

    /// The buffers are written in reverse order, so a reader must sort them.
    pub fn finish(self, is_compressed: bool) -> Vec<u8> {
        let buffer_count = self.buffers.values().map(Vec::len).sum::<usize>() as u32 + 1;
        let mut session = vec![0; 36];
        session.extend(encode_u32s([
            buffer_count,
            0,
            self.pointer_size as u32,
            self.lost_event_count,
        ]));
        session.resize(240 + 2 * self.pointer_size, 0);
        let start_time = (BOOT_MS as u64 + 11_644_473_600_000) * 10_000;
        session
            .extend([encode_u64s([TICKS_PER_MS * 1000, start_time]), encode_u32s([1, 0])].concat());
        let size = (32 + session.len() as u16).to_le_bytes();
        let header = [[2, 0], self.get_header_kind([1, 2]), size, [0, 0]].concat();
        let mut file = encode_buffer(0, &[header, vec![0; 24], session].concat(), false);
        for (&processor, buffers) in self.buffers.iter().rev() {
            file.extend(
                buffers
                    .iter()
                    .rev()
                    .flat_map(|events| encode_buffer(processor, events, is_compressed)),
            );
        }
        file
    }
}

fn encode_buffer(processor: u16, events: &[u8], is_compressed: bool) -> Vec<u8> {
    let body = if is_compressed { compress_xpress(events) } else { [events, &[0xff; 16]].concat() };
    let mut header = encode_u32s([72 + body.len() as u32]);
    header.resize(40, 0);
    let flags = if is_compressed { 0x60 } else { 0x20 };
    header.extend(encode_u32s([processor.into(), 0, 72 + events.len() as u32, flags, 0, 0, 0, 0]));
    [header, body].concat()
}

/// Implements the plain LZ77 encoder of MS-XCA, section 2.3, with a greedy search.
pub fn compress_xpress(input: &[u8]) -> Vec<u8> {
    let (mut output, mut flag_offset, mut flags, mut flag_count) = (vec![0; 4], 0, 0_u64, 0);
    let (mut position, mut nibble_offset) = (0, None::<usize>);
    let mut last_positions = vec![None::<usize>; 4093];
    while position < input.len() {
        let source = input.get(position..position + 3).and_then(|key| {
            let hash = u32::from_le_bytes([key[0], key[1], key[2], 0]) % 4093;
            let source = last_positions[hash as usize].replace(position)?;
            input[source..].starts_with(key).then_some(source)
        });
        flags <<= 1;
        if let Some(source) = source.filter(|source| position - source <= 8192) {
            let length =
                input[position..].iter().zip(&input[source..]).take_while(|(a, b)| a == b).count();
            let extra = length - 3;
            output.extend((((position - source - 1) << 3 | extra.min(7)) as u16).to_le_bytes());
            if extra >= 7 {
                let nibble = (extra - 7).min(15) as u8;
                match nibble_offset.take() {
                    Some(offset) => output[offset] |= nibble << 4,
                    None => {
                        nibble_offset = Some(output.len());
                        output.push(nibble);
                    }
                }
            }
            match extra {
                ..22 => {}
                22..277 => output.push((extra - 22) as u8),
                277..65536 => output.extend([255, extra as u8, (extra >> 8) as u8]),
                _ => output.extend([vec![255, 0, 0], encode_u32s([extra as u32])].concat()),
            }
            (flags, position) = (flags | 1, position + length);
        } else {
            output.push(input[position]);
            position += 1;
        }
        flag_count += 1;
        if flag_count == 32 {
            output[flag_offset..][..4].copy_from_slice(&(flags as u32).to_le_bytes());
            (flag_offset, flag_count) = (output.len(), 0);
            output.extend([0; 4]);
        }
    }
    let last_flags = ((flags + 1) << (32 - flag_count)).wrapping_sub(1) as u32;
    output[flag_offset..][..4].copy_from_slice(&last_flags.to_le_bytes());
    output
}

fn encode_guid(guid: u128) -> Vec<u8> {
    let fields = [(guid >> 96) as u32, (guid >> 80) as u16 as u32 | ((guid >> 64) as u32) << 16];
    [&encode_u32s(fields)[..], &(guid as u64).to_be_bytes()].concat()
}

/// Writes a PDB as NGEN does, without section headers. Its sections have 0x1234 and 0x2000 bytes,
/// so the second one starts at 0x3000. `symbols` has offsets into that one.
pub fn encode_pdb(guid: u128, symbols: &[(u32, &str)]) -> Vec<u8> {
    const PAGE_BYTES: usize = 512;
    let encode_u16s =
        |values: &[u16]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
    let information = [encode_u32s([20000404, 0, 1]), encode_guid(guid), vec![0; 24]].concat();
    let encode_section =
        |size| [encode_u16s(&[0x10d, 0, 0, 1, 0xffff, 0xffff]), encode_u32s([0, size])].concat();
    let section_map =
        [encode_u16s(&[2, 2]), encode_section(0x1234), encode_section(0x2000)].concat();
    let debug_information = [
        encode_u32s([u32::MAX, 19990903, 1]),
        encode_u16s(&[0xffff, 0, 0xffff, 0, 4, 0]),
        encode_u32s([0, 0, section_map.len() as u32, 0, 0, 0, 22, 0, 0, 0]),
        section_map,
        vec![0xff; 22],
    ];
    let records = symbols.iter().flat_map(|&(offset, name)| {
        let mut record =
            [encode_u16s(&[0x110e]), encode_u32s([2, offset]), encode_u16s(&[2]), name.into()]
                .concat();
        record.resize((record.len() + 3).next_multiple_of(4) - 2, 0);
        [encode_u16s(&[record.len() as u16]), record].concat()
    });
    let streams = [vec![], information, vec![], debug_information.concat(), records.collect()];

    let mut file = vec![0; 3 * PAGE_BYTES];
    let mut append_pages = |content: &[u8]| {
        let first_page = file.len() / PAGE_BYTES;
        file.extend(content);
        file.resize(file.len().next_multiple_of(PAGE_BYTES), 0);
        (first_page..file.len() / PAGE_BYTES)
            .flat_map(|page| encode_u32s([page as u32]))
            .collect::<Vec<_>>()
    };
    let mut directory = encode_u32s([streams.len() as u32]);
    directory.extend(streams.iter().flat_map(|stream| encode_u32s([stream.len() as u32])));
    directory.extend(streams.iter().flat_map(|stream| append_pages(stream)));
    let directory_pages = append_pages(&directory);
    let page_list = append_pages(&directory_pages);
    let sizes = encode_u32s([
        PAGE_BYTES as u32,
        1,
        (file.len() / PAGE_BYTES) as u32,
        directory.len() as u32,
        0,
    ]);
    let header = [b"Microsoft C/C++ MSF 7.00\r\n\x1aDS\0\0\0".to_vec(), sizes, page_list].concat();
    file[..header.len()].copy_from_slice(&header);
    file.resize(file.len().max(4096), 0);
    file
}
