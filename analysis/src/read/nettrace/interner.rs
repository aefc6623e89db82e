//! Assigns integer ids to byte strings, so that stacks and type names are decoded once, at the end.

use std::hash::BuildHasher;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

/// Id 0 is the empty string.
pub(in crate::read) struct Interner {
    /// Each id has its hash, so that growing the table reads no string.
    ids: HashTable<(u32, u64)>,
    /// The string with id `n` is `bytes[offsets[n]..offsets[n + 1]]`.
    offsets: Vec<usize>,
    bytes: Vec<u8>,
    pub memory_size: usize,
}

impl Interner {
    pub fn intern(&mut self, value: &[u8]) -> u32 {
        let hash = FxBuildHasher.hash_one(value);
        if let Some(&(id, _)) = self.ids.find(hash, |&(id, _)| self.get(id) == value) {
            return id;
        }
        let id = self.offsets.len() as u32 - 1;
        self.memory_size += value.len() + 96;
        self.ids.insert_unique(hash, (id, hash), |&(_, hash)| hash);
        self.bytes.extend_from_slice(value);
        self.offsets.push(self.bytes.len());
        id
    }

    #[inline]
    pub fn get(&self, id: u32) -> &[u8] {
        &self.bytes[self.offsets[id as usize]..self.offsets[id as usize + 1]]
    }
}

impl Default for Interner {
    fn default() -> Self {
        let mut interner =
            Self { ids: HashTable::new(), offsets: vec![0], bytes: Vec::new(), memory_size: 0 };
        interner.intern(&[]);
        interner
    }
}
