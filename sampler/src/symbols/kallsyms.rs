//! Parses `/proc/kallsyms`.

use std::io::BufRead;

/// Returns the functions that contain `addresses`. A function ends at the next symbol, and the
/// symbols of modules are not sorted.
pub fn find_functions(mut kallsyms: impl BufRead, addresses: &[u64]) -> Vec<(u64, (u64, String))> {
    // Entry `i` describes the symbols above `addresses[i - 1]`, up to `addresses[i]`.
    let mut lowest_starts = vec![u64::MAX; addresses.len() + 1];
    let mut highest_symbols = vec![(0, String::new()); addresses.len() + 1];
    let mut line = String::new();
    while kallsyms.read_line(&mut line).is_ok_and(|length| length > 0) {
        let mut fields = line.split_ascii_whitespace();
        if let (Some(start), Some(name)) = (fields.next(), fields.nth(1))
            && let Ok(start @ 1..) = u64::from_str_radix(start, 16)
        {
            let index = addresses.partition_point(|&address| address < start);
            lowest_starts[index] = lowest_starts[index].min(start);
            let (highest_start, highest_name) = &mut highest_symbols[index];
            if start > *highest_start {
                *highest_start = start;
                name.clone_into(highest_name);
            }
        }
        line.clear();
    }
    let symbols = highest_symbols.iter().enumerate().take(addresses.len());
    symbols
        .filter(|(_, (start, _))| *start != 0)
        .filter_map(|(index, (start, name))| {
            let end = lowest_starts[index + 1..].iter().find(|&&start| start != u64::MAX)?;
            Some((*start, (*end, name.clone())))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn function_ends_at_next_symbol_in_address_order() {
        let kallsyms =
            "10 T first\n20 t second.isra.0\n90 t last\t[a]\n40 t unsorted\t[b]\n0 A zero\n";
        let functions = find_functions(kallsyms.as_bytes(), &[0x5, 0x20, 0x21, 0x50, 0x95]);
        assert_eq!(
            functions,
            [(0x20, (0x40, "second.isra.0".into())), (0x40, (0x90, "unsorted".into()))]
        );
    }
}
