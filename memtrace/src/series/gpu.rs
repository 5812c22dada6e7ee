//! What a watch has seen of the job's GPUs.

use std::collections::BTreeMap;
use std::ops::Range;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Bin, Frames, Level, MemoryKind, Moment, Series, Timeline};

/// As its process numbers it: the 1 of `cuda:1`.
pub type Device = u8;

/// An allocator of GPU memory that is called so often that its probes fall under the budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Pool {
    /// PyTorch's cache on one device.
    Tensors(Device),
    /// The driver's stream-ordered allocator.
    Async,
}

#[derive(Clone, Default)]
pub struct Gpus {
    pub uses: Vec<DeviceUse>,
    /// `None` if the pools' probes stayed on.
    pub sampling: Option<GpuSampling>,
    pub refusals: Vec<Refusal>,
}

/// A physical GPU, as NVML last showed it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Card {
    pub index: u32,
    pub name: String,
    #[serde(skip)]
    pub uuid: String,
    pub bytes: u64,
    pub used_bytes: u64,
}

/// The cache's own count of its live blocks, and of the segments that they lie in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub allocated: u64,
    pub reserved: u64,
}

/// PyTorch's cache on one device. Its samples are the steps that were probed whole.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cache {
    pub timeline: Timeline,
    /// The lowest within each step.
    pub allocated: Series,
    pub reserved: Series,
    pub peak_allocated: u64,
    pub is_expandable: bool,
}

impl Cache {
    pub fn add(&mut self, moment: Moment, floor: Totals) {
        let sample = self.timeline.add(moment);
        for (series, bytes) in [(&mut self.allocated, floor.allocated), (&mut self.reserved, floor.reserved)]
        {
            series.record(sample, Level { bytes, blocks: 0 });
        }
    }
}

/// What one process has on one device, at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Holding {
    pub process: usize,
    pub device: Option<Device>,
    pub card: Option<Card>,
    /// All that it has on the card, by NVML.
    pub process_bytes: Option<u64>,
    /// As its cache last reported them.
    pub totals: Option<Totals>,
    /// What it has allocated since the attach, other than through that cache.
    pub outside_bytes: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DeviceUse {
    /// At the end of the watch, or of the process.
    pub holding: Holding,
    pub cache: Option<Cache>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GpuSampling {
    /// In order. A long watch keeps only some, with their survivors.
    pub bursts: Vec<GpuBurst>,
    pub count: u32,
    pub probed_seconds: f64,
    /// The seconds of the longest burst.
    pub longest: Range<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GpuBurst {
    pub number: u32,
    pub start: Moment,
    /// How much of the job its measured survivors come from.
    pub steps: f64,
    pub seconds: f64,
    /// The older blocks that each process freed in as much of the job. Async blocks tell no size.
    pub old_frees: BTreeMap<(usize, Pool, Bin), Level>,
}

impl GpuSampling {
    /// The seconds in which every block was followed, if those are enough to judge the watch by.
    pub fn unbroken(&self, watched_seconds: f64) -> Option<Range<f64>> {
        let Range { start, end } = self.longest;
        (end - start >= 0.5 * watched_seconds && end >= 0.75 * watched_seconds).then_some(start..end)
    }
}

/// A request for which there was no memory, with its retries. `S` stands for a stack.
#[derive(Clone, Serialize, Deserialize)]
pub struct Refusal<S = Frames> {
    /// Of the last attempt, like all that follows.
    pub moment: Moment,
    pub attempts: u32,
    /// A retry was granted.
    pub was_granted: bool,
    /// PyTorch has given up, as against a CUDA call that has failed.
    pub is_from_cache: bool,
    pub memory: MemoryKind,
    pub bytes: u64,
    pub stack: S,
    pub holding: Holding,
    pub holders: Vec<Holder<S>>,
    /// Of the cache's tensors, or of all that the process has where there is no cache.
    pub before_attach_bytes: Option<u64>,
    /// The pools' probes had been off, so their holders hold more, and less may predate the attach.
    pub is_partial: bool,
    pub others: Vec<Holding>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Holder<S> {
    pub stack: S,
    pub held: Level,
    pub pool: Option<Pool>,
}

impl<S> Refusal<S> {
    pub fn stacks(&self) -> impl Iterator<Item = &S> {
        std::iter::once(&self.stack).chain(self.holders.iter().map(|holder| &holder.stack))
    }

    pub fn map_stacks<T>(&self, mut convert: impl FnMut(&S) -> T) -> Refusal<T> {
        let stack = convert(&self.stack);
        let holders =
            self.holders.iter().map(|it| Holder { stack: convert(&it.stack), held: it.held, pool: it.pool });
        Refusal {
            moment: self.moment,
            attempts: self.attempts,
            was_granted: self.was_granted,
            is_from_cache: self.is_from_cache,
            memory: self.memory,
            bytes: self.bytes,
            stack,
            holding: self.holding.clone(),
            holders: holders.collect(),
            before_attach_bytes: self.before_attach_bytes,
            is_partial: self.is_partial,
            others: self.others.clone(),
        }
    }
}
