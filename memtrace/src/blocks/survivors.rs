//! The blocks that bursts have caught, and which of them are still there.

use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Leads, Owner};
use crate::census::{Fingerprint, Home, Image};
use crate::series::{Bin, Burst, Lead, LeadKind, MemoryKind, Moment, Survivor};

const MOST_A_BURST: usize = 2048;
const MOST_KEPT: usize = 50_000;
const MOST_BURSTS: usize = 1024;
/// A block is looked at again when it is this much older, and a second at least.
const AGEING: f64 = 0.5;

/// A process's index in the watch, and an address.
type Place = (u32, u64);

struct Caught {
    owner: Owner,
    bytes: u64,
    born: Moment,
    /// How many ticks the burst had seen.
    ticks: u64,
}

struct Kept {
    owner: Owner,
    address: u64,
    survivor: Survivor,
    print: Fingerprint,
    next_look: f64,
}

#[derive(Default)]
pub struct Survivors {
    /// Of the running burst.
    caught: FxHashMap<Place, Caught>,
    kept: Vec<Kept>,
    /// Indices into `kept`.
    alive: FxHashMap<Place, usize>,
    pub bursts: Vec<Burst>,
}

impl Survivors {
    pub fn catch(&mut self, owner: Owner, address: u64, bytes: u64, born: Moment, ticks: u64) {
        self.caught.insert((owner.process, address), Caught { owner, bytes, born, ticks });
    }

    /// Also for an address that is handed out again.
    pub fn free(&mut self, process: u32, address: u64, now: f64) {
        self.caught.remove(&(process, address));
        if let Some(index) = self.alive.remove(&(process, address)) {
            self.kept[index].survivor.died = Some(now);
        }
    }

    pub fn discard_burst(&mut self) {
        self.caught.clear();
    }

    /// Keeps what is left of a burst's blocks. Their releases must still be probed, so that each fingerprint
    /// is either of the block itself or followed by the news of its release.
    pub fn end_burst<'a, I: Image + 'a>(
        &mut self,
        burst: Burst,
        is_measured: impl Fn(u64) -> bool,
        image_of: impl Fn(u32) -> Option<&'a I>,
    ) {
        let mut caught: Vec<(Place, Caught)> = self.caught.drain().collect();
        // Half of the sample is spread evenly, and half goes by size.
        let (count, all_bytes) =
            (caught.len() as f64, caught.iter().map(|(_, it)| it.bytes as f64).sum::<f64>());
        let chance = |bytes: u64| {
            (MOST_A_BURST as f64 / 2.0 * (1.0 / count + bytes as f64 / all_bytes.max(1.0))).min(1.0)
        };
        let lot = |address| {
            memtrace_ebpf::mix(memtrace_ebpf::mix(1, address), burst.number.into()) as f64 / u64::MAX as f64
        };
        caught.retain(|((_, address), it)| lot(*address) <= chance(it.bytes));
        for (place @ (process, address), Caught { owner, bytes, born, ticks }) in caught {
            let Some(image) = image_of(process) else { continue };
            let print = Fingerprint::take(image, address, bytes, owner.memory == MemoryKind::Python);
            let (held_bytes, bin) = match print.home {
                Home::Chunk(size) => (size, Bin::of_chunk(size)),
                Home::Pool => (bytes, Bin::of_python_block(bytes)),
                Home::Foreign => (bytes, Bin::FOREIGN),
                // Its mapping has been counted.
                Home::OwnMapping => continue,
            };
            let weight = 1.0 / chance(bytes);
            let survivor = Survivor {
                burst: burst.number,
                address: 0,
                born,
                died: None,
                asked_bytes: bytes,
                held_bytes,
                bin,
                weight,
                is_measured: is_measured(ticks),
            };
            self.alive.insert(place, self.kept.len());
            self.kept.push(Kept { owner, address, survivor, print, next_look: born.seconds + 1.0 });
        }
        self.bursts.push(burst);
        if self.kept.len() > MOST_KEPT || self.bursts.len() > MOST_BURSTS {
            self.thin_out();
        }
    }

    /// Forgets every other burst, so that what is left is still a fair sample.
    fn thin_out(&mut self) {
        let staying: FxHashSet<u32> = self.bursts.iter().step_by(2).map(|burst| burst.number).collect();
        self.bursts.retain(|burst| staying.contains(&burst.number));
        self.keep_only(|kept| staying.contains(&kept.survivor.burst));
    }

    pub fn forget(&mut self, process: u32) {
        if self.kept.iter().any(|kept| kept.owner.process == process) {
            self.keep_only(|kept| kept.owner.process != process);
        }
    }

    fn keep_only(&mut self, stays: impl Fn(&Kept) -> bool) {
        self.kept.retain(stays);
        let alive = self.kept.iter().enumerate().filter(|(_, kept)| kept.survivor.died.is_none());
        self.alive = alive.map(|(index, kept)| ((kept.owner.process, kept.address), index)).collect();
    }

    /// Looks at the blocks whose turn it is until `deadline`, or without one at all of them.
    pub fn look<'a, I: Image + 'a>(
        &mut self,
        now: f64,
        deadline: Option<Instant>,
        image_of: impl Fn(u32) -> Option<&'a I>,
    ) {
        let is_due =
            |kept: &&mut Kept| kept.survivor.died.is_none() && (deadline.is_none() || now >= kept.next_look);
        for kept in self.kept.iter_mut().filter(is_due) {
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return;
            }
            kept.next_look = now + (AGEING * (now - kept.survivor.born.seconds)).max(1.0);
            if image_of(kept.owner.process).is_some_and(|image| !kept.print.still_fits(image)) {
                kept.survivor.died = Some(now);
                self.alive.remove(&(kept.owner.process, kept.address));
            }
        }
    }

    /// For a process that has ended or runs a new program.
    pub fn clear(&mut self, process: u32, now: f64) {
        self.caught.retain(|(owner, _), _| *owner != process);
        for (_, index) in self.alive.extract_if(|(owner, _), _| *owner == process) {
            self.kept[index].survivor.died = Some(now);
        }
    }

    pub fn add_leads(&self, leads: &mut Leads) {
        for Kept { owner, address, survivor, .. } in self.alive.values().map(|index| &self.kept[*index]) {
            let (bytes, born) = (survivor.asked_bytes, survivor.born.seconds);
            leads.add(*owner, Lead { address: *address, bytes, born, kind: LeadKind::Live });
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Owner, &Survivor)> {
        self.kept.iter().map(|kept| (kept.owner, &kept.survivor))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::series::Basis;
    use crate::stacks::store::StackId;
    use crate::target::memory::Memory;

    #[test]
    fn a_flood_of_blocks_is_thinned_to_a_fair_sample() {
        let (memory, heap) = (Memory::open(std::process::id()).unwrap(), vec![u64::MAX; 200_000]);
        let (native, python) = (StackId::EMPTY, StackId::EMPTY);
        let owner = Owner {
            process: 0,
            memory: MemoryKind::Heap,
            basis: Basis::Survivors,
            device: None,
            row: 0,
            native,
            python,
        };
        let mut survivors = Survivors::default();
        for number in 0..30 {
            for word in heap[1..].iter().step_by(10) {
                survivors.catch(owner, std::ptr::from_ref(word) as u64, 16, Moment::default(), 0);
            }
            survivors.end_burst(Burst { number, ..Burst::default() }, |_| true, |_| Some(&memory));
        }
        let blocks_a_burst =
            survivors.iter().map(|(_, it)| it.weight).sum::<f64>() / survivors.bursts.len() as f64;
        assert!(survivors.bursts.len() < 30 && survivors.kept.len() <= MOST_KEPT);
        assert!((blocks_a_burst / 20_000.0 - 1.0).abs() < 0.05, "{blocks_a_burst}");
    }
}
