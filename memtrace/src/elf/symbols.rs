//! Reads symbol tables, in one pass for each question and without an index, which would take 100 MB.

use std::ffi::CStr;

use object::LittleEndian;
use object::elf::{SHN_LORESERVE, STB_LOCAL, STT_FUNC, STT_OBJECT, Sym64};
use object::read::elf::Sym;

use super::{Binary, Section, demangle};

/// The largest libraries have half a million.
const MOST_SYMBOLS: usize = 4 << 20;
const MOST_FOUND: usize = 4096;
/// How long a name may be to be searched for, and to be told.
const LONGEST_WANTED: usize = 1024;
const LONGEST_NAME: usize = 16 << 10;
/// Functions that overlap could each cover every address.
const MOST_OVERLAPS: usize = 16 << 20;

type Entry = Sym64<LittleEndian>;

pub(super) struct Table {
    pub entries: Section,
    pub strings: Section,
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

impl Table {
    pub fn entries(&self) -> &[Entry] {
        let count = (self.entries.len() / size_of::<Entry>()).min(MOST_SYMBOLS);
        object::slice_from_bytes(&self.entries, count).map_or(&[], |(entries, _)| entries)
    }

    fn name(&self, entry: &Entry, longest: usize) -> Option<&str> {
        let rest = self.strings.get(entry.st_name(LittleEndian) as usize..)?;
        CStr::from_bytes_until_nul(&rest[..rest.len().min(longest)]).ok()?.to_str().ok()
    }
}

fn is_function(entry: &Entry) -> bool {
    entry.st_type() == STT_FUNC
}

/// An indirect function is none: its address is that of the code that chooses it.
pub(super) fn is_definition(entry: &Entry) -> bool {
    matches!(entry.st_type(), STT_FUNC | STT_OBJECT)
        && (1..SHN_LORESERVE).contains(&entry.st_shndx(LittleEndian))
}

fn covers(entry: &Entry, address: u64) -> bool {
    address.wrapping_sub(entry.st_value(LittleEndian)) < entry.st_size(LittleEndian)
}

impl Binary {
    fn definitions(&self, which: Symbols) -> impl Iterator<Item = (&Table, &Entry)> {
        let tables = self.exported.iter().chain(self.local.iter().filter(move |_| which == Symbols::All));
        let entries = tables.flat_map(|table| table.entries().iter().map(move |entry| (table, entry)));
        entries.filter(|(_, entry)| is_definition(entry))
    }

    /// The defined symbols whose names pass `wanted`.
    pub fn symbols(&self, which: Symbols, wanted: impl Fn(&str) -> bool) -> Vec<Symbol<'_>> {
        let found = self.definitions(which).filter_map(|(table, entry)| {
            Some(Symbol {
                name: table.name(entry, LONGEST_WANTED).filter(|name| wanted(name))?,
                address: entry.st_value(LittleEndian),
                size: entry.st_size(LittleEndian),
                is_function: is_function(entry),
            })
        });
        let found = found.take(MOST_FOUND).collect();
        self.release_pages();
        found
    }

    /// The name of the variable that includes `address`.
    pub fn variable_at(&self, address: u64) -> Option<String> {
        let mut all = self.definitions(Symbols::All);
        let variable = all.find(|(_, entry)| entry.st_type() == STT_OBJECT && covers(entry, address));
        let name = variable.and_then(|(table, entry)| table.name(entry, LONGEST_NAME)).map(demangle);
        self.release_pages();
        name
    }

    /// The mangled names of the functions around `addresses`, which are in order.
    pub fn functions_around(&self, addresses: &[u64]) -> Vec<Option<&str>> {
        let functions = self.definitions(Symbols::All).filter(|(_, entry)| is_function(entry));
        let matches = functions.flat_map(|(table, entry)| {
            let first = addresses.partition_point(|address| *address < entry.st_value(LittleEndian));
            let covered = (first..addresses.len()).take_while(|index| covers(entry, addresses[*index]));
            covered.map(move |index| (index, table, entry))
        });
        // Of aliases, `malloc` is better known than `__libc_malloc`.
        let obscurity = |(table, entry): (&Table, &Entry)| {
            let first_letter = table.strings.get(entry.st_name(LittleEndian) as usize);
            (entry.st_size(LittleEndian), entry.st_bind() == STB_LOCAL, first_letter == Some(&b'_'))
        };
        let mut best = vec![None; addresses.len()];
        for (index, table, entry) in matches.take(MOST_OVERLAPS) {
            if best[index].is_none_or(|known| obscurity((table, entry)) < obscurity(known)) {
                best[index] = Some((table, entry));
            }
        }
        best.into_iter().map(|it| it.and_then(|(table, entry)| table.name(entry, LONGEST_NAME))).collect()
    }
}

impl Symbol<'_> {
    pub fn addresses(&self) -> std::ops::Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }
}
