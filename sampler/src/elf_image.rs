//! An open ELF file, with what is needed to unwind through it. Symbols are not kept in memory.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use framehop::ExplicitModuleSectionInfo;
use object::{
    LittleEndian, Object, ObjectSection, ObjectSegment, ReadRef, elf::ELFMAG, read::elf::ElfFile64,
};

use crate::{file_range::FileRange, go_table::GoTable};

/// The limit for all loaded images. Beyond it, an image is unwound by frame pointers.
const MAX_UNWIND_BYTES: u64 = 256 << 20;
static UNWIND_BYTES: AtomicU64 = AtomicU64::new(0);

pub type ElfFile<'a, R> = ElfFile64<'a, LittleEndian, R>;

pub struct ElfImage {
    pub file: FileRange,
    pub build_id: Vec<u8>,
    /// The executable segments.
    segments: Vec<Segment>,
    /// Takes the addresses that the file states, so that all processes can share it.
    pub unwind_info: framehop::Module<Vec<u8>>,
    pub go_table: Option<GoTable>,
    _reservation: Option<MemoryReservation>,
}

/// A share of `MAX_UNWIND_BYTES`, which is returned on drop.
struct MemoryReservation(u64);

impl MemoryReservation {
    fn reserve_bytes(size: u64) -> Option<Self> {
        let add_size = |used: u64| used.checked_add(size).filter(|&sum| sum <= MAX_UNWIND_BYTES);
        UNWIND_BYTES.try_update(Ordering::Relaxed, Ordering::Relaxed, add_size).ok()?;
        Some(Self(size))
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        UNWIND_BYTES.fetch_sub(self.0, Ordering::Relaxed);
    }
}

pub struct Segment {
    pub addresses: Range<u64>,
    pub file_offset: u64,
}

impl ElfImage {
    /// Returns `None` if `file` is in another format, as a .NET assembly is.
    pub fn parse(file: FileRange) -> object::Result<Option<Self>> {
        if file.read_bytes(0, 4).is_none_or(|magic| magic != ELFMAG) {
            return Ok(None);
        }
        let reader = file.create_reader();
        let elf = ElfFile::parse(&reader)?;
        let build_id = elf.build_id().ok().flatten().unwrap_or_default().to_vec();
        let segments = elf.segments().filter(|segment| segment.permissions().executable());
        let segments = segments.map(|segment| {
            let ((file_offset, size), start) = (segment.file_range(), segment.address());
            Segment { addresses: start..start.saturating_add(size), file_offset }
        });
        let segments = segments.collect();
        let (unwind_info, _reservation) = read_unwind_info(&elf, &file);
        let go_table = read_go_table(&elf);
        drop(elf);
        drop(reader);
        Ok(Some(Self { file, build_id, segments, unwind_info, go_table, _reservation }))
    }

    /// Converts a file offset to the address that symbols and unwind information use.
    pub fn find_address(&self, file_offset: u64) -> Option<u64> {
        self.segments.iter().find_map(|segment| {
            let offset = file_offset.checked_sub(segment.file_offset)?;
            let address = segment.addresses.start.checked_add(offset)?;
            segment.addresses.contains(&address).then_some(address)
        })
    }

    pub fn find_segment(&self, address: u64) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.addresses.contains(&address))
    }
}

fn read_unwind_info<'a>(
    elf: &ElfFile<'a, impl ReadRef<'a>>,
    file: &FileRange,
) -> (framehop::Module<Vec<u8>>, Option<MemoryReservation>) {
    let find_addresses = |name| {
        let section = elf.section_by_name(name)?;
        Some(section.address()..section.address().checked_add(section.size())?)
    };
    let ranges = [".eh_frame", ".eh_frame_hdr"].map(|name| elf.section_by_name(name)?.file_range());
    let total_size = ranges.iter().flatten().map(|&(_, size)| size).fold(0, u64::saturating_add);
    let reservation = MemoryReservation::reserve_bytes(total_size);
    let [eh_frame, eh_frame_hdr] = ranges.map(|range| {
        let (offset, size) = range.filter(|_| reservation.is_some())?;
        file.read_bytes(offset, size)
    });
    let sections = ExplicitModuleSectionInfo {
        text_svma: find_addresses(".text"),
        got_svma: find_addresses(".got"),
        eh_frame_svma: find_addresses(".eh_frame"),
        eh_frame,
        eh_frame_hdr_svma: find_addresses(".eh_frame_hdr"),
        eh_frame_hdr,
        ..Default::default()
    };
    (framehop::Module::new(String::new(), 0..u64::MAX, 0, sections), reservation)
}

fn read_go_table<'a>(elf: &ElfFile<'a, impl ReadRef<'a>>) -> Option<GoTable> {
    /// The offset of `text` in the runtime's `moduledata`.
    const TEXT_FIELD_OFFSET: u64 = 176;
    let names = [".gopclntab", ".data.rel.ro.gopclntab"];
    let (offset, size) =
        names.into_iter().find_map(|name| elf.section_by_name(name))?.file_range()?;
    // Since Go 1.26, only this section has the start address. With cgo, C code precedes it.
    let text_start = elf.section_by_name(".go.module").and_then(|section| {
        let (offset, _) =
            section.file_range().filter(|&(_, size)| size >= TEXT_FIELD_OFFSET + 8)?;
        let field = elf.data().read_bytes_at(offset.checked_add(TEXT_FIELD_OFFSET)?, 8).ok()?;
        let field = field.first_chunk()?;
        Some(u64::from_le_bytes(*field)).filter(|&address| address != 0)
    });
    let text_start = text_start.or_else(|| Some(elf.section_by_name(".text")?.address()))?;
    GoTable::parse(elf.data(), offset..offset.checked_add(size)?, text_start)
}
