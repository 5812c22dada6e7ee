//! The way out to user space: the ring of events and the counters.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::macros::map;
use aya_ebpf::maps::ring_buf::RingBufBytes;
use aya_ebpf::maps::{PerCpuArray, RingBuf};
use memtrace_ebpf::event::RING_BYTES;
use memtrace_ebpf::settings::counter;

use crate::thread;

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

#[map]
static COUNTERS: PerCpuArray<u64> = PerCpuArray::with_max_entries(counter::COUNT * counter::ACCOUNTS, 0);

/// User space polls, because a wake-up would cost the target an interrupt.
pub const QUIETLY: u64 = BPF_RB_NO_WAKEUP as u64;
/// A new stack is copied again and again until user space has seen it, so that is worth a wake-up.
pub const AT_ONCE: u64 = BPF_RB_FORCE_WAKEUP as u64;

#[inline(always)]
pub fn count(counter: u32, amount: u64) {
    let account = if kernel!(has_accounts) == 0 { 0 } else { thread::current_account() };
    if let Some(total) = COUNTERS.get_ptr_mut(account.wrapping_mul(counter::COUNT).wrapping_add(counter)) {
        // SAFETY: the map's value lives as long as the program.
        unsafe { *total = (*total).wrapping_add(amount) };
    }
}

#[inline(always)]
pub fn send<T: 'static>(event: T) {
    match EVENTS.reserve::<T>(0) {
        Some(mut entry) => {
            entry.write(event);
            entry.submit(QUIETLY);
        }
        None => count(counter::LOST_EVENTS, 1),
    }
}

/// Room for a record that must not be lost. The verifier must know `bytes` as a constant.
#[inline(always)]
pub fn reserve(bytes: usize) -> Option<RingBufBytes<'static>> {
    let record = EVENTS.reserve_bytes(bytes, 0);
    if record.is_none() {
        count(counter::LOST_EVENTS, 1);
    }
    record
}

/// Room for a stack. Stacks may fill only a part of the ring, so that they never crowd out a free.
/// The first of its kind may fill more than a likely repeat.
#[inline(always)]
pub fn reserve_spare(bytes: usize, is_first: bool) -> Option<RingBufBytes<'static>> {
    let eighths = if is_first { 5 } else { 3 };
    if EVENTS.query(BPF_RB_AVAIL_DATA as u64) > u64::from(RING_BYTES / 8 * eighths) {
        return None;
    }
    EVENTS.reserve_bytes(bytes, 0)
}
