//! The totals of each stack in each process, and their samples.

use rustc_hash::FxHashMap;

use super::Block;
use crate::series::{Basis, Device, History, Level, MemoryKind, Sample};
use crate::stacks::store::StackId;

const LEAST_KEPT_BYTES: u64 = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TrackId(u32);

/// Who allocated a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Owner {
    pub process: u32,
    pub memory: MemoryKind,
    pub basis: Basis,
    pub device: Option<Device>,
    /// The function that was called, as a row of the probe table. Syscalls and faults have none.
    pub row: u16,
    pub native: StackId,
    pub python: StackId,
}

struct LiveTrack {
    owner: Owner,
    outstanding: Level,
    resident: u64,
    has_changed: bool,
    is_hidden: bool,
    /// Most stacks never hold a block when a sample is taken, and never get one.
    history: Option<Box<History>>,
}

#[derive(Default)]
pub struct Tracks {
    ids: FxHashMap<Owner, TrackId>,
    all: Vec<LiveTrack>,
    changed: Vec<TrackId>,
    vacant: Vec<TrackId>,
    /// The time of the last sample. It wraps after 49 days.
    now_ms: u32,
}

impl Owner {
    pub const NO_ROW: u16 = u16::MAX;

    fn is_mapping(&self) -> bool {
        self.row == Self::NO_ROW && self.basis == Basis::Blocks && self.memory != MemoryKind::Heap
    }

    /// Whether its totals are right only while the allocators' probes stay on.
    pub fn needs_every_call(&self) -> bool {
        self.row != Self::NO_ROW && self.basis == Basis::Blocks && !self.memory.is_from_cuda()
    }
}

impl Tracks {
    pub fn find(&mut self, owner: Owner) -> TrackId {
        *self.ids.entry(owner).or_insert_with(|| {
            let outstanding = Level::default();
            let track = LiveTrack {
                owner,
                outstanding,
                resident: 0,
                has_changed: false,
                is_hidden: false,
                history: None,
            };
            match self.vacant.pop() {
                Some(id) => {
                    self.all[id.0 as usize] = track;
                    id
                }
                None => {
                    self.all.push(track);
                    TrackId(self.all.len() as u32 - 1)
                }
            }
        })
    }

    /// Recycles the tracks of a process that has ended, except those that ever held much.
    pub fn forget_small(&mut self, process: u32) {
        for (_, id) in self.ids.extract_if(|owner, _| owner.process == process) {
            let history = &mut self.all[id.0 as usize].history;
            history.take_if(|history| history.peak_bytes < LEAST_KEPT_BYTES);
            self.vacant.extend(history.is_none().then_some(id));
        }
    }

    /// Recycles all that is left of a process that has ended.
    pub fn forget(&mut self, process: u32) {
        for (id, track) in (0..).map(TrackId).zip(&mut self.all) {
            if track.owner.process == process && track.history.take().is_some() {
                self.vacant.push(id);
            }
        }
    }

    pub fn count_of_tracks(&self) -> usize {
        self.all.len()
    }

    /// Who has allocated a block, if that was within so many seconds of the last sample.
    pub fn if_young(&self, block: &Block, seconds: f64) -> Option<(Owner, Level)> {
        let track = &self.all[block.track.0 as usize];
        let is_young = f64::from(self.now_ms.wrapping_sub(block.born)) <= seconds * 1e3;
        (is_young && !track.is_hidden).then_some((track.owner, Level::block(block.bytes)))
    }

    pub fn owner(&self, id: TrackId) -> Owner {
        self.all[id.0 as usize].owner
    }

    /// Leaves a track out of every report, as when its blocks are only the room for others.
    pub fn hide(&mut self, id: TrackId) {
        self.all[id.0 as usize].is_hidden = true;
    }

    pub fn is_hidden(&self, id: TrackId) -> bool {
        self.all[id.0 as usize].is_hidden
    }

    pub fn outstanding(&self, id: TrackId) -> Level {
        self.all[id.0 as usize].outstanding
    }

    fn change(&mut self, id: TrackId) -> &mut LiveTrack {
        let track = &mut self.all[id.0 as usize];
        if !std::mem::replace(&mut track.has_changed, true) {
            self.changed.push(id);
        }
        track
    }

    pub(super) fn add(&mut self, id: TrackId, bytes: u64) -> Block {
        let track = self.change(id);
        track.outstanding = track.outstanding + Level::block(bytes);
        Block { bytes, track: id, born: self.now_ms }
    }

    pub(super) fn subtract(&mut self, id: TrackId, level: Level) {
        let track = self.change(id);
        track.outstanding = track.outstanding - level;
    }

    pub(super) fn remove(&mut self, block: Block) {
        self.subtract(block.track, Level::block(block.bytes));
        if block.born != self.now_ms {
            self.count(&block);
        }
    }

    /// Counts the size and age of a block, as if it were freed now.
    pub fn count(&mut self, block: &Block) {
        if let Some(history) = &mut self.all[block.track.0 as usize].history {
            history.count_block(block.bytes, self.now_ms.wrapping_sub(block.born).into());
        }
    }

    pub(super) fn change_resident(&mut self, id: TrackId, before: u64, after: u64) {
        if before != after {
            // A piece can be measured while the cut that made it is unsettled, so sums may dip below zero.
            let track = self.change(id);
            track.resident = track.resident.wrapping_add(after).wrapping_sub(before);
        }
    }

    pub fn sample(&mut self, sample: Sample) {
        self.now_ms = (sample.moment.seconds * 1000.0) as u64 as u32;
        for id in self.changed.drain(..) {
            let track = &mut self.all[id.0 as usize];
            track.has_changed = false;
            if track.history.is_some() || track.outstanding.blocks > 0 {
                let asked = track.outstanding.bytes;
                let bytes = if track.owner.is_mapping() { track.resident.min(asked) } else { asked };
                track.history.get_or_insert_default().record(
                    sample,
                    Level { bytes, ..track.outstanding },
                    asked,
                );
            }
        }
    }

    pub fn total(&self) -> Level {
        let blocks = self.all.iter().filter(|track| track.owner.row != Owner::NO_ROW && !track.is_hidden);
        blocks.fold(Level::default(), |sum, track| sum + track.outstanding)
    }

    /// The tracks that hold blocks, or did so at some sample. The `live` blocks count as if they were freed now.
    pub fn histories<'a>(
        &self,
        is_wanted: impl Fn(TrackId, &Owner) -> bool,
        live: impl Iterator<Item = &'a Block>,
    ) -> impl Iterator<Item = (Owner, Level, History)> {
        let is_shown = |(id, track): &(TrackId, &LiveTrack)| {
            !track.is_hidden
                && (track.history.is_some() || track.outstanding.blocks > 0)
                && is_wanted(*id, &track.owner)
        };
        let shown = (0..).map(TrackId).zip(&self.all).filter(is_shown);
        let mut histories: FxHashMap<TrackId, History> =
            shown.map(|(id, track)| (id, track.history.as_deref().cloned().unwrap_or_default())).collect();
        for block in live {
            let age = self.now_ms.wrapping_sub(block.born);
            histories.entry(block.track).and_modify(|history| history.count_block(block.bytes, age.into()));
        }
        let mut histories: Vec<_> = histories.into_iter().collect();
        histories.sort_unstable_by_key(|(id, _)| id.0);
        histories.into_iter().map(|(id, mut history)| {
            let LiveTrack { owner, outstanding, .. } = self.all[id.0 as usize];
            // A sample of the live blocks may have missed them all.
            if history.sizes.is_empty() && outstanding.blocks > 0 {
                history.sizes.add(outstanding.bytes / outstanding.blocks);
            }
            (owner, outstanding, history)
        })
    }
}
