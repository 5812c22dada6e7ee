//! Judges one site: its stacks one by one, and their sum.

use super::axis::{Axis, Curve, Point, Stretch};
use super::growth::{self, FEWEST_POINTS, Growth};
use super::judgement::normalised;
use super::shapes::Shape;
use super::statistics::p_mean_is_positive;
use super::{FALSE_ALARMS, Judgement, LEAST_NOTABLE_BYTES, Outcome, Verdict, shapes};
use crate::series::{Level, MemoryKind, Observation, ObservedStack, Series, Track, shutdown_start};

const REPORTED_FLOORS: usize = 32;
/// A site is blamed if it has this many of the late page faults, and this share of them.
const FEWEST_FAULTS: f64 = 3.0;
const LEAST_SHARE_OF_FAULTS: f64 = 0.2;

#[derive(Clone, Copy)]
pub struct Judge<'a, 'b> {
    pub observation: &'a Observation,
    pub axis: &'b Axis<'a>,
    pub alpha: f64,
    /// Leave out the processes that ended, and those that came in the later half.
    pub only_survivors: bool,
}

fn over<'c>(points: &'c [Point], y: &'c [f64]) -> Stretch<'c> {
    Stretch { points, y }
}

impl<'a, 'b> Judge<'a, 'b> {
    pub fn of_sites(observation: &'a Observation, axis: &'b Axis<'a>, sites: &[Vec<&ObservedStack>]) -> Self {
        // A curve that has never fallen is no sample of a walk, and gives chance no further try.
        let tracks = sites.iter().flatten().flat_map(|stack| &stack.tracks);
        let walks = tracks.filter(|track| track.history.series.has_fallen()).count();
        Self { observation, axis, alpha: FALSE_ALARMS / (1 + walks) as f64, only_survivors: false }
    }

    fn curve(&self, tracks: &[&Track]) -> Curve {
        self.axis.curve(tracks.iter().map(|track| &track.history.series))
    }

    fn is_survivor(&self, track: &Track) -> bool {
        let process = &self.observation.processes[track.process];
        process.until.is_none() && process.since < self.observation.seconds / 2.0
    }

    fn tracks(&self, stacks: &[&'a ObservedStack]) -> Vec<&'a Track> {
        let all = stacks.iter().flat_map(|stack| &stack.tracks);
        all.filter(|track| !self.only_survivors || self.is_survivor(track)).collect()
    }

    pub fn site(&self, stacks: &[&'a ObservedStack]) -> Option<Judgement<'a>> {
        let together = self.sum_of(stacks);
        let tracks = self.tracks(stacks);
        let survivors = tracks.iter().filter(|track| self.is_survivor(track)).count();
        if together.as_ref().is_some_and(Judgement::is_leak) || survivors == 0 || survivors == tracks.len() {
            return together;
        }
        // A process that ends takes its share with it, which must not hide that the others go on leaking.
        Self { only_survivors: true, ..*self }.sum_of(stacks).filter(Judgement::is_leak).or(together)
    }

    fn sum_of(&self, stacks: &[&'a ObservedStack]) -> Option<Judgement<'a>> {
        let all = self.tracks(stacks);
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
        leak.map_or_else(
            || self.no_leak(stacks, whole),
            |(stacks, growth)| self.leak(&stacks, points, &growth),
        )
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
        let shutdown = shutdown_start(since, until);
        let shutdown = points.partition_point(|point| point.seconds < shutdown).min(end.checked_sub(1)?)..end;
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
            let curve = self.curve(&self.tracks(stacks));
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

    /// `None` for mappings that only fill up: the line that made them is not the one that writes them.
    fn leak(&self, stacks: &[&'a ObservedStack], points: &[Point], growth: &Growth) -> Option<Judgement<'a>> {
        let rate = |y: &[f64]| growth.rate(over(points, y));
        let mut judgement =
            self.describe(Outcome::Verdict(Verdict::Leak), stacks, points, growth.start, rate);
        let curve = self.curve(&self.tracks(stacks));
        judgement.set_growth(growth, over(points, &curve.bytes), self.observation);
        judgement.blocks_rate = rate(&curve.blocks);
        let middle = points[points.len() / 2].x;
        let asks_for_more =
            judgement.tracks.iter().any(|track| self.axis.x(track.history.last_rise) >= middle);
        (asks_for_more || !matches!(judgement.memory, MemoryKind::Mapping | MemoryKind::Shared))
            .then_some(judgement)
    }

    /// Divides growth that the ledger has shown among the sites whose page faults go with it.
    pub fn share_among(&self, whole: Judgement<'a>, hints: &[&Vec<&'a ObservedStack>]) -> Vec<Judgement<'a>> {
        let points = &self.axis.points[..];
        // Workers that are replaced take their counts with them, so only rises are added up.
        let gain =
            |y: &[f64]| y[y.len() / 2..].windows(2).map(|pair| (pair[1] - pair[0]).max(0.0)).sum::<f64>();
        let mut sites: Vec<_> =
            hints.iter().map(|site| (site, gain(&self.curve(&self.tracks(site)).blocks))).collect();
        let all: f64 = sites.iter().map(|(_, faults)| faults).sum();
        sites.retain(|(_, faults)| *faults >= FEWEST_FAULTS.max(all * LEAST_SHARE_OF_FAULTS));
        if sites.is_empty() {
            return vec![whole];
        }
        let blamed: f64 = sites.iter().map(|(_, faults)| faults).sum();
        let is_unexplained = whole.outcome == Outcome::Verdict(Verdict::Unexplained);
        let outcome = if is_unexplained { Outcome::Verdict(Verdict::Leak) } else { whole.outcome };
        let part = |(site, faults): &(&&Vec<&'a ObservedStack>, f64)| {
            let Judgement { basis, frames, stacks, shares, .. } =
                self.describe(outcome, site, points, 0, gain);
            let mut part = Judgement { outcome, basis, frames, stacks, shares, ..whole.clone() };
            part.scale(faults / blamed);
            part
        };
        sites.iter().map(part).collect()
    }

    fn no_leak(&self, stacks: &[&'a ObservedStack], whole: Stretch) -> Option<Judgement<'a>> {
        let Shape { outcome, start, amount, period, rate: bytes_rate } = Shape::of(whole);
        let range = |y: &[f64]| over(whole.points, y).highest() - y[0];
        (amount >= LEAST_NOTABLE_BYTES).then(|| Judgement {
            amount,
            bytes_rate,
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
        let mut weighed: Vec<_> =
            stacks.iter().map(|stack| (*stack, weigh(&self.tracks(&[stack])))).collect();
        weighed.sort_by(|a, b| b.1.total_cmp(&a.1));
        let fastest = weighed[0].0;
        weighed.retain(|(stack, weight)| *weight > 0.0 || std::ptr::eq(*stack, fastest));
        let mut growing = self.tracks(&weighed.iter().map(|(stack, _)| *stack).collect::<Vec<_>>());
        growing.sort_by_key(|track| track.process);
        let by_process = growing.chunk_by(|a, b| a.process == b.process);
        let shares: Vec<(usize, f64)> = by_process.map(|tracks| (tracks[0].process, weigh(tracks))).collect();
        let all_shares = shares.iter().map(|(_, share)| share).sum::<f64>().max(f64::MIN_POSITIVE);
        let curve = self.curve(&self.tracks(stacks));
        let largest = growing.iter().map(|track| track.history.peak_bytes).max().unwrap_or(0);
        let period =
            growing.iter().filter(|it| it.history.peak_bytes >= largest / 2).find_map(|it| self.period(it));
        let last = points.len() - 1;
        let floors = over(points, &curve.bytes).window_floors(REPORTED_FLOORS);
        Judgement {
            frames: &fastest.frames,
            device: fastest.device,
            stacks: normalised(&weighed),
            shares: shares.iter().map(|(process, share)| (*process, share / all_shares)).collect(),
            tracks: growing,
            period,
            last: Level { bytes: curve.bytes[last] as u64, blocks: curve.blocks[last] as u64 },
            held: (points[start].x, points[last].x),
            floors: floors.into_iter().map(|(_, floor)| floor).collect(),
            ..Judgement::new(outcome, fastest.memory, fastest.basis)
        }
    }

    fn period(&self, track: &Track) -> Option<f64> {
        shapes::period(&track.history.rises.iter().map(|moment| self.axis.x(*moment)).collect::<Vec<_>>())
    }

    /// How fast a track falls that has only fallen in the later half of its process's watch, and still does.
    pub fn draining_rate(&self, track: &Track) -> Option<f64> {
        let bytes = track.history.series.has_fallen().then(|| self.curve(&[track]).bytes)?;
        let end = self.end_of(track.process);
        let (late, last) = (&bytes[end / 2..end], &bytes[end - end / 8..end]);
        let drains = late.is_sorted_by(|a, b| a >= b) && last.first() > last.last();
        drains.then(|| -self.late_rate(track.process, &track.history.series))
    }

    /// The first point at which a process may be shutting down.
    fn end_of(&self, process: usize) -> usize {
        let process = &self.observation.processes[process];
        let until = process.until.map_or(f64::INFINITY, |until| shutdown_start(process.since, until));
        self.axis.points.partition_point(|point| point.seconds < until)
    }

    /// The mean rate of a curve over the later half of a process's watch.
    pub fn late_rate(&self, process: usize, series: &Series) -> f64 {
        let bytes = self.axis.curve([series]).bytes;
        let curve = over(&self.axis.points, &bytes);
        let end = self.end_of(process);
        let late = curve.part(end / 2..end);
        if late.len() < 2 { 0.0 } else { (late.y[late.len() - 1] - late.y[0]) / late.span() }
    }
}
