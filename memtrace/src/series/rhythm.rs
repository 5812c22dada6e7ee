//! The period and phase of something that happens every so many steps, from a few sightings.

use std::ops::RangeInclusive;

const SHORTEST_PERIOD: f64 = 1.7;
/// How far the true period may be from the estimate, and how many are tried on each side.
const LEEWAY: f64 = 1.3;
const MOST_TRIES: u64 = 2000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rhythm {
    pub period: u64,
    /// The steps within which it happened once.
    pub window: RangeInclusive<u64>,
}

impl Rhythm {
    /// The period nearest to `about` by which it happens within each of the sightings, which are in order.
    pub fn fit(sightings: &[RangeInclusive<u64>], about: f64) -> Option<Self> {
        if !(SHORTEST_PERIOD..1e9).contains(&about) {
            return None;
        }
        let nearest = about.round() as u64;
        let periods =
            (0..MOST_TRIES).flat_map(|distance| [nearest.saturating_sub(distance), nearest + distance]);
        let is_near =
            |period: &u64| *period > 1 && (about / LEEWAY..=about * LEEWAY).contains(&(*period as f64));
        periods.filter(is_near).find_map(|period| Self::with_period(sightings, period))
    }

    fn with_period(sightings: &[RangeInclusive<u64>], period: u64) -> Option<Self> {
        let ends = |sighting: &RangeInclusive<u64>| (*sighting.start() as f64, *sighting.end() as f64);
        let length = period as f64;
        let mut telling = sightings.iter().rev().map(ends).filter(|(from, to)| to - from < length * 0.75);
        let (mut first, mut last) = telling.next()?;
        for (from, to) in telling {
            let shift = ((first + last - from - to) / 2.0 / length).round() * length;
            (first, last) = (first.max(from + shift), last.min(to + shift));
        }
        (first <= last).then_some(Self { period, window: first as u64..=last as u64 })
    }

    /// The first of its windows that begins at `step` or later.
    pub fn next(&self, step: u64) -> RangeInclusive<u64> {
        let start =
            step + (self.window.start() % self.period + self.period - step % self.period) % self.period;
        start..=start + (self.window.end() - self.window.start())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exact_sightings_correct_a_rough_estimate() {
        let rhythm = Rhythm::fit(&[119..=119, 459..=459, 1279..=1279], 22.4).unwrap();
        assert_eq!((rhythm.period, rhythm.next(1280), rhythm.next(0)), (20, 1299..=1299, 19..=19));
    }

    #[test]
    fn wide_sightings_narrow_each_other() {
        let rhythm = Rhythm::fit(&[400..=700, 1480..=1800, 2250..=2520], 1000.0).unwrap();
        assert_eq!(rhythm.next(2600), 3480..=3520);
    }

    #[test]
    fn chance_and_every_step_have_no_rhythm() {
        assert_eq!(Rhythm::fit(&[3, 41, 58, 131, 170].map(|step| step..=step), 20.0), None);
        assert_eq!(Rhythm::fit(&[3, 4, 5].map(|step| step..=step), 1.1), None);
    }
}
