//! What the readings of one process have shown so far, and which dearer probes that calls for.

use std::ops::Range;

use memtrace_ebpf::settings::{Faults, MOST_STRETCHES};

use crate::governor::Trend;
use crate::series::Bins;

/// Pools grow once their floor has set this many new highs, and gained this much.
const POOL_HIGHS: u32 = 3;
const POOL_GAIN: u64 = 16 << 10;
/// Without a budget their probes can slow a job tenfold, so the pools must gain a share of what the heap does.
const DWARFED_BY: u64 = 100;
/// The bounds of that share. Less than the lower is no leak, and the upper gets a line beside any heap.
const UNBUDGETED_GAINS: [u64; 2] = [32 << 10, 1 << 20];
const READINGS_A_FLOOR: usize = 3;
/// A stretch's faults are traced once it has grown at this many readings.
const STRETCH_RISES: u32 = 3;

/// The lowest of every few readings of an amount of memory.
#[derive(Default)]
struct Floor {
    readings: Vec<u64>,
    first: Option<u64>,
    highest_gain: u64,
    last_gain: u64,
    highs: u32,
}

impl Floor {
    fn add(&mut self, bytes: u64) {
        self.readings.push(bytes);
        if self.readings.len() == READINGS_A_FLOOR {
            let floor = self.readings.drain(..).min().unwrap_or(bytes);
            self.last_gain = floor.saturating_sub(*self.first.get_or_insert(floor));
            self.highs += u32::from(self.last_gain > self.highest_gain);
            self.highest_gain = self.highest_gain.max(self.last_gain);
        }
    }
}

#[derive(Default)]
pub struct Suspicions {
    pub faults: Faults,
    pub has_probed_pools: bool,
    pub trend: Trend,
    pub last_step: u64,
    pools: Floor,
    heap: Floor,
    /// With their resident bytes, and how often those rose.
    stretches: Vec<(Range<u64>, u64, u32)>,
}

impl Suspicions {
    pub fn note_bins(&mut self, bins: &Bins) {
        self.pools.add(bins.python_bytes() as u64);
        self.heap.add((bins.sum() - bins.python_bytes()) as u64);
    }

    pub fn pools_grow(&self) -> bool {
        self.pools.highs >= POOL_HIGHS && self.pools.highest_gain >= POOL_GAIN
    }

    pub fn pools_deserve_probes(&self, has_budget: bool) -> bool {
        let [least, most] = UNBUDGETED_GAINS;
        let needed = (self.heap.last_gain / DWARFED_BY).clamp(least, most);
        self.pools_grow() && (has_budget || self.pools.highest_gain >= needed)
    }

    pub fn note_stretches(&mut self, stretches: &[(Range<u64>, u64)]) {
        let before = std::mem::take(&mut self.stretches);
        for (range, resident) in stretches {
            let same = before.iter().find(|(old, ..)| old.start == range.start || old.end == range.end);
            let rises = same.map_or(0, |(_, before, rises)| rises + u32::from(resident > before));
            self.stretches.push((range.clone(), *resident, rises));
        }
        self.stretches.sort_by_key(|(.., rises)| std::cmp::Reverse(*rises));
        let mut growing = self.stretches.iter().filter(|(.., rises)| *rises >= STRETCH_RISES);
        self.faults.stretches =
            [(); MOST_STRETCHES].map(|()| growing.next().map_or([0, 0], |(it, ..)| [it.start, it.end]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::series::Bin;

    /// The first reading at which the pools get probes, by what they and the heap gain in each.
    fn probed_at(pools: f64, heap: f64, has_budget: bool) -> Option<u32> {
        let mut suspicions = Suspicions::default();
        (1..=1000).find(|reading| {
            let mut bins = Bins::default();
            bins[Bin::of_python_block(100)] = 5e6 + pools * f64::from(*reading);
            bins[Bin::of_chunk(64_000)] = 5e8 + heap * f64::from(*reading);
            suspicions.note_bins(&bins);
            suspicions.pools_deserve_probes(has_budget)
        })
    }

    #[test]
    fn pools_that_the_heap_dwarfs_get_their_probes_later() {
        assert_eq!([0.0, 5e5, 5e6].map(|heap| probed_at(1e4, heap, false)), [Some(12), Some(12), Some(108)]);
        assert_eq!(probed_at(1e4, 5e6, true), Some(12));
    }

    #[test]
    fn a_trickle_is_probed_later_without_a_budget() {
        assert_eq!([true, false].map(|has_budget| probed_at(1e3, 0.0, has_budget)), [Some(21), Some(36)]);
    }

    #[test]
    fn level_pools_get_no_probes() {
        assert_eq!([probed_at(0.0, 0.0, false), probed_at(0.0, 5e6, true)], [None, None]);
    }
}
