//! PyTorch's cache on one device, as it reports itself.

use rustc_hash::FxHashMap;

use crate::blocks::{TrackId, Tracks};
use crate::series::{Cache, Moment, Totals};

pub struct LiveCache {
    pub history: Cache,
    pub totals: Totals,
    /// No more than this can be left from before the attach.
    pub lowest_allocated: u64,
    /// Of the running step. `None` until the cache has reported in this burst.
    floor: Option<Totals>,
    /// What CUDA's calls have allocated since its last report, by track.
    newcomers: FxHashMap<TrackId, u64>,
}

impl LiveCache {
    pub fn new() -> Self {
        let (history, totals, newcomers) = Default::default();
        Self { history, totals, lowest_allocated: u64::MAX, floor: None, newcomers }
    }

    pub fn resume(history: Cache, totals: Totals) -> Self {
        Self { history, totals, ..Self::new() }
    }

    pub fn note_block(&mut self, track: TrackId, bytes: u64) {
        let sum = self.newcomers.entry(track).or_default();
        *sum = sum.saturating_add(bytes);
    }

    /// Blocks that came between two reports are segments if the reserve has grown by just their size.
    pub fn hide_new_segments(&mut self, tracks: &mut Tracks, reserved: u64) {
        let (known, others): (Vec<_>, Vec<_>) =
            self.newcomers.drain().partition(|(track, _)| tracks.is_hidden(*track));
        let sum = |blocks: &[(TrackId, u64)]| {
            blocks.iter().fold(0u64, |sum, (_, bytes)| sum.saturating_add(*bytes))
        };
        let gain = reserved.saturating_sub(self.totals.reserved).saturating_sub(sum(&known));
        let segments = others.iter().filter(|(_, bytes)| *bytes == gain || sum(&others) == gain);
        segments.for_each(|(track, _)| tracks.hide(*track));
    }

    /// `added` is the size of the block that it has just handed out.
    pub fn report(&mut self, totals: Totals, added: u64) {
        let before = totals.allocated.saturating_sub(added);
        let Totals { allocated, reserved } = self.floor.unwrap_or(totals);
        self.floor =
            Some(Totals { allocated: allocated.min(before), reserved: reserved.min(totals.reserved) });
        self.lowest_allocated = self.lowest_allocated.min(before);
        self.history.peak_allocated = self.history.peak_allocated.max(totals.allocated);
        self.totals = totals;
    }

    /// `moment` is `None` for a step whose start was not seen.
    pub fn end_step(&mut self, moment: Option<Moment>) {
        if let Some(floor) = &mut self.floor {
            moment.into_iter().for_each(|moment| self.history.add(moment, *floor));
            *floor = self.totals;
        }
    }

    pub fn forget_program(&mut self) {
        self.newcomers.clear();
        self.end_burst();
    }

    pub fn end_burst(&mut self) {
        self.floor = None;
    }
}
