//! What a watch has seen, as plain data. Nothing from here on needs a kernel, root or a clock.

mod bins;
mod floors;
mod frame;
mod gpu;
mod history;
mod hold;
mod kill;
mod ledger;
mod rhythm;
mod roles;
mod sampling;
mod timeline;
mod window;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::bins::{Bin, Bins, PYTHON_CLASSES};
pub use self::floors::{Change, Level, Series};
pub use self::frame::{Frame, Frames, Language, Origin, base_name};
pub use self::gpu::{
    Cache, Card, Device, DeviceUse, GpuBurst, GpuSampling, Gpus, Holder, Holding, Pool, Refusal, Totals,
};
pub use self::history::{History, Tally};
pub use self::hold::{Hold, HoldEnd, Lead, LeadKind};
pub use self::kill::{Cause, Diagnosis, Kill, LastBlocks, Share, last_moments};
pub use self::ledger::{
    Account, Baseline, Counters, Gauge, Ledger, Limit, LimitSource, ProcessLedger, TypeGrowth,
};
pub use self::rhythm::Rhythm;
pub use self::roles::{Role, Traits, assign_roles};
pub use self::sampling::{Burst, Sampling, Survivor};
pub use self::timeline::{Moment, Sample, Timeline, shutdown_start};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum MemoryKind {
    Heap,
    Python,
    Mapping,
    Shared,
    File,
    Gpu,
    Pinned,
    Threads,
    Descriptors,
}

impl MemoryKind {
    pub fn is_from_cuda(self) -> bool {
        matches!(self, Self::Gpu | Self::Pinned)
    }
}

/// Blocks that can take each other's place in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Sort {
    pub memory: MemoryKind,
    pub pool: Option<Pool>,
    /// `FOREIGN` where a release does not tell the size.
    pub bin: Bin,
}

/// How a stack came to be blamed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    /// It allocated blocks that are still there.
    Blocks,
    /// Blocks that it allocated in bursts are still there, and the census shows such blocks to grow.
    Survivors,
    /// Its writes copied pages.
    CopyFaults,
    /// Its writes brought new pages into a mapping that grows.
    FreshFaults,
    /// It was the first to write to new pools of Python objects.
    PoolFaults,
    /// There is no stack: only the ledger shows the growth.
    Ledger,
}

#[derive(Clone, Default)]
pub struct Observation {
    /// Where a monitor has found it.
    pub job: Option<Job>,
    /// When the watch began, in seconds since 1970.
    pub started_at: u64,
    /// False for a look at a watch that goes on, or that was killed.
    pub is_finished: bool,
    /// Where a part of a watch begins. All else counts from here.
    pub origin: Moment,
    pub timeline: Timeline,
    /// The step clock, or `None` where time stands in for it.
    pub clock: Option<String>,
    /// Its regex, symbol or period.
    pub clock_setting: String,
    /// How long steps took, in microseconds, and how many did.
    pub step_times: Vec<(u64, u64)>,
    pub seconds: f64,
    pub processes: Vec<ObservedProcess>,
    pub stacks: Vec<ObservedStack>,
    pub ledger: Ledger,
    /// `None` if the allocators' probes stayed on.
    pub sampling: Option<Sampling>,
    pub gpus: Gpus,
    pub kills: Vec<Kill>,
    pub quality: Quality,
    pub notes: Vec<String>,
    pub events: Vec<Event>,
}

/// What a monitor calls a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Job {
    /// Slurm's job id, a pod's UID, or else the PID of its first process or of its ranks' parent.
    pub id: String,
    /// The owner's name, or the number where it has none.
    pub user: String,
    pub uid: u32,
    pub namespace: Option<String>,
    pub pod: Option<String>,
    pub container: Option<String>,
}

/// What was said while the watch went on.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Event {
    pub step: u64,
    pub seconds: f64,
    /// `opened` or `withdrawn`.
    pub kind: String,
    pub text: String,
}

impl Observation {
    pub fn has_ended(&self) -> bool {
        self.processes.iter().all(|process| process.until.is_some())
    }
}

/// A hash of the boot's id, and the clock ticks from that boot to a process's start.
pub type Birth = (u64, u64);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ObservedProcess {
    pub pid: u32,
    pub parent: u32,
    /// Tells it from every other process that has had its PID.
    #[serde(default)]
    pub birth: Birth,
    pub command: String,
    pub rank: Option<u32>,
    pub role: Role,
    pub traits: Traits,
    /// When its watch began and ended, in seconds.
    pub since: f64,
    pub until: Option<f64>,
    /// The bytes that it has freed of blocks from before the attach. `FOREIGN` counts blocks.
    pub old_frees: Vec<(Sort, Series)>,
}

#[derive(Clone)]
pub struct ObservedStack {
    /// It stays the same throughout a watch, whose stacks are in this order.
    pub id: u32,
    pub memory: MemoryKind,
    pub basis: Basis,
    /// For GPU memory, where it is known.
    pub device: Option<Device>,
    pub pool: Option<Pool>,
    pub frames: Frames,
    pub tracks: Vec<Track>,
    /// Of the leak of which it is a part, once that has been looked for.
    pub hold: Option<Hold>,
}

/// The blocks of one stack in one process.
#[derive(Clone, Default)]
pub struct Track {
    /// An index into [`Observation::processes`].
    pub process: usize,
    /// What is outstanding now, by the sizes that were asked for.
    pub outstanding: Level,
    pub history: History,
    pub survivors: Vec<Survivor>,
    pub leads: Vec<Lead>,
}

impl Track {
    /// `now` is the second up to which those that are still there have lasted.
    pub fn of_survivors(process: usize, survivors: Vec<Survivor>, now: f64) -> Self {
        let (mut history, mut outstanding) = (History::default(), Level::default());
        for survivor in &survivors {
            let lifetime = survivor.died.unwrap_or(now) - survivor.born.seconds;
            history.count_block(survivor.asked_bytes, (lifetime * 1e3) as u64);
            if survivor.died.is_none() {
                outstanding = outstanding + Level::block(survivor.asked_bytes);
            }
        }
        Self { process, outstanding, history, survivors, leads: Vec::new() }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Quality {
    pub lost_events: u64,
    /// Of `stacks_taken`, those that do not reach their thread's first frame.
    pub incomplete_stacks: u64,
    /// The share by which the job was slowed: 1.0 is half speed.
    pub estimated_overhead: f64,
    /// One for each allocation, mapping and step marker that got a stack.
    pub stacks_taken: u64,
    /// Copies that found no room because too many new stacks came at once. Such a call goes to the one
    /// known stack with its caller and depth, or else counts without native frames.
    pub stacks_skipped: u64,
    pub first_step_after_seconds: Option<f64>,
    /// The most by which the job was to be slowed, like `estimated_overhead`.
    pub budget: Option<f64>,
    /// The share of the steps in which allocations were traced.
    pub probed_share: f64,
    pub bursts: u32,
    /// The same for tensors and async blocks on a GPU, as a share of the time.
    pub gpu_probed_share: f64,
    pub gpu_bursts: u32,
}
