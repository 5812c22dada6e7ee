//! The blocks of the pools: those of the running burst, and the survivors of earlier ones.
//!
//! GPU memory cannot be read from outside. A survivor is known to be gone only when a later burst sees
//! it freed, or sees any of its addresses handed out again. If a leak takes its address between bursts,
//! that never happens.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use rustc_hash::FxHashMap;

use super::{Freed, Serial};
use crate::blocks::{Block, Leads, Owner, TrackId, Tracks};
use crate::series::{Basis, Bin, Lead, LeadKind, Moment, Pool, Survivor};

type Place = (Pool, u64);

/// So many of a track's blocks that lasted a step and were then freed are enough to show that it does that.
const MOST_PASSING: usize = 8;

struct Caught {
    block: Block,
    serial: Serial,
    born: Moment,
    /// How many steps of the burst had ended.
    step_ends: u32,
}

impl Caught {
    fn has_lasted(&self, step_ends: u32) -> bool {
        step_ends.saturating_sub(self.step_ends) > 1
    }
}

struct Kept {
    owner: Owner,
    place: Place,
    survivor: Survivor,
}

/// A burst whose last step has ended.
#[derive(Clone, Copy)]
pub struct BurstEnd {
    pub number: u32,
    pub step_ends: u32,
}

#[derive(Default)]
pub struct Pooled {
    caught: BTreeMap<Place, Caught>,
    /// Those that lasted a whole step of the running burst, and when each was freed.
    passing: FxHashMap<TrackId, Vec<(Place, Caught, f64)>>,
    kept: Vec<Kept>,
    /// Indices into `kept`.
    alive: BTreeMap<Place, usize>,
}

impl Pooled {
    pub fn catch(
        &mut self,
        tracks: &mut Tracks,
        place: Place,
        (bytes, track): (u64, TrackId),
        when: (Moment, u32, Serial),
    ) {
        let ((pool, start), (born, step_ends, serial)) = (place, when);
        while let Some((&other, &index)) =
            self.alive.range((pool, 0)..(pool, start.saturating_add(bytes))).next_back()
            && other.1.saturating_add(self.kept[index].survivor.held_bytes) > start
        {
            self.bury(other, born.seconds);
        }
        let new = Caught { block: tracks.add(track, bytes), serial, born, step_ends };
        if let Some(stale) = self.caught.insert(place, new) {
            tracks.remove(stale.block);
        }
    }

    fn bury(&mut self, place: Place, now: f64) {
        if let Some(index) = self.alive.remove(&place) {
            self.kept[index].survivor.died = Some(now);
        }
    }

    /// A block from before the burst is `Unknown`, survivor or not. `when` is the second, and the burst's step ends.
    pub fn free(&mut self, tracks: &mut Tracks, place: Place, newest: Serial, when: (f64, u32)) -> Freed {
        let (now, step_ends) = when;
        let Entry::Occupied(entry) = self.caught.entry(place) else {
            self.bury(place, now);
            return Freed::Unknown;
        };
        if entry.get().serial > newest {
            return Freed::Other;
        }
        let caught = entry.remove();
        let freed = if caught.step_ends == 0 { Freed::Early } else { Freed::Other };
        tracks.remove(caught.block);
        if caught.has_lasted(step_ends) {
            let passing = self.passing.entry(caught.block.track).or_default();
            passing.extend((passing.len() < MOST_PASSING).then_some((place, caught, now)));
        }
        freed
    }

    pub fn async_around(&self, address: u64) -> Option<TrackId> {
        let ((_, start), caught) =
            self.caught.range((Pool::Async, 0)..=(Pool::Async, address)).next_back()?;
        (address - start < caught.block.bytes).then_some(caught.block.track)
    }

    /// Keeps the blocks that have lasted for a whole step. With no `end`, releases may have been missed.
    pub fn end_burst(&mut self, tracks: &mut Tracks, end: Option<BurstEnd>) {
        self.caught.values().for_each(|caught| tracks.remove(caught.block));
        let (caught, passing) = (std::mem::take(&mut self.caught), std::mem::take(&mut self.passing));
        let Some(end) = end else { return };
        let lasting = caught.into_iter().filter(|(_, caught)| caught.has_lasted(end.step_ends));
        let gone = passing.into_values().flatten().map(|(place, caught, died)| (place, caught, Some(died)));
        for (place, Caught { block, born, step_ends, .. }, died) in
            lasting.map(|(place, caught)| (place, caught, None)).chain(gone)
        {
            if tracks.is_hidden(block.track) {
                continue;
            }
            let survivor = Survivor {
                burst: end.number,
                address: place.1,
                born,
                died,
                asked_bytes: block.bytes,
                held_bytes: block.bytes,
                bin: Bin::of_chunk(block.bytes),
                weight: 1.0,
                is_measured: step_ends > 0 && died.is_none(),
            };
            self.alive.extend(died.is_none().then_some((place, self.kept.len())));
            let owner = Owner { basis: Basis::Survivors, ..tracks.owner(block.track) };
            self.kept.push(Kept { owner, place, survivor });
        }
    }

    pub fn forget_bursts(&mut self, is_staying: impl Fn(u32) -> bool) {
        self.kept.retain(|kept| is_staying(kept.survivor.burst));
        let alive = self.kept.iter().enumerate().filter(|(_, kept)| kept.survivor.died.is_none());
        self.alive = alive.map(|(index, kept)| (kept.place, index)).collect();
    }

    pub fn clear(&mut self, tracks: &mut Tracks, now: f64) {
        self.end_burst(tracks, None);
        std::mem::take(&mut self.alive)
            .into_values()
            .for_each(|index| self.kept[index].survivor.died = Some(now));
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.caught.values().map(|caught| &caught.block)
    }

    pub(super) fn add_leads(&self, tracks: &Tracks, most: usize, leads: &mut Leads) {
        for ((_, address), caught) in self.caught.iter().take(most) {
            leads.add_block(tracks, *address, &caught.block, LeadKind::Live);
        }
        for Kept { owner, survivor, .. } in self.alive.values().map(|index| &self.kept[*index]) {
            let Survivor { address, asked_bytes: bytes, born, .. } = *survivor;
            leads.add(*owner, Lead { address, bytes, born: born.seconds, kind: LeadKind::Unchecked });
        }
    }

    pub fn survivors(&self) -> impl ExactSizeIterator<Item = (Owner, &Survivor)> {
        self.kept.iter().map(|kept| (kept.owner, &kept.survivor))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::blocks::tests::track;
    use crate::series::MemoryKind;

    #[test]
    fn a_survivor_is_gone_once_any_of_its_addresses_is_handed_out_again() {
        let (mut pooled, mut tracks) = (Pooled::default(), Tracks::default());
        let id = track(&mut tracks, MemoryKind::Gpu, 1);
        let mut catch = |pooled: &mut Pooled, device, address, bytes, step_ends| {
            pooled.catch(
                &mut tracks,
                (Pool::Tensors(device), address),
                (bytes, id),
                (Moment::default(), step_ends, 0),
            );
        };
        [100, 200, 300, 400].into_iter().for_each(|address| catch(&mut pooled, 0, address, 100, 1));
        // This one has not yet had a step in which to be freed.
        catch(&mut pooled, 0, 500, 100, 2);
        pooled.end_burst(&mut tracks, Some(BurstEnd { number: 0, step_ends: 3 }));
        let now = (Moment::default(), 0, 0);
        pooled.catch(&mut tracks, (Pool::Tensors(0), 299), (101, id), now);
        pooled.catch(&mut tracks, (Pool::Tensors(1), 100), (100, id), now);
        let is_alive: Vec<bool> = pooled.survivors().map(|(_, it)| it.died.is_none()).collect();
        assert_eq!(is_alive, [true, false, false, true]);
    }
}
