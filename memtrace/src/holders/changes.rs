//! Finds the pointers that change while the job runs, by looking at its pages again and again.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use memtrace_ebpf::PAGE;
use rustc_hash::FxHashMap;

use super::index::Index;
use super::pages::{Page, Pages, read_pages};
use crate::target::memory::Memory;

const MOST_COPIES: usize = 6144;
/// At the copied pages alone.
const GLANCES: usize = 4;
/// Reading over a short gap is quicker than two reads.
const MOST_GAP_PAGES: u64 = 4;
const MOST_NEIGHBOURS: usize = 24;
/// With more, it is a part of an array that has been moved or refilled.
const MOST_CHANGES_A_PAGE: usize = 200;
const MOST_SLOTS: usize = 100_000;
/// No round number, so that it does not fall in with the steps.
pub const PAUSE: Duration = Duration::from_millis(23);

pub struct Changes<'a> {
    memory: &'a Memory,
    /// Of the pages whose pointers have differed from a scan's.
    copies: FxHashMap<u64, Box<Page>>,
    pub slots: BTreeSet<u64>,
    /// Since the last scan.
    pub looks: usize,
}

impl<'a> Changes<'a> {
    pub fn new(memory: &'a Memory) -> Self {
        Self { memory, copies: FxHashMap::default(), slots: BTreeSet::new(), looks: 0 }
    }

    pub fn look(&mut self, index: &Index, pages: &Pages, deadline: Instant) {
        self.looks += 1;
        let changed = self.copy_changed_pages(index, deadline);
        // A pointer that takes turns between two objects may look as it did, but their pages hardly do.
        let neighbours = changed
            .into_iter()
            .map(|page| index.sources_of(page))
            .filter(|pages| pages.len() <= MOST_NEIGHBOURS);
        for page in neighbours.flatten() {
            if self.copies.len() < MOST_COPIES && !self.copies.contains_key(&page) {
                self.copies.extend(pages.fetch(page * PAGE).map(|words| (page, Box::new(*words))));
            }
        }
        for _ in 0..GLANCES {
            std::thread::sleep(PAUSE);
            for (page, before) in &self.copies {
                let Some(words) = pages.fetch(page * PAGE) else { continue };
                let pairs = (page * PAGE..).step_by(8).zip(words.iter().zip(before.iter()));
                let changed = pairs.filter(|(_, (now, then))| {
                    now != then && index.may_point(**now) && index.may_point(**then)
                });
                let changed: Vec<u64> = changed.map(|(slot, _)| slot).collect();
                if changed.len() <= MOST_CHANGES_A_PAGE && self.slots.len() < MOST_SLOTS {
                    self.slots.extend(changed);
                }
            }
        }
    }

    fn copy_changed_pages(&mut self, index: &Index, deadline: Instant) -> Vec<u64> {
        let mut changed = Vec::new();
        let runs = index.sources.chunk_by(|(page, _), (next, _)| next - page <= MOST_GAP_PAGES);
        for run in runs {
            let addresses = run[0].0 * PAGE..(run[run.len() - 1].0 + 1) * PAGE;
            read_pages(
                self.memory,
                &addresses,
                deadline,
                |_| true,
                |page, words| {
                    let Ok(at) = run.binary_search_by_key(&page, |(page, _)| *page) else { return };
                    if self.copies.len() < MOST_COPIES && run[at].1 != index.hash_of_pointers(words) {
                        changed.push(page);
                        self.copies.entry(page).or_insert_with(|| Box::new(*words));
                    }
                },
            );
        }
        changed
    }
}
