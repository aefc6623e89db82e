//! Parses the function table (`pclntab`) of Go 1.18 and later, which stripping does not remove.
//!
//! Invariant: the table is untrusted. No offset in it causes a panic or an unbounded loop.

use std::ops::Range;

use object::ReadRef;

const MAGIC_NUMBERS: [u32; 2] = [0xffff_fff0, 0xffff_fff1];
const MAX_FUNCTION_COUNT: u64 = 4 << 20;
/// A function's value table is read up to this size.
const MAX_VALUE_TABLE_BYTES: u64 = 512;

// The offsets of fields in a function's record.
const NAME_FIELD: u64 = 4;
const FRAME_SIZE_FIELD: u64 = 16;
const FILE_FIELD: u64 = 20;
const COMPILATION_UNIT_FIELD: u64 = 32;

/// The offsets are file offsets. Each method's `data` is the file that `parse` read.
pub struct GoTable {
    text_start: u64,
    instruction_alignment: u64,
    names_offset: u64,
    units_offset: u64,
    paths_offset: u64,
    values_offset: u64,
    functions_offset: u64,
    end_offset: u64,
    /// Each function's offset from `text_start`, and that of its record from `functions_offset`.
    /// The last entry is the end of the code.
    functions: Vec<(u32, u32)>,
}

impl GoTable {
    /// `default_text_start` is used if the header lacks the start address of the Go code.
    pub fn parse<'a>(
        data: impl ReadRef<'a>,
        file_range: Range<u64>,
        default_text_start: u64,
    ) -> Option<Self> {
        let header = data.read_bytes_at(file_range.start, 72).ok()?;
        let (words, _) = header.as_chunks::<8>();
        let get_word = |index: usize| u64::from_le_bytes(words[index]);
        let get_offset = |index| file_range.start.checked_add(get_word(index));
        let (magic, pointer_size, function_count) = (get_word(0) as u32, header[7], get_word(1));
        if !MAGIC_NUMBERS.contains(&magic)
            || pointer_size != 8
            || function_count > MAX_FUNCTION_COUNT
        {
            return None;
        }
        let functions_offset = get_offset(8)?;
        let entries = data.read_bytes_at(functions_offset, (function_count + 1) * 8).ok()?;
        let entries = entries.as_chunks::<8>().0.iter().map(|entry| u64::from_le_bytes(*entry));
        Some(Self {
            text_start: if get_word(3) == 0 { default_text_start } else { get_word(3) },
            instruction_alignment: header[6].into(),
            names_offset: get_offset(4)?,
            units_offset: get_offset(5)?,
            paths_offset: get_offset(6)?,
            values_offset: get_offset(7)?,
            functions_offset,
            end_offset: file_range.end,
            functions: entries.map(|entry| (entry as u32, (entry >> 32) as u32)).collect(),
        })
    }

    pub fn contains_address(&self, address: u64) -> bool {
        self.find_function(address).is_some()
    }

    pub fn read_function_name<'a>(&self, data: impl ReadRef<'a>, address: u64) -> Option<String> {
        let (_, record_offset) = self.find_function(address)?;
        let name_offset = read_u32(data, record_offset.checked_add(NAME_FIELD)?)?;
        self.read_string(data, self.names_offset.checked_add(name_offset.into())?)
    }

    /// Returns the path of the file that defines the function at `address`.
    pub fn read_source_path<'a>(&self, data: impl ReadRef<'a>, address: u64) -> Option<String> {
        let (_, record_offset) = self.find_function(address)?;
        let file_index =
            u32::try_from(self.read_value(data, record_offset, FILE_FIELD, 0)?).ok()?;
        let first_index = read_u32(data, record_offset.checked_add(COMPILATION_UNIT_FIELD)?)?;
        let entry_offset = (u64::from(first_index) + u64::from(file_index)) * 4;
        let path_offset = read_u32(data, self.units_offset.checked_add(entry_offset)?)?;
        self.read_string(data, self.paths_offset.checked_add(path_offset.into())?)
    }

    /// Returns the number of bytes that the function has allocated on the stack at `address`.
    pub fn read_frame_size<'a>(&self, data: impl ReadRef<'a>, address: u64) -> Option<i64> {
        let (offset_in_function, record_offset) = self.find_function(address)?;
        self.read_value(data, record_offset, FRAME_SIZE_FIELD, offset_in_function)
    }

    fn read_string<'a>(&self, data: impl ReadRef<'a>, offset: u64) -> Option<String> {
        let bytes = data.read_bytes_at_until(offset..self.end_offset, 0).ok()?;
        Some(String::from_utf8_lossy(bytes).into_owned())
    }

    /// Looks up `offset_in_function` in the value table that `field` of a record refers to.
    fn read_value<'a>(
        &self,
        data: impl ReadRef<'a>,
        record_offset: u64,
        field: u64,
        offset_in_function: u64,
    ) -> Option<i64> {
        let field_offset = record_offset.checked_add(field)?;
        let table_offset = read_u32(data, field_offset).filter(|&offset| offset != 0)?;
        let start = self.values_offset.checked_add(table_offset.into())?;
        let size = self.end_offset.checked_sub(start)?.min(MAX_VALUE_TABLE_BYTES);
        let mut table = data.read_bytes_at(start, size).ok()?;
        // Each pair is a zigzag-encoded change of the value, and the length of code that has it.
        let (mut value, mut code_length) = (-1, 0);
        while code_length <= offset_in_function {
            let change = i64::from(read_varint(&mut table)?);
            if change == 0 && code_length > 0 {
                return None;
            }
            value += (change >> 1) ^ -(change & 1);
            code_length += u64::from(read_varint(&mut table)?) * self.instruction_alignment;
        }
        Some(value)
    }

    /// Returns the offset of `address` in its function, and the file offset of that one's record.
    fn find_function(&self, address: u64) -> Option<(u64, u64)> {
        let offset = u32::try_from(address.checked_sub(self.text_start)?).ok()?;
        let next_index = self.functions.partition_point(|&(start, _)| start <= offset);
        self.functions.get(next_index)?;
        let (start, record_offset) = self.functions[next_index.checked_sub(1)?];
        let record_offset = self.functions_offset.checked_add(record_offset.into())?;
        Some((offset.checked_sub(start)?.into(), record_offset))
    }
}

fn read_u32<'a>(data: impl ReadRef<'a>, offset: u64) -> Option<u32> {
    Some(u32::from_le_bytes(*data.read_bytes_at(offset, 4).ok()?.first_chunk()?))
}

fn read_varint(bytes: &mut &[u8]) -> Option<u32> {
    prost::decode_length_delimiter(bytes).ok()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    const TEXT_START: u64 = 0x1000;

    /// Builds a table with one function of 32 bytes, which has a frame of 24 bytes after 4 bytes.
    fn build_table() -> Vec<u8> {
        let header = [0x0801_0000_ffff_fff1, 1, 1, TEXT_START, 72, 80, 84, 92, 104];
        let function = [0, 16, 32, 0, /* the record: */ 0, 0, 0, 0, 1, 6, 0, 0, 0];
        [
            header.map(u64::to_le_bytes).as_flattened(),
            b"main.f\0\0",
            &[0; 4],
            b"main.go\0",
            &[0, 2, 4, 48, 28, 0, 2, 32, 0, 0, 0, 0],
            function.map(u32::to_le_bytes).as_flattened(),
        ]
        .concat()
    }

    fn look_up_address(data: &[u8], address: u64) -> Option<(String, String, i64)> {
        let table = GoTable::parse(data, 0..data.len() as u64, 0)?;
        let values = (
            table.read_function_name(data, address),
            table.read_source_path(data, address),
            table.read_frame_size(data, address),
        );
        Some((values.0?, values.1?, values.2?))
    }

    #[test]
    fn function_covers_only_its_own_addresses() {
        let results = [-1, 3, 4, 31, 32]
            .map(|offset| look_up_address(&build_table(), TEXT_START.wrapping_add_signed(offset)));
        let expect_size = |size| Some(("main.f".to_owned(), "main.go".to_owned(), size));
        assert_eq!(results, [None, expect_size(0), expect_size(24), expect_size(24), None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn corrupt_table_causes_no_panic(
            changes in vec((0..140usize, 1..9usize, prop_oneof![Just(255u8), any::<u8>()]), 1..4),
            address in TEXT_START..TEXT_START + 32,
        ) {
            let mut data = build_table();
            for (offset, length, value) in changes {
                data.iter_mut().skip(offset).take(length).for_each(|byte| *byte = value);
            }
            if let Some((name, path, _)) = look_up_address(&data, address) {
                prop_assert!(name.chars().count().max(path.chars().count()) < data.len());
            }
        }
    }
}
