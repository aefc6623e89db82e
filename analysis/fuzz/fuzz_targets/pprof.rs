//! Fuzzes the reader of pprof files.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    fleetcap_analysis_fuzz::analyse_content("a.pprof", data);
});
