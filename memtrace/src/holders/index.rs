//! Which pages point into which. One scan makes it, and each question then reads only the few pages that it names.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use memtrace_ebpf::PAGE;
use rustc_hash::{FxHashMap, FxHashSet};

use super::pages::{PAGE_WORDS, Page, Pages, read_pages};
use crate::census::{Area, Atlas, Image};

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
/// In granules: heaps grow, and new mappings join the old ones, while the search goes on.
const MARGIN: u64 = 64;
const RECENT_PAIRS: usize = 1024;
const MOST_SIGHTINGS: usize = 16;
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
#[derive(Clone)]
struct Granules(Vec<u64>);

impl Granules {
    fn of<'a>(ranges: impl Iterator<Item = &'a Range<u64>>) -> Self {
        let mut bits = vec![0; GRANULES / 64];
        let granules = |it: &Range<u64>| {
            (it.start >> GRANULE_BITS).saturating_sub(MARGIN)..=(it.end >> GRANULE_BITS) + MARGIN
        };
        for granule in ranges.flat_map(|it| granules(it).take(GRANULES)) {
            bits[granule as usize % GRANULES / 64] |= 1 << (granule % 64);
        }
        Self(bits)
    }

    /// Whether a page holds only numbers. An empty stretch of a hash table says nothing of the rest.
    fn are_absent_from(&self, image: &impl Image, address: u64) -> bool {
        let mut page = [0; PAGE_WORDS];
        image.read_words(address, &mut page);
        page.iter().any(|word| *word != 0) && !page.iter().any(|word| self.hold(*word))
    }

    #[inline]
    fn hold(&self, word: u64) -> bool {
        let granule = (word >> GRANULE_BITS) as usize % GRANULES;
        word.wrapping_sub(1 << 16) < 1 << 47 && self.0[granule / 64] >> (granule % 64) & 1 == 1
    }
}

/// By the page to which they point.
type PointersByTarget = FxHashMap<u64, Rc<[Pointer]>>;

pub struct Index {
    /// The pages that hold pointers, in order, each with a hash of them.
    pub sources: Vec<(u64, u32)>,
    buckets: Vec<Vec<u32>>,
    entries: usize,
    /// Whether every pointer of the process is in it.
    pub is_complete: bool,
    /// The slots that pointed to each watched address.
    sightings: FxHashMap<u64, Vec<u64>>,
    granules: Granules,
    by_target: RefCell<(PointersByTarget, usize)>,
    deadline: Instant,
}

pub struct Scan<'a> {
    pub areas: &'a [(Range<u64>, Area)],
    pub atlas: &'a Atlas,
    /// The blocks to be followed. They may lie outside the areas, as on a GPU.
    pub wanted: &'a [Range<u64>],
    /// Those to which nothing seemed to point after an earlier scan.
    pub watched: &'a [u64],
    pub deadline: Instant,
}

fn add_to_hash(hash: u32, pointer: u64) -> u32 {
    hash.wrapping_mul(31).wrapping_add((pointer >> 3) as u32)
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
            granules: Granules::of(allocated.chain(scan.wanted)),
            by_target: RefCell::default(),
            deadline: scan.deadline,
        };
        let wanted = scan.wanted.iter().map(|block| block.start / PAGE).collect();
        let watched = scan.watched.iter().map(|address| address / PAGE).collect();
        let mut scanner = Scanner { wanted, watched, seen: vec![(0, 0); RECENT_PAIRS], targets: Vec::new() };
        let (granules, mut is_whole) = (index.granules.clone(), true);
        for (range, _) in scan.areas {
            let is_wanted = |window: &Range<u64>| {
                let is_sampled =
                    scan.atlas.resident > MOST_BYTES_READ_WHOLE && scan.atlas.is_one_block(window);
                let is_skipped = is_sampled && granules.are_absent_from(image, window.start);
                is_whole &= !is_skipped;
                !is_skipped
            };
            read_pages(image, range, scan.deadline, is_wanted, |page, words| {
                scanner.enter(&mut index, page, words)
            })?;
        }
        index.is_complete &= is_whole;
        image.is_alive().then_some(index)
    }

    pub fn hash_of_pointers(&self, words: &Page) -> u32 {
        let pointers = words.iter().filter(|word| self.may_point(**word));
        pointers.fold(0, |hash, word| add_to_hash(hash, *word))
    }

    pub fn may_point(&self, word: u64) -> bool {
        self.granules.hold(word)
    }

    /// The pages that pointed into one at the scan, and a few that did not.
    pub fn sources_of(&self, target: u64) -> Vec<u64> {
        let (bucket, check) = hash(target);
        let entries = self.buckets[bucket].iter().filter(|entry| *entry % (1 << CHECK_BITS) == check);
        let mut pages: Vec<u64> =
            entries.map(|entry| self.sources[(entry >> CHECK_BITS) as usize].0).collect();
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
            // Most of a long trail's time goes here, and iterator adapters take several times as long.
            for (at, &value) in words.iter().enumerate() {
                if value.wrapping_sub(values.start) < values.end.saturating_sub(values.start) {
                    found.push(Pointer { slot: page * PAGE + at as u64 * 8, value });
                }
            }
        }
        found.sort_by_key(|pointer| pointer.value);
        found.into()
    }
}

struct Scanner {
    /// By their pages.
    wanted: FxHashSet<u64>,
    watched: FxHashSet<u64>,
    /// Recent pairs of a source and a target, so that most repeats cost no entry.
    seen: Vec<(u64, u64)>,
    targets: Vec<u64>,
}

impl Scanner {
    fn enter(&mut self, index: &mut Index, page: u64, words: &Page) {
        let mut pointers_hash = 0;
        self.targets.clear();
        for word in words.iter().filter(|word| index.granules.hold(**word)) {
            pointers_hash = add_to_hash(pointers_hash, *word);
            let (pair, place) = ((page, word / PAGE), (word / PAGE) as usize % RECENT_PAIRS);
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
        index.sources.push((page, pointers_hash));
    }
}
