//! Fuzzes the reader of ETW traces.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    fleetcap_analysis_fuzz::analyse_content("a.etl", data);
});
