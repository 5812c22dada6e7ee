//! Judges each site by the floor of its live bytes over the steps. `docs/verdicts.md` gives the rules.

mod axis;
mod growth;
mod shapes;
mod site;
mod sites;
mod statistics;
#[cfg(test)]
pub mod synthetic;
mod turnover;

use std::rc::Rc;

use serde::Serialize;

use self::axis::Axis;
pub use self::growth::Test;
use self::site::Judge;
pub use self::sites::leading_frame;
use self::turnover::OldFrees;
use crate::series::{Frame, Level, MemoryKind, Observation, Track};

/// The chance that one watch calls any healthy site a leak.
const FALSE_ALARMS: f64 = 0.01;
pub const FEWEST_STEPS: u64 = 30;
pub const FEWEST_SECONDS: f64 = 3.0;
/// A leak must have gained this much, and gain this much an hour.
const LEAST_LEAK_BYTES: f64 = 32e3;
const LEAST_LEAK_BYTES_AN_HOUR: f64 = 1e6;
/// Harmless shapes are worth a line from this size on.
const LEAST_NOTABLE_BYTES: f64 = 256e3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Leak,
    LevelledOff,
    Sawtooth,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Verdict(Verdict),
    /// It grew late in the watch, but the evidence is too thin for a verdict.
    Undecided,
    /// Its new blocks replace ones from before the attach.
    Turnover,
    /// It keeps growing, by too little to matter.
    Negligible,
}

/// What became of one site. Rates are per unit of the axis: a step, or a second.
pub struct Judgement<'a> {
    pub outcome: Outcome,
    pub memory: MemoryKind,
    /// Of the fastest-growing stack.
    pub frames: &'a [Rc<Frame>],
    pub stacks: usize,
    pub tracks: Vec<&'a Track>,
    /// Indices of the processes in which it grows.
    pub processes: Vec<usize>,
    pub bytes_rate: f64,
    pub blocks_rate: f64,
    pub bytes_an_hour: f64,
    pub period: Option<f64>,
    /// The gain of a leak or a plateau, or the height of a tooth.
    pub amount: f64,
    pub last: Level,
    /// The stretch of the axis over which the outcome held.
    pub held: (f64, f64),
    pub test: Option<(Test, f64)>,
    /// The floor of its bytes in equal windows of the whole watch.
    pub floors: Vec<f64>,
}

/// The sites that are not steady, those that need action first. `None` if the watch was too short to tell.
pub fn judge(observation: &Observation) -> Option<Vec<Judgement<'_>>> {
    let axis = Axis::new(&observation.timeline, observation.clock.is_some());
    let too_few_steps = axis.by_steps && observation.timeline.now().step < FEWEST_STEPS;
    if too_few_steps || axis.points.len() < growth::FEWEST_POINTS || observation.seconds < FEWEST_SECONDS {
        return None;
    }
    // Clean file pages are the kernel's to drop.
    let sites =
        sites::group(&observation.stacks).into_iter().filter(|site| site[0].memory != MemoryKind::File);
    let sites: Vec<_> = sites.collect();
    // A curve that has never fallen is no sample of a walk, and gives chance no further try.
    let tracks = sites.iter().flatten().flat_map(|stack| &stack.tracks);
    let walks = tracks.filter(|track| track.history.series.has_fallen()).count();
    let judge = Judge { observation, axis: &axis, alpha: FALSE_ALARMS / (1 + walks) as f64 };
    let mut judgements: Vec<Judgement> = sites.iter().filter_map(|stacks| judge.site(stacks)).collect();

    judgements.sort_by(|a, b| b.bytes_rate.total_cmp(&a.bytes_rate));
    let mut old_frees =
        OldFrees::new(&axis, &observation.processes, |process, curve| judge.late_rate(process, curve));
    for judgement in &mut judgements {
        judge.discount_turnover(judgement, &mut old_frees);
        let is_negligible =
            judgement.amount < LEAST_LEAK_BYTES || judgement.bytes_an_hour < LEAST_LEAK_BYTES_AN_HOUR;
        if judgement.is_leak() && is_negligible {
            judgement.outcome = Outcome::Negligible;
        }
    }
    judgements.sort_by(|a, b| {
        let weight = |it: &Judgement| if it.is_leak() { it.bytes_rate } else { it.amount };
        b.is_leak().cmp(&a.is_leak()).then(weight(b).total_cmp(&weight(a)))
    });
    Some(judgements)
}

impl Judgement<'_> {
    pub fn is_leak(&self) -> bool {
        self.outcome == Outcome::Verdict(Verdict::Leak)
    }
}
