//! The decision tree by which a probe recognises a native stack that user space has unwound before.
//!
//! The probe unwinds nothing. It only compares the stack slots where user space found return addresses.

use bytemuck::{Pod, Zeroable};

use crate::mix;

/// The most return addresses that tell stacks apart, from the innermost on.
pub const MAX_SLOTS: usize = 128;
/// The most nodes that a probe visits. A stack that lies deeper is copied every time.
pub const MAX_DEPTH: usize = 16;
pub const MAX_NODES: u32 = 1 << 15;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Node {
    /// A branch: salts the keys of its children. A leaf: the hash of its slots' values.
    pub hash: u64,
    /// The stack's number in a leaf, zero in a branch.
    pub stack: u32,
    pub slot_count: u16,
    /// How many words to read in one piece, which is cheaper than slot by slot.
    pub near_words: u16,
    /// In words above the stack pointer. A branch has one: the slot that picks its child.
    pub slots: [u16; MAX_SLOTS],
}

/// The most words that a probe reads in one piece: a per-CPU map value holds 32 KiB.
pub const NEAR_WORDS: usize = 4096;

/// The key of the tree for all stacks of this depth that end at this instruction.
#[inline(always)]
pub const fn root_key(address_space: u64, instruction: u64, depth: u64, hidden_return: u64) -> u64 {
    mix(mix(mix(mix(1, address_space), instruction), depth), hidden_return)
}
