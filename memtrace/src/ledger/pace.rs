//! How often to survey: eagerly until there are enough rounds for a verdict, and then ever more rarely.

use std::time::Duration;

const SHORTEST_PAUSE: Duration = Duration::from_millis(150);
const EAGER_ROUNDS: u64 = 28;
/// A monitor's shortest pause is a sixtieth of the watch so far, within these.
const SHORTEST_SHARED_PAUSE: [Duration; 2] = [Duration::from_millis(300), Duration::from_secs(10)];
/// So many jobs may be surveyed eagerly side by side.
const EAGER_JOBS: usize = 4;
const WIDEST_SPACING: f64 = 0.1;
/// A round that ran for less than this share of its time had no core to itself.
const LEAST_RUNNING_SHARE: f64 = 0.75;

/// How long a round took, and for how much of that it ran.
#[derive(Clone, Copy)]
pub struct Effort {
    pub took: Duration,
    pub ran: Duration,
}

#[derive(Clone, Copy)]
pub struct Pace {
    /// Shares of a core.
    eager: f64,
    steady: f64,
    /// In between, a pause is this share of the watch so far.
    spacing: f64,
    /// Takes its place when no core is idle. A job that waits for its mmap lock then gives its core to the round.
    crowded_spacing: f64,
    is_shared: bool,
}

impl Pace {
    /// `budget` is the share by which the job may be slowed.
    pub fn within(budget: Option<f64>) -> Self {
        let Some(budget) = budget else {
            let spacing = 1.0 / 32.0;
            return Self { eager: 0.5, steady: 0.1, spacing, crowded_spacing: spacing, is_shared: false };
        };
        Self {
            // A tenth at 1%, whose bursts are so far apart that a verdict takes a minute anyway.
            eager: (18.0 * budget - 0.08).clamp(0.1, 0.8),
            steady: (0.4 * budget).clamp(1e-3, 0.1),
            spacing: (1.0 / (480.0 * budget)).clamp(1.0 / 32.0, WIDEST_SPACING),
            crowded_spacing: (1.0 / (200.0 * budget)).clamp(1.0 / 32.0, WIDEST_SPACING),
            is_shared: false,
        }
    }

    /// For one of a monitor's jobs, whose censuses together must stay within the node's budget.
    pub fn among(self, jobs: usize) -> Self {
        let eager = self.eager / jobs.div_ceil(EAGER_JOBS).max(1) as f64;
        let steady = self.steady * (EAGER_JOBS as f64 / jobs as f64).min(1.0);
        Self { eager, steady: steady.min(eager), is_shared: true, ..self }
    }

    pub fn pause(self, rounds: u64, watched: Duration, round: Effort) -> Duration {
        let [least, most] = [self.eager, self.steady].map(|share| round.took.mul_f64(1.0 / share - 1.0));
        let is_crowded = round.ran < round.took.mul_f64(LEAST_RUNNING_SHARE);
        let spacing = if is_crowded { self.crowded_spacing } else { self.spacing };
        let pause = if rounds < EAGER_ROUNDS { least } else { watched.mul_f64(spacing).clamp(least, most) };
        let [least, most] = SHORTEST_SHARED_PAUSE;
        pause.max(if self.is_shared { (watched / 60).clamp(least, most) } else { SHORTEST_PAUSE })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALONE: Effort = Effort { took: Duration::from_millis(100), ran: Duration::from_millis(95) };
    const CROWDED: Effort = Effort { took: Duration::from_millis(100), ran: Duration::from_millis(50) };

    fn rounds_in(budget: f64, seconds: u64, round: Effort) -> usize {
        let pace = Pace::within(Some(budget));
        let next = |(rounds, at): &(u64, Duration)| {
            Some((rounds + 1, *at + round.took + pace.pause(*rounds, *at, round)))
        };
        std::iter::successors(Some((0, Duration::ZERO)), next)
            .take_while(|it| it.1.as_secs() < seconds)
            .count()
    }

    #[test]
    fn a_verdict_comes_soon_and_a_long_watch_costs_little() {
        assert!(rounds_in(0.05, 10, ALONE) >= 30 && rounds_in(0.01, 40, ALONE) >= 30);
        assert!(rounds_in(0.05, 300, ALONE) < 200 && rounds_in(0.01, 300, ALONE) < 55);
    }

    #[test]
    fn without_an_idle_core_the_verdict_comes_as_soon_and_later_rounds_are_fewer() {
        assert!(rounds_in(0.05, 10, CROWDED) >= 30);
        assert!(rounds_in(0.05, 60, CROWDED) <= 50 && rounds_in(0.05, 60, ALONE) >= 70);
    }
}
