//! Decides when the allocators' probes are on, so that the job is slowed by no more than its budget.
//!
//! The job earns credit as time passes, and the probes spend it. Nothing here touches the kernel or a clock.

mod gpu;
#[cfg(test)]
mod tests;
mod trend;

pub use self::gpu::GpuGovernor;
pub use self::trend::Trend;
use crate::series::Rhythm;

/// The shares of the budget that are spent. The rest is for the census, and for what the meter misses.
const CONTINUOUS_SHARE: f64 = 0.8;
const BURST_SHARE: f64 = 0.65;
/// Slower growth than this, in bytes a second, gets less of the budget: it is mostly a warm-up, and never urgent.
const URGENT_SPEED: f64 = 20e3;
const LEAST_URGENCY: f64 = 0.15;
/// Credit is saved for this long at most, which bounds what one step can lose.
const SAVING_SECONDS: f64 = 3.0;
const LEAST_SAVINGS: f64 = 0.06;
/// A burst ends with the step in which it has cost this much, or else when it has cost the most.
const USUAL_COST: f64 = 0.025;
const MOST_COST: f64 = 0.09;
const MOST_TAIL_COST: f64 = 0.03;
/// A search for something rare goes on for longer, which wastes less on partial steps.
const SEARCH_COST: f64 = 0.08;
const LONGEST_SECONDS: f64 = 2.0;
const LONGEST_TAIL_SECONDS: f64 = 1.0;
/// An aimed burst opens this many steps early, since it counts only from its first tick on.
const LEAD_STEPS: u64 = 2;
/// One burst in this many is not aimed, in case the aim is off.
const UNAIMED_EVERY: u32 = 4;
/// Between bursts, the stacks of mappings and page faults may take this share of the budget.
const IDLE_SHARE: f64 = 0.4;
/// A job that maps memory all the time waits for its mmap lock for this share of a census.
const CENSUS_SHARE: f64 = 0.3;
/// So many bursts name a steady leak. Only then does this share of the credit go to pay for the censuses.
const FIRST_BURSTS: u32 = 6;
const REPAYMENT_SHARE: f64 = 0.7;
/// Censuses that lie further back than this much credit are forgiven.
const DEBT_SECONDS: f64 = 60.0;
/// The GPU's probes are paid first, but from no more than this share of the credit for bursts.
const GPU_SHARE: f64 = 0.7;

/// From 0 to 1, and spread evenly over the bursts, so that they never keep time with the job.
fn lot(bursts: u32) -> f64 {
    (f64::from(bursts) * 0.618_033_988_75).fract()
}

/// The value of `--overhead`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Overhead {
    Full,
    Percent(f64),
}

impl Overhead {
    /// The share by which steps may be slowed.
    pub fn budget(self) -> Option<f64> {
        match self {
            Self::Percent(percent) => Some(percent / 100.0),
            Self::Full => None,
        }
    }
}

impl std::str::FromStr for Overhead {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.strip_suffix('%').map(str::parse::<f64>) {
            None if text == "full" => Ok(Self::Full),
            Some(Ok(percent)) if percent > 0.0 && percent.is_finite() => Ok(Self::Percent(percent)),
            _ => Err("not a budget; write a positive percentage such as 5%, or full"),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub seconds: f64,
    /// What all probes have cost so far, in seconds of the job's time.
    pub spent: f64,
    pub step: u64,
    /// Only those within bursts need count. A tick can be of many steps.
    pub ticks: u64,
    /// Some probes are still on their way out.
    pub is_closing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Every allocation is traced, for as long as that fits.
    Continuous,
    Idle,
    /// Allocations of growing sizes are traced, and all releases.
    Burst,
    /// Only releases are traced, so that a step's scratch blocks are not taken for survivors.
    Tail,
}

/// What the next burst is for.
#[derive(Clone, Debug, Default)]
pub struct Aim {
    /// Of all that grows.
    pub bytes_a_second: f64,
    /// Most steps add no block of the size that grows the most.
    pub is_rare: bool,
    pub rhythm: Option<Rhythm>,
}

pub struct Governor {
    /// The share of the job's time that probes may take.
    share: f64,
    phase: Phase,
    began: Now,
    last: Now,
    credit: f64,
    idle_credit: f64,
    census_debt: f64,
    gpu_debt: f64,
    /// What the running or the last burst has cost.
    burst_cost: f64,
    is_muted: bool,
    bursts: u32,
    /// The step that the running burst must reach.
    target: Option<u64>,
    /// What the burst had cost at its last tick, and between its last two.
    at_tick: f64,
    tick_cost: f64,
}

impl Governor {
    /// `budget` is the share by which steps may be slowed.
    pub fn new(budget: f64) -> Self {
        let share = budget / (1.0 + budget);
        let (began, last) = Default::default();
        let credit = (2.0 * share).max(LEAST_SAVINGS / 2.0);
        Self {
            share,
            phase: Phase::Continuous,
            began,
            last,
            credit,
            idle_credit: (SAVING_SECONDS * share).max(LEAST_SAVINGS),
            census_debt: 0.0,
            gpu_debt: 0.0,
            burst_cost: 0.0,
            is_muted: false,
            bursts: 0,
            target: None,
            at_tick: 0.0,
            tick_cost: 0.0,
        }
    }

    pub fn set_budget(&mut self, budget: f64) {
        self.share = budget / (1.0 + budget);
    }

    /// For a watch that begins in bursts, at this second.
    pub fn rest_from(&mut self, seconds: f64) {
        self.last.seconds = seconds;
        self.interrupt();
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// The most that probes may have cost before somebody must have asked again.
    pub fn limit(&self) -> f64 {
        self.last.spent
            + if self.phase == Phase::Continuous { self.credit.max(0.0) + MOST_TAIL_COST } else { MOST_COST }
    }

    /// Whether even mappings and page faults must go untraced for now.
    pub fn must_mute(&self) -> bool {
        self.is_muted
    }

    fn most_savings(&self) -> f64 {
        (SAVING_SECONDS * self.share).max(LEAST_SAVINGS)
    }

    fn book_idle_time(&mut self, now: Now) {
        let change =
            IDLE_SHARE * self.share * (now.seconds - self.last.seconds) - (now.spent - self.last.spent);
        self.idle_credit = (self.idle_credit + change).min(self.most_savings());
        self.is_muted = self.idle_credit < if self.is_muted { USUAL_COST } else { 0.0 };
    }

    pub fn book_census(&mut self, seconds: f64) {
        self.census_debt = (self.census_debt + CENSUS_SHARE * seconds).min(DEBT_SECONDS * self.share);
    }

    pub fn book_gpu(&mut self, cost: f64) {
        match self.phase {
            Phase::Continuous => self.credit -= cost,
            _ => self.gpu_debt = (self.gpu_debt + cost).min(2.0 * self.most_savings()),
        }
    }

    /// Returns what is left of the income.
    fn repay_gpu(&mut self, income: f64) -> f64 {
        let repaid = self.gpu_debt.min(GPU_SHARE * income);
        self.gpu_debt -= repaid;
        income - repaid
    }

    /// Returns what is left of the income. A search for something rare needs all of it.
    fn repay_censuses(&mut self, income: f64, aim: &Aim) -> f64 {
        let can_spare = self.bursts >= FIRST_BURSTS && !aim.is_rare && aim.rhythm.is_none();
        let repaid = if can_spare { self.census_debt.min(REPAYMENT_SHARE * income) } else { 0.0 };
        self.census_debt -= repaid;
        income - repaid
    }

    /// Whether a burst may begin within a few steps.
    pub fn has_credit(&self) -> bool {
        self.credit >= 0.0
    }

    /// The probes have come off for another reason.
    pub fn interrupt(&mut self) {
        self.enter(Phase::Idle, self.last);
    }

    /// The phase from now on. `may_burst` says whether anything grows.
    pub fn advance(&mut self, now: Now, may_burst: bool, aim: &Aim) -> Phase {
        let (phase, cost) = (self.phase, now.spent - self.last.spent);
        let share = self.share * if phase == Phase::Continuous { CONTINUOUS_SHARE } else { BURST_SHARE };
        let income = self.repay_gpu(share * (now.seconds - self.last.seconds));
        let income = self.repay_censuses(income, aim);
        self.credit = (self.credit + income - cost).min(self.most_savings());
        match phase {
            Phase::Idle if !now.is_closing && !self.last.is_closing => self.book_idle_time(now),
            _ if self.bursts > 0 => self.burst_cost += cost,
            _ => {}
        }
        let next = match phase {
            Phase::Continuous if self.credit < 0.0 => Phase::Idle,
            Phase::Idle
                if may_burst && self.has_rested(now, aim) && self.may_begin(now, aim.rhythm.as_ref()) =>
            {
                Phase::Burst
            }
            Phase::Burst if self.has_enough(now, if aim.is_rare { SEARCH_COST } else { USUAL_COST }) => {
                Phase::Tail
            }
            Phase::Tail if self.has_settled(now) => Phase::Idle,
            same => same,
        };
        if next != phase {
            self.enter(next, now);
        }
        self.last = now;
        next
    }

    fn enter(&mut self, phase: Phase, now: Now) {
        match phase {
            // Savings must not buy a second burst within one long step.
            Phase::Idle => self.credit = self.credit.min(0.0),
            Phase::Burst => (self.bursts, self.burst_cost) = (self.bursts + 1, 0.0),
            _ => {}
        }
        (self.phase, self.began, self.at_tick, self.tick_cost) = (phase, now, 0.0, 0.0);
    }

    fn has_rested(&self, now: Now, aim: &Aim) -> bool {
        let urgency = (aim.bytes_a_second / URGENT_SPEED).max(LEAST_URGENCY);
        let earned = urgency * BURST_SHARE * self.share * (now.seconds - self.began.seconds);
        !now.is_closing && (urgency >= 1.0 || earned >= self.burst_cost)
    }

    fn may_begin(&mut self, now: Now, rhythm: Option<&Rhythm>) -> bool {
        let Some(rhythm) = rhythm.filter(|_| self.bursts % UNAIMED_EVERY != UNAIMED_EVERY - 1) else {
            self.target = None;
            return self.credit >= lot(self.bursts) * USUAL_COST;
        };
        let width = rhythm.window.end() - rhythm.window.start();
        let offset = (lot(self.bursts) * (width + 1) as f64) as u64 * u64::from(width > LEAD_STEPS);
        let target = rhythm.next((now.step + 1).saturating_sub(offset)).start() + offset;
        // Short steps pass while the probes go on.
        let stride = now.step - self.last.step;
        self.target = Some(target + width.min(LEAD_STEPS));
        self.has_credit() && target - now.step <= LEAD_STEPS.max(2 * stride)
    }

    fn has_enough(&mut self, now: Now, allowance: f64) -> bool {
        let (cost, ticks) = (now.spent - self.began.spent, now.ticks - self.began.ticks);
        let is_long = now.seconds - self.began.seconds >= LONGEST_SECONDS;
        let has_ticked = now.ticks > self.last.ticks;
        if has_ticked {
            self.tick_cost = cost - std::mem::replace(&mut self.at_tick, cost);
        }
        let is_done = match self.target {
            Some(target) => now.step > target,
            None => cost + self.tick_cost / 2.0 >= allowance,
        };
        // Ranks and threads are summed, so no step can have lost more than this.
        cost - self.at_tick >= MOST_COST
            || is_long
            || (has_ticked && ticks >= 2 && (is_done || cost >= 2.0 * MOST_COST))
    }

    fn has_settled(&self, now: Now) -> bool {
        now.ticks > self.began.ticks
            || now.spent - self.began.spent >= MOST_TAIL_COST
            || now.seconds - self.began.seconds >= LONGEST_TAIL_SECONDS
    }
}
