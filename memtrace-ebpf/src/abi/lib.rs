//! The types that memtrace's kernel programs and its user space exchange.
//!
//! This is memtrace's private wire format, not an API: it changes with the embedded object.

#![no_std]
#![doc(hidden)]

pub mod event;
pub mod recipe;
pub mod settings;
pub mod size_class;
pub mod stack_tree;

/// The size of a page on x86-64.
pub const PAGE: u64 = 4096;

/// Folds `value` into a running hash. Both sides must get the same keys from the same stack.
#[inline(always)]
pub const fn mix(hash: u64, value: u64) -> u64 {
    (hash.rotate_left(23) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
