//! Sorts a process's anonymous pages by what they hold, from the allocators' own headers.
//!
//! The target keeps running, so anything read here may be torn. Only resident pages are ever read.

mod atlas;
mod fingerprint;
mod glibc;
mod pools;
mod region;
#[cfg(test)]
pub mod tests;
mod types;

use std::ops::Range;
use std::time::Instant;

use memtrace_ebpf::PAGE;
use rustc_hash::FxHashMap;

pub use self::atlas::{Atlas, Spot};
pub use self::fingerprint::{Fingerprint, Home};
pub use self::pools::Pool;
pub use self::region::Image;
use self::region::Region;
pub use self::types::TypeCounts;
use self::types::TypeReader;
use crate::series::{Bin, Bins};

/// Stretches of other memory are listed from this length on.
const LEAST_LISTED_STRETCH: u64 = 4 << 20;
const ROOM_TO_GROW: u64 = 256 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Area {
    /// Below the program break.
    MainHeap,
    Anonymous,
    /// A file's private, written pages, such as a library's variables.
    Data,
}

/// Resident bytes, unless said otherwise.
#[derive(Clone, Debug, Default)]
pub struct Census {
    pub live_heap: u64,
    pub free_heap: u64,
    /// The parts of `free_heap` in the arenas of threads, by the arena's address.
    free_by_arena: FxHashMap<u64, u64>,
    pub chunks: u64,
    /// Chunks count by their size here, resident or not.
    pub bins: Bins,
    pub free_python: u64,
    pub other: u64,
    /// The large stretches among `other`, with their resident bytes.
    pub stretches: Vec<(Range<u64>, u64)>,
    pub types: Option<TypeCounts>,
    /// Only where it is asked for.
    atlas: Option<Atlas>,
}

impl Census {
    /// Free heap that threads could share, were there only one arena.
    pub fn stranded_free(&self) -> u64 {
        self.free_by_arena.values().sum::<u64>() - self.free_by_arena.values().max().unwrap_or(&0)
    }
}

/// `None` if the process has gone. Counting types reads every Python object, not only the pools' headers.
pub fn take(image: &impl Image, areas: &[(Range<u64>, Area)], count_types: bool) -> Option<Census> {
    // All residency is noted first, so that it agrees with the kernel's counters of the same moment.
    let regions = areas.iter().map(|(range, area)| Some((Region::new(image, range.clone())?, *area)));
    let regions: Vec<_> = regions.collect::<Option<_>>()?;
    let mut census = Census::default();
    let mut types = count_types.then(|| TypeReader::new(image));
    regions.into_iter().for_each(|(region, area)| count(region, area, &mut census, types.as_mut()));
    census.bins[Bin::FOREIGN] = census.other as f64;
    census.types = types.map(TypeReader::finish);
    image.is_alive().then_some(census)
}

/// `None` if the process has gone or the time is up.
pub fn chart(image: &impl Image, areas: &[(Range<u64>, Area)], deadline: Instant) -> Option<Atlas> {
    let mut census = Census { atlas: Some(Atlas::default()), ..Census::default() };
    for (index, (range, area)) in areas.iter().enumerate() {
        count(
            Region::new(image, range.clone()).filter(|_| Instant::now() < deadline)?,
            *area,
            &mut census,
            None,
        );
        if let Some(atlas) = census.atlas.as_mut().filter(|_| *area == Area::MainHeap) {
            let next = areas.get(index + 1).map_or(u64::MAX, |(next, _)| next.start);
            atlas.heaps.push(range.start..next.min(range.end + ROOM_TO_GROW));
        }
    }
    let mut atlas = census.atlas?;
    atlas.resident = census.live_heap + census.free_heap + census.other;
    Some(atlas)
}

fn count<I: Image>(
    mut region: Region<I>,
    area: Area,
    census: &mut Census,
    types: Option<&mut TypeReader<I>>,
) {
    let whole = region.range();
    match area {
        Area::MainHeap => glibc::walk(&mut region, whole, census),
        Area::Anonymous => sort_pages(&mut region, census, types),
        Area::Data => census.other += region.resident(whole),
    }
}

/// The kernel merges neighbouring mappings, so one region may hold arenas, large chunks and pools.
fn sort_pages<I: Image>(region: &mut Region<I>, census: &mut Census, mut types: Option<&mut TypeReader<I>>) {
    let whole = region.range();
    let (mut other_since, mut next) = (whole.start, whole.start);
    while let Some(page) = region.next_resident(next) {
        let head = region.peek(page).unwrap_or_default();
        let room = whole.end - page;
        let length = if let Some(length) = glibc::thread_arena(page, &head).map(|length| length.min(room)) {
            let before = census.free_heap;
            glibc::walk(region, page..page + length, census);
            *census.free_by_arena.entry(head[0]).or_default() += census.free_heap - before;
            census
                .atlas
                .iter_mut()
                .for_each(|atlas| atlas.heaps.push(page..page + glibc::THREAD_ARENA_BYTES));
            length
        } else if let Some(length) = glibc::mapped_chunk(&head).filter(|length| *length <= room) {
            census.live_heap += region.resident(page..page + length);
            census.bins[Bin::of_chunk(length)] += length as f64;
            census.chunks += 1;
            census.atlas.iter_mut().for_each(|atlas| atlas.mapped_chunks.push(page..page + length));
            length
        } else if let Some(pool) = Pool::parse(page, &head).filter(|pool| pool.bytes <= room) {
            let resident = region.resident(page..page + pool.bytes);
            let live = pool.live_bytes().min(resident);
            census.bins[Bin::of_python_class(pool.class)] += live as f64;
            census.free_python += resident - live;
            types.iter_mut().for_each(|types| types.count(region, &pool));
            pool.bytes
        } else {
            next = page + PAGE;
            continue;
        };
        count_other(region, other_since..page, census);
        (other_since, next) = (page + length, page + length);
    }
    count_other(region, other_since..whole.end, census);
}

fn count_other<I: Image>(region: &Region<I>, stretch: Range<u64>, census: &mut Census) {
    let resident = region.resident(stretch.clone());
    census.other += resident;
    if stretch.end - stretch.start >= LEAST_LISTED_STRETCH && resident > 0 {
        census.stretches.push((stretch, resident));
    }
}
