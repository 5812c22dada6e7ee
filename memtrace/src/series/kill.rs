//! What is known of a kill by the kernel's OOM killer.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Frames, Level, Limit, MemoryKind, Moment, ObservedProcess};

const LAST_MOMENTS_SECONDS: f64 = 30.0;

/// How long the last moments before a kill are, in a watch of this length.
pub fn last_moments(watched_seconds: f64) -> f64 {
    LAST_MOMENTS_SECONDS.min(watched_seconds / 4.0)
}

/// Processes that died together are one kill. `S` stands for a stack.
#[derive(Clone, Serialize, Deserialize)]
pub struct Kill<S = Frames> {
    pub moment: Moment,
    /// The tightest, as it was last read.
    pub limit: Option<Limit>,
    /// What the processes held together then, of what the kernel cannot drop.
    pub last_read_bytes: u64,
    /// The largest first.
    pub shares: Vec<Share>,
    /// The largest first.
    pub last_blocks: Vec<LastBlocks<S>>,
    /// Made at once, since a job that goes on soon looks different.
    pub diagnosis: Diagnosis,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Share {
    pub process: ObservedProcess,
    /// Its last reading, and what it has gained since.
    pub bytes: u64,
    pub is_victim: bool,
}

/// What one stack asked for in the last moments, and had not released.
#[derive(Clone, Serialize, Deserialize)]
pub struct LastBlocks<S> {
    pub stack: S,
    pub pid: u32,
    pub memory: MemoryKind,
    pub held: Level,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// Growth that went on took the room.
    Leak,
    /// The job was level, and then asked for much at once.
    Spike,
    /// What is not part of the job took the room.
    Outside,
    #[default]
    Unknown,
}

impl Cause {
    pub const ALL: [Self; 4] = [Self::Leak, Self::Spike, Self::Outside, Self::Unknown];
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Diagnosis {
    pub cause: Cause,
    /// The job's floor just before the last moments.
    pub before_bytes: u64,
    /// Of that floor, in the later half of the watch.
    pub bytes_an_hour: f64,
    /// What the findings that need action had gained.
    pub leaked_bytes: u64,
    /// The title and the site of the largest of them.
    pub finding: Option<(String, Option<String>)>,
    /// The job's floors in equal parts of the watch.
    pub floors: Vec<u64>,
}

impl<S> Kill<S> {
    pub fn bytes(&self) -> u64 {
        self.shares.iter().fold(0, |sum, share| sum.saturating_add(share.bytes))
    }

    pub fn map_stacks<T>(&self, mut convert: impl FnMut(&S) -> T) -> Kill<T> {
        let last_blocks = self.last_blocks.iter().map(|&LastBlocks { ref stack, pid, memory, held }| {
            LastBlocks { stack: convert(stack), pid, memory, held }
        });
        Kill {
            moment: self.moment,
            limit: self.limit,
            last_read_bytes: self.last_read_bytes,
            shares: self.shares.clone(),
            last_blocks: last_blocks.collect(),
            diagnosis: self.diagnosis.clone(),
        }
    }
}
