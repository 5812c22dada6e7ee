//! What bursts have seen, where the allocators' probes could not stay on.

use std::ops::Range;

use memtrace_ebpf::size_class;

use super::{Bin, Moment};

#[derive(Clone, Debug, Default)]
pub struct Sampling {
    /// The second of the watch at which the probes first came off.
    pub since: f64,
    /// In order. A long watch keeps only some, with their survivors.
    pub bursts: Vec<Burst>,
}

#[derive(Clone, Debug, Default)]
pub struct Burst {
    pub number: u32,
    pub start: Moment,
    /// The steps that it saw whole.
    pub whole_steps: Range<u64>,
    /// How much of the job's work it saw, in steps and in seconds at full speed.
    pub steps: f64,
    pub seconds: f64,
    /// The share of the growing processes that it probed.
    pub coverage: f64,
    pub sizes: size_class::Set,
    pub has_objects: bool,
}

/// A block that outlived the burst in which it was allocated.
#[derive(Clone, Copy, Debug)]
pub struct Survivor {
    pub burst: u32,
    pub address: u64,
    pub born: Moment,
    /// When it was found to be gone.
    pub died: Option<f64>,
    pub asked_bytes: u64,
    /// As the census counts it.
    pub held_bytes: u64,
    pub bin: Bin,
    /// How many of the burst's survivors it stands for.
    pub weight: f64,
    /// False if it is from the partial step at either end, which the burst's length leaves out.
    pub is_measured: bool,
}

impl Sampling {
    /// Whether the probes stayed on for so much of a watch that the bursts add nothing.
    pub fn came_late(&self, watched_seconds: f64) -> bool {
        self.since >= 0.75 * watched_seconds
    }
}

impl Burst {
    pub fn sees(&self, bin: Bin) -> bool {
        if bin.is_python() { self.has_objects } else { self.sizes.contains(bin.0) }
    }
}
