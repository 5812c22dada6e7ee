//! Holds the sites of Python objects against the census, and names the types that grow.
//!
//! Their probes come on in mid-watch, so a full buffer's new objects look just like a leak's.

use std::collections::BTreeMap;

use super::gauges::Gauges;
use super::{Judgement, LEAST_LEAK_BYTES, Outcome, sites};
use crate::series::{MemoryKind, Observation, PYTHON_CLASSES};

/// The census must show at least this share of what sites claim.
const LEAST_SUPPORT: f64 = 0.6;
const MOST_TYPES: usize = 4;

type ByClass = [f64; PYTHON_CLASSES];

/// Its bytes a step, by size class.
fn claims(judgement: &Judgement) -> ByClass {
    let mut bytes = [0.0; PYTHON_CLASSES];
    for (size, count) in judgement.tracks.iter().flat_map(|track| track.history.sizes.iter()) {
        bytes[(size.saturating_sub(1) as usize / 16).min(PYTHON_CLASSES - 1)] += (size * count) as f64;
    }
    let total = bytes.iter().sum::<f64>().max(1.0);
    bytes.map(|bytes| judgement.bytes_rate * bytes / total)
}

pub fn confirm(judgements: &mut [Judgement], gauges: &Gauges) {
    let room: ByClass = std::array::from_fn(|class| gauges.python_class_rate(class).max(0.0));
    let dead = gauges.dead_object_rates();
    let on_the_heap = |judgement: &Judgement| {
        let is_twin = |it: &&Judgement| {
            it.memory == MemoryKind::Heap && sites::key(it.frames) == sites::key(judgement.frames)
        };
        judgements.iter().find(is_twin).map(|twin| twin.outcome)
    };
    let is_claim = |it: &Judgement| it.memory == MemoryKind::Python && it.is_leak();
    let claimants = judgements.iter().enumerate().filter(|(_, it)| is_claim(it));
    let claimants: Vec<(usize, ByClass, Option<Outcome>)> =
        claimants.map(|(index, it)| (index, claims(it), on_the_heap(it))).collect();
    let mut all_claims = [0.0; PYTHON_CLASSES];
    for (_, claims, _) in claimants.iter().filter(|(.., heap)| *heap != Some(Outcome::Turnover)) {
        all_claims.iter_mut().zip(claims).for_each(|(all, claim)| *all += claim);
    }
    for (index, claims, heap) in claimants {
        let judgement = &mut judgements[index];
        let is_supported = |rivals: &ByClass| {
            let shares = (0..PYTHON_CLASSES)
                .map(|class| claims[class] * (room[class] / rivals[class].max(1e-9)).min(1.0));
            shares.sum::<f64>() >= LEAST_SUPPORT * judgement.bytes_rate
        };
        let on_free_lists: f64 = claims.iter().zip(dead).map(|(claim, dead)| claim.min(dead)).sum();
        if !gauges.are_enough() {
            judgement.outcome = Outcome::Undecided;
        } else if on_free_lists >= LEAST_SUPPORT * judgement.bytes_rate {
            judgement.outcome = Outcome::Bounded;
        } else if heap == Some(Outcome::Turnover) || !is_supported(&claims) {
            judgement.outcome = Outcome::Turnover;
        } else if !is_supported(&all_claims) && heap != Some(judgement.outcome) {
            // One of several sites of this size leaks, and nothing says which.
            judgement.outcome = Outcome::Undecided;
        }
    }
}

/// Every program's free lists and caches take a few new objects. Unconfirmed, so few are not worth a line.
pub fn is_noise(judgement: &Judgement) -> bool {
    judgement.memory == MemoryKind::Python
        && matches!(judgement.outcome, Outcome::Undecided | Outcome::Turnover | Outcome::Bounded)
        && judgement.amount < LEAST_LEAK_BYTES
}

/// The types whose number grows, in the sizes that the judgement's blocks have.
pub fn name_types(judgement: &mut Judgement, observation: &Observation, gauges: &Gauges) {
    let claims = claims(judgement);
    let largest_claim = claims.iter().copied().fold(0.0, f64::max);
    // Of a size that mostly grows elsewhere, the types say nothing about this site.
    let is_its = |class: usize| {
        claims[class] >= largest_claim.min(gauges.python_class_rate(class) / 2.0).max(largest_claim / 50.0)
    };
    let own_classes: Vec<bool> = (0..PYTHON_CLASSES).map(is_its).collect();
    let mut rates: BTreeMap<&str, f64> = BTreeMap::new();
    let ledgers = judgement.processes().filter_map(|process| observation.ledger.processes.get(&process));
    for growth in ledgers.flat_map(|ledger| &ledger.types) {
        if let Some(name) = growth.name.as_ref().filter(|_| own_classes[growth.class]) {
            *rates.entry(name).or_default() += growth.rate(observation.clock.is_some());
        }
    }
    let mut rates: Vec<(String, f64)> =
        rates.into_iter().map(|(name, rate)| (name.to_owned(), rate)).collect();
    rates.sort_by(|a, b| b.1.total_cmp(&a.1));
    let least = rates.first().map_or(0.0, |(_, fastest)| fastest / 50.0);
    judgement.types = rates.into_iter().take(MOST_TYPES).filter(|(_, rate)| *rate >= least).collect();
}
