//! The census on heap images: whole, torn, corrupt, and vanishing.

use std::cell::Cell;

use proptest::prelude::*;

use super::*;

const BASE: u64 = 64 << 20;

/// A test double of a process with one mapping.
struct HeapImage {
    words: Vec<u64>,
    absent_pages: Vec<u64>,
    /// It ends after this many reads.
    reads_left: Cell<u64>,
}

impl Image for HeapImage {
    fn anonymous_pages(&self, range: &Range<u64>) -> Option<Vec<u64>> {
        let pages: Vec<u64> = range.clone().step_by(PAGE as usize).collect();
        let bits = |pages: &[u64]| {
            pages.iter().rfold(0, |bits, page| bits << 1 | u64::from(self.is_resident(*page)))
        };
        self.is_alive().then(|| pages.chunks(64).map(bits).collect())
    }

    fn read_words(&self, address: u64, words: &mut [u64]) -> usize {
        let mut addresses = (address..address + words.len() as u64 * 8).step_by(8);
        assert!(addresses.all(|address| self.is_resident(address)), "a read would fault {address:#x} in");
        if self.reads_left.replace(self.reads_left.get().saturating_sub(1)) == 0 {
            return 0;
        }
        words.copy_from_slice(&self.words[(address - BASE) as usize / 8..][..words.len()]);
        words.len()
    }

    fn is_resident(&self, address: u64) -> bool {
        self.range().contains(&address) && !self.absent_pages.contains(&((address - BASE) / PAGE))
    }

    fn is_alive(&self) -> bool {
        self.reads_left.get() > 0
    }
}

impl HeapImage {
    fn new(mut words: Vec<u64>) -> Self {
        words.resize(words.len().next_multiple_of(PAGE as usize / 8), 0);
        Self { words, absent_pages: Vec::new(), reads_left: Cell::new(u64::MAX) }
    }

    /// Chunks of so many times 16 bytes, live or free, and then the top chunk. Returns their headers' indices too.
    fn of_chunks(chunks: &[(u64, bool)]) -> (Self, Vec<usize>) {
        let used: u64 = chunks.iter().map(|(size, _)| size * 16).sum();
        let top = ((used + PAGE).next_multiple_of(PAGE) - used) / 16;
        let (mut words, mut headers, mut previous) = (Vec::new(), Vec::new(), (0, true));
        for &(size, is_live) in chunks.iter().chain(&[(top, false)]) {
            headers.push(words.len() + 1);
            words.extend([if previous.1 { 0 } else { previous.0 * 16 }, (size * 16) | u64::from(previous.1)]);
            words.extend((2..size * 2).map(|word| 0x7f00_0000_0000 + word * 8));
            previous = (size, is_live);
        }
        (Self::new(words), headers)
    }

    fn range(&self) -> Range<u64> {
        BASE..BASE + self.words.len() as u64 * 8
    }

    fn census(&self, area: Area) -> Option<Census> {
        take(self, &[(self.range(), area)], true)
    }

    fn atlas(&self, area: Area) -> Atlas {
        chart(self, &[(self.range(), area)], Instant::now() + std::time::Duration::from_secs(60)).unwrap()
    }

    fn resident(&self) -> u64 {
        self.range().step_by(PAGE as usize).filter(|page| self.is_resident(*page)).count() as u64 * PAGE
    }
}

fn total(census: &Census) -> u64 {
    census.live_heap
        + census.free_heap
        + census.bins.python_bytes() as u64
        + census.free_python
        + census.other
}

fn live_bytes(chunks: &[(u64, bool)]) -> u64 {
    chunks.iter().map(|(size, is_live)| size * 16 * u64::from(*is_live)).sum()
}

fn chunks() -> impl Strategy<Value = Vec<(u64, bool)>> {
    prop::collection::vec((2..40u64, prop::bool::weighted(0.7)), 2000..3000)
}

/// The header of a 16 KiB pool of 32-byte blocks, all handed out, ten of them live.
const POOL_HEAD: [u64; 6] = [10, 0, 0, 0, 1 << 32, (16384 - 32) << 32 | 16368];

/// A seed for `count_garbage`: a pool, and a heap after it.
pub fn small_heap() -> Vec<u8> {
    let (heap, _) = HeapImage::of_chunks(&[(3, true), (9, false), (2, true), (30, true)].repeat(8));
    let mut words = [&POOL_HEAD[..], &[0; 2042], &heap.words].concat();
    words[2042..2048].copy_from_slice(&[BASE + 0x30, 0, 8192, 8192, 0, 0]);
    bytemuck::cast_slice(&words).to_vec()
}

pub fn count_garbage(bytes: &[u8]) {
    let words: Vec<u64> = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
    for start in [0, 2048].into_iter().filter(|start| *start < words.len()) {
        let absent_pages = vec![u64::from(bytes[bytes.len() - 1] ^ 0x80)];
        let image = HeapImage { absent_pages, ..HeapImage::new(words[start..].to_vec()) };
        for area in [Area::MainHeap, Area::Anonymous] {
            assert_eq!(total(&image.census(area).unwrap()), image.resident());
            image.atlas(area);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_whole_heap_is_counted_exactly(chunks in chunks()) {
        let (image, _) = HeapImage::of_chunks(&chunks);
        let census = image.census(Area::MainHeap).unwrap();
        prop_assert_eq!((census.live_heap, census.chunks), (live_bytes(&chunks), chunks.len() as u64));
        prop_assert_eq!((census.other, total(&census)), (0, image.resident()));
    }

    /// Growth is called from a megabyte on, so errors of this size cannot make a finding.
    #[test]
    fn a_torn_walk_misses_only_the_chunks_near_each_tear(
        chunks in chunks(),
        tears in prop::collection::vec((0..2000usize, prop_oneof![Just(0), 1u64 << 40.., 0..1000u64]), 1..6),
    ) {
        let (mut image, headers) = HeapImage::of_chunks(&chunks);
        tears.iter().for_each(|(chunk, garbage)| image.words[headers[*chunk]] = *garbage);
        let census = image.census(Area::MainHeap).unwrap();
        prop_assert!(census.live_heap.abs_diff(live_bytes(&chunks)) <= tears.len() as u64 * 10 * 640);
        prop_assert_eq!(total(&census), image.resident());
    }

    #[test]
    fn garbage_is_counted_once_and_absent_pages_are_never_read(
        words in prop::collection::vec(prop_oneof![any::<u64>(), 0..5000u64, BASE..BASE + 65536], 1..8192),
        absent_pages in prop::collection::vec(0..16u64, 0..6),
        head in prop_oneof![Just(POOL_HEAD), Just([BASE + 0x30, 0, 8192, 8192, 0, 0]), Just([0, 8194, 0, 0, 0, 0])],
        first_free in BASE..BASE + 20000,
    ) {
        let mut image = HeapImage { absent_pages, ..HeapImage::new(words) };
        image.words[..6].copy_from_slice(&head);
        if head == POOL_HEAD {
            image.words[1] = first_free;
        }
        for area in [Area::MainHeap, Area::Anonymous] {
            prop_assert_eq!(total(&image.census(area).unwrap()), image.resident());
        }
    }

    #[test]
    fn a_process_that_ends_or_execs_in_the_middle_gives_no_census(chunks in chunks(), reads in 0..8u64) {
        let (image, _) = HeapImage::of_chunks(&chunks);
        image.reads_left.set(reads);
        prop_assert!(image.census(Area::MainHeap).is_none());
    }
}

#[test]
fn one_mapping_may_hold_a_pool_a_large_chunk_and_other_pages() {
    let mut image = HeapImage { absent_pages: vec![6], ..HeapImage::new(vec![0; 10 * 512]) };
    image.words[..6].copy_from_slice(&POOL_HEAD);
    image.words[4 * 512 + 1] = (4 * PAGE) | 2;
    let census = image.census(Area::Anonymous).unwrap();
    assert_eq!((census.bins[Bin::of_python_class(1)] as u64, census.free_python), (320, 16384 - 320));
    assert_eq!((census.live_heap, census.other), (3 * PAGE, 2 * PAGE));
}

#[test]
fn a_block_is_free_in_mallocs_caches_and_live_once_reused_with_its_link_intact() {
    const KEY: u64 = 0x9e37_79b9_7f4a_7c15;
    let (last, in_cache, in_fast_bin) = (None, Some(0), Some(16));
    for (size, link, second_word, is_free) in [
        (34, last, KEY, true),
        (34, in_cache, KEY, true),
        (4, in_cache, KEY, true),
        (4, last, 0, true),
        (4, in_fast_bin, 0, true),
        (34, last, 0, false),
        (34, last, BASE, false),
        (34, in_cache, 0, false),
        (34, in_cache, 7, false),
        (4, in_cache, 0, false),
    ] {
        let (mut image, headers) = HeapImage::of_chunks(&[(size, true); 20]);
        let [block, next] = [3, 9].map(|chunk| headers[chunk] + 1);
        let address = |index: usize| BASE + index as u64 * 8;
        image.words[block] = link.map_or(0, |before| address(next) - before) ^ (address(block) / PAGE);
        (image.words[block + 1], image.words[next + 1]) = (second_word, KEY);
        let atlas = image.atlas(Area::MainHeap);
        let spot = atlas.locate(&|at| image.words.get((at - BASE) as usize / 8).copied(), address(block));
        assert_eq!(spot == Spot::Free, is_free, "{size} {link:?} {second_word}");
    }
}
