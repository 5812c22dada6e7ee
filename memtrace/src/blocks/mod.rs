//! The live blocks of each process, and how much of them each stack holds.

mod gpu;
mod leads;
mod ranges;
mod recent;
mod survivors;
mod tracks;

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

pub use self::gpu::{BurstEnd, Freed, GpuBlocks};
pub use self::leads::Leads;
use self::ranges::Ranges;
pub use self::recent::RecentGrowth;
pub use self::survivors::Survivors;
pub use self::tracks::{Owner, TrackId, Tracks};
use crate::series::{Bin, Lead, LeadKind, Level, MemoryKind, Sample, Series, Sort};

#[derive(Clone, Copy, Debug)]
pub struct Block {
    bytes: u64,
    track: TrackId,
    /// The time of the last sample before it was allocated, in milliseconds.
    born: u32,
}

/// A release whose call has not returned. Its blocks still count, but their addresses are free for reuse.
enum Unsettled {
    Block {
        memory: MemoryKind,
        address: u64,
        block: Option<Block>,
        chunk_bytes: u32,
    },
    /// With its size, if it may be a large heap block from before, and else zero.
    Range(ranges::Cut, u32),
}

/// The host's blocks of one process that were allocated since the attach and are not yet freed.
#[derive(Default)]
pub struct Blocks {
    heap: FxHashMap<u64, Block>,
    python: FxHashMap<u64, Block>,
    mapped: Ranges,
    /// What counts as pinned memory for as long as it is registered with CUDA, by the registered address.
    lent: BTreeMap<u64, Block>,
    /// By thread.
    unsettled: FxHashMap<u32, Vec<Unsettled>>,
    /// What page faults have counted. Only the end of the process takes it back.
    faulted: FxHashMap<TrackId, Level>,
    old_frees: FxHashMap<Sort, (Level, Series)>,
    /// Some of the pages that each stack has opened for Python's objects.
    pool_pages: FxHashMap<TrackId, Vec<Lead>>,
    /// Some of the blocks that were live when the probes came off.
    left: Leads,
}

impl Blocks {
    fn table(&mut self, memory: MemoryKind) -> &mut FxHashMap<u64, Block> {
        match memory {
            MemoryKind::Python => &mut self.python,
            _ => &mut self.heap,
        }
    }

    pub fn allocate(
        &mut self,
        tracks: &mut Tracks,
        memory: MemoryKind,
        address: u64,
        bytes: u64,
        track: TrackId,
    ) {
        // pymalloc leaves a block that shrinks with malloc, where it is counted.
        if memory == MemoryKind::Python && self.heap.contains_key(&address) {
            return;
        }
        // An address that is handed out again was freed, even if that event was lost.
        if let Some(stale) = self.table(memory).insert(address, tracks.add(track, bytes)) {
            tracks.remove(stale);
        }
    }

    /// `chunk_bytes` is the allocator's own word on the block's size, or zero.
    pub fn free(&mut self, tracks: &mut Tracks, memory: MemoryKind, address: u64, chunk_bytes: u32) {
        match self.table(memory).remove(&address) {
            Some(block) => tracks.remove(block),
            // `realloc` may call `free` on the block that it has already given up.
            None if self.is_unsettled(address) => {}
            None if self.lent.remove(&address).is_some() => {}
            None => self.count_old_chunk(memory, chunk_bytes),
        }
    }

    fn is_unsettled(&self, wanted: u64) -> bool {
        self.unsettled
            .values()
            .flatten()
            .any(|it| matches!(it, Unsettled::Block { address, .. } if *address == wanted))
    }

    fn count_old_chunk(&mut self, memory: MemoryKind, chunk_bytes: u32) {
        if memory == MemoryKind::Heap {
            let bin = if chunk_bytes == 0 { Bin::FOREIGN } else { Bin::of_chunk(chunk_bytes.into()) };
            self.count_old_free(Sort { memory, pool: None, bin }, chunk_bytes.into());
        }
    }

    pub fn count_old_free(&mut self, sort: Sort, bytes: u64) {
        let (total, _) = self.old_frees.entry(sort).or_default();
        *total = *total + Level::block(bytes.max(1));
    }

    /// Stops counting the heap block at the start of `range`, or the part of a mapping within it.
    pub fn lend(&mut self, tracks: &mut Tracks, range: Range<u64>) {
        let bytes = range.end - range.start;
        let block = match self.heap.get(&range.start).copied() {
            Some(block) if block.bytes > bytes.saturating_mul(2) => None,
            Some(block) => self.heap.remove(&range.start).inspect(|_| tracks.remove(block)),
            None => self.mapped.cut(&range).commit(tracks).map(|track| Block { bytes, track, born: 0 }),
        };
        self.lent.extend(block.map(|block| (range.start, block)));
    }

    pub fn take_back(&mut self, tracks: &mut Tracks, address: u64) {
        let Some(Block { bytes, track, .. }) = self.lent.remove(&address) else { return };
        match tracks.owner(track) {
            Owner { row: Owner::NO_ROW, .. } => self.map(tracks, address..address + bytes, track),
            owner => self.allocate(tracks, owner.memory, address, bytes, track),
        }
    }

    pub fn begin_free(&mut self, thread: u32, memory: MemoryKind, address: u64, chunk_bytes: u32) {
        let block = self.table(memory).remove(&address);
        self.lent.remove(&address);
        self.unsettled.entry(thread).or_default().push(Unsettled::Block {
            memory,
            address,
            block,
            chunk_bytes,
        });
    }

    pub fn map(&mut self, tracks: &mut Tracks, range: Range<u64>, track: TrackId) {
        // `MAP_FIXED` replaces what was there.
        self.mapped.cut(&range).commit(tracks);
        self.mapped.insert(range.start, tracks.add(track, range.end - range.start));
    }

    pub fn fault(&mut self, tracks: &mut Tracks, track: TrackId, bytes: u64) {
        tracks.add(track, bytes);
        let total = self.faulted.entry(track).or_default();
        *total = *total + Level::block(bytes);
    }

    pub fn note_pool_page(&mut self, track: TrackId, address: u64, born: f64) {
        let pages = self.pool_pages.entry(track).or_default();
        if pages.len() >= leads::MOST_A_TRACK {
            *pages = pages.iter().copied().step_by(2).collect();
        }
        pages.push(Lead { address, bytes: memtrace_ebpf::PAGE, born, kind: LeadKind::Page });
    }

    /// Looks at up to `most` blocks of each allocator.
    pub fn add_leads(&self, tracks: &Tracks, most: usize, leads: &mut Leads) {
        let allocated = [&self.heap, &self.python].into_iter().flat_map(|table| table.iter().take(most));
        for (address, block) in allocated.chain(self.mapped.by_address().take(most)) {
            leads.add_block(tracks, *address, block, LeadKind::Live);
        }
        for (track, pages) in &self.pool_pages {
            pages.iter().for_each(|page| leads.add(tracks.owner(*track), *page));
        }
        leads.add_all(&self.left);
    }

    pub fn begin_unmap(&mut self, thread: u32, range: Range<u64>, may_be_block: bool) {
        let chunk_bytes =
            if may_be_block { (range.end - range.start).min(u32::MAX.into()) as u32 } else { 0 };
        self.lent.extract_if(range.clone(), |_, _| true).for_each(drop);
        let cut = self.mapped.cut(&range);
        self.unsettled.entry(thread).or_default().push(Unsettled::Range(cut, chunk_bytes));
    }

    /// Ends the thread's innermost release. Returns the track of the mapping that it removed, if any.
    pub fn settle(&mut self, tracks: &mut Tracks, thread: u32, took_place: bool) -> Option<TrackId> {
        let releases = self.unsettled.get_mut(&thread)?;
        let release = releases.pop()?;
        if releases.is_empty() {
            self.unsettled.remove(&thread);
        }
        match (release, took_place) {
            (Unsettled::Block { block: Some(block), .. }, true) => tracks.remove(block),
            (Unsettled::Block { block: Some(block), memory, address, .. }, false) => {
                if let Some(other) = self.table(memory).insert(address, block) {
                    tracks.remove(other);
                }
            }
            (Unsettled::Block { memory, chunk_bytes, .. }, true) => self.count_old_chunk(memory, chunk_bytes),
            (Unsettled::Block { .. }, false) => {}
            (Unsettled::Range(cut, chunk_bytes), true) => {
                let track = cut.commit(tracks);
                if track.is_none() && chunk_bytes > 0 {
                    self.count_old_chunk(MemoryKind::Heap, chunk_bytes);
                }
                return track;
            }
            (Unsettled::Range(cut, _), false) => self.mapped.restore(cut, tracks),
        }
        None
    }

    /// Measures mappings, new ones first, for as long as `resident_bytes` answers.
    pub fn measure_mappings(
        &mut self,
        tracks: &mut Tracks,
        resident_bytes: impl FnMut(&Range<u64>) -> Option<u64>,
    ) {
        self.mapped.measure(tracks, resident_bytes);
    }

    pub fn sample(&mut self, sample: Sample) {
        for (total, series) in self.old_frees.values_mut().filter(|(total, series)| *total != series.last()) {
            series.record(sample, *total);
        }
    }

    pub fn with_old_frees(earlier: Vec<(Sort, Series)>) -> Self {
        let old_frees = earlier.into_iter().map(|(sort, series)| (sort, (series.last(), series)));
        Self { old_frees: old_frees.collect(), ..Self::default() }
    }

    pub fn old_frees(&self) -> Vec<(Sort, Series)> {
        self.old_frees.iter().map(|(sort, (_, series))| (*sort, series.clone())).collect()
    }

    /// The live blocks, or a sample of `most` from each allocator.
    pub fn live(&self, most: usize) -> impl Iterator<Item = &Block> {
        let allocated =
            [&self.heap, &self.python].into_iter().flat_map(move |table| table.values().take(most));
        allocated.chain(self.mapped.blocks().take(most))
    }

    /// Lets go of the blocks whose releases will not be seen from now on. Their tracks stand still.
    pub fn leave_to_bursts(&mut self, tracks: &mut Tracks) {
        let tables = [&mut self.heap, &mut self.python].map(std::mem::take);
        for (address, block) in tables.iter().flatten() {
            tracks.count(block);
            self.left.add_block(tracks, *address, block, LeadKind::Unchecked);
        }
        self.lent.retain(|_, block| !tracks.owner(block.track).needs_every_call());
        let is_followed = |it: &Unsettled| {
            !matches!(it, Unsettled::Block { memory: MemoryKind::Heap | MemoryKind::Python, .. })
        };
        self.unsettled.retain(|_, releases| {
            releases.retain(is_followed);
            !releases.is_empty()
        });
    }

    pub fn live_count(&self) -> usize {
        self.heap.len() + self.python.len()
    }

    /// For a process that has ended or runs a new program.
    pub fn clear(&mut self, tracks: &mut Tracks) {
        while let Some(thread) = self.unsettled.keys().next().copied() {
            self.settle(tracks, thread, true);
        }
        let tables = [&mut self.heap, &mut self.python].map(std::mem::take);
        tables.into_iter().flat_map(FxHashMap::into_values).for_each(|block| tracks.remove(block));
        self.lent.clear();
        (self.pool_pages, self.left) = Default::default();
        self.faulted.drain().for_each(|(track, level)| tracks.subtract(track, level));
        self.mapped.cut(&(0..u64::MAX)).commit(tracks);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::series::Basis;
    use crate::stacks::store::StackId;

    pub fn track(tracks: &mut Tracks, memory: MemoryKind, stack: u32) -> TrackId {
        tracks.find(Owner {
            process: 0,
            memory,
            basis: Basis::Blocks,
            device: None,
            row: 0,
            native: StackId(stack),
            python: StackId::EMPTY,
        })
    }

    #[test]
    fn another_thread_may_take_the_address_that_realloc_gave_up() {
        let (mut blocks, mut tracks) = (Blocks::default(), Tracks::default());
        let [first, second] = [1, 2].map(|stack| track(&mut tracks, MemoryKind::Heap, stack));
        blocks.allocate(&mut tracks, MemoryKind::Heap, 0x10, 100, first);
        blocks.begin_free(1, MemoryKind::Heap, 0x10, 112);
        blocks.allocate(&mut tracks, MemoryKind::Heap, 0x10, 90, second);
        assert_eq!(tracks.outstanding(first), Level::block(100));
        blocks.settle(&mut tracks, 1, true);
        assert_eq!([first, second].map(|it| tracks.outstanding(it)), [Level::default(), Level::block(90)]);
    }

    proptest! {
        #[test]
        fn mappings_agree_with_a_table_of_pages(
            calls in prop::collection::vec((0..3u8, 0..40u64, 1..20u64, 1..4u32), 1..60)
        ) {
            let (mut blocks, mut tracks) = (Blocks::default(), Tracks::default());
            let mut pages = [None; 60];
            for (number, (call, start, length, stack)) in calls.into_iter().enumerate() {
                let touched = &mut pages[start as usize..(start + length) as usize];
                if call == 0 {
                    let id = track(&mut tracks, MemoryKind::Mapping, stack);
                    blocks.map(&mut tracks, start..start + length, id);
                    touched.fill(Some((stack, number)));
                } else {
                    blocks.begin_unmap(1, start..start + length, false);
                    blocks.settle(&mut tracks, 1, call == 1);
                    if call == 1 {
                        touched.fill(None);
                    }
                }
                blocks.measure_mappings(&mut tracks, |range| Some((range.end - range.start) / 2));
            }
            for stack in 1..4 {
                let runs = pages.chunk_by(|a, b| a == b).filter(|run| run[0].is_some_and(|(it, _)| it == stack));
                let expected = runs.fold(Level::default(), |sum, run| sum + Level::block(run.len() as u64));
                let id = track(&mut tracks, MemoryKind::Mapping, stack);
                prop_assert_eq!(tracks.outstanding(id), expected);
            }
        }
    }
}
