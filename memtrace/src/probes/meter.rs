//! What the probes have cost the job.

use std::sync::Arc;

use memtrace_ebpf::settings::counter;

use super::features::Features;
use super::maps::Counters;

/// A trap in a real job also disturbs its caches, which the timing loop has none of.
const CACHE_FACTOR: f64 = 1.4;
/// That, and the program's own work, do not get cheaper on a machine whose traps are cheap.
const LEAST_SURCHARGE_SECONDS: f64 = 0.55e-6;

#[derive(Clone)]
pub struct Meter {
    pub counters: Arc<Counters>,
    pub features: Features,
    pub(super) first_counter: u32,
}

impl Meter {
    /// The probes of the GPU's bursts have an account of their own.
    pub fn of_gpu_bursts(self) -> Self {
        Self { first_counter: counter::OF_GPU_BURSTS, ..self }
    }

    /// In seconds, summed over all threads.
    pub fn spent(&self) -> f64 {
        let count = |counter: u32| self.counters.get(self.first_counter + counter) as f64;
        let price = |timed: f64| (CACHE_FACTOR * timed).max(timed + LEAST_SURCHARGE_SECONDS);
        count(counter::TRAPS) * price(self.features.trap_seconds)
            + count(counter::STEPPED_TRAPS) * price(self.features.stepped_trap_seconds)
            + count(counter::STACK_NANOSECONDS) * CACHE_FACTOR * 1e-9
    }
}
