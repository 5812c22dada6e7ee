//! Judges each site by the floor of its live bytes, and the job by its ledger. `docs/verdicts.md` has the rules.

mod axis;
mod claims;
mod gauges;
mod gpu;
mod growth;
mod judgement;
mod kill;
mod outlook;
mod pools;
mod sampled;
mod shapes;
mod site;
mod sites;
mod statistics;
#[cfg(test)]
pub mod synthetic;
#[cfg(test)]
mod synthetic_bursts;
#[cfg(test)]
mod synthetic_ledger;
mod turnover;

use self::axis::Axis;
use self::gauges::Gauges;
pub use self::gpu::{CacheCurves, device_forecast};
pub use self::growth::{FEWEST_POINTS, Test};
pub use self::judgement::{Judgement, Outcome, Verdict};
pub use self::kill::diagnose;
pub use self::outlook::{Forecast, Outlook};
use self::site::Judge;
pub use self::sites::{backward_node, key as site_key, leading_frame};
use crate::series::{Basis, MemoryKind, Observation};

/// The chance that one watch calls any healthy site a leak.
const FALSE_ALARMS: f64 = 0.01;
pub const FEWEST_STEPS: u64 = 30;
pub const FEWEST_SECONDS: f64 = 3.0;
/// A leak must have gained this much, and gain this much an hour.
pub const LEAST_LEAK_BYTES: f64 = 32e3;
const LEAST_LEAK_BYTES_AN_HOUR: f64 = 1e6;
/// Harmless shapes are worth a line from this size on.
const LEAST_NOTABLE_BYTES: f64 = 256e3;

pub struct Verdicts<'a> {
    /// Those that need action come first. `None` if the watch was too short to tell.
    pub judgements: Option<Vec<Judgement<'a>>>,
    /// Whether there were enough rounds of the ledger to judge it.
    pub covers_ledger: bool,
    /// The same for the steps in which the GPU's pools were probed.
    pub covers_gpus: bool,
    pub outlook: Option<Outlook>,
}

pub fn judge(observation: &Observation) -> Verdicts<'_> {
    let gauges = Gauges::new(observation);
    let (judgements, covers_gpus) = judge_all(observation, &gauges).unzip();
    let outlook = outlook::outlook(observation, &gauges, judgements.as_deref().unwrap_or_default());
    Verdicts {
        judgements,
        covers_ledger: gauges.are_enough(),
        covers_gpus: covers_gpus == Some(true),
        outlook,
    }
}

/// Also says whether that covers the GPUs.
fn judge_all<'a>(observation: &'a Observation, gauges: &Gauges<'a>) -> Option<(Vec<Judgement<'a>>, bool)> {
    let mut axis = Axis::new(&observation.timeline, observation.clock.is_some());
    let (late, sampling) = match &observation.sampling {
        Some(sampling) if sampling.came_late(observation.seconds) => (sampling.since, None),
        sampling => (f64::INFINITY, sampling.as_ref()),
    };
    axis.points.retain(|point| point.seconds < late);
    let too_few_steps = axis.by_steps && observation.timeline.now().step < FEWEST_STEPS;
    if too_few_steps || axis.points.len() < FEWEST_POINTS || observation.seconds < FEWEST_SECONDS {
        return None;
    }
    // Clean file pages are the kernel's to drop, wherever they were mapped.
    let sites =
        sites::group(&observation.stacks).into_iter().filter(|site| site[0].memory != MemoryKind::File);
    let (pooled, sites): (Vec<_>, Vec<_>) = sites.partition(|site| site[0].pool.is_some());
    let (sites, hints): (Vec<_>, Vec<_>) = sites.into_iter().partition(|site| site[0].basis == Basis::Blocks);
    let (caught, hints): (Vec<_>, Vec<_>) =
        hints.into_iter().partition(|site| site[0].basis == Basis::Survivors);
    let judge = Judge::of_sites(observation, &axis, &sites);
    let mut judgements: Vec<Judgement> = sites.iter().filter_map(|stacks| judge.site(stacks)).collect();

    judgements.sort_by(|a, b| b.bytes_rate.total_cmp(&a.bytes_rate));
    turnover::discount(&mut judgements, &judge, gauges);
    if let Some(sampling) = sampling.filter(|_| gauges.are_enough()) {
        let found = sampled::judge(observation, sampling, gauges, &caught, &judgements);
        found.into_iter().for_each(|judgement| merge(&mut judgements, judgement));
    }
    for judgement in judgements.iter_mut().filter(|it| it.is_growing() && sites::is_bounded(it.frames)) {
        judgement.outcome = Outcome::Bounded;
    }
    pools::confirm(&mut judgements, gauges);
    let on_gpus = gpu::judge(observation, &pooled, gauges);
    judgements.extend(on_gpus.judgements);
    for judgement in judgements.iter_mut().filter(|judgement| judgement.is_leak()) {
        if judgement.amount < LEAST_LEAK_BYTES || judgement.bytes_an_hour < LEAST_LEAK_BYTES_AN_HOUR {
            judgement.outcome = Outcome::Negligible;
        }
    }
    // Only the census could have shown that the heap does not grow.
    if sampling.is_some() && !gauges.are_enough() && !judgements.iter().any(Judgement::needs_action) {
        return None;
    }
    gauges.complete(&mut judgements, &judge, &hints);
    judgements.retain(|judgement| !pools::is_noise(judgement));
    for judgement in judgements.iter_mut().filter(|it| it.is_leak() && it.memory == MemoryKind::Python) {
        pools::name_types(judgement, observation, gauges);
    }
    judgements.sort_by(Judgement::by_urgency);
    Some((judgements, on_gpus.is_covered))
}

/// One line's large blocks are followed by their mappings and its small ones by bursts, but they are one leak.
fn merge<'a>(judgements: &mut Vec<Judgement<'a>>, new: Judgement<'a>) {
    let is_twin = |it: &&mut Judgement| {
        it.is_leak()
            && new.is_leak()
            && it.memory == new.memory
            && it.basis != new.basis
            && sites::key(it.frames) == sites::key(new.frames)
    };
    match judgements.iter_mut().find(is_twin) {
        Some(twin) => twin.absorb(new),
        None => judgements.push(new),
    }
}
