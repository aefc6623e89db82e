//! Fuzzes the Xpress decoder, whose output for a lower limit must be a prefix of that for a higher one.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [short_output, long_output] = [data.len(), 1 << 16].map(|size| {
        let mut output = Vec::new();
        fleetcap_etl::decompress_xpress(data, size.min(1 << 16), &mut output);
        assert!(output.len() <= size);
        output
    });
    assert!(long_output.starts_with(&short_output));
});
