//! Fuzzes the reader of `.gcdump` files, and the analysis of their heap graphs.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    fleetcap_analysis_fuzz::analyse_content("a.gcdump", data);
});
