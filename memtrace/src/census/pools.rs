//! Recognises the pools of pymalloc, CPython's allocator of small objects, by their headers alone.

use std::ops::Range;

use crate::series::PYTHON_CLASSES;

const HEADER_BYTES: u64 = 48;
/// Up to CPython 3.9, and from 3.10 on.
pub const POOL_BYTES: [u64; 2] = [4 << 10, 16 << 10];

pub struct Pool {
    pub address: u64,
    pub bytes: u64,
    pub class: usize,
    pub first_free: u64,
    live_blocks: u64,
    /// Blocks from here on have never been handed out.
    virgin_offset: u64,
}

impl Pool {
    pub fn parse(address: u64, head: &[u64; 6]) -> Option<Self> {
        let class = (head[4] >> 32) as usize;
        let (virgin_offset, last_offset) = (head[5] & 0xffff_ffff, head[5] >> 32);
        let bytes = last_offset + Self::block_bytes(class);
        let pool = Self {
            address,
            bytes,
            class,
            first_free: head[1],
            live_blocks: head[0] & 0xffff_ffff,
            virgin_offset,
        };
        let is_pool = class < PYTHON_CLASSES
            && POOL_BYTES.contains(&bytes)
            && address.is_multiple_of(bytes)
            && (HEADER_BYTES..=bytes).contains(&virgin_offset)
            && pool.live_bytes() <= virgin_offset;
        is_pool.then_some(pool)
    }

    pub fn block_bytes(class: usize) -> u64 {
        (class as u64 + 1) * 16
    }

    pub fn live_bytes(&self) -> u64 {
        self.live_blocks * Self::block_bytes(self.class)
    }

    /// The addresses of the blocks that are live or on the free list.
    pub fn used(&self) -> Range<u64> {
        self.address + HEADER_BYTES..self.address + self.virgin_offset
    }
}
