//! Judges the sites that bursts have caught. The census says what grows and how fast, and survivors say whose it is.

use super::claims::{Claim, Claims};
use super::gauges::{Gauges, as_shares};
use super::{
    FALSE_ALARMS, Judgement, LEAST_LEAK_BYTES, LEAST_LEAK_BYTES_AN_HOUR, LEAST_NOTABLE_BYTES, Outcome,
    Verdict,
};
use crate::series::{Basis, Bin, Bins, Level, MemoryKind, Observation, ObservedStack, Sampling};

/// The census must show this share of what a site claims.
const LEAST_SUPPORT: f64 = 0.4;
/// A site must keep this share of its support when its rivals for the same bins have had theirs.
const LEAST_SHARED_SUPPORT: f64 = 0.6;
const FEWEST_CATCHES: usize = 2;
/// The oldest survivors must have lasted for this share of the watch.
const LEAST_AGE: f64 = 0.2;
/// The most by which the census may raise a site's rate, with many catches and with few.
const MOST_RAISE: [f64; 2] = [1.5, 4.0];
const MANY_CATCHES: usize = 8;
/// A bin with less of a site's bytes has no say in whether it grows.
const LEAST_SHARE: f64 = 0.05;
/// Growth without a site is a finding from this size on, as in the ledger's other rows.
const LEAST_UNEXPLAINED_BYTES: f64 = 1e6;

pub struct Sampled<'a, 'b> {
    observation: &'a Observation,
    gauges: &'b Gauges<'a>,
    /// How fast each bin grows, beyond what is followed block by block.
    room: Bins,
}

/// `followed` are the judgements of mappings, which bursts or none are all seen.
pub fn judge<'a>(
    observation: &'a Observation,
    sampling: &'a Sampling,
    gauges: &Gauges<'a>,
    sites: &[Vec<&'a ObservedStack>],
    followed: &[Judgement],
) -> Vec<Judgement<'a>> {
    let mut room = Bins::from_fn(|bin| gauges.bin_rate(bin));
    followed.iter().filter(|it| it.is_growing()).for_each(|it| subtract_followed(&mut room, it));
    let sampled = Sampled { observation, gauges, room: Bins::from_fn(|bin| room[bin].max(0.0)) };
    let claims = Claims { observation, bursts: &sampling.bursts, room: &sampled.room };
    let claims: Vec<Claim> = sites.iter().filter_map(|site| claims.of(site)).collect();
    let serious = || {
        claims
            .iter()
            .filter(|claim| !claim.has_stopped && sampled.support(claim, &claim.bins) >= LEAST_SUPPORT)
    };
    let rivals = Bins::from_fn(|bin| serious().map(|claim| claim.bins[bin]).sum());
    let alpha = FALSE_ALARMS / serious().count().max(1) as f64;
    let mut left = sampled.room.clone();
    let mut judgements: Vec<Judgement> =
        claims.iter().filter_map(|claim| sampled.site(claim, &rivals, alpha, &mut left)).collect();
    let named =
        judgements.iter().chain(followed).filter(|it| it.memory == MemoryKind::Heap && it.is_growing());
    judgements.extend(sampled.without_site(&left, named.map(|it| it.bytes_rate).sum()));
    judgements
}

fn subtract_followed(room: &mut Bins, judgement: &Judgement) {
    let sizes = || judgement.tracks.iter().flat_map(|track| track.history.sizes.iter());
    let all_bytes: f64 = sizes().map(|(bytes, count)| bytes as f64 * count as f64).sum();
    if matches!(judgement.memory, MemoryKind::Mapping | MemoryKind::Pinned) {
        room[Bin::FOREIGN] -= judgement.bytes_rate;
    }
    // Memory that is registered with CUDA may well come from the heap.
    let allocator = judgement.frames.first().and_then(|frame| frame.function.as_deref());
    if judgement.memory == MemoryKind::Heap || allocator.is_some_and(|name| name.contains("HostRegister")) {
        for (bytes, count) in sizes() {
            room[Bin::of_chunk(bytes)] -= judgement.bytes_rate * bytes as f64 * count as f64 / all_bytes;
        }
    }
}

impl<'a> Sampled<'a, '_> {
    /// A claim's part of each bin's growth, up to `most` times what it asks for.
    fn granted(&self, claim: &Claim, rivals: &Bins, most: f64) -> Bins {
        Bins::from_fn(|bin| {
            claim.bins[bin] * (self.room[bin] / rivals[bin].max(claim.bins[bin]).max(1e-9)).min(most)
        })
    }

    fn support(&self, claim: &Claim, rivals: &Bins) -> f64 {
        self.granted(claim, rivals, 1.0).sum() / claim.bins.sum().max(1e-9)
    }

    fn site(&self, claim: &Claim<'a>, rivals: &Bins, alpha: f64, left: &mut Bins) -> Option<Judgement<'a>> {
        let mut bins: Vec<Bin> = Bin::all().filter(|bin| claim.bins[*bin] > 0.0).collect();
        bins.sort_by(|a, b| claim.bins[*b].total_cmp(&claim.bins[*a]));
        bins.retain({
            let least = LEAST_SHARE * claim.bins[*bins.first()?];
            move |bin| claim.bins[*bin] >= least
        });
        let support = self.support(claim, &claim.bins);
        let rise =
            self.gauges.rise_of_bins(&bins, alpha).or_else(|| self.gauges.rise_of_bins(&bins[..1], alpha));
        let Some(rise) = rise.filter(|_| !claim.has_stopped) else {
            return self.no_leak(claim, &bins, support);
        };
        let is_old = self.observation.seconds - claim.since >= LEAST_AGE * self.observation.seconds;
        let is_clear =
            support >= LEAST_SUPPORT && self.support(claim, rivals) >= LEAST_SHARED_SUPPORT * support;
        let mut judgement = self.describe(Outcome::Verdict(Verdict::Leak), claim, &bins);
        self.gauges.set_growth(&mut judgement, &rise);
        let granted = self.granted(claim, rivals, MOST_RAISE[usize::from(claim.catches < MANY_CATCHES)]);
        judgement.blocks_rate = judgement.bytes_rate * claim.blocks_a_byte / claim.asked_a_byte;
        judgement.scale(granted.sum() * claim.asked_a_byte / judgement.bytes_rate);
        let blocks = judgement.amount * claim.blocks_a_byte / claim.asked_a_byte;
        judgement.last = Level { bytes: judgement.amount as u64, blocks: blocks as u64 };
        if is_old && is_clear && claim.catches >= FEWEST_CATCHES {
            Bin::all().for_each(|bin| left[bin] -= granted[bin]);
            return Some(judgement);
        }
        // It is a suspect, and the growth stays without a site.
        let is_notable =
            judgement.amount >= LEAST_LEAK_BYTES && judgement.bytes_rate >= LEAST_SHARE * rise.rate;
        is_notable.then_some(Judgement {
            outcome: Outcome::Undecided,
            bytes_rate: 0.0,
            blocks_rate: 0.0,
            ..judgement
        })
    }

    fn no_leak(&self, claim: &Claim<'a>, bins: &[Bin], support: f64) -> Option<Judgement<'a>> {
        let watched = self.gauges.span();
        let claimed = claim.bins.sum() * (watched.1 - watched.0);
        let (outcome, amount, held) = match self.gauges.plateau_of_bins(bins) {
            Some((start, gain)) => {
                (Outcome::Verdict(Verdict::LevelledOff), gain.min(claimed), (start, watched.1))
            }
            None if claim.has_stopped || claim.catches < FEWEST_CATCHES => return None,
            None if support < LEAST_SUPPORT => (Outcome::Turnover, claimed, watched),
            None => (Outcome::Undecided, claimed * support / 2.0, watched),
        };
        let last = Level { bytes: amount as u64, blocks: (amount * claim.blocks_a_byte) as u64 };
        (amount >= LEAST_NOTABLE_BYTES).then(|| Judgement {
            amount,
            held,
            last,
            ..self.describe(outcome, claim, bins)
        })
    }

    fn describe(&self, outcome: Outcome, claim: &Claim<'a>, bins: &[Bin]) -> Judgement<'a> {
        // A peer that no burst caught in the act has it too, if the same sizes grow there.
        let (processes, gains) = (&self.observation.processes, self.gauges.gains_of_bins(bins));
        let largest =
            gains.iter().filter(|it| claim.processes.contains(&it.0)).map(|it| it.1).fold(0.0, f64::max);
        let is_peer = |index: usize| {
            claim.processes.iter().any(|it| processes[*it].command == processes[index].command)
        };
        let has_it = |(index, gain): &(usize, f64)| {
            claim.processes.contains(index) || (is_peer(*index) && *gain >= largest / 2.0)
        };
        Judgement {
            frames: &claim.stacks[0].0.frames,
            stacks: claim.stacks.clone(),
            tracks: claim.stacks.iter().flat_map(|(stack, _)| &stack.tracks).collect(),
            shares: as_shares(gains.iter().copied().filter(has_it).collect()),
            period: claim.period.map(|period| period as f64),
            floors: self.gauges.floors_of_bins(bins),
            ..Judgement::new(outcome, claim.stacks[0].0.memory, Basis::Survivors)
        }
    }

    /// The heap's growth that no site has been found for. `named` is the rate of the rest.
    fn without_site(&self, left: &Bins, named: f64) -> Option<Judgement<'a>> {
        let unclaimed = Bin::all().filter(|bin| bin.is_glibc() && left[*bin] > self.room[*bin] / 2.0);
        let alpha = FALSE_ALARMS / unclaimed.clone().count().max(1) as f64;
        let mut bins: Vec<Bin> =
            unclaimed.clone().filter(|bin| self.gauges.rise_of_bins(&[*bin], alpha).is_some()).collect();
        let rise = self.gauges.rise_of_bins(&bins, alpha);
        if rise.is_none() {
            bins = unclaimed
                .filter(|bin| self.gauges.late_gain_of_bins(&[*bin]) >= LEAST_NOTABLE_BYTES)
                .collect();
        }
        let mut judgement = Judgement {
            shares: as_shares(self.gauges.gains_of_bins(&bins)),
            floors: self.gauges.floors_of_bins(&bins),
            held: self.gauges.span(),
            ..Judgement::new(Outcome::Undecided, MemoryKind::Heap, Basis::Ledger)
        };
        let size = |bin: &Bin| bin.least_bytes() as f64;
        let span = judgement.held.1 - judgement.held.0;
        judgement.sizes = bins
            .iter()
            .map(|bin| (bin.least_bytes(), (left[*bin] * span / size(bin)).ceil() as u64))
            .collect();
        let rate: f64 = bins.iter().map(|bin| left[*bin]).sum();
        let Some(rise) = rise else {
            judgement.amount = self.gauges.late_gain_of_bins(&bins);
            return (judgement.amount >= LEAST_NOTABLE_BYTES && rate >= named / 10.0).then_some(judgement);
        };
        self.gauges.set_growth(&mut judgement, &rise);
        judgement.scale(rate / rise.rate);
        judgement.blocks_rate = bins.iter().map(|bin| left[*bin] / size(bin)).sum();
        judgement.last.bytes = judgement.amount as u64;
        // Beside a larger leak, it is most likely that leak's rarer stacks.
        if judgement.amount >= LEAST_UNEXPLAINED_BYTES && judgement.bytes_rate >= named {
            judgement.outcome = Outcome::Verdict(Verdict::Unexplained);
        }
        let matters =
            judgement.amount >= LEAST_LEAK_BYTES && judgement.bytes_an_hour >= LEAST_LEAK_BYTES_AN_HOUR;
        (matters && judgement.bytes_rate >= named / 10.0).then_some(judgement)
    }
}
