//! One process's blocks of GPU and pinned memory.

mod physical;
mod pooled;

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use self::physical::Physical;
pub use self::pooled::{BurstEnd, Pooled};
use super::{Block, Leads, TrackId, Tracks};
use crate::series::LeadKind;

/// Numbers the blocks in the order in which they came.
type Serial = u64;

/// The blocks of the calls whose probes stay on, and the pools'.
#[derive(Default)]
pub struct GpuBlocks {
    by_address: BTreeMap<u64, (Block, Serial)>,
    physical: Physical,
    pub pooled: Pooled,
    serial: Serial,
    /// By thread: the last block that came before its running release began.
    freeing: FxHashMap<u32, Serial>,
}

/// What a release has found at its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freed {
    Followed(TrackId),
    /// A pool's block from before the first whole step of the running burst.
    Early,
    /// Also where another thread's new block has already pushed it out.
    Other,
    Unknown,
}

impl GpuBlocks {
    pub fn next_serial(&mut self) -> Serial {
        self.serial += 1;
        self.serial
    }

    pub fn allocate(&mut self, tracks: &mut Tracks, address: u64, bytes: u64, track: TrackId) {
        let new = (tracks.add(track, bytes), self.next_serial());
        // An address that is handed out again was freed, even if its release has yet to return.
        if let Some((stale, _)) = self.by_address.insert(address, new) {
            tracks.remove(stale);
        }
    }

    pub fn begin_free(&mut self, thread: u32) {
        self.freeing.insert(thread, self.serial);
    }

    /// The newest block that the thread's call, which has returned, can have released.
    pub fn end_free(&mut self, thread: u32) -> Serial {
        self.freeing.remove(&thread).unwrap_or(self.serial)
    }

    pub fn free(&mut self, tracks: &mut Tracks, address: u64, newest: Serial) -> Freed {
        match self.by_address.get(&address).copied() {
            Some((_, serial)) if serial > newest => Freed::Other,
            Some((block, _)) => {
                self.by_address.remove(&address);
                tracks.remove(block);
                Freed::Followed(block.track)
            }
            None => Freed::Unknown,
        }
    }

    pub fn create(&mut self, tracks: &mut Tracks, handle: u64, bytes: u64, track: TrackId) {
        let (block, serial) = (tracks.add(track, bytes), self.next_serial());
        self.physical.create(tracks, handle, block, serial);
    }

    pub fn map(&mut self, tracks: &mut Tracks, addresses: Range<u64>, handle: u64) {
        let serial = self.next_serial();
        self.physical.map(tracks, addresses, handle, serial);
    }

    pub fn unmap(&mut self, tracks: &mut Tracks, addresses: Range<u64>, newest: Serial) {
        self.physical.unmap(tracks, addresses, newest);
    }

    pub fn retain(&mut self, handle: u64) {
        self.physical.retain(handle);
    }

    /// Whether the handle is one from since the attach.
    pub fn release(&mut self, tracks: &mut Tracks, handle: u64, newest: Serial) -> bool {
        self.physical.release(tracks, handle, newest)
    }

    /// The track of the block in which `address` lies, and whether that is physical memory.
    pub fn around(&self, address: u64) -> Option<(TrackId, bool)> {
        let before = self.by_address.range(..=address).next_back();
        let whole = before.filter(|(start, (block, _))| address - **start < block.bytes);
        let whole = whole.map(|(_, (block, _))| block.track).or_else(|| self.pooled.async_around(address));
        whole.map(|track| (track, false)).or_else(|| Some((self.physical.around(address)?, true)))
    }

    pub fn live(&self) -> impl Iterator<Item = &Block> {
        let followed = self.by_address.values().map(|(block, _)| block).chain(self.physical.blocks());
        followed.chain(self.pooled.blocks())
    }

    pub fn add_leads(&self, tracks: &Tracks, most: usize, leads: &mut Leads) {
        for (address, (block, _)) in self.by_address.iter().take(most) {
            leads.add_block(tracks, *address, block, LeadKind::Live);
        }
        self.pooled.add_leads(tracks, most, leads);
    }

    /// Frees the blocks that CUDA's calls have made for these tracks.
    pub fn reset(&mut self, tracks: &mut Tracks, is_lost: impl Fn(&Tracks, TrackId) -> bool) {
        let lost: Vec<_> =
            self.by_address.extract_if(.., |_, (block, _)| is_lost(tracks, block.track)).collect();
        lost.into_iter().for_each(|(_, (block, _))| tracks.remove(block));
    }

    /// For a process that has ended or runs a new program.
    pub fn clear(&mut self, tracks: &mut Tracks, now: f64) {
        self.reset(tracks, |_, _| true);
        std::mem::take(&mut self.physical).blocks().for_each(|block| tracks.remove(*block));
        self.pooled.clear(tracks, now);
        self.freeing.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::blocks::tests::track;
    use crate::series::{Level, MemoryKind};

    #[test]
    fn a_release_spares_the_block_that_another_thread_has_put_at_its_address() {
        let (mut blocks, mut tracks) = (GpuBlocks::default(), Tracks::default());
        let [first, second] = [1, 2].map(|stack| track(&mut tracks, MemoryKind::Gpu, stack));
        blocks.allocate(&mut tracks, 0x10, 100, first);
        blocks.begin_free(7);
        blocks.allocate(&mut tracks, 0x10, 90, second);
        let newest = blocks.end_free(7);
        assert_eq!(blocks.free(&mut tracks, 0x10, newest), Freed::Other);
        assert_eq!([first, second].map(|it| tracks.outstanding(it)), [Level::default(), Level::block(90)]);
    }

    #[test]
    fn physical_memory_lasts_while_it_has_a_handle_or_a_mapping() {
        let (mut blocks, mut tracks) = (GpuBlocks::default(), Tracks::default());
        let [first, second] = [1, 2].map(|stack| track(&mut tracks, MemoryKind::Gpu, stack));
        blocks.create(&mut tracks, 1, 100, first);
        blocks.map(&mut tracks, 1000..1100, 1);
        blocks.map(&mut tracks, 2000..2100, 1);
        blocks.release(&mut tracks, 1, Serial::MAX);
        blocks.unmap(&mut tracks, 1000..2000, Serial::MAX);
        assert_eq!((blocks.around(1099), blocks.around(2099)), (None, Some((first, true))));
        // The handle's number may now be given out again.
        blocks.create(&mut tracks, 1, 50, second);
        assert_eq!(tracks.outstanding(first), Level::block(100));
        blocks.unmap(&mut tracks, 2000..2100, Serial::MAX);
        assert_eq!([first, second].map(|it| tracks.outstanding(it)), [Level::default(), Level::block(50)]);
    }
}
