//! Names kernel addresses from `/proc/kallsyms`.

use std::{collections::BTreeMap, fs::File, io::BufReader, sync::Mutex};

use super::{Symbol, demangle::demangle_name, kallsyms::find_functions};

/// The end address and demangled name of each function found so far, by start address. Generating
/// `/proc/kallsyms` costs tens of milliseconds, and keeping all of it costs megabytes.
static KNOWN_FUNCTIONS: Mutex<BTreeMap<u64, (u64, String)>> = Mutex::new(BTreeMap::new());

/// Returns the symbol of each of `addresses`, which are sorted. There are none if
/// `kernel.kptr_restrict` hides the addresses from this process.
pub fn find_symbols(addresses: &[u64]) -> Vec<Option<Symbol>> {
    let mut functions = KNOWN_FUNCTIONS.lock().expect("no thread panics with the lock");
    let find_symbol = |functions: &BTreeMap<u64, (u64, String)>, address: u64| {
        let (_, (end, name)) = functions.range(..=address).next_back()?;
        (address < *end).then(|| Symbol { name: name.clone(), source_path: None })
    };
    if addresses.iter().any(|&address| find_symbol(&functions, address).is_none())
        && let Ok(file) = File::open("/proc/kallsyms")
    {
        let found = find_functions(BufReader::new(file), addresses).into_iter();
        functions.extend(found.map(|(start, (end, name))| (start, (end, demangle_name(&name)))));
    }
    addresses.iter().map(|&address| find_symbol(&functions, address)).collect()
}
