//! The shapes of curves that are no leak.

use super::axis::Stretch;
use super::statistics::{mean, median, robust_slope};
use super::{Outcome, Verdict};

/// A tooth or a warm-up builds up over at least this many points.
const FEWEST_RISES: usize = 3;

#[derive(Clone, Copy)]
pub struct Tooth {
    pub trough: usize,
    pub height: f64,
}

/// Climbs that were released again, by at least a quarter of the deepest fall.
pub fn teeth(curve: Stretch) -> Vec<Tooth> {
    let least_height = curve.deepest_fall() / 4.0;
    let mut teeth = Vec::new();
    let (mut rises, mut index) = (0, 1);
    while index < curve.len() {
        let peak = curve.y[index - 1];
        rises += usize::from(curve.y[index] > peak);
        if curve.y[index] < peak {
            while index + 1 < curve.len() && curve.y[index + 1] < curve.y[index] {
                index += 1;
            }
            let height = peak - curve.y[index];
            if height >= least_height {
                teeth.extend((rises >= FEWEST_RISES).then_some(Tooth { trough: index, height }));
                rises = 0;
            }
        }
        index += 1;
    }
    teeth
}

/// A sawtooth rises far more often than it falls. Noise does both as often.
pub fn is_mostly_rising(curve: Stretch) -> bool {
    let moves = |direction: f64| {
        curve.y[..curve.len()].windows(2).filter(|it| (it[1] - it[0]) * direction > 0.0).count()
    };
    moves(1.0) >= 2 * moves(-1.0)
}

pub struct Sawtooth {
    pub height: f64,
    /// The usual length of a tooth, if two troughs were seen.
    pub period: Option<f64>,
}

pub fn sawtooth(curve: Stretch) -> Option<Sawtooth> {
    let teeth = teeth(curve);
    let height = median(teeth.iter().map(|tooth| tooth.height).collect());
    let climbs_again = curve.from(teeth.first()?.trough).highest() - curve.y[teeth[0].trough] >= height / 4.0;
    let is_sawtooth =
        is_mostly_rising(curve) && climbs_again && 3.0 * height >= curve.highest() - curve.lowest();
    let lengths: Vec<f64> =
        teeth.windows(2).map(|pair| curve.x(pair[1].trough) - curve.x(pair[0].trough)).collect();
    is_sawtooth.then(|| Sawtooth { height, period: (!lengths.is_empty()).then(|| median(lengths)) })
}

/// By how much its end lies above all of the earlier half.
pub fn late_gain(curve: Stretch) -> f64 {
    curve.from(curve.len() - curve.len() / 8).lowest() - curve.part(0..curve.len() / 2 + 1).highest()
}

pub struct Plateau {
    /// The point at which it was reached.
    pub start: usize,
    pub gain: f64,
}

/// A climb from the first point to a level that has held for a good while.
pub fn plateau(curve: Stretch) -> Option<Plateau> {
    let tail = curve.from(curve.len() - (curve.len() / 8).max(2));
    let gain = median(tail.y[..tail.len()].to_vec()) - curve.y[0];
    let noise = tail.highest() - tail.lowest();
    let start = curve.y.iter().position(|y| *y >= curve.y[0] + gain - (noise / 2.0).max(gain / 50.0))?;
    let (climb, level) = (curve.part(0..start + 1), curve.from(start));
    let rises: Vec<usize> = (1..climb.len()).filter(|index| climb.y[*index] > climb.y[index - 1]).collect();
    let longest_gap = rises.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
    let has_held =
        level.len() >= tail.len().max(2 * longest_gap) && level.lowest() >= curve.y[0] + gain / 2.0;
    let is_level = robust_slope(&level.window_floors(16)) < gain / climb.span().max(level.span()) / 5.0;
    (rises.len() >= FEWEST_RISES && has_held && is_level && gain > 2.0 * noise)
        .then_some(Plateau { start, gain })
}

/// What a curve that is no leak has done.
pub struct Shape {
    pub outcome: Outcome,
    /// The point from which it held.
    pub start: usize,
    pub amount: f64,
    pub period: Option<f64>,
    /// Zero unless it is undecided.
    pub rate: f64,
}

impl Shape {
    pub fn of(whole: Stretch) -> Self {
        let harmless = |verdict, start, amount, period| Self {
            outcome: Outcome::Verdict(verdict),
            start,
            amount,
            period,
            rate: 0.0,
        };
        if let Some(sawtooth) = sawtooth(whole) {
            return harmless(Verdict::Sawtooth, 0, sawtooth.height, sawtooth.period);
        } else if let Some(plateau) = plateau(whole) {
            return harmless(Verdict::LevelledOff, plateau.start, plateau.gain, None);
        }
        let (start, late_gain) = (whole.len() / 2, late_gain(whole));
        // One jump is something that was set up late.
        let rises = whole.y[..whole.len()].windows(2).filter(|pair| pair[1] - pair[0] > late_gain / 1000.0);
        let amount = if rises.count() > 1 { late_gain } else { 0.0 };
        Self {
            outcome: Outcome::Undecided,
            start,
            amount,
            period: None,
            rate: amount / whole.from(start).span(),
        }
    }
}

/// The distance between events that come regularly.
pub fn period(events: &[f64]) -> Option<f64> {
    let gaps: Vec<f64> = events.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let usual = median(gaps.clone()).round();
    let agreeing = gaps.iter().filter(|gap| (**gap - usual).abs() <= usual / 10.0).count();
    // A rank that runs ahead of the clock by a varying amount has uneven gaps, but keeps its phase.
    let mean = mean(&gaps).round();
    let phases = || events.iter().zip(0..).map(|(event, index)| event - mean * f64::from(index));
    let keeps_phase = gaps.len() >= 8
        && phases().fold(f64::MIN, f64::max) - phases().fold(f64::MAX, f64::min) < mean * 0.75;
    let period = if keeps_phase { mean } else { usual };
    (period > 1.0 && (keeps_phase || (agreeing >= 3 && agreeing * 4 >= gaps.len() * 3))).then_some(period)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_survives_jitter_but_is_not_found_in_chance() {
        assert_eq!(period(&[19.0, 34.0, 58.0, 73.0, 99.0, 112.0, 139.0, 155.0, 177.0, 198.0]), Some(20.0));
        assert_eq!(period(&[5.0, 105.0, 205.0, 305.0]), Some(100.0));
        assert_eq!(period(&[3.0, 9.0, 50.0, 54.0, 61.0, 110.0, 160.0, 166.0, 171.0, 198.0]), None);
    }
}
