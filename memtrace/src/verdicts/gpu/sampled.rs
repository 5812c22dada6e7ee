//! Judges the sites that the GPU's bursts have caught. A cache's totals say whether its tensors grow and
//! how fast, and survivors say whose they are.

use std::collections::{BTreeMap, BTreeSet};

use super::CacheCurves;
use super::claims::{Claim, Claims};
use crate::series::{Basis, GpuSampling, Level, MemoryKind, Observation, ObservedStack, Pool, Rhythm};
use crate::verdicts::{Judgement, LEAST_NOTABLE_BYTES, Outcome, Verdict};

const FEWEST_CATCHES: usize = 2;
/// So many catches are evidence by themselves, if nothing that they caught is ever found gone.
pub const TELLING_CATCHES: usize = 6;
/// Where a cache's totals fail to show the growth, fewer bursts may just have missed that a buffer is cleared.
const BURSTS_AGAINST_TOTALS: usize = 24;
/// The most by which the totals may raise a site's rate, with many catches and with few.
const MOST_RAISE: [f64; 2] = [2.0, 5.0];
const MANY_CATCHES: usize = 8;
/// A set of sites is enough if it claims this share of the growth.
const ENOUGH: f64 = 0.5;
/// A site turns over if less than this share of what it keeps is left when older blocks' releases are set off.
const LEAST_NET_SHARE: f64 = 0.3;
/// A site with less than this share of the claims has no say in whether they are too many.
const MAJOR_SHARE: f64 = 0.2;

const LEAK: Outcome = Outcome::Verdict(Verdict::Leak);

pub fn judge<'a>(
    observation: &'a Observation,
    sampling: &'a GpuSampling,
    sites: &[Vec<&'a ObservedStack>],
    caches: &[CacheCurves<'a>],
) -> Vec<Judgement<'a>> {
    let places =
        sites.iter().flatten().flat_map(|stack| stack.tracks.iter().map(|track| (track.process, stack.pool)));
    let places: BTreeSet<(usize, Pool)> =
        places.filter_map(|(process, pool)| Some((process, pool?))).collect();
    let judge_pool = |(process, pool)| {
        let sites: Vec<_> = sites.iter().filter(|site| site[0].pool == Some(pool)).cloned().collect();
        let mut claims = Claims { observation, bursts: &sampling.bursts, process, pool }.all(&sites);
        claims.sort_by(|a, b| b.gross.total_cmp(&a.gross));
        let cache =
            caches.iter().find(|cache| (cache.process, Pool::Tensors(cache.device)) == (process, pool));
        let judge = PoolJudge { observation, process, cache };
        match cache.and_then(CacheCurves::leak) {
            Some(whole) => judge.share_out(&whole, &claims),
            None => judge.without_totals(&claims, sampling.bursts.len()),
        }
    };
    places.into_iter().flat_map(judge_pool).collect()
}

impl Claim<'_> {
    fn goes_on(&self) -> bool {
        !self.has_stopped && self.catches >= FEWEST_CATCHES
    }

    fn is_unmatched(&self) -> bool {
        self.is_clean && !self.is_cramped && !self.may_turn_over
    }
}

struct PoolJudge<'a, 'b> {
    observation: &'a Observation,
    process: usize,
    cache: Option<&'b CacheCurves<'a>>,
}

impl<'a> PoolJudge<'a, '_> {
    /// Divides the growth of a cache's tensors among the sites that claim it.
    fn share_out(&self, whole: &Judgement<'a>, claims: &[Claim<'a>]) -> Vec<Judgement<'a>> {
        let pick = |rate_of: fn(&Claim) -> f64| {
            let rates = claims.iter().filter(|claim| claim.goes_on()).map(|claim| (claim, rate_of(claim)));
            rates.filter(|(claim, rate)| *rate > 0.1 * claim.gross).collect::<Vec<_>>()
        };
        let sum = |rates: &[(&Claim, f64)]| rates.iter().map(|(_, rate)| rate).sum::<f64>();
        // From the strongest evidence to the weakest.
        let choices = [
            pick(|claim| if claim.is_unmatched() { claim.net } else { 0.0 }),
            pick(|claim| if claim.is_clean && !claim.is_cramped { claim.net } else { 0.0 }),
            pick(|claim| claim.net),
            pick(|claim| claim.gross),
        ];
        let rates =
            choices.iter().find(|rates| sum(rates) >= ENOUGH * whole.bytes_rate).unwrap_or(&choices[0]);
        let factor = whole.bytes_rate / sum(rates);
        let are_too_many =
            factor < ENOUGH && rates.iter().filter(|(_, rate)| *rate >= MAJOR_SHARE * sum(rates)).count() > 1;
        let judge = |(claim, rate): &(&Claim<'a>, f64)| {
            let mut judgement = self.describe(claim, whole.clone());
            judgement.scale(
                rate * factor.min(MOST_RAISE[usize::from(claim.catches < MANY_CATCHES)]) / whole.bytes_rate,
            );
            self.count_blocks(claim, &mut judgement);
            let is_needless = !claim.is_unmatched() && *rate < ENOUGH * sum(rates);
            if claim.is_contested || is_needless || are_too_many || factor < 0.1 {
                // It is a suspect, and the growth stays without a site.
                (judgement.outcome, judgement.bytes_rate, judgement.blocks_rate) =
                    (Outcome::Undecided, 0.0, 0.0);
            }
            judgement
        };
        rates.iter().map(judge).collect()
    }

    /// Where the totals show no growth, or there are none. A small leak can hide in their noise.
    fn without_totals(&self, claims: &[Claim<'a>], bursts: usize) -> Vec<Judgement<'a>> {
        let mut shape =
            self.cache.and_then(CacheCurves::shape).filter(|shape| shape.outcome != Outcome::Undecided);
        let are_enough = self.cache.is_none() || bursts >= BURSTS_AGAINST_TOTALS;
        let mut judge = |claim: &Claim<'a>| {
            let is_ruled_out = self.cache.is_some_and(|cache| cache.rules_out(claim.gross));
            let is_telling = claim.goes_on() && claim.is_unmatched() && claim.catches >= TELLING_CATCHES;
            if is_telling && are_enough && !is_ruled_out {
                return Some(self.by_survivors(LEAK, claim, claim.net));
            }
            if let Some(shape) = shape.take_if(|_| claim.catches >= FEWEST_CATCHES) {
                return Some(self.describe(claim, shape));
            }
            let is_turnover = is_ruled_out || claim.net < LEAST_NET_SHARE * claim.gross;
            let outcome = if is_turnover { Outcome::Turnover } else { Outcome::Undecided };
            let judgement = self.by_survivors(outcome, claim, claim.gross);
            (claim.goes_on()
                && claim.is_clean
                && !claim.is_cramped
                && judgement.amount >= LEAST_NOTABLE_BYTES)
                .then_some(judgement)
        };
        claims.iter().filter_map(&mut judge).collect()
    }

    fn by_survivors(&self, outcome: Outcome, claim: &Claim<'a>, rate: f64) -> Judgement<'a> {
        let (now, by_steps) = (self.observation.timeline.now(), self.observation.clock.is_some());
        let [from, to] =
            [claim.survivors[0].born, now].map(|it| if by_steps { it.step as f64 } else { it.seconds });
        let seconds = (now.seconds - claim.survivors[0].born.seconds).max(1e-3);
        let amount = rate * (to - from);
        let mut judgement = Judgement {
            bytes_rate: rate,
            bytes_an_hour: amount / seconds * 3600.0 * (1.0 + self.observation.quality.estimated_overhead),
            amount,
            held: (from, to),
            floors: caught_so_far(claim, amount),
            ..self.describe(claim, Judgement::new(outcome, MemoryKind::Gpu, Basis::Survivors))
        };
        self.count_blocks(claim, &mut judgement);
        judgement
    }

    fn describe(&self, claim: &Claim<'a>, base: Judgement<'a>) -> Judgement<'a> {
        let tracks = claim.stacks.iter().flat_map(|(stack, _)| &stack.tracks);
        Judgement {
            basis: Basis::Survivors,
            device: claim.stacks[0].0.device,
            frames: &claim.stacks[0].0.frames,
            stacks: claim.stacks.clone(),
            tracks: tracks.filter(|track| track.process == self.process).collect(),
            shares: vec![(self.process, 1.0)],
            ..base
        }
    }

    /// Completes a judgement whose rate is known.
    fn count_blocks(&self, claim: &Claim, judgement: &mut Judgement) {
        let mut by_step: BTreeMap<u64, f64> = BTreeMap::new();
        claim
            .survivors
            .iter()
            .for_each(|it| *by_step.entry(it.born.step).or_default() += it.held_bytes as f64);
        let bytes: f64 = by_step.values().sum();
        let blocks_a_byte = claim.survivors.len() as f64 / bytes;
        judgement.blocks_rate = judgement.bytes_rate * blocks_a_byte;
        judgement.last =
            Level { bytes: judgement.amount as u64, blocks: (judgement.amount * blocks_a_byte) as u64 };
        let sightings: Vec<_> = by_step.keys().map(|step| *step..=*step).collect();
        let rhythm = (self.observation.clock.is_some() && sightings.len() > FEWEST_CATCHES)
            .then(|| Rhythm::fit(&sightings, bytes / by_step.len() as f64 / judgement.bytes_rate));
        judgement.period = rhythm.flatten().map(|rhythm| rhythm.period as f64);
    }
}

/// The bytes that its catches have added up to, scaled to end at `amount`.
fn caught_so_far(claim: &Claim, amount: f64) -> Vec<f64> {
    let mut sum = 0.0;
    let catches = claim.survivors.chunk_by(|a, b| a.burst == b.burst).map(|catch| {
        sum += catch.iter().map(|survivor| survivor.held_bytes as f64).sum::<f64>();
        sum
    });
    let sums: Vec<f64> = catches.collect();
    sums.iter().step_by(sums.len().div_ceil(32)).map(|so_far| amount * so_far / sum).collect()
}
