//! Decides whether a curve keeps growing to its end.
//!
//! The null hypothesis is a random walk, since a bounded one that wanders slowly looks just the same.

use schemars::JsonSchema;
use serde::Serialize;

use super::axis::{Point, Stretch};
use super::shapes::{is_mostly_rising, teeth};
use super::statistics::{median, p_all_rises, p_evenly_spaced, p_mean_is_positive, robust_slope};

pub const FEWEST_POINTS: usize = 24;
const WINDOW_COUNTS: [usize; 3] = [32, 16, 8];
/// Increments of a walk's window floors are correlated, by about 0.25 with their neighbours.
const FLOOR_INFLATION: f64 = 1.6;
const FEWEST_RISES: usize = 4;
/// A staircase is clean if it never falls by more than this share of a rise.
const RIPPLE: f64 = 0.02;
/// A rise below this share of the usual one does not show that a staircase goes on.
const CREEP: f64 = 0.2;
/// Three stretches, each tried as a staircase in two ways and as a trend at three scales, and the troughs.
const TESTS_A_CURVE: f64 = 16.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Test {
    /// It rose again and again, and never fell by a third as much.
    Staircase,
    /// Its floor rose from window to window, by more than its noise explains.
    Trend,
    /// It is released again and again, and each time more is left.
    RisingTroughs,
}

#[derive(Clone, Debug)]
pub struct Growth {
    /// The point from which it held.
    pub start: usize,
    /// The points at which to read the rate off any curve of the same blocks; none to fit the whole.
    marks: Vec<usize>,
    pub test: Test,
    pub p_value: f64,
}

impl Growth {
    /// Growth per unit of the axis. The later half counts, since a warm-up may lie in the earlier one.
    pub fn rate(&self, curve: Stretch) -> f64 {
        let recent = self.recent_start(curve);
        let older_marks = self.marks.partition_point(|mark| *mark < recent);
        match &self.marks[older_marks.min(self.marks.len().saturating_sub(FEWEST_RISES))..] {
            marks @ [first, .., last] => {
                let gain = curve.y[*last] - curve.y[*first];
                // Among many rises, one that outweighs the rest is something that was set up once.
                let largest = rises_between(curve, marks).fold(0.0, f64::max);
                let one_off =
                    if marks.len() > FEWEST_RISES + 1 && largest > gain / 2.0 { largest } else { 0.0 };
                (gain - one_off) / (curve.x(*last) - curve.x(*first))
            }
            _ => slope(curve.from(recent)),
        }
    }

    pub fn recent_start(&self, curve: Stretch) -> usize {
        self.start.max(curve.len() / 2)
    }
}

pub fn slope(curve: Stretch) -> f64 {
    robust_slope(&curve.window_floors(WINDOW_COUNTS[0]))
}

/// Growth that a walk would show with a chance below `alpha`.
pub fn find(curve: Stretch, alpha: f64) -> Option<Growth> {
    let alpha = alpha / TESTS_A_CURVE;
    let in_stretch = |start: usize| {
        let stretch = curve.from(start);
        let gain = stretch.y.get(stretch.len().checked_sub(1)?)? - stretch.lowest();
        // A late climb counts only if no earlier one was given back.
        if stretch.len() < FEWEST_POINTS || gain <= 2.0 * curve.part(0..start + 1).deepest_fall() {
            return None;
        }
        let growth = staircase(stretch, alpha).or_else(|| trend(stretch, alpha))?;
        // Noise can hide that a staircase has ended. Between clean stairs, a flat piece means nothing.
        let is_noisy = stretch.deepest_fall() > RIPPLE * usual_rise(stretch, &growth.marks);
        if is_noisy && has_stopped(stretch.from(growth.start)) {
            return None;
        }
        let marks = growth.marks.iter().map(|mark| mark + start).collect();
        Some(Growth { start: growth.start + start, marks, ..growth })
    };
    let stretches = [0, curve.len() / 2, curve.len() * 3 / 4];
    rising_troughs(curve, alpha).or_else(|| stretches.into_iter().find_map(in_stretch))
}

fn staircase(curve: Stretch, alpha: f64) -> Option<Growth> {
    let least_rise = 3.0 * curve.deepest_fall();
    let mut marks = Vec::new();
    let mut level = curve.y[0];
    for index in 1..curve.len() {
        if curve.y[index] > level + least_rise {
            level = curve.y[index];
            // A lost free looks like a rise, so it proves nothing.
            if !lost_events_near(curve, index) {
                marks.push(index);
            }
        }
    }
    judge_marks(curve, marks, alpha)
}

fn rising_troughs(curve: Stretch, alpha: f64) -> Option<Growth> {
    let troughs: Vec<usize> = teeth(curve).into_iter().map(|tooth| tooth.trough).collect();
    let rises: Vec<f64> = rises_between(curve, &troughs).collect();
    let p_value = p_mean_is_positive(&rises, FLOOR_INFLATION, smallest_move(curve) / 2.0);
    let is_lossy = curve.points.iter().any(|point| point.lost_events);
    if is_lossy || p_value >= alpha || troughs.len() <= FEWEST_RISES || !goes_on(curve, &troughs, 1.5) {
        return None;
    }
    let points: Vec<Point> = troughs.iter().map(|trough| curve.points[*trough].clone()).collect();
    let levels: Vec<f64> = troughs.iter().map(|trough| curve.y[*trough]).collect();
    let floor = Stretch { points: &points, y: &levels };
    (is_mostly_rising(curve) && keeps_pace(floor) && !has_stopped(floor)).then(|| Growth {
        start: troughs[0],
        marks: troughs,
        test: Test::RisingTroughs,
        p_value,
    })
}

/// Many rises convince by their number, and a few by their even spacing.
fn judge_marks(curve: Stretch, marks: Vec<usize>, alpha: f64) -> Option<Growth> {
    if marks.len() < FEWEST_RISES {
        return None;
    }
    let gaps: Vec<f64> = marks.windows(2).map(|pair| curve.x(pair[1]) - curve.x(pair[0])).collect();
    // A vector that doubles rises ever more rarely, but by ever more.
    let rises = rises_between(curve, &marks);
    let gaps_by_rise: Vec<f64> = gaps.iter().zip(rises).map(|(gap, rise)| gap / rise).collect();
    let resolution = gaps.len() as f64 / (marks[gaps.len()] - marks[0]) as f64;
    let [by_time, by_size] = [&gaps, &gaps_by_rise].map(|gaps| p_evenly_spaced(gaps, resolution));
    let p_value = p_all_rises(marks.len()) * by_time.min(by_size);
    let is_even = |p: f64| p.powf(1.0 / (gaps.len() - 1) as f64) < 0.35;
    let first_gap = marks[1] - marks[0];
    let start = marks[0].saturating_sub(first_gap);
    let late_marks = marks.iter().filter(|mark| **mark >= start.midpoint(curve.len())).count();
    let stairs = without_creep(curve, &marks);
    let holds = if is_even(by_time) {
        goes_on(curve, &stairs, 1.5)
    } else if is_even(by_size) {
        goes_on(curve, &stairs, 2.2)
    } else {
        late_marks > FEWEST_RISES && goes_on(curve, &stairs, 1.5) && keeps_pace(curve.from(start))
    };
    (p_value < alpha && holds).then_some(Growth { start, marks, test: Test::Staircase, p_value })
}

fn rises_between(curve: Stretch, marks: &[usize]) -> impl Iterator<Item = f64> {
    marks.windows(2).map(move |pair| curve.y[pair[1]] - curve.y[pair[0]])
}

fn usual_rise(curve: Stretch, marks: &[usize]) -> f64 {
    median(rises_between(curve, marks).collect())
}

fn without_creep(curve: Stretch, marks: &[usize]) -> Vec<usize> {
    let least = CREEP * usual_rise(curve, marks);
    let stairs = marks.windows(2).filter(|pair| curve.y[pair[1]] - curve.y[pair[0]] >= least);
    std::iter::once(marks[0]).chain(stairs.map(|pair| pair[1])).collect()
}

/// Whether the wait since the last mark is no longer than the recent gaps lead one to expect.
fn goes_on(curve: Stretch, marks: &[usize], patience: f64) -> bool {
    let recent = &marks[(marks.len() / 2).min(marks.len().saturating_sub(FEWEST_RISES))..];
    let longest_gap = recent.windows(2).map(|pair| curve.x(pair[1]) - curve.x(pair[0])).fold(0.0, f64::max);
    marks
        .last()
        .is_some_and(|last| curve.from(*last).span() <= (patience * longest_gap).max(curve.span() / 40.0))
}

/// Whether the last quarter grows about as fast as earlier ones. A cache that is filling up slows down.
fn keeps_pace(curve: Stretch) -> bool {
    let floors = curve.window_floors(17);
    let last = floors.len() - 1;
    let pace = |quarter: usize| {
        let (from, to) = (floors[last * (quarter - 1) / 4], floors[last * quarter / 4]);
        (to.1 - from.1) / (to.0 - from.0)
    };
    pace(4) > 0.0 && pace(3) > 0.0 && (pace(4) >= 0.6 * pace(2).max(pace(3)) || pace(4) >= 0.85 * pace(3))
}

fn trend(curve: Stretch, alpha: f64) -> Option<Growth> {
    let least_deviation = |count: usize| smallest_move(curve) / 2.0 / (curve.span() / count as f64);
    let p_at =
        |count| p_mean_is_positive(&window_rises(curve, count), FLOOR_INFLATION, least_deviation(count));
    let p_value = WINDOW_COUNTS.into_iter().map(p_at).fold(1.0, f64::min);
    let holds = p_value < alpha && keeps_pace(curve) && !ends_flat(curve);
    holds.then_some(Growth { start: 0, marks: Vec::new(), test: Test::Trend, p_value })
}

/// Whether its last twentieth holds no change at all, which a noisy or a steady leak never shows.
fn ends_flat(curve: Stretch) -> bool {
    let tail = curve.from(curve.len() - (curve.len() / 20).max(2));
    tail.lowest() == tail.highest()
}

/// Whether a curve of few points that rose at nearly each has stopped at its last ones. One that rises in
/// rare jumps may just be between two.
pub fn ends_level(curve: Stretch, rate: f64) -> bool {
    let last = curve.len() - 1;
    let edge =
        curve.points.partition_point(|point| point.x <= curve.x(last) - curve.span() / 16.0).clamp(2, last)
            - 1;
    let pace = |from: usize, to: usize| (curve.y[to] - curve.y[from]) / (curve.x(to) - curve.x(from)) / rate;
    let edge = (1..=edge).rfind(|point| pace(point - 1, *point) > 0.25).unwrap_or(edge);
    let before = edge.saturating_sub(8).max(1)..=edge.max(2) - 1;
    before.into_iter().all(|point| pace(point - 1, point) > 0.25) && pace(edge, last) < 0.25
}

/// Whether its last piece is much flatter than the pieces before it usually are.
fn has_stopped(curve: Stretch) -> bool {
    [5, 8, 12].into_iter().filter(|pieces| curve.len() >= pieces * 4).any(|pieces| {
        let edge = |piece: usize| piece * curve.len() / pieces;
        let slope_of =
            |piece: usize| robust_slope(&curve.part(edge(piece)..edge(piece + 1)).window_floors(64));
        let earlier: Vec<f64> = (0..pieces - 1).map(slope_of).collect();
        let usual = median(earlier.clone());
        let spread = median(earlier.iter().map(|slope| (slope - usual).abs()).collect());
        slope_of(pieces - 1) < (usual / 2.0).min(usual - 2.0 * spread)
    })
}

/// Rises that are made of a few whole blocks can tie by chance, so no smaller spread is to be believed.
fn smallest_move(curve: Stretch) -> f64 {
    let moves = curve.y[..curve.len()].windows(2).map(|pair| (pair[1] - pair[0]).abs());
    moves.filter(|size| *size > 0.0).fold(f64::INFINITY, f64::min)
}

/// The rate from each window's floor to the next. Where events were lost, no rise counts.
pub fn window_rises(curve: Stretch, count: usize) -> Vec<f64> {
    let rise = |pair: &[(f64, f64)]| {
        let is_lossy =
            curve.points.iter().any(|point| point.lost_events && (pair[0].0..=pair[1].0).contains(&point.x));
        let rate = (pair[1].1 - pair[0].1) / (pair[1].0 - pair[0].0);
        if is_lossy { rate.min(0.0) } else { rate }
    };
    curve.window_floors(count).windows(2).map(rise).collect()
}

fn lost_events_near(curve: Stretch, index: usize) -> bool {
    curve.points[index.saturating_sub(2)..=index].iter().any(|point| point.lost_events)
}

/// Growth through the later half, even if it is slowing.
pub fn still_rising(curve: Stretch, alpha: f64) -> Option<Growth> {
    let late = curve.from(curve.len() / 2);
    let p_value = p_mean_is_positive(&window_rises(late, 16), FLOOR_INFLATION, 0.0);
    let start = curve.len() / 2;
    (p_value < alpha && !ends_flat(late)).then_some(Growth {
        start,
        marks: Vec::new(),
        test: Test::Trend,
        p_value,
    })
}
