//! Finds the PDB of an image, in the trace's archive or in the user's symbol directory.
//!
//! Invariant: a name from a trace selects only a file inside the symbol directory.

use std::{
    cell::Cell,
    fs::File,
    io::Read,
    path::{Component, Path},
};

use fleetcap_etl::Guid;
use rustc_hash::FxHashMap;

use super::pdb::SymbolTable;
use crate::read::archive::ZipReader;

const MAX_PDB_BYTES: u64 = 256 << 20;
/// Bounds the time for a trace that names one invalid PDB many times.
const MAX_TOTAL_PDB_BYTES: u64 = 2 << 30;
/// No further PDB is read after the tables have reached this size.
const MAX_TABLE_BYTES: usize = 256 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct PdbIdentity {
    pub file_name: String,
    pub guid: Guid,
    pub age: u32,
}

pub(super) struct SymbolStore<'a> {
    archive: Option<ZipReader>,
    directory: Option<&'a Path>,
    tables: FxHashMap<PdbIdentity, Option<SymbolTable>>,
    table_bytes: usize,
    /// What remains of `MAX_TOTAL_PDB_BYTES`.
    remaining_pdb_bytes: Cell<u64>,
}

impl<'a> SymbolStore<'a> {
    /// `trace_path` need not be an archive.
    pub fn new(trace_path: &Path, directory: Option<&'a Path>) -> Self {
        let archive = ZipReader::open(trace_path).ok().flatten();
        Self {
            archive,
            directory,
            tables: FxHashMap::default(),
            table_bytes: 0,
            remaining_pdb_bytes: Cell::new(MAX_TOTAL_PDB_BYTES),
        }
    }

    /// `offset` is relative to the image's base.
    pub fn find_function(&mut self, identity: &PdbIdentity, offset: u64) -> Option<String> {
        if !self.tables.contains_key(identity) {
            let table =
                (self.table_bytes < MAX_TABLE_BYTES).then(|| self.load_table(identity)).flatten();
            self.table_bytes += table.as_ref().map_or(0, SymbolTable::get_memory_size);
            self.tables.insert(identity.clone(), table);
        }
        self.tables[identity].as_ref()?.find_function(offset)
    }

    fn load_table(&mut self, identity: &PdbIdentity) -> Option<SymbolTable> {
        let PdbIdentity { file_name, guid, age } = identity;
        let is_file_name = matches!(
            Path::new(file_name).components().collect::<Vec<_>>()[..],
            [Component::Normal(_)]
        );
        is_file_name.then_some(())?;
        let parse_table = |file: &mut dyn Read| {
            let mut content = Vec::new();
            let result = file
                .take(MAX_PDB_BYTES.min(self.remaining_pdb_bytes.get()))
                .read_to_end(&mut content);
            self.remaining_pdb_bytes.update(|size| size - content.len() as u64);
            result.ok()?;
            SymbolTable::parse(content, *guid)
        };
        // This is the layout of a symbol server and of its cache.
        let version = format!("{:032X}{age:X}", guid.0);
        let entry_suffix = format!("{version}/{file_name}").to_lowercase();
        let archived_table = self.archive.as_mut().and_then(|archive| {
            let index =
                archive.entry_names.iter().position(|name| name.ends_with(&entry_suffix))?;
            archive.read_entry(index, parse_table).ok()?
        });
        archived_table.or_else(|| {
            let path = self.directory?.join(file_name);
            let versions = [version.to_lowercase(), version];
            let paths = versions.map(|version| path.join(version).join(file_name));
            let mut paths = paths.into_iter().chain([path]).filter(|path| path.is_file());
            paths.find_map(|path| parse_table(&mut File::open(path).ok()?))
        })
    }
}
