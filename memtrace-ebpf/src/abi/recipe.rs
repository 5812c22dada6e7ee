//! What a generic probe does for one function. A recipe travels as the probe's attach cookie.

use bytemuck::{Pod, Zeroable};

/// In place of an argument's position: the function has no such argument.
pub const NO_ARGUMENT: u8 = u8::MAX;

/// Allocators of one layer call each other, so only the outermost call of a layer counts.
pub mod layer {
    pub const HEAP: u8 = 0;
    pub const GPU: u8 = 1;
    pub const PYTHON: u8 = 2;
    /// A power of two, so that the verifier can follow a remainder.
    pub const COUNT: usize = 4;
}

pub mod flag {
    /// Frees its pointer and cannot fail, so it needs no exit probe.
    pub const FREES_AT_ONCE: u16 = 1;
    /// Returns an `int` that is zero on success.
    pub const RETURNS_STATUS: u16 = 1 << 1;
    /// Marks a step.
    pub const MARKS_STEP: u16 = 1 << 2;
    /// Rounds its size up to whole pages.
    pub const WHOLE_PAGES: u16 = 1 << 3;
    /// The word before a block holds its size, as in glibc.
    pub const SIZE_HEADER: u16 = 1 << 4;
    /// In glibc, serves small requests from the thread's cache.
    pub const USES_THREAD_CACHE: u16 = 1 << 5;
    /// The entry probe sits after the function's first `push`.
    pub const AFTER_PUSH: u16 = 1 << 6;
    /// The exit probe sits on a tail call of `memset`, whose first argument will be the result.
    pub const BEFORE_MEMSET: u16 = 1 << 7;
    /// Its exit is probed on `ret` instructions.
    pub const EXITS_BY_RET: u16 = 1 << 8;
    /// Passes requests above [`LARGEST_POOLED`](super::LARGEST_POOLED) on to malloc, as pymalloc does.
    pub const POOLED_ONLY: u16 = 1 << 9;
    /// It never gets a return probe: an exception through one aborts the process.
    pub const MAY_THROW: u16 = 1 << 10;
    /// The kernel single-steps the probed instruction.
    pub const IS_STEPPED: u16 = 1 << 11;
    /// It counts only in the GPU's bursts, and is charged to them.
    pub const IN_GPU_BURSTS: u16 = 1 << 12;
    /// PyTorch's cache calls it to report. It needs no exit probe.
    pub const IS_CACHE_HOOK: u16 = 1 << 13;
    /// It takes a structure on the stack.
    pub const HAS_STACKED: u16 = 1 << 14;
}

pub const LARGEST_POOLED: u64 = 512;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Recipe {
    /// The row of the probe table, which events echo.
    pub row: u8,
    pub layer: u8,
    pub flags: u16,
    /// Positions of the arguments, from 0.
    pub size: u8,
    /// In the GPU's layer, a pointer to more that the size depends on.
    pub count: u8,
    /// The block that the call frees or resizes.
    pub old_block: u8,
    /// Where the call stores the new block's address, if it does not return it.
    pub out_pointer: u8,
}

impl Recipe {
    #[inline(always)]
    pub fn has(self, flag: u16) -> bool {
        self.flags & flag != 0
    }
}
