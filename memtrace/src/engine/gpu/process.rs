//! What is known of one process's devices, and of the blocks on them.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};

use super::cache::LiveCache;
use super::choices::Choices;
use crate::blocks::{GpuBlocks, Owner, TrackId, Tracks};
use crate::engine::traced::Traced;
use crate::ledger::cards::CardView;
use crate::series::{Basis, Card, Device, DeviceUse, Holder, Holding, Level, MemoryKind, Pool, Totals};

#[derive(Default)]
pub struct GpuProcess {
    index: usize,
    pub blocks: GpuBlocks,
    pub caches: BTreeMap<Device, LiveCache>,
    pub choices: Choices,
    pub cards: CardView,
    /// The tracks of PyTorch's calls to CUDA. They are its segments, unless it runs without a cache.
    likely_segments: FxHashSet<TrackId>,
    /// The tracks whose blocks are freed by async calls, which only bursts see.
    pub freed_in_bursts: FxHashSet<TrackId>,
    /// It has been seen to free an async block with a call that is not.
    pub mixes_frees: bool,
    /// Set when it ends, or the watch does.
    pub last_holdings: Option<Vec<Holding>>,
    tracks: FxHashSet<TrackId>,
    /// Where each stack has been seen to allocate.
    devices: FxHashMap<Owner, BTreeSet<Option<Device>>>,
}

fn placeless(owner: &Owner) -> Owner {
    Owner { device: None, basis: Basis::Blocks, ..*owner }
}

fn only(mut devices: impl Iterator<Item = Device>) -> Option<Device> {
    devices.next().filter(|_| devices.next().is_none())
}

impl GpuProcess {
    pub fn new(traced: &Traced, earlier: impl Iterator<Item = DeviceUse>) -> Self {
        let caches = earlier
            .filter_map(|it| Some((it.holding.device?, LiveCache::resume(it.cache?, it.holding.totals?))));
        let cards =
            CardView { pid: traced.target.pid, visible: traced.visible_gpus.clone(), ..CardView::default() };
        Self { index: traced.index(), cards, caches: caches.collect(), ..Self::default() }
    }

    pub fn track(&mut self, tracks: &mut Tracks, owner: Owner) -> TrackId {
        let track = tracks.find(owner);
        if self.tracks.insert(track) {
            self.devices.entry(placeless(&owner)).or_default().insert(owner.device);
        }
        track
    }

    /// For a block of device memory from a call whose probe stays on.
    pub fn note_block(&mut self, tracks: &mut Tracks, track: TrackId, bytes: u64, is_from_cache: bool) {
        if is_from_cache && self.caches.is_empty() {
            self.likely_segments.insert(track);
        } else if is_from_cache {
            tracks.hide(track);
        }
        self.caches.values_mut().for_each(|cache| cache.note_block(track, bytes));
    }

    /// `tensor` is an address and a signed size.
    pub fn note_report(
        &mut self,
        tracks: &mut Tracks,
        device: Device,
        totals: Totals,
        tensor: Option<(u64, i64)>,
    ) {
        self.likely_segments.drain().for_each(|track| tracks.hide(track));
        let cache = self.caches.entry(device).or_insert_with(LiveCache::new);
        // A block in which a tensor lies is a segment, and so are all from its stack.
        if let Some((track, is_physical)) = tensor.and_then(|(address, _)| self.blocks.around(address)) {
            tracks.hide(track);
            cache.history.is_expandable |= is_physical;
        }
        cache.hide_new_segments(tracks, totals.reserved);
        cache.report(totals, tensor.map_or(0, |(_, size)| size.max(0) as u64));
    }

    fn known_devices(&self) -> BTreeSet<Device> {
        self.caches.keys().chain(self.devices.values().flatten().flatten()).copied().collect()
    }

    /// The one device on which a stack has been seen. A thread's choice may lie between two bursts.
    pub fn usual_device(&self, owner: &Owner) -> Option<Device> {
        only(self.devices.get(&placeless(owner))?.iter().flatten().copied())
    }

    /// A stack that serves several devices, and not always knowably, gets none: a part of its rate would mislead.
    pub fn device_of(&self, owner: &Owner) -> Option<Device> {
        let seen_on =
            self.devices.get(&placeless(owner)).filter(|devices| devices.iter().any(Option::is_some));
        match seen_on {
            _ if owner.memory != MemoryKind::Gpu => None,
            Some(devices) if devices.contains(&None) || owner.device.is_none() => self.usual_device(owner),
            _ if owner.device.is_some() => owner.device,
            // The choice predates the attach.
            _ if self.caches.is_empty() => self.cards.sees_one().then_some(0),
            _ => only(self.known_devices().into_iter()).filter(|_| !self.cards.uses_several()),
        }
    }

    /// The largest first.
    pub fn holders(&self, tracks: &Tracks) -> Vec<Holder<Owner>> {
        let shown = self.tracks.iter().filter(|track| !tracks.is_hidden(**track));
        let mut held: FxHashMap<Owner, Level> =
            shown.map(|it| (tracks.owner(*it), tracks.outstanding(*it))).collect();
        for (owner, survivor) in self.blocks.pooled.survivors().filter(|(_, it)| it.died.is_none()) {
            let level = held.entry(owner).or_default();
            *level = *level + Level::block(survivor.held_bytes);
        }
        let holder = |(owner, held)| {
            let stack = Owner { device: self.device_of(&owner), ..owner };
            Holder { stack, held, pool: super::calls::pool_of(&stack) }
        };
        let mut holders: Vec<_> = held.into_iter().filter(|(_, held)| held.blocks > 0).map(holder).collect();
        holders.sort_by_key(|holder| (std::cmp::Reverse(holder.held.bytes), holder.stack));
        holders
    }

    pub fn holding(&self, device: Option<Device>, holders: &[Holder<Owner>]) -> Holding {
        let (card, process_bytes) = self.cards.card(device, self.known_devices().len()).unzip();
        let outside = holders.iter().filter(|it| {
            it.stack.memory == MemoryKind::Gpu
                && it.stack.device == device
                && !matches!(it.pool, Some(Pool::Tensors(_)))
        });
        let outside_bytes = outside.fold(0u64, |sum, it| sum.saturating_add(it.held.bytes));
        let totals = device.and_then(|device| Some(self.caches.get(&device)?.totals));
        // NVML's word is a moment older than the job's own.
        let own_bytes = outside_bytes.saturating_add(totals.map_or(0, |totals| totals.reserved));
        let unread = process_bytes.flatten().map_or(0, |read| own_bytes.saturating_sub(read));
        let card = card.map(|card| Card {
            used_bytes: card.used_bytes.saturating_add(unread).max(own_bytes).min(card.bytes),
            ..card
        });
        Holding {
            process: self.index,
            device,
            card,
            process_bytes: process_bytes.flatten(),
            totals,
            outside_bytes,
        }
    }

    /// One for each device on which it has a cache or blocks.
    pub fn holdings(&self, tracks: &Tracks) -> Vec<Holding> {
        let holders = self.holders(tracks);
        let on_gpus =
            holders.iter().filter(|it| it.stack.memory == MemoryKind::Gpu).map(|it| it.stack.device);
        let devices: BTreeSet<Option<Device>> =
            on_gpus.chain(self.caches.keys().copied().map(Some)).collect();
        devices.into_iter().map(|device| self.holding(device, &holders)).collect()
    }

    /// For one that has ended or runs a new program.
    pub fn clear(&mut self, tracks: &mut Tracks, now: f64) {
        self.blocks.clear(tracks, now);
        self.caches.values_mut().for_each(LiveCache::forget_program);
        self.choices = Choices::default();
        [&mut self.tracks, &mut self.likely_segments, &mut self.freed_in_bursts]
            .into_iter()
            .for_each(|it| it.clear());
    }
}
