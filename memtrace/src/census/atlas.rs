//! Finds the block around an address. A census leaves landmarks, from which headers are read as they are now.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use memtrace_ebpf::PAGE;

use super::glibc::{self, PREVIOUS_IN_USE};
use super::pools::{POOL_BYTES, Pool};

/// A landmark may have been merged into its neighbour since the census.
const MOST_LANDMARKS_TRIED: usize = 4;
/// From the last landmark, this leads through all that the heap has grown by.
const MOST_CHUNKS_WALKED: usize = 1 << 16;
const CHUNKS_A_LATER_LANDMARK: usize = 16;
/// The largest chunks that a thread's cache and a fast bin take.
const LARGEST_CACHED: u64 = 1040;
const LARGEST_FAST: u64 = 160;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Spot {
    /// In a live block. A chunk's last word, which is also the start of the next one's header, is left out.
    Block(Range<u64>),
    Free,
    /// Neither glibc's nor pymalloc's.
    Foreign,
}

/// All in the order of addresses.
#[derive(Clone, Debug, Default)]
pub struct Atlas {
    /// The first chunk of each page in which one begins.
    landmarks: Vec<u64>,
    /// From long walks, as through what the heap has grown by since.
    later_landmarks: RefCell<BTreeSet<u64>>,
    /// With the room into which each may grow.
    pub(super) heaps: Vec<Range<u64>>,
    pub(super) mapped_chunks: Vec<Range<u64>>,
    pub resident: u64,
}

fn around(ranges: &[Range<u64>], address: u64) -> Option<&Range<u64>> {
    ranges.get(ranges.partition_point(|range| range.end <= address)).filter(|range| range.contains(&address))
}

impl Atlas {
    #[inline]
    pub(super) fn note_chunk(&mut self, chunk: u64) {
        if self.landmarks.last().is_none_or(|last| last / PAGE < chunk / PAGE) {
            self.landmarks.push(chunk);
        }
    }

    /// As of the census.
    pub fn is_one_block(&self, range: &Range<u64>) -> bool {
        let next = self.landmarks.get(self.landmarks.partition_point(|chunk| *chunk < range.start - PAGE));
        around(&self.mapped_chunks, range.start).is_some_and(|chunk| range.end <= chunk.end)
            || around(&self.heaps, range.start)
                .is_some_and(|heap| next.is_some_and(|it| (range.end..heap.end).contains(it)))
    }

    pub fn locate(&self, word: &impl Fn(u64) -> Option<u64>, address: u64) -> Spot {
        if let Some(chunk) = around(&self.mapped_chunks, address) {
            let is_there = word(chunk.start + 8).is_some_and(|header| header & glibc::IS_MAPPED != 0);
            return if is_there { Spot::Block(chunk.start + 16..chunk.end) } else { Spot::Free };
        }
        if let Some(heap) = around(&self.heaps, address) {
            let before = &self.landmarks[..self.landmarks.partition_point(|chunk| chunk + 16 <= address)];
            let later =
                self.later_landmarks.borrow().range(..=address.saturating_sub(16)).next_back().copied();
            let landmarks = later
                .filter(|later| Some(later) > before.last())
                .into_iter()
                .chain(before.iter().rev().copied());
            let mut landmarks = landmarks.take(MOST_LANDMARKS_TRIED).take_while(|it| heap.contains(it));
            return landmarks.find_map(|chunk| self.walk(word, chunk, address)).unwrap_or(Spot::Foreign);
        }
        pool_around(word, address).map_or(Spot::Foreign, |pool| in_pool(word, &pool, address))
    }

    /// The live blocks that begin in a page of a pool.
    pub fn pool_blocks(word: &impl Fn(u64) -> Option<u64>, page: u64) -> Vec<Range<u64>> {
        let Some(pool) = pool_around(word, page) else { return Vec::new() };
        let starts =
            pool.used().step_by(Pool::block_bytes(pool.class) as usize).filter(|it| it / PAGE == page / PAGE);
        starts
            .filter_map(
                |start| if let Spot::Block(block) = in_pool(word, &pool, start) { Some(block) } else { None },
            )
            .collect()
    }

    fn walk(&self, word: &impl Fn(u64) -> Option<u64>, mut chunk: u64, address: u64) -> Option<Spot> {
        let start = chunk;
        for count in 1..MOST_CHUNKS_WALKED {
            if count % CHUNKS_A_LATER_LANDMARK == 0 && chunk - start > 2 * PAGE {
                self.later_landmarks.borrow_mut().insert(chunk);
            }
            let size = glibc::size_of(word(chunk + 8)?)?;
            let next = chunk + size;
            if address < next + 8 {
                // The top chunk has no successor.
                let is_used = word(next + 8)
                    .is_some_and(|header| glibc::size_of(header).is_some() && header & PREVIOUS_IN_USE != 0);
                let is_live = is_used && address >= chunk + 16 && !is_cached(word, chunk + 16, size);
                return Some(if is_live { Spot::Block(chunk + 16..next) } else { Spot::Free });
            }
            chunk = next;
        }
        None
    }
}

/// In a thread's cache or a fast bin, whose links glibc masks with their own address since 2.32.
fn is_cached(word: &impl Fn(u64) -> Option<u64>, block: u64, size: u64) -> bool {
    let Some(next) = word(block).map(|link| link ^ (block / PAGE)).filter(|_| size <= LARGEST_CACHED) else {
        return false;
    };
    let is_alike = |header: u64| word(header).and_then(glibc::size_of) == Some(size);
    // The link outlasts the block's reuse unless its owner writes there. The cache's key after it is cleared.
    let key = word(block + 8).filter(|key| *key != 0);
    let may_be_fast = size <= LARGEST_FAST;
    match next {
        // Since 2.34 the key is random, and so looks like neither a pointer nor a count.
        0 => may_be_fast || key.is_some_and(|key| key >> 47 != 0),
        _ if !next.is_multiple_of(16) || next >> 47 != 0 => false,
        _ if may_be_fast && is_alike(next + 8) => true,
        _ => key.is_some() && word(next + 8) == key && is_alike(next - 8),
    }
}

fn pool_around(word: &impl Fn(u64) -> Option<u64>, address: u64) -> Option<Pool> {
    POOL_BYTES.into_iter().rev().find_map(|bytes| {
        let start = address & !(bytes - 1);
        let head = std::array::from_fn(|index| word(start + index as u64 * 8).unwrap_or(0));
        Pool::parse(start, &head).filter(|pool| pool.bytes == bytes)
    })
}

fn in_pool(word: &impl Fn(u64) -> Option<u64>, pool: &Pool, address: u64) -> Spot {
    let (used, size) = (pool.used(), Pool::block_bytes(pool.class));
    if !used.contains(&address) {
        return Spot::Free;
    }
    let start = address - (address - used.start) % size;
    let free = std::iter::successors(Some(pool.first_free), |block| word(*block));
    // A torn list may be a cycle.
    let mut free = free.take_while(|block| used.contains(block)).take((pool.bytes / size) as usize);
    let may_be_link = word(start).is_none_or(|first| first == 0 || used.contains(&first));
    if may_be_link && free.any(|block| block == start) {
        Spot::Free
    } else {
        Spot::Block(start..start + size)
    }
}
