//! Which of a process's bins grow. It only steers the bursts, so it is quicker and laxer than a verdict.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use crate::series::{Bin, Bins, Moment, Rhythm};

const FEWEST_READINGS: usize = 12;
const MOST_READINGS: usize = 48;
/// A bin stays under suspicion for this many readings.
const MEMORY: u8 = 8;
/// Less than this, in all bins together, is not worth a burst.
const LEAST_GAIN: f64 = 8e3;
const LEAST_BYTES_A_SECOND: f64 = 200.0;
const FEWEST_SIGHTINGS: usize = 3;
const KEPT_EXTENSIONS: usize = 4;
/// Almost any few steps fit a shorter period, and bursts hit such a one by chance.
const SHORTEST_GUESS: u64 = 10;

#[derive(Clone)]
struct Reading {
    moment: Moment,
    bins: Box<[f32]>,
}

#[derive(Default)]
pub struct Trend {
    recent: VecDeque<Reading>,
    /// One reading in two to the power of `thinned`, from the first on.
    whole: Vec<Reading>,
    thinned: u32,
    readings: u64,
    suspicions: Vec<u8>,
    /// Bytes a second, when each bin was last seen to grow.
    speeds: Bins,
    /// The last steps in which the program break reached a new high, and that high.
    extensions: VecDeque<u64>,
    highest_break: u64,
}

/// By how much the floor has risen, if it has left the noise of the first quarter behind and is still rising.
fn gain(readings: &[&Reading], bin: Bin) -> Option<f64> {
    let quarter = |number: usize| {
        readings[readings.len() * number / 4..readings.len() * (number + 1) / 4]
            .iter()
            .map(|it| it.bins[bin.0])
    };
    let [first, second, third, last] =
        [0, 1, 2, 3].map(|number| quarter(number).fold(f32::INFINITY, f32::min));
    let is_rising = last > third && third >= second && third > first && quarter(0).all(|bytes| bytes < last);
    is_rising.then_some(f64::from(last - first))
}

impl Trend {
    pub fn add(&mut self, moment: Moment, bins: &Bins) {
        let reading = Reading { moment, bins: bins.0.iter().map(|bytes| *bytes as f32).collect() };
        if self.readings.trailing_zeros() >= self.thinned {
            self.whole.push(reading.clone());
        }
        if self.whole.len() > MOST_READINGS {
            (self.whole, self.thinned) = (self.whole.iter().step_by(2).cloned().collect(), self.thinned + 1);
        }
        self.readings += 1;
        self.recent.push_back(reading);
        self.recent.drain(..self.recent.len().saturating_sub(MOST_READINGS));
        self.suspicions.resize(Bin::COUNT, 0);
        self.suspicions.iter_mut().for_each(|left| *left = left.saturating_sub(1));

        let (recent, whole): (Vec<_>, Vec<_>) = (self.recent.iter().collect(), self.whole.iter().collect());
        for readings in
            [&whole[..], &recent[recent.len() / 2..]].into_iter().filter(|it| it.len() >= FEWEST_READINGS)
        {
            let seconds = 0.75 * (readings[readings.len() - 1].moment.seconds - readings[0].moment.seconds);
            let gains = Bins::from_fn(|bin| gain(readings, bin).unwrap_or(0.0));
            if gains.sum() >= LEAST_GAIN.max(LEAST_BYTES_A_SECOND * seconds) {
                for bin in Bin::all().filter(|bin| gains[*bin] > 0.0) {
                    (self.suspicions[bin.0], self.speeds[bin]) = (MEMORY, gains[bin] / seconds);
                }
            }
        }
    }

    pub fn note_break(&mut self, step: u64, address: u64) {
        let is_apart = self.extensions.back().is_none_or(|last| step > last + 1);
        if address > self.highest_break && is_apart {
            self.extensions.push_back(step);
            self.extensions.drain(..self.extensions.len().saturating_sub(KEPT_EXTENSIONS));
        }
        self.highest_break = self.highest_break.max(address);
    }

    /// With their bytes a second.
    pub fn growing(&self) -> impl Iterator<Item = (Bin, f64)> {
        Bin::all()
            .zip(&self.suspicions)
            .filter(|(_, left)| **left > 0)
            .map(|(bin, _)| (bin, self.speeds[bin]))
    }

    /// When `bin` grows, if that is only every so many steps. `catches` are the steps and bytes of its survivors.
    pub fn rhythm(&self, bin: Bin, catches: &[(u64, f64)]) -> Option<Rhythm> {
        // The least that it will ever be again, which scratch blocks do not raise.
        let mut floors: Vec<(u64, f32)> =
            self.recent.iter().map(|it| (it.moment.step, it.bins[bin.0])).collect();
        (1..floors.len())
            .rev()
            .for_each(|index| floors[index - 1].1 = floors[index - 1].1.min(floors[index].1));
        let ((first_step, first), (last_step, last)) = (floors.first()?, floors.last()?);
        let by_catches = || {
            let bytes = catches.iter().map(|(_, bytes)| *bytes).reduce(f64::max)?;
            let about = bytes * (last_step - first_step) as f64 / f64::from(last - first);
            let large = catches.iter().filter(|(_, caught)| *caught >= bytes / 2.0);
            Rhythm::fit(&large.map(|(step, _)| *step..=step + 1).collect::<Vec<_>>(), about)
        };
        match catches.len() {
            FEWEST_SIGHTINGS.. => by_catches(),
            _ => self.rhythm_of_extensions().or_else(by_catches).or_else(|| Self::rhythm_of_jumps(&floors)),
        }
    }

    /// A large block that is kept extends the heap, or makes the next step's scratch blocks do so.
    fn rhythm_of_extensions(&self) -> Option<Rhythm> {
        let sightings: Vec<_> = self.extensions.iter().map(|step| step.saturating_sub(1)..=*step).collect();
        let shortest = sightings.windows(2).map(|pair| pair[1].end() - pair[0].end()).min()?;
        Rhythm::fit(&sightings, shortest as f64)
            .filter(|it| it.period >= SHORTEST_GUESS && sightings.len() >= FEWEST_SIGHTINGS)
    }

    fn rhythm_of_jumps(floors: &[(u64, f32)]) -> Option<Rhythm> {
        let largest = floors.windows(2).map(|pair| pair[1].1 - pair[0].1).fold(0.0, f32::max);
        let jumps = floors.windows(3).filter(|three| three[1].1 - three[0].1 > largest / 3.0);
        // A reading takes a while, so it may have seen steps after its own.
        let jumps: Vec<RangeInclusive<u64>> =
            jumps.map(|three| three[0].0..=three[1].0.midpoint(three[2].0)).collect();
        let about = (jumps.last()?.start() - jumps[0].start()) as f64 / (jumps.len() - 1) as f64;
        Rhythm::fit(&jumps, about).filter(|_| (FEWEST_SIGHTINGS..floors.len() / 2).contains(&jumps.len()))
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    const BIN: Bin = Bin(90);

    /// A reading at every 37th step. Another bin holds noise.
    fn trend(readings: u64, bytes_at: impl Fn(u64) -> u64) -> Trend {
        let (mut trend, mut rng) = (Trend::default(), rand_chacha::ChaCha8Rng::seed_from_u64(1));
        for step in (0..readings).map(|reading| reading * 37) {
            let mut bins = Bins::default();
            (bins[BIN], bins[Bin(60)]) = (bytes_at(step) as f64, rng.random_range(0.0..1e7));
            trend.add(Moment { step, seconds: step as f64 / 100.0 }, &bins);
        }
        trend
    }

    #[test]
    fn a_bin_is_suspect_soon_and_only_while_it_grows() {
        assert_eq!(trend(12, |step| 4000 * step).growing().map(|it| it.0).collect::<Vec<_>>(), [BIN]);
        assert_eq!(
            trend(400, |step| step / 2000 * 1_000_000).growing().map(|it| it.0).collect::<Vec<_>>(),
            [BIN]
        );
        assert_eq!(trend(200, |step| 4000 * step.min(1000)).growing().count(), 0);
    }

    #[test]
    fn the_census_alone_finds_the_phase_of_a_rare_leak() {
        let window = trend(48, |step| (step + 223) / 300 * 1_000_000).rhythm(BIN, &[]).unwrap().next(1800);
        assert!(window.contains(&1877) && window.end() - window.start() < 60, "{window:?}");
        assert_eq!(trend(48, |step| 4000 * step).rhythm(BIN, &[(70, 4000.0)]), None);
    }

    #[test]
    fn extensions_of_the_heap_show_a_phase_that_is_too_short_for_the_census() {
        let mut trend = trend(48, |step| step / 20 * 1_000_000);
        [(1619, 5), (1630, 4), (1640, 6), (1679, 7)]
            .into_iter()
            .for_each(|(step, end)| trend.note_break(step, end));
        assert_eq!(trend.rhythm(BIN, &[]).unwrap().next(1700), 1719..=1719);
    }
}
