//! What the probes have cost the job.

use std::sync::Arc;

use memtrace_ebpf::settings::counter;

use super::features::Features;
use super::kernel::Counters;

/// A trap in a real job also disturbs its caches, which the timing loop has none of.
const CACHE_FACTOR: f64 = 1.4;

#[derive(Clone)]
pub struct Meter {
    pub counters: Arc<Counters>,
    pub features: Features,
}

impl Meter {
    /// In seconds, summed over all threads.
    pub fn spent(&self) -> f64 {
        let count = |counter| self.counters.get(counter) as f64;
        let traps = count(counter::TRAPS) * self.features.trap_seconds
            + count(counter::STEPPED_TRAPS) * self.features.stepped_trap_seconds;
        CACHE_FACTOR * (traps + count(counter::STACK_NANOSECONDS) * 1e-9)
    }
}
