//! The report: one model, written as JSON or as text. `docs/reference.md` describes its fields.

mod fold;
mod gpu;
mod job;
mod remedy;
pub mod text;
pub mod units;

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::series::{
    Basis, Device, Frame, History, Level, MemoryKind, Observation, ObservedProcess, Quality, Refusal, Tally,
    Track,
};
use crate::verdicts::{self, Judgement, Outcome, Outlook, Test, Verdict};

const SCHEMA: u32 = 1;

#[derive(Default, Serialize)]
pub struct Report {
    schema: u32,
    steps: Steps,
    seconds: f64,
    /// The watch was too short for any verdict.
    too_short: bool,
    processes: Vec<job::Process>,
    ledger: Option<job::Sum>,
    limit: Option<Outlook>,
    devices: Vec<gpu::DeviceReport>,
    out_of_memory: Vec<gpu::OutOfMemory>,
    findings: Vec<Finding>,
    /// Growth without a verdict.
    other_growth: Vec<OtherGrowth>,
    #[serde(skip_serializing_if = "Option::is_none")]
    outstanding: Option<Vec<Outstanding>>,
    quality: Quality,
    notes: Vec<String>,
    /// Whether bursts stood in for probes that stay on.
    #[serde(skip)]
    is_sampled: bool,
    #[serde(skip)]
    covers_ledger: bool,
    #[serde(skip)]
    covers_gpus: bool,
}

#[derive(Default, Serialize)]
struct Steps {
    source: String,
    count: u64,
    seconds: Option<Distribution>,
}

#[derive(Clone, Copy, Serialize)]
struct Place {
    memory: MemoryKind,
    /// Present for GPU memory only.
    #[serde(skip_serializing_if = "Option::is_none")]
    device: Option<Option<Device>>,
    /// The reserve of PyTorch's cache, as against its tensors.
    #[serde(skip)]
    is_reserve: bool,
}

impl Place {
    fn new(memory: MemoryKind, device: Option<Device>) -> Self {
        Self { memory, device: (memory == MemoryKind::Gpu).then_some(device), is_reserve: false }
    }
}

#[derive(Serialize)]
struct Finding {
    verdict: Verdict,
    #[serde(flatten)]
    place: Place,
    pids: Vec<u32>,
    /// The ranks in which it grows much faster than in their peers.
    odd_pids: Vec<u32>,
    site: Option<String>,
    bytes_per_step: f64,
    count_per_step: f64,
    bytes_per_hour: f64,
    period_steps: Option<u64>,
    bytes: u64,
    blocks: u64,
    stacks: usize,
    held_by: Option<Vec<String>>,
    types: Vec<PythonType>,
    remedy: Option<&'static str>,
    evidence: Evidence,
    block_sizes: Option<Distribution>,
    lifetime_seconds: Option<Distribution>,
    frames: Vec<Frame>,
}

#[derive(Serialize)]
struct PythonType {
    name: String,
    count_per_step: f64,
}

#[derive(Serialize)]
struct Evidence {
    basis: Basis,
    from_step: u64,
    to_step: u64,
    change_bytes: u64,
    test: Option<Test>,
    p_value: Option<f64>,
    floors: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Reason {
    Undecided,
    Turnover,
    Negligible,
    Bounded,
}

#[derive(Serialize)]
struct OtherGrowth {
    reason: Reason,
    #[serde(flatten)]
    place: Place,
    pids: Vec<u32>,
    site: Option<String>,
    evidence: Evidence,
    block_sizes: Option<Distribution>,
    frames: Vec<Frame>,
}

#[derive(Serialize)]
struct Outstanding {
    #[serde(flatten)]
    place: Place,
    site: Option<String>,
    bytes: u64,
    blocks: u64,
    frames: Vec<Frame>,
}

#[derive(Serialize)]
struct Distribution {
    min: f64,
    median: f64,
    p99: f64,
    max: f64,
}

impl Report {
    /// `top` is how many of the stacks that hold the most to list.
    pub fn new(observation: &Observation, top: Option<usize>) -> Self {
        let verdicts::Verdicts { judgements, covers_ledger, covers_gpus, outlook } =
            verdicts::judge(observation);
        let refusals = observation.gpus.refusals.iter();
        let mut report = Self {
            schema: SCHEMA,
            steps: steps(observation),
            seconds: observation.seconds,
            too_short: judgements.is_none(),
            processes: job::processes(observation),
            ledger: job::sum(observation),
            limit: outlook,
            devices: gpu::devices(observation, judgements.as_deref().unwrap_or_default()),
            out_of_memory: refusals.map(|it| gpu::OutOfMemory::new(it, &observation.processes)).collect(),
            findings: Vec::new(),
            other_growth: Vec::new(),
            outstanding: top.map(|count| outstanding(observation, count)),
            quality: observation.quality,
            notes: observation.notes.clone(),
            is_sampled: observation.sampling.is_some(),
            covers_ledger,
            covers_gpus,
        };
        if !covers_gpus && !report.too_short {
            let note = "too few steps were probed on the GPU to rule a leak out. Watch for longer, or raise --overhead.";
            report.notes.push(note.into());
        }
        if !covers_ledger && !report.too_short && report.ledger.is_some() {
            let blocks = if report.is_sampled { "small heap blocks, " } else { "" };
            report.notes.push(format!(
                "the watch was too short to judge {blocks}Python objects, fragmentation and copied pages."
            ));
        }
        judgements.into_iter().flatten().for_each(|judgement| report.add(&judgement));
        report
    }

    /// What is said at once of a request for which there was no memory.
    pub fn of_refusal(refusal: &Refusal, processes: &[ObservedProcess]) -> Self {
        Self {
            processes: processes.iter().map(job::Process::new).collect(),
            out_of_memory: vec![gpu::OutOfMemory::new(refusal, processes)],
            ..Self::default()
        }
    }

    pub fn has_leak(&self) -> bool {
        self.findings.iter().any(|finding| finding.verdict == Verdict::Leak)
    }

    fn needs_action(&self) -> bool {
        self.findings.iter().any(|finding| finding.verdict.needs_action())
    }

    fn add(&mut self, judgement: &Judgement) {
        let pids = judgement.processes().map(|process| self.processes[process].observed.pid).collect();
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
                    odd_pids: if verdict.needs_action() {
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
                    held_by: None,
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

fn steps(observation: &Observation) -> Steps {
    match &observation.clock {
        Some(source) => Steps {
            source: source.clone(),
            count: observation.timeline.now().step,
            seconds: Distribution::of(&observation.step_times, 1e6),
        },
        None => Steps { source: Steps::TIME.into(), count: observation.seconds as u64, seconds: None },
    }
}

impl Steps {
    /// The source where seconds stand in for steps.
    const TIME: &str = "time";
}

fn outstanding(observation: &Observation, count: usize) -> Vec<Outstanding> {
    let total = |tracks: &[Track]| tracks.iter().fold(Level::default(), |sum, it| sum + it.outstanding);
    let mut stacks: Vec<_> = observation.stacks.iter().map(|stack| (total(&stack.tracks), stack)).collect();
    stacks
        .retain(|(level, stack)| level.blocks > 0 && matches!(stack.basis, Basis::Blocks | Basis::Survivors));
    stacks.sort_by_key(|(level, _)| std::cmp::Reverse(level.bytes));
    (stacks.into_iter().take(count))
        .map(|(Level { bytes, blocks }, stack)| {
            let (place, frames) = (Place::new(stack.memory, stack.device), fold::owned(&stack.frames));
            Outstanding { place, site: fold::site(&stack.frames), bytes, blocks, frames }
        })
        .collect()
}

impl Distribution {
    fn of_counts(counts: impl Iterator<Item = (u64, u64)>, per_unit: f64) -> Option<Self> {
        let mut histogram = Histogram::new(4).ok()?;
        for (value, count) in counts {
            histogram.record_n(value, count).ok()?;
        }
        Self::of(&histogram, per_unit)
    }

    fn of(histogram: &Histogram<u64>, per_unit: f64) -> Option<Self> {
        let at =
            |quantile| histogram.lowest_equivalent(histogram.value_at_quantile(quantile)) as f64 / per_unit;
        (!histogram.is_empty()).then(|| Self { min: at(0.0), median: at(0.5), p99: at(0.99), max: at(1.0) })
    }
}
