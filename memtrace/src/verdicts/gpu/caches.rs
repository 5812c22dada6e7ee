//! Judges PyTorch's cache on one device by its own totals, which are exact in every step that was probed.

use crate::series::{Basis, Cache, Device, DeviceUse, Level, MemoryKind, Observation, shutdown_start};
use crate::verdicts::axis::{Axis, Stretch};
use crate::verdicts::growth::{self, FEWEST_POINTS, Growth};
use crate::verdicts::shapes::Shape;
use crate::verdicts::{FALSE_ALARMS, Judgement, LEAST_NOTABLE_BYTES, Outcome, Verdict};

/// The steps of one burst are merged, so that this many points are left if there are so many bursts.
const EVEN_POINTS: usize = 28;
/// A reserve grows by at least 2 MB at a time, and a few such segments are no pattern.
const LEAST_RESERVE_BYTES: f64 = 8e6;
/// A reserve must grow this many times as fast as its tensors to be a cause of its own.
const RESERVE_FACTOR: f64 = 2.0;
/// Sites that cover this share of the tensors' growth are its cause.
const LEAST_NAMED_SHARE: f64 = 0.4;
const DRAWN_FLOORS: usize = 32;

pub struct CacheCurves<'a> {
    observation: &'a Observation,
    pub process: usize,
    pub device: Device,
    cache: &'a Cache,
    axis: Axis<'a>,
    allocated: Vec<f64>,
    reserved: Vec<f64>,
}

impl<'a> CacheCurves<'a> {
    /// `None` without a cache, or without a whole step of it.
    pub fn new(observation: &'a Observation, of: &'a DeviceUse) -> Option<Self> {
        let (cache, process, device) = (of.cache.as_ref()?, of.holding.process, of.holding.device?);
        let mut axis = Axis::new(&cache.timeline, observation.clock.is_some());
        if let (since, Some(until)) =
            (observation.processes[process].since, observation.processes[process].until)
        {
            let floors = axis.curve([&cache.allocated]).bytes;
            let shutdown = axis.points.partition_point(|point| point.seconds < shutdown_start(since, until));
            let peak =
                (shutdown.saturating_sub(1)..floors.len()).max_by(|a, b| floors[*a].total_cmp(&floors[*b]));
            axis.points.truncate(peak.map_or(0, |peak| peak + 1));
        }
        if observation.gpus.sampling.is_some() {
            axis.merge_crowded(EVEN_POINTS);
        }
        let [allocated, reserved] =
            [&cache.allocated, &cache.reserved].map(|series| axis.curve([series]).bytes);
        (!allocated.is_empty()).then_some(Self {
            observation,
            process,
            device,
            cache,
            axis,
            allocated,
            reserved,
        })
    }

    pub fn are_enough(&self) -> bool {
        self.axis.points.len() >= FEWEST_POINTS
    }

    fn over<'c>(&'c self, y: &'c [f64]) -> Stretch<'c> {
        Stretch { points: &self.axis.points, y }
    }

    /// The step or second of up to `count` points, with the floor of the allocated bytes and the reserve.
    pub fn outline(&self, count: usize) -> impl Iterator<Item = (f64, f64, f64)> {
        let last = self.allocated.len() - 1;
        let picks = count.min(last + 1);
        let picked = (0..picks).map(move |pick| (pick * last).checked_div(picks - 1).unwrap_or(0));
        picked.map(|index| (self.axis.points[index].x, self.allocated[index], self.reserved[index]))
    }

    fn rise(&self, y: &[f64]) -> Option<Growth> {
        let alpha = FALSE_ALARMS / (2 * self.observation.gpus.uses.len()) as f64;
        let growth = self.are_enough().then(|| growth::find(self.over(y), alpha))??;
        let rate = growth.rate(self.over(y));
        // Within a burst a sawtooth rises at each step, so the steps of a few bursts pass for a trend.
        let recent = self.over(y).from(growth.recent_start(self.over(y)));
        let sampling = self.observation.gpus.sampling.as_ref();
        let is_chance = sampling.is_some_and(|it| it.bursts.len() < FEWEST_POINTS)
            && (rate * recent.span()).min(y[y.len() - 1] - recent.y[0]) < 2.0 * recent.deepest_fall();
        (rate > 0.0 && !is_chance && !growth::ends_level(self.over(y), rate)).then_some(growth)
    }

    /// Without a stack, and without a rate.
    pub(super) fn describe(&self, outcome: Outcome, y: &[f64]) -> Judgement<'a> {
        let whole = self.over(y);
        Judgement {
            device: Some(self.device),
            shares: vec![(self.process, 1.0)],
            last: Level { bytes: (y[y.len() - 1] - whole.lowest()) as u64, blocks: 0 },
            floors: whole.drawn_floors(DRAWN_FLOORS),
            ..Judgement::new(outcome, MemoryKind::Gpu, Basis::Ledger)
        }
    }

    fn growing(&self, verdict: Verdict, y: &[f64]) -> Option<Judgement<'a>> {
        let mut judgement = self.describe(Outcome::Verdict(verdict), y);
        judgement.set_growth(&self.rise(y)?, self.over(y), self.observation);
        Some(judgement)
    }

    fn shaped(&self, y: &[f64]) -> Option<Judgement<'a>> {
        let whole = self.over(y);
        let Shape { outcome, start, amount, period, rate } = self.are_enough().then(|| Shape::of(whole))?;
        let held = (whole.x(start), whole.x(whole.len() - 1));
        Some(Judgement { amount, period, bytes_rate: rate, held, ..self.describe(outcome, y) })
    }

    /// The growth of all its tensors together.
    pub(super) fn leak(&self) -> Option<Judgement<'a>> {
        self.growing(Verdict::Leak, &self.allocated)
    }

    /// What its tensors do if they do not leak.
    pub(super) fn shape(&self) -> Option<Judgement<'a>> {
        self.shaped(&self.allocated).filter(|shape| shape.amount >= LEAST_NOTABLE_BYTES)
    }

    /// Whether its floor has moved too little for anything to have grown at this rate.
    pub(super) fn rules_out(&self, rate: f64) -> bool {
        let late = self.over(&self.allocated).from(self.allocated.len() / 2);
        late.highest() - late.lowest() < rate * late.span() / 2.0
    }

    /// The part of a judgement's rate that falls on this cache.
    pub(super) fn part_of(&self, judgement: &Judgement) -> f64 {
        if judgement.device == Some(self.device) {
            judgement.bytes_rate * judgement.share_of(self.process)
        } else {
            0.0
        }
    }

    /// What the judgements of the sites leave: growth of tensors without a line, and growth of the reserve.
    pub(super) fn judge_rest(&self, sites: &[Judgement]) -> impl Iterator<Item = Judgement<'a>> {
        let rate_of = |is_meant: fn(&Judgement) -> bool| {
            sites.iter().filter(|it| is_meant(it)).map(|it| self.part_of(it)).sum()
        };
        let (named, growing): (f64, f64) = (rate_of(|it| it.is_leak()), rate_of(|it| it.is_growing()));
        let tensors = match self.leak() {
            Some(mut leak) if named < LEAST_NAMED_SHARE * leak.bytes_rate => {
                leak.scale(1.0 - named / leak.bytes_rate);
                Some(leak)
            }
            Some(_) => None,
            None => self
                .shape()
                .filter(|it| it.outcome == Outcome::Undecided && growing < LEAST_NAMED_SHARE * it.bytes_rate),
        };
        tensors.into_iter().chain(self.reserve(growing))
    }

    /// `named` is the rate at which sites are known to grow.
    fn reserve(&self, named: f64) -> Option<Judgement<'a>> {
        let (tensors, reserve) = (self.over(&self.allocated), self.over(&self.reserved));
        let mut judgement =
            self.growing(Verdict::PoolGrowth, &self.reserved).or_else(|| self.shaped(&self.reserved))?;
        let tensor_rate = growth::slope(tensors.from(tensors.len() / 2)).max(named).max(0.0);
        let tensor_share = match judgement.bytes_rate {
            0.0 => (tensors.highest() - tensors.lowest()) / (reserve.highest() - reserve.lowest()),
            rate => tensor_rate / rate,
        };
        if judgement.amount < LEAST_RESERVE_BYTES || tensor_share * RESERVE_FACTOR > 1.0 {
            return None;
        }
        judgement.scale(1.0 - tensor_share);
        Some(Judgement { is_of_reserve: true, is_expandable: self.cache.is_expandable, ..judgement })
    }
}
