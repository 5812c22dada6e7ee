//! What a site's survivors say that it keeps, before the census has had its word.

use std::collections::{BTreeMap, BTreeSet};

use super::judgement::normalised;
use crate::series::{
    Bin, Bins, Burst, Observation, ObservedProcess, ObservedStack, Rhythm, Survivor, shutdown_start,
};

/// A stack's older survivors must mostly be there still. A few that seem to be may be look-alikes.
pub const LEAST_SURVIVAL: f64 = 0.25;
/// A site has stopped if so many empty bursts since its last catch are this unlikely.
const STOPPED_CHANCE: f64 = 0.02;
const FEWEST_OCCURRENCES: usize = 3;
/// So many catches that all fit a multiple of the period do not do so by chance.
const MANY_OCCURRENCES: usize = 7;
/// Even `malloc(0)` takes this much.
const LEAST_BLOCK_BYTES: u64 = 16;
/// Sizes in this many bins are taken to vary over all the bins between.
const VARIED_BINS: usize = 3;

/// Rates are per unit of the axis, in the bytes that the census counts.
pub struct Claim<'a> {
    /// The fastest first, each with its share.
    pub stacks: Vec<(&'a ObservedStack, f64)>,
    pub bins: Bins,
    pub blocks_a_byte: f64,
    pub asked_a_byte: f64,
    pub period: Option<u64>,
    pub has_stopped: bool,
    /// How many bursts caught it, and when the first did.
    pub catches: usize,
    pub since: f64,
    pub processes: BTreeSet<usize>,
}

#[derive(Clone, Copy)]
struct Sighting<'a> {
    process: usize,
    survivor: &'a Survivor,
}

impl Sighting<'_> {
    fn bytes(&self) -> f64 {
        self.survivor.held_bytes as f64 * self.survivor.weight
    }
}

/// What a process frees as it shuts down has lasted.
pub fn is_alive(process: &ObservedProcess, survivor: &Survivor) -> bool {
    let end = process.until.map_or(f64::INFINITY, |until| shutdown_start(process.since, until));
    survivor.died.is_none_or(|died| died >= end)
}

/// By the numbers of the bursts that caught a site, and of all that could have.
pub fn has_stopped(catches: &BTreeSet<u32>, looks: impl Iterator<Item = u32>) -> bool {
    let (Some(first), Some(last)) = (catches.first(), catches.last()) else { return true };
    let (until_last, empty): (Vec<_>, Vec<_>) =
        looks.filter(|look| look >= first).partition(|look| look <= last);
    let chance = catches.len() as f64 / (until_last.len() + 1) as f64;
    (1.0 - chance).max(0.0).powi(empty.len() as i32) < STOPPED_CHANCE
}

pub struct Claims<'a, 'b> {
    pub observation: &'a Observation,
    pub bursts: &'a [Burst],
    /// How fast each bin grows.
    pub room: &'b Bins,
}

impl<'a> Claims<'a, '_> {
    fn is_alive(&self, sighting: &Sighting) -> bool {
        is_alive(&self.observation.processes[sighting.process], sighting.survivor)
    }

    /// The survivors that are still there, if the stack keeps its blocks for good.
    fn kept(&self, stack: &'a ObservedStack, mature_before: f64) -> Vec<Sighting<'a>> {
        let all = stack.tracks.iter().flat_map(|track| {
            track.survivors.iter().map(|survivor| Sighting { process: track.process, survivor })
        });
        let mature: Vec<Sighting> =
            all.clone().filter(|it| it.survivor.born.seconds <= mature_before).collect();
        let lasts = mature.iter().filter(|it| self.is_alive(it)).count() as f64
            >= LEAST_SURVIVAL * mature.len() as f64;
        all.filter(|it| lasts && self.is_alive(it)).collect()
    }

    /// How much of the job the bursts from `first` on saw of a bin.
    fn exposure(&self, first: u32, bin: Bin) -> f64 {
        let length =
            |burst: &Burst| if self.observation.clock.is_some() { burst.steps } else { burst.seconds };
        let bursts = self.bursts.iter().filter(|burst| burst.number >= first && burst.sees(bin));
        bursts.map(|burst| length(burst) * burst.coverage).sum()
    }

    /// `None` if the site keeps nothing.
    pub fn of(&self, site: &[&'a ObservedStack]) -> Option<Claim<'a>> {
        let survivors = site.iter().flat_map(|stack| &stack.tracks).flat_map(|track| &track.survivors);
        let first_seen = survivors.map(|survivor| survivor.born.seconds).reduce(f64::min)?;
        let mature_before = first_seen.midpoint(self.observation.seconds);
        let stacks: Vec<_> = site.iter().map(|stack| (*stack, self.kept(stack, mature_before))).collect();
        let all: Vec<Sighting> = stacks.iter().flat_map(|(_, kept)| kept).copied().collect();
        let since = all
            .iter()
            .map(|it| it.survivor.born.seconds)
            .reduce(f64::min)
            .filter(|it| *it <= mature_before)?;
        let mut by_bin = Bins::default();
        all.iter().for_each(|it| by_bin[it.survivor.bin] += it.bytes());
        // What was set up once must not outvote what grows.
        let weight = |bin: &Bin| by_bin[*bin] * if self.room[*bin] > 0.0 { 1.0 } else { 1e-3 };
        let main = Bin::all().max_by(|a, b| weight(a).total_cmp(&weight(b)))?;
        let catches: BTreeSet<u32> = all.iter().map(|it| it.survivor.burst).collect();
        // A warm-up may lie in the first third.
        let first = *catches.iter().nth(catches.len() / 3)?;
        let first = if catches.len() < 6 { *catches.first()? } else { first };

        let mut bins = Bins::default();
        let mut rates: Vec<(&ObservedStack, f64)> =
            stacks.iter().map(|(stack, kept)| (*stack, self.add_stack(kept, first, &mut bins))).collect();
        rates.retain(|(_, rate)| *rate > 0.0);
        rates.sort_by(|a, b| b.1.total_cmp(&a.1));
        let processes: BTreeSet<usize> = all.iter().map(|it| it.process).collect();
        let in_main: Vec<Sighting> = all.iter().filter(|it| it.survivor.bin == main).copied().collect();
        // Sizes that vary in turn have a rhythm each, but their site has none.
        let is_dominant = by_bin[main] >= by_bin.sum() / 2.0;
        let rhythm =
            processes.iter().filter(|_| is_dominant).find_map(|process| self.rhythm(&in_main, *process));
        if let Some((_, rate)) = &rhythm {
            // Bursts that aim at it catch far more than their share.
            let factor = rate / bins[main].max(1e-9);
            bins.0.iter_mut().for_each(|bytes| *bytes *= factor);
        }
        let sum =
            |of: fn(&Survivor) -> f64| all.iter().map(|it| of(it.survivor) * it.survivor.weight).sum::<f64>();
        let held = by_bin.sum().max(1.0);
        Some(Claim {
            stacks: normalised(&rates),
            blocks_a_byte: sum(|_| 1.0) / held,
            asked_a_byte: sum(|it| it.asked_bytes.max(LEAST_BLOCK_BYTES) as f64) / held,
            has_stopped: rhythm.is_none() && self.has_stopped(&catches, main),
            period: rhythm.map(|(rhythm, _)| rhythm.period),
            catches: catches.len(),
            bins,
            since,
            processes,
        })
        .filter(|claim| !claim.stacks.is_empty())
    }

    /// Adds one stack's rates to `bins`, and returns their sum.
    fn add_stack(&self, kept: &[Sighting], first: u32, bins: &mut Bins) -> f64 {
        let mut bytes: BTreeMap<Bin, f64> = BTreeMap::new();
        let late = kept.iter().filter(|it| it.survivor.burst >= first);
        // What is rare may have come only in partial steps, and a rough rate is better than none.
        let has_measured = late.clone().any(|it| it.survivor.is_measured);
        for sighting in late.filter(|it| it.survivor.is_measured == has_measured) {
            *bytes.entry(sighting.survivor.bin).or_default() += sighting.bytes();
        }
        let rate_of = |(bin, bytes): (&Bin, &f64)| {
            let exposure = self.exposure(first, *bin);
            (*bin, if exposure > 0.0 { bytes / exposure } else { 0.0 })
        };
        let rates: Vec<(Bin, f64)> = bytes.iter().map(rate_of).collect();
        let total: f64 = rates.iter().map(|(_, rate)| rate).sum();
        match rates[..] {
            // A few catches cannot show how sizes that vary are spread, but the census does.
            [(least, _), .., (most, _)]
                if rates.len() >= VARIED_BINS && least.is_glibc() && most.is_glibc() =>
            {
                let between = (least.0..=most.0).map(Bin);
                let weight = |bin: Bin| self.room[bin] + 1e-9;
                let all: f64 = between.clone().map(weight).sum();
                between.for_each(|bin| bins[bin] += total * weight(bin) / all);
            }
            _ => rates.iter().for_each(|(bin, rate)| bins[*bin] += rate),
        }
        total
    }

    fn has_stopped(&self, catches: &BTreeSet<u32>, bin: Bin) -> bool {
        has_stopped(catches, self.bursts.iter().filter(|burst| burst.sees(bin)).map(|burst| burst.number))
    }

    /// The rhythm of one process's catches in one bin, and the rate that it implies for the job.
    fn rhythm(&self, sightings: &[Sighting], process: usize) -> Option<(Rhythm, f64)> {
        let bin = sightings.first().filter(|_| self.observation.clock.is_some())?.survivor.bin;
        let mut by_step: BTreeMap<u64, f64> = BTreeMap::new();
        for sighting in sightings.iter().filter(|it| it.process == process) {
            *by_step.entry(sighting.survivor.born.step).or_default() += sighting.bytes();
        }
        let gain = |process: usize| {
            self.observation.ledger.processes.get(&process).map_or(0.0, |it| it.gains.bins[bin])
        };
        let share = gain(process) / self.observation.ledger.processes.keys().map(|it| gain(*it)).sum::<f64>();
        let bytes = by_step.values().sum::<f64>() / by_step.len() as f64 / share;
        let fit = |about: f64| {
            let sightings = |slack| by_step.keys().map(|step| *step..=step + slack).collect::<Vec<_>>();
            Rhythm::fit(&sightings(0), about).or_else(|| Rhythm::fit(&sightings(1), about))
        };
        let rhythm = fit(bytes / self.room[bin]).filter(|_| by_step.len() >= FEWEST_OCCURRENCES)?;
        // Others' growth in the same bin makes the period seem shorter than it is.
        let multiple =
            |times: u64| fit((times * rhythm.period) as f64).filter(|it| it.period == times * rhythm.period);
        let rhythm =
            (2..=4).rev().filter(|_| by_step.len() >= MANY_OCCURRENCES).find_map(multiple).unwrap_or(rhythm);
        // Aimed bursts would lend their own rhythm to a leak that comes by chance, but then most would be empty.
        let looks = self.bursts.iter().filter(|burst| burst.sees(bin)).map(|burst| {
            let due = *rhythm.next(burst.whole_steps.start).end();
            burst.whole_steps.end.saturating_sub(due).div_ceil(rhythm.period) as f64 * burst.coverage
        });
        let is_kept = by_step.len() as f64 >= 0.6 * looks.sum::<f64>();
        is_kept.then_some((rhythm.clone(), bytes / rhythm.period as f64))
    }
}
