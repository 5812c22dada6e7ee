//! Which pages point into which. One scan makes it, and each question then reads only the few pages that it names.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use memtrace_ebpf::PAGE;
use rustc_hash::{FxHashMap, FxHashSet};

use super::pages::{PAGE_WORDS, Page, Pages};
use crate::census::{Area, Atlas, Image};

const WINDOW_PAGES: usize = 32;
const BUCKET_BITS: u32 = 16;
/// An entry is a source's number, and this many more bits of its target's hash.
const CHECK_BITS: u32 = 9;
const MOST_SOURCES: usize = 1 << 21;
/// From the first on, pages with pointers to many others are left out. 4 bytes each.
const MOST_ENTRIES: [usize; 2] = [12 << 20, 16 << 20];
const MANY_TARGETS: usize = 48;
/// In a larger process, large blocks are only sampled until they show a pointer.
const MOST_BYTES_READ_WHOLE: u64 = 3 << 30;
const GRANULE_BITS: u32 = 21;
const GRANULES: usize = 1 << 22;
const MOST_SIGHTINGS: usize = 16;
const MOST_COPIES: usize = 4096;
/// Pointers further into a large block are not looked for.
const MOST_PAGES_A_BLOCK: usize = 16_384;
const MOST_CACHED_POINTERS: usize = 1 << 19;
/// All instances point to their class's page, so what points to such a page is too much to keep.
const MOST_CACHED_SOURCES: usize = 1024;
const MOST_POINTERS_A_BLOCK: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pointer {
    pub slot: u64,
    pub value: u64,
}

impl Pointer {
    pub fn is_still_in(self, pages: &Pages) -> bool {
        // Python's frames tag their references.
        pages.word(self.slot).is_some_and(|now| (now ^ self.value) < 8)
    }
}

/// Tells pointers from numbers, by whether anything is mapped near their value.
struct Granules(Vec<u64>);

impl Granules {
    fn of<'a>(ranges: impl Iterator<Item = &'a Range<u64>>) -> Self {
        let mut bits = vec![0; GRANULES / 64];
        for granule in
            ranges.flat_map(|it| (it.start >> GRANULE_BITS..=it.end >> GRANULE_BITS).take(GRANULES))
        {
            bits[granule as usize % GRANULES / 64] |= 1 << (granule % 64);
        }
        Self(bits)
    }

    #[inline]
    fn hold(&self, word: u64) -> bool {
        let granule = (word >> GRANULE_BITS) as usize % GRANULES;
        word.wrapping_sub(1 << 16) < 1 << 47 && self.0[granule / 64] >> (granule % 64) & 1 == 1
    }
}

/// A page that holds pointers.
#[derive(Clone, Copy)]
pub struct Source {
    page: u64,
    pointers_hash: u32,
    has_changed: bool,
}

pub struct Index {
    /// In the order of their addresses.
    sources: Vec<Source>,
    buckets: Vec<Vec<u32>>,
    entries: usize,
    /// Whether every pointer of the process is in it.
    pub is_complete: bool,
    /// The slots that pointed to each watched address.
    sightings: FxHashMap<u64, Vec<u64>>,
    /// Of the pages whose pointers differ from an earlier scan's.
    copies: Vec<(u64, Box<Page>)>,
    granules: Granules,
    by_target: RefCell<(FxHashMap<u64, Rc<[Pointer]>>, usize)>,
    deadline: Instant,
}

pub struct Scan<'a> {
    pub areas: &'a [(Range<u64>, Area)],
    pub atlas: &'a Atlas,
    /// The blocks to be followed. They may lie outside the areas, as on a GPU.
    pub wanted: &'a [Range<u64>],
    /// Those to which nothing seemed to point after an earlier scan.
    pub watched: &'a [u64],
    pub earlier: &'a [Source],
    pub deadline: Instant,
}

/// A bucket, and the check bits.
fn hash(page: u64) -> (usize, u32) {
    let bits = page.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BUCKET_BITS - CHECK_BITS);
    ((bits >> CHECK_BITS) as usize, bits as u32 % (1 << CHECK_BITS))
}

impl Index {
    /// `None` if the process has gone or the time is up.
    pub fn new(image: &impl Image, scan: &Scan) -> Option<Self> {
        let allocated = scan.areas.iter().filter(|(_, area)| *area != Area::Data).map(|(range, _)| range);
        let mut index = Self {
            sources: Vec::new(),
            buckets: vec![Vec::new(); 1 << BUCKET_BITS],
            entries: 0,
            is_complete: true,
            sightings: scan.watched.iter().map(|address| (*address, Vec::new())).collect(),
            copies: Vec::new(),
            granules: Granules::of(allocated.chain(scan.wanted)),
            by_target: RefCell::default(),
            deadline: scan.deadline,
        };
        let wanted = scan.wanted.iter().map(|block| block.start / PAGE).collect();
        let watched = scan.watched.iter().map(|address| address / PAGE).collect();
        let mut scanner = Scanner { scan, wanted, watched, seen: vec![(0, 0); 1024], targets: Vec::new() };
        let mut words = vec![0; WINDOW_PAGES * PAGE_WORDS];
        for (range, _) in scan.areas {
            for window in resident_windows(image, range) {
                (Instant::now() < scan.deadline).then_some(())?;
                let is_sampled =
                    scan.atlas.resident > MOST_BYTES_READ_WHOLE && scan.atlas.is_one_block(&window);
                if is_sampled && index.holds_only_numbers(image, window.start) {
                    index.is_complete = false;
                    continue;
                }
                let count =
                    image.read_words(window.start, &mut words[..(window.end - window.start) as usize / 8]);
                for (page, words) in (window.start / PAGE..).zip(words[..count].as_chunks().0) {
                    scanner.enter(&mut index, page, words);
                }
            }
        }
        image.is_alive().then_some(index)
    }

    fn holds_only_numbers(&self, image: &impl Image, address: u64) -> bool {
        let mut page = [0; PAGE_WORDS];
        image.read_words(address, &mut page);
        // An empty stretch of a hash table says nothing of the rest.
        page.iter().any(|word| *word != 0) && !page.iter().any(|word| self.granules.hold(*word))
    }

    /// For the next scan to compare with.
    pub fn into_sources(self) -> Vec<Source> {
        self.sources
    }

    /// The pointers that are other than at the scan.
    pub fn new_pointers<'a>(&'a self, pages: &'a Pages) -> impl Iterator<Item = Pointer> + 'a {
        self.copies.iter().flat_map(move |(page, before)| {
            let now = pages.page(page * PAGE);
            (0..PAGE_WORDS).filter_map(move |word| {
                let value = now.as_ref()?[word];
                let is_new =
                    value != before[word] && self.granules.hold(value) && self.granules.hold(before[word]);
                is_new.then_some(Pointer { slot: page * PAGE + word as u64 * 8, value })
            })
        })
    }

    fn sources_of(&self, target: u64) -> Vec<u64> {
        let (bucket, check) = hash(target);
        let entries = self.buckets[bucket].iter().filter(|entry| *entry % (1 << CHECK_BITS) == check);
        let mut pages: Vec<u64> =
            entries.map(|entry| self.sources[(entry >> CHECK_BITS) as usize].page).collect();
        pages.dedup();
        pages
    }

    /// Whether a pointer that the scan has seen to a watched address has gone since, as when an array moves.
    pub fn has_lost_a_pointer(&self, pages: &Pages, address: u64) -> bool {
        let mut slots = self.sightings.get(&address).into_iter().flatten();
        slots.any(|slot| !Pointer { slot: *slot, value: address }.is_still_in(pages))
    }

    /// As they are now, in the pages that had some at the scan.
    pub fn pointers_into(&self, pages: &Pages, block: &Range<u64>) -> Vec<Pointer> {
        let mut found = Vec::new();
        for target in (block.start / PAGE..block.end.div_ceil(PAGE)).take(MOST_PAGES_A_BLOCK) {
            let whole = target * PAGE..(target + 1).saturating_mul(PAGE);
            let cached = self.by_target.borrow().0.get(&target).cloned();
            let sources = if cached.is_none() { self.sources_of(target) } else { Vec::new() };
            let pointers = match cached {
                Some(pointers) => pointers,
                None if sources.is_empty() => continue,
                None if sources.len() > MOST_CACHED_SOURCES => self.read(
                    pages,
                    &sources,
                    block.start.max(whole.start)..block.end.min(whole.end),
                    MOST_POINTERS_A_BLOCK,
                ),
                None => self.remember(target, self.read(pages, &sources, whole, usize::MAX)),
            };
            let from = pointers.partition_point(|it| it.value < block.start);
            let inside = pointers[from..].iter().take_while(|it| it.value < block.end);
            found.extend(inside.take(MOST_POINTERS_A_BLOCK - found.len()));
        }
        found
    }

    fn remember(&self, target: u64, pointers: Rc<[Pointer]>) -> Rc<[Pointer]> {
        let (known, count) = &mut *self.by_target.borrow_mut();
        if *count > MOST_CACHED_POINTERS {
            (*known, *count) = Default::default();
        }
        *count += pointers.len() + 2;
        known.insert(target, pointers.clone());
        pointers
    }

    /// In the order of their values.
    fn read(&self, pages: &Pages, sources: &[u64], values: Range<u64>, most: usize) -> Rc<[Pointer]> {
        let mut found = Vec::new();
        for page in sources {
            if found.len() >= most || Instant::now() >= self.deadline {
                break;
            }
            let Some(words) = pages.page(page * PAGE) else { continue };
            let inside =
                (page * PAGE..).step_by(8).zip(words.iter()).filter(|(_, value)| values.contains(value));
            found.extend(inside.map(|(slot, value)| Pointer { slot, value: *value }));
        }
        found.sort_by_key(|pointer| pointer.value);
        found.into()
    }
}

/// Residency is asked for shortly before each read, since a page that has gone meanwhile would come back.
fn resident_windows<'a>(image: &'a impl Image, area: &Range<u64>) -> impl Iterator<Item = Range<u64>> + 'a {
    const STRETCH: u64 = 16 << 20;
    let end = area.end;
    area.clone().step_by(STRETCH as usize).flat_map(move |start| {
        let bits = image.anonymous_pages(&(start..end.min(start + STRETCH))).unwrap_or_default();
        let mut windows: Vec<Range<u64>> = Vec::new();
        let pages = bits.iter().enumerate().filter(|(_, bits)| **bits != 0);
        for page in pages.flat_map(|(at, bits)| {
            (0..64).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| at as u64 * 64 + bit)
        }) {
            let address = start + page * PAGE;
            match windows.last_mut() {
                Some(last) if last.end == address && address - last.start < WINDOW_PAGES as u64 * PAGE => {
                    last.end += PAGE
                }
                _ => windows.push(address..address + PAGE),
            }
        }
        windows
    })
}

struct Scanner<'a> {
    scan: &'a Scan<'a>,
    /// By their pages.
    wanted: FxHashSet<u64>,
    watched: FxHashSet<u64>,
    /// Recent pairs of a source and a target, so that most repeats cost no entry.
    seen: Vec<(u64, u64)>,
    targets: Vec<u64>,
}

impl Scanner<'_> {
    fn enter(&mut self, index: &mut Index, page: u64, words: &Page) {
        let mut sum = 0u64;
        self.targets.clear();
        for word in words.iter().filter(|word| index.granules.hold(**word)) {
            sum = sum.wrapping_mul(31).wrapping_add(*word);
            let (pair, place) = ((page, word / PAGE), (word / PAGE) as usize % self.seen.len());
            if std::mem::replace(&mut self.seen[place], pair) != pair {
                self.targets.push(word / PAGE);
            }
        }
        if !self.watched.is_empty() && self.targets.iter().any(|target| self.watched.contains(target)) {
            for (slot, value) in (page * PAGE..).step_by(8).zip(words) {
                index
                    .sightings
                    .get_mut(value)
                    .into_iter()
                    .for_each(|slots| slots.extend((slots.len() < MOST_SIGHTINGS).then_some(slot)));
            }
        }
        let is_full = index.entries >= MOST_ENTRIES[usize::from(self.targets.len() < MANY_TARGETS)];
        if is_full || index.sources.len() >= MOST_SOURCES {
            index.is_complete &= self.targets.is_empty();
            self.targets.retain(|target| self.wanted.contains(target));
        }
        if self.targets.is_empty() || index.sources.len() >> (32 - CHECK_BITS) > 0 {
            return;
        }
        for (bucket, check) in self.targets.iter().copied().map(hash) {
            let bucket = &mut index.buckets[bucket];
            // Doubling would waste a third of the whole.
            if bucket.len() == bucket.capacity() {
                bucket.reserve_exact(bucket.len() / 4 + 6);
            }
            bucket.push((index.sources.len() as u32) << CHECK_BITS | check);
        }
        index.entries += self.targets.len();
        let (earlier, pointers_hash) = (self.scan.earlier, (sum ^ sum >> 32) as u32);
        let before = earlier.binary_search_by_key(&page, |source| source.page).map(|at| earlier[at]);
        let has_changed =
            before.is_ok_and(|before| before.has_changed || before.pointers_hash != pointers_hash);
        index.sources.push(Source { page, pointers_hash, has_changed });
        // A pointer may take turns between two values, and so look the same in each scan.
        if (has_changed || (1..MOST_COPIES / 2).contains(&earlier.len())) && index.copies.len() < MOST_COPIES
        {
            index.copies.push((page, Box::new(*words)));
        }
    }
}
