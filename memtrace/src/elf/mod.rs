//! The executables and libraries of a target, each opened once however many processes map it.

pub mod code;

use std::fs::File;
use std::ops::{Deref, Range};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use memmap2::{Mmap, UncheckedAdvice};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{
    Architecture, LittleEndian, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget,
    SymbolKind,
};

type Elf<'a> = ElfFile64<'a, LittleEndian>;

/// An open ELF file. It stays readable after it is deleted and after the target has gone.
pub struct Binary {
    /// The file's name, without its folder.
    pub name: String,
    pub path: String,
    pub is_go: bool,
    /// Whether it names a dynamic loader.
    pub is_dynamic: bool,
    /// Of all that is loaded.
    pub addresses: Range<u64>,
    /// The segment that ends with the variables that start as zeroes.
    pub variables: Range<u64>,
    pub eh_frame: Option<Section>,
    pub eh_frame_hdr: Option<Section>,
    file: File,
    stamp: Option<(u64, SystemTime)>,
    bytes: Arc<Mmap>,
    segments: Vec<Segment>,
}

struct Segment {
    address: u64,
    offsets: Range<u64>,
    is_code: bool,
}

#[derive(Clone)]
pub struct Section {
    pub address: u64,
    bytes: Arc<Mmap>,
    range: Range<usize>,
}

/// Addresses are those of the file, before it is loaded.
#[derive(Clone, Copy, Debug)]
pub struct Symbol<'a> {
    pub name: &'a str,
    pub address: u64,
    pub size: u64,
    pub is_function: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Symbols {
    Exported,
    /// Also `.symtab`, which can be half a million entries.
    All,
}

impl Binary {
    /// `None` for anything but a 64-bit x86 ELF file.
    pub fn new(file: File, path: &str) -> Option<Self> {
        // SAFETY: the bytes are parsed as untrusted, and the target maps this file in the same way.
        let bytes = Arc::new(unsafe { Mmap::map(&file) }.ok()?);
        let elf = Elf::parse(&**bytes).ok().filter(|elf| elf.architecture() == Architecture::X86_64)?;
        let section = |name| {
            let section = elf.section_by_name(name)?;
            let (start, size) = section.file_range()?;
            let range = start as usize..start.checked_add(size)? as usize;
            bytes.get(range.clone())?;
            Some(Section { address: section.address(), bytes: bytes.clone(), range })
        };
        let headers = elf.elf_program_headers().iter();
        let loaded = headers.clone().filter(|header| header.p_type(LittleEndian) == object::elf::PT_LOAD);
        let starts = loaded.clone().map(|header| header.p_vaddr(LittleEndian));
        let ends = loaded
            .clone()
            .map(|header| header.p_vaddr(LittleEndian).saturating_add(header.p_memsz(LittleEndian)));
        let segments = (loaded.clone())
            .map(|header| {
                let (offset, size) = header.file_range(LittleEndian);
                Segment {
                    address: header.p_vaddr(LittleEndian),
                    offsets: offset..offset.saturating_add(size),
                    is_code: header.p_flags(LittleEndian) & object::elf::PF_X != 0,
                }
            })
            .collect();
        let data = loaded
            .max_by_key(|header| header.p_memsz(LittleEndian).saturating_sub(header.p_filesz(LittleEndian)));
        let (start, size) =
            data.map_or((0, 0), |header| (header.p_vaddr(LittleEndian), header.p_memsz(LittleEndian)));
        let go_sections = [".go.buildinfo", ".note.go.buildid", ".gopclntab"];
        let path = path.strip_suffix(" (deleted)").unwrap_or(path);
        Some(Self {
            name: path.rsplit('/').next().unwrap_or(path).to_owned(),
            path: path.to_owned(),
            is_go: go_sections.iter().any(|name| elf.section_by_name(name).is_some()),
            is_dynamic: headers.clone().any(|header| header.p_type(LittleEndian) == object::elf::PT_INTERP),
            variables: start..start.saturating_add(size),
            eh_frame: section(".eh_frame"),
            eh_frame_hdr: section(".eh_frame_hdr"),
            addresses: starts.min().unwrap_or(0)..ends.max().unwrap_or(0),
            segments,
            stamp: stamp(&file),
            file,
            bytes,
        })
    }

    /// Whether the file was written over. Offsets from before would put probes in mid-instruction.
    pub fn has_changed(&self) -> bool {
        stamp(&self.file) != self.stamp
    }

    /// A path to this very file, whatever namespace it lies in.
    pub fn open_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    /// The defined symbols whose names pass `wanted`.
    pub fn symbols(&self, which: Symbols, wanted: impl Fn(&str) -> bool) -> Vec<Symbol<'_>> {
        let Ok(elf) = Elf::parse(&**self.bytes) else { return Vec::new() };
        let local = (which == Symbols::All).then(|| elf.symbols()).into_iter().flatten();
        let found = (elf.dynamic_symbols().chain(local))
            .filter(|symbol| symbol.is_definition())
            .filter_map(|symbol| {
                let name = symbol.name().ok().filter(|name| wanted(name))?;
                let is_function = symbol.kind() == SymbolKind::Text;
                Some(Symbol { name, address: symbol.address(), size: symbol.size(), is_function })
            })
            .collect();
        self.release_pages();
        found
    }

    /// The name of the variable that includes `address`.
    pub fn variable_at(&self, address: u64) -> Option<String> {
        let elf = Elf::parse(&**self.bytes).ok()?;
        let mut variables =
            elf.dynamic_symbols().chain(elf.symbols()).filter(|symbol| symbol.kind() == SymbolKind::Data);
        let variable = variables.find(|symbol| address.wrapping_sub(symbol.address()) < symbol.size());
        let name = variable.and_then(|symbol| symbol.name().ok()).map(demangle);
        self.release_pages();
        name
    }

    /// Fills `bytes` as the loader fills the addresses from `start` on, before it relocates them.
    pub fn load(&self, start: u64, bytes: &mut [u8]) {
        for segment in &self.segments {
            let (skipped, before) =
                (start.saturating_sub(segment.address), segment.address.saturating_sub(start));
            let (first, left) = (
                segment.offsets.start.saturating_add(skipped),
                bytes.get_mut(before as usize..).unwrap_or_default(),
            );
            let count = left.len().min(segment.offsets.end.saturating_sub(first) as usize);
            // Unlike the mapping, this fails cleanly if the file has been cut short.
            let _ = self.file.read_at(&mut left[..count], first);
        }
    }

    fn code_segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.is_code)
    }

    /// The function that a GOT slot names, if this binary defines it too.
    fn own_import(&self, slot: u64) -> Option<u64> {
        let elf = Elf::parse(&**self.bytes).ok()?;
        let (_, relocation) = elf.dynamic_relocations()?.find(|(address, _)| *address == slot)?;
        let RelocationTarget::Symbol(index) = relocation.target() else { return None };
        let symbol = elf.dynamic_symbol_table()?.symbol_by_index(index).ok()?;
        symbol.is_definition().then(|| symbol.address())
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
        let address = segment.address.wrapping_sub(segment.offsets.start).wrapping_add(offset);
        Some(mapped.start.wrapping_sub(address))
    }

    /// Where the code at `address` lies in the file.
    pub fn file_offset(&self, address: u64) -> Option<u64> {
        self.code_segments().find_map(|segment| {
            let offset = address.checked_sub(segment.address)?.checked_add(segment.offsets.start)?;
            segment.offsets.contains(&offset).then_some(offset)
        })
    }

    fn code(&self, addresses: &Range<u64>) -> Option<&[u8]> {
        let length = addresses.end.checked_sub(addresses.start)? as usize;
        self.bytes.get(self.file_offset(addresses.start)? as usize..)?.get(..length)
    }
}

fn stamp(file: &File) -> Option<(u64, SystemTime)> {
    let metadata = file.metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

impl Section {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.range.len() as u64)
    }
}

impl Deref for Section {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.range.clone()]
    }
}

impl Symbol<'_> {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }
}

/// A C++ or Rust name as its author wrote it, without parameters. Other names are returned as they are.
pub fn demangle(name: &str) -> String {
    if let Ok(rust) = rustc_demangle::try_demangle(name) {
        return format!("{rust:#}");
    }
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    // The compiler's clones (`.cold`, `.isra.0`) are the same function to its author.
    let plain = name.split('.').next().filter(|plain| !plain.is_empty()).unwrap_or(name);
    let symbol = plain.starts_with("_Z").then(|| cpp_demangle::Symbol::new(plain).ok()).flatten();
    symbol.and_then(|symbol| symbol.demangle_with_options(&options).ok()).unwrap_or_else(|| plain.to_owned())
}

pub fn without_templates(name: &str) -> String {
    let mut depth = 0usize;
    let outside_brackets = name.chars().filter(|letter| {
        let before = depth;
        depth = (depth + usize::from(*letter == '<')).saturating_sub(usize::from(*letter == '>'));
        before == 0 && depth == 0
    });
    outside_brackets.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_as_their_authors_wrote_them() {
        assert_eq!(demangle("_ZN3c109alloc_cpuEm"), "c10::alloc_cpu");
        assert_eq!(demangle("_ZN3c109alloc_cpuEm.cold"), "c10::alloc_cpu");
        assert_eq!(demangle("_Znwm"), "operator new");
        assert_eq!(
            demangle("_ZN5alloc7raw_vec11finish_grow17h0123456789abcdefE"),
            "alloc::raw_vec::finish_grow"
        );
        assert_eq!(demangle("grow.constprop.0"), "grow");
        assert_eq!(demangle("f"), "f");
    }
}
