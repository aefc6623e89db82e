//! Reads the function names of a PDB file: a native one, or one that NGEN generated.

use std::{ffi::CStr, fmt, io};

use fleetcap_etl::Guid;
use pdb2::{FallibleIterator, PDB, PdbInternalSectionOffset, SourceSlice, SourceView, SymbolData};

const SECTION_ALIGNMENT: u32 = 0x1000;
const MAX_NAME_BYTES: usize = 128 << 20;

/// The functions of one image, sorted by address.
#[derive(Default)]
pub(super) struct SymbolTable {
    symbols: Vec<Symbol>,
    names: Vec<u8>,
}

struct Symbol {
    /// The offsets from the image's base.
    start: u32,
    end: u32,
    is_public: bool,
    name: std::ops::Range<usize>,
}

/// Refuses a stream that is larger than the file, which the default source would allocate.
struct BoundedSource(Vec<u8>);

#[derive(Debug)]
struct StreamBytes(Vec<u8>);

impl SymbolTable {
    /// Returns `None` if `content` is corrupt, or is not the PDB with `guid`.
    pub fn parse(content: Vec<u8>, guid: Guid) -> Option<Self> {
        let mut pdb = PDB::open(BoundedSource(content)).ok()?;
        (pdb.pdb_information().ok()?.guid.as_u128() == guid.0).then_some(())?;
        let sections = pdb.sections().ok()?.unwrap_or_default();
        let address_map = pdb.address_map().ok()?;
        // An NGEN PDB has no section headers, and the library does not align those that it infers.
        let has_headers = sections.iter().any(|section| section.name != [0; 8]);
        let mut next_start = SECTION_ALIGNMENT;
        let inferred_ranges = sections.iter().map(|section| {
            let (start, end) = (next_start, next_start.checked_add(section.virtual_size)?);
            next_start = end.checked_next_multiple_of(SECTION_ALIGNMENT)?;
            Some((start, end))
        });
        let inferred_ranges: Vec<_> = inferred_ranges.map_while(|range| range).collect();
        // Returns the address and the end of its section.
        let locate = |offset: PdbInternalSectionOffset| match has_headers {
            true => {
                let start = offset.to_rva(&address_map)?.0;
                let ends = sections
                    .iter()
                    .map(|section| section.virtual_address.saturating_add(section.virtual_size));
                Some((start, ends.filter(|&end| end > start).min()?))
            }
            false => {
                let (start, end) =
                    inferred_ranges.get(usize::from(offset.section).checked_sub(1)?)?;
                Some((start.checked_add(offset.offset)?, *end))
            }
        };

        let mut table = Self::default();
        table.add_symbols(pdb.global_symbols().ok()?.iter(), locate);
        let debug_information = pdb.debug_information().ok()?;
        let mut modules = debug_information.modules().ok()?;
        let mut read_streams = rustc_hash::FxHashSet::default();
        while let Ok(Some(module)) = modules.next() {
            if read_streams.insert(module.info().stream.0)
                && let Ok(Some(information)) = pdb.module_info(&module)
                && let Ok(symbols) = information.symbols()
            {
                table.add_symbols(symbols, locate);
            }
        }
        // A procedure has a size and a plain name, so it takes precedence over its public symbol.
        table
            .symbols
            .sort_unstable_by_key(|symbol| (symbol.start, symbol.is_public, symbol.name.start));
        table.symbols.dedup_by_key(|symbol| symbol.start);
        Some(table)
    }

    fn add_symbols(
        &mut self,
        mut symbols: pdb2::SymbolIter,
        locate: impl Fn(PdbInternalSectionOffset) -> Option<(u32, u32)>,
    ) {
        const PUBLIC_KIND: u16 = 0x110e;
        // S_LPROC32, S_GPROC32, S_LPROC32_ID and S_GPROC32_ID.
        const PROCEDURE_KINDS: [u16; 4] = [0x110f, 0x1110, 0x1146, 0x1147];
        while self.names.len() < MAX_NAME_BYTES
            && let Ok(Some(symbol)) = symbols.next()
        {
            let (offset, size, name) = if symbol.raw_kind() == PUBLIC_KIND
                && let Some((offset, name)) = parse_public_symbol(symbol.raw_bytes())
            {
                (offset, None, name)
            } else if PROCEDURE_KINDS.contains(&symbol.raw_kind())
                && let Ok(SymbolData::Procedure(procedure)) = symbol.parse()
            {
                (procedure.offset, Some(procedure.len), procedure.name.as_bytes())
            } else {
                continue;
            };
            let Some((start, section_end)) = locate(offset) else { continue };
            let name_start = self.names.len();
            self.names.extend_from_slice(name);
            self.symbols.push(Symbol {
                start,
                end: size.map_or(section_end, |size| start.saturating_add(size)),
                is_public: size.is_none(),
                name: name_start..self.names.len(),
            });
        }
    }

    /// `offset` is relative to the image's base.
    pub fn find_function(&self, offset: u64) -> Option<String> {
        let end = self.symbols.partition_point(|symbol| u64::from(symbol.start) <= offset);
        let symbol = self.symbols[..end].last().filter(|symbol| offset < symbol.end.into())?;
        let name = &*String::from_utf8_lossy(&self.names[symbol.name.clone()]);
        // NGEN writes `[COLD] Type.Method(Int32){shared}`, and method events have `Type.Method`.
        let name = name.strip_prefix("[COLD] ").unwrap_or(name);
        let is_managed = symbol.is_public && !name.contains("::");
        Some(name.split_once('(').filter(|_| is_managed).map_or(name, |(name, _)| name).to_owned())
    }

    pub fn get_memory_size(&self) -> usize {
        size_of_val(&self.symbols[..]) + self.names.len()
    }
}

/// Parses an `S_PUB32` record. An NGEN PDB has one for each method, and the library's parser is slow.
fn parse_public_symbol(record: &[u8]) -> Option<(PdbInternalSectionOffset, &[u8])> {
    let (offset, rest) = record.get(6..)?.split_first_chunk()?;
    let (section, name) = rest.split_first_chunk()?;
    let offset =
        PdbInternalSectionOffset::new(u16::from_le_bytes(*section), u32::from_le_bytes(*offset));
    Some((offset, CStr::from_bytes_until_nul(name).ok()?.to_bytes()))
}

impl<'s> pdb2::Source<'s> for BoundedSource {
    fn view(
        &mut self,
        slices: &[SourceSlice],
    ) -> io::Result<Box<dyn SourceView<'s> + Send + Sync>> {
        let size = slices.iter().map(|slice| slice.size).fold(0, usize::saturating_add);
        let mut bytes = Vec::with_capacity(size.min(self.0.len()));
        for slice in slices {
            let rest = self.0.get(slice.offset as usize..).filter(|_| bytes.len() < self.0.len());
            bytes.extend(
                rest.and_then(|rest| rest.get(..slice.size)).ok_or(io::ErrorKind::UnexpectedEof)?,
            );
        }
        Ok(Box::new(StreamBytes(bytes)))
    }
}

impl fmt::Debug for BoundedSource {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "PDB of {} bytes", self.0.len())
    }
}

impl SourceView<'_> for StreamBytes {
    fn as_slice(&self) -> &[u8] {
        &self.0
    }
}
