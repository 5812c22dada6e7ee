//! Judges one site: its stacks one by one, and their sum.

use super::axis::{Axis, Curve, Point, Stretch};
use super::growth::{self, FEWEST_POINTS, Growth};
use super::statistics::{median, p_mean_is_positive};
use super::turnover::OldFrees;
use super::{Judgement, LEAST_NOTABLE_BYTES, Outcome, Verdict, shapes};
use crate::series::{Level, MemoryKind, Observation, ObservedStack, Track};

/// A process may spend this long on freeing everything before it ends.
const SHUTDOWN_SECONDS: f64 = 10.0;
const REPORTED_FLOORS: usize = 32;
/// Turnover that covers less of a growth than this is ignored, and so is growth beyond it.
const TURNOVER_MARGIN: f64 = 0.1;

pub struct Judge<'a, 'b> {
    pub observation: &'a Observation,
    pub axis: &'b Axis<'a>,
    pub alpha: f64,
}

fn tracks<'a>(stacks: &[&'a ObservedStack]) -> Vec<&'a Track> {
    stacks.iter().flat_map(|stack| &stack.tracks).collect()
}

fn over<'c>(points: &'c [Point], y: &'c [f64]) -> Stretch<'c> {
    Stretch { points, y }
}

impl<'a> Judge<'a, '_> {
    fn curve(&self, tracks: &[&Track]) -> Curve {
        self.axis.curve(tracks.iter().map(|track| &track.history.series))
    }

    pub fn site(&self, stacks: &[&'a ObservedStack]) -> Option<Judgement<'a>> {
        let all = tracks(stacks);
        let total = self.curve(&all);
        let points = self.points_of(&all, &total)?;
        let whole = over(points, &total.bytes);
        if whole.highest() == whole.lowest() {
            return None;
        }
        let leak = match growth::find(whole, self.alpha) {
            Some(growth) => Some((stacks.to_vec(), growth)),
            None => self.leaking_part(stacks, whole),
        };
        leak.map(|(stacks, growth)| self.leak(&stacks, points, &growth))
            .or_else(|| self.no_leak(stacks, whole))
    }

    /// The points at which the site's processes ran. `None` if they were short-lived helpers.
    fn points_of(&self, tracks: &[&Track], total: &Curve) -> Option<&[Point]> {
        let points = &self.axis.points[..];
        let processes = tracks.iter().map(|track| &self.observation.processes[track.process]);
        let since = processes.clone().map(|process| process.since).fold(f64::INFINITY, f64::min);
        let Some(until) =
            processes.map(|process| process.until).try_fold(0f64, |last, until| Some(last.max(until?)))
        else {
            return Some(points);
        };
        let end = points.partition_point(|point| point.seconds < until);
        let shutdown = SHUTDOWN_SECONDS.min((until - since) / 4.0);
        let shutdown =
            points.partition_point(|point| point.seconds < until - shutdown).min(end.checked_sub(1)?)..end;
        let peak = shutdown.max_by(|a, b| total.bytes[*a].total_cmp(&total.bytes[*b]))?;
        let is_helper = since > 0.0 && until - since < self.observation.seconds / 2.0;
        (!is_helper && peak >= FEWEST_POINTS).then(|| &points[..=peak])
    }

    /// The stacks that leak beside others whose noise hides them in the sum.
    fn leaking_part(
        &self,
        stacks: &[&'a ObservedStack],
        whole: Stretch,
    ) -> Option<(Vec<&'a ObservedStack>, Growth)> {
        if stacks.len() == 1 {
            return None;
        }
        let grows = |stacks: &[&ObservedStack]| {
            let curve = self.curve(&tracks(stacks));
            growth::find(over(whole.points, &curve.bytes), self.alpha).map(|growth| (growth, curve))
        };
        let leaking: Vec<&ObservedStack> =
            stacks.iter().copied().filter(|stack| grows(&[stack]).is_some()).collect();
        let (growth, curve) = grows(&leaking)?;
        // In a full cache, the entries of one stack push out those of another.
        let shortfall: Vec<f64> = curve.bytes.iter().zip(whole.y).map(|(part, all)| part - all).collect();
        let others_fall = over(whole.points, &shortfall).from(growth.recent_start(whole));
        let is_offset = p_mean_is_positive(&growth::window_rises(others_fall, 16), 1.0, 0.0) < 0.05
            && growth::slope(others_fall) >= growth.rate(over(whole.points, &curve.bytes)) / 2.0;
        (!is_offset).then_some((leaking, growth))
    }

    fn leak(&self, stacks: &[&'a ObservedStack], points: &[Point], growth: &Growth) -> Judgement<'a> {
        let rate = |y: &[f64]| growth.rate(over(points, y));
        let mut judgement =
            self.describe(Outcome::Verdict(Verdict::Leak), stacks, points, growth.start, rate);
        let curve = self.curve(&tracks(stacks));
        let recent = over(points, &curve.bytes).from(growth.recent_start(over(points, &curve.bytes)));
        let seconds = recent.points[recent.len() - 1].seconds - recent.points[0].seconds;
        // The job runs faster once the probes are gone.
        let units_an_hour =
            recent.span() / seconds.max(1e-9) * 3600.0 * (1.0 + self.observation.quality.estimated_overhead);
        judgement.bytes_rate = rate(&curve.bytes);
        judgement.blocks_rate = rate(&curve.blocks);
        judgement.bytes_an_hour = judgement.bytes_rate * units_an_hour;
        judgement.amount = judgement.bytes_rate * (judgement.held.1 - judgement.held.0);
        judgement.test = Some((growth.test, growth.p_value));
        judgement
    }

    fn no_leak(&self, stacks: &[&'a ObservedStack], whole: Stretch) -> Option<Judgement<'a>> {
        let middle = whole.len() / 2;
        let late_gain =
            whole.from(whole.len() - whole.len() / 8).lowest() - whole.part(0..middle + 1).highest();
        let (outcome, start, amount, period) = if let Some(sawtooth) = shapes::sawtooth(whole) {
            (Outcome::Verdict(Verdict::Sawtooth), 0, sawtooth.height, sawtooth.period)
        } else if let Some(plateau) = shapes::plateau(whole) {
            (Outcome::Verdict(Verdict::LevelledOff), plateau.start, plateau.gain, None)
        } else {
            // One jump is something that was set up late.
            let rises =
                whole.y[..whole.len()].windows(2).filter(|pair| pair[1] - pair[0] > late_gain / 1000.0);
            (Outcome::Undecided, middle, if rises.count() > 1 { late_gain } else { 0.0 }, None)
        };
        let range = |y: &[f64]| over(whole.points, y).highest() - y[0];
        (amount >= LEAST_NOTABLE_BYTES).then(|| Judgement {
            amount,
            period,
            ..self.describe(outcome, stacks, whole.points, start, range)
        })
    }

    /// `weight` says how much a curve contributes to the outcome.
    fn describe(
        &self,
        outcome: Outcome,
        stacks: &[&'a ObservedStack],
        points: &[Point],
        start: usize,
        weight: impl Fn(&[f64]) -> f64,
    ) -> Judgement<'a> {
        let weigh = |tracks: &[&Track]| weight(&self.curve(tracks).bytes);
        let mut weighed: Vec<_> = stacks.iter().map(|stack| (*stack, weigh(&tracks(&[stack])))).collect();
        weighed.sort_by(|a, b| b.1.total_cmp(&a.1));
        let fastest = weighed[0].0;
        weighed.retain(|(stack, weight)| *weight > 0.0 || std::ptr::eq(*stack, fastest));
        let mut growing = tracks(&weighed.iter().map(|(stack, _)| *stack).collect::<Vec<_>>());
        growing.sort_by_key(|track| track.process);
        let by_process = growing.chunk_by(|a, b| a.process == b.process);
        let shares: Vec<(usize, f64)> = by_process.map(|tracks| (tracks[0].process, weigh(tracks))).collect();
        let largest_share = shares.iter().map(|(_, share)| *share).fold(f64::NEG_INFINITY, f64::max);
        let curve = self.curve(&tracks(stacks));
        let last = points.len() - 1;
        let floors = over(points, &curve.bytes).window_floors(REPORTED_FLOORS);
        Judgement {
            outcome,
            memory: fastest.memory,
            frames: &fastest.frames,
            stacks: weighed.len(),
            processes: (shares.iter().filter(|(_, share)| *share >= largest_share.min(largest_share / 20.0)))
                .map(|(process, _)| *process)
                .collect(),
            tracks: growing,
            bytes_rate: 0.0,
            blocks_rate: 0.0,
            bytes_an_hour: 0.0,
            period: fastest
                .tracks
                .iter()
                .max_by_key(|it| it.history.peak_bytes)
                .and_then(|it| self.period(it)),
            amount: 0.0,
            last: Level { bytes: curve.bytes[last] as u64, blocks: curve.blocks[last] as u64 },
            held: (points[start].x, points[last].x),
            test: None,
            floors: floors.into_iter().map(|(_, floor)| floor).collect(),
        }
    }

    /// The distance between rises, if three in four agree on it.
    fn period(&self, track: &Track) -> Option<f64> {
        let rises: Vec<f64> = track.history.rises.iter().map(|moment| self.axis.x(*moment)).collect();
        let gaps: Vec<f64> = rises.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let period = median(gaps.clone()).round();
        let agreeing = gaps.iter().filter(|gap| (**gap - period).abs() <= period / 10.0).count();
        (period > 1.0 && agreeing >= 3 && agreeing * 4 >= gaps.len() * 3).then_some(period)
    }

    /// The mean rate of a curve over the later half of a process's watch.
    pub fn late_rate(&self, process: usize, curve: Stretch) -> f64 {
        let process = &self.observation.processes[process];
        let until = process
            .until
            .map_or(f64::INFINITY, |until| until - SHUTDOWN_SECONDS.min((until - process.since) / 4.0));
        let end = curve.points.partition_point(|point| point.seconds < until);
        let late = curve.part(end / 2..end);
        if late.len() < 2 { 0.0 } else { (late.y[late.len() - 1] - late.y[0]) / late.span() }
    }

    pub fn discount_turnover(&self, judgement: &mut Judgement, old_frees: &mut OldFrees) {
        if judgement.memory != MemoryKind::Heap
            || !(judgement.is_leak() || judgement.outcome == Outcome::Undecided)
        {
            return;
        }
        let rate = |track: &Track| {
            self.late_rate(track.process, over(&self.axis.points, &self.curve(&[track]).bytes))
        };
        let rates: Vec<(&Track, f64)> = judgement.tracks.iter().map(|track| (*track, rate(track))).collect();
        let growth: f64 = rates.iter().map(|(_, rate)| rate).sum();
        let covered = if growth > 0.0 { old_frees.claim(&rates) / growth } else { 0.0 };
        if covered >= 1.0 - TURNOVER_MARGIN {
            judgement.outcome = Outcome::Turnover;
        } else if covered > TURNOVER_MARGIN {
            let Judgement { bytes_rate, blocks_rate, bytes_an_hour, amount, .. } = judgement;
            [bytes_rate, blocks_rate, bytes_an_hour, amount]
                .into_iter()
                .for_each(|value| *value *= 1.0 - covered);
        }
    }
}
