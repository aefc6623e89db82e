//! Fuzzes the reader of speedscope files.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    fleetcap_analysis_fuzz::analyse_content("a.speedscope.json", data);
});
