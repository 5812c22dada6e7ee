//! Reads wherever a pointer leads, without ever bringing a page into the target.

use std::cell::RefCell;
use std::rc::Rc;

use memtrace_ebpf::PAGE;
use rustc_hash::FxHashMap;

use crate::target::memory::{FILE_OR_SHARED, Memory, PRESENT};
use crate::target::modules::{Module, module_around};

pub const PAGE_WORDS: usize = PAGE as usize / 8;
const MOST_CACHED: usize = 2048;
const LONGEST_TEXT: usize = 512;

pub type Page = [u64; PAGE_WORDS];

pub struct Pages<'a> {
    memory: &'a Memory,
    pub modules: &'a [Module],
    cache: RefCell<FxHashMap<u64, Option<Rc<Page>>>>,
}

impl<'a> Pages<'a> {
    pub fn new(memory: &'a Memory, modules: &'a [Module]) -> Self {
        Self { memory, modules, cache: RefCell::default() }
    }

    /// What is read from now on is fresh.
    pub fn forget(&self) {
        self.cache.borrow_mut().clear();
    }

    pub fn page(&self, address: u64) -> Option<Rc<Page>> {
        let mut cache = self.cache.borrow_mut();
        if cache.len() >= MOST_CACHED {
            *cache = FxHashMap::default();
        }
        cache.entry(address / PAGE).or_insert_with(|| self.fetch(address & !(PAGE - 1))).clone()
    }

    fn fetch(&self, start: u64) -> Option<Rc<Page>> {
        let (mut entry, mut page) = ([0], [0; PAGE_WORDS]);
        self.memory.page_entries(start, &mut entry)?;
        if entry[0] & (PRESENT | FILE_OR_SHARED) == PRESENT {
            return (self.memory.read_into(start, &mut page) == PAGE_WORDS).then(|| Rc::new(page));
        }
        // A binary's page that the process has not written is what its file holds. Other files are data.
        let module = module_around(self.modules, start)?;
        module.binary.load(start.wrapping_sub(module.bias), bytemuck::bytes_of_mut(&mut page));
        Some(Rc::new(page))
    }

    /// `address` is rounded down to a whole word.
    pub fn word(&self, address: u64) -> Option<u64> {
        Some(self.page(address)?[(address % PAGE / 8) as usize])
    }

    /// The word at an offset, unless it is zero.
    pub fn pointer(&self, base: u64, offset: u64) -> Option<u64> {
        self.word(base.wrapping_add(offset)).filter(|word| *word != 0)
    }

    /// Fewer where a page cannot be read.
    pub fn bytes(&self, address: u64, count: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        while bytes.len() < count
            && let next = address.wrapping_add(bytes.len() as u64)
            && let Some(page) = self.page(next)
        {
            bytes.extend(
                bytemuck::bytes_of(&*page)[(next % PAGE) as usize..].iter().take(count - bytes.len()),
            );
        }
        bytes
    }

    /// A C string.
    pub fn text(&self, address: u64) -> Option<String> {
        let bytes = self.bytes(address, LONGEST_TEXT);
        Some(std::ffi::CStr::from_bytes_until_nul(&bytes).ok()?.to_str().ok()?.to_owned())
    }
}
