//! The executables and libraries of a target, each opened once however many processes map it.
//!
//! Their owner may have made them up, so every table has a limit. `docs/security.md` lists them.

pub mod code;
pub mod frames;
mod names;
mod symbols;
mod truncation;

use std::fs::File;
use std::ops::{Deref, Range};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use memmap2::{Mmap, UncheckedAdvice};
use object::elf::{self, FileHeader64, SectionHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, SectionTable};
use object::{LittleEndian, SectionIndex};

pub use self::names::{demangle, without_templates};
use self::symbols::Table;
pub use self::symbols::{Symbol, Symbols};

const MOST_SEGMENTS: usize = 256;
const MOST_SECTIONS: usize = 1024;
const LARGEST_SECTION_NAMES: u64 = 64 << 10;
const LARGEST_UNWIND_SECTION: usize = 256 << 20;
const GO_SECTIONS: [&str; 3] = [".go.buildinfo", ".note.go.buildid", ".gopclntab"];

/// An open ELF file. It stays readable after it is deleted and after the target has gone.
pub struct Binary {
    /// The file's name, without its folder.
    pub name: String,
    pub path: String,
    pub is_go: bool,
    /// Whether it names a dynamic loader.
    pub is_dynamic: bool,
    pub has_dwarf: bool,
    /// Of all that is loaded.
    pub addresses: Range<u64>,
    /// The segment that ends with the variables that start as zeroes.
    pub variables: Range<u64>,
    pub eh_frame: Option<Section>,
    pub eh_frame_hdr: Option<Section>,
    /// What leads to a separate debug file.
    pub build_id_note: Option<Section>,
    pub debug_link: Option<Section>,
    pub stamp: Stamp,
    frame_index: OnceLock<frames::Index>,
    exported: Option<Table>,
    local: Option<Table>,
    /// Those of its calls through the PLT, and the others.
    relocations: [Option<Section>; 2],
    file: File,
    bytes: Arc<Mmap>,
    segments: Vec<Segment>,
}

/// Tells a file from any other, and from itself once it is written to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp {
    device: u64,
    inode: u64,
    bytes: u64,
    modified: SystemTime,
}

struct Segment {
    addresses: Range<u64>,
    offsets: Range<u64>,
    is_code: bool,
}

#[derive(Clone)]
pub struct Section {
    pub address: u64,
    bytes: Arc<Mmap>,
    range: Range<usize>,
}

struct Sections<'a> {
    table: SectionTable<'a, FileHeader64<LittleEndian>>,
    bytes: &'a Arc<Mmap>,
}

impl<'a> Sections<'a> {
    /// The loader needs none, so a program may run with broken ones. Then there are none.
    fn of(header: &FileHeader64<LittleEndian>, bytes: &'a Arc<Mmap>) -> Self {
        let is_modest = |table: &SectionTable<'a, _>| {
            let names = header.shstrndx(LittleEndian, &bytes[..]).ok();
            let names: Option<&SectionHeader64<LittleEndian>> =
                names.and_then(|index| table.section(SectionIndex(index as usize)).ok());
            table.len() <= MOST_SECTIONS
                && names.is_some_and(|names| names.sh_size(LittleEndian) <= LARGEST_SECTION_NAMES)
        };
        let table = header.sections(LittleEndian, &bytes[..]).ok().filter(is_modest);
        Self { table: table.unwrap_or_default(), bytes }
    }

    fn content(&self, header: &SectionHeader64<LittleEndian>) -> Option<Section> {
        let (start, size) = header.file_range(LittleEndian)?;
        let range = start as usize..start.checked_add(size)? as usize;
        self.bytes.get(range.clone())?;
        Some(Section { address: header.sh_addr(LittleEndian), bytes: self.bytes.clone(), range })
    }

    fn named(&self, name: &str) -> Option<Section> {
        self.content(self.table.section_by_name(LittleEndian, name.as_bytes())?.1)
    }

    fn symbols(&self, kind: u32) -> Option<Table> {
        let header = self.table.iter().find(|header| header.sh_type(LittleEndian) == kind)?;
        let strings = self.table.section(header.link(LittleEndian)).ok()?;
        Some(Table { entries: self.content(header)?, strings: self.content(strings)? })
    }
}

impl Binary {
    /// `None` for anything but a 64-bit x86 ELF file.
    pub fn new(file: File, path: &str) -> Option<Self> {
        truncation::read_zeroes_past_the_end();
        // SAFETY: the bytes are parsed as untrusted, and the target maps this file in the same way.
        let bytes = Arc::new(unsafe { Mmap::map(&file) }.ok()?);
        let header = FileHeader64::<LittleEndian>::parse(&bytes[..]).ok()?;
        header.endian().ok().filter(|_| header.e_machine(LittleEndian) == elf::EM_X86_64)?;
        let headers = header.program_headers(LittleEndian, &bytes[..]).ok()?.iter().take(MOST_SEGMENTS);
        let from = |start: u64, size: u64| start..start.saturating_add(size);
        let segments: Vec<Segment> = (headers.clone().filter(|it| it.p_type(LittleEndian) == elf::PT_LOAD))
            .map(|it| Segment {
                addresses: from(it.p_vaddr(LittleEndian), it.p_memsz(LittleEndian)),
                offsets: from(it.p_offset(LittleEndian), it.p_filesz(LittleEndian)),
                is_code: it.p_flags(LittleEndian) & elf::PF_X != 0,
            })
            .collect();
        let length = |range: &Range<u64>| range.end - range.start;
        let data = segments.iter().max_by_key(|it| length(&it.addresses).saturating_sub(length(&it.offsets)));
        let loaded = segments.iter().map(|segment| segment.addresses.clone());
        let sections = Sections::of(header, &bytes);
        let for_unwinding = |name| sections.named(name).filter(|it| it.len() <= LARGEST_UNWIND_SECTION);
        let path = path.strip_suffix(" (deleted)").unwrap_or(path);
        Some(Self {
            name: path.rsplit('/').next().unwrap_or(path).to_owned(),
            path: path.to_owned(),
            is_go: GO_SECTIONS.iter().any(|name| sections.named(name).is_some()),
            is_dynamic: headers.clone().any(|header| header.p_type(LittleEndian) == elf::PT_INTERP),
            has_dwarf: [".debug_info", ".zdebug_info"].iter().any(|name| sections.named(name).is_some()),
            addresses: loaded.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default(),
            variables: data.map(|data| data.addresses.clone()).unwrap_or_default(),
            eh_frame: for_unwinding(".eh_frame"),
            eh_frame_hdr: for_unwinding(".eh_frame_hdr"),
            frame_index: OnceLock::new(),
            build_id_note: sections.named(".note.gnu.build-id"),
            debug_link: sections.named(".gnu_debuglink"),
            exported: sections.symbols(elf::SHT_DYNSYM),
            local: sections.symbols(elf::SHT_SYMTAB),
            relocations: [".rela.plt", ".rela.dyn"].map(|name| sections.named(name)),
            segments,
            stamp: Stamp::of(&file)?,
            file,
            bytes: bytes.clone(),
        })
    }

    /// Whether the file was written over. Offsets from before would put probes in mid-instruction.
    pub fn has_changed(&self) -> bool {
        Stamp::of(&self.file) != Some(self.stamp)
    }

    /// A path to this very file, whatever namespace it lies in.
    pub fn open_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Fills `bytes` as the loader fills the addresses from `start` on, before it relocates them.
    pub fn load(&self, start: u64, bytes: &mut [u8]) {
        for Segment { addresses, offsets, .. } in &self.segments {
            let first = offsets.start.saturating_add(start.saturating_sub(addresses.start));
            let left = bytes.get_mut(addresses.start.saturating_sub(start) as usize..).unwrap_or_default();
            let count = left.len().min(offsets.end.saturating_sub(first) as usize);
            let _ = self.file.read_at(&mut left[..count], first);
        }
    }

    fn code_segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.is_code)
    }

    /// Takes the pages that were read out of our resident set. They stay in the page cache.
    pub fn release_pages(&self) {
        // SAFETY: a shared, read-only file mapping reads the same afterwards.
        let _ = unsafe { self.bytes.unchecked_advise(UncheckedAdvice::DontNeed) };
    }

    /// What the loader added to the file's addresses, given one of its executable mappings.
    pub fn bias(&self, mapped: &Range<u64>, offset: u64) -> Option<u64> {
        let end = offset.saturating_add(mapped.end - mapped.start);
        let segment = self.code_segments().find(|it| it.offsets.start < end && offset < it.offsets.end)?;
        let address = segment.addresses.start.wrapping_sub(segment.offsets.start).wrapping_add(offset);
        Some(mapped.start.wrapping_sub(address))
    }

    /// Where the code at `address` lies in the file.
    pub fn file_offset(&self, address: u64) -> Option<u64> {
        self.code_segments().find_map(|segment| {
            let offset = address.checked_sub(segment.addresses.start)?.checked_add(segment.offsets.start)?;
            segment.offsets.contains(&offset).then_some(offset)
        })
    }

    fn code(&self, addresses: &Range<u64>) -> Option<&[u8]> {
        let length = addresses.end.checked_sub(addresses.start)? as usize;
        self.bytes.get(self.file_offset(addresses.start)? as usize..)?.get(..length)
    }
}

impl Stamp {
    fn of(file: &File) -> Option<Self> {
        let it = file.metadata().ok()?;
        Some(Self { device: it.dev(), inode: it.ino(), bytes: it.len(), modified: it.modified().ok()? })
    }
}

impl Deref for Section {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.range.clone()]
    }
}
