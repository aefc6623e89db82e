//! Converts linker symbols to the names of the source code.

use cpp_demangle::DemangleOptions;

/// Omits hashes, parameter lists, symbol versions and the compiler's suffixes for clones.
pub fn demangle_name(symbol: &str) -> String {
    const CLONE_SUFFIXES: [&str; 7] =
        [".cold", ".constprop.", ".isra.", ".llvm.", ".localalias", ".lto_priv.", ".part."];
    let suffix_indexes = CLONE_SUFFIXES.iter().filter_map(|suffix| symbol.find(suffix));
    let end = suffix_indexes.chain(symbol.find('@')).min().filter(|&end| end > 0);
    let symbol = &symbol[..end.unwrap_or(symbol.len())];
    // Rust's legacy mangling is a subset of C++'s, and ends with a hash.
    if let Ok(name) = rustc_demangle::try_demangle(symbol) {
        return format!("{name:#}");
    }
    let options = DemangleOptions::new().no_params().no_return_type();
    let demangle_cpp =
        || cpp_demangle::Symbol::new(symbol).ok()?.demangle_with_options(&options).ok();
    // Without the prefix check, a C function named `f` would be parsed as the type `float`.
    symbol.starts_with("_Z").then(demangle_cpp).flatten().unwrap_or_else(|| symbol.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_are_demangled_to_source_names() {
        for (symbol, expected_name) in [
            ("f", "f"),
            ("memcpy@@GLIBC_2.14", "memcpy"),
            ("parse_row.isra.0.cold", "parse_row"),
            ("_ZN4shop4Cart8AddItemsEid.part.0", "shop::Cart::AddItems"),
            ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
            ("_RNvCs1234_7mycrate3foo", "mycrate::foo"),
        ] {
            assert_eq!(demangle_name(symbol), expected_name);
        }
    }
}
