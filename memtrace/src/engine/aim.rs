//! Chooses the processes, sizes and steps of the next burst, by what the census shows to grow.

use std::collections::BTreeMap;

use memtrace_ebpf::size_class;

use super::Engine;
use super::traced::Traced;
use crate::governor::Aim;
use crate::series::{Bin, Burst};
use crate::target::Pid;

/// More processes than this take turns.
const MOST_AT_ONCE: usize = 4;
/// What grows this many times more slowly than the fastest is left out of every other burst.
const MINOR_FACTOR: f64 = 100.0;

const ENOUGH_CATCHES: usize = 6;

impl Engine {
    /// The growing bins whose allocator can be probed, with their bytes a second.
    fn suspects<'a>(&'a self, process: &'a Traced) -> impl Iterator<Item = (Bin, f64)> {
        let image = &process.image;
        let has_rival = image.modules.iter().any(|module| self.catalogue.has_rival_heap(module.id));
        image.suspicions.trend.growing().filter(move |(bin, _)| match *bin {
            _ if image.resists_bursts => false,
            Bin::FOREIGN => has_rival,
            _ => !bin.is_python() || image.pool_probes.is_some(),
        })
    }

    /// The fastest bin that has hardly been caught yet, or else the fastest of all.
    fn quarry<'a>(
        &'a self,
        growing: &[&'a Traced],
        is_new: impl Fn(&Traced, Bin) -> bool,
    ) -> Option<(&'a Traced, Bin, f64)> {
        let bins = growing
            .iter()
            .flat_map(|process| self.suspects(process).map(|(bin, speed)| (*process, bin, speed)));
        let mut bins: Vec<_> = bins.filter(|(_, bin, _)| *bin != Bin::FOREIGN).collect();
        let fastest = bins.iter().map(|it| it.2).fold(0.0, f64::max);
        // Other ranks run ahead of the clock or behind it, so the lowest that leaks shows the phase.
        let lead = bins.iter().find(|it| it.2 >= fastest / 2.0)?.0;
        bins.retain(|it| std::ptr::eq(it.0, lead));
        bins.sort_by(|a, b| b.2.total_cmp(&a.2));
        let mut major = bins.iter().take_while(|it| it.2 >= bins[0].2 / MINOR_FACTOR);
        major.find(|it| is_new(it.0, it.1)).or(bins.first()).copied()
    }

    pub(super) fn aim(&mut self) {
        let mut growing: Vec<&Traced> =
            self.running.values().filter(|it| self.suspects(it).next().is_some()).collect();
        growing.sort_by_key(|process| process.ticker);
        let bytes_a_second =
            growing.iter().flat_map(|process| self.suspects(process)).map(|(_, speed)| speed).sum();
        let mut catches: BTreeMap<(usize, Bin), BTreeMap<u64, f64>> = BTreeMap::new();
        for (owner, survivor) in self.bursts.survivors.iter().filter(|(_, survivor)| survivor.died.is_none())
        {
            let by_step = catches.entry((owner.process as usize, survivor.bin)).or_default();
            *by_step.entry(survivor.born.step).or_default() += survivor.held_bytes as f64 * survivor.weight;
        }
        let mut aim = Aim { bytes_a_second, ..Aim::default() };
        let is_new = |process: &Traced, bin| {
            catches.get(&(process.index(), bin)).map_or(0, BTreeMap::len) < ENOUGH_CATCHES
        };
        if let Some((process, bin, speed)) = self.quarry(&growing, is_new) {
            let catches = catches.remove(&(process.index(), bin)).unwrap_or_default();
            aim.is_rare = bin.is_glibc()
                && 2.0 * speed * self.steps.clock.usual_step_seconds() < bin.least_bytes() as f64;
            aim.rhythm = process.image.suspicions.trend.rhythm(bin, &catches.into_iter().collect::<Vec<_>>());
        }
        self.bursts.growing = growing.iter().map(|process| process.target.pid).collect();
        self.bursts.aim = aim;
    }

    pub(super) fn plan_burst(&self) -> (Vec<Pid>, Burst) {
        let number = self.quality.bursts;
        let growing = self.bursts.growing.iter().filter_map(|pid| self.running.get(pid));
        let fastest =
            growing.clone().flat_map(|process| self.suspects(process)).map(|it| it.1).fold(0.0, f64::max);
        let least_speed = if number % 2 == 1 { 0.0 } else { fastest / MINOR_FACTOR };
        let wanted = |process| self.suspects(process).filter(move |it| it.1 >= least_speed).map(|it| it.0);
        let growing: Vec<&Traced> = growing.filter(|process| wanted(process).next().is_some()).collect();
        let first = (number as usize / 2 * MOST_AT_ONCE).checked_rem(growing.len()).unwrap_or(0);
        let turn: Vec<&Traced> =
            growing.iter().cycle().skip(first).take(growing.len().min(MOST_AT_ONCE)).copied().collect();
        let coverage = turn.len() as f64 / growing.len().max(1) as f64;
        let mut burst = Burst { number, start: self.timeline.now(), coverage, ..Burst::default() };
        for bin in turn.iter().flat_map(|process| wanted(process)) {
            match bin {
                Bin::FOREIGN => burst.sizes = size_class::Set::ALL,
                _ if bin.is_python() => burst.has_objects = true,
                // An aligned block's chunk can be a little larger than its request implies.
                _ => [bin.0 - 1, bin.0].into_iter().for_each(|class| burst.sizes.insert(class)),
            }
        }
        (turn.iter().map(|process| process.target.pid).collect(), burst)
    }
}
