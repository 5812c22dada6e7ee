//! Estimates by how much the probes slowed the job.

use std::ops::Add;

use memtrace_ebpf::settings::counter;

use super::Engine;
use super::traced::Traced;
use crate::probes::links::Exits;

/// Sums over processes, each weighted by its traps, so that idle helpers do not dilute a busy rank.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    traps: f64,
    trap_share: f64,
    traps_a_second: f64,
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            traps: self.traps + other.traps,
            trap_share: self.trap_share + other.trap_share,
            traps_a_second: self.traps_a_second + other.traps_a_second,
        }
    }
}

impl Engine {
    pub(super) fn cost_of(&self, process: &Traced, now: f64) -> Cost {
        let features = self.kernel.features;
        let trap_seconds = match process.image.exits {
            Exits::ReturnProbes => features.trap_seconds,
            // One trap in three is on a `ret`.
            Exits::RetInstructions => (2.0 * features.trap_seconds + features.stepped_trap_seconds) / 3.0,
        };
        let watched = now - self.processes[process.index()].0.since;
        let traps = process.traps as f64;
        let rate = traps / watched.max(process.cpu_seconds - process.cpu_seconds_before).max(1e-3);
        Cost { traps, trap_share: traps * rate * trap_seconds, traps_a_second: traps * rate }
    }

    pub(super) fn estimate_overhead(&self, now: f64) -> f64 {
        let cost =
            self.running.values().fold(self.past_cost, |sum, process| sum + self.cost_of(process, now));
        let traps = cost.traps.max(1.0);
        let stack_seconds_a_trap = self.kernel.counters.get(counter::STACK_NANOSECONDS) as f64 * 1e-9 / traps;
        let share = ((cost.trap_share + cost.traps_a_second * stack_seconds_a_trap) / traps).min(0.95);
        share / (1.0 - share)
    }
}
