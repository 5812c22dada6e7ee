//! Finds a leak that began late in a long watch, where the whole shows too little of it.

use super::{Finding, Report, Scope};
use crate::series::{Gauge, MemoryKind, Observation};
use crate::verdicts::{self, Judgement, Verdict, site_key};

/// From this length on, these last parts of a watch are also judged by themselves.
const LONG_SECONDS: f64 = 7200.0;
const PARTS: [u64; 2] = [4, 16];
/// By this much the job must stand above all its earlier floors, or a slow sawtooth would pass for a leak.
const LEAST_NEW_HIGH: f64 = 8e6;

fn is_at_new_high(floors: &[f64], recent: usize) -> bool {
    let highest = |values: &[f64]| values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let earlier = floors.len() - recent.min(floors.len());
    earlier > 0 && highest(&floors[earlier..]) >= highest(&floors[..earlier]) + LEAST_NEW_HIGH
}

/// Whether the host's memory, and any GPU's, has set a new high in the last of so many parts.
fn new_highs(observation: &Observation, parts: u64) -> (bool, bool) {
    let since = observation.seconds * (1.0 - 1.0 / parts as f64)..f64::INFINITY;
    let (floors, _) = observation.ledger.readings(Gauge::Unreclaimable);
    let on_host = is_at_new_high(&floors, observation.ledger.timeline.buckets_within(&since).len());
    let on_gpu = observation.gpus.uses.iter().filter_map(|it| it.cache.as_ref()).any(|cache| {
        [&cache.allocated, &cache.reserved].into_iter().any(|series| {
            let floors: Vec<f64> = series.floors(&cache.timeline).iter().map(|it| it.bytes as f64).collect();
            is_at_new_high(&floors, cache.timeline.buckets_within(&since).len())
        })
    });
    (on_host, on_gpu)
}

fn last_part(observation: &Observation, parts: u64) -> Option<(Observation, (bool, bool))> {
    let highs = (observation.seconds >= LONG_SECONDS).then(|| new_highs(observation, parts));
    let highs = highs.filter(|(on_host, on_gpu)| *on_host || *on_gpu)?;
    let (mut part, last) = (observation.clone(), observation.last_step());
    part.cut(&(last - last / parts..=u64::MAX)).then_some((part, highs))
}

/// Those in which the job has set a new high, the longest first.
pub fn parts(observation: &Observation) -> impl Iterator<Item = Observation> {
    PARTS.into_iter().filter_map(|parts| Some(last_part(observation, parts)?.0))
}

/// Visits those of the whole watch, and then those of its `parts`.
pub fn for_each_judgement(observation: &Observation, mut visit: impl FnMut(&Judgement)) {
    let mut judge =
        |part: &Observation| verdicts::judge(part).judgements.iter().flatten().for_each(&mut visit);
    judge(observation);
    parts(observation).for_each(|part| judge(&part));
}

impl Report {
    pub(super) fn add_recent(&mut self, observation: &Observation, scope: &Scope) {
        for (part, (on_host, on_gpu)) in PARTS.into_iter().filter_map(|parts| last_part(observation, parts)) {
            let mut recent = Self::of_whole(&part, None, scope);
            recent.findings.retain(|new| {
                let is_known = self.findings.iter().filter(|old| old.place == new.place).any(|old| {
                    let is_same = new.frames.is_empty() || site_key(&old.frames) == site_key(&new.frames);
                    is_same && (old.verdict.needs_action() || old.verdict == Verdict::Sawtooth)
                });
                let is_high = if new.place.memory == MemoryKind::Gpu { on_gpu } else { on_host };
                new.verdict.needs_action() && is_high && !is_known
            });
            if !recent.findings.is_empty() {
                self.absorb(recent);
            }
        }
    }

    fn absorb(&mut self, recent: Self) {
        if !self.needs_action() {
            self.profile = recent.profile;
        }
        for new in recent.findings {
            let is_its =
                |place, frames: &[_]| place == new.place && site_key(frames) == site_key(&new.frames);
            self.findings.retain(|old| !is_its(old.place, &old.frames));
            self.other_growth.retain(|old| !is_its(old.place, &old.frames));
            let is_ahead =
                |old: &Finding| old.verdict.needs_action() && old.bytes_per_step >= new.bytes_per_step;
            self.findings.insert(self.findings.partition_point(is_ahead), new);
        }
        if let Some((limit, recent)) = self.limit.as_mut().zip(recent.limit) {
            limit.seconds_left = recent.seconds_left.or(limit.seconds_left);
        }
        for (device, recent) in self.devices.iter_mut().zip(recent.devices) {
            device.seconds_left = recent.seconds_left.or(device.seconds_left);
        }
    }
}
