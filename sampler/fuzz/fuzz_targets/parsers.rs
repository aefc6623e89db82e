//! Fuzzes the sampler's own parsers.
#![no_main]

#[path = "../../src/go_table.rs"]
mod go_table;
#[path = "../../src/symbols/kallsyms.rs"]
mod kallsyms;
#[path = "../../src/symbols/perf_map.rs"]
mod perf_map;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    perf_map::parse_entries(data).for_each(drop);
    for (start, (end, _)) in kallsyms::find_functions(data, &[0, 0x10, 0x21, 0x1000, u64::MAX]) {
        assert!(start < end);
    }
    let Some(table) = go_table::GoTable::parse(data, 0..data.len() as u64, 0) else { return };
    for address in [0, 1, 100, 0x1000, 0x1010, u32::MAX.into(), u64::MAX] {
        let is_go_code = table.contains_address(address);
        assert!(table.read_function_name(data, address).is_none() || is_go_code);
        table.read_source_path(data, address);
        table.read_frame_size(data, address);
    }
});
