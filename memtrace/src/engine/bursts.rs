//! Carries out the governor's decisions: puts the allocators' probes on and off, and books each burst.

use std::collections::BTreeMap;
use std::time::Instant;

use memtrace_ebpf::settings::Sampling;
use memtrace_ebpf::size_class;

use super::Engine;
use super::traced::Traced;
use crate::blocks::Survivors;
use crate::governor::{Governor, Now, Phase};
use crate::probes::switchboard::Group;
use crate::series::{Bin, Burst, Rhythm};
use crate::target::Pid;

/// More processes than this take turns.
const MOST_AT_ONCE: usize = 4;
/// Above this, following every block would take too much of memtrace's own memory.
const MOST_LIVE_BLOCKS: usize = 2_000_000;

/// The running burst.
pub struct Open {
    record: Burst,
    pids: Vec<Pid>,
    began: Now,
    lost_events: u64,
    /// The step at each of its ticks.
    pub ticks: Vec<u64>,
}

#[derive(Default)]
pub struct Bursts {
    /// `None` where every probe is to stay on.
    pub governor: Option<Governor>,
    /// When the probes first came off, and the share of the steps until then.
    pub since: Option<Now>,
    pub open: Option<Open>,
    pub survivors: Survivors,
    /// What bursts have seen in all, in steps and in seconds.
    pub seen: (f64, f64),
    pub is_muted: bool,
    /// The processes in which something grows that a burst can catch.
    growing: Vec<Pid>,
    rhythm: Option<Rhythm>,
    switches: u64,
    ticks: u64,
}

impl Bursts {
    pub fn new(budget: Option<f64>) -> Self {
        Self { governor: budget.map(Governor::new), ..Self::default() }
    }

    pub fn phase(&self) -> Phase {
        self.governor.as_ref().map_or(Phase::Continuous, Governor::phase)
    }

    /// Whether the next few milliseconds may bring a decision.
    pub fn is_urgent(&self) -> bool {
        let is_aiming = self.rhythm.is_some() && self.governor.as_ref().is_some_and(Governor::has_credit);
        self.open.is_some() || is_aiming
    }

    pub fn sampling_of(&self, pid: Pid) -> Sampling {
        let open = self.open.as_ref().filter(|open| self.phase() == Phase::Burst && open.pids.contains(&pid));
        Sampling {
            burst: self.switches,
            is_selective: self.since.is_some().into(),
            wants_objects: open.is_some_and(|open| open.record.has_objects).into(),
            is_muted: self.is_muted.into(),
            sizes: open.map(|open| open.record.sizes).unwrap_or_default(),
        }
    }
}

impl Engine {
    /// `is_current` says whether all events so far have been handled.
    pub(super) fn govern(&mut self, is_current: bool) {
        let clock = &self.steps.clock;
        let Some(governor) = &mut self.bursts.governor else { return };
        let now = Now {
            seconds: self.steps.now(),
            spent: self.cost.spent(),
            step: clock.steps(),
            ticks: self.bursts.ticks,
        };
        let before = governor.phase();
        let live_blocks = self.running.values().map(|process| process.blocks.live_count()).sum::<usize>();
        let is_overwhelmed =
            before == Phase::Continuous && (self.quality.lost_events > 0 || live_blocks > MOST_LIVE_BLOCKS);
        let is_cut_short = self.switchboard.has_tripped() || is_overwhelmed;
        let is_wanted = is_current && !self.bursts.growing.is_empty() && !self.switchboard.is_closing();
        governor.advance(now, is_wanted && !is_cut_short, self.bursts.rhythm.as_ref());
        if is_cut_short {
            governor.interrupt();
        }
        self.switchboard.set_limit(self.cost.metered(governor.limit()));
        let (phase, must_mute) = (governor.phase(), governor.must_mute());
        match (before, phase) {
            (Phase::Continuous, Phase::Idle) => self.leave_to_bursts(now, is_overwhelmed),
            (Phase::Idle, Phase::Burst) => self.begin_burst(now),
            (Phase::Burst, Phase::Tail) => self.begin_tail(now),
            (Phase::Burst | Phase::Tail, Phase::Idle) => self.end_burst(!is_cut_short),
            _ => {}
        }
        if std::mem::replace(&mut self.bursts.is_muted, must_mute) != must_mute {
            self.publish_to(self.running.keys().copied().collect());
        }
    }

    fn publish_to(&mut self, pids: Vec<Pid>) {
        pids.into_iter().for_each(|pid| self.publish_settings(pid));
    }

    fn switch_off(&mut self, pids: Vec<Pid>) {
        self.switchboard.close_later(self.switchboard.take(|_, _| true));
        self.cost.switch_off();
        self.bursts.switches += 1;
        self.publish_to(pids);
    }

    fn leave_to_bursts(&mut self, now: Now, is_overwhelmed: bool) {
        log::debug!("probes come off: {now:?}");
        self.bursts.since = Some(now);
        self.switch_off(self.running.keys().copied().collect());
        self.running.values_mut().for_each(|process| process.blocks.leave_to_bursts(&mut self.tracks));
        if is_overwhelmed {
            self.note(
                "there were too many blocks or events to follow each one, so memtrace went on in bursts."
                    .into(),
            );
        }
    }

    /// The growing bins whose allocator can be probed.
    fn suspects<'a>(&'a self, process: &'a Traced) -> impl Iterator<Item = Bin> {
        let image = &process.image;
        let has_rival =
            image.unwinder.modules().iter().any(|module| self.catalogue.has_rival_heap(module.id));
        image.suspicions.trend.growing().filter(move |bin| match bin {
            &Bin::FOREIGN => has_rival,
            bin => !bin.is_python() || image.pool_probes.is_some(),
        })
    }

    /// Works out, after a round or a burst, whom to probe and when.
    pub(super) fn aim(&mut self) {
        let growing = self.running.values().filter(|process| self.suspects(process).next().is_some());
        let mut growing: Vec<&Traced> = growing.collect();
        growing.sort_by_key(|process| process.ticker);
        let speeds =
            growing.iter().filter_map(|process| Some((*process, process.image.suspicions.trend.fastest()?)));
        let fastest = speeds.clone().map(|(_, (_, speed))| speed).fold(0.0, f64::max);
        // Other ranks run ahead of the clock or behind it, so the lowest that leaks shows the phase.
        let rhythm = speeds.into_iter().find(|(_, (_, speed))| *speed >= fastest / 2.0).and_then(
            |(process, (bin, _))| {
                let mut catches = BTreeMap::new();
                for (owner, survivor) in self.bursts.survivors.iter() {
                    if (owner.process as usize, survivor.bin, survivor.died) == (process.index(), bin, None) {
                        *catches.entry(survivor.born.step).or_default() +=
                            survivor.held_bytes as f64 * survivor.weight;
                    }
                }
                process.image.suspicions.trend.rhythm(bin, &catches.into_iter().collect::<Vec<_>>())
            },
        );
        self.bursts.growing = growing.iter().map(|process| process.target.pid).collect();
        self.bursts.rhythm = rhythm;
    }

    fn begin_burst(&mut self, now: Now) {
        let growing = &self.bursts.growing;
        let turn = growing.iter().cycle().skip(self.quality.bursts as usize * MOST_AT_ONCE % growing.len());
        let pids: Vec<Pid> = turn.take(growing.len().min(MOST_AT_ONCE)).copied().collect();
        let coverage = pids.len() as f64 / growing.len() as f64;
        let mut record =
            Burst { number: self.quality.bursts, start: self.timeline.now(), coverage, ..Burst::default() };
        for bin in
            pids.iter().filter_map(|pid| self.running.get(pid)).flat_map(|process| self.suspects(process))
        {
            match bin {
                Bin::FOREIGN => record.sizes = size_class::Set::ALL,
                _ if bin.is_python() => record.has_objects = true,
                // An aligned block's chunk can be a little larger than its request implies.
                _ => [bin.0 - 1, bin.0].into_iter().for_each(|class| record.sizes.insert(class)),
            }
        }
        let has_objects = record.has_objects;
        let lost_events = self.quality.lost_events;
        self.bursts.open =
            Some(Open { record, pids: pids.clone(), began: now, lost_events, ticks: Vec::new() });
        self.quality.bursts += 1;
        self.bursts.switches += 1;
        for pid in &pids {
            let Some(process) = self.running.get(pid) else { continue };
            self.cost.switch_on(&process.target);
            if let Err(error) = process.probe_allocators(
                has_objects,
                &self.catalogue,
                &mut self.kernel.attacher,
                &self.switchboard,
            ) && !process.target.has_ended()
            {
                self.note(format!("a burst could not probe process {pid}: {error}."));
                self.bursts.governor.iter_mut().for_each(Governor::interrupt);
                return self.end_burst(false);
            }
        }
        // Only now do allocations count, since links open one by one.
        self.publish_to(pids);
        let seconds = self.steps.now();
        self.bursts
            .open
            .iter_mut()
            .for_each(|open| (open.began.seconds, open.record.start.seconds) = (seconds, seconds));
    }

    /// Ticks that were on their way while the probes went on do not count.
    pub(super) fn tick_in_burst(&mut self, step: u64, seconds: f64) {
        let phase = self.bursts.phase();
        if let Some(open) = self.bursts.open.as_mut().filter(|open| seconds > open.began.seconds) {
            self.bursts.ticks += 1;
            open.ticks.extend((phase == Phase::Burst).then_some(step));
        }
    }

    fn begin_tail(&mut self, now: Now) {
        let usual_step = self.steps.clock.usual_step_seconds();
        let Some(Open { record, began, ticks, pids, .. }) = &mut self.bursts.open else { return };
        let lasted = now.seconds - began.seconds;
        let at_full_speed = (lasted - (now.spent - began.spent) / pids.len() as f64).max(lasted / 8.0);
        (record.steps, record.seconds) = (at_full_speed / usual_step, at_full_speed);
        if let [first, .., last] = ticks[..] {
            record.whole_steps = first..last;
            (record.steps, record.seconds) = ((last - first) as f64, (last - first) as f64 * usual_step);
        }
        let pids = pids.clone();
        self.publish_to(pids);
        self.switchboard.close_later(self.switchboard.take(|_, group| group == Group::Allocations));
    }

    /// A burst that may have missed a release is not booked.
    pub(super) fn end_burst(&mut self, is_whole: bool) {
        let Some(Open { record, pids, lost_events, ticks, began }) = self.bursts.open.take() else { return };
        self.count_losses();
        log::debug!(
            "burst of {pids:?} cost {:.3} s, {:?}: {record:?}",
            self.cost.spent() - began.spent,
            self.bursts.rhythm
        );
        if is_whole && lost_events == self.quality.lost_events {
            self.bursts.seen = (self.bursts.seen.0 + record.steps, self.bursts.seen.1 + record.seconds);
            let counts = |seen: u64| ticks.len() < 2 || (1..ticks.len() as u64).contains(&seen);
            let memories = Traced::memories(&self.running);
            self.bursts.survivors.end_burst(record, counts, |process| memories.get(&process).copied());
        } else {
            self.bursts.survivors.discard_burst();
        }
        self.switch_off(pids);
        self.aim();
    }

    pub(super) fn look_at_survivors(&mut self, deadline: Option<Instant>) {
        let memories = Traced::memories(&self.running);
        self.bursts.survivors.look(self.steps.now(), deadline, |process| memories.get(&process).copied());
    }

    pub(super) fn probed_share(&self, by_steps: bool, seconds: f64) -> f64 {
        let Some(since) = self.bursts.since else { return 1.0 };
        let (probed, all) = match by_steps {
            true => (since.step as f64 + self.bursts.seen.0, self.steps.clock.steps() as f64),
            false => (since.seconds + self.bursts.seen.1, seconds),
        };
        (probed / all.max(1e-3)).min(1.0)
    }
}
