//! Decides when the probes of the GPU's pools are on: while they fit, and else for whole steps at a time.
//!
//! They have credit of their own, since they often fit where the probes on `malloc` do not.

use super::{LEAST_SAVINGS, SAVING_SECONDS, lot};

/// The shares of the budget that are earned with the probes on and off. Less is earned between bursts,
/// which leaves room for the host's.
const SHARE_WHILE_ON: f64 = 0.7;
const SHARE_WHILE_OFF: f64 = 0.45;
/// A burst begins with up to this much credit.
const USUAL_COST: f64 = 0.04;
/// A step that costs more than this is probed in parts.
const MOST_STEP_COST: f64 = 0.08;
/// The end of a partial step, of one whose blocks count, and of one in which its scratch blocks are freed.
const FEWEST_STEP_ENDS: u32 = 3;

pub struct GpuGovernor {
    share: f64,
    credit: f64,
    seconds: f64,
    /// In the running step.
    step_cost: f64,
}

impl GpuGovernor {
    pub fn new(budget: f64) -> Self {
        let share = budget / (1.0 + budget);
        Self { share, credit: (2.0 * share).max(LEAST_SAVINGS / 2.0), seconds: 0.0, step_cost: 0.0 }
    }

    pub fn set_budget(&mut self, budget: f64) {
        self.share = budget / (1.0 + budget);
    }

    /// `cost` is what the job has lost since the last call.
    pub fn book(&mut self, seconds: f64, cost: f64, is_on: bool) {
        let elapsed = seconds - std::mem::replace(&mut self.seconds, seconds);
        let income = self.share * if is_on { SHARE_WHILE_ON } else { SHARE_WHILE_OFF } * elapsed;
        self.credit = (self.credit + income - cost).min((SAVING_SECONDS * self.share).max(LEAST_SAVINGS));
        self.step_cost = if is_on { self.step_cost + cost } else { 0.0 };
    }

    pub fn may_begin(&self, bursts: u32) -> bool {
        self.credit >= USUAL_COST * (1.0 + lot(bursts)) / 2.0
    }

    pub fn is_spent(&self) -> bool {
        self.credit < 0.0
    }

    pub fn must_split_step(&self) -> bool {
        self.is_spent() && self.step_cost >= MOST_STEP_COST
    }

    /// Whether the burst ends with this step, which is its `step_ends`th.
    pub fn end_step(&mut self, step_ends: u32) -> bool {
        self.step_cost = 0.0;
        self.is_spent() && step_ends >= FEWEST_STEP_ENDS
    }

    /// The most that the probes may cost before somebody must have asked again.
    pub fn allowance(&self) -> f64 {
        self.credit.max(0.0) + MOST_STEP_COST
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the slowdown, and the whole steps of each burst that ended.
    fn simulate(budget: f64, step_seconds: f64, step_cost: f64) -> (f64, Vec<u32>) {
        const SLICES: u32 = 20;
        let (mut governor, mut bursts, mut step_ends) = (GpuGovernor::new(budget), Vec::new(), Some(0));
        let (mut work, mut lost) = (0.0, 0.0);
        for slice in 1..=(600.0 / step_seconds) as u32 * SLICES {
            let cost = if step_ends.is_some() { step_cost / f64::from(SLICES) } else { 0.0 };
            (work, lost) = (work + step_seconds / f64::from(SLICES), lost + cost);
            governor.book(work + lost, cost, step_ends.is_some());
            step_ends = match step_ends {
                Some(ends) if slice % SLICES != 0 && !governor.must_split_step() => Some(ends),
                Some(ends) if governor.end_step(ends + 1) => {
                    bursts.push(ends);
                    None
                }
                Some(ends) => Some(ends + 1),
                None => governor.may_begin(bursts.len() as u32).then_some(0),
            };
        }
        (lost / work, bursts)
    }

    #[test]
    fn probes_that_fit_stay_on() {
        assert_eq!(simulate(0.05, 0.1, 0.003).1.len(), 0);
    }

    #[test]
    fn dearer_probes_keep_the_budget_in_bursts_of_whole_steps() {
        for (budget, step_seconds, step_cost) in
            [(0.05, 0.1, 0.005), (0.05, 0.01, 0.03), (0.01, 0.2, 0.03), (0.05, 5.0, 2.0)]
        {
            let (slowdown, bursts) = simulate(budget, step_seconds, step_cost);
            assert!((0.4 * budget..0.75 * budget).contains(&slowdown), "{slowdown} at {step_cost} a step");
            assert!(bursts.len() >= 20 && bursts.iter().all(|steps| *steps >= 2), "{bursts:?}");
        }
    }
}
