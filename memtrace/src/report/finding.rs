//! The parts of the report that speak of one site.

use hdrhistogram::Histogram;
use schemars::JsonSchema;
use serde::Serialize;

use super::{Report, Scope, fold, job, remedy};
use crate::series::{Basis, Device, Frame, History, Hold, Level, MemoryKind, Observation, Tally};
use crate::verdicts::{Judgement, Outcome, Test, Verdict};

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
pub struct Place {
    pub memory: MemoryKind,
    /// Present for GPU memory only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<Option<Device>>,
    /// The reserve of PyTorch's cache, as against its tensors.
    #[serde(skip)]
    pub is_reserve: bool,
}

impl Place {
    pub fn new(memory: MemoryKind, device: Option<Device>) -> Self {
        Self { memory, device: (memory == MemoryKind::Gpu).then_some(device), is_reserve: false }
    }
}

/// One cause in one kind of memory.
#[derive(Serialize, JsonSchema)]
pub struct Finding {
    pub verdict: Verdict,
    #[serde(flatten)]
    pub place: Place,
    pub pids: Vec<u32>,
    /// The ranks in which it grows much faster than in their peers.
    pub odd_pids: Vec<u32>,
    /// The line of the user's code, as `file:line`, or a function.
    pub site: Option<String>,
    /// Summed over its stacks and processes. Zero for harmless verdicts.
    pub bytes_per_step: f64,
    pub count_per_step: f64,
    /// At the job's estimated speed without probes.
    pub bytes_per_hour: f64,
    /// The distance between rises, or the length of a tooth.
    pub period_steps: Option<u64>,
    /// What it holds at the end, of what was allocated since the attach. After bursts, an estimate.
    pub bytes: u64,
    pub blocks: u64,
    pub stacks: usize,
    /// From a leaked block to what keeps it alive. Null where that is not known, or nothing does.
    pub held_by: Option<Vec<String>>,
    /// What the search for that has found. Null if there was none.
    pub hold: Option<Hold>,
    /// The Python types that grow.
    pub types: Vec<PythonType>,
    pub remedy: Option<&'static str>,
    pub evidence: Evidence,
    pub block_sizes: Option<Distribution>,
    pub lifetime_seconds: Option<Distribution>,
    /// Its fastest stack, innermost first. Empty where no stack is to blame.
    pub frames: Vec<Frame>,
}

#[derive(Serialize, JsonSchema)]
pub struct PythonType {
    pub name: String,
    pub count_per_step: f64,
}

#[derive(Serialize, JsonSchema)]
pub struct Evidence {
    pub basis: Basis,
    pub from_step: u64,
    pub to_step: u64,
    pub change_bytes: u64,
    pub test: Option<Test>,
    pub p_value: Option<f64>,
    /// The lowest bytes in up to 32 windows of the watch.
    pub floors: Vec<u64>,
    /// Where the first of those begins.
    #[serde(skip)]
    pub first_step: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Undecided,
    Turnover,
    Negligible,
    Bounded,
}

#[derive(Serialize, JsonSchema)]
pub struct OtherGrowth {
    pub reason: Reason,
    #[serde(flatten)]
    pub place: Place,
    pub pids: Vec<u32>,
    pub site: Option<String>,
    pub evidence: Evidence,
    pub block_sizes: Option<Distribution>,
    pub frames: Vec<Frame>,
}

#[derive(Serialize, JsonSchema)]
pub struct Outstanding {
    #[serde(flatten)]
    pub place: Place,
    pub site: Option<String>,
    pub bytes: u64,
    pub blocks: u64,
    pub frames: Vec<Frame>,
}

#[derive(Serialize, JsonSchema)]
pub struct Distribution {
    pub min: f64,
    pub median: f64,
    pub p99: f64,
    pub max: f64,
    /// Each value with its count.
    #[serde(skip)]
    pub counts: Vec<(f64, u64)>,
}

impl Report {
    pub(super) fn add(&mut self, judgement: &Judgement) {
        let pids = judgement.processes().map(|process| self.processes[process].pid).collect();
        let place =
            Place { is_reserve: judgement.is_of_reserve, ..Place::new(judgement.memory, judgement.device) };
        let (site, frames) = (fold::site(judgement.frames), fold::owned(judgement.frames));
        let evidence = Evidence {
            basis: judgement.basis,
            from_step: judgement.held.0 as u64,
            to_step: judgement.held.1 as u64,
            change_bytes: judgement.amount as u64,
            test: judgement.test.map(|(test, _)| test),
            p_value: judgement.test.map(|(_, p_value)| p_value),
            floors: judgement.floors.iter().map(|floor| *floor as u64).collect(),
            first_step: 0,
        };
        let tallied = |tally: fn(&History) -> &Tally| {
            judgement.tracks.iter().flat_map(move |track| tally(&track.history).iter())
        };
        let sizes = tallied(|history| &history.sizes).chain(judgement.sizes.iter().copied());
        let block_sizes = Distribution::of_counts(sizes, 1.0);
        let reason = match judgement.outcome {
            Outcome::Undecided => Reason::Undecided,
            Outcome::Turnover => Reason::Turnover,
            Outcome::Negligible => Reason::Negligible,
            Outcome::Bounded => Reason::Bounded,
            Outcome::Verdict(verdict) => {
                return self.findings.push(Finding {
                    verdict,
                    place,
                    pids,
                    odd_pids: if verdict.needs_action()
                        && self.scope.as_ref().is_none_or(|it| it.pids.is_empty())
                    {
                        job::odd_ranks(judgement, &self.processes)
                    } else {
                        Vec::new()
                    },
                    site,
                    bytes_per_step: judgement.bytes_rate,
                    count_per_step: judgement.blocks_rate,
                    bytes_per_hour: judgement.bytes_an_hour,
                    period_steps: judgement.period.map(|period| period.round() as u64),
                    bytes: judgement.last.bytes,
                    blocks: judgement.last.blocks,
                    stacks: judgement.stacks.len(),
                    held_by: judgement.hold().and_then(Hold::held_by),
                    hold: judgement.hold().cloned(),
                    types: (judgement.types.iter().cloned())
                        .map(|(name, count_per_step)| PythonType { name, count_per_step })
                        .collect(),
                    remedy: remedy::remedy(judgement),
                    evidence,
                    block_sizes,
                    lifetime_seconds: Distribution::of_counts(tallied(|history| &history.lifetimes_ms), 1e3),
                    frames,
                });
            }
        };
        self.other_growth.push(OtherGrowth { reason, place, pids, site, evidence, block_sizes, frames });
    }
}

pub fn outstanding(observation: &Observation, scope: &Scope, count: usize) -> Vec<Outstanding> {
    let mut stacks: Vec<_> = scope.holdings(observation, |_, track| track.outstanding).collect();
    stacks.sort_by_key(|(_, level)| std::cmp::Reverse(level.bytes));
    (stacks.into_iter().take(count))
        .map(|(stack, Level { bytes, blocks })| {
            let (place, frames) = (Place::new(stack.memory, stack.device), fold::owned(&stack.frames));
            Outstanding { place, site: fold::site(&stack.frames), bytes, blocks, frames }
        })
        .collect()
}

impl Distribution {
    pub fn of_counts(counts: impl Iterator<Item = (u64, u64)>, per_unit: f64) -> Option<Self> {
        let mut histogram = Histogram::<u64>::new(4).ok()?;
        for (value, count) in counts {
            histogram.record_n(value, count).ok()?;
        }
        let in_units = |value| histogram.lowest_equivalent(value) as f64 / per_unit;
        let [min, median, p99, max] =
            [0.0, 0.5, 0.99, 1.0].map(|it| in_units(histogram.value_at_quantile(it)));
        let counts =
            histogram.iter_recorded().map(|it| (in_units(it.value_iterated_to()), it.count_at_value()));
        (!histogram.is_empty()).then(|| Self { min, median, p99, max, counts: counts.collect() })
    }
}
