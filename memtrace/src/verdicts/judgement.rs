//! What became of one site, or of one of the ledger's gauges.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::axis::Stretch;
use super::growth::{Growth, Test};
use crate::series::{Basis, Device, Frame, Hold, Level, MemoryKind, Observation, ObservedStack, Track};

/// A process with less than this share of the largest one's has no part in a finding.
const LEAST_SHARE: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Leak,
    LevelledOff,
    Sawtooth,
    Fragmentation,
    CopyOnWrite,
    FileCache,
    PoolGrowth,
    Unexplained,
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
    /// It grows, in a buffer of the interpreter's or a framework's that is known to have a bound.
    Bounded,
}

/// Rates are per unit of the axis: a step, or a second.
#[derive(Clone)]
pub struct Judgement<'a> {
    pub outcome: Outcome,
    pub memory: MemoryKind,
    pub device: Option<Device>,
    /// How its stacks were found.
    pub basis: Basis,
    /// Of the fastest-growing stack.
    pub frames: &'a [Arc<Frame>],
    /// Each with its share of the growth.
    pub stacks: Vec<(&'a ObservedStack, f64)>,
    pub tracks: Vec<&'a Track>,
    /// Each process's index, and its share of the growth.
    pub shares: Vec<(usize, f64)>,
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
    /// Python types and their rates.
    pub types: Vec<(String, f64)>,
    /// Without tracks: the sizes that grow, each with its count.
    pub sizes: Vec<(u64, u64)>,
    pub is_across_arenas: bool,
    /// It is about the reserve of PyTorch's cache, and whether that has expandable segments.
    pub is_of_reserve: bool,
    pub is_expandable: bool,
}

impl Verdict {
    pub const NEED_ACTION: [Self; 5] =
        [Self::Leak, Self::Fragmentation, Self::CopyOnWrite, Self::PoolGrowth, Self::Unexplained];

    pub fn needs_action(self) -> bool {
        Self::NEED_ACTION.contains(&self)
    }
}

impl Judgement<'_> {
    /// For a leak whose holder has been looked for.
    pub fn hold(&self) -> Option<&Hold> {
        let known = self.stacks.iter().filter_map(|(stack, share)| Some((stack.hold.as_ref()?, share)));
        known.max_by(|a, b| a.1.total_cmp(b.1)).map(|(hold, _)| hold).filter(|_| self.is_leak())
    }

    pub(super) fn new(outcome: Outcome, memory: MemoryKind, basis: Basis) -> Self {
        Self {
            outcome,
            memory,
            device: None,
            basis,
            frames: &[],
            stacks: Vec::new(),
            tracks: Vec::new(),
            shares: Vec::new(),
            bytes_rate: 0.0,
            blocks_rate: 0.0,
            bytes_an_hour: 0.0,
            period: None,
            amount: 0.0,
            last: Level::default(),
            held: (0.0, 0.0),
            test: None,
            floors: Vec::new(),
            types: Vec::new(),
            sizes: Vec::new(),
            is_across_arenas: false,
            is_of_reserve: false,
            is_expandable: false,
        }
    }

    pub fn is_leak(&self) -> bool {
        self.outcome == Outcome::Verdict(Verdict::Leak)
    }

    pub fn needs_action(&self) -> bool {
        matches!(self.outcome, Outcome::Verdict(verdict) if verdict.needs_action())
    }

    /// Those that need action come first, the fastest on top.
    pub fn by_urgency(&self, other: &Self) -> Ordering {
        let weight = |it: &Self| if it.needs_action() { it.bytes_rate } else { it.amount };
        other.needs_action().cmp(&self.needs_action()).then(weight(other).total_cmp(&weight(self)))
    }

    /// Whether it accounts for some of the job's growth at the end of the watch.
    pub(super) fn is_growing(&self) -> bool {
        use Outcome::{Bounded, Negligible, Undecided};
        self.is_leak()
            || matches!(
                self.outcome,
                Undecided | Negligible | Bounded | Outcome::Verdict(Verdict::Unexplained)
            )
    }

    /// The processes in which it grows.
    pub fn processes(&self) -> impl Iterator<Item = usize> {
        let largest = self.shares.iter().map(|(_, share)| *share).fold(f64::NEG_INFINITY, f64::max);
        self.shares
            .iter()
            .filter(move |(_, share)| *share >= largest.min(largest * LEAST_SHARE))
            .map(|it| it.0)
    }

    pub fn share_of(&self, process: usize) -> f64 {
        self.shares.iter().filter(|(index, _)| *index == process).map(|(_, share)| share).sum()
    }

    /// Leaves only the part of these processes, and returns whether they have one.
    pub fn keep_processes(&mut self, is_kept: impl Fn(usize) -> bool) -> bool {
        let has_part = self.processes().any(&is_kept);
        self.shares.retain(|(process, _)| is_kept(*process));
        let mean_size = self.mean_size();
        self.tracks.retain(|track| is_kept(track.process));
        let more_blocks = mean_size.zip(self.mean_size()).map_or(1.0, |(all, own)| all / own);
        let part = self.shares.iter().map(|(_, share)| share).sum::<f64>().clamp(f64::MIN_POSITIVE, 1.0);
        self.scale(part);
        self.shares.iter_mut().for_each(|(_, share)| *share /= part);
        self.floors.iter_mut().for_each(|floor| *floor *= part);
        self.types.iter_mut().for_each(|(_, rate)| *rate *= part);
        self.blocks_rate *= more_blocks;
        self.last = Level { blocks: self.last.scaled(part * more_blocks).blocks, ..self.last.scaled(part) };
        has_part
    }

    fn mean_size(&self) -> Option<f64> {
        let sizes = || self.tracks.iter().flat_map(|track| track.history.sizes.iter());
        let bytes: f64 = sizes().map(|(bytes, count)| bytes as f64 * count as f64).sum();
        (bytes > 0.0).then(|| bytes / sizes().map(|(_, count)| count as f64).sum::<f64>())
    }

    /// Adds another part of the same cause. The faster one gives the stack and the evidence.
    pub(super) fn absorb(&mut self, mut other: Self) {
        if other.bytes_rate > self.bytes_rate {
            std::mem::swap(self, &mut other);
        }
        let weight = |it: &Self| if self.bytes_rate > 0.0 { it.bytes_rate } else { it.amount };
        let own_part = weight(self) / (weight(self) + weight(&other)).max(f64::MIN_POSITIVE);
        let processes: BTreeSet<usize> = self.shares.iter().chain(&other.shares).map(|it| it.0).collect();
        let share = |process| own_part * self.share_of(process) + (1.0 - own_part) * other.share_of(process);
        self.shares = processes.into_iter().map(|process| (process, share(process))).collect();
        self.bytes_rate += other.bytes_rate;
        self.blocks_rate += other.blocks_rate;
        self.bytes_an_hour += other.bytes_an_hour;
        self.amount += other.amount;
        self.last = self.last + other.last;
        self.stacks.iter_mut().for_each(|(_, share)| *share *= own_part);
        for (stack, share) in other.stacks {
            match self.stacks.iter_mut().find(|(own, _)| std::ptr::eq(*own, stack)) {
                Some((_, own)) => *own += share * (1.0 - own_part),
                None => self.stacks.push((stack, share * (1.0 - own_part))),
            }
        }
        self.tracks.append(&mut other.tracks);
    }

    pub(super) fn set_growth(&mut self, growth: &Growth, bytes: Stretch, observation: &Observation) {
        let recent = bytes.from(growth.recent_start(bytes));
        let seconds = recent.points[recent.len() - 1].seconds - recent.points[0].seconds;
        // The job runs faster once the probes are gone.
        let units_an_hour =
            recent.span() / seconds.max(1e-9) * 3600.0 * (1.0 + observation.quality.estimated_overhead);
        self.held = (bytes.x(growth.start), bytes.x(bytes.len() - 1));
        self.bytes_rate = growth.rate(bytes);
        self.bytes_an_hour = self.bytes_rate * units_an_hour;
        self.amount = self.bytes_rate * (self.held.1 - self.held.0);
        self.test = Some((growth.test, growth.p_value));
    }

    pub(super) fn scale(&mut self, factor: f64) {
        let Self { bytes_rate, blocks_rate, bytes_an_hour, amount, .. } = self;
        [bytes_rate, blocks_rate, bytes_an_hour, amount].into_iter().for_each(|value| *value *= factor);
    }
}

/// Turns weights into shares that add up to one, and into equal ones where nothing has any weight.
pub(super) fn normalised<T: Copy>(weighed: &[(T, f64)]) -> Vec<(T, f64)> {
    let weight = |weight: f64| weight.max(0.0) + f64::MIN_POSITIVE;
    let all: f64 = weighed.iter().map(|it| weight(it.1)).sum();
    weighed.iter().map(|it| (it.0, weight(it.1) / all)).collect()
}
