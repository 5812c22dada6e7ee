//! Reads wherever a pointer leads, without ever bringing a page into the target.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use memtrace_ebpf::PAGE;
use rustc_hash::FxHashMap;

use crate::census::Image;
use crate::target::memory::{FILE_OR_SHARED, Memory, PRESENT};
use crate::target::modules::{Module, module_around};

pub const PAGE_WORDS: usize = PAGE as usize / 8;
/// Bounds the time for which one read holds the target's mmap lock.
const WINDOW_PAGES: usize = 32;
const MOST_CACHED: usize = 2048;
const LONGEST_TEXT: usize = 512;

pub type Page = [u64; PAGE_WORDS];

pub struct Pages<'a> {
    memory: &'a Memory,
    pub modules: &'a [Module],
    cache: RefCell<FxHashMap<u64, Option<Rc<Page>>>>,
    reading: Cell<u64>,
}

impl<'a> Pages<'a> {
    pub fn new(memory: &'a Memory, modules: &'a [Module]) -> Self {
        Self { memory, modules, cache: RefCell::default(), reading: Cell::new(0) }
    }

    /// What is read from now on is fresh.
    pub fn forget(&self) {
        self.cache.borrow_mut().clear();
        self.reading.update(|it| it + 1);
    }

    /// Changes when the pages are forgotten, so that what was worked out from them can go too.
    pub fn reading(&self) -> u64 {
        self.reading.get()
    }

    pub fn page(&self, address: u64) -> Option<Rc<Page>> {
        let mut cache = self.cache.borrow_mut();
        if cache.len() >= MOST_CACHED {
            *cache = FxHashMap::default();
        }
        cache.entry(address / PAGE).or_insert_with(|| self.fetch(address & !(PAGE - 1))).clone()
    }

    /// Past the cache.
    pub fn fetch(&self, start: u64) -> Option<Rc<Page>> {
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

/// Visits each resident, anonymous page of the windows that are wanted, by its number. `None` once the time is up.
pub fn read_pages(
    image: &impl Image,
    addresses: &Range<u64>,
    deadline: Instant,
    mut is_wanted: impl FnMut(&Range<u64>) -> bool,
    mut visit: impl FnMut(u64, &Page),
) -> Option<()> {
    let mut words =
        vec![0; WINDOW_PAGES.min((addresses.end - addresses.start).div_ceil(PAGE) as usize) * PAGE_WORDS];
    for window in resident_windows(image, addresses, deadline).filter(|window| is_wanted(window)) {
        let count = image.read_words(window.start, &mut words[..(window.end - window.start) as usize / 8]);
        (window.start / PAGE..)
            .zip(words[..count].as_chunks().0)
            .for_each(|(page, words)| visit(page, words));
    }
    (Instant::now() < deadline).then_some(())
}

/// Residency is asked for shortly before each read, since a page that has gone meanwhile would come back.
fn resident_windows<'a>(
    image: &'a impl Image,
    area: &Range<u64>,
    deadline: Instant,
) -> impl Iterator<Item = Range<u64>> + 'a {
    const STRETCH: u64 = 2 << 20;
    let end = area.end;
    area.clone().step_by(STRETCH as usize).take_while(move |_| Instant::now() < deadline).flat_map(
        move |start| {
            let bits = image.anonymous_pages(&(start..end.min(start + STRETCH))).unwrap_or_default();
            let mut windows: Vec<Range<u64>> = Vec::new();
            let pages = bits.iter().enumerate().filter(|(_, bits)| **bits != 0);
            for page in pages.flat_map(|(at, bits)| {
                (0..64).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| at as u64 * 64 + bit)
            }) {
                let address = start + page * PAGE;
                match windows.last_mut() {
                    Some(last)
                        if last.end == address && address - last.start < WINDOW_PAGES as u64 * PAGE =>
                    {
                        last.end += PAGE
                    }
                    _ => windows.push(address..address + PAGE),
                }
            }
            windows
        },
    )
}
