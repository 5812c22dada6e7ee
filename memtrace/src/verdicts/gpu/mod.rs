//! Judges the pools of GPU memory: PyTorch's cache, and the driver's async allocator.

mod caches;
mod claims;
mod forecast;
mod sampled;
#[cfg(test)]
mod synthetic;

pub use self::caches::CacheCurves;
pub use self::forecast::device_forecast;
use super::axis::Axis;
use super::gauges::Gauges;
use super::growth::FEWEST_POINTS;
use super::site::Judge;
use super::{Judgement, Outcome, sites, turnover};
use crate::series::{Basis, Observation, ObservedStack, Pool};

pub struct PoolVerdicts<'a> {
    pub judgements: Vec<Judgement<'a>>,
    /// Whether enough steps were probed to rule a leak out.
    pub is_covered: bool,
}

pub fn judge<'a>(
    observation: &'a Observation,
    sites: &[Vec<&'a ObservedStack>],
    gauges: &Gauges,
) -> PoolVerdicts<'a> {
    let caches: Vec<CacheCurves> =
        observation.gpus.uses.iter().filter_map(|it| CacheCurves::new(observation, it)).collect();
    let of = |basis| sites.iter().filter(|site| site[0].basis == basis).cloned().collect::<Vec<_>>();
    let mut axis = Axis::new(&observation.timeline, observation.clock.is_some());
    let sampling = observation.gpus.sampling.as_ref().filter(|sampling| {
        axis.keep_within(sampling.unbroken(observation.seconds).unwrap_or_default());
        axis.points.len() < FEWEST_POINTS
    });
    let mut judgements = match sampling {
        Some(sampling) => sampled::judge(observation, sampling, &of(Basis::Survivors), &caches),
        None => judge_followed(observation, &axis, &of(Basis::Blocks), (&caches, gauges)),
    };
    let whole_caches: Vec<_> = caches.iter().flat_map(|cache| cache.judge_rest(&judgements)).collect();
    judgements.extend(whole_caches);
    let is_covered = sampling.is_none_or(|sampling| match &caches[..] {
        [] => sampling.bursts.len() >= sampled::TELLING_CATCHES,
        caches => caches.iter().any(CacheCurves::are_enough),
    });
    PoolVerdicts { judgements: merge_processes(judgements), is_covered }
}

fn judge_followed<'a>(
    observation: &'a Observation,
    axis: &Axis<'a>,
    sites: &[Vec<&'a ObservedStack>],
    (caches, gauges): (&[CacheCurves], &Gauges),
) -> Vec<Judgement<'a>> {
    let judge = Judge::of_sites(observation, axis, sites);
    let mut judgements: Vec<Judgement> = sites.iter().filter_map(|stacks| judge.site(stacks)).collect();
    judgements.sort_by(|a, b| b.bytes_rate.total_cmp(&a.bytes_rate));
    turnover::discount(&mut judgements, &judge, gauges);
    for judgement in
        judgements.iter_mut().filter(|it| it.is_leak() && it.stacks[0].0.pool != Some(Pool::Async))
    {
        let its = |cache: &CacheCurves| Some(cache.part_of(judgement)).filter(|rate| *rate > 0.0);
        let refusals: Vec<bool> =
            caches.iter().filter_map(|cache| Some(cache.rules_out(its(cache)?))).collect();
        if !refusals.is_empty() && refusals.into_iter().all(|is_ruled_out| is_ruled_out) {
            judgement.outcome = Outcome::Turnover;
        }
    }
    judgements
}

/// Each process has a cache of its own, but a finding is one cause.
fn merge_processes(judgements: Vec<Judgement>) -> Vec<Judgement> {
    let mut merged: Vec<Judgement> = Vec::new();
    for new in judgements {
        let is_twin = |it: &&mut Judgement| {
            (it.outcome, it.device, it.basis, it.is_of_reserve)
                == (new.outcome, new.device, new.basis, new.is_of_reserve)
                && sites::key(it.frames) == sites::key(new.frames)
        };
        match merged.iter_mut().find(is_twin) {
            Some(twin) => twin.absorb(new),
            None => merged.push(new),
        }
    }
    merged
}
