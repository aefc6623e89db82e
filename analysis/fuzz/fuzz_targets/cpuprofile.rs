//! Fuzzes the reader of V8 CPU profiles.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    fleetcap_analysis_fuzz::analyse_content("a.cpuprofile", data);
});
