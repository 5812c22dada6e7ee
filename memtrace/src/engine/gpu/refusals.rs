//! Requests that found no memory. Each is told of once, however often it is retried.

use super::CARD_PATIENCE;
use super::calls::Caller;
use crate::blocks::Owner;
use crate::engine::Engine;
use crate::series::{Holding, MemoryKind, Moment, Pool, Refusal};

/// How long a failed call waits for its retry. PyTorch first empties its cache, which can take seconds.
const WAIT_SECONDS: f64 = 0.25;
const CACHE_WAIT_SECONDS: f64 = 3.0;
/// A request of the same size within this time is a retry.
const RETRY_SECONDS: f64 = 10.0;
const SNAPSHOT_EVERY_SECONDS: f64 = 0.05;
/// Beyond this many, each new one takes the place of the last, which may be the one that ends the job.
const MOST_RECORDS: usize = 16;
const MOST_HOLDERS: usize = 2000;

struct Entry {
    refusal: Refusal<Owner>,
    thread: u32,
}

impl Entry {
    fn is_of(&self, process: usize, thread: u32) -> bool {
        (self.refusal.holding.process, self.thread) == (process, thread)
    }

    fn is_same_request(&self, owner: &Owner, bytes: u64) -> bool {
        let stack = |owner: &Owner| (owner.row, owner.native, owner.python);
        self.is_same_place(owner)
            && (self.refusal.bytes == bytes || stack(&self.refusal.stack) == stack(owner))
    }

    fn is_same_place(&self, owner: &Owner) -> bool {
        let own = &self.refusal.stack;
        (own.process, own.memory) == (owner.process, owner.memory)
            && own.device.zip(owner.device).is_none_or(|(own, other)| own == other)
    }

    fn is_open(&self, now: f64) -> bool {
        let refusal = &self.refusal;
        !refusal.is_from_cache && !refusal.was_granted && now - refusal.moment.seconds < RETRY_SECONDS
    }

    fn is_repeated_by(&self, new: &Self) -> bool {
        let (old, now) = (&self.refusal, new.refusal.moment.seconds);
        let is_recent = now - old.moment.seconds < RETRY_SECONDS;
        let is_same_line =
            (old.stack.native, old.stack.python) == (new.refusal.stack.native, new.refusal.stack.python);
        let is_pending = self.is_of(new.refusal.holding.process, new.thread) && self.is_open(now);
        let is_repeat = match (old.was_granted, new.refusal.was_granted) {
            // A cache on a full device is emptied again and again, for whatever comes next.
            (true, true) => true,
            (false, false) => is_same_line || (is_recent && old.bytes == new.refusal.bytes),
            _ => is_pending && is_same_line,
        };
        (is_repeat && self.is_same_place(&new.refusal.stack))
            || (is_pending && new.refusal.is_from_cache && old.memory == new.refusal.memory)
    }
}

#[derive(Default)]
pub struct Refusals {
    /// Failed calls that may yet be retried, and until when.
    waiting: Vec<(Entry, f64)>,
    records: Vec<Entry>,
    told: usize,
}

impl Refusals {
    fn settle(&mut self, mut new: Entry) {
        let is_full = self.records.len() == MOST_RECORDS;
        match self.records.iter_mut().rfind(|old| old.is_repeated_by(&new)) {
            Some(old) => {
                new.refusal.attempts = new.refusal.attempts.saturating_add(old.refusal.attempts);
                *old = new;
            }
            None if is_full => self.records[MOST_RECORDS - 1] = new,
            None => self.records.push(new),
        }
    }

    fn settle_if(&mut self, is_due: impl Fn(&Entry, f64) -> bool) {
        let due: Vec<_> = self.waiting.extract_if(.., |(entry, until)| is_due(entry, *until)).collect();
        due.into_iter().for_each(|(entry, _)| self.settle(entry));
    }

    pub fn settle_overdue(&mut self, now: f64) {
        self.settle_if(|_, until| now >= until);
    }

    pub fn settle_all_of(&mut self, process: usize) {
        self.settle_if(|entry, _| entry.refusal.holding.process == process);
    }

    /// A call has succeeded, which may be a retry.
    pub fn grant(&mut self, caller: Caller, owner: &Owner, bytes: u64, now: f64) {
        let is_retried = |entry: &Entry| {
            entry.is_of(caller.index, caller.call.header.tid)
                && entry.is_open(now)
                && entry.is_same_request(owner, bytes)
        };
        let entries = self.waiting.iter_mut().map(|(entry, _)| entry).chain(&mut self.records);
        entries.filter(|entry| is_retried(entry)).for_each(|entry| entry.refusal.was_granted = true);
        self.settle_if(|entry, _| entry.refusal.was_granted);
    }

    pub fn next_untold(&mut self) -> Option<Refusal<Owner>> {
        let entry = self.records.get(self.told)?;
        self.told += 1;
        Some(entry.refusal.clone())
    }

    pub fn records(&self) -> impl Iterator<Item = &Refusal<Owner>> {
        self.records.iter().map(|entry| &entry.refusal)
    }
}

impl Engine {
    /// `is_final` for PyTorch's own report, which follows its failed calls.
    pub(super) fn refuse(&mut self, caller: Caller, owner: Owner, bytes: u64, is_final: bool) {
        let (thread, now, refusals) = (caller.call.header.tid, self.steps.now(), &mut self.gpu.refusals);
        // PyTorch names the device, which for its failed calls may only have been inferred.
        let is_retry = |entry: &Entry| {
            if is_final { entry.refusal.memory == owner.memory } else { entry.is_same_request(&owner, bytes) }
        };
        refusals.settle_if(|entry, _| entry.is_of(caller.index, thread) && !is_retry(entry));
        let earlier = refusals.waiting.extract_if(.., |(entry, _)| entry.is_of(caller.index, thread)).next();
        let wait = if self.is_from_cache(&owner) { CACHE_WAIT_SECONDS } else { WAIT_SECONDS };
        let (attempts, until) =
            earlier.as_ref().map_or((0, now + wait), |(entry, until)| (entry.refusal.attempts, *until));
        let is_fresh =
            |refusal: &Refusal<Owner>| !is_final && now - refusal.moment.seconds < SNAPSHOT_EVERY_SECONDS;
        let refusal = earlier.map(|(entry, _)| entry.refusal).filter(is_fresh);
        let refusal = refusal.unwrap_or_else(|| self.describe_refusal(caller.index, owner, bytes));
        let attempts = if is_final { attempts.max(1) } else { attempts.saturating_add(1) };
        let entry = Entry { refusal: Refusal { attempts, is_from_cache: is_final, ..refusal }, thread };
        if is_final {
            self.gpu.refusals.settle(entry)
        } else {
            self.gpu.refusals.waiting.push((entry, until))
        }
    }

    /// Taken at once, since the exception that follows frees much of what was held.
    fn describe_refusal(&mut self, index: usize, owner: Owner, bytes: u64) -> Refusal<Owner> {
        self.gpu.update_cards(CARD_PATIENCE);
        let (process, owner) = (&self.gpu.processes[&index], self.gpu.place(owner));
        let mut holders = process.holders(&self.tracks);
        let is_on_gpu = owner.memory == MemoryKind::Gpu;
        let holding = match is_on_gpu {
            true => process.holding(owner.device, &holders),
            false => Holding { process: index, ..Holding::default() },
        };
        let is_beside = |device| owner.device.is_none() || device == owner.device;
        holders.retain(|it| it.stack.memory == owner.memory && is_beside(it.stack.device));
        let tensors = holders.iter().filter(|it| matches!(it.pool, Some(Pool::Tensors(_))));
        let tensor_bytes = tensors.fold(0u64, |sum, it| sum.saturating_add(it.held.bytes));
        let before_attach_bytes = match owner.device.and_then(|device| process.caches.get(&device)) {
            Some(cache) => {
                Some(cache.totals.allocated.saturating_sub(tensor_bytes).min(cache.lowest_allocated))
            }
            None => holding.process_bytes.map(|bytes| bytes.saturating_sub(holding.outside_bytes)),
        };
        holders.truncate(MOST_HOLDERS);
        Refusal {
            moment: Moment { seconds: self.steps.now(), ..self.timeline.now() },
            attempts: 1,
            was_granted: false,
            is_from_cache: false,
            memory: owner.memory,
            bytes,
            stack: owner,
            holders,
            before_attach_bytes,
            is_partial: self.gpu.bursts.has_gaps() && is_on_gpu,
            others: if is_on_gpu { self.holdings_beside(&holding) } else { Vec::new() },
            holding,
        }
    }

    /// The job's other devices, and the cards that this process sees and the job does not use.
    fn holdings_beside(&self, own: &Holding) -> Vec<Holding> {
        let running = self.gpu.processes.values().filter(|process| process.last_holdings.is_none());
        let mut others: Vec<Holding> = running.flat_map(|process| process.holdings(&self.tracks)).collect();
        others.retain(|other| (other.process, other.device) != (own.process, own.device));
        for card in
            self.gpu.processes[&own.process].cards.visible_cards().into_iter().flatten().map(|it| &it.card)
        {
            if !others.iter().chain([own]).any(|it| it.card.as_ref().is_some_and(|it| it.index == card.index))
            {
                others.push(Holding { process: own.process, card: Some(card.clone()), ..Holding::default() });
            }
        }
        others
    }
}
