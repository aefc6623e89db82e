//! Parses a perf map, in which a runtime lists its JIT code: `START SIZE NAME`, in hexadecimal.
//!
//! Invariant: the file is untrusted. Memory and time are bounded, and invalid lines are skipped.

use std::io::{BufRead, BufReader, Read};

const MAX_FILE_BYTES: u64 = 512 << 20;
const MAX_LINE_BYTES: u64 = 4096;

/// Yields the address, size and name of each entry.
pub fn parse_entries(file: impl Read) -> impl Iterator<Item = (u64, u64, String)> {
    let mut reader = BufReader::new(file.take(MAX_FILE_BYTES));
    let read_line = move || {
        let mut line = Vec::new();
        (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).ok()?;
        if *line.last()? != b'\n' {
            reader.skip_until(b'\n').ok()?;
        }
        Some(line)
    };
    std::iter::from_fn(read_line).filter_map(|line| parse_line(&String::from_utf8_lossy(&line)))
}

fn parse_line(line: &str) -> Option<(u64, u64, String)> {
    let mut fields = line.trim_end().splitn(3, ' ');
    let mut parse_number = || u64::from_str_radix(fields.next()?.trim_start_matches("0x"), 16).ok();
    Some((parse_number()?, parse_number()?, fields.next()?.to_owned()))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn entry_is_parsed_after_any_bytes(
            prefix in vec(any::<u8>(), 0..100),
            line_length in 0..10_000usize,
            entry in (any::<u64>(), any::<u64>(), "[!-~]([ -~]{0,40}[!-~])?"),
        ) {
            let (address, size, name) = &entry;
            let lines = format!("{}\n{address:x} {size:x} {name}\n", "x".repeat(line_length));
            prop_assert_eq!(parse_entries(prefix.as_slice().chain(lines.as_bytes())).last(), Some(entry));
        }
    }
}
