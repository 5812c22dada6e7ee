//! What keeps a leak alive, and the blocks from which that is found.

use std::ops::Range;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where the pointers to a leak's blocks lead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum HoldEnd {
    /// To a variable, an attribute or a thread.
    Name,
    /// Back to themselves.
    Cycle,
    /// There are none.
    Nothing,
    /// The blocks do not agree, or their trails are lost.
    #[default]
    Unknown,
    /// The time limit came first.
    OutOfTime,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Hold {
    pub end: HoldEnd,
    /// From a block outwards, with names in backticks. Where nothing holds it: the type of the lost object, if any.
    pub links: Vec<String>,
    /// The most nodes of one kind that a trail has led through, if that is a long chain.
    pub chain_length: Option<u64>,
    pub blocks_followed: usize,
    pub blocks_agreeing: usize,
}

impl Hold {
    /// Without backticks. `None` where no holder is known.
    pub fn held_by(&self) -> Option<Vec<String>> {
        let is_known = self.end != HoldEnd::Nothing && !self.links.is_empty();
        is_known.then(|| self.links.iter().map(|link| link.replace('`', "")).collect())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeadKind {
    Live,
    /// Its release may have gone unseen.
    Unchecked,
    /// A page of Python objects.
    Page,
}

/// A block in a running process. Recordings have none.
#[derive(Clone, Copy, Debug)]
pub struct Lead {
    pub address: u64,
    pub bytes: u64,
    /// In seconds.
    pub born: f64,
    pub kind: LeadKind,
}

impl Lead {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.bytes.max(1))
    }
}
