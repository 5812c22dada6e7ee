//! Foresees what glibc's `malloc` will return, which saves the return probe: the dearest of a block's three traps.
//!
//! A small request is served from the head of a list that belongs to the thread (the tcache). Its layout is
//! private to glibc, so a thread's forecasts are checked against real results before and while they are used.

use bytemuck::Zeroable;
use memtrace_ebpf::settings::counter;

use crate::{read, ring};

const BINS: u64 = 64;
const CHECKS_BEFORE_USE: u32 = 64;
const CHECK_EVERY: u32 = 127;

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub struct ThreadCache {
    /// Where the lists' heads lie in the cache; zero while unknown.
    heads_offset: u32,
    forecasts: u32,
    confirmed: u32,
    was_wrong: u32,
}

impl ThreadCache {
    /// The block that `malloc(size)` will return, or zero. `variable` is the thread's pointer to its cache.
    #[inline(always)]
    pub fn forecast(&mut self, variable: u64, size: u64) -> u64 {
        let bin = size.saturating_sub(9) / 16;
        if bin >= BINS || self.was_wrong != 0 {
            return 0;
        }
        let cache = read::user_word(variable);
        if cache == 0 {
            return 0;
        }
        if self.heads_offset == 0 {
            // The cache is itself a chunk, and its size tells the layout.
            self.heads_offset = match read::user_word(cache.wrapping_sub(8)) & !0xf {
                0x250 => 64,  // glibc 2.26 to 2.29
                0x290 => 128, // 2.30 to 2.41
                0x300 => 152, // 2.42
                _ => return 0,
            };
        }
        read::user_word(cache.wrapping_add(u64::from(self.heads_offset) + bin * 8))
    }

    /// Whether the next forecast may stand without a look at the real result.
    #[inline(always)]
    pub fn is_trusted(&mut self) -> bool {
        self.forecasts = self.forecasts.wrapping_add(1);
        self.confirmed >= CHECKS_BEFORE_USE && !self.forecasts.is_multiple_of(CHECK_EVERY)
    }

    #[inline(always)]
    pub fn check(&mut self, forecast: u64, result: u64) {
        if forecast == result {
            self.confirmed = self.confirmed.saturating_add(1);
            return;
        }
        self.was_wrong = 1;
        if self.confirmed >= CHECKS_BEFORE_USE {
            ring::count(counter::LOST_EVENTS, CHECK_EVERY.into());
        }
    }
}
