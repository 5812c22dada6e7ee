//! Feeds the step clock from its source, and samples when it says so.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use super::Engine;
use crate::clock::{Clock, FollowedFile, Lines, StepSource, Ticker};
use crate::probes::table::{Name, Role, Row};
use crate::series::Moment;

pub struct Steps {
    pub clock: Clock,
    /// On the kernel's monotonic clock, which events carry too.
    start: Duration,
    /// Where this engine took over from an earlier one.
    pub earlier_seconds: f64,
    file: Option<(FollowedFile, Lines)>,
}

/// Whether a marker is the clock. The frameworks' markers are always on, since they show who trains.
pub fn is_clock(row: &Row, source: &StepSource) -> bool {
    match (row.role, row.name) {
        (Role::Allocator(_) | Role::Cuda(_), _) => false,
        (_, Name::Chosen) => true,
        _ => matches!(source, StepSource::Auto),
    }
}

fn monotonic() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default()
}

impl Steps {
    pub fn new(source: &StepSource) -> anyhow::Result<Self> {
        let file = match source {
            StepSource::File(path, _) => Some(FollowedFile::new(path).map_err(|error| {
                anyhow::anyhow!(
                    "cannot follow {}: {error}; give --step-on the path of the job's log",
                    path.display()
                )
            })?),
            _ => None,
        };
        let has_source = !matches!(source, StepSource::Auto | StepSource::Symbol(_));
        Ok(Self {
            clock: Clock::new(has_source),
            start: monotonic(),
            earlier_seconds: 0.0,
            file: file.map(|file| (file, Lines::default())),
        })
    }

    pub fn start(&mut self) {
        self.start = monotonic();
    }

    pub fn now(&self) -> f64 {
        self.earlier_seconds + monotonic().saturating_sub(self.start).as_secs_f64()
    }

    pub fn seconds_at(&self, nanoseconds: u64) -> f64 {
        self.earlier_seconds + Duration::from_nanos(nanoseconds).saturating_sub(self.start).as_secs_f64()
    }
}

impl Engine {
    pub(super) fn tick(&mut self, ticker: Ticker, name: &'static str, number: Option<u64>, seconds: f64) {
        if let Some(moment) = self.steps.clock.tick(ticker, name, number, seconds) {
            let waited = || self.settings.launched.elapsed().as_secs_f64();
            self.quality.first_step_after_seconds.get_or_insert_with(waited);
            self.tick_in_burst(moment.step, seconds);
            self.sample(moment);
            self.end_gpu_step(moment, true);
        }
    }

    /// Serves the sources that send no events.
    pub(super) fn tick_by_time(&mut self) {
        let now = self.steps.now();
        let (name, numbers) = match (&self.settings.step_source, &mut self.steps.file) {
            (StepSource::File(_, pattern), Some((file, lines))) => {
                ("file", lines.feed(&file.read_new(), pattern))
            }
            (StepSource::Every(period), _) => ("every", vec![Some((now / period.as_secs_f64()) as u64)]),
            _ => ("", Vec::new()),
        };
        numbers.into_iter().for_each(|number| self.tick(Ticker::ONLY, name, number, now));
        if let Some(moment) = self.steps.clock.idle(now) {
            self.sample(moment);
            if !self.steps.clock.is_ticking(now) {
                self.end_gpu_step(moment, false);
            }
        }
    }

    fn sample(&mut self, moment: Moment) {
        let sample = self.timeline.add(moment);
        self.tracks.sample(sample);
        self.surveyor.iter().for_each(|surveyor| surveyor.set_step(moment.step));
        self.running.values_mut().for_each(|process| process.blocks.sample(sample));
    }

    /// Why time stands in for the steps.
    pub(super) fn explain_fallback(&self) -> Option<String> {
        let clock = &self.steps.clock;
        let what = match (&self.settings.step_source, clock.has_source) {
            _ if clock.steps() > 0 => format!("the steps stopped after {:.0} s", clock.last_tick()),
            (StepSource::Auto, false) | (StepSource::Every(_), _) => return None,
            (StepSource::Auto, true) => "the job ran no backward pass or session".into(),
            (StepSource::Symbol(name), false) => format!("no loaded library has a function {name}"),
            (StepSource::Symbol(name), true) => format!("{name} was not called twice"),
            (StepSource::Output(pattern), _) => {
                format!("no two lines of the job's output matched '{pattern}'")
            }
            (StepSource::File(path, pattern), _) => {
                format!("no two new lines of {} matched '{pattern}'", path.display())
            }
        };
        Some(format!("{what}, so rates are by the second. --step-on chooses another clock."))
    }
}
