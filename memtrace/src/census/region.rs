//! Reads one mapping without ever touching a page that is not resident, which would fault it in.

use std::ops::Range;

use memtrace_ebpf::PAGE;

/// Bounds the time for which one read holds the target's mmap lock.
const WINDOW_PAGES: u64 = 32;

/// A process's memory.
pub trait Image {
    /// One bit for each page of `range`: whether it is resident and anonymous. `None` if the process has gone.
    fn anonymous_pages(&self, range: &Range<u64>) -> Option<Vec<u64>>;
    /// Returns how many words it got.
    fn read_words(&self, address: u64, words: &mut [u64]) -> usize;
    fn is_resident(&self, address: u64) -> bool;
    /// Whether the page is neither resident nor in swap. Not if the process has gone.
    fn is_given_back(&self, address: u64) -> bool {
        self.is_alive() && !self.is_resident(address)
    }
    fn is_alive(&self) -> bool;
}

pub struct Region<'a, I> {
    image: &'a I,
    range: Range<u64>,
    pages: Vec<u64>,
    window: Vec<u64>,
    /// What `window` holds. All of it is resident.
    held: Range<u64>,
}

impl<'a, I: Image> Region<'a, I> {
    pub fn new(image: &'a I, range: Range<u64>) -> Option<Self> {
        Some(Self { image, pages: image.anonymous_pages(&range)?, range, window: Vec::new(), held: 0..0 })
    }

    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    fn has(&self, address: u64) -> bool {
        let page = address.wrapping_sub(self.range.start) / PAGE;
        self.range.contains(&address)
            && self.pages.get(page as usize / 64).is_some_and(|bits| bits >> (page % 64) & 1 == 1)
    }

    /// The first resident page from `address` on.
    pub fn next_resident(&self, address: u64) -> Option<u64> {
        let mut page = (address - self.range.start).div_ceil(PAGE);
        loop {
            match self.pages.get(page as usize / 64)? >> (page % 64) {
                0 => page = (page | 63) + 1,
                bits => return Some(self.range.start + (page + u64::from(bits.trailing_zeros())) * PAGE),
            }
        }
    }

    #[inline]
    pub fn resident(&self, part: Range<u64>) -> u64 {
        if self.held.start <= part.start && part.end <= self.held.end {
            return part.end - part.start;
        }
        let pages = std::iter::successors(self.next_resident(part.start & !(PAGE - 1)), |page| {
            self.next_resident(page + PAGE)
        });
        pages
            .take_while(|page| *page < part.end)
            .map(|page| (page + PAGE).min(part.end) - page.max(part.start))
            .sum()
    }

    /// For reads that mostly move forward a little.
    #[inline]
    pub fn word(&mut self, address: u64) -> Option<u64> {
        if !self.held.contains(&address) {
            self.move_window(address);
        }
        self.held.contains(&address).then(|| self.window[(address - self.held.start) as usize / 8])
    }

    fn move_window(&mut self, address: u64) {
        let start = address & !(PAGE - 1);
        // Among large chunks, most of a full window would be wasted.
        let wanted = if start.wrapping_sub(self.held.end) <= PAGE { WINDOW_PAGES } else { 1 };
        let pages = (0..wanted).take_while(|page| self.has(start.wrapping_add(page * PAGE))).count();
        if pages > 0 {
            self.window.resize((WINDOW_PAGES * PAGE / 8) as usize, 0);
            let words = self.image.read_words(start, &mut self.window[..pages * PAGE as usize / 8]);
            self.held = start..start + words as u64 * 8;
        }
    }

    /// For a read somewhere else. It leaves the window where it is.
    pub fn peek<const N: usize>(&self, address: u64) -> Option<[u64; N]> {
        let last = address.checked_add(N as u64 * 8 - 1)?;
        if self.held.contains(&address) && self.held.contains(&last) {
            return self.window[(address - self.held.start) as usize / 8..].first_chunk().copied();
        }
        let mut words = [0; N];
        (self.has(address) && self.has(last) && self.image.read_words(address, &mut words) == N)
            .then_some(words)
    }
}
