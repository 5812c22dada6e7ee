//! What bursts have seen, where the allocators' probes could not stay on.

use std::ops::Range;

use memtrace_ebpf::size_class;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Bin, Moment};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sampling {
    /// The second of the watch at which the probes first came off.
    pub since: f64,
    /// In order. A long watch keeps only some, with their survivors.
    pub bursts: Vec<Burst>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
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
    #[serde(serialize_with = "write_set", deserialize_with = "read_set")]
    pub sizes: size_class::Set,
    pub has_objects: bool,
}

/// A block that outlived the burst in which it was allocated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Survivor {
    pub burst: u32,
    /// On a GPU. Zero on the host, where a census shows whether blocks are still there.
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

type SetWords = [u64; size_class::COUNT / 64];

fn write_set<S: Serializer>(set: &size_class::Set, to: S) -> Result<S::Ok, S::Error> {
    bytemuck::cast::<_, SetWords>(*set).serialize(to)
}

fn read_set<'de, D: Deserializer<'de>>(from: D) -> Result<size_class::Set, D::Error> {
    SetWords::deserialize(from).map(bytemuck::cast)
}
