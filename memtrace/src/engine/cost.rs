//! What the watch has cost the job, the traps that no probe counts included.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Engine;
use crate::probes::meter::Meter;
use crate::target::{Pid, Target};

/// A fork inherits its parent's breakpoints, and pays for them unseen. The busiest jobs lose this share.
const STRAY_SHARE: f64 = 0.85;
/// Putting probes on and taking them off holds a process's mmap lock for about this long.
pub const SWITCHING_SECONDS: f64 = 0.002;

pub struct Cost {
    pub meter: Meter,
    /// What the meter cannot see.
    unmetered: f64,
    /// The children that were there before their parents' probes came on.
    elders: FxHashSet<Pid>,
    /// Forks under their parents' probes, with their CPU time so far.
    strays: FxHashMap<Pid, (Target, f64)>,
    /// Of the processes that have ended.
    pub past_cpu_seconds: f64,
    pub cores: usize,
    /// In an earlier watch: the share of the job's time that it took, and its seconds.
    pub earlier: (f64, f64),
    pub earlier_losses: u64,
}

impl Cost {
    pub fn new(meter: Meter) -> Self {
        Self {
            meter,
            unmetered: 0.0,
            elders: Default::default(),
            strays: Default::default(),
            past_cpu_seconds: 0.0,
            earlier: (0.0, 0.0),
            earlier_losses: 0,
            cores: std::thread::available_parallelism().map_or(1, usize::from),
        }
    }

    pub fn spent(&self) -> f64 {
        self.meter.spent() + self.unmetered
    }

    /// The meter's reading when `spent` has been spent.
    pub fn metered(&self, spent: f64) -> f64 {
        spent - self.unmetered
    }

    pub fn switch_on(&mut self, target: &Target) {
        self.unmetered += SWITCHING_SECONDS;
        self.elders.extend(target.children());
    }

    pub fn switch_off(&mut self) {
        self.elders.clear();
        self.strays.clear();
    }
}

impl Engine {
    pub(super) fn charge_strays(&mut self) {
        let (cost, switchboard) = (&mut self.cost, &self.switchboard);
        for parent in self.running.values_mut() {
            if std::mem::take(&mut parent.has_forked) && switchboard.has(parent.target.pid) {
                let new = parent.target.children().into_iter().filter(|child| !cost.elders.contains(child));
                for child in new.filter_map(|child| Target::open(child).ok()) {
                    cost.strays.entry(child.pid).or_insert((child, 0.0));
                }
            }
        }
        cost.strays.retain(|pid, (child, before)| {
            let cpu_seconds = child.cpu_seconds().filter(|_| child.is_fork() && !switchboard.has(*pid));
            cost.unmetered +=
                cpu_seconds.map_or(0.0, |now| STRAY_SHARE * (now - std::mem::replace(before, now)));
            cpu_seconds.is_some()
        });
    }

    /// Threads and ranks pay side by side, so the cost is set against their time together.
    pub(super) fn estimate_overhead(&self, now: f64) -> f64 {
        let running = self.running.values().map(|process| process.cpu_seconds - process.cpu_seconds_before);
        let (earlier_share, earlier_seconds) = self.cost.earlier;
        let watched = (now - earlier_seconds).max(1e-3);
        let seconds = (self.cost.past_cpu_seconds + running.sum::<f64>()).max(watched);
        let lost = self.cost.spent() / seconds * watched + self.gpu.bursts.cost;
        let share = ((lost + earlier_share * earlier_seconds) / (watched + earlier_seconds)).min(0.9);
        share / (1.0 - share)
    }
}
