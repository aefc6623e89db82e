//! Fuzzes the parsing of a PDB file, and the look-up of its functions.
#![no_main]

#[allow(dead_code)]
#[path = "../../src/read/etl/pdb.rs"]
mod pdb;

/// The GUID of the seed. A PDB with another one is rejected early.
const GUID: fleetcap_etl::Guid = fleetcap_etl::Guid(0x0123_4567_89ab_cdef_0011_2233_4455_6677);

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some(table) = pdb::SymbolTable::parse(data.to_vec(), GUID) else { return };
    for offset in [0, 0x1000, 0x3000, 0x3010, 0x3020, u32::MAX.into(), u64::MAX] {
        table.find_function(offset);
    }
});
