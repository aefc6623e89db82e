//! The executable mappings of one process.
//!
//! Invariant: mappings do not overlap. The kernel reports no `munmap`, so a mapping remains until
//! another replaces it.

use std::{collections::BTreeMap, io, ops::Range};

use procfs_core::process::MMapPath;

use crate::{
    module::{ModuleCache, ModuleRef, ModuleSource, VDSO_PATH},
    proc_files,
};

#[derive(Clone)]
pub struct Mapping {
    pub range: Range<u64>,
    /// The file offset of `range.start`.
    pub file_offset: u64,
    pub module: ModuleRef,
}

impl Mapping {
    pub fn get_file_offset(&self, address: u64) -> u64 {
        self.file_offset.wrapping_add(address - self.range.start)
    }
}

/// The keys are start addresses.
#[derive(Clone, Default)]
pub struct AddressSpace(BTreeMap<u64, Mapping>);

impl AddressSpace {
    pub fn read(pid: u32, modules: &mut ModuleCache) -> io::Result<Self> {
        let mut address_space = Self::default();
        for map in proc_files::read_executable_mappings(pid)? {
            let path = match &map.pathname {
                MMapPath::Path(path) => path.to_str().unwrap_or_default(),
                MMapPath::Vdso => VDSO_PATH,
                _ => "",
            };
            let device = (map.dev.0.cast_unsigned(), map.dev.1.cast_unsigned());
            address_space.insert_mapping(Mapping {
                range: map.address.0..map.address.1,
                file_offset: map.offset,
                module: modules.intern_module(ModuleSource::from_mapping(path, device, map.inode)),
            });
        }
        Ok(address_space)
    }

    /// Inserts `mapping`, and keeps the parts of older mappings that it does not cover.
    pub fn insert_mapping(&mut self, mapping: Mapping) {
        let Range { start, end } = mapping.range;
        let overlapping = self.0.range(..end).rev().take_while(|(_, old)| old.range.end > start);
        for old in overlapping.map(|(_, old)| old.clone()).collect::<Vec<_>>() {
            self.0.remove(&old.range.start);
            if old.range.end > end {
                let (range, file_offset) = (end..old.range.end, old.get_file_offset(end));
                self.0.insert(end, Mapping { range, file_offset, module: old.module.clone() });
            }
            if old.range.start < start {
                self.0.insert(old.range.start, Mapping { range: old.range.start..start, ..old });
            }
        }
        self.0.insert(start, mapping);
    }

    pub fn find_mapping(&self, address: u64) -> Option<&Mapping> {
        let (_, mapping) = self.0.range(..=address).next_back()?;
        mapping.range.contains(&address).then_some(mapping)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn address_resolves_through_latest_mapping_that_covers_it(
            mappings in vec((0..40u64, 1..20u64, 0..1000u64), 0..12),
        ) {
            let module = ModuleCache::default().intern_module(ModuleSource::Anonymous);
            let mut address_space = AddressSpace::default();
            let mut expected_offsets = [None; 60];
            for (start, length, file_offset) in mappings {
                let (range, module) = (start..start + length, module.clone());
                for address in range.clone() {
                    expected_offsets[address as usize] = Some(file_offset + address - start);
                }
                address_space.insert_mapping(Mapping { range, file_offset, module });
            }
            for (address, expected_offset) in (0..).zip(expected_offsets) {
                let mapping = address_space.find_mapping(address);
                let offset = mapping.map(|mapping| mapping.get_file_offset(address));
                prop_assert_eq!(offset, expected_offset);
            }
        }
    }
}
