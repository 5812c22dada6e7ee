//! The memory of `cuMemCreate`, which lasts until its handle is released and its last mapping is gone.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::Serial;
use crate::blocks::{Block, TrackId, Tracks};

struct Allocation {
    block: Block,
    handle: u64,
    retains: u32,
    mappings: u32,
}

struct Mapping {
    end: u64,
    allocation: Serial,
    serial: Serial,
}

#[derive(Default)]
pub struct Physical {
    allocations: FxHashMap<Serial, Allocation>,
    handles: FxHashMap<u64, Serial>,
    mappings: BTreeMap<u64, Mapping>,
}

impl Physical {
    /// Changes an allocation's references, and frees it when none is left.
    fn change(&mut self, tracks: &mut Tracks, serial: Serial, change: impl FnOnce(&mut Allocation)) {
        let Some(allocation) = self.allocations.get_mut(&serial) else { return };
        change(allocation);
        if allocation.retains == 0 && allocation.mappings == 0 {
            tracks.remove(allocation.block);
            if self.handles.get(&allocation.handle) == Some(&serial) {
                self.handles.remove(&allocation.handle);
            }
            self.allocations.remove(&serial);
        }
    }

    pub fn create(&mut self, tracks: &mut Tracks, handle: u64, block: Block, serial: Serial) {
        self.allocations.insert(serial, Allocation { block, handle, retains: 1, mappings: 0 });
        if let Some(stale) = self.handles.insert(handle, serial) {
            self.change(tracks, stale, |it| it.retains = 0);
        }
    }

    pub fn map(&mut self, tracks: &mut Tracks, addresses: Range<u64>, handle: u64, serial: Serial) {
        self.unmap(tracks, addresses.clone(), serial);
        if let Some(allocation) = self.handles.get(&handle).copied().filter(|_| !addresses.is_empty()) {
            self.mappings.insert(addresses.start, Mapping { end: addresses.end, allocation, serial });
            self.change(tracks, allocation, |it| it.mappings += 1);
        }
    }

    /// The driver unmaps only whole mappings.
    pub fn unmap(&mut self, tracks: &mut Tracks, addresses: Range<u64>, newest: Serial) {
        let gone: Vec<_> =
            self.mappings.extract_if(addresses, |_, mapping| mapping.serial <= newest).collect();
        gone.into_iter()
            .for_each(|(_, mapping)| self.change(tracks, mapping.allocation, |it| it.mappings -= 1));
    }

    pub fn retain(&mut self, handle: u64) {
        if let Some(allocation) = self.handles.get(&handle).and_then(|it| self.allocations.get_mut(it)) {
            allocation.retains = allocation.retains.saturating_add(1);
        }
    }

    pub fn release(&mut self, tracks: &mut Tracks, handle: u64, newest: Serial) -> bool {
        let Some(serial) = self.handles.get(&handle).copied() else { return false };
        if serial <= newest {
            self.change(tracks, serial, |it| it.retains = it.retains.saturating_sub(1));
        }
        true
    }

    pub fn around(&self, address: u64) -> Option<TrackId> {
        let (_, mapping) = self.mappings.range(..=address).next_back().filter(|(_, it)| address < it.end)?;
        Some(self.allocations.get(&mapping.allocation)?.block.track)
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.allocations.values().map(|allocation| &allocation.block)
    }
}
