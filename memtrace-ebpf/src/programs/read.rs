//! Reads that cannot fault: memory that is not there reads as zeroes.

use aya_ebpf::helpers::generated::{bpf_probe_read_kernel, bpf_probe_read_user};

/// Copies `bytes` bytes of the target's memory, and says whether they were all there.
///
/// # Safety
/// `to` must have room for them.
#[inline(always)]
pub unsafe fn user_bytes(to: *mut u8, bytes: u32, address: u64) -> bool {
    // SAFETY: the helper checks the source, and the caller the destination.
    unsafe { bpf_probe_read_user(to.cast(), bytes, address as *const _) == 0 }
}

#[inline(always)]
pub fn user_word(address: u64) -> u64 {
    let mut word = 0u64;
    // SAFETY: `word` has eight bytes.
    unsafe { user_bytes((&raw mut word).cast(), 8, address) };
    word
}

#[inline(always)]
pub fn kernel_word(address: u64) -> u64 {
    let mut word = 0u64;
    // SAFETY: the helper checks the source, and `word` has eight bytes.
    unsafe { bpf_probe_read_kernel((&raw mut word).cast(), 8, address as *const _) };
    word
}

/// Hides what the compiler knows of a value, so that it keeps a bounds check that the verifier needs.
#[inline(always)]
pub fn opaque(value: u64) -> u64 {
    // SAFETY: a read of a local.
    unsafe { core::ptr::read_volatile(&raw const value) }
}
