//! Tells a leak from a buffer that was full before the attach and only turns over.
//!
//! Every block that such a buffer takes in stays, but each pushes out an old block of about its size.
//! The same goes for one that another line has filled since the attach.

use std::collections::BTreeMap;

use super::gauges::Gauges;
use super::site::Judge;
use super::{Judgement, Outcome};
use crate::series::{Basis, Bin, Gauge, MemoryKind, Pool, Sort, Track};

/// Turnover that covers less of a growth than this is ignored, and so is growth beyond it.
const MARGIN: f64 = 0.1;
/// Sizes that vary do not match class by class.
const SLACK: f64 = 1.25;

/// The judgements must be in order of their rates, the fastest first.
pub fn discount(judgements: &mut [Judgement], judge: &Judge, gauges: &Gauges) {
    let mut old_frees = OldFrees::new(judge);
    let mut unclaimed_growth = gauges.rate(&[Gauge::Unreclaimable]);
    let has_frees = |memory: MemoryKind| memory == MemoryKind::Heap || memory.is_from_cuda();
    for judgement in judgements
        .iter_mut()
        .filter(|it| has_frees(it.memory) && it.basis == Basis::Blocks && it.is_growing())
    {
        let sort = Sort { memory: judgement.memory, pool: judgement.stacks[0].0.pool, bin: Bin::FOREIGN };
        let rate = |track: &Track| judge.late_rate(track.process, &track.history.series);
        let rates: Vec<(&Track, f64)> = judgement.tracks.iter().map(|track| (*track, rate(track))).collect();
        let growth: f64 = rates.iter().map(|(_, rate)| rate).sum();
        let mut covered = if growth > 0.0 { old_frees.claim(&rates, sort) / growth } else { 0.0 };
        // Where sizes are unknown, the counts must match and the job must not be growing by this much.
        let may_go_by_count = sort.memory.is_from_cuda()
            || (gauges.are_enough() && judgement.bytes_rate > 2.0 * unclaimed_growth);
        if may_go_by_count && old_frees.claim_by_count(judgement, sort) {
            covered = 1.0;
        }
        if covered >= 1.0 - MARGIN {
            judgement.outcome = Outcome::Turnover;
            continue;
        }
        if covered > MARGIN {
            judgement.scale(1.0 - covered);
        }
        unclaimed_growth -= if sort.memory == MemoryKind::Gpu { 0.0 } else { judgement.bytes_rate };
    }
}

/// Each size of a track's blocks, with its bin and its share of their bytes.
fn sizes(track: &Track, sort: Sort) -> impl Iterator<Item = (u64, Bin, f64)> {
    let sizes = || track.history.sizes.iter().filter(|(bytes, _)| *bytes > 0);
    let total: f64 = sizes().map(|(bytes, count)| bytes as f64 * count as f64).sum();
    let bin_of = if matches!(sort.pool, Some(Pool::Tensors(_))) { Bin::of_chunk } else { Bin::of_request };
    sizes().map(move |(bytes, count)| (bytes, bin_of(bytes), bytes as f64 * count as f64 / total))
}

/// For each process and size class, the rate at which old blocks were freed and that no site has claimed.
struct OldFrees(BTreeMap<(usize, Sort), f64>);

impl OldFrees {
    fn new(judge: &Judge) -> Self {
        let mut rates = BTreeMap::new();
        for (index, process) in judge.observation.processes.iter().enumerate() {
            rates.extend(
                process
                    .old_frees
                    .iter()
                    .map(|(sort, series)| ((index, *sort), judge.late_rate(index, series))),
            );
        }
        let followed = judge.observation.stacks.iter().filter(|stack| stack.basis == Basis::Blocks);
        for (stack, track) in followed.flat_map(|stack| stack.tracks.iter().map(move |track| (stack, track)))
        {
            let Some(rate) = judge.draining_rate(track) else { continue };
            let sort = Sort { memory: stack.memory, pool: stack.pool, bin: Bin::FOREIGN };
            let goes_by_count = sort.memory.is_from_cuda() && !matches!(sort.pool, Some(Pool::Tensors(_)));
            for (bytes, bin, share) in sizes(track, sort) {
                let (bin, rate) =
                    if goes_by_count { (Bin::FOREIGN, rate / bytes as f64) } else { (bin, rate) };
                *rates.entry((track.process, Sort { bin, ..sort })).or_default() += rate * share;
            }
        }
        Self(rates)
    }

    fn claim_by_count(&mut self, judgement: &Judgement, sort: Sort) -> bool {
        let keys: Vec<_> = judgement.processes().map(|process| (process, sort)).collect();
        let left: f64 = keys.iter().filter_map(|key| self.0.get(key)).sum();
        let is_covered = judgement.blocks_rate > 0.0 && left >= (1.0 - MARGIN) * judgement.blocks_rate;
        for key in keys.into_iter().filter(|_| is_covered) {
            self.0.entry(key).and_modify(|rate| *rate *= (1.0 - judgement.blocks_rate / left).max(0.0));
        }
        is_covered
    }

    /// Claims old frees for tracks that grow at the given rates, and returns how much they cover.
    fn claim(&mut self, tracks: &[(&Track, f64)], sort: Sort) -> f64 {
        let mut needs: BTreeMap<(usize, Sort), f64> = BTreeMap::new();
        for (track, rate) in tracks {
            for (_, bin, share) in sizes(track, sort) {
                *needs.entry((track.process, Sort { bin, ..sort })).or_default() += rate.max(0.0) * share;
            }
        }
        let mut covered = 0.0;
        for ((process, sort), need) in needs {
            let mut found = 0.0;
            // Aligned and mapped chunks are a little larger than their requests imply.
            for bin in (sort.bin.0..).take(if sort.memory == MemoryKind::Heap { 3 } else { 1 }).map(Bin) {
                if let Some(left) =
                    self.0.get_mut(&(process, Sort { bin, ..sort })).filter(|left| **left > 0.0)
                {
                    let taken = left.min((need - found).max(0.0));
                    found += *left;
                    *left -= taken;
                }
            }
            covered += found.min(need * SLACK);
        }
        covered
    }
}
