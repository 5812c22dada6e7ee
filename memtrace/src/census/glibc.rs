//! Walks the chunks of glibc's malloc.
//!
//! A chunk's second word is its size, whose lowest bit says whether the chunk before it is in use.
//! Chunks in the tcache and the fast bins keep that bit, and so count as live.

use std::ops::Range;

use memtrace_ebpf::PAGE;

use super::Census;
use super::region::{Image, Region};
use crate::series::Bin;

pub const PREVIOUS_IN_USE: u64 = 1;
pub const IS_MAPPED: u64 = 2;
const SMALLEST_CHUNK: u64 = 32;
pub const THREAD_ARENA_BYTES: u64 = 64 << 20;
/// A full arena ends in two stub chunks.
const FENCE_BYTES: u64 = 64;
/// The heap may have grown since its mapping was listed, but then only its last part is affected.
const MOVING_END_BYTES: u64 = 4 << 20;
/// A walk that has lost its way goes on at this many headers that lead from one to the next.
const CHAIN: usize = 8;
/// A longer gap is no torn chunk, but something other than malloc's.
const LONGEST_TORN_GAP: u64 = 1 << 20;
/// Bounds the time that a corrupt heap can take.
const MOST_TRIES: u32 = 200_000;

/// The length in use of the thread arena whose `heap_info` is `head`.
pub fn thread_arena(address: u64, head: &[u64; 6]) -> Option<u64> {
    let [arena, previous, used, writable, ..] = *head;
    let is_arena = address.is_multiple_of(THREAD_ARENA_BYTES)
        && matches!(arena % THREAD_ARENA_BYTES, 0x20 | 0x30)
        && previous.is_multiple_of(THREAD_ARENA_BYTES)
        && used.is_multiple_of(PAGE)
        && (PAGE..=writable.min(THREAD_ARENA_BYTES)).contains(&used);
    is_arena.then_some(used)
}

/// The length of a chunk that has a mapping to itself. An aligned one keeps this first header too.
pub fn mapped_chunk(head: &[u64; 6]) -> Option<u64> {
    (head[0] == 0 && head[1] % PAGE == IS_MAPPED && head[1] > PAGE).then(|| head[1] - IS_MAPPED)
}

#[inline]
pub fn size_of(header: u64) -> Option<u64> {
    (header & (IS_MAPPED | 8) == 0 && (SMALLEST_CHUNK..1 << 46).contains(&header)).then_some(header & !7)
}

pub fn walk<I: Image>(region: &mut Region<I>, heap: Range<u64>, census: &mut Census) {
    let mut tries = MOST_TRIES;
    let (mut done, mut search_from) = (heap.start, heap.start);
    while done < heap.end {
        let start = find_chain(region, search_from, heap.end, &mut tries).unwrap_or(heap.end);
        let gap = region.resident(done..start);
        *(if start - done <= LONGEST_TORN_GAP { &mut census.live_heap } else { &mut census.other }) += gap;
        done = follow(region, start, heap.end, census);
        search_from = done + 16;
    }
}

/// Counts chunks from `chunk` on, and returns where the chain ended.
fn follow<I: Image>(region: &mut Region<I>, mut chunk: u64, end: u64, census: &mut Census) -> u64 {
    let Some(mut size) = region.word(chunk + 8).and_then(size_of).filter(|_| chunk < end) else {
        return chunk;
    };
    loop {
        if let Some(atlas) = &mut census.atlas {
            atlas.note_chunk(chunk);
        }
        let next = chunk + size;
        if next + FENCE_BYTES > end {
            if next > end && end - chunk > MOVING_END_BYTES {
                return chunk;
            }
            census.free_heap += region.resident(chunk..end);
            return end;
        }
        let resident = region.resident(chunk..next);
        let header = region.word(next + 8).unwrap_or(0);
        let Some(next_size) = size_of(header) else { return chunk };
        // A free chunk repeats its size at its end.
        let is_free = header & PREVIOUS_IN_USE == 0 && region.word(next) == Some(size);
        if is_free {
            census.free_heap += resident;
        } else {
            census.live_heap += resident;
            census.bins[Bin::of_chunk(size)] += size as i64 as f64;
        }
        census.chunks += 1;
        (chunk, size) = (next, next_size);
    }
}

fn find_chain<I: Image>(
    region: &mut Region<I>,
    mut candidate: u64,
    end: u64,
    tries: &mut u32,
) -> Option<u64> {
    while candidate < end {
        let Some(header) = region.word(candidate + 8) else {
            candidate = region.next_resident(candidate + 16)?;
            continue;
        };
        if size_of(header).is_some_and(|size| size <= end - candidate) {
            *tries = tries.checked_sub(1)?;
            if starts_chain(region, candidate, end) {
                return Some(candidate);
            }
        }
        candidate += 16;
    }
    None
}

fn starts_chain<I: Image>(region: &Region<I>, mut chunk: u64, end: u64) -> bool {
    for _ in 0..CHAIN {
        match region.peek(chunk + 8).and_then(|[header]| size_of(header)) {
            Some(size) if size <= end - chunk => chunk += size,
            _ => return false,
        }
        if chunk + FENCE_BYTES > end {
            break;
        }
    }
    true
}
