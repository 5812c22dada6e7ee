//! Follows the job's GPU and pinned memory. `docs/gpu.md` says what is seen, and what is not.

mod bursts;
mod cache;
mod calls;
mod choices;
mod process;
mod refusals;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::bursts::GpuBursts;
pub use self::calls::pool_of;
use self::process::GpuProcess;
use self::refusals::Refusals;
use super::Engine;
use crate::blocks::{Block, GpuBlocks, Owner, TrackId, Tracks};
use crate::ledger::cards::CardWatch;
use crate::probes::meter::Meter;
use crate::series::{DeviceUse, Gpus, Moment, Observation, Refusal, Survivor};
use crate::target::Pid;

/// How long a report waits for NVML's first answer.
const CARD_PATIENCE: Duration = Duration::from_secs(2);

pub struct Gpu {
    pub bursts: GpuBursts,
    /// Those that have made a CUDA call, by their index in the watch.
    processes: BTreeMap<usize, GpuProcess>,
    refusals: Refusals,
    /// From an earlier watch, of the processes that have made no CUDA call in this one.
    earlier_uses: Vec<DeviceUse>,
    /// From the first such call on.
    cards: Option<CardWatch>,
}

impl Gpu {
    pub fn new(budget: Option<f64>, meter: Meter) -> Self {
        let bursts = GpuBursts::new(budget, meter.of_gpu_bursts());
        Self {
            bursts,
            processes: BTreeMap::new(),
            refusals: Refusals::default(),
            earlier_uses: Vec::new(),
            cards: None,
        }
    }

    pub fn resume(&mut self, earlier: &Observation, now: Moment) {
        self.earlier_uses = earlier.gpus.uses.clone();
        self.bursts.resume(
            earlier.gpus.sampling.clone().unwrap_or_default(),
            now,
            earlier.quality.lost_events,
        );
    }

    pub fn names_in_refusal(&self, index: usize) -> bool {
        self.refusals().flat_map(|it| it.others.iter().chain([&it.holding])).any(|it| it.process == index)
    }

    pub fn forget(&mut self, index: usize) {
        self.processes.remove(&index);
        self.earlier_uses.retain(|it| it.holding.process != index);
    }

    pub fn is_in_use(&self) -> bool {
        !self.processes.is_empty()
    }

    fn update_cards(&mut self, patience: Duration) {
        let Some(readings) = self.cards.as_ref().map(|cards| cards.latest(patience)) else { return };
        let running = self
            .processes
            .values_mut()
            .filter(|it| it.last_holdings.is_none() || it.cards.readings.is_empty());
        running.for_each(|process| process.cards.update(readings.clone()));
    }

    /// With its device, where only the rest of the watch has shown that.
    pub fn place(&self, owner: Owner) -> Owner {
        let process = self.processes.get(&(owner.process as usize));
        Owner { device: process.and_then(|process| process.device_of(&owner)), ..owner }
    }

    pub fn survivors(&self) -> impl Iterator<Item = (Owner, &Survivor)> {
        self.processes.values().flat_map(|process| process.blocks.pooled.survivors())
    }

    pub fn refusals(&self) -> impl Iterator<Item = &Refusal<Owner>> {
        self.refusals.records()
    }

    pub fn blocks_of(&self, index: usize) -> Option<&GpuBlocks> {
        Some(&self.processes.get(&index)?.blocks)
    }

    pub fn live_blocks(&self, index: usize) -> impl Iterator<Item = &Block> {
        self.blocks_of(index).into_iter().flat_map(GpuBlocks::live)
    }

    /// Whether a track's releases have gone unseen between bursts.
    pub fn has_missed_frees(&self, track: TrackId, owner: &Owner) -> bool {
        let process = self.processes.get(&(owner.process as usize));
        self.bursts.has_gaps() && process.is_some_and(|process| process.freed_in_bursts.contains(&track))
    }

    /// The next refusal that has not been told of.
    pub fn next_alarm(&mut self) -> Option<Refusal<Owner>> {
        self.refusals.next_untold()
    }

    /// Without the refusals, whose stacks have yet to be named.
    pub fn observe(&self, tracks: &Tracks) -> Gpus {
        let uses = self.processes.values().flat_map(|process| {
            let holdings = process.last_holdings.clone().unwrap_or_else(|| process.holdings(tracks));
            holdings.into_iter().map(move |holding| DeviceUse {
                cache: holding.device.and_then(|device| Some(process.caches.get(&device)?.history.clone())),
                holding,
            })
        });
        Gpus {
            uses: uses.chain(self.earlier_uses.iter().cloned()).collect(),
            sampling: self.bursts.sampling(),
            refusals: Vec::new(),
        }
    }
}

impl Engine {
    /// Makes the entry of a process at its first CUDA call, and returns its index.
    fn enter_gpu_process(&mut self, pid: Pid) -> Option<usize> {
        let traced = self.running.get(&pid)?;
        self.gpu.cards.get_or_insert_with(CardWatch::spawn);
        let earlier = self.gpu.earlier_uses.extract_if(.., |it| it.holding.process == traced.index());
        self.gpu.processes.entry(traced.index()).or_insert_with(|| GpuProcess::new(traced, earlier));
        Some(traced.index())
    }

    pub(super) fn tend_gpus(&mut self) {
        self.gpu.update_cards(Duration::ZERO);
        self.gpu.refusals.settle_overdue(self.steps.now());
    }

    pub(super) fn forget_gpu_blocks(&mut self, index: usize) {
        if let Some(process) = self.gpu.processes.get_mut(&index) {
            process.clear(&mut self.tracks, self.steps.now());
        }
    }

    /// For a process that has ended, and for all at the end of the watch.
    pub(super) fn close_gpu_books(&mut self, index: usize) {
        self.gpu.refusals.settle_all_of(index);
        self.gpu.update_cards(CARD_PATIENCE);
        if let Some(process) = self.gpu.processes.get_mut(&index) {
            process.last_holdings = Some(process.holdings(&self.tracks));
        }
    }
}
