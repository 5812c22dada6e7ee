//! Carries out the governor's decisions: puts the allocators' probes on and off, and books each burst.

use std::time::Instant;

use memtrace_ebpf::settings::Sampling;

use super::Engine;
use super::traced::Traced;
use crate::blocks::Survivors;
use crate::governor::{Aim, Governor, Now, Phase};
use crate::probes::switchboard::Group;
use crate::series::Burst;
use crate::target::Pid;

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
    pub growing: Vec<Pid>,
    pub aim: Aim,
    switches: u64,
    ticks: u64,
}

impl Bursts {
    pub fn new(budget: Option<f64>) -> Self {
        Self { governor: budget.map(Governor::new), ..Self::default() }
    }

    /// The first seconds with every probe on are worth nothing to a watch of days.
    pub fn begin_idle(&mut self, seconds: f64) {
        if let Some(governor) = &mut self.governor {
            governor.rest_from(seconds);
            self.since = Some(Now::default());
        }
    }

    pub fn phase(&self) -> Phase {
        self.governor.as_ref().map_or(Phase::Continuous, Governor::phase)
    }

    /// Whether the next few milliseconds may bring a decision.
    pub fn is_urgent(&self) -> bool {
        let is_aiming = self.aim.rhythm.is_some() && self.governor.as_ref().is_some_and(Governor::has_credit);
        self.open.is_some() || is_aiming
    }

    pub fn sampling_of(&self, pid: Pid, gpu_burst: u64) -> Sampling {
        let open = self.open.as_ref().filter(|open| self.phase() == Phase::Burst && open.pids.contains(&pid));
        Sampling {
            burst: self.switches,
            is_selective: self.since.is_some().into(),
            wants_objects: open.is_some_and(|open| open.record.has_objects).into(),
            is_muted: self.is_muted.into(),
            sizes: open.map(|open| open.record.sizes).unwrap_or_default(),
            gpu_burst,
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
            is_closing: self.switchboard.is_closing(),
        };
        let before = governor.phase();
        let live_blocks = self.running.values().map(|process| process.blocks.live_count()).sum::<usize>();
        let is_overwhelmed =
            before == Phase::Continuous && (self.quality.lost_events > 0 || live_blocks > MOST_LIVE_BLOCKS);
        let is_cut_short = self.switchboard.has_tripped() || is_overwhelmed;
        let is_wanted = is_current && !self.bursts.growing.is_empty();
        governor.advance(now, is_wanted && !is_cut_short, &self.bursts.aim);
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
            self.publish_to_all();
        }
    }

    pub(super) fn publish_to_all(&mut self) {
        self.publish_to(self.running.keys().copied().collect());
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

    fn begin_burst(&mut self, now: Now) {
        let (pids, record) = self.plan_burst();
        let has_objects = record.has_objects;
        let lost_events = self.quality.lost_events;
        self.bursts.open =
            Some(Open { record, pids: pids.clone(), began: now, lost_events, ticks: Vec::new() });
        self.quality.bursts += 1;
        self.bursts.switches += 1;
        for pid in &pids {
            let Some(process) = self.running.get_mut(pid) else { continue };
            self.cost.switch_on(&process.target);
            if let Err(error) = process.probe_allocators(
                has_objects,
                &self.catalogue,
                &mut self.kernel.attacher,
                &self.switchboard,
            ) && !process.target.is_ending()
            {
                process.image.resists_bursts = true;
                self.switchboard.close_later(self.switchboard.take(|owner, _| owner == *pid));
                self.bursts.open.iter_mut().for_each(|open| open.pids.retain(|other| other != pid));
                self.note(format!("bursts cannot probe process {pid}, so its growth gets no line: {error}."));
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
        let at_full_speed = (lasted - (now.spent - began.spent) / pids.len().max(1) as f64).max(lasted / 8.0);
        (record.steps, record.seconds) = (at_full_speed / usual_step, at_full_speed);
        if let [first, .., last] = ticks[..] {
            record.whole_steps = first..last;
            (record.steps, record.seconds) = ((last - first) as f64, (last - first) as f64 * usual_step);
        }
        let pids = pids.clone();
        self.publish_to(pids);
        self.switchboard.close_later(self.switchboard.take(|_, group| group == Group::Allocations));
    }

    pub(super) fn abandon_burst(&mut self) {
        if self.bursts.open.is_some() {
            self.bursts.governor.iter_mut().for_each(Governor::interrupt);
            self.end_burst(false);
        }
    }

    /// A burst that may have missed a release is not booked.
    fn end_burst(&mut self, is_whole: bool) {
        let Some(Open { record, pids, lost_events, ticks, began }) = self.bursts.open.take() else { return };
        self.count_losses();
        log::debug!(
            "burst of {pids:?} cost {:.3} s, {:?}: {record:?}",
            self.cost.spent() - began.spent,
            self.bursts.aim
        );
        if is_whole && lost_events == self.quality.lost_events {
            self.bursts.seen = (
                self.bursts.seen.0 + record.steps * record.coverage,
                self.bursts.seen.1 + record.seconds * record.coverage,
            );
            let is_measured = |seen: u64| ticks.len() < 2 || (1..ticks.len() as u64).contains(&seen);
            let memories = Traced::memories(&self.running);
            self.bursts.survivors.end_burst(record, is_measured, |process| memories.get(&process).copied());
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
