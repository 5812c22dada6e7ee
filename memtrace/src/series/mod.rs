//! What a watch has seen, as plain data. Nothing from here on needs a kernel, root or a clock.

mod floors;
mod frame;
mod history;
mod ledger;
mod roles;
mod timeline;

use std::rc::Rc;

use serde::Serialize;

pub use self::floors::{Level, Series};
pub use self::frame::{Frame, Language, Origin};
pub use self::history::{History, Tally};
pub use self::ledger::{
    Account, Counters, Gauge, Ledger, Limit, LimitSource, PYTHON_CLASSES, ProcessLedger, TypeGrowth,
};
pub use self::roles::{Role, Traits, assign_roles};
pub use self::timeline::{Moment, Sample, Timeline};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MemoryKind {
    Heap,
    Python,
    Mapping,
    Shared,
    File,
    Gpu,
    Threads,
    Descriptors,
}

/// How a stack came to be blamed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    /// It allocated blocks that are still there.
    Blocks,
    /// Its writes copied pages.
    CopyFaults,
    /// Its writes brought new pages into a mapping that grows.
    FreshFaults,
    /// It was the first to write to new pools of Python objects.
    PoolFaults,
    /// There is no stack: only the ledger shows the growth.
    Ledger,
}

pub struct Observation {
    pub timeline: Timeline,
    /// The step clock, or `None` where time stands in for it.
    pub clock: Option<String>,
    /// How long steps took, in microseconds.
    pub step_times: hdrhistogram::Histogram<u64>,
    pub seconds: f64,
    pub processes: Vec<ObservedProcess>,
    pub stacks: Vec<ObservedStack>,
    pub ledger: Ledger,
    pub quality: Quality,
    pub notes: Vec<String>,
}

impl Observation {
    pub fn has_ended(&self) -> bool {
        self.processes.iter().all(|process| process.until.is_some())
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct ObservedProcess {
    pub pid: u32,
    pub parent: u32,
    pub command: String,
    pub rank: Option<u32>,
    pub role: Role,
    #[serde(skip)]
    pub traits: Traits,
    /// When its watch began and ended, in seconds.
    #[serde(skip)]
    pub since: f64,
    #[serde(rename = "ended_after_seconds")]
    pub until: Option<f64>,
    /// The heap bytes that it has freed of blocks from before the attach, by size class.
    #[serde(skip)]
    pub old_frees: Vec<(SizeClass, Series)>,
}

pub struct ObservedStack {
    pub memory: MemoryKind,
    pub basis: Basis,
    /// Innermost first.
    pub frames: Vec<Rc<Frame>>,
    pub tracks: Vec<Track>,
}

/// The blocks of one stack in one process.
#[derive(Clone)]
pub struct Track {
    /// An index into [`Observation::processes`].
    pub process: usize,
    /// What is outstanding now, by the sizes that were asked for.
    pub outstanding: Level,
    pub history: History,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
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
}

/// Heap blocks of about one size: a quarter of an octave of glibc's chunk sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SizeClass(pub u32);

impl SizeClass {
    /// For allocators whose blocks do not tell their size. Its series counts blocks.
    pub const UNKNOWN: Self = Self(0);

    pub fn of_chunk(bytes: u64) -> Self {
        let octave = bytes.max(32).ilog2();
        Self(octave * 4 + (bytes.max(32) >> (octave - 2) & 3) as u32)
    }

    pub fn of_request(bytes: u64) -> Self {
        Self::of_chunk(bytes.saturating_add(23) & !15)
    }
}
