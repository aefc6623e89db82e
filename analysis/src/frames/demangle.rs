//! Demangles the C++ and Rust symbols that a profiler left as they are in the binary.

use std::fmt::{self, Write};

use cpp_demangle::DemangleOptions;
use msvc_demangler::DemangleFlags;

use crate::model::MAX_NAME_BYTES;

/// Back references can make a name exponentially longer than its symbol.
#[derive(Default)]
struct BoundedName(String);

/// Returns `None` if `symbol` is not mangled.
pub(super) fn demangle_symbol(symbol: &str) -> Option<String> {
    if symbol.starts_with('?') {
        return demangle_msvc_symbol(symbol);
    }
    let mut name = BoundedName::default();
    if !symbol.trim_start_matches('_').starts_with(['Z', 'R']) || !symbol.starts_with('_') {
        return remove_rust_hash(symbol);
    }
    // Folded stacks can have an offset or an annotation after the symbol.
    let symbol = symbol.split('+').next()?.split("_[").next()?;
    // Rust's legacy mangling is a subset of C++'s, and ends with a hash.
    if let Ok(rust_name) = rustc_demangle::try_demangle(symbol) {
        write!(name, "{rust_name:#}").ok()?;
        return Some(name.0);
    }
    let (symbol, version) = symbol.split_at(symbol.find('@').unwrap_or(symbol.len()));
    let options = DemangleOptions::new().no_return_type();
    cpp_demangle::Symbol::new(symbol).ok()?.structured_demangle(&mut name, &options).ok()?;
    Some(name.0 + if version == "@plt" { version } else { "" })
}

fn demangle_msvc_symbol(symbol: &str) -> Option<String> {
    /// The demangler recurses, so this limits its depth.
    const MAX_SYMBOL_BYTES: usize = 512;
    (symbol.len() <= MAX_SYMBOL_BYTES).then_some(())?;
    msvc_demangler::demangle(symbol, DemangleFlags::NAME_ONLY).ok()
}

/// A C++ demangler leaves a Rust name's hash, which differs between builds, and its `$` escapes.
fn remove_rust_hash(name: &str) -> Option<String> {
    let (_, hash) = name.rsplit_once("::h")?;
    (hash.len() == 16 && hash.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(())?;
    let parts: String = name.split("::").map(|part| format!("{}{part}", part.len())).collect();
    Some(format!("{:#}", rustc_demangle::try_demangle(&format!("_ZN{parts}E")).ok()?))
}

impl Write for BoundedName {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0 += text;
        (self.0.len() <= MAX_NAME_BYTES).ok_or(fmt::Error)
    }
}
