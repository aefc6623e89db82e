//! Fuzzes the reader of zip and gzip files, and the identification of their content.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    fleetcap_analysis_fuzz::analyse_content("a.zip", data);
});
