//! What the survivors of one pool in one process say that each site keeps.

use std::collections::{BTreeMap, BTreeSet};

use crate::series::{Bin, GpuBurst, Observation, ObservedStack, Pool, Survivor};
use crate::verdicts::claims::{LEAST_SURVIVAL, has_stopped, is_alive};
use crate::verdicts::judgement::normalised;

/// Nearly all that a leak has kept is still there.
const CLEAN_SURVIVAL: f64 = 0.97;
/// A stack's first survivors must have had this share of the watch in which to be found gone.
const LEAST_AGE: f64 = 0.2;
/// The share of a site's gain that the addresses of its catches must leave room for.
const LEAST_SPREAD: f64 = 0.55;
/// Rivals for a size are in doubt if this share of what they keep could be matched by older blocks' releases.
const CONTESTED_SHARE: f64 = 0.3;
/// By chance, a buffer that turns over is seen to free a size up to this many times as often as to keep it.
const CHANCE_FACTOR: f64 = 3.0;

/// Rates are in bytes per unit of the axis.
pub struct Claim<'a> {
    /// The fastest first, each with its share.
    pub stacks: Vec<(&'a ObservedStack, f64)>,
    /// Those that are still there, in the order of their bursts.
    pub survivors: Vec<&'a Survivor>,
    pub gross: f64,
    /// Less what has only taken the place of older blocks.
    pub net: f64,
    pub is_clean: bool,
    /// Its survivors lie too close together for all to be there still.
    pub is_cramped: bool,
    /// It keeps a size that another site keeps too, and one of them only turns over.
    pub is_contested: bool,
    /// Older blocks of its sizes are freed, whoever's they were, often enough to match much of what it keeps.
    pub may_turn_over: bool,
    pub has_stopped: bool,
    pub catches: usize,
    /// Its rate in each bin, as [`Claims::measure`] has it.
    bins: BTreeMap<Bin, f64>,
}

pub struct Claims<'a> {
    pub observation: &'a Observation,
    pub bursts: &'a [GpuBurst],
    pub process: usize,
    pub pool: Pool,
}

/// The one whose size has half of the bytes on either side: small and large tensors lie in different segments.
fn typical<'s>(catch: &[&'s Survivor]) -> &'s Survivor {
    let mut by_size = catch.to_vec();
    by_size.sort_by_key(|it| it.held_bytes);
    let mut rest = by_size.iter().map(|it| it.held_bytes as f64).sum::<f64>() / 2.0;
    let is_middle = |it: &&Survivor| {
        rest -= it.held_bytes as f64;
        rest <= 0.0
    };
    by_size.into_iter().find(is_middle).unwrap_or(catch[0])
}

impl<'a> Claims<'a> {
    /// An async release tells no size, so those blocks are compared by their number.
    fn measure(&self, survivor: &Survivor) -> (Bin, f64) {
        if self.pool == Pool::Async {
            (Bin::FOREIGN, 1.0)
        } else {
            (survivor.bin, survivor.held_bytes as f64)
        }
    }

    /// A warm-up may lie in the first third.
    fn late_bursts(&self) -> &'a [GpuBurst] {
        &self.bursts[self.bursts.len() / 3..]
    }

    /// How much of the job the late bursts from `first` on have seen.
    fn exposure(&self, first: u32) -> f64 {
        let length =
            |burst: &GpuBurst| if self.observation.clock.is_some() { burst.steps } else { burst.seconds };
        self.late_bursts().iter().filter(|burst| burst.number >= first).map(length).sum::<f64>().max(1e-9)
    }

    fn counts(&self, survivor: &Survivor) -> bool {
        survivor.is_measured && self.late_bursts().first().is_some_and(|first| survivor.burst >= first.number)
    }

    fn survivors(&self, stack: &'a ObservedStack) -> impl Iterator<Item = &'a Survivor> + Clone {
        stack.tracks.iter().filter(|track| track.process == self.process).flat_map(|track| &track.survivors)
    }

    fn is_alive(&self, survivor: &Survivor) -> bool {
        is_alive(&self.observation.processes[self.process], survivor)
    }

    /// The share of its older survivors that are still there. Zero if it has none.
    fn survival(&self, stack: &'a ObservedStack) -> f64 {
        let end = self.observation.processes[self.process].until.unwrap_or(self.observation.seconds);
        let first = self.survivors(stack).map(|it| it.born.seconds).fold(f64::INFINITY, f64::min);
        let mature = self
            .survivors(stack)
            .filter(|it| first <= (1.0 - LEAST_AGE) * end && it.born.seconds <= first.midpoint(end));
        mature.clone().filter(|it| self.is_alive(it)).count() as f64 / mature.count().max(1) as f64
    }

    /// What a leak allocates between two catches lies between them. A buffer that is cleared now and then
    /// keeps to the same few addresses, even where no burst has seen one of them handed out twice.
    fn is_cramped(&self, survivors: &[&Survivor], rate: f64) -> bool {
        let x = |it: &Survivor| {
            if self.observation.clock.is_some() { it.born.step as f64 } else { it.born.seconds }
        };
        let mut addresses: Vec<u64> =
            survivors.chunk_by(|a, b| a.burst == b.burst).map(|catch| typical(catch).address).collect();
        addresses.sort_unstable();
        let gain = rate * (x(survivors[survivors.len() - 1]) - x(survivors[0]));
        let usual_gap = gain / (addresses.len() - 1).max(1) as f64;
        let room: f64 = addresses.windows(2).map(|pair| usual_gap.min((pair[1] - pair[0]) as f64)).sum();
        addresses.len() > 1 && room < LEAST_SPREAD * gain
    }

    fn of(&self, site: &[&'a ObservedStack]) -> Option<Claim<'a>> {
        let survivals: Vec<f64> = site.iter().map(|stack| self.survival(stack)).collect();
        let is_clean = survivals.iter().any(|survival| *survival >= CLEAN_SURVIVAL);
        let least = if is_clean { CLEAN_SURVIVAL } else { LEAST_SURVIVAL };
        let kept = |stack| self.survivors(stack).filter(|it| self.is_alive(it));
        let lasting = site.iter().zip(survivals).filter(|(_, survival)| *survival >= least);
        let mut stacks: Vec<(&ObservedStack, f64)> =
            lasting.map(|(stack, _)| (*stack, kept(stack).map(|it| it.held_bytes as f64).sum())).collect();
        stacks.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut survivors: Vec<&Survivor> = stacks.iter().flat_map(|(stack, _)| kept(stack)).collect();
        survivors.sort_by_key(|survivor| survivor.burst);
        let catches: BTreeSet<u32> = survivors.iter().map(|survivor| survivor.burst).collect();
        let exposure = self.exposure(*catches.first()?);
        let (mut gross, mut bins) = (0.0, BTreeMap::new());
        for survivor in survivors.iter().filter(|it| self.counts(it)) {
            let (bin, amount) = self.measure(survivor);
            *bins.entry(bin).or_default() += amount / exposure;
            gross += survivor.held_bytes as f64 / exposure;
        }
        let has_stopped = gross == 0.0 || has_stopped(&catches, self.bursts.iter().map(|burst| burst.number));
        let catches = catches.len();
        Some(Claim {
            is_cramped: self.is_cramped(&survivors, gross),
            stacks: normalised(&stacks),
            survivors,
            gross,
            net: gross,
            is_clean,
            is_contested: false,
            may_turn_over: false,
            has_stopped,
            catches,
            bins,
        })
    }

    /// The rates at which older blocks were freed, beyond those of `sites` that live for only a few steps.
    fn old_frees(&self, sites: &[Vec<&'a ObservedStack>]) -> BTreeMap<Bin, f64> {
        let mut freed: BTreeMap<Bin, f64> = BTreeMap::new();
        for ((process, pool, bin), level) in self.late_bursts().iter().flat_map(|burst| &burst.old_frees) {
            if (*process, *pool) == (self.process, self.pool) {
                *freed.entry(*bin).or_default() +=
                    if *bin == Bin::FOREIGN { level.blocks } else { level.bytes } as f64;
            }
        }
        let passing = sites.iter().flatten().filter(|stack| self.survival(stack) < LEAST_SURVIVAL);
        for (bin, amount) in passing
            .flat_map(|stack| self.survivors(stack))
            .filter(|it| self.counts(it))
            .map(|it| self.measure(it))
        {
            freed.entry(bin).and_modify(|freed| *freed = (*freed - amount).max(0.0));
        }
        freed.into_iter().map(|(bin, amount)| (bin, amount / self.exposure(0))).collect()
    }

    pub fn all(&self, sites: &[Vec<&'a ObservedStack>]) -> Vec<Claim<'a>> {
        let mut claims: Vec<Claim> = sites.iter().filter_map(|site| self.of(site)).collect();
        let all_freed = self.old_frees(&[]);
        for claim in &mut claims {
            let matched =
                |(bin, kept): (&Bin, &f64)| all_freed.get(bin).map_or(0.0, |it| it.min(CHANCE_FACTOR * kept));
            claim.may_turn_over = claim.bins.iter().map(matched).sum::<f64>()
                >= CONTESTED_SHARE * claim.bins.values().sum::<f64>();
        }
        for (bin, mut freed) in self.old_frees(sites) {
            // A buffer that is known to let blocks go is the likelier to have freed these.
            for is_clean in [false, true] {
                let mut rivals: Vec<_> = claims
                    .iter_mut()
                    .filter(|it| it.is_clean == is_clean && it.bins.contains_key(&bin))
                    .collect();
                let kept: f64 = rivals.iter().map(|claim| claim.bins[&bin]).sum();
                let (matched, are_several) = ((freed / kept.max(1e-9)).min(1.0), rivals.len() > 1);
                for claim in &mut rivals {
                    let share = claim.bins[&bin] / claim.bins.values().sum::<f64>();
                    claim.net -= claim.gross * share * matched;
                    claim.is_contested |=
                        are_several && share * (freed / claim.bins[&bin]).min(1.0) >= CONTESTED_SHARE;
                }
                freed -= matched * kept;
            }
        }
        claims
    }
}
