//! The step clock: turns the job's ticks into steps, and says when to sample.

mod follow;
mod lines;
mod numbers;
mod source;

use hdrhistogram::Histogram;

pub use self::follow::FollowedFile;
pub use self::lines::Lines;
use self::numbers::Numbers;
pub use self::source::{StepSource, parse_duration, parse_regex};
use crate::series::{Moment, Observation};

/// Between steps that are this far apart, samples are taken by time, in case no further step comes.
const PAUSE_SECONDS: f64 = 1.0;
const SAMPLE_SECONDS: f64 = 0.1;
/// A source is quiet after this long, or after three times its longest step.
const QUIET_SECONDS: f64 = 30.0;
/// Another process may take the clock over after this long, or after three times the longest step.
const TAKEOVER_SECONDS: f64 = 2.0;

/// A process that ticks. The lowest has the clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticker {
    pub rank: u32,
    pub process: usize,
}

impl Ticker {
    /// A file or a timer, which has no rivals.
    pub const ONLY: Self = Self { rank: 0, process: 0 };
}

/// All times are seconds since the attach.
pub struct Clock {
    /// Without a source, there is no need to wait for one before counting time.
    pub has_source: bool,
    leader: Option<(Ticker, &'static str)>,
    /// Of the source in an earlier watch, until one ticks in this one.
    earlier_name: Option<String>,
    numbers: Numbers,
    steps: u64,
    has_ticked: bool,
    last_tick: f64,
    last_sample: f64,
    longest_step: f64,
    step_times: Histogram<u64>,
}

impl Clock {
    pub fn new(has_source: bool) -> Self {
        Self {
            has_source,
            leader: None,
            earlier_name: None,
            numbers: Numbers::default(),
            steps: 0,
            has_ticked: false,
            last_tick: 0.0,
            last_sample: f64::NEG_INFINITY,
            longest_step: 0.0,
            step_times: Histogram::new(3).expect("three digits are allowed"),
        }
    }

    /// Goes on from an earlier watch, as if the steps had kept their pace in between.
    pub fn resume(&mut self, earlier: &Observation, seconds: f64) {
        let steps = earlier.timeline.now().step;
        let pace = if earlier.clock.is_some() { steps as f64 / earlier.seconds.max(1.0) } else { 0.0 };
        self.steps = steps.saturating_add(((seconds - earlier.seconds) * pace) as u64);
        self.earlier_name = earlier.clock.clone();
        (self.last_tick, self.last_sample) = (seconds, seconds);
        for (microseconds, count) in &earlier.step_times {
            let _ = self.step_times.record_n(*microseconds, *count);
        }
    }

    /// The moment to sample, if this tick ends a step. The first tick ends step 0.
    pub fn tick(
        &mut self,
        ticker: Ticker,
        name: &'static str,
        number: Option<u64>,
        seconds: f64,
    ) -> Option<Moment> {
        let pause = seconds - self.last_tick;
        let leader_is_gone = pause > TAKEOVER_SECONDS.max(3.0 * self.longest_step);
        match self.leader {
            Some(leader) if leader == (ticker, name) => {}
            Some((leader, _)) if ticker >= leader && !leader_is_gone => return None,
            // Without numbers, the new leader's tick may be of the step that the old one just ended.
            Some(_) if number.is_none() && !leader_is_gone => {
                self.leader = Some((ticker, name));
                return None;
            }
            _ => self.leader = Some((ticker, name)),
        }
        let advance = number.map_or(Some(1), |number| self.numbers.advance(number))?;
        if std::mem::replace(&mut self.has_ticked, true) {
            self.steps = self.steps.saturating_add(advance);
            self.longest_step = self.longest_step.max(pause);
            // The histogram grows to fit.
            let _ = self.step_times.record_n((pause / advance as f64 * 1e6) as u64, advance);
        }
        self.last_tick = seconds;
        Some(self.sample(seconds))
    }

    /// The moment to sample, if it is time for one between steps.
    pub fn idle(&mut self, seconds: f64) -> Option<Moment> {
        let is_paused = !self.has_ticked || seconds - self.last_tick >= PAUSE_SECONDS;
        (is_paused && seconds - self.last_sample >= SAMPLE_SECONDS).then(|| self.sample(seconds))
    }

    fn sample(&mut self, seconds: f64) -> Moment {
        // A tick carries the time of its event, which may lie before a sample taken by time.
        self.last_sample = seconds.max(self.last_sample).max(0.0);
        Moment { step: self.steps, seconds: self.last_sample }
    }

    /// Steps so far, for `--steps`. While the source is quiet, each second counts as one.
    pub fn progress(&self, seconds: f64) -> u64 {
        let patience = if self.has_source { QUIET_SECONDS.max(3.0 * self.longest_step) } else { 0.0 };
        self.steps.saturating_add((seconds - self.last_tick - patience) as u64)
    }

    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// One, until a step has been seen.
    pub fn usual_step_seconds(&self) -> f64 {
        if self.step_times.is_empty() {
            1.0
        } else {
            self.step_times.value_at_quantile(0.5).max(1) as f64 / 1e6
        }
    }

    /// Whether another tick is to be expected.
    pub fn is_ticking(&self, seconds: f64) -> bool {
        self.has_ticked && seconds - self.last_tick < TAKEOVER_SECONDS.max(3.0 * self.usual_step_seconds())
    }

    pub fn last_tick(&self) -> f64 {
        self.last_tick
    }

    /// The source's name, unless it missed so much of the watch that time must stand in for it.
    pub fn name(&self, seconds: f64) -> Option<&str> {
        let silence = seconds - self.last_tick;
        let went_quiet = silence > (seconds / 4.0).max(3.0 * self.longest_step).max(5.0);
        let name = self.leader.map(|(_, name)| name).or(self.earlier_name.as_deref());
        name.filter(|_| self.steps > 0 && !went_quiet)
    }

    /// In microseconds, each with its count.
    pub fn step_times(&self) -> impl Iterator<Item = (u64, u64)> {
        let times = self.step_times.iter_recorded();
        times.map(|it| (self.step_times.lowest_equivalent(it.value_iterated_to()), it.count_at_value()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(rank: u32) -> Ticker {
        Ticker { rank, process: 9 - rank as usize }
    }

    #[test]
    fn the_lowest_rank_has_the_clock_until_it_falls_silent() {
        let mut clock = Clock::new(true);
        for step in 0..=10 {
            for ticker in [rank(2), rank(1)] {
                clock.tick(ticker, "marker", None, f64::from(step) * 0.1);
            }
        }
        assert_eq!(clock.steps(), 10);
        assert!(clock.tick(rank(2), "marker", None, 2.0).is_none());
        assert!(clock.tick(rank(2), "marker", None, 3.5).is_some());
    }

    #[test]
    fn time_stands_in_for_a_source_that_goes_quiet() {
        let mut clock = Clock::new(true);
        (0..=100).for_each(|step| _ = clock.tick(Ticker::ONLY, "marker", None, f64::from(step) * 0.1));
        assert_eq!((clock.idle(10.5), clock.name(10.5), clock.progress(10.5)), (None, Some("marker"), 100));
        assert_eq!(clock.idle(11.5), Some(Moment { step: 100, seconds: 11.5 }));
        assert_eq!((clock.name(50.0), clock.progress(50.0)), (None, 110));
    }

    #[test]
    fn slow_steps_are_not_silence() {
        let mut clock = Clock::new(true);
        (0..3).for_each(|step| _ = clock.tick(Ticker::ONLY, "marker", None, f64::from(step) * 60.0));
        assert_eq!((clock.name(179.0), clock.progress(179.0)), (Some("marker"), 2));
    }
}
