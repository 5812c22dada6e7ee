//! Heap blocks of about one size. The census counts by class, and a burst takes stacks only for some.

use bytemuck::{Pod, Zeroable};

pub const COUNT: usize = 256;
const SMALLEST_CHUNK: u64 = 32;

/// An eighth of an octave of glibc's chunk sizes. It is never zero.
#[inline(always)]
pub fn of_chunk(bytes: u64) -> usize {
    let bytes = bytes.max(SMALLEST_CHUNK);
    let octave = bytes.ilog2() as usize;
    ((octave - 4) * 8 + (bytes >> (octave - 3) & 7) as usize).min(COUNT - 1)
}

#[inline(always)]
pub fn of_request(bytes: u64) -> usize {
    of_chunk(bytes.saturating_add(23) & !15)
}

/// The size of the smallest chunk in a class.
pub fn least_bytes(class: usize) -> u64 {
    (8 + class as u64 % 8) << (class / 8 + 1)
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Set([u64; COUNT / 64]);

impl Set {
    pub const ALL: Self = Self([u64::MAX; _]);

    #[inline(always)]
    pub fn contains(&self, class: usize) -> bool {
        self.0[class / 64 % self.0.len()] >> (class % 64) & 1 == 1
    }

    pub fn insert(&mut self, class: usize) {
        self.0[class / 64] |= 1 << (class % 64);
    }
}
